"""The `repair` command."""

from typing import Any

import click

from shardmend.api.merge import repair
from shardmend.checkpoints.recovery.verdict import EXIT_CODES
from shardmend.cli import render
from shardmend.cli.export_summary import print_export, print_load_call
from shardmend.cli.options import export_options


@click.command("repair")
@export_options("auto", "state-dict", "adapter", "lora-merged", "original")
@click.option("--fill-from", metavar="CHECKPOINT", help="Take the lost values, and only those, from this checkpoint.")
@click.option("--allow-partial", is_flag=True, help="If some weights are lost, write the tensors that are intact.")
@click.option(
    "--reset-moments", is_flag=True, help="Reset lost optimizer state to values that are safe to resume with."
)
@click.option("--dry-run", is_flag=True, help="Verify everything and show what would be written, but write nothing.")
def command(src: str, dst: str, no_sync: bool, as_json: bool, **options: Any) -> int:
    """Recover a model from the damaged checkpoint SRC, and write it to the new folder DST.

    Lost values are never made up. They are taken from --fill-from and then from --base, if you pass those options.
    DST/shardmend.json records for each tensor whether it was verified or filled in.

    \b
    Exit codes:
      0  every weight was written
      2  bad usage, the input is unreadable or not understood, or the output could not be written
      3  weights are lost: nothing was written or, with --allow-partial, only the intact tensors
    """
    with render.progress_bar("Repairing") as progress:
        result = repair(src, dst, sync=not no_sync, progress=progress, **options)
    is_partial = bool(result.lost) or not result.lost_complete
    exit_code = EXIT_CODES["lost"] if is_partial else 0
    if as_json:
        render.print_json(result.to_json() | {"dry_run": options["dry_run"]})
        return exit_code
    is_restore = options["as_"] == "original"
    verdict, colour = "restored" if is_restore else "repaired", "green"
    if is_partial:
        verdict, colour = "partial", "red"
    page = render.Page()
    print_export(page, result, f"would be {verdict}" if options["dry_run"] else verdict, colour)
    if options["dry_run"]:
        page.line("Nothing was written. To write the output, run the command again without --dry-run.")
    elif is_partial:
        page.line("This is not a whole model: from_pretrained would give the lost tensors random values.")
    elif is_restore:
        page.line(f"The restored checkpoint is healthy. Use {result.path} in place of the damaged one.")
    else:
        print_load_call(page, result)
    return exit_code
