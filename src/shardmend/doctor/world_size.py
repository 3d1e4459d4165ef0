"""Detects a resume on a different number of ranks than the checkpoint was saved by."""

from dataclasses import dataclass

from shardmend.checkpoints.formats.part import MAX_RANKS
from shardmend.doctor.facts import RunFacts
from shardmend.findings import catalogue
from shardmend.findings.causes import resuming
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_count
from shardmend.frameworks.batch import Batch

_SYMPTOMS = (resuming.WORLD_SIZE_CHANGED.id, catalogue.MISSING.id, resuming.OPTIMIZER_STATE_MISMATCH.id)
"""On more ranks, the new ones find no file. On fewer ranks, each finds a shard of the wrong size."""


@dataclass(frozen=True)
class WorldSizeChange:
    """Describes a run whose number of ranks differs from that of its safe checkpoint."""

    finding: Finding
    ranks: int
    """The number of ranks that the run has now."""
    explains_symptom: bool
    needs_resharding: bool


def find_current_world_size(facts: RunFacts) -> int | None:
    """Return the number of ranks of the last attempt, from its error or else from what it recorded."""
    failure, ranks = facts.failure, None
    if failure.source and failure.verdict and failure.is_logged(failure.symptom):
        ranks = failure.verdict.world_size or failure.source.world_size_in_file_name
    ranks = ranks or facts.record.world_size
    return ranks if ranks and ranks <= MAX_RANKS else None


def find_world_size_change(facts: RunFacts) -> WorldSizeChange | None:
    """Return the change in the number of ranks, if there is one and it prevents a resume."""
    safe, failure, ranks = facts.selection.safe, facts.failure, find_current_world_size(facts)
    if not (safe and safe.resumable and safe.status == "healthy" and safe.world_size):
        return None
    if ranks is None or ranks == safe.world_size:
        return None
    before, now = format_count(safe.world_size, "rank"), format_count(ranks, "rank")
    message = f"{safe.path} was saved by {before}, but this run has {ranks}."
    logged_id = failure.symptom.id if failure.symptom and failure.is_logged(failure.symptom) else None
    if logged_id and failure.source and failure.source.world_size_in_file_name:
        fix = f"Resume on {before}, or load the checkpoint with `shardmend.training.resume`, which takes any number."
        finding = resuming.WORLD_SIZE_CHANGED(message, safe.path, fix=fix)
        return WorldSizeChange(finding, ranks, explains_symptom=True, needs_resharding=False)
    # DCP loads on any number of ranks, and under model parallelism the two numbers count different things.
    if logged_id != resuming.WORLD_SIZE_CHANGED.id and safe.stored_as.zero_stage is None:
        return None
    fix, details = f"Reshard the checkpoint for {now}, or resume on {before}.", facts.details.get(safe.path)
    if details and details.batch:
        fix += f" {_describe_batch(details.batch, ranks)}"
    finding = resuming.WORLD_SIZE_CHANGED(message, safe.path, fix=fix)
    return WorldSizeChange(finding, ranks, explains_symptom=logged_id in _SYMPTOMS, needs_resharding=True)


def _describe_batch(before: Batch, ranks: int) -> str:
    now = before.on(ranks)
    settings = f"a micro batch of {now.micro_batch} and gradient_accumulation_steps={now.accumulation}"
    result = f"keep the global batch of {before.samples}"
    if now.samples != before.samples:
        result = f"give a global batch of {now.samples}, which is the nearest to {before.samples}"
    return f"On {format_count(ranks, 'rank')}, {settings} {result}."
