"""Stopping early: telling a thread that its work is no longer wanted, and knowing when it is too late to stop."""

import threading
from contextvars import ContextVar

STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
"""Whoever starts a thread may set this in it."""

COMMITTING = threading.Event()
"""Set when this process starts to move an output into place. The command line then finishes in spite of a signal."""


class Stopped(Exception):
    """Another thread failed first, or the user interrupted. Never the failure that is reported."""


def raise_if_stopped() -> None:
    if (stop := STOP.get()) and stop.is_set():
        raise Stopped
