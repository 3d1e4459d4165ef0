"""The `.metadata` pickle of torch.distributed.checkpoint, as plain values."""

from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import MAX_DEPTH, Instance, PickleLimit, unpickle
from shardmend.checkpoints.containers.pickled_code import code_findings
from shardmend.checkpoints.containers.torch_file import dtype_named
from shardmend.checkpoints.formats.state_tree import Path, key_text
from shardmend.findings.errors import unsupported_layout_error
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import shorten
from shardmend.storage.base import Storage, stays_inside
from shardmend.storage.text import read_small
from shardmend.tensors.chunks import Box, Shape
from shardmend.tensors.dtypes import DType
from shardmend.tensors.geometry import is_in_bounds

MAX_METADATA_BYTES = 1 << 30
"""About 130 bytes for each chunk: room for 8 million."""


class Stretch(NamedTuple):
    """Where one torch.save zip lies. `file` is relative to the folder."""

    file: str
    offset_bytes: int
    size_bytes: int


class StoredTensor(NamedTuple):
    dtype: DType
    shape: Shape
    chunks: dict[Box, Stretch]
    replicas: dict[Box, Stretch]
    """A second rank's chunks of the same boxes, from a save without collectives."""


class DcpIndex(NamedTuple):
    tensors: dict[Path, StoredTensor]
    blobs: dict[Path, Stretch]
    """The entries that are no tensors."""
    stretches: list[Stretch]
    findings: list[Finding]


def read_dcp_metadata(storage: Storage, path: str) -> DcpIndex:
    data = read_small(storage, path, MAX_METADATA_BYTES)
    with checked.parsing(path):
        pickle = unpickle(data)
        fields = checked.expect(pickle.value, Instance, "its pickle").attributes
        places = dict(_place(path, index, info) for index, info in fields["storage_data"].items())
        nesting = fields.get("planner_data")
        metadata = DcpIndex({}, {}, list(places.values()), code_findings(path, pickle))
        unplaced = len(places)
        for key, entry in fields["state_dict_metadata"].items():
            nested = nesting[key] if isinstance(nesting, dict) and nesting else (key,)
            if len(nested) > MAX_DEPTH:
                raise PickleLimit(f"its state nests more than {MAX_DEPTH} levels deep")
            at = tuple(map(key_text, nested))
            if ".".join(at) != key:  # nothing else would show a changed letter, since the file has no checksum
                raise ValueError(f"it spells the key {shorten(key_text(key))} in two ways")
            if entry.name == "BytesStorageMetadata":
                metadata.blobs[at] = places[key, None]
                continue
            unplaced -= len(entry.attributes["chunks"])
            if unplaced < -len(data):
                raise PickleLimit("it repeats itself to more chunks than it has bytes")
            if at in metadata.tensors:
                raise ValueError("two of its tensors have the same name")
            metadata.tensors[at] = _tensor(path, checked.tensor_name(key), entry.attributes, places)
    return metadata


def _place(path: str, index: Instance, info: Instance) -> tuple[tuple[str, Shape | None], Stretch]:
    where, what = info.attributes, index.attributes
    if where.get("transform_descriptors"):
        raise unsupported_layout_error(
            path,
            "the index of a compressed DCP checkpoint",
            "Load it with torch, and save it again without extensions.",
        )
    file = checked.expect(where["relative_path"], str, "a file name")
    if not stays_inside(file):
        raise checked.outside(path, file)
    offsets = None if what.get("offset") is None else checked.counts(what["offset"], "a chunk's offsets")
    stretch = Stretch(file, checked.count(where["offset"], "an offset"), checked.count(where["length"], "a length"))
    return (checked.expect(what["fqn"], str, "a key"), offsets), stretch


def _tensor(
    path: str, key: str, fields: dict[str, Any], places: dict[tuple[str, Shape | None], Stretch]
) -> StoredTensor:
    properties = fields["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    tensor = StoredTensor(dtype_named(path, dtype.name), checked.shape(fields["size"], "a tensor's shape"), {}, {})
    for chunk in fields["chunks"]:
        extent = chunk.attributes
        box = Box(checked.counts(extent["offsets"], "a chunk's offsets"), checked.counts(extent["sizes"], "a chunk"))
        if not box.numel:
            continue
        if not is_in_bounds(tensor.shape, box):
            raise ValueError(f"a chunk of {shorten(key)} lies outside the tensor")
        if (key, box.offsets) in places:
            tensor.chunks[box] = places[key, box.offsets]
            if not tensor.chunks[box].size_bytes:
                raise unsupported_layout_error(
                    path, "the index of a DCP checkpoint with safetensors inside its .distcp files"
                )
    return tensor
