"""A pass of bulk work, and where it runs: on this machine's threads, or on the cluster that is in use."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from shardmend.checkpoints.transfer.threads import run_all
from shardmend.checkpoints.transfer.worker import Sink
from shardmend.storage.base import WINDOW_BYTES, Output, Storage

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Job(Generic[Item, Outcome]):
    """All but the items. It can be pickled, and running an item twice does no harm."""

    storage: Storage
    new_worker: Callable[[Sink | None], Callable[[Item], Outcome]]
    bytes_each: int
    """The memory of one worker."""

    def run_here(
        self,
        items: Iterable[Item],
        sink: Sink | None,
        part_bytes: int,
        collect: Callable[[Outcome], None],
        tick: Callable[[], None],
    ) -> None:
        """`part_bytes` is what the sink holds for each thread."""
        network_bytes = WINDOW_BYTES * self.storage.is_remote + 2 * part_bytes
        run_all(
            items,
            lambda: self.new_worker(sink),
            collect,
            tick,
            bytes_each=self.bytes_each,
            network_bytes_each=network_bytes,
        )


@dataclass(frozen=True)
class Batch(Generic[Item]):
    """What one worker of a cluster is sent at a time."""

    items: list[Item]
    owned: tuple[int, int] | None = None
    """The start and the end of what it stores, where its items write more than that."""
    lead: Item | None = None
    """The end of the batch before, which reaches into this one. It is run again for its bytes, and not reported."""


Batching = Callable[[Iterable[Item], int], Iterator[Batch[Item]]]
"""Groups items so that they write whole multiples of this many bytes, a power of two."""


class Cluster(Protocol):
    def run(
        self,
        job: Job[Item, Outcome],
        batches: Callable[[int], Iterator[Batch[Item]]],
        total_bytes: int,
        output: Output | None,
        collect: Callable[[Outcome], None],
        tick: Callable[[], None],
    ) -> None: ...


CLUSTER: ContextVar[Cluster | None] = ContextVar("cluster", default=None)


def needs_order(output: Output) -> bool:
    """Whether tasks have to write every byte of a file, from front to back, with no header filled in later."""
    return bool(output.part_bytes) or CLUSTER.get() is not None


def run_job(
    job: Job[Item, Outcome],
    items: Iterable[Item],
    batching: Batching[Item],
    output: Output | None,
    collect: Callable[[Outcome], None],
    tick: Callable[[], None],
    *,
    total_bytes: int,
) -> None:
    """`collect` sees each item's outcome once. `total_bytes` may be rough: it only sizes the batches."""
    if cluster := CLUSTER.get():
        cluster.run(job, lambda batch_bytes: batching(items, batch_bytes), total_bytes, output, collect, tick)
    else:
        job.run_here(items, output.write if output else None, output.part_bytes if output else 0, collect, tick)
