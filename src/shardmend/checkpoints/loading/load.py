"""From a path to a description and its known damage: find the checkpoint, apply its seal, and assemble it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmend.checkpoints.formats import manifest, seal_folder
from shardmend.checkpoints.formats.part import ReadOptions
from shardmend.checkpoints.loading.assemble import AssembledCheckpoint, assemble
from shardmend.checkpoints.loading.framework_loader import add_loader_findings, code_in_other_pickles
from shardmend.checkpoints.loading.locate import CheckpointPaths, locate_checkpoint, readable_folder
from shardmend.checkpoints.loading.neighbours import neighbouring_parts, signs_of_an_unfinished_save
from shardmend.checkpoints.loading.prefetch import prefetch_metadata
from shardmend.checkpoints.metadata import CheckpointMetadata
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.recovery.records import arrays_of
from shardmend.checkpoints.recovery.seal_format import Seal, read_seal
from shardmend.checkpoints.recovery.seal_verification import SealVerification
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings import catalogue
from shardmend.findings.acceptance import apply_accepted
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_command
from shardmend.models.families import Config
from shardmend.storage.base import Storage, is_folder, is_within, join
from shardmend.storage.overlay import Overlay, file_from_bytes
from shardmend.storage.text import read_json
from shardmend.storage.urls import is_url
from shardmend.tensors.chunks import ChecksumRange, Shape

_ACCEPTED_EACH_TIME = frozenset({catalogue.PICKLED_CODE.id, catalogue.BAD_SIDE_FILE.id, catalogue.NOT_INCLUDED.id})


class LoadOptions(NamedTuple):
    """How closely to look at a checkpoint."""

    optimizer: bool = False
    """Whether all that a resume needs counts, or only the weights."""
    quick: bool = False
    """Whether a seal is held against the files' sizes only."""
    use_seal: bool = True
    key: str | None = None
    base_shapes: Mapping[str, Shape] | None = None
    progress: Progress | None = None
    include_optimizer_state: bool = False
    """Whether the optimizer is to be written elsewhere. It needs `optimizer`."""
    framework_loader: bool = False
    """Whether it counts as damage if the framework's own loader would refuse or ignore a file."""
    accept: frozenset[str] = frozenset()
    """The ids of the heuristic findings that do not count."""


@dataclass(frozen=True)
class LoadedCheckpoint:
    """One checkpoint as a command sees it. Only `damage` changes: it grows as the data is read."""

    storage: Storage
    """It shows the files as a seal has restored them."""
    paths: CheckpointPaths
    metadata: CheckpointMetadata
    config: Config | None
    config_path: str | None
    owns_config: bool
    """False for a config from a folder around the checkpoint, which may be another model's."""
    damage: Damage
    seal_check: SealVerification | None


def _freeze(source: AssembledCheckpoint, damage: Damage, seal_check: SealVerification | None) -> LoadedCheckpoint:
    storage, paths, builder, config, config_path, owns_config = source
    return LoadedCheckpoint(storage, paths, builder.build(), config, config_path, owns_config, damage, seal_check)


def reload_checkpoint(checkpoint: LoadedCheckpoint, load_options: LoadOptions) -> LoadedCheckpoint:
    """Read the metadata at the checkpoint's paths with other options. Its seal is not verified again."""
    source = _read_metadata(checkpoint.storage, checkpoint.paths, load_options)
    return _freeze(source, checkpoint.damage, checkpoint.seal_check)


def _read_metadata(storage: Storage, paths: CheckpointPaths, load_options: LoadOptions) -> AssembledCheckpoint:
    request = ReadOptions(
        load_options.optimizer,
        load_options.key is not None,
        lambda: neighbouring_parts(storage, paths),
        load_options.include_optimizer_state and load_options.optimizer,
    )
    prefetch_metadata(storage, paths, optimizer=load_options.optimizer)
    source = assemble(storage, paths, request, load_options.key, load_options.base_shapes or {})
    source.metadata.findings += _unreadable_manifest(storage, paths)
    if load_options.optimizer:
        source.metadata.findings += signs_of_an_unfinished_save(storage, paths)
        source.metadata.findings += code_in_other_pickles(source)
    if load_options.framework_loader:
        add_loader_findings(source, quick=load_options.quick)
    metadata, accepted = source.metadata, _accepted_ids(source.metadata.findings, load_options)
    metadata.findings = [apply_accepted(finding, accepted) for finding in metadata.findings]
    if catalogue.MIXED_STEPS.id in accepted:
        metadata.stale_files = set()
    return source


def _unreadable_manifest(storage: Storage, paths: CheckpointPaths) -> list[Finding]:
    """Warn if the record of an earlier repair is damaged, since the weights then look better than they may be."""
    if manifest.NAME not in readable_folder(storage, paths.home).entries:
        return []
    path = join(paths.home, manifest.NAME)
    try:
        read_json(storage, path)
    except DamagedFileError as fault:
        message = (
            f"{fault.finding.message} So it is unknown whether a repair filled in, reduced or left out any weight."
        )
        return [catalogue.UNCHECKED(message, path, fix="Copy the file again.", severity="warning")]
    return []


def _accepted_ids(findings: Iterable[Finding], load_options: LoadOptions) -> frozenset[str]:
    """Return the ids that are accepted now, and those about the weights that were when these were written."""
    recorded = {finding.id for finding in findings if finding.accepted}
    return load_options.accept | (recorded - _ACCEPTED_EACH_TIME)


def _with_accepted_of(seal: Seal, load_options: LoadOptions) -> LoadOptions:
    """Also accept what was accepted about the weights when they were sealed."""
    return load_options._replace(accept=load_options.accept | (frozenset(seal.accepted) - _ACCEPTED_EACH_TIME))


def load_checkpoint(
    storage: Storage, path: str, load_options: LoadOptions, damage: Damage | None = None
) -> LoadedCheckpoint:
    """Read a checkpoint's metadata. `damage` is that of another checkpoint, for which this one is read."""
    checkpoint = _examine(storage, path, load_options, damage or Damage())
    if damage is None:
        if checkpoint.seal_check:
            load_options = _with_accepted_of(checkpoint.seal_check.seal, load_options)
        checkpoint.damage.accepted = _accepted_ids(checkpoint.metadata.findings, load_options)
    for file in checkpoint.metadata.files.stale:
        checkpoint.damage.mark_corrupt(file)
    return checkpoint


def _examine(storage: Storage, path: str, load_options: LoadOptions, damage: Damage) -> LoadedCheckpoint:
    paths = None
    # A seal may give back the very file that was named.
    folders = [*_seal_beside(storage, path), join(storage.parent(path), seal_folder.NAME)]
    storage.expect_paths([path, *folders])
    entry, folders = storage.stat(path), [folder for folder in folders if is_folder(storage, folder)]
    if entry or not folders:
        paths = locate_checkpoint(storage, path)
        folders = _seal_folders(storage, paths)
    for folder in folders if load_options.use_seal else ():
        seal = read_seal(storage, folder)
        if seal is None:
            damage.findings.append(
                catalogue.BAD_SEAL("No copy of the seal's list is intact, so it was not used.", folder)
            )
        elif level := (_sealed_level(storage, paths, folder, seal) if paths else path):
            seal_check = SealVerification(
                storage, folder, seal, hashed=not load_options.quick, progress=load_options.progress
            )
            if paths and (fresh := _saved_over(storage, paths, seal_check, load_options)):
                message = "The checkpoint was saved again after it was sealed, so the seal was not used."
                fix = f"Seal it again: {format_command('seal', paths.path, options=['--overwrite'])}"
                if only_errors(fresh.metadata.findings):
                    fix = "Repair it, and seal the result."
                damage.findings.append(catalogue.BAD_SEAL(message, folder, fix=fix))
                return _freeze(fresh, damage, None)
            source = _describe_unsealed(storage, level, seal_check, _with_accepted_of(seal, load_options), damage)
            source.metadata.findings += paths.findings if paths else []
            return _freeze(source, damage, seal_check)
    return _freeze(_read_metadata(storage, paths or locate_checkpoint(storage, path), load_options), damage, None)


def _saved_over(
    storage: Storage, paths: CheckpointPaths, seal_check: SealVerification, load_options: LoadOptions
) -> AssembledCheckpoint | None:
    """Return the checkpoint as it is now, if a resumed job has saved its step again since it was sealed.

    Such a save rewrites every file of weights and of optimizer state, and its files agree on their step. If only
    the weights have changed, they may as well have been copied from another step.
    """
    rewritten = {storage.resolve(path) for path in seal_check.beyond_repair if seal_check.is_rewritten(path)}
    if len(rewritten) < 2:
        return None
    metadata = _read_metadata(storage, paths, load_options._replace(optimizer=True, framework_loader=False)).metadata
    tensors = [tensor for tensor in metadata.weights.values() if len(tensor.shape) > 1]
    tensors += [tensor for tensor in metadata.optimizer_tensors.values() if tensor.shape]
    files = {chunk.array.file for tensor in tensors for chunk in tensor.copies[0].chunks}
    is_training_state = metadata.has_optimizer or any(part.kind == "training" for part in paths.weights)
    is_mixed = any(found.id == catalogue.MIXED_STEPS.id for found in only_errors(metadata.findings))
    if files and set(map(storage.resolve, files)) <= rewritten and is_training_state and not is_mixed:
        return _read_metadata(storage, paths, load_options)
    return None


def _seal_folders(storage: Storage, paths: CheckpointPaths) -> list[str]:
    around = [part.path for part in paths.weights[:1]] + [paths.home, *paths.outer[:1]]
    folders = [*_seal_beside(storage, paths.path), *(join(folder, seal_folder.NAME) for folder in around)]
    folders += [part.path for part in paths.support if seal_folder.is_seal(part.path) and not paths.weights]
    return [folder for folder in dict.fromkeys(folders) if is_folder(storage, folder)]


def _seal_beside(storage: Storage, path: str) -> list[str]:
    """A lone file's seal. Beside a whole bucket, that name would be another bucket's."""
    return [] if is_url(path) and storage.parent(path) == path else [f"{path}.{seal_folder.NAME}"]


def _sealed_level(storage: Storage, paths: CheckpointPaths, folder: str, seal: Seal) -> str | None:
    """The checkpoint's path, spelled from the seal's own folder as the sealed files are. None if it seals another."""
    root = storage.parent(folder)

    def from_root(path: str) -> str:
        entry = storage.stat(path)
        real = (
            storage.resolve(path)
            if entry and entry.is_folder
            else join(storage.resolve(storage.parent(path)), os.path.basename(path))
        )
        return os.path.relpath(real, storage.resolve(root))

    part = from_root(paths.weights[0].path) if paths.weights else "."
    is_covered = part == "." or any(is_within(name, part) for name in seal.files)
    # What it sealed may be gone, so that a lesser copy was found in its place.
    if not is_covered and (root != paths.home or all(storage.stat(join(root, name)) for name in seal.files)):
        return None
    level = from_root(paths.path)
    return root if level == "." else paths.path if level.startswith("..") else join(root, level)


def _describe_unsealed(
    storage: Storage, path: str, seal_check: SealVerification, load_options: LoadOptions, damage: Damage
) -> AssembledCheckpoint:
    view = Overlay(storage, seal_check.mended)
    source = _read_metadata(view, locate_checkpoint(view, path), load_options)
    if untrusted := _with_bad_metadata(source, seal_check):
        # As empty files they are still found, and say nothing.
        view = Overlay(view, dict.fromkeys(untrusted, file_from_bytes(b"")))
        source = _read_metadata(view, locate_checkpoint(view, path), load_options)
    for file, ranges in seal_check.beyond_repair.items():
        for offset_bytes, size_bytes in ranges:
            damage.mark_corrupt(file, offset_bytes, size_bytes)
    if not load_options.quick:
        damage.sealed_files |= seal_check.data.keys()
    metadata, blamed = source.metadata, {finding.file for finding in seal_check.findings}
    named = {found.file: found.tensors for found in metadata.findings}
    metadata.findings = [found for found in metadata.findings if found.file not in blamed or found.severity == "note"]
    unused = [] if load_options.optimizer else [part.path for part in source.paths.support]
    for finding in seal_check.findings:
        file = finding.file or ""
        held = [name for name, array in arrays_of(metadata.weights) if array.file == file]
        finding = replace(finding, tensors=named.get(file) or tuple(dict.fromkeys(held)))
        spares_weights = any(is_within(file, part) for part in unused)
        metadata.findings.append(replace(finding, severity="warning") if spares_weights else finding)
    return source


def _with_bad_metadata(source: AssembledCheckpoint, seal_check: SealVerification) -> list[str]:
    """Files in which names or shapes may have changed: a bad block outside their tensors, and no checksum to tell."""
    records: dict[str, set[ChecksumRange]] = {file: set() for file in seal_check.beyond_repair}
    metadata = source.metadata
    arrays = arrays_of(metadata.weights | metadata.optimizer_tensors) if records else ()
    for record in [*metadata.checksum_ranges, *(array.checksum_range for _, array in arrays)]:
        records.get(record.file, set()).add(record)
    return [
        file
        for file, held in records.items()
        if not any(record.crc is not None for record in held) or file.endswith(".safetensors")
        if not held or seal_check.beyond_repair[file][0][0] < min(record.offset_bytes for record in held)
    ]
