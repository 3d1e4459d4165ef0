"""`repair --as original`: a copy of the checkpoint's own files, with their damage corrected.

The corrections (flipped bits, misnamed files, a rebuilt index) are applied in an overlay, so the input is unchanged.
That view is checked like any checkpoint, and copied if it is healthy. Otherwise a ZeRO checkpoint is rewritten from
its intact tensors, for the same stage and ranks, and any other format is refused.
"""

import os
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from functools import partial

from shardmend.checkpoints.checking.next_actions import build_report, can_rewrite_zero
from shardmend.checkpoints.checking.verification import verify_checkpoint
from shardmend.checkpoints.export.optimizer_state import recover_optimizers
from shardmend.checkpoints.export.planning import ExportOptions
from shardmend.checkpoints.formats import manifest, seal_folder
from shardmend.checkpoints.formats.deepspeed.reader import latest_file_for
from shardmend.checkpoints.formats.part import list_folder
from shardmend.checkpoints.loading.file_list import external_link_warnings, list_checkpoint_files
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import CheckpointPaths, locate_checkpoint, parts_beside
from shardmend.checkpoints.loading.run_settings import read_batch
from shardmend.checkpoints.metadata import OMIT_FILE
from shardmend.checkpoints.recovery.audit import verify_data
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.recovery.hashing import hash_files
from shardmend.checkpoints.recovery.moments import parameters_with_lost_state
from shardmend.checkpoints.recovery.seal_format import MAX_BLOCK_BYTES
from shardmend.checkpoints.recovery.seal_verification import SealVerification
from shardmend.checkpoints.recovery.verdict import CheckReport, DamagedCheckpointError, all_findings, has_lost_weights
from shardmend.checkpoints.resharding.extraction import extract_training_state
from shardmend.checkpoints.resharding.resume_call import latest_points_to
from shardmend.checkpoints.resharding.write import OutputLayout, write_training_checkpoint
from shardmend.checkpoints.resharding.zero_target import ZeroTarget
from shardmend.checkpoints.writing.destination import Destination, refuse_overlap
from shardmend.checkpoints.writing.files import CopiedFile
from shardmend.checkpoints.writing.overwrite import Contents, reason_to_keep
from shardmend.checkpoints.writing.result import ExportResult, describe_output, describe_source
from shardmend.checkpoints.writing.writer import OutputWriter
from shardmend.findings import catalogue
from shardmend.findings.acceptance import accepted_ids
from shardmend.findings.action import Action, Remedy
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage, is_folder, join
from shardmend.storage.local_commit import is_entry_point
from shardmend.storage.overlay import Overlay, VirtualFile, file_from_bytes, file_from_storage

_MAX_CORRECTION_ROUNDS = 3

_Copies = dict[str, CopiedFile]


def restore_original(
    storage: Storage, path: str, options: LoadOptions, destination: Destination, export: ExportOptions
) -> ExportResult:
    """Write a healthy copy of the checkpoint at `path`. Lost moments are refused unless `export.reset_moments`."""
    checkpoint = _load_all_parts(storage, path, options)
    refuse_overlap(checkpoint, path, destination.path, [export.adapter.config_path])
    if not destination.overwrite:  # with --overwrite, `_copy` decides once it knows which files it will write
        destination.refuse_occupied()
    seal_check, findings = checkpoint.seal_check, list(all_findings(checkpoint.metadata, checkpoint.damage))
    # The corrected view is verified without the seal, and so may miss damage that the seal found and cannot undo.
    # Copy only if every such file is replaced by a correction, as a rebuilt shard index is.
    unrestored_files = seal_check.unrestorable_blocks.keys() - seal_check.parity.keys() if seal_check else set()
    obstacles = [finding for finding in findings if finding.file in unrestored_files]
    if unrestored_files <= checkpoint.metadata.files.corrections.keys():
        view, new_findings = _correct(checkpoint, options)
        view.damage.sealed_files |= checkpoint.damage.sealed_files - unrestored_files
        report = build_report(view, was_read=True)
        if report.status == "healthy":
            return _copy(replace(view, seal_check=seal_check), report, findings + new_findings, options, destination)
        obstacles = only_errors(report.findings)
    error = _cannot_restore_error(checkpoint, options, obstacles)
    engine = checkpoint.metadata.training.engine
    if engine is None or not can_rewrite_zero(checkpoint) or has_lost_weights(checkpoint.metadata, checkpoint.damage):
        raise error
    lost = parameters_with_lost_state(checkpoint.metadata.training.optimizers, checkpoint.damage)
    if lost and not export.reset_moments:
        raise ShardmendError(
            f"{error} The optimizer state of {format_names(lost, 2)} is lost.",
            f"To resume with those moments reset, add --reset-moments. {error.fix}",
            findings=error.findings,
        )
    optimizers, resets = recover_optimizers(checkpoint, base=None, reset=True)
    training = replace(extract_training_state(checkpoint, optimizers), findings=resets)
    target, batch = ZeroTarget(engine.stage), read_batch(checkpoint)
    layout = OutputLayout(target, engine.data_ranks, batch, updated_files={}, keeps_exports=True)
    return ExportResult(**vars(write_training_checkpoint(checkpoint, training, layout, destination, options.progress)))


def _load_all_parts(storage: Storage, path: str, options: LoadOptions) -> LoadedCheckpoint:
    """Load the whole checkpoint even if `path` names one part of it, since the other parts are copied too."""
    # If `path` itself is gone, only a full load finds its checkpoint, through the seal that lists the path.
    paths = locate_checkpoint(storage, path) if storage.stat(path) else load_checkpoint(storage, path, options).paths
    if paths.owns_folder and paths.path != paths.folder:
        parts = [part for part in parts_beside(storage, paths.folder) if part.kind in ("training", "export")]
        if len(parts) > 1 and (whole := locate_checkpoint(storage, paths.folder)).folder == paths.folder:
            path, paths = paths.folder, whole
    # A DeepSpeed checkpoint may have to be rewritten instead of copied, which needs its optimizer state.
    is_deepspeed = _latest_file_name(storage, paths) is not None
    return load_checkpoint(storage, path, options._replace(optimizer_by_parameter=is_deepspeed))


def _cannot_restore_error(checkpoint: LoadedCheckpoint, options: LoadOptions, causes: list[Finding]) -> ShardmendError:
    report = build_report(verify_checkpoint(checkpoint, options), was_read=True)
    if report.status == "lost":
        return DamagedCheckpointError(report)
    exports = (action for action in report.actions if action.remedy not in (Remedy.RESTORE, Remedy.RESTORE_AND_RESET))
    return ShardmendError(
        f"{report.path} cannot be restored in its original format. {causes[0].file}: {causes[0].message}",
        f"All its weights can be recovered. To export a model, run: {next(exports, Action('check', (report.path,)))}",
        findings=causes,
    )


def _correct(checkpoint: LoadedCheckpoint, options: LoadOptions) -> tuple[LoadedCheckpoint, list[Finding]]:
    """Return a verified view of the checkpoint with all corrections applied, and the findings from verifying it.

    Correcting one fault can reveal another, such as a flipped bit in a misnamed file, so this takes several rounds.
    """
    options = options._replace(accept=checkpoint.damage.accepted, use_seal=False)
    view, findings = checkpoint, []
    for _ in range(_MAX_CORRECTION_ROUNDS):
        is_changed_by_seal = view.seal_check is not None and bool(view.seal_check.findings)
        if _has_corrections(view) or view.metadata.files.from_other_step or is_changed_by_seal:
            view = load_checkpoint(_corrected_storage(view), checkpoint.paths.path, options)
        else:  # the files are the same, and so is their metadata
            view = replace(view, damage=Damage(), seal_check=None)
            view.damage.accepted = options.accept
        verify_data(view.storage, view.metadata, view.damage, options.progress)
        findings += view.damage.findings
        if not _has_corrections(view):
            break
    return view, findings


def _has_corrections(checkpoint: LoadedCheckpoint) -> bool:
    damage = checkpoint.damage
    return bool(damage.flipped_bits or damage.outdated_replica_files or checkpoint.metadata.files.corrections)


def _corrected_storage(checkpoint: LoadedCheckpoint) -> Storage:
    storage, files = checkpoint.damage.overlay(checkpoint.storage), checkpoint.metadata.files
    # An export from another step can be dropped. A rank's file cannot, because resuming reads it.
    dropped = checkpoint.damage.outdated_replica_files - files.ranks.keys()
    changes: dict[str, VirtualFile | None] = {}  # the overlay hides a file whose value is None
    for path, correction in {**dict.fromkeys(dropped, OMIT_FILE), **files.corrections}.items():
        if isinstance(correction, bytes):
            changes[path] = file_from_bytes(correction)
        else:
            changes[path] = file_from_storage(storage, correction) if correction else None
    return Overlay(storage, changes)


def _copy(
    view: LoadedCheckpoint, report: CheckReport, findings: list[Finding], options: LoadOptions, destination: Destination
) -> ExportResult:
    storage, root = view.storage, view.paths.folder
    sizes, findings = list_checkpoint_files(storage, view, root), findings + external_link_warnings(storage, view, root)
    unchanged = set(sizes)
    if new_manifest := _manifest_with_accepted(view, report.findings, sizes):
        storage = Overlay(storage, {join(root, manifest.NAME): file_from_bytes(new_manifest)})
        sizes[manifest.NAME] = len(new_manifest)
        unchanged.discard(manifest.NAME)
    if view.seal_check and not _matches_seal(storage, view.seal_check, [join(root, name) for name in unchanged]):
        # The copy differs from what was sealed, so the seal is left out.
        sizes = {name: size for name, size in sizes.items() if not seal_folder.is_seal(name.rpartition("/")[0])}
    folders = [name for name, entry in storage.listing(root).items() if entry.is_folder and not name.startswith(".")]
    if skipped := [folder for folder in folders if not any(name.startswith(f"{folder}/") for name in sizes)]:
        findings.append(catalogue.NOT_INCLUDED(f"These folders were not copied: {format_names(skipped)}.", root))
    copies = {name: CopiedFile(join(root, name), size_bytes) for name, size_bytes in sizes.items()}
    storage, copies = _with_tag_and_latest(replace(view, storage=storage), copies)
    copies = {name: copies[name] for name in sorted(copies, key=is_entry_point)}  # `latest` and indexes go last
    destination = replace(destination, reason_to_keep=partial(_reason_to_keep_unless_identical, storage, copies))
    with closing(OutputWriter(destination, storage, copies, options.progress)) as writer:
        writer.write()
        writer.commit()
    sizes = {name: file.size_bytes for name, file in copies.items()}
    return ExportResult(**vars(describe_output(destination.path, view, sizes, findings, report.labels)))


def _manifest_with_accepted(
    view: LoadedCheckpoint, findings: Collection[Finding], sizes: dict[str, int]
) -> bytes | None:
    """Return a manifest that records the accepted findings, or None if there is nothing new to record."""
    if not accepted_ids(findings):
        return None
    if manifest.NAME in sizes:
        return manifest.with_findings(view.storage, view.paths.folder, findings)
    return manifest.render_resumable(describe_source(view), labels={}, resume={}, findings=findings, sizes=sizes)


def _matches_seal(storage: Storage, seal_check: SealVerification, unchanged_paths: list[str]) -> bool:
    copied = set(map(storage.resolve, unchanged_paths))
    return not seal_check.unrestorable_blocks and copied.issuperset(map(storage.resolve, seal_check.data))


def _latest_file_name(storage: Storage, paths: CheckpointPaths) -> str | None:
    """Return the name of the file that should point to a DeepSpeed checkpoint's tag, or None for other formats."""
    if not paths.weights or not is_folder(storage, paths.weights[0].path):
        return None
    return latest_file_for(list_folder(storage, paths.weights[0].path))


def _with_tag_and_latest(view: LoadedCheckpoint, copies: _Copies) -> tuple[Storage, _Copies]:
    """Give a DeepSpeed checkpoint its tag folder and a `latest` that names it, even if the user named the tag itself.

    Without either, DeepSpeed only logs a warning, and the job starts from scratch.
    """
    storage, root, latest = view.storage, view.paths.folder, _latest_file_name(view.storage, view.paths)
    if latest is None:
        return storage, copies
    tag_folder = view.paths.weights[0].path
    tag = os.path.basename(storage.resolve(tag_folder))
    if tag_folder == root:
        if tag != tag.strip() or tag in ("latest", "latest_universal", "config.json"):  # unusable as a tag
            tag = f"global_step{view.metadata.step or 0}"
        copies = {f"{tag}/{name}": file for name, file in copies.items()}
        if view.config and view.config_path and (config := storage.stat(view.config_path)):
            copies["config.json"] = CopiedFile(view.config_path, config.size_bytes)
    elif tag_folder.startswith(join(root, "")):
        tag = tag_folder.removeprefix(join(root, ""))
    if latest in copies and latest_points_to(storage, copies[latest].path, tag):  # `latest` already points to the tag
        return storage, copies
    path, text = join(root, latest), os.fsencode(tag)
    return Overlay(storage, {path: file_from_bytes(text)}), copies | {latest: CopiedFile(path, len(text))}


def _reason_to_keep_unless_identical(
    source_storage: Storage, copies: _Copies, storage: Storage, folder: str, contents: Contents
) -> str | None:
    """Apply the usual rule of `--overwrite`, but let a folder be replaced by the very same files.

    A restored checkpoint has no manifest, so only its bytes show that it is an earlier output.
    """
    reason = reason_to_keep(storage, folder, contents)
    if reason is None or not all(name in copies and copies[name].size_bytes == contents[name] for name in contents):
        return reason
    files = {join(folder, name): copies[name] for name in contents}
    old = hash_files(storage, {path: file.size_bytes for path, file in files.items()}, MAX_BLOCK_BYTES)
    new = hash_files(source_storage, {file.path: file.size_bytes for file in files.values()}, MAX_BLOCK_BYTES)
    return None if all(old[path] == new[file.path] for path, file in files.items()) else reason
