"""Hold the models that were exported from a run against its checkpoints.

An export may rightly differ: the last save of a run comes some steps after its last checkpoint, and the base model
may lie beside them. So a difference is a fault only if the export's place says where it is from, or it is garbage.
"""

import os
import re
from dataclasses import replace

from shardmend.api.diff import DiffResult, diff
from shardmend.checkpoints.loading.locate import step_order
from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.doctor.damage import explains, tell_damage
from shardmend.doctor.fallback import Opener, step_of
from shardmend.doctor.next_steps import purpose_of
from shardmend.doctor.story import RunDiagnosis
from shardmend.doctor.texts import head_of
from shardmend.findings import catalogue, runs
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_command, format_count, format_names
from shardmend.storage.base import is_within

_MOST_COMPARED = 3
_FAR = 0.7
"""Of a tensor's norm. Zeros are 1 away, and unrelated values of the same size 1.4; fine-tuning moves far less."""
_UNRELATED = 1.2
_NEARLY_ALL = 0.9
_STARTED_FROM = re.compile(r"(?i)(?:^|[-_.])(?:base|pretrained|init|initial|teacher|ref|reference|ema)(?:$|[-_.])")
_FROM_A_BAD_FILE = ("ckpt-zero3-placeholders", "ckpt-fsdp-flat", "ckpt-truncated", "ckpt-missing-shards")
_TEST_NEXT = (
    "Next, test that the load takes every weight (`strict=True`, and no warning of newly initialised ones). Then run "
    "one batch forward with those weights: if its loss is finite, look at the data and at the precision with "
    "`shardmend.training.Guard`, which names the first bad input, module or gradient."
)


def compare(story: RunDiagnosis, open_: Opener, progress: Progress | None) -> None:
    evidence = story.evidence
    loaded = os.path.basename((evidence.named_in_log or "").rstrip("/"))
    exports = sorted(
        evidence.saves.exports, key=lambda path: (path not in evidence.texts.named, os.path.basename(path) != loaded)
    )
    chosen = [path for path in exports if _matters(story, path)][:_MOST_COMPARED]
    for path in chosen:
        report = open_(path, False)
        if report and (report.status != "healthy" or not story.safe):
            _check_alone(story, open_(path, True))
        elif report and story.safe:
            _against(story, path, _source_of(story, path, open_), progress)
    if left := [path for path in exports if path not in chosen]:
        story.skip(f"{format_count(len(left), 'other model')}: {format_names(left, 2)}.")
    if not exports and story.safe and story.began_badly:
        story.skip("No export was found. If the job loaded one, name it after the run, to have it compared.")


def _has_bad_converter(story: RunDiagnosis) -> bool:
    return any(finding.id == catalogue.BAD_CONVERTER.id for finding in story.findings)


def _matters(story: RunDiagnosis, path: str) -> bool:
    if path in story.evidence.texts.named:
        return True
    cause = story.failure.cause if story.failure else None
    is_open = cause in (None, "unknown", *_FROM_A_BAD_FILE) or story.began_badly or _has_bad_converter(story)
    name = os.path.basename(path)
    return is_open and not story.is_spoilt and (not _STARTED_FROM.search(name) or _was_loaded(story, name))


def _was_loaded(story: RunDiagnosis, name: str) -> bool:
    """By an attempt that went wrong at once."""
    logs = story.failure.run.files[:4] if story.failure and story.began_badly else []
    return any(re.search(rf"/{re.escape(name)}(?![\w.-])", head_of(log)) for log in logs)


def _check_alone(story: RunDiagnosis, report: CheckReport | None) -> None:
    if report is None or report.status == "healthy":
        return
    tell_damage(story, report, is_last_save=False)
    if report.status == "recoverable" or not story.safe:
        story.is_lost |= report.status == "lost" and not story.evidence.saves.checkpoints
        story.commands |= {line: purpose_of(line, report) for line in report.commands[:1]}
    elif story.safe.commands:
        story.suggest(story.safe.commands[0], f"a model that loads, in place of {report.path}")


def _source_of(story: RunDiagnosis, export: str, open_: Opener) -> tuple[CheckReport, bool]:
    """The checkpoint to compare with, and whether the export's place or name says that it is from there."""
    assert story.safe
    order, real = step_order(os.path.basename(export)), os.path.realpath(export)
    # Merging an adapter changes the weights on purpose.
    for path in story.evidence.saves.checkpoints if "merged" not in os.path.basename(export) else ():
        is_named_for_it = order is not None and order == step_order(os.path.basename(path))
        if is_named_for_it or (path != story.evidence.paths[0] and is_within(real, os.path.realpath(path))):
            report = open_(path, True)
            return (report, True) if report and report.status == "healthy" else (story.safe, False)
    saves = story.evidence.saves
    return story.safe, saves.is_one_named and (
        export in story.evidence.texts.named or is_within(export, story.safe.path)
    )


def _against(story: RunDiagnosis, export: str, source: tuple[CheckReport, bool], progress: Progress | None) -> None:
    checkpoint, is_its_source = source
    if story.quick:
        story.skip(f"Whether {export} holds the weights of {checkpoint.path}, since that takes their data.")
        if story.began_badly or _has_bad_converter(story):
            story.suggest(
                format_command("diff", checkpoint.path, export), "whether the export holds the checkpoint's weights"
            )
        return
    try:
        answer = diff(checkpoint.path, export, accept=story.accept, progress=progress)
    except ShardmendError as error:
        story.skip(str(error), export)
        return
    if not answer.different and (answer.equal or answer.rounded):
        _agrees(story, answer)
    elif answer.different and (is_its_source or (_is_garbage(story, answer) and not story.is_spoilt)):
        _is_wrong(story, checkpoint, answer)
    elif answer.different and story.began_badly:
        message = f"It differs from {checkpoint.path}. Unless it is of another step, that is the likely cause."
        story.findings.append(runs.BAD_EXPORT(message, export, severity="warning"))
    else:
        kind = f"of another step than {step_of(checkpoint)}" if answer.different else "another model"
        story.skip(f"It is not the model of {checkpoint.path}, and is taken to be {kind}.", export)


def _is_garbage(story: RunDiagnosis, answer: DiffResult) -> bool:
    distances = answer.different.values()
    far = sum((distance.relative or 0) > _FAR for distance in distances)
    has_reason = story.began_badly or _has_bad_converter(story)
    enough = _NEARLY_ALL / (2 if has_reason else 1) * (len(distances) + answer.equal + answer.rounded)
    is_wild = any((distance.max_absolute or 1e30) > 1e6 for distance in distances)
    # Only zeros lie exactly one norm away. Untouched memory is mostly that, and so is a bias before training.
    matrices = [one.relative or 0 for name, one in answer.different.items() if _starts_at_random(name)]
    is_blank = any(abs(relative - 1) < 1e-6 for relative in matrices)
    is_scrambled = len(matrices) > 1 and sum(relative > _UNRELATED for relative in matrices) > len(matrices) / 2
    return far >= enough or is_wild or is_blank or is_scrambled


def _starts_at_random(name: str) -> bool:
    return name.endswith("weight") and not re.search(r"(?i)norm|\bln_|lora_|gate\.|adapter", name)


def _agrees(story: RunDiagnosis, answer: DiffResult) -> None:
    if answer.incomparable:
        story.skip(
            f"{format_names(answer.incomparable)} could not be compared with {answer.a}. The rest agree.", answer.b
        )
    elif story.cause and story.began_badly:
        fix = _TEST_NEXT if story.cause.id == "nonfinite-grad-norm" else f"{story.cause.fix or ''} {_TEST_NEXT}".strip()
        story.amend(story.cause, add=f"{answer.b} holds the weights of {answer.a}, so it is not to blame.", fix=fix)


def _is_wrong(story: RunDiagnosis, checkpoint: CheckReport, answer: DiffResult) -> None:
    total = len(answer.different) + answer.equal + answer.rounded
    broken = sum(distance.max_absolute is None for distance in answer.different.values())
    how = (
        f"{len(answer.different):,} of {format_count(total, 'tensor')} differ"
        + f", {broken:,} with NaN or infinity" * bool(broken)
    )
    message = f"{answer.b} does not hold the weights of {answer.a}: {how}. The checkpoint itself is sound."
    if _has_bad_converter(story):
        message += " It was saved by DeepSpeed 0.16.0, whose zero_to_fp32.py writes uninitialised memory."
        story.findings = [found for found in story.findings if found.id != catalogue.BAD_CONVERTER.id]
    finding, cause = runs.BAD_EXPORT(message, answer.b, tensors=answer.different), story.cause
    if cause and story.began_badly and cause.id != runs.BAD_EXPORT.id:
        story.put(cause, replace(finding, message=f"{message} {explains(cause)}"))
    else:
        story.findings.append(finding)
    story.commands = {checkpoint.commands[0]: f"a model that loads, in place of {answer.b}"} | story.commands
