"""`lint --fix`: apply the safe edits in memory until none is left, then replace each file whole or not at all."""

import contextlib
import difflib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardmend.findings import configs as rules
from shardmend.findings.errors import ShardmendError
from shardmend.preflight.configs.lint import lint
from shardmend.preflight.configs.reading.source import Edit, SourceFile, decode_source, read_source
from shardmend.preflight.configs.report import LintOptions, LintReport

_MAX_ROUNDS = 100
"""A strict parser shows one missing comma at a time."""


class Change(NamedTuple):
    before: SourceFile
    after: SourceFile

    def diff(self) -> Iterator[str]:
        old, new = self.before.text.splitlines(), self.after.text.splitlines()
        if self.before.is_utf16:
            yield f"{self.before.path}: UTF-16 becomes UTF-8"
        yield from difflib.unified_diff(old, new, self.before.path, self.after.path, n=1, lineterm="")

    def save(self) -> None:
        """Through a link, with the file's permissions, and only if nobody else has changed it meanwhile."""
        path, real = self.before.path, os.path.realpath(self.before.path)
        if not os.access(real, os.W_OK):
            raise ShardmendError(f"Cannot write {path}: it is read-only.")
        try:
            with _beside(real) as partial:
                with open(partial, "wb") as file:
                    file.write(self.after.data)
                    file.flush()
                    os.fsync(file.fileno())
                _copy_access(real, partial)
                if read_source(path).data != self.before.data:
                    raise ShardmendError(f"{path} changed while it was being fixed, and is left alone.")
                os.replace(partial, real)
        except OSError as error:
            raise ShardmendError(f"Cannot write {path}: {error.strerror}. It is unchanged.") from None


def _copy_access(real: str, partial: str) -> None:
    status = os.stat(real)
    for owner in (-1, status.st_uid):  # a member may keep the group, and only root the owner
        with contextlib.suppress(OSError):
            os.chown(partial, owner, status.st_gid)
    shutil.copystat(real, partial)  # with the extended attributes, which hold the ACL
    os.utime(partial)


@contextlib.contextmanager
def _beside(path: str) -> Iterator[str]:
    descriptor, partial = tempfile.mkstemp(prefix=".shardmend-partial-", dir=os.path.dirname(path))
    os.close(descriptor)
    try:
        yield partial
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def edited(source: SourceFile, edits: Iterable[Edit]) -> SourceFile:
    """An edit that overlaps another waits for the next round."""
    text, limit = source.text, len(source.text)
    for edit in sorted(set(edits), reverse=True):
        if edit.end <= limit:
            text, limit = text[: edit.start] + edit.text + text[edit.end :], edit.start
    return decode_source(source.path, text.encode(errors="surrogateescape"))


def _unparsable(report: LintReport) -> set[str]:
    ids = (rules.JSON_SYNTAX.id, rules.YAML_SYNTAX.id)
    return {issue.source.path for issue in report.issues if issue.finding.id in ids}


def plan_fixes(paths: Sequence[str], options: LintOptions) -> tuple[list[Change], LintReport]:
    """The changes to the files that were named, and what is left to find after them. Nothing is written."""
    named = {os.path.realpath(path) for path in paths if "\0" not in path}
    changes: dict[str, Change] = {}
    report = lint(paths, options)
    for _ in range(_MAX_ROUNDS):
        fixable = [issue for issue in report.issues if issue.edits and os.path.realpath(issue.source.path) in named]
        if not fixable:
            break
        for source in {issue.source.path: issue.source for issue in fixable}.values():
            edits = [edit for issue in fixable if issue.source is source for edit in issue.edits]
            before = changes[source.path].before if source.path in changes else source
            changes[source.path] = Change(before, edited(source, edits))
        earlier, report = report, lint(paths, options, [change.after for change in changes.values()])
        if broken := (_unparsable(report) - _unparsable(earlier)) & changes.keys():
            raise ShardmendError(f"A fix would make {min(broken)} unreadable. No file is changed.", "Edit it by hand.")
    return list(changes.values()), report
