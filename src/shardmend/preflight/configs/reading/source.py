"""A file's text, exactly as it was saved, so that a fix can change a few characters and keep the rest."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, Rule, Severity
from shardmend.findings.formatting import format_bytes
from shardmend.storage.local import LocalStorage
from shardmend.storage.text import as_utf8
from shardmend.storage.urls import refuse_url

BOM = "\ufeff"
MAX_CONFIG_BYTES = 256 << 10
"""Real configs are under 10 kB, and their parsers are pure Python."""
_MAX_BYTES = {".py": 2 << 20, ".ipynb": 64 << 20}


class Edit(NamedTuple):
    """Put `text` in place of the characters from `start` up to `end`."""

    start: int
    end: int
    text: str


class Issue(NamedTuple):
    finding: Finding
    source: "SourceFile"
    edits: tuple[Edit, ...] = ()
    """Only where there is one thing that the author can have meant."""


class ParseError(Exception):
    """The file has a syntax error, and nothing more can be said about it."""

    def __init__(self, source: "SourceFile", rule: Rule, line: int, message: str) -> None:
        fix = None
        if fence := re.search("(?m)^\ufeff?```", source.text):
            line, fix = source.line_at(fence.start()), "Delete the lines that begin with ```."
            message = "This line is the fence of a Markdown code block, which was pasted with the config."
        self.issue = source.issue(rule, line, message, fix)


class UnrecognisedFileError(ShardmendError):
    """The file is of no kind that `lint` knows, or past a limit that files of those kinds stay within."""


@dataclass(frozen=True, eq=False)
class SourceFile:
    path: str
    text: str
    """With its byte order mark and line ends. Bytes that are not UTF-8 are kept as surrogates."""
    data: bytes = b""

    @property
    def is_utf16(self) -> bool:
        return b"\0" in self.data

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer(r"\r\n?|\n", self.text))]

    def line_at(self, offset: int) -> int:
        return bisect_right(self.line_starts, offset)

    def issue(
        self,
        rule: Rule,
        line: int | None,
        message: str,
        fix: str | None = None,
        *,
        edits: Iterable[Edit] = (),
        severity: Severity | None = None,
    ) -> Issue:
        return Issue(replace(rule(message, self.path, fix=fix, severity=severity), line=line), self, tuple(edits))

    def encoding_issues(self, rule: Rule) -> list[Issue]:
        """The libraries open their configs as UTF-8."""
        if self.is_utf16:
            message = "The file is UTF-16, and reading it raises UnicodeDecodeError."
            # A fixed file is always written as UTF-8, so an edit that changes nothing is enough.
            return [self.issue(rule, 1, message, "Save it as UTF-8.", edits=[Edit(0, 0, "")])]
        if stray := re.search("[\udc80-\udcff]", self.text):
            message = "This line is not UTF-8, and reading it raises UnicodeDecodeError."
            return [self.issue(rule, self.line_at(stray.start()), message, "Save the file as UTF-8.")]
        return []


def too_complex(path: str, what: str) -> ShardmendError:
    return UnrecognisedFileError(f"{path} is refused: {what}.", "No real config or script needs that.")


def read_source(path: str) -> SourceFile:
    refuse_url(path, "Download the file first.")
    with closing(LocalStorage()) as storage:
        entry = storage.stat(path)
        if entry is None:
            raise ShardmendError(f"{path} does not exist, or is no regular file.")
        if entry.is_folder:
            raise ShardmendError(f"{path} is a folder.", "Name the configs and scripts in it.")
        limit = next((size for suffix, size in _MAX_BYTES.items() if path.endswith(suffix)), MAX_CONFIG_BYTES)
        if entry.size_bytes > limit:
            size = format_bytes(entry.size_bytes)
            raise UnrecognisedFileError(
                f"{path} is {size}, and the limit for its kind of file is {format_bytes(limit)}."
            )
        return decode_source(path, storage.read(path, 0, entry.size_bytes))


def decode_source(path: str, data: bytes) -> SourceFile:
    text = (as_utf8(data) if b"\0" in data else data).decode(errors="surrogateescape")
    if not text.strip(BOM + " \t\r\n"):
        raise UnrecognisedFileError(f"{path} is empty.")
    # Any bytes decode as UTF-16, but not to mostly ASCII.
    odd = re.findall("[^\t-~]" if b"\0" in data else "[\x01-\x08\udc80-\udcff]", text[:4096])
    if "\0" in text or len(odd) > min(len(text), 4096) // 3:
        raise UnrecognisedFileError(f"{path} is binary data, not a config or a script.")
    return SourceFile(path, text, data)
