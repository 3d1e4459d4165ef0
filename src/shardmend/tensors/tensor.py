"""A logical tensor and the copies of it that a checkpoint stores."""

from collections.abc import Iterable
from math import prod
from typing import Literal, NamedTuple

from shardmend.tensors.chunks import Chunk, Shape, StoredArray
from shardmend.tensors.dtypes import DType
from shardmend.tensors.geometry import single_chunk

Role = Literal["parameter", "buffer", "moment", "unknown"]
Origin = Literal["own", "other rank", "fallback"]
"""Where a copy comes from.

- own: this checkpoint.
- other rank: a rank other than 0, whose buffers may differ from those of rank 0.
- fallback: another step, or the base model.
"""
Label = Literal["verified", "unchecked", "reduced", "filled", "lost"]
"""How far a tensor's values can be trusted, from best to worst.

- verified: checksums cover all its bytes.
- unchecked: no damage is known, but some bytes are not proved to be right.
- reduced: some values come from a copy of lower precision.
- filled: some values come from a fallback.
- lost: some values are in no intact copy.
"""


class Copy(NamedTuple):
    """One stored copy of a tensor. Its chunks do not overlap, and leave gaps where files are missing."""

    dtype: DType
    chunks: Iterable[Chunk]
    """A list, or `Chunks` that are computed on demand. `as_chunks` gives both the same interface."""
    origin: Origin = "own"
    recorded_label: Label | None = None
    """The label that the copy was written with, if it is the output of a repair."""


class Tensor(NamedTuple):
    """A whole tensor of a model or an optimizer, however it is sharded."""

    shape: Shape
    copies: tuple[Copy, ...]
    """The first is the primary copy. The others are replicas, which equal it after rounding to their own type."""
    role: Role = "unknown"
    tied_to: str | None = None
    """The name under which the files store this tensor, if it is a second name for it."""

    @property
    def dtype(self) -> DType:
        """The type of the primary copy."""
        return self.copies[0].dtype

    @property
    def numel(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def size_bytes(self) -> int:
        """The size of the whole tensor in the type of the primary copy."""
        return self.numel * self.dtype.itemsize


def unsharded_tensor(array: StoredArray, role: Role = "unknown") -> Tensor:
    """Return a tensor whose only copy is this array."""
    return Tensor(array.shape, (Copy(array.dtype, single_chunk(array)),), role)
