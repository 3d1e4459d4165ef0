"""Joining the model-parallel ranks into one model: the stages of a pipeline, or AutoTP's tensor-parallel ranks.

Several ranks may hold the same part of a weight. The lowest of them then provides it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.unsupported import MEGATRON_FIX
from shardmend.checkpoints.metadata import share_copies_with_ties
from shardmend.findings.errors import ShardmendError, unsupported_layout_error
from shardmend.findings.formatting import shorten
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.tensors.chunks import Box, Chunk, Shape, row_major_strides
from shardmend.tensors.geometry import as_boxes, cover_regions, full_region, is_in_bounds, place_chunk, select
from shardmend.tensors.optimizer import OptimizerState, ParamGroup, ParamKey
from shardmend.tensors.tensor import Copy, Tensor

_EXACT_NAME = re.compile(r"\^((?:[\w]|\\\W)+)\$")
_UNSUPPORTED_LISTS = (
    "parameter_to_average_patterns",
    "parameter_with_2_sub_params_cat_dim_0",
    "autotp_unsupported_parameter_patterns",
)


class Sharding(NamedTuple):
    """How the model-parallel ranks hold one weight of the whole shape `shape`."""

    shape: Shape
    boxes: dict[int, list[tuple[Box, Shape]]] | None = None
    """For each rank, the boxes of its own tensor with their offsets in the whole. None if each holds it whole."""


class AutoTP:
    """AutoTP's `universal_checkpoint_info`. Its patterns are exact names, and are never run as regular expressions."""

    def __init__(self, path: str, info: object, tp_size: int) -> None:
        self._path, self._tp_size = path, tp_size
        if not isinstance(info, dict) or "tp_replicated_parameter_patterns" not in info:
            description = "part of a tensor-parallel checkpoint from Megatron or an early AutoTP, with no sharding map"
            fix = f"With AutoTP, load the checkpoint and call save_16bit_model. {MEGATRON_FIX}"
            raise unsupported_layout_error(path, description, fix)
        with checked.parsing(path):
            affine = info.get("affine_map") or {"version": 1, "params": {}}
            if affine["version"] != 1:
                raise unsupported_layout_error(path, "part of a checkpoint from a newer version of AutoTP")
            self._affine_maps = dict(zip(self._names(affine["params"]), affine["params"].values(), strict=True))
            self._replicated = set(self._names(info["tp_replicated_parameter_patterns"]))
            self._row_parallel = set(self._names(info.get("parameter_with_row_parallelism_patterns", ())))
            fused = [pattern for entry in info.get("parameter_with_sub_params", ()) for pattern in entry["patterns"]]
            unsupported = [pattern for key in _UNSUPPORTED_LISTS for pattern in info.get(key, ())]
            self._unsupported = set(self._names(fused + unsupported))

    def _names(self, patterns: Iterable[str]) -> list[str]:
        matches = [_EXACT_NAME.fullmatch(checked.tensor_name(pattern)) for pattern in patterns]
        if not all(matches):
            raise unsupported_layout_error(self._path, "part of a Megatron tensor-parallel checkpoint", MEGATRON_FIX)
        names = [re.sub(r"\\(\W)", r"\1", match[1]) for match in matches if match]
        unwrapped = strip_wrapper_prefixes(dict.fromkeys(names))
        return [unwrapped[name] for name in names]

    def _unsupported_error(self, name: str) -> ShardmendError:
        description = f"part of an AutoTP checkpoint that fuses, scales or interleaves {shorten(name)}"
        return unsupported_layout_error(self._path, description)

    def sharding(self, name: str, shards: dict[int, Tensor]) -> Sharding:
        """Return how a weight is sharded, given what each rank has of it."""
        first = next(iter(shards.values()))
        if name in self._affine_maps:
            with checked.parsing(self._path):
                return self._parse_affine_map(name, self._affine_maps[name])
        if name in self._unsupported:
            raise self._unsupported_error(name)
        if name in self._replicated or first.role == "buffer":
            return Sharding(first.shape)
        axis = 1 if name in self._row_parallel else 0  # `Linear` stores its weight transposed
        other_axes = {(*tensor.shape[:axis], *tensor.shape[axis + 1 :]) for tensor in shards.values()}
        if len(other_axes) > 1 or any(len(tensor.shape) <= axis for tensor in shards.values()):
            raise self._unsupported_error(name)
        boxes, length = {}, 0
        for rank in range(self._tp_size):  # a lost rank leaves a gap, so its exact width does not matter
            shape = shards.get(rank, first).shape
            offsets = tuple(length if other == axis else 0 for other in range(len(shape)))
            boxes[rank] = [(Box((0,) * len(shape), shape), offsets)]
            length += shape[axis]
        return Sharding((*first.shape[:axis], length, *first.shape[axis + 1 :]), boxes)

    def _parse_affine_map(self, name: str, entry: dict[str, Any]) -> Sharding:
        shape = checked.shape(entry["logical_shape"], "a weight's shape")
        boxes: dict[int, list[tuple[Box, Shape]]] = {}
        for rank, shard in entry["ranks"].items():
            local_shape = checked.shape(shard["shard_shape"], "a shard's shape")
            for piece in shard["pieces"]:
                sizes = checked.shape(piece["shape"], "a chunk's shape")
                if 0 in sizes:
                    continue
                in_shard = _as_box(local_shape, sizes, *piece["dest"])
                in_whole = _as_box(shape, sizes, *piece["source"])
                if in_shard is None or in_whole is None or piece.get("scale", 1) != 1:
                    raise self._unsupported_error(name)
                boxes.setdefault(int(rank), []).append((in_shard, in_whole.offsets))
        return Sharding(shape, boxes)


def _as_box(shape: Shape, sizes: Shape, start: object, strides: object) -> Box | None:
    """Return the box that a strided view of a tensor covers, if it is one."""
    contiguous, offset = row_major_strides(shape), checked.count(start, "a chunk's offset")
    if checked.integers(strides, "a chunk's strides") != contiguous or 0 in shape:
        return None
    box = Box(tuple(offset // stride % size for size, stride in zip(shape, contiguous, strict=True)), sizes)
    return box if is_in_bounds(shape, box) else None


def join(parts: list[MetadataBuilder], auto_tp: AutoTP | None = None) -> MetadataBuilder:
    """Join the metadata of all model-parallel ranks. Without `auto_tp`, a rank holds each of its weights whole."""
    first = next((part for part in parts if part.step is not None), parts[0])
    dp_size = first.world_size or 1
    whole = MetadataBuilder(first.layout, step=first.step, versions=first.versions, in_model_order=first.in_model_order)
    whole.world_size, whole.extras, whole.engine = len(parts) * dp_size, first.extras, first.engine
    whole.omits_frozen, whole.may_omit_frozen = first.omits_frozen, first.may_omit_frozen
    whole.lacks_steps = first.lacks_steps
    shards_by_name: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for mp_rank, part in enumerate(parts):
        part.ranks = {path: mp_rank * dp_size + rank for path, rank in part.ranks.items()}
        whole.add_files_of(part)
        whole.suspect_files |= part.suspect_files
        whole.has_optimizer |= part.has_optimizer
        whole.optimizer_tensors |= {f"slice {mp_rank}: {name}": each for name, each in part.optimizer_tensors.items()}
        for name, tensor in part.weights.items():
            shards_by_name[name][mp_rank] = tensor
    shardings = {}
    for name, shards in shards_by_name.items():
        tensor = next(iter(shards.values()))
        shardings[name] = auto_tp.sharding(tensor.tied_to or name, shards) if auto_tp else Sharding(tensor.shape)
        whole.weights[name] = _join_tensor(shardings[name], shards)
    whole.weights = share_copies_with_ties(whole.weights)
    whole.absent = list(dict.fromkeys(name for part in parts for name in part.absent if name not in whole.weights))
    whole.frozen = None if first.frozen is None else {name for part in parts for name in part.frozen or ()}
    complete = [part.all_names_known for part in parts]
    whole.all_names_known = any(complete) if auto_tp else all(complete)  # tensor-parallel ranks have the same names
    if any(part.optimizers for part in parts):
        optimizers = [part.optimizers[0] if part.optimizers else OptimizerState("") for part in parts]
        whole.optimizers = [join_optimizers(optimizers, shardings)]
    return whole


def _join_tensor(sharding: Sharding, shards: dict[int, Tensor]) -> Tensor:
    """Join the ranks' primary copies, then their second copies, and so on."""
    template = max(shards.values(), key=lambda tensor: len(tensor.copies))
    if sharding.boxes is None and len(shards) == 1:
        return template
    copies = []
    for index, copy in enumerate(template.copies):
        chunks: list[Chunk] = []
        gaps = full_region(sharding.shape)
        for rank, shard in shards.items():
            if gaps and index < len(shard.copies) and shard.copies[index].dtype == copy.dtype:
                placed = _place_in_whole(sharding, rank, shard.shape, shard.copies[index].chunks)
                new_chunks, gaps = cover_regions(sharding.shape, gaps, placed)
                chunks += new_chunks
        copies.append(Copy(copy.dtype, chunks, copy.origin))
    return template._replace(shape=sharding.shape, copies=tuple(copies))


def _place_in_whole(sharding: Sharding, rank: int, local_shape: Shape, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    if sharding.boxes is None:
        if local_shape == sharding.shape:
            yield from chunks
        return
    boxes = list(as_boxes(local_shape, chunks))
    for window, origin in sharding.boxes.get(rank, ()):
        if is_in_bounds(local_shape, window):
            for offsets, array in select(boxes, window):
                yield place_chunk(sharding.shape, tuple(map(sum, zip(origin, offsets, strict=True))), array)


def join_optimizers(optimizers: list[OptimizerState], shardings: dict[str, Sharding]) -> OptimizerState:
    """Join the optimizers of several ranks, which have the same groups, each with its own parameters in them."""
    whole = OptimizerState(next(part.file for part in optimizers if part.file))
    whole.unusable_reason = next((part.unusable_reason for part in optimizers if part.unusable_reason), None)
    whole.has_order = all(part.has_order for part in optimizers)
    states: dict[ParamKey, dict[int, dict[str, object]]] = defaultdict(dict)
    for rank, part in enumerate(optimizers):
        whole.groups += [ParamGroup(group.settings, []) for group in part.groups[len(whole.groups) :]]
        for joined, group in zip(whole.groups, part.groups, strict=False):
            joined.members[:] = dict.fromkeys(joined.members + group.members)
            if any(group.settings.get(key) != joined.settings.get(key) for key in ("name", "weight_decay")):
                whole.unusable_reason = "its model-parallel ranks have different parameter groups"
        for name, state in part.state.items():
            states[name][rank] = state
    for name, by_rank in states.items():
        whole.state[name] = dict(next(iter(by_rank.values())))
        for key, value in whole.state[name].items():
            if isinstance(value, Tensor) and value.shape and key != "step":
                shards = {rank: shard for rank, state in by_rank.items() if isinstance(shard := state.get(key), Tensor)}
                whole.state[name][key] = _join_tensor(shardings.get(str(name), Sharding(value.shape)), shards)
    return whole
