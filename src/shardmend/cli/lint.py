from collections import Counter
from dataclasses import replace
from typing import Literal

import click

from shardmend.cli import render
from shardmend.cli.options import json_option
from shardmend.findings import formatting
from shardmend.findings.finding import only_errors
from shardmend.frameworks.releases import format_version
from shardmend.preflight.configs.deepspeed.job import DEFAULT_RELEASE, Release
from shardmend.preflight.configs.fixing import Change, plan_fixes
from shardmend.preflight.configs.lint import lint
from shardmend.preflight.configs.report import LintOptions, LintReport

_ROUTES = {"raw": "deepspeed.initialize", "accelerate": "Accelerate, no Trainer", "trainer": "the Transformers Trainer"}
_SHOWN_CONFIGS = 2


@click.command("lint")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "--world-size", "--gpus", "--ranks", type=click.IntRange(1, 10**7), metavar="N", help="The ranks, over all nodes."
)
@click.option(
    "--trainer",
    type=click.Choice(["hf", "none"]),
    help="Whether the Transformers Trainer reads the config. Without it, that is told from the files.",
)
@click.option("--deepspeed-version", metavar="VERSION", help="Judge by this release, not by the installed one.")
@click.option("--python", metavar="PATH", help="Judge by the DeepSpeed of this interpreter or environment.")
@click.option("--fix", is_flag=True, help="Apply the safe fixes to the files that are named.")
@click.option("--diff", is_flag=True, help="Show what --fix would change, and change nothing.")
@click.option("--skip-unknown", is_flag=True, help="Pass over files of other kinds, and judge each file on its own.")
@json_option
def command(
    files: tuple[str, ...],
    world_size: int | None,
    trainer: Literal["hf", "none"] | None,
    deepspeed_version: str | None,
    python: str | None,
    fix: bool,
    diff: bool,
    skip_unknown: bool,
    as_json: bool,
) -> int:
    """Check DeepSpeed and Accelerate configs, training scripts, notebooks and launch scripts. Nothing is run.

    \b
    Exit codes:
      0  no error (warnings are allowed)
      1  an error: the launch will fail
      2  a file is unreadable or not understood
    """
    options = LintOptions(trainer, world_size, _release(deepspeed_version, python), skip_unknown)
    changes, after = plan_fixes(files, options) if fix or diff else ([], None)
    saved = [] if diff else changes
    for change in saved:
        change.save()
    report = lint(files, options) if diff or after is None else after
    if as_json:
        lines = {"diff": [line for change in changes for line in change.diff()]} if diff else {}
        render.print_json(report.to_json() | {"fixed": [change.after.path for change in saved]} | lines)
    else:
        page = render.Page()
        _verdict(page, report, saved)
        if diff:
            _diff(page, changes)
        else:
            _details(page, report)
        if any(issue.edits for issue in report.issues):
            fixable = [issue.source.path for issue in report.issues if issue.edits]
            page.next(
                formatting.format_command("lint", *dict.fromkeys([*files, *fixable]), options=[*_repeated(), "--fix"])
            )
    return 1 if only_errors(report.findings) else 0


def _release(version: str | None, python: str | None) -> Release:
    if version:
        return Release.parse(version, "as given")
    if not python:
        return Release.installed()
    from shardmend.preflight.environment.interpreter import installed_packages

    found = installed_packages(python).get("deepspeed")
    return Release.parse(found, f"installed for {python}") if found else DEFAULT_RELEASE


def _repeated() -> list[str]:
    """The options of this call that decide the findings."""
    given = click.get_current_context().params
    names = ("world_size", "trainer", "deepspeed_version", "python")
    valued = [f"--{name.replace('_', '-')}={given[name]}" for name in names if given[name]]
    return valued + ["--skip-unknown"] * given["skip_unknown"]


def _verdict(page: render.Page, report: LintReport, saved: list[Change]) -> None:
    counts = Counter(finding.severity for finding in report.findings)
    tally = ", ".join(formatting.format_count(count, severity) for severity, count in counts.items())
    text = f"{formatting.format_names(report.files) or 'nothing to check'}{f' ({tally})' if tally else ''}"
    if counts["error"]:
        page.line(text, "will fail: ", "red")
    elif counts["warning"]:
        page.line(text, "not as meant: ", "yellow")
    else:
        page.line(text, "no faults: ", "green")
    if saved:
        page.row("fixed", formatting.format_names([change.after.path for change in saved]))


def _diff(page: render.Page, changes: list[Change]) -> None:
    page.line()
    for line in [line for change in changes for line in change.diff()] or ["There is no safe fix to apply."]:
        page.line(line.expandtabs())


def _details(page: render.Page, report: LintReport) -> None:
    shown = report.resolved if len(report.resolved) <= _SHOWN_CONFIGS else ()
    for each in shown:
        if len(report.files) > 1 or len(shown) > 1:
            page.line(f"{each.file}:")
        for name, text in each.settings.items():
            page.row(name, text)
        if each.integration:
            other = "none" if each.integration == "trainer" else "hf"
            page.row("read by", _ROUTES[each.integration] + f" (assumed; if not, add --trainer {other})" * each.assumed)
    if report.resolved and not shown:
        page.row("configs", f"{len(report.resolved)}; --json shows what each resolves to")
    if any(each.integration for each in report.resolved):
        page.row("deepspeed", f"{format_version(report.release.version)} ({report.release.origin})")
    page.findings(replace(each, file=f"{each.file}:{each.line}") if each.line else each for each in report.findings)
