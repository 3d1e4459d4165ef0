"""`latest`: the checkpoint that a job should resume from."""

import os
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from shardmend.checkpoints.check import check
from shardmend.checkpoints.locate import (
    PathLike,
    storage_for,
)
from shardmend.checkpoints.run_listing import newest_first
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, accept_options, parse_accept
from shardmend.findings.errors import ShardmendError, Unreadable
from shardmend.findings.finding import Finding, errors_in
from shardmend.findings.words import command, counted
from shardmend.recovery.verdict import Report
from shardmend.transfer.cluster import on_cluster
from shardmend.transfer.executor import Progress


class Latest(NamedTuple):
    path: str | None
    resumable: bool
    findings: tuple[Finding, ...]
    """Why each newer checkpoint was passed over, and what `check` found in this one."""


def latest(
    run: PathLike, *, quick: bool = False, accept: Accept = (), progress: Progress | None = None, ray: str | None = None
) -> str | None:
    """The newest healthy checkpoint of a run, a resumable one first, at the level that a resume takes.

    None only if the run has no checkpoint at all. Raises `ShardmendError` if it has some and none is healthy.
    """
    with on_cluster(ray):
        return find_latest(run, quick=quick, accept=accept, progress=progress).path


def find_latest(
    run: PathLike,
    *,
    quick: bool,
    progress: Progress | None,
    accept: Accept = (),
    tell: Callable[[Finding], None] = lambda _: None,
) -> Latest:
    """Choose the checkpoint to resume from. `tell` is called with each warning as soon as it is known."""
    accepted = parse_accept(accept)
    storage, typed = storage_for(run)
    with closing(storage):
        candidates = newest_first(storage, typed)
    skipped: list[Finding] = []
    weights_only: dict[str, Report] = {}
    damaged: list[str] = []

    def skip(path: str, reason: str, *, can_be_checked: bool = True) -> None:
        skipped.append(catalogue.SKIPPED(reason, path, fix=command("check", path) if can_be_checked else None))
        tell(skipped[-1])

    def choose(path: str, report: Report) -> Latest:
        for finding in report.findings:
            if finding.severity == "warning":
                tell(finding)
        return Latest(path, report.resumable, (*skipped, *report.findings))

    for path in candidates:
        try:
            report = check(path, quick=quick, accept=accepted, progress=progress)
        except Unreadable:
            raise  # it may be the right one, and starting from an older one would lose work
        except ShardmendError as error:
            skip(path, str(error), can_be_checked=False)
            continue
        if report.status != "healthy":
            damaged.append(path)
            skip(path, _why_damaged(report))
        elif not report.resumable:
            weights_only[path] = report
        else:
            for newer in weights_only:
                skip(newer, "It holds only weights, and an older checkpoint has the optimizer's state too.")
            return choose(path, report)
    if weights_only:
        path, report = next(iter(weights_only.items()))
        message = "It holds only weights, as no checkpoint of the run is resumable. The optimizer will start afresh."
        skipped.append(catalogue.CHOSEN(message, path, severity="warning"))
        tell(skipped[-1])
        return choose(path, report)
    if candidates:
        raise ShardmendError(
            f"{typed} has {counted(len(candidates), 'checkpoint')}, and none is healthy.",
            f"See what survives: {command('check', damaged[0])}" if damaged else None,
            exit_code=1,
            findings=skipped,
        )
    return Latest(None, False, ())


def _why_damaged(report: Report) -> str:
    errors = errors_in(report.findings)
    reason = f"It is damaged ({report.status}). {os.path.basename(errors[0].file or report.path)}: {errors[0].message}"
    if all(error.heuristic for error in errors):
        reason += f" To use it anyway, add {' '.join(accept_options(error.id for error in errors))}."
    return reason
