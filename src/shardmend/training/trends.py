"""The warnings: what a few numbers of each step say over time."""

import math
import os
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch

from shardmend.findings import training as rules
from shardmend.findings.causes import memory, numerics, resuming, speed
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_bytes
from shardmend.training import live
from shardmend.training.nan_localization import Call, is_cross_entropy
from shardmend.training.watch import Watch

WINDOW = 20
_EXPLOSION = 30
"""Times the recent median of the gradient's norm, in two checks running. One spike is clipping's business."""
_LEAK_BYTES = 16 << 20
_WAITING_SHARE = 0.3
_WAITING_SECONDS = 0.02


def first_loss(loss: float, classes: int, *, is_untrained: bool) -> Iterator[Finding]:
    """A pretrained model's loss is rightly low."""
    expected = math.log(classes)
    if loss > 2 * expected + 1 or (is_untrained and loss < expected / 2):
        yield rules.FIRST_LOSS(
            f"The first loss is {loss:.3g}. Guessing among {classes:,} classes gives {expected:.3g}."
        )


def after_resume(loss: float, before: Sequence[float]) -> Iterator[Finding]:
    mean = statistics.fmean(before)
    if loss > max(before) + abs(mean) / 4 + 2 * statistics.pstdev(before):
        message = f"The first loss after the resume is {loss:.3g}, and the last ones before it were about {mean:.3g}."
        yield resuming.WEIGHTS_NOT_RESTORED(message, severity="warning")


def used_bytes(device: Any) -> int:
    if device.type == "cuda":
        return int(torch.cuda.memory_allocated(device))
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


class Norms:
    def __init__(self, whose: str) -> None:
        self._whose, self._norms = whose, deque[float](maxlen=2 * WINDOW)

    def add(self, norm: float) -> Iterator[Finding]:
        self._norms.append(norm)
        *earlier, previous, _ = [0.0, 0.0, *self._norms]
        if len(earlier) > 6 and 0 < _EXPLOSION * (usual := statistics.median(earlier[2:])) < min(previous, norm):
            message = f"The norm of {self._whose} is {norm:.3g}, where it has been about {usual:.3g}."
            yield numerics.LOSS_DIVERGENCE(message, severity="warning")


class Trends:
    def __init__(self, model: Any, watch: Watch, *, has_state: bool) -> None:
        self._model, self._watch, self._history = model, watch, live.history_of(model)
        self._is_fresh = not self._history.is_resumed and not has_state
        self._checked_at: float | None = None
        self._norms = Norms("this rank's gradients")
        self._memory: deque[int] = deque(maxlen=WINDOW + 1)
        self._times: deque[tuple[float, float]] = deque(maxlen=WINDOW)

    def findings(self, loss: Any, value: float, norm: float, call: Call | None) -> Iterator[Finding]:
        """After a backward pass whose values are finite."""
        history, watch, now = self._history, self._watch, time.perf_counter()
        if loss is not None:
            yield from self._of_first_loss(loss, value, call) if self._is_fresh and watch.classes > 1 else ()
            yield from after_resume(value, history.losses_before) if history.losses_before else ()
            history.losses.append(value)
        self._is_fresh, history.losses_before = False, []
        yield from self._norms.add(norm)
        yield from self._add_memory(used_bytes(watch.device))
        if self._checked_at is not None:
            yield from self._add_times(watch.waited, now - self._checked_at)
        self._checked_at = now

    def _of_first_loss(self, loss: Any, value: float, call: Call | None) -> Iterator[Finding]:
        """A model's own loss is a mean that the loop has not yet divided, unless it was given a count to divide by."""
        inner, own = live.unwrapped(self._model), self._watch.own_loss
        labels = call.inputs().get("labels") if call else None
        if hasattr(getattr(inner, "config", None), "ctc_loss_reduction"):  # which adds up over the frames
            return
        if own is not None and call and labels is not None and not labels.is_floating_point():
            is_untrained = getattr(inner, "name_or_path", None) == "" and call.kwargs.get("num_items_in_batch") is None
            yield from first_loss(float(own.float().mean()), self._watch.classes, is_untrained=is_untrained)
        elif is_cross_entropy(loss):
            yield from first_loss(value, self._watch.classes, is_untrained=False)

    def _add_memory(self, size_bytes: int) -> Iterator[Finding]:
        self._memory.append(size_bytes)
        rises, growth = sum(later > earlier for earlier, later in pairwise(self._memory)), size_bytes - self._memory[0]
        if rises >= 0.9 * WINDOW and growth > _LEAK_BYTES:
            message = f"Memory has grown in {rises} of the last {WINDOW} steps, by {format_bytes(growth)} in all."
            yield memory.OOM_LEAK(message, severity="warning")

    def _add_times(self, waiting: float, whole: float) -> Iterator[Finding]:
        """Medians, so that an evaluation or a save between two steps does not count."""
        self._times.append((waiting, whole))
        if len(self._times) == WINDOW:
            waiting, whole = map(statistics.median, zip(*self._times, strict=True))
            if waiting > max(_WAITING_SHARE * whole, _WAITING_SECONDS):
                message = f"{waiting:.2f} s of each step's {whole:.2f} s pass before its forward pass begins."
                yield speed.DATALOADER_BOUND(message, severity="warning")
