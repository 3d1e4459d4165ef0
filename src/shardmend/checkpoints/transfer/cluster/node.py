"""What runs on a worker. Our refusals go back as values, so that Ray neither retries nor rewords them."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ray import cloudpickle

from shardmend.checkpoints.transfer.jobs import Batch, Job
from shardmend.checkpoints.transfer.worker import Sink
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Receipts, RemoteWriter

REAL_HOME = "SHARDMEND_REAL_HOME"
"""The variable that tells the workers of `--ray local` where the user's credentials are."""


class Order(NamedTuple):
    """What all batches of a pass share."""

    job: Job[Any, Any]
    delegate: RemoteWriter | None
    part_bytes: int


class Done(NamedTuple):
    outcomes: list[Any]
    receipts: Receipts


class Refused(NamedTuple):
    message: str
    fix: str | None


_latest: dict[bytes, Order] = {}
"""A worker gets many batches of one pass, and keeps its connections between them."""


def _opened(pickled: bytes) -> Order:
    """The driver pickled this. It holds shardmend's own values, and nothing that a checkpoint could choose."""
    if pickled not in _latest:
        _latest.clear()
        order: Order = cloudpickle.loads(pickled)
        order.job.storage.assert_unchanged()
        if order.delegate:
            order.delegate.probe()
        _latest[pickled] = order
    return _latest[pickled]


def serve(pickled_order: bytes, pickled_batch: bytes | None) -> Done | Refused:
    """Without a batch, only see that the input and the output are here."""
    if home := os.environ.pop(REAL_HOME, None):
        os.environ["HOME"] = home
    try:
        order = _opened(pickled_order)
        with contextlib.closing(order.job.storage):
            return _run(order, cloudpickle.loads(pickled_batch)) if pickled_batch else Done([], {})
    except ShardmendError as error:
        _latest.clear()
        return Refused(str(error), error.fix)


def _run(order: Order, batch: Batch[Any]) -> Done:
    job, delegate, part_bytes = order
    sink = _within(delegate.write, batch.owned) if delegate else None
    outcomes: list[Any] = []
    try:
        if batch.lead is not None:
            job.new_worker(sink)(batch.lead)
        job.run_here(batch.items, sink, part_bytes, outcomes.append, lambda: None)
    finally:
        receipts = delegate.finish() if delegate else {}
    return Done(outcomes, receipts)


def _within(write: Callable[[str, int, memoryview], None], owned: tuple[int, int] | None) -> Sink:
    def sink(name: str, offset_bytes: int, data: memoryview) -> None:
        start, stop = owned or (offset_bytes, offset_bytes + len(data))
        if len(part := data[max(start - offset_bytes, 0) : max(stop - offset_bytes, 0)]):
            write(name, max(start, offset_bytes), part)

    return sink
