"""The settings of a DeepSpeed config that decide how its optimizer's state is laid out."""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

Config = Mapping[str, object]
T = TypeVar("T")

_DEFAULT_SUB_GROUP_SIZE = 10**9
_SAVES_WHOLE_CONFIG = (0, 19, 5)
"""The oldest release that is known to leave the optimizer's keys in the config that it saves."""


def section(config: object, name: str) -> dict[str, Any]:
    section = config.get(name) if isinstance(config, dict) else None
    return section if isinstance(section, dict) else {}


def _is_on(value: object) -> bool:
    return value in (True, "true", "True")


def zero(config: Config, key: str) -> object:
    return section(config, "zero_optimization").get(key)


def precision(config: Config) -> DType:
    if any(_is_on(section(config, name).get("enabled")) for name in ("bf16", "bfloat16")):
        return BFLOAT16
    return FLOAT16 if _is_on(section(config, "fp16").get("enabled")) else FLOAT32


def is_offloaded(config: Config, what: Literal["optimizer", "param"]) -> bool:
    device = section(config.get("zero_optimization"), f"offload_{what}").get("device", "none")
    return device != "none" or _is_on(zero(config, "cpu_offload" if what == "optimizer" else "cpu_offload_param"))


def uses_bf16_optimizer(config: Config, stage: int) -> bool:
    """Stage 1 has a second implementation, which neither reorders nor aligns the parameters."""
    in_fp32 = section(config, "data_types").get("grad_accum_dtype") == "fp32"
    return stage == 1 and precision(config) == BFLOAT16 and in_fp32 and not is_offloaded(config, "optimizer")


def keeps_whole_momentum(config: Config, stage: int) -> bool:
    """Whether a rank keeps Muon's momentum for the whole of each matrix that it has a part of."""
    return stage < 3 and not is_offloaded(config, "optimizer") and not uses_bf16_optimizer(config, stage)


def optimizer_type(config: Config) -> str | None:
    """Return the name of the optimizer that the config builds, in lower case, or None if it builds none."""
    optimizer = section(config, "optimizer")
    return str(optimizer.get("type")).lower() if optimizer else None


def adam_w_mode(config: Config) -> bool | None:
    """Whether the config's optimizer is AdamW, as its "Adam" is by default. None if it builds no Adam."""
    kind = optimizer_type(config)
    if kind not in ("adam", "adamw"):
        return None
    return kind == "adamw" or bool(section(section(config, "optimizer"), "params").get("adam_w_mode", True))


def saved_adam_w_mode(config: Config, version: str) -> bool | None:
    """Return `adam_w_mode` for the config in a checkpoint, from which older releases have removed that key."""
    is_stated = optimizer_type(config) == "adamw" or "adam_w_mode" in section(section(config, "optimizer"), "params")
    return adam_w_mode(config) if is_stated or release(version) >= _SAVES_WHOLE_CONFIG else None


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def is_aligned(config: Config, stage: int) -> bool:
    return stage < 3 and _is_on(zero(config, "parameter_alignment")) and not uses_bf16_optimizer(config, stage)


def is_round_robin(config: Config, stage: int) -> bool:
    is_zero = zero(config, "stage") != 0 and not uses_bf16_optimizer(config, stage)
    return stage < 3 and is_zero and _is_on(zero(config, "round_robin_gradients"))


def round_robin(members: list[T], world_size: int) -> list[T]:
    """The order of a group's flat tensor: the parameters are dealt into one pile for each rank."""
    return [member for pile in range(min(world_size, len(members))) for member in members[pile::world_size]]


def before_round_robin(members: list[T], world_size: int) -> list[T]:
    places = round_robin(list(range(len(members))), world_size)
    return [member for _, member in sorted(zip(places, members, strict=True), key=lambda pair: pair[0])]


def sub_group_size(config: Config) -> float:
    size = zero(config, "sub_group_size")
    try:
        return float(size) if isinstance(size, (int, float, str)) else _DEFAULT_SUB_GROUP_SIZE
    except (ValueError, OverflowError):
        return _DEFAULT_SUB_GROUP_SIZE
