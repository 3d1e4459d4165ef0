"""A checkpoint's status, from its description and its damage."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from shardmend.checkpoints.metadata import CheckpointMetadata, Layout
from shardmend.checkpoints.recovery.damage import Damage, plan_reads
from shardmend.findings import catalogue
from shardmend.findings.action import Action
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors, sort_by_severity
from shardmend.tensors.tensor import Label

Status = Literal["healthy", "recoverable", "lost"]
EXIT_CODES: dict[Status, int] = {"healthy": 0, "recoverable": 1, "lost": 3}


@dataclass(frozen=True)
class CheckReport:
    """The answer of `check`."""

    path: str
    stored_as: Layout
    step: int | None
    world_size: int | None
    status: Status
    resumable: bool
    """Whether the framework would restore weights and optimizer state, correctly, from the files as they are."""
    lost: tuple[str, ...]
    lost_complete: bool
    """False where the lost weights cannot all be named."""
    labels: dict[str, int]
    """How many weights have each label. Empty if no data was read."""
    sealed: bool
    findings: tuple[Finding, ...]
    actions: tuple[Action, ...] = ()
    """What to run next, the most useful first."""
    complete: bool | None = None
    """Whether it has every weight of its model. None without a known architecture or a base model to compare with."""

    @property
    def layout(self) -> str:
        """The name of the layout, for people."""
        return self.stored_as.label

    @property
    def commands(self) -> tuple[str, ...]:
        """The actions as lines for a shell."""
        return tuple(map(str, self.actions))

    def to_json(self) -> dict[str, object]:
        """Return the fields of `check --json`."""
        return {
            "path": self.path,
            "layout": self.layout,
            "step": self.step,
            "world_size": self.world_size,
            "status": self.status,
            "resumable": self.resumable,
            "lost": list(self.lost),
            "lost_complete": self.lost_complete,
            "labels": self.labels,
            "sealed": self.sealed,
            "findings": [finding.to_json() for finding in self.findings],
            "commands": list(self.commands),
            "complete": self.complete,
        }


class DamagedCheckpointError(ShardmendError):
    """A refusal to use damaged data. `report` says what is damaged, and whether the weights survive."""

    def __init__(self, report: CheckReport) -> None:
        first = only_errors(report.findings)[0]
        message = f"{report.path} is damaged ({report.status}). {first.file}: {first.message}"
        super().__init__(message, first.fix_with_action, exit_code=EXIT_CODES[report.status], findings=report.findings)
        self.report = report


def has_lost_weights(metadata: CheckpointMetadata, damage: Damage) -> bool:
    read_plans = (plan_reads(tensor, damage) for tensor in metadata.weights.values())
    return (
        bool(metadata.completeness.absent)
        or not metadata.completeness.names_complete
        or any(read_plan.label == "lost" for read_plan in read_plans)
    )


def all_findings(metadata: CheckpointMetadata, damage: Damage) -> tuple[Finding, ...]:
    found = [*metadata.findings, *damage.findings]
    return sort_by_severity(replace(finding, rank=metadata.files.ranks.get(finding.file or "")) for finding in found)


def verdict(path: str, metadata: CheckpointMetadata, damage: Damage, *, sealed: bool, was_read: bool) -> CheckReport:
    labels: dict[str, Label] = {name: plan_reads(tensor, damage).label for name, tensor in metadata.weights.items()}
    labels |= dict.fromkeys(metadata.completeness.absent, "lost")
    lost = tuple(name for name, label in labels.items() if label == "lost")
    findings = all_findings(metadata, damage)
    errors = only_errors(findings)
    status: Status = (
        "lost" if lost or not metadata.completeness.names_complete else "recoverable" if errors else "healthy"
    )
    assert errors or status == "healthy", "a loss always has a finding"
    unread = metadata.files.spare | metadata.files.auxiliary
    resumable = metadata.training.has_optimizer and all(
        error.file in unread and error.id != catalogue.PICKLED_CODE.id for error in errors
    )
    complete = None
    if status == "lost" or metadata.completeness.omitted:
        complete = False
    elif metadata.completeness.was_compared:
        complete = True
    return CheckReport(
        path,
        metadata.layout,
        metadata.step,
        metadata.world_size,
        status,
        resumable and status != "lost",
        lost,
        metadata.completeness.names_complete,
        dict(Counter(labels.values())) if was_read else {},
        sealed,
        findings,
        complete=complete,
    )
