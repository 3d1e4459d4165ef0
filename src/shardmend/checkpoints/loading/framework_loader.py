"""Tests whether the framework's own loader would accept a checkpoint's files as they are.

shardmend reads more than that loader does: JSON with comments, and names with a wrapper's prefix. So these faults
stop a resume or `from_pretrained`, but not `merge`, whose output no longer has them.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from shardmend.checkpoints.containers.torch_file import scan_for_code
from shardmend.checkpoints.formats.part import Folder
from shardmend.checkpoints.formats.suffixes import TORCH_SUFFIXES
from shardmend.checkpoints.loading.auxiliary_files import is_auxiliary_file
from shardmend.checkpoints.loading.auxiliary_reader import (
    NOT_PLAIN_UTF8,
    find_json_fault,
    is_loaded_as_json,
    read_auxiliary_file,
)
from shardmend.checkpoints.loading.locate import CheckpointPaths, list_or_empty, step_order
from shardmend.checkpoints.loading.parts import CheckpointDraft
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, ShardmendError
from shardmend.findings.finding import Finding, Severity, only_errors
from shardmend.findings.formatting import format_names, shorten
from shardmend.frameworks import trainer
from shardmend.models.config_match import match_config
from shardmend.models.names import PEFT_PREFIX, is_adapter_name, peft_saved_name
from shardmend.models.wrappers import training_wrapper_prefix
from shardmend.storage.base import Storage, is_folder
from shardmend.storage.text import as_utf8, read_whole_file

_MAX_QUICK_BYTES = 1 << 20
"""A quick check leaves larger tokenizer files unread."""
_PICKLE_SUFFIXES = (*TORCH_SUFFIXES, ".pkl", ".pickle")
_MAX_PLAIN_PICKLE_BYTES = 4 << 20
_LATEST_FILES = ("latest", "latest_universal")


def add_loader_findings(checkpoint: CheckpointDraft, *, quick: bool) -> None:
    """Add a finding for everything that the framework's loader would refuse or ignore."""
    paths = checkpoint.paths
    if not paths.owns_folder:
        return
    folder = list_or_empty(checkpoint.storage, paths.folder)
    skipped = _large_files(folder) if quick else []
    for name in folder.files():
        if (is_loaded_as_json(name) or is_auxiliary_file(name)) and name not in skipped:
            _check_auxiliary_file(checkpoint, folder.path_of(name))
    for name in _LATEST_FILES:
        if name in folder.entries and name in paths.weights[0].names:
            _check_latest_file(checkpoint, folder.path_of(name))
    if paths.is_export:
        _check_wrapper_prefixes(checkpoint)
        _check_names_against_config(checkpoint)


def are_large_files_loadable(storage: Storage, paths: CheckpointPaths) -> bool:
    """Return whether Transformers can read all the files that a quick check skips."""
    if not paths.owns_folder:
        return True
    folder = list_or_empty(storage, paths.folder)
    return all(_find_loader_fault(storage, folder.path_of(name)) is None for name in _large_files(folder))


def _large_files(folder: Folder) -> list[str]:
    names = filter(is_auxiliary_file, folder.files())
    return [name for name in names if folder.entries[name].size_bytes > _MAX_QUICK_BYTES]


def _find_loader_fault(storage: Storage, path: str) -> tuple[Finding, bytes | None] | None:
    """Return why Transformers cannot read a file, with the corrected content if there is one. None if it can."""
    try:
        data = read_whole_file(storage, path)
        reason = find_json_fault(path, data) if path.endswith(".json") else NOT_PLAIN_UTF8
        corrected = read_auxiliary_file(storage, path) if reason else data
    except DamagedFileError as error:
        return catalogue.BAD_AUXILIARY_FILE(error.finding.message, path), None
    if corrected == data:
        return None
    fix = "Correct that and save the file as plain UTF-8, as `repair` does."
    return catalogue.BAD_AUXILIARY_FILE(f"Transformers cannot read the file: {reason}.", path, fix=fix), corrected


def _check_auxiliary_file(checkpoint: CheckpointDraft, path: str) -> None:
    builder, name = checkpoint.builder, os.path.basename(path)
    if any(finding.file == path for finding in only_errors(builder.findings)):
        return
    fault = _find_loader_fault(checkpoint.storage, path)
    if fault is None:
        return
    finding, corrected = fault
    if corrected is not None:
        builder.corrections[path] = corrected
    builder.findings = [other for other in builder.findings if (other.id, other.file) != (finding.id, path)]
    builder.findings.append(finding)
    if name != trainer.STATE_FILE and (is_auxiliary_file(name) or not checkpoint.paths.is_export):
        builder.auxiliary_files.add(path)


def _check_latest_file(checkpoint: CheckpointDraft, path: str) -> None:
    """Report a byte order mark. DeepSpeed takes it for part of the tag, finds no such tag, and only logs a warning."""
    builder = checkpoint.builder
    if any(finding.file == path and finding.id == catalogue.BAD_LATEST.id for finding in builder.findings):
        return
    try:
        data = read_whole_file(checkpoint.storage, path)
    except DamagedFileError:
        return  # the tag was found through the other file, `latest` or `latest_universal`
    if as_utf8(data) != data:
        message = f"DeepSpeed cannot read the file: {NOT_PLAIN_UTF8}."
        builder.findings.append(catalogue.BAD_LATEST(message, path, fix="Save the file as plain UTF-8."))
        builder.corrections[path] = as_utf8(data)


def scan_unread_pickles(checkpoint: CheckpointDraft) -> Iterator[Finding]:
    """Report pickles that certainly run code, in files that no reader opened. A script may load any file it saved."""
    if not checkpoint.paths.owns_folder:
        return
    already_read = set(checkpoint.builder.files)
    for folder in _folders_of_same_step(checkpoint.storage, checkpoint.paths):
        for path in map(folder.path_of, folder.files()):
            if path.endswith(_PICKLE_SUFFIXES) and path not in already_read:
                with contextlib.suppress(ShardmendError):
                    findings = scan_for_code(checkpoint.storage, path, _MAX_PLAIN_PICKLE_BYTES)
                    yield from (finding for finding in findings if not finding.heuristic)


def _folders_of_same_step(storage: Storage, paths: CheckpointPaths) -> list[Folder]:
    folders = [paths.folder, *(part.path for part in paths.weights + paths.state_parts)]
    if step_order(os.path.basename(paths.folder)):
        folder = list_or_empty(storage, paths.folder)
        folders += [folder.path_of(name) for name in folder.folders() if not step_order(name)]
    elif paths.run_folders and step_order(os.path.basename(paths.run_folders[0])):
        # verl keeps the model in `global_step_8/actor`, and the data loader's state beside that folder.
        folders.append(paths.run_folders[0])
    return [list_or_empty(storage, path) for path in dict.fromkeys(folders) if is_folder(storage, path)]


def _check_wrapper_prefixes(checkpoint: CheckpointDraft) -> None:
    builder, file = checkpoint.builder, checkpoint.paths.weights[0].path
    is_adapter = os.path.basename(file).startswith("adapter_model")
    if not is_adapter and not (checkpoint.config and checkpoint.owns_config):
        return  # such a file is loaded by a script, perhaps into the same wrapper
    if builder.wrapped_names:
        file, example = next(iter(builder.wrapped_names.items()))
    elif is_adapter:
        example = next(filter(_is_ignored_by_peft, builder.weights), "")
    else:
        model = match_config(checkpoint.config or {}, builder.weights)
        prefix = model.wrapper if model else training_wrapper_prefix(builder.weights)
        example = next((name for name in builder.weights if prefix and name.startswith(prefix)), "")
    if example:
        loader = "PEFT" if is_adapter else "from_pretrained"
        message = f"The tensor names have a wrapper's prefix, as in {shorten(example)}, so {loader} does not load them."
        builder.findings.append(catalogue.IGNORED_NAMES(message, file, heuristic=True))


def _is_ignored_by_peft(name: str) -> bool:
    """Return whether PEFT skips a tensor. It expects its prefix once, at the start, and no other adapter's name."""
    if not is_adapter_name(name) or "prompt_embeddings" in name:
        return False
    has_one_prefix = name.startswith(PEFT_PREFIX) and not name.startswith(PEFT_PREFIX * 2)
    return not has_one_prefix or peft_saved_name(name)[1] not in (None, "default")


def _check_names_against_config(checkpoint: CheckpointDraft) -> None:
    """Report the tensors that `from_pretrained` would drop or initialise, because the config's model has others.

    Beside optimizer state this is only a warning. The Trainer resumes into the model that the script has built.
    """
    builder, config = checkpoint.builder, checkpoint.config
    if not config or not checkpoint.owns_config or config.get("quantization_config"):
        return
    model = match_config(config, builder.weights)
    if model is None:
        return
    severity: Severity = "warning" if builder.has_optimizer else "error"
    mismatches = [finding for finding in builder.findings if finding.id == catalogue.SHAPE_MISMATCH.id]
    for finding in mismatches:
        if finding.severity == "warning" and not finding.accepted:
            builder.findings[builder.findings.index(finding)] = replace(finding, severity=severity, heuristic=True)
    if not mismatches and (ignored := model.unexpected):
        message = f"The config's model has no {format_names(ignored)}, so from_pretrained leaves those weights out."
        path = checkpoint.config_path
        builder.findings.append(
            catalogue.SHAPE_MISMATCH(message, path, tensors=ignored, severity=severity, heuristic=True)
        )
