from typing import Any

import click

from shardmend.api.merge import merge
from shardmend.cli import converting, render


@click.command("merge")
@converting.options("auto", "state-dict", "adapter", "lora-merged")
def command(src: str, dst: str, no_sync: bool, as_json: bool, **options: Any) -> int:
    """Write the checkpoint SRC as one model in the new folder DST, testing every byte that is used.

    \b
    Exit codes:
      0  written, complete
      1  refused: something is damaged, and `repair` would succeed
      2  bad usage, the input is unreadable or not understood, or the output could not be written
      3  refused: weights are lost
    """
    with render.progress_bar("Merging") as progress:
        written = merge(src, dst, sync=not no_sync, progress=progress, **options)
    if as_json:
        render.print_json(written.to_json())
    else:
        converting.show_how_to_load(converting.show(written, "merged", "green"), written)
    return 0
