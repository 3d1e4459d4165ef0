"""`--as adapter`: planning the folder that `PeftModel.from_pretrained` loads."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping

from shardmend.checkpoints.export.adapter_config import (
    ADAPTER_CONFIG,
    MODULE_COPY,
    Adapter,
    AdapterOptions,
    find_adapter,
    lora_scales,
)
from shardmend.checkpoints.export.conversion import ExportPlan
from shardmend.checkpoints.export.lora import LoraMerger, without_base_layer
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, reload_checkpoint
from shardmend.checkpoints.recovery.damage import ReadPlan
from shardmend.findings import catalogue
from shardmend.findings.formatting import format_count
from shardmend.models.names import PEFT_PREFIX, is_adapter_name, is_buffer_name
from shardmend.models.ties import is_embedding_name
from shardmend.storage.text import json_bytes
from shardmend.storage.urls import hub_name, is_url

_IN_HUB_CACHE = re.compile(r"(?:^|/)models--([^/]+)/snapshots/[^/]+$")


def plan_adapter(
    checkpoint: LoadedCheckpoint, read_plans: Mapping[str, ReadPlan], options: AdapterOptions, base: BaseModel | None
) -> ExportPlan:
    """Return the plan that writes the adapter, and every other tensor that may differ from the base model's."""
    adapter, path = find_adapter(checkpoint, options), checkpoint.paths.path
    if adapter.config.get("peft_type") == "LORA" and not adapter.config.get("target_parameters"):
        lora_scales(path, adapter, checkpoint.metadata.weights)  # refuses a config with the wrong ranks
    frozen = checkpoint.metadata.training.frozen
    holds_base_weights = bool(frozen) or any(
        name.endswith(".base_layer.weight") and not is_embedding_name(without_base_layer(name))
        for name in adapter.names
    )
    frozen_are_unknown = holds_base_weights and frozen is None
    can_compare = bool(base and base.shapes)
    changed: set[str] = set()
    if frozen_are_unknown and can_compare:
        changed = LoraMerger(checkpoint, read_plans, adapter, base).find_changed_weights()
    names = {}
    for name, stored_name in adapter.names.items():
        if not holds_base_weights or stored_name in changed or _may_differ_from_base(checkpoint, adapter, name, base):
            # Prompt tuning saves its one tensor with no prefix.
            names[name if name == "prompt_embeddings" else PEFT_PREFIX + name] = stored_name
    plan = ExportPlan({"adapter_model": names}, findings=adapter.findings)
    if left_out := len(adapter.names) - len(names):
        amount = format_count(left_out, "tensor")
        if frozen_are_unknown and not can_compare and not _is_all_that_was_trained(checkpoint, names.values()):
            message = f"{amount} would be left out as part of the base model, but some of them may have been trained."
            advice = "Add --base, so that those which differ from it are kept."
            plan.findings.append(catalogue.NOT_INCLUDED(message, path, fix=advice, severity="warning", heuristic=True))
        else:
            message = f"{amount} of the base model are left out, because PEFT loads them from that model."
            fix = None if base else "If you resized the embeddings, add --base, so that they are recognized and kept."
            plan.findings.append(catalogue.ADJUSTED(message, path, fix=fix))
    config = adapter.config | {"inference_mode": True}
    if base and (base_name := _publishable_base_name(base.folder.path)):
        config["base_model_name_or_path"] = base_name
    plan.small_files[ADAPTER_CONFIG] = json_bytes(config)
    return plan


def _publishable_base_name(base_path: str) -> str | None:
    """Return the base model's name on the Hub, or its relative path. An absolute path is private."""
    if cached := _IN_HUB_CACHE.search(base_path):
        return cached[1].replace("--", "/")
    if is_url(base_path):
        return hub_name(base_path)
    return None if os.path.isabs(base_path) else base_path


def _is_all_that_was_trained(checkpoint: LoadedCheckpoint, kept: Collection[str]) -> bool:
    """Return whether the optimizer has no more state than these tensors need, so that no other was trained."""
    metadata = checkpoint.metadata
    if not metadata.training.optimizer_tensors:
        metadata = reload_checkpoint(checkpoint, LoadOptions(optimizer=True, quick=True)).metadata
    trained = [checkpoint.metadata.weights[name] for name in kept if ".base_layer.weight" not in name]
    parameters: set[str] = set()
    elements_by_state_key: Counter[str] = Counter()
    for name, tensor in metadata.training.optimizer_tensors.items():
        parameter, _, state_key = name.rpartition(".")
        if tensor.shape:
            parameters.add(parameter)
            elements_by_state_key[state_key] += tensor.numel
    if not parameters or len(parameters) > len(trained):
        return False
    return max(elements_by_state_key.values()) <= sum(tensor.numel for tensor in trained)


def _may_differ_from_base(checkpoint: LoadedCheckpoint, adapter: Adapter, name: str, base: BaseModel | None) -> bool:
    stored_name, frozen = adapter.names[name], checkpoint.metadata.training.frozen
    tensor = checkpoint.metadata.weights[stored_name]
    is_adapter_tensor = is_adapter_name(name) or name.endswith(".lora_magnitude_vector") or "token_adapter" in name
    if is_adapter_tensor or MODULE_COPY in stored_name:
        return True
    if is_buffer_name(name):
        return ".running_" in name
    is_resized = base is not None and bool(base.shapes) and tensor.shape not in base.shapes.values()
    if is_embedding_name(without_base_layer(name)) and (is_resized or ".base_layer." in name):  # PEFT saves these too
        return True
    if frozen is not None:
        return (tensor.tied_to or stored_name) not in frozen
    bias = adapter.config.get("bias")
    return name.endswith(".bias") and (bias == "all" or (bias == "lora_only" and ".base_layer." in name))
