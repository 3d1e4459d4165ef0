"""Judging the values that a pass found to be NaN, infinite or implausibly large."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from shardmend.findings import catalogue
from shardmend.findings.words import some
from shardmend.recovery.damage import Damage
from shardmend.storage.base import Storage
from shardmend.tensors.description import Tensor
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.geometry import bands, crop, whole
from shardmend.tensors.names import is_parameter_name
from shardmend.tensors.pieces import Array
from shardmend.transfer.executor import Executor, produce
from shardmend.transfer.plan import Source
from shardmend.transfer.values import NON_FINITE_KINDS, Oddity

_RANGE_TRACKERS = ("min_val", "max_val")
"""Quantisation observers start at plus and minus infinity."""
_LIMITS = frozenset({"best", "min", "max", "lower", "upper", "bound", "limit"})
"""Words in the name of a buffer that may well start at infinity, as `best_loss` does."""
_SAMPLE_ELEMENTS = 1 << 18

_Judgement = Literal["damage", "probable damage", "probably meant"]


def may_be_infinite(name: str, tensor: Tensor) -> bool:
    """Return whether this is a mask or another buffer, in which infinities are normal."""
    leaf = name.rpartition(".")[2]
    return tensor.role == "buffer" or (tensor.role == "unknown" and ("mask" in leaf or leaf in _RANGE_TRACKERS))


def judge_values(
    storage: Storage, oddities: Iterable[tuple[str, Array, Oddity]], tensors: Mapping[str, Tensor], damage: Damage
) -> None:
    """Add to `damage` the unusual values that a trained model would not hold."""
    non_finite: dict[tuple[str, _Judgement], list[tuple[str, Array, Oddity]]] = defaultdict(list)
    huge: dict[str, list[tuple[str, Array]]] = defaultdict(list)
    for name, array, kind in oddities:
        if kind in NON_FINITE_KINDS:
            if judgement := _judge_non_finite(storage, name, tensors[name], array, kind):
                non_finite[array.record.file, judgement].append((name, array, kind))
        elif kind in ("+huge", "-huge") and _should_be_small(name, tensors[name], kind):
            huge[array.record.file].append((name, array))
    for (file, judgement), found in sorted(non_finite.items()):
        _report_non_finite(damage, file, judgement, found)
    for file, arrays in sorted(huge.items()):
        names = sorted({name for name, _ in arrays})
        message = f"The file holds values far too large for a trained weight in {some(names)}."
        if damage.suspect(catalogue.HUGE_VALUES(message, file, tensors=names, heuristic=True)):
            for _, array in arrays:
                damage.condemn_array(array)


def _should_be_small(name: str, tensor: Tensor, kind: Oddity) -> bool:
    if tensor.role in ("buffer", "moment") or may_be_infinite(name, tensor):
        return False
    if name.endswith(("weight", "bias")) and is_parameter_name(name, len(tensor.shape)):
        return True
    # The name says nothing. A mask is hugely negative, and counters and statistics are vectors.
    return kind == "+huge" and len(tensor.shape) > 1 and "scale" not in name and not _is_limit(name)


def _is_limit(name: str) -> bool:
    return not _LIMITS.isdisjoint(name.rpartition(".")[2].split("_"))


def _judge_non_finite(storage: Storage, name: str, tensor: Tensor, array: Array, kind: Oddity) -> _Judgement | None:
    if kind != "nan" and may_be_infinite(name, tensor):
        return None
    if tensor.role == "buffer" and "running_" not in name:
        # A single statistic may start as NaN on purpose.
        return "probably meant" if tensor.numel == 1 else "probable damage"
    may_be_buffer = tensor.role == "unknown" and not is_parameter_name(name, len(tensor.shape))
    if kind == "nan" or not may_be_buffer:
        return "damage"
    if _is_limit(name):
        return "probably meant"
    if kind == "-inf" and _looks_like_mask(storage, array):
        return "probably meant"
    return "probable damage"


def _looks_like_mask(storage: Storage, array: Array) -> bool:
    """Return whether an array with -inf in it has few distinct values, where trained values nearly all differ."""
    if not array.dtype.castable:  # 8-bit weights are scaled so that they stay finite
        return True
    sample = crop(array, *next(bands(array.shape, _SAMPLE_ELEMENTS)))
    values = np.frombuffer(produce(Executor(storage), [Source("", sample.shape, FLOAT32, whole(sample))]), np.float32)
    return len(np.unique(values)) <= 2 or int(np.isinf(values).sum()) >= len(values) / 4


def _report_non_finite(
    damage: Damage, file: str, judgement: _Judgement, found: list[tuple[str, Array, Oddity]]
) -> None:
    names = sorted({name for name, _, _ in found})
    values = " and ".join(sorted({kind.replace("nan", "NaN") for _, _, kind in found}))
    message = f"The file holds {values} in {some(names)}."
    if judgement == "probably meant":
        message += " That is normal for a mask, a limit or a statistic that has no value yet."
        damage.findings.append(catalogue.NON_FINITE(message, file, tensors=names, severity="warning"))
    elif damage.suspect(catalogue.NON_FINITE(message, file, tensors=names, heuristic=judgement != "damage")):
        for _, array, _ in found:
            damage.condemn_array(array)
