import click

from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option
from shardmend.doctor.diagnosis import diagnose_run
from shardmend.doctor.report.destination import refuse_occupied
from shardmend.doctor.report.dossier import READ_IT_FIRST, build_redacted_report
from shardmend.doctor.report.markdown import to_markdown
from shardmend.doctor.report.page import to_page
from shardmend.findings.formatting import format_bytes
from shardmend.preflight.memory.config_writer import write_atomically


@click.command("report")
@click.argument("paths", nargs=-1, metavar="[RUN] [LOG_OR_CONFIG...]")
@click.option("-o", "--output", metavar="FILE", help="Write it here: a page with pictures if FILE ends in .html.")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it is an earlier report.")
@click.option("--quick", is_flag=True, help="Read no tensor data: test only the checkpoints' files and structure.")
@accept_option
@json_option
def command(
    paths: tuple[str, ...], output: str | None, overwrite: bool, quick: bool, accept: tuple[str, ...], as_json: bool
) -> int:
    """Make one redacted file for a bug report, from the same paths as `doctor` takes. Nothing is sent anywhere.

    It has the diagnosis, the first traceback, the versions, the launch command, the configs and a summary of the
    checkpoints. Of scripts and configs it shows only what is known to be harmless. Without -o, the Markdown is printed.

    \b
    Exit codes:
      0  the report is complete, whatever it says of the run
      2  the input is unreadable or not understood, or FILE could not be written
    """
    paths, output = paths or (".",), None if output == "-" else output
    if output:
        refuse_occupied(output, paths, overwrite=overwrite)
    with render.progress_bar("Checking") as progress:
        story = diagnose_run(paths, quick=quick, accept=accept, progress=progress)
    dossier = build_redacted_report(story)
    text = to_page(dossier) if output and output.lower().endswith((".html", ".htm")) else to_markdown(dossier)
    if output:
        linked = story.evidence.linted.report.files if story.evidence.linted else ()
        refuse_occupied(output, [*paths, *linked, *story.reports], overwrite=overwrite)
        write_atomically(output, text)
    if as_json:
        own_fields = {"replaced": dossier.replaced, "left_out": dossier.left_out, "markdown": None if output else text}
        render.print_json(dossier.fields | own_fields)
    elif output:
        page = render.Page()
        page.line(f"{output} ({dossier.title}, {format_bytes(len(text.encode()))})", "wrote: ", "green")
        counts = [f"{kind}: {count:,}" for kind, count in dossier.replaced.items()]
        page.row("left out", f"{dossier.left_out_in_words} of scripts, configs and code")
        page.row("replaced", "; ".join(counts) or "nothing was found to replace")
        page.row("", READ_IT_FIRST)
    else:
        click.echo(text.encode(), nl=False)
    return 0
