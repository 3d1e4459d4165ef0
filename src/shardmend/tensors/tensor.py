"""A logical tensor and the copies of it that a checkpoint stores."""

from collections.abc import Iterable
from math import prod
from typing import Literal, NamedTuple

from shardmend.tensors.chunks import Chunk, Shape, StoredArray
from shardmend.tensors.dtypes import DType
from shardmend.tensors.geometry import single_chunk

Role = Literal["parameter", "buffer", "moment", "unknown"]
Origin = Literal["own", "other rank", "fallback"]
Label = Literal["verified", "unchecked", "reduced", "filled", "lost"]


class Copy(NamedTuple):
    """One stored copy of a tensor. Its pieces do not overlap, and leave gaps where files are missing."""

    dtype: DType
    chunks: Iterable[Chunk]
    """May be a rule that makes the pieces each time it is iterated, so that 512 ranks cost no more than 2."""
    origin: Origin = "own"
    """other rank: a buffer, which may differ from the one that rank 0 had. filler: from another step or model."""
    recorded_label: Label | None = None
    """The label that the copy was written with, if it is the output of a repair."""


class Tensor(NamedTuple):
    shape: Shape
    copies: tuple[Copy, ...]
    """The first is the authority. The others equal it after rounding to their own type."""
    role: Role = "unknown"
    tied_to: str | None = None
    """The name under which the files store this tensor, if it is a second name for it."""

    @property
    def dtype(self) -> DType:
        return self.copies[0].dtype

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.numel * self.dtype.itemsize


def unsharded_tensor(array: StoredArray, role: Role = "unknown") -> Tensor:
    return Tensor(array.shape, (Copy(array.dtype, single_chunk(array)),), role)
