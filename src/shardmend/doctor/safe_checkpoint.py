"""Chooses the checkpoint that is safe to use.

Checkpoints are tried from the newest back. Tensor data is read only where the metadata does not rule one out.
"""

import os
from dataclasses import dataclass, replace

from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.doctor.checkpoint_reader import CheckpointReader
from shardmend.doctor.failure import Failure, loaded_name, step_in_name
from shardmend.findings import catalogue
from shardmend.findings.causes import resuming
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_count
from shardmend.logs.diagnosis import Diagnosis
from shardmend.runs.search import RunCheckpoints

INCOMPLETE_SAVE = frozenset(
    rule.id
    for rule in (catalogue.TRUNCATED, catalogue.MISSING, catalogue.UNFINISHED, catalogue.NO_INDEX, catalogue.BAD_LATEST)
)
"""The findings that an interrupted save leaves behind."""
WRONG_SHAPES = frozenset({catalogue.PLACEHOLDERS.id, catalogue.FLAT_ROOT.id, catalogue.SHAPE_MISMATCH.id})
"""The findings that make a load fail with a size mismatch."""


@dataclass(frozen=True)
class Selection:
    """Holds the safe checkpoint, and the ones that were rejected on the way to it."""

    safe: CheckReport | None
    damaged: tuple[CheckReport, ...]
    """The newest first. This includes `safe` if its damage spares what a resume needs."""
    saved_after_fault: tuple[CheckReport, ...]
    """The checkpoints that were, or may have been, saved after the loss went wrong."""
    has_unreadable: bool
    """Whether a checkpoint that is newer than `safe` cannot be read, or none is safe because some were deleted."""
    not_checked: tuple[str, ...]

    @property
    def last_save(self) -> CheckReport | None:
        """Return the damaged checkpoint that the run's failure may have caused.

        There is none if several are damaged and none is safe: files that every checkpoint lacks are on other nodes.
        """
        return self.damaged[0] if self.damaged and (self.safe or len(self.damaged) == 1) else None


def select_checkpoint(
    saves: RunCheckpoints, failure: Failure, log: Diagnosis | None, history: Diagnosis | None, reader: CheckpointReader
) -> Selection:
    """Find the newest checkpoint that can be trusted, preferring one that can be resumed from."""
    paths = saves.checkpoints
    if failure.symptom and failure.symptom.id in INCOMPLETE_SAVE | WRONG_SHAPES:  # the one that failed to load is first
        paths = sorted(paths, key=lambda path: os.path.basename(path) != loaded_name(log))
    safe, has_unreadable = None, False
    damaged: list[CheckReport] = []
    after_fault = []
    for path in [*paths, *saves.older]:
        report = reader.check(path, read_data=False)
        if report and _is_after_fault(saved_step(report), failure, log, history):
            after_fault.append(report)
            continue
        if safe and not (report and report.resumable):
            continue
        # Only the data shows what can be repaired, and that matters only for the first damaged checkpoint.
        if report and (report.resumable or report.status == "healthy" or not damaged):
            report = reader.check(path, read_data=True)
        if report is None:
            has_unreadable |= safe is None and path not in reader.deleted
            continue
        if report.status != "healthy" and not safe:
            damaged.append(report)
        if report.resumable or (report.status == "healthy" and not safe):
            safe = report
        if report.resumable or (safe and saves.is_one_named):
            break
    has_unreadable |= safe is None and bool(reader.deleted)
    not_checked = tuple(path for path in saves.checkpoints if path not in reader.reports and path not in reader.deleted)
    return Selection(safe, tuple(damaged), tuple(after_fault), has_unreadable, not_checked)


def saved_step(report: CheckReport) -> int | None:
    """Return a checkpoint's step, from its metadata or else from its name."""
    return report.step if report.step is not None else step_in_name(report.path) or None


def summarize_damage(report: CheckReport) -> list[Finding]:
    """Return one finding for each kind of error in a checkpoint."""
    errors = only_errors(report.findings)
    proven_files = {finding.file for finding in errors if not finding.heuristic}
    by_id: dict[str, list[Finding]] = {}
    for finding in errors:
        if not (finding.heuristic and finding.file in proven_files):  # else it is the same fault, seen in another way
            by_id.setdefault(finding.id, []).append(finding)
    summary = []
    for first, *others in by_id.values():
        more = f" The same applies to {format_count(len(others), 'more file')}." if others else ""
        summary.append(replace(first, message=first.message + more, action=None))
    return summary


def _is_after_fault(step: int | None, failure: Failure, log: Diagnosis | None, history: Diagnosis | None) -> bool:
    """Return whether a step is after the last one that was logged as good. Without step numbers, any may be."""
    if failure.loss_fault is None:
        return False
    first_bad, history_curve = failure.first_bad_step, history.loss_curve if history else []
    if step is None or first_bad is None:
        return not failure.bad_from_first_step
    logged = [point.global_step(history_curve) or 0 for point in log.loss_curve] if log else []
    if failure.bad_from_first_step:
        # The checkpoint that the attempt started from precedes its fault, whatever their steps. `check` finds NaN.
        return failure.loss_fault.rule is resuming.WEIGHTS_NOT_RESTORED and first_bad <= step <= max(logged, default=0)
    logged += [point.step or 0 for point in history_curve]
    return step > max((good for good in logged if 0 < good < first_bad), default=first_bad - 1)
