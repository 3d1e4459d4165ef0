"""Hashing files block by block, to compare them with a seal."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from shardmend.checkpoints.recovery.seal_format import block_hash
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.checkpoints.transfer.jobs import Job, batch_by_size, run_job
from shardmend.checkpoints.transfer.worker import Sink
from shardmend.storage.base import Range, Storage

_BLOCKS_PER_TASK = 16


class _Hasher:
    def __init__(self, storage: Storage, block_bytes: int, _: Sink | None) -> None:
        self._storage, self._buffer = storage, memoryview(bytearray(block_bytes))

    def __call__(self, task: Range) -> tuple[Range, str]:
        hashes, end = "", task.offset_bytes + task.size_bytes
        with self._storage.prefetching([task]):
            for offset_bytes in range(task.offset_bytes, end, len(self._buffer)):
                block = self._buffer[: end - offset_bytes]
                self._storage.read_into(task.path, offset_bytes, block)
                hashes += block_hash(block)
        return task, hashes


def hash_files(
    storage: Storage, sizes: Mapping[str, int], block_bytes: int, progress: Progress | None = None
) -> dict[str, str]:
    """Return the concatenated block hashes of each file. `sizes` says how many bytes of each to read."""
    step, total, done = _BLOCKS_PER_TASK * block_bytes, sum(sizes.values()), 0
    parts: dict[str, dict[int, str]] = defaultdict(dict)

    def collect(outcome: tuple[Range, str]) -> None:
        nonlocal done
        (path, offset_bytes, size_bytes), hashes = outcome
        parts[path][offset_bytes] = hashes
        done += size_bytes

    storage.track(path for path, size_bytes in sizes.items() if size_bytes)
    run_job(
        Job(storage, partial(_Hasher, storage, block_bytes), 8 * block_bytes),
        (Range(path, at, min(step, size - at)) for path, size in sizes.items() for at in range(0, size, step)),
        partial(batch_by_size, lambda task: task.size_bytes),
        output=None,
        collect=collect,
        tick=lambda: progress(done, total) if progress else None,
        total_bytes=total,
    )
    return {path: "".join(hashes for _, hashes in sorted(parts[path].items())) for path in sizes}
