"""The part of `diff` that is not weights: config, generation config, tokenizer and chat template."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardmend.checkpoints.export.adapter_config import adapter_config_of
from shardmend.checkpoints.formats.part import list_folder
from shardmend.checkpoints.loading import auxiliary_files
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names, shorten
from shardmend.models.ties import ties_embeddings

_VOCABULARIES = ("vocab", "vocab.json", "added_tokens.json", "added_tokens_decoder")
# These say how or where a model was saved, not what it is.
_INCIDENTAL = frozenset(
    {"transformers_version", "dtype", "torch_dtype", "_name_or_path", "name_or_path", "use_cache", "architectures"}
    | {"_from_model_config", "_commit_hash", "is_local", "local_files_only", "chat_template", "tokenizer_file"}
    | {"truncation", "padding", "_attn_implementation_autoset", "peft_version", "inference_mode"}
)


def compare_auxiliary_files(first: LoadedCheckpoint, second: LoadedCheckpoint) -> Iterator[Finding]:
    a, b = _companions_of(first), _companions_of(second)
    for kind in dict.fromkeys([*a, *b]):
        if kind not in a or kind not in b:
            lacking, theirs = (second, b) if kind in a else (first, a)
            if kind == "chat template" and "tokenizer" in theirs:
                yield catalogue.DIFFERENT(
                    "Its tokenizer has no chat template, and the other has one.", lacking.paths.path
                )
            else:
                yield catalogue.UNCHECKED(f"It has no {kind}, so that was not compared.", lacking.paths.path)
            continue
        one_sided: list[str] = []
        if changes := list(_changes(a[kind], b[kind], "", one_sided)):
            yield catalogue.DIFFERENT(f"The {kind} differs: {format_names(changes)}.", second.paths.path)
        if one_sided:
            message = f"Only one side's {kind} has {format_names(one_sided, 5)}. That matters unless it is the default."
            yield catalogue.UNCHECKED(message, second.paths.path, severity="warning")


def _companions_of(checkpoint: LoadedCheckpoint) -> dict[str, object]:
    folders = [
        list_folder(checkpoint.storage, path)
        for path in auxiliary_files.auxiliary_folders(checkpoint.storage, checkpoint.paths)
    ]
    parsed = {
        name: _parsed(name, data)
        for name, data in auxiliary_files.collect_auxiliary_files(folders, None, "", []).items()
    }
    templates = {name: text for name, text in parsed.items() if "chat_template" in name}
    settings = parsed.get("tokenizer_config.json")
    # Transformers has kept the template in three places over time.
    legacy = [
        held.get("chat_template")
        for held in (templates.pop("chat_template.json", None), settings)
        if isinstance(held, dict)
    ]
    main = next(filter(None, [templates.pop("chat_template.jinja", None), *legacy]), None)
    found = {
        "config": checkpoint.config and _in_one_spelling(checkpoint.config),
        "adapter config": _adapter_config(checkpoint),
        "generation config": parsed.get("generation_config.json"),
        "tokenizer": {name: value for name, value in parsed.items() if auxiliary_files.has_tokenizer([name])},
        "chat template": {"the template": main, **templates} if main else templates,
    }
    return {kind: value for kind, value in found.items() if value}


def _in_one_spelling(config: Mapping[str, Any]) -> dict[str, Any]:
    """Transformers 5 joins `rope_theta` and `rope_scaling` into `rope_parameters`."""
    plain = {key: value for key, value in config.items() if key not in ("rope_theta", "rope_scaling")}
    parts = [{"rope_theta": config.get("rope_theta")}, config.get("rope_scaling"), config.get("rope_parameters")]
    rope = {key: value for part in parts if isinstance(part, dict) for key, value in part.items() if value is not None}
    if rope:
        plain["rope_parameters"] = {"rope_type": rope.pop("type", "default")} | rope
    return plain | {"tie_word_embeddings": ties_embeddings(config)}


def _adapter_config(checkpoint: LoadedCheckpoint) -> dict[str, object] | None:
    try:
        config = adapter_config_of(checkpoint) or {}
    except DamagedFileError:
        return None
    # PEFT writes its sets of module names in any order.
    return {key: sorted(map(str, value)) if isinstance(value, list) else value for key, value in config.items()}


def _parsed(name: str, data: bytes) -> Any:
    try:
        return json.loads(data) if name.endswith(".json") else data.decode().replace("\r\n", "\n")
    except (ValueError, RecursionError):
        return data


def _changes(a: object, b: object, where: str, one_sided: list[str]) -> Iterator[str]:
    """A setting that only one side states is left to its default there, and releases differ in which they write."""
    if isinstance(a, Mapping) and isinstance(b, Mapping) and where.count(" ") < 8 and not where.endswith(_VOCABULARIES):
        for key in (key for key in {**a, **b} if key not in _INCIDENTAL):
            if key in a and key in b:
                yield from _changes(a[key], b[key], f"{where} {key}".lstrip(), one_sided)
            elif a.get(key, b.get(key)) is not None:
                one_sided.append(f"{where} {key}".lstrip())
    elif a != b:
        short = all(not isinstance(value, (dict, list, bytes)) and len(str(value)) < 40 for value in (a, b))
        yield f"{shorten(where)} is {a!r} against {b!r}" if short else shorten(where)
