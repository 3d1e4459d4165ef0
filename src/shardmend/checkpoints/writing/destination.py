"""Where an output goes: never onto the input, and never onto data that `--overwrite` may not replace."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.locate import parts_beside
from shardmend.checkpoints.writing.overwrite import Contents, contents_of, reason_to_keep
from shardmend.findings.errors import ShardmendError
from shardmend.storage.anywhere import AnyStorage
from shardmend.storage.base import (
    DestinationOccupiedError,
    Output,
    Receipts,
    RemoteWriter,
    Storage,
    is_within,
    join,
    written_meanwhile,
)
from shardmend.storage.overlay import NoOutput
from shardmend.storage.stopping import COMMITTING
from shardmend.storage.text import read_small
from shardmend.storage.urls import is_url


@dataclass(frozen=True)
class Destination:
    """A folder that a command is to write, on a disk or in a bucket."""

    path: str
    overwrite: bool
    sync: bool
    dry_run: bool = False
    reason_to_keep: Callable[[Storage, str, Contents], str | None] = reason_to_keep
    """Says why what the folder holds must not be replaced, or returns None if it may be."""

    def refuse_occupied(self) -> None:
        """Refuse now what `create_output` would refuse."""
        with closing(AnyStorage()) as storage:
            self._judge(storage)

    def create_output(self) -> Output:
        """Start an output. Its commit fails if the folder has changed in the meantime."""
        with closing(AnyStorage()) as storage:
            found = self._judge(storage)
            if self.dry_run:
                return NoOutput()
            output = storage.create_output(self.path, overwrite=self.overwrite, sync=self.sync)
            return _GuardedOutput(output, self.path, found if self.overwrite else None)

    def _judge(self, storage: Storage) -> "_Found":
        """Return what the folder holds, or refuse if that has to be kept."""
        try:
            storage.refuse_occupied(self.path, overwrite=False)
        except DestinationOccupiedError as occupied:
            found = _look_at(storage, self.path)
            reason = self.reason_to_keep(storage, self.path, found.contents)
            if reason and self.overwrite:
                raise ShardmendError(
                    f"{self.path} will not be replaced: {reason}.",
                    "Write somewhere else, or move those files away first.",
                ) from None
            if reason:
                raise
            if not self.overwrite:
                raise ShardmendError(
                    str(occupied), "Name a new folder, or add --overwrite to replace the model in this one."
                ) from None
            return found
        return _Found({}, b"")


@dataclass(frozen=True)
class _Found:
    contents: Contents
    manifest: bytes
    """It tells apart two outputs whose files have the same sizes."""


def _look_at(storage: Storage, folder: str) -> _Found:
    contents = contents_of(storage, folder)
    if contents.get(manifest.NAME):
        return _Found(contents, read_small(storage, join(folder, manifest.NAME)))
    return _Found(contents, b"")


class _GuardedOutput(Output):
    """An output that replaces only what was `found` when it started. With None, it replaces nothing."""

    def __init__(self, output: Output, folder: str, found: _Found | None) -> None:
        self._output, self._folder, self._found = output, folder, found

    @property
    def part_bytes(self) -> int:
        return self._output.part_bytes

    def delegate(self) -> RemoteWriter | None:
        return self._output.delegate()

    def accept(self, receipts: Receipts) -> None:
        self._output.accept(receipts)

    def reserve(self, sizes_bytes: dict[str, int]) -> None:
        self._output.reserve(sizes_bytes)

    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        self._output.write(name, offset_bytes, data)

    def put(self, name: str, data: bytes) -> None:
        self._output.put(name, data)

    def commit(self) -> None:
        if self._found is not None:
            with closing(AnyStorage()) as storage:  # a new one, since a storage remembers a bucket's listings
                if _look_at(storage, self._folder) != self._found:
                    raise written_meanwhile(self._folder)
        COMMITTING.set()
        self._output.commit()

    def close(self) -> None:
        self._output.close()


def _routes(storage: Storage, path: str) -> set[str]:
    """Where a path leads, and where each link on the way to it lies."""
    routes = {storage.resolve(path)}
    head, name = os.path.split(path)
    while name and not is_url(path):
        entry = os.path.join(storage.resolve(head or "."), name)
        if name not in (".", "..") and storage.resolve(entry) != entry:
            routes.add(entry)
        head, name = os.path.split(head)
    return routes


def refuse_overlap(checkpoint: LoadedCheckpoint, typed: str, destination: str, other_inputs: list[str]) -> None:
    storage, paths = checkpoint.storage, checkpoint.paths
    target = storage.resolve(destination)
    parts = [part.path for part in [*paths.weights, *paths.support, *parts_beside(storage, paths.home)]]
    inputs = [typed, paths.path, paths.home, *parts, *other_inputs, *filter(None, [checkpoint.config_path])]
    routes = {path: _routes(storage, path) for path in inputs}
    routes |= {file: {storage.resolve(file)} for file in checkpoint.metadata.files.paths}
    for path, places in routes.items():
        if any(is_within(place, target) for place in places):
            raise ShardmendError(
                f"The output {destination} is or holds the input {path}, and shardmend never changes its input.",
                "Name a new folder.",
            )
    # Beside a lone file is fine. Anywhere in a checkpoint of several files is not.
    several = [paths.home] if paths.weights and len(paths.weights[0].names) > 1 else []
    for path in [typed, paths.path, *parts, *several, *other_inputs]:
        if is_within(target, storage.resolve(path)):
            raise ShardmendError(
                f"The output {destination} is inside the input {path}, and shardmend never changes its input.",
                f"Name a folder outside it, such as {storage.resolve(path)}-merged.",
            )
