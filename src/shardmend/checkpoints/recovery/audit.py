"""Judging what a pass over the data has seen: checksums that fail, implausible values, and holes."""

from collections.abc import Iterable, Iterator, Mapping

from shardmend.checkpoints.metadata import CheckpointMetadata
from shardmend.checkpoints.recovery.bad_values import judge_values
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.recovery.records import arrays_of, verify
from shardmend.checkpoints.recovery.replicas import compare_copies
from shardmend.checkpoints.recovery.zero_ranges import find_zero_filled_ranges
from shardmend.checkpoints.recovery.zero_weights import find_zero_weights
from shardmend.checkpoints.transfer.executor import Executor, Progress
from shardmend.checkpoints.transfer.plan import as_stored, tasks_for
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import ChecksumRange, Chunk, StoredArray
from shardmend.tensors.dtypes import DType
from shardmend.tensors.tensor import Tensor


def verify_data(
    storage: Storage, metadata: CheckpointMetadata, damage: Damage, progress: Progress | None = None
) -> None:
    """Read everything that the description holds, and add what is wrong to `damage`."""
    tensors = {**metadata.training.optimizer_tensors, **metadata.weights}
    types: dict[ChecksumRange, set[DType]] = {record: set() for record in metadata.files.checksum_ranges}
    for _, array in arrays_of(tensors):
        types.setdefault(array.checksum_range, set()).add(array.dtype)
    is_first_pass = True
    while types:
        executor = Executor(damage.mend(storage), progress, sum(record.size_bytes for record in types))
        closer = types.keys() - _plainly_finite(executor, types)
        arrays = ((name, array) for name, array in arrays_of(tensors, damage) if array.checksum_range in closer)
        if any(types[record] for record in closer):
            executor.run(tasks_for(None, 0, (as_stored(name, array) for name, array in arrays)))
        types = {record: types[record] for record in analyze_pass(storage, executor, tensors, types, damage)}
        if is_first_pass:
            find_zero_weights(
                executor.zeros, metadata.weights, _whole_copies(metadata), metadata.completeness.expected_names, damage
            )
        is_first_pass = False
    compare_copies(storage, metadata, damage, thorough=True)


def _whole_copies(metadata: CheckpointMetadata) -> Iterator[tuple[str, Iterable[Chunk]]]:
    for name, tensor in metadata.stored_weights().items():
        for copy in tensor.copies:
            if sum(chunk.region.numel for chunk in copy.chunks) == tensor.numel:
                yield name, copy.chunks


def _plainly_finite(executor: Executor, types: Mapping[ChecksumRange, set[DType]]) -> set[ChecksumRange]:
    """Read each checksummed record of one type from end to end, which is faster than piece by piece.

    What is odd in one may be padding or a mask, so such a record needs a closer look.
    """
    wholes = [
        StoredArray(record, record.offset_bytes, dtype, (record.size_bytes // dtype.itemsize,))
        for record, held in types.items()
        if record.crc is not None and record.cut_at is None and len(held) == 1
        for dtype in held
    ]
    executor.run(tasks_for(None, 0, (as_stored("", array) for array in wholes)))
    odd = {array.checksum_range for _, array, _ in executor.anomalies}
    executor.anomalies.clear()
    return {array.checksum_range for array in wholes} - odd


def analyze_pass(
    storage: Storage,
    executor: Executor,
    tensors: Mapping[str, Tensor],
    records: Iterable[ChecksumRange],
    damage: Damage,
) -> list[ChecksumRange]:
    """Finish a pass whose sources were keyed by these tensors' names. Returns the records that need another."""
    mended = verify(executor, records, tensors, damage)
    # In a record that fails its checksum, an odd value is the same fault again.
    anomalies = [
        odd for odd in executor.anomalies if not damage.touches(odd[1]) and odd[1].checksum_range not in mended
    ]
    judge_values(damage.mend(storage), anomalies, tensors, damage)
    if executor.zeros:
        find_zero_filled_ranges(damage.mend(storage), executor.zeros, tensors, damage)
    return mended
