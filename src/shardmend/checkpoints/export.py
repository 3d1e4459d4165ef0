"""Deciding what an output folder holds, so that `from_pretrained` takes it with no missing or unexpected key."""

from dataclasses import dataclass, field
from typing import Any

from shardmend.architectures.families import Config, blueprint_of
from shardmend.architectures.fit import Fit, common_wrapper, fit, is_language_model, roots_of
from shardmend.architectures.ties import tied_names, ties_embeddings
from shardmend.checkpoints import companions
from shardmend.checkpoints.assemble import Assembled
from shardmend.checkpoints.shapes import differences
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.words import some
from shardmend.formats.part import Folder, list_folder
from shardmend.storage.text import json_bytes
from shardmend.tensors.description import Tensor
from shardmend.tensors.dtypes import FLOAT32, DType
from shardmend.tensors.names import is_adapter_name
from shardmend.transfer.executor import Executor
from shardmend.transfer.plan import Source, tasks_for

OTHER_TENSORS = "other_tensors"
_AS_STATE_DICT = "To get the tensors under their own names, add --as state-dict."
_DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass
class Export:
    stems: dict[str, dict[str, str]]
    """For each family of weight files (`model`): the names in it, and the checkpoint's name for each."""
    files: dict[str, bytes] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    model_class: str | None = None


def as_state_dict(weights: dict[str, Tensor]) -> Export:
    return Export({"model": {name: name for name in weights}})


def as_transformers(source: Assembled, weights: dict[str, Tensor], dtype: DType | None, base: Folder | None) -> Export:
    path = source.located.path
    if any(map(is_adapter_name, weights)):
        raise ShardmendError(
            f"{path} holds a PEFT adapter, and shardmend does not write adapter folders yet.", _AS_STATE_DICT
        )
    export = as_state_dict(weights)
    folders = [
        list_folder(source.storage, folder) for folder in companions.side_folders(source.storage, source.located)
    ]
    config, config_path = _choose_config(source, base, export.findings)
    _remove_wrapper(export, source, weights, config)
    if config is None:
        export.findings.append(catalogue.NO_CONFIG("There is no config.json, so the output has none.", path))
    else:
        config = dict(config)
        model = {name: weights[original] for name, original in export.stems["model"].items()}
        _fit_config(export, config, config_path, model)
        _drop_tied(export, config, source, model)
        _set_dtype(config, dtype, model, is_export=source.located.weights[0].kind == "export")
    config_folder = source.storage.parent(config_path) if config_path else None
    export.files = companions.collect(folders + ([base] if base else []), config_folder, export.findings)
    if config is not None:
        export.files["config.json"] = json_bytes(config)
        export.model_class = _model_class(config, export.stems["model"])
        if "vocab_size" in config and not companions.has_tokenizer(export.files):
            export.findings.append(catalogue.NO_TOKENIZER("There is no tokenizer, so the output has none.", path))
    return export


def _model_class(config: Config, names: dict[str, str]) -> str | None:
    classes = config.get("architectures")
    if isinstance(classes, list) and classes and str(classes[0]).isidentifier() and not config.get("auto_map"):
        return str(classes[0])
    model = fit(config, names)
    return "AutoModelForCausalLM" if model and model.head and (model.head in names or ties_embeddings(config)) else None


def _choose_config(source: Assembled, base: Folder | None, findings: list[Finding]) -> tuple[Config | None, str]:
    if source.config is not None and source.config_path:
        if source.storage.parent(source.config_path) in source.located.outer:
            findings.append(
                catalogue.ADJUSTED("The config is from the folder around the checkpoint.", source.config_path)
            )
        return source.config, source.config_path
    if base:
        found = companions.config_in(base.storage, base.path)
        if found is None:
            raise ShardmendError(f"Neither the checkpoint nor --base {base.path} has a Transformers config.json.")
        findings.append(catalogue.ADJUSTED("The checkpoint has no config, so this one is used.", found[1]))
        return found
    if source.config_path:
        reason = next(found.message for found in source.description.findings if found.file == source.config_path)
        raise ShardmendError(f"{source.config_path}: {reason}", "Mend that file, or take a config from --base.")
    return None, ""


def _remove_wrapper(export: Export, source: Assembled, weights: dict[str, Tensor], config: Config | None) -> None:
    path, roots = source.located.path, roots_of(config or {}, weights)
    if len(roots) > 1:
        raise ShardmendError(
            f"{path} holds the model of its config more than once, under {some([repr(root) for root in roots])}.",
            f"Choose one with --key and the attribute that holds it. {_AS_STATE_DICT}",
        )
    saved_by_transformers = source.located.weights[0].kind == "export" and source.config is not None
    if model := fit(config or {}, weights):
        wrapper = model.wrapper
    elif not saved_by_transformers and (config or "Lightning" in (source.description.written_by or "")):
        wrapper = common_wrapper([name for name, tensor in weights.items() if len(tensor.shape) > 1])
    else:
        wrapper = ""
    if not wrapper:
        return
    export.stems["model"] = {name.removeprefix(wrapper): name for name in weights if name.startswith(wrapper)}
    export.findings.append(catalogue.ADJUSTED(f"The wrapper's {wrapper!r} is removed from every name.", path))
    if outside := [name for name in weights if not name.startswith(wrapper)]:
        export.stems[OTHER_TENSORS] = {name: name for name in outside}
        message = f"{some(outside)} belong to the wrapper, not the model, and are in {OTHER_TENSORS}.safetensors."
        export.findings.append(catalogue.ADJUSTED(message, path, tensors=outside, severity="warning"))


def _fit_config(export: Export, config: dict[str, Any], config_path: str, weights: dict[str, Tensor]) -> None:
    """Refuse a config of another model. Mend one that differs only as fine-tuning makes it differ."""
    model = fit(config, weights)
    if model is None:
        if (blueprint := blueprint_of(config)) and not config.get("auto_map"):
            raise _another_model(config_path, f"it needs {blueprint.embedding}")
        return
    names = export.stems["model"]
    if model.missing == [model.embedding] and model.head in weights and ties_embeddings(config):
        names[model.embedding] = names.pop(str(model.head))
        weights[model.embedding] = weights.pop(str(model.head))
    rows = weights[model.embedding].shape[:1] if model.embedding in weights else ()
    if rows and rows != model.shapes[model.embedding][:1]:
        message = f"vocab_size is set to {rows[0]}, from {config['vocab_size']}: the embeddings were resized."
        export.findings.append(catalogue.ADJUSTED(message, config_path))
        config["vocab_size"] = rows[0]
    model = fit(config, weights) or model
    if found := differences(model, weights):
        raise _another_model(config_path, some(found.values(), 2))
    if model.missing:
        raise ShardmendError(
            f"The checkpoint has no {some(model.missing)}, which the model of {config_path} needs.", _AS_STATE_DICT
        )
    _warn_of_other_keys(export, config, config_path, model)
    if model.head == "lm_head.weight" and config["model_type"] == "gpt_neox":
        # Transformers 5 calls it lm_head in memory. Every release loads embed_out.
        names["embed_out.weight"] = names.pop("lm_head.weight")
        weights["embed_out.weight"] = weights.pop("lm_head.weight")


def _another_model(config_path: str, how: str) -> ShardmendError:
    return ShardmendError(
        f"{config_path} describes another model than the weights are: {how}.",
        f"Use the config that the model was trained with. {_AS_STATE_DICT}",
    )


def _warn_of_other_keys(export: Export, config: Config, config_path: str, model: Fit) -> None:
    if model.foreign and not config.get("add_cross_attention"):
        message = f"A stock {config['model_type']} model has no {some(model.foreign)}, and will not load them."
        export.findings.append(catalogue.SHAPE_MISMATCH(message, config_path, severity="warning"))
    if model.head is None and is_language_model(config) and not ties_embeddings(config):
        message = "It describes a language model, and the weights are only its body. Load them with AutoModel."
        export.findings.append(catalogue.SHAPE_MISMATCH(message, config_path, severity="warning"))


def _drop_tied(export: Export, config: dict[str, Any], source: Assembled, weights: dict[str, Tensor]) -> None:
    """Leave out what Transformers ties when it loads, but only if it really is the same."""
    names, tied = export.stems["model"], tied_names(config, weights)
    if apart := [name for name, other in tied.items() if not _are_equal(source, weights[name], weights[other])]:
        config["tie_word_embeddings"] = False
        message = f"tie_word_embeddings is set to false: {apart[0]} was trained apart from {tied[apart[0]]}."
        export.findings.append(catalogue.ADJUSTED(message, source.located.path, tensors=apart, severity="warning"))
        return
    for name in tied:
        del names[name]


def _are_equal(source: Assembled, first: Tensor, second: Tensor) -> bool:
    """DCP stores a tied weight under each of its names, with nothing to say that they are one."""
    if first.shape != second.shape or first.copies == second.copies:
        return first.shape == second.shape
    executor = Executor(source.storage)
    sources = [Source(key, t.shape, first.dtype, t.copies[0].pieces) for key, t in (("1", first), ("2", second))]
    executor.run(tasks_for(None, 0, sources), digest=True)
    return executor.digest("1") == executor.digest("2")


def _set_dtype(config: dict[str, Any], dtype: DType | None, weights: dict[str, Tensor], *, is_export: bool) -> None:
    """Name a type in which loading rounds no matrix."""
    floats = {tensor.dtype for tensor in weights.values() if tensor.dtype.castable and len(tensor.shape) > 1}
    if dtype is None:
        stated = {config.get(key) for key in _DTYPE_KEYS if isinstance(config.get(key), str)}
        if not floats or config.get("quantization_config") or (is_export and stated & {f.name for f in floats}):
            return
        widest = max(floats, key=lambda dtype: dtype.itemsize)
        dtype = widest if len(floats) == 1 or widest.itemsize > 2 else FLOAT32
    config |= dict.fromkeys([key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS, dtype.name)
    for name, part in config.items():
        if isinstance(part, dict) and "model_type" in part:
            config[name] = part | {key: dtype.name for key in _DTYPE_KEYS if part.get(key)}
