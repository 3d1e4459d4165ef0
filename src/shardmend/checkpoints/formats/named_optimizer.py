"""What `merge --optimizer` writes: `<parameter>.<state key>` in safetensors files, and the groups in JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder, Part, ReadOptions
from shardmend.checkpoints.formats.state_extraction import parse_optimizer
from shardmend.checkpoints.formats.transformers_folder import expected_shards, read_shards
from shardmend.checkpoints.metadata import Layout
from shardmend.findings.errors import unsupported_layout_error
from shardmend.storage.text import read_json
from shardmend.tensors.dtypes import FLOAT32, FLOAT64
from shardmend.tensors.optimizer import ParamGroup, Scalar
from shardmend.tensors.tensor import unsharded_tensor

STEM = "optimizer"
GROUPS_FILE = "optimizer.json"
SCHEMA = 1
_FILE = re.compile(r"optimizer((-\d{5}-of-\d{5})?\.safetensors|\.safetensors\.index\.json|\.json)")
_MAX_LIST_LENGTH = 64
_MAX_LIST_DEPTH = 2


def render_groups(groups: list[ParamGroup], numbers: Mapping[str, object], *, was_converted: bool) -> bytes:
    """Return `optimizer.json`. `numbers` is the state that was a Python number, by its key in the tensor files."""
    param_groups, dtypes = [], []
    for settings, names in groups:
        param_groups.append({key: value for key, value in settings.items() if is_plain(value)} | {"params": names})
        dtypes.append({key: value.dtype.name for key, value in settings.items() if isinstance(value, Scalar)})
    document = {"schema": SCHEMA, "param_groups": param_groups, "tensor_settings": dtypes, "numbers": numbers}
    if was_converted:
        document["converted"] = True
    return json.dumps(document, indent=1, default=lambda scalar: scalar.value).encode() + b"\n"


def is_plain(value: object, max_depth: int = _MAX_LIST_DEPTH) -> bool:
    """Return whether JSON can hold a setting. It cannot hold a type or a function."""
    if isinstance(value, (tuple, list)):
        return max_depth > 0 and len(value) <= _MAX_LIST_LENGTH and all(is_plain(item, max_depth - 1) for item in value)
    return value is None or isinstance(value, (bool, int, float, str, Scalar))


def find(folder: Folder) -> Iterator[Part]:
    """Yield the optimizer's files as one part."""
    names = list(filter(_FILE.fullmatch, folder.files()))
    if GROUPS_FILE in names and (len(names) > 1 or manifest.NAME in folder.entries):
        shards = [name for name in names if name.endswith(".safetensors")]
        path = folder.path_of(shards[0] if shards else GROUPS_FILE)
        yield Part("support", path, frozenset(names), partial(_read, folder, shards))


def _read(folder: Folder, on_disk: list[str], options: ReadOptions) -> MetadataBuilder:
    # No framework resumes from these files, so `has_optimizer` stays false.
    metadata = MetadataBuilder(Layout("safetensors file", is_sharded=False))
    if options.optimizer:
        names = expected_shards(folder, on_disk) or [f"{STEM}.safetensors"]
        for arrays in read_shards(folder, names, metadata).values():
            metadata.optimizer_tensors |= {key: unsharded_tensor(array, "moment") for key, array in arrays.items()}
    if options.optimizer_by_parameter:
        path = folder.path_of(GROUPS_FILE)
        document: dict[str, Any] = read_json(folder.storage, path)
        if document.get("schema") != SCHEMA:
            raise unsupported_layout_error(path, "a list of parameter groups from another program or a later release")
        with checked.parsing(path):
            state: dict[str, dict[str, object]] = {}
            for key, value in [*metadata.optimizer_tensors.items(), *document.get("numbers", {}).items()]:
                name, _, state_key = key.rpartition(".")
                state.setdefault(name, {})[state_key] = value
            _restore_setting_types(document)
            metadata.optimizers = [parse_optimizer(path, document | {"state": state})]
            metadata.optimizers[0].was_converted = document.get("converted") is True
    return metadata


def _restore_setting_types(document: dict[str, Any]) -> None:
    """Restore the tensors and tuples among the groups' settings, which JSON turned into numbers and lists."""
    for group, dtypes in zip(document["param_groups"], document.get("tensor_settings", ()), strict=False):
        for key, dtype in dtypes.items():
            group[key] = Scalar(float(group[key]), FLOAT64 if dtype == FLOAT64.name else FLOAT32)
    for group in document["param_groups"]:
        if isinstance(group.get("betas"), list):
            group["betas"] = tuple(group["betas"])
