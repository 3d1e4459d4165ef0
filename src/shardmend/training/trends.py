"""Warns about trends in the loss, the gradient norm, the memory and the step time."""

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
from shardmend.training.hooks import ModelHooks
from shardmend.training.nan_localization import ForwardCall, is_cross_entropy

WINDOW = 20
_EXPLOSION_FACTOR = 30
"""The gradient norm has exploded at this many times its recent median, in two checks in a row. Clipping handles one."""
_MIN_NORMS = 7
_LEAK_BYTES = 16 << 20
_WAITING_SHARE = 0.3
_WAITING_SECONDS = 0.02


def first_loss(loss: float, classes: int, *, is_untrained: bool) -> Iterator[Finding]:
    """Report a first loss far from that of random guessing. A low one is normal for a pretrained model."""
    expected = math.log(classes)
    if loss > 2 * expected + 1 or (is_untrained and loss < expected / 2):
        yield rules.FIRST_LOSS(
            f"The first loss is {loss:.3g}. Random guessing among {classes:,} classes gives {expected:.3g}."
        )


def after_resume(loss: float, before: Sequence[float]) -> Iterator[Finding]:
    """Report a loss that is well above the losses before the resume."""
    mean = statistics.fmean(before)
    if loss > max(before) + abs(mean) / 4 + 2 * statistics.pstdev(before):
        message = f"The first loss after the resume is {loss:.3g}, and the last ones before it were about {mean:.3g}."
        yield resuming.WEIGHTS_NOT_RESTORED(message, severity="warning")


def used_bytes(device: Any) -> int:
    """Return the memory that is allocated on a GPU, or this process's resident memory."""
    if device.type == "cuda":
        return int(torch.cuda.memory_allocated(device))
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


class Norms:
    """Tracks recent gradient norms. `label` names them in a message."""

    def __init__(self, label: str) -> None:
        self._label, self._norms = label, deque[float](maxlen=2 * WINDOW)

    def add(self, norm: float) -> Iterator[Finding]:
        """Record a norm, and report it if it has exploded."""
        self._norms.append(norm)
        if len(self._norms) < _MIN_NORMS:
            return
        *earlier, previous, _ = self._norms
        usual = statistics.median(earlier)
        if 0 < _EXPLOSION_FACTOR * usual < min(previous, norm):
            message = f"The norm of {self._label} is {norm:.3g}, where it has been about {usual:.3g}."
            yield numerics.LOSS_DIVERGENCE(message, severity="warning")


class Trends:
    """Tracks the figures of recent steps."""

    def __init__(self, model: Any, hooks: ModelHooks, *, has_state: bool) -> None:
        self._model, self._hooks, self._history = model, hooks, live.history_of(model)
        self._is_fresh = not self._history.is_resumed and not has_state
        self._checked_at: float | None = None
        self._norms = Norms("this rank's gradients")
        self._memory: deque[int] = deque(maxlen=WINDOW + 1)
        self._times: deque[tuple[float, float]] = deque(maxlen=WINDOW)

    def findings(self, loss: Any, value: float, norm: float, call: ForwardCall | None) -> Iterator[Finding]:
        """Record a step whose values are finite, and report any trend."""
        history, hooks, now = self._history, self._hooks, time.perf_counter()
        if loss is not None:
            if self._is_fresh and hooks.classes > 1:
                yield from self._check_first_loss(loss, value, call)
            if history.losses_before:
                yield from after_resume(value, history.losses_before)
            history.losses.append(value)
        self._is_fresh, history.losses_before = False, []
        yield from self._norms.add(norm)
        yield from self._add_memory(used_bytes(hooks.device))
        if self._checked_at is not None:
            yield from self._add_times(hooks.waited, now - self._checked_at)
        self._checked_at = now

    def _check_first_loss(self, loss: Any, value: float, call: ForwardCall | None) -> Iterator[Finding]:
        """Check the first loss. The model's own loss is preferred, since the loop may have divided the one it
        passes.
        """
        inner, model_loss = live.unwrapped(self._model), self._hooks.model_loss
        labels = call.inputs().get("labels") if call else None
        if hasattr(getattr(inner, "config", None), "ctc_loss_reduction"):  # which adds up over the frames
            return
        if model_loss is not None and call and labels is not None and not labels.is_floating_point():
            is_untrained = getattr(inner, "name_or_path", None) == "" and call.kwargs.get("num_items_in_batch") is None
            yield from first_loss(float(model_loss.float().mean()), self._hooks.classes, is_untrained=is_untrained)
        elif is_cross_entropy(loss):
            yield from first_loss(value, self._hooks.classes, is_untrained=False)

    def _add_memory(self, size_bytes: int) -> Iterator[Finding]:
        self._memory.append(size_bytes)
        rises, growth = sum(later > earlier for earlier, later in pairwise(self._memory)), size_bytes - self._memory[0]
        if rises >= 0.9 * WINDOW and growth > _LEAK_BYTES:
            message = f"Memory has grown in {rises} of the last {WINDOW} steps, by {format_bytes(growth)} in all."
            yield memory.OOM_LEAK(message, severity="warning")

    def _add_times(self, waiting: float, whole: float) -> Iterator[Finding]:
        """Report a wait for data. It uses medians, so that an evaluation or a save between steps does not count."""
        self._times.append((waiting, whole))
        if len(self._times) == WINDOW:
            waiting, whole = map(statistics.median, zip(*self._times, strict=True))
            if waiting > max(_WAITING_SHARE * whole, _WAITING_SECONDS):
                message = f"Each step takes {whole:.2f} s, and waits {waiting:.2f} s before its forward pass."
                yield speed.DATALOADER_BOUND(message, severity="warning")
