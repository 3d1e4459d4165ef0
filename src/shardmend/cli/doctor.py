"""Defines `shardmend doctor`."""

import click

from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option
from shardmend.doctor import screen
from shardmend.doctor.diagnosis import EXIT_CODES, diagnose_run


@click.command("doctor")
@click.argument("paths", nargs=-1, metavar="[RUN] [LOG_OR_CONFIG...]")
@click.option("--quick", is_flag=True, help="Check only the checkpoints' files and structure, and read no tensor data.")
@accept_option
@json_option
def command(paths: tuple[str, ...], quick: bool, accept: tuple[str, ...], as_json: bool) -> int:
    """Diagnose a failed run: say what went wrong, which checkpoint is safe, and what to run next.

    RUN is the job's output folder (by default the current one), or a single log, config or checkpoint. After it, add
    any files that are stored elsewhere: logs (`-` is stdin), configs, scripts, the model's config.json, or an
    exported model.

    \b
    Exit codes:
      0  no fault was found (there may be warnings)
      1  a fault was found
      2  the input cannot be read or understood, or holds several runs
      3  weights are lost, and there is no checkpoint to fall back on
    """
    with render.progress_bar("Checking") as progress:
        diagnosis = diagnose_run(paths or ["."], quick=quick, accept=accept, progress=progress)
    if as_json:
        render.print_json(diagnosis.to_json())
    else:
        page = render.Page()
        for margin, text, colour in screen.wrap(screen.lay_out(diagnosis)):
            page.line(text, margin, colour)
    return EXIT_CODES[diagnosis.status]
