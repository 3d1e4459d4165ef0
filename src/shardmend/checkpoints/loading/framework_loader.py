"""Whether the framework's own loader would take a checkpoint's files as they are.

shardmend reads more than that loader does: JSON with comments, and names with a wrapper's prefix. So these faults
stop a resume or `from_pretrained`, but not `merge`, whose output no longer has them.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from shardmend.checkpoints.containers.torch_file import scan_for_code
from shardmend.checkpoints.formats.part import Folder
from shardmend.checkpoints.loading import auxiliary_files
from shardmend.checkpoints.loading.assemble import AssembledCheckpoint
from shardmend.checkpoints.loading.locate import readable_folder, step_order
from shardmend.checkpoints.loading.side_files import is_loaded_as_json, json_fault, read_side_file
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, ShardmendError
from shardmend.findings.finding import Finding, Severity, only_errors
from shardmend.findings.formatting import format_names, shorten
from shardmend.models.fit import match_config, unloaded_names
from shardmend.models.names import PEFT_PREFIX, is_adapter_name, peft_saved_name
from shardmend.models.wrappers import training_wrapper
from shardmend.storage.base import is_folder
from shardmend.storage.text import as_utf8, read_small

_QUICK_BYTES = 1 << 20
"""A quick check leaves larger tokenizer files unread."""
_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle")
_MOST_PLAIN_PICKLE_BYTES = 4 << 20
_TAG_FILES = ("latest", "latest_universal")


def add_loader_findings(source: AssembledCheckpoint, *, quick: bool) -> None:
    """Add to the description what the framework's loader would refuse, ignore or run."""
    if not _is_folder_of_its_own(source):
        return
    home = readable_folder(source.storage, source.paths.home)
    for name in home.files():
        is_large = auxiliary_files.is_auxiliary_file(name) and home.entries[name].size_bytes > _QUICK_BYTES
        if (is_loaded_as_json(name) or auxiliary_files.is_auxiliary_file(name)) and not (quick and is_large):
            _judge_side_file(source, home.path_of(name))
    for name in _TAG_FILES:
        if name in home.entries and name in source.paths.weights[0].names:
            _judge_tag_file(source, home.path_of(name))
    if source.paths.is_export:
        source.metadata.findings += _ignored_names(source)
        _judge_unmatched_names(source)


def _is_folder_of_its_own(source: AssembledCheckpoint) -> bool:
    """Nothing says that the files around a lone file of weights belong to it."""
    return bool(source.paths.weights) and source.paths.weights[0].kind != "loose"


def _judge_side_file(source: AssembledCheckpoint, path: str) -> None:
    metadata, name = source.metadata, os.path.basename(path)
    if any(found.file == path for found in only_errors(metadata.findings)):
        return
    try:
        data = read_small(source.storage, path)
        reason = json_fault(path, data) if name.endswith(".json") else None
        if name.endswith(".json") and reason is None:
            return
        readable = read_side_file(source.storage, path)
    except DamagedFileError as fault:
        finding = catalogue.BAD_SIDE_FILE(fault.finding.message, path)
    else:
        if readable == data:
            return
        message = f"Transformers cannot read it: {reason or 'it starts with a byte order mark, or is in UTF-16'}."
        fix = "Correct that and save it as plain UTF-8, as `repair` does."
        finding = catalogue.BAD_SIDE_FILE(message, path, fix=fix)
        metadata.corrections[path] = readable
    metadata.findings = [found for found in metadata.findings if (found.id, found.file) != (finding.id, path)]
    metadata.findings.append(finding)
    if name != "trainer_state.json" and (auxiliary_files.is_auxiliary_file(name) or not source.paths.is_export):
        metadata.auxiliary_files.add(path)


def _judge_tag_file(source: AssembledCheckpoint, path: str) -> None:
    """DeepSpeed takes a byte order mark for a part of the tag's name, finds no such tag, and only logs a warning."""
    metadata = source.metadata
    if any(found.file == path for found in metadata.findings if found.id == catalogue.BAD_LATEST.id):
        return
    try:
        data = read_small(source.storage, path)
    except DamagedFileError:
        return  # the other of the two files names the tag
    if as_utf8(data) != data:
        message = "DeepSpeed cannot read it: it starts with a byte order mark, or is in UTF-16."
        metadata.findings.append(catalogue.BAD_LATEST(message, path, fix="Save it as plain UTF-8."))
        metadata.corrections[path] = as_utf8(data)


def code_in_other_pickles(source: AssembledCheckpoint) -> Iterator[Finding]:
    """Yield the certain findings of code in the files that no reader took. A script may load any file that it saved."""
    if not _is_folder_of_its_own(source):
        return
    already_read = set(source.metadata.files)
    for folder in _own_folders(source):
        for path in map(folder.path_of, folder.files()):
            if path.endswith(_PICKLE_SUFFIXES) and path not in already_read:
                with contextlib.suppress(ShardmendError):
                    found = scan_for_code(source.storage, path, _MOST_PLAIN_PICKLE_BYTES)
                    yield from (finding for finding in found if not finding.heuristic)


def _own_folders(source: AssembledCheckpoint) -> list[Folder]:
    """Return the folders of the checkpoint's parts, and the others that belong to the same step."""
    storage, paths = source.storage, source.paths
    folders = [paths.home, *(part.path for part in paths.weights + paths.support)]
    if step_order(os.path.basename(paths.home)):
        home = readable_folder(storage, paths.home)
        folders += [home.path_of(name) for name in home.folders() if not step_order(name)]
    elif paths.outer and step_order(os.path.basename(paths.outer[0])):
        # verl keeps the model in `global_step_8/actor`, and the data loader's state beside that folder.
        folders.append(paths.outer[0])
    return [readable_folder(storage, path) for path in dict.fromkeys(folders) if is_folder(storage, path)]


def _ignored_names(source: AssembledCheckpoint) -> Iterator[Finding]:
    metadata, export = source.metadata, source.paths.weights[0]
    is_adapter = os.path.basename(export.path).startswith("adapter_model")
    if not is_adapter and not (source.config and source.owns_config):
        return  # such a file is loaded by a script, perhaps into the same wrapper
    if metadata.wrapped_names:
        file, example = next(iter(metadata.wrapped_names.items()))
    elif is_adapter:
        file, example = export.path, next(filter(_is_ignored_by_peft, metadata.weights), "")
    else:
        model = match_config(source.config or {}, metadata.weights)
        wrapper = model.wrapper if model else training_wrapper(metadata.weights)
        file, example = export.path, next((name for name in metadata.weights if name.startswith(wrapper)), "")
        if not wrapper:
            return
    if example:
        loader = "PEFT" if is_adapter else "from_pretrained"
        message = f"Its tensors have a wrapper's names, such as {shorten(example)}, which {loader} does not load."
        yield catalogue.IGNORED_NAMES(message, file, heuristic=True)


def _is_ignored_by_peft(name: str) -> bool:
    """PEFT expects its prefix exactly once, at the start, and no other adapter's name."""
    if not is_adapter_name(name) or "prompt_embeddings" in name:
        return False
    has_own_prefix = name.startswith(PEFT_PREFIX) and not name.startswith(PEFT_PREFIX * 2)
    return not has_own_prefix or peft_saved_name(name)[1] not in (None, "default")


def _judge_unmatched_names(source: AssembledCheckpoint) -> None:
    """Report the tensors that `from_pretrained` would drop or initialise, because the config's model has others.

    Beside optimizer state this is only a warning. The Trainer resumes into the model that the script has built.
    """
    metadata, config = source.metadata, source.config
    model = match_config(config, metadata.weights) if config and source.owns_config else None
    if config is None or model is None or config.get("quantization_config"):
        return
    severity: Severity = "warning" if metadata.has_optimizer else "error"
    mismatches = [found for found in metadata.findings if found.id == catalogue.SHAPE_MISMATCH.id]
    for finding in mismatches:
        if finding.severity == "warning" and not finding.accepted:
            index = metadata.findings.index(finding)
            metadata.findings[index] = replace(finding, severity=severity, heuristic=True)
    if not mismatches and (unloaded := unloaded_names(model)):
        message = f"Its model has no {format_names(unloaded)}, so from_pretrained leaves those weights out."
        metadata.findings.append(
            catalogue.SHAPE_MISMATCH(message, source.config_path, tensors=unloaded, severity=severity, heuristic=True)
        )
