"""Writing into a staged output from another machine, over a shared file system."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator, Mapping

from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Receipts, RemoteWriter


@contextlib.contextmanager
def writing(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise ShardmendError(
                f"Cannot write {folder}: a folder on the way to it is missing, or was deleted or moved meanwhile."
            ) from None
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "Free some space, or write to another disk." if full else None
        raise ShardmendError(f"Cannot write {folder}: {error.strerror}.", fix) from None


class LocalDelegate(RemoteWriter):
    """It creates nothing, and knows only the staged files' names, which are gone once the output is committed."""

    def __init__(self, shown: str, paths: Mapping[str, str], sync: bool) -> None:
        self._shown, self._paths, self._sync = shown, paths, sync
        self._lock = threading.Lock()
        self._descriptors: dict[str, int] = {}
        self._receipts: Receipts = {}

    def __reduce__(self) -> tuple[object, ...]:
        return LocalDelegate, (self._shown, self._paths, self._sync)

    def probe(self) -> None:
        with writing(self._shown):
            for path in list(self._paths.values())[:1]:
                os.close(os.open(path, os.O_WRONLY))

    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        with writing(self._shown):
            with self._lock:
                if name not in self._descriptors:
                    self._descriptors[name] = os.open(self._paths[name], os.O_WRONLY)
            os.stat(self._paths[name])  # a descriptor would follow the file into its place
            done = 0
            while done < len(data):
                done += os.pwrite(self._descriptors[name], memoryview(data)[done:], offset_bytes + done)
        self._receipts[name, offset_bytes, done] = ""

    def finish(self) -> Receipts:
        descriptors, receipts, self._descriptors, self._receipts = self._descriptors, self._receipts, {}, {}
        with writing(self._shown), contextlib.ExitStack() as stack:
            for descriptor in descriptors.values():
                stack.callback(os.close, descriptor)
            for descriptor in descriptors.values() if self._sync else ():
                os.fsync(descriptor)
        return receipts
