import click

from shardmend.api.inspect import inspect
from shardmend.cli import render
from shardmend.cli.options import json_option, key_option
from shardmend.findings import formatting


@click.command("inspect")
@click.argument("path")
@click.option("--tensors", is_flag=True, help="List every tensor.")
@key_option
@json_option
def command(path: str, tensors: bool, key: str | None, as_json: bool) -> int:
    """Say what is in a checkpoint. Reads metadata only.

    \b
    Exit codes:
      0  described, damaged or not: the verdict is `check`'s
      2  the input is unreadable or not understood
    """
    summary = inspect(path, key=key)
    if as_json:
        render.print_json(summary.to_json())
        return 0
    page = render.Page()
    page.line(f"{summary.path} ({render.origin(summary)})")
    if summary.model_type:
        page.row("model", formatting.shorten(summary.model_type))
    count, size = (
        formatting.format_count(len(summary.tensors), "tensor"),
        formatting.format_bytes(summary.weights_bytes),
    )
    page.row("weights", f"{count}, {summary.parameters:,} values, {size} ({render.types(summary.dtypes) or 'none'})")
    if tied := [f"{name} = {tensor.tied_to}" for name, tensor in summary.tensors.items() if tensor.tied_to]:
        page.row("tied", formatting.format_names(tied, 2))
    page.row(
        "optimizer", f"{formatting.format_bytes(summary.optimizer_bytes)} of state" if summary.has_optimizer else "none"
    )
    page.row("files", f"{len(summary.files):,}, {formatting.format_bytes(sum(summary.files.values()))}")
    if summary.written_by:
        page.row("saved by", summary.written_by)
    if tensors:
        page.line()
        width = min(max(map(len, summary.tensors), default=0), 80)
        for name, tensor in summary.tensors.items():
            page.line(f"  {name:<{width}}  {tensor.dtype.name:<8}  {list(tensor.shape)}")
    page.findings(summary.findings, summary.path)
    page.next(formatting.format_command("check", summary.path, options=[f"--key={key}"] * (key is not None)))
    return 0
