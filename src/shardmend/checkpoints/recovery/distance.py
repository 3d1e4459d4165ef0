"""How far apart two tensors of one shape are, a band at a time."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardmend.checkpoints.recovery.comparing import rounded
from shardmend.checkpoints.transfer.executor import Executor, produce
from shardmend.checkpoints.transfer.plan import TensorSource
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import Box
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from shardmend.tensors.geometry import as_boxes, place_chunk, select, split_into_bands

_BAND_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Distance:
    kind: Literal["equal", "rounded", "different"]
    elements: int = 0
    """How many differ."""
    max_absolute: float | None = 0.0
    relative: float | None = 0.0
    """The norm of the difference over the norm of the first. None, as `max_absolute` is, if that is not finite."""


def measure(storage: Storage, first: TensorSource, second: TensorSource) -> Distance:
    # Either may be the other after a trip through 16 bits, whatever types they are stored in now.
    routes = [(side, via) for side in (0, 1) for via in (FLOAT32, BFLOAT16, FLOAT16)] if first.dtype.castable else []
    # Neither 16-bit type holds the other. They are one value rounded twice if they lie within half a place of each.
    are_cousins = {first.dtype, second.dtype} == {BFLOAT16, FLOAT16}
    elements, largest, squares, norm = 0, 0.0, 0.0, 0.0
    for band in split_into_bands(first.shape, _BAND_ELEMENTS) if math.prod(first.shape) else ():
        values = [_band_of(storage, source, band) for source in (first, second)]
        with np.errstate(all="ignore"):
            apart = (values[0] != values[1]) & ((values[0] == values[0]) | (values[1] == values[1]))
            a, b = (np.abs(side) if side.dtype.kind == "c" else side.astype(np.float64) for side in values)
            finite = a[np.isfinite(a)]
            norm += float(finite @ finite)
            if apart.any():
                gaps = np.abs(a[apart] - b[apart])
                are_cousins &= bool((gaps <= np.abs(a[apart]) * (2**-8 + 2**-10) + 2**-24).all())
                elements, squares = elements + len(gaps), squares + float(gaps @ gaps)
                largest = max(largest, float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max()))
                # Only the values that differ need be explained: a repaired tensor may be rounded in part.
                held = [side[apart] for side in values]
                routes = [
                    (side, via)
                    for side, via in routes
                    if np.array_equal(
                        rounded(held[side].astype(np.float32), via, (first, second)[1 - side].dtype), held[1 - side]
                    )
                ]
    if not elements:
        return Distance("equal")
    relative = math.sqrt(squares / norm) if norm else math.inf
    return Distance(
        "rounded" if routes or are_cousins else "different",
        elements,
        *(x if math.isfinite(x) else None for x in (largest, relative)),
    )


def _band_of(storage: Storage, source: TensorSource, band: Box) -> NDArray[Any]:
    dtype = source.dtype if not source.dtype.castable or source.dtype == FLOAT64 else FLOAT32
    chunks = [
        place_chunk(band.sizes, offsets, array)
        for offsets, array in select(as_boxes(source.shape, source.chunks), band)
    ]
    data = produce(Executor(storage), [TensorSource("", band.sizes, dtype, chunks)])
    return np.frombuffer(data, "uint8" if dtype.name.startswith("float8") else dtype.name)
