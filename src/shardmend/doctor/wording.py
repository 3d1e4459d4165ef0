"""Writes the findings of a diagnosis, once the root cause is chosen. Nothing here decides anything."""

import os
from collections.abc import Iterator
from dataclasses import replace

from shardmend.doctor.exports import Outcome
from shardmend.doctor.facts import RunFacts
from shardmend.doctor.inventory import find_log_beside
from shardmend.doctor.memory import MemoryAdvice
from shardmend.doctor.root_cause import Effect, Link, RootCause, weigh_lint_finding
from shardmend.doctor.safe_checkpoint import INCOMPLETE_SAVE, summarize_damage
from shardmend.doctor.world_size import find_current_world_size
from shardmend.findings import catalogue, runs, shared_causes
from shardmend.findings.causes import numerics, resuming
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_count, format_names
from shardmend.preflight.memory.estimate import GIB
from shardmend.runs.timeline import Timeline

QUICK_NOTE = runs.UNCHECKED("Because of --quick, no tensor data was read, so no checksum or value was tested.")
_MAX_SETUPS_SHOWN = 3
_HOW_TO_TEST_WEIGHTS = (
    "Next, check that every weight is loaded (use `strict=True`, and look for warnings about newly initialised "
    "weights). Then run one batch forward. If its loss is finite, check the data and the precision with "
    "`shardmend.training.Guard`, which names the first bad input, module or gradient."
)


def write_findings(
    facts: RunFacts, root: RootCause | None, memory: MemoryAdvice | None, others: list[Finding]
) -> list[Finding]:
    """Return the root cause, followed by the findings that it does not cover. `others` are listed too."""
    findings = [*facts.layer_changes.findings, *facts.search_findings, *facts.failure.findings]
    if not facts.log and not facts.has_unreadable_text:
        findings.append(_describe_missing_log(facts.inventory.paths[0]))
    findings += [*_list_checkpoint_findings(facts), *_list_export_findings(facts), *others, *facts.trends.findings]
    if facts.configs:
        unlinked = [one for one in facts.configs.findings if not (root and one in root.config_faults)]
        findings += [weigh_lint_finding(facts, finding) for finding in unlinked]
    else:
        findings.append(runs.UNCHECKED("No config or training script was found."))
    if not (facts.inventory.saves.checkpoints or facts.inventory.saves.exports):
        message = "No checkpoint was found."
        if facts.log and facts.log.checkpoint_path:
            message += f" The log mentions {facts.log.checkpoint_path}. To check it, add its path to the command."
        findings.append(runs.UNCHECKED(message))
    elif facts.quick:
        findings.append(QUICK_NOTE)
    if root:
        covered = {root.finding, facts.failure.symptom, *root.effects}
        findings = [_write_cause(facts, root, memory), *(one for one in findings if one not in covered)]
    return [replace(finding, fix=_choose_lint_fix(facts, finding)) for finding in findings]


def _write_cause(facts: RunFacts, root: RootCause, memory: MemoryAdvice | None) -> Finding:
    cause, verdict = root.finding, facts.failure.verdict
    sentences, fix = [cause.message, *_describe_links(facts, root)], cause.fix
    matching = [check for check in facts.exports if check.outcome is Outcome.MATCHES]
    if matching and facts.failure.bad_from_first_step:
        for check in matching:
            assert check.checkpoint
            sentences.append(
                f"{check.export.path} holds the weights of {check.checkpoint.path}, so it is not at fault."
            )
        is_replaced = not fix or cause.id == numerics.NONFINITE_GRAD_NORM.id
        fix = _HOW_TO_TEST_WEIGHTS if is_replaced else f"{fix} {_HOW_TO_TEST_WEIGHTS}"
    if memory:
        sentences += _describe_estimate(memory)
        fix = _list_setups_that_fit(memory) or fix
    if not root.config_faults:
        if cause.id == resuming.OPTIMIZER_STATE_MISMATCH.id:
            fix = (
                f"{fix} To restore it by name, call `shardmend.training.resume(path, model, optimizer)` on every rank."
            )
        return replace(cause, message=" ".join(sentences), fix=fix)
    source = root.config_faults[0]
    is_auto_cast = source.id == shared_causes.AUTO_CAST.id
    # `lint` gives only a note if this release, or the Trainer, does not cast ids. Then the config is not the cause.
    if not (is_auto_cast and source.severity == "note" and "deepspeed" in facts.record.versions):
        sentences.append(f"See {source.file}:{source.line}: {source.message}")
        cause = replace(cause, file=source.file, line=source.line)
        # A fix that was worked out from the log has the run's numbers. Otherwise `lint` knows the config better.
        if is_auto_cast or source.id == shared_causes.OPTIMIZER_ON_ONE_RANK.id or not (verdict and verdict.fix):
            fix = _choose_lint_fix(facts, source) or fix
    return replace(cause, message=" ".join(sentences), fix=fix)


def _describe_links(facts: RunFacts, root: RootCause) -> Iterator[str]:
    """Describe how the root cause is related to the symptom and to the checkpoints."""
    failure, selection, safe = facts.failure, facts.selection, facts.selection.safe
    if failure.symptom is None:
        return
    if root.link is Link.FAILED_LOAD:
        yield "That is why the job failed to load the checkpoint."
    elif root.link is Link.BAD_WEIGHTS:
        yield f"Training from such weights causes the fault that the log shows ({failure.symptom.id})."
    last_save = os.path.basename(selection.last_save.path) if selection.last_save else ""
    if Effect.INTERRUPTED_SAVE in root.effects.values():
        interruption = failure.describe_interruption(failure.symptom)
        yield f"{interruption} while {last_save} was being saved, so that checkpoint is incomplete."
        if safe:
            yield f"The last complete checkpoint is {os.path.basename(safe.path)}."
    if Effect.NON_FINITE_VALUES in root.effects.values():
        yield f"{last_save} also holds NaN or infinite values."
    if not safe or not failure.is_logged(root.finding):
        return
    if root.finding.id in INCOMPLETE_SAVE and all(report.status == "healthy" for report in facts.reports.values()):
        yield f"{safe.path} is intact here, so the job read another copy, or read it before it was complete."
    is_unknown_change = root.finding.id == resuming.WORLD_SIZE_CHANGED.id and not find_current_world_size(facts)
    if is_unknown_change and safe.resumable and safe.status == "healthy" and safe.world_size:
        yield f"{safe.path} was saved by {format_count(safe.world_size, 'rank')}."
        yield "Run `shardmend reshard` on it, with the new number of ranks as --ranks."


def _describe_estimate(memory: MemoryAdvice) -> Iterator[str]:
    estimate = memory.plan.chosen.estimate
    setup, needed_gib = estimate.setup, estimate.needed_bytes / GIB
    batch = f"{setup.micro_batch} x {setup.seq_len:,} tokens on {format_count(setup.gpus, 'GPU')}"
    yield f"By estimate, {setup.label} with {batch} needs {needed_gib:,.1f} GiB per GPU."
    if memory.assumed:
        yield f"These settings were not recorded, and are assumed: {format_names(memory.assumed, 4)}."
    if memory.plan.remedies:
        return
    if memory.plan.fits:
        yield "That would fit, so the job used more memory than its recorded settings explain."
    else:
        yield "No setup of this model fits on these GPUs."


def _list_setups_that_fit(memory: MemoryAdvice) -> str | None:
    before = memory.plan.chosen.estimate.setup
    estimates = [remedy.estimate for remedy in memory.plan.remedies[:_MAX_SETUPS_SHOWN]]
    setups = [f"{one.setup.label_with_changes(before)} ({one.needed_bytes / GIB:,.1f} GiB)" for one in estimates]
    return f"Each of these setups fits: {'; '.join(setups)}." if setups else None


def _choose_lint_fix(facts: RunFacts, finding: Finding) -> str | None:
    """Return a finding's fix, with more detail for two findings of `lint` that have broken a run."""
    if finding.id == shared_causes.OPTIMIZER_ON_ONE_RANK.id:
        return (
            "Restore the optimizer on every rank, after the model is wrapped: "
            "`from shardmend.training import resume; resume(path, model, optimizer)` does that."
        )
    if finding.id != shared_causes.AUTO_CAST.id:
        return finding.fix
    if not (finding.file or "").endswith((".yaml", ".yml")):
        return f"{finding.fix} You can keep fp16."
    # Accelerate ignores the key in its YAML, so "set it to false" alone would send people to the wrong file.
    return (
        f"{finding.fix} Or give Accelerate a DeepSpeed JSON (deepspeed_config_file) with "
        '"fp16": {"enabled": true, "auto_cast": false}. You can keep fp16.'
    )


def _describe_missing_log(run: str) -> Finding:
    nearby = find_log_beside(run) if os.path.isdir(run) and run != "." else None
    condition = f"If {nearby} belongs to this run" if nearby else "If there is one"
    return runs.UNCHECKED(f"No log was found. {condition}, add its path to the command.")


def _list_checkpoint_findings(facts: RunFacts) -> Iterator[Finding]:
    selection = facts.selection
    yield from facts.read_failures
    if facts.timeline:
        yield from _list_rejections(facts.timeline)
    for report in selection.damaged:
        yield from summarize_damage(report)
    if not selection.safe:
        return
    has_bad_export = any(check.outcome is Outcome.WRONG_WEIGHTS for check in facts.exports)
    for finding in selection.safe.findings:
        is_in_export_finding = has_bad_export and finding.id == catalogue.BAD_CONVERTER.id
        if finding.severity == "warning" and not is_in_export_finding:
            yield finding
    if names := [os.path.basename(path) for path in selection.not_checked]:
        yield runs.UNCHECKED(f"Skipped {format_count(len(names), 'other checkpoint')}: {format_names(names, 2)}.")


def _list_rejections(timeline: Timeline) -> Iterator[Finding]:
    """List one finding for each reason that rules out checkpoints."""
    if timeline.ambiguity:
        yield timeline.ambiguity
    by_id: dict[str, list[Finding]] = {}
    for finding in timeline.rejected.values():
        by_id.setdefault(finding.id, []).append(finding)
    for first, *others in by_id.values():
        names = [os.path.basename(finding.file or "") for finding in others if finding.file != timeline.folder]
        more = f" The same applies to {format_names(names)}." if names else ""
        yield replace(first, message=first.message + more)
    yield from timeline.accepted.values()


def _list_export_findings(facts: RunFacts) -> Iterator[Finding]:
    for check in facts.exports:
        yield from check.findings
    if skipped := facts.skipped_exports:
        yield runs.UNCHECKED(f"Skipped {format_count(len(skipped), 'other model')}: {format_names(skipped, 2)}.")
    if not facts.inventory.saves.exports and facts.selection.safe and facts.failure.bad_from_first_step:
        yield runs.UNCHECKED("No exported model was found. If the job loaded one, add its path to have it compared.")
