"""One interface to the chunks of a tensor, whether they are listed or computed on demand.

A `Chunk` takes about 400 bytes, and 90,000 tensors on 512 ZeRO-3 ranks have 46 million of them. ZeRO's chunks follow
from a formula, so they are only computed when they are used. Code that goes through `as_chunks` keeps them that way.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import cast

from shardmend.tensors.chunks import Box, ChecksumRange, Chunk, FlatRange, Region, Shape, StoredArray
from shardmend.tensors.geometry import bounding_range, intersect_chunks

Extent = tuple[int, int, StoredArray, int]
"""A chunk in a cheaper form: its start and stop in the tensor, an array that holds it, and its index in that array."""

UNBOUNDED = 1 << 63
"""An index beyond the end of any tensor or file."""


class Chunks(ABC):
    """Chunks of one tensor that do not overlap. They can be iterated any number of times."""

    __slots__ = ()

    @abstractmethod
    def __iter__(self) -> Iterator[Chunk]: ...

    def within(self, shape: Shape, region: Region) -> Iterator[Chunk]:
        """Yield the parts of the chunks that lie in a region. They keep their place in the tensor of this shape."""
        return intersect_chunks(shape, self, region)

    @property
    def numel(self) -> int:
        """The number of elements that the chunks hold, which is less than the tensor's if files are missing."""
        return sum(chunk.region.numel for chunk in self)

    def stored_arrays(self) -> Iterator[StoredArray]:
        """Yield an array that contains each chunk. It may contain more, such as a rank's whole flat buffer."""
        return (chunk.array for chunk in self)

    def checksum_ranges(self) -> Iterator[ChecksumRange]:
        """Yield the checksum range of each chunk."""
        return (array.checksum_range for array in self.stored_arrays())


class FlatChunks(Chunks):
    """Chunks whose regions are all flat ranges, so that a region is found without a search through all of them."""

    __slots__ = ()

    @abstractmethod
    def extents(self, start: int = 0, stop: int = UNBOUNDED) -> Iterator[Extent]:
        """Yield, in order, the parts of the chunks that lie between two indexes of the flattened tensor."""

    def between(self, start: int, stop: int) -> Iterator[Chunk]:
        """Yield the same parts as `extents`, as chunks."""
        for low, high, array, index in self.extents(start, stop):
            yield Chunk(FlatRange(low, high), array.view(index, (high - low,)))

    def __iter__(self) -> Iterator[Chunk]:
        return self.between(0, UNBOUNDED)

    def within(self, shape: Shape, region: Region) -> Iterator[Chunk]:
        bounds = bounding_range(shape, region)
        chunks = self.between(*bounds)
        return chunks if bounds.numel == region.numel else intersect_chunks(shape, chunks, region)

    @property
    def numel(self) -> int:
        return sum(stop - start for start, stop, _, _ in self.extents())

    def stored_arrays(self) -> Iterator[StoredArray]:
        return map(itemgetter(2), self.extents())


@dataclass(frozen=True, slots=True)
class ChunkSelection(FlatChunks):
    """The parts of other chunks that lie in some disjoint, sorted ranges."""

    source: FlatChunks
    ranges: Sequence[FlatRange]

    def extents(self, start: int = 0, stop: int = UNBOUNDED) -> Iterator[Extent]:
        for index in range(bisect_right(self.ranges, start, key=itemgetter(1)), len(self.ranges)):
            low, high = self.ranges[index]
            if low >= stop:
                return
            yield from self.source.extents(max(low, start), min(high, stop))


@dataclass(frozen=True, slots=True)
class ChunkUnion(Chunks):
    """The chunks of several copies that hold different parts of a tensor."""

    parts: Sequence[Chunks]

    def __iter__(self) -> Iterator[Chunk]:
        return chain.from_iterable(self.parts)

    def within(self, shape: Shape, region: Region) -> Iterator[Chunk]:
        return chain.from_iterable(part.within(shape, region) for part in self.parts)

    def stored_arrays(self) -> Iterator[StoredArray]:
        return chain.from_iterable(part.stored_arrays() for part in self.parts)


@dataclass(frozen=True, slots=True)
class _ChunkList(Chunks):
    chunks: Sequence[Chunk]

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self.chunks)


@dataclass(frozen=True, slots=True)
class _SortedChunkList(FlatChunks):
    chunks: Sequence[Chunk]

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self.chunks)

    def extents(self, start: int = 0, stop: int = UNBOUNDED) -> Iterator[Extent]:
        chunks = cast("Sequence[tuple[FlatRange, StoredArray]]", self.chunks)
        for index in range(bisect_right(chunks, start, key=lambda chunk: chunk[0].stop), len(chunks)):
            (low, high), array = chunks[index]
            first, last = max(low, start), min(high, stop)
            if low >= stop:
                return
            if first < last:
                yield first, last, array, first - low


def as_chunks(chunks: Iterable[Chunk]) -> Chunks:
    """Return the `Chunks` interface of a copy's or a read plan's chunks. A list that is in order is not copied."""
    if isinstance(chunks, (list, tuple)):
        if any(isinstance(region, Box) for region, _ in chunks):
            return _ChunkList(chunks)
        ordered = sorted(chunks, key=itemgetter(0))
        return _SortedChunkList(chunks if ordered == list(chunks) else ordered)
    return chunks if isinstance(chunks, Chunks) else as_chunks(list(chunks))
