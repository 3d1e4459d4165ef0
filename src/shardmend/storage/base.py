"""The interface between shardmend and a place that holds files.

Paths are strings with `/` between their parts. Every method raises `ShardmendError` where the place fails.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.storage.urls import is_url

WINDOW_BYTES = 18 << 20
"""What a remote storage fetches for one thread at a time: all of a task, with the band that may end it."""

Receipts = dict[tuple[str, int, int], str]
"""For a file's name and the offset and size of a range of it: the proof that this is stored."""


class Entry(NamedTuple):
    is_folder: bool
    size_bytes: int


class Range(NamedTuple):
    path: str
    offset_bytes: int
    size_bytes: int


class Denied(UnreadableError):
    """An object store's credentials do not reach this path."""


def changed(path: str) -> ShardmendError:
    return ShardmendError(
        f"{path} changed while it was being read.", "Wait until the job has finished saving, then try again."
    )


def vanished(path: str) -> ShardmendError:
    return ShardmendError(
        f"{path} was deleted or moved while it was being read.",
        "A running job deletes its older checkpoints. Try again with the newest, or with a copy outside the run.",
    )


class DestinationOccupiedError(ShardmendError):
    """A destination is not empty."""


def occupied(folder: str) -> ShardmendError:
    return DestinationOccupiedError(f"{folder} exists and is not empty.", "Name a new folder.")


def written_meanwhile(folder: str) -> ShardmendError:
    return ShardmendError(
        f"Another process wrote to {folder} while this command ran, so this command's output was discarded.",
        "Name a new folder.",
    )


class RemoteWriter(ABC):
    """Writes an output's reserved files from another machine, to which it is sent pickled.

    A range may be written again, with the same bytes. Once the output is committed or closed, a write fails.
    """

    @abstractmethod
    def probe(self) -> None:
        """Refuse if the output cannot be reached from here."""

    @abstractmethod
    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def finish(self) -> Receipts:
        """Store what was written since the last call. The output `accept`s the receipts."""


class Output(ABC):
    """A folder being written. Nothing of it is in its place before `commit`."""

    @property
    def part_bytes(self) -> int:
        """If not 0, files are stored in parts that divide this, each held in memory until it is full.

        They then have to be written from front to back, with no gap left for later.
        """
        return 0

    def delegate(self) -> RemoteWriter | None:
        """None if nothing is stored."""
        return None

    def accept(self, receipts: Receipts) -> None:
        assert not receipts

    @abstractmethod
    def reserve(self, sizes_bytes: dict[str, int]) -> None:
        """Create files of these sizes, or refuse for lack of room. They are committed in the order of creation."""

    @abstractmethod
    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        """Write into a reserved file. Safe to call from several threads."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Release everything, and remove what was written unless it was committed."""

    def put(self, name: str, data: bytes) -> None:
        self.reserve({name: len(data)})
        self.write(name, 0, data)


class Storage(ABC):
    """A copy that is sent to another machine, pickled, refuses any file that is not the one that was read here."""

    @property
    def is_remote(self) -> bool:
        """Whether some reads wait for a network. Only then is it worth saying what to `expect`."""
        return False

    def expect_paths(self, paths: Iterable[str]) -> None:
        """A hint: `stat` is about to be asked of these."""
        return

    def expect_metadata(self, ranges: Iterable[Range]) -> None:
        """A hint: these small ranges may be read next, in about this order."""
        return

    def expecting(self, ranges: Iterable[Range]) -> AbstractContextManager[None]:
        """A hint: within this context, the calling thread reads these ranges, in this order."""
        return nullcontext()

    def browsing(self) -> AbstractContextManager[None]:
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

    def pin(self, paths: Iterable[str]) -> None:
        """Count these files as read, though only other machines may read them."""
        for path in paths:
            self.read(path, 0, 0)

    @abstractmethod
    def stat(self, path: str) -> Entry | None:
        """What is at `path`, through any links, or None if nothing is."""

    @abstractmethod
    def listing(self, folder: str) -> dict[str, Entry]:
        """The files and folders in a folder, sorted by name."""

    @abstractmethod
    def resolve(self, path: str) -> str:
        """The one absolute spelling of a path, with no links in it."""

    @abstractmethod
    def read_into(self, path: str, offset_bytes: int, buffer: memoryview) -> None:
        """Fill a buffer of bytes from a file. Safe to call from several threads."""

    @abstractmethod
    def assert_unchanged(self) -> None:
        """Refuse if any file has changed since it was first read."""

    @abstractmethod
    def refuse_occupied(self, folder: str, *, overwrite: bool) -> None:
        """Refuse now what `create_output` would refuse for what is there."""

    @abstractmethod
    def create_output(self, folder: str, *, overwrite: bool, sync: bool) -> Output: ...

    @abstractmethod
    def close(self) -> None:
        """Release open files. Later reads open them again."""

    def read(self, path: str, offset_bytes: int, size_bytes: int) -> bytes:
        buffer = bytearray(size_bytes)
        self.read_into(path, offset_bytes, memoryview(buffer))
        return bytes(buffer)

    def parent(self, path: str) -> str:
        """The folder around a path, spelled as the user spelled the path where that is the same folder."""
        head, name = os.path.split(path)
        return (head or ".") if name not in ("", ".", "..") else os.path.dirname(self.resolve(path))


def join(folder: str, name: str) -> str:
    """Never a URL below a local folder, whatever name a file gives."""
    return name if folder == "." and not is_url(name) else os.path.join(folder, name)


def is_folder(storage: Storage, path: str) -> bool:
    """For a look around a checkpoint. Credentials often reach only one folder of a bucket."""
    try:
        entry = storage.stat(path)
    except Denied:
        return False
    return entry is not None and entry.is_folder


def working_directory() -> str | None:
    """Return the working directory, or None if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def no_working_directory() -> ShardmendError:
    return UnreadableError(
        "The working directory has been deleted, so a relative path leads nowhere.",
        "Change to a folder that exists, or give absolute paths.",
    )


def stays_inside(name: str) -> bool:
    """Whether a name from an index can only mean a file below the index's own folder."""
    parts = name.replace("\\", "/").split("/")
    return parts[0] != "" and ".." not in parts and "\0" not in name and len(name) <= 1024 and ":" not in parts[0][:2]


def is_within(path: str, folder: str) -> bool:
    """Whether a resolved path is a resolved folder, or lies below it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")
