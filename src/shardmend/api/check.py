"""`check` tests whether a checkpoint can be trusted."""

from shardmend.checkpoints.checking.verification import check_checkpoint, check_options
from shardmend.checkpoints.loading.locate import PathLike
from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings.acceptance import Accept


def check(
    path: PathLike,
    *,
    quick: bool = False,
    base: PathLike | None = None,
    key: str | None = None,
    accept: Accept = (),
    progress: Progress | None = None,
    ray: str | None = None,
) -> CheckReport:
    """Test the checkpoint at `path`: its files, its structure and, unless `quick`, every checksum and value.

    `accept` names the heuristic findings that do not count as damage. Damage is reported, not raised.
    Raises `ShardmendError` if the path is unreadable or not understood.
    """
    options = check_options(quick=quick, accept=accept, progress=progress)._replace(key=key)
    with on_cluster(ray):
        return check_checkpoint(path, options, base)
