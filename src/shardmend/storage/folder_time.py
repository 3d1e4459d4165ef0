"""Keeps a folder's modification time while files are added to it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardmend.storage.urls import is_url


@contextmanager
def preserving_mtime(folder: str) -> Iterator[Callable[[], None]]:
    """Restore a local folder's modification time on exit, and whenever the yielded function is called.

    The Transformers Trainer deletes its oldest checkpoints by that time, which adding or removing an entry changes.
    """
    before = None
    if not is_url(folder):
        with suppress(OSError):
            before = os.stat(folder)

    def restore() -> None:
        if before is not None:
            with suppress(OSError):  # the folder may be gone, or belong to another user
                os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))

    try:
        yield restore
    finally:
        restore()
