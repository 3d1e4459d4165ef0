"""Choosing the checkpoint of a run that a job should resume from."""

import os
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from shardmend.checkpoints.checking.verification import check_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, accept_options, parse_accept
from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_command, format_count
from shardmend.runs.listing import newest_first


class Latest(NamedTuple):
    path: str | None
    resumable: bool
    findings: tuple[Finding, ...]
    """Why each newer checkpoint was passed over, and what `check` found in this one."""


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
    storage, typed = open_storage(run)
    with closing(storage):
        candidates = newest_first(storage, typed)
    skipped: list[Finding] = []
    weights_only: dict[str, CheckReport] = {}
    damaged: list[str] = []

    def skip(path: str, reason: str, *, can_be_checked: bool = True) -> None:
        skipped.append(catalogue.SKIPPED(reason, path, fix=format_command("check", path) if can_be_checked else None))
        tell(skipped[-1])

    def choose(path: str, report: CheckReport) -> Latest:
        for finding in report.findings:
            if finding.severity == "warning":
                tell(finding)
        return Latest(path, report.resumable, (*skipped, *report.findings))

    for path in candidates:
        try:
            _, report = check_checkpoint(path, quick=quick, accept=accepted, progress=progress)
        except UnreadableError:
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
            f"{typed} has {format_count(len(candidates), 'checkpoint')}, and none is healthy.",
            f"See what survives: {format_command('check', damaged[0])}" if damaged else None,
            exit_code=1,
            findings=skipped,
        )
    return Latest(None, False, ())


def _why_damaged(report: CheckReport) -> str:
    errors = only_errors(report.findings)
    reason = f"It is damaged ({report.status}). {os.path.basename(errors[0].file or report.path)}: {errors[0].message}"
    if all(error.heuristic for error in errors):
        reason += f" To use it anyway, add {' '.join(accept_options(error.id for error in errors))}."
    return reason
