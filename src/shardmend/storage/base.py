"""Defines the interface to the file systems and object stores that hold checkpoints.

Paths are strings with `/` between their parts. Every method raises `ShardmendError` when the storage fails.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.storage.urls import is_url

WINDOW_BYTES = 18 << 20
"""How much a remote storage prefetches for one thread. One task of the executor fits in this."""

WrittenRanges = dict[tuple[str, int, int], str]
"""Maps the file name, offset and size of each written range to its ETag, which is empty for a local file."""


class Entry(NamedTuple):
    """A file or a folder in a listing."""

    is_folder: bool
    size_bytes: int


class Range(NamedTuple):
    """A byte range of a file."""

    path: str
    offset_bytes: int
    size_bytes: int


class AccessDeniedError(UnreadableError):
    """The credentials for an object store do not allow access to a path."""


def file_changed_error(path: str) -> ShardmendError:
    """Return the error for a file that was modified during the command."""
    return ShardmendError(
        f"{path} changed while it was being read.", "Wait until the job has finished saving, then try again."
    )


def file_vanished_error(path: str) -> ShardmendError:
    """Return the error for a path that was removed during the command."""
    return ShardmendError(
        f"{path} was deleted or moved while it was being read.",
        "A running job deletes its older checkpoints. Try again with the newest, or with a copy outside the run.",
    )


class DestinationOccupiedError(ShardmendError):
    """A destination is not empty."""


def destination_occupied_error(folder: str) -> ShardmendError:
    """Return the error for a destination that is not empty."""
    return DestinationOccupiedError(f"{folder} exists and is not empty.", "Name a new folder.")


def concurrent_write_error(folder: str) -> ShardmendError:
    """Return the error for a destination to which another process has written."""
    return ShardmendError(
        f"Another process wrote to {folder} while this command ran, so this command's output was discarded.",
        "Look at what is there now, or name a new folder.",
    )


class RemoteWriter(ABC):
    """Writes into an output's reserved files from another machine. It is pickled to get there.

    A range may be written again with the same bytes. Once the output is committed or closed, a write fails.
    """

    @abstractmethod
    def probe(self) -> None:
        """Raise an error if the output cannot be reached from this machine."""

    @abstractmethod
    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        """Write into a reserved file."""

    @abstractmethod
    def finish(self) -> WrittenRanges:
        """Flush what was written since the last call, and return those ranges for `Output.accept`."""


class Output(ABC):
    """A folder that is being written. Nothing appears at the destination before `commit`."""

    @property
    def part_bytes(self) -> int:
        """Return the size of the largest upload part, or 0 if files are not uploaded in parts.

        Every part's size divides it. A part stays in memory until it is full, so such files have to be written from
        front to back, with no gap left for later.
        """
        return 0

    def remote_writer(self) -> RemoteWriter | None:
        """Return a writer that other machines can use, or None in a dry run."""
        return None

    def accept(self, written_ranges: WrittenRanges) -> None:
        """Record the ranges that a `RemoteWriter` has written."""
        assert not written_ranges

    @abstractmethod
    def reserve(self, sizes_bytes: dict[str, int]) -> None:
        """Create files of these sizes, or raise an error if they do not fit. They are committed in this order."""

    @abstractmethod
    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        """Write into a reserved file. Safe to call from several threads."""

    @abstractmethod
    def commit(self) -> None:
        """Move the finished files to the destination."""

    @abstractmethod
    def close(self) -> None:
        """Release everything, and remove what was written unless it was committed."""

    def put(self, name: str, data: bytes) -> None:
        """Write a whole small file."""
        self.reserve({name: len(data)})
        self.write(name, 0, data)


class Storage(ABC):
    """Reads files and creates outputs, and notices files that change while a command runs.

    It can be pickled for another machine. That copy refuses a file that differs from the one that was read here.
    """

    @property
    def is_remote(self) -> bool:
        """Return whether reads go over a network. The prefetch hints do nothing otherwise."""
        return False

    def prefetch_paths(self, paths: Iterable[str]) -> None:
        """Give a hint that `stat` is about to be called for these paths."""
        return

    def prefetch_metadata(self, ranges: Iterable[Range]) -> None:
        """Give a hint that these small ranges may be read next, in about this order."""
        return

    def prefetching(self, ranges: Iterable[Range]) -> AbstractContextManager[None]:
        """Return a context within which the calling thread promises to read these ranges, in this order."""
        return nullcontext()

    def untracked_reads(self) -> AbstractContextManager[None]:
        """Return a context in which reads do not count for `assert_unchanged`.

        It is for looking at a run's other checkpoints, which the job may delete at any time.
        """
        return nullcontext()

    def special_files(self, folder: str) -> list[str]:
        """Return the names that `listing` leaves out: broken links, pipes and devices."""
        return []

    def link_target(self, path: str) -> str | None:
        """Return the text of a symbolic link, or None if the path is no link."""
        return None

    def has_unfinished_output(self, folder: str) -> bool:
        """Return whether an output has been moved only partly into this folder."""
        return False

    def track(self, paths: Iterable[str]) -> None:
        """Track these files for `assert_unchanged`, although only other machines may read them."""
        for path in paths:
            self.read(path, 0, 0)

    @abstractmethod
    def stat(self, path: str) -> Entry | None:
        """Return what is at a path, following links, or None if nothing is there."""

    @abstractmethod
    def listing(self, folder: str) -> dict[str, Entry]:
        """Return the files and folders in a folder, sorted by name."""

    @abstractmethod
    def resolve(self, path: str) -> str:
        """Return the absolute form of a path, with links resolved."""

    @abstractmethod
    def read_into(self, path: str, offset_bytes: int, buffer: memoryview) -> None:
        """Fill a buffer of bytes from a file. Safe to call from several threads."""

    @abstractmethod
    def assert_unchanged(self) -> None:
        """Raise an error if any file has changed since it was first read."""

    @abstractmethod
    def refuse_occupied(self, folder: str, *, overwrite: bool) -> None:
        """Raise the error that `create_output` would raise for the destination's contents, before any work is done."""

    @abstractmethod
    def create_output(self, folder: str, *, overwrite: bool, sync: bool) -> Output:
        """Start to write a folder. With `sync`, it is flushed to disk before it appears."""

    @abstractmethod
    def close(self) -> None:
        """Release open files. Later reads open them again."""

    def read(self, path: str, offset_bytes: int, size_bytes: int) -> bytes:
        """Return a byte range of a file."""
        buffer = bytearray(size_bytes)
        self.read_into(path, offset_bytes, memoryview(buffer))
        return bytes(buffer)

    def parent(self, path: str) -> str:
        """Return the folder that contains a path, keeping the user's spelling where possible."""
        head, name = os.path.split(path)
        return (head or ".") if name not in ("", ".", "..") else os.path.dirname(self.resolve(path))


def join(folder: str, name: str) -> str:
    """Join a folder and a name. A name that looks like a URL cannot turn a local path into a remote one."""
    return name if folder == "." and not is_url(name) else os.path.join(folder, name)


def is_folder(storage: Storage, path: str) -> bool:
    """Return whether a path is an accessible folder. Credentials often cover only one folder of a bucket."""
    try:
        entry = storage.stat(path)
    except AccessDeniedError:
        return False
    return entry is not None and entry.is_folder


def working_directory() -> str | None:
    """Return the working directory, or None if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def no_working_directory_error() -> ShardmendError:
    """Return the error for a relative path when the working directory has been deleted."""
    return UnreadableError(
        "The working directory has been deleted, so relative paths cannot be resolved.",
        "Change to a folder that exists, or give absolute paths.",
    )


def is_safe_relative_path(name: str) -> bool:
    """Return whether a file name from an index can only refer to a file below the index's own folder."""
    parts = name.replace("\\", "/").split("/")
    return parts[0] != "" and ".." not in parts and "\0" not in name and len(name) <= 1024 and ":" not in parts[0][:2]


def is_within(path: str, folder: str) -> bool:
    """Return whether a resolved path is a resolved folder, or lies below it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")
