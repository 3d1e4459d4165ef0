"""Sending batches of tasks to Ray, and collecting checksums and ETags. No tensor data goes through the driver.

A batch writes a range that no other does, into an output that only this process can commit. So Ray may run it again
after a worker's death, and one that outlives the command finds nothing to write to.

Every failure here is `UnreadableError`: it says nothing of the checkpoint, so `latest` must not skip it.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.exceptions import RayError, TaskUnschedulableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardmend._version import __version__
from shardmend.checkpoints.transfer.cluster.connection import connect, interruptible
from shardmend.checkpoints.transfer.cluster.node import BatchError, BatchResult, JobSpec
from shardmend.checkpoints.transfer.jobs import Batch, Item, Job, Outcome
from shardmend.checkpoints.transfer.plan import TASK_BYTES
from shardmend.checkpoints.transfer.threads import TICK_SECONDS
from shardmend.findings.errors import UnreadableError
from shardmend.findings.formatting import format_names, shorten
from shardmend.storage.base import Output

_MAX_BATCH_BYTES = 256 << 20
"""About a second of work, so that Ray's overhead is negligible and a worker's death loses little."""
_RETRIES = 5
_CANCEL_SECONDS = 5
_NODE_REQUIREMENTS = (
    "Every node needs the same version of shardmend, and the same paths or the same access to the bucket."
)


class _Node(NamedTuple):
    id: str
    name: str
    cpus: int


def _entry_point() -> Callable[[str, bytes, bytes | None], tuple[str, Any]]:
    """Return the Ray task. A nested function is sent as code, so it can report that a node lacks shardmend."""

    def shardmend_task(version: str, spec: bytes, batch: bytes | None) -> tuple[str, Any]:
        node_id = ray.get_runtime_context().get_node_id()
        try:
            import shardmend

            if shardmend.__version__ != version:
                return node_id, f"The node has shardmend {shardmend.__version__}, and the driver has {version}."
            from shardmend.checkpoints.transfer.cluster.node import serve

            return node_id, serve(spec, batch)
        except ImportError as error:
            return node_id, f"The node cannot import {error.name}."

    return shardmend_task


def _usable_nodes() -> dict[str, _Node]:
    nodes = {}
    for node in ray.nodes():
        node_id, cpus = node["NodeID"], int(node["Resources"].get("CPU", 0))
        if node["Alive"] and cpus:
            name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, id {node_id[:8]})"
            nodes[node_id] = _Node(node_id, name, cpus)
    return nodes


class RayCluster:
    """A `Cluster` on Ray. It connects at the first pass, so that errors that need no cluster are reported at once."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._stack = contextlib.ExitStack()
        self._task: Any = None

    def run(
        self,
        job: Job[Item, Outcome],
        batches: Callable[[int], Iterator[Batch[Item]]],
        total_bytes: int,
        output: Output | None,
        collect: Callable[[Outcome], None],
        tick: Callable[[], None],
    ) -> None:
        if self._task is None:
            connect(self._address, self._stack)
            self._task = ray.remote(max_retries=_RETRIES, scheduling_strategy="SPREAD")(_entry_point())
        with _translate_ray_errors(), interruptible():
            nodes = list(_usable_nodes().values())
            if not nodes:
                raise UnreadableError(
                    f"The Ray cluster at {self._address} has no node with a CPU.", "Start a worker node."
                )
            cpus, part_bytes = sum(node.cpus for node in nodes), output.part_bytes if output else 0
            pending = batches(max(_batch_bytes(total_bytes, cpus), part_bytes))
            if first := list(islice(pending, 1)):
                spec = ray.put(cloudpickle.dumps(JobSpec(job, output.remote_writer() if output else None, part_bytes)))
                self._check_nodes(spec, nodes)
                with contextlib.closing(self._results(spec, chain(first, pending), 2 * cpus, tick)) as results:
                    for done in results:
                        if output:
                            output.accept(done.written_ranges)
                        for outcome in done.outcomes:
                            collect(outcome)
        tick()

    def _check_nodes(self, spec: object, nodes: list[_Node]) -> None:
        """Have each node test its version, every file that the driver has read, and the output, before any work."""
        strategies = (NodeAffinitySchedulingStrategy(node.id, soft=False) for node in nodes)
        calls = [
            self._task.options(num_cpus=0, scheduling_strategy=strategy).remote(__version__, spec, batch=None)
            for strategy in strategies
        ]
        errors: dict[str, BatchError] = {}
        for node, call in zip(nodes, calls, strict=True):
            try:
                reply = ray.get(call)[1]
            except TaskUnschedulableError:  # the node has left, and gets no work
                continue
            except RayError as error:
                reply = _last_line(error)
            if not isinstance(reply, BatchResult):
                errors[node.name] = _as_error(reply)
        if errors:
            noun, reason = "nodes" if len(errors) > 1 else "node", next(iter(errors.values())).message
            raise UnreadableError(
                f"The Ray {noun} {format_names(errors)} cannot take part. {reason}", _NODE_REQUIREMENTS
            )

    def _results(
        self, spec: object, batches: Iterator[Batch[Item]], max_running: int, tick: Callable[[], None]
    ) -> Generator[BatchResult, None, None]:
        running: list[Any] = []
        try:
            while True:
                more = islice(batches, max_running - len(running))
                running += (self._task.remote(__version__, spec, cloudpickle.dumps(batch)) for batch in more)
                if not running:
                    return
                ready, running = ray.wait(running, timeout=TICK_SECONDS)
                for node_id, answer in ray.get(ready):
                    if not isinstance(answer, BatchResult):
                        node, (message, fix) = _usable_nodes().get(node_id), _as_error(answer)
                        raise UnreadableError(
                            f"On the Ray node {node.name if node else node_id}: {message}", fix or _NODE_REQUIREMENTS
                        )
                    yield answer
                tick()
        finally:
            for call in running:
                ray.cancel(call, force=True)
            if running:  # a part that arrives while its upload is aborted may be kept, and billed
                ray.wait(running, num_returns=len(running), timeout=_CANCEL_SECONDS)

    def close(self) -> None:
        """Leave the cluster, and stop it if it was started here."""
        self._stack.close()


@contextlib.contextmanager
def _translate_ray_errors() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise UnreadableError(
            f"Ray could not finish the work: {_last_line(error)}", "See Ray's logs, and try again."
        ) from None


def _last_line(error: Exception) -> str:
    """Return the last line of an error, whose text may be a worker's whole traceback."""
    return shorten(str(error).strip().rpartition("\n")[2], 300)


def _as_error(answer: BatchError | str) -> BatchError:
    return answer if isinstance(answer, BatchError) else BatchError(answer, None)


def _batch_bytes(total_bytes: int, cpus: int) -> int:
    """Return a power of two that gives every CPU a few batches."""
    share = 1 << max(total_bytes // (4 * cpus), 1).bit_length() - 1
    return min(max(share, TASK_BYTES), _MAX_BATCH_BYTES)
