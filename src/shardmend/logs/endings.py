"""Runs that end with one line of failure, and with no traceback or exit code: a script that catches its own error."""

import re

from shardmend.findings.causes import reading
from shardmend.logs import curves
from shardmend.logs.parse.events import Kind, Line, ParsedRun
from shardmend.logs.signs.paraphrases import paraphrased
from shardmend.logs.verdict import Verdict
from shardmend.logs.wording import says

_GAVE_UP = re.compile(
    r"(?<![\w/.-])(?:ERROR|FATAL|CRITICAL)(?![\w=])|^\W{0,4}Error(?::| \w{1,20}ing\b| in | occurred)"
    r"|(?i:\bfatal error|\bpanicked|\baborting\b|\bbad termination|\bkilling (?:sub)?process"
    r"|\bnode failure|\bwith errors\b"
    r"|\bout of memory\b.{0,60}\bexiting|\*\*\* .{0,99}\bError \d|\.\.\. \(failed \d"
    r"|\b(?:training|run|job|worker|(?:sub)?process|kernel|rank|container)\b[\w ()]{0,24} "
    r"(?:failed|aborted|crashed|killed|died)\b(?! ?[:=] ?\d))"
)
_GOES_ON = ("warn", "retry", "skip", "ignor", "continu", "falling back", "fallback", " if ", "asyncio")
_STOPS = ("stop", "abort", "exit", "terminat")
_LAST_LINES = 5
"""Of a file without steps. What comes before them was followed by other work."""


def last_words(run: ParsedRun) -> Verdict | None:
    steps = {sample.line.file: sample.line for sample in run.samples("loss")}

    def is_last(line: Line) -> bool:
        if line.file in steps:
            return line.order >= steps[line.file].order
        return run.ends[line.file].number - line.number < _LAST_LINES

    finishes = (end.line for end in run.of_kind(Kind.FINISH, Kind.COMPLETION_MESSAGE))
    if run.has_full_bar or any(line.file not in steps or is_last(line) for line in finishes):
        return None
    for event in run.of_kind(Kind.ALARM, Kind.NON_FINITE):
        line = event.line
        if not is_last(line) or says(line.text, *_GOES_ON):
            continue
        if Kind.NON_FINITE in event.kinds and (says(line.text, *_STOPS) or _GAVE_UP.search(line.text)):
            return curves.last_step_failed(run, event)
        if _GAVE_UP.search(line.text):
            message = "The log ends with words of failure, and with no error that is known."
            return paraphrased(event, run) or Verdict(reading.UNKNOWN, message, (line,), event)
    return None
