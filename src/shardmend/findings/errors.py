"""The closed set of errors. Anything else that escapes is a bug."""

from collections.abc import Iterable

from shardmend.findings.finding import Finding


class ShardmendError(Exception):
    """A refusal, in words for the user. `exit_code` is what the command line exits with."""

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
    """Nothing is known of the checkpoint's health: a file may not be read, or its layout is not understood."""


def unsupported_layout_error(path: str, layout: str, fix: str | None = None) -> ShardmendError:
    return UnreadableError(f"{path} is {layout}, which shardmend does not read yet.", fix)


def over_limit_error(path: str, what: str) -> ShardmendError:
    return ShardmendError(
        f"{path} is refused: {what}.", "No real checkpoint needs that. Treat the file as damaged or hostile."
    )
