"""Cancels the work of threads, and records when it is too late to cancel a command."""

import threading
from contextvars import ContextVar

STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
"""The event that cancels the current thread's work. The code that starts a thread sets it."""

COMMITTING = threading.Event()
"""Set when this process starts to move an output into place. The command line then finishes in spite of a signal."""


class Stopped(Exception):
    """Cancels a thread, because another one failed or the user interrupted. It is never reported to the user."""


def raise_if_stopped() -> None:
    """Raise `Stopped` if the work of the calling thread has been cancelled."""
    if (stop := STOP.get()) and stop.is_set():
        raise Stopped
