"""From whatever a person typed to one checkpoint: a run, a checkpoint in it, a folder inside that, or a file."""

import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.formats.part import Folder, Part, broken_link, describe_broken_link, list_folder
from shardmend.checkpoints.formats.registry import parts_in
from shardmend.checkpoints.formats.seal_folder import is_seal
from shardmend.checkpoints.formats.torch_state import lone_file
from shardmend.checkpoints.formats.trainer_state import trainer_step
from shardmend.checkpoints.formats.unsupported import OTHER_FILES
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError, UnreadableError, unsupported_layout_error
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.storage.anywhere import AnyStorage
from shardmend.storage.base import Storage, join, no_working_directory, stays_inside, working_directory
from shardmend.storage.text import read_text
from shardmend.storage.urls import is_url, typed_url

PathLike = str | os.PathLike[str]

MAX_DEPTH = 4
MAX_FOLDERS = 2_000
"""How far a path is searched, so that naming `/` by mistake ends quickly."""

_EPOCH = re.compile(r"(?i)epoch[-_=]?(\d{1,18})")
_STEP = re.compile(
    r"(?i)(?:^(?=\d+(?:\.[a-z]+)?$)|(?:step|iter|iteration|checkpoint|ckpt)s?[-_=]?)(\d{1,18})(?=$|[-_.])"
)
_UNNUMBERED_NEWEST = re.compile(r"(?i)last|final|latest")
_NO_CHECKPOINTS = (".tmp", "_universal", ".shardmend-seal")
_LOG_SUFFIXES = (".log", ".out", ".err", ".txt", ".json")
_SIDE_FILES = (
    "latest",
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "trainer_state.json",
    manifest.NAME,
)
_MAY_HOLD_WEIGHTS = re.compile(r"(?i).*(checkpoint|ckpt|model).*|.*\.(pt|pth|bin|safetensors|distcp|metadata)")
_NEEDED_TO_LOAD = re.compile(
    r"(\w+_)?config\.json|tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|chat_template\.(jinja|json)"
)


class NoCheckpointError(ShardmendError):
    """A folder in which nothing has been saved."""


class AmbiguousCheckpointError(ShardmendError):
    """A folder of checkpoints whose names give no order."""

    paths: list[str]


class CheckpointPaths(NamedTuple):
    path: str
    """The checkpoint, at the level that was meant."""
    home: str
    """The folder that holds the checkpoint's config and state files."""
    weights: list[Part]
    """The authority first."""
    support: list[Part]
    outer: list[str]
    """Folders around `home` that belong to the same run, nearest first."""
    findings: list[Finding]

    @property
    def is_export(self) -> bool:
        """Whether the main weights are a Transformers or PEFT model, as `save_pretrained` writes it."""
        return bool(self.weights) and self.weights[0].kind == "export"


def open_storage(typed: PathLike) -> tuple[Storage, str]:
    """The place that holds a path, and the path in the spelling that is used from here on."""
    path = os.fspath(typed)
    if url := typed_url(path):
        return AnyStorage(), url
    if not path or "\0" in path:
        raise ShardmendError(f"{path!r} is not a path.")
    if not os.path.lexists(path.partition("/")[0]):  # a folder may really be named `~`
        path = os.path.expanduser(path)
    if not os.path.isabs(path) and working_directory() is None:
        raise no_working_directory()
    path = re.sub(r"(/+\.?)+$", "", path) or "/"
    if path.startswith("./"):
        path = path.removeprefix("./").lstrip("/")
    return AnyStorage(), f"./{path}" if path.startswith("~") else path


def locate_checkpoint(storage: Storage, path: str) -> CheckpointPaths:
    entry = storage.stat(path)
    if entry is None:
        _refuse_unfinished_output(storage, path)
        if storage.link_target(path):
            link = broken_link(storage, path)
            raise ShardmendError(str(link), link.fix)
        raise ShardmendError(f"{path} does not exist{'' if is_url(path) else ', or is a device'}.")
    if not entry.is_folder:
        return _from_file(storage, path)
    return _Search().choose(list_folder(storage, hub_snapshot(storage, path) or path), [], [])


def _refuse_unfinished_output(storage: Storage, folder: str) -> None:
    if storage.has_unfinished_output(folder):
        raise UnreadableError(
            f"{folder} is unfinished: a shardmend command was stopped while it moved its output there.",
            "Run that command again. It first puts back what the folder held before.",
        )


def refuse_newer_broken_link(folder: Folder, chosen: str | None) -> None:
    """Refuse if a broken link may lead to a newer checkpoint than the entry `chosen`, or to the only one."""
    order = step_order(chosen) if chosen else None
    otherwise = f"To take the older checkpoint, name {folder.path_of(chosen)}." if chosen else ""
    for name in reversed(folder.broken_links()):
        path = folder.path_of(name)
        own = step_order(name)
        if own is None and _UNNUMBERED_NEWEST.match(name):
            own = step_order(os.path.basename(folder.storage.resolve(path))) or (sys.maxsize, 0)
        if chosen is None:
            is_newer = own is not None or bool(_MAY_HOLD_WEIGHTS.fullmatch(name))
        else:
            is_newer = own is not None and (order is None or own > order)
        if is_newer and not name.endswith(_LOG_SUFFIXES):
            raise broken_link(folder.storage, path, otherwise)


def _broken_side_files(folder: Folder) -> Iterator[Finding]:
    for name in filter(_NEEDED_TO_LOAD.fullmatch, folder.broken_links()):
        yield missing_behind_link(folder, name)


def missing_behind_link(folder: Folder, name: str) -> Finding:
    """Return the finding for a file of the checkpoint that is a broken link."""
    path = folder.path_of(name)
    message = f"It is a {describe_broken_link(folder.storage, path)}"
    return catalogue.MISSING(message, path, fix=broken_link(folder.storage, path).fix)


def hub_snapshot(storage: Storage, folder: str) -> str | None:
    """The current snapshot, if this is a model's folder in a Hugging Face cache."""
    if not (storage.stat(join(folder, "refs/main")) and storage.stat(join(folder, "snapshots"))):
        return None
    commit = read_text(storage, join(folder, "refs/main")).strip()
    return join(folder, f"snapshots/{commit}") if stays_inside(commit) else None


def step_order(name: str) -> tuple[int, int] | None:
    """The epoch and step in the name of a numbered checkpoint."""
    epoch, step = _EPOCH.search(name), _STEP.search(name)
    if not (epoch or step) or name.startswith(("tmp", ".")) or name.endswith(_NO_CHECKPOINTS):
        return None
    return int(epoch[1]) if epoch else 0, int(step[1]) if step else 0


def series_of(name: str) -> str:
    return re.sub(r"\d+(\.\d+)?", "#", name)


def _of_kind(parts: list[Part], *kinds: str) -> list[Part]:
    return [part for part in parts if part.kind in kinds]


def _from_file(storage: Storage, path: str) -> CheckpointPaths:
    name = os.path.basename(path)
    folder = readable_folder(storage, storage.parent(path))
    parts = parts_in(folder)
    part = next((part for part in parts if name in part.names), None)
    if name in _SIDE_FILES or (part and part.kind == "support"):
        return _Search().choose(folder, [], [])
    if part is None or part.kind == "loose":
        target = storage.resolve(path)
        if os.path.dirname(target) != storage.resolve(folder.path):  # a link to one file of a checkpoint elsewhere
            linked = _from_file(storage, target)
            if linked.weights[0].kind != "loose":
                return linked
        part = lone_file(folder, name)
    support = _of_kind(parts, "support")
    if part.kind == "loose" and len(_of_kind(parts, "loose", "export", "training")) > 1:
        support = []  # nothing says which of the models it belongs to
    return _located(folder, [part], support, [], [], part.path)


def parts_beside(storage: Storage, folder: str) -> list[Part]:
    """The parts in a folder that was not asked for, and so has no say if it cannot be read."""
    try:
        with storage.browsing():
            return parts_in(list_folder(storage, folder))
    except ShardmendError:
        return []


def readable_folder(storage: Storage, path: str) -> Folder:
    try:
        with storage.browsing():
            return list_folder(storage, path)
    except ShardmendError:
        return Folder(storage, path, {})


def _located(
    folder: Folder, weights: list[Part], support: list[Part], outer: list[str], findings: list[Finding], path: str = ""
) -> CheckpointPaths:
    """If `folder` is only the tag or DCP folder inside a checkpoint, the rest of that checkpoint is around it."""
    storage, home = folder.storage, folder.path
    if not outer and weights and weights[0].kind == "training" and weights[0].path == folder.path:
        around = readable_folder(storage, true_parent(storage, home))
        name = os.path.basename(storage.resolve(home))
        beside = parts_beside(storage, around.path)
        if any(name in part.names and part.kind == "support" for part in beside):
            return _Search().choose(around, [], findings)
        if any(name in part.names for part in beside):
            home, support = around.path, support + _of_kind(beside, "support")
        elif "latest" in around.entries:
            outer = [around.path]
    if not outer and (step_order(os.path.basename(storage.resolve(home))) or home.endswith(".ckpt")):
        outer = [true_parent(storage, home)]
    _refuse_unfinished_output(storage, folder.path)
    _refuse_unfinished_output(storage, home)
    if not weights or weights[0].kind != "loose":
        findings = [*findings, *_broken_side_files(Folder(storage, home, {}))]
    return CheckpointPaths(path or folder.path, home, weights, support, outer, findings)


def true_parent(storage: Storage, folder: str) -> str:
    """The parent of the folder itself, rather than of a link to it."""
    parent, real = storage.parent(folder), storage.parent(storage.resolve(folder))
    return parent if storage.resolve(parent) == real else real


class _Search:
    def __init__(self) -> None:
        self._folders_left = MAX_FOLDERS

    def choose(self, folder: Folder, outer: list[str], findings: list[Finding]) -> CheckpointPaths:
        _refuse_unfinished_output(folder.storage, folder.path)
        parts = parts_in(folder)
        weights, loose, support = (
            _of_kind(parts, *kinds) for kinds in (("training", "export"), ("loose",), ("support",))
        )
        claimed = {name for part in parts for name in part.names}
        if weights:
            newest = self._newest_below(folder, claimed)
            _refuse_link_newer_than_weights(folder, weights[0])
            if newest and weights[0].kind == "export" and _is_older(folder, newest):
                return self._descend(folder, newest, outer, [*findings, _chose(folder, newest, "the newest")])
            findings = [*findings, *_others(folder, loose, claimed, newest)]
            return _located(folder, weights, support, outer, findings)

        candidates = [name for part in loose for name in part.names]
        candidates += [name for name in _visible(folder, claimed) if self._holds_any(folder, name, MAX_DEPTH)]
        if not candidates:
            numbered = step_order(os.path.basename(folder.path)) is not None
            names = [os.path.basename(part.path) for part in support]
            if not any(map(is_seal, names)):
                refuse_newer_broken_link(folder, None)
            if any(numbered or name.startswith("optim") or is_seal(name) for name in names):
                return _located(folder, [], support, outer, findings)
            raise _no_checkpoint(folder)
        if manifest.NAME in folder.entries and all(name.startswith("optimizer") for name in candidates):
            raise ShardmendError(
                f"{folder.path} is unfinished: it has the optimizer state that shardmend wrote, and no weights.",
                "Run the command that wrote it again, with --overwrite.",
            )
        name = _pick(folder, candidates)
        refuse_newer_broken_link(folder, name)
        if len(candidates) > 1:
            findings = [*findings, _chose(folder, name, f"the newest of {len(candidates)}")]
        findings = [*findings, *_empty_newer(folder, name, candidates)]
        if folder.entries[name].is_folder:
            return self._descend(folder, name, outer, findings)
        alone = len(candidates) == 1
        return _located(folder, [lone_file(folder, name)], support * alone, outer, findings, folder.path_of(name))

    def _descend(self, folder: Folder, name: str, outer: list[str], findings: list[Finding]) -> CheckpointPaths:
        if len(outer) > MAX_DEPTH:
            raise _no_checkpoint(folder)
        return self.choose(folder.child(name), [folder.path, *outer], findings)

    def _newest_below(self, folder: Folder, claimed: set[str]) -> str | None:
        numbered = [(order, name) for name in _visible(folder, claimed) if (order := step_order(name))]
        numbered = [pair for pair in numbered if not pair[1].startswith("global_step")]
        return next((name for _, name in sorted(numbered, reverse=True) if self._holds_any(folder, name, 1)), None)

    def _holds_any(self, parent: Folder, name: str, depth: int) -> bool:
        self._folders_left -= 1
        if self._folders_left < 0 and not step_order(name):
            return False
        try:
            with parent.storage.browsing():
                folder = parent.child(name)
                if parts_in(folder):
                    return True
        except ShardmendError:
            # Never pass over the newest checkpoint because it cannot be read.
            return step_order(name) is not None
        links = folder.broken_links()
        if any(step_order(link) or (step_order(name) and _MAY_HOLD_WEIGHTS.fullmatch(link)) for link in links):
            return True
        return depth > 1 and any(self._holds_any(folder, child, depth - 1) for child in _visible(folder, set()))


def _visible(folder: Folder, claimed: set[str]) -> list[str]:
    return [name for name in folder.folders() if name not in claimed and not name.startswith((".", "__"))]


def _pick(folder: Folder, candidates: list[str]) -> str:
    """The only candidate, or the newest of one numbered series."""
    numbered = {name: order for name in candidates if (order := step_order(name))}
    by_target = {folder.storage.resolve(folder.path_of(name)): name for name in [*candidates, *numbered]}
    if len(by_target) == 1:
        return next(iter(by_target.values()))
    series = set(map(series_of, numbered))
    stems = tuple(stem for name in series if (stem := name.partition("#")[0]))
    others = [name for name in by_target.values() if name not in numbered and not name.endswith(_NO_CHECKPOINTS)]
    rivals = [
        name
        for name in others
        if _UNNUMBERED_NEWEST.search(name) or (name.startswith(stems) and re.search(r"\d", name))
    ]
    newest = [name for name, order in numbered.items() if order == max(numbered.values())]
    if len(series) == 1 and len(newest) == 1 and not rivals:
        return newest[0]
    names = sorted(by_target.values())
    several = AmbiguousCheckpointError(
        f"{folder.path} holds several checkpoints, and their names do not say which is the newest: "
        f"{format_names(names, 8)}.",
        f"Name the one that you mean, such as {folder.path_of(names[-1])}.",
    )
    several.paths = [folder.path_of(name) for name in names]
    raise several


def _refuse_link_newer_than_weights(folder: Folder, weights: Part) -> None:
    """Refuse a broken link that would have been taken instead of the weights in this folder."""
    if weights.kind == "export":
        for name in folder.broken_links():
            if _is_older(folder, name):
                raise broken_link(folder.storage, folder.path_of(name))
    elif "latest" not in folder.entries and step_order(tag := os.path.basename(weights.path)) and tag in folder.entries:
        refuse_newer_broken_link(folder, tag)


def _is_older(run: Folder, checkpoint: str) -> bool:
    """Whether the model at the top of a run is from before its newest checkpoint, as after a resumed run."""
    step, order = trainer_step(run.storage, run.path), step_order(checkpoint)
    return step is not None and order is not None and step < order[1]


def _chose(folder: Folder, name: str, why: str) -> Finding:
    return catalogue.CHOSEN(f"Took {name}, {why}.", folder.path)


def _others(folder: Folder, loose: list[Part], claimed: set[str], newest: str | None) -> Iterator[Finding]:
    if newest:
        message = f"Took the model at the top of this folder. The newest checkpoint below it is {newest}."
        yield catalogue.CHOSEN(message, folder.path, fix=f"To take that one, name {folder.path_of(newest)}.")
    names = [name for part in loose for name in part.names]
    names += [name for name in _visible(folder, claimed) if name.startswith("pytorch_model_fsdp_")]
    if names:
        message = f"{format_names(names)} may hold other weights, and was not read."
        yield catalogue.NOT_INCLUDED(message, folder.path, fix="To read one of them, name it.")


def _empty_newer(folder: Folder, chosen: str, candidates: list[str]) -> Iterator[Finding]:
    order = step_order(chosen)
    for name in folder.folders() if order else ():
        if order and name not in candidates and (step_order(name) or order) > order:
            message = f"{name} is newer than {chosen}, but holds no checkpoint files. Its save may have been cut off."
            yield catalogue.CHOSEN(message, folder.path_of(name), severity="warning")


def _no_checkpoint(folder: Folder) -> ShardmendError:
    for name in folder.files():
        if kind := OTHER_FILES.get(os.path.splitext(name)[1]):
            return unsupported_layout_error(folder.path_of(name), kind)
    holds = f"It holds only {format_names(folder.entries, 5)}." if folder.entries else "It is empty."
    return NoCheckpointError(
        f"There is no checkpoint in {folder.path}. {holds}",
        "Name a run's output folder, a checkpoint folder in it, or a .pt, .bin or .safetensors file. "
        "`doctor` reads logs and configs too.",
    )
