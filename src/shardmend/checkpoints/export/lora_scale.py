"""The factor by which PEFT multiplies each module's `B @ A`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from shardmend.checkpoints.export.adapter_config import FACTOR, NAME, Adapter
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import shorten
from shardmend.tensors.tensor import Tensor

_MOST_REPEATS = 3
_LONGEST_PATTERN = 1000
_QUANTIFIER = re.compile(r"(?<![\\(])[*+?{]")
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]|\\[1-9]|\(\?[^:]")
_MOST_CHOICES = 256


def scales_of(path: str, adapter: Adapter, weights: Mapping[str, Tensor]) -> dict[str, float]:
    """By module. Refuses a config that gives a module another rank than its tensors have."""
    config, scales = adapter.config, {}
    for match in filter(None, map(FACTOR.fullmatch, adapter.names)):
        module, shape = match[1], weights[adapter.names[match[0]]].shape
        rank, alpha = (
            _setting(config, "r", "rank_pattern", module),
            _setting(config, "lora_alpha", "alpha_pattern", module),
        )
        if not rank or len(shape) < 2 or shape[match[3] == "B"] != rank:
            raise ShardmendError(
                f"The adapter's config gives {shorten(module)} the rank {rank:g}, and its lora_{match[3]} in {path} "
                f"is {list(shape)}.",
                "Name the config that it was trained with, with --adapter-config.",
            )
        scales[module] = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return scales


def _setting(config: Mapping[str, Any], key: str, patterns_key: str, module: str) -> float:
    """The first pattern that matches the end of the module's name decides."""
    patterns = config.get(patterns_key) or {}
    if not isinstance(patterns, dict):
        raise ShardmendError(f"The {patterns_key} of {NAME} is no JSON object.")
    value = next((held for pattern, held in patterns.items() if _matches(pattern, module)), config.get(key))
    if not isinstance(value, (int, float)) or not abs(value) < 1e9:
        raise ShardmendError(f"{NAME} has no number for the {key} of {shorten(module)}.")
    return value


def _matches(pattern: str, module: str) -> bool:
    """PEFT runs these as regular expressions. Those that could take for ever are refused."""
    choices = math.prod(part.count("|") + 1 for part in pattern.split("("))
    is_tame = len(_QUANTIFIER.findall(pattern)) <= _MOST_REPEATS and choices <= _MOST_CHOICES
    try:
        if is_tame and len(pattern) <= _LONGEST_PATTERN and not _REPEATED_GROUP.search(pattern):
            return re.match(rf"(.*\.)?({pattern})$", module[-256:]) is not None
    except (re.error, RecursionError, OverflowError):
        pass
    raise ShardmendError(
        f"The pattern {shorten(pattern, 60)!r} in {NAME} is broken, or too intricate to run safely.",
        "Write the modules' own names in its place.",
    )
