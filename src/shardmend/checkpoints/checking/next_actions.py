"""What to type next."""

import itertools
import os
from dataclasses import replace

from shardmend.checkpoints.export.planning import can_export_model
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.neighbours import neighbours
from shardmend.checkpoints.recovery.damage import plan_reads
from shardmend.checkpoints.recovery.verdict import CheckReport, Status, verdict
from shardmend.findings import catalogue
from shardmend.findings.acceptance import accept_options, accepted_ids
from shardmend.findings.action import Action, Remedy
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.storage.base import Storage, is_folder, is_within, join, working_directory

_MOST_TRIED = 3


def build_report(
    checkpoint: LoadedCheckpoint,
    *,
    was_read: bool,
    key: str | None,
    base: BaseModel | None = None,
    destination: str | None = None,
    only_weights: bool = False,
) -> CheckReport:
    """Return the verdict on a checkpoint, with the commands to type next.

    If `only_weights` were examined, nothing shows whether `repair --as original` would work, so it is not suggested.
    """
    damage, seal_check = checkpoint.damage, checkpoint.seal_check
    report = verdict(checkpoint.paths.path, checkpoint.metadata, damage, sealed=bool(seal_check), was_read=was_read)
    if report.status != "healthy":
        checkpoint.storage.assert_unchanged()  # a checkpoint that the job is deleting or rewriting is not damaged
    if destination and is_folder(checkpoint.storage, destination) and checkpoint.storage.listing(destination):
        destination = None  # it would need --overwrite, and a repair should not replace a sound model
    actions = _next_actions(checkpoint, report, key, base, destination, only_weights=only_weights)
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
    findings = [*checkpoint.metadata.findings, *checkpoint.damage.findings]
    return accept_options(accepted_ids(findings))


def _next_actions(
    checkpoint: LoadedCheckpoint,
    report: CheckReport,
    key: str | None,
    base: BaseModel | None,
    destination: str | None,
    *,
    only_weights: bool,
) -> list[Action]:
    storage, paths, metadata = checkpoint.storage, checkpoint.paths, checkpoint.metadata
    accepted = accepted_options(checkpoint)
    export = accepted if key is None else [f"--key={key}", *accepted]
    if not can_export_model(checkpoint, base):
        export = [*export, "--as", "state-dict"]
    elif base:
        export = [*export, "--base", base.folder.path]

    def output_action(command: str, suffix: str, remedy: Remedy | None, *options: str) -> Action:
        output = destination or unused_output_path(storage, checkpoint, suffix)
        return Action(command, (paths.path, output), options, remedy)

    if report.status == "healthy":
        return [output_action("merge", "merged", None, *export)]
    statuses = {path: _glance(storage, path) for path in neighbours(storage, paths)[0][:_MOST_TRIED]}
    older = [path for path, status in statuses.items() if status != "lost"]
    fall_back = []
    if "healthy" in statuses.values() and not report.resumable:
        fall_back = [Action("latest", (storage.parent(older[0]),), tuple(accepted), Remedy.FALL_BACK)]

    if report.status == "lost":
        actions = fall_back
        untried = [path for path in older if path not in metadata.files.fallbacks.values()]
        if untried and metadata.weights:
            actions.append(output_action("repair", "repaired", Remedy.FILL, *export, "--fill-from", untried[0]))
        if len(report.lost) < len(metadata.weights) + len(metadata.completeness.absent):
            actions.append(output_action("repair", "partial", Remedy.PARTIAL, *export, "--allow-partial"))
        return actions

    repair = output_action("repair", "repaired", Remedy.REPAIR, *export)
    if only_weights or _has_unreadable_config(checkpoint):
        return [repair] if destination else [repair, *fall_back]
    restore = output_action("repair", "restored", Remedy.RESTORE, "--as", "original", *accepted)
    if _is_restorable(checkpoint, report):
        return [repair, restore] if destination else [restore, repair]
    actions = [repair]
    if can_rewrite_zero(checkpoint):
        if any(
            plan_reads(tensor, checkpoint.damage).label == "lost"
            for tensor in metadata.training.optimizer_tensors.values()
        ):
            options = "--as", "original", "--reset-moments", *accepted
            restore = output_action("repair", "restored", Remedy.RESTORE_AND_RESET, *options)
        actions.append(restore)
    return actions if destination else actions + fall_back


def _glance(storage: Storage, path: str) -> Status:
    """As far as its metadata shows."""
    try:
        with storage.browsing():
            older = load_checkpoint(storage, path, LoadOptions(quick=True))
    except ShardmendError:
        return "lost"
    return verdict(path, older.metadata, older.damage, sealed=False, was_read=False).status


def can_rewrite_zero(checkpoint: LoadedCheckpoint) -> bool:
    """Whether this is plain ZeRO with its counters, and all damage is in the files that its writer replaces."""
    metadata, faulty = checkpoint.metadata, _faulty(checkpoint)
    is_zero = metadata.layout.zero_stage is not None and metadata.training.has_optimizer
    has_counters = any(file.endswith("model_states.pt") and file not in faulty for file in metadata.files.ranks)
    own = {*metadata.files.ranks, *metadata.files.spare, *metadata.files.corrections}
    return is_zero and has_counters and faulty <= own and not metadata.files.fallbacks


def _has_unreadable_config(checkpoint: LoadedCheckpoint) -> bool:
    """Return whether the checkpoint's own config is damaged, which not every command counts as an error."""
    is_restored = checkpoint.config_path in checkpoint.metadata.files.corrections
    return checkpoint.owns_config and checkpoint.config is None and not is_restored


def _faulty(checkpoint: LoadedCheckpoint) -> set[str | None]:
    return {found.file for found in only_errors([*checkpoint.metadata.findings, *checkpoint.damage.findings])}


def _is_restorable(checkpoint: LoadedCheckpoint, report: CheckReport) -> bool:
    damage, seal_check = checkpoint.damage, checkpoint.seal_check
    given_back = seal_check.mended.keys() - seal_check.beyond_repair.keys() if seal_check else set()
    restored, ranks = checkpoint.metadata.files.corrections, checkpoint.metadata.files.ranks
    # A rank's file can be put back in its place, but not made anew.
    replaced = {*given_back, *({*restored, *damage.stale_files} - ranks.keys())}
    remedies = {catalogue.MISPLACED.id: set(restored), catalogue.FLIPPED_BIT.id: {r.file for r in damage.mended}}
    is_shard = {
        path for path, content in restored.items() if isinstance(content, str) and not path.endswith(".metadata")
    }
    return all(
        found.file in given_back or found.file in replaced - is_shard or found.file in remedies.get(found.id, ())
        for found in only_errors(report.findings)
    )


def unused_output_path(storage: Storage, checkpoint: LoadedCheckpoint, suffix: str) -> str:
    """A folder that does not exist and lies outside the run: in the working directory, if that will do."""
    paths = checkpoint.paths
    real, entry = storage.resolve(paths.path), storage.stat(paths.path)
    name = os.path.basename(real) if entry and entry.is_folder else os.path.splitext(os.path.basename(real))[0]
    run = storage.resolve((paths.outer or [paths.home])[0])
    # Inside the run, it would be taken for one more checkpoint.
    stem = join(os.path.dirname(run) if is_within(working_directory() or run, run) else ".", f"{name}-{suffix}")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if storage.stat(name) is None)
