"""What one pasted error shows by itself, without the log around it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from shardmend.findings.causes import reading
from shardmend.findings.finding import Rule
from shardmend.logs import attempts
from shardmend.logs.judge import judge
from shardmend.logs.parse.events import Event, Frame, Kind, Line, ParsedRun
from shardmend.logs.parse.sources import Source
from shardmend.logs.reader import Reader
from shardmend.logs.signs.table import signs_worded, verdict_of
from shardmend.logs.verdict import Verdict
from shardmend.logs.wording import says

_CONTEXT_LINES = 5
"""With this many, a text that looks like a log is judged only as one."""


class Reading(NamedTuple):
    rule: Rule
    """With the explanation and the fix that were worked out for this text."""
    condition: str | None = None
    """What would have to be so, or would tell."""


class Pasted(NamedTuple):
    readings: tuple[Reading, ...]
    """The likeliest first."""
    is_echo: bool
    """Whether it is what a process prints because another has failed."""
    first_error: str | None = None
    """Of a log or a traceback with no known cause, the one line that counts. Empty if it shows no fault."""

    @property
    def is_certain(self) -> bool:
        return len(self.readings) == 1 and self.readings[0].condition is None


def read_pasted(text: str) -> Pasted:
    run = Reader([Source("the text", True, text.encode("utf-8", "replace"))], []).read()
    attempt = attempts.last_attempt(run)
    verdict = judge(run, attempt, attempts.without_survived_errors(attempt)) if run.files else None
    if verdict and verdict.rule is not reading.UNKNOWN:
        others = (Reading(rule, test) for rule, test in verdict.alternatives if rule is not reading.UNKNOWN)
        doubt = next((test for rule, test in verdict.alternatives if rule is reading.UNKNOWN), None)
        return Pasted((Reading(_worked_out(verdict), doubt), *others), is_echo=False)
    is_long = text.count("\n") >= _CONTEXT_LINES
    if run.files and (is_long or any(event.frames for event in run.events)):
        first = verdict.evidence[0] if verdict else None
        events = [event for event in run.events if event.line == first]
        return Pasted((), _is_echo(events), first.text if first else "")
    readings = {found.rule.id: found for found in _out_of_context(text, run)}
    return Pasted(tuple(readings.values()), _is_echo(run.events))


def _is_echo(events: Iterable[Event]) -> bool:
    return any((event.code or 0) > 0 or Kind.SECONDARY in event.kinds for event in events)


def _worked_out(verdict: Verdict) -> Rule:
    rule = verdict.rule
    return rule._replace(explanation=verdict.message or rule.explanation, fix=verdict.fix or rule.fix)


def _out_of_context(text: str, run: ParsedRun) -> Iterator[Reading]:
    """The signs that, in a log, would also need a frame or a later error. An exception's bare type is no evidence."""
    event = Event(Line("", 1, 0, text), frozenset())
    event = replace(run.events[0], line=event.line) if run.events else event
    for sign in signs_worded(text):
        is_telling = says(text, *(wording for wording in sign.wordings if not wording.isalpha()))
        frames = tuple(Frame(f"site-packages/{place}", None, "") for place in sign.places[:1])
        if is_telling and (verdict := verdict_of(sign, replace(event, frames=frames), run)):
            condition = None
            if sign.places:
                condition = f"Only if the traceback passes through {' or '.join(sign.places[:3])}"
            elif sign.explains:
                condition = f"Healthy runs print this too. It counts only before an error such as `{sign.explains[0]}`."
            yield Reading(_worked_out(verdict), condition)
