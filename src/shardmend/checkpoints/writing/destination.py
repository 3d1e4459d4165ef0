"""Where an output may go: never onto the input, and never onto data that `--overwrite` may not replace."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.locate import parts_beside
from shardmend.checkpoints.writing.overwrite import Contents, list_contents, reason_to_keep
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import DestinationOccupiedError, Output, Storage, concurrent_write_error, is_within, join
from shardmend.storage.overlay import DryRunOutput
from shardmend.storage.routing import RoutingStorage
from shardmend.storage.stopping import COMMITTING
from shardmend.storage.text import read_whole_file
from shardmend.storage.urls import is_url


class PendingOutput(NamedTuple):
    """An output that has been started, and the function to call in place of its own `commit`."""

    output: Output
    commit: Callable[[], None]

    def close(self) -> None:
        """Release the output, and remove it unless it was committed."""
        self.output.close()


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
        with closing(RoutingStorage()) as storage:
            self._require_replaceable(storage)

    def create_output(self) -> PendingOutput:
        """Start an output. Its commit fails if the folder has changed in the meantime."""
        with closing(RoutingStorage()) as storage:
            contents = self._require_replaceable(storage)
            if self.dry_run:
                return PendingOutput(DryRunOutput(), lambda: None)
            old_manifest = self._read_manifest(storage, contents)
            output = storage.create_output(self.path, overwrite=self.overwrite, sync=self.sync)
        return PendingOutput(output, partial(self._commit, output, contents, old_manifest))

    def _commit(self, output: Output, contents: Contents, old_manifest: bytes) -> None:
        if self.overwrite:
            with closing(RoutingStorage()) as storage:  # a new one, since a storage caches a bucket's listings
                has_same_files = list_contents(storage, self.path) == contents
                if not has_same_files or self._read_manifest(storage, contents) != old_manifest:
                    raise concurrent_write_error(self.path)
        COMMITTING.set()
        output.commit()

    def _read_manifest(self, storage: Storage, contents: Contents) -> bytes:
        """Return the folder's manifest, which distinguishes two outputs whose files have the same sizes."""
        return read_whole_file(storage, join(self.path, manifest.NAME)) if contents.get(manifest.NAME) else b""

    def _require_replaceable(self, storage: Storage) -> Contents:
        """Return what the folder holds, or refuse if that has to be kept."""
        try:
            storage.refuse_occupied(self.path, overwrite=False)
        except DestinationOccupiedError as occupied:
            contents = list_contents(storage, self.path)
            reason = self.reason_to_keep(storage, self.path, contents)
            if reason and self.overwrite:
                fix = "Write somewhere else, or move those files away first."
                raise ShardmendError(f"{self.path} will not be replaced: {reason}.", fix) from None
            if reason:
                raise
            if not self.overwrite:
                fix = "Name a new folder, or add --overwrite to replace the model in this one."
                raise ShardmendError(str(occupied), fix) from None
            return contents
        return {}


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


def refuse_overlap(checkpoint: LoadedCheckpoint, source: str, destination: str, others: Iterable[str | None]) -> None:
    """Refuse a destination that contains an input or lies inside one. `source` is the path that the user gave."""
    storage, paths = checkpoint.storage, checkpoint.paths
    target, other_inputs = storage.resolve(destination), list(filter(None, others))
    parts = [part.path for part in [*paths.weights, *paths.state_parts, *parts_beside(storage, paths.folder)]]
    inputs = [source, paths.path, paths.folder, *parts, *other_inputs]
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
        protected.append(paths.folder)
    for path in [*protected, *other_inputs]:
        if is_within(target, storage.resolve(path)):
            raise ShardmendError(
                f"The output {destination} is inside the input {path}, and shardmend never changes its input.",
                f"Name a folder outside it, such as {storage.resolve(path)}-merged.",
            )
