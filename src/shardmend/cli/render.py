"""Everything that is printed. Each line passes through `printable`, so no file can write to the terminal."""

import contextlib
import json
import os
import sys
import textwrap
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_count, format_names, printable

if TYPE_CHECKING:
    from shardmend.checkpoints.recovery.verdict import CheckReport

SCHEMA = 1
_SHOWN_OF_A_KIND = 3
_PROSE_WIDTH = 104
_PROGRESS_DELAY_SECONDS = 0.25
"""Work that is done sooner shows no progress bar."""
_COLOURS = {
    "error": "red",
    "warning": "yellow",
    "note": None,
    "healthy": "green",
    "recoverable": "yellow",
    "lost": "red",
}
_LABELS = {
    "verified": "verified by checksum",
    "unchecked": "unchecked (no checksum)",
    "reduced": "only at lower precision",
    "filled": "filled in",
    "lost": "lost",
}


def print_json(fields: Mapping[str, object]) -> None:
    click.echo(json.dumps({"schema": SCHEMA, **fields}, indent=2))


class Page:
    """Lines for people, on stdout or stderr."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._stderr = stderr
        self._encoding = (sys.stderr if stderr else sys.stdout).encoding or "utf-8"

    def line(self, text: str = "", lead: str = "", colour: str | None = None) -> None:
        safe = printable(text).encode(self._encoding, "backslashreplace").decode(self._encoding)
        click.echo((click.style(lead, fg=colour, bold=True) if lead else "") + safe, err=self._stderr)

    def row(self, name: str, text: str) -> None:
        self.line(f"  {name:<10} {text}")

    def prose(self, text: str, lead: str = "", indent: int = 0) -> None:
        """A paragraph. Its further rows stand under its first word."""
        margin = " " * (indent + len(lead))
        rows = textwrap.wrap(text, _PROSE_WIDTH - len(margin), break_long_words=False, break_on_hyphens=False)
        for index, row in enumerate(rows):
            self.line(*((row, " " * indent + lead) if lead and not index else (margin + row,)))

    def findings(self, findings: Iterable[Finding], root: str = "", *, overcome: bool = False) -> None:
        """A few of each kind, with each fix once. Files are named from `root`. `overcome` errors need no fix."""
        kinds: dict[tuple[str, str], list[Finding]] = defaultdict(list)
        for finding in findings:
            kinds[finding.severity, finding.id].append(finding)
        if kinds:
            self.line()
        for (severity, rule), found in kinds.items():
            most = _SHOWN_OF_A_KIND + 2 * (severity == "note")
            is_past = overcome and severity == "error"
            for finding in found[:most]:
                lead = "damage: " if is_past else "accepted: " if finding.accepted else f"{severity}: "
                file = (finding.file or root).removeprefix(root and f"{root}/")
                where = "" if file == root else f"{file}: "
                self.line(f"{where}{finding.message} [{rule}]", lead, _COLOURS[severity])
            if len(found) > most:
                self.line(f"  ... and {len(found) - most:,} more like these. --json lists all.")
            for fix in dict.fromkeys(finding.fix for finding in found[:most]):
                if fix and not is_past:
                    self.line(f"  fix: {fix.rstrip()}")

    def next(self, *commands: str) -> None:
        for index, command in enumerate(commands):
            if not index:
                self.line()
            self.line(command, "Or:   " if index else "Next: ")

    def report(self, report: "CheckReport") -> None:
        self.line(f"{report.path} ({origin(report)})", f"{report.status}: ", _COLOURS[report.status])
        if report.labels:
            self.row("weights", labels(report.labels))
        if report.status != "lost" and report.complete is None:
            self.row("complete", "not tested: no known architecture or --base lists the model's tensors")
        elif report.status != "lost" and not report.complete:
            self.row("complete", "no: it was saved without its frozen weights")
        if report.status == "lost":
            self.lost(report.lost, complete=report.lost_complete)
            if report.lost:
                self.row(
                    "", "`repair` can fill them from an older checkpoint (--fill-from) or the base model (--base)."
                )

    def lost(self, names: tuple[str, ...], *, complete: bool) -> None:
        rest = "" if complete else ", and others that cannot be named"
        self.row("lost", format_names(names) + rest if names else "weights that cannot be named")


def origin(checkpoint: Any) -> str:
    """The layout, ranks and step of anything that has them."""
    ranks = [format_count(checkpoint.world_size, "rank")] if checkpoint.world_size else []
    return ", ".join([checkpoint.layout, *ranks, *([] if checkpoint.step is None else [f"step {checkpoint.step}"])])


def labels(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[label]:,} {words}" for label, words in _LABELS.items() if label in counts)


def types(counts: Mapping[str, int]) -> str:
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    return ", ".join(name if len(ranked) == 1 else f"{count:,} {name}" for name, count in ranked)


def print_failure(error: Exception, *, as_json: bool) -> int:
    if not isinstance(error, ShardmendError):
        if os.environ.get("SHARDMEND_DEBUG"):
            raise error
        error = ShardmendError(
            f"shardmend failed with {type(error).__name__}: {error}. The input is unchanged.",
            "This is a bug. Run it again with SHARDMEND_DEBUG=1, and report the traceback.",
        )
    page = Page(stderr=True)
    # Only a `DamagedCheckpointError` has one. Importing that class would make every command wait for NumPy.
    report: CheckReport | None = getattr(error, "report", None)
    if report:
        page.line("the checkpoint is damaged, and nothing was written.", "refused: ", "red")
        page.report(report)
        page.findings(report.findings, report.path)
        page.next(*report.commands)
    else:
        page.line(str(error), "error: ", "red")
        if error.fix:
            page.line(f"  fix: {error.fix}")
    if as_json:
        details = report.to_json() if report else {}
        findings = [finding.to_json() for finding in error.findings]
        print_json({"error": str(error), "fix": error.fix, **details, "findings": findings})
    return error.exit_code


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback that draws a progress bar, or None if stderr is not a terminal. The bar is erased at the end."""
    if not sys.stderr.isatty():
        yield None
        return
    show_after = time.monotonic() + _PROGRESS_DELAY_SECONDS
    bar = None

    def update(done_bytes: int, total_bytes: int) -> None:
        nonlocal bar
        if time.monotonic() < show_after:  # a short command does not even import tqdm
            return
        if bar is not None and done_bytes < bar.n:  # a second pass over the data has begun
            bar.close()
            bar = None
        if bar is None:
            bar = _new_bar(description, done_bytes, total_bytes)
        bar.total = total_bytes
        bar.update(done_bytes - bar.n)

    try:
        yield update
    finally:
        if bar is not None:
            bar.close()


def _new_bar(description: str, done_bytes: int, total_bytes: int) -> Any:
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which multiprocessing may warn about at exit
    return tqdm(
        desc=description, initial=done_bytes, total=total_bytes, unit="B", unit_scale=True, miniters=1, leave=False
    )
