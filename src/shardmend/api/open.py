"""`open` gives access to a checkpoint's weights by name, and reads each on demand."""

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
from shardmend.checkpoints.recovery.verdict import DamagedCheckpointError
from shardmend.checkpoints.recovery.zero_weights import find_zero_weights
from shardmend.checkpoints.transfer.executor import Executor, read_into_memory
from shardmend.checkpoints.transfer.plan import TensorSource
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.runs.selection import choose_for_reading
from shardmend.tensors.chunks import ChecksumRange
from shardmend.tensors.tensor import Tensor


class _WeightReader:
    """Reads and verifies single weights. ZeRO keeps many under one checksum, which is computed only once."""

    def __init__(self, checkpoint: LoadedCheckpoint, options: LoadOptions) -> None:
        self._checkpoint, self._options = checkpoint, options
        self._verified_ranges: set[ChecksumRange] = set()
        self._is_prepared = False

    def read(self, name: str) -> bytearray:
        """Return a weight's bytes. Raises `DamagedCheckpointError` unless its primary copy is intact."""
        with closing(self._checkpoint.raw_storage):
            if not self._is_prepared:
                self._prepare()
            storage, metadata, damage = self._checkpoint.storage, self._checkpoint.metadata, self._checkpoint.damage
            tensor = metadata.weights.get(name)
            if tensor and _is_intact(tensor, damage):
                executor, chunks = Executor(damage.overlay(storage)), list(tensor.copies[0].chunks)
                data = read_into_memory(executor, [TensorSource(name, tensor.shape, tensor.dtype, chunks)])
                ranges = {chunk.array.checksum_range for chunk in chunks}
                weights, expected_names = {name: tensor._replace(tied_to=None)}, metadata.completeness.expected_names
                analyze_pass(storage, executor, weights, ranges - self._verified_ranges, damage)
                find_zero_weights(executor.zeros, weights, [(name, chunks)], expected_names, damage)
                storage.assert_unchanged()
                self._verified_ranges |= ranges
                if _is_intact(tensor, damage):
                    return data
        raise DamagedCheckpointError(self._checkpoint.verdict(was_read=False))

    def _prepare(self) -> None:
        """Verify the seal and compare the copies, which `open` puts off because both read data."""
        checkpoint = self._checkpoint
        if checkpoint.seal_check:
            options = self._options._replace(quick=False)
            checkpoint = load_checkpoint(checkpoint.raw_storage, checkpoint.paths.path, options, earlier=checkpoint)
        compare_copies(checkpoint.storage, checkpoint.metadata, checkpoint.damage, thorough=False)
        self._checkpoint, self._is_prepared = checkpoint, True


def _is_intact(tensor: Tensor, damage: Damage) -> bool:
    chunks = damage.intact_chunks(tensor.copies[0].chunks)
    sizes = (chunk.region.numel for chunk in chunks if chunk.array.checksum_range not in damage.flipped_bits)
    return sum(sizes) == tensor.numel


class Weight:
    """Stands for one whole tensor of the model, in the most precise type that is stored."""

    def __init__(self, name: str, checkpoint: LoadedCheckpoint, reader: _WeightReader) -> None:
        tensor = checkpoint.metadata.weights[name]
        self._reader = reader
        self.name = name
        self.shape: tuple[int, ...] = tensor.shape
        self.dtype: str = tensor.dtype.name
        """The type as torch names it, such as `float32` or `bfloat16`."""
        self.size_bytes: int = tensor.size_bytes
        self.tied_to: str | None = tensor.tied_to
        """The other name of this weight, where the files record that the two are one."""

    def read(self) -> NDArray[Any]:
        """Return the values, verified as in `merge`. Raises `DamagedCheckpointError` if they are damaged."""
        dtype: Any = self.dtype
        if dtype.startswith(("bfloat", "float8")):
            import ml_dtypes  # slow to import, and needed only for this

            dtype = getattr(ml_dtypes, dtype)
        return np.frombuffer(self._reader.read(self.name), dtype).reshape(self.shape)

    def __repr__(self) -> str:
        return f"<Weight {self.name!r} {self.dtype} {list(self.shape)}>"


class Checkpoint:
    """Holds a checkpoint's metadata and its weights by name. It keeps no file open."""

    def __init__(self, checkpoint: LoadedCheckpoint, reader: _WeightReader) -> None:
        metadata = checkpoint.metadata
        self.path: str = checkpoint.paths.path
        self.layout: str = metadata.layout.label
        """The layout's name for people, which may change between releases."""
        self.step: int | None = metadata.step
        self.world_size: int | None = metadata.world_size
        self.written_by: str | None = metadata.written_by
        self.weights: Mapping[str, Weight] = MappingProxyType(
            {name: Weight(name, checkpoint, reader) for name in metadata.weights}
        )
        """The names are the live model's, without wrapper prefixes. After an error, some may be absent."""
        self.findings: tuple[Finding, ...] = sort_by_severity(metadata.findings)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.layout}, {len(self.weights)} weights>"


def open(path: PathLike, *, key: str | None = None, accept: Accept = ()) -> Checkpoint:
    """Open the checkpoint at `path`, reading only its metadata. `accept` names heuristic findings that do not count."""
    storage, path = open_storage(path)
    with closing(storage):
        options = LoadOptions(quick=True, key=key, accept=parse_accept(accept))
        path, options = choose_for_reading(storage, path, options)
        checkpoint = load_checkpoint(storage, path, options)
    return Checkpoint(checkpoint, _WeightReader(checkpoint, options))
