"""`ls` lists the checkpoints of a run."""

from contextlib import closing

from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.runs.checker import RunChecker
from shardmend.runs.listing import newest_first
from shardmend.runs.overview import RunListing as RunListing
from shardmend.runs.overview import list_run
from shardmend.runs.selection import judge_run
from shardmend.runs.timeline import read_timeline


def ls(
    run: PathLike, *, quick: bool = False, accept: Accept = (), progress: Progress | None = None, ray: str | None = None
) -> RunListing:
    """Check every checkpoint of a run, and return their health, size and loss. Nothing is changed or deleted.

    The result also names the checkpoint that `latest` chooses, the best one, and those that can be deleted.
    """
    accepted = parse_accept(accept)
    storage, path = open_storage(run)
    with on_cluster(ray), closing(storage):
        checkpoints = newest_first(storage, path)
        if not checkpoints:
            return RunListing(path, (), None, None, None, (), ())
        timeline = judge_run(storage, path, checkpoints, accepted)
        timeline = timeline or read_timeline(storage, checkpoints, None, accept=accepted)
        checker = RunChecker(accept=accepted, progress=progress, optimizer_by_parameter=False)
        return list_run(storage, timeline, checker, quick=quick)
