"""Which events still count: those of the last attempt of a restarted job, less the errors that the run outlived."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from shardmend.logs.parse.events import Event, Kind, Line, ParsedRun

_STEPS_THAT_PROVE_LIFE = 3
"""Buffered output lets a step or two appear after the error that ended a run."""
_STEPS_PAST_ANY_BUFFER = 200
_AGENT_FAILED = re.compile(r"(?: (\d{1,20}) \S{1,99}\] )?failed \(exitcode")
_LAUNCHER_ERRORS = ("ChildFailedError", "CalledProcessError", "SignalException")
_ENDINGS = frozenset({Kind.EXCEPTION, Kind.TIMEOUT, Kind.FINISH, Kind.STOP})
_TROUBLE = (Kind.EXCEPTION, Kind.MESSAGE, Kind.NATIVE, Kind.SECONDARY, Kind.TIMEOUT, Kind.STOP, Kind.EXIT)


class Timeline:
    """Where in each file the run was seen to be alive."""

    def __init__(self, run: ParsedRun) -> None:
        self._posts = run.posts
        self._steps: dict[str, list[Line]] = defaultdict(list)
        samples = sorted(run.samples("loss", "progress", "skipped"), key=lambda sample: sample.line.order)
        last: dict[str, object] = {}
        for sample in samples:
            line, mark = sample.line, sample.values.get("loss") if sample.step is None else sample.step
            if last.get(line.file) != mark:
                self._steps[line.file].append(line)
            last[line.file] = mark
        self._finishes = [
            end for end in run.of_kind(Kind.FINISH, Kind.COMPLETION_MESSAGE) if end.line.file not in run.posts
        ]
        self._deaths = [event.line for event in run.of_kind(Kind.EXIT) if event.code]

    def steps_after(self, line: Line, most: int = _STEPS_THAT_PROVE_LIFE) -> list[Line]:
        steps = self._steps[line.file]
        start = bisect_right(steps, line.order, key=lambda step: step.order)
        return steps[start : start + most]

    def went_on_after(self, line: Line) -> bool:
        if len(self.steps_after(line)) == _STEPS_THAT_PROVE_LIFE:
            return True
        elsewhere = (steps[-3].time for file, steps in self._steps.items() if file != line.file and len(steps) > 2)
        return (
            line.time is not None
            and not self._steps[line.file]
            and any((time or 0) > line.time + 600 for time in elsewhere)
        )

    def went_far_after(self, line: Line) -> bool:
        return len(self.steps_after(line, _STEPS_PAST_ANY_BUFFER)) == _STEPS_PAST_ANY_BUFFER

    def outlived(self, event: Event) -> bool:
        line = event.line
        is_fatal = event.is_uncaught or bool(event.code)
        has_stepped = bool(self.steps_after(line))
        is_mere_line = event.is_ignored or event.kinds.isdisjoint({*_ENDINGS, Kind.EXIT})
        for end in [] if self._deaths else self._finishes[-64:]:
            if line.rank is not None and end.line.rank not in (None, line.rank):
                continue
            if end.line.file != line.file:
                if Kind.FINISH in end.kinds and not is_fatal and event.kinds.isdisjoint((Kind.STOP, Kind.TIMEOUT)):
                    return True
            elif end.line.order > line.order and (
                has_stepped or is_mere_line or (Kind.FINISH in end.kinds and not is_fatal)
            ):
                return True
        if event.is_uncaught:  # perhaps that of a helper process
            return self.went_far_after(line)
        return not is_fatal and self.went_on_after(line)


def _is_death(event: Event) -> bool:
    return bool(event.code) or Kind.STOP in event.kinds or event.is_uncaught


def _restarts(events: list[Event], timeline: Timeline) -> list[int]:
    """The orders in one file after which a new attempt begins."""
    found: list[int] = []
    death: Event | None = None
    agents: dict[tuple[str, str], int] = {}
    for event in events:
        line = event.line
        steps = timeline.steps_after(death.line) if death else []
        if death and _is_final(death, steps) and steps[-1].order < line.order:
            found.append(death.line.order)
            death, agents = None, {}
        if event.code and (match := _AGENT_FAILED.search(line.text)):
            # torchrun restarts its workers without a word, unless it logs at INFO.
            found += [agents[key]] if (key := (line.stream, match[1])) in agents else []
            agents[key] = line.order
        if _is_death(event):
            death = event
        elif death and _begins_anew(event, death, timeline):
            found.append(line.order - 1)
            death, agents = None, {}
    if death and _is_final(death, timeline.steps_after(death.line)):
        found.append(death.line.order)
    return sorted(found)


def _is_final(death: Event, steps: list[Line]) -> bool:
    """Steps after a launcher's or scheduler's last word are those of a new attempt."""
    is_launchers = Kind.EXCEPTION not in death.kinds or death.name.endswith(_LAUNCHER_ERRORS)
    return is_launchers and len(steps) == _STEPS_THAT_PROVE_LIFE


def _begins_anew(event: Event, death: Event, timeline: Timeline) -> bool:
    if Kind.RESTART in event.kinds:
        return True
    if Kind.START in event.kinds and event.line.stream == death.line.stream:
        return True
    return Kind.RESUME in event.kinds and timeline.went_on_after(event.line)


def _has_own_story(events: list[Event], start: int, timeline: Timeline) -> bool:
    """An attempt in which nothing happened, or only echoes, is the teardown of the one before."""
    later = [event for event in events if event.line.order > start]
    own = [event for event in later if Kind.SECONDARY not in event.kinds]
    if any(event.kinds & _ENDINGS or (event.code or 0) in (-7, -9, -11) for event in own):
        return True
    begin = events[0].line._replace(order=start)
    steps = timeline.steps_after(begin)
    if not steps or any(event.code or event.name for event in later):
        return timeline.went_far_after(begin)
    # Steps that all come after a failure, with no word of a new start, may be stdout pasted below stderr.
    is_announced = any(
        event.kinds & {Kind.START, Kind.RESTART, Kind.RESUME, Kind.COMPLETION_MESSAGE} for event in later
    )
    return is_announced or timeline.steps_after(begin._replace(order=-1))[0] != steps[0]


def last_attempt(run: ParsedRun) -> ParsedRun:
    timeline = Timeline(run)
    by_file: dict[str, list[Event]] = defaultdict(list)
    for event in run.events:
        by_file[event.line.file].append(event)
    starts = {
        file: next(
            (at for at in reversed(_restarts(events, timeline)[-50:]) if _has_own_story(events, at, timeline)), -1
        )
        for file, events in by_file.items()
        if file not in run.posts
    }
    return run.only(lambda line: line.order > starts.get(line.file, -1))


def openings(run: ParsedRun) -> Iterator[ParsedRun]:
    """A post up to its first reply, then up to its second, and so on: replies quote the errors of other runs."""
    for reply in run.replies:
        if reply.file in run.posts:
            yield _before(run, reply)


def _before(run: ParsedRun, reply: Line) -> ParsedRun:
    return run.only(lambda line: line.file != reply.file or line.order < reply.order)


def without_survived_errors(run: ParsedRun) -> ParsedRun:
    timeline = Timeline(run)
    kept = [event for event in run.events if event.kinds.isdisjoint(_TROUBLE) or not timeline.outlived(event)]
    return replace(run, events=kept)
