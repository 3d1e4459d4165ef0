"""The code that runs on a Ray worker. It returns our errors as values, so that Ray does not retry or reword them."""

import contextlib
import os
from typing import Any, NamedTuple

from ray import cloudpickle

from shardmend.checkpoints.transfer.jobs import Batch, Job
from shardmend.checkpoints.transfer.worker import Sink
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import RemoteWriter, WrittenRanges

REAL_HOME = "SHARDMEND_REAL_HOME"
"""The variable that tells the workers of `--ray local` where the user's credentials are."""


class JobSpec(NamedTuple):
    """Everything that the batches of a pass share."""

    job: Job[Any, Any]
    writer: RemoteWriter | None
    part_bytes: int


class BatchResult(NamedTuple):
    """The outcome of each item of a batch, and what the driver needs to commit the parts that were written."""

    outcomes: list[Any]
    written_ranges: WrittenRanges


class BatchError(NamedTuple):
    """The contents of a `ShardmendError` that a worker raised."""

    message: str
    fix: str | None


_cached_spec: dict[bytes, JobSpec] = {}
"""A worker gets many batches of one pass, and keeps its connections between them."""


def _load_spec(pickled: bytes) -> JobSpec:
    """Unpickle a spec. The driver made it from shardmend's own values, and a checkpoint cannot choose any of them."""
    if pickled not in _cached_spec:
        _cached_spec.clear()
        spec: JobSpec = cloudpickle.loads(pickled)
        spec.job.storage.assert_unchanged()
        if spec.writer:
            spec.writer.probe()
        _cached_spec[pickled] = spec
    return _cached_spec[pickled]


def serve(pickled_spec: bytes, pickled_batch: bytes | None) -> BatchResult | BatchError:
    """Run a batch. Without one, only test that this node can reach the input and the output."""
    if home := os.environ.pop(REAL_HOME, None):
        os.environ["HOME"] = home
    try:
        spec = _load_spec(pickled_spec)
        with contextlib.closing(spec.job.storage):
            return _run(spec, cloudpickle.loads(pickled_batch)) if pickled_batch else BatchResult([], written_ranges={})
    except ShardmendError as error:
        _cached_spec.clear()
        return BatchError(str(error), error.fix)


def _run(spec: JobSpec, batch: Batch[Any]) -> BatchResult:
    job, writer, part_bytes = spec
    sink = _clip(writer.write, batch.output_range) if writer else None
    outcomes: list[Any] = []
    try:
        if batch.overlap is not None:  # the previous batch's last task also has bytes in this batch's range
            job.new_worker(sink)(batch.overlap)
        job.run_locally(batch.items, sink, part_bytes, outcomes.append, lambda: None)
    finally:
        written_ranges = writer.finish() if writer else {}
    return BatchResult(outcomes, written_ranges)


def _clip(write: Sink, output_range: tuple[int, int] | None) -> Sink:
    def sink(name: str, offset_bytes: int, data: memoryview) -> None:
        start, stop = output_range or (offset_bytes, offset_bytes + len(data))
        if len(part := data[max(start - offset_bytes, 0) : max(stop - offset_bytes, 0)]):
            write(name, max(start, offset_bytes), part)

    return sink
