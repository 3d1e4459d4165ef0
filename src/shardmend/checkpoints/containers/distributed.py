"""One rank's part of a pickled DTensor or ShardedTensor, and where it lies in the whole tensor."""

from math import prod
from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import Instance
from shardmend.checkpoints.containers.torch_file import TorchFile, dtype_named
from shardmend.findings.errors import unsupported_layout_error
from shardmend.tensors.chunks import Box, Shape, StoredArray
from shardmend.tensors.dtypes import DType
from shardmend.tensors.geometry import is_in_bounds


class Local(NamedTuple):
    shape: Shape
    dtype: DType
    parts: list[tuple[Shape, StoredArray]]
    """Each with its offsets."""
    ranks: int | None
    """At least this many ranks hold the tensor. None for a plain tensor, which says nothing of the others."""


def local_part(file: TorchFile, value: Instance) -> Local:
    """Call it under `checked.parsing`."""
    if value.name.startswith("_rebuild_parameter"):
        value = checked.expect(value.args[0], Instance, "a parameter's data")
    kind = value.args[1].name if value.name.startswith("_rebuild_from_type") else value.name
    if kind == "DTensor":
        local = _dtensor(file, _fields(value.args[3]))
    elif kind == "ShardedTensor":
        local = _sharded_tensor(file, *(value.state if value.name == kind else value.args[3])[:3])
    else:
        array = file.array(value)
        return Local(array.shape, array.dtype, [((0,) * len(array.shape), array)], None)
    for offsets, array in local.parts:
        if array.dtype != local.dtype or not is_in_bounds(local.shape, Box(offsets, array.shape)):
            raise ValueError(f"a {kind}'s own part is not inside it")
    return local


def _fields(state: object) -> dict[Any, Any]:
    return Instance(None, (), state).attributes


def _sharded_tensor(file: TorchFile, shards: list[Instance], metadata: Instance, group: Instance) -> Local:
    parts = [
        (
            checked.counts(fields["metadata"].attributes["shard_offsets"], "a shard's offsets"),
            file.array(fields["tensor"]),
        )
        for fields in (shard.attributes for shard in shards)
    ]
    properties = metadata.attributes["tensor_properties"].state
    dtype = dtype_named(file.path, (properties["dtype"] if isinstance(properties, dict) else properties[0]).name)
    shape = checked.shape(metadata.attributes["size"], "a tensor's shape")
    ranks = checked.count(group.attributes["global_world_size"], "its number of ranks")
    return Local(shape, dtype, [part for part in parts if part[1].numel], ranks)


def _mesh_shape(file: TorchFile, mesh: dict[Any, Any]) -> list[int]:
    """A tensor of ranks up to torch 2.9, and a layout since."""
    if "_layout" not in mesh:
        return list(file.array(mesh["mesh"] if "mesh" in mesh else mesh["_mesh"]).shape)
    layout = mesh["_layout"].attributes
    axes = [axis.attributes["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    axes = axes if isinstance(axes, (tuple, list)) else [axes]
    return [
        prod(checked.counts(axis if isinstance(axis, (tuple, list)) else [axis], "a mesh's shape")) for axis in axes
    ]


def _dtensor(file: TorchFile, fields: dict[Any, Any]) -> Local:
    spec, array = fields["_spec"].attributes, file.array(fields["_local_tensor"])
    meta, mesh = spec["tensor_meta"], spec["mesh"].attributes
    shape = checked.shape(meta.args[0] if meta.args else meta.attributes["shape"], "a tensor's shape")
    mesh_shape = _mesh_shape(file, mesh)
    if mesh["_coordinate_on_dim"] is None or not array.numel:  # a rank outside the mesh holds nothing
        return Local(shape, array.dtype, [], prod(mesh_shape))
    coordinates = checked.counts(mesh["_coordinate_on_dim"], "a place in a mesh")
    offsets, sizes = [0] * len(shape), list(shape)
    for mesh_axis, axis in _cuts(file, spec, mesh_shape):
        share = -(-sizes[axis] // max(mesh_shape[mesh_axis], 1))  # as torch.chunk cuts
        skip = min(share * coordinates[mesh_axis], sizes[axis])
        offsets[axis], sizes[axis] = offsets[axis] + skip, min(share, sizes[axis] - skip)
    if tuple(sizes) != array.shape:
        raise unsupported_layout_error(file.path, "a file with DTensors that are not cut as their placements say")
    return Local(shape, array.dtype, [(tuple(offsets), array)], prod(mesh_shape))


def _cuts(file: TorchFile, spec: dict[Any, Any], mesh_shape: list[int]) -> list[tuple[int, int]]:
    """Each axis of the mesh that cuts the tensor, with the tensor's axis, in the order of cutting."""
    cuts: list[tuple[int, int]] = []
    for mesh_axis, placement in reversed(list(enumerate(spec["placements"][: checked.MAX_DIMENSIONS]))):
        if placement.name == "Replicate":
            continue
        if placement.name not in ("Shard", "_StridedShard"):
            raise unsupported_layout_error(file.path, f"a file with DTensors that are placed as {placement.name[:40]}")
        axis = checked.count(placement.attributes["dim"], "a placement's axis")
        # FSDP2 over tensor parallelism is "strided": it cuts what the later axes of the mesh have already cut.
        factor = placement.attributes.get("split_factor", placement.attributes.get("_split_factor", 1))
        done, position = 1, 0
        while done != factor and position < len(cuts):
            done *= mesh_shape[cuts[position][0]] if cuts[position][1] == axis else 1
            position += 1
        if done != factor:
            raise unsupported_layout_error(file.path, "a file with DTensors whose shards are interleaved")
        cuts.insert(position, (mesh_axis, axis))
    is_reordered = any(list(entry.args[1]) != sorted(entry.args[1]) for entry in spec.get("shard_order") or ())
    if is_reordered and all(placement.name != "_StridedShard" for placement in spec["placements"]):
        raise unsupported_layout_error(file.path, "a file with DTensors that have a shard order of their own")
    return cuts
