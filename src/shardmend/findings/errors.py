"""The errors that shardmend raises. Any other exception that reaches the user is a bug."""

from collections.abc import Iterable

from shardmend.findings.finding import Finding


class ShardmendError(Exception):
    """An error with a message for the user, an optional fix, and the exit code for the command line."""

    def __init__(
        self, message: str, fix: str | None = None, *, exit_code: int = 2, findings: Iterable[Finding] = ()
    ) -> None:
        super().__init__(message)
        self.fix = fix
        self.exit_code = exit_code
        self.findings = tuple(findings)


class DamagedFileError(ShardmendError):
    """One file is damaged. Readers catch this, keep the finding and go on with the other files."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.file}: {finding.message}", finding.fix, findings=[finding])
        self.finding = finding


class UnreadableError(ShardmendError):
    """A file cannot be read or its layout is not understood, so the checkpoint's health is unknown."""


def unsupported_layout_error(path: str, layout: str, fix: str | None = None) -> ShardmendError:
    """Return the error for a layout that has no reader. `layout` is a noun phrase, such as "a plain pickle"."""
    return UnreadableError(f"{path} is {layout}, which shardmend does not read yet.", fix)


def over_limit_error(path: str, reason: str) -> ShardmendError:
    """Return the error for a file that exceeds a safety limit. `reason` is a clause that names the limit."""
    return ShardmendError(
        f"{path} is refused: {reason}.",
        "No real checkpoint exceeds this limit. Treat the file as damaged or malicious.",
    )
