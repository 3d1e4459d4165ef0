"""Examine a Python environment by running `probe.py` in it."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from shardmend.findings.errors import ShardmendError
from shardmend.preflight.environment import probe
from shardmend.preflight.environment.child import ProcessResult, run
from shardmend.preflight.environment.facts import LIBRARIES

_START_SECONDS = 60


def find_python(argument: str | None) -> str:
    """Return the interpreter for a path, an environment's folder or a command. Symlinks are kept, as a venv needs."""
    if argument is None:
        return sys.executable
    path = os.path.expanduser(argument)
    python = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if python is None:
        raise ShardmendError(f"{argument} is neither a Python interpreter nor an environment with a bin/python.")
    return os.path.abspath(python)


def run_probe(
    python: str, arguments: list[str], variables: Mapping[str, str], seconds: float
) -> tuple[dict[str, Any], ProcessResult]:
    """Run the probe, and return the facts that it printed before it ended, with the result of the process."""
    result = run([python, probe.__file__, *arguments], variables, seconds)
    facts: dict[str, Any] = {}
    for line in result.stdout.splitlines():
        if line.startswith(probe.LINE_PREFIX):
            with contextlib.suppress(ValueError):  # The line was cut short when the process was killed.
                facts |= json.loads(line.removeprefix(probe.LINE_PREFIX))
    return facts, result


def describe_python(python: str, variables: Mapping[str, str]) -> dict[str, Any]:
    """Return an interpreter's version, its libraries' versions and whether it has headers, without importing them."""
    facts, result = run_probe(python, ["packages", *LIBRARIES], variables, _START_SECONDS)
    if "packages" not in facts:
        cause = result.failure if result.exit_code != 0 else "gave no answer"
        raise ShardmendError(f"{python} {cause}.", "Name a Python of version 3.8 or later.")
    return facts


def installed_packages(argument: str) -> dict[str, str]:
    """Return the versions of the training libraries in the environment that `--python` names."""
    return dict(describe_python(find_python(argument), os.environ)["packages"])
