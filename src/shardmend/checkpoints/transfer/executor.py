"""Running tasks, on threads or on a cluster, and adding up what they report.

All tensor data is read through here. Each thread has fixed buffers, and a memory budget limits the threads.
One record can span many tasks, so each task reports the CRCs of the ranges that it read. Combined, and with the
gaps between them read too, they give the record's own CRC.
"""

from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Generic, TypeVar

from isal.isal_zlib import crc32_combine

from shardmend.checkpoints.transfer.batching import of_tasks
from shardmend.checkpoints.transfer.jobs import Job, run_job
from shardmend.checkpoints.transfer.plan import Task, TensorSource, raw_bytes, tasks_for
from shardmend.checkpoints.transfer.values import Anomaly
from shardmend.checkpoints.transfer.worker import WORKER_BYTES, Result, Sink, Span, Worker
from shardmend.storage.base import Output, Storage
from shardmend.tensors.byte_ranges import ByteRanges
from shardmend.tensors.chunks import ChecksumRange, StoredArray

Progress = Callable[[int, int], None]
"""Takes the bytes done and the bytes in all."""

Key = TypeVar("Key", bound=Hashable)


class _Spans(Generic[Key]):
    """The CRCs of byte ranges, in arrays: 512 ranks give a range for each piece, and objects would not fit."""

    def __init__(self) -> None:
        self.by_key: dict[Key, array[int]] = {}

    def add(self, key: Key, span: Span) -> None:
        flat = self.by_key.get(key)
        if flat is None:
            self.by_key[key] = array("q", span)
        elif flat[-3] + flat[-2] == span.offset_bytes:
            flat[-2] += span.size_bytes
            flat[-1] = crc32_combine(flat[-1], span.crc, span.size_bytes)
        else:
            flat.extend(span)

    def disjoint(self, key: Key) -> Iterator[Span]:
        """The spans in order, less any that overlap an earlier one."""
        flat, end = self.by_key.get(key, ()), 0
        for span in sorted(map(Span, flat[0::3], flat[1::3], flat[2::3])):
            if span.offset_bytes >= end:
                yield span
                end = span.offset_bytes + span.size_bytes

    def crc(self, key: Key) -> int:
        crc = 0
        for span in self.disjoint(key):
            crc = crc32_combine(crc, span.crc, span.size_bytes)
        return crc


class Executor:
    """One pass over a checkpoint: any number of `run` calls, then `failed_records`."""

    def __init__(self, storage: Storage, progress: Progress | None = None, total_bytes: int = 0) -> None:
        self._storage, self._progress, self._total_bytes = storage, progress, total_bytes
        self._done_bytes = 0
        self._read = _Spans[ChecksumRange]()
        self._produced = _Spans[str]()
        self.anomalies: dict[tuple[str, StoredArray, Anomaly], None] = {}
        """Each source's key, piece and kind of odd value, once."""
        self.zeros = ByteRanges()
        """The long runs of zero floats in what was read."""

    def run(self, tasks: Iterable[Task], sink: Sink | None = None, *, digest: bool = False) -> None:
        """A `sink` is given the bytes in this process, so with one the tasks run here."""
        if sink:
            self._job(digest).run_here(tasks, sink, 0, self._add, self._report)
        else:
            self.write(tasks, None, digest=digest)

    def write(self, tasks: Iterable[Task], output: Output | None, *, digest: bool = False) -> None:
        """Where the output `needs_order`, the tasks have to cover each file from its first byte on."""
        run_job(self._job(digest), tasks, of_tasks, output, self._add, self._report, total_bytes=self._total_bytes)

    def _job(self, digest: bool) -> Job[Task, Result]:
        return Job(self._storage, partial(_new_worker, self._storage, digest), WORKER_BYTES)

    def _add(self, result: Result) -> None:
        for record, span in result.read:
            self._read.add(record, span)
        for key, span in result.produced:
            self._produced.add(key, span)
        self.anomalies.update(dict.fromkeys(result.anomalies))
        for file, start, stop in result.zeros:
            self.zeros.add(file, start, stop)
        self._done_bytes += result.size_bytes

    def _report(self) -> None:
        if self._progress:
            self._progress(min(self._done_bytes, self._total_bytes), self._total_bytes)

    def digest(self, key: str) -> int:
        """The CRC-32 of a source as it was produced, in a run with `digest`."""
        return self._produced.crc(key)

    def take_digest(self, key: str) -> int:
        """The same, after which the key may serve for another source."""
        crc = self.digest(key)
        self._produced.by_key.pop(key, None)
        return crc

    def records_read(self) -> list[ChecksumRange]:
        """Those that have a checksum."""
        return list(self._read.by_key)

    def partly_read(self, records: Iterable[ChecksumRange]) -> dict[ChecksumRange, list[Span]]:
        """What has been read of each record that still has gaps, for another executor to `adopt`."""
        checked = (record for record in dict.fromkeys(records) if record.crc is not None)
        return {record: list(self._read.disjoint(record)) for record in checked if self._gaps(record)}

    def adopt(self, record: ChecksumRange, spans: Iterable[Span]) -> None:
        """Take another executor's word for these ranges, so that they need not be read again."""
        flat = self._read.by_key.setdefault(record, array("q"))
        flat.extend(number for span in spans for number in span)

    def failed_records(self, records: Iterable[ChecksumRange]) -> dict[ChecksumRange, int]:
        """Read what has not been read of these records. Returns those that fail, with how their CRCs differ."""
        checked = [record for record in dict.fromkeys(records) if record.crc is not None]
        gaps = [(record, self._gaps(record)) for record in checked]
        self.run(tasks_for(None, 0, (source for record, flat in gaps for source in _gap_sources(record, flat))))
        return {record: wrong for record in checked if (wrong := self._read.crc(record) ^ (record.crc or 0))}

    def _gaps(self, record: ChecksumRange) -> "array[int]":
        """The start and end of each unread range. Forgets overlapping spans, which must not displace these."""
        spans, gaps, at = list(self._read.disjoint(record)), array("q"), record.offset_bytes
        self._read.by_key.pop(record, None)
        for span in spans:
            self._read.add(record, span)
        for start, size_bytes, _ in [*spans, Span(record.offset_bytes + record.size_bytes, 0, 0)]:
            if start > at:
                gaps.extend((at, start))
            at = start + size_bytes
        return gaps


def _new_worker(storage: Storage, digest: bool, sink: Sink | None) -> Callable[[Task], Result]:
    return Worker(storage, sink, digest=digest).run


def _gap_sources(record: ChecksumRange, gaps: "array[int]") -> Iterator[TensorSource]:
    return (raw_bytes(record, start, stop - start) for start, stop in zip(gaps[0::2], gaps[1::2], strict=True))


def produce(executor: Executor, sources: list[TensorSource]) -> bytearray:
    """The bytes of sources of one element size, back to back in memory."""
    data = bytearray(sum(source.size_bytes for source in sources))

    def keep(_: str, offset_bytes: int, chunk: memoryview) -> None:
        data[offset_bytes : offset_bytes + len(chunk)] = chunk

    executor.run(tasks_for("", 0, sources), keep)
    return data
