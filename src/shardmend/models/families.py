"""Derives a model's parameters from its config. To add a family, write one generator and one row of `FAMILIES`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from shardmend.tensors.chunks import Shape

Config = Mapping[str, Any]
Parameters = Iterator[tuple[str, Shape]]

MAX_LAYERS = 2_000
_MAX_CONFIG_DEPTH = 3


class Family(NamedTuple):
    """Describes the architecture of one `model_type`."""

    backbone: str
    """The attribute that holds the model's body, which is everything but its head."""
    parameters: Callable[[Config], Parameters]
    """Yields the name and shape of every parameter of the body, the input embedding first."""
    head: str | None
    """The output embedding of the causal language model, as `save_pretrained` names it."""
    tied_by_default: bool


class ModelParameters(NamedTuple):
    """Holds the shapes of the parameters in the body of one model."""

    family: Family
    body: dict[str, Shape]

    @property
    def embedding(self) -> str:
        """Return the name of the input embedding."""
        return next(iter(self.body))


def _linear(name: str, inputs: int, outputs: int, bias: object) -> Parameters:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def _norm(name: str, width: int, *, bias: bool = True) -> Parameters:
    yield f"{name}.weight", (width,)
    if bias:
        yield f"{name}.bias", (width,)


def _layers(prefix: str, count: int) -> list[str]:
    if count > MAX_LAYERS:
        raise ValueError(count)
    return [f"{prefix}.{index}" for index in range(count)]


def _attention_widths(config: Config) -> tuple[int, int, int]:
    """Return the width of one head, of all query heads, and of all key heads."""
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    return head_dim, head_dim * heads, head_dim * (config.get("num_key_value_heads") or heads)


def _llama(config: Config) -> Parameters:
    model_type, width, mlp_width = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim, queries, keys = _attention_widths(config)
    bias = model_type not in ("mistral", "qwen2") and config.get("attention_bias")
    mlp_bias = model_type == "llama" and config.get("mlp_bias")
    yield "embed_tokens.weight", (config["vocab_size"], width)
    for layer in _layers("layers", config["num_hidden_layers"]):
        if model_type == "phi3":
            yield from _linear(f"{layer}.self_attn.qkv_proj", width, queries + 2 * keys, False)
            yield from _linear(f"{layer}.mlp.gate_up_proj", width, 2 * mlp_width, False)
        else:
            for name, outputs in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
                yield from _linear(f"{layer}.self_attn.{name}", width, outputs, bias or model_type == "qwen2")
            yield from _linear(f"{layer}.mlp.gate_proj", width, mlp_width, mlp_bias)
            yield from _linear(f"{layer}.mlp.up_proj", width, mlp_width, mlp_bias)
        yield from _linear(f"{layer}.self_attn.o_proj", queries, width, bias and model_type != "phi3")
        yield from _linear(f"{layer}.mlp.down_proj", mlp_width, width, mlp_bias)
        norms = {"input_layernorm": width, "post_attention_layernorm": width}
        if model_type in ("gemma2", "gemma3_text"):
            norms |= {"pre_feedforward_layernorm": width, "post_feedforward_layernorm": width}
        if model_type in ("qwen3", "gemma3_text"):
            norms |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}
        for name, size in norms.items():
            yield from _norm(f"{layer}.{name}", size, bias=False)
    yield from _norm("norm", width, bias=False)


def _phi(config: Config) -> Parameters:
    width, mlp_width = config["hidden_size"], config["intermediate_size"]
    head_dim, queries, keys = _attention_widths(config)
    yield "embed_tokens.weight", (config["vocab_size"], width)
    for layer in _layers("layers", config["num_hidden_layers"]):
        for name, outputs in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
            yield from _linear(f"{layer}.self_attn.{name}", width, outputs, True)
        yield from _linear(f"{layer}.self_attn.dense", queries, width, True)
        if config.get("qk_layernorm"):
            yield from _norm(f"{layer}.self_attn.q_layernorm", head_dim)
            yield from _norm(f"{layer}.self_attn.k_layernorm", head_dim)
        yield from _linear(f"{layer}.mlp.fc1", width, mlp_width, True)
        yield from _linear(f"{layer}.mlp.fc2", mlp_width, width, True)
        yield from _norm(f"{layer}.input_layernorm", width)
    yield from _norm("final_layernorm", width)


def _gpt2(config: Config) -> Parameters:
    width = config["n_embd"]
    mlp_width = config.get("n_inner") or 4 * width
    matrices = {
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, mlp_width),
        "mlp.c_proj": (mlp_width, width),
    }
    yield "wte.weight", (config["vocab_size"], width)
    yield "wpe.weight", (config["n_positions"], width)
    for layer in _layers("h", config["n_layer"]):
        for name, shape in matrices.items():
            yield f"{layer}.{name}.weight", shape
            yield f"{layer}.{name}.bias", shape[1:]
        yield from _norm(f"{layer}.ln_1", width)
        yield from _norm(f"{layer}.ln_2", width)
    yield from _norm("ln_f", width)


def _gpt_neox(config: Config) -> Parameters:
    width, mlp_width, bias = config["hidden_size"], config["intermediate_size"], config.get("attention_bias", True)
    yield "embed_in.weight", (config["vocab_size"], width)
    for layer in _layers("layers", config["num_hidden_layers"]):
        yield from _linear(f"{layer}.attention.query_key_value", width, 3 * width, bias)
        yield from _linear(f"{layer}.attention.dense", width, width, bias)
        yield from _linear(f"{layer}.mlp.dense_h_to_4h", width, mlp_width, True)
        yield from _linear(f"{layer}.mlp.dense_4h_to_h", mlp_width, width, True)
        yield from _norm(f"{layer}.input_layernorm", width)
        yield from _norm(f"{layer}.post_attention_layernorm", width)
    yield from _norm("final_layer_norm", width)


def _opt(config: Config) -> Parameters:
    width, mlp_width, bias = config["hidden_size"], config["ffn_dim"], config.get("enable_bias", True)
    embed_width = config.get("word_embed_proj_dim") or width
    norms = []
    yield "decoder.embed_tokens.weight", (config["vocab_size"], embed_width)
    yield "decoder.embed_positions.weight", (config["max_position_embeddings"] + 2, width)
    if embed_width != width:
        yield from _linear("decoder.project_in", embed_width, width, False)
        yield from _linear("decoder.project_out", width, embed_width, False)
    for layer in _layers("decoder.layers", config["num_hidden_layers"]):
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            yield from _linear(f"{layer}.self_attn.{name}", width, width, bias)
        yield from _linear(f"{layer}.fc1", width, mlp_width, bias)
        yield from _linear(f"{layer}.fc2", mlp_width, width, bias)
        norms += [f"{layer}.self_attn_layer_norm", f"{layer}.final_layer_norm"]
    if config.get("do_layer_norm_before", True) and not config.get("_remove_final_layer_norm"):
        norms.append("decoder.final_layer_norm")
    if config.get("layer_norm_elementwise_affine", True):
        for name in norms:
            yield from _norm(name, width)


def _falcon(config: Config) -> Parameters:
    width, heads, bias = config["hidden_size"], config["num_attention_heads"], config.get("bias")
    mlp_width, is_new = config.get("ffn_hidden_size") or 4 * width, config.get("new_decoder_architecture")
    key_heads = heads
    if is_new:
        key_heads = config.get("num_kv_heads") or heads
    elif config.get("multi_query", True):
        key_heads = 1
    if not config.get("parallel_attn", True):
        norms = ["input_layernorm", "post_attention_layernorm"]
    elif (config.get("num_ln_in_parallel_attn") or (2 if is_new else 1)) == 2:
        norms = ["ln_attn", "ln_mlp"]
    else:
        norms = ["input_layernorm"]
    yield "word_embeddings.weight", (config["vocab_size"], width)
    for layer in _layers("h", config["num_hidden_layers"]):
        fused = width + 2 * key_heads * (width // heads)
        yield from _linear(f"{layer}.self_attention.query_key_value", width, fused, bias)
        yield from _linear(f"{layer}.self_attention.dense", width, width, bias)
        yield from _linear(f"{layer}.mlp.dense_h_to_4h", width, mlp_width, bias)
        yield from _linear(f"{layer}.mlp.dense_4h_to_h", mlp_width, width, bias)
        for name in norms:
            yield from _norm(f"{layer}.{name}", width)
    yield from _norm("ln_f", width)


def _bert(config: Config) -> Parameters:
    """Yield the parameters without the pooler, which only some of the model classes have."""
    width, mlp_width = config["hidden_size"], config["intermediate_size"]
    yield "embeddings.word_embeddings.weight", (config["vocab_size"], width)
    yield "embeddings.position_embeddings.weight", (config["max_position_embeddings"], width)
    yield "embeddings.token_type_embeddings.weight", (config["type_vocab_size"], width)
    yield from _norm("embeddings.LayerNorm", width)
    for layer in _layers("encoder.layer", config["num_hidden_layers"]):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            yield from _linear(f"{layer}.attention.{name}", width, width, True)
        yield from _linear(f"{layer}.intermediate.dense", width, mlp_width, True)
        yield from _linear(f"{layer}.output.dense", mlp_width, width, True)
        yield from _norm(f"{layer}.attention.output.LayerNorm", width)
        yield from _norm(f"{layer}.output.LayerNorm", width)


FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3"), Family("model", _llama, "lm_head.weight", False)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), Family("model", _llama, "lm_head.weight", True)),
    "phi": Family("model", _phi, "lm_head.weight", False),
    "gpt2": Family("transformer", _gpt2, "lm_head.weight", True),
    "gpt_neox": Family("gpt_neox", _gpt_neox, "embed_out.weight", False),
    "opt": Family("model", _opt, "lm_head.weight", True),
    "falcon": Family("transformer", _falcon, "lm_head.weight", True),
    "bert": Family("bert", _bert, None, True),
}


def parameters_from_config(config: Config) -> ModelParameters | None:
    """Return the model's parameters, or None for an unknown family or an incomplete, quantised or pruned config."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None or config.get("quantization_config") or config.get("pruned_heads"):
        return None
    # Arithmetic on a string or a list would repeat it, to any length.
    numbers = {key: value for key, value in config.items() if isinstance(value, int) or key == "model_type"}
    try:
        return ModelParameters(family, dict(family.parameters(numbers)))
    except (KeyError, ValueError, ZeroDivisionError):
        return None


def model_types_in(config: Config, depth: int = 0) -> Iterator[str]:
    """Yield the family of a model and those of its parts, such as a vision tower."""
    yield str(config.get("model_type"))
    for value in config.values():
        if isinstance(value, dict) and depth < _MAX_CONFIG_DEPTH:
            yield from model_types_in(value, depth + 1)


def is_from_transformers_5(config: Config) -> bool:
    """Return whether the config says that Transformers 5 or later saved it."""
    return not str(config.get("transformers_version", "4.")).startswith("4.")
