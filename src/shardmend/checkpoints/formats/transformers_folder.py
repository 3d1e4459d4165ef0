"""What `save_pretrained` writes: one file of weights, or numbered shards and an index from names to shards."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.model_files import index_bytes
from shardmend.checkpoints.formats.part import Folder, Part, ReadOptions
from shardmend.checkpoints.formats.weights_file import add_arrays, read_weights_file
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, ShardmendError
from shardmend.findings.formatting import format_count, format_names
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.storage.base import stays_inside
from shardmend.storage.text import read_json
from shardmend.tensors.chunks import StoredArray

_STEMS = ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model")
_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.(safetensors|bin)")
_INDEX = re.compile(r"(.+\.(?:safetensors|bin))\.index\.json")
_MOST_LISTED = 1000


def find(folder: Folder) -> Iterator[Part]:
    shards: dict[str, list[str]] = defaultdict(list)
    for name in folder.files():
        if (shard := _SHARD.fullmatch(name)) and not name.startswith("._"):
            shards[f"{shard[1]}.{shard[4]}"].append(name)
        elif (index := _INDEX.fullmatch(name)) and not name.startswith("._"):
            shards.setdefault(index[1], [])
    singles = [f"{stem}.{suffix}" for stem in _STEMS for suffix in ("safetensors", "bin")]
    singles.remove("model.bin")  # not a name that Transformers writes
    for whole in [*singles, *sorted(shards.keys() - set(singles))]:
        index_name, has_single = f"{whole}.index.json", whole in singles and whole in folder.files()
        # Saving one file deletes old shards and leaves their index. Saving shards leaves an old single file.
        if whole in shards and (shards[whole] or not has_single):
            path = folder.path_of(index_name if index_name in folder.entries else shards[whole][0])
            read = partial(_read_sharded, folder, index_name, shards[whole])
            yield Part("export", path, frozenset([index_name, *shards[whole]]), read)
        if has_single:
            read = partial(_read_single, folder, whole, bool(shards.get(whole)))
            yield Part("export", folder.path_of(whole), frozenset([whole]), read)


def _read_single(folder: Folder, name: str, beside_shards: bool, _: ReadOptions) -> MetadataBuilder:
    metadata = MetadataBuilder(Layout("Transformers folder", is_sharded=False), in_order=name.endswith(".bin"))
    if beside_shards:
        message = (
            "from_pretrained loads this file and ignores the shards beside it. The shards are taken as the newer, "
            "since saving one file would have deleted them."
        )
        fix = "Move the older of the two elsewhere. To take this file instead, name it."
        metadata.findings.append(catalogue.LEFTOVERS(message, folder.path_of(name), fix=fix))
    _add(metadata, _read_shards(folder, [name], metadata).get(name, {}), [])
    return metadata


def _read_sharded(folder: Folder, index_name: str, on_disk: list[str], _: ReadOptions) -> MetadataBuilder:
    metadata = MetadataBuilder(
        Layout("Transformers folder, sharded", is_sharded=False), undated=True, in_order=".bin." in index_name
    )
    index = _read_index(folder, index_name, metadata)
    names = sorted(set(index.values())) or numbered_shards(folder, on_disk)
    held = _read_shards(folder, names, metadata)
    metadata.names_complete = bool(index) or (bool(names) and metadata.names_complete)
    if leftovers := [name for name in on_disk if name not in names]:
        message = f"The index does not list {format_names(leftovers)}."
        metadata.findings.append(catalogue.LEFTOVERS(message, folder.path_of(leftovers[0])))
        metadata.corrections |= dict.fromkeys(map(folder.path_of, leftovers))
    listed: dict[str, list[str]] = defaultdict(list)
    for tensor, name in index.items():
        listed[name].append(tensor)
    metadata.findings = [
        replace(found, tensors=tuple(listed.get(os.path.basename(found.file or ""), ())))
        if found.severity == "error"
        else found
        for found in metadata.findings
    ]
    if not index and len(held) == len(names) > 0:
        weight_map = {tensor: name for name, shard in held.items() for tensor in shard}
        total_bytes = sum(array.span_bytes for shard in held.values() for array in shard.values())
        metadata.corrections[folder.path_of(index_name)] = index_bytes(weight_map, total_bytes)
    arrays = {tensor: array for shard in held.values() for tensor, array in shard.items()}
    for name, shard in held.items():
        arrays |= {tensor: shard[tensor] for tensor in listed[name] if tensor in shard}
        if lacking := [tensor for tensor in listed[name] if tensor not in shard]:
            message = (
                f"The file lacks {format_count(len(lacking), 'tensor')} that the index puts in it: "
                f"{format_names(lacking)}."
            )
            rule = catalogue.MISPLACED if all(tensor in arrays for tensor in lacking) else catalogue.MIXED_STEPS
            metadata.findings.append(rule(message, folder.path_of(name), tensors=lacking))
            for holder in (other for other, theirs in held.items() if theirs.keys() == set(listed[name])):
                metadata.corrections[folder.path_of(name)] = folder.path_of(holder)
    _add(metadata, arrays, [tensor for tensor in index if tensor not in arrays])
    return metadata


def _add(metadata: MetadataBuilder, arrays: dict[str, StoredArray], absent: list[str]) -> None:
    bare = strip_wrapper_prefixes([*arrays, *absent])
    if wrapped := [name for name in arrays if bare[name] != name]:
        metadata.wrapped_names[arrays[wrapped[0]].file] = wrapped[0]
    add_arrays(metadata, {bare[name]: array for name, array in arrays.items()})
    metadata.absent = [*metadata.absent, *(bare[name] for name in absent)]


def _read_index(folder: Folder, name: str, metadata: MetadataBuilder) -> dict[str, str]:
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
    except DamagedFileError as fault:
        metadata.findings.append(fault.finding)
        return {}
    for file in set(index.values()):
        if not stays_inside(file):
            raise checked.outside(path, file)
    return index


def numbered_shards(folder: Folder, on_disk: list[str]) -> list[str]:
    """All the shards that the names of those on disk imply."""
    series = {(match[1], int(match[3]), match[4]) for match in map(_SHARD.fullmatch, on_disk) if match}
    if len(series) > 1:
        raise ShardmendError(
            f"{folder.path} holds the shards of several saves, and no index that says which belong together.",
            "Move the shards of the older save elsewhere.",
        )
    return [
        f"{stem}-{number:05}-of-{total:05}.{suffix}"
        for stem, total, suffix in series
        for number in range(1, min(total, len(on_disk) + _MOST_LISTED) + 1)
    ]


def _read_shards(folder: Folder, names: list[str], metadata: MetadataBuilder) -> dict[str, dict[str, StoredArray]]:
    held = {}
    for name in names:
        metadata.files.append(folder.path_of(name))
        try:
            held[name] = read_weights_file(folder.storage, folder.path_of(name), metadata)
        except DamagedFileError as fault:
            metadata.findings.append(fault.finding)
            metadata.names_complete = False
    return held
