"""The fp16 and bf16 blocks."""

from collections.abc import Iterator

from shardmend.findings import configs as rules
from shardmend.findings import shared_causes
from shardmend.preflight.configs.deepspeed.job import Job, Route, Version, as_boolean, as_whole
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import Node

AUTO_CAST_FIXED = (0, 15, 3)


def check_precision(job: Job) -> Iterator[Issue]:
    fp16, bf16 = job.precision_block("fp16"), job.precision_block("bf16")
    if job.is_enabled("fp16") and job.is_enabled("bf16"):
        is_hidden = bf16.key == "bfloat16" and job.route != "raw"  # behind the bf16 block that Accelerate adds
        outcome = "and the run is in fp16" if is_hidden else "which DeepSpeed refuses"
        message = f"Both fp16 and {bf16.key} are enabled, {outcome}."
        yield bf16["enabled"].issue(rules.FP16_AND_BF16, message, severity="warning" if is_hidden else None)
    yield from _dynamic_scale(job, fp16)
    for block in (fp16, bf16):
        if block.entries and block["enabled"].is_unset:
            message = f'The {block.name} block has no "enabled", so it is off.'
            yield block.issue(rules.BLOCK_NOT_ENABLED, message, 'Add "enabled": true, or delete the block.')
    if bf16.key == "bfloat16" and job.is_enabled("bf16") and job.route == "accelerate":
        message = (
            "Unless it is launched with --mixed_precision bf16, Accelerate hides this block behind one that is off."
        )
        yield bf16.issue(rules.BLOCK_NOT_ENABLED, message, "Name it bf16.", severity="note")
    if as_boolean(fp16["auto_cast"].value) and (job.is_enabled("fp16") or fp16["enabled"].is_deferred):
        fix = 'Set "auto_cast": false, or use DeepSpeed 0.15.3 or later.'
        yield auto_cast(fp16["auto_cast"], "fp16.auto_cast is on.", job.route, job.version, fix)


def _dynamic_scale(job: Job, fp16: Node) -> Iterator[Issue]:
    scale, window = fp16["loss_scale"], fp16["loss_scale_window"]
    if job.is_enabled("fp16") and (scale.is_unset or scale.number == 0) and as_whole(window.value) == 0:
        yield window.issue(rules.BAD_VALUE, f"{window.name} is 0, and a dynamic loss scale divides by it.")


def auto_cast(node: Node, cause: str, route: Route, version: Version, fix: str | None = None) -> Issue:
    """The Trainer passes its inputs by keyword, which spares them."""
    is_affected = version < AUTO_CAST_FIXED
    who = "This DeepSpeed" if is_affected else "DeepSpeed 0.7.0 to 0.15.2, though not this release,"
    message = f"{cause} {who} then turns token ids that are passed by position into half floats."
    return node.issue(
        shared_causes.AUTO_CAST, message, fix, severity=None if is_affected and route != "trainer" else "note"
    )
