"""Presents a storage as it would be after a repair. Readers see repaired files, and nothing on disk changes."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from shardmend.storage.base import Entry, Output, Range, Storage
from shardmend.storage.urls import normalize_path


class VirtualFile(NamedTuple):
    """A file whose bytes are computed when they are read."""

    size_bytes: int
    read_into: Callable[[int, memoryview], None]
    source: str | None = None
    """The real file that most of its bytes come from, at the same offsets."""


def file_from_bytes(data: bytes) -> VirtualFile:
    """Return a virtual file with these contents."""

    def read_into(offset_bytes: int, buffer: memoryview) -> None:
        buffer[:] = data[offset_bytes : offset_bytes + len(buffer)]

    return VirtualFile(len(data), read_into)


def file_from_storage(storage: Storage, path: str, flips: Mapping[int, int] | None = None) -> VirtualFile:
    """Return a virtual copy of a file. `flips` maps byte offsets to the masks of the bits to invert there."""

    def read_into(offset_bytes: int, buffer: memoryview) -> None:
        storage.read_into(path, offset_bytes, buffer)
        for at, mask in (flips or {}).items():
            if 0 <= at - offset_bytes < len(buffer):
                buffer[at - offset_bytes] ^= mask

    entry = storage.stat(path)
    return VirtualFile(entry.size_bytes if entry else 0, read_into, path)


class Overlay(Storage):
    """A storage in which some files are replaced, added or, where their value is None, hidden."""

    def __init__(self, base: Storage, files: Mapping[str, VirtualFile | None]) -> None:
        self._base = base
        self._files = {normalize_path(path): file for path, file in files.items()}
        self._added: dict[str, dict[str, Entry]] = {}
        for path, file in self._files.items():
            entry = file and Entry(False, file.size_bytes)
            while entry:
                path, name = os.path.split(path)
                self._added.setdefault(path or ".", {})[name] = entry
                entry = Entry(True, 0) if path and base.stat(path) is None else None

    def stat(self, path: str) -> Entry | None:
        name = normalize_path(path)
        if name in self._files:
            file = self._files[name]
            return Entry(False, file.size_bytes) if file else None
        return Entry(True, 0) if name in self._added else self._base.stat(path)

    def listing(self, folder: str) -> dict[str, Entry]:
        added = self._added.get(normalize_path(folder), {})
        real = self._base.listing(folder) if not added or self._base.stat(folder) else {}
        kept = {n: entry for n, entry in real.items() if normalize_path(os.path.join(folder, n)) not in self._files}
        return dict(sorted((kept | added).items()))

    def special_files(self, folder: str) -> list[str]:
        if self._base.stat(folder) is None:
            return []
        added = self._added.get(normalize_path(folder), {})
        return [name for name in self._base.special_files(folder) if name not in added]

    def link_target(self, path: str) -> str | None:
        file = self._files.get(normalize_path(path))
        return None if file and not file.source else self._base.link_target(path)

    def has_unfinished_output(self, folder: str) -> bool:
        return self._base.has_unfinished_output(folder)

    def untracked_reads(self) -> AbstractContextManager[None]:
        return self._base.untracked_reads()

    def resolve(self, path: str) -> str:
        return self._base.resolve(path)

    def read_into(self, path: str, offset_bytes: int, buffer: memoryview) -> None:
        if file := self._files.get(normalize_path(path)):
            file.read_into(offset_bytes, buffer)
        else:
            self._base.read_into(path, offset_bytes, buffer)

    def parent(self, path: str) -> str:
        return self._base.parent(path)

    @property
    def is_remote(self) -> bool:
        return self._base.is_remote

    def _source_ranges(self, ranges: Iterable[Range]) -> Iterator[Range]:
        for byte_range in ranges:
            file = self._files.get(normalize_path(byte_range.path))
            path = file.source if file else byte_range.path
            if path:
                yield byte_range._replace(path=path)

    def prefetch_metadata(self, ranges: Iterable[Range]) -> None:
        self._base.prefetch_metadata(self._source_ranges(ranges))

    def prefetching(self, ranges: Iterable[Range]) -> AbstractContextManager[None]:
        return self._base.prefetching(self._source_ranges(ranges))

    def assert_unchanged(self) -> None:
        self._base.assert_unchanged()

    def refuse_occupied(self, folder: str, *, overwrite: bool) -> None:
        self._base.refuse_occupied(folder, overwrite=overwrite)

    def create_output(self, folder: str, *, overwrite: bool, sync: bool) -> Output:
        return self._base.create_output(folder, overwrite=overwrite, sync=sync)

    def close(self) -> None:
        self._base.close()


class DryRunOutput(Output):
    """The output of a dry run, which writes nothing."""

    def reserve(self, sizes_bytes: dict[str, int]) -> None:
        """Reserve nothing."""

    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        """Discard the bytes."""

    def commit(self) -> None:
        """Commit nothing."""

    def close(self) -> None:
        """Remove nothing."""
