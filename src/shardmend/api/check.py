"""`check` tests whether a checkpoint can be trusted."""

from contextlib import closing

from shardmend.checkpoints.checking.next_actions import build_report
from shardmend.checkpoints.checking.verification import check_options, finish_check
from shardmend.checkpoints.loading.base_model import find_base
from shardmend.checkpoints.loading.load import load_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings.acceptance import Accept
from shardmend.runs.selection import choose_for_reading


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
    storage, path = open_storage(path)
    with on_cluster(ray), closing(storage):
        path, options = choose_for_reading(storage, path, options)
        base_model = None
        if base is not None:
            base_model = find_base(base, storage)
            options = options._replace(base=base_model)
        checkpoint = finish_check(load_checkpoint(storage, path, options), options)
        return build_report(checkpoint, was_read=not quick, key=key, base=base_model)
