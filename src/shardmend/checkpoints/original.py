"""`repair --as original`: the checkpoint's own files, put right.

Every remedy is laid over the input, and that view is checked like any checkpoint. It is copied only if it is
healthy, so no remedy has to prove itself.
"""

from collections.abc import Callable
from contextlib import closing

from shardmend.checkpoints.advice import report_on
from shardmend.checkpoints.check import audited
from shardmend.checkpoints.contents import files_of
from shardmend.checkpoints.convert import Written
from shardmend.checkpoints.examine import Examined, Look, examine
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, errors_in, worst_first
from shardmend.findings.words import command, some
from shardmend.formats import seal_folder
from shardmend.recovery.audit import audit
from shardmend.recovery.verdict import DamagedCheckpointError, findings_of
from shardmend.storage.base import Output, Storage, join
from shardmend.storage.overlay import Overlay, Virtual, holding, reading
from shardmend.tensors.pieces import Record
from shardmend.transfer.executor import Executor
from shardmend.transfer.plan import raw_bytes, tasks_for

_MOST_ROUNDS = 3


def restore_original(examined: Examined, look: Look, destination: str, new_output: Callable[[], Output]) -> Written:
    source, unsealed = examined.source, examined.unsealed
    findings = list(findings_of(source.description, examined.damage))
    # Only the seal knows of these. A lost description can be replaced, but then the seal no longer fits.
    replaced = unsealed.beyond_repair.keys() - unsealed.parity.keys() if unsealed else set()
    if not replaced <= source.description.restored.keys():
        raise _refusal(examined, look, [found for found in findings if found.file in replaced])
    view = examined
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
    if unsealed and (unsealed.beyond_repair or not all(map(storage.stat, unsealed.data))):
        files = {name: size for name, size in files.items() if not seal_folder.is_seal(name.rpartition("/")[0])}
    folders = [name for name, entry in storage.listing(root).items() if entry.is_folder and not name.startswith(".")]
    if others := [name for name in folders if not any(file.startswith(f"{name}/") for file in files)]:
        findings.append(catalogue.NOT_INCLUDED(f"These folders were not copied: {some(others)}.", root))
    with closing(new_output()) as output:
        # Without these nothing loads, so they come last where files appear one by one.
        files = dict(sorted(files.items(), key=lambda item: item[0].endswith(("latest", ".metadata", ".json"))))
        output.reserve(files)
        whole = {name: raw_bytes(Record(join(root, name), 0, size, None), 0, size) for name, size in files.items()}
        tasks = (task for name, data in whole.items() for task in tasks_for(name, 0, [data]))
        Executor(storage, look.progress, sum(files.values())).run(tasks, output.write)
        storage.assert_unchanged()
        output.commit()
    facts = report.layout, report.step, report.world_size
    return Written(
        destination,
        source.located.path,
        *facts,
        tuple(files),
        sum(files.values()),
        worst_first(findings),
        report.labels,
        {},
    )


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
    model = next(
        (line for line in report.commands if not line.endswith("--as original")), command("check", report.path)
    )
    return ShardmendError(
        f"{report.path} cannot be given back in its own layout. {obstacles[0].file}: {obstacles[0].message}",
        f"Every weight survives. For a model, run: {model}",
        findings=obstacles,
    )
