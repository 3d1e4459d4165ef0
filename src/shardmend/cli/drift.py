"""The `drift` command."""

from typing import Any

import click

from shardmend.api.drift import DriftResult, drift
from shardmend.cli import render
from shardmend.cli.options import json_option, key_option
from shardmend.findings.finding import only_errors
from shardmend.findings.formatting import format_count, printable, shorten
from shardmend.runs.drift.layers import LayerTable, format_change

_MAX_ROWS = 16
_MAX_COLUMNS = 8
_MAX_NAME_CHARS = 32


@click.command("drift")
@click.argument("paths", metavar="RUN | CHECKPOINT...", nargs=-1, required=True)
@click.option("--base", metavar="MODEL", help="The model that training started from. It is compared as step 0.")
@key_option
@json_option
def command(paths: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Show how each layer changed across the checkpoints of RUN, and warn about tensors that behave abnormally.

    It finds tensors that explode, are re-initialized or do not train, Adam moments that were reset, and experts that
    no longer train. With --json, it prints each tensor's figures at each step.

    \b
    Exit codes:
      0  the checkpoints were compared, with or without warnings
      1  a tensor holds NaN or infinite values
      2  fewer than two checkpoints can be read
    """
    with render.progress_bar("Measuring") as progress:
        result = drift(*paths, progress=progress, **options)
    exit_code = 1 if only_errors(result.findings) else 0
    if as_json:
        render.print_json(result.to_json())
        return exit_code
    page = render.Page()
    _print_verdict(page, result)
    page.line()
    _print_table(page, result.layers(_MAX_ROWS))
    page.findings(result.findings)
    return exit_code


def _print_verdict(page: render.Page, result: DriftResult) -> None:
    if result.anomalies:
        first = result.anomalies[0]
        text = f"first at step {first.step:,}, in {shorten(first.tensors[0])}"
        if len(first.tensors) > 1:
            text += f" and {format_count(len(first.tensors) - 1, 'other tensor')}"
        page.line(text, "abnormal: ", "red" if only_errors(result.findings) else "yellow")
    elif any(finding.severity == "warning" for finding in result.findings):
        page.line("no tensor stands out, but not every checkpoint could be compared", "incomplete: ", "yellow")
    else:
        page.line("no tensor stands out from its peers or from its own past", "normal: ", "green")
    counts = f"{format_count(len(result.tensors), 'tensor')} in {len(result.steps):,} checkpoints"
    page.row("compared", f"{counts}, from step {result.steps[0]:,} to {result.steps[-1]:,}")


def _print_table(page: render.Page, table: LayerTable) -> None:
    """Print the newest columns or, if a warning comes before those, the columns around it."""
    steps = table.steps[1:]
    flagged = [index for index in range(len(steps)) if any(row.flags[index] for row in table.rows)]
    start = max(0, min([len(steps) - _MAX_COLUMNS, *(index - _MAX_COLUMNS // 2 for index in flagged)]))
    shown = range(start, min(start + _MAX_COLUMNS, len(steps)))
    names = [_shorten_start(printable(row.name)) for row in table.rows]
    name_width, width = max(len("step"), *map(len, names)), max(7, len(f"{steps[-1]:,}") + 1)
    title = "Relative change since the previous checkpoint"
    if len(shown) < len(steps):
        title += f", at {len(shown)} of {len(steps):,} steps"
    page.line(f"  {title}{' (! marks a warning)' if flagged else ''}:")
    page.line(f"  {'step':<{name_width}} " + " ".join(f"{steps[index]:>{width},}" for index in shown))
    for name, row in zip(names, table.rows, strict=True):
        cells = (f"{format_change(row.changes[index]):>{width}}{'!' if row.flags[index] else ' '}" for index in shown)
        page.line(f"  {name:<{name_width}} {''.join(cells)}".rstrip())


def _shorten_start(name: str) -> str:
    return name if len(name) <= _MAX_NAME_CHARS else "..." + name[3 - _MAX_NAME_CHARS :]
