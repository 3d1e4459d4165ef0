"""Chooses a run's root cause, and links the other faults to it.

The symptom is the first error in the log. A checkpoint or an export may explain it, and then that is the root cause.
Otherwise the symptom is, and some damage may be its effect. Without a symptom, the first error elsewhere is the root.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.doctor.exports import Outcome
from shardmend.doctor.facts import RunFacts
from shardmend.doctor.safe_checkpoint import INCOMPLETE_SAVE, WRONG_SHAPES, summarize_damage
from shardmend.doctor.world_size import WorldSizeChange
from shardmend.findings import catalogue, shared_causes
from shardmend.findings.causes import numerics
from shardmend.findings.finding import Finding, only_errors
from shardmend.logs.parse.events import Kind

_WRONG_VALUES = frozenset(
    rule.id
    for rule in (catalogue.COPIES_DISAGREE, catalogue.ZERO_WEIGHTS, catalogue.HUGE_VALUES, catalogue.IGNORED_NAMES)
)
"""The findings that let a load succeed with the wrong weights."""


class Link(Enum):
    """Says how the root cause led to the symptom."""

    BAD_WEIGHTS = auto()
    FAILED_LOAD = auto()
    WORLD_SIZE = auto()


class Effect(Enum):
    """Says why some damage is not a fault of its own."""

    INTERRUPTED_SAVE = auto()
    NON_FINITE_VALUES = auto()
    SAME_INCOMPLETE_SAVE = auto()
    """One interrupted save leaves truncated files, missing files and no index. Only the first counts."""


@dataclass(frozen=True)
class RootCause:
    """Holds the root cause, as its source reported it, and what is linked to it."""

    finding: Finding
    link: Link | None
    """None if the finding is the symptom itself, or if there is no symptom."""
    effects: Mapping[Finding, Effect]
    config_faults: tuple[Finding, ...]
    """The findings of `lint` that are the same fault, and so show where in a config or script it comes from."""


def choose_root_cause(facts: RunFacts, world_size: WorldSizeChange | None) -> RootCause | None:
    """Return the root cause, or None if the run has no fault."""
    symptom, faults = facts.failure.symptom, list(_list_faults(facts))
    effects = _find_effects(facts, faults)
    independent = [finding for _, finding in faults if finding not in effects]
    lint_findings = facts.configs.findings if facts.configs else ()
    link = None
    if symptom:
        root, link = next(_explain_symptom(facts, symptom, independent, world_size), (symptom, None))
    elif independent:
        root = independent[0]
    else:
        errors = only_errors(weigh_lint_finding(facts, finding) for finding in lint_findings)
        return RootCause(errors[0], None, effects, ()) if errors else None
    same_ids = [root.id, *catalogue.RULES[root.id].same_fault_as]
    return RootCause(root, link, effects, tuple(finding for finding in lint_findings if finding.id in same_ids))


def weigh_lint_finding(facts: RunFacts, finding: Finding) -> Finding:
    """Return a finding with its severity for this run. `lint` says what may happen, and the log says whether it did."""
    log, has_trained = facts.log, facts.log is not None and facts.log.run.has_trained
    if finding.id == shared_causes.OPTIMIZER_ON_ONE_RANK.id:
        return replace(finding, severity="error") if log and log.run.of_kind(Kind.RESUME) else finding
    if finding.id == shared_causes.AUTO_CAST.id and not has_trained:
        may_be_affected = "deepspeed" not in facts.record.versions and not facts.inventory.saves.checkpoints
        return replace(finding, severity="warning") if may_be_affected else finding
    if finding.severity == "error" and has_trained and finding.file not in facts.inventory.named:
        message = f"{finding.message} The run did train, so it used another config, or this one has changed since."
        return replace(finding, message=message, severity="warning")
    return finding


def _list_faults(facts: RunFacts) -> Iterator[tuple[CheckReport, Finding]]:
    """List the errors in the checkpoints, newest first, and then those in the exports."""
    for report in facts.selection.damaged:
        yield from ((report, finding) for finding in summarize_damage(report))
    for check in facts.exports:
        yield from ((check.export, finding) for finding in only_errors(check.findings))


def _find_effects(facts: RunFacts, faults: list[tuple[CheckReport, Finding]]) -> dict[Finding, Effect]:
    failure, symptom = facts.failure, facts.failure.symptom
    effects = {}
    incomplete_files = {one.file for one in only_errors(facts.search_findings) if one.id in INCOMPLETE_SAVE}
    for report, finding in faults:
        is_incomplete = finding.id in INCOMPLETE_SAVE
        if symptom and report is facts.selection.last_save:
            had_bad_values = failure.bad_from_first_step or symptom.id == numerics.NONFINITE_GRAD_NORM.id
            if is_incomplete and failure.describe_interruption(symptom):
                effects[finding] = Effect.INTERRUPTED_SAVE
            elif had_bad_values and finding.id == catalogue.NON_FINITE.id:
                effects[finding] = Effect.NON_FINITE_VALUES
        if is_incomplete and finding not in effects:
            if any(other.file in incomplete_files for other in report.findings):
                effects[finding] = Effect.SAME_INCOMPLETE_SAVE
            else:
                incomplete_files.add(finding.file)
    return effects


def _explain_symptom(
    facts: RunFacts, symptom: Finding, faults: list[Finding], world_size: WorldSizeChange | None
) -> Iterator[tuple[Finding, Link]]:
    """List the findings that would explain the symptom, the most convincing first."""
    failure = facts.failure
    for check in facts.exports:
        if check.outcome is Outcome.WRONG_WEIGHTS and failure.bad_from_first_step:
            yield check.findings[0], Link.BAD_WEIGHTS
    if not failure.is_logged(symptom):
        return
    for fault in faults:
        is_same = symptom.id == fault.id or {symptom.id, fault.id} <= INCOMPLETE_SAVE
        if is_same or (symptom.id == catalogue.SHAPE_MISMATCH.id and fault.id in WRONG_SHAPES):
            yield fault, Link.FAILED_LOAD
        elif failure.bad_from_first_step and fault.id in _WRONG_VALUES:
            yield fault, Link.BAD_WEIGHTS
    if world_size and world_size.explains_symptom:
        yield world_size.finding, Link.WORLD_SIZE
