"""Turning tensors into tasks. This does no I/O, and tasks are plain values that can be sent to any worker.

A task owns one contiguous range of one output file, and fills it with a list of moves. A tensor that is stored in
flat ranges is streamed chunk by chunk. Any other tensor is gathered in bands of consecutive elements. Tasks are made
lazily, so a plan of any size takes no more memory than the chunks of one tensor.
"""

from collections.abc import Iterable, Iterator
from math import prod
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmend.storage.base import Range
from shardmend.tensors.chunks import Box, ChecksumRange, Chunk, FlatRange, Shape, StoredArray
from shardmend.tensors.dtypes import FLOAT32, UINT8, DType
from shardmend.tensors.geometry import as_boxes, select, single_chunk, split_into_bands
from shardmend.tensors.slicing import ChunkSlicer
from shardmend.tensors.views import ViewChunks

BUFFER_BYTES = 1 << 20
"""How much is read, tested, cast and written at a time. Less costs more calls, and more falls out of the CPU cache."""
BAND_BYTES = 2 << 20
"""How much is gathered at a time from column shards or strided views."""
TASK_BYTES = 16 << 20
"""The output of one task: long enough for the kernel to read ahead, and short enough to keep every thread busy."""
TRANSPOSED_BAND_BYTES = TASK_BYTES
"""How much is gathered at a time from a transposed array. Each band needs a piece of every stored row."""
_MAX_TASK_MOVES = 1024
_MAX_LISTED_VIEW_ELEMENTS = 1 << 27
"""A view may have a chunk for each row, so the chunks of a larger one are listed a part at a time."""


class LowRank(NamedTuple):
    """The product of two thin float32 matrices, to be added to a matrix."""

    left: NDArray[np.float32]
    right: NDArray[np.float32]


class TensorSource(NamedTuple):
    """A tensor to produce. Its chunks cover it exactly once, and are cast to `dtype`."""

    key: str
    shape: Shape
    dtype: DType
    chunks: Iterable[Chunk]
    position_bytes: int = 0
    """The offset of this source among those that have the same key, and therefore share one CRC."""
    update: LowRank | None = None

    @property
    def size_bytes(self) -> int:
        """The size of the output."""
        return prod(self.shape) * self.dtype.itemsize


class Stream(NamedTuple):
    """A move that copies a contiguous array."""

    key: str
    position_bytes: int
    """The offset within the produced tensor."""
    dtype: DType
    array: StoredArray
    chunk_array: StoredArray
    """The whole chunk that `array` is a part of. A bad value marks all of it as corrupt."""

    @property
    def size_bytes(self) -> int:
        """The size of the output."""
        return self.array.numel * self.dtype.itemsize


class Gather(NamedTuple):
    """A move that assembles a band of a tensor from several arrays, each at its offsets within the band."""

    key: str
    position_bytes: int
    dtype: DType
    shape: Shape
    parts: list[tuple[Shape, StoredArray]]
    update: LowRank | None = None

    @property
    def size_bytes(self) -> int:
        """The size of the output."""
        return sum(array.numel for _, array in self.parts) * self.dtype.itemsize


class Verbatim(NamedTuple):
    """A move that writes bytes that the plan itself holds, such as a header."""

    data: bytes

    @property
    def size_bytes(self) -> int:
        """The size of the output."""
        return len(self.data)


Move = Stream | Gather | Verbatim


class Task(NamedTuple):
    """The moves that fill one contiguous range of an output file."""

    file: str | None
    """The output file, or None to only read and test the data."""
    offset_bytes: int
    moves: list[Move]

    @property
    def size_bytes(self) -> int:
        """The size of the output."""
        return sum(move.size_bytes for move in self.moves)


def input_ranges(task: Task) -> Iterator[Range]:
    """Yield the ranges that a task reads, in order. Of a strided view, that is its whole span."""
    for move in task.moves:
        if isinstance(move, Stream):
            yield Range(move.array.file, move.array.offset_bytes, move.array.span_bytes)
        elif isinstance(move, Gather):
            yield from (Range(array.file, array.offset_bytes, array.span_bytes) for _, array in move.parts)


def tasks_for(file: str | None, offset_bytes: int, sources: Iterable[TensorSource | bytes]) -> Iterator[Task]:
    """Yield the tasks that write the sources back to back, from `offset_bytes` on.

    Tasks end at multiples of TASK_BYTES in the file wherever they can: aligned writes are a fifth faster.
    """
    task, end = Task(file, offset_bytes, []), offset_bytes
    for source in sources:
        moves = _verbatim_moves(source, end) if isinstance(source, bytes) else _tensor_moves(source, end)
        for move in moves:
            task.moves.append(move)
            end += move.size_bytes
            if end // TASK_BYTES > task.offset_bytes // TASK_BYTES or len(task.moves) >= _MAX_TASK_MOVES:
                yield task
                task = Task(file, end, [])
    if task.moves:
        yield task


def _verbatim_moves(data: bytes, offset_bytes: int) -> Iterator[Move]:
    for start in range(-(offset_bytes % TASK_BYTES), len(data), TASK_BYTES):
        if part := data[max(start, 0) : start + TASK_BYTES]:
            yield Verbatim(part)


def _tensor_moves(source: TensorSource, offset_bytes: int) -> Iterator[Move]:
    if not isinstance(source.chunks, ViewChunks) or source.update or prod(source.shape) <= _MAX_LISTED_VIEW_ELEMENTS:
        yield from _listed_moves(source, offset_bytes)
        return
    slicer, done_bytes = ChunkSlicer(source.shape, source.chunks), 0
    for band in split_into_bands(source.shape, _MAX_LISTED_VIEW_ELEMENTS):
        part = TensorSource(source.key, band.sizes, source.dtype, slicer.crop(band), source.position_bytes + done_bytes)
        yield from _listed_moves(part, offset_bytes + done_bytes)
        done_bytes += part.size_bytes


def _listed_moves(source: TensorSource, offset_bytes: int) -> Iterator[Move]:
    key, dtype, chunks = source.key, source.dtype, list(source.chunks)
    flat_chunks = [(region, array) for region, array in chunks if isinstance(region, FlatRange)]
    if len(flat_chunks) < len(chunks) or source.update:
        yield from _gather_moves(source, list(as_boxes(source.shape, chunks)))
        return
    for region, array in sorted(flat_chunks, key=itemgetter(0)):
        done = 0
        while done < region.numel:
            position_bytes = (region.start + done) * dtype.itemsize
            room_bytes = TASK_BYTES - (offset_bytes + position_bytes) % TASK_BYTES
            count = min(region.numel - done, -(-room_bytes // dtype.itemsize))
            yield Stream(key, source.position_bytes + position_bytes, dtype, array.view(done, (count,)), array)
            done += count


def _gather_moves(source: TensorSource, boxes: list[tuple[Box, StoredArray]]) -> Iterator[Move]:
    dtype, update, position_bytes = source.dtype, source.update, source.position_bytes
    widest = max(dtype.itemsize, FLOAT32.itemsize if update else 0, *(array.dtype.itemsize for _, array in boxes))
    band_numel = BAND_BYTES // widest
    if not update and any(array.is_transposed for _, array in boxes):
        band_numel = TRANSPOSED_BAND_BYTES // dtype.itemsize
    for band in split_into_bands(source.shape, band_numel):
        band_update = _crop_update(update, band) if update else None
        yield Gather(source.key, position_bytes, dtype, band.sizes, list(select(boxes, band)), band_update)
        position_bytes += band.numel * dtype.itemsize


def _crop_update(update: LowRank, band: Box) -> LowRank:
    rows, columns = (slice(offset, offset + size) for offset, size in zip(*band, strict=True))
    return LowRank(update.left[rows], update.right[:, columns])


def array_source(array: StoredArray, key: str = "", dtype: DType | None = None) -> TensorSource:
    """Return a source that produces one array, by default in its stored type."""
    return TensorSource(key, array.shape, dtype or array.dtype, single_chunk(array))


def raw_bytes(checksum_range: ChecksumRange, offset_bytes: int, size_bytes: int) -> TensorSource:
    """Return a source that produces part of a checksum range as plain bytes."""
    return array_source(StoredArray(checksum_range, offset_bytes, UINT8, (size_bytes,)))
