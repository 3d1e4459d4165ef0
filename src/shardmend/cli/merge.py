"""The `merge` command."""

from typing import Any

import click

from shardmend.api.merge import merge
from shardmend.cli import render
from shardmend.cli.export_summary import print_export, print_load_call
from shardmend.cli.options import export_options


@click.command("merge")
@export_options("auto", "state-dict", "adapter", "lora-merged")
def command(src: str, dst: str, no_sync: bool, as_json: bool, **options: Any) -> int:
    """Merge the sharded checkpoint SRC into a Hugging Face model in the new folder DST.

    The data is verified as it is copied. If the checkpoint is damaged, nothing is written: use `repair` instead.

    \b
    Exit codes:
      0  the model was written
      1  refused: something is damaged, but `repair` can recover every weight
      2  bad usage, the input is unreadable or not understood, or the output could not be written
      3  refused: weights are lost
    """
    with render.progress_bar("Merging") as progress:
        result = merge(src, dst, sync=not no_sync, progress=progress, **options)
    if as_json:
        render.print_json(result.to_json())
    else:
        page = render.Page()
        print_export(page, result, "merged", "green")
        print_load_call(page, result)
    return 0
