"""The threads that all requests run on, and the one policy for retries.

The clients' own retries are off. These can be abandoned, so Ctrl-C does not wait for a failing service.
"""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

from shardmend.findings.errors import ShardmendError
from shardmend.storage.remote.failures import Failure
from shardmend.storage.stopping import raise_if_stopped

MOST_AT_ONCE = 64
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5.0
_LEAST_TRIES = 3
_POLL_SECONDS = 0.1
_MOST_RATE_LIMIT_WAITS = 5
_LONGEST_RATE_LIMIT_SECONDS = 600

Answer = TypeVar("Answer")

_own = threading.local()


def timeout_seconds() -> float:
    """How long a connection may be silent. A request is tried again for as long, and at least three times."""
    try:
        seconds = float(os.environ.get("SHARDMEND_TIMEOUT") or 30)
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e6:
        raise ShardmendError("SHARDMEND_TIMEOUT has to be a number of seconds.")
    return seconds


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, as a fork inherits no threads."""
    return ThreadPoolExecutor(MOST_AT_ONCE, "shardmend")


def together(calls: Iterable[Callable[[], Answer]], *, settle: bool = False) -> list[Answer]:
    """Run the calls at once. The first failure abandons the rest, and with `settle` waits for those under way."""
    if getattr(_own, "abandoned", None):  # waiting for the pool from inside it could take its last thread
        return [call() for call in calls]
    abandoned = threading.Event()

    def run(call: Callable[[], Answer]) -> Answer:
        _own.abandoned = abandoned
        return call()

    futures: list[Future[Answer]] = []
    try:
        futures += (_pool(os.getpid()).submit(run, call) for call in calls)
        while True:
            done, pending = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not pending:
                return [future.result() for future in futures]
            raise_if_stopped()
    except BaseException:
        abandoned.set()
        started = [future for future in futures if not future.cancel()]
        wait(started if settle else [])
        raise


def _patience_seconds(never_answered: bool) -> float:
    """A service that has never answered is more likely mistyped than down."""
    return timeout_seconds() / (10 if never_answered else 1)


def retried(attempt: Callable[[], Answer], *, is_first: bool) -> Answer:
    """Try until the answer, or the `Failure`, is final. Call it from within `together`."""
    since = None
    rate_limit_waits = 0
    for tries in itertools.count(1):
        try:
            return attempt()
        except Failure as failure:
            if failure.retry_after_seconds is not None:
                rate_limit_waits += 1
                pause = failure.retry_after_seconds
                since = None
                if rate_limit_waits > _MOST_RATE_LIMIT_WAITS or pause > _LONGEST_RATE_LIMIT_SECONDS:
                    raise
            else:
                since = since or time.monotonic()
                seconds = _patience_seconds(is_first and not failure.status)
                if not failure.is_transient or (tries >= _LEAST_TRIES and time.monotonic() - since > seconds):
                    raise
                longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(tries, 16), _LONGEST_PAUSE_SECONDS)
                pause = longest * (1 + os.urandom(1)[0] / 256) / 2
            if _own.abandoned.wait(pause):
                raise
    raise AssertionError
