"""Verifying a checkpoint's data: its checksums, its values and its copies.

A pass of the executor only collects CRCs, anomalies and runs of zeros. What they mean is decided here afterwards, so
a command that writes an output gets the same tests from the pass that it makes anyway.
"""

from collections.abc import Iterable, Iterator, Mapping

from shardmend.checkpoints.metadata import CheckpointMetadata
from shardmend.checkpoints.recovery.bad_values import report_bad_values
from shardmend.checkpoints.recovery.checksums import arrays_of, verify_checksums
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.recovery.replicas import compare_copies
from shardmend.checkpoints.recovery.zero_ranges import find_zero_filled_ranges
from shardmend.checkpoints.recovery.zero_weights import find_zero_weights
from shardmend.checkpoints.transfer.executor import Executor, Progress
from shardmend.checkpoints.transfer.plan import array_source, tasks_for
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import ChecksumRange, Chunk, StoredArray
from shardmend.tensors.dtypes import DType
from shardmend.tensors.lazy_chunks import as_chunks
from shardmend.tensors.tensor import Tensor


def verify_data(
    storage: Storage, metadata: CheckpointMetadata, damage: Damage, progress: Progress | None = None
) -> None:
    """Read all the data that the metadata describes, and add what is wrong to `damage`."""
    tensors = {**metadata.training.optimizer_tensors, **metadata.weights}
    pending: dict[ChecksumRange, set[DType]] = {each: set() for each in metadata.files.checksum_ranges}
    for copy in (copy for tensor in tensors.values() if tensor.tied_to is None for copy in tensor.copies):
        for array in as_chunks(copy.chunks).stored_arrays():
            pending.setdefault(array.checksum_range, set()).add(array.dtype)
    is_first_pass = True  # later passes only reread the ranges in which a flipped bit was corrected
    while pending:
        executor = Executor(damage.overlay(storage), progress, sum(each.size_bytes for each in pending))
        to_read_by_chunk = pending.keys() - _scan_whole_ranges(executor, pending)
        if any(pending[each] for each in to_read_by_chunk):
            arrays = arrays_of(tensors, damage)
            sources = (array_source(array, name) for name, array in arrays if array.checksum_range in to_read_by_chunk)
            executor.run(tasks_for(None, 0, sources))
        pending = {each: pending[each] for each in analyze_pass(storage, executor, tensors, pending, damage)}
        if is_first_pass:
            expected_names = metadata.completeness.expected_names
            find_zero_weights(executor.zeros, metadata.weights, _complete_copies(metadata), expected_names, damage)
        is_first_pass = False
    compare_copies(storage, metadata, damage, thorough=True)


def _complete_copies(metadata: CheckpointMetadata) -> Iterator[tuple[str, Iterable[Chunk]]]:
    for name, tensor in metadata.stored_weights().items():
        for copy in tensor.copies:
            if as_chunks(copy.chunks).numel == tensor.numel:
                yield name, copy.chunks


def _scan_whole_ranges(executor: Executor, dtypes: Mapping[ChecksumRange, set[DType]]) -> set[ChecksumRange]:
    """Read each checksum range that holds one type from end to end, and return those that have no anomaly.

    That is faster than reading chunk by chunk. An anomaly may be in padding or a mask, so its range is read again.
    """
    arrays = [
        StoredArray(each, each.offset_bytes, dtype, (each.size_bytes // dtype.itemsize,))
        for each, range_dtypes in dtypes.items()
        if each.crc is not None and each.truncated_at is None and len(range_dtypes) == 1
        for dtype in range_dtypes
    ]
    executor.run(tasks_for(None, 0, map(array_source, arrays)))
    anomalous = {array.checksum_range for _, array, _ in executor.anomalies}
    executor.anomalies.clear()
    return {array.checksum_range for array in arrays} - anomalous


def analyze_pass(
    storage: Storage,
    executor: Executor,
    tensors: Mapping[str, Tensor],
    checksum_ranges: Iterable[ChecksumRange],
    damage: Damage,
) -> list[ChecksumRange]:
    """Add to `damage` what a pass has shown. Its sources have to be keyed by the names in `tensors`.

    Return the checksum ranges in which a flipped bit was found. They have to be read again.
    """
    patched = verify_checksums(executor, checksum_ranges, tensors, damage)
    # In a range that fails its checksum, an anomaly is the same fault again.
    anomalies = [
        (name, array, kind)
        for name, array, kind in executor.anomalies
        if not damage.touches(array) and array.checksum_range not in patched
    ]
    report_bad_values(damage.overlay(storage), anomalies, tensors, damage)
    if executor.zeros:
        find_zero_filled_ranges(damage.overlay(storage), executor.zeros, tensors, damage)
    return patched
