"""Finds the tensors and experts that do not train. The limits were set on the runs of benchmarks/drift_study.py.

A tensor without a gradient still changes: weight decay scales it, and its momentum moves it for some dozen steps.
"""

import math
import re
from collections.abc import Iterator

import numpy as np

from shardmend.findings import drift as rules
from shardmend.models.names import is_lookup_table_name
from shardmend.runs.drift.history import History, Row, shifted
from shardmend.runs.drift.layers import layer_of
from shardmend.runs.drift.peers import (
    MIN_NUMEL_FOR_DIRECTION,
    Event,
    Mask,
    Peers,
    first_cells,
    group_rows,
    kind_of,
    lower_median,
)

_NEGLIGIBLE_UPDATE = 1e-3
_NEGLIGIBLE_MOMENTUM = 1e-6
_NEGLIGIBLE_EXPERT_UPDATE = 0.05
"""These three are shares of what the other tensors have."""
_MAX_ORTHOGONAL_SHARE = 0.1
"""Rounding makes this much of a change by weight decay point in other directions."""
_DECAY_TOLERANCE = 1e-3
_ADAM_EPSILON = 1e-8
_MIN_STEPS_FOR_STANDSTILL = 5
"""A schedule may have a learning rate of zero for a step or two."""
_FLOAT16_RESOLUTION = 2.0**-10

_EXPERT = re.compile(r"(.*experts?)[._](?:expert_)?(\d+)\.")


def expert_of(row: Row) -> str | None:
    """Return the name of the expert that a row belongs to, such as `layers.1.mlp.experts[2]`."""
    if row.expert is not None:
        return f"{row.name.removesuffix('.weight').rpartition('.')[0]}[{row.expert}]"
    match = _EXPERT.match(row.name)
    return f"{match[1]}[{match[2]}]" if match else None


def find_stalls(history: History, peers: Peers) -> Iterator[Event]:
    """Yield the rows that have not trained from some checkpoint to the last."""
    resolutions = history["resolution"], shifted(history["resolution"])
    is_only_cast = (resolutions[0] != resolutions[1]) & (history.relative_change < np.maximum(*resolutions))
    has_no_gradient, has_only_decayed = _had_no_gradient(history, peers), _has_only_decayed(history)
    is_idle = (history.update == 0) | is_only_cast | has_only_decayed | has_no_gradient | _is_fading_expert(history)
    is_short_standstill = ~np.any(history.update > 0, axis=0) & (history.intervals < _MIN_STEPS_FOR_STANDSTILL)
    is_compared = np.isfinite(history.update) & ~is_short_standstill
    is_training = is_compared & ~is_idle
    trains_later = np.logical_or.accumulate(is_training[:, ::-1], axis=1)[:, ::-1]
    is_stalled = is_compared & ~trains_later & np.isfinite(history.update[:, -1:])
    judge = _StallJudge(history, is_training, is_stalled, has_no_gradient, has_only_decayed)
    for row, column in first_cells(is_stalled):
        if event := judge.explain(row, column):
            yield event


def _has_only_decayed(history: History) -> Mask:
    """Return where a row has shrunk without turning."""
    turn = history.orthogonal_update
    is_straight = (turn < _NEGLIGIBLE_UPDATE * lower_median(turn)) & (turn < _MAX_ORTHOGONAL_SHARE * history.update)
    return is_straight & (history["change_dot_previous"] < 0) & (history["numel"] >= MIN_NUMEL_FOR_DIRECTION)


def _had_no_gradient(history: History, peers: Peers) -> Mask:
    """Return where Adam's moments have only decayed by their betas, or no momentum is left."""
    first, second = np.sqrt(history["exp_avg_squares"]), history["exp_avg_sq_total"]
    taken = history["optimizer_steps"] - shifted(history["optimizer_steps"])
    have_decayed = np.isclose(first, shifted(first) * history["beta1"] ** taken, rtol=_DECAY_TOLERANCE, atol=0)
    have_decayed &= np.isclose(second, shifted(second) * history["beta2"] ** taken, rtol=_DECAY_TOLERANCE, atol=0)
    momentum = first / np.sqrt(second)
    has_no_momentum: Mask = (second == 0) | (momentum < _NEGLIGIBLE_MOMENTUM * peers.typical(momentum))
    return have_decayed | has_no_momentum


def _is_fading_expert(history: History) -> Mask:
    """Return where an expert whose moments are unknown moves only by its last momentum.

    Its share of what the busiest expert of the layer moves then falls steeply, until it is negligible.
    """
    update, is_fading = history.orthogonal_update, np.zeros(history.records.shape, bool)
    for rows in group_rows(history, lambda row: expert_of(row) and _EXPERT.sub(r"\1.", row.name)):
        share = update[rows] / np.fmax.reduce(update[rows], axis=0)
        is_negligible = share < _NEGLIGIBLE_EXPERT_UPDATE
        is_low = is_negligible | (share < shifted(share) / 2)
        is_fading[rows] = np.logical_and.accumulate(is_low[:, ::-1], axis=1)[:, ::-1] & is_negligible[:, -1:]
    return is_fading & np.isnan(history["exp_avg_sq_total"])


def _mixture_of(expert: str) -> str:
    return expert.rpartition("[")[0]


class _StallJudge:
    """Decides whether a row that does not train is a fault, frozen on purpose, or neither."""

    def __init__(
        self, history: History, is_training: Mask, is_stalled: Mask, has_no_gradient: Mask, has_only_decayed: Mask
    ) -> None:
        self._history, self._has_trained = history, np.any(is_training, axis=1)
        self._has_no_gradient, self._has_only_decayed = has_no_gradient[:, -1], has_only_decayed[:, -1]
        self._update_per_step = (lower_median(history.update) / history.intervals)[-1]
        training = [history.rows[index] for index in np.flatnonzero(self._has_trained & ~np.any(is_stalled, axis=1))]
        self._training_kinds = set(map(kind_of, training))
        self._training_layers = {layer_of(row.name) for row in training}
        self._training_experts = set(filter(None, map(expert_of, training)))
        self._training_mixtures = set(map(_mixture_of, self._training_experts))

    def explain(self, index: int, column: int) -> Event | None:
        """Return the event for a row that has stalled from `column` on, or None if that is normal."""
        history, row, last = self._history, self._history.rows[index], self._history.records[index, -1]
        since = f"since step {history.steps[column - 1]:,}"
        if is_lookup_table_name(row.name) and last["numel"] < math.prod(row.shape):
            return None  # only a sample was read, which may hold only unused tokens
        expert = expert_of(row)
        if expert and _mixture_of(expert) in self._training_mixtures and last["in_optimizer"] != 0:
            if expert in self._training_experts:
                return None
            return Event(rules.DEAD_EXPERT, index, column, "no longer trains, while other experts of its layer do")
        if not self._should_train(index):
            return Event(rules.FROZEN, index, column, since) if history.update[index, -1] == 0 else None
        if self._has_no_gradient[index] or last["has_state"] == 0:
            return Event(rules.NOT_TRAINING, index, column, "is in the optimizer, but gets no gradient")
        if len(row.shape) == 1 and last["exp_avg_sq_total"] / last["numel"] < _ADAM_EPSILON**2:
            return None  # softmax ignores the bias of the keys, so its gradient is only rounding error
        if self._update_per_step < last["resolution"] * history.rms[index, -1]:
            if self._has_trained[index] or last["resolution"] < _FLOAT16_RESOLUTION:
                return None  # the learning rate is very low
            text = "is in the optimizer, but its updates are too small to change a 16-bit weight"
            fix = "Keep the weights in float32 and use mixed precision, or use an optimizer with master weights."
            return Event(rules.NOT_TRAINING, index, column, text, fix=fix)
        change = "has changed only by weight decay" if self._has_only_decayed[index] else "has not changed"
        return Event(rules.NOT_TRAINING, index, column, f"is in the optimizer, but {change} {since}")

    def _should_train(self, index: int) -> bool:
        row, last = self._history.rows[index], self._history.records[index, -1]
        if math.isnan(last["exp_avg_sq_total"]) and len(row.shape) == 1 and last["has_state"] != 0:
            # Without its moments, a bias that gets only rounding errors looks like one that gets no gradient.
            return last["in_optimizer"] == 1 and not row.name.endswith("bias")
        if last["in_optimizer"] != 1:
            return bool(self._has_only_decayed[index]) and math.isnan(last["in_optimizer"])
        if last["has_state"] == 1 or self._history.optimizer_omits_frozen:
            return True
        # `AdamW(model.parameters())` lists frozen parameters too. People freeze whole layers or kinds, not one tensor.
        return kind_of(row) in self._training_kinds and layer_of(row.name) in self._training_layers
