"""Detects runs that clearly failed, although the log has no first error: only exit codes or a last complaint."""

import re

from shardmend.findings.causes import reading
from shardmend.logs.attempts import RunViews, Timeline
from shardmend.logs.detect import loss, signatures
from shardmend.logs.parse.events import Kind, Line, ParsedRun
from shardmend.logs.parse.patterns import matches
from shardmend.logs.ranking import Candidates, Tier
from shardmend.logs.verdict import Verdict

_FAILURE = re.compile(
    r"(?<![\w/.-])(?:ERROR|FATAL|CRITICAL)(?![\w=])|^\W{0,4}Error(?::| \w{1,20}ing\b| in | occurred)"
    r"|(?i:\bfatal error|\bpanicked|\baborting\b|\bbad termination|\bkilling (?:sub)?process"
    r"|\bnode failure|\bwith errors\b"
    r"|\bout of memory\b.{0,60}\bexiting|\*\*\* .{0,99}\bError \d|\.\.\. \(failed \d"
    r"|\b(?:training|run|job|worker|(?:sub)?process|kernel|rank|container)\b[\w ()]{0,24} "
    r"(?:failed|aborted|crashed|killed|died)\b(?! ?[:=] ?\d))"
)
_CONTINUES = ("warn", "retry", "skip", "ignor", "continu", "falling back", "fallback", " if ", "asyncio")
_STOPS = ("stop", "abort", "exit", "terminat")
_LAST_LINE_COUNT = 5
"""In a file without steps, anything before this many lines from the end was followed by other work."""


def detect(views: RunViews) -> Candidates:
    """Propose a failure that only exit codes and secondary errors show, or only the last lines."""
    last_lines = _failure_in_last_lines(views.unrecovered)
    return {Tier.UNEXPLAINED_FAILURE: _unexplained_failure(views), Tier.FAILURE_IN_LAST_LINES: last_lines}


def _unexplained_failure(views: RunViews) -> Verdict | None:
    run, attempt = views.unrecovered, views.last_attempt
    errors = [event for event in run.of_kind(Kind.SECONDARY, Kind.NATIVE_ERROR) if not event.is_warning]
    if native := next((event for event in errors if Kind.SECONDARY not in event.kinds), None):
        return signatures.unknown_error(native)
    if not (run.failed_exits or errors):
        return None
    # A process did fail, so the steps that seemed to follow its error were only buffered output.
    survived = [error for error in attempt.of_kind(Kind.EXCEPTION) if error.is_primary and not error.is_ignored]
    if run.failed_exits and survived and not Timeline(attempt).continued_long_after(survived[-1].line):
        return signatures.recognize(survived[-1:], attempt, allow_vague=True) or signatures.unknown_error(survived[-1])
    return Verdict(
        reading.UNKNOWN,
        "The run failed, but the first error is not in these logs. They hold only what followed it.",
        tuple(event.line for event in [*run.failed_exits[:1], *errors[:1]]),
        fix="Add the stderr of every node. With torchrun, `--tee 3 --log-dir DIR` keeps each rank's output.",
    )


def _failure_in_last_lines(run: ParsedRun) -> Verdict | None:
    """Find the complaint of a script that caught its own error, and so left no traceback or exit code."""
    last_steps = {sample.line.file: sample.line for sample in run.samples("loss")}

    def is_at_end(line: Line) -> bool:
        if line.file in last_steps:
            return line.order >= last_steps[line.file].order
        end = run.last_line_by_file.get(line.file)
        return end is not None and end.number - line.number < _LAST_LINE_COUNT

    if run.has_full_progress_bar or any(end.line.file not in last_steps or is_at_end(end.line) for end in run.finishes):
        return None
    for event in run.of_kind(Kind.FAILURE_WORD, Kind.NON_FINITE):
        line = event.line
        if not is_at_end(line) or matches(line.text, *_CONTINUES):
            continue
        is_failure = _FAILURE.search(line.text)
        if Kind.NON_FINITE in event.kinds and (is_failure or matches(line.text, *_STOPS)):
            return loss.stopped_at_nan(run, event)
        if is_failure:
            message = "The log ends with a message of failure, whose cause is not a known one."
            return signatures.paraphrase(event, run) or Verdict(reading.UNKNOWN, message, (line,), event)
    return None
