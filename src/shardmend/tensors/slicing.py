"""Any run of a tensor, out of the tensor's pieces, at a cost that does not grow with their number."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import starmap
from math import prod
from typing import NamedTuple

from shardmend.tensors.chunks import Box, Chunk, FlatRange, Shape, StoredArray
from shardmend.tensors.geometry import as_boxes, boxes_of, place_chunk, select
from shardmend.tensors.tensor import Tensor


class FlatSlice(NamedTuple):
    """Consecutive elements of a tensor or, with no tensor, that many zeros."""

    tensor: Tensor | None
    run: FlatRange


class LazyChunks(ABC):
    """Pieces that are runs, made on demand."""

    __slots__ = ()

    @abstractmethod
    def within(self, start: int, stop: int) -> Iterator[tuple[FlatRange, StoredArray]]:
        """In order, what the pieces hold of these elements."""

    def __iter__(self) -> Iterator[Chunk]:
        return starmap(Chunk, self.within(0, 1 << 63))


class _Runs(LazyChunks):
    def __init__(self, runs: list[tuple[FlatRange, StoredArray]]) -> None:
        self._runs = sorted(runs, key=lambda pair: pair[0])

    def within(self, start: int, stop: int) -> Iterator[tuple[FlatRange, StoredArray]]:
        for index in range(bisect_right(self._runs, start, key=lambda pair: pair[0].stop), len(self._runs)):
            run, array = self._runs[index]
            if run.start >= stop:
                return
            common = FlatRange(max(run.start, start), min(run.stop, stop))
            yield common, array.view(common.start - run.start, (common.numel,))


class ChunkSlicer:
    def __init__(self, shape: Shape, chunks: Iterable[Chunk]) -> None:
        self._shape, self._boxes = shape, list[tuple[Box, StoredArray]]()
        self._rule = chunks if isinstance(chunks, LazyChunks) else None
        if self._rule is None:
            held = list(chunks)
            runs = [(region, array) for region, array in held if isinstance(region, FlatRange)]
            if len(runs) == len(held):
                self._rule = _Runs(runs)
            else:
                self._boxes = list(as_boxes(shape, held))

    def blocks(self, run: FlatRange) -> Iterator[tuple[Shape, list[Chunk]]]:
        """Small tensors, with their pieces, whose elements are the run's when they are laid end to end."""
        if self._rule:
            chunks = self._rule.within(*run)
            yield (run.numel,), [Chunk(FlatRange(at[0] - run.start, at[1] - run.start), array) for at, array in chunks]
            return
        for box in boxes_of(self._shape, run):
            yield box.sizes, [place_chunk(box.sizes, offsets, array) for offsets, array in select(self._boxes, box)]


def unflatten(flat: Tensor, start: int, shape: Shape) -> Tensor:
    """The tensor of this shape that lies in a flat one."""
    run = FlatRange(start, start + prod(shape))
    copies = (
        copy._replace(
            chunks=[chunk for _, chunks in ChunkSlicer(flat.shape, copy.chunks).blocks(run) for chunk in chunks]
        )
        for copy in flat.copies
    )
    return Tensor(shape, tuple(copies), flat.role)
