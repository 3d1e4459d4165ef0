"""The bytes that must not be used, and the best that can be made of a tensor without them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from copy import copy as shallow_copy
from itertools import chain
from typing import NamedTuple

from shardmend.findings.acceptance import apply_accepted
from shardmend.findings.finding import Finding
from shardmend.storage.base import Storage
from shardmend.storage.overlay import Overlay, file_from_storage
from shardmend.tensors.byte_ranges import ByteRanges
from shardmend.tensors.chunks import CONSTANT_FILE_PREFIX, ChecksumRange, Chunk, FlatRange, StoredArray
from shardmend.tensors.geometry import cover_regions, full_region
from shardmend.tensors.tensor import Copy, Label, Tensor

_ANY_SIZE = 1 << 63


class Damage:
    """What is known of the bytes, beyond what their description says. It only grows."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.sealed_files: set[str] = set()
        """Files that a seal vouches for, apart from their condemned ranges."""
        self.rounded_files: set[str] = set()
        """Files whose values went through a narrower type than the one that they are stored in."""
        self.stale_files: set[str] = set()
        """Spare copies that turned out to hold other weights."""
        self.suspect_files: set[str] = set()
        """Files to distrust where copies disagree."""
        self.mended: dict[ChecksumRange, tuple[int, int]] = {}
        """Records with one flipped bit: its offset in the file, and its mask."""
        self.compared = False
        """Whether the copies have been compared thoroughly, so that samples would add nothing."""
        self.accepted: frozenset[str] = frozenset()
        """The ids of the heuristic findings that do not count as damage."""
        self._bad = ByteRanges()

    def without_findings(self) -> "Damage":
        """A view that shares all but the findings, for looking at files that are not the checkpoint's own."""
        view = shallow_copy(self)
        view.findings, view.compared = [], False
        return view

    def mend(self, storage: Storage) -> Storage:
        """The storage with every flipped bit put back."""
        flips: dict[str, dict[int, int]] = defaultdict(dict)
        for record, (offset_bytes, mask) in self.mended.items():
            flips[record.file][offset_bytes] = mask
        files = {file: file_from_storage(storage, file, masks) for file, masks in flips.items()}
        return Overlay(storage, files) if files else storage

    def suspect(self, finding: Finding) -> bool:
        """Record a heuristic finding. Returns whether it counts as damage, which it does unless it is accepted."""
        self.findings.append(apply_accepted(finding, self.accepted))
        return not self.findings[-1].accepted

    def mark_corrupt(self, file: str, offset_bytes: int = 0, size_bytes: int = _ANY_SIZE) -> None:
        self._bad.add(file, offset_bytes, offset_bytes + size_bytes)

    def mark_array_corrupt(self, array: StoredArray) -> None:
        self.mark_corrupt(array.file, array.offset_bytes, array.span_bytes)

    def touches(self, array: StoredArray) -> bool:
        file, _, _, _, cut_at = array.checksum_range
        if cut_at is not None and array.offset_bytes + array.span_bytes > cut_at:
            return True
        return self._bad.overlaps(file, array.offset_bytes, array.offset_bytes + array.span_bytes)

    def good(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """The pieces that nothing bad touches, and the good stretches of those that are runs."""
        kept = []
        for chunk in chunks:
            if not self.touches(chunk.array):
                kept.append(chunk)
            elif isinstance(chunk.region, FlatRange):
                kept += self._good_runs(chunk.region, chunk.array)
        return kept

    def _good_runs(self, run: FlatRange, array: StoredArray) -> Iterator[Chunk]:
        begin, itemsize = array.offset_bytes, array.dtype.itemsize
        end = min(
            begin + array.span_bytes, _ANY_SIZE if array.checksum_range.cut_at is None else array.checksum_range.cut_at
        )
        edges = [0, *chain.from_iterable(self._bad.overlapping(array.file, begin, end)), _ANY_SIZE]
        for low, high in zip(edges[0::2], edges[1::2], strict=True):
            first, last = -(-(max(low, begin) - begin) // itemsize), (min(high, end) - begin) // itemsize
            if first < last:
                yield Chunk(FlatRange(run.start + first, run.start + last), array.view(first, (last - first,)))

    def is_verified(self, record: ChecksumRange) -> bool:
        """Whether a checksum covers these bytes. One that was spent on finding a flipped bit proves little."""
        return (
            record.file in self.sealed_files
            or record.file.startswith(CONSTANT_FILE_PREFIX)
            or (record.crc is not None and record not in self.mended)
        )


class ReadPlan(NamedTuple):
    chunks: Iterable[Chunk]
    """They cover the tensor exactly once, unless it is lost."""
    label: Label
    borrowed: tuple[tuple[Copy, Chunk], ...] = ()
    """The pieces that are not the usual ones, each with its copy."""

    def borrowed_elements(self) -> Counter[str]:
        """By file."""
        elements: Counter[str] = Counter()
        for _, (region, array) in self.borrowed:
            elements["reset" if array.file.startswith(CONSTANT_FILE_PREFIX) else array.file] += region.numel
        return elements


def _numel(chunks: Iterable[Chunk]) -> int:
    return sum(chunk.region.numel for chunk in chunks)


def plan_reads(tensor: Tensor, damage: Damage) -> ReadPlan:
    """The authority's good pieces and, for the rest, the other copies': the most precise first, fillers last."""
    primary, *others = tensor.copies
    taken = damage.good(primary.chunks)
    if _numel(taken) == tensor.numel:
        unusual = tuple((primary, chunk) for chunk in taken if primary.origin != "own")
        return ReadPlan(primary.chunks, _label(tensor, taken, [primary], damage), unusual)
    _, wanted = cover_regions(tensor.shape, full_region(tensor.shape), taken)
    borrowed = []
    own = sorted((copy for copy in others if copy.origin != "fallback"), key=lambda copy: -copy.dtype.itemsize)
    for copy in own + [copy for copy in others if copy.origin == "fallback"]:
        chunks, wanted = cover_regions(tensor.shape, wanted, damage.good(copy.chunks))
        taken += chunks
        borrowed += [(copy, chunk) for chunk in chunks]
    used = [copy for copy, _ in borrowed]
    if len(taken) > len(borrowed):
        used.append(primary)
    label = "lost" if wanted else _label(tensor, taken, used, damage)
    return ReadPlan(taken, label, tuple(borrowed))


def _label(tensor: Tensor, chunks: list[Chunk], copies: list[Copy], damage: Damage) -> Label:
    origins = {copy.origin for copy in copies}
    recorded = {copy.recorded_label for copy in copies}
    if "fallback" in origins or "filled" in recorded:
        return "filled"
    if "reduced" in recorded:
        return "reduced"
    checked = "other rank" not in origins
    for _, array in chunks:
        narrower = array.dtype != tensor.dtype and array.dtype.itemsize <= tensor.dtype.itemsize
        if narrower or array.file in damage.rounded_files:
            return "reduced"
        checked = checked and damage.is_verified(array.checksum_range)
    return "verified" if checked else "unchecked"
