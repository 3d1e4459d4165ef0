"""Handing out a pass's batches to Ray, and collecting what comes back: checksums and receipts, never tensors.

A batch writes a range that no other does, into an output that only this process can commit. So Ray may run it again
after a worker's death, and one that outlives the command finds nothing to write to.

Every failure here is `UnreadableError`: it says nothing of the checkpoint, so `latest` must not pass over it.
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
from shardmend.checkpoints.transfer.cluster.node import Done, Order, Refused
from shardmend.checkpoints.transfer.jobs import Batch, Item, Job, Outcome
from shardmend.checkpoints.transfer.plan import TASK_BYTES
from shardmend.checkpoints.transfer.threads import TICK_SECONDS
from shardmend.findings.errors import UnreadableError
from shardmend.findings.formatting import format_names, shorten
from shardmend.storage.base import Output

_MOST_BATCH_BYTES = 256 << 20
"""A second or so of work: Ray's cost for a task vanishes in it, and a worker's death loses little."""
_RETRIES = 5
_CANCEL_SECONDS = 5
_EVERYWHERE = "Every node needs the same version of shardmend, and the same paths or the same access to the bucket."


class _Node(NamedTuple):
    id: str
    name: str
    cpus: int


def _entry_point() -> Callable[[str, bytes, bytes | None], tuple[str, Any]]:
    """A nested function is sent as code, so it also runs, and can say so, where shardmend is not installed."""

    def shardmend_task(version: str, order: bytes, batch: bytes | None) -> tuple[str, Any]:
        node_id = ray.get_runtime_context().get_node_id()
        try:
            import shardmend

            if shardmend.__version__ != version:
                return node_id, f"It has shardmend {shardmend.__version__}, and this command is {version}."
            from shardmend.checkpoints.transfer.cluster.node import serve

            return node_id, serve(order, batch)
        except ImportError as error:
            return node_id, f"It cannot import {error.name}."

    return shardmend_task


def _nodes() -> dict[str, _Node]:
    """Those that may be given work, by their ids."""
    return {
        id_: _Node(id_, f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, id {id_[:8]})", cpus)
        for node in ray.nodes()
        for id_, cpus in [(node["NodeID"], int(node["Resources"].get("CPU", 0)))]
        if node["Alive"] and cpus
    }


class RayCluster:
    """It connects at the first pass, so that what can be refused without a cluster is refused at once."""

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
        with _failures(), interruptible():
            nodes = list(_nodes().values())
            if not nodes:
                raise UnreadableError(
                    f"The Ray cluster at {self._address} has no node with a CPU.", "Start a worker node."
                )
            slots, part_bytes = sum(node.cpus for node in nodes), output.part_bytes if output else 0
            pending = batches(max(_batch_bytes(total_bytes, slots), part_bytes))
            if first := list(islice(pending, 1)):
                order = ray.put(cloudpickle.dumps(Order(job, output.delegate() if output else None, part_bytes)))
                self._call_roll(order, nodes)
                with contextlib.closing(self._results(order, chain(first, pending), 2 * slots, tick)) as results:
                    for done in results:
                        if output:
                            output.accept(done.receipts)
                        for outcome in done.outcomes:
                            collect(outcome)
        tick()

    def _call_roll(self, order: object, nodes: list[_Node]) -> None:
        """Before any work, each node looks at its version, at every file that was read here, and at the output."""
        places = (NodeAffinitySchedulingStrategy(node.id, soft=False) for node in nodes)
        calls = [
            self._task.options(num_cpus=0, scheduling_strategy=at).remote(__version__, order, None) for at in places
        ]
        unfit: dict[str, Refused] = {}
        for node, call in zip(nodes, calls, strict=True):
            try:
                answer = ray.get(call)[1]
            except TaskUnschedulableError:  # the node has left, and gets no work
                continue
            except RayError as error:
                answer = _reason(error)
            if not isinstance(answer, Done):
                unfit[node.name] = _refused(answer)
        if unfit:
            lead = f"The Ray node{'s' * (len(unfit) > 1)} {format_names(unfit)} cannot take part."
            raise UnreadableError(f"{lead} {next(iter(unfit.values())).message}", _EVERYWHERE)

    def _results(
        self, order: object, batches: Iterator[Batch[Item]], most: int, tick: Callable[[], None]
    ) -> Generator[Done, None, None]:
        running: list[Any] = []
        try:
            while True:
                more = islice(batches, most - len(running))
                running += (self._task.remote(__version__, order, cloudpickle.dumps(batch)) for batch in more)
                if not running:
                    return
                ready, running = ray.wait(running, timeout=TICK_SECONDS)
                for node_id, answer in ray.get(ready):
                    if not isinstance(answer, Done):
                        node, (message, fix) = _nodes().get(node_id), _refused(answer)
                        raise UnreadableError(
                            f"On the Ray node {node.name if node else node_id}: {message}", fix or _EVERYWHERE
                        )
                    yield answer
                tick()
        finally:
            for call in running:
                ray.cancel(call, force=True)
            if running:  # a part that arrives while its upload is aborted may be kept, and billed
                ray.wait(running, num_returns=len(running), timeout=_CANCEL_SECONDS)

    def close(self) -> None:
        self._stack.close()


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise UnreadableError(
            f"Ray could not finish the work: {_reason(error)}", "See Ray's logs, and try again."
        ) from None


def _reason(error: Exception) -> str:
    """Ray's own text may be a worker's whole traceback."""
    return shorten(str(error).strip().rpartition("\n")[2], 300)


def _refused(answer: Refused | str) -> Refused:
    return answer if isinstance(answer, Refused) else Refused(answer, None)


def _batch_bytes(total_bytes: int, slots: int) -> int:
    """A power of two that gives every CPU a few batches."""
    share = 1 << max(total_bytes // (4 * slots), 1).bit_length() - 1
    return min(max(share, TASK_BYTES), _MOST_BATCH_BYTES)
