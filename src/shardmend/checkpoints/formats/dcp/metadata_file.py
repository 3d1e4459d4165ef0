"""Parsing DCP's `.metadata` pickle into plain values."""

from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import MAX_DEPTH, Instance, PickleLimit, unpickle
from shardmend.checkpoints.containers.pickled_code import code_findings
from shardmend.checkpoints.containers.torch_file import dtype_named
from shardmend.checkpoints.formats.state_tree import KeyPath, key_text
from shardmend.findings.errors import unsupported_layout_error
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import shorten
from shardmend.storage.base import Storage, is_safe_relative_path
from shardmend.storage.text import read_whole_file
from shardmend.tensors.chunks import Box, Shape
from shardmend.tensors.dtypes import DType
from shardmend.tensors.geometry import is_in_bounds

MAX_METADATA_BYTES = 1 << 30
"""At about 130 bytes for each chunk, this is room for 8 million."""


class StorageInfo(NamedTuple):
    """Where one `torch.save` zip lies, as in DCP's class of this name. `file` is relative to the folder."""

    file: str
    offset_bytes: int
    size_bytes: int


class TensorMetadata(NamedTuple):
    """A tensor, and where each of its chunks is stored."""

    dtype: DType
    shape: Shape
    chunks: dict[Box, StorageInfo]
    replicas: dict[Box, StorageInfo]
    """A second rank's chunks of the same boxes, from a save without collectives."""


class DcpMetadata(NamedTuple):
    """The content of a `.metadata` file."""

    tensors: dict[KeyPath, TensorMetadata]
    blobs: dict[KeyPath, StorageInfo]
    """The entries that are not tensors."""
    storage_infos: list[StorageInfo]
    """Every zip, which gives the size that each data file should have."""
    findings: list[Finding]


_StorageData = dict[tuple[str, Shape | None], StorageInfo]
"""Each zip, by its entry's dotted key and, for a tensor, its chunk's offsets."""


def read_dcp_metadata(storage: Storage, path: str) -> DcpMetadata:
    """Read a `.metadata` file. Raise `DamagedFileError` if it is missing or damaged."""
    data = read_whole_file(storage, path, MAX_METADATA_BYTES)
    with checked.parsing(path):
        pickle = unpickle(data)
        fields = checked.expect(pickle.value, Instance, "its pickle").attributes
        storage_data = _parse_storage_data(path, fields["storage_data"])
        nested_keys = fields.get("planner_data")
        metadata = DcpMetadata({}, {}, list(storage_data.values()), code_findings(path, pickle))
        chunks_left = len(storage_data) + len(data)
        for key, entry in fields["state_dict_metadata"].items():
            keys = nested_keys[key] if isinstance(nested_keys, dict) and nested_keys else (key,)
            if len(keys) > MAX_DEPTH:
                raise PickleLimit(f"its state nests more than {MAX_DEPTH} levels deep")
            key_path = tuple(map(key_text, keys))
            if ".".join(key_path) != key:  # the file has no checksum, so only this shows a corrupted key
                raise ValueError(f"its two copies of the key {shorten(key_text(key))} differ")
            if entry.name == "BytesStorageMetadata":
                metadata.blobs[key_path] = storage_data[key, None]  # only tensors have offsets
                continue
            chunks_left -= len(entry.attributes["chunks"])
            if chunks_left < 0:
                raise PickleLimit("it expands to more chunks than it has bytes")
            if key_path in metadata.tensors:
                raise ValueError("two of its tensors have the same name")
            metadata.tensors[key_path] = _parse_tensor(path, checked.tensor_name(key), entry.attributes, storage_data)
    return metadata


def _parse_storage_data(path: str, pickled: dict[Instance, Instance]) -> _StorageData:
    storage_data = {}
    for pickled_index, pickled_info in pickled.items():
        index, info = pickled_index.attributes, pickled_info.attributes
        if info.get("transform_descriptors"):
            fix = "Load the checkpoint with torch, and save it again without extensions."
            raise unsupported_layout_error(path, "the index of a compressed DCP checkpoint", fix)
        file = checked.expect(info["relative_path"], str, "a file name")
        if not is_safe_relative_path(file):
            raise checked.outside_path_error(path, file)
        offsets = None if index.get("offset") is None else checked.integers(index["offset"], "a chunk's offsets")
        extent = checked.count(info["offset"], "an offset"), checked.count(info["length"], "a length")
        storage_data[checked.expect(index["fqn"], str, "a key"), offsets] = StorageInfo(file, *extent)
    return storage_data


def _parse_tensor(path: str, key: str, fields: dict[str, Any], storage_data: _StorageData) -> TensorMetadata:
    properties = fields["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    tensor = TensorMetadata(dtype_named(path, dtype.name), checked.shape(fields["size"], "a tensor's shape"), {}, {})
    for chunk in fields["chunks"]:
        offsets = checked.integers(chunk.attributes["offsets"], "a chunk's offsets")
        box = Box(offsets, checked.integers(chunk.attributes["sizes"], "a chunk"))
        if not box.numel:
            continue
        if not is_in_bounds(tensor.shape, box):
            raise ValueError(f"a chunk of {shorten(key)} lies outside the tensor")
        if info := storage_data.get((key, box.offsets)):
            if not info.size_bytes:
                description = "the index of a DCP checkpoint with safetensors inside its .distcp files"
                raise unsupported_layout_error(path, description)
            tensor.chunks[box] = info
    return tensor
