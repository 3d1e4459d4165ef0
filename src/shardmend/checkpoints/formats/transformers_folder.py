"""Reading and planning the weights that `save_pretrained` writes: one file, or numbered shards and their index."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.safetensors import header_for
from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import MAX_MISSING_FILES, Folder, Part, ReadOptions
from shardmend.checkpoints.formats.weights_file import add_weights, read_weights_file
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, ShardmendError
from shardmend.findings.formatting import format_count, format_names
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.storage.base import is_safe_relative_path
from shardmend.storage.text import json_bytes, read_json
from shardmend.tensors.chunks import Shape, StoredArray
from shardmend.tensors.dtypes import DType

_STEMS = ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model")
_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.(safetensors|bin)")
_TRAINED_BESIDE_ADAPTER = re.compile(r"non_lora_\w+\.(safetensors|bin)")
"""Scripts for vision-language models save here what they train in full, such as a projector."""
_INDEX = re.compile(r"(.+\.(?:safetensors|bin))\.index\.json")


def find(folder: Folder) -> Iterator[Part]:
    """Yield a part for each single file of weights, and for each set of shards."""
    shards: dict[str, list[str]] = defaultdict(list)  # by the name that a single file would have
    for name in folder.files():
        if name.startswith("._"):  # macOS keeps a file's attributes under this name
            continue
        if shard := _SHARD.fullmatch(name):
            shards[f"{shard[1]}.{shard[4]}"].append(name)
        elif index := _INDEX.fullmatch(name):
            shards.setdefault(index[1], [])
    standard_names = [f"{stem}.{suffix}" for stem in _STEMS for suffix in ("safetensors", "bin")]
    standard_names.remove("model.bin")  # not a name that Transformers writes
    for name in [*standard_names, *sorted(shards.keys() - set(standard_names))]:
        index_name = f"{name}.index.json"
        has_single_file = name in standard_names and name in folder.files()
        # Saving one file deletes old shards and leaves their index. Saving shards leaves an old single file.
        if name in shards and (shards[name] or not has_single_file):
            path = folder.path_of(index_name if index_name in folder.entries else shards[name][0])
            read = partial(_read_sharded, folder, index_name, shards[name])
            yield Part("export", path, frozenset([index_name, *shards[name]]), read)
        if has_single_file:
            names = [name]
            if name.startswith("adapter_model"):
                names += filter(_TRAINED_BESIDE_ADAPTER.fullmatch, folder.files())
            read = partial(_read_single, folder, names, bool(shards.get(name)))
            yield Part("export", folder.path_of(name), frozenset(names), read)


def _read_single(folder: Folder, names: list[str], is_beside_shards: bool, _: ReadOptions) -> MetadataBuilder:
    name = names[0]
    metadata = MetadataBuilder(Layout("Transformers folder", is_sharded=False), in_model_order=name.endswith(".bin"))
    if is_beside_shards:
        message = (
            "from_pretrained loads this file and ignores the shards beside it. The shards are assumed to be newer, "
            "since saving one file would have deleted them."
        )
        fix = "Move the older weights, this file or the shards, elsewhere. To read this file instead, pass its path."
        metadata.findings.append(catalogue.LEFTOVERS(message, folder.path_of(name), fix=fix))
    for arrays in reversed(read_shards(folder, names, metadata).values()):  # the first file's tensors win
        _add_without_wrappers(metadata, arrays, absent=[])
    return metadata


def _read_sharded(folder: Folder, index_name: str, on_disk: list[str], _: ReadOptions) -> MetadataBuilder:
    layout = Layout("Transformers folder, sharded", is_sharded=False)
    metadata = MetadataBuilder(layout, lacks_steps=True, in_model_order=".bin." in index_name)
    index = _read_index(folder, index_name, metadata)
    shard_names = sorted(set(index.values())) or expected_shards(folder, on_disk)
    shards = read_shards(folder, shard_names, metadata)
    metadata.all_names_known = bool(index) or (bool(shard_names) and metadata.all_names_known)
    if leftovers := [name for name in on_disk if name not in shard_names]:
        message = f"The index does not list {format_names(leftovers)}."
        metadata.report_leftovers(list(map(folder.path_of, leftovers)), message)
    listed: dict[str, list[str]] = defaultdict(list)  # the tensors that the index puts in each shard
    for tensor, name in index.items():
        listed[name].append(tensor)
    for position, finding in enumerate(metadata.findings):
        if finding.severity == "error":
            tensors = listed.get(os.path.basename(finding.file or ""), ())
            metadata.findings[position] = replace(finding, tensors=tuple(tensors))
    if not index and len(shards) == len(shard_names) > 0:  # the index can be rebuilt
        weight_map = {tensor: name for name, shard in shards.items() for tensor in shard}
        total_bytes = sum(array.span_bytes for shard in shards.values() for array in shard.values())
        metadata.corrections[folder.path_of(index_name)] = _render_index(weight_map, total_bytes)
    arrays = {tensor: array for shard in shards.values() for tensor, array in shard.items()}
    for name, shard in shards.items():
        arrays |= {tensor: shard[tensor] for tensor in listed[name] if tensor in shard}
        if lacking := [tensor for tensor in listed[name] if tensor not in shard]:
            count = format_count(len(lacking), "tensor")
            message = f"The file lacks {count} that the index puts in it: {format_names(lacking)}."
            rule = catalogue.MISPLACED if all(tensor in arrays for tensor in lacking) else catalogue.MIXED_STEPS
            metadata.findings.append(rule(message, folder.path_of(name), tensors=lacking))
            for other_name, other_shard in shards.items():
                if other_shard.keys() == set(listed[name]):
                    metadata.corrections[folder.path_of(name)] = folder.path_of(other_name)
    _add_without_wrappers(metadata, arrays, absent=[tensor for tensor in index if tensor not in arrays])
    return metadata


def _add_without_wrappers(metadata: MetadataBuilder, arrays: dict[str, StoredArray], absent: list[str]) -> None:
    unwrapped = strip_wrapper_prefixes([*arrays, *absent])
    if wrapped := [name for name in arrays if unwrapped[name] != name]:
        metadata.wrapped_names[arrays[wrapped[0]].file] = wrapped[0]
    add_weights(metadata, {unwrapped[name]: array for name, array in arrays.items()})
    metadata.absent = metadata.absent + [unwrapped[name] for name in absent]


def _read_index(folder: Folder, name: str, metadata: MetadataBuilder) -> dict[str, str]:
    """Return each tensor's shard, or nothing if the index is missing or damaged."""
    path = folder.path_of(name)
    if name not in folder.entries:
        metadata.findings.append(catalogue.NO_INDEX("The index of the shards is missing.", path))
        return {}
    metadata.files.append(path)
    try:
        with checked.parsing(path):
            entries = checked.expect(read_json(folder.storage, path)["weight_map"], dict, "its weight_map")
            index = {checked.tensor_name(key): checked.expect(file, str, "a shard") for key, file in entries.items()}
            if not index:
                raise ValueError("its weight_map is empty")
    except DamagedFileError as error:
        metadata.findings.append(error.finding)
        return {}
    for file in set(index.values()):
        if not is_safe_relative_path(file):
            raise checked.outside_path_error(path, file)
    return index


def expected_shards(folder: Folder, on_disk: list[str]) -> list[str]:
    """Return the names of all the shards that the names of those on disk imply."""
    saves = {(match[1], int(match[3]), match[4]) for match in map(_SHARD.fullmatch, on_disk) if match}
    if len(saves) > 1:
        raise ShardmendError(
            f"{folder.path} holds the shards of several saves, and no index that says which belong together.",
            "Move the shards of the older save elsewhere.",
        )
    return [
        f"{stem}-{number:05}-of-{total:05}.{suffix}"
        for stem, total, suffix in saves
        for number in range(1, min(total, len(on_disk) + MAX_MISSING_FILES) + 1)
    ]


def read_shards(folder: Folder, names: list[str], metadata: MetadataBuilder) -> dict[str, dict[str, StoredArray]]:
    """Return the arrays of each shard that can be read, and add a finding for each damaged one to `metadata`."""
    shards, read_manifest = {}, cache(manifest.read_manifest)
    for name in names:
        metadata.files.append(folder.path_of(name))
        try:
            shards[name] = read_weights_file(folder.storage, folder.path_of(name), metadata, read_manifest)
        except DamagedFileError as error:
            metadata.findings.append(error.finding)
            metadata.all_names_known = False
    return shards


class WeightFile(NamedTuple):
    """A safetensors file that is to be written."""

    name: str
    header: bytes
    tensors: list[str]
    """In the order of their data, which follows the header."""
    size_bytes: int


def plan_shards(stem: str, specs: Mapping[str, tuple[DType, Shape]], max_shard_bytes: int) -> list[WeightFile]:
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


def index_file(stem: str, files: list[WeightFile]) -> dict[str, bytes]:
    """Return the name and content of the index file. A single file of weights needs none."""
    if len(files) == 1:
        return {}
    weight_map = {name: file.name for file in files for name in file.tensors}
    total_bytes = sum(file.size_bytes - len(file.header) for file in files)
    return {f"{stem}.safetensors.index.json": _render_index(weight_map, total_bytes)}


def _render_index(weight_map: dict[str, str], total_bytes: int) -> bytes:
    return json_bytes({"metadata": {"total_size": total_bytes}, "weight_map": dict(sorted(weight_map.items()))})
