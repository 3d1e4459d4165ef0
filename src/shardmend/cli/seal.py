"""The `seal` command."""

from typing import Any

import click

from shardmend.api.seal import seal
from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option, no_sync_option, ray_option
from shardmend.findings.formatting import format_bytes, format_count


@click.command("seal")
@click.argument("path")
@click.option(
    "--parity",
    metavar="K",
    type=int,
    help="Store parity that can rebuild any K lost or damaged files. It takes K times the size of the largest file. "
    "Default: as in the existing seal, or 0.",
)
@click.option("--overwrite", is_flag=True, help="Replace a seal that no longer matches, after a deliberate change.")
@accept_option
@no_sync_option
@ray_option
@json_option
def command(path: str, no_sync: bool, as_json: bool, **options: Any) -> int:
    """Add checksums to the checkpoint at PATH, and optionally parity that can rebuild lost files.

    The checkpoint is verified first. The seal is stored inside it, in a folder that the frameworks ignore.

    \b
    Exit codes:
      0  the seal was written
      1  refused: something is damaged, but `repair` can recover every weight
      2  bad usage, the input is unreadable or not understood, or the seal could not be written
      3  refused: weights are lost
    """
    with render.progress_bar("Sealing") as progress:
        result = seal(path, sync=not no_sync, progress=progress, **options)
    if as_json:
        render.print_json(result.to_json())
        return 0
    page = render.Page()
    contents = f"{format_count(result.files, 'file')}, {format_bytes(result.size_bytes)}"
    page.line(f"{result.path} ({contents})", "sealed: ", "green")
    percent = 100 * result.seal_bytes / result.size_bytes
    decimals = 0 if percent >= 10 else 2
    page.row("seal", f"{result.seal} ({format_bytes(result.seal_bytes)}, {percent:.{decimals}f}% of the checkpoint)")
    if result.parity:
        page.row("parity", f"can rebuild any {format_count(result.parity, 'lost or damaged file')}")
    else:
        page.row("parity", "none. To be able to rebuild a lost file, add --parity 1.")
    page.findings(result.findings, result.path)
    return 0
