"""`latest` finds the checkpoint that a job should resume from."""

from shardmend.checkpoints.loading.locate import PathLike
from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings.acceptance import Accept
from shardmend.runs.selection import find_latest


def latest(
    run: PathLike, *, quick: bool = False, accept: Accept = (), progress: Progress | None = None, ray: str | None = None
) -> str | None:
    """Return the path of the checkpoint to resume from, such as `run/checkpoint-600`.

    That is the newest resumable one that was not saved after a divergence or on an abandoned branch. Return None only
    if the run has no checkpoint at all. Raises `ShardmendError` if none will do, or if the evidence is ambiguous.
    """
    with on_cluster(ray):
        return find_latest(run, quick=quick, accept=accept, progress=progress).path
