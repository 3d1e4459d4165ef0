"""Finds the other checkpoints of a checkpoint's run, and compares its files with theirs."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from shardmend.checkpoints.formats.part import Folder
from shardmend.checkpoints.loading.locate import (
    CheckpointPaths,
    broken_link_finding,
    group_by_series,
    list_or_empty,
    parts_beside,
    series_of,
    step_order,
    true_parent,
)
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.frameworks import trainer
from shardmend.storage.base import Storage, is_folder, join
from shardmend.storage.text import read_json

_OPTIMIZER_ENTRIES = {trainer.OPTIMIZER_FILE, trainer.ACCELERATE_OPTIMIZER_FILE, "optimizer_0"}
_SAVED_LAST = re.compile(r"trainer_state\.json|scheduler\.(pt|bin)|random_states_0\.pkl|meta\.pt")
_NEEDED_TO_RESUME = re.compile(
    r"trainer_state\.json|(optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?(\.(pt|pth|bin|pkl))?"
)
_MAX_NEARBY = 8


class OtherCheckpoints(NamedTuple):
    """Holds the run's other checkpoints with the same name pattern, such as `checkpoint-#`, nearest step first."""

    older: list[str]
    newer: list[str]


def find_numbered_path(storage: Storage, paths: CheckpointPaths) -> str | None:
    """Return the folder or file whose name has this checkpoint's step, if there is one."""
    candidates = [paths.folder, paths.path]
    if paths.weights:
        candidates.append(paths.weights[0].path)
    return next((path for path in candidates if step_order(os.path.basename(storage.resolve(path)))), None)


def find_other_checkpoints(storage: Storage, paths: CheckpointPaths) -> OtherCheckpoints:
    """Return the run's older and newer checkpoints."""
    path = find_numbered_path(storage, paths)
    if path is None:
        return OtherCheckpoints([], [])
    name, run = os.path.basename(storage.resolve(path)), list_or_empty(storage, true_parent(storage, path))
    series = [run.path_of(other) for other in group_by_series([*run.entries, name])[series_of(name)]]
    position = series.index(run.path_of(name))
    return OtherCheckpoints(older=series[position + 1 :], newer=series[:position][::-1])


def list_nearby_parts(storage: Storage, paths: CheckpointPaths) -> Iterator[Folder]:
    """Yield the folders of the nearest checkpoints' parts, from which a reader may recover lost metadata."""
    others = find_other_checkpoints(storage, paths)
    for path in others.older[:_MAX_NEARBY] + others.newer[:_MAX_NEARBY]:
        for part in parts_beside(storage, path):
            if is_folder(storage, part.path):
                yield list_or_empty(storage, part.path)


def check_save_finished(storage: Storage, paths: CheckpointPaths) -> list[Finding]:
    """Return findings if the files that a save writes last are missing or damaged.

    The Trainer writes its state last. For other loops, the previous checkpoint shows which files to expect.
    """
    if find_numbered_path(storage, paths) != paths.folder:
        return []
    folder = list_or_empty(storage, paths.folder)
    if links := list(filter(_NEEDED_TO_RESUME.fullmatch, folder.broken_links())):
        return [broken_link_finding(folder, name) for name in links]
    names = folder.entries.keys()
    if trainer.STATE_FILE in names:
        try:
            read_json(storage, join(paths.folder, trainer.STATE_FILE))
        except DamagedFileError as error:
            return [error.finding]
        if names & _OPTIMIZER_ENTRIES and trainer.SCHEDULER_FILE not in names:
            message = "The file is missing, and without it the Trainer resumes with a fresh optimizer."
            return [catalogue.MISSING(message, join(paths.folder, trainer.SCHEDULER_FILE))]
        return []
    expected = [trainer.STATE_FILE] if trainer.ARGUMENTS_FILE in names else []
    if older := find_other_checkpoints(storage, paths).older:
        expected += filter(_SAVED_LAST.fullmatch, list_or_empty(storage, older[0]).entries)
    if missing := [name for name in dict.fromkeys(expected) if name not in names]:
        message = f"The save did not finish: the checkpoint has no {format_names(missing)}."
        return [catalogue.UNFINISHED(message, join(paths.folder, missing[0]))]
    return []
