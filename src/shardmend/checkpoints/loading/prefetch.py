"""Telling a remote storage which metadata the format readers are about to ask for.

The readers make one small read after another, and each would wait for the network. Here the same places are
found for all files together: their two ends, then the zips' directories, then what the directories point to. It is
only a hint. What is wrong with a file is passed over, and left for its reader to find.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator

from shardmend.checkpoints.containers.checked import parsing
from shardmend.checkpoints.containers.zip_archive import MAGIC, ZipArchive
from shardmend.checkpoints.formats import state_tree
from shardmend.checkpoints.formats.dcp.metadata_file import read_dcp_metadata
from shardmend.checkpoints.formats.part import Folder, Part
from shardmend.checkpoints.loading.locate import CheckpointPaths, list_or_empty
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Range, Storage, is_folder
from shardmend.storage.urls import is_url

_DESCRIBED = re.compile(r".*\.(pt|pth|bin|ckpt|safetensors)")
_READ_WHOLE = re.compile(r"latest|(__\d+)?\.metadata|.*(config|index|state|shardmend|optimizer)\.json")
_MOST_WHOLE_BYTES = 4 << 20
_END_BYTES = 4096
_LONGEST_END_BYTES = 128 << 10
"""Of a large checkpoint, the ends are taken this long, which spares a round of requests."""
_HEADER_BYTES = 2048
"""What the zip reader takes at a member's start, and at a zip's end."""
_CHUNK_HEAD_BYTES = 4096


def prefetch_metadata(storage: Storage, paths: CheckpointPaths, *, optimizer: bool) -> None:
    if not is_url(paths.home):
        return
    parts = [*paths.weights, *(paths.support if optimizer else ())]
    home = list_or_empty(storage, paths.home)
    files = {home.path_of(name): home.entries[name].size_bytes for name in home.files() if _READ_WHOLE.fullmatch(name)}
    _foresee(storage, files | dict(file for part in parts for file in _files_of(home, part)), optimizer=optimizer)


def prefetch_files(folder: Folder) -> None:
    if is_url(folder.path):
        _foresee(folder.storage, dict(_sizes(folder, (n for n in folder.files() if n.endswith(".safetensors")))))


def _sizes(folder: Folder, names: Iterable[str]) -> Iterator[tuple[str, int]]:
    return ((folder.path_of(name), folder.entries[name].size_bytes) for name in names)


def _files_of(home: Folder, part: Part) -> Iterator[tuple[str, int]]:
    if part.path != home.path and is_folder(home.storage, part.path):
        folder = list_or_empty(home.storage, part.path)
        return _sizes(folder, folder.files())
    return _sizes(home, part.names.intersection(home.files()))


def _foresee(storage: Storage, sizes: dict[str, int], *, optimizer: bool = False) -> None:
    files = {path: sizes[path] for path in sorted(sizes, key=_in_order_of_ranks) if sizes[path]}
    length = min(max(sum(files.values()) // (len(files) or 1) // 2048, _END_BYTES), _LONGEST_END_BYTES)
    ends = [end for path, size_bytes in files.items() for end in _ends(path, size_bytes, length)]
    storage.expect_metadata(ends)
    inner: list[Range] = []
    for path, size_bytes in files.items():
        with contextlib.suppress(ShardmendError), parsing(path):
            if path.endswith(".metadata"):
                inner += _chunk_frames(storage, path, optimizer=optimizer)
            elif _DESCRIBED.fullmatch(path):
                inner += _described(storage, path, size_bytes)
    if inner:
        storage.expect_metadata([*inner, *ends])


def _in_order_of_ranks(path: str) -> tuple[bool, str]:
    """As they are read: the model before the optimizer, and rank 2 before rank 10."""
    return "optim" in path.rpartition("/")[0] + path[-16:], re.sub(r"\d+", lambda digits: digits[0].zfill(9), path)


def _ends(path: str, size_bytes: int, length: int) -> list[Range]:
    name = path.rpartition("/")[2]
    if _READ_WHOLE.fullmatch(name):
        return [Range(path, 0, min(size_bytes, _MOST_WHOLE_BYTES))]
    if not _DESCRIBED.fullmatch(name):
        return []
    return [Range(path, 0, length), *[Range(path, size_bytes - length, length)] * (not name.endswith(".safetensors"))]


def _described(storage: Storage, path: str, size_bytes: int) -> Iterator[Range]:
    head = storage.read(path, 0, min(size_bytes, 8))
    if path.endswith(".safetensors") and (length := 8 + int.from_bytes(head, "little")) <= _MOST_WHOLE_BYTES:
        yield Range(path, 0, length)
    if head.startswith(MAGIC):
        for name, member in ZipArchive(storage, path, 0, size_bytes).members.items():
            is_tensor = name.startswith(b"data/")
            if member.size_bytes:
                data_bytes = 0 if is_tensor else min(member.size_bytes, _MOST_WHOLE_BYTES)
                yield Range(path, member.header_offset, _HEADER_BYTES + data_bytes)


def _chunk_frames(storage: Storage, path: str, *, optimizer: bool) -> Iterator[Range]:
    """Each chunk of DCP is a zip of its own."""
    metadata, folder = read_dcp_metadata(storage, path), path.rpartition("/")[0]
    split = state_tree.split(folder, dict.fromkeys(metadata.tensors, True), metadata.blobs, every_key=True)
    unread = set() if optimizer else {at for name, at in split.optimizer.items() if not name.endswith(".step")}
    chunks = (chunk for at, tensor in metadata.tensors.items() if at not in unread for chunk in tensor.chunks.values())
    for name, offset_bytes, size_bytes in [*chunks, *(metadata.blobs.values() if optimizer else ())]:
        tail_bytes = min(size_bytes, _HEADER_BYTES)
        yield Range(f"{folder}/{name}", offset_bytes, min(size_bytes, _CHUNK_HEAD_BYTES))
        yield Range(f"{folder}/{name}", offset_bytes + size_bytes - tail_bytes, tail_bytes)
