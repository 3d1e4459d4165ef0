"""`open`: a checkpoint's weights by name, read on demand."""

from collections.abc import Mapping
from contextlib import closing
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.checkpoints.recovery.audit import analyze_pass
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.recovery.replicas import compare_copies
from shardmend.checkpoints.recovery.verdict import DamagedCheckpointError, decide_verdict
from shardmend.checkpoints.recovery.zero_weights import find_zero_weights
from shardmend.checkpoints.transfer.executor import Executor, read_into_memory
from shardmend.checkpoints.transfer.plan import TensorSource
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import ChecksumRange
from shardmend.tensors.tensor import Tensor


class _Reader:
    """Remembers what has been verified. ZeRO keeps many weights in one record, which is read whole only once."""

    def __init__(self, storage: Storage, checkpoint: LoadedCheckpoint, load_options: LoadOptions) -> None:
        self._storage, self._examined, self._look = storage, checkpoint, load_options
        self._verified: set[ChecksumRange] = set()
        self._prepared = False

    def _prepare(self) -> None:
        """What opening left out, since it reads data."""
        if self._examined.seal_check:
            self._examined = load_checkpoint(
                self._storage, self._examined.paths.path, self._look._replace(quick=False), earlier=self._examined
            )
        source, damage = self._examined, self._examined.damage
        compare_copies(source.storage, source.metadata, damage, thorough=False)
        self._prepared = True

    def read(self, name: str) -> bytearray:
        with closing(self._storage):
            if not self._prepared:
                self._prepare()
            checkpoint = self._examined
            storage, paths, metadata, damage = (
                checkpoint.storage,
                checkpoint.paths,
                checkpoint.metadata,
                checkpoint.damage,
            )
            if (tensor := metadata.weights.get(name)) and _is_whole(tensor, damage):
                executor, chunks = Executor(damage.patch(storage)), list(tensor.copies[0].chunks)
                data = read_into_memory(executor, [TensorSource(name, tensor.shape, tensor.dtype, chunks)])
                records = {chunk.array.checksum_range for chunk in chunks}
                own = {name: tensor._replace(tied_to=None)}
                analyze_pass(storage, executor, own, records - self._verified, damage)
                find_zero_weights(executor.zeros, own, [(name, chunks)], metadata.completeness.expected_names, damage)
                storage.assert_unchanged()
                self._verified |= records
                if _is_whole(tensor, damage):
                    return data
        raise DamagedCheckpointError(
            decide_verdict(paths.path, metadata, damage, sealed=bool(checkpoint.seal_check), was_read=False)
        )


def _is_whole(tensor: Tensor, damage: Damage) -> bool:
    chunks = [
        chunk
        for chunk in damage.intact_chunks(tensor.copies[0].chunks)
        if chunk.array.checksum_range not in damage.flipped_bits
    ]
    return sum(chunk.region.numel for chunk in chunks) == tensor.numel


class Weight:
    """One tensor of the model, whole, in the most precise type that is stored."""

    def __init__(self, name: str, checkpoint: LoadedCheckpoint, reader: _Reader) -> None:
        tensor = checkpoint.metadata.weights[name]
        self._reader = reader
        self.name = name
        self.shape: tuple[int, ...] = tensor.shape
        self.dtype: str = tensor.dtype.name
        """As torch spells it, without `torch.`: `float32`, `bfloat16`."""
        self.size_bytes: int = tensor.size_bytes
        self.tied_to: str | None = tensor.tied_to
        """The other name of this weight, where the files record that the two are one."""

    def read(self) -> NDArray[Any]:
        """The values, tested as `merge` tests them. Raises `DamagedCheckpointError` rather than return bad ones."""
        dtype: Any = self.dtype
        if dtype.startswith(("bfloat", "float8")):
            import ml_dtypes  # slow to import, and needed only for this

            dtype = getattr(ml_dtypes, dtype)
        return np.frombuffer(self._reader.read(self.name), dtype).reshape(self.shape)

    def __repr__(self) -> str:
        return f"<Weight {self.name!r} {self.dtype} {list(self.shape)}>"


class Checkpoint:
    """A checkpoint's metadata. It holds no open file."""

    def __init__(self, checkpoint: LoadedCheckpoint, reader: _Reader) -> None:
        metadata = checkpoint.metadata
        self.path: str = checkpoint.paths.path
        self.layout: str = metadata.layout.label
        """In words for people, which may change between releases."""
        self.step: int | None = metadata.step
        self.world_size: int | None = metadata.world_size
        self.written_by: str | None = metadata.written_by
        self.weights: Mapping[str, Weight] = MappingProxyType(
            {name: Weight(name, checkpoint, reader) for name in metadata.weights}
        )
        """By the live model's names, less wrapper prefixes. If `findings` has an error, some may be absent."""
        self.findings: tuple[Finding, ...] = sort_by_severity(metadata.findings)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.layout}, {len(self.weights)} weights>"


def open(path: PathLike, *, key: str | None = None, accept: Accept = ()) -> Checkpoint:
    """Open the checkpoint at `path`, reading only its metadata. `accept` names heuristic findings that do not count."""
    storage, typed = open_storage(path)
    with closing(storage):
        load_options = LoadOptions(quick=True, key=key, accept=parse_accept(accept))
        checkpoint = load_checkpoint(storage, typed, load_options)
    return Checkpoint(checkpoint, _Reader(storage, checkpoint, load_options))
