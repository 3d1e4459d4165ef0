"""The bytes that must not be used, and the best that can be made of a tensor without them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shardmend.findings.finding import Finding
from shardmend.tensors.description import Label, Tensor
from shardmend.tensors.geometry import carve, everything
from shardmend.tensors.pieces import Array, Piece, Record

_ANY_SIZE = 1 << 63


class Damage:
    """What reading the data has shown. It only grows."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.rounded_files: set[str] = set()
        """Files whose values went through a narrower type than the one that they are stored in."""
        self._edges: dict[str, list[int]] = defaultdict(list)
        """For each file, the starts and ends of its bad ranges, in order."""

    def condemn(self, file: str, offset_bytes: int = 0, size_bytes: int = _ANY_SIZE) -> None:
        edges, end = self._edges[file], offset_bytes + size_bytes
        low, high = bisect_left(edges, offset_bytes), bisect_right(edges, end)
        edges[low:high] = [offset_bytes] * (low % 2 == 0) + [end] * (high % 2 == 0)

    def condemn_record(self, record: Record) -> None:
        self.condemn(record.file, record.offset_bytes, record.size_bytes)

    def condemn_array(self, array: Array) -> None:
        self.condemn(array.record.file, array.offset_bytes, array.span_bytes)

    def touches(self, array: Array) -> bool:
        edges = self._edges.get(array.record.file)
        if not edges:
            return False
        index = bisect_right(edges, array.offset_bytes)
        return index % 2 == 1 or (index < len(edges) and edges[index] < array.offset_bytes + array.span_bytes)

    def good(self, pieces: Iterable[Piece]) -> list[Piece]:
        return [piece for piece in pieces if not self.touches(piece.array)]


class Cover(NamedTuple):
    pieces: Iterable[Piece]
    """They cover the tensor exactly once, unless it is lost."""
    label: Label


def best_cover(tensor: Tensor, damage: Damage) -> Cover:
    """The authority's good pieces, and for the rest the other copies', the most precise first."""
    authority, *others = tensor.copies
    taken = damage.good(authority.pieces)
    if sum(piece.region.numel for piece in taken) == tensor.numel:
        return Cover(authority.pieces, _label(tensor, taken, damage))
    _, wanted = carve(tensor.shape, everything(tensor.shape), taken)
    for copy in sorted(others, key=lambda copy: -copy.dtype.itemsize):
        pieces, wanted = carve(tensor.shape, wanted, damage.good(copy.pieces))
        taken += pieces
    return Cover(taken, "lost" if wanted else _label(tensor, taken, damage))


def _label(tensor: Tensor, pieces: list[Piece], damage: Damage) -> Label:
    checked = True
    for _, array in pieces:
        narrower = array.dtype != tensor.dtype and array.dtype.itemsize <= tensor.dtype.itemsize
        if narrower or array.record.file in damage.rounded_files:
            return "reduced"
        checked &= array.record.crc is not None
    return "verified" if checked else "unchecked"
