"""Raises the errors of a training loop, and logs its other findings."""

import logging
from collections.abc import Iterable

from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import printable

_LOG = logging.getLogger("shardmend")
_MAX_SHOWN = 4


def _line(finding: Finding) -> str:
    where = f"{finding.file}: " if finding.file else ""
    return printable(f"{where}{finding.message} [{finding.id}]")


class TrainingFault(ShardmendError):
    """Raised when continuing would waste the run. `findings` says why."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        findings = tuple(findings)
        fixes = [
            f"  fix: {printable(fix)}" for fix in dict.fromkeys(finding.fix for finding in findings[:_MAX_SHOWN]) if fix
        ]
        super().__init__(
            "\n".join([*map(_line, findings[:_MAX_SHOWN]), *fixes]), findings[0].fix, exit_code=1, findings=findings
        )

    def __reduce__(self) -> tuple[object, ...]:
        return TrainingFault, (self.findings,)


def log(findings: Iterable[Finding]) -> None:
    """Write findings to the logger `shardmend`."""
    for finding in findings:
        level = logging.INFO if finding.severity == "note" else logging.WARNING
        _LOG.log(level, "shardmend: %s", _line(finding) + (f" {printable(finding.fix)}" if finding.fix else ""))
