"""Deciding what an output folder holds, so that `from_pretrained` takes it with no missing or unexpected key."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmend.checkpoints.export.config_matching import Fitting
from shardmend.checkpoints.formats.part import list_folder
from shardmend.checkpoints.loading import auxiliary_files
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.findings import catalogue
from shardmend.findings.acceptance import apply_accepted
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_names
from shardmend.models.families import Config
from shardmend.models.fit import match_config
from shardmend.models.ties import tied_names, ties_embeddings
from shardmend.storage.base import Storage
from shardmend.storage.text import json_bytes
from shardmend.tensors.dtypes import FLOAT32, DType
from shardmend.tensors.tensor import Tensor

_OTHER_TENSORS = "other_tensors"
_DTYPE_KEYS = ("dtype", "torch_dtype")

AreEqual = Callable[[str, str], bool]
"""Whether two weights, by the checkpoint's names, hold the same values."""


class Update(NamedTuple):
    """LoRA's change to a matrix: `scale * B @ A`, by the checkpoint's names."""

    a: str
    b: str
    scale: float
    is_transposed: bool


@dataclass
class Export:
    stems: dict[str, dict[str, str]]
    """For each family of weight files (`model`): the names in it, and the checkpoint's name for each."""
    files: dict[str, bytes] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    model_class: str | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Those in `stems` that are not among the checkpoint's weights: its optimizer's, or a base model's."""
    updates: dict[str, Update] = field(default_factory=dict)
    base_files: set[str] = field(default_factory=set)
    storage: Storage | None = None
    """Where a base model's files are read, if its seal has a say in that."""
    config_path: str = ""
    """The config that was used. The model's own code lies beside it."""
    needs_tokenizer: bool = False


def as_state_dict(weights: Mapping[str, Tensor]) -> Export:
    return Export({"model": {name: name for name in weights}})


def as_transformers(
    checkpoint: LoadedCheckpoint, dtype: DType | None, base: BaseModel | None, are_equal: AreEqual
) -> Export:
    path = checkpoint.paths.path
    fitting = _first_that_fits(checkpoint, base)
    export, config = Export({"model": fitting.names}, findings=fitting.findings), fitting.config
    if checkpoint.owns_config and checkpoint.config is None:
        message = "The checkpoint's own config cannot be read, and that of --base may differ from it."
        fix = "Mend that file."
        finding = catalogue.BAD_SIDE_FILE(message, checkpoint.config_path, fix=fix, severity="warning", heuristic=True)
        export.findings.append(finding)
    if fitting.outside:
        export.stems[_OTHER_TENSORS] = {name: name for name in fitting.outside}
        message = f"The wrapper's own {format_names(fitting.outside)} went to {_OTHER_TENSORS}.safetensors."
        export.findings.append(catalogue.ADJUSTED(message, path, tensors=fitting.outside, severity="warning"))
    if not config:
        export.findings.append(catalogue.NO_CONFIG("There is no config.json, so the output has none.", path))
        return export
    _set_dtype(config, dtype, fitting)
    _drop_tied(fitting, are_equal)
    export.files["config.json"] = json_bytes(_without_private_paths(config))
    export.model_class = _model_class(fitting)
    export.config_path, export.needs_tokenizer = fitting.config_path, "vocab_size" in config
    return export


def add_auxiliary_files(
    export: Export, checkpoint: LoadedCheckpoint, base: BaseModel | None, accepted: Collection[str]
) -> None:
    """Add the tokenizer, the generation config and the model's own code."""
    own = [
        list_folder(checkpoint.storage, folder)
        for folder in auxiliary_files.side_folders(checkpoint.storage, checkpoint.paths)
    ]
    findings: list[Finding] = []
    substitute = catalogue.BAD_SIDE_FILE.id in accepted
    files = auxiliary_files.collect(
        own, base.folder if base else None, export.config_path, findings, substitute=substitute
    )
    export.files = files | export.files
    export.findings += [apply_accepted(finding, accepted) for finding in findings]
    if export.needs_tokenizer and not auxiliary_files.has_tokenizer(files):
        message = "There is no intact tokenizer, so the output has none."
        if only_errors(findings):
            fix = "Copy the tokenizer that the run was trained with into the output."
            export.findings.append(catalogue.NO_TOKENIZER(message, checkpoint.paths.path, fix=fix, severity="warning"))
        else:
            export.findings.append(catalogue.NO_TOKENIZER(message, checkpoint.paths.path))


def _without_private_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Transformers 4 records the folder that a model was loaded from, and never reads it back."""
    return {
        key: _without_private_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key == "_name_or_path" and os.path.isabs(str(value)))
    }


def _configs(checkpoint: LoadedCheckpoint, base: BaseModel | None) -> Iterator[tuple[Config, str]]:
    """The checkpoint's own, then the one that was asked for, then one that merely lies around the checkpoint."""
    own = [(checkpoint.config, checkpoint.config_path)] if checkpoint.config and checkpoint.config_path else []
    if checkpoint.owns_config:
        yield from own
    if base and (found := auxiliary_files.config_in(base.folder.storage, base.folder.path)):
        yield found
    elif base and not own:
        raise ShardmendError(f"Neither the checkpoint nor --base {base.folder.path} has a Transformers config.json.")
    if not checkpoint.owns_config:
        yield from own
    if checkpoint.config_path and not checkpoint.config and not base:
        reason = next(found.message for found in checkpoint.metadata.findings if found.file == checkpoint.config_path)
        fix = f"Mend that file. To use the base model's config, add --base and --accept {catalogue.BAD_SIDE_FILE.id}."
        raise ShardmendError(f"{checkpoint.config_path}: {reason}", fix)


def _first_that_fits(checkpoint: LoadedCheckpoint, base: BaseModel | None) -> Fitting:
    def attempt(config: Config, config_path: str) -> Fitting:
        metadata = checkpoint.metadata
        is_own = checkpoint.owns_config and config_path == checkpoint.config_path
        fitting = Fitting(
            checkpoint.paths.path,
            dict(config),
            config_path,
            checkpoint.metadata.weights,
            base.shapes if base else {},
            saved_together=is_own and checkpoint.paths.is_export,
            is_own_config=is_own,
            is_wrapped="Lightning" in checkpoint.metadata.versions,
            is_partial=bool(metadata.completeness.absent or metadata.completeness.omitted)
            or not metadata.completeness.names_complete,
        )
        if config and not is_own:
            fitting.findings.append(catalogue.ADJUSTED("This is the config that was used.", config_path))
        fitting.run()
        return fitting

    refusals = []
    for config, config_path in _configs(checkpoint, base):
        try:
            return attempt(config, config_path)
        except ShardmendError as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return attempt({}, "")


def _model_class(fitting: Fitting) -> str | None:
    config, classes = fitting.config, fitting.config.get("architectures")
    if fitting.task:
        return f"AutoModelFor{fitting.task}"
    if isinstance(classes, list) and classes and str(classes[0]).isidentifier() and not config.get("auto_map"):
        return str(classes[0])
    model = match_config(config, fitting.names)
    has_head = model and model.head and (model.head in fitting.names or ties_embeddings(config))
    return "AutoModelForCausalLM" if has_head else None


def _drop_tied(fitting: Fitting, are_equal: AreEqual) -> None:
    """Leave out what Transformers ties when it loads, but only if it really is the same."""
    names, tied = fitting.names, tied_names(fitting.config, fitting.names)
    if apart := [name for name, other in tied.items() if not are_equal(names[name], names[other])]:
        fitting.config["tie_word_embeddings"] = False
        message = f"tie_word_embeddings is set to false: {apart[0]} was trained apart from {tied[apart[0]]}."
        fitting.findings.append(catalogue.ADJUSTED(message, fitting.path, tensors=apart, severity="warning"))
        return
    for name in tied:
        del names[name]


def _set_dtype(config: dict[str, Any], dtype: DType | None, fitting: Fitting) -> None:
    """Name a type in which loading rounds no matrix."""
    floats = {tensor.dtype for tensor in fitting.tensors.values() if tensor.dtype.castable and len(tensor.shape) > 1}
    if dtype is None:
        as_saved = fitting.saved_together and any(config.get(key) == f.name for key in _DTYPE_KEYS for f in floats)
        if as_saved or not floats or config.get("quantization_config"):
            return
        widest = max(floats, key=lambda dtype: dtype.itemsize)
        dtype = widest if len(floats) == 1 or widest.itemsize > 2 else FLOAT32
    config |= dict.fromkeys([key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS, dtype.name)
    for name, part in config.items():
        if isinstance(part, dict) and "model_type" in part:
            config[name] = part | {key: dtype.name for key in _DTYPE_KEYS if part.get(key)}
