"""`--as adapter`: the folder that `PeftModel.from_pretrained` takes."""

import os
import re
from collections import Counter
from collections.abc import Collection

from shardmend.checkpoints.export.adapter_config import NAME, PREFIX, Adapter, AdapterOptions, find_adapter
from shardmend.checkpoints.export.lora import changed_from_base
from shardmend.checkpoints.export.lora_scale import scales_of
from shardmend.checkpoints.export.model import Export
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, reload_checkpoint
from shardmend.checkpoints.recovery.damage import ReadPlan
from shardmend.findings import catalogue
from shardmend.findings.formatting import format_count
from shardmend.models.names import is_adapter_name, is_buffer_name
from shardmend.models.ties import is_embedding_name
from shardmend.storage.text import json_bytes
from shardmend.storage.urls import hub_name, is_url

_IN_HUB_CACHE = re.compile(r"(?:^|/)models--([^/]+)/snapshots/[^/]+$")


def as_adapter(
    checkpoint: LoadedCheckpoint, read_plans: dict[str, ReadPlan], options: AdapterOptions, base: BaseModel | None
) -> Export:
    adapter, path = find_adapter(checkpoint, options), checkpoint.paths.path
    if adapter.config.get("peft_type") == "LORA" and not adapter.config.get("target_parameters"):
        scales_of(path, adapter, checkpoint.metadata.weights)  # refuses a config of other ranks
    has_base = bool(checkpoint.metadata.training.frozen) or any(
        name.endswith(".base_layer.weight") and not is_embedding_name(_plain(name)) for name in adapter.names
    )
    is_in_doubt = has_base and checkpoint.metadata.training.frozen is None
    changed = (
        changed_from_base(checkpoint, read_plans, adapter, base) if is_in_doubt and base and base.shapes else set()
    )
    kept = [
        n
        for n, own in adapter.names.items()
        if not has_base or own in changed or _may_differ(checkpoint, adapter, n, base)
    ]
    # Prompt tuning saves its one tensor with no prefix.
    names = {PREFIX * (name != "prompt_embeddings") + name: adapter.names[name] for name in kept}
    export = Export({"adapter_model": names}, findings=adapter.findings)
    left = len(adapter.names) - len(kept)
    if left and is_in_doubt and not (base and base.shapes) and not _is_all_that_was_trained(checkpoint, names.values()):
        message = (
            f"{format_count(left, 'tensor')} would be left out as the base model's, and the files do not rule out that "
            "some of them were trained."
        )
        advice = "Add --base: those that differ from it are then kept."
        export.findings.append(catalogue.NOT_INCLUDED(message, path, fix=advice, severity="warning", heuristic=True))
    elif left:
        message = f"{format_count(left, 'tensor')} of the base model are left out: PEFT takes them from there."
        fix = None if base else "If you resized the embeddings, add --base, which shows that, and they are kept."
        export.findings.append(catalogue.ADJUSTED(message, path, fix=fix))
    config = adapter.config | {"inference_mode": True}
    if base and (public_name := _public_name(base.folder.path)):
        config["base_model_name_or_path"] = public_name
    export.files[NAME] = json_bytes(config)
    return export


def _public_name(base_path: str) -> str | None:
    """Return the base model's name on the Hub, or its relative path. An absolute path is private."""
    if cached := _IN_HUB_CACHE.search(base_path):
        return cached[1].replace("--", "/")
    if is_url(base_path):
        return hub_name(base_path)
    return None if os.path.isabs(base_path) else base_path


def _is_all_that_was_trained(checkpoint: LoadedCheckpoint, kept: Collection[str]) -> bool:
    """Return whether the optimizer shows that nothing else was trained: it has no state beyond these tensors'."""
    metadata = checkpoint.metadata
    if not metadata.training.optimizer_tensors:
        metadata = reload_checkpoint(checkpoint, LoadOptions(optimizer=True, quick=True)).metadata
    trained = [checkpoint.metadata.weights[name] for name in kept if ".base_layer.weight" not in name]
    parameters: set[str] = set()
    elements_by_kind: Counter[str] = Counter()
    for name, tensor in metadata.training.optimizer_tensors.items():
        parameter, _, kind = name.rpartition(".")
        if tensor.shape:
            parameters.add(parameter)
            elements_by_kind[kind] += tensor.numel
    if not parameters or len(parameters) > len(trained):
        return False
    return max(elements_by_kind.values()) <= sum(tensor.numel for tensor in trained)


def _plain(name: str) -> str:
    return name.replace(".base_layer.", ".")


def _may_differ(checkpoint: LoadedCheckpoint, adapter: Adapter, name: str, base: BaseModel | None) -> bool:
    """From the base model's tensor, in a checkpoint that holds the frozen ones too."""
    own, frozen = adapter.names[name], checkpoint.metadata.training.frozen
    tensor = checkpoint.metadata.weights[own]
    if (
        is_adapter_name(name)
        or name.endswith(".lora_magnitude_vector")
        or name in adapter.replacing
        or "token_adapter" in name
    ):
        return True
    if is_buffer_name(name):
        return ".running_" in name
    is_resized = base is not None and bool(base.shapes) and tensor.shape not in base.shapes.values()
    if is_embedding_name(_plain(name)) and (is_resized or ".base_layer." in name):  # as PEFT saves them
        return True
    if frozen is not None:
        return (tensor.tied_to or own) not in frozen
    bias = adapter.config.get("bias")
    return name.endswith(".bias") and (bias == "all" or (bias == "lora_only" and ".base_layer." in name))
