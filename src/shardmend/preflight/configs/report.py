"""The options and the result of `lint`."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.frameworks.releases import format_version
from shardmend.preflight.configs.deepspeed.job import Integration, Release
from shardmend.preflight.configs.reading.source import Issue


@dataclass(frozen=True)
class LintOptions:
    """What the caller knows about the job."""

    trainer: Literal["hf", "none"] | None = None
    """Whether the Trainer reads the config. If None, that is inferred from the files and from the use of "auto"."""
    world_size: int | None = None
    release: Release = field(default_factory=Release.installed)
    skip_unknown: bool = False
    """Whether to skip files of unknown kinds and check the others independently, because they are not one job."""


class ResolvedConfig(NamedTuple):
    """The settings that one config resolves to, described for people."""

    file: str
    settings: dict[str, str]
    integration: Integration | None = None
    """How the config reaches DeepSpeed, or None if it is not a DeepSpeed config."""
    assumed: bool = False
    """Whether `integration` is a guess, because no option or file says whether the Trainer is used."""
    zero_stage: int | None = None
    uses_fsdp: bool = False


class LintReport(NamedTuple):
    """The result of `lint`. `files` includes the configs that the given files link to."""

    files: tuple[str, ...]
    release: Release
    issues: tuple[Issue, ...]
    resolved: tuple[ResolvedConfig, ...]

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Return the findings, most severe first."""
        return sort_by_severity(issue.finding for issue in self.issues)

    def to_json(self) -> dict[str, object]:
        """Return the fields of `lint --json`."""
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
