"""Defines `shardmend report`."""

import click

from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option
from shardmend.doctor.diagnosis import diagnose_run
from shardmend.doctor.report.content import REVIEW_REMINDER, build_redacted_report
from shardmend.doctor.report.destination import check_destination
from shardmend.doctor.report.markdown import render_markdown
from shardmend.doctor.report.page import render_page
from shardmend.findings.formatting import format_bytes
from shardmend.preflight.memory.config_writer import write_atomically


@click.command("report")
@click.argument("paths", nargs=-1, metavar="[RUN] [LOG_OR_CONFIG...]")
@click.option("-o", "--output", metavar="FILE", help="Write the report to FILE, with charts if FILE ends in .html.")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it is an earlier report.")
@click.option("--quick", is_flag=True, help="Check only the checkpoints' files and structure, and read no tensor data.")
@accept_option
@json_option
def command(
    paths: tuple[str, ...], output: str | None, overwrite: bool, quick: bool, accept: tuple[str, ...], as_json: bool
) -> int:
    """Write a redacted report on a run, to attach to a bug report. Nothing is sent anywhere.

    This takes the same paths as `doctor`. The report has the diagnosis, the first traceback, the versions, the launch
    command, the configs and a summary of the checkpoints. It shows only the parts of scripts and configs that are
    known to be harmless. Without -o, it is printed as Markdown.

    \b
    Exit codes:
      0  the report was written, whether or not the run has a fault
      2  the input cannot be read or understood, or FILE cannot be written
    """
    paths = paths or (".",)
    if output == "-":
        output = None
    if output:
        check_destination(output, paths, overwrite=overwrite)
    with render.progress_bar("Checking") as progress:
        diagnosis = diagnose_run(paths, quick=quick, accept=accept, progress=progress)
    report, facts = build_redacted_report(diagnosis), diagnosis.facts
    text = render_page(report) if output and output.lower().endswith((".html", ".htm")) else render_markdown(report)
    if output:
        configs = facts.configs.report.files if facts.configs else ()
        check_destination(output, [*paths, *configs, *facts.reports], overwrite=overwrite)
        write_atomically(output, text)
    if as_json:
        own_fields = {"replaced": report.replaced, "left_out": report.left_out, "markdown": None if output else text}
        render.print_json(report.fields | own_fields)
    elif output:
        page = render.Page()
        page.line(f"{output} ({report.title}, {format_bytes(len(text.encode()))})", "wrote: ", "green")
        page.row("left out", f"{report.describe_left_out()} of scripts, configs and code")
        page.row("replaced", report.describe_replaced())
        page.row("", REVIEW_REMINDER)
    else:
        click.echo(text.encode(), nl=False)
    return 0
