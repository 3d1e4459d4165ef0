"""From what was typed to all that the run left: read, but not yet joined. No tensor data is read here."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from shardmend.checkpoints.loading.locate import open_storage
from shardmend.doctor import last_attempt
from shardmend.doctor.linting import Linted, choose_configs, lint_job
from shardmend.doctor.recorded import Details, Recorded, details_of
from shardmend.doctor.saves import CHECKPOINT_FILE, RunCheckpoints, find_saves
from shardmend.doctor.texts import RunFiles
from shardmend.findings.causes import reading
from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_count, format_names
from shardmend.findings.runs import UNCHECKED
from shardmend.logs.detect.checkpoint_errors import find_checkpoint_path
from shardmend.logs.diagnosis import Diagnosis, diagnose
from shardmend.logs.parse import events
from shardmend.logs.parse.sources import STDIN, natural_sort_key
from shardmend.preflight.configs.kinds import Kind
from shardmend.storage.base import join

_MOST_PASSED_OVER = 4


@dataclass
class Evidence:
    paths: list[str]
    texts: RunFiles
    saves: RunCheckpoints
    log: Diagnosis | None
    history: Diagnosis | None
    """Of the newest `trainer_state.json`, which has step numbers where the Trainer's log has none."""
    details: Details | None
    """Of the newest checkpoint that can tell."""
    details_of: Callable[[str], Details | None]
    """Of any checkpoint, read once."""
    recorded: Recorded
    configs: dict[str, Kind]
    linted: Linted | None
    notes: list[Finding]

    @property
    def named_in_log(self) -> str | None:
        """The checkpoint that the log says was loaded, as the log spells it."""
        return _named_in(self.log)


def gather(typed: Sequence[str]) -> Evidence:
    paths = list(dict.fromkeys(path if path == STDIN else open_storage(path)[1] for path in typed))
    texts, saves = _find(paths)
    notes = [*texts.notes, *saves.notes]
    log, history = _read_logs(texts, notes), _read_history(texts, notes)
    if not (saves.checkpoints or saves.exports) and (near := _beside_the_log(log)):
        saves = find_saves(near, set())
    if not saves.checkpoints and len(saves.exports) == 1:
        saves = RunCheckpoints(saves.exports, is_one_named=True)
    remembered = cache(details_of)
    details = next(filter(None, map(remembered, saves.checkpoints[:3])), None)
    recorded = _recorded(texts, log, details)
    configs, doubtful = choose_configs(texts, log.run if log else None, recorded)
    for script in [path for path, kind in configs.items() if kind == "shell"][:1]:
        recorded.add_script(script)
    linted = lint_job(list(configs), doubtful, recorded, log.cause if log else None, notes)
    if not (log or history or saves.checkpoints or saves.exports or linted):
        raise _nothing_in(paths, notes)
    return Evidence(paths, texts, saves, log, history, details, remembered, recorded, configs, linted, notes)


def _find(paths: list[str]) -> tuple[RunFiles, RunCheckpoints]:
    texts, saves = RunFiles(), RunCheckpoints()
    for path in paths:
        is_folder = os.path.isdir(path)
        if is_folder:
            texts.add_folder(path)
        elif path == STDIN or (os.path.exists(path) and not CHECKPOINT_FILE.fullmatch(os.path.basename(path))):
            texts.add_named(path)
            continue
        elif "://" in path:
            texts.notes.append(UNCHECKED("Logs and configs in a bucket. Download them, and name them.", path))
        found = find_saves(path, texts.crowded)
        if found.checkpoints and saves.checkpoints:  # a second model, to be held against the run
            found = RunCheckpoints(exports=[] if path in saves.checkpoints else found.checkpoints[:1])
        texts.named.update(found.exports * (len(paths) > 1 and not found.checkpoints))
        first, second = (found, saves) if found.checkpoints else (saves, found)
        first.exports = list(dict.fromkeys([*first.exports, *second.exports]))
        first.notes += second.notes
        saves = first
    return texts, saves


def _read_logs(texts: RunFiles, notes: list[Finding]) -> Diagnosis | None:
    """Logs that were named are the story, and those that were found join them only if they are of the same attempt."""
    named = [path for path in texts.logs if path in texts.named]
    copies = [path for folder in texts.trackers if os.path.isfile(path := join(folder, "output.log"))]
    logs = texts.logs or copies
    chosen = last_attempt.with_companions(named, logs)
    log = _diagnosis(chosen, notes, is_named=bool(named))
    for _ in range(0 if named else _MOST_PASSED_OVER):
        # A monitor's or an installer's log may be the newest. One with the same kind of name would be an earlier try.
        if not _is_silent(log) or not (others := last_attempt.of_other_kinds(logs, chosen)):
            break
        chosen = [*chosen, *last_attempt.with_companions([], others)]
        log = _diagnosis(chosen, notes, is_named=False)
    wider = list(dict.fromkeys([*chosen, *last_attempt.ended_near(logs, chosen)]))
    if len(wider) > len(chosen) and all(map(os.path.isfile, wider)) and _holds_only_echoes(log):
        chosen, log = wider, _diagnosis(wider, notes, is_named=bool(named))
    read = set(map(os.path.realpath, chosen))
    if earlier := [path for path in logs if os.path.realpath(path) not in read]:
        notes.append(UNCHECKED(f"{format_count(len(earlier), 'log')} of other attempts: {format_names(earlier, 2)}."))
    return log


def _is_silent(log: Diagnosis | None) -> bool:
    if log is None:
        return True
    has_news = log.run.has_trained or log.run.dumps or any(event.name or event.code for event in log.run.events)
    return not has_news and log.cause in ("unknown", "none")


def _holds_only_echoes(log: Diagnosis | None) -> bool:
    """Then the first error is in the log of a node that ended earlier."""
    if log is None or log.verdict is None or log.verdict.rule is not reading.UNKNOWN:
        return False
    echoes = log.run.of_kind(events.Kind.SECONDARY, events.Kind.TIMEOUT)
    return bool(echoes) and (log.verdict.event is None or log.verdict.event in echoes)


def _diagnosis(paths: list[str], notes: list[Finding], *, is_named: bool) -> Diagnosis | None:
    try:
        return diagnose(paths) if paths else None
    except UnreadableError as error:
        if is_named:
            raise
        notes.append(UNCHECKED(str(error)))
        return None


def _read_history(texts: RunFiles, notes: list[Finding]) -> Diagnosis | None:
    """Each state repeats the history before it, so the longest is the last. A killed save may have cut that short."""
    named = [path for path in texts.states if path in texts.named]
    states = sorted(named or texts.states, key=lambda path: (_size_bytes(path), natural_sort_key(path)), reverse=True)
    for path in states[:3]:
        history = _diagnosis([path], notes, is_named=bool(named))
        if history and history.run.has_trained:
            return history
    return None


def _size_bytes(path: str) -> int:
    """Return a file's size, or 0 if the job has deleted it since it was found."""
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def _named_in(log: Diagnosis | None) -> str | None:
    return find_checkpoint_path(log.verdict.event if log.verdict else None, log.run) if log else None


def _beside_the_log(log: Diagnosis | None) -> str | None:
    """The checkpoint that a lone log failed on, if it is on this disk. A log never sends us to another host."""
    named = _named_in(log) if log and log.cause.startswith("ckpt-") else None
    if not log or not named or "://" in named:
        return None
    candidates = (os.path.normpath(path) for path in (os.path.join(os.path.dirname(log.run.files[0]), named), named))
    return next((path for path in candidates if os.path.isdir(path) and details_of(path)), None)


def _recorded(texts: RunFiles, log: Diagnosis | None, details: Details | None) -> Recorded:
    recorded = Recorded()
    if log:
        recorded.add_logs(log.run)
    for folder in texts.trackers[:1]:
        recorded.add_tracker(folder)
    for listing in texts.listings[:4]:
        recorded.add_listing(listing)
    if details:
        recorded.add_checkpoint(details)
    return recorded


def _nothing_in(paths: list[str], notes: list[Finding]) -> ShardmendError:
    reasons = [f"{note.file}: {note.message}" if note.file else note.message for note in notes[:2]]
    return UnreadableError(
        " ".join([f"There is no log, checkpoint or training config in {format_names(paths)}.", *reasons]),
        "Name the job's output folder, and after it any logs and configs that lie elsewhere.",
    )
