"""Where a tensor's elements lie: in which file, and in which part of the tensor."""

from math import prod
from typing import NamedTuple

from shardmend.tensors.dtypes import DType

Shape = tuple[int, ...]


def row_major_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


class ChecksumRange(NamedTuple):
    """The bytes of a file that one checksum covers. `crc` is None where the file has none."""

    file: str
    offset_bytes: int
    size_bytes: int
    crc: int | None
    cut_at: int | None = None
    """In a damaged file: the offset from which on the record's bytes are not there."""


class StoredArray(NamedTuple):
    """Elements that lie in one record. `offset_bytes` counts from the start of the file."""

    checksum_range: ChecksumRange
    offset_bytes: int
    dtype: DType
    shape: Shape
    strides: Shape | None = None
    """In elements. None if, and only if, the elements lie in row-major order with no gaps."""

    @property
    def file(self) -> str:
        return self.checksum_range.file

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        if self.strides is None or not self.numel:
            return self.numel * self.dtype.itemsize
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def view(self, skip: int, shape: Shape, strides: Shape | None = None) -> "StoredArray":
        """Another array in the same record, which starts `skip` elements later."""
        if strides is not None:
            plain = zip(shape, strides, row_major_strides(shape), strict=True)
            if 0 in shape or all(size == 1 or stride == expected for size, stride, expected in plain):
                strides = None
        return StoredArray(
            self.checksum_range, self.offset_bytes + skip * self.dtype.itemsize, self.dtype, shape, strides
        )


CONSTANT_FILE_PREFIX = "\0"
"""Starts the name of a file that is nowhere. The rest is, in hex, the element that it repeats."""


def constant_array(dtype: DType, numel: int, element: bytes = b"\0") -> StoredArray:
    return StoredArray(
        ChecksumRange(CONSTANT_FILE_PREFIX + element.hex(), 0, numel * dtype.itemsize, None), 0, dtype, (numel,)
    )


class FlatRange(NamedTuple):
    """Consecutive elements of a tensor, flattened in row-major order."""

    start: int
    stop: int

    @property
    def numel(self) -> int:
        return self.stop - self.start


class Box(NamedTuple):
    """A slice of a tensor along every axis."""

    offsets: Shape
    sizes: Shape

    @property
    def numel(self) -> int:
        return prod(self.sizes)


Region = FlatRange | Box


class Chunk(NamedTuple):
    """A region of a tensor and the array that holds it. A run's array has no gaps; a box's has the box's sizes."""

    region: Region
    array: StoredArray
