"""The `rollback` command."""

import os
from typing import Any

import click

from shardmend.api.rollback import RollbackResult, rollback
from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option, quick_option
from shardmend.findings.formatting import format_names

_MAX_NAMES = 6


@click.command("rollback")
@click.argument("run")
@click.option("--to", metavar="CHECKPOINT", help="Roll back to this checkpoint, not to the one that `latest` chooses.")
@click.option("--undo", is_flag=True, help="Reverse the last rollback.")
@click.option("--dry-run", is_flag=True, help="Say what would be moved, and change nothing.")
@quick_option
@accept_option
@json_option
def command(run: str, as_json: bool, **options: Any) -> int:
    """Move the checkpoints after the last good one from the folder RUN to RUN/_rolled_back.

    Pointer files such as `latest` are corrected, so that the framework's own "resume from the newest" and its deletion
    of old checkpoints work again. Nothing is deleted. Stop the job first.

    \b
    Exit codes:
      0  the run is rolled back, or did not need to be
      1  refused, because there is no checkpoint to resume from; nothing was moved
      2  the input is unreadable, not understood or ambiguous, or the folder cannot be changed
    """
    with render.progress_bar("Checking") as progress:
        result = rollback(run, progress=progress, **options)
    if as_json:
        render.print_json(result.to_json() | {"dry_run": options["dry_run"]})
    else:
        _print_result(result, dry_run=options["dry_run"])
    return 0


def _print_result(result: RollbackResult, *, dry_run: bool) -> None:
    page = render.Page()
    if result.resume_from is None:
        page.line(f"the last rollback of {result.path}", "would undo: " if dry_run else "undone: ", "green")
    elif result.undo is None:
        page.line(f"{result.resume_from} is already the newest checkpoint.", "nothing to do: ", "green")
    else:
        page.line(f"{result.resume_from}", "would roll back to: " if dry_run else "rolled back to: ", "green")
    if result.moved:
        folder = os.path.dirname(next(iter(result.moved.values()))) or "."
        names = format_names([os.path.basename(path) for path in result.moved], _MAX_NAMES)
        page.row("to move" if dry_run else "moved", names)
        page.row("to", folder)
    if result.pointers:
        page.row("to change" if dry_run else "changed", format_names(result.pointers))
    page.findings(result.findings, result.path)
    if result.undo and not dry_run:
        page.line()
        page.line(str(result.undo), "Undo: ")
