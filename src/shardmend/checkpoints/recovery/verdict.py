"""Deciding a checkpoint's status from its metadata and its damage."""

from collections import Counter
from collections.abc import Iterable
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
    """The result of `check`."""

    path: str
    stored_as: Layout
    step: int | None
    world_size: int | None
    status: Status
    resumable: bool
    """Whether the framework would restore weights and optimizer state, correctly, from the files as they are."""
    lost: tuple[str, ...]
    lost_complete: bool
    """False if more weights may be lost than `lost` names."""
    labels: dict[str, int]
    """The number of weights with each label. It is empty if no data was read."""
    sealed: bool
    findings: tuple[Finding, ...]
    actions: tuple[Action, ...] = ()
    """The commands to run next, the most useful first."""
    complete: bool | None = None
    """Whether every weight of the model is there. None without a known architecture or base model to compare with."""
    can_fill: bool = True
    """False if a module of a Sentence Transformers model is lost, which `repair` takes from no other model."""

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
    """Return whether any weight is absent, or has elements that no intact copy holds."""
    read_plans = (plan_reads(tensor, damage) for tensor in metadata.weights.values())
    return (
        bool(metadata.completeness.absent)
        or not metadata.completeness.all_names_known
        or any(read_plan.label == "lost" for read_plan in read_plans)
    )


def _lost_module_weights(metadata: CheckpointMetadata, damage: Damage) -> list[str]:
    """Return the lost weights of a Sentence Transformers model's later modules. No repair replaces those."""
    weights = metadata.completeness.module_weights
    return [name for name, tensor in weights.items() if plan_reads(tensor, damage).label == "lost"]


def all_findings(metadata: CheckpointMetadata, damage: Damage) -> tuple[Finding, ...]:
    """Return the findings about the metadata and the data, the most severe first, each with its file's rank."""
    findings = [*metadata.findings, *damage.findings]
    return sort_by_severity(replace(finding, rank=metadata.files.ranks.get(finding.file or "")) for finding in findings)


def errors_that_affect_resume(metadata: CheckpointMetadata, findings: Iterable[Finding]) -> list[Finding]:
    """Return the errors, except those in files that a resume does not read, such as a second copy of the weights."""
    not_read = metadata.files.spare | metadata.files.auxiliary
    errors = only_errors(findings)
    return [error for error in errors if error.file not in not_read or error.id == catalogue.PICKLED_CODE.id]


def decide_verdict(
    path: str, metadata: CheckpointMetadata, damage: Damage, *, sealed: bool, was_read: bool
) -> CheckReport:
    """Return a checkpoint's report, without suggested commands. `was_read` says that its data has been verified."""
    labels: dict[str, Label] = {name: plan_reads(tensor, damage).label for name, tensor in metadata.weights.items()}
    labels |= dict.fromkeys(metadata.completeness.absent, "lost")
    lost_in_modules = _lost_module_weights(metadata, damage)
    labels |= dict.fromkeys(lost_in_modules, "lost")
    all_names_known = metadata.completeness.all_names_known and not metadata.completeness.lacks_modules
    lost = tuple(name for name, label in labels.items() if label == "lost")
    findings = all_findings(metadata, damage)
    errors = only_errors(findings)
    status: Status = "recoverable" if errors else "healthy"
    if lost or not all_names_known:
        status = "lost"
    assert errors or status == "healthy", "a loss always has a finding"
    resumable = metadata.training.has_optimizer and not errors_that_affect_resume(metadata, errors)
    complete = None
    if status == "lost" or metadata.completeness.omitted:
        complete = False
    elif metadata.completeness.was_compared:
        complete = True
    return CheckReport(
        path=path,
        stored_as=metadata.layout,
        step=metadata.step,
        world_size=metadata.world_size,
        status=status,
        resumable=resumable and status != "lost",
        lost=lost,
        lost_complete=all_names_known,
        labels=dict(Counter(labels.values())) if was_read else {},
        sealed=sealed,
        findings=findings,
        complete=complete,
        can_fill=not lost_in_modules and not metadata.completeness.lacks_modules,
    )
