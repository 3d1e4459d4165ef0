"""`env --collective`: join the ranks under the user's own launcher, and time an all-reduce."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardmend.findings.catalogue import rule
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.preflight.environment.child import ProcessResult
from shardmend.preflight.environment.examine import TORCH_BROKEN
from shardmend.preflight.environment.host import PORT_IN_USE
from shardmend.preflight.environment.interpreter import find_python, run_probe

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)
_LAUNCH_HINT = (
    "Start it on every rank, for instance: torchrun --nproc-per-node=8 --no-python shardmend env --collective"
)


class CollectiveReport(NamedTuple):
    """What one rank observed. The field names are those of `--json`."""

    rank: int
    world_size: int
    backend: str | None
    size_bytes: int | None
    seconds: float | None
    """The duration of the fastest of a few all-reduces."""
    missing: list[int]
    findings: tuple[Finding, ...]

    def to_json(self) -> dict[str, object]:
        """Return the fields of `env --collective --json`."""
        return self._asdict() | {"findings": [finding.to_json() for finding in self.findings]}


def _with_torch_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with the rank variables of torchrun, Open MPI or SLURM under torchrun's names."""
    names = next((names for names in _RANK_VARIABLES if names[0] in variables and names[1] in variables), None)
    if names is None:
        raise ShardmendError("--collective needs a launcher, and none has set RANK and WORLD_SIZE.", _LAUNCH_HINT)
    torch_variables = dict(variables)
    for torch_name, name in zip(_RANK_VARIABLES[0], names, strict=True):
        torch_variables[torch_name] = variables.get(name, "0")
    if not torch_variables.get("MASTER_ADDR") or not torch_variables.get("MASTER_PORT"):
        raise ShardmendError("--collective needs MASTER_ADDR and MASTER_PORT.", "Export them as the job does.")
    if not all(torch_variables[name].isdecimal() for name in (*_RANK_VARIABLES[0], "MASTER_PORT")):
        raise ShardmendError(f"{', '.join(names)} and MASTER_PORT are not all numbers.", _LAUNCH_HINT)
    if int(torch_variables["RANK"]) >= int(torch_variables["WORLD_SIZE"]):
        raise ShardmendError(
            f"There is no rank {torch_variables['RANK']} among {torch_variables['WORLD_SIZE']}.", _LAUNCH_HINT
        )
    return torch_variables


RANK_MISSING = rule(
    "env-rank-missing",
    "error",
    "Under `--collective`, a rank did not reach the master within the time limit.",
    "Check that the launcher ran on that rank's node, and that MASTER_ADDR and its port can be reached from there.",
)
COLLECTIVE_FAILED = rule(
    "env-collective-failed",
    "error",
    "Under `--collective`, all ranks reached the master, and the all-reduce then failed, hung or gave a wrong sum.",
    "Run it again with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME and the firewall between the nodes.",
)


def _diagnose_failure(
    facts: dict[str, Any], result: ProcessResult, torch_variables: Mapping[str, str], seconds: float
) -> Finding:
    rank, master = int(torch_variables["RANK"]), f"{torch_variables['MASTER_ADDR']}:{torch_variables['MASTER_PORT']}"
    if missing := facts.get("missing"):
        ranks = f"{'Ranks' if len(missing) > 1 else 'Rank'} {format_names(list(map(str, missing)), 16)}"
        return RANK_MISSING(
            f"{ranks} of {torch_variables['WORLD_SIZE']} did not join in {seconds:g} s.", rank=missing[0]
        )
    if "imported" not in facts:
        return TORCH_BROKEN(f"`import torch` {result.failure}.", rank=rank)
    if "connected" not in facts and "in use" in result.stderr:
        return PORT_IN_USE(f"Rank 0 cannot listen at {master}: the port is in use.", rank=0, severity="error")
    if "connected" not in facts:
        return RANK_MISSING(f"Rank 0's node never answered at {master}.", rank=0)
    if "backend" not in facts:
        return RANK_MISSING(f"The master at {master} stopped before all ranks had joined.", rank=0)
    message = f"All ranks joined, but the all-reduce over {facts['backend']} {result.failure}."
    return COLLECTIVE_FAILED(message, rank=rank)


def run_collective(python: str | None, seconds: float, variables: Mapping[str, str] = os.environ) -> CollectiveReport:
    """Run the test on this rank. Importing torch, waiting for the ranks and the all-reduce get `seconds` each."""
    torch_variables = _with_torch_variables(variables)
    facts, result = run_probe(find_python(python), ["collective", str(seconds)], torch_variables, 3 * seconds)
    findings = () if "seconds" in facts else (_diagnose_failure(facts, result, torch_variables, seconds),)
    return CollectiveReport(
        rank=int(torch_variables["RANK"]),
        world_size=int(torch_variables["WORLD_SIZE"]),
        backend=facts.get("backend"),
        size_bytes=facts.get("size_bytes"),
        seconds=facts.get("seconds"),
        missing=facts.get("missing", []),
        findings=findings,
    )
