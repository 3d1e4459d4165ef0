"""Stage 0: a whole optimizer, which knows its parameters only by position.

In 16-bit training a wrapper keeps the fp32 masters with it: one tensor for each parameter or, around a fused
optimizer, one for each group.
"""

from collections.abc import Hashable, Iterable, Iterator
from math import prod
from typing import Any

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.scalars import leading_bytes
from shardmend.checkpoints.containers.torch_file import TorchFile
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.partitions import Zero2Chunks
from shardmend.checkpoints.formats.state_extraction import extract_state, parse_optimizer
from shardmend.checkpoints.metadata import share_copies_with_ties
from shardmend.findings import catalogue
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import ChecksumRange, StoredArray
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.optimizer import OptimizerState, ParamGroup, ParamKey
from shardmend.tensors.positions import AmbiguousParameters, Positions, match_positions_to_names, shape_of
from shardmend.tensors.tensor import Copy, Tensor

_MASTER = "\0master"
"""Until it has a name, a master is one more entry of its parameter's state."""
_SCALER_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "scale_factor", "scale_window", "cur_hysteresis")


def read_optimizer(metadata: MetadataBuilder, file: TorchFile) -> OptimizerState | None:
    """The `optimizer` entry of a file. Call it under `checked.parsing`."""
    saved: Any = extract_state(file, file.value.get("optimizer"))
    if not isinstance(saved, dict):
        return None
    inner = saved.get("optimizer_state_dict", saved)
    if "param_groups" not in inner:  # BF16_Optimizer, of which only rank 0's part is saved
        return OptimizerState(file.path, obstacle="DeepSpeed saved only the first rank's part of it")
    optimizer = parse_optimizer(file.path, inner)
    optimizer.is_flat = "fp32_groups_flat" in saved
    masters = [[flat] for flat in saved["fp32_groups_flat"]] if optimizer.is_flat else saved.get("fp32_groups", ())
    for group, held in zip(optimizer.groups, masters, strict=False):
        for key, master in zip(group.members, held, strict=True):
            optimizer.state.setdefault(key, {})[_MASTER] = checked.expect(master, Tensor, "a master weight")
    if metadata.engine and saved.get("dynamic_loss_scale"):
        metadata.engine.wrapper["loss_scaler"] = {key: saved[key] for key in _SCALER_KEYS if key in saved}
    return optimizer


def join_stages(optimizers: list[OptimizerState]) -> OptimizerState:
    """A pipeline's optimizers as one. Each stage that uses a tied module has the same state for it."""
    joined, seen = OptimizerState(optimizers[0].file, is_flat=optimizers[0].is_flat), set[Hashable]()
    for stage, optimizer in enumerate(optimizers):
        joined.obstacle = joined.obstacle or optimizer.obstacle
        marks = {key: tuple(_checksums(state)) for key, state in optimizer.state.items()}
        own = [
            key for group in optimizer.groups for key in group.members if not marks.get(key) or marks[key] not in seen
        ]
        seen.update(marks.values())
        renamed = optimizer.renamed({key: f"{stage}:{key}" for key in own})
        joined.state |= renamed.state
        joined.groups += [ParamGroup(group.settings, []) for group in renamed.groups[len(joined.groups) :]]
        for whole, part in zip(joined.groups, renamed.groups, strict=False):
            whole.members.extend(part.members)
    return joined


def _first_array(tensor: Tensor) -> StoredArray | None:
    return next((chunk.array for chunk in tensor.copies[-1].chunks), None)


def _checksums(state: dict[str, object]) -> Iterator[int]:
    arrays = (_first_array(value) for value in state.values() if isinstance(value, Tensor) and value.shape)
    return (array.checksum_range.crc for array in arrays if array and array.checksum_range.crc)


def attach(storage: Storage, metadata: MetadataBuilder, optimizer: OptimizerState, names: list[str]) -> None:
    """Add the optimizer of the parameters `names`, and make its masters their authority."""
    for key, state in optimizer.state.items():
        tensors = {name.strip("\0"): value for name, value in state.items() if isinstance(value, Tensor)}
        metadata.optimizer_tensors |= {f"{optimizer.file.rpartition('/')[2]}: {key}.{n}": t for n, t in tensors.items()}
    metadata.has_optimizer |= not optimizer.obstacle
    if optimizer.obstacle:
        metadata.optimizers.append(optimizer)
        return
    parameters = {name: metadata.weights[name] for name in names}
    try:
        named = _by_views(optimizer, parameters) if optimizer.is_flat else _by_position(storage, optimizer, parameters)
    except AmbiguousParameters as why:
        named = OptimizerState(optimizer.file, obstacle=f"it knows its parameters only by position, and {why}")
        if any(_MASTER in state for state in optimizer.state.values()):
            lose_masters(metadata, names)
            message = f"The 16-bit weights stand in for the fp32 ones in the optimizer: {named.obstacle}."
            metadata.findings.append(catalogue.UNCHECKED(message, optimizer.file, severity="warning"))
    for key, state in named.state.items():
        master, held = state.pop(_MASTER, None), parameters[str(key)]
        if isinstance(master, Tensor) and all(copy.dtype != master.dtype for copy in held.copies):
            metadata.weights[str(key)] = held._replace(copies=master.copies + held.copies)
    metadata.weights = share_copies_with_ties(metadata.weights)
    metadata.optimizers.append(named)


def lose_masters(metadata: MetadataBuilder, names: Iterable[str]) -> None:
    """So that a 16-bit weight is not taken for all there was."""
    for name in names:
        tensor = metadata.weights[name]
        if tensor.dtype.itemsize < FLOAT32.itemsize:
            metadata.weights[name] = tensor._replace(copies=(Copy(FLOAT32, ()), *tensor.copies))


def _by_position(storage: Storage, optimizer: OptimizerState, parameters: dict[str, Tensor]) -> OptimizerState:
    """By shapes alone or, since frozen parameters may leave those in doubt, by the masters' values too."""
    states = [{key: optimizer.state.get(key, {}) for key in group.members} for group in optimizer.groups]
    slots: Positions = [{key: shape_of(state) for key, state in group.items()} for group in states]
    try:
        return optimizer.renamed(
            match_positions_to_names(slots, {name: tensor.shape for name, tensor in parameters.items()}, in_order=True)
        )
    except AmbiguousParameters:
        narrow = min(
            (tensor.copies[-1].dtype for tensor in parameters.values()), key=lambda d: d.itemsize, default=None
        )
        if narrow is None or not all(_MASTER in state for group in states for state in group.values()):
            raise

    def mark(tensor: object) -> Hashable:
        array = _first_array(tensor) if isinstance(tensor, Tensor) else None
        return (array.shape, leading_bytes(storage, array, narrow)) if array else ()

    slots = [{key: mark(state[_MASTER]) for key, state in group.items()} for group in states]
    return optimizer.renamed(
        match_positions_to_names(slots, {name: mark(tensor) for name, tensor in parameters.items()}, in_order=True)
    )


def _by_views(optimizer: OptimizerState, parameters: dict[str, Tensor]) -> OptimizerState:
    """The module's parameters are views of one flat tensor for each group, at the places that their masters have."""
    views: dict[ChecksumRange, dict[str, int]] = {}
    for name, tensor in parameters.items():
        if (array := _first_array(tensor)) and array.strides is None:
            start = (array.offset_bytes - array.checksum_range.offset_bytes) // array.dtype.itemsize
            views.setdefault(array.checksum_range, {})[name] = start
    by_size: dict[int, list[dict[str, int]]] = {}
    for starts in views.values():
        by_size.setdefault(sum(parameters[name].numel for name in starts), []).append(starts)
    named = OptimizerState(optimizer.file)
    for group in optimizer.groups:
        state = optimizer.state.get(group.members[0], {}) if len(group.members) == 1 else {}
        numel = prod(shape_of(state) or (0,))
        if len(by_size.get(numel, ())) != 1:
            raise AmbiguousParameters("nothing says which parameters make up each of its flat tensors")
        starts = by_size.pop(numel)[0]
        members: list[ParamKey] = [name for _, name in sorted((start, name) for name, start in starts.items())]
        named.groups.append(ParamGroup(group.settings, members))
        for name, start in starts.items():
            named.state[name] = {key: _cut(value, numel, start, parameters[name]) for key, value in state.items()}
    return named


def _cut(value: object, numel: int, start: int, parameter: Tensor) -> object:
    if not isinstance(value, Tensor) or value.shape != (numel,):
        return value
    chunks = Zero2Chunks([_first_array(value)], numel, start, parameter.numel)
    return Tensor(parameter.shape, (Copy(value.dtype, chunks),), "moment")
