"""Checks that gradients reach the parameters, and that the optimizer holds them."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from shardmend.findings.causes import numerics, resuming
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.training import live

MAX_IDLE_CHECKS = 3
"""After this many checks in a row without a gradient, a parameter that had one at first is reported."""
_ROUTERS = ("gate", "router", "gating")


def _routed(model: Any) -> set[int]:
    """Return the ids of the experts' parameters, which may get no tokens. They are found by name, or beside a
    router.
    """
    experts = [parameter for name, parameter in live.parameters_of(model).items() if "expert" in name]
    for module in model.modules():
        children = dict(module.named_children())
        if any(name.lower().startswith(_ROUTERS) for name in children):
            lists = (child for child in children.values() if isinstance(child, (nn.ModuleList, nn.ModuleDict)))
            experts += [parameter for child in lists for parameter in child.parameters()]
    return set(map(id, experts))


class GradientFlow:
    """Tracks which parameters get gradients. `optimizers` is empty under DeepSpeed, which optimizes flat copies."""

    def __init__(self, model: Any, optimizers: list[Any]) -> None:
        self._model, self._optimizers = model, optimizers
        self._is_first = True
        self._is_sharded = bool(live.fsdp2_units(model))
        self._expected: dict[str, Any] = {}
        self._idle: dict[str, int] = {}
        # DeepSpeed, and optimizers that step inside the backward pass, take each gradient away once it has arrived.
        self._reached: set[int] = set()
        watched = [] if self._is_sharded else [p for p in self._trained().values() if p.is_leaf]
        self._handles = [p.register_post_accumulate_grad_hook(lambda p: self._reached.add(id(p))) for p in watched]

    def close(self) -> None:
        """Remove the hooks."""
        while self._handles:
            self._handles.pop().remove()

    def _trained(self) -> dict[str, Any]:
        return {
            name: parameter for name, parameter in live.parameters_of(self._model).items() if parameter.requires_grad
        }

    def findings(self) -> Iterator[Finding]:
        """Run the full check, after a backward pass."""
        routed, is_exempt = _routed(self._model), self._drops_layers() or live.has_fsdp1(self._model)
        every = {} if is_exempt else live.parameters_of(self._model)
        self._expected = {name: parameter for name, parameter in every.items() if id(parameter) not in routed}
        if self._optimizers and (finding := live.find_stale_parameters(self._model, self._optimizers)):
            yield finding
        elif self._is_first and not live.has_fsdp1(self._model):
            yield from self._without_gradient()
            if self._optimizers:
                yield from self._left_out()
        if self._is_first and self._optimizers:
            # A gradient that is still there shows in later checks too, so the hook's record is dropped.
            self._reached -= {id(parameter) for parameter in self._trained().values() if parameter.grad is not None}
        self._is_first = False
        self.close()

    def _without_gradient(self) -> Iterator[Finding]:
        """Report parameters without a gradient. It is a warning unless all lack one, as a batch may not use them."""
        idle = self._idle_now()
        if not idle:
            return
        if len(idle) == len(self._trained()):
            yield numerics.NO_GRAD_PATH("No gradient reaches any trainable parameter.", tensors=idle)
        else:
            message = f"No gradient reaches the trainable {format_names(idle)}."
            fix = "That is expected if this batch does not use them. Otherwise, look for a detached tensor."
            yield numerics.NO_GRAD_PATH(message, fix=fix, tensors=idle, severity="warning")

    def newly_idle(self) -> Iterator[Finding]:
        """Warn of parameters that have stopped getting gradients. Call it after each backward pass."""
        if self._optimizers and (idle := self._idle_now()) is not None:
            self._idle = {name: self._idle.get(name, 0) + 1 for name in idle}
            if names := [name for name, checks in self._idle.items() if checks == MAX_IDLE_CHECKS]:
                message = f"No gradient has reached the trainable {format_names(names)} in {MAX_IDLE_CHECKS} checks."
                yield numerics.NO_GRAD_PATH(message, tensors=names, severity="warning")

    def _idle_now(self) -> list[str] | None:
        """Return the parameters without a gradient, or None while FSDP accumulates without reducing."""
        trained = {name: parameter for name, parameter in self._expected.items() if parameter.requires_grad}
        idle = [
            name for name, parameter in trained.items() if parameter.grad is None and id(parameter) not in self._reached
        ]
        return None if self._is_sharded and len(idle) == len(trained) else idle

    def _drops_layers(self) -> bool:
        configs = (getattr(getattr(module, "config", None), "__dict__", {}) for module in self._model.modules())
        return any(value for config in configs for key, value in config.items() if "layerdrop" in key)

    def _left_out(self) -> Iterator[Finding]:
        """Report trainable parameters outside the optimizer. It is a warning, since a second one may hold them."""
        optimized = set(map(id, live.optimized_parameters(*self._optimizers)))
        if names := [name for name, p in self._trained().items() if id(p) not in optimized and p.grad is not None]:
            message = f"The optimizer does not hold the trainable {format_names(names)}, so it will never change them."
            fix = "Build the optimizer once the model is complete, or freeze them."
            yield resuming.OPTIMIZER_STATE_MISMATCH(message, fix=fix, tensors=names, severity="warning")
