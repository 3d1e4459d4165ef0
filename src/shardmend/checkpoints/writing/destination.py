"""Where an output may go: never onto the input, and never onto data that `--overwrite` may not replace."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.locate import parts_beside
from shardmend.checkpoints.writing.overwrite import Contents, list_contents, reason_to_keep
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
class _FolderState:
    contents: Contents
    manifest: bytes = b""
    """It distinguishes two outputs whose files have the same sizes."""


def _read_folder_state(storage: Storage, folder: str) -> _FolderState:
    contents = list_contents(storage, folder)
    if contents.get(manifest.NAME):
        return _FolderState(contents, read_small(storage, join(folder, manifest.NAME)))
    return _FolderState(contents)


@dataclass(frozen=True)
class Destination:
    """A folder that a command is to write, on a disk or in a bucket."""

    path: str
    overwrite: bool
    sync: bool
    dry_run: bool = False
    reason_to_keep: Callable[[Storage, str, Contents], str | None] = reason_to_keep
    """Returns why the folder's contents must not be replaced, or None if they may be."""

    def refuse_occupied(self) -> None:
        """Refuse now what `create_output` would refuse."""
        with closing(AnyStorage()) as storage:
            self._require_replaceable(storage)

    def create_output(self) -> Output:
        """Start an output. Its commit fails if the folder has changed in the meantime."""
        with closing(AnyStorage()) as storage:
            state = self._require_replaceable(storage)
            if self.dry_run:
                return NoOutput()
            output = storage.create_output(self.path, overwrite=self.overwrite, sync=self.sync)
            return _GuardedOutput(output, self.path, state if self.overwrite else None)

    def _require_replaceable(self, storage: Storage) -> _FolderState:
        """Return what the folder holds, or refuse if that has to be kept."""
        try:
            storage.refuse_occupied(self.path, overwrite=False)
        except DestinationOccupiedError as occupied:
            state = _read_folder_state(storage, self.path)
            reason = self.reason_to_keep(storage, self.path, state.contents)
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
            return state
        return _FolderState({})


class _GuardedOutput(Output):
    """An output that replaces its folder only if that is still in the `expected` state. None replaces nothing."""

    def __init__(self, output: Output, folder: str, expected: _FolderState | None) -> None:
        self._output, self._folder, self._expected = output, folder, expected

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
        if self._expected is not None:
            with closing(AnyStorage()) as storage:  # a new one, since a storage caches a bucket's listings
                if _read_folder_state(storage, self._folder) != self._expected:
                    raise written_meanwhile(self._folder)
        COMMITTING.set()
        self._output.commit()

    def close(self) -> None:
        self._output.close()


def _target_and_links(storage: Storage, path: str) -> set[str]:
    """Return where a path leads, and where each symbolic link on the way to it lies."""
    locations = {storage.resolve(path)}
    head, name = os.path.split(path)
    while name and not is_url(path):
        entry = os.path.join(storage.resolve(head or "."), name)
        if name not in (".", "..") and storage.resolve(entry) != entry:
            locations.add(entry)
        head, name = os.path.split(head)
    return locations


def refuse_overlap(checkpoint: LoadedCheckpoint, source: str, destination: str, other_inputs: list[str]) -> None:
    """Refuse a destination that contains an input or lies inside one. `source` is the path that the user gave."""
    storage, paths = checkpoint.storage, checkpoint.paths
    target = storage.resolve(destination)
    parts = [part.path for part in [*paths.weights, *paths.support, *parts_beside(storage, paths.home)]]
    inputs = [source, paths.path, paths.home, *parts, *other_inputs]
    if checkpoint.config_path:
        inputs.append(checkpoint.config_path)
    locations = {path: _target_and_links(storage, path) for path in inputs}
    locations |= {file: {storage.resolve(file)} for file in checkpoint.metadata.files.paths}
    for path, path_locations in locations.items():
        if any(is_within(location, target) for location in path_locations):
            raise ShardmendError(
                f"The output {destination} is or holds the input {path}, and shardmend never changes its input.",
                "Name a new folder.",
            )
    protected = [source, paths.path, *parts]
    # An output may lie beside a single file, but nowhere in a checkpoint of several files.
    if paths.weights and len(paths.weights[0].names) > 1:
        protected.append(paths.home)
    for path in [*protected, *other_inputs]:
        if is_within(target, storage.resolve(path)):
            raise ShardmendError(
                f"The output {destination} is inside the input {path}, and shardmend never changes its input.",
                f"Name a folder outside it, such as {storage.resolve(path)}-merged.",
            )
