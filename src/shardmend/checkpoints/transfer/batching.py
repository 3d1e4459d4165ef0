"""Grouping a plan's items for a cluster. No part of an upload, and no page of a file, is shared by two machines."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from shardmend.checkpoints.transfer.jobs import Batch, Item
from shardmend.checkpoints.transfer.plan import Task

_MOST_ITEMS = 64
"""In a batch that only reads. Bounds the driver's memory where pieces are tiny."""


def by_size(size_of: Callable[[Item], int], items: Iterable[Item], batch_bytes: int) -> Iterator[Batch[Item]]:
    """For items that write nothing, or whose sizes divide `batch_bytes`."""
    held, held_bytes = list[Item](), 0
    for item in items:
        held.append(item)
        held_bytes += size_of(item)
        if held_bytes >= batch_bytes:
            yield Batch(held)
            held, held_bytes = [], 0
    if held:
        yield Batch(held)


def of_tasks(tasks: Iterable[Task], batch_bytes: int) -> Iterator[Batch[Task]]:
    for file, own in groupby(tasks, lambda task: task.file):
        if file is None:
            yield from by_size(lambda task: max(task.size_bytes, batch_bytes // _MOST_ITEMS), own, batch_bytes)
        else:
            yield from _of_file(own, batch_bytes)


def _of_file(tasks: Iterable[Task], batch_bytes: int) -> Iterator[Batch[Task]]:
    """A task ends with the move that crosses a multiple of its size, so only that move can reach the next batch."""
    start, held, lead = 0, list[Task](), None
    for task in tasks:
        held.append(task)
        end, stop = task.offset_bytes + task.size_bytes, start + batch_bytes
        if end >= stop:
            yield Batch(held, (start, stop), lead)
            last = task.moves[-1]
            start, held, lead = stop, [], Task(task.file, end - last.size_bytes, [last]) if end > stop else None
    if held or lead:
        yield Batch(held, (start, start + batch_bytes), lead)
