"""Run a program that may crash or never end."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from shardmend.findings.formatting import shorten

_MAX_OUTPUT_BYTES = 1 << 20
_SECONDS_TO_DIE = 2
"""A process that is stuck in the GPU's driver cannot even be killed, and is left behind."""


class Outcome(NamedTuple):
    code: int | None
    """None if it had to be stopped."""
    out: str
    err: str

    @property
    def failure(self) -> str:
        """What went wrong, to follow the name of what was run."""
        if self.code is None:
            return "did not end in time"
        lines = [line.strip() for line in (self.err or self.out).splitlines() if line.strip()]
        if self.code < 0:
            return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"
        raised = [line for line in lines if "Error: " in line]
        return f"failed: {shorten((raised or lines or [f'exit code {self.code}'])[-1], 300).rstrip('.')}"


def _tail(file: IO[bytes]) -> str:
    file.seek(max(os.fstat(file.fileno()).st_size - _MAX_OUTPUT_BYTES, 0))
    return file.read(_MAX_OUTPUT_BYTES).decode(errors="replace")


def run(words: Sequence[str], variables: Mapping[str, str], seconds: float) -> Outcome:
    # Files, since a pipe stays open for as long as any grandchild lives.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            process = subprocess.Popen(
                words, env=variables, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
            )
        except OSError as error:
            return Outcome(127, "", str(error.strerror))
        code = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(seconds)
        finally:
            if process.returncode is None:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(_SECONDS_TO_DIE)
        return Outcome(code, _tail(out), _tail(err))
