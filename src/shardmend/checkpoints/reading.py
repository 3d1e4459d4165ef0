"""`open`: a checkpoint's weights by name, read on demand."""

from collections.abc import Mapping
from contextlib import closing
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmend.checkpoints.assemble import Assembled, assemble
from shardmend.checkpoints.locate import PathLike, storage_for
from shardmend.findings.finding import Finding, errors_in, worst_first
from shardmend.recovery.audit import judge
from shardmend.recovery.damage import Damage
from shardmend.recovery.verdict import DamagedCheckpointError, verdict
from shardmend.recovery.witnesses import compare_copies
from shardmend.tensors.pieces import Record
from shardmend.transfer.executor import Executor, produce
from shardmend.transfer.plan import Source


class _Reader:
    """Remembers what has been verified. ZeRO keeps many weights in one record, which is read whole only once."""

    def __init__(self, source: Assembled) -> None:
        self._source = source
        self._verified: set[Record] = set()
        self._damage: Damage | None = None

    def read(self, name: str) -> bytearray:
        storage, located, description, *_ = self._source
        tensor = description.weights[name]
        with closing(storage):
            if self._damage is None:
                self._damage = Damage()
                compare_copies(storage, description, self._damage)
            damage, pieces = self._damage, list(tensor.copies[0].pieces)
            if sum(piece.region.numel for piece in damage.good(pieces)) == tensor.numel:
                executor, records = Executor(storage), {piece.array.record for piece in pieces}
                data = produce(executor, [Source(name, tensor.shape, tensor.dtype, pieces)])
                judge(executor, description.weights, records - self._verified, damage)
                storage.assert_unchanged()
                self._verified |= records
                if len(damage.good(pieces)) == len(pieces):
                    return data
        report = verdict(located.path, description, damage)
        assert errors_in(report.findings)
        raise DamagedCheckpointError(report)


class Weight:
    """One tensor of the model, whole, in the most precise type that is stored."""

    def __init__(self, name: str, source: Assembled, reader: _Reader) -> None:
        tensor = source.description.weights[name]
        self._reader = reader
        self.name = name
        self.shape: tuple[int, ...] = tensor.shape
        self.dtype: str = tensor.dtype.name
        """As torch spells it, without `torch.`: `float32`, `bfloat16`."""
        self.size_bytes: int = tensor.numel * tensor.dtype.itemsize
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

    def __init__(self, source: Assembled) -> None:
        description, reader = source.description, _Reader(source)
        self.path: str = source.located.path
        self.layout: str = description.layout
        """In words for people, which may change between releases."""
        self.step: int | None = description.step
        self.world_size: int | None = description.world_size
        self.written_by: str | None = description.written_by
        self.weights: Mapping[str, Weight] = MappingProxyType(
            {name: Weight(name, source, reader) for name in description.weights}
        )
        """By the live model's names, less wrapper prefixes. If `findings` has an error, some may be absent."""
        self.findings: tuple[Finding, ...] = worst_first(description.findings)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.layout}, {len(self.weights)} weights>"


def open(path: PathLike, *, key: str | None = None) -> Checkpoint:
    """Open the checkpoint at `path`, reading only its metadata."""
    storage, typed = storage_for(path)
    with closing(storage):
        return Checkpoint(assemble(storage, typed, optimizer=False, key=key))
