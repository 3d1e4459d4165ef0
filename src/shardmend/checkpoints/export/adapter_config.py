"""A PEFT adapter among a checkpoint's weights: its tensors under their saved names, and its config."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from shardmend.checkpoints.export.config_matching import AS_STATE_DICT
from shardmend.checkpoints.loading.auxiliary_files import side_folders
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.models.names import PEFT_PREFIX, is_adapter_name, is_buffer_name, peft_saved_name
from shardmend.storage.base import join
from shardmend.storage.text import read_json, read_option_json
from shardmend.tensors.tensor import Tensor

NAME = "adapter_config.json"
PREFIX = PEFT_PREFIX
_ROOT = re.compile(rf"(.*?({re.escape(PREFIX)})+)?", re.DOTALL)
"""What stands before the base model's own names. A model that was wrapped twice has PEFT's prefix twice."""
FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?", re.DOTALL)
"""A saved name: the module, whether it is an embedding, and which of the two factors."""
_SAVED_KINDS = re.compile(
    r"(.+\.(?:lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)|ia3_l))(\.weight|\.bias)?", re.DOTALL
)


class AdapterOptions(NamedTuple):
    config_path: str | None = None
    alpha: float | None = None


class Adapter(NamedTuple):
    names: dict[str, str]
    """The checkpoint's name for each tensor, by the name that PEFT would save, less its prefix. The frozen too."""
    replacing: set[str]
    """Those that the names show to be of `modules_to_save`."""
    config: dict[str, Any]
    findings: list[Finding]


def _config_paths(checkpoint: LoadedCheckpoint) -> list[str]:
    folders = side_folders(checkpoint.storage, checkpoint.paths)
    paths = [
        join(folder, name) for folder in folders for name in (NAME, f"lora_adapter/{NAME}")
    ]  # the second is verl's
    return [path for path in paths if checkpoint.storage.stat(path)]


def has_adapter_config(checkpoint: LoadedCheckpoint) -> bool:
    return bool(_config_paths(checkpoint))


def adapter_config_of(checkpoint: LoadedCheckpoint) -> dict[str, Any] | None:
    return next((read_json(checkpoint.storage, path) for path in _config_paths(checkpoint)), None)


def listed(config: Mapping[str, Any] | None, key: str) -> list[str]:
    value = (config or {}).get(key)
    return [str(item) for item in value] if isinstance(value, list) else []


def live_names(names: Collection[str], config: Mapping[str, Any] | None) -> dict[str, str]:
    """What the live model calls the tensors of a saved adapter. Names that are live already stay."""
    live = {name: name for name in names}
    if not any(map(is_adapter_name, names)) or any(peft_saved_name(name)[1] for name in names):
        return live
    for name in names:
        ends = (
            name.find(f".{module}.") + len(module) + 1
            for module in listed(config, "modules_to_save")
            if f".{module}." in name
        )
        if match := _SAVED_KINDS.fullmatch(name):
            live[name] = f"{match[1]}.default{match[2] or '.weight' * match[1].endswith('vector')}"
        elif end := next(ends, 0):
            live[name] = f"{name[:end]}.modules_to_save.default{name[end:]}"
    return live


def find_adapter(checkpoint: LoadedCheckpoint, options: AdapterOptions) -> Adapter:
    path, weights = checkpoint.paths.path, checkpoint.metadata.weights
    if not any(map(is_adapter_name, weights)):
        raise ShardmendError(f"{path} holds no PEFT adapter.", "For its model, leave out --as.")
    saved = {name: peft_saved_name(name) for name in weights if ".original_module." not in name}
    frozen = checkpoint.metadata.training.frozen or frozenset()
    trained = {adapter for name, (_, adapter) in saved.items() if adapter and name not in frozen}
    own, findings = _chosen(path, {adapter for _, adapter in saved.values() if adapter}, trained)
    # A wrapper's attribute may stand before PEFT's prefix, and Transformers' own `add_adapter` uses none.
    roots = {match[0] for match in map(_ROOT.match, filter(is_adapter_name, weights)) if match}
    if len(roots) > 1:
        raise ShardmendError(
            f"{path} holds adapters of several models, under {format_names(sorted(roots))}.", "Choose one with --key."
        )
    root = roots.pop()
    names = {
        short.removeprefix(root).replace(".modules_to_save.", "."): name
        for name, (short, adapter) in saved.items()
        if adapter in (None, own) and name.startswith(root)
    }
    if outside := [name for name in saved if not name.startswith(root) and _may_be_trained(name, checkpoint)]:
        message = f"{format_names(outside)} lie outside the PEFT model, and are left out."
        findings.append(catalogue.NOT_INCLUDED(message, path, fix=AS_STATE_DICT, severity="warning", heuristic=True))
    replacing = {short for short, name in names.items() if ".modules_to_save." in name}
    adapter = Adapter(names, replacing, {}, findings)
    given = options.config_path
    stated = read_option_json(checkpoint.storage, given, "--adapter-config") if given else adapter_config_of(checkpoint)
    if stated is not None and "peft_type" not in stated:
        raise ShardmendError(f"{given or NAME} is no PEFT config: it has no peft_type.")
    if stated is not None and options.alpha not in (None, stated.get("lora_alpha")):
        raise ShardmendError(
            f"--lora-alpha is {options.alpha:g}, and the adapter's config says otherwise.",
            "Leave it out, or name the right config with --adapter-config.",
        )
    adapter.config.update(stated or _inferred(path, adapter, weights, options.alpha))
    return adapter


def _may_be_trained(name: str, checkpoint: LoadedCheckpoint) -> bool:
    tensor = checkpoint.metadata.weights[name]
    is_buffer = tensor.role == "buffer" or is_buffer_name(name) or not tensor.dtype.castable
    return not is_buffer and name not in (checkpoint.metadata.training.frozen or ())


def _chosen(path: str, adapters: set[str], trained: set[str]) -> tuple[str | None, list[Finding]]:
    if len(adapters) < 2:
        return next(iter(adapters), None), []
    if "default" not in adapters:
        raise ShardmendError(
            f"{path} holds several adapters, and none is the default: {format_names(sorted(adapters))}.", AS_STATE_DICT
        )
    message = f"The default adapter is taken, and {format_names(sorted(adapters - {'default'}))} left out."
    # TRL keeps a frozen copy of the adapter as its reference model.
    may_be_trained = bool(trained - {"default", "ref", "reference"})
    finding = catalogue.NOT_INCLUDED(message, path, fix=AS_STATE_DICT, severity="warning", heuristic=may_be_trained)
    return "default", [finding]


def _inferred(path: str, adapter: Adapter, weights: Mapping[str, Tensor], alpha: float | None) -> dict[str, Any]:
    """The names and shapes give all of a plain LoRA's config but its scale."""
    firsts = [match for match in map(FACTOR.fullmatch, adapter.names) if match and match[3] == "A"]
    ranks = {match[1]: (weights[adapter.names[match[0]]].shape or (0,))[0] for match in firsts}
    if not ranks or alpha is None:
        what = "LoRA's alpha, which scales the adapter" if ranks else "how its adapter was set up"
        raise ShardmendError(
            f"{path} has no {NAME}, and the weights cannot tell {what}.",
            f"{'Add --lora-alpha with the value that it was trained with, or name' if ranks else 'Name'} the config "
            f"with --adapter-config. {AS_STATE_DICT}",
        )
    rank = Counter(ranks.values()).most_common(1)[0][0]
    replaced = {name.partition(".modules_to_save.")[0] for name in map(adapter.names.__getitem__, adapter.replacing)}
    message = (
        f"There is no {NAME}. The scale is taken as alpha / rank in every module, with the alpha of {alpha:g} that "
        "you gave."
    )
    adapter.findings.append(
        catalogue.ADJUSTED(message, path, fix="For rsLoRA or an alpha_pattern, use --adapter-config.")
    )
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": {f"^{re.escape(module)}": own for module, own in ranks.items() if own != rank},
        "modules_to_save": sorted(module.rpartition(PREFIX)[2] for module in replaced) or None,
        **({"use_dora": True} if any(name.endswith(".lora_magnitude_vector") for name in adapter.names) else {}),
        **({"lora_bias": True} if any(name.endswith(".lora_B.bias") for name in adapter.names) else {}),
    }
