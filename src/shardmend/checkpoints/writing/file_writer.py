"""Streaming a writer's files into an output."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate, chain, islice, zip_longest

from shardmend.checkpoints.containers.torch_writer import Archive, Stored
from shardmend.checkpoints.formats.training_state import Files
from shardmend.checkpoints.recovery.damage import Damage, plan_reads
from shardmend.checkpoints.recovery.records import verify
from shardmend.checkpoints.transfer.executor import Executor, Progress
from shardmend.checkpoints.transfer.jobs import needs_order
from shardmend.checkpoints.transfer.plan import Task, TensorSource, raw_bytes, tasks_for
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Output, Storage
from shardmend.tensors.chunks import ChecksumRange, constant_array
from shardmend.tensors.dtypes import UINT8
from shardmend.tensors.geometry import single_chunk
from shardmend.tensors.slicing import ChunkSlicer
from shardmend.tensors.tensor import Tensor

_FILES_AT_ONCE = 8
"""A file system lets one thread at a time write to a file, so the threads take turns among several."""

_Placed = tuple[int, Iterable[TensorSource | bytes]]


def copy_files(storage: Storage, executor: Executor, output: Output, files: Mapping[str, tuple[str, int]]) -> None:
    """`files` gives each name's source and size."""
    storage.pin(path for path, size_bytes in files.values() if size_bytes)
    whole_files = {name: raw_bytes(ChecksumRange(path, 0, size, None), 0, size) for name, (path, size) in files.items()}
    executor.write((task for name, data in whole_files.items() for task in tasks_for(name, 0, [data])), output)


class Rewriter:
    """The source has to be audited first. What is read is verified once more on its way."""

    def __init__(self, storage: Storage, damage: Damage, files: Files, copies: Mapping[str, tuple[str, int]]) -> None:
        self._storage, self._damage, self._files, self._copies = storage, damage, files, copies
        self._cutters: dict[int, ChunkSlicer] = {}
        self._part_sizes = {
            name: [len(part) if isinstance(part, bytes) else part.size_bytes() for part in parts]
            for name, parts in files.items()
        }
        self.sizes = {name: size for name, (_, size) in copies.items()}
        self.sizes |= {name: sum(sizes) for name, sizes in self._part_sizes.items()}

    def write(self, output: Output, progress: Progress | None) -> None:
        output.reserve(self.sizes)
        new_executor = partial(Executor, self._damage.mend(self._storage), progress, sum(self.sizes.values()))
        executor = new_executor()
        copy_files(self._storage, executor, output, self._copies)
        if needs_order(output):
            self._write_in_order(executor, output, new_executor())
        else:
            self._write_frames_last(executor, output)
        known = len(self._damage.findings)
        verify(executor, executor.records_read(), {}, self._damage)
        if changed := self._damage.findings[known:]:
            raise _unsteady(changed[0].file or "")
        self._storage.assert_unchanged()

    def _placed(self, name: str) -> list[tuple[int, bytes | Archive]]:
        return list(zip(accumulate(self._part_sizes[name], initial=0), self._files[name], strict=False))

    def _storages(self, name: str) -> Iterator[tuple[str, int, Iterator[TensorSource]]]:
        """The key, the offset and the sources of each storage in a file."""
        for start, part in self._placed(name):
            if isinstance(part, Archive):
                for index, (offset_bytes, stored) in enumerate(part.places()):
                    key = _key(name, start, index)
                    yield key, start + offset_bytes, self._sources(key, stored, part.rank)

    def _frames(self, name: str, crc_of: Callable[[str], int]) -> Iterator[tuple[int, bytes]]:
        """All of a file's other bytes, with their offsets."""
        for start, part in self._placed(name):
            if isinstance(part, bytes):
                yield start, part
            else:
                crcs = [crc_of(_key(name, start, index)) for index in range(len(part.pickled.storages))]
                yield from ((start + offset_bytes, data) for offset_bytes, data in part.frame(crcs))

    def _write_frames_last(self, executor: Executor, output: Output) -> None:
        names = iter(self._files)
        while group := list(islice(names, _FILES_AT_ONCE)):
            in_turns = chain.from_iterable(zip_longest(*map(self._tasks, group)))
            executor.write(filter(None, in_turns), output, digest=True)
            for name in group:
                for offset_bytes, data in self._frames(name, executor.take_digest):
                    output.write(name, offset_bytes, data)

    def _tasks(self, name: str) -> Iterator[Task]:
        return (task for _, at, sources in self._storages(name) for task in tasks_for(name, at, sources))

    def _write_in_order(self, executor: Executor, output: Output, first: Executor) -> None:
        """A storage's CRC follows it in the same part of an upload, so a first pass reads them all for that."""
        everything = (source for name in self._files for _, _, sources in self._storages(name) for source in sources)
        first.run(tasks_for(None, 0, everything), digest=True)
        tasks = (task for name in self._files for task in tasks_for(name, 0, self._in_order(name, first.digest)))
        executor.write(tasks, output, digest=True)
        for name in self._files:
            if any(executor.digest(key) != first.digest(key) for key, _, _ in self._storages(name)):
                raise _unsteady(f"The source of {name}")

    def _in_order(self, name: str, crc_of: Callable[[str], int]) -> Iterator[TensorSource | bytes]:
        storages: Iterator[_Placed] = ((offset_bytes, sources) for _, offset_bytes, sources in self._storages(name))
        frames: Iterator[_Placed] = ((offset_bytes, [data]) for offset_bytes, data in self._frames(name, crc_of))
        for _, content in heapq.merge(storages, frames, key=lambda placed: placed[0]):
            yield from content

    def _sources(self, key: str, stored: Stored, rank: int) -> Iterator[TensorSource]:
        at, itemsize = 0, stored.dtype.itemsize
        for cut in (cut for cut in stored.cuts(rank) if cut.run.numel > 0):
            if cut.tensor is None:
                zeros = constant_array(UINT8, cut.run.numel * itemsize)
                yield TensorSource(key, zeros.shape, UINT8, single_chunk(zeros), at)
                at += zeros.numel
                continue
            for shape, chunks in self._cutter(cut.tensor).blocks(cut.run):
                source = TensorSource(key, shape, stored.dtype, chunks, at)
                yield source
                at += source.size_bytes

    def _cutter(self, tensor: Tensor) -> ChunkSlicer:
        if id(tensor) not in self._cutters:
            read_plan = plan_reads(tensor, self._damage)
            if read_plan.label == "lost":
                raise ShardmendError("A tensor that the script saved beside the weights is lost.")
            self._cutters[id(tensor)] = ChunkSlicer(tensor.shape, read_plan.chunks)
        return self._cutters[id(tensor)]


def _key(name: str, start: int, index: int) -> str:
    return f"{start}.{index} of {name}"


def _unsteady(what: str) -> ShardmendError:
    fix = "Suspect the disk or the link that it is read through, and try again."
    return ShardmendError(f"{what} gave other bytes when it was read a second time.", fix)
