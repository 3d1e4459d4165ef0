"""What DeepSpeed 0.20 allocates on one GPU. Each rank owns an fp32 copy and two moments of its share of the weights."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from shardmend.preflight.memory.step import Point, Step
from shardmend.preflight.memory.usage import Usage

_STEP, _REDUCTION = "optimizer's step", "gradient reduction"


def _share(step: Step) -> int:
    return -(-step.trained_numel // step.setup.gpus)


def _optimizer_bytes(step: Step) -> int:
    return 0 if step.setup.offload != "none" else 12 * _share(step)


def _bucket_fills(step: Step) -> list[int]:
    """The elements in each reduction of the backward pass. A parameter above the bucket's size goes alone."""
    fills = [0]
    for numel in reversed(step.trained):
        if fills[-1] and fills[-1] + numel > step.setup.tuning.reduce_bucket_size:
            fills.append(0)
        fills[-1] += numel
    return fills


class _Run(NamedTuple):
    """A rank's share at stages 1 and 2, which is one run of the flattened weights."""

    whole: int
    """Elements of the parameters that reach into it. Their gradients are kept whole."""
    after: int
    """Elements behind those, whose gradients come first."""
    largest: int
    """The largest piece of one parameter in it."""


def _run_of(step: Step, rank: int) -> _Run:
    start, end = rank * _share(step), (rank + 1) * _share(step)
    spans = pairwise(accumulate(step.trained, initial=0))
    mine = [(first, stop) for first, stop in spans if first < end and stop > start] or [(0, 0)]
    largest = max(min(stop, end) - max(first, start) for first, stop in mine)
    return _Run(mine[-1][1] - mine[0][0], step.trained_numel - mine[-1][1], max(largest, 0))


def partitioned_optimizer(step: Step, rank: int) -> Iterator[Usage]:
    """Stages 1 and 2."""
    setup, size, run, share = step.setup, step.setup.compute_bytes, _run_of(step, rank), _share(step)
    is_offloaded = setup.offload != "none"
    kept = 0 if is_offloaded else size * run.whole
    resting = Usage(
        weights=size * (step.trained_numel + step.frozen_numel),
        optimizer=_optimizer_bytes(step),
        buffers=size * max(step.trained) * is_offloaded,
    )
    if setup.zero_stage == 1 and (setup.accumulation > 1 or not setup.tuning.overlap_comm):
        yield from _reduced_at_the_end(step, resting, kept)
    else:
        yield from _reduced_on_the_way(step, resting.during("", gradients=kept * (setup.accumulation > 1)), kept, run)
    if not is_offloaded:
        # The norm of each gradient is taken in fp64. Then the share is flattened, and cast to fp32.
        yield resting.during(_STEP, gradients=kept, buffers=8 * run.largest)
        yield resting.during(_STEP, gradients=kept + 4 * share, buffers=0 if setup.fp32 else size * share)


def _buckets_bytes(step: Step) -> int:
    """They are allocated when the first gradient arrives, and freed when the backward pass ends."""
    tuning = step.setup.tuning
    return step.setup.compute_bytes * tuning.reduce_bucket_size * (2 if tuning.overlap_comm else 1)


def _reduced_at_the_end(step: Step, resting: Usage, kept: int) -> Iterator[Usage]:
    setup, size, trained = step.setup, step.setup.compute_bytes, step.trained_numel
    for point in step.points():
        held = trained if setup.accumulation > 1 else point.done
        yield resting.at(
            point, gradients=size * (held + point.pending), buffers=_buckets_bytes(step) * (point.done > 0)
        )
    # Gradients are freed as they move into the bucket. An embedding that is too large for it stays, and is copied.
    first, bucket = step.trained[0], setup.tuning.reduce_bucket_size
    extra = max(kept, size * first) if first > bucket else max(kept - size * min(bucket, trained), 0)
    yield resting.during(_REDUCTION, gradients=size * trained + extra, buffers=_buckets_bytes(step))


def _reduced_on_the_way(step: Step, resting: Usage, kept: int, run: _Run) -> Iterator[Usage]:
    size, buckets, fills = step.setup.compute_bytes, _buckets_bytes(step), _bucket_fills(step)
    copy = size * (step.setup.gpus > 1)  # a bucket that goes to several ranks is flattened into a copy
    for point, reduced, fill in _reductions(step, fills):
        gradients = kept * (reduced > run.after) + size * point.pending
        yield resting.at(point, gradients=gradients, buffers=buckets * (point.done > 0))
        if fill:
            yield resting.at(point, gradients=gradients, buffers=buckets + _copied(step, fill, copy))
    last = fills[-1]
    yield resting.during(_REDUCTION, gradients=kept, buffers=buckets + _copied(step, last, 0))
    was_due = step.trained_numel - last > run.after
    yield resting.during(_REDUCTION, gradients=kept * was_due, buffers=buckets + _copied(step, last, copy))


def _copied(step: Step, fill: int, copy_bytes: int) -> int:
    """The bytes outside the bucket during a reduction: the copy, and a gradient that was too large to move in."""
    return fill * (copy_bytes + step.setup.compute_bytes * (fill > step.setup.tuning.reduce_bucket_size))


def _reductions(step: Step, fills: list[int]) -> Iterator[tuple[Point, int, int]]:
    """Each point, the elements that were reduced before it, and the largest reduction from there to the next point.

    A bucket is reduced when a gradient arrives that it has no room for.
    """
    ends, points = list(accumulate(fills)), list(step.points())
    for point, done_next in zip(points, [*(each.done for each in points[1:]), step.trained_numel], strict=True):
        before, after = bisect_left(ends, point.done), bisect_left(ends, done_next)
        yield point, ends[before - 1] if before else 0, max(fills[before:after], default=0)


def _largest_group(step: Step) -> int:
    """Stage 3 steps one group of shards at a time, and closes a group once it has reached its size."""
    largest = group = 0
    for numel in step.trained:
        group = (0 if group >= step.setup.tuning.sub_group_size else group) + -(-numel // step.setup.gpus)
        largest = max(largest, group)
    return largest


def partitioned_weights(step: Step) -> Iterator[Usage]:
    """Stage 3. Every parameter is cut among all ranks, and gathered while its module runs."""
    setup, size, fills = step.setup, step.setup.compute_bytes, _bucket_fills(step)
    is_offloaded = setup.offload != "none"
    resting = Usage(
        weights=0 if setup.offload == "all" else size * (step.trained_numel + step.frozen_numel) // setup.gpus,
        gradients=0 if is_offloaded else size * _share(step),
        optimizer=_optimizer_bytes(step),
        buffers=size * setup.tuning.reduce_bucket_size,
    )
    gathering = _Gathering(step)
    for point, _, fill in _reductions(step, fills):
        yield resting.at(point, gradients=size * point.pending, buffers=size * (gathering.at(point) + fill))
    yield resting.during(_REDUCTION, buffers=size * (gathering.persistent + step.model.embedding + fills[-1]))
    if not is_offloaded:
        group, resting = _largest_group(step), resting.during(_STEP, buffers=size * gathering.persistent)
        yield resting.during(_STEP, buffers=8 * max(step.trained) // setup.gpus)
        yield resting.during(_STEP, gradients=4 * group, buffers=0 if setup.fp32 else size * group)


class _Gathering:
    """The elements of the weights that are whole on the GPU at stage 3."""

    def __init__(self, step: Step) -> None:
        self._model, tuning = step.model, step.setup.tuning
        every = step.trained + step.model.sizes * bool(step.setup.lora_rank)
        self.persistent = sum(numel for numel in every if numel <= tuning.param_persistence_threshold)
        self._total = sum(every)
        # Each module's call prefetches another bucket, so prefetching runs ahead until the limit of live parameters.
        ahead = tuning.max_live_parameters if tuning.prefetch_bucket_size else 0
        # A weight that is needed again within the reuse distance stays gathered: at the turn, half that distance.
        self._most = max(ahead, tuning.max_reuse_distance // 2)
        self._still_needed = list(
            accumulate((layer.numel for layer in step.model.layers), initial=step.model.embedding)
        )

    def at(self, point: Point) -> int:
        if point.layer >= 0:
            numel = min(self._still_needed[point.layer + 1], max(self._most, self._model.layers[point.layer].numel))
        else:
            numel = self._model.embedding if point.done else max(self._most, self._model.embedding)
        return min(numel + self.persistent, self._total)
