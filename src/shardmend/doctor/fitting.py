"""Memory ran out: which settings would fit this model on these cards."""

import contextlib
import itertools
import os
import re
from dataclasses import replace

from shardmend.doctor.story import RunDiagnosis
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_command, format_count, format_names
from shardmend.logs.detect.out_of_memory import GpuMemory, parse_gpu_memory
from shardmend.preflight.memory.config_writer import config_suffix, plan_flags
from shardmend.preflight.memory.deepspeed_setup import DeepSpeedConfig
from shardmend.preflight.memory.estimate import GIB, estimate
from shardmend.preflight.memory.locate import find_model_config, read_config
from shardmend.preflight.memory.model import Model, build_model
from shardmend.preflight.memory.plan import Plan, PlanRequest, plan
from shardmend.preflight.memory.setup import Setup, Strategy

_SETTINGS_DECIDE = ("oom-activations", "oom-model-states", "oom-comm-buffers", "oom-zero3-gather")
"""The other causes, such as a leak or another job on the card, are not cured by a smaller setup."""
_LENGTHS = ("max_seq_length", "max_seq_len", "seq_len", "seq_length", "sequence_length", "block_size", "cutoff_len")
_LENGTHS_TRIED = (512, 1024, 2048, 4096, 8192, 16384, 32768)
_STAGES: dict[str, Strategy] = {"1": "zero1", "2": "zero2", "3": "zero3"}
_SHOWN = 3


def usage_of(story: RunDiagnosis) -> GpuMemory | None:
    """What the out-of-memory error says of the card."""
    verdict = story.failure.verdict if story.failure else None
    usage = parse_gpu_memory(verdict.event.text) if verdict and verdict.event else None
    return usage if usage and usage.capacity_gib and 1 <= usage.capacity_gib <= 4096 else None


def add_settings_that_fit(story: RunDiagnosis) -> None:
    cause, usage = story.cause, usage_of(story)
    if cause is None or cause.id not in _SETTINGS_DECIDE:
        return
    try:
        if usage is None or usage.capacity_gib is None:
            raise ShardmendError("the error does not give the size of the card.")
        model, model_path = _model(story)
        request, config_path, assumed = _request(story, int(usage.capacity_gib * 1024) << 20)
        story.plan = result = _as_it_failed(model, request, assumed, is_of_states=cause.id == "oom-model-states")
    except ShardmendError as error:
        story.skip(f"Which settings would fit: {error}")
        return
    asked, needed = result.chosen.estimate.setup, result.chosen.estimate.needed_bytes / GIB
    batch = f"{asked.micro_batch} x {asked.seq_len:,} tokens on {format_count(asked.gpus, 'GPU')}"
    guess = f" Not recorded, and assumed: {format_names(assumed, 4)}." if assumed else ""
    reckoned = f"By estimate, {asked.label} with {batch} needs {needed:,.1f} GiB per GPU.{guess}"
    if not result.remedies:
        doubt = "That would fit, so the job held more than is recorded." if result.fits else "No setup of it fits."
        story.amend(cause, add=f"{reckoned} {doubt}")
        return
    options = [
        f"{one.estimate.setup.label_with_changes(asked)} ({one.estimate.needed_bytes / GIB:,.1f} GiB)"
        for one in result.remedies[:_SHOWN]
    ]
    story.amend(cause, add=reckoned, fix=f"Each of these fits: {'; '.join(options)}.")
    setup = _with_the_same_batch(result)
    names = (f"planned-{setup.strategy}{f'-{n}' * (n > 1)}{config_suffix(setup)}" for n in itertools.count(1))
    flags = [
        *plan_flags(setup, result.gpu_bytes, config_path),
        f"--write={next(itertools.filterfalse(os.path.lexists, names))}",
    ]
    purpose = f"a config that fits: {setup.label}, micro batch {setup.micro_batch}, accumulation {setup.accumulation}"
    story.suggest(format_command("plan", model_path, options=flags), purpose)


def _with_the_same_batch(result: Plan) -> Setup:
    """The first remedy, with accumulation to make up for a smaller micro batch where that fits too."""
    asked, setup = result.chosen.estimate.setup, result.remedies[0].estimate.setup
    if setup.gpus != asked.gpus:
        return setup
    total = asked.micro_batch * asked.accumulation
    micro = next(size for size in range(min(setup.micro_batch, 4096), 0, -1) if total % size == 0)
    kept = replace(setup, micro_batch=micro, accumulation=total // micro)
    return kept if estimate(result.model, kept).needed_bytes <= result.gpu_bytes else setup


def _model(story: RunDiagnosis) -> tuple[Model, str]:
    evidence = story.evidence
    named = [path for path in evidence.texts.models if path in evidence.texts.named]
    own = evidence.details.config_path if evidence.details else None
    base = evidence.recorded.setting("model_name_or_path")
    for path in filter(None, [*named, own, base * ("://" not in base), *evidence.texts.models[:1]]):
        try:
            config = find_model_config(path)
        except ShardmendError:
            continue
        return build_model(*config), path
    raise ShardmendError("the model's config.json was not found. Name it after the run.")


def _deepspeed(story: RunDiagnosis) -> tuple[DeepSpeedConfig | None, str | None]:
    linted = story.evidence.linted
    files = (
        [each.file for each in linted.report.resolved if each.integration] if linted and story.evidence.configs else []
    )
    for path in (file for file in files if file.endswith(".json")):
        with contextlib.suppress(ShardmendError):
            config = DeepSpeedConfig(read_config(path), path)
            return config if config.strategy else None, path
    return None, None


def _request(story: RunDiagnosis, gpu_bytes: int) -> tuple[PlanRequest, str | None, list[str]]:
    """The run's setup as far as it is recorded, its config's path, and what had to be assumed."""
    recorded, details = story.evidence.recorded, story.evidence.details
    batch, (config, config_path) = details and details.batch, _deepspeed(story)
    seen = _fewest_gpus(story)
    gpus = recorded.count("world_size", "dist_world_size", "launched_ranks")
    gpus = gpus or (batch.ranks if batch and batch.ranks >= seen else None)
    micro, steps = config.batch(gpus or seen) if config else (None, None)
    micro = micro or recorded.count("micro_batch", "per_device_train_batch_size", "batch_size")
    micro = micro or (batch.micro_batch if batch else None)
    steps = steps or recorded.count("accumulation", "gradient_accumulation_steps")
    strategy = None if config else _strategy(story)
    length = recorded.count(*_LENGTHS, "max_length", "model_max_length")
    known = {"the number of GPUs": gpus, "the micro batch": micro, "the strategy": config or strategy}
    request = PlanRequest(
        gpus or seen,
        length or 0,
        gpu_bytes,
        None if config else strategy or ("ddp" if (gpus or seen) > 1 else "single"),
        micro or 1,
        steps or 1,
        checkpointing=recorded.setting("gradient_checkpointing").lower() == "true",
        lora_rank=min(recorded.count("lora_r", "lora_rank") or 0, 1 << 16),
        offload="optimizer" if strategy in _STAGES.values() and recorded.setting("offload") else None,
        deepspeed=config,
    )
    return request, config_path, [name for name, value in known.items() if not value]


def _fewest_gpus(story: RunDiagnosis) -> int:
    """By the highest rank that wrote, and the card that the error names."""
    log, verdict = story.evidence.log, story.failure.verdict if story.failure else None
    cards = re.findall(r"\bGPU (\d{1,2})\b", verdict.event.text) if verdict and verdict.event else []
    return 1 + max([*(log.run.last_line_by_rank if log else ()), *map(int, cards)], default=0)


def _strategy(story: RunDiagnosis) -> Strategy | None:
    linted, verdict = story.evidence.linted, story.failure.verdict if story.failure else None
    settings = [each.settings for each in linted.report.resolved] if linted and story.evidence.configs else []
    stages = [story.evidence.recorded.setting("zero_stage"), *(each.get("stage", "") for each in settings)]
    stages += [str(story.safe.stored_as.zero_stage)] if story.safe else []
    is_fsdp = any("FSDP" in each.get("launch", "") for each in settings) or bool(
        verdict and verdict.event and verdict.event.passes_through("distributed/fsdp")
    )
    return next((_STAGES[stage] for stage in stages if stage in _STAGES), "fsdp2" if is_fsdp else None)


def _as_it_failed(model: Model, request: PlanRequest, assumed: list[str], *, is_of_states: bool) -> Plan:
    """Logs seldom give the length. The run did not fit, so it was about the shortest that does not, or longer."""
    if request.seq_len:
        return plan(model, request)
    assumed.append("the length")
    longest = model.config.get("max_position_embeddings")
    lengths = [length for length in _LENGTHS_TRIED if not isinstance(longest, int) or length <= max(longest, 512)]
    # If the states themselves did not fit, a length that is made up must not have activations blamed.
    for length in lengths[:1] if is_of_states else lengths:
        if not (result := plan(model, replace(request, seq_len=length))).fits:
            break
    return result
