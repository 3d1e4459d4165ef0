"""Reads files on this machine's file systems."""

import contextlib
import errno
import os
import stat
import threading
from collections import Counter
from collections.abc import Iterator

from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.storage.base import (
    Entry,
    Output,
    Storage,
    file_changed_error,
    file_vanished_error,
    no_working_directory_error,
    working_directory,
)
from shardmend.storage.local_commit import has_unfinished_commit
from shardmend.storage.local_output import LocalOutput, refuse_occupied

MAX_OPEN_FILES = 96
"""Leaves room for the output under `ulimit -n 256`."""


def _unreadable(path: str, error: OSError) -> ShardmendError:
    fix = "Ask its owner for read access." if isinstance(error, PermissionError) else None
    return UnreadableError(f"Cannot read {path}: {error.strerror}.", fix)


def _failed_read(path: str, error: OSError) -> ShardmendError:
    """Return the error for a path that was there a moment ago. NFS gives ESTALE for a deleted file."""
    if error.errno in (errno.ENOENT, errno.ESTALE):
        return file_vanished_error(path)
    return _unreadable(path, error)


def _identity(status: os.stat_result) -> tuple[int, int]:
    # The inode number is left out, because it is not stable on FUSE mounts of buckets.
    return status.st_size, status.st_mtime_ns


class LocalStorage(Storage):
    """Reads with `pread` from a bounded pool of descriptors. It avoids `mmap`, which crashes if a file shrinks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._descriptors: dict[str, int] = {}
        self._readers: Counter[str] = Counter()
        self._first_seen: dict[str, tuple[int, int]] = {}
        self._listed: set[str] = set()
        self._base_folder = ""
        """Set only on a cluster's workers: the driver's working directory, from which relative paths start."""

    def __getstate__(self) -> tuple[str, dict[str, tuple[int, int]]]:
        return self._base_folder or working_directory() or "/", self._first_seen

    def __setstate__(self, state: tuple[str, dict[str, tuple[int, int]]]) -> None:
        LocalStorage.__init__(self)
        self._base_folder, self._first_seen = state

    def _full_path(self, path: str) -> str:
        return os.path.join(self._base_folder, path) if self._base_folder else path

    def stat(self, path: str) -> Entry | None:
        try:
            status = os.stat(self._full_path(path))
        except FileNotFoundError:
            self._assert_present(self._listed & {path, os.path.dirname(path)})
            return None
        except (NotADirectoryError, ValueError):
            return None
        except OSError as error:
            if error.errno == errno.ELOOP:
                return None
            raise _unreadable(path, error) from None
        if stat.S_ISDIR(status.st_mode):
            return Entry(True, 0)
        # A pipe or a device would block a read, or never end.
        return Entry(False, status.st_size) if stat.S_ISREG(status.st_mode) else None

    def listing(self, folder: str) -> dict[str, Entry]:
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            raise _failed_read(folder, error) from None
        self._listed.add(folder)
        paths = {name: os.path.join(folder, name) for name in names}
        # A dangling or circular link is reported by `special_files`.
        reachable = {name: path for name, path in paths.items() if os.path.exists(path) or not os.path.islink(path)}
        return {name: entry for name, path in reachable.items() if (entry := self.stat(path))}

    def special_files(self, folder: str) -> list[str]:
        try:
            with os.scandir(folder) as entries:
                paths = [
                    entry.path
                    for entry in entries
                    if not entry.is_file(follow_symlinks=False) and not entry.is_dir(follow_symlinks=False)
                ]
        except OSError as error:
            raise _failed_read(folder, error) from None
        return sorted(os.path.basename(path) for path in paths if not os.path.isfile(path) and not os.path.isdir(path))

    def link_target(self, path: str) -> str | None:
        try:
            return os.readlink(path)
        except (OSError, ValueError):
            return None

    def has_unfinished_output(self, folder: str) -> bool:
        return has_unfinished_commit(self.resolve(folder))

    def resolve(self, path: str) -> str:
        try:
            return os.path.realpath(path)
        except FileNotFoundError:
            if working_directory() is None:
                raise no_working_directory_error() from None
            raise file_vanished_error(path) from None

    @contextlib.contextmanager
    def untracked_reads(self) -> Iterator[None]:
        known, listed = set(self._first_seen), set(self._listed)
        try:
            yield
        finally:
            with self._lock:
                self._listed = listed
                for path in self._first_seen.keys() - known:
                    del self._first_seen[path]
                    if path in self._descriptors:
                        os.close(self._descriptors.pop(path))

    def read_into(self, path: str, offset_bytes: int, buffer: memoryview) -> None:
        try:
            descriptor = self._open_for_reading(path)
            try:
                done = 0
                while done < len(buffer):
                    count = os.preadv(descriptor, [buffer[done:]], offset_bytes + done)
                    if not count:
                        raise file_changed_error(path)
                    done += count
            finally:
                with self._lock:
                    self._readers[path] -= 1
        except OSError as error:
            raise (_unreadable(path, error) if self._base_folder else _failed_read(path, error)) from None

    def _open_for_reading(self, path: str) -> int:
        with self._lock:
            if path not in self._descriptors:
                if len(self._descriptors) >= MAX_OPEN_FILES:
                    idle = next(name for name in self._descriptors if not self._readers[name])
                    os.close(self._descriptors.pop(idle))
                self._descriptors[path] = os.open(self._full_path(path), os.O_RDONLY)
                if path not in self._first_seen:
                    self._first_seen[path] = _identity(os.stat(self._full_path(path)))
            self._readers[path] += 1
            return self._descriptors[path]

    def _assert_present(self, folders: set[str]) -> None:
        """Raise an error if a folder that was listed is gone, so that its files are not reported as damage."""
        for folder in sorted(folders):
            if not os.path.isdir(folder):
                raise file_vanished_error(folder)

    def assert_unchanged(self) -> None:
        self._assert_present(self._listed)
        for path, identity in list(self._first_seen.items()):
            try:
                is_same = _identity(os.stat(self._full_path(path))) == identity
            except OSError as error:
                if self._base_folder:
                    raise _unreadable(self._full_path(path), error) from None
                raise _failed_read(path, error) from None
            if not is_same and self._base_folder:
                raise ShardmendError(f"{self._full_path(path)} is not the file that the driver read, or has changed.")
            if not is_same:
                raise file_changed_error(path)

    def refuse_occupied(self, folder: str, *, overwrite: bool) -> None:
        refuse_occupied(folder, overwrite=overwrite)

    def create_output(self, folder: str, *, overwrite: bool, sync: bool) -> Output:
        return LocalOutput(folder, overwrite=overwrite, sync=sync)

    def close(self) -> None:
        with self._lock:
            for path in [path for path in self._descriptors if not self._readers[path]]:
                os.close(self._descriptors.pop(path))
