"""`repair --as original`: the checkpoint's own files, put right.

Every remedy is laid over the input, and that view is checked like any checkpoint. It is copied only if it is
healthy, so no remedy has to prove itself. Where that is not enough, a ZeRO checkpoint is written anew from what
survives, for the same stage and ranks.
"""

import os
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from functools import partial

from shardmend.checkpoints.checking.next_actions import build_report, can_rewrite_zero
from shardmend.checkpoints.checking.verification import verify_checkpoint
from shardmend.checkpoints.export.optimizer_state import recover_optimizers
from shardmend.checkpoints.formats import deepspeed, manifest, seal_folder
from shardmend.checkpoints.formats.part import list_folder
from shardmend.checkpoints.loading.file_list import external_link_warnings, list_checkpoint_files
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint, reload_checkpoint
from shardmend.checkpoints.loading.locate import parts_beside
from shardmend.checkpoints.loading.run_settings import read_batch
from shardmend.checkpoints.recovery.audit import verify_data
from shardmend.checkpoints.recovery.hashing import hash_files
from shardmend.checkpoints.recovery.moments import parameters_with_lost_state
from shardmend.checkpoints.recovery.seal_format import MAX_BLOCK_BYTES
from shardmend.checkpoints.recovery.seal_verification import SealVerification
from shardmend.checkpoints.recovery.verdict import DamagedCheckpointError, all_findings, has_lost_weights
from shardmend.checkpoints.resharding.extraction import extract_training_state
from shardmend.checkpoints.resharding.write import Target, write_training_checkpoint
from shardmend.checkpoints.writing.destination import Destination
from shardmend.checkpoints.writing.files import CopiedFile
from shardmend.checkpoints.writing.overwrite import Contents
from shardmend.checkpoints.writing.result import ExportResult, describe_source
from shardmend.checkpoints.writing.writer import OutputWriter
from shardmend.findings import catalogue
from shardmend.findings.acceptance import accepted_ids
from shardmend.findings.action import Action, Remedy
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors, sort_by_severity
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage, join
from shardmend.storage.local_commit import is_entry_point
from shardmend.storage.overlay import Overlay, VirtualFile, file_from_bytes, file_from_storage

_MOST_ROUNDS = 3

_Sources = dict[str, tuple[str, int]]
"""For each name in the output, the path and size of the file that is copied there."""


class _NotAsItWas(ShardmendError):
    """Every weight survives, but not every file."""


def load_all_parts(storage: Storage, path: str, load_options: LoadOptions) -> LoadedCheckpoint:
    """Widen one part of a checkpoint to all of it. The other parts are copied too, so they have to be checked."""
    checkpoint = load_checkpoint(storage, path, load_options)
    paths = checkpoint.paths
    if not paths.weights or paths.weights[0].kind == "loose" or paths.path == paths.home:
        return checkpoint
    parts = [part for part in parts_beside(storage, paths.home) if part.kind in ("training", "export")]
    if len(parts) < 2:
        return checkpoint
    whole = load_checkpoint(storage, paths.home, load_options)
    return whole if whole.paths.home == paths.home else checkpoint


def restore_original(
    checkpoint: LoadedCheckpoint, load_options: LoadOptions, destination: Destination, *, reset_moments: bool
) -> ExportResult:
    if not destination.overwrite:
        destination.refuse_occupied()
    try:
        return _copy_remedied(checkpoint, load_options, destination)
    except _NotAsItWas as refusal:
        if not can_rewrite_zero(checkpoint) or has_lost_weights(checkpoint.metadata, checkpoint.damage):
            raise
        return _write_anew(checkpoint, load_options, destination, refusal if not reset_moments else None)


def _write_anew(
    checkpoint: LoadedCheckpoint, load_options: LoadOptions, destination: Destination, refusal: ShardmendError | None
) -> ExportResult:
    """`refusal` is raised if moments are lost. Without one, they are reset."""
    reloaded = reload_checkpoint(checkpoint, load_options._replace(include_optimizer_state=True))
    # Only the training state is taken from this second reading. The first has the findings of a seal.
    checkpoint = replace(checkpoint, metadata=replace(checkpoint.metadata, training=reloaded.metadata.training))
    damage = checkpoint.damage
    if refusal and (lost := parameters_with_lost_state(checkpoint.metadata.training.optimizers, damage)):
        raise ShardmendError(
            f"{refusal} The optimizer's state of {format_names(lost, 2)} is lost with it.",
            f"To resume with those moments reset, add --reset-moments. {refusal.fix}",
            findings=refusal.findings,
        )
    optimizers, findings = recover_optimizers(checkpoint, None, reset=True)
    training_state = extract_training_state(checkpoint, damage.patch(checkpoint.storage), optimizers)
    training_state.findings += findings
    assert training_state.engine
    target = Target(
        f"zero{training_state.engine.stage}",
        training_state.engine.data_ranks,
        read_batch(checkpoint),
        True,
        {},
        keeps_exports=True,
    )
    return write_training_checkpoint(checkpoint, training_state, target, destination, load_options.progress)


def _copy_remedied(checkpoint: LoadedCheckpoint, load_options: LoadOptions, destination: Destination) -> ExportResult:
    seal_check = checkpoint.seal_check
    findings = list(all_findings(checkpoint.metadata, checkpoint.damage))
    # Only the seal knows of these. A lost description can be replaced, but then the seal no longer fits.
    replaced = seal_check.beyond_repair.keys() - seal_check.parity.keys() if seal_check else set()
    if not replaced <= checkpoint.metadata.files.corrections.keys():
        raise _refusal(checkpoint, load_options, [found for found in findings if found.file in replaced])
    view = checkpoint
    load_options = load_options._replace(
        accept=frozenset(checkpoint.damage.accepted)
    )  # with those that the seal recorded
    for _ in range(_MOST_ROUNDS):
        view = load_checkpoint(_remedied(view), checkpoint.paths.path, load_options._replace(use_seal=False))
        verify_data(view.storage, view.metadata, view.damage, load_options.progress)
        findings += view.damage.findings
        if not (view.damage.flipped_bits or view.damage.stale_files or view.metadata.files.corrections):
            break
    view.damage.sealed_files |= checkpoint.damage.sealed_files - replaced
    report = build_report(view, was_read=True, key=None)
    if report.status != "healthy":
        raise _refusal(checkpoint, load_options, only_errors(report.findings))

    storage, root = view.storage, view.paths.home
    files = list_checkpoint_files(storage, view, root)
    findings += external_link_warnings(storage, view, root)
    if record := _manifest_of_accepted(view, report.findings, files):
        storage = Overlay(storage, {join(root, manifest.NAME): file_from_bytes(record)})
        files[manifest.NAME] = len(record)
    if seal_check and _is_outdated_by_copy(storage, seal_check, root, files, is_manifest_new=bool(record)):
        files = {name: size for name, size in files.items() if not seal_folder.is_seal(name.rpartition("/")[0])}
    folders = [name for name, entry in storage.listing(root).items() if entry.is_folder and not name.startswith(".")]
    if others := [name for name in folders if not any(file.startswith(f"{name}/") for file in files)]:
        findings.append(catalogue.NOT_INCLUDED(f"These folders were not copied: {format_names(others)}.", root))
    sources = {name: (join(root, name), size_bytes) for name, size_bytes in files.items()}
    storage, sources = _in_loadable_layout(replace(view, storage=storage), sources)
    sources = {name: sources[name] for name in sorted(sources, key=is_entry_point)}
    files = {name: size_bytes for name, (_, size_bytes) in sources.items()}
    unless_same = partial(_reason_to_keep, destination, storage, sources)
    copies = {name: CopiedFile(*source) for name, source in sources.items()}
    guarded = replace(destination, reason_to_keep=unless_same)
    with closing(OutputWriter(guarded, storage, copies, load_options.progress)) as writer:
        writer.write()
        writer.commit()
    facts = report.layout, report.step, report.world_size
    return ExportResult(
        destination.path,
        checkpoint.paths.path,
        *facts,
        tuple(files),
        sum(files.values()),
        sort_by_severity(findings),
        report.labels,
        {},
    )


def _manifest_of_accepted(
    checkpoint: LoadedCheckpoint, findings: Collection[Finding], files: dict[str, int]
) -> bytes | None:
    """Return a manifest that records the accepted findings, or None if there is nothing new to record."""
    if not accepted_ids(findings):
        return None
    if manifest.NAME in files:
        return manifest.with_findings(checkpoint.storage, checkpoint.paths.home, findings)
    return manifest.render_resumable(describe_source(checkpoint), {}, {}, findings, files)


def _is_outdated_by_copy(
    storage: Storage, seal_check: SealVerification, root: str, names: Collection[str], *, is_manifest_new: bool
) -> bool:
    """Return whether a copy of these files would not match the seal, which then must not be copied with them."""
    unchanged = [name for name in names if not (is_manifest_new and name == manifest.NAME)]
    copied = {storage.resolve(join(root, name)) for name in unchanged}
    return bool(seal_check.beyond_repair) or not copied.issuperset(map(storage.resolve, seal_check.data))


def _in_loadable_layout(checkpoint: LoadedCheckpoint, sources: _Sources) -> tuple[Storage, _Sources]:
    """Give a DeepSpeed checkpoint its tag folder and a `latest` that names it, whichever level was named.

    Without either, `load_checkpoint` only logs a warning, and the job starts from scratch.
    """
    storage, home, weights = checkpoint.storage, checkpoint.paths.home, checkpoint.paths.weights[0]
    entry = storage.stat(weights.path)
    latest = deepspeed.latest_file_for(list_folder(storage, weights.path)) if entry and entry.is_folder else None
    if latest is None:
        return storage, sources
    tag = _tag_name(checkpoint)
    if weights.path == home:
        sources = {f"{tag}/{name}": file for name, file in sources.items()}
        if checkpoint.config and checkpoint.config_path and (config := storage.stat(checkpoint.config_path)):
            sources["config.json"] = checkpoint.config_path, config.size_bytes
    text = os.fsencode(tag)
    if latest in sources:
        path, size_bytes = sources[latest]
        if storage.read(path, 0, size_bytes).strip().rstrip(b"/") == text:
            return storage, sources
    path = join(home, latest)
    return Overlay(storage, {path: file_from_bytes(text)}), sources | {latest: (path, len(text))}


def _tag_name(checkpoint: LoadedCheckpoint) -> str:
    """Return the tag folder's name in the output: its own, if `latest` can name that."""
    storage, home, path = checkpoint.storage, checkpoint.paths.home, checkpoint.paths.weights[0].path
    if path != home and path.startswith(join(home, "")):
        return path.removeprefix(join(home, ""))
    name = os.path.basename(storage.resolve(path))
    if path == home and (name != name.strip() or name in ("latest", "latest_universal", "config.json")):
        return f"global_step{checkpoint.metadata.step or 0}"
    return name


def _reason_to_keep(
    destination: Destination, input_storage: Storage, sources: _Sources, storage: Storage, folder: str, found: Contents
) -> str | None:
    """Apply the destination's rule, but let a folder be replaced by the very same files.

    A restored checkpoint bears no mark of shardmend, so only its bytes show that it is an earlier output.
    """
    reason = destination.reason_to_keep(storage, folder, found)
    if reason is None or not all(name in sources and sources[name][1] == found[name] for name in found):
        return reason
    sizes = {join(folder, name): sources[name][1] for name in found}
    old = hash_files(storage, sizes, MAX_BLOCK_BYTES, None)
    new = hash_files(input_storage, dict(sources[name] for name in found), MAX_BLOCK_BYTES, None)
    if all(old[join(folder, name)] == new[sources[name][0]] for name in found):
        return None
    return reason


def _remedied(checkpoint: LoadedCheckpoint) -> Storage:
    storage = checkpoint.damage.patch(checkpoint.storage)
    files: dict[str, VirtualFile | None] = dict.fromkeys(
        checkpoint.damage.stale_files - checkpoint.metadata.files.ranks.keys()
    )
    for path, content in checkpoint.metadata.files.corrections.items():
        files[path] = (
            file_from_bytes(content)
            if isinstance(content, bytes)
            else file_from_storage(storage, content)
            if content
            else None
        )
    return Overlay(storage, files)


def _refusal(checkpoint: LoadedCheckpoint, load_options: LoadOptions, obstacles: list[Finding]) -> ShardmendError:
    report = build_report(verify_checkpoint(checkpoint, load_options), was_read=True, key=None)
    if report.status == "lost":
        return DamagedCheckpointError(report)
    restoring = Remedy.RESTORE, Remedy.RESTORE_AND_RESET
    others = [action for action in report.actions if action.remedy not in restoring]
    model = others[0] if others else Action("check", (report.path,))
    return _NotAsItWas(
        f"{report.path} cannot be given back in its own layout. {obstacles[0].file}: {obstacles[0].message}",
        f"Every weight survives. For a model, run: {model}",
        findings=obstacles,
    )
