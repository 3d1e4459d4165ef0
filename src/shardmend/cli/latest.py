import os
import sys

import click

from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option, ray_option
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.runs.selection import find_latest


@click.command("latest")
@click.argument("run")
@click.option("--quick", is_flag=True, help="Read no tensor data: test only the files and their structure.")
@click.option("--allow-none", is_flag=True, help="If the run has no checkpoint yet, print nothing and exit 0.")
@accept_option
@ray_option
@json_option
def command(run: str, quick: bool, allow_none: bool, accept: tuple[str, ...], ray: str | None, as_json: bool) -> int:
    """Print the path of the newest healthy checkpoint of RUN, a resumable one first.

    Only the path goes to stdout. Its warnings, and why newer ones were passed over, go to stderr.

    \b
    Exit codes:
      0  found or, with --allow-none, there is no checkpoint yet
      1  no checkpoint is healthy, or there is none
      2  the input is unreadable or not understood
    """
    page = render.Page(stderr=True)

    def tell(finding: Finding) -> None:
        lead = "skipped: " if finding.id == "ckpt-skipped" else f"{finding.severity}: "
        page.line(
            f"{finding.file}: {finding.message} [{finding.id}]", ("\r\x1b[K" if progress else "") + lead, "yellow"
        )

    with render.progress_bar("Checking") as progress, on_cluster(ray):
        found = find_latest(run, quick=quick, accept=accept, progress=progress, on_warning=tell)
    if found.path is None and not allow_none:
        raise ShardmendError(f"{run} has no checkpoint yet.", "In a job script, add --allow-none.", exit_code=1)
    if as_json:
        render.print_json(found._asdict() | {"findings": [finding.to_json() for finding in found.findings]})
    elif found.path is not None and sys.stdout.isatty():
        render.Page().line(found.path)
    elif found.path is not None:
        click.echo(os.fsencode(found.path))  # for a script, byte for byte
    return 0
