"""Running a command's bulk work on a Ray cluster. Ray is imported only when one is named."""

import contextlib
import os
from collections.abc import Iterator

from shardmend.checkpoints.transfer.jobs import CLUSTER
from shardmend.findings.errors import ShardmendError


@contextlib.contextmanager
def on_cluster(address: str | None) -> Iterator[None]:
    """Run every pass over tensor data inside this context on the cluster at `address`, unless that is None."""
    if address is None:
        yield
        return
    if address == "local":
        # Ray reads this on import. It then listens on loopback only, and does not look for this machine's address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        from shardmend.checkpoints.transfer.cluster.driver import RayCluster
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise ShardmendError("--ray needs the extra `ray`, which is not installed.", "Run: pip install ray") from None
    with contextlib.closing(RayCluster(address)) as cluster:
        token = CLUSTER.set(cluster)
        try:
            yield
        finally:
            CLUSTER.reset(token)
