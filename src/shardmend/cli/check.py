"""The `check` command."""

from collections.abc import Mapping
from typing import Any

import click

from shardmend.api.check import check
from shardmend.checkpoints.recovery.verdict import EXIT_CODES, CheckReport
from shardmend.cli import render
from shardmend.cli.options import accept_option, base_option, json_option, key_option, quick_option, ray_option
from shardmend.findings.errors import ShardmendError


@click.command("check")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@quick_option
@base_option
@key_option
@accept_option
@ray_option
@json_option
def command(paths: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Verify the checkpoint at PATH: its files, structure, checksums and values, and that its files belong together.

    With several paths, each is checked, and the exit code is the highest of theirs.

    \b
    Exit codes:
      0  healthy
      1  recoverable: something is damaged, but `repair` can recover every weight
      2  the input is unreadable or not understood
      3  lost: at least one weight has no intact copy
    """
    codes: list[int] = []
    results: list[Mapping[str, object]] = []
    for path in paths:
        if codes and not as_json:
            render.Page().line()
        try:
            with render.progress_bar("Checking") as progress:
                report = check(path, progress=progress, **options)
        except ShardmendError as error:
            if len(paths) == 1:
                raise
            codes.append(render.print_failure(error, as_json=False))
            results.append({"path": path, "error": str(error), "fix": error.fix})
            continue
        codes.append(EXIT_CODES[report.status])
        results.append(report.to_json())
        if not as_json:
            _print_report(report)
    if as_json:
        render.print_json(results[0] if len(paths) == 1 else {"checkpoints": results})
    return max(codes)


def _print_report(report: CheckReport) -> None:
    page = render.Page()
    page.verdict(report)
    if report.resumable:
        page.row("resumable", "yes")
    else:
        page.row("resumable", "no: weights only" if report.status == "healthy" else "no")
    if report.sealed:
        page.row("sealed", "yes")
    page.findings(report.findings, report.path)
    page.next(*report.commands)
