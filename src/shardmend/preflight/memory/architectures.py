"""The architectures that `plan` knows: how their layers are built, and the defaults of their configs.

Each takes its parameter shapes from a family in `models.families`. To add one, add an entry to `ARCHITECTURES`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from shardmend.models.families import Config
from shardmend.tensors.chunks import Shape

Norm = Literal["rms", "rms_fp32", "layer", "layer_fp32"]
Shapes = dict[str, Shape]

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_NORMS = ("input_layernorm", "post_attention_layernorm")


class Architecture(NamedTuple):
    """What the memory estimate needs to know about one `model_type`."""

    base_family: str
    """The family in `models.families` that gives the shapes, before `adjust_layer` and any experts."""
    defaults: Mapping[str, object]
    """The values that Transformers uses for keys that a config leaves out."""
    norm: Norm = "rms"
    activation: str = "silu"
    dropouts: tuple[str, ...] = ()
    """The config key of name dropout on the hidden states, once for name time that a layer applies it."""
    adjust_layer: Callable[[Config, Shapes], Shapes] | None = None
    """A function that turns the shapes of the base family's layer into those of this architecture's."""


def _without(shapes: Shapes, *prefixes: str) -> Shapes:
    return {name: shape for name, shape in shapes.items() if not name.startswith(prefixes)}


def _with_biases(shapes: Shapes, modules: Iterable[str]) -> Shapes:
    return shapes | {f"{name}.bias": shapes[f"{name}.weight"][:1] for name in modules if f"{name}.weight" in shapes}


def _with_qk_norms(shapes: Shapes) -> Shapes:
    return shapes | {f"self_attn.{name}_norm.weight": shapes[f"self_attn.{name}_proj.weight"][:1] for name in "qk"}


def _olmo(_: Config, shapes: Shapes) -> Shapes:
    return _without(shapes, *_NORMS)


def _olmo2(_: Config, shapes: Shapes) -> Shapes:
    return _with_qk_norms(shapes)


def _cohere(config: Config, shapes: Shapes) -> Shapes:
    shapes = _without(shapes, "post_attention_layernorm")
    return _with_qk_norms(shapes) if config.get("use_qk_norm") else shapes


def _stablelm(config: Config, shapes: Shapes) -> Shapes:
    if config.get("use_parallel_residual"):
        shapes = _without(shapes, "post_attention_layernorm")
    if config.get("qk_layernorm"):
        shapes = _with_qk_norms(shapes)
    return _with_biases(shapes, _NORMS + _QKV if config.get("use_qkv_bias") else _NORMS)


def _starcoder2(config: Config, shapes: Shapes) -> Shapes:
    linear = (*_QKV, "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")
    return _with_biases(_without(shapes, "mlp.gate_proj"), _NORMS + linear if config.get("use_bias", True) else _NORMS)


def _glm(config: Config, shapes: Shapes) -> Shapes:
    intermediate, hidden = shapes["mlp.up_proj.weight"]
    shapes = _without(shapes, "mlp.gate_proj", "mlp.up_proj") | {"mlp.gate_up_proj.weight": (2 * intermediate, hidden)}
    if config["model_type"] == "glm4":
        shapes |= {f"post_{name}_layernorm.weight": (hidden,) for name in ("self_attn", "mlp")}
    return _with_biases(shapes, _QKV) if config.get("attention_bias", True) else shapes


def _gpt_bigcode(config: Config, shapes: Shapes) -> Shapes:
    hidden = config["hidden_size"]
    fused = hidden + 2 * (hidden // config["num_attention_heads"] if config.get("multi_query", True) else hidden)
    return shapes | {"attn.c_attn.weight": (hidden, fused), "attn.c_attn.bias": (fused,)}


def _sizes(
    vocabulary: int, hidden: int, intermediate: int, layers: int, heads: int, **others: object
) -> dict[str, object]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, (vocabulary, hidden, intermediate, layers, heads), strict=True)) | others


def _gemma(family: str, defaults: dict[str, object]) -> Architecture:
    return Architecture(family, defaults | {"head_dim": 256}, "rms_fp32", "gelu")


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
    "llama": Architecture("llama", _sizes(32000, 4096, 11008, 32, 32)),
    "granite": Architecture("llama", _sizes(32000, 4096, 11008, 32, 32)),
    "smollm3": Architecture(
        "llama", _sizes(128256, 2048, 11008, 36, 16, num_key_value_heads=4, tie_word_embeddings=True)
    ),
    "mistral": Architecture("mistral", _MISTRAL | {"sliding_window": 4096}),
    "qwen2": Architecture("qwen2", _QWEN),
    "qwen3": Architecture("qwen3", _QWEN | {"head_dim": 128}),
    "phi3": Architecture("phi3", _sizes(32064, 3072, 8192, 32, 32), dropouts=("resid_pdrop",) * 2),
    "olmo": Architecture("llama", _OLMO, "layer_fp32", adjust_layer=_olmo),
    "olmo2": Architecture("llama", _OLMO, "rms_fp32", adjust_layer=_olmo2),
    "olmo3": Architecture("llama", _OLMO | {"sliding_window": 4096}, "rms_fp32", adjust_layer=_olmo2),
    "cohere": Architecture("llama", _COHERE, "layer_fp32", adjust_layer=_cohere),
    "cohere2": Architecture("llama", _COHERE | {"sliding_window": 4096}, "layer_fp32", adjust_layer=_cohere),
    "glm": Architecture("mistral", _GLM, adjust_layer=_glm),
    "glm4": Architecture("mistral", _GLM, adjust_layer=_glm),
    "stablelm": Architecture("mistral", _STABLELM, "layer", dropouts=("hidden_dropout",), adjust_layer=_stablelm),
    "starcoder2": Architecture("mistral", _STARCODER2, "layer", "gelu", ("residual_dropout",) * 2, _starcoder2),
    "gpt_bigcode": Architecture("gpt2", _GPT2, "layer", "gelu", ("resid_pdrop",) * 2, _gpt_bigcode),
    "gemma": _gemma("gemma", _sizes(256000, 3072, 24576, 28, 16, num_key_value_heads=16)),
    "gemma2": _gemma("gemma2", _GEMMA2 | {"final_logit_softcapping": 30.0}),
    "gemma3_text": _gemma("gemma3_text", _GEMMA2 | {"vocab_size": 262208}),
    "phi": Architecture("phi", _sizes(51200, 2048, 8192, 24, 32), "layer", "gelu_new", ("resid_pdrop",) * 2),
    "gpt2": Architecture("gpt2", _GPT2, "layer", "gelu_new", ("resid_pdrop",) * 2),
    "gpt_neox": Architecture("gpt_neox", _sizes(50432, 6144, 24576, 44, 64), "layer", "gelu", ("hidden_dropout",) * 2),
    "opt": Architecture(
        "opt",
        _sizes(50272, 768, 3072, 12, 12, ffn_dim=3072, max_position_embeddings=2048, dropout=0.1),
        "layer",
        "relu",
        ("dropout",) * 2,
    ),
    "falcon": Architecture("falcon", _sizes(65024, 4544, 18176, 32, 71), "layer", "gelu", ("hidden_dropout",)),
    "bert": Architecture("bert", _BERT, "layer", "gelu", ("hidden_dropout_prob",) * 2),
    "mixtral": Architecture("mistral", _MISTRAL | {"num_experts": 8, "num_experts_per_tok": 2}),
    "qwen2_moe": Architecture(
        "qwen2",
        _sizes(151936, 2048, 5632, 24, 16, num_key_value_heads=16, shared_expert_intermediate_size=5632, **_QWEN2_MOE),
    ),
    "qwen3_moe": Architecture("qwen3", _sizes(151936, 2048, 6144, 24, 32, num_key_value_heads=4, **_QWEN3_MOE)),
    "olmoe": Architecture("llama", _OLMOE, adjust_layer=_olmo2),
}

# Other names for the keys of a Llama config.
CONFIG_ALIASES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "hidden_act": ("hidden_activation", "activation_function", "activation"),
}
