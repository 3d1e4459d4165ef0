"""Writes a local output folder that appears whole or not at all.

Files are written under `.partial` names in a hidden staging folder, which `local_commit` then moves into place. A
killed process leaves only that staging folder. A running process holds a lock in it, so the next attempt can tell an
abandoned staging folder from one in use, and remove it.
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
from shardmend.storage.base import (
    Output,
    RemoteWriter,
    WrittenRanges,
    concurrent_write_error,
    destination_occupied_error,
)
from shardmend.storage.shared_writer import SharedFileWriter, write_errors

_PARTIAL = ".partial"
_SYNC_FILE_RANGE_WRITE = 2
_WRITEBACK_BYTES = 16 << 20
"""With `sync`, writeback starts after every block of this size, so that little is left to flush at the end."""

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" and sys.maxsize > 2**32 else None


def _allocate(descriptor: int, size_bytes: int) -> None:
    """Allocate a file's blocks now, so that a full disk shows at once. ext4 also writes a third faster into them.

    `os.posix_fallocate` is avoided, because it writes to every block itself where the file system lacks the call.
    """
    if _libc and size_bytes and _libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size_bytes)):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def sync_folder(folder: str) -> None:
    """Flush a folder's entries to disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def refuse_occupied(folder: str, *, overwrite: bool) -> None:
    """Raise an error if a destination is not a folder or, without `overwrite`, is not empty.

    An interrupted commit is undone first, so that the destination is judged as it was before.
    """
    try:
        local_commit.recover(os.path.realpath(folder))
        names = local_commit.names_in(folder)
    except OSError as error:
        raise ShardmendError(f"Cannot write {folder}: {error.strerror}.", "Name a new folder.") from None
    if names and not overwrite:
        raise destination_occupied_error(folder)
    if os.path.islink(folder) and not os.path.isdir(os.path.dirname(os.path.realpath(folder))):
        raise ShardmendError(
            f"Cannot write {folder}: it is a link to {os.readlink(folder)}, which does not exist.",
            "Mount the disk that the link leads to, or name a new folder.",
        )


class LocalOutput(Output):
    """An output that is staged on the destination's own file system."""

    def __init__(self, folder: str, *, overwrite: bool, sync: bool) -> None:
        self._display_path, self._folder = folder, os.path.realpath(folder)
        self._sync = sync
        self._lock = threading.Lock()
        self._sizes: dict[str, int] = {}
        self._written: Counter[str] = Counter()
        self._descriptors: dict[str, int] = {}
        self._created_folders: list[str] = []
        self._staging = ""
        self._lock_descriptor: int | None = None
        try:
            with write_errors(self._display_path):
                refuse_occupied(folder, overwrite=overwrite)
                self._initial_state = local_commit.folder_state(self._folder) if overwrite else {}
                self._stage()
        except BaseException:
            self.close()
            raise

    def _stage(self) -> None:
        local_commit.remove_abandoned(self._folder)
        parent = local_commit.staging_parent(self._folder)
        self._make_folders(parent)
        self._staging = os.path.join(parent, local_commit.staging_prefix(self._folder) + os.urandom(4).hex())
        self._new = os.path.join(self._staging, local_commit.NEW)
        os.makedirs(self._new)
        self._lock_descriptor = os.open(os.path.join(self._staging, local_commit.LOCK), os.O_RDWR | os.O_CREAT, 0o666)
        with contextlib.suppress(OSError):  # Lustre may be mounted without locks
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _make_folders(self, folder: str) -> None:
        if not os.path.lexists(folder):
            self._make_folders(os.path.dirname(folder))
            self._created_folders.append(folder)
            os.makedirs(folder, exist_ok=True)  # another command may be making it too

    def _partial(self, name: str) -> str:
        return os.path.join(self._new, name + _PARTIAL)

    def reserve(self, sizes_bytes: dict[str, int]) -> None:
        with write_errors(self._display_path):
            needed, disk = sum(sizes_bytes.values()), shutil.disk_usage(self._new)
            if disk.total and needed > disk.free:  # some FUSE mounts report no size at all
                raise ShardmendError(
                    f"Not enough space for {self._display_path}: it needs {format_bytes(needed)}, "
                    f"and {format_bytes(disk.free)} is free.",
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
        with write_errors(self._display_path):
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

    def remote_writer(self) -> RemoteWriter:
        unwritten = {name: self._partial(name) for name in self._sizes if not self._written[name]}
        with write_errors(self._display_path):
            for name, path in unwritten.items():
                # An NFS client fills a page beyond the end of a file with zeros, over what another client wrote.
                os.truncate(path, self._sizes[name])
        return SharedFileWriter(self._display_path, unwritten, sync=self._sync)

    def accept(self, written_ranges: WrittenRanges) -> None:
        for name, _, size_bytes in written_ranges:
            self._written[name] += size_bytes

    def commit(self) -> None:
        unfinished = [name for name, size_bytes in self._sizes.items() if self._written[name] != size_bytes]
        if unfinished:
            raise AssertionError(f"{unfinished[0]} was not written exactly once")
        with write_errors(self._display_path):
            for name in self._sizes:
                os.rename(self._partial(name), os.path.join(self._new, name))
            if self._sync:
                for folder, _, _ in os.walk(self._new):
                    sync_folder(folder)
            names = list(dict.fromkeys(name.split("/")[0] for name in self._sizes))
            if not local_commit.commit(self._staging, self._folder, names, self._initial_state):
                if not self._initial_state and local_commit.names_in(self._folder):
                    raise destination_occupied_error(self._display_path)
                raise concurrent_write_error(self._display_path)
            self._created_folders.clear()
        if self._sync:
            try:
                sync_folder(os.path.dirname(self._staging))
            except OSError as error:
                raise ShardmendError(
                    f"{self._display_path} was written, but cannot be flushed to the disk: {error.strerror}.",
                    "It may not survive a crash of this machine. Write it to another disk.",
                ) from None

    def close(self) -> None:
        try:
            self._clean_up()
        except BaseException:  # a signal must not leave half of the staging folder behind
            self._clean_up()
            raise

    def _clean_up(self) -> None:
        descriptors = [*self._descriptors.values(), self._lock_descriptor]
        self._descriptors, self._lock_descriptor = {}, None
        for descriptor in descriptors:
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)
        for folder in reversed(self._created_folders):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        self._created_folders.clear()
