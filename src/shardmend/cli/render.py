"""Prints text, JSON, errors and the progress bar. Text is escaped, so that no file can control the terminal."""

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
from shardmend.findings.runs import REJECTIONS

if TYPE_CHECKING:
    from shardmend.checkpoints.recovery.verdict import CheckReport

JSON_SCHEMA = 1
_MAX_FINDINGS_PER_ID = {"error": 3, "warning": 3, "note": 5}
_PROSE_WIDTH = 104
_PROGRESS_DELAY_SECONDS = 0.25
_SEVERITY_COLOURS = {"error": "red", "warning": "yellow", "note": None}
_STATUS_COLOURS = {"healthy": "green", "recoverable": "yellow", "lost": "red"}
_LABEL_DESCRIPTIONS = {
    "verified": "verified by checksum",
    "unchecked": "unchecked (no checksum)",
    "reduced": "only at lower precision",
    "filled": "filled in",
    "lost": "lost",
}


def print_json(fields: Mapping[str, object]) -> None:
    """Print a command's result as one JSON object."""
    click.echo(json.dumps({"schema": JSON_SCHEMA, **fields}, indent=2))


class Page:
    """Prints text for people to read, on stdout or stderr."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._stderr = stderr
        self._encoding = (sys.stderr if stderr else sys.stdout).encoding or "utf-8"

    def line(self, text: str = "", lead: str = "", colour: str | None = None) -> None:
        """Print one line. `lead` is a bold prefix, such as "error: ". It is not escaped."""
        escaped = printable(text).encode(self._encoding, "backslashreplace").decode(self._encoding)
        prefix = click.style(lead, fg=colour, bold=True) if lead else ""
        click.echo(prefix + escaped, err=self._stderr)

    def row(self, name: str, text: str) -> None:
        """Print one row of the two-column table below a verdict."""
        self.line(f"  {name:<10} {text}")

    def prose(self, text: str, lead: str = "", indent: int = 0) -> None:
        """Print a wrapped paragraph, with every line aligned after `lead`."""
        margin = " " * (indent + len(lead))
        lines = textwrap.wrap(text, _PROSE_WIDTH - len(margin), break_long_words=False, break_on_hyphens=False)
        if lead and lines:
            self.line(lines.pop(0), " " * indent + lead)
        for line in lines:
            self.line(margin + line)

    def findings(self, findings: Iterable[Finding], root: str = "", *, repaired: bool = False) -> None:
        """Print the first few findings of each id, and each fix once. File names are relative to `root`.

        With `repaired`, errors are shown as damage that the output does not have, without a fix. The reasons for
        passing over a run's newer checkpoints go to stderr.
        """
        groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
        for finding in findings:
            groups[finding.severity, finding.id].append(finding)
        if groups:
            self.line()
        for (severity, finding_id), group in groups.items():
            page = Page(stderr=True) if finding_id in REJECTIONS else self
            shown = group[: _MAX_FINDINGS_PER_ID[severity]]
            is_repaired = repaired and severity == "error"
            for finding in shown:
                kind = "accepted" if finding.accepted else severity
                lead = "damage: " if is_repaired else f"{kind}: "
                page.line(_format_finding(finding, root), lead, _SEVERITY_COLOURS[severity])
            if len(group) > len(shown):
                page.line(f"  ... and {len(group) - len(shown):,} more like these. Add --json to list them all.")
            for fix in dict.fromkeys(finding.fix for finding in shown):
                if fix and not is_repaired:
                    page.line(f"  fix: {fix.rstrip()}")

    def next(self, *commands: str) -> None:
        """Print the command to run next, followed by its alternatives."""
        if commands:
            self.line()
            self.line(commands[0], "Next: ")
        for command in commands[1:]:
            self.line(command, "Or:   ")

    def verdict(self, report: "CheckReport") -> None:
        """Print a checkpoint's status and the state of its weights."""
        self.line(f"{report.path} ({format_origin(report)})", f"{report.status}: ", _STATUS_COLOURS[report.status])
        if report.labels:
            self.row("weights", format_labels(report.labels))
        if report.status == "lost":
            self.lost_weights(report.lost, all_named=report.lost_complete)
            if report.lost and report.can_fill:
                self.row(
                    "", "`repair` can take them from an older checkpoint (--fill-from) or the base model (--base)."
                )
        elif report.complete is None:
            self.row("complete", "not tested: the model's tensors are known neither from a config nor from --base")
        elif not report.complete:
            self.row("complete", "no: the checkpoint was saved without its frozen weights")

    def lost_weights(self, names: tuple[str, ...], *, all_named: bool) -> None:
        """Print the row that lists the lost weights."""
        if not names:
            self.row("lost", "weights whose names are unknown")
        elif all_named:
            self.row("lost", format_names(names))
        else:
            self.row("lost", f"{format_names(names)}, and others whose names are unknown")


def _format_finding(finding: Finding, root: str) -> str:
    text = f"{finding.message} [{finding.id}]"
    if not finding.file or finding.file == root:
        return text
    file = finding.file.removeprefix(f"{root}/") if root else finding.file
    return f"{file}: {text}"


def format_origin(result: Any) -> str:
    """Return the `layout`, `world_size` and `step` of a result, as in "DeepSpeed ZeRO-2, 3 ranks, step 8"."""
    parts = [result.layout]
    if result.world_size:
        parts.append(format_count(result.world_size, "rank"))
    if result.step is not None:
        parts.append(f"step {result.step}")
    return ", ".join(parts)


def format_labels(counts: Mapping[str, int]) -> str:
    """Return the number of tensors with each label, as in "20 verified by checksum, 1 lost"."""
    return ", ".join(f"{counts[label]:,} {text}" for label, text in _LABEL_DESCRIPTIONS.items() if label in counts)


def format_dtypes(counts: Mapping[str, int]) -> str:
    """Return the dtype of the tensors or, if they have several, the number of tensors with each."""
    if len(counts) == 1:
        return next(iter(counts))
    return ", ".join(f"{counts[name]:,} {name}" for name in sorted(counts, key=lambda name: -counts[name]))


def print_failure(error: Exception, *, as_json: bool) -> int:
    """Print the error that ended a command, and return the exit code."""
    if not isinstance(error, ShardmendError):
        if os.environ.get("SHARDMEND_DEBUG"):
            raise error
        error = ShardmendError(
            f"shardmend failed with {type(error).__name__}: {error}. The input is unchanged.",
            "This is a bug. Run the command again with SHARDMEND_DEBUG=1, and report the traceback.",
        )
    page = Page(stderr=True)
    # Only a `DamagedCheckpointError` has a report. Importing that class would make every command wait for NumPy.
    report: CheckReport | None = getattr(error, "report", None)
    if report:
        page.line("the checkpoint is damaged, and nothing was written.", "refused: ", "red")
        page.verdict(report)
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
