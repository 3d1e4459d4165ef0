"""Implements two checks for the start of a job: whether the machine is ready, and whether the model can learn."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata, util
from typing import Any

import torch

from shardmend.findings import training as rules
from shardmend.findings.causes import distributed, environment
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.preflight.environment.facts import ABSENT, Software
from shardmend.preflight.environment.software import add_toolchain, check_software
from shardmend.training import fault, live, random_state
from shardmend.training.fault import TrainingFault

LEARNT_BELOW = 0.1
"""The model has learnt a batch once its loss is below this fraction of the first loss."""


def preflight() -> None:
    """Raise `TrainingFault` unless this process has a working GPU, and DeepSpeed, if installed, can build kernels."""
    findings = list(_gpu_findings()) or list(_toolkit_findings())
    fault.log(finding for finding in findings if finding.severity == "warning")
    if errors := only_errors(findings):
        raise TrainingFault(errors)


def _gpu_findings() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = f"CUDA_VISIBLE_DEVICES is {hidden!r}" if hidden is not None else "the driver reports none, or is too old"
        if not torch.version.cuda and not torch.version.hip:
            why = "it is a CPU-only build"
        yield environment.NO_GPU(
            f"torch {torch.__version__} sees no GPU: {why}.", fix="For details, run: shardmend env"
        )
        return
    rank, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if rank >= count:
        yield distributed.GPU_COUNT_MISMATCH(f"This is local rank {rank}, and the machine shows {count} GPUs.")
        return
    try:
        square = torch.ones(8, 8, device=f"cuda:{rank}")
        (square @ square).sum().item()
    except RuntimeError as error:
        rule = environment.GPU_ARCH_UNSUPPORTED if "no kernel image" in str(error) else environment.NO_GPU
        yield rule(f"A matrix product failed on GPU {rank}: {str(error).splitlines()[0]}")


def _toolkit_findings() -> Iterator[Finding]:
    if util.find_spec("deepspeed"):
        packages = {"torch": str(torch.__version__), "deepspeed": metadata.version("deepspeed")}
        software = Software(sys.version.split()[0], packages)
        software.torch_cuda = torch.version.cuda or ABSENT
        add_toolchain(software, sys.executable, os.environ, "/")
        yield from check_software(software, skips_cuda_check=os.environ.get("DS_SKIP_CUDA_CHECK") == "1")


@dataclass(frozen=True)
class OverfitResult:
    """The result of `can_overfit`. It is truthy if the model learnt the batch."""

    losses: tuple[float, ...]
    findings: tuple[Finding, ...]

    def __bool__(self) -> bool:
        return not self.findings


def can_overfit(
    model: Any, batch: Any, loss_of: Callable[[Any, Any], Any] | None = None, *, steps: int = 200, lr: float = 1e-3
) -> OverfitResult:
    """Train on one batch with Adam until its loss has fallen to a tenth, then put everything back as it was.

    `loss_of(model, batch)` gives the loss. By default that is `model(**batch).loss`. Call it before wrapping.
    """
    if (
        live.unwrapped(model) is not model
        or live.has_deepspeed(model, None)
        or live.has_fsdp1(model)
        or _is_sharded(model)
    ):
        raise ShardmendError("can_overfit takes the model before it is wrapped or sharded.")
    if steps < 2:
        raise ShardmendError("steps has to be at least 2.")
    trained, losses = [parameter for parameter in model.parameters() if parameter.requires_grad], list[float]()
    if not trained:
        return OverfitResult((), (rules.CANNOT_OVERFIT("The model has no trainable parameter."),))
    with ExitStack() as undo, torch.enable_grad():
        _restore_on_exit(undo, model, trained)
        optimizer = torch.optim.Adam(trained, lr)
        model.train()
        for step in range(steps):
            if step == (steps + 1) // 2:  # a small model needs a learning rate at which a large one diverges
                optimizer.param_groups[0]["lr"] = 10 * lr
            optimizer.zero_grad()
            loss = loss_of(model, batch) if loss_of else _model_loss(model, batch)
            losses.append(loss.item())
            if not math.isfinite(losses[-1]) or not loss.requires_grad or losses[-1] < LEARNT_BELOW * losses[0]:
                break
            loss.backward()
            optimizer.step()
    if losses and 0 <= losses[-1] < LEARNT_BELOW * losses[0]:
        return OverfitResult(tuple(losses), ())
    message = f"In {len(losses)} steps on one batch, the loss went from {losses[0]:.3g} to {losses[-1]:.3g}."
    return OverfitResult(tuple(losses), (rules.CANNOT_OVERFIT(message),))


def _is_sharded(model: Any) -> bool:
    return any(live.local(parameter) is not parameter for parameter in model.parameters())


def _model_loss(model: Any, batch: Any) -> Any:
    output = model(**batch) if isinstance(batch, Mapping) else None
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ShardmendError("model(**batch) gives no loss.", "Pass loss_of=lambda model, batch: ...")
    return loss


def _restore_on_exit(undo: ExitStack, model: Any, trained: list[Any]) -> None:
    """Register callbacks that restore the model's state, from copies in host memory."""
    undo.callback(random_state.restore, random_state.capture())
    for module in model.modules():
        undo.callback(setattr, module, "training", module.training)
        for name, buffer in module.named_buffers(recurse=False):  # a module may replace its buffer
            undo.callback(setattr, module, name, buffer)
    for parameter in trained:
        undo.callback(setattr, parameter, "grad", parameter.grad)
    for tensor in [*trained, *model.buffers()]:
        undo.callback(tensor.data.copy_, tensor.detach().to("cpu", copy=True))
