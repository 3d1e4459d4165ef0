"""Lint the configs and scripts that the job used, by the DeepSpeed release that it ran with."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from shardmend.doctor.recorded import Recorded
from shardmend.doctor.texts import RunFiles, head_of
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_command, format_names
from shardmend.findings.runs import UNCHECKED
from shardmend.frameworks.releases import AUTO_CAST_FIXED, NEWEST_DEEPSPEED, format_version
from shardmend.logs.parse.events import ParsedRun
from shardmend.preflight.configs.deepspeed.job import Release
from shardmend.preflight.configs.kinds import Kind, detect_kind
from shardmend.preflight.configs.lint import lint
from shardmend.preflight.configs.reading.source import read_source
from shardmend.preflight.configs.report import LintOptions, LintReport

_MOST_LINTED = 40


class Linted(NamedTuple):
    report: LintReport
    findings: list[Finding]
    command: str
    """It shows them all, and mends those that have one safe fix."""
    is_dated: bool
    """Whether the run recorded its DeepSpeed release."""

    @property
    def can_fix(self) -> bool:
        return any(issue.edits for issue in self.report.issues)


def choose_configs(texts: RunFiles, run: ParsedRun | None, recorded: Recorded) -> tuple[dict[str, Kind], list[str]]:
    """Those of the job, with their kinds; and those of which nothing says whether it used them."""
    by_kind: dict[Kind, list[str]] = defaultdict(list)
    for path in {os.path.realpath(path): path for path in texts.configs}.values():
        by_kind[detect_kind(read_source(path), require_content=False)].append(path)
    said = [recorded.launch.value if recorded.launch else "", recorded.setting("deepspeed")]
    said += {frame.file for event in (run.events if run else ()) for frame in event.stack if frame.package is None}
    used: dict[str, Kind] = {}
    doubtful: list[str] = []
    kinds: tuple[Kind, ...] = ("shell", "accelerate", "deepspeed", "python")
    for kind in kinds:
        words = set(re.findall(r"[\w.+-]+", " ".join(said)))
        paths = by_kind[kind]
        named = [path for path in paths if path in texts.named]
        chosen = named or [path for path in paths if os.path.basename(path) in words] or paths * (len(paths) == 1)
        used |= dict.fromkeys(chosen, kind)
        doubtful += [path for path in paths if path not in chosen]
        said += map(head_of, chosen)  # a launch script names its config, and that may name another
    return used, doubtful


def _release(recorded: Recorded, cause: str | None) -> Release:
    if version := recorded.versions.get("deepspeed"):
        return Release.parse(version.value, "as the run recorded")
    if cause == "ids-cast-to-half":
        major, minor, patch = AUTO_CAST_FIXED
        return Release((major, minor, patch - 1), "the newest that fails as the log does")
    return Release(NEWEST_DEEPSPEED, "the newest known")


def lint_job(
    used: list[str], doubtful: list[str], recorded: Recorded, cause: str | None, notes: list[Finding]
) -> Linted | None:
    """With no config known to be the job's, each is judged alone, and none is blamed for the run."""
    is_job = bool(used)
    paths = used or doubtful[:_MOST_LINTED]
    if left := [path for path in doubtful if path not in paths]:
        notes.append(
            UNCHECKED(f"{format_names(left)}: nothing says that the job used them. To have one read, name it.")
        )
    if not paths:
        return None
    version, release = recorded.versions.get("deepspeed"), _release(recorded, cause)
    ranks = recorded.count("world_size", "dist_world_size") if is_job else None
    try:
        report = lint(paths, LintOptions(None, ranks, release, skip_unknown=not is_job))
    except ShardmendError as error:
        notes.append(UNCHECKED(f"The configs: {error}", severity="warning"))
        return None
    if not version and any(each.integration for each in report.resolved):
        notes.append(
            UNCHECKED(f"The run's DeepSpeed release is not recorded, so {format_version(release.version)} is assumed.")
        )
    findings = [
        replace(found, severity="warning") if found.severity == "error" and not is_job else found
        for found in report.findings
    ]
    fixable = [issue.source.path for issue in report.issues if issue.edits]
    options = [f"--deepspeed-version={format_version(release.version)}"] * any(
        each.integration for each in report.resolved
    )
    options += [f"--world-size={ranks}"] * bool(ranks) + ["--skip-unknown"] * (not is_job) + ["--fix"] * bool(fixable)
    return Linted(
        report, findings, format_command("lint", *dict.fromkeys([*paths, *fixable]), options=options), bool(version)
    )
