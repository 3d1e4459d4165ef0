from typing import Any

import click

from shardmend.checkpoints.merge import merge
from shardmend.cli import render
from shardmend.findings import words


@click.command("merge")
@click.argument("src")
@click.argument("dst")
@click.option(
    "--dtype",
    type=click.Choice(["fp32", "bf16", "fp16"]),
    help="Cast the floating-point weights. Without it, nothing is rounded.",
)
@click.option(
    "--as",
    "as_",
    type=click.Choice(["auto", "state-dict"]),
    default="auto",
    help="auto (the default): a folder for from_pretrained. state-dict: only the tensors, under their live names.",
)
@click.option("--base", metavar="MODEL", help="Where to take a config and tokenizer from, if the checkpoint has none.")
@render.key_option
@click.option("--max-shard-size", metavar="SIZE", default="5GB", show_default=True, help="The largest output file.")
@click.option("--overwrite", is_flag=True, help="Replace DST and everything in it, once the new output is complete.")
@click.option("--no-sync", is_flag=True, help="Do not wait for the output to reach the disk.")
@render.json_option
def command(src: str, dst: str, no_sync: bool, as_json: bool, **options: Any) -> int:
    """Write the checkpoint SRC as one model in the new folder DST, testing every byte that is used.

    \b
    Exit codes:
      0  written, complete
      1  refused: something is damaged, and every weight is still whole somewhere
      2  bad usage, the input is unreadable or not understood, or the output could not be written
      3  refused: weights are lost
    """
    with render.progress_bar("Merging") as progress:
        merged = merge(src, dst, sync=not no_sync, progress=progress, **options)
    if as_json:
        render.print_json(merged.to_json())
        return 0
    page, count = render.Page(), words.counted(sum(merged.labels.values()), "tensor")
    size = f"{count}, {words.byte_size(merged.size_bytes)}, {render.types(merged.dtypes)}"
    page.line(f"{merged.path} ({size})", "merged: ", "green")
    page.row("from", f"{merged.source} ({render.origin(merged)})")
    page.row("weights", render.labels(merged.labels))
    page.row("files", words.some(merged.files, 8))
    page.findings(merged.findings, merged.source)
    page.line()
    page.line(render.load_hint(merged.path, merged.files, merged.model_class), "Load it: ")
    return 0
