"""Builds the report of a check: the verdict, and the commands to suggest."""

import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from shardmend.checkpoints.export.planning import can_export_model
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import CheckpointPaths
from shardmend.checkpoints.loading.series import find_other_checkpoints
from shardmend.checkpoints.recovery.damage import plan_reads
from shardmend.checkpoints.recovery.verdict import CheckReport, Status
from shardmend.findings import catalogue
from shardmend.findings.acceptance import accept_options, accepted_ids
from shardmend.findings.action import Action, Remedy
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.storage.base import Storage, is_folder, is_within, join, working_directory

MAX_OLDER_CHECKPOINTS = 3
"""The advice considers this many older checkpoints, as a source of lost weights or to resume from."""


def build_report(
    checkpoint: LoadedCheckpoint,
    *,
    was_read: bool,
    key: str | None = None,
    base: BaseModel | None = None,
    destination: str | None = None,
    only_weights: bool = False,
    status_of: Callable[[str], Status] | None = None,
) -> CheckReport:
    """Return the verdict on a checkpoint, with the commands to run next.

    `key`, `base` and `destination` are the user's `--key`, `--base` and output path, which the commands repeat.
    If `only_weights` were checked, nothing shows whether `repair --as original` would work, so it is not suggested.
    `status_of` gives the status of an older checkpoint. By default, that checkpoint's metadata is loaded for it.
    """
    storage = checkpoint.storage
    report = checkpoint.verdict(was_read=was_read)
    if report.status != "healthy":
        storage.assert_unchanged()  # a checkpoint that the job is deleting or rewriting is not damaged
    if destination and is_folder(storage, destination) and storage.listing(destination):
        destination = None  # it would need --overwrite, and a repair should not replace a healthy model
    status_of = status_of or cache(partial(_load_status, storage))
    actions = _choose_actions(checkpoint, report, key, base, destination, status_of, only_weights=only_weights)
    findings = tuple(_with_next_action(finding, actions) for finding in report.findings)
    return replace(report, actions=tuple(actions), findings=findings)


def _with_next_action(finding: Finding, actions: list[Action]) -> Finding:
    if finding.severity != "error":
        return finding
    fix = finding.fix
    if finding.heuristic:
        fix = f"{fix or ''} If you know that this does no harm, add --accept {finding.id}.".lstrip()
    return replace(finding, fix=fix, action=actions[0] if actions else None)


def accepted_options(checkpoint: LoadedCheckpoint) -> list[str]:
    """Return the `--accept` options that a later command needs to reach the same verdict."""
    return accept_options(accepted_ids([*checkpoint.metadata.findings, *checkpoint.damage.findings]))


def _choose_actions(
    checkpoint: LoadedCheckpoint,
    report: CheckReport,
    key: str | None,
    base: BaseModel | None,
    destination: str | None,
    status_of: Callable[[str], Status],
    *,
    only_weights: bool,
) -> list[Action]:
    storage, paths, metadata = checkpoint.storage, checkpoint.paths, checkpoint.metadata
    accepted = accepted_options(checkpoint)
    export_args = accepted if key is None else [f"--key={key}", *accepted]
    if not can_export_model(checkpoint, base):
        export_args = [*export_args, "--as", "state-dict"]
    elif base:
        export_args = [*export_args, "--base", base.folder.path]

    def output_action(command: str, suffix: str, *options: str, remedy: Remedy | None = None) -> Action:
        output = destination or unused_output_path(storage, paths, suffix)
        return Action(command, (paths.path, output), options, remedy)

    if report.status == "healthy":
        is_merged_model = paths.is_export and checkpoint.owns_config and not paths.state_parts and not paths.run_folders
        if is_merged_model and not export_args:
            return []
        return [output_action("merge", "merged", *export_args)]
    older = find_other_checkpoints(storage, paths).older[:MAX_OLDER_CHECKPOINTS]

    def fall_back_actions() -> list[Action]:
        if report.resumable or not any(status_of(path) == "healthy" for path in older):
            return []
        return [Action("latest", (storage.parent(older[0]),), tuple(accepted), Remedy.FALL_BACK)]

    if report.status == "lost":
        actions = fall_back_actions()
        if not report.can_fill:
            return actions
        untried = (path for path in older if path not in metadata.files.fallbacks.values())
        if metadata.weights and (fallback := next((path for path in untried if status_of(path) != "lost"), None)):
            fill_options = *export_args, "--fill-from", fallback
            actions.append(output_action("repair", "repaired", *fill_options, remedy=Remedy.FILL))
        if len(report.lost) < len(metadata.weights) + len(metadata.completeness.absent):
            actions.append(output_action("repair", "partial", *export_args, "--allow-partial", remedy=Remedy.PARTIAL))
        return actions

    actions = [output_action("repair", "repaired", *export_args, remedy=Remedy.REPAIR)]
    if not only_weights and not _has_unreadable_config(checkpoint):
        restore = output_action("repair", "restored", "--as", "original", *accepted, remedy=Remedy.RESTORE)
        if _is_restorable(checkpoint, report):
            return [*actions, restore] if destination else [restore, *actions]
        if can_rewrite_zero(checkpoint):
            moments = metadata.training.optimizer_tensors.values()
            if any(plan_reads(tensor, checkpoint.damage).label == "lost" for tensor in moments):
                options = "--as", "original", "--reset-moments", *accepted
                restore = output_action("repair", "restored", *options, remedy=Remedy.RESTORE_AND_RESET)
            actions.append(restore)
    return actions if destination else actions + fall_back_actions()


def _load_status(storage: Storage, path: str) -> Status:
    """Return the status of a checkpoint's weights, as far as its metadata shows."""
    try:
        with storage.untracked_reads():
            checkpoint = load_checkpoint(storage, path, LoadOptions(quick=True))
    except ShardmendError:
        return "lost"
    return checkpoint.verdict(was_read=False).status


def can_rewrite_zero(checkpoint: LoadedCheckpoint) -> bool:
    """Return whether this is plain ZeRO with intact counters, and all damage is in files that its writer replaces."""
    metadata, files = checkpoint.metadata, checkpoint.metadata.files
    damaged = {finding.file for finding in only_errors([*metadata.findings, *checkpoint.damage.findings])}
    is_zero = metadata.layout.zero_stage is not None and metadata.training.has_optimizer
    has_counters = any(file.endswith("model_states.pt") and file not in damaged for file in files.ranks)
    replaceable = {*files.ranks, *files.spare, *files.corrections}
    return is_zero and has_counters and damaged <= replaceable and not files.fallbacks


def _has_unreadable_config(checkpoint: LoadedCheckpoint) -> bool:
    """Return whether the checkpoint's own config is damaged, which not every command counts as an error."""
    is_corrected = checkpoint.config_path in checkpoint.metadata.files.corrections
    return checkpoint.owns_config and checkpoint.config is None and not is_corrected


def _is_restorable(checkpoint: LoadedCheckpoint, report: CheckReport) -> bool:
    """Return whether copying the files, with the known corrections, would remove every error."""
    damage, seal_check, files = checkpoint.damage, checkpoint.seal_check, checkpoint.metadata.files
    misplaced_shards = {
        path
        for path, content in files.corrections.items()
        if isinstance(content, str) and not path.endswith(".metadata")
    }
    # Renaming a misnamed shard or rank's file cures only the wrong name, and no other fault in that file.
    replaced_or_dropped = {*files.corrections, *damage.outdated_replica_files} - files.ranks.keys() - misplaced_shards
    if seal_check:
        replaced_or_dropped |= seal_check.restored_files.keys() - seal_check.unrestorable_blocks.keys()
    restored_by_id = {
        catalogue.MISPLACED.id: set(files.corrections),
        catalogue.FLIPPED_BIT.id: {checksum_range.file for checksum_range in damage.flipped_bits},
    }
    return all(
        error.file in replaced_or_dropped or error.file in restored_by_id.get(error.id, ())
        for error in only_errors(report.findings)
    )


def unused_output_path(storage: Storage, paths: CheckpointPaths, suffix: str) -> str:
    """Return a path that does not exist and lies outside the run, in the working directory if possible."""
    name = os.path.basename(storage.resolve(paths.path))
    if not is_folder(storage, paths.path):
        name = os.path.splitext(name)[0]
    run = storage.resolve(paths.run_folders[0] if paths.run_folders else paths.folder)
    # Inside the run, the output would be mistaken for one more checkpoint.
    stem = join(os.path.dirname(run) if is_within(working_directory() or run, run) else ".", f"{name}-{suffix}")
    candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for path in candidates if storage.stat(path) is None)
