"""Another Python environment, examined by running `probe.py` in it."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from shardmend.findings.errors import ShardmendError
from shardmend.preflight.environment import probe
from shardmend.preflight.environment.child import Outcome, run
from shardmend.preflight.environment.facts import LIBRARIES

_START_SECONDS = 60


def find_python(typed: str | None) -> str:
    """An interpreter, an environment's folder, or a name on the PATH. Links stay: they are what makes a venv."""
    if typed is None:
        return sys.executable
    path = os.path.expanduser(typed)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if found is None:
        raise ShardmendError(f"{typed} is no Python interpreter, and no environment with a bin/python.")
    return os.path.abspath(found)


def ask(python: str, words: list[str], variables: Mapping[str, str], seconds: float) -> tuple[dict[str, Any], Outcome]:
    """All that the probe told before it ended."""
    outcome = run([python, probe.__file__, *words], variables, seconds)
    told: dict[str, Any] = {}
    for line in outcome.out.splitlines():
        if line.startswith(probe.MARK):
            with contextlib.suppress(ValueError):  # cut short by a kill
                told |= json.loads(line.removeprefix(probe.MARK))
    return told, outcome


def describe_python(python: str, variables: Mapping[str, str]) -> dict[str, Any]:
    """Its version, its packages and whether it has headers. Nothing of the environment is imported."""
    told, outcome = ask(python, ["packages", *LIBRARIES], variables, _START_SECONDS)
    if "packages" not in told:
        cause = outcome.failure if outcome.code != 0 else "gave no answer"
        raise ShardmendError(f"{python} {cause}.", "Name a Python of version 3.8 or later.")
    return told


def installed_packages(typed: str) -> dict[str, str]:
    return dict(describe_python(find_python(typed), os.environ)["packages"])
