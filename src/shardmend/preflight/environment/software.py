"""The rules about versions, which hold for a machine and for a pasted report alike."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping

from shardmend.findings import machines as rules
from shardmend.findings.finding import Finding
from shardmend.preflight.environment.child import run
from shardmend.preflight.environment.facts import ABSENT, Software, numbers

_LOSE_DATA = {
    ("deepspeed", (0, 16, 0)): (
        "copies a zero_to_fp32.py into each checkpoint that writes uninitialised memory as the model",
        "Upgrade it. Its checkpoints are sound: convert them with `shardmend merge`.",
    ),
    ("accelerate", (0, 34)): (
        "saves an FSDP model with a flat embedding and an empty head",
        "Upgrade to 1.0 or later, and run `shardmend check` on what it has saved.",
    ),
}


def check_software(software: Software, *, skips_cuda_check: bool = False) -> Iterator[Finding]:
    for (name, release), (fault, fix) in _LOSE_DATA.items():
        version = software.packages.get(name, "")
        if numbers(version)[: len(release)] == release:
            yield rules.DATA_LOSS_RELEASE(f"{name} {version} {fault}.", fix=fix)
    if "deepspeed" in software.packages:
        yield from _toolkit(software, skips_cuda_check=skips_cuda_check)
        yield from _build_tools(software)


def _toolkit(software: Software, *, skips_cuda_check: bool) -> Iterator[Finding]:
    if not software.is_for_cuda or software.nvcc is None:
        return
    ours, torchs = numbers(software.nvcc), numbers(software.torch_cuda or "")
    both = f"nvcc is of CUDA {software.nvcc}, and torch of {software.torch_cuda}."
    if software.nvcc == ABSENT:
        yield rules.TOOLKIT_MISSING(f"There is no nvcc to build DeepSpeed's operations for CUDA {software.torch_cuda}.")
    elif ours[:1] != torchs[:1]:
        yield rules.TOOLKIT_MISMATCH(both, severity="warning" if skips_cuda_check else None)
    elif ours[:2] != torchs[:2]:
        yield rules.HARMLESS(f"{both} DeepSpeed accepts a difference in the minor version.")


def _build_tools(software: Software) -> Iterator[Finding]:
    for is_missing, name, fix in (
        (software.compiler == ABSENT, "C++ compiler", "Install g++, or name a compiler in CXX."),
        (software.ninja == ABSENT, "ninja", "Install it: pip install ninja"),
        (software.has_headers is False, "Python.h", "Install this Python's headers, such as python3-dev."),
    ):
        if is_missing:
            yield rules.BUILD_TOOL_MISSING(f"There is no {name}, so DeepSpeed cannot build its optimizers.", fix=fix)
    if software.has_libaio is False:
        yield rules.HARMLESS("DeepSpeed warns that libaio is missing. Only NVMe offload needs it (libaio-dev).")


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
