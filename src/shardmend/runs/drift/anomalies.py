"""Judges a history, and joins the tensors that show one fault at one step into one finding."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmend.findings import drift as rules
from shardmend.findings.finding import Finding, Rule
from shardmend.findings.formatting import format_count, format_names, shorten
from shardmend.runs.drift.history import History, shifted
from shardmend.runs.drift.movements import find_movements
from shardmend.runs.drift.peers import Event, Peers
from shardmend.runs.drift.stalls import expert_of, find_stalls

_ROUNDING_MARGIN = 0.9
_MOVEMENT_IDS = frozenset({rules.NON_FINITE.id, rules.EXPLODED.id, rules.REINITIALIZED.id, rules.JUMPED.id})


@dataclass(frozen=True)
class DriftFinding(Finding):
    """A finding of `drift`. Its tensors are in order, with the most affected first."""

    step: int | None = None
    """The step of the first checkpoint that shows it."""

    @property
    def is_movement(self) -> bool:
        """Whether it says that tensors moved too far."""
        return self.id in _MOVEMENT_IDS

    def to_json(self) -> dict[str, object]:
        """Return the fields of the finding in JSON output."""
        return super().to_json() | {"step": self.step}


def find_anomalies(history: History) -> list[DriftFinding]:
    """Return the findings about a history, the earliest first."""
    with np.errstate(all="ignore"):
        peers = Peers(history)
        movements = find_movements(history, peers)
        # An explosion starves other tensors of gradients, which is no fault of theirs.
        end = min((event.column for event in movements), default=len(history.steps))
        moved = {event.row for event in movements}
        stalls = [event for event in find_stalls(history, peers) if event.row not in moved and event.column <= end]
        findings = _to_findings(history, [*movements, *_find_reset_moments(history), *stalls])
        if unnamed := history.unnamed_state:
            findings += _to_findings(*_name_reset_state(history, unnamed, list(_find_reset_moments(unnamed))))
    findings += _find_unmatched(history)
    return sorted(findings, key=lambda finding: finding.step or 0)


def _find_unmatched(history: History) -> Iterator[DriftFinding]:
    """Yield a note for each checkpoint with tensors that the previous one lacks, or has in another shape."""
    is_new = (history["numel"] > 0) & ~history.is_compared
    for column, step in enumerate(history.steps[1:], 1):
        if names := dict.fromkeys(history.rows[row].name for row in np.flatnonzero(is_new[:, column])):
            message = (
                f"At step {step:,}, {format_count(len(names), 'tensor')} could not be compared, because the previous "
                f"checkpoint has none of that name and shape: {format_names(names, 2)}."
            )
            yield DriftFinding(**vars(rules.UNCHECKED(message, tensors=names)), step=step)


def _to_findings(history: History, events: list[Event]) -> list[DriftFinding]:
    groups: dict[tuple[int, Rule, str | None], list[Event]] = defaultdict(list)
    for event in sorted(events, key=lambda event: -event.strength):
        groups[event.column, event.rule, event.fix].append(event)
    findings = []
    for (column, rule, fix), group in groups.items():
        rows, step, text = [history.rows[event.row] for event in group], history.steps[column], group[0].text
        labels = [row.label for row in rows]
        if rule is rules.DEAD_EXPERT:
            labels = list(dict.fromkeys(filter(None, map(expert_of, rows))))
        if rule is rules.FROZEN:
            message = f"{format_count(len(rows), 'tensor')} did not change {text}: {format_names(labels, 2)}."
        else:
            message = f"At step {step:,}, {shorten(labels[0])} {text}."
            if len(labels) > 1:
                message += f" Also affected: {format_names(labels[1:], 2)}."
        finding = rule(message, tensors=dict.fromkeys(row.name for row in rows), fix=fix)
        findings.append(DriftFinding(**vars(finding), step=step))
    return findings


def _find_reset_moments(history: History) -> Iterator[Event]:
    """Yield the rows whose Adam state cannot have come from the previous checkpoint's."""
    counts, totals = history["optimizer_steps"], history["exp_avg_sq_total"]
    taken = counts - shifted(counts)
    # A resume starts the count again at the previous checkpoint. Only the highest count is sure to include every step.
    is_highest = counts == np.fmax.reduce(counts, axis=0)
    is_restarted = (counts == history.intervals) & is_highest & (shifted(counts) > 0)
    # A parameter without a gradient is not stepped, but then its moments do not change either.
    is_restarted = (is_restarted | (taken <= 0)) & (np.abs(totals - shifted(totals)) > 0)
    # Each step multiplies a second moment by beta2, and then adds to it.
    lowest_possible = np.fmin(history["beta2"], shifted(history["beta2"])) ** np.maximum(taken, history.intervals)
    has_fallen = history["exp_avg_sq_min_ratio"] < _ROUNDING_MARGIN * lowest_possible
    for row, column in np.argwhere(is_restarted | has_fallen).tolist():
        text = f"has lost the Adam moments that it had at step {history.steps[column - 1]:,}"
        if is_restarted[row, column]:
            text += f" (its step count was {counts[row, column - 1]:,.0f}, and is {counts[row, column]:,.0f})"
        yield Event(rules.MOMENTS_RESET, row, column, text)


def _name_reset_state(history: History, unnamed: History, events: list[Event]) -> tuple[History, list[Event]]:
    """Name the trained weights if most of an optimizer without names was reset, and otherwise the positions."""
    by_column: dict[int, list[Event]] = defaultdict(list)
    for event in events:
        by_column[event.column].append(event)
    named = [
        group[0]._replace(row=row)
        for column, group in by_column.items()
        if 2 * len(group) > len(unnamed.rows)
        for row in np.flatnonzero(history.update[:, column] > 0).tolist()
    ]
    return (history, named) if {event.column for event in named} == by_column.keys() else (unnamed, events)
