"""A resume on another number of ranks than the checkpoint has."""

import re

from shardmend.checkpoints.formats.part import MAX_RANKS
from shardmend.doctor.saves import free_name_for
from shardmend.doctor.story import RunDiagnosis
from shardmend.findings import catalogue
from shardmend.findings.acceptance import accept_options, accepted_ids
from shardmend.findings.causes import resuming
from shardmend.findings.formatting import format_command, format_count
from shardmend.frameworks.batch import Batch

_NOW = re.compile(r"this run has (\d{1,9})")
_LOOKS_LIKE_IT = (catalogue.MISSING.id, resuming.OPTIMIZER_STATE_MISMATCH.id)
"""A rank that the checkpoint never had finds no file, and one of fewer ranks finds shards of the wrong size."""


def _ranks_in_a_name(story: RunDiagnosis) -> re.Match[str] | None:
    """verl asks for files that are named for the number of ranks that it has now."""
    verdict = story.failure.verdict if story.failure and story.is_cause_logged else None
    return re.search(r"_world_size_(\d{1,9})_rank_", verdict.evidence[0].text) if verdict else None


def _ranks_now(story: RunDiagnosis) -> int | None:
    told = _NOW.search(story.cause.message) if story.cause else None
    told = told or _ranks_in_a_name(story)
    recorded = story.evidence.recorded
    ranks = int(told[1]) if told else recorded.count("world_size", "dist_world_size", "launched_ranks")
    return ranks if ranks and ranks <= MAX_RANKS else None


def add_resharding(story: RunDiagnosis) -> None:
    safe, cause, ranks = story.safe, story.cause, _ranks_now(story)
    if not (safe and safe.resumable and safe.status == "healthy" and safe.world_size):
        return
    is_certain = cause is not None and cause.id == resuming.WORLD_SIZE_CHANGED.id
    if ranks is None or ranks == safe.world_size:
        if cause and is_certain and ranks is None:
            story.amend(cause, add=f"{safe.path} is for {safe.world_size}. Give `reshard` the new number as --ranks.")
        return
    message = f"{safe.path} was saved by {format_count(safe.world_size, 'rank')}, and this run has {ranks}."
    if cause and _ranks_in_a_name(story):
        fix = f"Resume on {safe.world_size}, or load it with `shardmend.training.resume`, which takes any number."
        story.put(cause, resuming.WORLD_SIZE_CHANGED(message, safe.path, fix=fix))
        return
    # DCP loads on any number of ranks, and under model parallelism the two numbers count different things.
    if not is_certain and safe.stored_as.zero_stage is None:
        return
    details = story.evidence.details_of(safe.path)
    batch = _batch_on(details.batch, ranks) if details and details.batch else ""
    fix = f"Reshard it for {ranks}, or resume on {safe.world_size}. {batch}".strip()
    if cause and story.is_cause_logged and (is_certain or cause.id in _LOOKS_LIKE_IT):
        story.put(cause, resuming.WORLD_SIZE_CHANGED(message, safe.path, fix=fix))
    else:
        story.findings.append(resuming.WORLD_SIZE_CHANGED(message, safe.path, fix=fix, severity="warning"))
    story.resume_from = free_name_for(safe.path, "resharded")
    options = ["--ranks", str(ranks), *accept_options(accepted_ids(safe.findings))]
    resharding = format_command("reshard", safe.path, story.resume_from, options=options)
    story.suggest(resharding, f"a checkpoint that resumes on {format_count(ranks, 'rank')}")


def _batch_on(before: Batch, ranks: int) -> str:
    now = before.on(ranks)
    kept = "keep the" if now.samples == before.samples else f"come nearest, with {now.samples}, to the"
    return (
        f"On {ranks}, a micro batch of {now.micro_batch} and gradient_accumulation_steps={now.accumulation} {kept} "
        f"global batch of {before.samples}."
    )
