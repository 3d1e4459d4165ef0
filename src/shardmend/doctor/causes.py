"""The cause, from the log and the Trainer's history, and the line of a config or script that it comes from."""

import os
from dataclasses import replace
from itertools import pairwise

from shardmend.checkpoints.loading.locate import step_order
from shardmend.doctor.last_attempt import modified
from shardmend.doctor.story import RunDiagnosis
from shardmend.doctor.texts import logs_beside
from shardmend.findings import runs, shared_causes
from shardmend.findings.causes import numerics, reading, resuming
from shardmend.findings.finding import Finding
from shardmend.logs import attempts, curves
from shardmend.logs.detect import loss
from shardmend.logs.diagnosis import Diagnosis
from shardmend.logs.parse.events import Kind, ParsedRun
from shardmend.logs.verdict import Verdict

_SPOILS_WEIGHTS = (
    numerics.LOSS_DIVERGENCE,
    numerics.NAN_IN_DATA,
    numerics.FP16_FORWARD_NAN,
    resuming.WEIGHTS_NOT_RESTORED,
)
_OF_GRADIENTS = (numerics.NONFINITE_GRAD_NORM.id, numerics.FP16_OVERFLOW_PERSISTENT.id)
_STEPS_ON_GARBAGE = 3
"""Garbage may give a huge but finite loss for a step or two."""
_FORESEEN_BY = {
    "batch-size-mismatch": ("batch-mismatch", "batch-missing"),
    "ids-cast-to-half": ("auto-cast-halves-ids",),
    "fp16-bf16-both": ("fp16-and-bf16",),
    "config-invalid-field": ("unknown-key-refused", "bad-value", "removed-key"),
    "optimizer-state-mismatch": ("script-optimizer-on-one-rank",),
    "collective-mismatch": ("script-collective-on-one-rank", "script-save-on-one-rank"),
    "slow-rank-timeout": ("script-collective-on-one-rank", "script-save-on-one-rank"),
    "gpu-count-mismatch": ("launch-gpu-count", "launch-task-count"),
    "rendezvous-unreachable": ("launch-node-count",),
    "oom-leak": ("script-loss-keeps-graph",),
    "oom-checkpoint-load": ("script-load-without-map-location",),
    "oom-comm-buffers": ("bucket-oversized",),
    "ckpt-weights-not-restored": ("script-mismatch-ignored",),
    "ckpt-zero3-placeholders": ("stage3-no-gather",),
}
"""A cause in a log, and the findings of `lint` that are the same fault."""
_ON_EVERY_RANK = (
    "Restore it on every rank, after the model is wrapped: "
    "`from shardmend.training import resume; resume(path, model, optimizer)` does that."
)
_CLOCK_SLACK_SECONDS = 120
_COPYING_SECONDS = 3600
"""A copy of a run may give its checkpoints a time this much later than its log's."""


def add_failure(story: RunDiagnosis) -> None:
    log, history = story.evidence.log, story.evidence.history
    if log and log.verdict and _still_counts(story, log, log.verdict):
        story.failure = log
        story.findings.append(log.findings[0])
    story.findings += log.notes if log else ()
    _add_bad_numbers(story)
    story.began_badly = _began_badly(story)
    if history and history.verdict and not story.cause and not (log and log.run.has_trained):
        story.failure = history
        story.findings.insert(0, history.findings[0])
    # The only warnings that gathering gives of its own accord are of a log or a config that could not be read.
    story.is_unchecked = any(
        note.id == runs.UNCHECKED.id and note.severity == "warning" for note in story.evidence.notes
    )
    if not log and not story.is_unchecked:
        run = story.evidence.paths[0]
        near = logs_beside(run) if os.path.isdir(run) and run != "." else []
        where = f"If {near[0]} is this run's" if near else "If there is one"
        story.skip(f"No log was found. {where}, name it after the run.")


def _still_counts(story: RunDiagnosis, log: Diagnosis, verdict: Verdict) -> bool:
    evidence = story.evidence
    if not evidence.saves.checkpoints or not evidence.texts.named.isdisjoint(log.run.files):
        return True
    run, newest = log.run, evidence.saves.checkpoints[0]
    if verdict.rule is reading.UNKNOWN and not run.has_trained and not any(e.name or e.code for e in run.events):
        story.skip("It shows neither an error nor a training step.", run.files[-1])
        return False
    logged = max((sample.step or 0 for sample in run.samples("loss", "progress")), default=0)
    saved = (step_order(os.path.basename(newest)) or (0, 0))[1]
    later = (modified(newest) or 0) - max(modified(file) or float("inf") for file in run.files)
    is_about_it = os.path.basename(evidence.named_in_log or "") == os.path.basename(newest)
    if is_about_it or later < _CLOCK_SLACK_SECONDS or logged >= saved:
        return True
    if not logged and later < _COPYING_SECONDS:
        story.skip(f"It is older than {newest}, and may be of an earlier attempt.", verdict.evidence[0].file)
        return True
    message = f"It ends in {log.cause}, but {newest} was saved afterwards, so the run went on."
    story.findings.append(runs.OLD_LOG(message, verdict.evidence[0].file))
    return False


def _spoiling(log: Diagnosis | None) -> Verdict | None:
    """A crash or a time limit may hide that the loss had gone wrong long before."""
    if log is None or log.verdict is None:
        return None
    if log.verdict.rule in _SPOILS_WEIGHTS:
        return log.verdict
    attempt = attempts.last_attempt(log.run)
    found = loss.non_finite_loss(attempt) or loss.divergence(attempt)
    return found if found and found.rule in (*_SPOILS_WEIGHTS, reading.UNKNOWN) else None


def _add_bad_numbers(story: RunDiagnosis) -> None:
    failure, history = story.failure, story.evidence.history
    logged, kept = _spoiling(failure), _spoiling(history)
    story.bad_numbers = verdict = logged or kept
    if verdict is None:
        return
    known = curves.loss_curve(history.run) if history else []
    steps = [
        _first_bad_step(read.run, one, known) for read, one in ((history, kept), (failure, logged)) if read and one
    ]
    story.first_bad_step = min((step for step in steps if step is not None), default=None)
    if story.cause and story.cause.id == verdict.rule.id:
        return
    first = verdict.evidence[0]
    story.findings.append(replace(verdict.rule(verdict.message, first.file, fix=verdict.fix), line=first.number))
    story.failure = failure or history


def _began_badly(story: RunDiagnosis) -> bool:
    failure = story.failure
    if failure is None or not (story.bad_numbers or failure.cause in _OF_GRADIENTS):
        return False
    sound = [point for point in curves.loss_curve(attempts.last_attempt(failure.run)) if not point.is_invalid]
    is_at_once = len(sound) <= (0 if story.bad_numbers else _STEPS_ON_GARBAGE)
    return is_at_once or failure.cause == resuming.WEIGHTS_NOT_RESTORED.id


def _first_bad_step(run: ParsedRun, verdict: Verdict, history: list[curves.Point]) -> int | None:
    """None also where the log counts its steps anew in each epoch, as a checkpoint does not."""
    curve = curves.loss_curve(run)
    bad = next((point for point in curve if point.line == verdict.evidence[0]), None)
    starts_anew = any(
        (one.step or 0) > (other.step or 0) and one.epoch != other.epoch for one, other in pairwise(curve)
    )
    return None if starts_anew else step_at(bad, history) if bad else verdict.step


def step_at(point: curves.Point, history: list[curves.Point]) -> int | None:
    """The Trainer prints only the epoch. Its state has the step too, and the two are in proportion."""
    if point.step is not None or not (point.epoch and history and history[-1].step and history[-1].epoch):
        return point.step
    step = point.epoch * history[-1].step / history[-1].epoch
    return round(step) if 0 < step < 1e15 else None


def add_configs(story: RunDiagnosis) -> None:
    linted, cause = story.evidence.linted, story.cause
    found = list(linted.findings) if linted else []
    same_ids = (cause.id, *_FORESEEN_BY.get(cause.id, ())) if cause else ()
    same = [finding for finding in found if finding.id in same_ids]
    if cause and same:
        _join(story, cause, same[0])
    elif cause and cause.id == resuming.OPTIMIZER_STATE_MISMATCH.id:
        call = "`shardmend.training.resume(path, model, optimizer)`, on every rank, restores it by name."
        story.amend(cause, fix=f"{cause.fix} {call}")
    story.findings += [_in_this_run(story, finding) for finding in found if finding not in same]
    if not linted:
        story.skip("No config or training script was found.")


def _join(story: RunDiagnosis, cause: Finding, source: Finding) -> None:
    """The log's own fix has the run's numbers. The config's is better where it knows how the config is read."""
    verdict = story.failure.verdict if story.failure else None
    fix = cause.fix if verdict and verdict.fix else source.fix
    if source.id == shared_causes.OPTIMIZER_ON_ONE_RANK.id:
        fix = _ON_EVERY_RANK
    elif source.id == shared_causes.AUTO_CAST.id:
        if source.severity == "note" and story.evidence.linted and story.evidence.linted.is_dated:
            return  # this release, or the Trainer, does not cast ids: it is not the config's doing
        fix = _without_auto_cast(source)
    said = source.message.partition(". ")[0].rstrip(".")
    message = f"{cause.message} See {source.file}:{source.line}: {said}."
    story.put(cause, replace(cause, message=message, file=source.file, line=source.line, fix=fix or cause.fix))


def _without_auto_cast(source: Finding) -> str:
    """Accelerate ignores the key in its YAML, so "set it to false" alone would send people to the wrong file."""
    if "auto_cast" in (source.fix or ""):
        return f"{source.fix} You can keep fp16."
    return (
        f"{source.fix} Or give Accelerate a DeepSpeed JSON (deepspeed_config_file) with "
        '"fp16": {"enabled": true, "auto_cast": false}. You can keep fp16.'
    )


def _in_this_run(story: RunDiagnosis, finding: Finding) -> Finding:
    """`lint` says what may happen. The run says whether it did."""
    log, linted = story.evidence.log, story.evidence.linted
    if finding.id == shared_causes.OPTIMIZER_ON_ONE_RANK.id:
        has_resumed = log and log.run.of_kind(Kind.RESUME)
        return replace(finding, fix=_ON_EVERY_RANK, severity="error" if has_resumed else finding.severity)
    is_named = finding.file in story.evidence.texts.named
    if finding.id == shared_causes.AUTO_CAST.id and not (log and log.run.has_trained):
        is_open = linted and not linted.is_dated and not story.evidence.saves.checkpoints
        return replace(finding, fix=_without_auto_cast(finding), severity="warning" if is_open else finding.severity)
    if finding.severity == "error" and log and log.run.has_trained and not is_named:
        message = f"{finding.message} The run did train, so it had another config, or this one has changed."
        return replace(finding, message=message, severity="warning")
    return finding
