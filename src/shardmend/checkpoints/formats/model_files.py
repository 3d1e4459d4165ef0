"""Planning the weight files of a Transformers folder: how they are named, split and indexed."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from shardmend.checkpoints.containers.safetensors import header_for
from shardmend.storage.text import json_bytes
from shardmend.tensors.chunks import Shape
from shardmend.tensors.dtypes import DType


class WeightFile(NamedTuple):
    """A safetensors file that is to be written."""

    name: str
    header: bytes
    tensors: list[str]
    """In the order of their data, which follows the header."""
    size_bytes: int


def lay_out(stem: str, specs: Mapping[str, tuple[DType, Shape]], max_shard_bytes: int) -> list[WeightFile]:
    """Split tensors into as many files as the limit asks for. A tensor above the limit gets a shard of its own."""
    tensor_bytes = {name: dtype.itemsize * prod(shape) for name, (dtype, shape) in specs.items()}
    shards: list[list[str]] = [[]]
    shard_bytes = 0
    for name in specs:
        if shards[-1] and shard_bytes + tensor_bytes[name] > max_shard_bytes:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(name)
        shard_bytes += tensor_bytes[name]
    files = []
    for number, names in enumerate(shards, 1):
        # Widest type first: the format allows no padding, and this aligns every tensor to its element size.
        names.sort(key=lambda name: -specs[name][0].itemsize)
        header = header_for((name, *specs[name]) for name in names)
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        size_bytes = len(header) + sum(tensor_bytes[name] for name in names)
        files.append(WeightFile(f"{stem}{suffix}.safetensors", header, names, size_bytes))
    return files


def index_for(stem: str, files: list[WeightFile]) -> dict[str, bytes]:
    """Return the name and content of the index file. A single file of weights needs none."""
    if len(files) == 1:
        return {}
    weight_map = {name: file.name for file in files for name in file.tensors}
    total_bytes = sum(file.size_bytes - len(file.header) for file in files)
    return {f"{stem}.safetensors.index.json": render_index(weight_map, total_bytes)}


def render_index(weight_map: dict[str, str], total_bytes: int) -> bytes:
    """Return the content of an index. `weight_map` gives each tensor's file."""
    return json_bytes({"metadata": {"total_size": total_bytes}, "weight_map": dict(sorted(weight_map.items()))})
