"""Sums up a history as a small table of layers by step."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from shardmend.runs.drift.history import History, shifted

_NUMBERED_LAYER = re.compile(r"(.*?(?:^|\.))(\d+)(?=\.)", re.DOTALL)
_INPUT_LAYER = re.compile(r"(?i)emb(?!ed_out)|wte|wpe|shared|patch|stem")


class LayerRow(NamedTuple):
    """One layer, or several neighbouring ones."""

    name: str
    changes: tuple[float | None, ...]
    """The relative change up to each step. It is infinite for values that are not finite, and None if unknown."""
    flags: tuple[bool, ...]
    """Whether a warning names one of the layer's tensors at each step."""


class LayerTable(NamedTuple):
    """The relative change of each layer between consecutive checkpoints."""

    steps: tuple[int, ...]
    """The step at which each interval starts, and the step at which the last one ends."""
    rows: tuple[LayerRow, ...]


def layer_of(name: str) -> str:
    """Return the numbered layer that holds a tensor, such as `model.layers.3`, or else its module."""
    match = _NUMBERED_LAYER.match(name)
    return match[0] if match else name.rpartition(".")[0] or name


def _split_layer(layer: str) -> tuple[str, int]:
    """Return the stack that a layer is in and its number, which is -1 if it has none."""
    match = _NUMBERED_LAYER.match(f"{layer}.")
    return (match[1], int(match[2][:9])) if match else (layer, -1)


def _model_order(layer: str) -> tuple[int, bool, str, int]:
    """Return a key that puts embeddings first and heads last. Files often list their tensors alphabetically."""
    stack, number = _split_layer(layer)
    if number >= 0:
        return 1, "decoder" in stack, stack, number
    return 0 if _INPUT_LAYER.search(layer) else 2, "norm" not in layer and "ln" not in layer, stack, number


def summarize_layers(history: History, flagged: Collection[tuple[str, int | None]], max_rows: int) -> LayerTable:
    """Return the table. `flagged` has the tensor and step of each warning.

    Neighbouring layers share a row as far as that is needed to stay within `max_rows`.
    """
    indexes: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(history.rows):
        indexes[layer_of(row.name)].append(index)
    flagged_cells = {(layer_of(name), step) for name, step in flagged}
    layers = sorted(indexes, key=_model_order)
    changes = {layer: _measure_layer(history, indexes[layer]) for layer in layers}
    # The layers with the first warnings keep their own rows.
    separate = list(dict.fromkeys(layer_of(name) for name, _ in flagged))[: max_rows // 4]
    for size in range(1, len(layers) + 1):
        groups = _group_layers(layers, size, separate)
        if len(groups) <= max_rows:
            break
    rows, prefix = [], _common_prefix(layers)
    for group in groups:
        name = group[0].removeprefix(prefix)
        if len(group) > 1:
            name += f"-{_split_layer(group[-1])[1]}"
        largest = np.fmax.reduce([changes[layer] for layer in group]).tolist()
        flags = tuple(any((layer, step) in flagged_cells for layer in group) for step in history.steps[1:])
        rows.append(LayerRow(name, tuple(None if math.isnan(change) else change for change in largest), flags))
    return LayerTable(history.steps, tuple(rows))


def _common_prefix(layers: list[str]) -> str:
    """Return the modules that hold all the layers, such as `base_model.model.`, but not the name of a stack."""
    parents = (_split_layer(layer)[0].removesuffix(".").split(".")[:-1] for layer in layers)
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*parents, strict=False))
    return "".join(f"{names[0]}." for names in shared)


def _group_layers(layers: list[str], size: int, separate: Collection[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for layer in layers:
        previous = groups[-1][-1] if groups and len(groups[-1]) < size else None
        is_neighbour = previous is not None and _split_layer(previous)[0] == _split_layer(layer)[0]
        if is_neighbour and previous not in separate and layer not in separate:
            groups[-1].append(layer)
        else:
            groups.append([layer])
    return groups


def _measure_layer(history: History, indexes: list[int]) -> list[float]:
    """Return the relative change of a layer's trained matrices. The gains of its norms would outweigh them."""
    trained = [index for index in indexes if (history.update[index] > 0).any()] or indexes
    chosen = [index for index in trained if len(history.rows[index].shape) > 1] or trained
    change, previous = history["change_squares"][chosen], shifted(history["squares"][chosen])
    previous_total = np.nansum(previous, axis=0, where=~np.isnan(change))
    with np.errstate(all="ignore"):
        relative = np.sqrt(np.nansum(change, axis=0) / np.where(previous_total > 0, previous_total, math.nan))
    is_non_finite = history.is_non_finite[indexes].any(axis=0)
    changes: list[float] = np.where(is_non_finite, math.inf, relative)[1:].tolist()
    return changes


def format_change(change: float | None) -> str:
    """Return a relative change in a few characters, such as "0.31%" or, from ten times the norm on, "24x"."""
    if change is None:
        return "-"
    if math.isinf(change):
        return "NaN"
    if change >= 10:
        return f"{change:,.0f}x" if change < 1e4 else f"{change:.0e}x"
    if change >= 0.0995:
        return f"{change:.0%}"
    return f"{100 * change:.2g}%" if change >= 1e-4 or change == 0 else "<0.01%"
