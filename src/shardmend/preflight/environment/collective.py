"""`env --collective`: under the user's own launcher, join the ranks and time an all-reduce."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardmend.findings import machines as rules
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.preflight.environment.child import Outcome
from shardmend.preflight.environment.interpreter import ask, find_python

_NAMES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)
_HOW = "Start it on every rank, for instance: torchrun --nproc-per-node=8 --no-python shardmend env --collective"


class Meeting(NamedTuple):
    """What one rank saw."""

    rank: int
    world_size: int
    backend: str | None
    size_bytes: int | None
    seconds: float | None
    """The fastest of a few all-reduces."""
    missing: list[int]
    findings: tuple[Finding, ...]

    def to_json(self) -> dict[str, object]:
        return self._asdict() | {"findings": [finding.to_json() for finding in self.findings]}


def _launched(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables, with the ranks under torch's names."""
    names = next((names for names in _NAMES if names[0] in variables and names[1] in variables), None)
    if names is None:
        raise ShardmendError("--collective needs a launcher, and none has set RANK and WORLD_SIZE.", _HOW)
    given = dict(variables) | {ours: variables.get(theirs, "0") for ours, theirs in zip(_NAMES[0], names, strict=True)}
    if not given.get("MASTER_ADDR") or not given.get("MASTER_PORT"):
        raise ShardmendError("--collective needs MASTER_ADDR and MASTER_PORT.", "Export them as the job does.")
    if not all(given[name].isdecimal() for name in (*_NAMES[0], "MASTER_PORT")):
        raise ShardmendError(f"{', '.join(names)} and MASTER_PORT are not all numbers.", _HOW)
    if int(given["RANK"]) >= int(given["WORLD_SIZE"]):
        raise ShardmendError(f"There is no rank {given['RANK']} among {given['WORLD_SIZE']}.", _HOW)
    return given


def _fault(told: dict[str, Any], outcome: Outcome, given: Mapping[str, str], seconds: float) -> Finding:
    rank, master = int(given["RANK"]), f"{given['MASTER_ADDR']}:{given['MASTER_PORT']}"
    if missing := told.get("missing"):
        who = f"Rank{'s' * (len(missing) > 1)} {format_names(list(map(str, missing)), 16)}"
        return rules.RANK_MISSING(f"{who} of {given['WORLD_SIZE']} never came in {seconds:g} s.", rank=missing[0])
    if "imported" not in told:
        return rules.TORCH_BROKEN(f"`import torch` {outcome.failure}.", rank=rank)
    if "connected" not in told and "in use" in outcome.err:
        return rules.PORT_IN_USE(f"Rank 0 cannot listen at {master}: the port is in use.", rank=0, severity="error")
    if "connected" not in told:
        return rules.RANK_MISSING(f"Rank 0's node never answered at {master}.", rank=0)
    if "backend" not in told:
        return rules.RANK_MISSING(f"The master at {master} went away before all ranks had come.", rank=0)
    return rules.COLLECTIVE_FAILED(
        f"All ranks came, and the all-reduce over {told['backend']} {outcome.failure}.", rank=rank
    )


def meet(python: str | None, seconds: float, variables: Mapping[str, str] = os.environ) -> Meeting:
    """Importing torch, waiting for the ranks and the all-reduce have `seconds` each."""
    given = _launched(variables)
    told, outcome = ask(find_python(python), ["collective", str(seconds)], given, 3 * seconds)
    findings = () if "seconds" in told else (_fault(told, outcome, given, seconds),)
    facts = (told.get("backend"), told.get("size_bytes"), told.get("seconds"), told.get("missing", []))
    return Meeting(int(given["RANK"]), int(given["WORLD_SIZE"]), *facts, findings)
