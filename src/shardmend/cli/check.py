import click

from shardmend.api.check import check
from shardmend.checkpoints.recovery.verdict import EXIT_CODES
from shardmend.cli import render
from shardmend.cli.options import accept_option, base_option, json_option, key_option, ray_option


@click.command("check")
@click.argument("path")
@click.option("--quick", is_flag=True, help="Read no tensor data: test only the files and their structure.")
@base_option
@key_option
@accept_option
@ray_option
@json_option
def command(
    path: str, quick: bool, base: str | None, key: str | None, accept: tuple[str, ...], ray: str | None, as_json: bool
) -> int:
    """Test a checkpoint: its files, their structure, checksums and values, and whether they belong together.

    \b
    Exit codes:
      0  healthy
      1  recoverable: something is damaged, and `repair` can still give every weight
      2  the input is unreadable or not understood
      3  lost: some weight is whole nowhere
    """
    with render.progress_bar("Checking") as progress:
        report = check(path, quick=quick, base=base, key=key, accept=accept, progress=progress, ray=ray)
    if as_json:
        render.print_json(report.to_json())
    else:
        page = render.Page()
        page.report(report)
        page.row("resumable", "yes" if report.resumable else "no" if report.status != "healthy" else "no: weights only")
        if report.sealed:
            page.row("sealed", "yes")
        page.findings(report.findings, report.path)
        page.next(*report.commands)
    return EXIT_CODES[report.status]
