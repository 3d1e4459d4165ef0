"""The answer of `doctor`: what happened, what is safe, and what to type."""

from dataclasses import dataclass, field, replace
from typing import Literal

from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.doctor.evidence import Evidence
from shardmend.findings.finding import Finding, only_errors, sort_by_severity
from shardmend.findings.runs import UNCHECKED
from shardmend.logs.diagnosis import Diagnosis
from shardmend.logs.verdict import Verdict
from shardmend.preflight.memory.plan import Plan

Status = Literal["healthy", "fault", "unchecked", "lost"]
EXIT_CODES: dict[Status, int] = {"healthy": 0, "fault": 1, "unchecked": 2, "lost": 3}


@dataclass
class RunDiagnosis:
    """Each join adds to it. The first error among `findings` is the cause."""

    evidence: Evidence
    quick: bool
    findings: list[Finding] = field(default_factory=list)
    effects: list[Finding] = field(default_factory=list)
    """Damage that the cause's own message already tells of."""
    failure: Diagnosis | None = None
    """The log or the history that shows the cause."""
    bad_numbers: Verdict | None = None
    first_bad_step: int | None = None
    began_badly: bool = False
    """The numbers were wrong at once, as they are when the weights that were loaded are."""
    late: list[str] = field(default_factory=list)
    """The checkpoints that were saved after the numbers had gone wrong, or may have been."""
    reports: dict[str, CheckReport] = field(default_factory=dict)
    """Of each checkpoint and export that was opened."""
    safe: CheckReport | None = None
    resume_from: str | None = None
    """It may be the output of the first command."""
    resume: str | None = None
    commands: dict[str, str] = field(default_factory=dict)
    """Each with what it is for, the likeliest first."""
    plan: Plan | None = None
    is_lost: bool = False
    is_unchecked: bool = False
    """A file that the answer would rest on cannot be read."""
    accept: frozenset[str] = frozenset()
    """The ids of the heuristic findings that do not count."""

    @property
    def cause(self) -> Finding | None:
        return next(iter(only_errors(self.findings)), None)

    @property
    def cause_id(self) -> str:
        return "none" if self.cause is None else self.cause.id.removeprefix("log-")

    @property
    def is_cause_logged(self) -> bool:
        """Whether the cause is still as the log gave it, and has not been traced to a checkpoint or a config."""
        return bool(self.cause and self.failure and self.cause.file in self.failure.run.files)

    @property
    def status(self) -> Status:
        return "lost" if self.is_lost else "fault" if self.cause else "unchecked" if self.is_unchecked else "healthy"

    @property
    def is_spoilt(self) -> bool:
        """Training went wrong on its way, so repairing a newer checkpoint would only bring the fault back."""
        return self.bad_numbers is not None and not self.began_badly

    @property
    def all_findings(self) -> tuple[Finding, ...]:
        return sort_by_severity([*self.findings, *self.effects])

    def put(self, old: Finding, new: Finding) -> None:
        """One finding in the place of another, so that the cause stays the first."""
        self.findings[self.findings.index(old)] = new

    def amend(self, finding: Finding, *, add: str = "", fix: str | None = None) -> None:
        self.put(finding, replace(finding, message=f"{finding.message} {add}".strip(), fix=fix or finding.fix))

    def skip(self, what: str, file: str | None = None) -> None:
        self.findings.append(UNCHECKED(what, file))

    def suggest(self, command: str, purpose: str) -> None:
        self.commands.setdefault(command, purpose)

    def to_json(self) -> dict[str, object]:
        evidence, failure = self.evidence, self.failure
        quoted = failure.to_json()["evidence"] if failure else []
        return {
            "status": self.status,
            "cause": self.cause_id,
            "rank": self.cause.rank if self.cause else None,
            "first_bad_step": self.first_bad_step,
            "evidence": quoted,
            "safe": self.safe.path if self.safe else None,
            "resume_from": self.resume_from,
            "resume": self.resume,
            "commands": list(self.commands),
            "checkpoints": [
                {"path": path, "step": report.step, "status": report.status, "resumable": report.resumable}
                | {"data_read": bool(report.labels), "lost": list(report.lost)}
                for path, report in self.reports.items()
            ],
            "logs": [file for read in (evidence.log, evidence.history) if read for file in read.run.files],
            "configs": list(evidence.linted.report.files) if evidence.linted else [],
            "versions": {name: fact.value for name, fact in evidence.recorded.versions.items()},
            "findings": [finding.to_json() for finding in self.all_findings],
        }
