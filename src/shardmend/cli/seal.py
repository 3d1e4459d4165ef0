from typing import Any

import click

from shardmend.api.seal import seal
from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option, no_sync_option, ray_option
from shardmend.findings import formatting


@click.command("seal")
@click.argument("path")
@click.option(
    "--parity",
    metavar="K",
    type=int,
    help="Any K lost or damaged files can be rebuilt. Takes K times the largest file. The default is the K of the "
    "present seal, or 0.",
)
@click.option("--overwrite", is_flag=True, help="Disregard a seal that no longer fits, after a change that you meant.")
@accept_option
@no_sync_option
@ray_option
@json_option
def command(path: str, no_sync: bool, as_json: bool, **options: Any) -> int:
    """Check a checkpoint, then add block hashes and parity to it, in a folder that the frameworks ignore.

    \b
    Exit codes:
      0  sealed
      1  refused: something is damaged, and `repair` would succeed
      2  bad usage, the input is unreadable or not understood, or the seal could not be written
      3  refused: weights are lost
    """
    with render.progress_bar("Sealing") as progress:
        sealed = seal(path, sync=not no_sync, progress=progress, **options)
    if as_json:
        render.print_json(sealed.to_json())
        return 0
    page = render.Page()
    page.line(
        f"{sealed.path} ({formatting.format_count(sealed.files, 'file')}, "
        f"{formatting.format_bytes(sealed.size_bytes)})",
        "sealed: ",
        "green",
    )
    share = 100 * sealed.seal_bytes / sealed.size_bytes
    page.row(
        "costs",
        f"{formatting.format_bytes(sealed.seal_bytes)} of disk ({share:.{0 if share >= 10 else 2}f}% more), in "
        f"{sealed.seal}",
    )
    rebuilt = (
        f"any {formatting.format_count(sealed.parity, 'lost or damaged file')}"
        if sealed.parity
        else "no lost file: add --parity 1"
    )
    page.row("rebuilds", rebuilt)
    page.findings(sealed.findings, sealed.path)
    return 0
