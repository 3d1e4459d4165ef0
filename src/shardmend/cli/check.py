"""The `check` command."""

from typing import Any

import click

from shardmend.api.check import check
from shardmend.checkpoints.recovery.verdict import EXIT_CODES
from shardmend.cli import render
from shardmend.cli.options import accept_option, base_option, json_option, key_option, quick_option, ray_option


@click.command("check")
@click.argument("path")
@quick_option
@base_option
@key_option
@accept_option
@ray_option
@json_option
def command(path: str, as_json: bool, **options: Any) -> int:
    """Verify the checkpoint at PATH: its files, structure, checksums and values, and that its files belong together.

    \b
    Exit codes:
      0  healthy
      1  recoverable: something is damaged, but `repair` can recover every weight
      2  the input is unreadable or not understood
      3  lost: at least one weight has no intact copy
    """
    with render.progress_bar("Checking") as progress:
        report = check(path, progress=progress, **options)
    if as_json:
        render.print_json(report.to_json())
        return EXIT_CODES[report.status]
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
    return EXIT_CODES[report.status]
