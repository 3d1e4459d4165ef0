"""Comparing the copies of weights, wholly or by samples. What a difference means is for `witnesses` to say.

A stale or misplaced file differs nearly everywhere, so between checksummed files a few samples are enough.
Only a whole comparison finds local damage in a file without checksums.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmend.recovery.damage import Damage
from shardmend.storage.base import Storage
from shardmend.tensors.description import Description, Tensor
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from shardmend.tensors.geometry import as_boxes, bands, crop, select, whole
from shardmend.tensors.names import is_parameter_name
from shardmend.tensors.pieces import Array
from shardmend.transfer.executor import Executor, produce
from shardmend.transfer.plan import Source, tasks_for
from shardmend.transfer.values import Caster

WHOLLY_UP_TO_ELEMENTS = 4_000_000
"""A model this small is compared wholly in any case."""
_SAMPLES_PER_PAIR = 12
"""For each pair of files that hold the same weights."""
_SAMPLE_ELEMENTS = 2048
_BAND_ELEMENTS = 1 << 18
_BATCH = 1024

Agreement = Literal["equal", "rounded", "not finite", "authority blank", "witness blank", "speck", "different"]
"""blank: where they differ, that side is zero. speck: one or two elements differ."""


class Sample(NamedTuple):
    name: str
    authority: Array
    witness: Array


def compare(storage: Storage, description: Description, damage: Damage, *, thorough: bool) -> dict[Sample, Agreement]:
    """`thorough` compares wholly wherever one side has no checksum."""
    outcomes: dict[Sample, Agreement] = {}
    samples = _samples(description, damage, thorough)
    while batch := list(islice(samples, _BATCH)):
        executor = Executor(storage)
        executor.run(tasks_for(None, 0, _sources(batch)), digest=True)
        for index, sample in enumerate(batch):
            same = executor.digest(f"{index}.0") == executor.digest(f"{index}.1")
            outcomes[sample] = "equal" if same else _agreement(storage, sample)
    return outcomes


def _sources(batch: list[Sample]) -> Iterator[Source]:
    for index, (_, *arrays) in enumerate(batch):
        narrower = min((array.dtype for array in reversed(arrays)), key=lambda dtype: dtype.itemsize)
        for side, array in enumerate(arrays):
            yield Source(f"{index}.{side}", array.shape, narrower, whole(array))


def comparable(description: Description) -> dict[str, Tensor]:
    """Buffers may differ between ranks, and so between copies."""
    return {
        name: tensor
        for name, tensor in description.stored_weights().items()
        if len(tensor.copies) > 1
        and all(copy.dtype.castable for copy in tensor.copies)
        and (tensor.role == "parameter" or (tensor.role == "unknown" and is_parameter_name(name, len(tensor.shape))))
    }


def is_small(description: Description) -> bool:
    return sum(tensor.numel for tensor in comparable(description).values()) <= WHOLLY_UP_TO_ELEMENTS


def _samples(description: Description, damage: Damage, thorough: bool) -> Iterator[Sample]:
    taken: Counter[tuple[str, str]] = Counter()
    small = is_small(description)

    def wholly(*arrays: Array) -> bool:
        return small or (thorough and not all(damage.is_verified(array.record) for array in arrays))

    for name, tensor in comparable(description).items():
        authority, *others = (damage.good(copy.pieces) for copy in tensor.copies if copy.origin != "filler")
        for theirs in others:
            for piece in authority:
                mine = piece.array.record.file
                if all(
                    taken[mine, a.record.file] >= _SAMPLES_PER_PAIR and not wholly(piece.array, a) for _, a in theirs
                ):
                    continue
                for box, array in as_boxes(tensor.shape, [piece]):
                    for offsets, other in select(as_boxes(tensor.shape, theirs), box):
                        if wholly(array, other):
                            yield Sample(name, crop(array, offsets, other.shape), other)
                        elif taken[mine, other.record.file] < _SAMPLES_PER_PAIR:
                            taken[mine, other.record.file] += 1
                            window = next(bands(other.shape, _SAMPLE_ELEMENTS))
                            yield Sample(name, crop(array, offsets, window.sizes), crop(other, *window))


def rounded(values: NDArray[np.float32], *dtypes: DType) -> NDArray[np.float32]:
    """The values after a trip through each type in turn."""
    for dtype in dtypes:
        if dtype.itemsize < 4:
            narrow, wide, caster = np.empty(2 * len(values), np.uint8), np.empty_like(values), Caster()
            caster.cast(values.view(np.uint8), FLOAT32, narrow, dtype, has_nan=True)
            caster.cast(narrow, dtype, wide.view(np.uint8), FLOAT32)
            values = wide
    return values


def _agreement(storage: Storage, sample: Sample) -> Agreement:
    """Look at the values themselves, where their checksums differ."""
    # An export of the 16-bit training weights may have been cast again before it was saved.
    routes = [(sample.witness.dtype,), (BFLOAT16, sample.witness.dtype), (FLOAT16, sample.witness.dtype)]
    counts, blank = np.zeros(len(routes), int), np.ones((len(routes), 2), bool)
    for band in bands(sample.witness.shape, _BAND_ELEMENTS):
        sources = [Source("", band.sizes, FLOAT32, whole(crop(array, *band))) for array in sample[1:]]
        mine, theirs = np.frombuffer(produce(Executor(storage), sources), np.float32).reshape(2, -1)
        if not (np.isfinite(mine).all() and np.isfinite(theirs).all()):
            return "not finite"
        theirs = (
            rounded(theirs, sample.authority.dtype)
            if sample.authority.dtype.itemsize < sample.witness.dtype.itemsize
            else theirs
        )
        for index, route in enumerate(routes):
            apart = rounded(mine, *route) != theirs
            counts[index] += np.count_nonzero(apart)
            blank[index] &= [not side[apart].any() for side in (mine, theirs)]
        if counts.min() > 2 and not blank.any():
            return "different"
    best = int(counts.argmin())
    if not counts[best]:
        return "rounded" if best else "equal"
    if blank[best].any():
        return "authority blank" if blank[best, 0] else "witness blank"
    return "speck" if counts[best] <= 2 and sample.witness.numel > 8 else "different"
