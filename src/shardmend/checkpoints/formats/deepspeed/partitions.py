"""How ZeRO cuts a group of parameters across ranks. Pieces are made on demand, by rule."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from shardmend.tensors.chunks import Chunk, FlatRange, Shape, StoredArray
from shardmend.tensors.slicing import LazyChunks

Flats = Sequence[StoredArray | None]
"""One flat tensor for each rank, or None where that rank's file is of no use."""

_START_ALIGNMENT = 2
"""Stages 1 and 2 pad a group so that every rank's part has an even length."""


def share_of(numel: int, world_size: int) -> int:
    return -(-numel // world_size)


@dataclass(frozen=True, slots=True)
class Zero2Chunks(LazyChunks):
    """Stages 1 and 2: the group's parameters are joined, and the whole is cut into equal parts."""

    flats: Flats
    part_numel: int
    start: int
    numel: int

    def involves(self, rank: int) -> bool:
        return self.start < (rank + 1) * self.part_numel and rank * self.part_numel < self.start + self.numel

    def within(self, start: int, stop: int) -> Iterator[tuple[FlatRange, StoredArray]]:
        at, stop = self.start + start, self.start + min(stop, self.numel)
        while at < stop:
            rank, skip = divmod(at, self.part_numel)
            count = min(self.part_numel - skip, stop - at)
            if flat := self.flats[rank]:
                yield FlatRange(at - self.start, at - self.start + count), flat.view(skip, (count,))
            at += count


@dataclass(frozen=True, slots=True)
class Zero3Chunks(LazyChunks):
    """Stage 3: each parameter is padded and cut by itself, and a rank joins its shares. Padding is not zeroed."""

    flats: Flats
    start: int
    numel: int

    def involves(self, rank: int) -> bool:
        return rank * share_of(self.numel, len(self.flats)) < self.numel

    def within(self, start: int, stop: int) -> Iterator[tuple[FlatRange, StoredArray]]:
        share, stop = share_of(self.numel, len(self.flats)), min(stop, self.numel)
        while start < stop:
            rank, skip = divmod(start, share)
            count = min(share - skip, stop - start)
            if flat := self.flats[rank]:
                yield FlatRange(start, start + count), flat.view(self.start + skip, (count,))
            start += count


class Group:
    """One optimizer group (stages 1 and 2) or sub-group (stage 3)."""

    def __init__(self, shapes: dict[str, Shape], paddings: list[int] | None, stage: int, world_size: int) -> None:
        self.shapes, self._dealt, self._world_size = shapes, stage == 3, world_size
        self.starts: dict[str, int] = {}
        at = self.end = 0
        for (name, shape), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
            self.starts[name] = at
            self.end = at + (share_of(prod(shape), world_size) if self._dealt else prod(shape))
            at = self.end + padding
        self.part_numel = at if self._dealt else share_of(at, _START_ALIGNMENT * world_size) * _START_ALIGNMENT

    def fits(self, rank: int, flat: StoredArray) -> bool:
        """Whether `flat` is as long as this rank's part. Releases differ in how much of the end padding they trim."""
        needed = self.part_numel if self._dealt else min(self.part_numel, self.end - rank * self.part_numel)
        return needed <= flat.numel <= self.part_numel

    def chunks(self, name: str, flats: Flats) -> Zero2Chunks | Zero3Chunks:
        start, numel = self.starts[name], prod(self.shapes[name])
        return Zero3Chunks(flats, start, numel) if self._dealt else Zero2Chunks(flats, self.part_numel, start, numel)

    def overlap(self, name: str, rank: int) -> FlatRange:
        """Stages 1 and 2: return the elements of a parameter that lie in a rank's part."""
        start, numel = rank * self.part_numel - self.starts[name], prod(self.shapes[name])
        return FlatRange(min(max(start, 0), numel), min(max(start + self.part_numel, 0), numel))

    def ranks_of(self, name: str) -> range:
        """Stages 1 and 2: return the ranks whose parts hold any of a parameter."""
        start, numel = self.starts[name], prod(self.shapes[name])
        return range(start // self.part_numel, share_of(start + numel, self.part_numel)) if numel else range(0)

    @cached_property
    def whole_parameters(self) -> list["Group"]:
        """Stages 1 and 2: for each rank, every parameter of which it holds a part, whole and end to end.

        That is how a rank keeps Muon's momentum, since it orthogonalizes whole matrices.
        """
        shapes: list[dict[str, Shape]] = [{} for _ in range(self._world_size)]
        for name, shape in self.shapes.items():
            for rank in self.ranks_of(name):
                shapes[rank][name] = shape
        return [Group(held, None, 2, 1) for held in shapes]

    def fits_whole(self, rank: int, flat: StoredArray) -> bool:
        """Whether `flat` is as long as this rank's `whole_parameters`."""
        return flat.numel == self.whole_parameters[rank].end

    def pieces_from_whole(self, name: str, flats: Flats) -> list[Chunk]:
        """Return each rank's own part of a parameter, from flat tensors laid out as `whole_parameters`."""
        chunks = []
        for rank in self.ranks_of(name):
            if flat := flats[rank]:
                run = self.overlap(name, rank)
                chunks.append(Chunk(run, flat.view(self.whole_parameters[rank].starts[name] + run.start, (run.numel,))))
        return chunks
