"""What is normal for a tensor, going by its peers and its own past.

Healthy runs differ too much for fixed limits: a bias that starts at zero grows a thousandfold during warm-up. So a
tensor is compared with its peers, which are the same tensor in the other layers. Most rules compare the update, the
root mean square of the change, because Adam makes that similar for all the tensors of a model whatever their size.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmend.findings.finding import Rule
from shardmend.runs.drift.history import History, Row, Table, shifted

Mask = NDArray[np.bool_]

MIN_NUMEL_FOR_DIRECTION = 32
"""The direction of a smaller tensor is too noisy to judge."""
_NUMBER = re.compile(r"\d+")


class Event(NamedTuple):
    """What happened to one row of a history. `text` is a clause that follows the row's name."""

    rule: Rule
    row: int
    column: int
    text: str
    strength: float = 0
    fix: str | None = None


def kind_of(row: Row) -> str:
    """Return the name that a row shares with its peers."""
    return _NUMBER.sub("#", row.name)


def group_rows(history: History, key: Callable[[Row], str | None]) -> list[list[int]]:
    """Return the indexes of the rows that share a key, without the rows that have none."""
    groups: dict[str | None, list[int]] = defaultdict(list)
    for index, row in enumerate(history.rows):
        groups[key(row)].append(index)
    groups.pop(None, None)
    return list(groups.values())


def first_cells(mask: Mask) -> Iterator[tuple[int, int]]:
    """Yield each row that has a true cell, with the column of the first."""
    for row in np.flatnonzero(mask.any(axis=1)).tolist():
        yield row, int(mask[row].argmax())


def lower_median(table: Table, minimum_count: int = 1) -> Table:
    """Return each column's median of the positive values. Of two that is the lower one, so an outlier is never it."""
    if not len(table):
        return np.full(table.shape[1], math.nan)
    is_valid = (table > 0) & np.isfinite(table)
    counts = is_valid.sum(axis=0)
    ordered = np.sort(np.where(is_valid, table, math.nan), axis=0)
    return np.where(counts >= minimum_count, ordered[np.maximum(counts - 1, 0) // 2, range(len(counts))], math.nan)


def largest_earlier(table: Table) -> Table:
    """Return each row's largest positive value in the earlier columns, or NaN if it has none."""
    return shifted(np.fmax.accumulate(np.where(table > 0, table, math.nan), axis=1))


class Peers:
    """Compares each row with the same tensor in the other layers."""

    def __init__(self, history: History) -> None:
        self._kinds = group_rows(history, kind_of)

    def median(self, table: Table) -> Table:
        """Return the median of each row and its peers, or NaN if it has none."""
        medians = np.empty_like(table)
        for rows in self._kinds:
            medians[rows] = lower_median(table[rows], minimum_count=2)
        return medians

    def typical(self, table: Table) -> Table:
        """Return the median of each row's peers or that of the whole model, whichever is larger."""
        return np.fmax(self.median(table), lower_median(table))
