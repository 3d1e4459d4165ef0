"""Whole tensors from what each rank saved.

A distributed tensor says where its part lies. Plain ones do not, so they are taken only in three cases: beside
distributed ones, where they are buffers; if all ranks have the same; and if all are flat, as FSDP1's are.
"""

from collections.abc import Collection

from shardmend.checkpoints.containers.distributed import Local
from shardmend.checkpoints.formats.state_tree import Path
from shardmend.findings import catalogue
from shardmend.findings.errors import unsupported_layout_error
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import shorten
from shardmend.models.names import is_buffer_name, is_parameter_name
from shardmend.tensors.chunks import Box, Chunk, FlatRange
from shardmend.tensors.geometry import cover_regions, full_region, place_chunk
from shardmend.tensors.tensor import Copy, Origin, Role, Tensor

Held = dict[int, dict[Path, Local]]
"""By rank."""

_ALONE = "If every rank saved the whole model, copy one of the files to a folder of its own and name that."


class Joiner:
    def __init__(
        self, path: str, held: Held, wanted: Collection[Path], is_whole: bool, *, is_optimizer: bool = False
    ) -> None:
        """`is_whole`: whether `held` has every rank."""
        self.path, self._held, self._is_whole = path, held, is_whole
        self.findings: list[Finding] = []
        known = {at: local for tensors in held.values() for at, local in tensors.items()}
        is_distributed = any(known[at].ranks for at in wanted)
        self._alike = {at for at in wanted if _is_alike(at, known[at], by_name=is_distributed and not is_optimizer)}
        plain = [at for at in wanted if at in self._alike and known[at].ranks is None]
        contents = {tuple(_mark(rank, own.get(at)) for at in plain): rank for rank, own in reversed(held.items())}
        may_differ = bool(plain) and (len(contents) > 1 or not is_whole)
        self.is_flat = may_differ and not is_distributed and all(len(known[at].shape) == 1 for at in plain)
        if self.is_flat and is_whole:  # hybrid sharding repeats whole ranks
            self._held = {rank: held[rank] for rank in sorted(contents.values())}
        elif may_differ and not self.is_flat:
            self._refuse_slices([at for at in plain if len(known[at].shape) > 1], is_distributed or is_optimizer)

    def _refuse_slices(self, matrices: list[Path], others_may_be_lost: bool) -> None:
        """Plain matrices that differ between ranks may be slices along any axis."""
        if not self._is_whole and not others_may_be_lost:
            raise unsupported_layout_error(
                self.path, "one of several ranks' files, of which some are lost, that do not say how they join", _ALONE
            )
        for at in matrices:
            if len({_mark(rank, own[at]) for rank, own in self._held.items() if at in own}) > 1:
                what = f"one of several ranks' files that hold different values of {shorten('.'.join(at))}"
                raise unsupported_layout_error(self.path, f"{what}, and do not say how they join", _ALONE)

    def tensor(self, at: Path, role: Role) -> Tensor:
        locals_ = {rank: tensors[at] for rank, tensors in self._held.items() if at in tensors}
        first = next(iter(locals_.values()))
        if self.is_flat and len(first.shape) == 1 and at in self._alike:
            return self._end_to_end(list(locals_.values()), role)
        own: dict[Box, Chunk] = {}
        spare: dict[Box, Chunk] = {}
        for local in locals_.values():
            for offsets, array in local.parts if local[:2] == first[:2] else ():
                box = Box(offsets, array.shape)
                if array.numel:
                    (spare if box in own else own).setdefault(box, place_chunk(first.shape, offsets, array))
            if local[:2] != first[:2] and (first.ranks or at in self._alike) and local.parts:
                message = f"It gives {shorten('.'.join(at))} another shape or type than the first rank does."
                self.findings.append(catalogue.MIXED_STEPS(message, local.parts[0][1].file))
        is_alike = bool(first.ranks) or at in self._alike
        origins: tuple[Origin, Origin] = (
            "own" if is_alike or 0 in locals_ else "other rank",
            "own" if is_alike else "other rank",
        )
        copies = [
            Copy(first.dtype, cover_regions(first.shape, full_region(first.shape), chunks.values())[0], origin)
            for chunks, origin in zip((own, spare), origins, strict=True)
        ]
        return Tensor(first.shape, tuple(copies[: 1 + bool(spare)]), role)

    def _end_to_end(self, locals_: list[Local], role: Role) -> Tensor:
        chunks, at = [], 0
        for array in (local.parts[0][1] for local in locals_):
            if array.strides is not None or len(array.shape) != 1:
                raise ValueError("its flat pieces are not flat")
            chunks += [Chunk(FlatRange(at, at + array.numel), array)] * bool(array.numel)
            at += array.numel
        return Tensor((at,), (Copy(locals_[0].dtype, chunks),), role)


def _is_alike(at: Path, local: Local, *, by_name: bool) -> bool:
    """Whether ranks that all hold a tensor whole have the same values, as they need not for a buffer."""
    if not at or not local.shape or not local.dtype.castable or at[-1] == "step" or is_buffer_name(at[-1]):
        return False
    return not by_name or is_parameter_name(at[-1], len(local.shape))


def _mark(rank: int, local: Local | None) -> object:
    """Equal for two ranks only if their values are."""
    if local is None or not local.parts[0][1].numel:
        return None
    record, offset_bytes, *_ = local.parts[0][1]
    return local.shape, offset_bytes - record.offset_bytes, ("rank", rank) if record.crc is None else record.crc
