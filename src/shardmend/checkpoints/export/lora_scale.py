"""The factor by which PEFT multiplies each module's `B @ A`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from shardmend.checkpoints.export.adapter_config import ADAPTER_CONFIG, LORA_FACTOR, Adapter
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import shorten
from shardmend.tensors.tensor import Tensor

_MAX_SETTING = 1e9
_MAX_QUANTIFIERS = 3
_MAX_ALTERNATIVES = 256
_MAX_PATTERN_LENGTH = 1000
_MAX_MATCHED_LENGTH = 256
_QUANTIFIER = re.compile(r"(?<![\\(])[*+?{]")
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]|\\[1-9]|\(\?[^:]")


def lora_scales(path: str, adapter: Adapter, weights: Mapping[str, Tensor]) -> dict[str, float]:
    """Return each module's scale. Refuses a config that gives a module a different rank than its tensors have."""
    config, scales = adapter.config, {}
    for match in filter(None, map(LORA_FACTOR.fullmatch, adapter.names)):
        module, side, shape = match["module"], match["side"], weights[adapter.names[match[0]]].shape
        rank = _module_setting(config, "r", "rank_pattern", module)
        alpha = _module_setting(config, "lora_alpha", "alpha_pattern", module)
        if not rank or len(shape) < 2 or shape[0 if side == "A" else 1] != rank:
            raise ShardmendError(
                f"The adapter's config gives {shorten(module)} the rank {rank:g}, but its lora_{side} in {path} "
                f"is {list(shape)}.",
                "Name the config that it was trained with, with --adapter-config.",
            )
        scales[module] = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return scales


def _module_setting(config: Mapping[str, Any], key: str, patterns_key: str, module: str) -> float:
    """Return the value of the first pattern that matches the end of the module's name, or else that of `key`."""
    patterns = config.get(patterns_key) or {}
    if not isinstance(patterns, dict):
        raise ShardmendError(f"The {patterns_key} of {ADAPTER_CONFIG} is not a JSON object.")
    value = next((patterns[pattern] for pattern in patterns if _matches(pattern, module)), config.get(key))
    if not isinstance(value, (int, float)) or not abs(value) < _MAX_SETTING:
        raise ShardmendError(f"{ADAPTER_CONFIG} has no number for the {key} of {shorten(module)}.")
    return value


def _matches(pattern: str, module: str) -> bool:
    """Match as PEFT does, by a regular expression. Refuse one that could backtrack for a very long time."""
    alternatives = math.prod(part.count("|") + 1 for part in pattern.split("("))
    is_simple = len(_QUANTIFIER.findall(pattern)) <= _MAX_QUANTIFIERS and alternatives <= _MAX_ALTERNATIVES
    try:
        if is_simple and len(pattern) <= _MAX_PATTERN_LENGTH and not _REPEATED_GROUP.search(pattern):
            return re.match(rf"(.*\.)?({pattern})$", module[-_MAX_MATCHED_LENGTH:]) is not None
    except (re.error, RecursionError, OverflowError):
        pass
    raise ShardmendError(
        f"The pattern {shorten(pattern, 60)!r} in {ADAPTER_CONFIG} is invalid, or too complex to run safely.",
        "Replace it with the full names of the modules.",
    )
