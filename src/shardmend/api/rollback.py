"""`rollback` moves the checkpoints after the last good one out of the way."""

import os
from contextlib import closing
from dataclasses import replace

from shardmend.checkpoints.loading.locate import ROLLED_BACK_FOLDER, PathLike, open_storage
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings import runs
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_command, format_names
from shardmend.runs.checker import RunChecker
from shardmend.runs.listing import newest_first
from shardmend.runs.rolling_back import RollbackResult as RollbackResult
from shardmend.runs.rolling_back import roll_back, undo_rollback
from shardmend.runs.selection import describe_damage, judge_run, latest_of
from shardmend.runs.timeline import Timeline
from shardmend.storage.base import Storage, file_changed_error, is_within
from shardmend.storage.urls import refuse_url


def rollback(
    run: PathLike,
    *,
    to: PathLike | None = None,
    undo: bool = False,
    dry_run: bool = False,
    quick: bool = False,
    accept: Accept = (),
    progress: Progress | None = None,
) -> RollbackResult:
    """Make the checkpoint that `latest` chooses, or the checkpoint `to`, the newest in a stopped run's folder.

    The later ones are moved to `run/_rolled_back`, and pointer files such as `latest` are corrected. Nothing is
    deleted, and `undo` reverses the last rollback. Raises `ShardmendError` if there is no checkpoint to resume from.
    """
    if undo and to is not None:
        raise ShardmendError("--undo reverses the last rollback, so it takes no --to.")
    accepted = parse_accept(accept)
    storage, path = open_storage(run)
    refuse_url(path, "A bucket cannot rename folders. Resume from the path that `shardmend latest` prints.")
    if undo and os.path.isdir(os.path.join(path, ROLLED_BACK_FOLDER)):
        return undo_rollback(path, dry_run=dry_run)
    with closing(storage):
        checkpoints = newest_first(storage, path)
        if not checkpoints:
            raise ShardmendError(f"{path} has no checkpoint.", exit_code=1 if os.path.exists(path) else 2)
        timeline = judge_run(storage, path, checkpoints, accepted)
        if timeline is None:
            command = format_command("rollback", storage.parent(path), options=["--to", os.path.basename(path)])
            raise ShardmendError(f"{path} is one checkpoint, not a run.", f"To roll back to it, run: {command}")
        if undo:
            return undo_rollback(timeline.folder, dry_run=dry_run)
        times = [save.time for save in timeline.saves]
        checker = RunChecker(accept=accepted, progress=progress, optimizer_by_parameter=False)
        if to is None:
            target, findings = _choose_target(timeline, checker, quick=quick)
        else:
            target = _find_named(storage, timeline, os.fspath(to))
            findings = _check_named(target, timeline, checker, quick=quick)
        is_unchanged = times == [replace(save).time for save in timeline.saves]
        if not (is_unchanged and newest_first(storage, path) == checkpoints):
            raise file_changed_error(path)
        return replace(roll_back(storage, timeline, target, dry_run=dry_run), findings=tuple(findings))


def _choose_target(timeline: Timeline, checker: RunChecker, *, quick: bool) -> tuple[str, list[Finding]]:
    latest = latest_of(timeline.folder, [save.path for save in timeline.saves], timeline, checker, quick=quick)
    assert latest.path
    return latest.path, [replace(finding, fix=None) for finding in latest.findings if finding.severity == "warning"]


def _find_named(storage: Storage, timeline: Timeline, name: str) -> str:
    """Return the checkpoint that is given by its name, its step, or the path of anything in it."""
    for path in (os.path.join(timeline.folder, name), open_storage(name)[1]):
        if os.path.exists(path):
            matches = [save for save in timeline.saves if is_within(storage.resolve(path), storage.resolve(save.path))]
            if matches:
                return matches[-1].path  # a link such as `last.ckpt` comes before its target
    for save in timeline.saves:
        if name == str(save.step):
            return save.path
    names = format_names([save.name for save in timeline.saves], 6)
    raise ShardmendError(f"{name} is not a checkpoint of {timeline.folder}.", f"Name one of {names}.")


def _check_named(path: str, timeline: Timeline, checker: RunChecker, *, quick: bool) -> list[Finding]:
    """Refuse a checkpoint that cannot be loaded. One that is only ruled out by its loss is used, with a warning."""
    report = checker.verdict(path, quick=quick)
    if report.status != "healthy" and not report.resumable:
        damage = describe_damage(path, report)
        message = f"{path}: {damage.message} Nothing was moved."
        raise ShardmendError(message, f"See what survives: {damage.fix}", exit_code=1, findings=report.findings)
    rejection = timeline.rejected.get(path)
    if rejection and rejection.id == runs.AFTER_FAULT.id:
        return [replace(rejection, fix=f"`latest` may still pass it over, unless you add --accept {rejection.id}.")]
    return []
