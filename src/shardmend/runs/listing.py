"""The checkpoints of a run, in the order in which `latest` tries them."""

import math
import os

from shardmend.checkpoints.formats.part import Folder, broken_link, list_folder
from shardmend.checkpoints.formats.registry import parts_in
from shardmend.checkpoints.loading.load import LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import (
    AmbiguousCheckpointError,
    NoCheckpointError,
    locate_checkpoint,
    parts_beside,
    readable_folder,
    refuse_newer_broken_link,
    series_of,
    step_order,
)
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Storage, is_folder
from shardmend.storage.urls import is_url


def newest_first(storage: Storage, path: str) -> list[str]:
    entry = storage.stat(path)
    if entry is None and is_url(path):  # a bucket has no folder until something is saved in it
        return []
    if entry is None and storage.link_target(path):
        raise broken_link(storage, path)
    # Before its first start a job has no folder. If the one around it is missing too, a disk may not be mounted.
    if entry is None and is_folder(storage, storage.parent(path)) and not storage.has_unfinished_output(path):
        return []
    if entry and entry.is_folder and (numbered := _numbered(list_folder(storage, path))):
        return numbered
    try:
        paths = locate_checkpoint(storage, path)
    except NoCheckpointError:
        folder = list_folder(storage, path)
        below = (
            readable_folder(storage, folder.path_of(name))
            for name in folder.folders()
            if "ckpt" in name or "checkpoint" in name
        )
        return next(filter(None, map(_numbered, below)), [])
    except AmbiguousCheckpointError as several:
        return _by_recorded_step(storage, several)
    run = next((folder for folder in paths.outer[:1] if folder != path and folder.startswith(path)), None)
    return _numbered(list_folder(storage, run or paths.home)) or [paths.path]


def _numbered(folder: Folder) -> list[str]:
    """The folder's numbered checkpoints, with the empty ones, which a killed save leaves. Then any final save."""
    parts = parts_in(folder)
    loose = {name for part in parts if part.kind == "loose" for name in part.names}
    names = [name for name, entry in folder.entries.items() if entry.is_folder or name in loose]
    orders = {name: order for name in names if (order := step_order(name))}
    tags = [part.path for part in parts if part.kind == "training" and part.path != folder.path]
    if tags and "latest" in folder.entries:
        every = [path for path in map(folder.path_of, folder.folders()) if _is_tag(folder.storage, path)]
        if len(every) > 1 and not all(step_order(os.path.basename(path)) for path in every):
            return _in_step_order(_recorded_steps(folder.storage, every))
    if not orders or tags == [folder.path_of(name) for name in orders]:
        return []
    try:
        if not tags:
            locate_checkpoint(folder.storage, folder.path)
    except AmbiguousCheckpointError as several:
        return _by_recorded_step(folder.storage, several)
    except NoCheckpointError:
        pass
    newest = max(orders, key=orders.__getitem__)
    if "latest" not in folder.entries:
        refuse_newer_broken_link(folder, newest)
    # An older link stays in the list, so that whoever passes over it says so.
    orders |= {name: order for name in folder.broken_links() if (order := step_order(name))}
    series = [name for name in orders if series_of(name) == series_of(newest)]
    paths = [folder.path_of(name) for name in sorted(series, key=orders.__getitem__, reverse=True)]
    own = [folder.path] if any(part.kind == "export" for part in parts) and not tags else []
    return [tag for tag in tags if tag not in paths] + own + paths


def _is_tag(storage: Storage, path: str) -> bool:
    return any(part.kind == "training" and part.path == path for part in parts_beside(storage, path))


def _recorded_steps(storage: Storage, paths: list[str]) -> dict[str, int | None]:
    steps: dict[str, int | None] = {}
    for path in paths:
        try:
            steps[path] = load_checkpoint(storage, path, LoadOptions(quick=True)).metadata.step
        except ShardmendError:
            steps[path] = None
    return steps


def _in_step_order(steps: dict[str, int | None]) -> list[str]:
    """One that does not tell its step may be the newest, and damaged: it comes first, so that this is said."""
    return sorted(steps, key=lambda path: math.inf if (step := steps[path]) is None else step, reverse=True)


def _by_recorded_step(storage: Storage, several: AmbiguousCheckpointError) -> list[str]:
    """Where the names do not give an order, as with `last.ckpt`, the checkpoints' own step counts may."""
    steps = _recorded_steps(storage, several.paths)
    if not any(step is not None and step_order(os.path.basename(path)) for path, step in steps.items()):
        raise several
    return _in_step_order(steps)
