"""What a format's module has to provide: `find(folder)`, which yields the parts that it recognises."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.storage.base import Entry, Storage, join

MAX_RANKS = 65_536

Kind = Literal["training", "export", "loose", "support"]
"""training: the weights that a job resumes from. export: weights as `save_pretrained` writes them.
loose: a file of weights whose name says nothing. support: optimizer, scheduler or random state."""


class Folder(NamedTuple):
    storage: Storage
    path: str
    entries: dict[str, Entry]

    def path_of(self, name: str) -> str:
        return join(self.path, name)

    def files(self) -> list[str]:
        return [name for name, entry in self.entries.items() if not entry.is_folder]

    def folders(self) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.is_folder]

    def broken_links(self) -> list[str]:
        """Return the names that lead to no file or folder. They are not among `entries`."""
        try:
            return self.storage.special_files(self.path)
        except ShardmendError:  # whoever needs the folder's files meets this error again
            return []

    def child(self, name: str) -> "Folder":
        return list_folder(self.storage, self.path_of(name))


def list_folder(storage: Storage, path: str) -> Folder:
    return Folder(storage, path, storage.listing(path))


def describe_broken_link(storage: Storage, path: str) -> str:
    target = storage.link_target(path)
    if target is None:
        return "pipe or a device."
    return f"broken link to {target}: no file or folder is at the end of its symbolic links."


def broken_link(storage: Storage, path: str, otherwise: str = "") -> UnreadableError:
    """Return the error for a link that may lead to a checkpoint on a disk that is not mounted."""
    return UnreadableError(
        f"{path} is a {describe_broken_link(storage, path)}",
        f"Mount the disk that it leads to or, if its target is gone for good, delete the link. {otherwise}".rstrip(),
    )


class ReadOptions(NamedTuple):
    optimizer: bool
    """Whether to describe optimizer state as well. Leaving it out saves most of the metadata reads."""
    every_key: bool = False
    """Whether to name all tensors of a nested state by their full path, instead of looking for the model."""
    neighbours: Callable[[], Iterable[Folder]] = tuple
    """The folders of the parts of the run's other checkpoints, nearest first. They may lend a lost description."""
    include_optimizer_state: bool = False
    """Whether the optimizer's state is wanted by parameter, with its settings and all else that a resume needs."""


class Part(NamedTuple):
    """Files that belong together. A checkpoint is all the parts in one folder."""

    kind: Kind
    path: str
    """The file or folder that a user would name to mean this part alone."""
    names: frozenset[str]
    """The entries of the folder that it consists of."""
    read: Callable[[ReadOptions], MetadataBuilder]
