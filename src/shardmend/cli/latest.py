"""The `latest` command."""

import os
import sys

import click

from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option, quick_option, ray_option
from shardmend.findings import catalogue, runs
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.runs.selection import find_latest

_ERASE_LINE = "\r\x1b[K"
_SKIPPED = {catalogue.SKIPPED.id, *runs.REJECTIONS}


@click.command("latest")
@click.argument("run")
@quick_option
@click.option("--allow-none", is_flag=True, help="If the run has no checkpoint yet, print nothing and exit with 0.")
@accept_option
@ray_option
@json_option
def command(run: str, quick: bool, allow_none: bool, accept: tuple[str, ...], ray: str | None, as_json: bool) -> int:
    """Print the path of the checkpoint in the folder RUN that a job should resume from.

    That is the newest resumable one that was not saved after a divergence or on an abandoned branch.
    Only the path goes to stdout. Warnings, and the reasons for skipping newer checkpoints, go to stderr.

    \b
    Exit codes:
      0  a checkpoint was found or, with --allow-none, the run has none yet
      1  no checkpoint of the run is fit to use
      2  the input is unreadable, not understood or ambiguous
    """

    def print_finding(finding: Finding) -> None:
        lead = "skipped: " if finding.id in _SKIPPED else f"{finding.severity}: "
        if progress:
            lead = _ERASE_LINE + lead  # the progress bar is drawn again on the next line
        render.Page(stderr=True).line(f"{finding.file}: {finding.message} [{finding.id}]", lead, "yellow")

    with render.progress_bar("Checking") as progress, on_cluster(ray):
        latest = find_latest(run, quick=quick, accept=accept, progress=progress, on_warning=print_finding)
    if latest.path is None and not allow_none:
        raise ShardmendError(f"{run} has no checkpoint yet.", "In a job script, add --allow-none.", exit_code=1)
    if as_json:
        render.print_json(latest._asdict() | {"findings": [finding.to_json() for finding in latest.findings]})
    elif latest.path is not None and sys.stdout.isatty():
        render.Page().line(latest.path)
    elif latest.path is not None:
        click.echo(os.fsencode(latest.path))  # a script needs the exact bytes, without escapes
    return 0
