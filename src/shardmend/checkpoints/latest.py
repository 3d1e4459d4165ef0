"""`latest`: the checkpoint that a job should resume from."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from shardmend.checkpoints.check import check
from shardmend.checkpoints.locate import (
    PathLike,
    storage_for,
)
from shardmend.checkpoints.run_listing import newest_first
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError, Unreadable
from shardmend.findings.finding import Finding, errors_in
from shardmend.findings.words import command, counted
from shardmend.transfer.cluster import on_cluster
from shardmend.transfer.executor import Progress


class Latest(NamedTuple):
    path: str | None
    resumable: bool
    findings: tuple[Finding, ...]
    """Why each newer checkpoint was passed over."""


def latest(
    run: PathLike, *, quick: bool = False, progress: Progress | None = None, ray: str | None = None
) -> str | None:
    """The newest healthy checkpoint of a run, a resumable one first, at the level that a resume takes.

    None only if the run has no checkpoint at all. Raises `ShardmendError` if it has some and none is healthy.
    """
    with on_cluster(ray):
        return find_latest(run, quick=quick, progress=progress).path


def find_latest(
    run: PathLike, *, quick: bool, progress: Progress | None, tell: Callable[[Finding], None] = lambda _: None
) -> Latest:
    storage, typed = storage_for(run)
    with closing(storage):
        candidates = newest_first(storage, typed)
    skipped: list[Finding] = []
    weights_only: list[str] = []

    def skip(path: str, reason: str) -> None:
        skipped.append(catalogue.SKIPPED(reason, path, fix=command("check", path)))
        tell(skipped[-1])

    for path in candidates:
        try:
            report = check(path, quick=quick, progress=progress)
        except Unreadable:
            raise  # it may be the right one, and starting from an older one would lose work
        except ShardmendError as error:
            skip(path, str(error))
            continue
        if report.status != "healthy":
            first = errors_in(report.findings)[0]
            skip(path, f"It is damaged ({report.status}). {os.path.basename(first.file or path)}: {first.message}")
        elif not report.resumable:
            weights_only.append(path)
        else:
            for newer in weights_only:
                skip(newer, "It holds only weights, and an older checkpoint has the optimizer's state too.")
            return Latest(path, True, tuple(skipped))
    if weights_only:
        message = "It holds only weights, as no checkpoint of the run is resumable. The optimizer will start afresh."
        skipped.append(replace(catalogue.CHOSEN(message, weights_only[0]), severity="warning"))
        tell(skipped[-1])
        return Latest(weights_only[0], False, tuple(skipped))
    if candidates:
        raise ShardmendError(
            f"{typed} has {counted(len(candidates), 'checkpoint')}, and none is healthy.",
            f"See what survives: {command('check', candidates[0])}",
            exit_code=1,
            findings=skipped,
        )
    return Latest(None, False, ())
