"""Deciding whether values that are NaN, infinite or implausibly large are damage."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.transfer.executor import read_float32
from shardmend.checkpoints.transfer.values import NON_FINITE_KINDS, Anomaly
from shardmend.findings import catalogue
from shardmend.findings.formatting import format_names
from shardmend.models.names import is_parameter_name
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import StoredArray
from shardmend.tensors.geometry import first_band
from shardmend.tensors.tensor import Tensor

_RANGE_TRACKERS = ("min_val", "max_val")
"""Quantisation observers start at plus and minus infinity."""
_LIMIT_WORDS = frozenset({"best", "min", "max", "lower", "upper", "bound", "limit"})
"""Words in the name of a buffer that may well start at infinity, as `best_loss` does."""
_SAMPLE_ELEMENTS = 1 << 18
_MAX_DISTINCT_MASK_VALUES = 2
_MIN_INFINITE_SHARE_OF_MASK = 1 / 4

_Assessment = Literal["damage", "probable damage", "probably intended"]


def may_be_infinite(name: str, tensor: Tensor) -> bool:
    """Return whether this is a mask or another buffer, in which infinities are normal."""
    leaf = name.rpartition(".")[2]
    return tensor.role == "buffer" or (tensor.role == "unknown" and ("mask" in leaf or leaf in _RANGE_TRACKERS))


def report_bad_values(
    storage: Storage,
    anomalies: Iterable[tuple[str, StoredArray, Anomaly]],
    tensors: Mapping[str, Tensor],
    damage: Damage,
) -> None:
    """Add to `damage` the anomalies that a trained model would not hold."""
    non_finite: dict[tuple[str, _Assessment], list[tuple[str, StoredArray, Anomaly]]] = defaultdict(list)
    huge: dict[str, list[tuple[str, StoredArray]]] = defaultdict(list)
    for name, array, kind in anomalies:
        if kind in NON_FINITE_KINDS:
            if assessment := _assess_non_finite(storage, name, tensors[name], array, kind):
                non_finite[array.file, assessment].append((name, array, kind))
        elif kind in ("+huge", "-huge") and _should_be_small(name, tensors[name], kind):
            huge[array.file].append((name, array))
    for (file, assessment), group in sorted(non_finite.items()):
        _report_non_finite(damage, file, assessment, group)
    for file, arrays in sorted(huge.items()):
        names = sorted({name for name, _ in arrays})
        message = f"The file holds values far too large for a trained weight in {format_names(names)}."
        if damage.add_heuristic_finding(catalogue.HUGE_VALUES(message, file, tensors=names, heuristic=True)):
            for _, array in arrays:
                damage.mark_array_corrupt(array)


def _should_be_small(name: str, tensor: Tensor, kind: Anomaly) -> bool:
    if tensor.role in ("buffer", "moment") or may_be_infinite(name, tensor):
        return False
    if name.endswith(("weight", "bias")) and is_parameter_name(name, len(tensor.shape)):
        return True
    # The name says nothing. A mask is hugely negative, and counters and statistics are vectors.
    return kind == "+huge" and len(tensor.shape) > 1 and "scale" not in name and not _is_limit(name)


def _is_limit(name: str) -> bool:
    return not _LIMIT_WORDS.isdisjoint(name.rpartition(".")[2].split("_"))


def _assess_non_finite(
    storage: Storage, name: str, tensor: Tensor, array: StoredArray, kind: Anomaly
) -> _Assessment | None:
    if kind != "nan" and may_be_infinite(name, tensor):
        return None
    if tensor.role == "buffer" and "running_" not in name:
        # A single statistic may start as NaN on purpose.
        return "probably intended" if tensor.numel == 1 else "probable damage"
    may_be_buffer = tensor.role == "unknown" and not is_parameter_name(name, len(tensor.shape))
    if kind == "nan" or not may_be_buffer:
        return "damage"
    if _is_limit(name):
        return "probably intended"
    if kind == "-inf" and _looks_like_mask(storage, array):
        return "probably intended"
    return "probable damage"


def _looks_like_mask(storage: Storage, array: StoredArray) -> bool:
    """Return whether an array with -inf in it has few distinct values, where trained values nearly all differ."""
    if not array.dtype.castable:  # 8-bit weights are scaled so that they stay finite
        return True
    values = read_float32(storage, [first_band(array, _SAMPLE_ELEMENTS)])
    infinite_share = int(np.isinf(values).sum()) / len(values)
    return len(np.unique(values)) <= _MAX_DISTINCT_MASK_VALUES or infinite_share >= _MIN_INFINITE_SHARE_OF_MASK


def _report_non_finite(
    damage: Damage, file: str, assessment: _Assessment, anomalies: list[tuple[str, StoredArray, Anomaly]]
) -> None:
    names = sorted({name for name, _, _ in anomalies})
    values = " and ".join(sorted({"NaN" if kind == "nan" else kind for _, _, kind in anomalies}))
    message = f"The file holds {values} in {format_names(names)}."
    if assessment == "probably intended":
        message += " That is normal for a mask, a limit or a statistic that has no value yet."
        damage.findings.append(catalogue.NON_FINITE(message, file, tensors=names, severity="warning"))
        return
    finding = catalogue.NON_FINITE(message, file, tensors=names, heuristic=assessment != "damage")
    if damage.add_heuristic_finding(finding):
        for _, array, _ in anomalies:
            damage.mark_array_corrupt(array)
