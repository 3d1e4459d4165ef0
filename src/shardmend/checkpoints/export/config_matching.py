"""Making a config and a set of weights agree, or refusing: they are changed only as fine-tuning changes a model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardmend.checkpoints.loading.shapes import differences
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.models import wrappers
from shardmend.models.families import parameters_from_config
from shardmend.models.fit import (
    ConfigMatch,
    is_language_model,
    is_rebuilt_buffer,
    match_config,
    roots_of,
    unloaded_names,
)
from shardmend.models.names import is_parameter_name
from shardmend.models.ties import input_embedding, ties_embeddings
from shardmend.tensors.chunks import Shape
from shardmend.tensors.tensor import Tensor

AS_STATE_DICT = "To get the tensors under their own names, add --as state-dict."
_LABEL_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_IN_A_LAYER = re.compile(r"\.\d+\.")


@dataclass
class Fitting:
    """One attempt to fit one config."""

    path: str
    config: dict[str, Any]
    config_path: str
    weights: Mapping[str, Tensor]
    """By the checkpoint's names."""
    base_shapes: Mapping[str, Shape]
    """The weights of the model that the config came with, if they are at hand."""
    saved_together: bool
    """Whether `save_pretrained` wrote both the config and the weights."""
    is_own_config: bool
    """Whether the config lies in the checkpoint, and so is that of the model that was trained."""
    is_wrapped: bool
    is_partial: bool
    """Whether weights are known to be lost, so that their absence says nothing about the config."""
    names: dict[str, str] = field(default_factory=dict)
    """The output's names, and the checkpoint's name for each."""
    outside: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    task: str | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: self.weights[original] for name, original in self.names.items()}

    def run(self) -> None:
        self._remove_wrapper()
        if not self.config:
            return
        self._resize_vocabulary()
        self._adopt_task_head()
        if model := match_config(self.config, self.names):
            self._fit_family(model)
        elif (blueprint := parameters_from_config(self.config)) and not self.config.get("auto_map"):
            raise self._another_model(f"it needs {blueprint.embedding}")
        elif self.base_shapes and not self.saved_together:
            self._fit_base()
        elif not self.saved_together:
            message = "The names and shapes were not compared with this config: its architecture is not known here."
            fix = "Add --base with the original model's folder, or read what from_pretrained reports as missing."
            self.findings.append(catalogue.UNCHECKED(message, self.config_path, fix=fix, severity="warning"))

    def _adjusted(self, message: str, **details: Any) -> None:
        self.findings.append(catalogue.ADJUSTED(message, self.path, **details))

    def _another_model(self, how: str) -> ShardmendError:
        return ShardmendError(
            f"{self.config_path} describes another model than the weights are: {how}.",
            f"Name the folder of the model that training started from with --base. {AS_STATE_DICT}",
        )

    def _base_matches(self, names: Mapping[str, object]) -> list[wrappers.BaseMatch]:
        return wrappers.match_base(names, self.base_shapes, str(self.config.get("model_type")))

    def _wrapper(self) -> str:
        if model := match_config(self.config, self.weights):
            return model.wrapper
        if self.saved_together:
            return wrappers.training_wrapper(self.weights)
        if not (self.config or self.is_wrapped):
            return ""
        places = roots_of(self.config, self.weights) or [match.wrapper for match in self._base_matches(self.weights)]
        if len(places) > 1:
            raise ShardmendError(
                f"{self.path} holds the model of its config more than once, under "
                f"{format_names(list(map(repr, places)))}.",
                f"Choose one with --key and the attribute that holds it. {AS_STATE_DICT}",
            )
        if places and not parameters_from_config(self.config):
            return places[0]
        matrices = [name for name, tensor in self.weights.items() if len(tensor.shape) > 1]
        return wrappers.usual_wrapper(
            [name for name in matrices if is_parameter_name(name, 2)], is_wrapped=self.is_wrapped
        )

    def _remove_wrapper(self) -> None:
        wrapper = self._wrapper()
        self.names = {name.removeprefix(wrapper): name for name in self.weights if name.startswith(wrapper)}
        self.outside = [name for name in self.weights if not name.startswith(wrapper)]
        if wrapper:
            self._adjusted(f"The wrapper's {wrapper!r} is removed from every name.")

    def _resize_vocabulary(self) -> None:
        embedding, stated = input_embedding(self.names), self.config.get("vocab_size")
        # In an unknown family, a saved config may state a size that differs from the rows for its own reasons.
        if embedding and isinstance(stated, int) and (parameters_from_config(self.config) or not self.saved_together):
            shape = self.tensors[embedding].shape
            was_stated = not self.base_shapes or any(
                other == (stated, *shape[1:]) for other in self.base_shapes.values()
            )
            if len(shape) == 2 and shape[0] != stated and was_stated:
                self._adjusted(f"vocab_size is set to {shape[0]}, from {stated}: the embeddings were resized.")
                self.config["vocab_size"] = shape[0]

    def _adopt_task_head(self) -> None:
        """A base model's config knows nothing of the head that was put on it."""
        head = next((name for name in (*_LABEL_HEADS, "qa_outputs.weight") if name in self.names), None)
        if head is None or self.saved_together or len(self.tensors[head].shape) != 2:
            return
        labels, known = self.tensors[head].shape[0], self.config.get("id2label")
        if head in _LABEL_HEADS and labels != (
            len(known) if isinstance(known, dict) else self.config.get("num_labels", 2)
        ):
            self.config.pop("num_labels", None)
            self.config["id2label"] = {str(index): f"LABEL_{index}" for index in range(min(labels, 1 << 20))}
            self.config["label2id"] = {label: int(index) for index, label in self.config["id2label"].items()}
            self._adjusted(f"The config is given the {labels} labels of {head}.")
        classes = self.config.get("architectures")
        if not re.search("Classification|QuestionAnswering|MultipleChoice", str(classes)):
            self.task = "SequenceClassification" if head in _LABEL_HEADS else "QuestionAnswering"
            if self.config.pop("architectures", None):
                self._adjusted(f"The config's architectures are removed: the weights have another head, {head}.")

    def _fit_family(self, model: ConfigMatch) -> None:
        if model.missing == [model.embedding] and model.head in self.names and ties_embeddings(self.config):
            self.names[model.embedding] = self.names.pop(str(model.head))
            model = match_config(self.config, self.names) or model
        if found := differences(model, self.tensors):
            raise self._another_model(format_names(found.values(), 2))
        if model.missing and not self.is_partial:
            raise self._another_model(f"the checkpoint has no {format_names(model.missing)}")
        if stale := [name for name in self.names if is_rebuilt_buffer(name) and not self.config.get("auto_map")]:
            self._adjusted(f"Constants that Transformers rebuilds are left out: {format_names(stale, 2)}.")
            self.names = {name: original for name, original in self.names.items() if name not in stale}
        if unloaded := unloaded_names(model):
            message = (
                f"A stock {self.config['model_type']} model has no {format_names(unloaded)}, and will not load them."
            )
            self._warn(message, is_another_model=not self.config.get("quantization_config"))
        if model.beside:
            message = (
                f"A stock {self.config['model_type']} model has no {format_names(model.beside)}, and will "
                "not load them."
            )
            self._warn(message, is_another_model=False)
        if model.head is None and is_language_model(self.config) and not ties_embeddings(self.config):
            message = "It describes a language model, and the weights are only its body. Load them with AutoModel."
            self._warn(message, is_another_model=self.is_own_config)
            del self.config["architectures"]
        if model.head == "lm_head.weight" and self.config["model_type"] == "gpt_neox":
            # Transformers 5 calls it lm_head in memory. Every release loads embed_out.
            self.names["embed_out.weight"] = self.names.pop("lm_head.weight")

    def _warn(self, message: str, *, is_another_model: bool) -> None:
        """Note a difference from the config. One that changes what the model computes has to be accepted."""
        finding = catalogue.SHAPE_MISMATCH(message, self.config_path, severity="warning", heuristic=is_another_model)
        self.findings.append(finding)

    def _fit_base(self) -> None:
        """Compare the layers. Embeddings and heads may differ, and Transformers 5 renames some tensors in memory."""
        matches, tensors = self._base_matches(self.names), self.tensors
        if not matches:
            raise self._another_model("the two have no tensor's name in common")
        theirs = matches[0].names
        if unlike := [
            f"{name} is {list(tensors[name].shape)}, not {list(self.base_shapes[other])}"
            for name, other in theirs.items()
            if _IN_A_LAYER.search(name) and tensors[name].shape != self.base_shapes[other]
        ]:
            raise self._another_model(format_names(unlike, 2))
        layered = [name for name in self.base_shapes if _IN_A_LAYER.search(name) and not is_rebuilt_buffer(name)]
        matched = set(theirs.values())
        missing = [name for name in layered if name not in matched]
        foreign = [name for name in tensors if _IN_A_LAYER.search(name) and name not in theirs]
        if missing and not foreign and not self.is_partial:
            raise self._another_model(f"the checkpoint has no {format_names(missing)}")
        if foreign:
            message = f"The base model has no {format_names(foreign, 2)}. Transformers may only have renamed them."
            fix = "Read what from_pretrained reports as missing or unexpected."
            self.findings.append(catalogue.UNCHECKED(message, self.config_path, fix=fix, severity="warning"))
