"""The texts that a bug report needs beside the diagnosis. What the user wrote is in them only as excerpts."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from shardmend._version import __version__
from shardmend.api.inspect import inspect
from shardmend.doctor.fitting import usage_of
from shardmend.doctor.report.configs import NOT_PARSED, config_excerpt, json_excerpt
from shardmend.doctor.report.omissions import Omissions
from shardmend.doctor.report.quotes import code_excerpt, log_excerpt
from shardmend.doctor.report.scripts import command_excerpt, script_excerpt
from shardmend.doctor.screen import summary_of
from shardmend.doctor.story import RunDiagnosis
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_bytes, format_count, format_names
from shardmend.logs.parse import tracebacks
from shardmend.logs.parse.events import Event
from shardmend.preflight.configs.reading.source import read_source
from shardmend.storage.local import LocalStorage
from shardmend.storage.text import read_json

_NOT_RECORDED = "Not recorded by the run."
_MOST_CONFIGS = 6
_MOST_CHECKPOINTS = 4
_ARGUMENTS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "gradient_checkpointing", "learning_rate"),
    *("warmup_steps", "warmup_ratio", "max_grad_norm", "weight_decay", "bf16", "fp16", "max_steps", "num_train_epochs"),
    *("save_steps", "save_only_model", "deepspeed", "seed"),
)


class Section(NamedTuple):
    title: str
    """Ours alone. A file's name is the user's text, and goes in `source`."""
    text: str
    source: str = ""
    is_folded: bool = False


def sections_of(story: RunDiagnosis, omissions: Omissions) -> list[Section]:
    return [
        *_failure(story, omissions),
        Section("Versions and hardware", _versions(story)),
        _launch(story, omissions),
        *_checkpoints(story),
        *_configs(story, omissions),
    ]


def _launch(story: RunDiagnosis, omissions: Omissions) -> Section:
    launch = story.evidence.recorded.launch
    if launch is None:
        return Section("Launch command", _NOT_RECORDED)
    return Section("Launch command", command_excerpt(launch.value, omissions), launch.file)


def _versions(story: RunDiagnosis) -> str:
    recorded, usage = story.evidence.recorded, usage_of(story)
    rows = {name: fact.value for name, fact in [*sorted(recorded.versions.items()), *recorded.hardware.items()]}
    rows |= {"gpu memory": f"{usage.capacity_gib:.1f} GiB"} if usage else {}
    rows |= (
        {"ranks": str(ranks)} if (ranks := recorded.count("world_size", "dist_world_size", "launched_ranks")) else {}
    )
    rows |= {"hosts": format_names(sorted(recorded.hosts), 8)} if recorded.hosts else {}
    lines = [f"{name:<13} {value}" for name, value in rows.items()] or [_NOT_RECORDED]
    return "\n".join([*lines, "", f"These are the run's own records, as read by shardmend {__version__}."])


def _failure(story: RunDiagnosis, omissions: Omissions) -> Iterator[Section]:
    failure = story.failure
    if failure is None or failure.verdict is None:
        return
    errors = [failure.verdict.event, *(event for event in failure.run.events if not event.is_ignored)]
    if first := next((error for error in errors if error and error.stack), None):
        rank = "" if first.line.rank is None else f", rank {first.line.rank}"
        yield Section("First traceback", _traceback(first, omissions), f"{first.line.file}:{first.line.number}{rank}")
    if any(first is None or line != first.line for line in failure.verdict.evidence):
        lines = (
            f"{line.file}:{line.number}: {log_excerpt(line.text, omissions).strip()}"
            for line in failure.verdict.evidence
        )
        yield Section("Lines that show the cause", "\n".join(lines))


def _traceback(error: Event, omissions: Omissions) -> str:
    """From the parsed frames, and so without the other ranks' lines that ran between them."""
    blocks = []
    for link in error.chain:
        lines = ["Traceback (most recent call last):"] * bool(link.frames)
        for at, frame in enumerate(link.frames):
            if len(link.frames) == tracebacks.MAX_FRAMES and at == tracebacks.MAX_FRAMES // 3:
                lines.append("  [frames may be left out here]")
            place = "" if frame.line is None else f", line {frame.line}"
            lines.append(f'  File "{frame.file}"{place}, in {frame.function}')
            if frame.code:
                lines.append(f"    {code_excerpt(frame.code, omissions)}")
        blocks.append("\n".join([*lines, *(log_excerpt(line.text, omissions) for line in link.lines)]))
    return "\n\nThat exception led to this one:\n\n".join(blocks)


def _checkpoints(story: RunDiagnosis) -> Iterator[Section]:
    blocks = []
    for path, report in list(story.reports.items())[:_MOST_CHECKPOINTS]:
        status = report.status + ", resumable" * report.resumable + ", but saved after the fault" * (path in story.late)
        rows = {"status": status, "layout": summary_of(report)}
        rows |= _contents(path)
        rows["weights"] = ", ".join(f"{n:,} {label}" for label, n in report.labels.items()) or "data not read"
        rows |= {"lost": format_names(report.lost, 8)} if report.lost else {}
        faults = [f"  {found.file}: {found.message}" for found in report.findings if found.severity == "error"]
        blocks.append("\n".join([path, *(f"  {name:<11} {text}" for name, text in rows.items()), *faults[:8]]))
    yield Section("Checkpoints", "\n\n".join(blocks) or "None was found.")


def _contents(path: str) -> dict[str, str]:
    try:
        summary = inspect(path)
    except ShardmendError:
        return {}
    kind = f"{summary.model_type}, " if summary.model_type else ""
    return {
        "model": f"{kind}{summary.parameters:,} parameters, {format_count(len(summary.tensors), 'tensor')}",
        "types": ", ".join(summary.dtypes) or "unknown",
        "files": f"{len(summary.files):,}, {format_bytes(sum(summary.files.values()))}",
    } | ({"written by": summary.written_by} if summary.written_by else {})


def _configs(story: RunDiagnosis, omissions: Omissions) -> Iterator[Section]:
    """Never a Python script: code is not the reporter's to publish by accident."""
    evidence, details = story.evidence, story.evidence.details
    files = evidence.linted.report.files if evidence.linted and evidence.configs else ()
    paths = [path for path in files if evidence.configs.get(path) != "python"][:_MOST_CONFIGS]
    for path in paths:
        if evidence.configs.get(path) == "shell":
            yield Section("Launch script", script_excerpt(read_source(path), omissions), path, True)
        else:
            yield Section("Config", config_excerpt(read_source(path), omissions), path, True)
    if details and details.deepspeed and not any(path.endswith(".json") for path in paths):
        text = json_excerpt(details.deepspeed, omissions)
        yield Section("DeepSpeed config, as the checkpoint records it", text, details.home, True)
    if details and (names := [name for name in _ARGUMENTS if name in details.arguments]):
        lines = [f"{name}={omissions.setting(name, details.arguments[name])}" for name in names]
        yield Section("Trainer arguments", "\n".join(lines), details.home, True)
    for path in list(filter(None, [details.config_path if details else None, *evidence.texts.models]))[:1]:
        if os.path.isfile(path):
            yield Section("Model config", _model_config(path, omissions), path, True)


def _model_config(path: str, omissions: Omissions) -> str:
    try:
        with closing(LocalStorage()) as storage:
            return json_excerpt(read_json(storage, path), omissions)
    except ShardmendError:
        return NOT_PARSED
