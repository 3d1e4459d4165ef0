"""Chooses the checkpoint of a run that a job should resume from."""

import os
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from shardmend.checkpoints.checking.verification import check_options, finish_check
from shardmend.checkpoints.loading.load import LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, accept_options
from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_command, format_count
from shardmend.runs.listing import newest_first


class Latest(NamedTuple):
    """Holds the chosen checkpoint. `path` is None if the run has not saved any."""

    path: str | None
    resumable: bool
    findings: tuple[Finding, ...]
    """Why each newer checkpoint was skipped, and what `check` found in this one."""


def is_preferred(report: CheckReport, newer_choice: CheckReport | None) -> bool:
    """Return whether to use a checkpoint rather than the best of the newer ones, which is not resumable.

    Optimizer state is worth more than newer weights, so a search ends only at a resumable checkpoint.
    """
    return report.resumable or (report.status == "healthy" and newer_choice is None)


def find_latest(
    run: PathLike,
    *,
    quick: bool,
    progress: Progress | None,
    accept: Accept = (),
    on_warning: Callable[[Finding], None] = lambda _: None,
) -> Latest:
    """Return the newest healthy checkpoint, and prefer a resumable one to a newer one that holds only weights.

    `on_warning` is called with each warning as soon as it is known.
    """
    options = check_options(quick=quick, accept=accept, progress=progress)
    storage, run = open_storage(run)
    with closing(storage):
        candidates = newest_first(storage, run)
    if not candidates:
        return Latest(None, False, ())
    warnings: list[Finding] = []

    def warn(finding: Finding) -> None:
        warnings.append(finding)
        on_warning(finding)

    chosen_path, chosen = None, None
    damaged, weights_only = [], []
    for path in candidates:
        try:
            report = _check(path, options)
        except UnreadableError:
            raise  # it may be the right one, and starting from an older one would lose work
        except ShardmendError as error:
            warn(catalogue.SKIPPED(str(error), path))
            continue
        if report.status != "healthy":
            damaged.append(path)
            warn(catalogue.SKIPPED(_describe_damage(report), path, fix=format_command("check", path)))
            continue
        if is_preferred(report, chosen):
            chosen_path, chosen = path, report
        if report.resumable:
            break
        weights_only.append(path)

    if chosen is None:
        message = f"{run} has {format_count(len(candidates), 'checkpoint')}, and none is healthy."
        fix = f"See what survives: {format_command('check', damaged[0])}" if damaged else None
        raise ShardmendError(message, fix, exit_code=1, findings=warnings)
    if chosen.resumable:
        message = "The checkpoint holds only weights, and an older one has the optimizer's state too."
        for path in weights_only:
            warn(catalogue.SKIPPED(message, path, fix=format_command("check", path)))
    else:
        message = "No checkpoint of the run is resumable. This one holds only weights, so the optimizer starts afresh."
        warn(catalogue.CHOSEN(message, chosen_path, severity="warning"))
    for finding in chosen.findings:
        if finding.severity == "warning":
            on_warning(finding)
    return Latest(chosen_path, chosen.resumable, (*warnings, *chosen.findings))


def _check(path: str, options: LoadOptions) -> CheckReport:
    """Check one checkpoint without the advice, which would load older ones."""
    storage, path = open_storage(path)
    with closing(storage):
        checkpoint = finish_check(load_checkpoint(storage, path, options), options)
    return checkpoint.verdict(was_read=not options.quick)


def _describe_damage(report: CheckReport) -> str:
    errors = only_errors(report.findings)
    file = os.path.basename(errors[0].file or report.path)
    message = f"The checkpoint is damaged ({report.status}). {file}: {errors[0].message}"
    if all(error.heuristic for error in errors):
        message += f" To use it anyway, add {' '.join(accept_options(error.id for error in errors))}."
    return message
