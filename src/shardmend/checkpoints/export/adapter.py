"""`--as adapter`: planning the folder that `PeftModel.from_pretrained` loads."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping

from shardmend.checkpoints.export.adapter_base import AdaptedModel
from shardmend.checkpoints.export.adapter_checks import (
    base_model_name,
    find_other_base,
    find_unread_weights,
    find_unsaved_weights,
)
from shardmend.checkpoints.export.adapter_config import (
    ADAPTER_CONFIG,
    MODULE_COPY,
    Adapter,
    AdapterOptions,
    find_adapter,
    lora_scales,
)
from shardmend.checkpoints.export.conversion import ExportPlan
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, reload_checkpoint
from shardmend.checkpoints.recovery.damage import ReadPlan
from shardmend.findings import catalogue
from shardmend.findings.formatting import format_count
from shardmend.frameworks import peft
from shardmend.models.names import is_adapter_name, is_buffer_name
from shardmend.models.ties import is_embedding_name
from shardmend.storage.text import json_bytes
from shardmend.storage.urls import is_url

_WITH_OTHER_SHAPES = ("target_parameters", "use_bdlora")
"""With these settings of LoRA, the shapes of the factors do not show the rank."""


def plan_adapter(
    checkpoint: LoadedCheckpoint, read_plans: Mapping[str, ReadPlan], options: AdapterOptions, base: BaseModel | None
) -> ExportPlan:
    """Return the plan that writes the adapter, and every other tensor that may differ from the base model's."""
    adapter, path = find_adapter(checkpoint, options), checkpoint.paths.path
    if adapter.config.get("peft_type") == "LORA" and not any(map(adapter.config.get, _WITH_OTHER_SHAPES)):
        lora_scales(path, adapter, checkpoint.metadata.weights)  # refuses a config with the wrong ranks
    frozen = checkpoint.metadata.training.frozen
    holds_base_weights = bool(frozen) or adapter.holds_base_weights
    model = None
    if base and base.shapes and not (base.config or {}).get("quantization_config"):
        model = AdaptedModel(checkpoint, read_plans, adapter, base)
        model.add_tied_names()
    own = _without_duplicates(checkpoint, adapter)
    kept = [name for name in own if not holds_base_weights or _may_differ_from_base(checkpoint, adapter, name, model)]
    names = {adapter.prefix + name: own[name] for name in kept} | adapter.model_wide
    plan = ExportPlan({"adapter_model": names}, findings=adapter.findings)
    if left_out := len(own) - len(kept):
        amount = format_count(left_out, "tensor")
        if frozen is None and not model and not _is_all_that_was_trained(checkpoint, names.values()):
            message = f"{amount} would be left out as part of the base model, but some of them may have been trained."
            advice = "Add --base, so that those which differ from it are kept."
            plan.findings.append(catalogue.NOT_INCLUDED(message, path, fix=advice, severity="warning", heuristic=True))
        else:
            message = f"{amount} of the base model are left out, because PEFT loads them from that model."
            fix = None if base else "If you resized the embeddings, add --base, so that they are recognized and kept."
            plan.findings.append(catalogue.ADJUSTED(message, path, fix=fix))
    plan.findings += find_other_base(adapter, base, path)
    plan.findings += find_unsaved_weights(checkpoint, adapter._replace(names={name: own[name] for name in kept}), model)
    plan.findings += find_unread_weights(checkpoint)
    config = adapter.config | {"inference_mode": True}
    if base and (name := base_model_name(base.folder.path)) and not (os.path.isabs(name) or is_url(name)):
        config["base_model_name_or_path"] = name  # an absolute path or a bucket would be private
    plan.small_files[ADAPTER_CONFIG] = json_bytes(config)
    return plan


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


def _without_duplicates(checkpoint: LoadedCheckpoint, adapter: Adapter) -> dict[str, str]:
    """Return the adapter's names, less those that a layer has for a shared tensor which PEFT saves only once."""
    shared = set(map(peft.adapter_attribute, adapter.model_wide)) - {None}
    weights = checkpoint.metadata.weights
    return {
        name: key
        for name, key in adapter.names.items()
        if peft.adapter_attribute(name) not in shared
        and not (name.endswith("token_adapter.trainable_tokens_delta") and weights[key].tied_to)
    }


def _may_differ_from_base(
    checkpoint: LoadedCheckpoint, adapter: Adapter, name: str, model: AdaptedModel | None
) -> bool:
    stored_name, frozen = adapter.names[name], checkpoint.metadata.training.frozen
    tensor, base_name = checkpoint.metadata.weights[stored_name], adapter.base_name(name)
    if is_adapter_name(name) or MODULE_COPY in stored_name:
        return True
    if is_buffer_name(name):
        return ".running_" in name
    if is_embedding_name(base_name) and ".base_layer." in name and (not model or _is_saved_by_peft(adapter, base_name)):
        return True
    bias = str(adapter.config.get("bias"))
    if name.endswith(".bias") and (bias == "all" or (bias.endswith("_only") and ".base_layer." in name)):
        return True
    is_frozen = frozen is not None and (tensor.tied_to or stored_name) in frozen
    if model is None:
        return frozen is not None and not is_frozen
    if frozen is None:
        return model.read_plans[stored_name].label == "lost" or model.compare(base_name, stored_name) != "same"
    # A frozen tensor differs if it was resized, or if it belongs to a head that the base model does not have.
    original = model.find(base_name)
    is_new_or_resized = original is None or original.shape != tensor.shape
    return not is_frozen or (is_new_or_resized and tensor.dtype.castable and not model.has_layers_of(base_name))


def _is_saved_by_peft(adapter: Adapter, embedding: str) -> bool:
    """Return whether PEFT saves an adapted embedding's frozen weight. It does so only for its two usual names."""
    config = adapter.config
    if config["peft_type"] == "TRAINABLE_TOKENS" or config.get("trainable_token_indices"):
        return False
    targets = config.get("target_modules")
    if not isinstance(targets, list):
        targets = [name.split(".")[-3] for name in adapter.names if name.endswith(".base_layer.weight")]
    # An encoder and a decoder have their own names for the shared embedding, and PEFT does not save those.
    is_alias = re.search(r"(en|de)coder\.embed_tokens", embedding) and any("shared." in name for name in adapter.names)
    return not is_alias and ("embed_tokens" in targets or "lm_head" in targets)
