"""All the arithmetic of regions.

Runs are the cheap form, and most layouts need nothing else: a slice along the first axis is a run too. Boxes
serve column shards and strided views. Where the two meet, the runs are turned into boxes.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import product
from math import prod
from operator import itemgetter, mul

from shardmend.tensors.chunks import Box, Chunk, FlatRange, Region, Shape, StoredArray, row_major_strides


def _flat_index(index: Iterable[int], strides: Shape) -> int:
    return sum(map(mul, index, strides))


def place_chunk(shape: Shape, offsets: Shape, array: StoredArray) -> Chunk:
    """The piece that `array` is at `offsets` in a tensor: a run wherever it can be one."""
    first_wide = next((axis for axis, size in enumerate(array.shape) if size != 1), len(shape))
    if array.strides is None and array.shape[first_wide + 1 :] == shape[first_wide + 1 :]:
        start = _flat_index(offsets, row_major_strides(shape))
        return Chunk(FlatRange(start, start + array.numel), array)
    return Chunk(Box(offsets, array.shape), array)


def single_chunk(array: StoredArray) -> tuple[Chunk, ...]:
    """The pieces of a tensor that is stored as one array."""
    return (place_chunk(array.shape, (0,) * len(array.shape), array),) if array.numel else ()


def is_in_bounds(shape: Shape, box: Box) -> bool:
    if not len(shape) == len(box.offsets) == len(box.sizes):
        return False
    return all(offset + size <= limit for limit, offset, size in zip(shape, box.offsets, box.sizes, strict=True))


def boxes_of(shape: Shape, region: Region) -> Iterator[Box]:
    """A region as boxes, in row-major order. A run gives fewer than two for each axis."""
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
    for region, array in chunks:
        if isinstance(region, Box):
            yield region, array
            continue
        skip = 0
        for box in boxes_of(shape, region):
            yield box, array.view(skip, box.sizes)
            skip += box.numel


def overlap(first: Box, second: Box) -> Box | None:
    offsets, sizes = [], []
    for start_a, size_a, start_b, size_b in zip(*first, *second, strict=True):
        start, stop = max(start_a, start_b), min(start_a + size_a, start_b + size_b)
        if stop <= start:
            return None
        offsets.append(start)
        sizes.append(stop - start)
    return Box(tuple(offsets), tuple(sizes))


def offsets_within(outer: Box, inner: Box) -> Shape:
    return tuple(mine - theirs for theirs, mine in zip(outer.offsets, inner.offsets, strict=True))


def crop(array: StoredArray, offsets: Shape, sizes: Shape) -> StoredArray:
    strides = array.strides or row_major_strides(array.shape)
    return array.view(_flat_index(offsets, strides), sizes, strides)


def select(boxes: Iterable[tuple[Box, StoredArray]], window: Box) -> Iterator[tuple[Shape, StoredArray]]:
    """What lies in `window`: each part's offsets within the window, and its array."""
    for box, array in boxes:
        if common := overlap(box, window):
            yield offsets_within(window, common), crop(array, offsets_within(box, common), common.sizes)


def split_into_bands(shape: Shape, most: int) -> Iterator[Box]:
    """Cut a tensor, in order, into boxes of at most `most` elements, each of which is also a run."""
    if prod(shape) <= most:
        yield Box((0,) * len(shape), shape)
        return
    strides = row_major_strides(shape)
    axis = next(axis for axis, stride in enumerate(strides) if stride <= most)
    step, rest = most // strides[axis], shape[axis + 1 :]
    for index in product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            count = min(step, shape[axis] - start)
            yield Box((*index, start, *(0,) * len(rest)), (*(1,) * axis, count, *rest))


def cover_regions(shape: Shape, wanted: list[Region], chunks: Iterable[Chunk]) -> tuple[list[Chunk], list[Region]]:
    """Cut from `pieces` what they hold of the disjoint regions `wanted`. Returns that, and what is still wanted."""
    offered = list(chunks)
    runs = [region for region in wanted if isinstance(region, FlatRange)]
    if len(runs) == len(wanted) and all(isinstance(chunk.region, FlatRange) for chunk in offered):
        return _carve_runs(sorted(runs), offered)
    return _carve_boxes(shape, [box for region in wanted for box in boxes_of(shape, region)], offered)


def full_region(shape: Shape) -> list[Region]:
    return [FlatRange(0, prod(shape))] if prod(shape) else []


def _carve_runs(wanted: list[FlatRange], chunks: list[Chunk]) -> tuple[list[Chunk], list[Region]]:
    chunks.sort(key=itemgetter(0))
    starts, stops = [region[0] for region, _ in chunks], [region[1] for region, _ in chunks]
    if len(wanted) == 1 and [wanted[0].start, *stops] == [*starts, wanted[0].stop]:
        return chunks, []
    taken = []
    for chunk in chunks:
        region, array = chunk
        assert isinstance(region, FlatRange)
        first = last = bisect_right(wanted, region.start, key=lambda run: run.stop)
        rest = []
        while last < len(wanted) and wanted[last].start < region.stop:
            gap = wanted[last]
            common = FlatRange(max(gap.start, region.start), min(gap.stop, region.stop))
            cut = chunk if common == region else Chunk(common, array.view(common.start - region.start, (common.numel,)))
            taken.append(cut)
            rest += [run for run in (FlatRange(gap.start, common.start), FlatRange(common.stop, gap.stop)) if run.numel]
            last += 1
        wanted[first:last] = rest
    return taken, list(wanted)


def _carve_boxes(shape: Shape, wanted: list[Box], chunks: list[Chunk]) -> tuple[list[Chunk], list[Region]]:
    taken = []
    # In row-major order the pieces of a grid leave only a few boxes wanted at any time.
    for box, array in sorted(as_boxes(shape, chunks), key=lambda pair: pair[0]):
        rest: list[Box] = []
        for gap in wanted:
            if common := overlap(gap, box):
                taken.append(place_chunk(shape, common.offsets, crop(array, offsets_within(box, common), common.sizes)))
                rest += _without(gap, common)
            else:
                rest.append(gap)
        wanted = rest
    return taken, list(wanted)


def _without(outer: Box, inner: Box) -> Iterator[Box]:
    for axis, (start, size, cut_start, cut_size) in enumerate(zip(*outer, *inner, strict=True)):
        for low, high in ((start, cut_start), (cut_start + cut_size, start + size)):
            if low < high:
                yield Box(
                    (*inner.offsets[:axis], low, *outer.offsets[axis + 1 :]),
                    (*inner.sizes[:axis], high - low, *outer.sizes[axis + 1 :]),
                )
