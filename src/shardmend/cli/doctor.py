import click

from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option
from shardmend.doctor.diagnosis import diagnose_run
from shardmend.doctor.screen import paragraphs
from shardmend.doctor.story import EXIT_CODES


@click.command("doctor")
@click.argument("paths", nargs=-1, metavar="[RUN] [LOG_OR_CONFIG...]")
@click.option("--quick", is_flag=True, help="Read no tensor data: test only the checkpoints' files and structure.")
@accept_option
@json_option
def command(paths: tuple[str, ...], quick: bool, accept: tuple[str, ...], as_json: bool) -> int:
    """Find the logs, configs and checkpoints under RUN, and say what happened, what is safe and what to type.

    RUN is the job's folder, by default this one. A lone log, config or checkpoint will do too. After it, name
    whatever lies elsewhere: logs (`-` is stdin), configs, scripts, the model's config.json, or an exported model.

    \b
    Exit codes:
      0  no fault (warnings are allowed)
      1  a fault
      2  the input is unreadable or not understood, or holds several runs
      3  weights are lost, and there is no checkpoint to fall back on
    """
    with render.progress_bar("Checking") as progress:
        story = diagnose_run(paths or ["."], quick=quick, accept=accept, progress=progress)
    if as_json:
        render.print_json(story.to_json())
    else:
        page = render.Page()
        for paragraph in paragraphs(story):
            for lead, text in paragraph.rows():
                page.line(text, lead, paragraph.colour)
    return EXIT_CODES[story.status]
