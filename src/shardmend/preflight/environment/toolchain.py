"""The tools with which DeepSpeed builds its operations, looked for where torch looks for them."""

import os
import re
import shutil
from collections.abc import Mapping

from shardmend.preflight.environment.child import run
from shardmend.preflight.environment.facts import ABSENT, Software

_TOOL_SECONDS = 20


def _version(tool: str | None, pattern: str, variables: Mapping[str, str]) -> str:
    outcome = run([tool, "--version"], variables, _TOOL_SECONDS) if tool else None
    match = re.search(pattern, outcome.out) if outcome and outcome.code == 0 else None
    return match[1] if match else ABSENT


def add_toolchain(software: Software, python: str, variables: Mapping[str, str], root: str) -> None:
    # The environment is examined as if it had been activated.
    path = os.pathsep.join([os.path.dirname(python), variables.get("PATH", "")])
    home = variables.get("CUDA_HOME") or variables.get("CUDA_PATH")
    usual = os.path.join(root, "usr/local/cuda/bin")
    nvcc = shutil.which("nvcc", path=os.path.join(home, "bin") if home else os.pathsep.join([path, usual]))
    software.nvcc = _version(nvcc, r"release (\d+\.\d+)", variables)
    compiler = shutil.which((variables.get("CXX", "").split() or ["c++"])[-1], path=path)
    software.compiler = _version(compiler, r"(\d+\.\d+\.\d+)", variables)
    software.ninja = _version(shutil.which("ninja", path=path), r"(\d+\.\d+(?:\.\d+)?)", variables)
    prefixes = (os.path.join(root, "usr"), os.path.join(root, "usr/local"), os.path.dirname(os.path.dirname(python)))
    software.has_libaio = any(os.path.exists(os.path.join(prefix, "include/libaio.h")) for prefix in prefixes)
