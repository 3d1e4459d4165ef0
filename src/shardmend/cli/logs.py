import click

from shardmend.cli import render
from shardmend.cli.options import json_option
from shardmend.findings.causes import reading
from shardmend.findings.formatting import format_count, shorten
from shardmend.logs.diagnosis import Diagnosis, cause_id, diagnose
from shardmend.logs.parse.events import Event, Frame, Line
from shardmend.logs.verdict import Verdict, format_ranks

_QUOTE_WIDTH = 220
_MOST_FRAMES = 8


@click.command("logs")
@click.argument("paths", nargs=-1, required=True, metavar="FILE_OR_DIR...")
@json_option
def command(paths: tuple[str, ...], as_json: bool) -> int:
    """Read a run's logs, and name the error that began its failure, the rank and the fix.

    Give all that one run left: its stdout and stderr, packed or not, a folder of them, flight-recorder dumps, a
    trainer_state.json, or a pasted bug report. `-` is stdin.

    \b
    Exit codes:
      0  the run looks healthy
      1  it has a fault, known or unknown
      2  the input is unreadable, empty or no log
    """
    diagnosis = diagnose(paths)
    if as_json:
        render.print_json(diagnosis.to_json())
    else:
        page = render.Page()
        if diagnosis.verdict:
            _print_fault(page, diagnosis, diagnosis.verdict)
        else:
            page.line(f"no fault in {format_count(len(diagnosis.run.files), 'file')}", "none: ", "green")
        page.findings(diagnosis.notes)
        if diagnosis.verdict:
            page.next(*map(str, diagnosis.verdict.actions))
    return int(diagnosis.verdict is not None)


def _print_fault(page: render.Page, diagnosis: Diagnosis, verdict: Verdict) -> None:
    page.line(diagnosis.cause + _place(diagnosis, verdict), "cause: ", "red")
    page.prose(verdict.message, indent=2)
    page.line()
    for line in sorted(verdict.evidence, key=lambda line: line.order):
        page.line(f"  {_quote(line)}")
    if verdict.event and verdict.event.stack:
        _print_frames(page, verdict.event, whole=verdict.rule is reading.UNKNOWN)
    if diagnosis.followers:
        page.line(f"  {format_count(diagnosis.followers, 'other error')} only repeated or followed this.")
    if (fix := verdict.fix or verdict.rule.fix) or verdict.alternatives:
        page.line()
    if fix:
        page.prose(fix, "fix: ")
    for rule, test in verdict.alternatives:
        page.prose(f"{'Something else' if rule is reading.UNKNOWN else cause_id(rule)} fits too. {test}", "or:  ")


def _place(diagnosis: Diagnosis, verdict: Verdict) -> str:
    host = f" ({diagnosis.host})" if diagnosis.host else ""
    others = [rank for rank in diagnosis.same_ranks if rank != diagnosis.rank]
    step = "" if verdict.step is None else f", from step {verdict.step}"
    if diagnosis.rank is None:
        return (f", on {diagnosis.host}" if host else "") + step
    return f", on rank {diagnosis.rank}{host}" + (f", then {format_ranks(others)}" if others else "") + step


def _quote(line: Line) -> str:
    where = f"{line.file}:{line.number}" if line.number else line.file
    return f"{where}: {shorten(' '.join(line.text.split()), _QUOTE_WIDTH)}"


def _print_frames(page: render.Page, error: Event, *, whole: bool) -> None:
    """For a known cause, the script's own innermost frame. For another, the traceback."""
    frames = list(next(link.frames for link in (error.origin, *error.chain) if link.frames))
    own = [
        frame for frame in frames if frame.package is None and "/lib/python" not in frame.file and frame.file[0] != "<"
    ]
    if not whole:
        shown = own[-1:]
    elif len(frames) > _MOST_FRAMES:
        shown = list(dict.fromkeys([*own[-3:], *frames[-5:]]))
        page.line(f"    ({format_count(len(frames) - len(shown), 'frame')} left out)")
    else:
        shown = frames
    for frame in shown:
        page.line(f"    {_frame(frame)}")


def _frame(frame: Frame) -> str:
    file = frame.file.rpartition("-packages/")[2] + ("" if frame.line is None else f":{frame.line}")
    return shorten(f"at {file} in {frame.function}" + (f": {frame.code}" if frame.code else ""), _QUOTE_WIDTH)
