"""An output folder that appears whole or not at all.

Files are written under `.partial` names in a hidden staging folder, which `local_commit` then moves into place. A
killed process leaves only that staging folder. The process holds a lock in it, so the next attempt can tell a dead
one's from a live one's and remove it.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import sys
import threading
from collections import Counter

from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_bytes
from shardmend.storage import local_commit
from shardmend.storage.base import Output, Receipts, RemoteWriter, occupied, written_meanwhile
from shardmend.storage.local_delegate import LocalDelegate, writing

_PARTIAL = ".partial"
_SYNC_FILE_RANGE_WRITE = 2
_WRITEBACK_BYTES = 16 << 20
"""With `sync`, the disk is set to work on each stretch of this size at once, rather than on all at the end."""

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" and sys.maxsize > 2**32 else None


def _allocate(descriptor: int, size_bytes: int) -> None:
    """Take the blocks now: a full disk shows at once, and ext4 writes a third faster into them.

    Not `os.posix_fallocate`, which writes to every block itself where the file system has no such call.
    """
    if _libc and size_bytes and _libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size_bytes)):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def refuse_occupied(folder: str, *, overwrite: bool) -> None:
    """Refuse a destination that is no folder or, without `overwrite`, is not empty.

    What a killed commit left half done is undone first, so that the destination is judged as it was before.
    """
    try:
        local_commit.recover(os.path.realpath(folder))
        names = local_commit.names_in(folder)
    except OSError as error:
        raise ShardmendError(f"Cannot write {folder}: {error.strerror}.", "Name a new folder.") from None
    if names and not overwrite:
        raise occupied(folder)
    if os.path.islink(folder) and not os.path.isdir(os.path.dirname(os.path.realpath(folder))):
        raise ShardmendError(
            f"Cannot write {folder}: it is a link to {os.readlink(folder)}, which does not exist.",
            "Mount the disk that the link leads to, or name a new folder.",
        )


class LocalOutput(Output):
    def __init__(self, folder: str, *, overwrite: bool, sync: bool) -> None:
        self._shown, self._folder = folder, os.path.realpath(folder)
        self._sync = sync
        self._lock = threading.Lock()
        self._sizes: dict[str, int] = {}
        self._written: Counter[str] = Counter()
        self._descriptors: dict[str, int] = {}
        self._made_folders: list[str] = []
        self._staging = ""
        self._held_lock: int | None = None
        try:
            with writing(self._shown):
                refuse_occupied(folder, overwrite=overwrite)
                self._found = local_commit.state_of(self._folder) if overwrite else {}
                self._stage()
        except BaseException:
            self.close()
            raise

    def _stage(self) -> None:
        local_commit.remove_abandoned(self._folder)
        home = local_commit.staging_parent(self._folder)
        self._make_folders(home)
        self._staging = os.path.join(home, local_commit.staging_prefix(self._folder) + os.urandom(4).hex())
        self._new = os.path.join(self._staging, local_commit.NEW)
        os.makedirs(self._new)
        self._held_lock = os.open(os.path.join(self._staging, local_commit.LOCK), os.O_RDWR | os.O_CREAT, 0o666)
        with contextlib.suppress(OSError):  # Lustre may be mounted without locks
            fcntl.flock(self._held_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _make_folders(self, folder: str) -> None:
        if not os.path.lexists(folder):
            self._make_folders(os.path.dirname(folder))
            self._made_folders.append(folder)
            os.makedirs(folder, exist_ok=True)  # another command may be making it too

    def _partial(self, name: str) -> str:
        return os.path.join(self._new, name + _PARTIAL)

    def reserve(self, sizes_bytes: dict[str, int]) -> None:
        with writing(self._shown):
            needed, disk = sum(sizes_bytes.values()), shutil.disk_usage(self._new)
            if disk.total and needed > disk.free:  # some FUSE mounts report no size at all
                raise ShardmendError(
                    f"Not enough space for {self._shown}: it needs {format_bytes(needed)}, and "
                    f"{format_bytes(disk.free)} "
                    "is free.",
                    "Free some space, or write to another disk.",
                )
            for name, size_bytes in sizes_bytes.items():
                os.makedirs(os.path.dirname(self._partial(name)), exist_ok=True)
                with open(self._partial(name), "xb") as file:
                    _allocate(file.fileno(), size_bytes)
                self._sizes[name] = size_bytes

    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        if not len(data):
            return
        with writing(self._shown):
            with self._lock:
                if name not in self._descriptors:
                    self._descriptors[name] = os.open(self._partial(name), os.O_WRONLY)
                descriptor = self._descriptors[name]
            done = 0
            while done < len(data):
                done += os.pwrite(descriptor, memoryview(data)[done:], offset_bytes + done)
            end = offset_bytes + done
            if self._sync and _libc and end // _WRITEBACK_BYTES > offset_bytes // _WRITEBACK_BYTES:
                start = ctypes.c_int64((end // _WRITEBACK_BYTES - 1) * _WRITEBACK_BYTES)
                _libc.sync_file_range(descriptor, start, ctypes.c_int64(_WRITEBACK_BYTES), _SYNC_FILE_RANGE_WRITE)
            with self._lock:
                self._written[name] += done
                if self._written[name] < self._sizes[name]:
                    return
                del self._descriptors[name]
            try:
                if self._sync:
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def delegate(self) -> RemoteWriter:
        unwritten = {name: self._partial(name) for name in self._sizes if not self._written[name]}
        with writing(self._shown):
            for name, path in unwritten.items():
                # An NFS client that takes a page to lie beyond the end fills it with zeros, over another's bytes.
                os.truncate(path, self._sizes[name])
        return LocalDelegate(self._shown, unwritten, sync=self._sync)

    def accept(self, receipts: Receipts) -> None:
        for name, _, size_bytes in receipts:
            self._written[name] += size_bytes

    def commit(self) -> None:
        unfinished = [name for name, size_bytes in self._sizes.items() if self._written[name] != size_bytes]
        if unfinished:
            raise AssertionError(f"{unfinished[0]} was not written exactly once")
        with writing(self._shown):
            for name in self._sizes:
                os.rename(self._partial(name), os.path.join(self._new, name))
            if self._sync:
                for folder, _, _ in os.walk(self._new):
                    sync_folder(folder)
            names = list(dict.fromkeys(name.split("/")[0] for name in self._sizes))
            if not local_commit.commit(self._staging, self._folder, names, self._found):
                if not self._found and local_commit.names_in(self._folder):
                    raise occupied(self._shown)
                raise written_meanwhile(self._shown)
            self._made_folders.clear()
        if self._sync:
            try:
                sync_folder(os.path.dirname(self._staging))
            except OSError as error:
                raise ShardmendError(
                    f"{self._shown} was written, but cannot be flushed to the disk: {error.strerror}.",
                    "It may not survive a crash of this machine. Write it to another disk.",
                ) from None

    def close(self) -> None:
        try:
            self._clean_up()
        except BaseException:  # a signal must not leave half of the staging folder behind
            self._clean_up()
            raise

    def _clean_up(self) -> None:
        descriptors = [*self._descriptors.values(), self._held_lock]
        self._descriptors, self._held_lock = {}, None
        for descriptor in descriptors:
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)
        for folder in reversed(self._made_folders):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        self._made_folders.clear()
