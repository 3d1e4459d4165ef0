from dataclasses import replace
from typing import Any

import click

from shardmend.api.reshard import ReshardResult, reshard
from shardmend.checkpoints.resharding.reshard import TARGETS
from shardmend.cli import converting, render
from shardmend.cli.options import accept_option, base_option, json_option, no_sync_option, ray_option
from shardmend.findings import formatting
from shardmend.frameworks.batch import Batch


@click.command("reshard")
@click.argument("src")
@click.argument("dst")
@click.option(
    "--ranks", "--gpus", type=int, metavar="N", help="The number of GPUs to resume on. By default, as many as before."
)
@click.option("--to", type=click.Choice(list(TARGETS)), help="The layout to write. By default, the source's own.")
@click.option("--config", metavar="FILE", help="The DeepSpeed config to resume with, if it is not the source's.")
@base_option
@accept_option
@converting.overwrite_option
@no_sync_option
@ray_option
@json_option
def command(src: str, dst: str, no_sync: bool, as_json: bool, **options: Any) -> int:
    """Check SRC, then write it to the new folder DST with its optimizer, to resume from in the stock framework.

    \b
    Exit codes:
      0  written, complete
      1  refused: something is damaged, and `repair` would succeed
      2  bad usage, the input is not understood or does not fit the target, or the output could not be written
      3  refused: weights are lost
    """
    with render.progress_bar("Resharding") as progress:
        done = reshard(src, dst, sync=not no_sync, progress=progress, **options)
    if as_json:
        render.print_json(done.to_json())
        return 0
    page, is_zero = render.Page(), done.to.startswith("zero")
    layout = (
        f"DeepSpeed ZeRO-{done.to[-1]} for {formatting.format_count(done.ranks, 'rank')}"
        if is_zero
        else done.to.replace("dcp", "DCP").replace("torch", "torch files") + ", for any number of ranks"
    )
    page.line(f"{done.path} ({layout}, {formatting.format_bytes(done.size_bytes)})", "resharded: ", "green")
    page.row("from", f"{done.source} ({render.origin(done)})")
    page.row("weights", render.labels(done.labels))
    _show_batch(page, done)
    page.findings(done.findings, done.source)
    page.line()
    resume = replace(done.resume, path=converting.show_how_to_fetch(page, done.path))
    page.line(str(resume), "Resume: ")
    return 0


def _product(batch: Batch) -> str:
    return (
        f"{batch.micro_batch} x {batch.accumulation} x {formatting.format_count(batch.ranks, 'rank')} = "
        f"{batch.samples:,}"
    )


def _show_batch(page: render.Page, done: ReshardResult) -> None:
    batch, before = done.batch, done.source_batch
    if batch is None or before is None:
        page.row(
            "batch", "not in the files. Keep micro batch x accumulation x ranks as it was, or the data's order shifts."
        )
        return
    page.row("batch", f"micro batch x accumulation x ranks was {_product(before)}, and is now {_product(batch)}")
    if batch != before:
        name = (
            "per_device_train_batch_size"
            if done.loop == "trainer"
            else "train_micro_batch_size_per_gpu"
            if done.to.startswith("zero")
            else "micro batch"
        )
        page.row("set", f"{name}={batch.micro_batch}, gradient_accumulation_steps={batch.accumulation}")
