"""One model from its slices: the stages of a pipeline, or AutoTP's tensor-parallel ranks.

Both may hold a weight more than once. The lowest slice that has a part of it gives that part.
"""

import re
from collections.abc import Callable, Iterable, Iterator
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
from shardmend.tensors.optimizer import OptimizerState, ParamGroup
from shardmend.tensors.tensor import Copy, Tensor

_EXACT_NAME = re.compile(r"\^((?:[\w]|\\\W)+)\$")
_OPAQUE_LISTS = ("parameter_to_average_patterns", "parameter_with_2_sub_params_cat_dim_0")


class SliceLayout(NamedTuple):
    """How the slices hold one weight."""

    shape: Shape
    boxes: dict[int, list[tuple[Box, Shape]]] | None = None
    """For each slice: boxes of its own tensor, and their offsets in the whole. None if each holds it whole."""


Layouts = Callable[[str, dict[int, Tensor]], SliceLayout]
"""Takes a weight's name, and what each slice has of it."""


def replicated(_: str, held: dict[int, Tensor]) -> SliceLayout:
    return SliceLayout(next(iter(held.values())).shape)


def join(parts: list[MetadataBuilder], layout_of: Layouts) -> MetadataBuilder:
    first = next((part for part in parts if part.step is not None), parts[0])
    whole = MetadataBuilder(first.layout, step=first.step, versions=first.versions, in_order=first.in_order)
    whole.world_size, whole.extras, whole.engine = len(parts) * (first.world_size or 1), first.extras, first.engine
    for index, part in enumerate(parts):
        part.ranks = {path: index * (first.world_size or 1) + rank for path, rank in part.ranks.items()}
        whole.add_files_of(part)
        whole.suspect_files |= part.suspect_files
        whole.optimizer_tensors |= {f"slice {index}: {name}": tensor for name, tensor in part.optimizer_tensors.items()}
    layouts = {}
    for name, held in _by_name(part.weights for part in parts).items():
        layouts[name] = layout_of(next(iter(held.values())).tied_to or name, held)
        whole.weights[name] = _joined(layouts[name], held)
    whole.weights = share_copies_with_ties(whole.weights)
    whole.absent = list({name: None for part in parts for name in part.absent if name not in whole.weights})
    whole.frozen = None if first.frozen is None else {name for part in parts for name in part.frozen or ()}
    # Tensor-parallel slices all have the same names.
    whole.names_complete = (all if layout_of is replicated else any)(part.names_complete for part in parts)
    whole.has_optimizer = any(part.has_optimizer for part in parts)
    whole.omits_frozen, whole.undated = first.omits_frozen, first.undated
    whole.may_omit_frozen = first.may_omit_frozen
    if any(part.optimizers for part in parts):
        whole.optimizers = [
            join_optimizers([o for part in parts for o in part.optimizers[:1] or [OptimizerState("")]], layouts)
        ]
    return whole


def _by_name(tables: Iterable[dict[str, Tensor]]) -> dict[str, dict[int, Tensor]]:
    by_name: dict[str, dict[int, Tensor]] = {}
    for index, table in enumerate(tables):
        for name, tensor in table.items():
            by_name.setdefault(name, {})[index] = tensor
    return by_name


def _joined(layout: SliceLayout, held: dict[int, Tensor]) -> Tensor:
    fullest = max(held.values(), key=lambda tensor: len(tensor.copies))
    if layout.boxes is None and len(held) == 1:
        return fullest
    copies = []
    for depth, model in enumerate(fullest.copies):
        taken, wanted = list[Chunk](), full_region(layout.shape)
        for index, tensor in held.items():
            for copy in [copy for copy in tensor.copies[depth : depth + 1] if copy.dtype == model.dtype and wanted]:
                chunks, wanted = cover_regions(layout.shape, wanted, _placed(layout, index, tensor.shape, copy.chunks))
                taken += chunks
        copies.append(Copy(model.dtype, taken, model.origin))
    return fullest._replace(shape=layout.shape, copies=tuple(copies))


def _placed(layout: SliceLayout, index: int, shape: Shape, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    if layout.boxes is None:
        yield from chunks if shape == layout.shape else ()
        return
    boxes = list(as_boxes(shape, chunks))
    for window, origin in layout.boxes.get(index, ()):
        for offsets, array in select(boxes, window) if is_in_bounds(shape, window) else ():
            yield place_chunk(layout.shape, tuple(map(sum, zip(origin, offsets, strict=True))), array)


def join_optimizers(optimizers: list[OptimizerState], layouts: dict[str, SliceLayout]) -> OptimizerState:
    """Slices have the same groups, each with its own parameters in them."""
    whole = OptimizerState(next(part.file for part in optimizers if part.file))
    whole.obstacle = next((part.obstacle for part in optimizers if part.obstacle), None)
    whole.has_order = all(part.has_order for part in optimizers)
    members: dict[int, dict[str | int, None]] = {}
    for part in optimizers:
        whole.groups += [ParamGroup(group.settings, []) for group in part.groups[len(whole.groups) :]]
        for index, group in enumerate(part.groups):
            members.setdefault(index, {}).update(dict.fromkeys(group.members))
            if any(
                group.settings.get(key) != whole.groups[index].settings.get(key) for key in ("name", "weight_decay")
            ):
                whole.obstacle = "the slices of the model have different groups of parameters"
    for index, group in enumerate(whole.groups):
        group.members.extend(members[index])
    for name in {name: None for part in optimizers for name in part.state}:
        states = {index: part.state[name] for index, part in enumerate(optimizers) if name in part.state}
        whole.state[name] = dict(next(iter(states.values())))
        for key, value in whole.state[name].items():
            if isinstance(value, Tensor) and value.shape and key != "step":
                held = {index: t for index, state in states.items() if isinstance(t := state.get(key), Tensor)}
                whole.state[name][key] = _joined(layouts.get(str(name), SliceLayout(value.shape)), held)
    return whole


class TensorParallel:
    """AutoTP's `universal_checkpoint_info`. Its patterns are exact names, and are never run as patterns."""

    def __init__(self, path: str, info: object, slices: int) -> None:
        self._path, self._slices = path, slices
        if not isinstance(info, dict) or "tp_replicated_parameter_patterns" not in info:
            raise unsupported_layout_error(
                path,
                "part of a tensor-parallel checkpoint that does not say how its weights are cut (Megatron, or an "
                "early AutoTP)",
                f"With AutoTP, load it and call save_16bit_model. {MEGATRON_FIX}",
            )
        with checked.parsing(path):
            affine = info.get("affine_map") or {"version": 1, "params": {}}
            if affine["version"] != 1:
                raise unsupported_layout_error(path, "part of an AutoTP checkpoint of a newer kind")
            self._maps = dict(zip(self._names(affine["params"]), affine["params"].values(), strict=True))
            self._replicated = set(self._names(info["tp_replicated_parameter_patterns"]))
            self._by_columns = set(self._names(info.get("parameter_with_row_parallelism_patterns", ())))
            fused = [pattern for entry in info.get("parameter_with_sub_params", ()) for pattern in entry["patterns"]]
            opaque = [pattern for key in _OPAQUE_LISTS for pattern in info.get(key, ())]
            self._opaque = set(self._names([*fused, *opaque, *info.get("autotp_unsupported_parameter_patterns", ())]))

    def _names(self, patterns: Iterable[str]) -> list[str]:
        matches = [_EXACT_NAME.fullmatch(checked.tensor_name(pattern)) for pattern in patterns]
        if not all(matches):
            raise unsupported_layout_error(self._path, "part of a Megatron tensor-parallel checkpoint", MEGATRON_FIX)
        names = [re.sub(r"\\(\W)", r"\1", match[1]) for match in matches if match]
        return list(map(strip_wrapper_prefixes(dict.fromkeys(names)).__getitem__, names))

    def _refusal(self, name: str) -> ShardmendError:
        return unsupported_layout_error(
            self._path, f"part of an AutoTP checkpoint that fuses, scales or interleaves {shorten(name)}"
        )

    def __call__(self, name: str, held: dict[int, Tensor]) -> SliceLayout:
        first = next(iter(held.values()))
        if name in self._maps:
            with checked.parsing(self._path):
                return self._mapped(name, self._maps[name])
        if name in self._opaque:
            raise self._refusal(name)
        if name in self._replicated or first.role == "buffer":
            return SliceLayout(first.shape)
        axis = int(name in self._by_columns)
        others = {(*tensor.shape[:axis], *tensor.shape[axis + 1 :]) for tensor in held.values()}
        if len(others) > 1 or any(len(tensor.shape) <= axis for tensor in held.values()):
            raise self._refusal(name)
        boxes, at = {}, 0
        for index in range(self._slices):  # a lost slice leaves a gap, of a width that no longer matters
            shape = held.get(index, first).shape
            origin = tuple(at * (other == axis) for other in range(len(shape)))
            boxes[index], at = [(Box((0,) * len(shape), shape), origin)], at + shape[axis]
        return SliceLayout((*first.shape[:axis], at, *first.shape[axis + 1 :]), boxes)

    def _mapped(self, name: str, entry: dict[str, Any]) -> SliceLayout:
        shape, boxes = checked.shape(entry["logical_shape"], "a weight's shape"), dict[int, list[tuple[Box, Shape]]]()
        for index, shard in entry["ranks"].items():
            local = checked.shape(shard["shard_shape"], "a slice's shape")
            for chunk in shard["pieces"]:
                sizes = checked.shape(chunk["shape"], "a piece's shape")
                if 0 in sizes:
                    continue
                within, origin = _box(local, sizes, *chunk["dest"]), _box(shape, sizes, *chunk["source"])
                if within is None or origin is None or chunk.get("scale", 1) != 1:
                    raise self._refusal(name)
                boxes.setdefault(int(index), []).append((within, origin.offsets))
        return SliceLayout(shape, boxes)


def _box(shape: Shape, sizes: Shape, start: object, strides: object) -> Box | None:
    """The box that a strided view of a tensor is, if it is one."""
    plain, skip = row_major_strides(shape), checked.count(start, "a piece's offset")
    if checked.counts(strides, "a piece's strides") != plain or 0 in shape:
        return None
    box = Box(tuple(skip // stride % size for size, stride in zip(shape, plain, strict=True)), sizes)
    return box if is_in_bounds(shape, box) else None
