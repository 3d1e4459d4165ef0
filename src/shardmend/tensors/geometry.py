"""The arithmetic of regions: converting, intersecting and subtracting them.

Flat ranges are the cheap form, and most layouts need nothing else, because a slice along the first axis is a flat
range too. Boxes describe column shards and strided views. Where the two meet, the flat ranges are turned into boxes.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import product
from math import prod
from operator import itemgetter, mul, sub

from shardmend.tensors.chunks import Box, Chunk, FlatRange, Region, Shape, StoredArray, row_major_strides


def _flat_index(index: Iterable[int], strides: Shape) -> int:
    return sum(map(mul, index, strides))


def place_chunk(shape: Shape, offsets: Shape, array: StoredArray) -> Chunk:
    """Return the chunk for an array at `offsets` in a tensor. Its region is a flat range wherever that is possible."""
    first_wide = next((axis for axis, size in enumerate(array.shape) if size != 1), len(shape))
    if array.strides is None and array.shape[first_wide + 1 :] == shape[first_wide + 1 :]:
        start = _flat_index(offsets, row_major_strides(shape))
        return Chunk(FlatRange(start, start + array.numel), array)
    return Chunk(Box(offsets, array.shape), array)


def single_chunk(array: StoredArray) -> tuple[Chunk, ...]:
    """Return the chunks of a tensor that is stored as one array."""
    return (place_chunk(array.shape, (0,) * len(array.shape), array),) if array.numel else ()


def is_in_bounds(shape: Shape, box: Box) -> bool:
    """Return whether a box lies inside a tensor of this shape."""
    if not len(shape) == len(box.offsets) == len(box.sizes):
        return False
    return all(offset + size <= limit for limit, offset, size in zip(shape, box.offsets, box.sizes, strict=True))


def bounding_range(shape: Shape, region: Region) -> FlatRange:
    """Return the flat range from the first element of a region to its last."""
    if isinstance(region, FlatRange):
        return region
    if not region.numel:
        return FlatRange(0, 0)
    strides = row_major_strides(shape)
    start = _flat_index(region.offsets, strides)
    return FlatRange(start, start + _flat_index((size - 1 for size in region.sizes), strides) + 1)


def join_ranges(ranges: Iterable[tuple[int, int]]) -> list[FlatRange]:
    """Return sorted ranges with those that touch or overlap joined."""
    joined: list[list[int]] = []
    for start, stop in ranges:
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(stop, joined[-1][1])
        else:
            joined.append([start, stop])
    return [FlatRange(start, stop) for start, stop in joined]


def gaps_between(ranges: Iterable[tuple[int, int]], start: int, stop: int) -> Iterator[FlatRange]:
    """Yield what the disjoint, sorted ranges leave out between `start` and `stop`. Each has to reach into that span."""
    for low, high in ranges:
        if start < low:
            yield FlatRange(start, low)
        start = high
    if start < stop:
        yield FlatRange(start, stop)


def boxes_of(shape: Shape, region: Region) -> Iterator[Box]:
    """Yield a region as boxes, in row-major order. A flat range gives fewer than two for each axis."""
    if isinstance(region, Box):
        yield region
        return
    if not shape:
        yield Box((), ())
        return
    strides = row_major_strides(shape)
    start, stop = region
    while start < stop:
        index = tuple(start // stride % size for size, stride in zip(shape, strides, strict=True))
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min(shape[axis] - index[axis], (stop - start) // strides[axis])
        yield Box(index, (1,) * axis + (count,) + shape[axis + 1 :])
        start += count * strides[axis]


def as_boxes(shape: Shape, chunks: Iterable[Chunk]) -> Iterator[tuple[Box, StoredArray]]:
    """Yield the chunks as boxes, each with an array of the box's shape."""
    for region, array in chunks:
        if isinstance(region, Box):
            yield region, array
            continue
        skip = 0
        for box in boxes_of(shape, region):
            yield box, array.view(skip, box.sizes)
            skip += box.numel


def _intersect(first: Box, second: Box) -> Box | None:
    offsets, sizes = [], []
    for start_a, size_a, start_b, size_b in zip(*first, *second, strict=True):
        start, stop = max(start_a, start_b), min(start_a + size_a, start_b + size_b)
        if stop <= start:
            return None
        offsets.append(start)
        sizes.append(stop - start)
    return Box(tuple(offsets), tuple(sizes))


def _offsets_within(outer: Box, inner: Box) -> Shape:
    return tuple(map(sub, inner.offsets, outer.offsets))


def crop(array: StoredArray, offsets: Shape, sizes: Shape) -> StoredArray:
    """Return the part of an array that has these offsets and sizes."""
    strides = array.strides or row_major_strides(array.shape)
    return array.view(_flat_index(offsets, strides), sizes, strides)


def select(boxes: Iterable[tuple[Box, StoredArray]], window: Box) -> Iterator[tuple[Shape, StoredArray]]:
    """Yield the parts of the boxes that lie in `window`, each as its offsets within the window and its array."""
    for box, array in boxes:
        if common := _intersect(box, window):
            yield _offsets_within(window, common), crop(array, _offsets_within(box, common), common.sizes)


def intersect_chunks(shape: Shape, chunks: Iterable[Chunk], region: Region) -> Iterator[Chunk]:
    """Yield the parts of the chunks that lie in a region. They keep their place in the tensor."""
    windows = list(boxes_of(shape, region))
    for box, array in as_boxes(shape, chunks):
        for window in windows:
            if common := _intersect(box, window):
                yield _cut_chunk(shape, box, array, common)


def _cut_chunk(shape: Shape, box: Box, array: StoredArray, part: Box) -> Chunk:
    return place_chunk(shape, part.offsets, crop(array, _offsets_within(box, part), part.sizes))


def split_into_bands(shape: Shape, max_numel: int) -> Iterator[Box]:
    """Cut a tensor, in order, into bands: boxes of at most `max_numel` consecutive elements."""
    if prod(shape) <= max_numel:
        yield Box((0,) * len(shape), shape)
        return
    strides = row_major_strides(shape)
    axis = next(axis for axis, stride in enumerate(strides) if stride <= max_numel)
    step, rest = max_numel // strides[axis], shape[axis + 1 :]
    for index in product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            count = min(step, shape[axis] - start)
            yield Box((*index, start, *(0,) * len(rest)), (*(1,) * axis, count, *rest))


def first_band(array: StoredArray, max_numel: int) -> StoredArray:
    """Return up to `max_numel` elements from the start of an array, as a sample of it."""
    return crop(array, *next(split_into_bands(array.shape, max_numel)))


def cover_regions(shape: Shape, wanted: list[Region], chunks: Iterable[Chunk]) -> tuple[list[Chunk], list[Region]]:
    """Cover the disjoint regions `wanted` with parts of the chunks. Return those parts, and the regions left over.

    The chunks may overlap. Each element is taken only once.
    """
    offered = list(chunks)
    ranges = [region for region in wanted if isinstance(region, FlatRange)]
    if len(ranges) == len(wanted) and all(isinstance(chunk.region, FlatRange) for chunk in offered):
        return _cover_ranges(sorted(ranges), offered)
    return _cover_boxes(shape, [box for region in wanted for box in boxes_of(shape, region)], offered)


def full_region(shape: Shape) -> list[Region]:
    """Return the regions that make up a whole tensor: one, or none if it is empty."""
    return [FlatRange(0, prod(shape))] if prod(shape) else []


def _cover_ranges(wanted: list[FlatRange], chunks: list[Chunk]) -> tuple[list[Chunk], list[Region]]:
    chunks.sort(key=itemgetter(0))
    starts, stops = [region[0] for region, _ in chunks], [region[1] for region, _ in chunks]
    if len(wanted) == 1 and [wanted[0].start, *stops] == [*starts, wanted[0].stop]:
        return chunks, []
    taken = []
    for chunk in chunks:
        region, array = chunk
        assert isinstance(region, FlatRange)
        first = last = bisect_right(wanted, region.start, key=itemgetter(1))
        rest: list[FlatRange] = []
        while last < len(wanted) and wanted[last].start < region.stop:
            gap = wanted[last]
            common = FlatRange(max(gap.start, region.start), min(gap.stop, region.stop))
            cut = chunk if common == region else Chunk(common, array.view(common.start - region.start, (common.numel,)))
            taken.append(cut)
            rest += gaps_between([common], *gap)
            last += 1
        wanted[first:last] = rest
    return taken, list(wanted)


def _cover_boxes(shape: Shape, wanted: list[Box], chunks: list[Chunk]) -> tuple[list[Chunk], list[Region]]:
    taken = []
    # In row-major order the chunks of a grid leave only a few boxes wanted at any time.
    for box, array in sorted(as_boxes(shape, chunks), key=lambda pair: pair[0]):
        rest: list[Box] = []
        for gap in wanted:
            if common := _intersect(gap, box):
                taken.append(_cut_chunk(shape, box, array, common))
                rest += _subtract(gap, common)
            else:
                rest.append(gap)
        wanted = rest
    return taken, list(wanted)


def _subtract(outer: Box, inner: Box) -> Iterator[Box]:
    for axis, (start, size, cut_start, cut_size) in enumerate(zip(*outer, *inner, strict=True)):
        for low, high in ((start, cut_start), (cut_start + cut_size, start + size)):
            if low < high:
                yield Box(
                    (*inner.offsets[:axis], low, *outer.offsets[axis + 1 :]),
                    (*inner.sizes[:axis], high - low, *outer.sizes[axis + 1 :]),
                )
