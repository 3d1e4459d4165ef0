"""Judging what a pass over the data has seen: checksums that fail, implausible values, and holes."""

from collections.abc import Iterable, Iterator, Mapping

from shardmend.recovery.bad_values import judge_values
from shardmend.recovery.damage import Damage
from shardmend.recovery.holes import find_holes
from shardmend.recovery.records import arrays_of, verify
from shardmend.recovery.witnesses import compare_copies
from shardmend.recovery.zero_weights import find_zero_weights
from shardmend.storage.base import Storage
from shardmend.tensors.description import Description, Tensor
from shardmend.tensors.dtypes import DType
from shardmend.tensors.pieces import Array, Piece, Record
from shardmend.transfer.executor import Executor, Progress
from shardmend.transfer.plan import as_stored, tasks_for


def audit(storage: Storage, description: Description, damage: Damage, progress: Progress | None = None) -> None:
    """Read everything that the description holds, and add what is wrong to `damage`."""
    tensors = description.optimizer | description.weights
    types: dict[Record, set[DType]] = {record: set() for record in description.records}
    for _, array in arrays_of(tensors):
        types.setdefault(array.record, set()).add(array.dtype)
    is_first_pass = True
    while types:
        executor = Executor(damage.mend(storage), progress, sum(record.size_bytes for record in types))
        closer = types.keys() - _plainly_finite(executor, types)
        arrays = ((name, array) for name, array in arrays_of(tensors, damage) if array.record in closer)
        if any(types[record] for record in closer):
            executor.run(tasks_for(None, 0, (as_stored(name, array) for name, array in arrays)))
        types = {record: types[record] for record in judge(storage, executor, tensors, types, damage)}
        if is_first_pass:
            find_zero_weights(
                executor.zeros, description.weights, _whole_copies(description), description.expected_names, damage
            )
        is_first_pass = False
    compare_copies(storage, description, damage, thorough=True)


def _whole_copies(description: Description) -> Iterator[tuple[str, Iterable[Piece]]]:
    for name, tensor in description.stored_weights().items():
        for copy in tensor.copies:
            if sum(piece.region.numel for piece in copy.pieces) == tensor.numel:
                yield name, copy.pieces


def _plainly_finite(executor: Executor, types: Mapping[Record, set[DType]]) -> set[Record]:
    """Read each checksummed record of one type from end to end, which is faster than piece by piece.

    What is odd in one may be padding or a mask, so such a record needs a closer look.
    """
    wholes = [
        Array(record, record.offset_bytes, dtype, (record.size_bytes // dtype.itemsize,))
        for record, held in types.items()
        if record.crc is not None and record.cut_at is None and len(held) == 1
        for dtype in held
    ]
    executor.run(tasks_for(None, 0, (as_stored("", array) for array in wholes)))
    odd = {array.record for _, array, _ in executor.oddities}
    executor.oddities.clear()
    return {array.record for array in wholes} - odd


def judge(
    storage: Storage, executor: Executor, tensors: Mapping[str, Tensor], records: Iterable[Record], damage: Damage
) -> list[Record]:
    """Finish a pass whose sources were keyed by these tensors' names. Returns the records that need another."""
    mended = verify(executor, records, tensors, damage)
    # In a record that fails its checksum, an odd value is the same fault again.
    oddities = [odd for odd in executor.oddities if not damage.touches(odd[1]) and odd[1].record not in mended]
    judge_values(damage.mend(storage), oddities, tensors, damage)
    if executor.zeros:
        find_holes(damage.mend(storage), executor.zeros, tensors, damage)
    return mended
