"""How each architecture's layer is built, as far as memory goes, and what its config means by leaving a key out."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from shardmend.models.families import Config
from shardmend.preflight.memory import variants
from shardmend.preflight.memory.variants import Shapes

Norm = Literal["rms", "rms in fp32", "layer", "layer in fp32"]


class Style(NamedTuple):
    shapes_like: str
    """The family in `architectures` that gives the shapes, but for the experts and `variant`."""
    defaults: Mapping[str, object]
    norm: Norm = "rms"
    activation: str = "silu"
    dropouts: tuple[str, ...] = ()
    """The key of each dropout on the width of the model, once for each time that a layer applies it."""
    variant: Callable[[Config, Shapes], Shapes] | None = None


def _sizes(vocabulary: int, width: int, inner: int, layers: int, heads: int, **others: object) -> dict[str, object]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, (vocabulary, width, inner, layers, heads), strict=True)) | others


def _gemma(kind: str, defaults: dict[str, object]) -> Style:
    return Style(kind, defaults | {"head_dim": 256}, "rms in fp32", "gelu")


_QWEN = _sizes(151936, 4096, 22016, 32, 32, num_key_value_heads=32)
_MISTRAL = _sizes(32000, 4096, 14336, 32, 32, num_key_value_heads=8)
_GEMMA2 = _sizes(256000, 2304, 9216, 26, 8, num_key_value_heads=4, sliding_window=4096)
_GPT2 = {"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "resid_pdrop": 0.1}
_BERT = _sizes(30522, 768, 3072, 12, 12, max_position_embeddings=512, type_vocab_size=2, hidden_dropout_prob=0.1)
_OLMO = _sizes(50304, 4096, 11008, 32, 32)
_COHERE = _sizes(256000, 8192, 22528, 40, 64, tie_word_embeddings=True)
_GLM = _sizes(151552, 4096, 13696, 40, 32, num_key_value_heads=2, head_dim=128)
_STABLELM = _sizes(50304, 2560, 6912, 32, 32, num_key_value_heads=32)
_STARCODER2 = _sizes(49152, 3072, 12288, 30, 24, num_key_value_heads=2, tie_word_embeddings=True)
_OLMOE = _sizes(50304, 2048, 2048, 16, 16, num_experts=64, num_experts_per_tok=8)
_QWEN2_MOE = {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
_QWEN3_MOE = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

ARCHITECTURES = {
    "llama": Style("llama", _sizes(32000, 4096, 11008, 32, 32)),
    "granite": Style("llama", _sizes(32000, 4096, 11008, 32, 32)),
    "smollm3": Style("llama", _sizes(128256, 2048, 11008, 36, 16, num_key_value_heads=4, tie_word_embeddings=True)),
    "mistral": Style("mistral", _MISTRAL | {"sliding_window": 4096}),
    "qwen2": Style("qwen2", _QWEN),
    "qwen3": Style("qwen3", _QWEN | {"head_dim": 128}),
    "phi3": Style("phi3", _sizes(32064, 3072, 8192, 32, 32), dropouts=("resid_pdrop",) * 2),
    "olmo": Style("llama", _OLMO, "layer in fp32", variant=variants.olmo),
    "olmo2": Style("llama", _OLMO, "rms in fp32", variant=variants.olmo2),
    "olmo3": Style("llama", _OLMO | {"sliding_window": 4096}, "rms in fp32", variant=variants.olmo2),
    "cohere": Style("llama", _COHERE, "layer in fp32", variant=variants.cohere),
    "cohere2": Style("llama", _COHERE | {"sliding_window": 4096}, "layer in fp32", variant=variants.cohere),
    "glm": Style("mistral", _GLM, variant=variants.glm),
    "glm4": Style("mistral", _GLM, variant=variants.glm),
    "stablelm": Style("mistral", _STABLELM, "layer", dropouts=("hidden_dropout",), variant=variants.stablelm),
    "starcoder2": Style("mistral", _STARCODER2, "layer", "gelu", ("residual_dropout",) * 2, variants.starcoder2),
    "gpt_bigcode": Style("gpt2", _GPT2, "layer", "gelu", ("resid_pdrop",) * 2, variants.gpt_bigcode),
    "gemma": _gemma("gemma", _sizes(256000, 3072, 24576, 28, 16, num_key_value_heads=16)),
    "gemma2": _gemma("gemma2", _GEMMA2 | {"final_logit_softcapping": 30.0}),
    "gemma3_text": _gemma("gemma3_text", _GEMMA2 | {"vocab_size": 262208}),
    "phi": Style("phi", _sizes(51200, 2048, 8192, 24, 32), "layer", "gelu_new", ("resid_pdrop",) * 2),
    "gpt2": Style("gpt2", _GPT2, "layer", "gelu_new", ("resid_pdrop",) * 2),
    "gpt_neox": Style("gpt_neox", _sizes(50432, 6144, 24576, 44, 64), "layer", "gelu", ("hidden_dropout",) * 2),
    "opt": Style(
        "opt",
        _sizes(50272, 768, 3072, 12, 12, ffn_dim=3072, max_position_embeddings=2048, dropout=0.1),
        "layer",
        "relu",
        ("dropout",) * 2,
    ),
    "falcon": Style("falcon", _sizes(65024, 4544, 18176, 32, 71), "layer", "gelu", ("hidden_dropout",)),
    "bert": Style("bert", _BERT, "layer", "gelu", ("hidden_dropout_prob",) * 2),
    "mixtral": Style("mistral", _MISTRAL | {"num_experts": 8, "num_experts_per_tok": 2}),
    "qwen2_moe": Style(
        "qwen2",
        _sizes(151936, 2048, 5632, 24, 16, num_key_value_heads=16, shared_expert_intermediate_size=5632, **_QWEN2_MOE),
    ),
    "qwen3_moe": Style("qwen3", _sizes(151936, 2048, 6144, 24, 32, num_key_value_heads=4, **_QWEN3_MOE)),
    "olmoe": Style("llama", _OLMOE, variant=variants.olmo2),
}

OTHER_NAMES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "hidden_act": ("hidden_activation", "activation_function", "activation"),
}
