"""Find a run's checkpoints, and the models that were exported from them. Only folders are listed."""

import os
import re
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from itertools import filterfalse

from shardmend.checkpoints.checking.next_actions import unused_output_path
from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.formats.part import Folder, Part, list_folder
from shardmend.checkpoints.formats.registry import parts_in
from shardmend.checkpoints.loading.load import LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import (
    MAX_DEPTH,
    MAX_FOLDERS,
    AmbiguousCheckpointError,
    hub_snapshot,
    locate_checkpoint,
    open_storage,
    readable_folder,
    series_of,
    step_order,
)
from shardmend.checkpoints.loading.neighbours import neighbours
from shardmend.doctor.last_attempt import modified
from shardmend.doctor.texts import is_passed_over
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_command, format_names
from shardmend.findings.runs import UNCHECKED
from shardmend.runs.listing import newest_first
from shardmend.storage.base import Storage, is_within, join

CHECKPOINT_FILE = re.compile(
    r".*\.(pt|pth|pth\.tar|bin|ckpt|safetensors|distcp|metadata|index\.json)|latest", re.DOTALL
)
_SAYS_CHECKPOINT = re.compile(r"(?i)checkpoint|ckpt|global_step")
_SAYS_MODEL = re.compile(r"(?i)checkpoint|ckpt|model|weights|state|step|epoch|last|best|final|fp32|export")
_SAYS_EXPORT = re.compile(r"(?i)fp32|consolidated|export|converted|merged")
_SAYS_WEIGHTS = re.compile(rf"{_SAYS_EXPORT.pattern}|model|weights")
_OUR_OUTPUT = re.compile(r".*-(merged|repaired|restored|resharded|partial)(-\d+)?|.*_universal|.*shardmend-seal")
_UNFINISHED = re.compile(r"tmp-checkpoint-\d+|.*(checkpoint|step)[-_]?\d+\.tmp")


@dataclass
class RunCheckpoints:
    checkpoints: list[str] = field(default_factory=list)
    """The newest first."""
    older: list[str] = field(default_factory=list)
    """Where one checkpoint of a run was named: those before it."""
    exports: list[str] = field(default_factory=list)
    is_one_named: bool = False
    notes: list[Finding] = field(default_factory=list)


def find_saves(typed: str, crowded: set[str]) -> RunCheckpoints:
    """Raises `ShardmendError` for a folder of several runs, whose logs and checkpoints must not be mixed."""
    storage, path = open_storage(typed)
    with closing(storage):
        entry = storage.stat(path)
        if entry is None:
            raise ShardmendError(f"{path} does not exist, or is a broken link or a device.")
        if not entry.is_folder:
            return _from_file(storage, path)
        search, top = _Search(crowded), list_folder(storage, hub_snapshot(storage, path) or path)
        name = os.path.basename(storage.resolve(path))
        if step_order(name) and not _OUR_OUTPUT.fullmatch(name) and _is_one_save(top):
            search.exports_in(top, MAX_DEPTH - 1)
            return RunCheckpoints([path], _older(storage, path), search.exports, True)
        search.visit(top, MAX_DEPTH)
        checkpoints = search.checkpoints(storage, path)
        notes = search.notes + _faults_of_latest(storage, checkpoints)
        return RunCheckpoints(checkpoints, [], search.exports, False, notes)


def _faults_of_latest(storage: Storage, checkpoints: list[str]) -> list[Finding]:
    """Where several DeepSpeed tags share a folder, each is checked by itself, so no check covers their `latest`."""
    if len(checkpoints) < 2:
        return []
    folder = storage.parent(checkpoints[0])
    if "latest" not in readable_folder(storage, folder).files():
        return []
    try:
        findings = load_checkpoint(storage, folder, LoadOptions(quick=True, framework_loader=True)).metadata.findings
    except ShardmendError:
        return []
    return [finding for finding in findings if finding.id == catalogue.BAD_LATEST.id]


def free_name_for(checkpoint: str, suffix: str) -> str:
    """A new folder outside the run, for a command to write to."""
    storage, path = open_storage(checkpoint)
    with closing(storage):
        return unused_output_path(storage, load_checkpoint(storage, path, LoadOptions(quick=True)), suffix)


def _from_file(storage: Storage, path: str) -> RunCheckpoints:
    paths = locate_checkpoint(storage, path)
    if paths.is_export and not step_order(os.path.basename(paths.home)):
        return RunCheckpoints(exports=[paths.path])
    return RunCheckpoints([paths.path], _older(storage, paths.path), [], True)


def _older(storage: Storage, path: str) -> list[str]:
    try:
        return neighbours(storage, locate_checkpoint(storage, path))[0]
    except ShardmendError:
        return []


def _parts(folder: Folder) -> list[Part] | None:
    """None for a layout that is recognised and refused."""
    try:
        return parts_in(folder)
    except ShardmendError:
        return None


def _is_ours(folder: Folder, name: str) -> bool:
    """The output of an earlier rescue. People call their own exports `-merged` too, and those have no manifest."""
    is_exported = name.endswith("-merged") and not folder.storage.stat(join(folder.path_of(name), manifest.NAME))
    return bool(_OUR_OUTPUT.fullmatch(name)) and not is_exported


def _is_one_save(folder: Folder) -> bool:
    """A run may be named for a number too, such as its job's, and then holds numbered folders of its own."""
    numbered = [name for name in folder.folders() if step_order(name) and _SAYS_CHECKPOINT.search(name)]
    if len(numbered) > 1 or any(not name.startswith("global_step") for name in numbered):
        return False
    return _parts(folder) != [] or bool(_SAYS_CHECKPOINT.search(os.path.basename(folder.path)))


def _can_resume(parts: list[Part] | None) -> bool:
    names = (os.path.basename(part.path) for part in parts or () if part.kind == "support")
    return parts is None or any(part.kind == "training" for part in parts) or any("optim" in name for name in names)


class _Search:
    def __init__(self, crowded: set[str]) -> None:
        self._crowded = crowded
        self._seen: set[str] = set()
        self._series: dict[str, list[list[str]]] = defaultdict(list)
        """By the folder that holds them, each with its newest first."""
        self._unnumbered: list[str] = []
        self._loose: dict[str, list[str]] = {}
        self.exports: list[str] = []
        self.notes: list[Finding] = []

    def _children(self, folder: Folder, names: list[str]) -> list[Folder]:
        children = []
        for path in filterfalse(is_passed_over, map(folder.path_of, names)):
            real = folder.storage.resolve(path)
            if real not in self._seen and path not in self._crowded and len(self._seen) < MAX_FOLDERS:
                self._seen.add(real)
                children.append(readable_folder(folder.storage, path))
        return children

    def visit(self, folder: Folder, depth: int) -> None:
        self._seen.add(folder.storage.resolve(folder.path))
        parts = _parts(folder)
        claimed = {name for part in parts or () for name in part.names}
        if _can_resume(parts):
            self._unnumbered.append(folder.path)
            claimed |= {name for name in folder.folders() if name.startswith("global_step")}
        elif any(part.kind == "export" for part in parts or ()):
            self.exports.append(folder.path)
        loose = [part.path for part in parts or () if part.kind == "loose"]
        if models := [path for path in loose if _SAYS_MODEL.search(os.path.basename(path))]:
            self._loose[folder.path] = models
        for name in filter(_UNFINISHED.fullmatch, folder.folders()):
            message = "A save was begun here and never finished. It was not read."
            self.notes.append(catalogue.UNFINISHED(message, folder.path_of(name), severity="warning"))
            claimed.add(name)
        names = [name for name in folder.folders() if name not in claimed and not _is_ours(folder, name)]
        taken = self._add_series(folder, names + folder.broken_links())
        for child in self._children(folder, [name for name in names if name not in taken]) if depth else ():
            self.visit(child, depth - 1)

    def _add_series(self, folder: Folder, names: list[str]) -> set[str]:
        """Folders of samples and of logs are numbered too, so a series has to hold a checkpoint, or say so."""
        by_series: dict[str, list[str]] = defaultdict(list)
        for name in sorted(filter(step_order, names), key=lambda name: step_order(name) or (0, 0), reverse=True):
            by_series[series_of(name)].append(name)
        taken: set[str] = set()
        for series, members in by_series.items():
            newest = [readable_folder(folder.storage, folder.path_of(name)) for name in members[:8]]
            if _SAYS_CHECKPOINT.search(series) or any(map(_is_one_save, newest)):
                self._series[folder.path].append([folder.path_of(name) for name in members])
                taken.update(members)
                for child in self._children(folder, members[:8]):
                    self.exports_in(child, 2)
        return taken

    def exports_in(self, checkpoint: Folder, depth: int) -> None:
        """`zero_to_fp32.py . out` writes into the checkpoint."""
        parts = _parts(checkpoint) or []
        if not _can_resume(parts):
            return
        claimed = {name for part in parts for name in part.names}
        if any(part.kind == "training" for part in parts):
            self.exports += [one.path for one in parts if one.kind == "loose" and _SAYS_EXPORT.search(min(one.names))]
        names = [name for name in checkpoint.folders() if name not in claimed and not step_order(name)]
        for child in self._children(checkpoint, names) if depth else ():
            self.exports += [child.path] * any(part.kind == "export" for part in _parts(child) or ())

    def checkpoints(self, storage: Storage, top: str) -> list[str]:
        self._set_exports_apart(storage)
        homes = [*self._series, *(path for path in self._unnumbered if storage.parent(path) not in self._series)]
        homes = list(dict.fromkeys(homes or self._loose))
        if top in homes or (len(self._series) == 1 and len(homes) > 1):
            home = top if top in homes else homes[0]
        elif len(homes) > 1 and (self._series or self._unnumbered):
            home = _only_run(storage, top, homes)
        else:
            home = next(iter(sorted(homes, key=lambda path: not _SAYS_CHECKPOINT.search(path))), "")
        if others := [path for path in homes if path != home]:
            self.notes.append(UNCHECKED(f"Other checkpoints, in {format_names(others)}."))
        for other in others:
            self.exports = [path for path in self.exports if not is_within(path, other) or is_within(home, other)]
        return self._in_order(storage, home) if home else []

    def _set_exports_apart(self, storage: Storage) -> None:
        """Beside checkpoints to resume from, `exports/step_600` and `out/weights.pt` are not a second run."""
        resumable = [
            home
            for home, series in self._series.items()
            if any(_can_resume(_parts(readable_folder(storage, one[-1]))) for one in series)
        ]
        if len(resumable) > 1 or not (resumable or self._unnumbered):
            return
        for home in [home for home in self._series if _SAYS_WEIGHTS.search(os.path.basename(home))]:
            if home not in resumable and not any(is_within(path, home) for path in [*resumable, *self._unnumbered]):
                self.exports += [one[0] for one in self._series.pop(home)]
        for home, paths in self._loose.items():
            if home not in [*self._series, *self._unnumbered]:
                self.exports += [path for path in paths if _SAYS_WEIGHTS.search(os.path.basename(path))]

    def _in_order(self, storage: Storage, home: str) -> list[str]:
        series, loose = self._series.get(home, []), self._loose.get(home, [])
        unnumbered = [path for path in self._unnumbered if home in (path, storage.parent(path))]
        if series or unnumbered:
            names = {path: os.path.basename(path) for path in loose if path not in self.exports}
            self.exports += [
                path for path, name in names.items() if _SAYS_WEIGHTS.search(name) and not step_order(name)
            ]
        if len(series) == 1 and not unnumbered:
            return series[0]
        if len(series) > 1:
            resumable = [one for one in series if _can_resume(_parts(readable_folder(storage, one[-1])))]
            if len(resumable) == 1 and not unnumbered:
                self.exports += [one[0] for one in series if one is not resumable[0]]
                return resumable[0]
        try:
            return [path for path in newest_first(storage, home) if path not in self.exports]
        except AmbiguousCheckpointError as several:
            paths = sorted([*unnumbered, *(one[0] for one in series)] or loose, key=lambda path: modified(path) or 0)
            self.notes.append(UNCHECKED(f"{several} The one that was written last was taken."))
            return paths[-1:]
        except ShardmendError:
            return [home]  # checking it says why it is refused


def _only_run(storage: Storage, top: str, homes: list[str]) -> str:
    """`last` beside `best` is one run. Anything else is several."""
    last = [path for path in homes if re.fullmatch(r"(?i)(.*[-_])?(last|latest)([-_].*)?", os.path.basename(path))]
    if len(last) == 1 and len({storage.parent(path) for path in homes}) == 1:
        return last[0]
    tops = {os.path.relpath(path, top).partition("/")[0]: path for path in homes}
    runs = [os.path.normpath(os.path.join(top, name)) for name in tops] if len(tops) == len(homes) else homes
    newest = max(zip(homes, runs, strict=True), key=lambda pair: modified(pair[0]) or 0)[1]
    raise ShardmendError(
        f"{top} holds {len(runs)} runs: {format_names(runs, 6)}.",
        f"Name one, such as the last to save: {format_command('doctor', newest)}",
    )
