"""Keeps commands working when a standard stream is closed, as under a daemon, or leads to a full disk."""

import io
import os
import select
import sys
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class TolerantFile(io.FileIO):
    """A standard stream whose writes never raise, so that a lost message cannot change what a command does."""

    error: OSError | None = None
    """Why the stream cannot be written. Everything from then on is dropped."""

    def write(self, data: "ReadableBuffer", /) -> int:
        """Write the data or, after an error, drop it. Return the number of bytes consumed."""
        while self.error is None:
            try:
                return os.write(self.fileno(), data)
            except BlockingIOError:
                select.select([], [self], [])
            except OSError as error:
                self.error = error
        return memoryview(data).nbytes


def install_tolerant_streams() -> TolerantFile:
    """Replace the standard streams with ones that do not fail, and return the file behind stdout."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if stream is None:
            # Occupy the closed stream's descriptor, which an output file would otherwise get. Writes to it fail.
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
    if sys.stdin is None:
        sys.stdin = os.fdopen(0, closefd=False)
    stdout, stderr = TolerantFile(1, "w", closefd=False), TolerantFile(2, "w", closefd=False)
    sys.stdout, sys.stderr = _as_text(stdout, sys.stdout), _as_text(stderr, sys.stderr)
    return stdout


def _as_text(file: TolerantFile, original: TextIO | None) -> TextIO:
    if original is None:
        return io.TextIOWrapper(io.BufferedWriter(file), "utf-8", "backslashreplace", line_buffering=True)
    return io.TextIOWrapper(io.BufferedWriter(file), original.encoding, original.errors, line_buffering=True)
