"""A toy format: a folder in which each `NAME.f32` is a vector of raw floats."""

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Part
from shardmend.checkpoints.formats.registry import FORMATS
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.tensors.chunks import ChecksumRange, StoredArray
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.tensor import unsharded_tensor


def find(folder):
    files = [file for file in folder.files() if file.endswith(".f32")]
    if files:
        yield Part("export", folder.path, frozenset(files), lambda options: read(folder, files))


def read(folder, files):
    metadata = MetadataBuilder(Layout("Raw vectors"))
    for file in files:
        name = file.removesuffix(".f32")
        path = folder.path_of(file)
        size_bytes = folder.entries[file].size_bytes
        metadata.files.append(path)
        if size_bytes % 4:
            metadata.findings.append(catalogue.TRUNCATED("The file ends inside a value.", path))
            metadata.absent.append(name)
        else:
            whole_file = ChecksumRange(path, 0, size_bytes, crc=None)
            metadata.weights[name] = unsharded_tensor(StoredArray(whole_file, 0, FLOAT32, (size_bytes // 4,)))
    return metadata


FORMATS.insert(0, find)
