"""Lists the checkpoints of a run in the order in which a resume should try them."""

import math
import os
from collections.abc import Callable, Iterable
from functools import partial

from shardmend.checkpoints.formats.part import Folder, broken_link, list_folder
from shardmend.checkpoints.formats.registry import parts_in
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import (
    AmbiguousCheckpointError,
    NoCheckpointError,
    group_by_series,
    list_or_empty,
    locate_checkpoint,
    parts_beside,
    parts_of_kind,
    refuse_newer_broken_link,
    series_of,
    sort_newest_first,
    step_order,
)
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Storage, is_folder
from shardmend.storage.urls import is_url

Loader = Callable[[str], LoadedCheckpoint]


def quick_loader(storage: Storage) -> Loader:
    """Return a function that loads only the metadata of a checkpoint's weights."""
    return partial(load_checkpoint, storage, options=LoadOptions(quick=True))


def newest_first(storage: Storage, path: str, load: Loader | None = None) -> list[str]:
    """Return the checkpoints of the run at `path`, newest first, or none if the run has not saved yet.

    Where their names give no order, each is loaded for its step, with `load` if that is given.
    """
    load = load or quick_loader(storage)
    entry = storage.stat(path)
    if entry is None and is_url(path):  # a bucket has no folder until something is saved in it
        return []
    if entry is None and storage.link_target(path):
        raise broken_link(storage, path)
    # Before its first start a job has no folder. If the parent is missing too, a disk may not be mounted.
    if entry is None and is_folder(storage, storage.parent(path)) and not storage.has_unfinished_output(path):
        return []
    if entry and entry.is_folder and (checkpoints := _list_series(list_folder(storage, path), load)):
        return checkpoints
    try:
        paths = locate_checkpoint(storage, path)
    except NoCheckpointError:
        folder = list_folder(storage, path)
        subfolders = [folder.path_of(name) for name in folder.folders() if "ckpt" in name or "checkpoint" in name]
        return next(filter(None, (_list_series(list_or_empty(storage, child), load) for child in subfolders)), [])
    except AmbiguousCheckpointError as error:
        return _resolve_ambiguity(error, load)
    run = paths.folder
    if paths.run_folders and paths.run_folders[0] != path and paths.run_folders[0].startswith(path):
        run = paths.run_folders[0]
    return _list_series(list_folder(storage, run), load) or [paths.path]


def _list_series(folder: Folder, load: Loader) -> list[str]:
    """Return any final save, and then the folder's numbered checkpoints, even the empty ones that a kill leaves."""
    storage, parts = folder.storage, parts_in(folder)
    weight_files = [name for part in parts_of_kind(parts, "standalone") for name in part.names]
    numbered = sort_newest_first([*folder.folders(), *weight_files])
    chosen_tags = [part.path for part in parts_of_kind(parts, "training") if part.path != folder.path]
    # Under ZeRO-3, the Trainer's `save_model` may write a DeepSpeed tag beside its checkpoints.
    if chosen_tags and (trainer_names := group_by_series([*numbered, *folder.broken_links()]).get("checkpoint-#")):
        return [folder.path, *map(folder.path_of, trainer_names)]
    if chosen_tags and "latest" in folder.entries:
        all_tags = [path for path in map(folder.path_of, folder.folders()) if _is_tag(storage, path)]
        if len(all_tags) > 1 and not all(step_order(os.path.basename(path)) for path in all_tags):
            return _sort_by_step(_read_steps(all_tags, load))
    if not numbered or chosen_tags == [folder.path_of(name) for name in reversed(numbered)]:
        return []
    if not chosen_tags:
        try:
            locate_checkpoint(storage, folder.path)
        except AmbiguousCheckpointError as error:
            return _resolve_ambiguity(error, load)
        except NoCheckpointError:
            pass
    if "latest" not in folder.entries:
        refuse_newer_broken_link(folder, numbered[0])
    # An older broken link stays in the list, so that a caller who skips it says so.
    series = group_by_series([*numbered, *folder.broken_links()])[series_of(numbered[0])]
    paths = [folder.path_of(name) for name in series]
    if not chosen_tags and parts_of_kind(parts, "export"):
        return [folder.path, *paths]
    return [tag for tag in chosen_tags if tag not in paths] + paths


def _is_tag(storage: Storage, path: str) -> bool:
    return any(part.kind == "training" and part.path == path for part in parts_beside(storage, path))


def _read_steps(paths: Iterable[str], load: Loader) -> dict[str, int | None]:
    steps: dict[str, int | None] = {}
    for path in paths:
        try:
            steps[path] = load(path).metadata.step
        except ShardmendError:
            steps[path] = None
    return steps


def _sort_by_step(steps: dict[str, int | None]) -> list[str]:
    """Return the newest first. One without a step may be the newest and damaged, so it comes first and is reported."""
    sort_keys = {path: math.inf if step is None else step for path, step in steps.items()}
    return sorted(sort_keys, key=sort_keys.__getitem__, reverse=True)


def _resolve_ambiguity(error: AmbiguousCheckpointError, load: Loader) -> list[str]:
    """Order checkpoints such as `last.ckpt` by the steps that they record, or raise `error` if they record none."""
    steps = _read_steps(error.paths, load)
    if not any(step is not None and step_order(os.path.basename(path)) for path, step in steps.items()):
        raise error
    return _sort_by_step(steps)
