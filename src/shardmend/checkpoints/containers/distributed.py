"""Parsing one rank's shard of a pickled DTensor or ShardedTensor, and where it lies in the whole tensor."""

from math import prod
from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import Instance
from shardmend.checkpoints.containers.torch_file import TorchFile, dtype_named
from shardmend.findings.errors import unsupported_layout_error
from shardmend.tensors.chunks import Box, Shape, StoredArray
from shardmend.tensors.dtypes import DType
from shardmend.tensors.geometry import is_in_bounds


class LocalShard(NamedTuple):
    """What one rank holds of a tensor. `shape` is that of the whole tensor."""

    shape: Shape
    dtype: DType
    parts: list[tuple[Shape, StoredArray]]
    """The offsets and the array of each chunk that this rank holds."""
    ranks: int | None
    """At least this many ranks hold the tensor. None for a plain tensor, which does not record other ranks."""


def local_shard(file: TorchFile, value: Instance) -> LocalShard:
    """Return what this file holds of a pickled tensor of any kind. Call this under `checked.parsing`."""
    if value.name.startswith("_rebuild_parameter"):
        value = checked.expect(value.args[0], Instance, "a parameter's data")
    kind = value.args[1].name if value.name.startswith("_rebuild_from_type") else value.name
    if kind == "DTensor":
        local = _dtensor(file, Instance(None, (), value.args[3]).attributes)
    elif kind == "ShardedTensor":
        local = _sharded_tensor(file, *(value.state if value.name == kind else value.args[3])[:3])
    else:
        array = file.array(value)
        return LocalShard(array.shape, array.dtype, [((0,) * len(array.shape), array)], ranks=None)
    for offsets, array in local.parts:
        if array.dtype != local.dtype or not is_in_bounds(local.shape, Box(offsets, array.shape)):
            raise ValueError(f"a {kind}'s local shard lies outside the tensor")
    return local


def _sharded_tensor(file: TorchFile, shards: list[Instance], metadata: Instance, group: Instance) -> LocalShard:
    parts = []
    for shard in shards:
        offsets = checked.integers(shard.attributes["metadata"].attributes["shard_offsets"], "a shard's offsets")
        array = file.array(shard.attributes["tensor"])
        if array.numel:
            parts.append((offsets, array))
    properties = metadata.attributes["tensor_properties"].state
    dtype = dtype_named(file.path, (properties["dtype"] if isinstance(properties, dict) else properties[0]).name)
    shape = checked.shape(metadata.attributes["size"], "a tensor's shape")
    ranks = checked.count(group.attributes["global_world_size"], "its number of ranks")
    return LocalShard(shape, dtype, parts, ranks)


def _mesh_shape(file: TorchFile, mesh: dict[Any, Any]) -> list[int]:
    """A `DeviceMesh` holds a tensor of ranks up to torch 2.9, and a layout since then."""
    if "_layout" not in mesh:
        return list(file.array(mesh["mesh"] if "mesh" in mesh else mesh["_mesh"]).shape)
    layout = mesh["_layout"].attributes
    axes = [axis.attributes["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return [prod(checked.integers(_as_list(axis), "a mesh's shape")) for axis in _as_list(axes)]


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, (tuple, list)) else [value]


def _dtensor(file: TorchFile, fields: dict[Any, Any]) -> LocalShard:
    spec, array = fields["_spec"].attributes, file.array(fields["_local_tensor"])
    meta, mesh = spec["tensor_meta"], spec["mesh"].attributes
    shape = checked.shape(meta.args[0] if meta.args else meta.attributes["shape"], "a tensor's shape")
    mesh_shape = _mesh_shape(file, mesh)
    if mesh["_coordinate_on_dim"] is None or not array.numel:  # a rank outside the mesh holds nothing
        return LocalShard(shape, array.dtype, [], prod(mesh_shape))
    coordinates = checked.integers(mesh["_coordinate_on_dim"], "a coordinate in a mesh")
    offsets, sizes = [0] * len(shape), list(shape)
    for mesh_axis, axis in _sharded_axes(file, spec, mesh_shape):
        chunk_size = -(-sizes[axis] // max(mesh_shape[mesh_axis], 1))  # as torch.chunk splits
        start = min(chunk_size * coordinates[mesh_axis], sizes[axis])
        offsets[axis], sizes[axis] = offsets[axis] + start, min(chunk_size, sizes[axis] - start)
    if tuple(sizes) != array.shape:
        raise unsupported_layout_error(file.path, "a file with DTensors that are not sharded as their placements say")
    return LocalShard(shape, array.dtype, [(tuple(offsets), array)], prod(mesh_shape))


def _sharded_axes(file: TorchFile, spec: dict[Any, Any], mesh_shape: list[int]) -> list[tuple[int, int]]:
    """Return each axis of the mesh that splits the tensor, with the tensor's axis, in the order of splitting."""
    sharded: list[tuple[int, int]] = []
    for mesh_axis, placement in reversed(list(enumerate(spec["placements"][: checked.MAX_DIMENSIONS]))):
        if placement.name == "Replicate":
            continue
        if placement.name not in ("Shard", "_StridedShard"):
            raise unsupported_layout_error(file.path, f"a file with DTensors that are placed as {placement.name[:40]}")
        axis = checked.count(placement.attributes["dim"], "a placement's axis")
        # FSDP2 over tensor parallelism is "strided": it splits what the later axes of the mesh have already split.
        factor = placement.attributes.get("split_factor", placement.attributes.get("_split_factor", 1))
        splits, position = 1, 0
        while splits != factor and position < len(sharded):
            later_mesh_axis, later_axis = sharded[position]
            if later_axis == axis:
                splits *= mesh_shape[later_mesh_axis]
            position += 1
        if splits != factor:
            raise unsupported_layout_error(file.path, "a file with DTensors whose shards are interleaved")
        sharded.insert(position, (mesh_axis, axis))
    is_reordered = any(list(entry.args[1]) != sorted(entry.args[1]) for entry in spec.get("shard_order") or ())
    if is_reordered and all(placement.name != "_StridedShard" for placement in spec["placements"]):
        raise unsupported_layout_error(file.path, "a file with DTensors that have a shard order of their own")
    return sharded
