"""Choosing which parts of a checkpoint's replicas to compare with the primary copies, and comparing them.

A stale or misplaced file differs nearly everywhere, so a few samples are enough between files that have checksums.
Only a full comparison finds local damage in a file without checksums. `replicas` decides what a difference means.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from shardmend.checkpoints.metadata import CheckpointMetadata
from shardmend.checkpoints.recovery.comparator import Agreement, compare_replica
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.transfer.executor import Executor
from shardmend.checkpoints.transfer.plan import TensorSource, array_source, tasks_for
from shardmend.models.names import is_parameter_name, is_trained_matrix
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import StoredArray
from shardmend.tensors.geometry import as_boxes, crop, first_band, select
from shardmend.tensors.lazy_chunks import as_chunks
from shardmend.tensors.tensor import Tensor

_MAX_SMALL_MODEL_ELEMENTS = 4_000_000
_SAMPLES_PER_FILE_PAIR = 12
_SAMPLE_ELEMENTS = 2048
_SAMPLES_PER_PASS = 1024


class Sample(NamedTuple):
    """The same elements of one weight, in its primary copy and in a replica."""

    name: str
    primary: StoredArray
    replica: StoredArray


def compare_samples(
    storage: Storage, metadata: CheckpointMetadata, damage: Damage, *, thorough: bool
) -> dict[Sample, Agreement]:
    """Compare the intact parts of the copies. With `thorough`, compare everything that lacks a checksum on one side."""
    outcomes: dict[Sample, Agreement] = {}
    samples = _choose_samples(metadata, damage, thorough)
    while batch := list(islice(samples, _SAMPLES_PER_PASS)):
        executor = Executor(storage)
        executor.run(tasks_for(None, 0, _in_narrower_type(batch)), digest=True)
        for index, sample in enumerate(batch):
            if executor.digest(f"primary {index}") == executor.digest(f"replica {index}"):
                outcomes[sample] = "equal"
            else:
                outcomes[sample] = compare_replica(storage, array_source(sample.primary), array_source(sample.replica))
    return outcomes


def _in_narrower_type(batch: list[Sample]) -> Iterator[TensorSource]:
    for index, (_, primary, replica) in enumerate(batch):
        dtype = primary.dtype if primary.dtype.itemsize < replica.dtype.itemsize else replica.dtype
        yield array_source(primary, f"primary {index}", dtype)
        yield array_source(replica, f"replica {index}", dtype)


def replicated_parameters(metadata: CheckpointMetadata) -> dict[str, Tensor]:
    """Return the parameters that have replicas. Buffers are left out, because they may differ between ranks."""
    return {
        name: tensor
        for name, tensor in metadata.stored_weights().items()
        if len(tensor.copies) > 1 and all(copy.dtype.castable for copy in tensor.copies) and _is_parameter(name, tensor)
    }


def _is_parameter(name: str, tensor: Tensor) -> bool:
    if tensor.role != "unknown":
        return tensor.role == "parameter"
    return is_parameter_name(name, len(tensor.shape)) or is_trained_matrix(name, tensor.shape, tensor.role)


def is_always_compared_in_full(metadata: CheckpointMetadata) -> bool:
    """Return whether the replicas are so small that they are always compared in full."""
    return sum(tensor.numel for tensor in replicated_parameters(metadata).values()) <= _MAX_SMALL_MODEL_ELEMENTS


def _choose_samples(metadata: CheckpointMetadata, damage: Damage, thorough: bool) -> Iterator[Sample]:
    sample_counts: Counter[tuple[str, str]] = Counter()
    is_small_model = is_always_compared_in_full(metadata)

    def needs_all(*arrays: StoredArray) -> bool:
        return is_small_model or (thorough and not all(damage.is_verified(array.checksum_range) for array in arrays))

    def needs_sample(primary: StoredArray, replica: StoredArray) -> bool:
        return sample_counts[primary.file, replica.file] < _SAMPLES_PER_FILE_PAIR

    for name, tensor in replicated_parameters(metadata).items():
        primary_chunks, *replicas = (
            damage.intact_chunks(copy.chunks) for copy in tensor.copies if copy.origin != "fallback"
        )
        for replica_chunks in replicas:
            searchable = as_chunks(replica_chunks)  # stacked experts have a chunk each
            for chunk in primary_chunks:
                if not any(needs_sample(chunk.array, a) or needs_all(chunk.array, a) for _, a in replica_chunks):
                    continue
                for box, primary in as_boxes(tensor.shape, [chunk]):
                    for offsets, replica in select(as_boxes(tensor.shape, searchable.within(tensor.shape, box)), box):
                        if needs_all(primary, replica):
                            yield Sample(name, crop(primary, offsets, replica.shape), replica)
                        elif needs_sample(primary, replica):
                            sample_counts[primary.file, replica.file] += 1
                            band = first_band(replica, _SAMPLE_ELEMENTS)
                            yield Sample(name, crop(primary, offsets, band.shape), band)
