"""Errors of configuration and launch."""

import re
from dataclasses import replace

from shardmend.findings import shared_causes
from shardmend.findings.causes import startup
from shardmend.findings.formatting import format_count, format_names
from shardmend.logs.parse.events import Event, ParsedRun
from shardmend.logs.signs.sign import Sign
from shardmend.logs.verdict import Verdict

_DEEPSPEED = ("deepspeed/",)


def _batch_sizes(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict:
    match = re.search(r"(\d{1,9}) ?!= ?(\d{1,9}) ?\* ?(\d{1,9}) ?\* ?([1-9]\d{0,8})", event.text)
    if not match:
        return verdict
    total, micro, steps, ranks = map(int, match.groups())
    message = (
        f"train_batch_size is {total}, but a micro batch of {micro} x {format_count(steps, 'accumulation step')} x "
        f"{format_count(ranks, 'rank')} is {micro * steps * ranks}."
    )
    fix = shared_causes.batch_size_fix(total, micro, steps, ranks)
    launched = max(int(run.number("world_size") or 0), max(run.last_line_by_rank, default=0) + 1)
    if ranks == 1 and launched > 1:
        fix = f"The job has {launched} ranks and DeepSpeed saw 1: set up the process group before the config is read."
    return replace(verdict, message=message, fix=fix)


def _mismatched_keys(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict:
    keys = dict.fromkeys(re.findall(r"\bds ([\w.]{1,80})=", event.text))
    if not keys:
        return verdict
    rows = [line for line in event.continuation if " vs hf " in line.text]
    fix = f'In the DeepSpeed JSON, set {format_names(keys, 8)} to "auto".'
    return replace(verdict, evidence=(*verdict.evidence, *rows), fix=fix)


def _invalid_field(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict:
    if "input_value='auto'" in event.text:
        return replace(verdict, rule=shared_causes.AUTO_UNRESOLVED, evidence=event.lines[:3])
    match = re.search(r"errors? for \w{1,60} ([\w.]{1,99}) ", event.text)
    if not match:
        return verdict
    fix = f"Correct `{match[1]}` in the DeepSpeed config."
    if fraction := re.search(r"int_from_float, input_value=(\d{1,15})\.", event.text):
        fix = f'Set `{match[1]}` to {fraction[1]}. If it is "auto", upgrading transformers and accelerate does that.'
    elif re.search(r"(?i)extra (inputs are|fields) not permitted", event.text):
        fix = f"Remove `{match[1]}` from the DeepSpeed config, or correct its spelling or its place."
    return replace(verdict, evidence=event.lines[:3], fix=fix)


def _in_deepspeed(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict | None:
    """The script's own code runs below DeepSpeed's frames in a forward pass, and its type errors are its own."""
    inner = [frame.file for frame in event.frames if not re.search(r"/torch/(optim|nn/utils|_tensor)", frame.file)]
    return verdict if inner and "deepspeed/" in inner[-1] else None


def _no_optimizer(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    """At stage 0 the assertion has no text."""
    is_bare = event.line.text.rstrip(": ") == "AssertionError" and event.frames
    return verdict if is_bare and "optimizer" in event.frames[-1].code and _in_deepspeed(verdict, event, run) else None


def _scheduler_alone(verdict: Verdict, _: Event, __: ParsedRun) -> Verdict:
    return replace(
        verdict,
        message="DeepSpeed was given a learning-rate scheduler, but not the optimizer that it belongs to.",
        fix="Pass that optimizer to `deepspeed.initialize` too, or pass a function that builds the scheduler.",
    )


SIGNS = (
    Sign(
        startup.BATCH_SIZE_MISMATCH,
        ("Check batch related parameters", "train_batch_size is not equal to micro_batch_per_gpu"),
        refine=_batch_sizes,
    ),
    Sign(
        startup.BATCH_SIZE_MISMATCH,
        (
            "Gradient accumulation steps: 0 has to be greater than 0",
            "Micro batch size per gpu: 0 has to be greater than 0",
            "global batch size*is not divisible by micro batch size",
        ),
    ),
    Sign(
        startup.TRAINER_CONFIG_MISMATCH,
        ("DeepSpeed config values that mismatch", "- ds * vs hf "),
        refine=_mismatched_keys,
    ),
    Sign(shared_causes.AUTO_UNRESOLVED, ("not found in kwargs*auto", "Please specify*without `auto`")),
    Sign(
        shared_causes.AUTO_UNRESOLVED,
        (
            "TypeError*'str'",
            'TypeError*"str"',
            "TypeError*not str",
            "can't multiply sequence by non-int",
            "Error*'auto'",
        ),
        places=_DEEPSPEED,
        refine=lambda verdict, event, run: (
            None if "ValidationError" in event.name else _in_deepspeed(verdict, event, run)
        ),
    ),
    Sign(
        startup.FP16_BF16_BOTH,
        (
            "fp16 modes cannot be simultaneously enabled",
            "bf16 modes cannot be simultaneously enabled",
            "At most one of fp16 and bf16",
            "fp16 and bf16*both",
            "both fp16 and bf16",
            "--mixed_precision*cannot be set to*16*is set in the DeepSpeed config",
        ),
    ),
    Sign(
        startup.OPTIMIZER_MISSING,
        ("must provide optimizer during", "zero stage*requires an optimizer", "'DummyOptim' object has no attribute"),
    ),
    Sign(
        startup.OPTIMIZER_MISSING,
        (
            "'DeepSpeedZeRoOffload' object has no attribute",
            "'NoneType' object has no attribute 'backward'",
            "'NoneType' object has no attribute 'step'",
            "'NoneType' object has no attribute 'param_groups'",
        ),
        places=("deepspeed/runtime/engine", "accelerate/utils/deepspeed"),
    ),
    Sign(startup.OPTIMIZER_MISSING, ("is not instantiated but Client LR Scheduler",), refine=_scheduler_alone),
    Sign(startup.OPTIMIZER_MISSING, ("AssertionError",), places=_DEEPSPEED, refine=_no_optimizer),
    Sign(startup.OPTIMIZER_MISSING, ("'DeepSpeedZeRoOffload' object has no attribute 'backward'",)),
    Sign(
        startup.CONFIG_INVALID_FIELD,
        ("validation error*for DeepSpeed", "DeepSpeedConfigError"),
        refine=_invalid_field,
    ),
    Sign(startup.CONFIG_INVALID_FIELD, ("validation error",), places=("deepspeed/runtime/",), refine=_invalid_field),
    Sign(startup.CONFIG_UNREADABLE, ("Expected a string path to an existing deepspeed config",)),
    Sign(
        startup.CONFIG_UNREADABLE,
        ("jsonDecodeError", "Duplicate keys in DeepSpeed config"),
        places=("deepspeed/runtime/config", "accelerate/utils/deepspeed"),
    ),
    Sign(
        shared_causes.OFFLOAD_CLIENT_OPTIMIZER,
        ("using ZeRO-Offload with a client", "ZeRORuntimeException*zero_force_ds_cpu_optimizer"),
    ),
    Sign(
        startup.DEVICE_MAP_CONFLICT,
        (
            "Zero-3 is not compatible with*device_map",
            "can't train a model that has been loaded with*device_map",
            "can't train a model that has been loaded in 8-bit*device",
            "device_map*in any distributed mode",
            "DistributedDataParallel device_ids and output_device arguments only work with single-device",
        ),
    ),
    Sign(
        startup.LOCAL_RANK_ARG,
        (
            "unrecognized arguments:*--local_rank",
            "unrecognized arguments:*--local-rank",
            "not used by the HfArgumentParser*--local",
            "No such option*--local",
            "Could not consume arg: --local",
            "Unknown command line flag 'local",
        ),
    ),
    Sign(
        startup.LAUNCHER_MISSING,
        (
            "Default process group has not been initialized",
            "environment variable*expected, but not set",
            "KeyError: 'LOCAL_RANK'",
            "KeyError: 'RANK'",
            "KeyError: 'WORLD_SIZE'",
        ),
    ),
)
