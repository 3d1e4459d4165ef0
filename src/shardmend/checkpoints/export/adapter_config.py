"""Finding a PEFT adapter among a checkpoint's weights, reading or inferring its config, and LoRA's scales."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from shardmend.checkpoints.export.config_matching import STATE_DICT_HINT
from shardmend.checkpoints.loading.auxiliary_files import auxiliary_folders
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names, shorten
from shardmend.models.names import PEFT_PREFIX, is_adapter_name, is_buffer_name, peft_saved_name
from shardmend.storage.base import join
from shardmend.storage.text import read_json, read_option_json
from shardmend.tensors.tensor import Tensor

ADAPTER_CONFIG = "adapter_config.json"
MODULE_COPY = ".modules_to_save."
"""It occurs in the live name of PEFT's trainable copy of a whole module."""
LORA_FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<side>[AB])(\.weight)?", re.DOTALL)
"""The saved name of one of LoRA's two factors."""
_ROOT_PREFIX = re.compile(rf"(.*?({re.escape(PEFT_PREFIX)})+)?", re.DOTALL)
"""The prefix before the base model's own names. A model that was wrapped twice has PEFT's prefix twice."""
_ADAPTER_TENSOR = re.compile(
    r"(.+\.(?:lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)|ia3_l))(\.weight|\.bias)?", re.DOTALL
)
_MAX_SETTING = 1e9
_MAX_QUANTIFIERS = 3
_MAX_ALTERNATIVES = 256
_MAX_PATTERN_LENGTH = 1000
_MAX_MATCHED_LENGTH = 256
_QUANTIFIER = re.compile(r"(?<![\\(])[*+?{]")
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]|\\[1-9]|\(\?[^:]")


class AdapterOptions(NamedTuple):
    """The values of `--adapter-config` and `--lora-alpha`."""

    config_path: str | None = None
    alpha: float | None = None


class Adapter(NamedTuple):
    """One adapter of a checkpoint, with its config."""

    names: dict[str, str]
    """The stored name of each tensor, frozen ones included, by the name that PEFT would save without its prefix."""
    config: dict[str, Any]
    findings: list[Finding]


def adapter_config_of(checkpoint: LoadedCheckpoint) -> dict[str, Any] | None:
    """Read the adapter config that was saved with a checkpoint. Return None if there is none."""
    for folder in auxiliary_folders(checkpoint.storage, checkpoint.paths):
        for name in (ADAPTER_CONFIG, f"lora_adapter/{ADAPTER_CONFIG}"):  # the second is where verl saves it
            if checkpoint.storage.stat(join(folder, name)):
                return read_json(checkpoint.storage, join(folder, name))
    return None


def live_adapter_names(names: Collection[str], config: Mapping[str, Any] | None) -> dict[str, str]:
    """Return what the live model calls each tensor of a saved adapter. Names that are live already stay the same."""
    live_names = {name: name for name in names}
    if not any(map(is_adapter_name, names)) or any(peft_saved_name(name)[1] for name in names):
        return live_names
    listed = (config or {}).get("modules_to_save")
    infixes = [f".{module}." for module in listed] if isinstance(listed, list) else []
    for name in names:
        if match := _ADAPTER_TENSOR.fullmatch(name):
            stem, suffix = match.groups("")
            if not suffix and stem.endswith("vector"):
                suffix = ".weight"
            live_names[name] = f"{stem}.default{suffix}"
        elif infix := next((infix for infix in infixes if infix in name), None):
            live_names[name] = name.replace(infix, f"{infix}modules_to_save.default.", 1)
    return live_names


def find_adapter(checkpoint: LoadedCheckpoint, options: AdapterOptions) -> Adapter:
    """Return the checkpoint's only or default adapter. Raises `ShardmendError` if it or its config is uncertain."""
    path, weights = checkpoint.paths.path, checkpoint.metadata.weights
    if not any(map(is_adapter_name, weights)):
        raise ShardmendError(f"{path} holds no PEFT adapter.", "To get its model, leave out --as.")
    saved = {name: peft_saved_name(name) for name in weights if ".original_module." not in name}
    frozen = checkpoint.metadata.training.frozen or frozenset()
    trained = {adapter for name, (_, adapter) in saved.items() if adapter and name not in frozen}
    chosen, findings = _choose_adapter(path, {adapter for _, adapter in saved.values() if adapter}, trained)
    # A wrapper's attribute may come before PEFT's prefix, and Transformers' own `add_adapter` uses no prefix.
    roots = {match[0] for match in map(_ROOT_PREFIX.match, filter(is_adapter_name, weights)) if match}
    if len(roots) > 1:
        raise ShardmendError(
            f"{path} holds adapters of several models, under {format_names(sorted(roots))}.", "Choose one with --key."
        )
    root = roots.pop()
    names = {
        saved_name.removeprefix(root).replace(MODULE_COPY, "."): name
        for name, (saved_name, adapter) in saved.items()
        if adapter in (None, chosen) and name.startswith(root)
    }
    if outside := [name for name in saved if not name.startswith(root) and _may_be_trained(name, checkpoint)]:
        message = f"Tensors outside the PEFT model are left out: {format_names(outside)}."
        findings.append(catalogue.NOT_INCLUDED(message, path, fix=STATE_DICT_HINT, severity="warning", heuristic=True))
    adapter = Adapter(names, {}, findings)
    config = _read_config(checkpoint, options) or _infer_config(path, adapter, weights, options.alpha)
    return adapter._replace(config=config)


def _read_config(checkpoint: LoadedCheckpoint, options: AdapterOptions) -> dict[str, Any] | None:
    path = options.config_path
    config = read_option_json(checkpoint.storage, path, "--adapter-config") if path else adapter_config_of(checkpoint)
    if config is not None and "peft_type" not in config:
        raise ShardmendError(f"{path or ADAPTER_CONFIG} is not a PEFT config: it has no peft_type.")
    if config is not None and options.alpha not in (None, config.get("lora_alpha")):
        raise ShardmendError(
            f"--lora-alpha is {options.alpha:g}, but the adapter's config has a different value.",
            "Leave it out, or name the right config with --adapter-config.",
        )
    return config


def _may_be_trained(name: str, checkpoint: LoadedCheckpoint) -> bool:
    tensor = checkpoint.metadata.weights[name]
    is_buffer = tensor.role == "buffer" or is_buffer_name(name) or not tensor.dtype.castable
    return not is_buffer and name not in (checkpoint.metadata.training.frozen or ())


def _choose_adapter(path: str, adapters: set[str], trained: set[str]) -> tuple[str | None, list[Finding]]:
    if len(adapters) < 2:
        return next(iter(adapters), None), []
    if "default" not in adapters:
        message = f"{path} holds several adapters, and none is the default: {format_names(sorted(adapters))}."
        raise ShardmendError(message, STATE_DICT_HINT)
    message = f"Only the default adapter is written, and not {format_names(sorted(adapters - {'default'}))}."
    # TRL keeps a frozen copy of the adapter as its reference model.
    may_be_trained = bool(trained - {"default", "ref", "reference"})
    finding = catalogue.NOT_INCLUDED(message, path, fix=STATE_DICT_HINT, severity="warning", heuristic=may_be_trained)
    return "default", [finding]


def _infer_config(path: str, adapter: Adapter, weights: Mapping[str, Tensor], alpha: float | None) -> dict[str, Any]:
    """Return the config of a plain LoRA. Its names and shapes give everything except alpha."""
    ranks = {}
    for name, stored_name in adapter.names.items():
        if (match := LORA_FACTOR.fullmatch(name)) and match["side"] == "A":
            shape = weights[stored_name].shape
            ranks[match["module"]] = shape[0] if shape else 0
    problem = f"{path} has no {ADAPTER_CONFIG}, and the weights do not show"
    fix = f"the config with --adapter-config. {STATE_DICT_HINT}"
    if not ranks:
        raise ShardmendError(f"{problem} how its adapter was set up.", f"Name {fix}")
    if alpha is None:
        raise ShardmendError(
            f"{problem} LoRA's alpha, which scales the adapter.",
            f"Add --lora-alpha with the value that it was trained with, or name {fix}",
        )
    message = f"There is no {ADAPTER_CONFIG}. Every module is scaled by alpha / rank, with your alpha of {alpha:g}."
    fix = "For rsLoRA or an alpha_pattern, use --adapter-config."
    adapter.findings.append(catalogue.ADJUSTED(message, path, fix=fix))
    usual_rank = Counter(ranks.values()).most_common(1)[0][0]
    saved_modules = {name.partition(MODULE_COPY)[0] for name in adapter.names.values() if MODULE_COPY in name}
    config = {
        "peft_type": "LORA",
        "r": usual_rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": {f"^{re.escape(module)}": rank for module, rank in ranks.items() if rank != usual_rank},
        "modules_to_save": sorted(module.rpartition(PEFT_PREFIX)[2] for module in saved_modules) or None,
    }
    if any(name.endswith(".lora_magnitude_vector") for name in adapter.names):
        config["use_dora"] = True
    if any(name.endswith(".lora_B.bias") for name in adapter.names):
        config["lora_bias"] = True
    return config


def lora_scales(path: str, adapter: Adapter, weights: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the factor of each module's `B @ A`. Refuses a config whose ranks differ from those of the tensors."""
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
