"""A checkpoint among the others of its run."""

import os
import re
from collections.abc import Iterator

from shardmend.checkpoints.formats.part import Folder
from shardmend.checkpoints.loading.locate import (
    CheckpointPaths,
    missing_behind_link,
    parts_beside,
    readable_folder,
    series_of,
    step_order,
    true_parent,
)
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage, join
from shardmend.storage.text import read_json

_TRAINER_STATE = "trainer_state.json"
_SAVED_LAST = re.compile(r"trainer_state\.json|scheduler\.(pt|bin)|random_states_0\.pkl|meta\.pt")
_NEEDED_TO_RESUME = re.compile(
    r"trainer_state\.json|(optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?(\.(pt|pth|bin|pkl))?"
)
_MOST_NEIGHBOURS = 8


def numbered_level(storage: Storage, paths: CheckpointPaths) -> str | None:
    """The folder or file whose name has this checkpoint's step."""
    levels = [paths.home, paths.path, *(part.path for part in paths.weights[:1])]
    return next((level for level in levels if step_order(os.path.basename(storage.resolve(level)))), None)


def neighbours(storage: Storage, paths: CheckpointPaths) -> tuple[list[str], list[str]]:
    """The run's older and newer checkpoints, each nearest first."""
    level = numbered_level(storage, paths)
    if level is None:
        return [], []
    name, run = os.path.basename(storage.resolve(level)), readable_folder(storage, true_parent(storage, level))
    orders = {
        other: step_order(other) or (0, 0) for other in [*run.entries, name] if series_of(other) == series_of(name)
    }
    in_order = [run.path_of(other) for other in sorted(orders, key=orders.__getitem__)]
    position = in_order.index(run.path_of(name))
    return in_order[:position][::-1], in_order[position + 1 :]


def neighbouring_parts(storage: Storage, paths: CheckpointPaths) -> Iterator[Folder]:
    older, newer = neighbours(storage, paths)
    for path in [*older[:_MOST_NEIGHBOURS], *newer[:_MOST_NEIGHBOURS]]:
        for part in parts_beside(storage, path):
            if (entry := storage.stat(part.path)) and entry.is_folder:
                yield readable_folder(storage, part.path)


def signs_of_an_unfinished_save(storage: Storage, paths: CheckpointPaths) -> list[Finding]:
    """The Trainer writes its state last. For other loops, the checkpoint before shows what comes last."""
    if numbered_level(storage, paths) != paths.home:
        return []
    home = readable_folder(storage, paths.home)
    if links := list(filter(_NEEDED_TO_RESUME.fullmatch, home.broken_links())):
        return [missing_behind_link(home, name) for name in links]
    own = home.entries
    expected = [_TRAINER_STATE] if "training_args.bin" in own else []
    for path in neighbours(storage, paths)[0][:1]:
        expected += filter(_SAVED_LAST.fullmatch, readable_folder(storage, path).entries)
    if _TRAINER_STATE in own:
        try:
            read_json(storage, join(paths.home, _TRAINER_STATE))
        except DamagedFileError as fault:
            return [fault.finding]
        if own.keys() & {"optimizer.pt", "optimizer.bin", "optimizer_0"} and "scheduler.pt" not in own:
            message = "The file is missing, and without it the Trainer resumes with a fresh optimizer."
            return [catalogue.MISSING(message, join(paths.home, "scheduler.pt"))]
    elif lacking := [name for name in dict.fromkeys(expected) if name not in own]:
        message = f"The save did not finish: it has no {format_names(lacking)}."
        return [catalogue.UNFINISHED(message, join(paths.home, lacking[0]))]
    return []
