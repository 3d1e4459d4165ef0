"""What to type: the commands that the joins have not already given, and the call that resumes."""

import os

from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.doctor.damage import how_a_save_ended
from shardmend.doctor.fallback import step_of
from shardmend.doctor.saves import free_name_for
from shardmend.doctor.story import RunDiagnosis
from shardmend.findings.acceptance import accept_options, accepted_ids
from shardmend.findings.causes import environment
from shardmend.findings.finding import Rule, only_errors
from shardmend.findings.formatting import format_command
from shardmend.logs.parse.sources import STDIN

_OF_THE_MACHINE = {rule.id for rule in vars(environment).values() if isinstance(rule, Rule)}
_OF_THE_MACHINE |= {"shm-too-small", "oom-gpu-occupied", "port-in-use", "nccl-wrong-interface"}
_OF_THE_MACHINE -= {"external-kill", "disk-full"}
_MOST_LOGS = 8
_PURPOSES = {
    "--reset-moments": "a checkpoint of {step} to resume from, with the lost optimizer state started afresh",
    "original": "a checkpoint of {step} to resume from",
    "--fill-from": "a model of {step}, with the lost weights taken from the checkpoint before",
    "--allow-partial": "only the tensors that are whole, which is not a model that loads",
}


def add_next_steps(story: RunDiagnosis) -> None:
    safe, evidence = story.safe, story.evidence
    if safe and safe.resumable:
        _add_resume_line(story, safe)
    _for_the_configs(story)
    damaged = [
        report
        for path, report in story.reports.items()
        if report.status != "healthy" and path not in evidence.saves.exports
    ]
    if damaged and not story.is_spoilt:
        _after_damage(story, damaged[0])
    if story.cause_id in _OF_THE_MACHINE:
        story.suggest("shardmend env", "tests the machine; run it where the job runs")
    offers_the_model = damaged or not story.commands
    if how_a_save_ended(story):
        _for_a_job_script(story)
    if story.failure and STDIN not in evidence.paths and not (safe and story.began_badly):
        _to_read_on(story, story.failure.run.files)
    if safe and safe.status == "healthy" and offers_the_model:
        story.suggest(safe.commands[0], f"the model of {_step(safe)}, in a form that loads")


def _for_a_job_script(story: RunDiagnosis) -> None:
    """Only where `latest` would choose as we did: it does not look at the loss, and stops at what it cannot read."""
    safe = story.safe
    is_same = not (story.late or story.is_unchecked or story.evidence.saves.is_one_named)
    if safe and is_same and story.resume_from == safe.path and safe.path not in story.evidence.paths:
        run = os.path.dirname(safe.path) or "."
        story.suggest(format_command("latest", run), "prints the checkpoint to resume from, for a job script")


def _for_the_configs(story: RunDiagnosis) -> None:
    linted = story.evidence.linted
    if linted and any(found.file in linted.report.files for found in only_errors(story.findings)):
        purpose = "mends what has one safe fix, in place" if linted.can_fix else "tests the files again, once edited"
        is_cause = story.cause is not None and story.cause.file in linted.report.files
        story.commands = (
            {linted.command: purpose} | story.commands if is_cause else story.commands | {linted.command: purpose}
        )


def _to_read_on(story: RunDiagnosis, logs: list[str]) -> None:
    if story.cause_id == "unknown":
        story.suggest(format_command("report", *story.evidence.paths), "a redacted report, to ask others with")
    elif not story.commands:
        operands = logs if len(logs) <= _MOST_LOGS else [os.path.commonpath(map(os.path.abspath, logs))]
        story.suggest(format_command("logs", *operands), "all the lines that show it")


def _step(report: CheckReport) -> str:
    return report.path if (step := step_of(report)) is None else f"step {step}"


def _after_damage(story: RunDiagnosis, report: CheckReport) -> None:
    """`check` knows the remedies. One that loses nothing comes before falling back, and the others after it."""
    safe = story.safe
    is_other = safe is not None and safe.path != report.path
    remedies = [line for line in report.commands if not line.startswith("shardmend latest ")]
    purposes = {line: purpose_of(line, report) for line in remedies}
    lossless = [line for line in remedies if line.endswith("--as original")]
    if is_other and safe and safe.resumable and story.resume_from == safe.path:
        story.commands |= {line: f"{purposes[line]}, in place of the older one below" for line in lossless}
        _for_a_job_script(story)
        remedies = [line for line in remedies if not line.endswith("--allow-partial")][:1]
    if report.status == "lost" and not safe and (base := _base_model(story)):
        _fill_from_base(story, report, base)
    for line in remedies[:2]:
        story.suggest(line, purposes[line])


def _base_model(story: RunDiagnosis) -> str | None:
    """Only one that the user or the run names: another fine-tune would fill the gaps just as readily."""
    named = [path for path in story.evidence.saves.exports if path in story.evidence.texts.named]
    recorded = story.evidence.recorded.setting("model_name_or_path")
    return next((path for path in [*named, recorded] if os.path.isdir(path)), None)


def _fill_from_base(story: RunDiagnosis, report: CheckReport, base: str) -> None:
    filling = format_command("repair", report.path, free_name_for(report.path, "repaired"), options=[f"--base={base}"])
    story.suggest(filling, f"a model that loads, with the lost weights from {base}: what they had learned is gone")


def purpose_of(line: str, report: CheckReport) -> str:
    known = (text for flag, text in _PURPOSES.items() if flag in line.split(" ")[4:])
    reduced = f", {report.labels['reduced']:,} of them at lower precision" if report.labels.get("reduced") else ""
    return next(known, f"a model of {{step}} that loads, with every weight{reduced}").format(step=_step(report))


def _add_resume_line(story: RunDiagnosis, checkpoint: CheckReport) -> None:
    """Give the call that resumes from the checkpoint, or from the resharded copy that a command makes."""
    details = story.evidence.details_of(checkpoint.path)
    call = details.resume if details else None
    if call and call.needs_resharding and story.resume_from is None:
        story.resume_from = free_name_for(checkpoint.path, "resharded")
        purpose = "a checkpoint to resume from; DeepSpeed would mix up the optimizer's groups in this universal one"
        options = accept_options(accepted_ids(checkpoint.findings))
        story.suggest(format_command("reshard", checkpoint.path, story.resume_from, options=options), purpose)
    if call:
        story.resume = str(call.for_resharded(story.resume_from) if story.resume_from else call)
    story.resume_from = story.resume_from or checkpoint.path
