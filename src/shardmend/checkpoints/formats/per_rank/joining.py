"""Joining what each rank saved into whole tensors.

A DTensor or ShardedTensor says where its shard lies. A plain tensor does not, so plain tensors are accepted in only
three cases: beside distributed ones, where they are buffers; if all ranks have the same values; and if all are flat,
as FSDP1's shards are.
"""

from collections.abc import Collection

from shardmend.checkpoints.containers.distributed import LocalShard
from shardmend.checkpoints.formats.state_tree import KeyPath
from shardmend.findings import catalogue
from shardmend.findings.errors import unsupported_layout_error
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import shorten
from shardmend.models.names import is_buffer_name, is_parameter_name
from shardmend.tensors.chunks import Box, Chunk, FlatRange
from shardmend.tensors.geometry import cover_regions, full_region, place_chunk
from shardmend.tensors.tensor import Copy, Origin, Role, Tensor

COPY_ONE_FILE_FIX = "If every rank saved the whole model, copy one of the files to a folder of its own and use that."


class ShardJoiner:
    """Joins the tensors at some paths of the ranks' nested states. Raises `UnreadableError` if nothing says how."""

    def __init__(
        self,
        file: str,
        by_rank: dict[int, dict[KeyPath, LocalShard]],
        paths: Collection[KeyPath],
        *,
        has_all_ranks: bool,
        is_optimizer: bool = False,
    ) -> None:
        self.file, self._by_rank = file, by_rank
        self.findings: list[Finding] = []
        examples = {path: shard for shards in by_rank.values() for path, shard in shards.items()}
        is_distributed = any(examples[path].ranks for path in paths)
        by_name = is_distributed and not is_optimizer
        self._synchronized = {path for path in paths if _is_synchronized(path, examples[path], by_name=by_name)}
        plain_paths = [path for path in paths if path in self._synchronized and examples[path].ranks is None]
        first_rank_by_content = {
            tuple(_fingerprint(rank, shards.get(path)) for path in plain_paths): rank
            for rank, shards in reversed(by_rank.items())
        }
        may_differ = bool(plain_paths) and (len(first_rank_by_content) > 1 or not has_all_ranks)
        self.is_flat = may_differ and not is_distributed and all(len(examples[path].shape) == 1 for path in plain_paths)
        """Whether the tensors are FSDP1's flat shards, which can only be concatenated."""
        if self.is_flat and has_all_ranks:  # hybrid sharding repeats whole ranks
            self._by_rank = {rank: by_rank[rank] for rank in sorted(first_rank_by_content.values())}
        elif may_differ and not self.is_flat:
            if not (has_all_ranks or is_distributed or is_optimizer):
                description = "one of several ranks' files, of which some are lost, that do not say how they join"
                raise unsupported_layout_error(file, description, COPY_ONE_FILE_FIX)
            self._require_equal([path for path in plain_paths if len(examples[path].shape) > 1])

    def _require_equal(self, matrices: list[KeyPath]) -> None:
        """Refuse plain matrices that differ between ranks, since they may be slices along any axis."""
        for path in matrices:
            if len({_fingerprint(rank, shard) for rank, shard in self._shards_at(path).items()}) > 1:
                what = f"one of several ranks' files that hold different values of {shorten('.'.join(path))}"
                raise unsupported_layout_error(self.file, f"{what}, and do not say how they join", COPY_ONE_FILE_FIX)

    def _shards_at(self, path: KeyPath) -> dict[int, LocalShard]:
        return {rank: shards[path] for rank, shards in self._by_rank.items() if path in shards}

    def join(self, path: KeyPath, role: Role) -> Tensor:
        """Return the whole tensor. Where two ranks hold the same region, the second one gives a replica."""
        shards = self._shards_at(path)
        first = next(iter(shards.values()))
        if self.is_flat and len(first.shape) == 1 and path in self._synchronized:
            return _concatenate(list(shards.values()), role)
        is_synchronized = bool(first.ranks) or path in self._synchronized
        primary: dict[Box, Chunk] = {}
        replica: dict[Box, Chunk] = {}
        for shard in shards.values():
            if (shard.shape, shard.dtype) == (first.shape, first.dtype):
                for offsets, array in shard.parts:
                    box = Box(offsets, array.shape)
                    if array.numel:
                        chunks = replica if box in primary else primary
                        chunks.setdefault(box, place_chunk(first.shape, offsets, array))
            elif is_synchronized and shard.parts:
                message = f"The file gives {shorten('.'.join(path))} another shape or dtype than the first rank's does."
                self.findings.append(catalogue.MIXED_STEPS(message, shard.parts[0][1].file))

        def make_copy(chunks: dict[Box, Chunk], origin: Origin) -> Copy:
            return Copy(first.dtype, cover_regions(first.shape, full_region(first.shape), chunks.values())[0], origin)

        copies = [make_copy(primary, "own" if is_synchronized or 0 in shards else "other rank")]
        if replica:
            copies.append(make_copy(replica, "own" if is_synchronized else "other rank"))
        return Tensor(first.shape, tuple(copies), role)


def _concatenate(shards: list[LocalShard], role: Role) -> Tensor:
    chunks, numel = [], 0
    for shard in shards:
        _, array = shard.parts[0]
        if array.strides is not None or len(array.shape) != 1:
            raise ValueError("one of its flat shards is not a contiguous vector")
        if array.numel:
            chunks.append(Chunk(FlatRange(numel, numel + array.numel), array))
        numel += array.numel
    return Tensor((numel,), (Copy(shards[0].dtype, chunks),), role)


def _is_synchronized(path: KeyPath, shard: LocalShard, *, by_name: bool) -> bool:
    """Return whether every rank's full copy of this tensor must be equal. Buffers may differ between ranks."""
    if not path or not shard.shape or not shard.dtype.castable or path[-1] == "step" or is_buffer_name(path[-1]):
        return False
    return not by_name or is_parameter_name(path[-1], len(shard.shape))


def _fingerprint(rank: int, shard: LocalShard | None) -> object:
    """Return a value that is equal for two ranks only if their tensors are, without reading the data."""
    if shard is None or not (array := shard.parts[0][1]).numel:
        return None
    crc = array.checksum_range.crc
    return shard.shape, array.offset_bytes - array.checksum_range.offset_bytes, ("rank", rank) if crc is None else crc
