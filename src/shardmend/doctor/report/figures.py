"""What the pictures show, as plain values."""

import math
import os
from itertools import groupby
from typing import NamedTuple

from shardmend.checkpoints.loading.locate import step_order
from shardmend.doctor.causes import step_at
from shardmend.doctor.fallback import step_of
from shardmend.doctor.fitting import usage_of
from shardmend.doctor.story import RunDiagnosis
from shardmend.findings.finding import only_errors
from shardmend.logs import attempts, curves
from shardmend.logs.diagnosis import Diagnosis
from shardmend.logs.parse.events import Event, Kind
from shardmend.logs.parse.exits import signal_name
from shardmend.preflight.memory.estimate import GIB

_MOST_MAPS = 3
_MOST_CELLS = 4096
_MOST_TURNS = 12


class Curve(NamedTuple):
    axis: str
    """What `x` counts."""
    x: list[float]
    loss: list[float]
    """NaN where it is not finite, as `norm` is."""
    norm: list[float | None]
    first_bad: float | None
    checkpoints: list[tuple[int, str]]
    """Each one's step, and `safe`, `damaged`, `late` or `unread`."""


class Cell(NamedTuple):
    file: str
    rank: int | None
    state: str
    """`sound`, `missing`, `damaged`, or `unread` where only its structure was tested."""
    fault: str


class FileMap(NamedTuple):
    path: str
    cells: list[Cell]


class Turn(NamedTuple):
    """Ranks that ended one after the other in the same way."""

    ranks: list[int]
    what: str
    seconds: float | None
    is_cause: bool


class Bar(NamedTuple):
    title: str
    parts_gib: list[tuple[str, float]]
    card_gib: float

    @property
    def total_gib(self) -> float:
        return sum(size for _, size in self.parts_gib)


class Figures(NamedTuple):
    curve: Curve | None
    maps: list[FileMap]
    turns: list[Turn]
    bars: list[Bar]


def figures_of(story: RunDiagnosis) -> Figures:
    maps = [_file_map(story, path) for path in list(story.reports)[:_MOST_MAPS]]
    turns = _turns(story.failure) if story.failure else []
    return Figures(_curve(story), [one for one in maps if one.cells], turns, _bars(story))


def _curve(story: RunDiagnosis) -> Curve | None:
    """The log goes on after the last save, and the Trainer's state has the steps: each adds what the other lacks."""
    log, history = story.evidence.log, story.evidence.history
    logged = curves.loss_curve(attempts.last_attempt(log.run)) if log else []
    kept = [point for point in curves.loss_curve(history.run) if point.step is not None] if history else []
    logged = [point._replace(step=step_at(point, kept)) for point in logged]
    steps = [point.step for point in logged if point.step is not None]
    if len(steps) > len(logged) / 2:  # a progress bar gives no step to the loss that is printed last
        logged = [point for point in logged if point.step is not None]
    has_steps = len(steps) == len(logged) and steps == sorted(steps)
    points = (
        [point for point in kept if not steps or (point.step or 0) < steps[0]] + logged if has_steps else kept or logged
    )
    if len(points) < 2:
        return None
    losses = [math.nan if point.is_invalid else point.loss for point in points]
    norms = [
        point.grad_norm if point.grad_norm is None or math.isfinite(point.grad_norm) else math.nan for point in points
    ]
    if has_steps or kept:
        x = [float(point.step or 0) for point in points]
        return Curve("step", x, losses, norms, story.first_bad_step, _marks(story))
    bad = story.bad_numbers.evidence[0] if story.bad_numbers else None
    first = next((at + 1 for at, point in enumerate(points) if point.line == bad), None)
    return Curve("log entry", [at + 1.0 for at in range(len(points))], losses, norms, first, [])


def _marks(story: RunDiagnosis) -> list[tuple[int, str]]:
    marks = []
    for path in story.evidence.saves.checkpoints[:200]:
        report = story.reports.get(path)
        step = step_of(report) if report else (step_order(os.path.basename(path)) or (0, 0))[1]
        if report is None:
            state = "unread"
        elif story.safe and story.safe.path == report.path:
            state = "safe"
        else:
            state = "damaged" if report.status != "healthy" else "late" if path in story.late else "unread"
        marks += [(step, state)] if step else []
    return marks


def _file_map(story: RunDiagnosis, path: str) -> FileMap:
    report, details = story.reports[path], story.evidence.details_of(path)
    faults = {found.file: found for found in reversed(only_errors(report.findings)) if found.file not in (None, path)}
    ranks = (details.files if details else {}) | {str(file): found.rank for file, found in faults.items()}
    cells = []
    for file, rank in ranks.items():
        fault = faults.get(file)
        bad = fault and ("missing" if fault.id in ("ckpt-missing-shards", "ckpt-unfinished") else "damaged")
        state = bad or ("sound" if report.labels else "unread")
        cells.append(Cell(file.removeprefix(f"{path}/"), rank, state, fault.message if fault else ""))
    cells.sort(key=lambda cell: not cell.fault)
    return FileMap(path, sorted(cells[:_MOST_CELLS], key=lambda cell: (cell.rank or 0, cell.file)))


def _ending(event: Event) -> str:
    if Kind.TIMEOUT in event.kinds:
        return "timed out, waiting for the others"
    if event.name:
        return event.name.rpartition(".")[2] + ", after another rank's end" * (Kind.SECONDARY in event.kinds)
    return f"ended by {signal_name(event.code or 0)}" if (event.code or 0) < 0 else f"exit status {event.code}"


def _turns(failure: Diagnosis) -> list[Turn]:
    """The blamed rank comes first. The others go by their clocks if all have one, and else by their lines."""
    events = [
        event
        for event in attempts.without_survived_errors(attempts.last_attempt(failure.run)).events
        if (event.name or event.code or Kind.TIMEOUT in event.kinds) and not event.is_ignored
    ]
    own = failure.verdict.event if failure.verdict else None
    firsts = {failure.rank: own} if failure.rank is not None and own and own in events else {}
    for event in events:
        if event.line.rank is not None:
            firsts.setdefault(event.line.rank, event)
    times = [event.line.time for event in firsts.values() if event.line.time]
    has_clocks = len(times) == len(firsts)
    ordered = sorted(firsts.items(), key=lambda one: (one[0] != failure.rank, has_clocks and (one[1].line.time or 0)))
    turns = []
    for (what, is_cause), group in groupby(ordered, lambda one: (_ending(one[1]), one[0] == failure.rank)):
        members = list(group)
        seconds = (members[0][1].line.time or 0) - min(times) if has_clocks else None
        turns.append(Turn([rank for rank, _ in members], what, seconds, is_cause))
    return turns[:_MOST_TURNS]


def _bars(story: RunDiagnosis) -> list[Bar]:
    bars, usage, plan = [], usage_of(story), story.plan
    if usage and usage.capacity_gib and usage.allocated_gib is not None:
        held = [("tensors", usage.allocated_gib), ("reserved, unused", usage.unused_gib or 0)]
        held += [("outside torch", max(usage.foreign_share, 0) * usage.capacity_gib), ("free", usage.free_gib or 0)]
        bars.append(
            Bar(
                "What the error reports, with its request",
                [*held, ("asked for", usage.request_gib or 0)],
                usage.capacity_gib,
            )
        )
    if plan is None or usage is None or usage.capacity_gib is None:
        return bars
    for option in [plan.chosen, *plan.remedies[:1]]:
        estimate, asked = option.estimate, plan.chosen.estimate.setup
        parts = [*estimate.peak.parts.items(), ("allowance", sum(estimate.allowance.values()))]
        label = estimate.setup.label_with_changes(asked)
        title = f"Estimate, {'as it ran' if option is plan.chosen else 'as advised'}: {label}"
        bars.append(Bar(title, [(name, size / GIB) for name, size in parts], usage.capacity_gib))
    return bars
