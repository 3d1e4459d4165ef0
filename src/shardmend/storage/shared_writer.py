"""Writes into a staged output from another machine, over a shared file system."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator, Mapping

from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import RemoteWriter, WrittenRanges


@contextlib.contextmanager
def write_errors(folder: str) -> Iterator[None]:
    """Turn an `OSError` into an error that names the destination."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise ShardmendError(
                f"Cannot write {folder}: one of its parent folders is missing, or has been deleted or moved."
            ) from None
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "Free some space, or write to another disk." if full else None
        raise ShardmendError(f"Cannot write {folder}: {error.strerror}.", fix) from None


class SharedFileWriter(RemoteWriter):
    """Writes into staged files and creates none. Their staged names disappear when the output is committed."""

    def __init__(self, display_path: str, paths: Mapping[str, str], sync: bool) -> None:
        self._display_path = display_path
        self._paths = paths
        self._sync = sync
        self._lock = threading.Lock()
        self._descriptors: dict[str, int] = {}
        self._written_ranges: WrittenRanges = {}

    def __reduce__(self) -> tuple[object, ...]:
        return SharedFileWriter, (self._display_path, self._paths, self._sync)

    def probe(self) -> None:
        with write_errors(self._display_path):
            if self._paths:
                os.close(os.open(next(iter(self._paths.values())), os.O_WRONLY))

    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        with write_errors(self._display_path):
            with self._lock:
                if name not in self._descriptors:
                    self._descriptors[name] = os.open(self._paths[name], os.O_WRONLY)
            os.stat(self._paths[name])  # fails after a commit, whereas the descriptor would stay valid
            done = 0
            while done < len(data):
                done += os.pwrite(self._descriptors[name], memoryview(data)[done:], offset_bytes + done)
        self._written_ranges[name, offset_bytes, done] = ""

    def finish(self) -> WrittenRanges:
        descriptors, self._descriptors = self._descriptors, {}
        written_ranges, self._written_ranges = self._written_ranges, {}
        with write_errors(self._display_path), contextlib.ExitStack() as stack:
            for descriptor in descriptors.values():
                stack.callback(os.close, descriptor)
            if self._sync:
                for descriptor in descriptors.values():
                    os.fsync(descriptor)
        return written_ranges
