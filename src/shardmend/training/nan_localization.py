"""Finds the first module or gradient whose values are not finite.

Testing every module's output in every step would be too slow. So once the loss or a gradient shows that something is
wrong, the forward passes are run again, with the same inputs and random state.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch

from shardmend.findings import training as rules
from shardmend.findings.causes import numerics
from shardmend.findings.finding import Finding
from shardmend.training import live, ranks

_SCALING = ("Div", "Mul", "Mean", "Sum", "ToCopy", "View")


class ForwardCall(NamedTuple):
    """The inputs and settings with which one forward pass started."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: Any
    autocast: Any
    """The type that autocast computed in, or None."""
    random: list[Any]
    names: Sequence[str]
    """The names of the positional arguments whose meaning is known, and an empty string for each other one."""

    @staticmethod
    def now(args: tuple[Any, ...], kwargs: dict[str, Any], device: Any, names: Sequence[str]) -> "ForwardCall":
        """Record a forward pass that is starting."""
        return ForwardCall(args, dict(kwargs), device, autocast_on(device), _random(device), names)

    def inputs(self) -> dict[str, Any]:
        """Return the input tensors by name."""
        names = (name or f"argument {at}" for at, name in enumerate(chain(self.names, repeat(""))))
        tensors: dict[str, Any] = {}
        for name, tensor in live.tensors_in(dict(zip(names, self.args, strict=False)) | self.kwargs):
            tensors[f"{name}, tensor {len(tensors)}" if name in tensors else name] = tensor
        return tensors


def autocast_on(device: Any) -> Any:
    """Return the type that autocast computes in on a device, or None if it is off."""
    is_on = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def _random(device: Any) -> list[Any]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _set_random(device: Any, states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.cuda.set_rng_state(state, device)


def _is_bad(tensor: Any, *, may_be_mask: bool) -> bool:
    if not tensor.is_floating_point() or tensor.is_sparse:
        return False
    return bool((tensor.isnan() | tensor.isposinf()).any() if may_be_mask else not tensor.isfinite().all())


class Replay(NamedTuple):
    """The result of repeating a forward pass."""

    order: list[str]
    """The names of the modules, in the order in which they returned."""
    first_bad: str | None


def replay(model: Any, call: ForwardCall) -> Replay | None:
    """Repeat a forward pass, or return None if that fails. Every rank calls it.

    The buffers and the random state are restored afterwards.
    """
    order: list[str] = []
    bad: list[str] = []

    def note(name: str, module: Any, _: object, output: object) -> None:
        order.append(name)
        may_be_mask = next(module.parameters(recurse=False), None) is None
        if not bad and any(_is_bad(tensor, may_be_mask=may_be_mask) for _, tensor in live.tensors_in(output)):
            bad.append(name)

    with ExitStack() as undo, torch.no_grad():
        undo.callback(_set_random, call.device, _random(call.device))
        # A pass without gradients leaves FSDP2's weights gathered, and makes DDP skip its next broadcast.
        for unit in live.fsdp2_units(model):
            undo.callback(unit.reshard)
        for module in (module for module in model.modules() if live.is_a(module, "DistributedDataParallel")):
            undo.callback(setattr, module, "require_forward_param_sync", module.require_forward_param_sync)
        for buffer in model.buffers():
            undo.callback(buffer.data.copy_, buffer.detach().clone())
        for name, module in live.modules_of(model).items():
            undo.callback(module.register_forward_hook(partial(note, name)).remove)
        if call.autocast:
            undo.enter_context(torch.autocast(call.device.type, call.autocast))
        if hasattr(torch.compiler, "set_stance"):  # a compiled graph would not call the hooks
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        _set_random(call.device, call.random)
        try:
            model(*call.args, **call.kwargs)
        except Exception:  # the first pass may have consumed its inputs, and the fault still has to be reported
            return None
    return Replay(order, next(iter(bad), None))


def search(model: Any, calls: Sequence[ForwardCall]) -> tuple[ForwardCall | None, Replay | None]:
    """Return the first of a step's forward passes that went wrong, or else its last one. Every rank calls it."""
    shared = min(ranks.gather(len(calls)))
    passes = [(call, replay(model, call)) for call in calls[len(calls) - shared :]]
    wrong = ((call, replayed) for call, replayed in passes if replayed and replayed.first_bad)
    return next(wrong, passes[-1] if passes else (None, None))


def is_cross_entropy(loss: Any) -> bool:
    """Return whether the loss is a cross-entropy, possibly scaled, according to its autograd graph."""
    node = getattr(loss, "grad_fn", None)
    while node is not None and node.name().startswith(_SCALING):
        inputs = [child for child, _ in node.next_functions if child is not None]
        node = inputs[0] if len(inputs) == 1 else None
    return node is not None and "NllLoss" in node.name()


def explain_inputs(call: ForwardCall | None) -> Finding | None:
    """Return a finding for the first input that is not finite, if there is one."""
    if call is None:
        return None
    for name, tensor in call.inputs().items():
        if _is_bad(tensor, may_be_mask="mask" in name or "bias" in name):
            return numerics.NAN_IN_DATA(f"The input {name} is not finite.", tensors=[name])
    return None


def explain_loss(model: Any, call: ForwardCall | None, replayed: Replay | None) -> Finding:
    """Return the finding that best explains a loss that is not finite."""
    if finding := explain_inputs(call):
        return finding
    if replayed is None:
        return rules.NON_FINITE_OUTPUT("The loss is not finite, and its cause is not known.")
    if replayed.first_bad is None:
        message = "The loss is not finite, although the model's outputs are. Look at how it is computed from them."
        return rules.NON_FINITE_OUTPUT(message)
    module = live.modules_of(model)[replayed.first_bad]
    message = f"{replayed.first_bad} ({type(module).__name__}) is the first module whose output is not finite."
    if any(_is_bad(live.local(p), may_be_mask=False) for p in module.parameters(recurse=False)):
        message += " Its weights are not finite either."
    return rules.NON_FINITE_OUTPUT(message, tensors=[replayed.first_bad])


def explain_gradients(model: Any, gradient_of: Callable[[Any], Any], replayed: Replay | None) -> Iterator[Finding]:
    """Report the non-finite gradient nearest to the loss. Every rank calls it, since `gradient_of` may gather."""
    trained = {name: parameter for name, parameter in live.parameters_of(model).items() if parameter.requires_grad}
    gradients = ((name, gradient_of(parameter)) for name, parameter in trained.items())
    bad = [
        name
        for name, gradient in gradients
        if gradient is not None and _is_bad(live.local(gradient), may_be_mask=False)
    ]
    places = {name: place for place, name in enumerate(replayed.order if replayed else ())}
    if bad:
        last = max(reversed(bad), key=lambda name: places.get(name.rpartition(".")[0], -1))
        message = f"The gradient of {last} is not finite. Of {len(bad):,} such parameters, it is nearest to the loss."
        if len(bad) == len(trained) > 1:
            message += " All gradients are affected. If they were clipped before this check, clipping spread the NaN."
        yield rules.NON_FINITE_GRADIENT(message, tensors=[last])
