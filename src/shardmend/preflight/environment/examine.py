"""`env`: examine this machine and one Python environment on it. No other host is contacted."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from shardmend.findings import machines as rules
from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.preflight.environment.facts import ABSENT, LIBRARIES, Gpus, Host, Software
from shardmend.preflight.environment.gpus import judge_gpus, list_gpus
from shardmend.preflight.environment.host import examine_host
from shardmend.preflight.environment.host_rules import judge_host
from shardmend.preflight.environment.interpreter import ask, describe_python, find_python
from shardmend.preflight.environment.software import add_toolchain, check_software

DEFAULT_SECONDS = 60


class Survey(NamedTuple):
    subject: str
    """The interpreter, or the pasted file."""
    software: Software
    gpus: Gpus | None
    host: Host | None
    findings: tuple[Finding, ...]

    def to_json(self) -> dict[str, object]:
        return {
            "subject": self.subject,
            "software": vars(self.software),
            "gpus": self.gpus and vars(self.gpus) | {"listed": [gpu._asdict() for gpu in self.gpus.listed]},
            "host": self.host and vars(self.host),
            "findings": [finding.to_json() for finding in self.findings],
        }


def survey(
    python: str | None = None,
    seconds: float = DEFAULT_SECONDS,
    variables: Mapping[str, str] = os.environ,
    root: Path = Path("/"),
) -> Survey:
    """`seconds` limits each of nvidia-smi and the import of torch."""
    python = find_python(python)
    told = describe_python(python, variables)
    packages = {name: told["packages"][name] for name in LIBRARIES if name in told["packages"]}
    software = Software(told["python"], packages, has_headers=told["has_headers"])
    add_toolchain(software, python, variables, str(root))
    gpus, host = list_gpus(variables, seconds), examine_host(variables, root)
    findings = [
        *_add_torch(software, gpus, python, variables, seconds),
        *check_software(software, skips_cuda_check=variables.get("DS_SKIP_CUDA_CHECK") == "1"),
        *judge_gpus(gpus, software, is_outside_slurm_job=host.is_outside_slurm_job),
        *judge_host(host, variables, len(gpus.usable or ())),
    ]
    if host.ram_bytes is None:
        findings.append(rules.UNCHECKED("This system has no /proc, so its memory and network were not examined."))
    return Survey(python, software, gpus, host, sort_by_severity(findings))


def _add_torch(
    software: Software, gpus: Gpus, python: str, variables: Mapping[str, str], seconds: float
) -> Iterator[Finding]:
    told, outcome = ask(python, ["torch"], variables, seconds)
    if "version" in told:
        software.packages["torch"] = told["version"]
        software.torch_cuda = f"ROCm {told['hip']}" if told["hip"] else told["cuda"] or ABSENT
    if "devices" in told:
        gpus.usable = [(name, tuple(capability)) for name, capability in told["devices"]]
        gpus.architectures, gpus.complaint = told["architectures"], told["complaint"]
    elif "No module named 'torch'" in outcome.err:
        yield rules.TORCH_MISSING(f"{python} has no torch.")
    else:
        slow = "On a slow file system, give it longer with --timeout. Otherwise suspect the GPU's driver."
        what = "Starting CUDA" if "version" in told else "`import torch`"
        yield rules.TORCH_BROKEN(f"{what} {outcome.failure}.", fix=slow if outcome.code is None else None)
