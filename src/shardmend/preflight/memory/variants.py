"""Architectures that are one of `architectures.families` with a few parameters added or left out.

Each function takes the shapes of that family's layer, and gives those of the variant's.
"""

from collections.abc import Iterable

from shardmend.models.families import Config
from shardmend.tensors.chunks import Shape

Shapes = dict[str, Shape]

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_NORMS = ("input_layernorm", "post_attention_layernorm")


def _without(shapes: Shapes, *prefixes: str) -> Shapes:
    return {name: shape for name, shape in shapes.items() if not name.startswith(prefixes)}


def _biased(shapes: Shapes, modules: Iterable[str]) -> Shapes:
    return shapes | {f"{name}.bias": shapes[f"{name}.weight"][:1] for name in modules if f"{name}.weight" in shapes}


def _normed_over_all_heads(shapes: Shapes) -> Shapes:
    return shapes | {f"self_attn.{each}_norm.weight": shapes[f"self_attn.{each}_proj.weight"][:1] for each in "qk"}


def olmo(_: Config, shapes: Shapes) -> Shapes:
    return _without(shapes, *_NORMS)


def olmo2(_: Config, shapes: Shapes) -> Shapes:
    return _normed_over_all_heads(shapes)


def cohere(config: Config, shapes: Shapes) -> Shapes:
    shapes = _without(shapes, "post_attention_layernorm")
    return _normed_over_all_heads(shapes) if config.get("use_qk_norm") else shapes


def stablelm(config: Config, shapes: Shapes) -> Shapes:
    if config.get("use_parallel_residual"):
        shapes = _without(shapes, "post_attention_layernorm")
    if config.get("qk_layernorm"):
        shapes = _normed_over_all_heads(shapes)
    return _biased(shapes, _NORMS + _QKV * bool(config.get("use_qkv_bias")))


def starcoder2(config: Config, shapes: Shapes) -> Shapes:
    linear = (*_QKV, "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")
    return _biased(_without(shapes, "mlp.gate_proj"), _NORMS + linear * bool(config.get("use_bias", True)))


def glm(config: Config, shapes: Shapes) -> Shapes:
    inner, width = shapes["mlp.up_proj.weight"]
    shapes = _without(shapes, "mlp.gate_proj", "mlp.up_proj") | {"mlp.gate_up_proj.weight": (2 * inner, width)}
    if config["model_type"] == "glm4":
        shapes |= {f"post_{each}_layernorm.weight": (width,) for each in ("self_attn", "mlp")}
    return _biased(shapes, _QKV * bool(config.get("attention_bias", True)))


def gpt_bigcode(config: Config, shapes: Shapes) -> Shapes:
    width = config["hidden_size"]
    fused = width + 2 * (width // config["num_attention_heads"] if config.get("multi_query", True) else width)
    return shapes | {"attn.c_attn.weight": (width, fused), "attn.c_attn.bias": (fused,)}
