"""Examine this machine and one Python environment on it. No other host is contacted."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from shardmend.findings.catalogue import rule
from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.preflight.environment.facts import ABSENT, Gpus, Host, Software
from shardmend.preflight.environment.gpus import check_gpus, list_gpus
from shardmend.preflight.environment.host import check_host, examine_host
from shardmend.preflight.environment.interpreter import describe_python, find_python, run_probe
from shardmend.preflight.environment.software import add_toolchain, check_software

DEFAULT_TIMEOUT_SECONDS = 60


class EnvironmentReport(NamedTuple):
    """The result of `env`. A pasted report has no `gpus` or `host`."""

    subject: str
    """The path of the interpreter or of the pasted report."""
    software: Software
    gpus: Gpus | None
    host: Host | None
    findings: tuple[Finding, ...]

    def to_json(self) -> dict[str, object]:
        """Return the fields of `env --json`."""
        return {
            "subject": self.subject,
            "software": vars(self.software),
            "gpus": self.gpus and vars(self.gpus) | {"listed": [gpu._asdict() for gpu in self.gpus.listed]},
            "host": self.host and vars(self.host),
            "findings": [finding.to_json() for finding in self.findings],
        }


UNCHECKED = rule("env-unchecked", "note", "Part of the environment could not be checked. The message says why.")
TORCH_MISSING = rule(
    "env-torch-missing",
    "error",
    "The Python that was examined has no torch.",
    "Name the training environment with --python, or install torch.",
)
TORCH_BROKEN = rule(
    "env-torch-broken",
    "error",
    "Importing torch or initialising CUDA raises an exception, crashes or hangs.",
    "Reinstall torch, and look in LD_LIBRARY_PATH for CUDA libraries of another version.",
)


def examine_machine(
    python: str | None = None,
    seconds: float = DEFAULT_TIMEOUT_SECONDS,
    variables: Mapping[str, str] = os.environ,
    root: Path = Path("/"),
) -> EnvironmentReport:
    """Return the facts and findings for this machine. nvidia-smi and importing torch get `seconds` each."""
    python = find_python(python)
    facts = describe_python(python, variables)
    software = Software(facts["python"], facts["packages"], has_headers=facts["has_headers"])
    add_toolchain(software, python, variables, str(root))
    gpus, host = list_gpus(variables, seconds), examine_host(variables, root)
    findings = [
        *_examine_torch(software, gpus, python, variables, seconds),
        *check_software(software, skips_cuda_check=variables.get("DS_SKIP_CUDA_CHECK") == "1"),
        *check_gpus(gpus, software, is_outside_slurm_job=host.is_outside_slurm_job),
        *check_host(host, variables, len(gpus.usable or ())),
    ]
    if host.ram_bytes is None:
        findings.append(UNCHECKED("This system has no /proc, so its memory and network were not examined."))
    return EnvironmentReport(python, software, gpus, host, sort_by_severity(findings))


def _examine_torch(
    software: Software, gpus: Gpus, python: str, variables: Mapping[str, str], seconds: float
) -> Iterator[Finding]:
    """Add what torch reports to `software` and `gpus`, and yield a finding if it does not start."""
    facts, result = run_probe(python, ["torch"], variables, seconds)
    if "version" in facts:
        software.packages["torch"] = facts["version"]
        software.torch_cuda = f"ROCm {facts['hip']}" if facts["hip"] else facts["cuda"] or ABSENT
    if "devices" in facts:
        gpus.usable = [(name, tuple(capability)) for name, capability in facts["devices"]]
        gpus.architectures, gpus.complaint = facts["architectures"], facts["complaint"]
    elif "No module named 'torch'" in result.stderr:
        yield TORCH_MISSING(f"{python} has no torch.")
    else:
        timeout_fix = "On a slow file system, allow more time with --timeout. Otherwise check the GPU's driver."
        action = "Starting CUDA" if "version" in facts else "`import torch`"
        yield TORCH_BROKEN(f"{action} {result.failure}.", fix=timeout_fix if result.exit_code is None else None)
