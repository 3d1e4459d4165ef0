"""Objects as files.

Every read asks for the version of the object that was first seen, so one that changes is an error and never a
mixture. Reads that were announced are fetched together: metadata for all threads, and bulk data for each thread
alone, in one window of `WINDOW_BYTES`.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

from shardmend.findings.errors import ShardmendError
from shardmend.storage import heap
from shardmend.storage.base import WINDOW_BYTES, Entry, Output, Range, Storage, changed
from shardmend.storage.remote.body import Body
from shardmend.storage.remote.bucket import Bucket
from shardmend.storage.remote.failures import ServiceError
from shardmend.storage.remote.folders import Folders
from shardmend.storage.remote.output import BucketOutput, replaceable_objects
from shardmend.storage.remote.read_ahead import REQUEST_BYTES, ReadAhead, copy, split
from shardmend.storage.remote.requests import together
from shardmend.storage.remote.services import adopt_settings, settings_for
from shardmend.storage.remote.store import Found
from shardmend.storage.urls import plain, root_and_key

_GAP_BYTES = 64 << 10
"""Between two ranges of tensors, this much is cheaper to fetch than to ask for the second by itself."""
_METADATA = {"window_bytes": 8 << 20, "kept_bytes": 32 << 20, "gap_bytes": 1 << 10}
_PAGE_BYTES = 4096
"""A smaller read that was not announced fetches its whole page, as the next is often beside it."""


class RemoteStorage(Storage):
    def __init__(self) -> None:
        self._folders = Folders()
        self._read: dict[str, Found] = {}
        self._service_error: ServiceError | None = None
        self._lock, self._own = threading.RLock(), threading.local()
        self._forget_bytes()

    def _forget_bytes(self) -> None:
        self._metadata = ReadAhead(self._fetch, **_METADATA)
        self._page = lru_cache(maxsize=256)(lambda wanted: self._fetch([wanted])[0].view(0))

    def __getstate__(self) -> dict[str, Any]:
        """Another machine is held to the same versions of the same objects."""
        settings = {name: value for root in self._folders.stores for name, value in settings_for(root).items()}
        return {"read": self._read, "settings": settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        adopt_settings(state["settings"])
        RemoteStorage.__init__(self)
        self._read = state["read"]
        self._folders.remember(self._read)

    @property
    def is_remote(self) -> bool:
        return True

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        """Remember a `ServiceError`, so that a caller that skips unreadable folders cannot hide it."""
        if self._service_error:
            raise self._service_error
        try:
            yield
        except ServiceError as error:
            self._service_error = error
            raise

    def stat(self, path: str) -> Entry | None:
        with self._asking():
            found = self._folders.find(plain(path))
        return found and found.entry

    def listing(self, folder: str) -> dict[str, Entry]:
        with self._asking():
            return {name: found.entry for name, found in (self._folders.listing(plain(folder)) or {}).items()}

    def resolve(self, path: str) -> str:
        return plain(path)

    def parent(self, path: str) -> str:
        root, key = root_and_key(path)
        return plain(path).rpartition("/")[0] if key else root

    def expect_paths(self, paths: Iterable[str]) -> None:
        with self._asking():
            self._folders.look_up(map(plain, paths))

    def _clipped(self, ranges: Iterable[Range]) -> Iterator[Range]:
        """A damaged checkpoint describes bytes that are not there, and they are never read."""
        sizes: dict[str, int] = {}
        for path, offset_bytes, size_bytes in ranges:
            if path not in sizes:
                sizes[path] = entry.size_bytes if (entry := self.stat(path)) else 0
            start, stop = max(offset_bytes, 0), min(offset_bytes + size_bytes, sizes[path])
            if start < stop:
                yield Range(path, start, stop - start)

    def expect_metadata(self, ranges: Iterable[Range]) -> None:
        with self._lock:
            self._metadata.expect(wanted for wanted in self._clipped(ranges) if not self._metadata.holds(wanted))

    @contextlib.contextmanager
    def expecting(self, ranges: Iterable[Range]) -> Iterator[None]:
        outer = getattr(self._own, "ahead", [])
        fetch = partial(self._fetch, streamed=not heap.is_shared)
        ahead = ReadAhead(fetch, window_bytes=WINDOW_BYTES, kept_bytes=WINDOW_BYTES, gap_bytes=_GAP_BYTES)
        ahead.expect(self._clipped(ranges))
        self._own.ahead = [ahead, *outer]
        try:
            yield
        finally:
            self._own.ahead = outer

    def _pinned(self, path: str) -> Found:
        if path not in self._read:
            with self._asking():
                found = self._folders.find(plain(path))
            if found is None or found.entry.is_folder:
                raise ShardmendError(f"Cannot read {path}: there is no such object.")
            self._read[path] = found
        return self._read[path]

    def _fetch(self, ranges: list[Range], *, streamed: bool = False) -> list[Body]:
        calls = []
        for path, offset_bytes, size_bytes in ranges:
            found, (store, key) = self._pinned(path), self._folders.store_of(path)
            calls.append(partial(store.get, key, offset_bytes, offset_bytes + size_bytes, found, streamed=streamed))
        with self._asking():
            return together(calls)

    def read_into(self, path: str, offset_bytes: int, buffer: memoryview) -> None:
        file_bytes = self._pinned(path).entry.size_bytes
        if offset_bytes + len(buffer) > file_bytes and len(buffer):
            raise changed(path)
        buffer, done = buffer.cast("B") if len(buffer) else buffer, 0
        for ahead in getattr(self._own, "ahead", ()):
            done += ahead.read_into(path, offset_bytes + done, buffer[done:])
        if done < len(buffer):
            with self._lock:
                done += self._metadata.read_into(path, offset_bytes + done, buffer[done:])
        if done < len(buffer):
            self._read_unexpected(Range(path, offset_bytes + done, len(buffer) - done), file_bytes, buffer[done:])

    def _read_unexpected(self, wanted: Range, file_bytes: int, buffer: memoryview) -> None:
        page, skip = divmod(wanted.offset_bytes, _PAGE_BYTES)
        if skip + len(buffer) <= _PAGE_BYTES:
            data = self._page(Range(wanted.path, page * _PAGE_BYTES, min(_PAGE_BYTES, file_bytes - page * _PAGE_BYTES)))
            buffer[:] = data[skip : skip + len(buffer)]
            return
        for window in split([wanted], 2 * REQUEST_BYTES):
            requests = list(split([window], REQUEST_BYTES))
            for request, body in zip(requests, self._fetch(requests), strict=True):
                start = request.offset_bytes - wanted.offset_bytes
                copy(buffer[start : start + request.size_bytes], body.view(0))

    @contextlib.contextmanager
    def browsing(self) -> Iterator[None]:
        known = set(self._read)
        try:
            yield
        finally:
            for path in self._read.keys() - known:
                del self._read[path]

    def assert_unchanged(self) -> None:
        with self._asking():
            if url := self._folders.first_changed({plain(path): found for path, found in list(self._read.items())}):
                raise changed(url)

    def _writable(self, folder: str) -> tuple[Bucket, str]:
        if folder.startswith("hf://"):
            raise ShardmendError(f"Cannot write {folder}: hf:// is read-only.", "Write to a folder or a bucket.")
        store, key = self._folders.store_of(folder)
        assert isinstance(store, Bucket)
        return store, key

    def refuse_occupied(self, folder: str, *, overwrite: bool) -> None:
        replaceable_objects(*self._writable(folder), overwrite=overwrite)

    def create_output(self, folder: str, *, overwrite: bool, sync: bool) -> Output:
        """An object is durable once it is stored, so there is nothing to `sync`."""
        return BucketOutput(*self._writable(folder), overwrite=overwrite)

    def close(self) -> None:
        error, self._service_error = self._service_error, None
        with self._lock:
            self._forget_bytes()
        if error:
            raise error
