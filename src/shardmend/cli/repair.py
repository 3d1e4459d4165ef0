from typing import Any

import click

from shardmend.api.merge import repair
from shardmend.cli import converting, render


@click.command("repair")
@converting.options("auto", "state-dict", "adapter", "lora-merged", "original")
@click.option("--fill-from", metavar="CHECKPOINT", help="Take the lost values, and only those, from this checkpoint.")
@click.option("--allow-partial", is_flag=True, help="If weights are lost, write the tensors that are whole.")
@click.option(
    "--reset-moments", is_flag=True, help="Replace lost optimizer state by values that are safe to go on from."
)
@click.option("--dry-run", is_flag=True, help="Read and test everything, say what would be written, and write nothing.")
def command(src: str, dst: str, no_sync: bool, as_json: bool, **options: Any) -> int:
    """Write whatever survives of the checkpoint SRC to the new folder DST, and label each tensor.

    Lost values are never made up. They are taken from --fill-from and then from --base, if you name those.

    \b
    Exit codes:
      0  written, complete
      2  bad usage, the input is unreadable or not understood, or the output could not be written
      3  weights are lost: nothing written or, with --allow-partial, only the whole tensors
    """
    with render.progress_bar("Repairing") as progress:
        written = repair(src, dst, sync=not no_sync, progress=progress, **options)
    partial, dry_run = bool(written.lost) or not written.lost_complete, options["dry_run"]
    if as_json:
        render.print_json(written.to_json() | {"dry_run": dry_run})
        return 3 * partial
    verb = "partial" if partial else "restored" if options["as_"] == "original" else "repaired"
    page = converting.show(written, f"would be {verb}" if dry_run else verb, "red" if partial else "green")
    if dry_run:
        page.line()
        page.line("Nothing was written. Run it again without --dry-run.")
    elif partial:
        page.line()
        page.line("This is not a whole model: from_pretrained would give the lost tensors random values.")
    elif options["as_"] == "original":
        page.line()
        page.line(f"It is healthy. Use {written.path} in place of the damaged checkpoint.")
    else:
        converting.show_how_to_load(page, written)
    return 3 * partial
