"""Interpret a parsed DeepSpeed config the way DeepSpeed does.

A setting without a value is in one of three states, which `lookup` keeps distinct:

- None: the key is absent or null, so DeepSpeed's default applies.
- "auto": the Trainer or Accelerate may fill it in. If neither does, DeepSpeed's default applies.
- `COMPUTED`: the config is part of a Python script, and only running that would give the value.

The last two are unknown until the job starts. `is_auto_or_computed` tests for them, and `is_on` treats them as off.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from shardmend.frameworks.batch import Batch, PartialBatch
from shardmend.frameworks.releases import parse_version
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

Config = Mapping[str, object]
OffloadTarget = Literal["optimizer", "param"]
T = TypeVar("T")

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
OFFLOAD_TARGETS: tuple[OffloadTarget, ...] = ("optimizer", "param")
OFFLOAD_DEVICES = ("cpu", "nvme")

_TRUE_WORDS = frozenset({"1", "on", "t", "true", "y", "yes"})
_FALSE_WORDS = frozenset({"0", "off", "f", "false", "n", "no"})
_DEFAULT_SUB_GROUP_SIZE = 10**9
_SAVES_WHOLE_CONFIG = (0, 19, 5)
"""The oldest release that is known to leave the optimizer's keys in the config that it saves."""
_WARMUP_RATE_KEYS = ("scheduler.params.warmup_min_lr", "scheduler.params.warmup_max_lr")
_SCHEDULER_RATE_KEYS = {
    "WarmupLR": _WARMUP_RATE_KEYS,
    "WarmupDecayLR": _WARMUP_RATE_KEYS,
    "WarmupCosineLR": ("optimizer.params.lr",),
    "OneCycle": ("scheduler.params.cycle_min_lr", "scheduler.params.cycle_max_lr"),
    "LRRangeTest": ("scheduler.params.lr_range_test_min_lr",),
}
"""DeepSpeed's own schedulers, each with the keys of the rates that its schedule is proportional to."""
_PYTHON_LITERAL = re.compile(r'":\s*(?:True|False|None)[ \t]*[,}]')
"""Hjson reads such a value and the rest of its line as a string, which would pass for a switch that is off."""


def parse_config(text: str) -> dict[str, object]:
    """Parse a config with Hjson, as DeepSpeed does. Raises `ValueError` if it is not valid."""
    import hjson

    if _PYTHON_LITERAL.search(text):
        raise ValueError("it has Python's True, False or None in place of true, false or null")
    try:
        config = hjson.loads(text, object_pairs_hook=dict)
    except (IndexError, OverflowError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise ValueError("it cannot be parsed as an object")
    return config


class _Computed:
    """The type of `COMPUTED`."""


COMPUTED = _Computed()


class OpenBlock(dict[str, object]):
    """A block to which a script may add keys, so that any key that it lacks is `COMPUTED`."""


def lookup(config: object, path: str) -> object:
    """Return the value at a dotted path such as "zero_optimization.stage", or None if it is absent."""
    value = config
    for key in path.split("."):
        if isinstance(value, Mapping):
            value = value.get(key, COMPUTED if isinstance(value, OpenBlock) else None)
        elif value is not COMPUTED:
            return None
    return value


def section(config: object, path: str) -> dict[str, Any]:
    """Return the block at a dotted path, or an empty one if there is no block."""
    block = lookup(config, path)
    return block if isinstance(block, dict) else {}


def is_auto_or_computed(value: object) -> bool:
    """Return whether a value is "auto" or `COMPUTED`, and so unknown until the job starts."""
    return value is COMPUTED or value == "auto"


def as_boolean(value: object) -> bool | None:
    """Return the boolean that pydantic and Accelerate's `str_to_bool` make of a value, or None if they refuse it."""
    if isinstance(value, (int, float)):
        return bool(value) if value in (0, 1) else None
    if isinstance(value, str) and value.lower() in _TRUE_WORDS | _FALSE_WORDS:
        return value.lower() in _TRUE_WORDS
    return None


def as_integer(value: object) -> int | None:
    """Return the integer that pydantic makes of a value, or None if it refuses it."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([+-]?\d{1,30}(?:_\d{3})*)(?:\.0+)?\s*", value)):
        return int(match[1])
    return int(value) if isinstance(value, int) or (isinstance(value, float) and value.is_integer()) else None


def as_float(value: object) -> float | None:
    """Return the finite number that a number or a string stands for, or None if it is not one."""
    try:
        number = float(value) if isinstance(value, (str, int, float)) else math.nan
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def is_on(config: Config, path: str) -> bool:
    """Return whether the switch at a dotted path is certainly on."""
    return bool(as_boolean(lookup(config, path)))


def zero_stage(config: Config) -> int | None:
    """Return the ZeRO stage, or None if it is "auto", `COMPUTED` or invalid."""
    block, stage = lookup(config, "zero_optimization"), lookup(config, "zero_optimization.stage")
    if isinstance(block, bool):  # a deprecated form, in which true means stage 1
        return int(block)
    number = 0 if stage is None else as_integer(stage)
    return number if number in range(4) else None


def precision_key(config: Config, name: str) -> str:
    """Return the key of the "fp16" or "bf16" block. DeepSpeed reads the older "bfloat16" only if "bf16" is absent."""
    return "bfloat16" if name == "bf16" and "bfloat16" in config and lookup(config, name) is None else name


def is_precision_enabled(config: Config, name: str) -> bool:
    """Return whether "fp16" or "bf16" is certainly enabled."""
    return is_on(config, f"{precision_key(config, name)}.enabled")


def is_precision_auto_or_computed(config: Config) -> bool:
    """Return whether the config leaves fp16 or bf16 to be switched on when the job starts."""
    return any(
        is_auto_or_computed(lookup(config, f"{precision_key(config, name)}.enabled")) for name in ("fp16", "bf16")
    )


def precision(config: Config) -> DType:
    """Return the dtype of the model's weights, treating a precision that is "auto" or `COMPUTED` as off."""
    if is_precision_enabled(config, "bf16"):
        return BFLOAT16
    return FLOAT16 if is_precision_enabled(config, "fp16") else FLOAT32


def offload_setting(config: Config, target: OffloadTarget) -> tuple[str, str | None]:
    """Return the path of the key that places the optimizer or the parameters, and the device that it names.

    The device is "none" if there is no offload, and None if it is "auto" or `COMPUTED`.
    """
    deprecated = "zero_optimization.cpu_offload" if target == "optimizer" else "zero_optimization.cpu_offload_param"
    if is_on(config, deprecated):
        return deprecated, "cpu"
    path = f"zero_optimization.offload_{target}.device"
    device = lookup(config, path)
    return path, None if is_auto_or_computed(device) else str(device or "none")


def offload_device(config: Config, target: OffloadTarget) -> str | None:
    """Return the device that the optimizer or the parameters are offloaded to: "none", or None if it is unknown."""
    return offload_setting(config, target)[1]


def is_offloaded(config: Config, target: OffloadTarget) -> bool:
    """Return whether the config certainly asks to offload the optimizer or the parameters."""
    return offload_device(config, target) in OFFLOAD_DEVICES


def stated_batch(config: Config, ranks: int | None) -> PartialBatch:
    """Return the batch sizes that the config states. Those that are absent, not yet known or invalid are None."""
    sizes = [as_integer(lookup(config, key)) for key in BATCH_KEYS]
    samples, micro_batch, accumulation = (size if size and size > 0 else None for size in sizes)
    return PartialBatch(samples, micro_batch, accumulation, ranks)


def has_model_parallelism(config: Config) -> bool:
    """Return whether several ranks may share one batch, through pipeline, tensor or sequence parallelism."""
    tensor_size = section(config, "tensor_parallel").get("autotp_size", 1)
    sequence_size = config.get("sequence_parallel_size", 1)
    return bool(section(config, "pipeline")) or tensor_size not in (0, 1) or sequence_size not in (0, 1)


def batch_settings(batch: Batch) -> dict[str, int]:
    """Return the config entries that state a batch."""
    return dict(zip(BATCH_KEYS, (batch.samples, batch.micro_batch, batch.accumulation), strict=True))


def optimizer_type(config: Config) -> str | None:
    """Return the name of the optimizer that the config builds, in lower case, or None if it builds none."""
    optimizer = section(config, "optimizer")
    return str(optimizer.get("type")).lower() if optimizer else None


def adam_w_mode(config: Config) -> bool | None:
    """Return whether the config's optimizer is AdamW, as its "Adam" is by default, or None if it builds no Adam."""
    kind = optimizer_type(config)
    if kind not in ("adam", "adamw"):
        return None
    return kind == "adamw" or bool(section(config, "optimizer.params").get("adam_w_mode", True))


def saved_adam_w_mode(config: Config, version: str) -> bool | None:
    """Return `adam_w_mode` for the config in a checkpoint, from which older releases have removed that key."""
    is_stated = optimizer_type(config) == "adamw" or "adam_w_mode" in section(config, "optimizer.params")
    return adam_w_mode(config) if is_stated or parse_version(version) >= _SAVES_WHOLE_CONFIG else None


def uses_bf16_optimizer(config: Config, stage: int) -> bool:
    """Return whether stage 1 runs as `BF16_Optimizer`, which neither reorders nor aligns the parameters."""
    in_fp32 = lookup(config, "data_types.grad_accum_dtype") == "fp32"
    return stage == 1 and precision(config) == BFLOAT16 and in_fp32 and not is_offloaded(config, "optimizer")


def keeps_whole_momentum(config: Config, stage: int) -> bool:
    """Return whether a rank keeps Muon's momentum for the whole of each matrix that it has a part of."""
    return stage < 3 and not is_offloaded(config, "optimizer") and not uses_bf16_optimizer(config, stage)


def is_aligned(config: Config, stage: int) -> bool:
    """Return whether each parameter starts at an aligned offset in its group's flat tensor."""
    is_requested = is_on(config, "zero_optimization.parameter_alignment")
    return stage < 3 and is_requested and not uses_bf16_optimizer(config, stage)


def is_round_robin(config: Config, stage: int) -> bool:
    """Return whether the parameters in a group's flat tensor are in the order of `round_robin`."""
    uses_zero = lookup(config, "zero_optimization.stage") != 0 and not uses_bf16_optimizer(config, stage)
    return stage < 3 and uses_zero and is_on(config, "zero_optimization.round_robin_gradients")


def round_robin(members: list[T], world_size: int) -> list[T]:
    """Return a group's parameters assigned to the ranks in turn: first all of rank 0's, then rank 1's, and so on."""
    return [member for rank in range(min(world_size, len(members))) for member in members[rank::world_size]]


def before_round_robin(members: list[T], world_size: int) -> list[T]:
    """Return a group's parameters in their original order. This is the inverse of `round_robin`."""
    positions = round_robin(list(range(len(members))), world_size)
    return [member for _, member in sorted(zip(positions, members, strict=True), key=lambda pair: pair[0])]


def sub_group_size(config: Config) -> float:
    """Return the number of elements at which ZeRO-3 splits a parameter group into sub-groups."""
    size = lookup(config, "zero_optimization.sub_group_size")
    try:
        return float(size) if isinstance(size, (int, float, str)) else _DEFAULT_SUB_GROUP_SIZE
    except (ValueError, OverflowError):
        return _DEFAULT_SUB_GROUP_SIZE


def has_own_scheduler(config: Config) -> bool:
    """Return whether the config names one of DeepSpeed's own schedulers, and not one of torch's."""
    return str(lookup(config, "scheduler.type")) in _SCHEDULER_RATE_KEYS


def scheduler_rates(config: Config) -> dict[str, float]:
    """Return the rates that DeepSpeed's own scheduler reads, by dotted key, or none unless the config states them.

    A rate of zero is left out, since it is the same at any scale.
    """
    rates = {}
    for key in _SCHEDULER_RATE_KEYS.get(str(lookup(config, "scheduler.type")), ()):
        rate = lookup(config, key)
        if key == "scheduler.params.warmup_min_lr" and rate in (None, "auto"):  # both mean zero
            continue
        if not isinstance(rate, (int, float)):
            return {}
        if rate:
            rates[key] = float(rate)
    return rates
