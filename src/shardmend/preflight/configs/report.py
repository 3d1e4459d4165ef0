"""What `lint` is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.frameworks.releases import format_version
from shardmend.preflight.configs.deepspeed.job import Release, Route
from shardmend.preflight.configs.reading.source import Issue


@dataclass(frozen=True)
class LintOptions:
    trainer: Literal["hf", "none"] | None = None
    """None: tell from the scripts, the launch lines and the use of "auto"."""
    world_size: int | None = None
    release: Release = field(default_factory=Release.here)
    skip_unknown: bool = False
    """The files are not one job: pass over those of no known kind, and let none speak for another."""


class Resolved(NamedTuple):
    """What one config will come to."""

    file: str
    integration: Route | None
    """How a DeepSpeed config reaches DeepSpeed."""
    assumed: bool
    """Neither an option nor a file said whether the Trainer is used."""
    settings: dict[str, str]


class LintReport(NamedTuple):
    files: tuple[str, ...]
    """Those that were judged, linked ones included."""
    release: Release
    issues: tuple[Issue, ...]
    resolved: tuple[Resolved, ...]

    @property
    def findings(self) -> tuple[Finding, ...]:
        return sort_by_severity(issue.finding for issue in self.issues)

    def to_json(self) -> dict[str, object]:
        fixable = {issue.finding for issue in self.issues if issue.edits}
        return {
            "files": list(self.files),
            "deepspeed_version": format_version(self.release.version),
            "resolved": [
                {"file": each.file, "route": each.integration, "assumed": each.assumed, "settings": each.settings}
                for each in self.resolved
            ],
            "findings": [finding.to_json() | {"fixable": finding in fixable} for finding in self.findings],
        }
