"""The `inspect` command."""

import click

from shardmend.api.inspect import inspect
from shardmend.cli import render
from shardmend.cli.options import json_option, key_option
from shardmend.findings.formatting import format_bytes, format_command, format_count, format_names, shorten

_MAX_NAME_COLUMN_WIDTH = 80


@click.command("inspect")
@click.argument("path")
@click.option("--tensors", is_flag=True, help="List every tensor with its dtype and shape.")
@key_option
@json_option
def command(path: str, tensors: bool, key: str | None, as_json: bool) -> int:
    """Show what the checkpoint at PATH contains. Only metadata is read, so use `check` to find damage.

    \b
    Exit codes:
      0  the checkpoint was described, even if it is damaged
      2  the input is unreadable or not understood
    """
    summary = inspect(path, key=key)
    if as_json:
        render.print_json(summary.to_json())
        return 0
    page = render.Page()
    page.line(f"{summary.path} ({render.format_origin(summary)})")
    if summary.model_type:
        page.row("model", shorten(summary.model_type))
    counts = f"{format_count(len(summary.tensors), 'tensor')}, {summary.parameters:,} values"
    dtypes = render.format_dtypes(summary.dtypes) or "none"
    page.row("weights", f"{counts}, {format_bytes(summary.weights_bytes)} ({dtypes})")
    if tied := [f"{name} = {tensor.tied_to}" for name, tensor in summary.tensors.items() if tensor.tied_to]:
        page.row("tied", format_names(tied, 2))
    page.row("optimizer", f"{format_bytes(summary.optimizer_bytes)} of state" if summary.has_optimizer else "none")
    page.row("files", f"{format_count(len(summary.files), 'file')}, {format_bytes(sum(summary.files.values()))}")
    if summary.written_by:
        page.row("saved by", summary.written_by)
    if tensors:
        page.line()
        width = min(max(map(len, summary.tensors), default=0), _MAX_NAME_COLUMN_WIDTH)
        for name, tensor in summary.tensors.items():
            page.line(f"  {name:<{width}}  {tensor.dtype.name:<8}  {list(tensor.shape)}")
    page.findings(summary.findings, summary.path)
    page.next(format_command("check", summary.path, options=[] if key is None else [f"--key={key}"]))
    return 0
