"""The `reshard` command."""

from dataclasses import replace
from typing import Any

import click

from shardmend.api.reshard import ReshardResult, reshard
from shardmend.checkpoints.resharding.reshard import TARGETS
from shardmend.cli import render
from shardmend.cli.export_summary import print_download_command
from shardmend.cli.options import accept_option, base_option, json_option, no_sync_option, overwrite_option, ray_option
from shardmend.findings.formatting import format_bytes, format_count, format_names
from shardmend.frameworks.batch import Batch

_ZERO_STAGES = {"zero1": 1, "zero2": 2, "zero3": 3}
_LAYOUT_NAMES = {"dcp": "DCP", "torch": "torch files"}


@click.command("reshard")
@click.argument("src")
@click.argument("dst")
@click.option("--ranks", "--gpus", type=int, metavar="N", help="The number of GPUs to resume on. Default: as in SRC.")
@click.option("--to", type=click.Choice(list(TARGETS)), help="The layout to write. Default: as in SRC.")
@click.option("--lr-scale", type=float, default=1.0, metavar="X", help="Multiply every later learning rate by X.")
@click.option("--config", metavar="FILE", help="The DeepSpeed config to resume with, if it differs from that of SRC.")
@base_option
@accept_option
@overwrite_option
@no_sync_option
@ray_option
@json_option
def command(src: str, dst: str, no_sync: bool, as_json: bool, **options: Any) -> int:
    """Convert the checkpoint SRC for another number of GPUs, framework or learning rate, into the new folder DST.

    SRC is verified first. DST includes the optimizer state, and the framework resumes from it without shardmend.

    \b
    Exit codes:
      0  the checkpoint was written
      1  refused: something is damaged, but `repair` can recover every weight
      2  bad usage, the input is not understood or cannot be converted, or DST could not be written
      3  refused: weights are lost
    """
    with render.progress_bar("Resharding") as progress:
        result = reshard(src, dst, sync=not no_sync, progress=progress, **options)
    if as_json:
        render.print_json(result.to_json())
        return 0
    if result.to in _ZERO_STAGES:
        layout = f"DeepSpeed ZeRO-{_ZERO_STAGES[result.to]} for {format_count(result.ranks, 'rank')}"
    else:
        layout = f"{_LAYOUT_NAMES.get(result.to, result.to)}, for any number of ranks"
    page = render.Page()
    page.line(f"{result.path} ({layout}, {format_bytes(result.size_bytes)})", "resharded: ", "green")
    page.row("from", f"{result.source} ({render.format_origin(result)})")
    page.row("weights", render.format_labels(result.labels))
    _print_batch(page, result)
    if result.lr_scale != 1:
        rates = format_names([f"{rate / result.lr_scale:.3g} -> {rate:.3g}" for rate in result.learning_rates])
        page.row("lr", f"{rates} at this step, and {result.lr_scale:g} times the old schedule from then on")
    page.findings(result.findings, result.source)
    page.line()
    local_path = print_download_command(page, result.path) + result.resume.path.removeprefix(result.path)
    page.line(str(replace(result.resume, path=local_path)), "Resume: ")
    return 0


def _format_batch(batch: Batch) -> str:
    return f"{batch.micro_batch} x {batch.accumulation} x {format_count(batch.ranks, 'rank')} = {batch.samples:,}"


def _print_batch(page: render.Page, result: ReshardResult) -> None:
    old, new = result.source_batch, result.batch
    if old is None or new is None:
        page.row("batch", "not recorded. Keep micro batch x accumulation x ranks the same, or the data order changes.")
        return
    page.row("batch", f"micro batch x accumulation x ranks was {_format_batch(old)}, and is now {_format_batch(new)}")
    if new == old:
        return
    if result.loop == "trainer":
        setting = "per_device_train_batch_size"
    elif result.to in _ZERO_STAGES:
        setting = "train_micro_batch_size_per_gpu"
    else:
        setting = "micro batch"
    page.row("set", f"{setting}={new.micro_batch}, gradient_accumulation_steps={new.accumulation}")
