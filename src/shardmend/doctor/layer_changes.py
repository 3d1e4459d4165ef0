"""Runs `drift` on a sample of the run, to name the layer that moved first.

A diagnosis has to be quick, so it reads part of each large tensor, in one window of checkpoints.
"""

from dataclasses import dataclass, replace

from shardmend.api.drift import DriftResult, list_abandoned
from shardmend.doctor.checkpoint_reader import CheckpointReader
from shardmend.doctor.failure import step_in_name
from shardmend.doctor.inventory import Inventory
from shardmend.findings import drift as rules
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import shorten
from shardmend.runs.drift.anomalies import DriftFinding
from shardmend.runs.drift.layers import LayerTable, layer_of
from shardmend.runs.drift.measure import WINDOW, measure_history
from shardmend.runs.timeline import Timeline

_MAX_ROWS = 48
_CHECKPOINTS_AFTER_FAULT = 3


@dataclass(frozen=True)
class LayerChanges:
    """Holds what the comparison of the run's checkpoints showed."""

    table: LayerTable | None = None
    findings: tuple[Finding, ...] = ()
    """Warnings: the first movement, and the first of each other kind."""
    first_moved: str | None = None
    """The layer that moved abnormally first or, of several at one step, the most."""


def compare_layers(
    inventory: Inventory, timeline: Timeline | None, first_bad_step: int | None, reader: CheckpointReader
) -> LayerChanges:
    """Compare the checkpoints of the run's current branch that are not known to be damaged."""
    if reader.quick or timeline is None or inventory.saves.is_one_named:
        return LayerChanges()
    damaged = [path for path, report in reader.reports.items() if report.status != "healthy"]
    excluded = {timeline.folder, *list_abandoned(timeline), *damaged, *reader.failures}
    paths = [path for path in reversed(inventory.saves.checkpoints) if path not in excluded]
    if len(paths) < 2:
        return LayerChanges()
    history = measure_history(_choose_window(paths, first_bad_step), reader.load, sample=True)
    if len(history.steps) < 2 or not history.has_real_steps:
        return LayerChanges()
    result = DriftResult.from_history(history)
    movement = result.first_movement
    if movement and movement.id == rules.NON_FINITE.id and 2 * len(movement.tensors) > len(result.tensors):
        movement = None  # one step spreads NaN through the whole model, so that shows no origin
    if movement and first_bad_step is not None:
        movement = replace(movement, fix=None)  # the fault in the loss has its own advice
    first_of_kind = {finding.id: finding for finding in reversed(result.anomalies) if not finding.is_movement}
    findings = [*([_name_layer(movement)] if movement else []), *reversed(first_of_kind.values())]
    return LayerChanges(
        table=result.layers(_MAX_ROWS),
        findings=tuple(replace(finding, severity="warning") for finding in findings),
        first_moved=layer_of(movement.tensors[0]) if movement else None,
    )


def _choose_window(paths: list[str], first_bad_step: int | None) -> list[str]:
    """Return the checkpoints around the first bad step or, if there is none, some from all parts of the run."""
    if len(paths) <= WINDOW:
        return paths
    if first_bad_step is None:
        return [paths[index * (len(paths) - 1) // (WINDOW - 1)] for index in range(WINDOW)]
    before = sum((step_in_name(path) or 0) < first_bad_step for path in paths)
    return paths[: max(before + _CHECKPOINTS_AFTER_FAULT, WINDOW)][-WINDOW:]


def _name_layer(movement: DriftFinding) -> DriftFinding:
    first, *others = dict.fromkeys(map(layer_of, movement.tensors))
    lead = f"The layer that moved first is {shorten(first)}."
    if others:
        lead = f"{1 + len(others):,} layers moved at once, and {shorten(first)} moved the most."
    return replace(movement, message=f"{lead} {movement.message}")
