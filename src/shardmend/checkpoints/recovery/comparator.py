"""Deciding whether two tensors of one shape are equal, equal after rounding, or different.

Checksums prove most pairs equal without a look at the values. The rest are read a slice at a time, so memory does
not depend on their size. `_rounding_mismatches` is the one definition of "equal after rounding". `measure_distance`
applies it to two models, and `compare_replica` to the copies in one checkpoint.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardmend.checkpoints.transfer.executor import Executor, read_into_memory
from shardmend.checkpoints.transfer.plan import TensorSource
from shardmend.checkpoints.transfer.values import Caster
from shardmend.storage.base import Storage
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from shardmend.tensors.geometry import split_into_bands
from shardmend.tensors.slicing import ChunkSlicer

_BAND_ELEMENTS = 1 << 18
_INTERMEDIATE_TYPES = (FLOAT32, BFLOAT16, FLOAT16)
"""The types that values may have gone through. An export of 16-bit training weights may have been cast once more."""
_RELATIVE_TOLERANCE = 2**-8 + 2**-10
"""The largest gap between the bfloat16 and the float16 rounding of one value, relative to that value."""
_ABSOLUTE_TOLERANCE = 2**-24
"""The smallest float16."""
_MAX_ISOLATED_MISMATCHES = 2
_MIN_NUMEL_FOR_ISOLATED = 9

Agreement = Literal["equal", "rounded", "not finite", "primary zero", "replica zero", "isolated", "different"]
"""How a replica compares with its primary copy.

- equal: it is the primary copy in another type. rounded: it also went through a narrower type on the way.
- primary zero, replica zero: that side is zero wherever they differ.
- isolated: only one or two elements differ.
"""


@dataclass(frozen=True)
class Distance:
    """How far apart two tensors are."""

    kind: Literal["equal", "rounded", "different"]
    elements: int = 0
    """The number of elements that differ."""
    max_absolute: float | None = 0.0
    """The largest difference, or None if it is not finite."""
    relative: float | None = 0.0
    """The norm of the difference over the norm of the first tensor, or None if that is not finite."""


def measure_distance(storage: Storage, first: TensorSource, second: TensorSource) -> Distance:
    """Return the distance between two tensors, either of which may be the other after rounding."""
    dtypes = first.dtype, second.dtype
    # The explanations that still fit: which tensor (0 or 1) is the precise one, and the type that it was cast through.
    roundings = [(side, via) for side in (0, 1) for via in _INTERMEDIATE_TYPES] if first.dtype.castable else []
    # Neither 16-bit type contains the other, so both sides may be roundings of a third value.
    may_share_origin = set(dtypes) == {BFLOAT16, FLOAT16}
    elements, largest, squared_difference, squared_norm = 0, 0.0, 0.0, 0.0
    for values in zip(_read_bands(storage, first), _read_bands(storage, second), strict=True):
        with np.errstate(all="ignore"):
            differs = (values[0] != values[1]) & ~(np.isnan(values[0]) & np.isnan(values[1]))
            a, b = (np.abs(side) if side.dtype.kind == "c" else side.astype(np.float64) for side in values)
            finite = a[np.isfinite(a)]
            squared_norm += float(finite @ finite)
            if not differs.any():
                continue
            gaps = np.abs(a[differs] - b[differs])
            may_share_origin &= bool((gaps <= np.abs(a[differs]) * _RELATIVE_TOLERANCE + _ABSOLUTE_TOLERANCE).all())
            elements += len(gaps)
            squared_difference += float(gaps @ gaps)
            largest = max(largest, float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max()))
            # Only the values that differ have to be explained, because a repaired tensor may be rounded in part.
            differing = [side[differs] for side in values]
            roundings = [
                (side, via)
                for side, via in roundings
                if not _rounding_mismatches(differing[side], via, differing[1 - side], dtypes[1 - side]).any()
            ]
    if not elements:
        return Distance("equal")
    relative = math.sqrt(squared_difference / squared_norm) if squared_norm else math.inf
    return Distance(
        kind="rounded" if roundings or may_share_origin else "different",
        elements=elements,
        max_absolute=largest if math.isfinite(largest) else None,
        relative=relative if math.isfinite(relative) else None,
    )


def compare_replica(storage: Storage, primary: TensorSource, replica: TensorSource) -> Agreement:
    """Return how the values of a replica compare with those of its primary copy. Both have to be castable."""
    # For each intermediate type: the number of mismatches, and whether each side is zero at all of them.
    mismatch_counts, is_zero = np.zeros(len(_INTERMEDIATE_TYPES), int), np.ones((len(_INTERMEDIATE_TYPES), 2), bool)
    bands = (_read_bands(storage, source._replace(dtype=FLOAT32)) for source in (primary, replica))
    for primary_values, stored_values in zip(*bands, strict=True):
        if not (np.isfinite(primary_values).all() and np.isfinite(stored_values).all()):
            return "not finite"
        is_primary_narrower = primary.dtype.itemsize < replica.dtype.itemsize
        replica_values = _round_to(stored_values, primary.dtype) if is_primary_narrower else stored_values
        for index, via in enumerate(_INTERMEDIATE_TYPES):
            differs = _rounding_mismatches(primary_values, via, replica_values, replica.dtype)
            mismatch_counts[index] += np.count_nonzero(differs)
            is_zero[index] &= [not side[differs].any() for side in (primary_values, replica_values)]
        if mismatch_counts.min() > _MAX_ISOLATED_MISMATCHES and not is_zero.any():
            return "different"
    best = int(mismatch_counts.argmin())
    if not mismatch_counts[best]:
        return "equal" if _INTERMEDIATE_TYPES[best] == FLOAT32 else "rounded"
    if is_zero[best].any():
        return "primary zero" if is_zero[best, 0] else "replica zero"
    if mismatch_counts[best] <= _MAX_ISOLATED_MISMATCHES and math.prod(replica.shape) >= _MIN_NUMEL_FOR_ISOLATED:
        return "isolated"
    return "different"


def _rounding_mismatches(precise: NDArray[Any], via: DType, rounded: NDArray[Any], dtype: DType) -> NDArray[np.bool_]:
    """Return where `rounded` is not what `precise` becomes when it is cast to `via` and then to `dtype`."""
    mismatches: NDArray[np.bool_] = _round_to(_round_to(precise.astype(np.float32, copy=False), via), dtype) != rounded
    return mismatches


def _round_to(values: NDArray[np.float32], dtype: DType) -> NDArray[np.float32]:
    if dtype.itemsize >= FLOAT32.itemsize:
        return values
    narrow, wide, caster = np.empty(2 * len(values), np.uint8), np.empty_like(values), Caster()
    caster.cast(values.view(np.uint8), FLOAT32, narrow, dtype, has_nan=True)
    caster.cast(narrow, dtype, wide.view(np.uint8), FLOAT32)
    return wide


def _read_bands(storage: Storage, source: TensorSource) -> Iterator[NDArray[Any]]:
    """Yield a tensor's values in flat bands. 16-bit floats are widened to float32, and 8-bit floats are bytes."""
    if not math.prod(source.shape):
        return
    dtype = FLOAT32 if source.dtype in (BFLOAT16, FLOAT16) else source.dtype
    slicer = ChunkSlicer(source.shape, source.chunks)
    for band in split_into_bands(source.shape, _BAND_ELEMENTS):
        data = read_into_memory(Executor(storage), [TensorSource("", band.sizes, dtype, slicer.crop(band))])
        yield np.frombuffer(data, "uint8" if dtype.name.startswith("float8") else dtype.name)
