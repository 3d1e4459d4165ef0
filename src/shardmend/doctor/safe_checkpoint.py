"""Asks `runs` for the checkpoint to resume from, and keeps what a diagnosis needs of the answer."""

import os
from dataclasses import dataclass, replace

from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.doctor.checkpoint_reader import CheckpointReader
from shardmend.doctor.failure import Failure, loaded_name, step_in_name
from shardmend.findings import catalogue, runs
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_count
from shardmend.logs.diagnosis import Diagnosis
from shardmend.runs.search import RunCheckpoints
from shardmend.runs.selection import choose_for_resume
from shardmend.runs.timeline import Timeline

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
    saves: RunCheckpoints, timeline: Timeline | None, failure: Failure, log: Diagnosis | None, reader: CheckpointReader
) -> Selection:
    """Return the run's choice of checkpoint, with the verdicts on the ones that it passed over."""
    paths = [*saves.checkpoints, *saves.older]
    rejected = timeline.rejected if timeline else {}
    late = [path for path in paths if path in rejected and rejected[path].id == runs.AFTER_FAULT.id]
    after_fault = tuple(filter(None, (reader.check(path, read_data=False) for path in late)))
    named = reader.check(paths[0], read_data=True) if saves.is_one_named and paths[0] not in rejected else None
    if named and named.status == "healthy":
        paths = paths[:1]
    choice = choose_for_resume(paths, timeline, lambda path, read_data: reader.check(path, read_data=read_data))
    tried = paths[: paths.index(choice.path) + 1] if choice.path else paths
    tried = [path for path in tried if path not in rejected]
    has_unreadable = any(path in reader.failures and path not in reader.deleted for path in tried)
    has_unreadable |= choice.report is None and bool(reader.deleted)
    if failure.symptom and failure.symptom.id in INCOMPLETE_SAVE | WRONG_SHAPES:
        failed_to_load = [path for path in paths if os.path.basename(path) == loaded_name(log)]
        tried = list(dict.fromkeys([*failed_to_load, *tried]))
        for path in failed_to_load:
            reader.check(path, read_data=True)
    damaged = [path for path in tried if path in reader.reports and reader.reports[path].status != "healthy"]
    if damaged:  # only the data shows what can be repaired, and that matters only for the first one
        reader.check(damaged[0], read_data=True)
    known = {*reader.reports, *reader.deleted, *rejected}
    return Selection(
        safe=choice.report,
        damaged=tuple(reader.reports[path] for path in damaged if path in reader.reports),
        saved_after_fault=after_fault,
        has_unreadable=has_unreadable,
        not_checked=tuple(path for path in saves.checkpoints if path not in known),
    )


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
