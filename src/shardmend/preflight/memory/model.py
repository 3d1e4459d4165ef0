"""A language model as its parameters, layer by layer, from a config alone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import shorten
from shardmend.models.families import Config, parameters_from_config
from shardmend.models.ties import ties_embeddings
from shardmend.preflight.memory.architectures import ARCHITECTURES, OTHER_NAMES, Style
from shardmend.preflight.memory.variants import Shapes
from shardmend.tensors.chunks import Shape

_LAYER = re.compile(r"(?:\w+\.)?(?:layers?|h)\.(\d+)\.(.+)")
_ESSENTIAL = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_COUNTS = {key for style in ARCHITECTURES.values() for key, value in style.defaults.items() if type(value) is int}
_MAX_COUNT = 10**8
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "olmo3": 4}
_LAST_NORM_VECTORS = {"olmo": 0, "stablelm": 2, "starcoder2": 2}
"""Where the last norm is not a Llama's, which has a weight and no bias."""


@dataclass(frozen=True, eq=False)
class Layer:
    shapes: Shapes
    """Experts are one tensor of three dimensions, as in Transformers 5."""
    window: int | None
    """How far attention looks back, if that is limited."""

    @cached_property
    def sizes(self) -> list[int]:
        return list(map(prod, self.shapes.values()))

    @cached_property
    def numel(self) -> int:
        return sum(self.sizes)

    @cached_property
    def expert_numel(self) -> int:
        return sum(prod(shape) for shape in self.shapes.values() if len(shape) == 3)

    @cached_property
    def linear_numel(self) -> int:
        return sum(prod(shape) for shape in self.shapes.values() if len(shape) == 2)

    def adapters(self, rank: int) -> list[int]:
        """The sizes of LoRA's matrices, with PEFT's `all-linear`."""
        sizes = []
        for name, shape in self.shapes.items():
            if len(shape) > 1:
                stacked = prod(shape[:-2]) * (2 if name.endswith("experts.gate_up_proj") else 1)
                sizes += [stacked * rank * side for side in shape[-2:]]
        return sizes


@dataclass(frozen=True, eq=False)
class Model:
    kind: str
    config: Mapping[str, Any]
    """With the defaults filled in, and each setting also under its usual name."""
    style: Style
    first: list[int]
    """The sizes of the parameters outside the layers, the embedding first, but for the head."""
    layers: list[Layer]
    head: list[int]
    """The output's own parameters."""
    is_tied: bool
    doubt: str | None = None
    """Why the figures are rough, if they are."""

    @cached_property
    def sizes(self) -> list[int]:
        """Of every parameter, in the model's order."""
        return [*self.first, *(size for layer in self.layers for size in layer.sizes), *self.head]

    @cached_property
    def parameters(self) -> int:
        return sum(self.sizes)

    @property
    def width(self) -> int:
        return int(self.config["hidden_size"])

    @property
    def keeps_scores(self) -> bool:
        """Whether attention saves a score for each head and pair of tokens."""
        return _keeps_scores(self.config)

    @property
    def embedding(self) -> int:
        return self.first[0]


def _usual_names(config: Config) -> dict[str, Any]:
    found = {name: config[other] for name, others in OTHER_NAMES.items() for other in others if config.get(other)}
    return dict(config) | found


def _refusal(path: str, cause: str) -> ShardmendError:
    return ShardmendError(f"{path} {cause}.", "Name the config.json of a Transformers language model.")


def _check_counts(config: Config, path: str) -> None:
    for key, value in config.items():
        if value is not None and key in _COUNTS:
            least = 1 if key in _ESSENTIAL else 0
            if type(value) is not int or not least <= value <= _MAX_COUNT:
                raise _refusal(path, f"has {key}: {shorten(repr(value), 40)}, which is not a size")


def _mixture(config: Config, index: int, shapes: Shapes) -> Shapes:
    """A layer with experts in place of its MLP, if it is one of those."""
    dense = config.get("mlp_only_layers")
    every = config.get("decoder_sparse_step")
    if not config.get("num_experts") or (isinstance(dense, list) and index in dense):
        return shapes
    if isinstance(every, int) and every > 1 and (index + 1) % every:
        return shapes
    width, experts = config["hidden_size"], config["num_experts"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    shapes = {name: shape for name, shape in shapes.items() if not name.startswith("mlp.")}
    shapes["mlp.gate.weight"] = (experts, width)
    shapes["mlp.experts.gate_up_proj"] = (experts, 2 * inner, width)
    shapes["mlp.experts.down_proj"] = (experts, width, inner)
    if shared := config.get("shared_expert_intermediate_size"):
        shapes |= {f"mlp.{name}_proj.weight": (shared, width) for name in ("gate", "up")}
        shapes |= {"mlp.down_proj.weight": (width, shared), "mlp.shared_expert_gate.weight": (1, width)}
    return shapes


def _window(config: Config, index: int) -> int | None:
    kinds, kind = config.get("layer_types"), config["model_type"]
    if isinstance(kinds, list) and index < len(kinds):
        slides = kinds[index] == "sliding_attention"
    elif kind in _FULL_ATTENTION_EVERY:
        slides = bool((index + 1) % _FULL_ATTENTION_EVERY[kind])
    else:
        slides = bool(config.get("use_sliding_window", not kind.startswith(("qwen", "smollm"))))
    return config.get("sliding_window") if slides else None


def _keeps_scores(config: Config) -> bool:
    """Falcon gives torch one key head to broadcast, which no fused kernel does."""
    is_multi_query = config.get("multi_query", True) and not config.get("new_decoder_architecture")
    return config["model_type"] == "falcon" and bool(is_multi_query)


def _head(config: Config, embedding: Shape, *, is_tied: bool) -> list[int]:
    vocabulary, width = embedding
    extras = {"phi": [vocabulary], "bert": [width * width, width, width, width, vocabulary]}
    return [vocabulary * width] * (not is_tied) + extras.get(config["model_type"], [])


def _build(config: Config, style: Style, path: str, doubt: str | None) -> Model:
    kind = config["model_type"]
    shaped = dict(config) | {"model_type": style.shapes_like}
    if kind == "qwen2_moe" and config.get("qkv_bias") is False:
        shaped["model_type"] = "mistral"
    blueprint = parameters_from_config(shaped)
    if blueprint is None or config["hidden_size"] < config["num_attention_heads"]:
        raise _refusal(path, "has sizes that make no model")
    by_layer: list[Shapes] = [{} for _ in range(config["num_hidden_layers"])]
    first = []
    for name, shape in blueprint.body.items():
        if match := _LAYER.fullmatch(name):
            by_layer[int(match[1])][match[2]] = shape
        else:
            first += [prod(shape)] * (_LAST_NORM_VECTORS.get(kind, 1) if name == "norm.weight" else 1)
    if style.variant:
        by_layer = [style.variant(config, shapes) for shapes in by_layer]
    layers = [Layer(_mixture(config, index, shapes), _window(config, index)) for index, shapes in enumerate(by_layer)]
    # Equal layers are one object, so that what is worked out for one serves all.
    alike: dict[object, Layer] = {}
    layers = [alike.setdefault((layer.window, *layer.shapes.items()), layer) for layer in layers]
    is_tied = ties_embeddings(config)
    head = _head(config, blueprint.body[blueprint.embedding], is_tied=is_tied)
    return Model(kind, config, style, first, layers, head, is_tied, doubt)


def build_model(config: Config, path: str) -> Model:
    """`path` is for messages."""
    if config.get("quantization_config"):
        raise ShardmendError(f"{path} is of a quantised model, whose memory is not known.", "Name the unquantised one.")
    if config.get("is_encoder_decoder"):
        raise _refusal(path, "is of an encoder-decoder model, whose memory is not known")
    doubt = None
    if isinstance(inner := config.get("text_config"), dict):
        doubt = "Only the language model is counted, and not the other towers."
        config = {"model_type": config.get("model_type")} | inner
    kind = str(config.get("model_type") or "no model_type")
    given = _usual_names(config) | {"model_type": kind}
    _check_counts(given, path)
    if kind not in ARCHITECTURES:
        return _like_llama(given, path)
    style = ARCHITECTURES[kind]
    full = _usual_names(dict(style.defaults)) | given
    if "num_experts" not in style.defaults:  # a dense model ignores the key
        full.pop("num_experts", None)
    elif not full["num_experts_per_tok"]:
        raise _refusal(path, "has sizes that make no model")
    if style.shapes_like == "gpt2":  # its blueprint goes by its own names
        full |= {OTHER_NAMES[name][0]: full[name] for name in (*_ESSENTIAL[1:], "max_position_embeddings")}
    if any(full[key] is None for key in _ESSENTIAL):
        raise _refusal(path, "has sizes that make no model")
    if config.get("auto_map"):
        doubt = "The model brings code of its own, which may allocate differently."
    if _keeps_scores(full):
        doubt = "Attention is counted unfused, as Transformers 5.17 runs this Falcon's. In 5.27 it takes less."
    return _build(full, style, path, doubt)


def _like_llama(config: dict[str, Any], path: str) -> Model:
    kind = shorten(config["model_type"], 40)
    if missing := [key for key in _ESSENTIAL if not config.get(key)]:
        raise _refusal(path, f"is of no known architecture ({kind}), and has no {missing[0]}")
    # A gated MLP of 8/3 the width has the parameters of a plain one of 4 times the width.
    config["intermediate_size"] = config.get("intermediate_size") or 8 * config["hidden_size"] // 3
    config["num_experts_per_tok"] = config.get("num_experts_per_tok") or 2
    doubt = f"The architecture {kind} is not known. It is counted as a Llama of the same sizes, parameters included."
    return _build(config, ARCHITECTURES["llama"], path, doubt)
