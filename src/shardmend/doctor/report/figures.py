"""Computes the data for the HTML report's charts. The records are named tuples, so that `content` can redact them."""

import math
from itertools import groupby
from typing import Literal, NamedTuple

from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.doctor.diagnosis import RunDiagnosis
from shardmend.doctor.facts import RunFacts
from shardmend.doctor.failure import step_in_name
from shardmend.doctor.safe_checkpoint import saved_step
from shardmend.findings import catalogue
from shardmend.findings.finding import only_errors
from shardmend.logs import attempts
from shardmend.logs.diagnosis import Diagnosis
from shardmend.logs.parse.events import Event, Kind
from shardmend.logs.parse.exits import signal_name
from shardmend.preflight.memory.estimate import GIB, Estimate
from shardmend.runs.drift.layers import LayerTable

_MAX_MARKS = 200
_MAX_FILE_MAPS = 3
_MAX_FILES = 4096
_MAX_RANK_GROUPS = 12

State = Literal["safe", "after-fault", "intact", "damaged", "missing", "unread"]
"""The state of a checkpoint or a file, which is also its CSS class."""


class CheckpointMark(NamedTuple):
    """Places a checkpoint on the loss curve."""

    step: int
    state: State


class LossCurve(NamedTuple):
    """Holds the loss and the gradient norm over time. Values that are not finite are NaN."""

    axis: str
    """The unit of `x`."""
    x: list[float]
    loss: list[float]
    grad_norm: list[float | None]
    first_bad: float | None
    checkpoints: list[CheckpointMark]


class FileCell(NamedTuple):
    """Describes one file of a checkpoint."""

    file: str
    rank: int | None
    state: State
    fault: str


class FileMap(NamedTuple):
    """Lists the files of one checkpoint."""

    path: str
    cells: list[FileCell]


class RankGroup(NamedTuple):
    """Describes ranks that ended one after another in the same way."""

    ranks: list[int]
    ending: str
    seconds_after_first: float | None
    is_cause: bool


class MemoryPart(NamedTuple):
    """Describes one use of GPU memory."""

    name: str
    gib: float
    css_class: str | None = None


class MemoryBar(NamedTuple):
    """Shows how one GPU's memory is used."""

    title: str
    parts: list[MemoryPart]
    capacity_gib: float

    @property
    def total_gib(self) -> float:
        """Return the sum of the parts."""
        return sum(part.gib for part in self.parts)


class Figures(NamedTuple):
    """Holds the data for all charts."""

    loss_curve: LossCurve | None
    layers: LayerTable | None
    file_maps: list[FileMap]
    rank_groups: list[RankGroup]
    memory_bars: list[MemoryBar]


def build_figures(diagnosis: RunDiagnosis) -> Figures:
    """Return the data for each chart that the run has something to show in."""
    facts = diagnosis.facts
    file_maps = [_map_files(facts, path, report) for path, report in list(facts.reports.items())[:_MAX_FILE_MAPS]]
    return Figures(
        loss_curve=_build_loss_curve(facts),
        layers=facts.layer_changes.table,
        file_maps=[file_map for file_map in file_maps if file_map.cells],
        rank_groups=_group_failed_ranks(facts.failure.source) if facts.failure.source else [],
        memory_bars=_build_memory_bars(diagnosis),
    )


def _build_loss_curve(facts: RunFacts) -> LossCurve | None:
    """Join the Trainer's history, which has step numbers, and the log, which continues after the last save."""
    history = [point for point in facts.history.loss_curve if point.step is not None] if facts.history else []
    logged = facts.log.last_attempt_curve if facts.log else []
    logged = [point._replace(step=point.global_step(history)) for point in logged]
    steps = [point.step for point in logged if point.step is not None]
    if len(steps) > len(logged) / 2:  # a progress bar gives no step to the loss that is printed last
        logged = [point for point in logged if point.step is not None]
    has_steps = len(steps) == len(logged) and steps == sorted(steps)
    points = history or logged
    if has_steps:
        points = [point for point in history if not steps or (point.step or 0) < steps[0]] + logged
    if len(points) < 2:
        return None
    loss = [math.nan if point.is_invalid else point.loss for point in points]
    norms = [math.nan if math.isinf(point.grad_norm or 0) else point.grad_norm for point in points]
    if has_steps or history:
        x = [float(point.step or 0) for point in points]
        return LossCurve("step", x, loss, norms, facts.failure.first_bad_step, _mark_checkpoints(facts))
    bad_line = facts.failure.weight_corrupting_fault.evidence[0] if facts.failure.weight_corrupting_fault else None
    first_bad = next((number for number, point in enumerate(points, 1) if point.line == bad_line), None)
    return LossCurve("log entry", [index + 1.0 for index in range(len(points))], loss, norms, first_bad, [])


def _mark_checkpoints(facts: RunFacts) -> list[CheckpointMark]:
    marks = []
    for path in facts.inventory.saves.checkpoints[:_MAX_MARKS]:
        report = facts.reports.get(path)
        state: State = "unread"
        if report and report == facts.selection.safe:
            state = "safe"
        elif report and report.status != "healthy":
            state = "damaged"
        elif report in facts.selection.saved_after_fault:
            state = "after-fault"
        if step := saved_step(report) if report else step_in_name(path):
            marks.append(CheckpointMark(step, state))
    return marks


def _map_files(facts: RunFacts, path: str, report: CheckReport) -> FileMap:
    faults = {one.file: one for one in reversed(only_errors(report.findings)) if one.file and one.file != path}
    ranks = dict(facts.details[path].file_ranks) if path in facts.details else {}
    ranks |= {file: fault.rank for file, fault in faults.items()}
    cells = []
    for file, rank in ranks.items():
        state: State = "intact" if report.labels else "unread"
        fault = faults.get(file)
        if fault:
            state = "missing" if fault.id in (catalogue.MISSING.id, catalogue.UNFINISHED.id) else "damaged"
        cells.append(FileCell(file.removeprefix(f"{path}/"), rank, state, fault.message if fault else ""))
    cells.sort(key=lambda cell: not cell.fault)
    return FileMap(path, sorted(cells[:_MAX_FILES], key=lambda cell: (cell.rank or 0, cell.file)))


def _group_failed_ranks(log: Diagnosis) -> list[RankGroup]:
    """Order the ranks by their first errors: the blamed rank first, then by time if all have one, or else by line."""
    events = [
        event
        for event in attempts.without_survived_errors(log.last_attempt).events
        if (event.name or event.code or Kind.TIMEOUT in event.kinds) and not event.is_ignored
    ]
    first_errors: dict[int, Event] = {}
    if log.rank is not None and log.verdict and log.verdict.event and log.verdict.event in events:
        first_errors[log.rank] = log.verdict.event
    for event in events:
        if event.line.rank is not None:
            first_errors.setdefault(event.line.rank, event)
    times = {rank: event.line.time for rank, event in first_errors.items() if event.line.time}
    if len(times) < len(first_errors):
        times = {}
    ordered = sorted(first_errors, key=lambda rank: (rank != log.rank, times.get(rank, 0)))
    groups = []
    for (ending, is_cause), members in groupby(ordered, lambda r: (_describe_ending(first_errors[r]), r == log.rank)):
        ranks = list(members)
        groups.append(RankGroup(ranks, ending, times[ranks[0]] - min(times.values()) if times else None, is_cause))
    return groups[:_MAX_RANK_GROUPS]


def _describe_ending(event: Event) -> str:
    if Kind.TIMEOUT in event.kinds:
        return "timed out while waiting for the other ranks"
    if event.name:
        name = event.name.rpartition(".")[2]
        return f"{name}, after another rank had ended" if Kind.SECONDARY in event.kinds else name
    return f"ended by {signal_name(event.code)}" if event.code and event.code < 0 else f"exit status {event.code}"


def _build_memory_bars(diagnosis: RunDiagnosis) -> list[MemoryBar]:
    source = diagnosis.facts.failure.source
    usage = source.gpu_memory if source else None
    if usage is None or usage.capacity_gib is None:
        return []
    bars = []
    if usage.allocated_gib is not None:
        parts = [
            MemoryPart("tensors", usage.allocated_gib),
            MemoryPart("reserved but unused", usage.unused_gib or 0),
            MemoryPart("outside torch", max(usage.foreign_share, 0) * usage.capacity_gib),
            MemoryPart("free", usage.free_gib or 0, "free"),
            MemoryPart("requested", usage.request_gib or 0, "damaged"),
        ]
        bars.append(MemoryBar("As the error reports it, plus the failed request", parts, usage.capacity_gib))
    if diagnosis.memory:
        plan = diagnosis.memory.plan
        for option in [plan.chosen, *plan.remedies[:1]]:
            subject = "the run's setup" if option is plan.chosen else "the suggested setup"
            title = f"Estimate for {subject}: {option.estimate.setup.label_with_changes(plan.chosen.estimate.setup)}"
            bars.append(MemoryBar(title, _split_estimate(option.estimate), usage.capacity_gib))
    return bars


def _split_estimate(estimate: Estimate) -> list[MemoryPart]:
    parts_bytes = {**estimate.peak.parts, "allowance": sum(estimate.allowance.values())}
    return [MemoryPart(name, size_bytes / GIB) for name, size_bytes in parts_bytes.items()]
