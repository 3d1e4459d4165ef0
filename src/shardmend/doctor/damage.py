"""What a checkpoint's damage has to do with the cause: its effect, the same fault seen again, or one more fault."""

import os
from dataclasses import replace

from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.doctor.story import RunDiagnosis
from shardmend.findings import catalogue
from shardmend.findings.causes import numerics
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_count
from shardmend.logs import attempts

_CUT_OFF = frozenset(
    rule.id
    for rule in (catalogue.TRUNCATED, catalogue.MISSING, catalogue.UNFINISHED, catalogue.NO_INDEX, catalogue.BAD_LATEST)
)
_WRONG_WEIGHTS = frozenset(
    rule.id
    for rule in (catalogue.COPIES_DISAGREE, catalogue.ZERO_WEIGHTS, catalogue.HUGE_VALUES, catalogue.IGNORED_NAMES)
)
_FAILED_IN_A_SAVE = "It failed while {} was being saved"
_ENDS_A_SAVE = {
    "disk-full": "The disk filled while {} was being saved",
    "external-kill": "The stop came while {} was being saved",
    "host-oom-kill": "The kill came while {} was being saved",
    "gpu-hardware-fault": _FAILED_IN_A_SAVE,
}
_SAVING = ("save_checkpoint", "in save_model", "in save_state", "checkpoint/state_dict_saver.py")
FAILS_A_LOAD = _CUT_OFF | {catalogue.PLACEHOLDERS.id, catalogue.FLAT_ROOT.id, catalogue.SHAPE_MISMATCH.id}


def tell_damage(story: RunDiagnosis, report: CheckReport, *, is_last_save: bool) -> None:
    name = os.path.basename(report.path)
    for finding in _by_kind(report):
        cause, effect = story.cause, replace(finding, severity="warning")
        if cause and is_last_save and (link := _led_to(story, cause, finding, name)):
            story.amend(cause, add="" if story.effects else link)
            story.effects.append(effect)
        elif cause and _is_same(story, cause, finding):
            story.put(cause, replace(finding, message=f"{finding.message} So the load failed."))
        elif cause and story.began_badly and story.is_cause_logged and finding.id in _WRONG_WEIGHTS:
            story.put(cause, replace(finding, message=f"{finding.message} {explains(cause)}"))
        elif finding.id in _CUT_OFF and any(_is_cut_off(one, report) for one in only_errors(story.findings)):
            story.effects.append(effect)
        else:
            story.findings.append(finding)


def tell_undamaged(story: RunDiagnosis) -> None:
    """A load that failed on a checkpoint in which nothing is wrong would otherwise read as a contradiction."""
    cause, is_sound = story.cause, all(report.status == "healthy" for report in story.reports.values())
    if cause and story.safe and is_sound and story.is_cause_logged and cause.id in _CUT_OFF:
        whole = f"{story.safe.path} is whole here, so the job read another copy, or read it before it was complete."
        story.amend(cause, add=whole)


def how_a_save_ended(story: RunDiagnosis) -> str | None:
    """Words for a cause that may have broken a save off. A rank that is killed leaves only the others' tracebacks."""
    errors = attempts.last_attempt(story.failure.run).events if story.failure and story.is_cause_logged else ()
    was_saving = any(error.passes_through(*_SAVING) for error in errors)
    return _ENDS_A_SAVE.get(story.cause_id, _FAILED_IN_A_SAVE if was_saving else None)


def explains(logged: Finding) -> str:
    return f"Training from such weights gives what the log shows: {logged.id}."


def _led_to(story: RunDiagnosis, cause: Finding, damage: Finding, name: str) -> str | None:
    if (ending := how_a_save_ended(story)) and damage.id in _CUT_OFF:
        instead = f", and {os.path.basename(story.safe.path)} is the last that is whole" if story.safe else ""
        return f"{ending.format(name)}, so that is cut short{instead}."
    is_of_numbers = story.began_badly or cause.id == numerics.NONFINITE_GRAD_NORM.id
    return f"{name} holds NaN or infinity too." if is_of_numbers and damage.id == catalogue.NON_FINITE.id else None


def _is_cut_off(finding: Finding, report: CheckReport) -> bool:
    """One broken-off save leaves files that are short, files that are missing, and no index."""
    return finding.id in _CUT_OFF and finding.file in {found.file for found in report.findings}


def _is_same(story: RunDiagnosis, cause: Finding, damage: Finding) -> bool:
    is_alike = cause.id == damage.id or {cause.id, damage.id} <= _CUT_OFF
    is_of_shapes = cause.id == catalogue.SHAPE_MISMATCH.id and damage.id in FAILS_A_LOAD - _CUT_OFF
    return story.is_cause_logged and (is_alike or is_of_shapes)


def _by_kind(report: CheckReport) -> list[Finding]:
    kinds: dict[str, list[Finding]] = {}
    errors = only_errors(report.findings)
    proven_files = {finding.file for finding in errors if not finding.heuristic}
    for finding in errors:
        if finding.heuristic and finding.file in proven_files:  # the same fault, seen in another way
            continue
        kinds.setdefault(finding.id, []).append(finding)
    return [
        replace(
            first,
            message=first.message + f" The same goes for {format_count(len(more), 'more file')}." * bool(more),
            action=None,
        )
        for first, *more in kinds.values()
    ]
