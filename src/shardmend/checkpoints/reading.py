"""`open`: a checkpoint's weights by name, read on demand."""

from collections.abc import Mapping
from contextlib import closing
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmend.checkpoints.assemble import Assembled
from shardmend.checkpoints.examine import Examined, Look, examine
from shardmend.checkpoints.locate import PathLike, storage_for
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.finding import Finding, worst_first
from shardmend.recovery.audit import judge
from shardmend.recovery.damage import Damage
from shardmend.recovery.verdict import DamagedCheckpointError, verdict
from shardmend.recovery.witnesses import compare_copies
from shardmend.recovery.zero_weights import find_zero_weights
from shardmend.storage.base import Storage
from shardmend.tensors.description import Tensor
from shardmend.tensors.pieces import Record
from shardmend.transfer.executor import Executor, produce
from shardmend.transfer.plan import Source


class _Reader:
    """Remembers what has been verified. ZeRO keeps many weights in one record, which is read whole only once."""

    def __init__(self, storage: Storage, examined: Examined, look: Look) -> None:
        self._storage, self._examined, self._look = storage, examined, look
        self._verified: set[Record] = set()
        self._prepared = False

    def _prepare(self) -> None:
        """What opening left out, since it reads data."""
        if self._examined.unsealed:
            self._examined = examine(
                self._storage, self._examined.source.located.path, self._look._replace(quick=False)
            )
        source, damage, _ = self._examined
        compare_copies(source.storage, source.description, damage, thorough=False)
        self._prepared = True

    def read(self, name: str) -> bytearray:
        with closing(self._storage):
            if not self._prepared:
                self._prepare()
            (storage, located, description, *_), damage, unsealed = self._examined
            if (tensor := description.weights.get(name)) and _is_whole(tensor, damage):
                executor, pieces = Executor(damage.mend(storage)), list(tensor.copies[0].pieces)
                data = produce(executor, [Source(name, tensor.shape, tensor.dtype, pieces)])
                records = {piece.array.record for piece in pieces}
                own = {name: tensor._replace(tied_to=None)}
                judge(storage, executor, own, records - self._verified, damage)
                find_zero_weights(executor.zeros, own, [(name, pieces)], description.expected_names, damage)
                storage.assert_unchanged()
                self._verified |= records
                if _is_whole(tensor, damage):
                    return data
        raise DamagedCheckpointError(verdict(located.path, description, damage, sealed=bool(unsealed), was_read=False))


def _is_whole(tensor: Tensor, damage: Damage) -> bool:
    pieces = [piece for piece in damage.good(tensor.copies[0].pieces) if piece.array.record not in damage.mended]
    return sum(piece.region.numel for piece in pieces) == tensor.numel


class Weight:
    """One tensor of the model, whole, in the most precise type that is stored."""

    def __init__(self, name: str, source: Assembled, reader: _Reader) -> None:
        tensor = source.description.weights[name]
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

    def __init__(self, source: Assembled, reader: _Reader) -> None:
        description = source.description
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


def open(path: PathLike, *, key: str | None = None, accept: Accept = ()) -> Checkpoint:
    """Open the checkpoint at `path`, reading only its metadata. `accept` names heuristic findings that do not count."""
    storage, typed = storage_for(path)
    with closing(storage):
        look = Look(quick=True, key=key, accept=parse_accept(accept))
        examined = examine(storage, typed, look)
    return Checkpoint(examined.source, _Reader(storage, examined, look))
