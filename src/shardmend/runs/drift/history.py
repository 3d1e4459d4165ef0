"""The statistics of a run's tensors at each of its checkpoints, and the figures that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmend.findings.finding import Finding
from shardmend.runs.drift.streaming import COMBINERS
from shardmend.tensors.chunks import Shape

Table = NDArray[np.float64]
"""One figure, with a row for each tensor and a column for each checkpoint. It is NaN where it is unknown."""


class Row(NamedTuple):
    """A tensor or, where one tensor stacks the experts of a layer, one expert's slice of it."""

    name: str
    shape: Shape
    expert: int | None = None
    has_weight: bool = True
    """False for optimizer state that belongs to no known name."""

    @property
    def label(self) -> str:
        """The name for messages."""
        return self.name if self.expert is None else f"{self.name}[{self.expert}]"


class Settings(NamedTuple):
    """What a checkpoint's metadata says about a tensor. Flags are 1 or 0, and whatever is unknown is NaN."""

    in_optimizer: float = math.nan
    has_state: float = math.nan
    optimizer_steps: float = math.nan
    beta1: float = math.nan
    beta2: float = math.nan
    resolution: float = math.nan
    """The gap between neighbouring values of the tensor's type, relative to their size."""


RECORD = np.dtype([(name, np.float64) for name in (*COMBINERS, *Settings._fields)])


class Figures(NamedTuple):
    """The figures of one tensor at one step. A figure is None if it is unknown or not finite."""

    norm: float | None
    max_abs: float | None
    relative_change: float | None
    """The norm of the difference from the previous checkpoint, over the previous norm."""
    cosine: float | None
    exp_avg_rms: float | None
    exp_avg_sq_mean: float | None


def shifted(table: Table) -> Table:
    """Return a table in which each column holds the previous checkpoint's figures."""
    return np.pad(table[:, :-1], ((0, 0), (1, 0)), constant_values=math.nan)


def _divide(numerator: Table, denominator: Table) -> Table:
    """Divide without a warning. A division by zero gives infinity or NaN."""
    with np.errstate(all="ignore"):
        return numerator / denominator


@dataclass(frozen=True)
class History:
    """Holds the statistics of every tensor at every checkpoint, oldest first."""

    paths: tuple[str, ...]
    steps: tuple[int, ...]
    rows: tuple[Row, ...]
    records: NDArray[Any]
    """A `RECORD` for each row and checkpoint."""
    findings: tuple[Finding, ...] = ()
    """What could not be measured."""
    has_real_steps: bool = True
    """False if `steps` only numbers the checkpoints."""
    optimizer_omits_frozen: bool = False
    """Whether the training loop is known to give the optimizer only the parameters that require gradients."""
    unnamed_state: "History | None" = None
    """The history of optimizer state that cannot be matched with the weights, by its position."""

    def __getitem__(self, field: str) -> Table:
        table: Table = self.records[field]
        return table

    def select(self, indexes: list[int]) -> "History":
        """Return the history of some rows."""
        return History(self.paths, self.steps, tuple(self.rows[index] for index in indexes), self.records[indexes])

    @cached_property
    def intervals(self) -> Table:
        """The number of steps since the previous checkpoint, as a single row."""
        return np.diff(np.array(self.steps, np.float64), prepend=math.nan)

    @cached_property
    def is_compared(self) -> NDArray[np.bool_]:
        """Where a tensor is also in the previous checkpoint."""
        return (self["numel"] > 0) & (shifted(self["numel"]) > 0)

    @cached_property
    def is_non_finite(self) -> NDArray[np.bool_]:
        """Where a tensor holds NaN or infinite values."""
        return (self["numel"] > 0) & ~np.isfinite(self["squares"])

    @cached_property
    def rms(self) -> Table:
        """The root mean square of the values."""
        return np.sqrt(self["squares"] / self["numel"])

    @cached_property
    def update(self) -> Table:
        """The root mean square of the change since the previous checkpoint."""
        return np.sqrt(self["change_squares"] / self["numel"])

    @cached_property
    def relative_change(self) -> Table:
        """The norm of the change, over the previous norm."""
        return _divide(self.update, shifted(self.rms))

    @cached_property
    def growth(self) -> Table:
        """The norm, over the previous norm."""
        return _divide(self.rms, shifted(self.rms))

    @cached_property
    def cosine(self) -> Table:
        """The cosine similarity to the previous checkpoint."""
        previous = shifted(self["squares"])
        with np.errstate(all="ignore"):
            return np.clip((previous + self["change_dot_previous"]) / np.sqrt(previous * self["squares"]), -1, 1)

    @cached_property
    def orthogonal_update(self) -> Table:
        """The part of `update` that does more than scale the tensor, and so cannot be weight decay."""
        with np.errstate(all="ignore"):
            scaling = np.nan_to_num(self["change_dot_previous"] ** 2 / shifted(self["squares"]))
            return np.sqrt(np.maximum(self["change_squares"] - scaling, 0) / self["numel"])

    def figures_by_name(self) -> dict[str, dict[int, Figures]]:
        """Return the figures of each whole tensor, by step."""
        whole = self._with_experts_joined()
        tables = (
            np.sqrt(whole["squares"]),
            np.where(np.isfinite(whole["squares"]), whole["max_abs"], math.nan),
            whole.relative_change,
            whole.cosine,
            np.sqrt(whole["exp_avg_squares"] / whole["numel"]),
            whole["exp_avg_sq_total"] / whole["numel"],
        )
        figures: dict[str, dict[int, Figures]] = {row.name: {} for row in whole.rows}
        for row, numels, by_step in zip(whole.rows, whole["numel"], np.stack(tables, axis=-1), strict=True):
            for step, numel, values in zip(self.steps, numels, by_step.tolist(), strict=True):
                if numel > 0:
                    figures[row.name][step] = Figures(*(value if math.isfinite(value) else None for value in values))
        return figures

    def _with_experts_joined(self) -> "History":
        starts = [index for index, row in enumerate(self.rows) if not row.expert]
        whole = self.select(starts)
        for field, combine in COMBINERS.items():
            whole.records[field] = combine.reduceat(self[field], starts)
        return whole
