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

from shardmend.checkpoints.metadata import CheckpointMetadata
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.transfer.executor import Executor, produce
from shardmend.checkpoints.transfer.plan import TensorSource, tasks_for
from shardmend.checkpoints.transfer.values import Caster
from shardmend.models.names import is_parameter_name
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import StoredArray
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from shardmend.tensors.geometry import as_boxes, crop, select, single_chunk, split_into_bands
from shardmend.tensors.tensor import Tensor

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
    primary: StoredArray
    replica: StoredArray


def compare(
    storage: Storage, metadata: CheckpointMetadata, damage: Damage, *, thorough: bool
) -> dict[Sample, Agreement]:
    """`thorough` compares wholly wherever one side has no checksum."""
    outcomes: dict[Sample, Agreement] = {}
    samples = _samples(metadata, damage, thorough)
    while batch := list(islice(samples, _BATCH)):
        executor = Executor(storage)
        executor.run(tasks_for(None, 0, _sources(batch)), digest=True)
        for index, sample in enumerate(batch):
            same = executor.digest(f"{index}.0") == executor.digest(f"{index}.1")
            outcomes[sample] = "equal" if same else _agreement(storage, sample)
    return outcomes


def _sources(batch: list[Sample]) -> Iterator[TensorSource]:
    for index, (_, *arrays) in enumerate(batch):
        narrower = min((array.dtype for array in reversed(arrays)), key=lambda dtype: dtype.itemsize)
        for side, array in enumerate(arrays):
            yield TensorSource(f"{index}.{side}", array.shape, narrower, single_chunk(array))


def comparable(metadata: CheckpointMetadata) -> dict[str, Tensor]:
    """Buffers may differ between ranks, and so between copies."""
    return {
        name: tensor
        for name, tensor in metadata.stored_weights().items()
        if len(tensor.copies) > 1
        and all(copy.dtype.castable for copy in tensor.copies)
        and (tensor.role == "parameter" or (tensor.role == "unknown" and is_parameter_name(name, len(tensor.shape))))
    }


def is_small(metadata: CheckpointMetadata) -> bool:
    return sum(tensor.numel for tensor in comparable(metadata).values()) <= WHOLLY_UP_TO_ELEMENTS


def _samples(metadata: CheckpointMetadata, damage: Damage, thorough: bool) -> Iterator[Sample]:
    taken: Counter[tuple[str, str]] = Counter()
    small = is_small(metadata)

    def wholly(*arrays: StoredArray) -> bool:
        return small or (thorough and not all(damage.is_verified(array.checksum_range) for array in arrays))

    for name, tensor in comparable(metadata).items():
        primary, *others = (damage.good(copy.chunks) for copy in tensor.copies if copy.origin != "fallback")
        for theirs in others:
            for chunk in primary:
                mine = chunk.array.file
                if all(taken[mine, a.file] >= _SAMPLES_PER_PAIR and not wholly(chunk.array, a) for _, a in theirs):
                    continue
                for box, array in as_boxes(tensor.shape, [chunk]):
                    for offsets, other in select(as_boxes(tensor.shape, theirs), box):
                        if wholly(array, other):
                            yield Sample(name, crop(array, offsets, other.shape), other)
                        elif taken[mine, other.file] < _SAMPLES_PER_PAIR:
                            taken[mine, other.file] += 1
                            window = next(split_into_bands(other.shape, _SAMPLE_ELEMENTS))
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
    routes = [(sample.replica.dtype,), (BFLOAT16, sample.replica.dtype), (FLOAT16, sample.replica.dtype)]
    counts, blank = np.zeros(len(routes), int), np.ones((len(routes), 2), bool)
    for band in split_into_bands(sample.replica.shape, _BAND_ELEMENTS):
        sources = [TensorSource("", band.sizes, FLOAT32, single_chunk(crop(array, *band))) for array in sample[1:]]
        mine, theirs = np.frombuffer(produce(Executor(storage), sources), np.float32).reshape(2, -1)
        if not (np.isfinite(mine).all() and np.isfinite(theirs).all()):
            return "not finite"
        theirs = (
            rounded(theirs, sample.primary.dtype)
            if sample.primary.dtype.itemsize < sample.replica.dtype.itemsize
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
    return "speck" if counts[best] <= 2 and sample.replica.numel > 8 else "different"
