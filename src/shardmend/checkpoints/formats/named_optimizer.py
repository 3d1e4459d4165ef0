"""What `merge --optimizer` writes: `<parameter>.<state key>` in safetensors files, and the groups in JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder, Part, ReadOptions
from shardmend.checkpoints.formats.state_extraction import optimizer_from
from shardmend.checkpoints.formats.transformers_folder import numbered_shards
from shardmend.checkpoints.formats.weights_file import read_weights_file
from shardmend.checkpoints.metadata import Layout
from shardmend.findings.errors import DamagedFileError, unsupported_layout_error
from shardmend.storage.text import read_json
from shardmend.tensors.dtypes import FLOAT32, FLOAT64
from shardmend.tensors.optimizer import ParamGroup, Scalar
from shardmend.tensors.tensor import unsharded_tensor

STEM = "optimizer"
GROUPS_FILE = "optimizer.json"
SCHEMA = 1
_FILE = re.compile(r"optimizer((-\d{5}-of-\d{5})?\.safetensors|\.safetensors\.index\.json|\.json)")
_MOST_ITEMS = 64
_MOST_LEVELS = 2


def render_groups(groups: list[ParamGroup], numbers: Mapping[str, object]) -> bytes:
    """Render `optimizer.json`. `numbers` is the state that was a Python number, by its key in the tensor files."""
    listed, tensors = [], []
    for settings, names in groups:
        listed.append({key: value for key, value in settings.items() if is_plain(value)} | {"params": names})
        tensors.append({key: value.dtype.name for key, value in settings.items() if isinstance(value, Scalar)})
    document = {"schema": SCHEMA, "param_groups": listed, "tensor_settings": tensors, "numbers": numbers}
    return json.dumps(document, indent=1, default=lambda number: number.value).encode() + b"\n"


def is_plain(value: object, levels: int = _MOST_LEVELS) -> bool:
    """Whether JSON can hold a setting. It cannot hold a type or a function."""
    if isinstance(value, (tuple, list)):
        return levels > 0 and len(value) <= _MOST_ITEMS and all(is_plain(item, levels - 1) for item in value)
    return value is None or isinstance(value, (bool, int, float, str, Scalar))


def _restore_types(document: dict[str, Any], state: dict[str, dict[str, object]]) -> None:
    """Give back the types that JSON and safetensors do not keep."""
    for key, number in document.get("numbers", {}).items():
        name, _, entry = key.rpartition(".")
        state.setdefault(name, {})[entry] = number
    for group, dtypes in zip(document["param_groups"], document.get("tensor_settings", ()), strict=False):
        for key, dtype in dtypes.items():
            group[key] = Scalar(float(group[key]), FLOAT64 if dtype == FLOAT64.name else FLOAT32)
    for group in document["param_groups"]:
        if isinstance(group.get("betas"), list):
            group["betas"] = tuple(group["betas"])


def find(folder: Folder) -> Iterator[Part]:
    names = list(filter(_FILE.fullmatch, folder.files()))
    if GROUPS_FILE in names and (len(names) > 1 or "shardmend.json" in folder.entries):
        shards = [name for name in names if name.endswith(".safetensors")]
        path = folder.path_of(shards[0] if shards else GROUPS_FILE)
        yield Part("support", path, frozenset(names), partial(_read, folder, shards))


def _read(folder: Folder, shards: list[str], request: ReadOptions) -> MetadataBuilder:
    """No framework resumes from these files, so they do not make a checkpoint resumable."""
    metadata, path = MetadataBuilder(Layout("safetensors file", is_sharded=False)), folder.path_of(GROUPS_FILE)
    for name in numbered_shards(folder, shards) or [f"{STEM}.safetensors"] if request.optimizer else ():
        metadata.files.append(folder.path_of(name))
        try:
            arrays = read_weights_file(folder.storage, folder.path_of(name), metadata)
            metadata.optimizer_tensors |= {key: unsharded_tensor(array, "moment") for key, array in arrays.items()}
        except DamagedFileError as fault:
            metadata.findings.append(fault.finding)
    if request.include_optimizer_state:
        document, state = read_json(folder.storage, path), dict[str, dict[str, object]]()
        if document.get("schema") != SCHEMA:
            raise unsupported_layout_error(path, "a list of groups of another kind, or of a later release")
        for key, tensor in metadata.optimizer_tensors.items():
            state.setdefault(key.rpartition(".")[0], {})[key.rpartition(".")[2]] = tensor
        with checked.parsing(path):
            _restore_types(document, state)
            metadata.optimizers = [optimizer_from(path, document | {"state": state})]
    return metadata
