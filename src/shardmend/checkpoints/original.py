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

from shardmend.checkpoints.advice import can_be_written_anew, report_on
from shardmend.checkpoints.assemble import Assembled
from shardmend.checkpoints.batch import batch_of
from shardmend.checkpoints.check import audited
from shardmend.checkpoints.contents import files_of, links_left_out
from shardmend.checkpoints.destination import Destination
from shardmend.checkpoints.examine import Examined, Look, describe, examine
from shardmend.checkpoints.export_optimizer import whole_optimizers
from shardmend.checkpoints.locate import parts_beside
from shardmend.checkpoints.relayout import Target, relayout
from shardmend.checkpoints.replaceable import Contents
from shardmend.checkpoints.resuming import snapshot_of
from shardmend.checkpoints.rewrite import copy_files
from shardmend.checkpoints.written import Written, provenance
from shardmend.findings import catalogue
from shardmend.findings.acceptance import accepted_ids
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, errors_in, worst_first
from shardmend.findings.words import command, some
from shardmend.formats import deepspeed, manifest, seal_folder
from shardmend.formats.part import list_folder
from shardmend.recovery.audit import audit
from shardmend.recovery.hashing import hash_files
from shardmend.recovery.moments import lost_state
from shardmend.recovery.seal_format import MAX_BLOCK_BYTES
from shardmend.recovery.unsealing import Unsealed
from shardmend.recovery.verdict import DamagedCheckpointError, findings_of, has_lost_weights
from shardmend.storage.base import Storage, join
from shardmend.storage.local_commit import is_entry_point
from shardmend.storage.overlay import Overlay, Virtual, holding, reading
from shardmend.transfer.executor import Executor

_MOST_ROUNDS = 3

_Sources = dict[str, tuple[str, int]]
"""For each name in the output, the path and size of the file that is copied there."""


class _NotAsItWas(ShardmendError):
    """Every weight survives, but not every file."""


def with_other_parts(storage: Storage, examined: Examined, look: Look) -> Examined:
    """Widen one part of a checkpoint to all of it. The other parts are copied too, so they have to be checked."""
    located = examined.source.located
    if not located.weights or located.weights[0].kind == "loose" or located.path == located.home:
        return examined
    parts = [part for part in parts_beside(storage, located.home) if part.kind in ("training", "export")]
    if len(parts) < 2:
        return examined
    whole = examine(storage, located.home, look)
    return whole if whole.source.located.home == located.home else examined


def restore_original(examined: Examined, look: Look, destination: Destination, *, reset: bool) -> Written:
    try:
        return _copy_remedied(examined, look, destination)
    except _NotAsItWas as refusal:
        if not can_be_written_anew(examined) or has_lost_weights(examined.source.description, examined.damage):
            raise
        return _write_anew(examined, look, destination, refusal if not reset else None)


def _write_anew(examined: Examined, look: Look, destination: Destination, refusal: ShardmendError | None) -> Written:
    """`refusal` is raised if moments are lost. Without one, they are reset."""
    source, damage, _ = examined
    carrying = describe(source.storage, source.located, look._replace(carry=True))
    # Only what is carried is taken from this second reading. The first has the findings of a seal.
    for name in ("optimizers", "extras", "engine"):
        setattr(source.description, name, getattr(carrying.description, name))
    if refusal and (lost := lost_state(source.description.optimizers, damage)):
        raise ShardmendError(
            f"{refusal} The optimizer's state of {some(lost, 2)} is lost with it.",
            f"To resume with those moments reset, add --reset-moments. {refusal.fix}",
            findings=refusal.findings,
        )
    optimizers, findings = whole_optimizers(examined, None, reset=True)
    snapshot = snapshot_of(source, damage.mend(source.storage), optimizers)
    snapshot.findings += findings
    assert snapshot.engine
    target = Target(
        f"zero{snapshot.engine.stage}", snapshot.engine.data_ranks, batch_of(source), True, {}, keeps_exports=True
    )
    return relayout(examined, snapshot, target, destination.path, destination.create_output, look.progress)


def _copy_remedied(examined: Examined, look: Look, destination: Destination) -> Written:
    source, unsealed = examined.source, examined.unsealed
    findings = list(findings_of(source.description, examined.damage))
    # Only the seal knows of these. A lost description can be replaced, but then the seal no longer fits.
    replaced = unsealed.beyond_repair.keys() - unsealed.parity.keys() if unsealed else set()
    if not replaced <= source.description.restored.keys():
        raise _refusal(examined, look, [found for found in findings if found.file in replaced])
    view = examined
    look = look._replace(accept=frozenset(examined.damage.accepted))  # with those that the seal recorded
    for _ in range(_MOST_ROUNDS):
        view = examine(_remedied(view), source.located.path, look._replace(use_seal=False))
        audit(view.source.storage, view.source.description, view.damage, look.progress)
        findings += view.damage.findings
        if not (view.damage.mended or view.damage.stale_files or view.source.description.restored):
            break
    view.damage.sealed_files |= examined.damage.sealed_files - replaced
    report = report_on(view, was_read=True, key=None)
    if report.status != "healthy":
        raise _refusal(examined, look, errors_in(report.findings))

    storage, root = view.source.storage, view.source.located.home
    files = files_of(storage, view.source, root)
    findings += links_left_out(storage, view.source, root)
    if record := _manifest_of_accepted(view.source, report.findings, files):
        storage = Overlay(storage, {join(root, manifest.NAME): holding(record)})
        files[manifest.NAME] = len(record)
    if unsealed and _is_outdated_by_copy(storage, unsealed, root, files, is_manifest_new=bool(record)):
        files = {name: size for name, size in files.items() if not seal_folder.is_seal(name.rpartition("/")[0])}
    folders = [name for name, entry in storage.listing(root).items() if entry.is_folder and not name.startswith(".")]
    if others := [name for name in folders if not any(file.startswith(f"{name}/") for file in files)]:
        findings.append(catalogue.NOT_INCLUDED(f"These folders were not copied: {some(others)}.", root))
    sources = {name: (join(root, name), size_bytes) for name, size_bytes in files.items()}
    storage, sources = _in_loadable_layout(view.source._replace(storage=storage), sources)
    sources = {name: sources[name] for name in sorted(sources, key=is_entry_point)}
    files = {name: size_bytes for name, (_, size_bytes) in sources.items()}
    unless_same = partial(_reason_to_keep, destination, storage, sources)
    with closing(replace(destination, reason_to_keep=unless_same).create_output()) as output:
        output.reserve(files)
        copy_files(storage, Executor(storage, look.progress, sum(files.values())), output, sources)
        storage.assert_unchanged()
        output.commit()
    facts = report.layout, report.step, report.world_size
    return Written(
        destination.path,
        source.located.path,
        *facts,
        tuple(files),
        sum(files.values()),
        worst_first(findings),
        report.labels,
        {},
    )


def _manifest_of_accepted(source: Assembled, findings: Collection[Finding], files: dict[str, int]) -> bytes | None:
    """Return a manifest that records the accepted findings, or None if there is nothing new to record."""
    if not accepted_ids(findings):
        return None
    if manifest.NAME in files:
        return manifest.with_findings(source.storage, source.located.home, findings)
    return manifest.render_resumable(provenance(source), {}, {}, findings, files)


def _is_outdated_by_copy(
    storage: Storage, unsealed: Unsealed, root: str, names: Collection[str], *, is_manifest_new: bool
) -> bool:
    """Return whether a copy of these files would not match the seal, which then must not be copied with them."""
    unchanged = [name for name in names if not (is_manifest_new and name == manifest.NAME)]
    copied = {storage.resolve(join(root, name)) for name in unchanged}
    return bool(unsealed.beyond_repair) or not copied.issuperset(map(storage.resolve, unsealed.data))


def _in_loadable_layout(source: Assembled, sources: _Sources) -> tuple[Storage, _Sources]:
    """Give a DeepSpeed checkpoint its tag folder and a `latest` that names it, whichever level was named.

    Without either, `load_checkpoint` only logs a warning, and the job starts from scratch.
    """
    storage, home, weights = source.storage, source.located.home, source.located.weights[0]
    entry = storage.stat(weights.path)
    latest = deepspeed.latest_file_for(list_folder(storage, weights.path)) if entry and entry.is_folder else None
    if latest is None:
        return storage, sources
    tag = _tag_name(source)
    if weights.path == home:
        sources = {f"{tag}/{name}": file for name, file in sources.items()}
        if source.config and source.config_path and (config := storage.stat(source.config_path)):
            sources["config.json"] = source.config_path, config.size_bytes
    text = os.fsencode(tag)
    if latest in sources:
        path, size_bytes = sources[latest]
        if storage.read(path, 0, size_bytes).strip().rstrip(b"/") == text:
            return storage, sources
    path = join(home, latest)
    return Overlay(storage, {path: holding(text)}), sources | {latest: (path, len(text))}


def _tag_name(source: Assembled) -> str:
    """Return the tag folder's name in the output: its own, if `latest` can name that."""
    storage, home, path = source.storage, source.located.home, source.located.weights[0].path
    if path != home and path.startswith(join(home, "")):
        return path.removeprefix(join(home, ""))
    name = os.path.basename(storage.resolve(path))
    if path == home and (name != name.strip() or name in ("latest", "latest_universal", "config.json")):
        return f"global_step{source.description.step or 0}"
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


def _remedied(examined: Examined) -> Storage:
    storage = examined.damage.mend(examined.source.storage)
    files: dict[str, Virtual | None] = dict.fromkeys(
        examined.damage.stale_files - examined.source.description.ranks.keys()
    )
    for path, content in examined.source.description.restored.items():
        files[path] = holding(content) if isinstance(content, bytes) else reading(storage, content) if content else None
    return Overlay(storage, files)


def _refusal(examined: Examined, look: Look, obstacles: list[Finding]) -> ShardmendError:
    report = report_on(audited(examined, look), was_read=True, key=None)
    if report.status == "lost":
        return DamagedCheckpointError(report)
    model = next((line for line in report.commands if "--as original" not in line), command("check", report.path))
    return _NotAsItWas(
        f"{report.path} cannot be given back in its own layout. {obstacles[0].file}: {obstacles[0].message}",
        f"Every weight survives. For a model, run: {model}",
        findings=obstacles,
    )
