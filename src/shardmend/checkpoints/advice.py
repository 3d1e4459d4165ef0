"""What to type next."""

import itertools
import os
from dataclasses import replace

from shardmend.checkpoints.examine import Examined
from shardmend.checkpoints.series import neighbours
from shardmend.findings.finding import errors_in
from shardmend.findings.words import command
from shardmend.recovery.verdict import Report, verdict
from shardmend.storage.base import Storage, is_within, join
from shardmend.tensors.names import is_adapter_name

NEXT = "Next: "
"""Stands before the command at the end of an error's fix."""


def report_on(examined: Examined, *, was_read: bool, key: str | None, destination: str | None = None) -> Report:
    source, damage, unsealed = examined
    report = verdict(source.located.path, source.description, damage, sealed=bool(unsealed), was_read=was_read)
    commands = _commands(examined, report, [] if key is None else [f"--key={key}"], destination)
    findings = (
        replace(found, fix=f"{found.fix or ''} {NEXT}{commands[0]}".lstrip()) if found.severity == "error" else found
        for found in report.findings
    )
    return replace(report, commands=tuple(commands), findings=tuple(findings) if commands else report.findings)


def _commands(examined: Examined, report: Report, options: list[str], destination: str | None) -> list[str]:
    storage, located, description, *_ = examined.source
    export = options + ["--as", "state-dict"] * any(map(is_adapter_name, description.weights))

    def writing(verb: str, suffix: str, *words: str) -> str:
        return command(verb, located.path, destination or _free_name(storage, examined, suffix), options=words)

    if report.status == "healthy":
        return [writing("merge", "merged", *export)]
    older = neighbours(storage, located)[0]
    resume = [command("latest", storage.parent(older[0]))] if older and not report.resumable else []
    if report.status == "recoverable":
        restore = [writing("repair", "restored", "--as", "original")] * _is_restorable(examined, report)
        model = [writing("repair", "repaired", *export)]
        return model + restore if destination else restore + model + resume * (not restore)
    fill = [writing("repair", "repaired", *export, "--fill-from", older[0])] if older and description.weights else []
    has_whole = len(report.lost) < len(description.weights) + len(description.absent)
    return resume + fill + [writing("repair", "partial", *export, "--allow-partial")] * has_whole


def _is_restorable(examined: Examined, report: Report) -> bool:
    source, damage, unsealed = examined
    given_back = unsealed.mended.keys() - unsealed.beyond_repair.keys() if unsealed else set()
    mendable = {*given_back, *source.description.restored, *damage.stale_files - source.description.ranks.keys()}
    flips = {record.file for record in damage.mended}
    return all(
        found.file in mendable or (found.id == "ckpt-flipped-bit" and found.file in flips)
        for found in errors_in(report.findings)
    )


def _free_name(storage: Storage, examined: Examined, suffix: str) -> str:
    """A folder that does not exist and lies outside the run: in the working directory, if that will do."""
    located = examined.source.located
    real, entry = storage.resolve(located.path), storage.stat(located.path)
    name = os.path.basename(real) if entry and entry.is_folder else os.path.splitext(os.path.basename(real))[0]
    run = storage.resolve((located.outer or [located.home])[0])
    # Inside the run, it would be taken for one more checkpoint.
    stem = join(os.path.dirname(run) if is_within(os.getcwd(), run) else ".", f"{name}-{suffix}")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if storage.stat(name) is None)
