"""The threads that all bulk work runs on."""

import os
import threading
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import TypeVar

MEMORY_BUDGET_BYTES = 80 << 20
"""For the buffers of all threads together. It limits their number."""
_TICK_SECONDS = 0.1

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def _thread_count(bytes_each: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(2, min(cores, MEMORY_BUDGET_BYTES // bytes_each))


def run_all(
    items: Iterable[Item],
    new_worker: Callable[[], Callable[[Item], Outcome]],
    collect: Callable[[Outcome], None],
    tick: Callable[[], None],
    *,
    bytes_each: int,
) -> None:
    """Give every item to a worker. The first failure, or Ctrl-C, stops all threads before it is raised.

    Each thread makes one worker. `collect` sees one outcome at a time, and `tick` runs on the calling thread.
    """
    rest = iter(items)
    ahead = list(islice(rest, 2))
    pending, lock, stop = chain(ahead, rest), threading.Lock(), threading.Event()
    failures: list[BaseException] = []

    def work() -> None:
        try:
            worker = new_worker()
            while not stop.is_set():
                with lock:
                    taken = list(islice(pending, 1))
                if not taken:
                    return
                outcome = worker(taken[0])
                with lock:
                    collect(outcome)
        except BaseException as failure:
            failures.append(failure)
            stop.set()

    if len(ahead) == 1:  # not worth a thread
        work()
    threads = [threading.Thread(target=work) for _ in range(_thread_count(bytes_each) if len(ahead) > 1 else 0)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                tick()
                thread.join(_TICK_SECONDS)
    finally:
        stop.set()
        for thread in threads:
            if thread.is_alive():
                thread.join()
    if failures:
        raise failures[0]
    tick()
