"""The weight files of a Transformers folder: how they are named, split and indexed."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from shardmend.checkpoints.containers.safetensors import header_for
from shardmend.storage.text import json_bytes
from shardmend.tensors.chunks import Shape
from shardmend.tensors.dtypes import DType

Specs = Mapping[str, tuple[DType, Shape]]


class WeightFile(NamedTuple):
    name: str
    header: bytes
    tensors: list[str]
    """In the order of their data, which follows the header."""
    size_bytes: int


def _size_bytes(spec: tuple[DType, Shape]) -> int:
    return spec[0].itemsize * prod(spec[1])


def lay_out(stem: str, specs: Specs, max_shard_bytes: int) -> list[WeightFile]:
    """One file, or as many shards as the limit asks for. A tensor above the limit gets a shard of its own."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, spec in specs.items():
        if shards[-1] and filled + _size_bytes(spec) > max_shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += _size_bytes(spec)
    files = []
    for number, names in enumerate(shards, 1):
        # Widest type first: the format allows no padding, and this aligns every tensor to its element size.
        names.sort(key=lambda name: -specs[name][0].itemsize)
        header = header_for((name, *specs[name]) for name in names)
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        size_bytes = len(header) + sum(_size_bytes(specs[name]) for name in names)
        files.append(WeightFile(f"{stem}{suffix}.safetensors", header, names, size_bytes))
    return files


def index_for(stem: str, files: list[WeightFile]) -> dict[str, bytes]:
    """The index file, if there are shards."""
    if len(files) == 1:
        return {}
    weight_map = {name: file.name for file in files for name in file.tensors}
    total_bytes = sum(file.size_bytes - len(file.header) for file in files)
    return {f"{stem}.safetensors.index.json": index_bytes(weight_map, total_bytes)}


def index_bytes(weight_map: dict[str, str], total_bytes: int) -> bytes:
    return json_bytes({"metadata": {"total_size": total_bytes}, "weight_map": dict(sorted(weight_map.items()))})
