"""Turning tensors into tasks. Pure: no I/O, and tasks are plain values that any worker could be sent.

A task owns one contiguous range of one output file. Tasks are made lazily, so a plan of any size takes no
more memory than one tensor's pieces.
"""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmend.storage.base import Range
from shardmend.tensors.chunks import Box, ChecksumRange, Chunk, FlatRange, Shape, StoredArray
from shardmend.tensors.dtypes import FLOAT32, UINT8, DType
from shardmend.tensors.geometry import as_boxes, select, single_chunk, split_into_bands

CHUNK_BYTES = 1 << 20
"""Read, checked, cast and written at a time. Smaller costs more calls; larger falls out of the CPU's cache."""
BAND_BYTES = 2 << 20
"""Gathered at a time from column shards or strided views."""
TASK_BYTES = 16 << 20
"""Long enough for the kernel's read-ahead, and short enough to keep every thread busy to the end."""
TASK_MOVES = 1024


class LowRank(NamedTuple):
    """The product of two thin float32 matrices, to be added to a matrix."""

    left: NDArray[np.float32]
    right: NDArray[np.float32]


class TensorSource(NamedTuple):
    """A tensor to produce. Its pieces cover it exactly once."""

    key: str
    shape: Shape
    dtype: DType
    chunks: Iterable[Chunk]
    position_bytes: int = 0
    """Where it starts among the sources that share its key, and so one checksum."""
    update: LowRank | None = None

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Stream(NamedTuple):
    """Move an array that has no gaps."""

    key: str
    position_bytes: int
    """Within the produced tensor."""
    dtype: DType
    array: StoredArray
    chunk: StoredArray
    """The whole piece that `array` is part of, which is what a bad value condemns."""

    @property
    def size_bytes(self) -> int:
        return self.array.numel * self.dtype.itemsize


class Gather(NamedTuple):
    """Put a band of a tensor together from several arrays, each at its offsets within the band."""

    key: str
    position_bytes: int
    dtype: DType
    shape: Shape
    parts: list[tuple[Shape, StoredArray]]
    update: LowRank | None = None

    @property
    def size_bytes(self) -> int:
        return sum(array.numel for _, array in self.parts) * self.dtype.itemsize


class Verbatim(NamedTuple):
    """Write bytes that the plan itself holds, such as a header."""

    data: bytes

    @property
    def size_bytes(self) -> int:
        return len(self.data)


Move = Stream | Gather | Verbatim


class Task(NamedTuple):
    file: str | None
    """None to read and test only."""
    offset_bytes: int
    moves: list[Move]

    @property
    def size_bytes(self) -> int:
        return sum(move.size_bytes for move in self.moves)


def ranges_of(task: Task) -> Iterator[Range]:
    """What a task reads, in order. Of a strided view, that is everything from its first element to its last."""
    for move in task.moves:
        parts = move.parts if isinstance(move, Gather) else [((), move.array)] if isinstance(move, Stream) else []
        for _, array in parts:
            yield Range(array.file, array.offset_bytes, array.span_bytes)


def tasks_for(file: str | None, offset_bytes: int, sources: Iterable[TensorSource | bytes]) -> Iterator[Task]:
    """Produce the sources back to back, from `offset_bytes` on.

    Tasks end at multiples of TASK_BYTES in the file wherever they can: aligned writes are a fifth faster.
    """
    task, at = Task(file, offset_bytes, []), offset_bytes
    for source in sources:
        for move in _verbatim(source, at) if isinstance(source, bytes) else _moves(source, at):
            task.moves.append(move)
            at += move.size_bytes
            if at // TASK_BYTES > task.offset_bytes // TASK_BYTES or len(task.moves) >= TASK_MOVES:
                yield task
                task = Task(file, at, [])
    if task.moves:
        yield task


def _verbatim(data: bytes, offset_bytes: int) -> Iterator[Move]:
    for start in range(-(offset_bytes % TASK_BYTES), len(data), TASK_BYTES):
        if part := data[max(start, 0) : start + TASK_BYTES]:
            yield Verbatim(part)


def _moves(source: TensorSource, offset_bytes: int) -> Iterator[Move]:
    key, shape, dtype, _, base_bytes, update = source
    chunks = list(source.chunks)
    runs = [(region, array) for region, array in chunks if isinstance(region, FlatRange)]
    if len(runs) == len(chunks) and update is None:
        for run, array in sorted(runs, key=lambda pair: pair[0]):
            done = 0
            while done < run.numel:
                position_bytes = (run.start + done) * dtype.itemsize
                room_bytes = TASK_BYTES - (offset_bytes + position_bytes) % TASK_BYTES
                count = min(run.numel - done, -(-room_bytes // dtype.itemsize))
                yield Stream(key, base_bytes + position_bytes, dtype, array.view(done, (count,)), array)
                done += count
        return
    boxes, position_bytes = list(as_boxes(shape, chunks)), base_bytes
    widest = max(dtype.itemsize, FLOAT32.itemsize if update else 0, *(array.dtype.itemsize for _, array in boxes))
    for band in split_into_bands(shape, BAND_BYTES // widest):
        own = _within(update, band) if update else None
        yield Gather(key, position_bytes, dtype, band.sizes, list(select(boxes, band)), own)
        position_bytes += band.numel * dtype.itemsize


def _within(update: LowRank, band: Box) -> LowRank:
    rows, columns = (slice(offset, offset + size) for offset, size in zip(*band, strict=True))
    return LowRank(update.left[rows], update.right[:, columns])


def as_stored(key: str, array: StoredArray) -> TensorSource:
    return TensorSource(key, array.shape, array.dtype, single_chunk(array))


def raw_bytes(record: ChecksumRange, offset_bytes: int, size_bytes: int) -> TensorSource:
    """Part of a record that no tensor needs, and that has to be read for the record's checksum."""
    return as_stored("", StoredArray(record, offset_bytes, UINT8, (size_bytes,)))
