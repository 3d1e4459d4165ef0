"""Changing what a folder holds without making it look new."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardmend.storage.urls import is_url


@contextmanager
def keeping_mtime(folder: str) -> Iterator[Callable[[], None]]:
    """Put a local folder's modification time back on leaving, and whenever the function that this yields is called.

    The Transformers Trainer deletes its oldest checkpoints by that time, which adding or removing an entry changes.
    """
    before = None
    if not is_url(folder):
        with suppress(OSError):
            before = os.stat(folder)

    def put_back() -> None:
        if before is not None:
            with suppress(OSError):  # the folder may be gone, or belong to another user
                os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))

    try:
        yield put_back
    finally:
        put_back()
