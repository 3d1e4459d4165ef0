"""One file that holds a whole state: a model, a model nested beside its optimizer, or only support state."""

import math
import re
from collections.abc import Iterator
from functools import partial

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import Instance
from shardmend.checkpoints.containers.safetensors import is_safetensors
from shardmend.checkpoints.containers.scalars import read_scalar
from shardmend.checkpoints.containers.torch_file import (
    TorchFile,
    TorchOpener,
    is_parameter,
    is_tensor,
    is_torch_file,
    scan_for_code,
)
from shardmend.checkpoints.formats import state_tree
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder, Part, ReadOptions
from shardmend.checkpoints.formats.state_extraction import extract_state, take_apart
from shardmend.checkpoints.formats.unsupported import OTHER_FILES
from shardmend.checkpoints.formats.weights_file import add_weights, read_weights_file
from shardmend.checkpoints.metadata import CheckpointMetadata, Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, ShardmendError, unsupported_layout_error
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_command
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.storage.base import Storage
from shardmend.storage.text import size_of
from shardmend.tensors.optimizer import OptimizerState
from shardmend.tensors.tensor import unsharded_tensor

_SUPPORT = re.compile(
    r"(optim(izer)?|(lr_)?scheduler|scaler|rng_state|random_states|training_args|sampler|meta|custom_checkpoint"
    r"|dl_state_dict|extra_state)([-_](state(_dict)?|rank|step)?[-_]?\d*)?\.(pt|pth|bin|pkl)"
)
_WEIGHTS = re.compile(r"[^.].*\.(pt|pth|pth\.tar|bin|ckpt|safetensors)", re.DOTALL)
FSDP_FULL = "pytorch_model_fsdp.bin"
_CARRIED = {"scheduler": "lr_scheduler", "lr_scheduler": "lr_scheduler", "scaler": "scaler"}
"""Files, and the extras that they hold."""
EXTRAS_FILE = "extra_state.pt"


def is_carried(name: str) -> bool:
    """Whether a reader takes this support file's content along, so that a writer need not copy it."""
    return "optim" in name or name.startswith(("extra_state", "latest")) or "_rank_" in name


def find_fsdp_full(folder: Folder) -> Iterator[Part]:
    if FSDP_FULL in folder.files():
        yield lone_file(folder, FSDP_FULL)._replace(kind="training")


def find(folder: Folder) -> Iterator[Part]:
    for name in folder.files():
        if _SUPPORT.fullmatch(name):
            path = folder.path_of(name)
            yield Part("support", path, frozenset([name]), partial(_read_support, folder.storage, path))
        elif _WEIGHTS.fullmatch(name):
            yield lone_file(folder, name)


def lone_file(folder: Folder, name: str) -> Part:
    path = folder.path_of(name)
    return Part("loose", path, frozenset([name]), partial(_read_lone, folder.storage, path))


def _read_lone(storage: Storage, path: str, request: ReadOptions) -> MetadataBuilder:
    metadata = MetadataBuilder(Layout("torch file", is_sharded=False), files=[path])
    for suffix, kind in OTHER_FILES.items():
        if path.endswith(suffix):
            raise unsupported_layout_error(path, kind)
    try:
        head = storage.read(path, 0, min(size_of(storage, path), 32))
        if is_torch_file(head):
            with checked.parsing(path):
                _describe(metadata, TorchOpener(storage).open(path), request)
        elif is_safetensors(head):
            metadata.layout = Layout("safetensors file", is_sharded=False)
            arrays = read_weights_file(storage, path, request, metadata)
            add_weights(metadata, {bare: arrays[name] for name, bare in strip_wrapper_prefixes(arrays).items()})
        elif any(head) and not path.endswith(FSDP_FULL):
            raise ShardmendError(
                f"{path} is no checkpoint: it is neither a torch.save file nor a safetensors file.",
                "`logs` reads a log, `lint` a config or script, and this takes either: "
                f"{format_command('doctor', path)}",
            )
        else:
            raise checked.malformed(path, "it does not start as a torch.save file does")
    except DamagedFileError as fault:
        # With no other file to say that this was a checkpoint, a strange one is only "not understood".
        if fault.finding.id == catalogue.MALFORMED.id and not path.endswith(FSDP_FULL):
            raise
        return MetadataBuilder(metadata.layout, names_complete=False, files=[path], findings=[fault.finding])
    return metadata


def _describe(metadata: MetadataBuilder, file: TorchFile, request: ReadOptions) -> None:
    top = file.value if isinstance(file.value, dict) else {}
    if "ds_version" in top and ("param_shapes" in top or "optimizer_state_dict" in top):
        raise ShardmendError(
            f"{file.path} is one file of a DeepSpeed checkpoint, under another name.",
            "Put it back among the other files, with the name that DeepSpeed gave it.",
        )
    entries = dict(state_tree.leaves(file.value, file.pickle_bytes))
    tensors = {path: value for path, value in entries.items() if isinstance(value, Instance) and is_tensor(value)}
    others = [path for path in entries if path not in tensors]
    found = state_tree.split(
        file.path,
        {path: _is_matrix(file, value) for path, value in tensors.items()},
        others,
        every_key=request.every_key,
    )
    beside_weights = {path[:-1] for path in found.weights.values()}
    for path in others:
        value = entries[path]
        if isinstance(value, Instance) and path[:-1] in beside_weights and path[-1:] and path[-1].endswith(".weight"):
            raise unsupported_layout_error(
                file.path, f"a file with weights of the class {value.kind if value.name else '?'}"
            )
    arrays = {name: file.array(tensors[path]) for name, path in found.weights.items()}
    add_weights(metadata, arrays, {name for name, path in found.weights.items() if is_parameter(tensors[path])})
    metadata.has_optimizer = found.has_optimizer
    if request.optimizer:
        metadata.checksum_ranges = file.records()
        for name, path in found.optimizer.items():
            metadata.optimizer_tensors[name] = unsharded_tensor(file.array(tensors[path]), "moment")
    if request.include_optimizer_state and isinstance(file.value, dict):
        # A pickled module's tensors are not entries of the state. The module as a whole is.
        places = {path[:depth] for path in found.weights.values() for depth in range(len(path) + 1)}
        modules = [
            (key,)
            for key, value in top.items()
            if isinstance(key, str) and (key,) in places and isinstance(value, Instance)
        ]
        state = extract_state(file, {key: value for key, value in top.items() if (key,) not in modules})
        metadata.optimizers, metadata.extras = take_apart(file.path, state, found.weights.values())
    metadata.in_order = True
    metadata.findings += found.findings + file.findings()
    _note_progress(metadata, top)


def _is_matrix(file: TorchFile, value: Instance) -> bool:
    try:
        array = file.array(value)
    except ShardmendError:
        return True  # of a kind that is refused if it turns out to be a weight
    return is_parameter(value) or (array.dtype.castable and len(array.shape) > 1)


def _note_progress(metadata: MetadataBuilder, top: dict[object, object]) -> None:
    steps = (top.get(key) for key in ("global_step", "step", "iter_num", "iteration"))
    metadata.step = next((step for step in steps if type(step) is int and step < 2**63), None)
    if isinstance(version := top.get("pytorch-lightning_version"), str):
        metadata.versions = {"Lightning": version[:20]}


def _read_support(storage: Storage, path: str, request: ReadOptions, name: str = "") -> MetadataBuilder:
    metadata = MetadataBuilder(Layout("torch file", is_sharded=False), files=[path])
    name = name or path.rpartition("/")[2]
    if not request.optimizer and name != "meta.pt":
        return metadata
    try:
        head = storage.read(path, 0, min(size_of(storage, path), 32))
        if head.startswith(b"\x80") and not is_torch_file(head):
            raise unsupported_layout_error(path, "a plain pickle")
        with checked.parsing(path):
            file = TorchOpener(storage).open(path)
            metadata.checksum_ranges = file.records()
            metadata.findings += [found for found in file.findings() if request.optimizer or found.severity != "error"]
            if name in ("meta.pt", EXTRAS_FILE) and isinstance(file.value, dict):
                _note_progress(metadata, file.value)
            if request.include_optimizer_state:
                _carry_support(metadata, name, file)
            if name.startswith("optim"):
                metadata.has_optimizer = True
                for key, value in state_tree.leaves(file.value, file.pickle_bytes):
                    if is_tensor(value):
                        tensor = unsharded_tensor(file.array(value), "moment")
                        metadata.optimizer_tensors[checked.tensor_name(".".join(key))] = tensor
                        if key[-1:] == ("step",) and not math.isnan(step := read_scalar(storage, file.array(value))):
                            metadata.optimizer_step = max(metadata.optimizer_step or 0, int(step))
    except DamagedFileError as fault:
        metadata.findings += [fault.finding] if request.optimizer else []
    except ShardmendError as error:
        metadata.findings.append(catalogue.UNCHECKED(f"Its values were not checked. {error}", path))
        if request.optimizer:
            metadata.findings += _code_in_unread_file(storage, path)
        metadata.optimizers = [OptimizerState(path, obstacle="it cannot be read")] * name.startswith("optim")
    return metadata


def _code_in_unread_file(storage: Storage, path: str) -> list[Finding]:
    """A resumed job loads this file, so its pickle matters even though its values cannot be read."""
    try:
        return scan_for_code(storage, path)
    except ShardmendError:
        return [catalogue.PICKLED_CODE("Its pickle cannot be inspected, so it may run code.", path, heuristic=True)]


def read_named_support(storage: Storage, path: str) -> CheckpointMetadata:
    """A file of an optimizer, a scheduler or a scaler, whatever it is called."""
    with checked.parsing(path):
        keys = checked.expect(TorchOpener(storage).open(path).value, dict, "its pickle").keys()
    kinds = {"param_groups": "optimizer.pt", "last_epoch": "scheduler.pt", "scale": "scaler.pt"}
    name = next((name for key, name in kinds.items() if key in keys), None)
    if name is None:
        raise ShardmendError(f"{path} is not the state dict of an optimizer, a scheduler or a scaler.")
    return _read_support(storage, path, ReadOptions(optimizer=True, include_optimizer_state=True), name).build()


def _carry_support(metadata: MetadataBuilder, name: str, file: TorchFile) -> None:
    if name.startswith("optim"):
        metadata.optimizers = take_apart(file.path, extract_state(file, file.value), ())[0]
    elif key := _CARRIED.get(name.rpartition(".")[0]):
        metadata.extras = {key: extract_state(file, file.value)}
    elif name == EXTRAS_FILE and isinstance(file.value, dict):
        metadata.extras = {state_tree.key_text(key): value for key, value in extract_state(file, file.value).items()}
