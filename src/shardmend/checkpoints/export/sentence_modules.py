"""The modules that Sentence Transformers runs after the Transformers model, such as pooling and dense layers.

`modules.json` lists them, each with a name and a folder. A saved model has their weights in those folders. A training
checkpoint has them among its own weights, each under the module's name, as in `2.linear.weight`.
"""

import json
from typing import Any

from shardmend.checkpoints.export.conversion import ExportPlan
from shardmend.checkpoints.export.model import OTHER_TENSORS
from shardmend.checkpoints.formats.model_subfolders import (
    MODULE_LIST,
    MODULE_WITHOUT_FILES,
    MODULES_WITH_WEIGHTS,
    read_module_list,
)
from shardmend.checkpoints.formats.part import Folder, list_folder
from shardmend.checkpoints.loading.auxiliary_files import WEIGHT_FILE, has_tokenizer, read_custom_code, read_group
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.recovery.audit import verify_data
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import shorten
from shardmend.storage.text import json_bytes

_SETTINGS = ("config_sentence_transformers.json", "sentence_bert_config.json")
_CLASSES = ("SentenceTransformer", "SparseEncoder", "CrossEncoder")
_HINT = "To get only the tensors, add --as state-dict."


def add_sentence_modules(
    plan: ExportPlan, checkpoint: LoadedCheckpoint, folders: list[Folder], base: Folder | None
) -> list[Finding]:
    """Add the modules of a Sentence Transformers model to a plan, and return findings. Other models are unchanged."""
    stem = next(iter(plan.keys_by_file_prefix))
    is_live = any(key.startswith("0.") for key in plan.keys_by_file_prefix[stem].values())
    # Without such names, a base model or the run's final model may be a Sentence Transformers one while this is not.
    own = [folder for folder in folders if folder.path not in checkpoint.paths.run_folders]
    candidates = [*folders, base] if is_live else own
    folder = next((folder for folder in candidates if folder and MODULE_LIST in folder.files()), None)
    if folder is None or not (is_live or checkpoint.paths.owns_folder):
        return []
    modules = _read_module_list(folder)
    findings: list[Finding] = []
    files = read_group(folder, [name for name in _SETTINGS if name in folder.files()], findings)
    code = [module["type"].partition(".")[0] for module in modules if module["type"].count(".") == 1]
    files |= read_custom_code([folder], code, findings)
    for module in modules[1:]:
        files |= _add_module(plan, checkpoint, folder, module, findings, may_use_saved_weights=folder in own)
    plan.small_files = files | {MODULE_LIST: json_bytes([modules[0] | {"path": ""}, *modules[1:]])} | plan.small_files
    model_type = json.loads(files.get(_SETTINGS[0], b"{}")).get("model_type")
    plan.library, plan.model_class = "sentence_transformers", model_type if model_type in _CLASSES else _CLASSES[0]
    return findings


def _read_module_list(folder: Folder) -> list[dict[str, Any]]:
    path, modules = folder.path_of(MODULE_LIST), read_module_list(folder)
    if not modules or not all(module["path"].replace("_", "").isalnum() for module in modules[1:]):
        raise ShardmendError(f"{path} is not a valid list of Sentence Transformers modules.", f"Fix that file. {_HINT}")
    return modules


def _add_module(
    plan: ExportPlan,
    checkpoint: LoadedCheckpoint,
    model_folder: Folder,
    module: dict[str, Any],
    findings: list[Finding],
    *,
    may_use_saved_weights: bool,
) -> dict[str, bytes]:
    """Add a module's weights to the plan, and return its other files."""
    name, path = module["path"], model_folder.path_of(module["path"])
    if name not in model_folder.folders():
        if module["type"].endswith(MODULE_WITHOUT_FILES):
            return {}
        raise ShardmendError(f"{path} is missing, although {MODULE_LIST} lists it.", f"Copy that folder again. {_HINT}")
    folder = list_folder(model_folder.storage, path)
    if any(not inner.startswith(".") for inner in folder.folders()):
        raise ShardmendError(f"{path} is a module with modules of its own, which cannot be exported.", _HINT)
    keys = _take_live_weights(plan, f"{module['name']}.")
    has_saved_weights = any(map(WEIGHT_FILE.fullmatch, folder.files()))
    if not keys and has_saved_weights and may_use_saved_weights:
        keys = _add_saved_weights(plan, checkpoint, path)
    if not keys and (has_saved_weights or module["type"].endswith(MODULES_WITH_WEIGHTS)):
        raise ShardmendError(f"{checkpoint.paths.path} has no weights for the module {shorten(name)}.", _HINT)
    if keys:
        plan.keys_by_file_prefix[f"{name}/model"] = keys
    small = [file for file in folder.files() if file.endswith("config.json") or has_tokenizer([file])]
    return read_group(model_folder, [f"{name}/{file}" for file in small if not file.startswith(".")], findings)


def _take_live_weights(plan: ExportPlan, prefix: str) -> dict[str, str]:
    """Remove a module's weights from the tensors that lie outside the Transformers model, and return them."""
    outside = plan.keys_by_file_prefix.get(OTHER_TENSORS, {})
    keys = {name.removeprefix(prefix): outside.pop(name) for name in list(outside) if name.startswith(prefix)}
    if keys and not outside:
        del plan.keys_by_file_prefix[OTHER_TENSORS]
        plan.findings = [
            f for f in plan.findings if not (f.id == catalogue.ADJUSTED.id and {*keys.values()} & {*f.tensors})
        ]
    return keys


def _add_saved_weights(plan: ExportPlan, checkpoint: LoadedCheckpoint, path: str) -> dict[str, str]:
    """Verify the weights in a module's folder, add them to the plan's tensors, and return their keys by name."""
    module = load_checkpoint(checkpoint.storage, path, LoadOptions(accept=checkpoint.damage.accepted))
    verify_data(module.storage, module.metadata, module.damage)
    for error in only_errors([*module.metadata.findings, *module.damage.findings]):
        message = f"The weights of a module are damaged. {error.file}: {error.message}"
        raise ShardmendError(message, f"Use another checkpoint. {_HINT}", findings=[error], exit_code=3)
    keys = {name: f"{name} of {path}" for name in module.metadata.weights}
    plan.extra_tensors |= {
        keys[name]: tensor._replace(tied_to=None) for name, tensor in module.metadata.weights.items()
    }
    return keys
