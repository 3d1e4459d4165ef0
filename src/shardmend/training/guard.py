"""`Guard`: catching a fault in the step in which it happens."""

import math
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardmend.findings import catalogue
from shardmend.findings import training as rules
from shardmend.findings.catalogue import all_rules
from shardmend.findings.causes import numerics
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_names
from shardmend.training import batches, fault, gradients, live, nan_localization, ranks, replicas, trends
from shardmend.training.fault import TrainingFault
from shardmend.training.setup import Setup
from shardmend.training.watch import Watch

MOST_SKIPPED = 100
"""Steps in a row with overflowing gradients. A scaler has tried every scale long before."""
MOST_BAD_LOSSES = 10
"""Steps in a row that a scaler skips because the loss is not finite. No scale can mend that."""
MOST_MASKED_AT_FIRST, MOST_MASKED = 10, 100
"""Checks in a row with no label on any rank: from the start, and later. One such batch costs nothing but its time."""


class _Tally(NamedTuple):
    """What holds in this step: on this rank, or on how many."""

    faulty: int = 0
    masked: int = 0
    bad_loss: int = 0
    """Not counting the NaN that a mean over no labels gives."""
    bad_gradient: int = 0
    no_loss: int = 0
    new_step: int = 0
    fp16: int = 0
    broken: int = 0
    """The guard itself has failed."""


class _Measured(NamedTuple):
    """What one rank sees of a step."""

    findings: list[Finding]
    tally: _Tally
    loss: float = 0.0
    norm: float = 0.0


def known_ids(ids: Collection[str]) -> frozenset[str]:
    """Return the ids of findings that a script has named, and refuse unknown ones."""
    named = [ids] if isinstance(ids, str) else ids
    if unknown := [name for name in named if name not in all_rules()]:
        raise ShardmendError(f"No finding has the id {format_names(unknown)}.")
    return frozenset(named)


class Guard:
    """Watches a training loop, and raises for a fault that is certain. What may be meant is logged as a warning.

    Every rank makes one after wrapping the model, and calls `check` after each backward pass. `optimizer` may be a
    list. `every` spaces the comparison of the replicas. `scaler` is the `GradScaler`, where fp16 is not plain to see.
    `ignore` lists the ids of findings that are meant, and `raise_on` those of warnings that are to stop the run.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        every: int = 100,
        *,
        scaler: Any = None,
        ignore: Collection[str] = (),
        raise_on: Collection[str] = (),
    ) -> None:
        if every < 1:
            raise ShardmendError("every has to be at least 1.")
        self.findings: list[Finding] = []
        """Every error, and the first warning of each kind."""
        self._model, self._every = model, every
        self._ignore, self._raise_on = known_ids(ignore), known_ids(raise_on)
        first = next(iter(live.listed(optimizer)), None)
        own, scaler = live.own_optimizer(first), scaler or getattr(first, "scaler", None)
        if live.has_deepspeed(model, own):
            self._zero, self._optimizers = getattr(model, "optimizer", own), []
            stepping = [getattr(self._zero, "optimizer", self._zero)]
        else:
            self._zero, self._optimizers = None, live.optimizers_in(optimizer)
            live.refuse_unless_optimizers(stepping := self._optimizers)
        self._has_scaler = (scaler and scaler.is_enabled()) or getattr(self._zero, "dynamic_loss_scale", False)
        config = getattr(live.unwrapped(model), "config", None)
        self._is_paired = getattr(config, "is_encoder_decoder", False)
        # A tagger's labels are classes, of which one has the padding token's number.
        is_over_tokens = batches.vocabulary_of(live.unwrapped(model))
        self._padding_id = getattr(config, "pad_token_id", None) if is_over_tokens else None
        self._setup = Setup(model, self._optimizers)
        self._watch = Watch(model, stepping, self._report_alone, is_zero=self._zero is not None)
        self._trends = trends.Trends(model, self._watch, has_state=any(own.state for own in self._optimizers))
        self._checks = self._skipped = self._bad_losses = self._masked = 0
        self._is_checked_early = self._is_broken = False
        if live.is_a(first, "DeepSpeedOptimizerWrapper"):  # Accelerate takes DeepSpeed's step inside `backward`
            self._watch.before_step(own, self._check_early)

    def close(self) -> None:
        """Take the guard's hooks off the model and the optimizer."""
        self._watch.close()
        self._setup.close()

    def check(self, loss: Any = None) -> None:
        """After backward, before the optimizer's step. An error raises the same `TrainingFault` on every rank.

        Without `loss`, that in the model's output is taken, if it has one.
        """
        if self._is_broken:
            return
        watch, is_thorough = self._watch, self._checks % self._every == 0 and not self._is_checked_early
        calls, loss = list(watch.calls), watch.own_loss if loss is None else loss
        watch.calls.clear()
        with torch.no_grad(), ranks.on_device_of(self._model):
            measured = _Measured([], _Tally(broken=True))
            with self._own_failures():
                measured = self._measure(loss, calls, is_thorough=is_thorough)
            every = _Tally(*ranks.add_up(measured.tally, watch.device))
            if every.broken:
                self._give_up()
                return
            found, must_gather = self._judge(measured, every, loss, calls)
            shared = list(replicas.drifted(self._model, self._optimizers, self._zero)) if is_thorough else []
            self._checks, self._is_checked_early = self._checks + (not self._is_checked_early), False
            watch.idle_since = time.perf_counter()
            self._conclude(self._placed(found), shared, must_gather=must_gather or bool(self._raise_on))

    @contextmanager
    def _own_failures(self) -> Iterator[None]:
        """Note an error in work that needs no other rank. The ranks learn of it in their next all-reduce."""
        try:
            yield
        except Exception as error:
            self._watch.failures.append(error)

    def _give_up(self) -> None:
        """Stop guarding, on all ranks at once. A model that the guard cannot follow may well be healthy."""
        self._is_broken = True
        self.close()
        for error in self._watch.failures[:1]:
            message = f"The guard has failed, and training goes on without it. {type(error).__name__}: {error}"
            self._report_alone([catalogue.UNCHECKED(message, severity="warning")])

    def _check_early(self) -> None:
        """While the gradients exist, and the weights are still those of the forward pass."""
        self._is_checked_early = False
        self.check()
        self._is_checked_early = True

    def _measure(self, loss: Any, calls: list[nan_localization.Call], *, is_thorough: bool) -> _Measured:
        """Look at this rank's part of the step, without communication."""
        found = list(self._setup.findings()) if is_thorough else []
        found += self._setup.newly_idle()
        value = 0.0 if loss is None else float(live.local(torch.as_tensor(loss)).float().mean())
        norm = gradients.norm_of(gradients.local_gradients(list(self._model.parameters()), self._zero))
        labels = None
        if calls:
            inputs = calls[-1].inputs()
            labels = batches.count_labels(inputs, shares_mask=not self._is_paired, padding_id=self._padding_id)
        found += batches.padding_findings(labels)
        # Outputs that are not finite would spoil the gradients too.
        is_empty_mean = math.isnan(value) and math.isfinite(norm) and nan_localization.is_cross_entropy(loss)
        has_no_labels = labels is not None and not labels.counted and (value == 0 or math.isnan(value))
        tally = _Tally(
            faulty=bool(only_errors(self._wanted(found))),
            masked=is_empty_mean or has_no_labels,
            bad_loss=not math.isfinite(value) and not (is_empty_mean or has_no_labels),
            bad_gradient=not math.isfinite(norm),
            no_loss=loss is None,
            new_step=self._watch.began_step,
            fp16=bool(self._has_scaler or self._watch.is_fp16),
            broken=bool(self._watch.failures),
        )
        return _Measured(found, tally, value, norm)

    def _count(self, every: _Tally) -> None:
        """Keep count of what has happened several times in a row."""
        self._watch.began_step = False
        if self._is_checked_early:
            return
        self._skipped = self._skipped + bool(every.new_step) if every.bad_gradient else 0
        self._bad_losses = self._bad_losses + 1 if every.bad_loss else 0
        self._masked = self._masked + 1 if every.masked == ranks.world_size() else 0

    def _judge(
        self, measured: _Measured, every: _Tally, loss: Any, calls: list[nan_localization.Call]
    ) -> tuple[list[Finding], bool]:
        """Return this rank's findings, and whether any rank may have an error."""
        self._count(every)
        found, own = list(measured.findings), measured.tally
        is_skipped = every.fp16 and self._skipped <= MOST_SKIPPED
        is_loss_skipped = self._has_scaler and every.bad_gradient and self._bad_losses < MOST_BAD_LOSSES
        most_masked = MOST_MASKED_AT_FIRST if self._masked > self._checks else MOST_MASKED
        is_always_masked = self._masked >= most_masked
        if own.masked and is_always_masked:
            found.append(numerics.LABELS_ALL_MASKED(f"Every label is masked in {self._masked} batches in a row."))
        elif own.masked:
            found.append(numerics.LABELS_ALL_MASKED("Every label of the batch is masked.", severity="warning"))
        if own.bad_loss and is_loss_skipped:
            message = "The loss is not finite, so the scaler will skip this step."
            found.append(rules.NON_FINITE_OUTPUT(message, severity="warning"))
        must_search = (every.bad_loss and not is_loss_skipped) or (every.bad_gradient and not is_skipped)
        if must_search:
            found += self._of_values(calls, own, every)
        elif not (every.bad_gradient or own.masked or self._is_checked_early):
            with self._own_failures():
                found += self._trends.findings(loss, measured.loss, measured.norm, calls[-1] if calls else None)
        return found, bool(every.faulty or is_always_masked or must_search)

    def _of_values(self, calls: list[nan_localization.Call], own: _Tally, every: _Tally) -> list[Finding]:
        """Every rank calls it. Those whose own values are not finite say where that began."""
        if every.fp16 and self._skipped > MOST_SKIPPED and not every.bad_loss:
            return [numerics.FP16_OVERFLOW_PERSISTENT(f"The gradients have overflowed {self._skipped} times running.")]
        call, seen = nan_localization.search(self._model, calls)
        if every.bad_loss:
            return [nan_localization.of_loss(self._model, call, seen)] if own.bad_loss else []
        has_bad_output = bool(seen and seen.first_bad)
        if every.no_loss and any(ranks.gather(has_bad_output)):  # the loss would have shown it
            return [nan_localization.of_loss(self._model, call, seen)] if has_bad_output else []
        gradient_of = gradients.whole_gradient if self._zero is not None else lambda parameter: parameter.grad
        found = list(nan_localization.of_gradient(self._model, gradient_of, seen))
        if own.bad_gradient and not found:
            message = "The norm of this rank's gradients is too large for a float, although each of them is finite."
            return [numerics.LOSS_DIVERGENCE(message, severity="warning")]
        return [of_input] if found and (of_input := nan_localization.of_inputs(call)) else found

    def _wanted(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return the findings that are not ignored, with those that the script wants raised as errors."""
        return [
            replace(finding, severity="error") if finding.id in self._raise_on else finding
            for finding in findings
            if finding.id not in self._ignore
        ]

    def _placed(self, findings: Iterable[Finding], *, on_rank: bool = True) -> list[Finding]:
        where = f"Step {self._watch.step:,}" + f", rank {ranks.current_rank()}" * (on_rank and ranks.world_size() > 1)
        return [
            replace(found, message=f"{where}: {found.message}", rank=ranks.current_rank() if on_rank else found.rank)
            for found in self._wanted(findings)
        ]

    def _warn(self, findings: list[Finding], *, is_logged: bool = True) -> None:
        """Keep and log the first warning of each kind."""
        for finding in findings:
            if finding.severity != "error" and all(finding.id != known.id for known in self.findings):
                self.findings.append(finding)
                if is_logged:
                    fault.log([finding])

    def _conclude(self, own: list[Finding], shared: list[Finding], *, must_gather: bool) -> None:
        shared = self._placed(shared, on_rank=False)
        self._warn(own)
        self._warn(shared, is_logged=ranks.current_rank() == 0)
        errors = [error for theirs in ranks.gather(only_errors(own)) for error in theirs] if must_gather else []
        # What every rank has found is said once.
        errors = list({(error.id, error.tensors): error for error in reversed(errors)}.values())[::-1]
        errors += only_errors(shared)
        self.findings += errors
        if errors:
            raise TrainingFault(errors)

    def _report_alone(self, findings: Iterable[Finding]) -> None:
        """Warn or raise in the forward pass, which would crash next. The other ranks cannot be told from there."""
        placed = self._placed(findings)
        self._warn(placed)
        if errors := only_errors(placed):
            self.findings += errors
            raise TrainingFault(errors)
