"""Finds the tensors that moved too far. The limits were set on the runs of benchmarks/drift_study.py."""

import math
from collections.abc import Iterator

import numpy as np

from shardmend.findings import drift as rules
from shardmend.models.names import is_parameter_name
from shardmend.runs.drift.history import History, Table, shifted
from shardmend.runs.drift.peers import (
    MIN_NUMEL_FOR_DIRECTION,
    Event,
    Mask,
    Peers,
    first_cells,
    largest_earlier,
    lower_median,
)

# These are multiples of the peers' update, or of the tensor's own largest earlier one.
_NOTICEABLE = 1.5
_OUTLIER = 3
_UNPRECEDENTED = 5
_JUMP = 8

_EXPLOSIVE_GROWTH = 2.5
_STEADY_GROWTH = 1.2
"""An explosion is dated from the first of the consecutive intervals in which a tensor outgrew its peers by this."""
_FALLING_GROWTH = 0.97
_LARGE_VECTOR = 10
_LARGE_VALUE = 100
"""These two are multiples of the typical value in a matrix."""
_MIN_JUMP_CHANGE = 0.1
# These are shares of a tensor's previous values that are lost.
_LITTLE_LOST = 0.1
_HALF_LOST = 0.5
_ALL_LOST = 0.8


def find_movements(history: History, peers: Peers) -> list[Event]:
    """Return the first abnormal movement of each row. At one step, the more specific rule wins."""
    finder = _MovementFinder(history, peers)
    events = [
        *finder.non_finite(),
        *finder.explosions(),
        *finder.reinitializations(),
        *finder.spikes(),
        *finder.jumps(),
    ]
    first: dict[int, Event] = {}
    for event in sorted(events, key=lambda event: event.column):
        first.setdefault(event.row, event)
    return list(first.values())


class _MovementFinder:
    def __init__(self, history: History, peers: Peers) -> None:
        self._history, self._peers = history, peers
        self._is_matrix = np.array([[len(row.shape) > 1] for row in history.rows])
        self._has_parameter_name = np.array([[is_parameter_name(row.name, len(row.shape))] for row in history.rows])
        # A buffer, such as a queue or a running statistic, may move in any way.
        self._is_parameter = self._has_parameter_name | (history["in_optimizer"] != 0)
        update = np.where(self._is_parameter, history.update, math.nan)
        self._over_peers = update / peers.typical(update)
        # A longer interval than the earlier ones allows a larger update.
        at_earlier_speed = largest_earlier(update / history.intervals) * history.intervals
        self._over_past = update / np.fmax(largest_earlier(update), at_earlier_speed)
        self._matrix_rms = lower_median(shifted(history.rms)[self._is_matrix[:, 0]])

    def _step_before(self, column: int) -> str:
        return f"step {self._history.steps[column - 1]:,}"

    def non_finite(self) -> Iterator[Event]:
        """Yield the rows with NaN or infinite values, except masks that always hold infinities."""
        squares = self._history["squares"]
        is_mask = np.isinf(squares).all(axis=1, keepdims=True) & ~self._has_parameter_name
        for row, column in first_cells(self._history.is_non_finite & self._is_parameter & ~is_mask):
            yield Event(rules.NON_FINITE, row, column, "holds NaN or infinite values")

    def explosions(self) -> Iterator[Event]:
        """Yield the rows whose norm outgrew those of their peers, or grew suddenly with them."""
        history, over_peers = self._history, self._over_peers
        has_peers = np.isfinite(self._peers.median(history.update))
        # A tensor that starts near zero may grow by any factor, until it is as large as the model's matrices.
        is_large = history.update >= self._matrix_rms * np.where(self._is_matrix, 1, _LARGE_VECTOR)
        # A head, or a tensor with a higher learning rate, may always stand out, but not more and more.
        earlier = largest_earlier(over_peers)
        is_accelerating = (over_peers >= _STEADY_GROWTH * earlier) & (self._over_past >= _STEADY_GROWTH)
        is_accelerating |= np.isnan(earlier) & (has_peers | (over_peers >= _JUMP))
        # During warm-up it does speed up, but by a falling factor. Without peers, only that tells it from an explosion.
        is_accelerating &= has_peers | ~(history.growth < _FALLING_GROWTH * shifted(history.growth))
        stands_out = is_accelerating & (over_peers >= np.where(has_peers, _OUTLIER, _JUMP))
        excess, starts = self._excess_growth(is_accelerating)
        is_alone = stands_out & (excess >= _EXPLOSIVE_GROWTH) & (is_large | (self._is_matrix & has_peers))
        is_sudden = (self._over_past >= _UNPRECEDENTED) & (history.growth >= _EXPLOSIVE_GROWTH) & is_large
        for row, column in first_cells(is_alone | is_sudden):
            start = int(starts[row, column]) if is_alone[row, column] else column
            growth, peak = history.growth[row, start], np.nanmax(history.rms[row, start:]) / history.rms[row, start - 1]
            if not math.isfinite(growth):
                continue
            text = f"has grown {_format_factor(growth)}-fold since {self._step_before(start)}"
            if _STEADY_GROWTH * growth < peak < math.inf:
                text += f", and later reaches {_format_factor(peak)}-fold"
            yield Event(rules.EXPLODED, row, start, text, growth)

    def _excess_growth(self, is_accelerating: Mask) -> tuple[Table, Table]:
        """Return by how much each row has outgrown its peers without a break, and the column in which that began."""
        growth = self._history.growth
        excess = growth / np.fmax(self._peers.median(growth), 1)
        is_outgrowing = (excess >= _STEADY_GROWTH) & np.isfinite(excess)
        is_outgrowing &= is_accelerating & (self._over_peers >= _NOTICEABLE)
        total, starts = np.ones_like(excess), np.zeros_like(excess)
        for column in range(1, excess.shape[1]):
            total[:, column] = np.where(is_outgrowing[:, column], total[:, column - 1] * excess[:, column], 1)
            starts[:, column] = np.where(is_outgrowing[:, column - 1], starts[:, column - 1], column)
        return total, starts

    def reinitializations(self) -> Iterator[Event]:
        """Yield the rows that lost their direction, or most of their extent in that direction."""
        history = self._history
        lost = 1 - np.fmin(history.cosine, 1 + history["change_dot_previous"] / shifted(history["squares"]))
        # Vectors are noisier than matrices, and many start at zero.
        is_alone = self._over_peers >= np.where(self._is_matrix, _NOTICEABLE, _OUTLIER)
        is_alone &= (lost > _HALF_LOST) & (lost >= _OUTLIER * self._peers.typical(lost))
        is_alone &= ~(lost < _NOTICEABLE * shifted(lost))
        is_sudden = self._is_matrix & (shifted(lost) < _LITTLE_LOST) & (lost > _ALL_LOST)
        is_sudden &= self._over_past >= _NOTICEABLE
        for row, column in first_cells((is_alone | is_sudden) & (history["numel"] >= MIN_NUMEL_FOR_DIRECTION)):
            figures = f"cosine {history.cosine[row, column]:.2f}, norm {history.growth[row, column]:.2g} times as large"
            if not history.rms[row, column]:
                figures = "it is all zeros"
            text = f"has lost the values that it had at {self._step_before(column)} ({figures})"
            yield Event(rules.REINITIALIZED, row, column, text, lost[row, column])

    def spikes(self) -> Iterator[Event]:
        """Yield the matrices in which a few values exploded, which hardly changes the norm."""
        largest = self._history["max_abs"]
        growth = largest / shifted(largest)
        stands_out = np.isfinite(growth) & (growth >= _JUMP * np.fmax(self._peers.typical(growth), 1))
        is_large = largest >= _LARGE_VALUE * self._matrix_rms
        for row, column in first_cells(stands_out & is_large & self._is_matrix & self._is_parameter):
            before, after = largest[row, column - 1], largest[row, column]
            text = f"has a largest value of {after:.3g}, up from {before:.3g} at {self._step_before(column)}"
            yield Event(rules.EXPLODED, row, column, text, self._history.growth[row, column])

    def jumps(self) -> Iterator[Event]:
        """Yield the rows that moved far more than their peers, and than ever before."""
        is_jump = (self._over_peers >= _JUMP) & (self._over_past >= _JUMP)
        for row, column in first_cells(is_jump & (self._history.relative_change >= _MIN_JUMP_CHANGE)):
            factor = self._over_peers[row, column]
            text = f"has moved {_format_factor(factor)} times as far as its peers since {self._step_before(column)}"
            yield Event(rules.JUMPED, row, column, text, factor)


def _format_factor(factor: float) -> str:
    return f"{factor:,.0f}" if 10 <= factor < 1e6 else f"{factor:.2g}"
