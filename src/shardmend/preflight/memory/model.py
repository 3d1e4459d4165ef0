"""Derive the parameters of a language model, layer by layer, from its config alone."""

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
from shardmend.preflight.memory.architectures import ARCHITECTURES, CONFIG_ALIASES, Architecture, Shapes
from shardmend.tensors.chunks import Shape

_LAYER = re.compile(r"(?:\w+\.)?(?:layers?|h)\.(\d+)\.(.+)")
_REQUIRED_KEYS = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_COUNT_KEYS = {
    key for architecture in ARCHITECTURES.values() for key, value in architecture.defaults.items() if type(value) is int
}
_MAX_COUNT = 10**8
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "olmo3": 4}
_FINAL_NORM_PARAMETERS = {"olmo": 0, "stablelm": 2, "starcoder2": 2}
"""The number of parameters of the final norm, where it differs from Llama's single weight."""


@dataclass(frozen=True, eq=False)
class Layer:
    """The parameters of one decoder layer."""

    shapes: Shapes
    """Shapes by parameter name. The experts are stacked in 3D tensors, as in Transformers 5."""
    window: int | None
    """The size of the sliding attention window, or None for full attention."""

    @cached_property
    def sizes(self) -> list[int]:
        """Return the number of elements of each parameter."""
        return list(map(prod, self.shapes.values()))

    @cached_property
    def numel(self) -> int:
        """Return the number of elements in the layer."""
        return sum(self.sizes)

    @cached_property
    def expert_numel(self) -> int:
        """Return the number of elements in the experts."""
        return sum(prod(shape) for shape in self.shapes.values() if len(shape) == 3)

    @cached_property
    def linear_numel(self) -> int:
        """Return the number of elements in the weights of the linear layers."""
        return sum(prod(shape) for shape in self.shapes.values() if len(shape) == 2)

    def adapter_sizes(self, rank: int) -> list[int]:
        """Return the number of elements of each LoRA matrix, with PEFT's `all-linear`."""
        sizes = []
        for name, shape in self.shapes.items():
            if len(shape) > 1:
                stacked = prod(shape[:-2]) * (2 if name.endswith("experts.gate_up_proj") else 1)
                sizes += [stacked * rank * side for side in shape[-2:]]
        return sizes


@dataclass(frozen=True, eq=False)
class Model:
    """A model as the memory estimate sees it. All sizes count elements."""

    model_type: str
    config: Mapping[str, Any]
    """The config with its defaults filled in, and with each setting also under Llama's name for it."""
    architecture: Architecture
    outer_sizes: list[int]
    """The sizes of the parameters outside the layers and the head. The token embedding is the first."""
    layers: list[Layer]
    head_sizes: list[int]
    """The sizes of the output head's parameters, without a weight that is tied to the embedding."""
    is_tied: bool
    caveat: str | None = None
    """The reason why the estimate is only rough, if there is one."""

    @cached_property
    def sizes(self) -> list[int]:
        """Return the size of every parameter, in the model's order."""
        return [*self.outer_sizes, *(size for layer in self.layers for size in layer.sizes), *self.head_sizes]

    @cached_property
    def parameters(self) -> int:
        """Return the total number of elements."""
        return sum(self.sizes)

    @property
    def hidden_size(self) -> int:
        """Return the width of the hidden states."""
        return int(self.config["hidden_size"])

    @property
    def saves_attention_scores(self) -> bool:
        """Return whether attention saves a score for each head and pair of tokens."""
        return _saves_attention_scores(self.config)

    @property
    def embedding_numel(self) -> int:
        """Return the size of the token embedding."""
        return self.outer_sizes[0]


def _with_standard_names(config: Config) -> dict[str, Any]:
    standard = {name: config[other] for name, others in CONFIG_ALIASES.items() for other in others if config.get(other)}
    return dict(config) | standard


def _config_error(path: str, cause: str) -> ShardmendError:
    return ShardmendError(f"{path} {cause}.", "Name the config.json of a Transformers language model.")


def _check_counts(config: Config, path: str) -> None:
    for key, value in config.items():
        if value is not None and key in _COUNT_KEYS:
            minimum = 1 if key in _REQUIRED_KEYS else 0
            if type(value) is not int or not minimum <= value <= _MAX_COUNT:
                raise _config_error(path, f"has {key}: {shorten(repr(value), 40)}, which is not a size")


def _with_experts(config: Config, index: int, shapes: Shapes) -> Shapes:
    """Return the shapes of a layer with experts in place of its MLP, if the config gives this layer experts."""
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


def _sliding_window(config: Config, index: int) -> int | None:
    layer_types, model_type = config.get("layer_types"), config["model_type"]
    if isinstance(layer_types, list) and index < len(layer_types):
        is_sliding = layer_types[index] == "sliding_attention"
    elif model_type in _FULL_ATTENTION_EVERY:
        is_sliding = bool((index + 1) % _FULL_ATTENTION_EVERY[model_type])
    else:
        is_sliding = bool(config.get("use_sliding_window", not model_type.startswith(("qwen", "smollm"))))
    return config.get("sliding_window") if is_sliding else None


def _saves_attention_scores(config: Config) -> bool:
    """Multi-query Falcon gives torch one key head to broadcast, which no fused attention kernel supports."""
    is_multi_query = config.get("multi_query", True) and not config.get("new_decoder_architecture")
    return config["model_type"] == "falcon" and bool(is_multi_query)


def _head_sizes(config: Config, embedding: Shape, *, is_tied: bool) -> list[int]:
    vocabulary, width = embedding
    extras = {"phi": [vocabulary], "bert": [width * width, width, width, width, vocabulary]}
    weights = [] if is_tied else [vocabulary * width]
    return weights + extras.get(config["model_type"], [])


def _build(config: Config, architecture: Architecture, path: str, caveat: str | None) -> Model:
    model_type = config["model_type"]
    base_config = dict(config) | {"model_type": architecture.base_family}
    if model_type == "qwen2_moe" and config.get("qkv_bias") is False:
        base_config["model_type"] = "mistral"
    expected = parameters_from_config(base_config)
    if expected is None or config["hidden_size"] < config["num_attention_heads"]:
        raise _config_error(path, "has sizes that no model can have")
    by_layer: list[Shapes] = [{} for _ in range(config["num_hidden_layers"])]
    outer_sizes = []
    for name, shape in expected.body.items():
        if match := _LAYER.fullmatch(name):
            by_layer[int(match[1])][match[2]] = shape
        else:
            outer_sizes += [prod(shape)] * (_FINAL_NORM_PARAMETERS.get(model_type, 1) if name == "norm.weight" else 1)
    if architecture.adjust_layer:
        by_layer = [architecture.adjust_layer(config, shapes) for shapes in by_layer]
    layers = [
        Layer(_with_experts(config, index, shapes), _sliding_window(config, index))
        for index, shapes in enumerate(by_layer)
    ]
    # Equal layers share one object, so that their activations are computed only once.
    unique_layers: dict[object, Layer] = {}
    layers = [unique_layers.setdefault((layer.window, *layer.shapes.items()), layer) for layer in layers]
    is_tied = ties_embeddings(config)
    head = _head_sizes(config, expected.body[expected.embedding], is_tied=is_tied)
    return Model(model_type, config, architecture, outer_sizes, layers, head, is_tied, caveat)


def build_model(config: Config, path: str) -> Model:
    """Return the model that a config describes, or refuse it. `path` is only used in messages."""
    if config.get("quantization_config"):
        raise ShardmendError(f"{path} describes a quantised model, which plan cannot estimate.", "Name the original.")
    if config.get("is_encoder_decoder"):
        raise _config_error(path, "describes an encoder-decoder model, which plan cannot estimate")
    caveat = None
    if isinstance(inner := config.get("text_config"), dict):
        caveat = "Only the language model is counted, without the vision or audio encoder."
        config = {"model_type": config.get("model_type")} | inner
    model_type = str(config.get("model_type") or "no model_type")
    given = _with_standard_names(config) | {"model_type": model_type}
    _check_counts(given, path)
    if model_type not in ARCHITECTURES:
        return _build_as_llama(given, path)
    architecture = ARCHITECTURES[model_type]
    completed = _with_standard_names(dict(architecture.defaults)) | given
    if "num_experts" not in architecture.defaults:  # A dense model ignores this key.
        completed.pop("num_experts", None)
    elif not completed["num_experts_per_tok"]:
        raise _config_error(path, "has sizes that no model can have")
    if architecture.base_family == "gpt2":  # This family reads GPT-2's own names.
        completed |= {
            CONFIG_ALIASES[name][0]: completed[name] for name in (*_REQUIRED_KEYS[1:], "max_position_embeddings")
        }
    if any(completed[key] is None for key in _REQUIRED_KEYS):
        raise _config_error(path, "has sizes that no model can have")
    if config.get("auto_map"):
        caveat = "The model has custom code, which may allocate memory differently."
    if _saves_attention_scores(completed):
        caveat = "The estimate is for unfused attention, as in Transformers 5.17. Release 5.27 needs less memory."
    return _build(completed, architecture, path, caveat)


def _build_as_llama(config: dict[str, Any], path: str) -> Model:
    model_type = shorten(config["model_type"], 40)
    if missing := [key for key in _REQUIRED_KEYS if not config.get(key)]:
        raise _config_error(path, f"has no known architecture ({model_type}) and no {missing[0]}")
    # A gated MLP of 8/3 the width has the parameters of a plain one of 4 times the width.
    config["intermediate_size"] = config.get("intermediate_size") or 8 * config["hidden_size"] // 3
    config["num_experts_per_tok"] = config.get("num_experts_per_tok") or 2
    caveat = f"The architecture {model_type} is unknown, so all figures are those of a Llama of the same sizes."
    return _build(config, ARCHITECTURES["llama"], path, caveat)
