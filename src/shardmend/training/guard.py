"""Implements `Guard`, which catches a fault in the step in which it happens."""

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
from shardmend.training.gradient_flow import GradientFlow
from shardmend.training.hooks import ModelHooks

MAX_SKIPPED_STEPS = 100
"""How many steps in a row may overflow. A scaler has tried every loss scale long before that."""
MAX_BAD_LOSSES = 10
"""How many steps in a row a scaler may skip because the loss is not finite, which no loss scale can fix."""
MAX_MASKED_AT_START, MAX_MASKED = 10, 100
"""How many checks in a row may have no label on any rank, at the start and later. One such batch is harmless."""


class _StepFlags(NamedTuple):
    """The flags of one step on this rank. After an all-reduce, each is the number of ranks that set it."""

    faulty: int = 0
    masked: int = 0
    bad_loss: int = 0
    """The loss is not finite, other than the NaN that a mean over no labels gives."""
    bad_gradient: int = 0
    no_loss: int = 0
    new_step: int = 0
    fp16: int = 0
    broken: int = 0
    """The guard itself has failed."""


class _Measurement(NamedTuple):
    """What one rank has measured in a step."""

    findings: list[Finding]
    flags: _StepFlags
    loss: float = 0.0
    norm: float = 0.0


def known_ids(ids: Collection[str]) -> frozenset[str]:
    """Return the ids of findings that a script has named, and refuse unknown ones."""
    named = [ids] if isinstance(ids, str) else ids
    if unknown := [name for name in named if name not in all_rules()]:
        raise ShardmendError(f"No finding has the id {format_names(unknown)}.")
    return frozenset(named)


class Guard:
    """Watches a training loop, and raises for a definite fault. What may be intended is logged as a warning.

    Every rank creates one after wrapping the model, and calls `check` after each backward pass. `optimizer` may be a
    list. The replicas are compared once in `every` checks. Pass the `GradScaler` as `scaler` if only inner layers
    use fp16. `ignore` lists the ids of findings to drop, and `raise_on` those of warnings that should stop the run.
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
        first = next(iter(live.as_list(optimizer)), None)
        inner, scaler = live.unwrapped_optimizer(first), scaler or getattr(first, "scaler", None)
        if live.has_deepspeed(model, inner):
            self._zero, self._optimizers = getattr(model, "optimizer", inner), []
            stepping = [getattr(self._zero, "optimizer", self._zero)]
        else:
            self._zero, self._optimizers = None, live.optimizers_in(optimizer)
            stepping = self._optimizers
            live.refuse_unless_optimizers(stepping)
        self._has_scaler = (scaler and scaler.is_enabled()) or getattr(self._zero, "dynamic_loss_scale", False)
        config = getattr(live.unwrapped(model), "config", None)
        self._is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
        # A tagger's labels are classes, of which one has the padding token's number.
        is_over_tokens = batches.vocabulary_of(live.unwrapped(model))
        self._padding_id = getattr(config, "pad_token_id", None) if is_over_tokens else None
        self._gradient_flow = GradientFlow(model, self._optimizers)
        self._hooks = ModelHooks(model, stepping, self._report_locally, is_zero=self._zero is not None)
        self._trends = trends.Trends(model, self._hooks, has_state=any(inner.state for inner in self._optimizers))
        self._checks = self._skipped = self._bad_losses = self._masked = 0
        self._is_checked_early = self._is_broken = False
        if live.is_a(first, "DeepSpeedOptimizerWrapper"):  # Accelerate takes DeepSpeed's step inside `backward`
            self._hooks.before_step(inner, self._check_early)

    def close(self) -> None:
        """Take the guard's hooks off the model and the optimizer."""
        self._hooks.close()
        self._gradient_flow.close()

    def check(self, loss: Any = None) -> None:
        """Check the step, after backward and before the optimizer's step. Errors raise `TrainingFault` on all ranks.

        Without `loss`, the one in the model's output is used, if there is one.
        """
        if self._is_broken:
            return
        hooks = self._hooks
        is_thorough = self._checks % self._every == 0 and not self._is_checked_early
        if loss is None:
            loss = hooks.model_loss
        calls = list(hooks.calls)
        hooks.calls.clear()
        with torch.no_grad(), ranks.on_device_of(self._model):
            measured = _Measurement([], _StepFlags(broken=True))
            with self._own_failures():
                measured = self._measure(loss, calls, is_thorough=is_thorough)
            totals = _StepFlags(*ranks.count_ranks(measured.flags, hooks.device))
            if totals.broken:
                self._disable()
                return
            findings, must_gather = self._evaluate(measured, totals, loss, calls)
            shared: list[Finding] = []
            if is_thorough:
                shared += replicas.find_diverged_replicas(self._model, self._optimizers, self._zero)
            if not self._is_checked_early:
                self._checks += 1
            self._is_checked_early = False
            hooks.idle_since = time.perf_counter()
            self._publish(self._with_position(findings), shared, must_gather=must_gather or bool(self._raise_on))

    @contextmanager
    def _own_failures(self) -> Iterator[None]:
        """Note an error in work that needs no other rank. The ranks learn of it in their next all-reduce."""
        try:
            yield
        except Exception as error:
            self._hooks.failures.append(error)

    def _disable(self) -> None:
        """Stop guarding, on all ranks at once. A model that the guard cannot follow may well be healthy."""
        self._is_broken = True
        self.close()
        if self._hooks.failures:
            error = self._hooks.failures[0]
            message = f"The guard has failed, and training goes on without it. {type(error).__name__}: {error}"
            self._report_locally([catalogue.UNCHECKED(message, severity="warning")])

    def _check_early(self) -> None:
        """Check before DeepSpeed's step, while the gradients exist and the weights are unchanged."""
        self._is_checked_early = False
        self.check()
        self._is_checked_early = True

    def _measure(self, loss: Any, calls: list[nan_localization.ForwardCall], *, is_thorough: bool) -> _Measurement:
        """Look at this rank's part of the step, without communication."""
        findings = list(self._gradient_flow.findings()) if is_thorough else []
        findings += self._gradient_flow.newly_idle()
        value = 0.0 if loss is None else float(live.local(torch.as_tensor(loss)).float().mean())
        norm = gradients.norm_of(gradients.local_gradients(list(self._model.parameters()), self._zero))
        labels = None
        if calls:
            inputs = calls[-1].inputs()
            labels = batches.count_labels(
                inputs, labels_match_mask=not self._is_encoder_decoder, padding_id=self._padding_id
            )
        findings += batches.padding_findings(labels)
        # Outputs that are not finite would make the gradients so too.
        is_empty_mean = math.isnan(value) and math.isfinite(norm) and nan_localization.is_cross_entropy(loss)
        has_no_labels = labels is not None and not labels.counted and (value == 0 or math.isnan(value))
        flags = _StepFlags(
            faulty=bool(only_errors(self._filtered(findings))),
            masked=is_empty_mean or has_no_labels,
            bad_loss=not math.isfinite(value) and not (is_empty_mean or has_no_labels),
            bad_gradient=not math.isfinite(norm),
            no_loss=loss is None,
            new_step=self._hooks.began_step,
            fp16=bool(self._has_scaler or self._hooks.is_fp16),
            broken=bool(self._hooks.failures),
        )
        return _Measurement(findings, flags, value, norm)

    def _count(self, totals: _StepFlags) -> None:
        """Keep count of what has happened several times in a row."""
        self._hooks.began_step = False
        if self._is_checked_early:
            return
        self._skipped = self._skipped + bool(totals.new_step) if totals.bad_gradient else 0
        self._bad_losses = self._bad_losses + 1 if totals.bad_loss else 0
        self._masked = self._masked + 1 if totals.masked == ranks.world_size() else 0

    def _evaluate(
        self, measured: _Measurement, totals: _StepFlags, loss: Any, calls: list[nan_localization.ForwardCall]
    ) -> tuple[list[Finding], bool]:
        """Return this rank's findings, and whether any rank may have an error."""
        self._count(totals)
        findings, local = list(measured.findings), measured.flags
        is_skipped = totals.fp16 and self._skipped <= MAX_SKIPPED_STEPS
        is_loss_skipped = self._has_scaler and totals.bad_gradient and self._bad_losses < MAX_BAD_LOSSES
        max_masked = MAX_MASKED_AT_START if self._masked > self._checks else MAX_MASKED
        is_always_masked = self._masked >= max_masked
        if local.masked and is_always_masked:
            findings.append(numerics.LABELS_ALL_MASKED(f"Every label is masked in {self._masked} batches in a row."))
        elif local.masked:
            findings.append(numerics.LABELS_ALL_MASKED("Every label of the batch is masked.", severity="warning"))
        if local.bad_loss and is_loss_skipped:
            message = "The loss is not finite, so the scaler will skip this step."
            findings.append(rules.NON_FINITE_OUTPUT(message, severity="warning"))
        must_search = (totals.bad_loss and not is_loss_skipped) or (totals.bad_gradient and not is_skipped)
        if must_search:
            findings += self._locate_non_finite(calls, local, totals)
        elif not (totals.bad_gradient or local.masked or self._is_checked_early):
            with self._own_failures():
                findings += self._trends.findings(loss, measured.loss, measured.norm, calls[-1] if calls else None)
        return findings, bool(totals.faulty or is_always_masked or must_search)

    def _locate_non_finite(
        self, calls: list[nan_localization.ForwardCall], local: _StepFlags, totals: _StepFlags
    ) -> list[Finding]:
        """Locate the first value that is not finite, on the ranks that have one. Every rank calls it."""
        if totals.fp16 and self._skipped > MAX_SKIPPED_STEPS and not totals.bad_loss:
            return [numerics.FP16_OVERFLOW_PERSISTENT(f"The gradients overflowed in {self._skipped} steps in a row.")]
        call, replayed = nan_localization.search(self._model, calls)
        if totals.bad_loss:
            return [nan_localization.explain_loss(self._model, call, replayed)] if local.bad_loss else []
        has_bad_output = bool(replayed and replayed.first_bad)
        if totals.no_loss and any(ranks.gather(has_bad_output)):  # the loss would have shown it
            return [nan_localization.explain_loss(self._model, call, replayed)] if has_bad_output else []
        gradient_of = gradients.whole_gradient if self._zero is not None else lambda parameter: parameter.grad
        findings = list(nan_localization.explain_gradients(self._model, gradient_of, replayed))
        if local.bad_gradient and not findings:
            message = "The norm of this rank's gradients overflows a float, although every gradient is finite."
            return [numerics.LOSS_DIVERGENCE(message, severity="warning")]
        if findings and (bad_input := nan_localization.explain_inputs(call)):
            return [bad_input]
        return findings

    def _filtered(self, findings: Iterable[Finding]) -> list[Finding]:
        """Drop the findings in `ignore`, and turn those in `raise_on` into errors."""
        return [
            replace(finding, severity="error") if finding.id in self._raise_on else finding
            for finding in findings
            if finding.id not in self._ignore
        ]

    def _with_position(self, findings: Iterable[Finding], *, on_rank: bool = True) -> list[Finding]:
        where = f"Step {self._hooks.step:,}"
        if on_rank and ranks.world_size() > 1:
            where += f", rank {ranks.current_rank()}"
        located = [replace(finding, message=f"{where}: {finding.message}") for finding in self._filtered(findings)]
        return [replace(finding, rank=ranks.current_rank()) for finding in located] if on_rank else located

    def _warn(self, findings: list[Finding], *, is_logged: bool = True) -> None:
        """Keep and log the first warning of each kind."""
        for finding in findings:
            if finding.severity != "error" and all(finding.id != known.id for known in self.findings):
                self.findings.append(finding)
                if is_logged:
                    fault.log([finding])

    def _publish(self, local: list[Finding], shared: list[Finding], *, must_gather: bool) -> None:
        shared = self._with_position(shared, on_rank=False)
        self._warn(local)
        self._warn(shared, is_logged=ranks.current_rank() == 0)
        errors = (
            [error for rank_errors in ranks.gather(only_errors(local)) for error in rank_errors] if must_gather else []
        )
        # An error that several ranks have found is reported once.
        errors = list({(error.id, error.tensors): error for error in reversed(errors)}.values())[::-1]
        errors += only_errors(shared)
        self.findings += errors
        if errors:
            raise TrainingFault(errors)

    def _report_locally(self, findings: Iterable[Finding]) -> None:
        """Warn or raise on this rank alone, in a forward pass that is about to crash and cannot communicate."""
        placed = self._with_position(findings)
        self._warn(placed)
        if errors := only_errors(placed):
            self.findings += errors
            raise TrainingFault(errors)
