"""The interface between shardmend and a place that holds files.

Paths are strings with `/` between their parts. Every method raises `ShardmendError` where the place fails.
"""

import os
from abc import ABC, abstractmethod
from typing import NamedTuple


class Entry(NamedTuple):
    is_folder: bool
    size_bytes: int


class Output(ABC):
    """A folder being written. Nothing of it is in its place before `commit`."""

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
    return name if folder == "." else os.path.join(folder, name)


def stays_inside(name: str) -> bool:
    """Whether a name from an index can only mean a file below the index's own folder."""
    parts = name.replace("\\", "/").split("/")
    return parts[0] != "" and ".." not in parts and "\0" not in name and len(name) <= 1024 and ":" not in parts[0][:2]


def is_within(path: str, folder: str) -> bool:
    """Whether a resolved path is a resolved folder, or lies below it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")
