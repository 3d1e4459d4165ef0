"""Run a subprocess that may crash or hang."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from shardmend.findings.formatting import shorten

_MAX_OUTPUT_BYTES = 1 << 20
_KILL_WAIT_SECONDS = 2
"""A process that is stuck in the GPU's driver cannot even be killed, and is left behind."""


class ProcessResult(NamedTuple):
    """The exit code of a subprocess, and the end of its output."""

    exit_code: int | None
    """It is None if the process timed out and was killed."""
    stdout: str
    stderr: str

    @property
    def failure(self) -> str:
        """Return what went wrong, as a phrase that follows the program's name."""
        if self.exit_code is None:
            return "timed out"
        lines = [line.strip() for line in (self.stderr or self.stdout).splitlines() if line.strip()]
        if self.exit_code < 0:
            return f"was killed by signal {-self.exit_code} ({signal.strsignal(-self.exit_code)})"
        errors = [line for line in lines if "Error: " in line]
        cause = (errors or lines)[-1] if lines else f"exit code {self.exit_code}"
        return f"failed: {shorten(cause, 300).rstrip('.')}"


def _read_tail(file: IO[bytes]) -> str:
    file.seek(max(os.fstat(file.fileno()).st_size - _MAX_OUTPUT_BYTES, 0))
    return file.read(_MAX_OUTPUT_BYTES).decode(errors="replace")


def run(command: Sequence[str], variables: Mapping[str, str], timeout_seconds: float) -> ProcessResult:
    """Run a command with the given environment variables, and kill its process group if it times out."""
    # The output goes to files, because a pipe stays open for as long as any grandchild lives.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            process = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except OSError as error:
            return ProcessResult(127, "", str(error.strerror))
        exit_code = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                exit_code = process.wait(timeout_seconds)
        finally:
            if process.returncode is None:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(_KILL_WAIT_SECONDS)
        return ProcessResult(exit_code, _read_tail(stdout), _read_tail(stderr))
