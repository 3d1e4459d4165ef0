"""Runs all requests on one thread pool, with one retry policy.

The clients' own retries are turned off. These retries can be cancelled, so Ctrl-C does not wait for a failing service.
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
from shardmend.storage.remote.failures import RequestError
from shardmend.storage.stopping import raise_if_stopped

MAX_CONCURRENT_REQUESTS = 64
_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 5.0
_MIN_ATTEMPTS = 3
_POLL_SECONDS = 0.1
_MAX_RATE_LIMIT_WAITS = 5
_MAX_RATE_LIMIT_SECONDS = 600

Result = TypeVar("Result")

_thread_state = threading.local()


def timeout_seconds() -> float:
    """Return how long a connection may be silent. A request is retried for as long, and at least three times."""
    try:
        seconds = float(os.environ.get("SHARDMEND_TIMEOUT") or 30)
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e6:
        raise ShardmendError("SHARDMEND_TIMEOUT has to be a number of seconds.")
    return seconds


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """Return the pool of this process. A forked process needs its own, because it inherits no threads."""
    return ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS, "shardmend")


def run_concurrently(calls: Iterable[Callable[[], Result]], *, wait_on_failure: bool = False) -> list[Result]:
    """Run the calls concurrently, and return their results in order.

    The first failure cancels the other calls. With `wait_on_failure`, those that have started are waited for.
    """
    if getattr(_thread_state, "abandoned", None):  # waiting for the pool from inside it could take its last thread
        return [call() for call in calls]
    abandoned = threading.Event()

    def run(call: Callable[[], Result]) -> Result:
        _thread_state.abandoned = abandoned
        return call()

    futures: list[Future[Result]] = []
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
        if wait_on_failure:
            wait(started)
        raise


def _retry_seconds(never_answered: bool) -> float:
    """Return how long to retry. A service that has never responded is more likely mistyped than down."""
    return timeout_seconds() / (10 if never_answered else 1)


def with_retries(attempt: Callable[[], Result], *, is_first: bool) -> Result:
    """Repeat an attempt until it succeeds or its failure is final. Call this from within `run_concurrently`."""
    failing_since = None
    rate_limit_waits = 0
    for tries in itertools.count(1):
        try:
            return attempt()
        except RequestError as failure:
            if failure.retry_after_seconds is not None:
                rate_limit_waits += 1
                pause = failure.retry_after_seconds
                failing_since = None
                if rate_limit_waits > _MAX_RATE_LIMIT_WAITS or pause > _MAX_RATE_LIMIT_SECONDS:
                    raise
            else:
                failing_since = failing_since or time.monotonic()
                seconds = _retry_seconds(is_first and not failure.status)
                if not failure.is_transient or (tries >= _MIN_ATTEMPTS and time.monotonic() - failing_since > seconds):
                    raise
                longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(tries, 16), _MAX_PAUSE_SECONDS)
                pause = longest * (1 + os.urandom(1)[0] / 256) / 2
            if _thread_state.abandoned.wait(pause):
                raise
    raise AssertionError
