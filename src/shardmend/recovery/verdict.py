"""A checkpoint's status, from its description and its damage."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, errors_in, worst_first
from shardmend.recovery.damage import Damage, best_cover
from shardmend.tensors.description import Description, Label

Status = Literal["healthy", "recoverable", "lost"]
EXIT_CODES: dict[Status, int] = {"healthy": 0, "recoverable": 1, "lost": 3}


@dataclass(frozen=True)
class Report:
    """The answer of `check`."""

    path: str
    layout: str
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
    commands: tuple[str, ...] = ()
    """What to type next, the likeliest first."""
    complete: bool | None = None
    """Whether it has every weight of its model. None without a known architecture or a base model to compare with."""

    def to_json(self) -> dict[str, object]:
        return {
            **vars(self),
            "lost": list(self.lost),
            "commands": list(self.commands),
            "findings": [finding.to_json() for finding in self.findings],
        }


class DamagedCheckpointError(ShardmendError):
    """A refusal to use damaged data. `report` says what is damaged, and whether the weights survive."""

    def __init__(self, report: Report) -> None:
        first = errors_in(report.findings)[0]
        message = f"{report.path} is damaged ({report.status}). {first.file}: {first.message}"
        super().__init__(message, first.fix, exit_code=EXIT_CODES[report.status], findings=report.findings)
        self.report = report


def has_lost_weights(description: Description, damage: Damage) -> bool:
    covers = (best_cover(tensor, damage) for tensor in description.weights.values())
    return bool(description.absent) or not description.names_complete or any(cover.label == "lost" for cover in covers)


def findings_of(description: Description, damage: Damage) -> tuple[Finding, ...]:
    found = [*description.findings, *damage.findings]
    return worst_first(replace(finding, rank=description.ranks.get(finding.file or "")) for finding in found)


def verdict(path: str, description: Description, damage: Damage, *, sealed: bool, was_read: bool) -> Report:
    labels: dict[str, Label] = {name: best_cover(tensor, damage).label for name, tensor in description.weights.items()}
    labels |= dict.fromkeys(description.absent, "lost")
    lost = tuple(name for name, label in labels.items() if label == "lost")
    findings = findings_of(description, damage)
    errors = errors_in(findings)
    status: Status = "lost" if lost or not description.names_complete else "recoverable" if errors else "healthy"
    assert errors or status == "healthy", "a loss always has a finding"
    unread = description.spare_files | description.side_files
    resumable = description.has_optimizer and all(
        error.file in unread and error.id != catalogue.PICKLED_CODE.id for error in errors
    )
    complete = None
    if status == "lost" or description.omitted:
        complete = False
    elif description.was_compared:
        complete = True
    return Report(
        path,
        description.layout,
        description.step,
        description.world_size,
        status,
        resumable and status != "lost",
        lost,
        description.names_complete,
        dict(Counter(labels.values())) if was_read else {},
        sealed,
        findings,
        complete=complete,
    )
