"""Collects writes into the equal parts of an upload. A part is in memory from its first byte until it is sent."""

import threading
from collections.abc import Mapping
from functools import partial
from mmap import MAP_PRIVATE, mmap
from typing import Any, NamedTuple

from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_bytes
from shardmend.storage.base import RemoteWriter, WrittenRanges
from shardmend.storage.remote.bucket import Bucket, MultipartClient
from shardmend.storage.remote.read_ahead import copy_bytes
from shardmend.storage.remote.services import apply_settings, open_store, settings_for

MIN_PART_BYTES = 8 << 20
"""S3 and Google take no part under 5 MiB but the last. Some stores also want all others to be of one size."""
_MAX_PART_BYTES = 1 << 30


class Upload(NamedTuple):
    """A multipart upload that has been started."""

    key: str
    id: str
    size_bytes: int
    part_bytes: int


def part_bytes_for(url: str, size_bytes: int, max_parts: int) -> int:
    """Return the smallest power of two that keeps an object within the service's number of parts."""
    part_bytes = max(MIN_PART_BYTES, 1 << (-(-size_bytes // max_parts) - 1).bit_length())
    if part_bytes > _MAX_PART_BYTES:
        raise ShardmendError(f"Cannot write {url}: {format_bytes(size_bytes)} is too large for one object.")
    return part_bytes


class PartUploader(RemoteWriter):
    """Buffers writes, and uploads each part as soon as it is full."""

    def __init__(self, store: Bucket, multipart_client: MultipartClient, files: Mapping[str, Upload]) -> None:
        self._store, self._multipart, self._files = store, multipart_client, files
        self._lock = threading.Lock()
        self._open: dict[tuple[str, int], mmap] = {}
        self._spare: list[mmap] = []
        """Buffers to reuse, because faulting in fresh memory costs more than copying into it."""
        self._filled: dict[tuple[str, int], int] = {}
        self._etags: WrittenRanges = {}

    def __getstate__(self) -> tuple[Any, ...]:
        return self._store.root, self._files, settings_for(self._store.root)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        root, files, settings = state
        apply_settings(settings)
        store = open_store(root)
        assert isinstance(store, Bucket)
        PartUploader.__init__(self, store, store.request("write", "", store.multipart_client), files)

    def probe(self) -> None:
        if self._files:
            file = next(iter(self._files.values()))
            self._store.listing(file.key.rpartition("/")[0])

    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        file, rest = self._files[name], memoryview(data)
        while len(rest):
            index, offset_in_part = divmod(offset_bytes, file.part_bytes)
            count = min(len(rest), file.part_bytes - offset_in_part)
            self._fill(name, index, offset_in_part, rest[:count])
            offset_bytes, rest = offset_bytes + count, rest[count:]

    def _fill(self, name: str, index: int, offset_in_part: int, data: memoryview) -> None:
        file, part_key = self._files[name], (name, index)
        with self._lock:
            if part_key not in self._open:
                self._open[part_key] = self._buffer(min(file.part_bytes, file.size_bytes - index * file.part_bytes))
                self._filled[part_key] = 0
            part = self._open[part_key]
        copy_bytes(memoryview(part)[offset_in_part : offset_in_part + len(data)], data)
        with self._lock:
            self._filled[part_key] += len(data)
            if self._filled[part_key] < len(part):
                return
            del self._open[part_key], self._filled[part_key]
        send = partial(self._multipart.send, file.key, file.id, index + 1, part)
        etag = self._store.request("write", file.key, send)
        with self._lock:
            self._etags[name, index * file.part_bytes, len(part)] = etag
            if len(part) == file.part_bytes:
                self._spare.append(part)

    def _buffer(self, size_bytes: int) -> mmap:
        spare = self._spare.pop() if self._spare else None
        return spare if spare is not None and len(spare) == size_bytes else mmap(-1, size_bytes, MAP_PRIVATE)

    def finish(self) -> WrittenRanges:
        etags, self._etags, self._open, self._spare = self._etags, {}, {}, []
        return etags
