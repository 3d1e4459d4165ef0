"""What to type next."""

import itertools
import os
import re
from dataclasses import replace

from shardmend.checkpoints.base_model import Base
from shardmend.checkpoints.examine import Examined, Look, examine
from shardmend.checkpoints.export_plan import can_export_model
from shardmend.checkpoints.series import neighbours
from shardmend.findings import catalogue
from shardmend.findings.acceptance import accept_options, accepted_ids
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, errors_in
from shardmend.findings.words import NEXT, command
from shardmend.recovery.damage import best_cover
from shardmend.recovery.verdict import Report, Status, verdict
from shardmend.storage.base import Storage, is_folder, is_within, join, working_directory

_MOST_TRIED = 3


def report_on(
    examined: Examined,
    *,
    was_read: bool,
    key: str | None,
    base: Base | None = None,
    destination: str | None = None,
    only_weights: bool = False,
) -> Report:
    """Return the verdict on a checkpoint, with the commands to type next.

    If `only_weights` were examined, nothing shows whether `repair --as original` would work, so it is not suggested.
    """
    source, damage, unsealed = examined
    report = verdict(source.located.path, source.description, damage, sealed=bool(unsealed), was_read=was_read)
    if report.status != "healthy":
        source.storage.assert_unchanged()  # a checkpoint that the job is deleting or rewriting is not damaged
    if destination and is_folder(source.storage, destination) and source.storage.listing(destination):
        destination = None  # it would need --overwrite, and a repair should not replace a sound model
    commands = _commands(examined, report, key, base, destination, only_weights=only_weights)
    findings = tuple(_with_way_forward(finding, commands) for finding in report.findings)
    return replace(report, commands=tuple(commands), findings=findings)


def _with_way_forward(finding: Finding, commands: list[str]) -> Finding:
    if finding.severity != "error":
        return finding
    sentences = [finding.fix] if finding.fix else []
    if finding.heuristic:
        sentences.append(f"If you know that this does no harm, add --accept {finding.id}.")
    if commands:
        sentences.append(f"{NEXT}{commands[0]}")
    return replace(finding, fix=" ".join(sentences) or None)


def accepted_options(examined: Examined) -> list[str]:
    """Return the `--accept` options that a later command needs to reach the same verdict."""
    findings = [*examined.source.description.findings, *examined.damage.findings]
    return accept_options(accepted_ids(findings))


def _commands(
    examined: Examined,
    report: Report,
    key: str | None,
    base: Base | None,
    destination: str | None,
    *,
    only_weights: bool,
) -> list[str]:
    storage, located, description, *_ = examined.source
    accepted = accepted_options(examined)
    export = accepted if key is None else [f"--key={key}", *accepted]
    if not can_export_model(examined, base):
        export = [*export, "--as", "state-dict"]
    elif base:
        export = [*export, "--base", base.folder.path]

    def writing(verb: str, suffix: str, *words: str) -> str:
        return command(verb, located.path, destination or free_name(storage, examined, suffix), options=words)

    if report.status == "healthy":
        return [writing("merge", "merged", *export)]
    glanced = {path: _glance(storage, path) for path in neighbours(storage, located)[0][:_MOST_TRIED]}
    older = [path for path, status in glanced.items() if status != "lost"]
    can_fall_back = "healthy" in glanced.values() and not report.resumable
    resume = [command("latest", storage.parent(older[0]), options=accepted)] if can_fall_back else []
    if report.status == "recoverable":
        model, anew = [writing("repair", "repaired", *export)], []
        if only_weights or _has_unreadable_config(examined):
            return model if destination else model + resume
        restore = [writing("repair", "restored", "--as", "original", *accepted)] * _is_restorable(examined, report)
        if not restore and can_be_written_anew(examined):
            covers = (best_cover(tensor, examined.damage) for tensor in description.optimizer.values())
            reset = ["--reset-moments"] * any(cover.label == "lost" for cover in covers)
            anew = [writing("repair", "restored", "--as", "original", *reset, *accepted)]
        return model + restore + anew if destination else restore + model + anew + resume * (not restore)
    untried = [path for path in older if path not in description.fillers.values() and description.weights]
    fill = [writing("repair", "repaired", *export, "--fill-from", path) for path in untried[:1]]
    has_whole = len(report.lost) < len(description.weights) + len(description.absent)
    return resume + fill + [writing("repair", "partial", *export, "--allow-partial")] * has_whole


def _glance(storage: Storage, path: str) -> Status:
    """As far as its metadata shows."""
    try:
        with storage.browsing():
            source, damage, _ = examine(storage, path, Look(quick=True))
    except ShardmendError:
        return "lost"
    return verdict(path, source.description, damage, sealed=False, was_read=False).status


def can_be_written_anew(examined: Examined) -> bool:
    """Whether this is plain ZeRO with its counters, and all damage is in the files that its writer replaces."""
    description, faulty = examined.source.description, _faulty(examined)
    is_zero = re.fullmatch(r"DeepSpeed ZeRO-[123]", description.layout) and description.has_optimizer
    has_counters = any(file.endswith("model_states.pt") and file not in faulty for file in description.ranks)
    own = {*description.ranks, *description.spare_files, *description.restored}
    return bool(is_zero) and has_counters and faulty <= own and not description.fillers


def _has_unreadable_config(examined: Examined) -> bool:
    """Return whether the checkpoint's own config is damaged, which not every command counts as an error."""
    source = examined.source
    is_restored = source.config_path in source.description.restored
    return source.owns_config and source.config is None and not is_restored


def _faulty(examined: Examined) -> set[str | None]:
    return {found.file for found in errors_in([*examined.source.description.findings, *examined.damage.findings])}


def _is_restorable(examined: Examined, report: Report) -> bool:
    source, damage, unsealed = examined
    given_back = unsealed.mended.keys() - unsealed.beyond_repair.keys() if unsealed else set()
    restored, ranks = source.description.restored, source.description.ranks
    # A rank's file can be put back in its place, but not made anew.
    replaced = {*given_back, *({*restored, *damage.stale_files} - ranks.keys())}
    remedies = {catalogue.MISPLACED.id: set(restored), catalogue.FLIPPED_BIT.id: {r.file for r in damage.mended}}
    is_shard = {
        path for path, content in restored.items() if isinstance(content, str) and not path.endswith(".metadata")
    }
    return all(
        found.file in given_back or found.file in replaced - is_shard or found.file in remedies.get(found.id, ())
        for found in errors_in(report.findings)
    )


def free_name(storage: Storage, examined: Examined, suffix: str) -> str:
    """A folder that does not exist and lies outside the run: in the working directory, if that will do."""
    located = examined.source.located
    real, entry = storage.resolve(located.path), storage.stat(located.path)
    name = os.path.basename(real) if entry and entry.is_folder else os.path.splitext(os.path.basename(real))[0]
    run = storage.resolve((located.outer or [located.home])[0])
    # Inside the run, it would be taken for one more checkpoint.
    stem = join(os.path.dirname(run) if is_within(working_directory() or run, run) else ".", f"{name}-{suffix}")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if storage.stat(name) is None)
