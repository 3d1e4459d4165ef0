"""Find out how an optimizer counts its steps: in a number or a tensor, for each parameter or for the group."""

import copy
import inspect
from typing import Any, NamedTuple

import torch

from shardmend.training import live, random_state

SET_BY_SCHEDULERS = frozenset({"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"})


class StepCounts(NamedTuple):
    """An example of each count, or None where the optimizer keeps none."""

    of_parameter: Any
    of_group: Any


def step_counts(optimizer: Any, group: dict[str, Any]) -> StepCounts | None:
    """Return the counts that the optimizer keeps for a group, or None if it does not show them.

    A new optimizer has no state yet. Then a second one of its class takes a step on a tiny parameter.
    """
    for parameter in group["params"]:
        if state := optimizer.state.get(parameter):
            return StepCounts(state.get("step"), group.get("step"))
    random = random_state.capture()
    try:
        return _after_trial_step(_optimizer_that_steps(optimizer, group), group)
    except Exception:  # a class may need arguments that it does not keep, a closure, or sparse gradients
        return None
    finally:
        random_state.restore(random)


def _optimizer_that_steps(optimizer: Any, group: dict[str, Any]) -> Any:
    """Return the inner optimizer that the group is handed to, as DeepSpeed's Muon does, or else the optimizer."""
    for inner in vars(optimizer).values():
        if isinstance(inner, torch.optim.Optimizer) and any(own is group for own in inner.param_groups):
            return inner
    return optimizer


def _after_trial_step(optimizer: Any, group: dict[str, Any]) -> StepCounts:
    like = live.local(group["params"][0])
    parameter = torch.nn.Parameter(torch.ones((2,) * like.ndim, dtype=like.dtype, device=like.device))
    parameter.grad = torch.ones_like(parameter)
    accepted = inspect.signature(type(optimizer)).parameters
    options = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    settings = {key: value for key, value in group.items() if key not in {"params", "param_names", *SET_BY_SCHEDULERS}}
    trial = type(optimizer)([copy.deepcopy(settings) | {"params": [parameter]}], **copy.deepcopy(options))
    trial.step()
    return StepCounts(trial.state[parameter].get("step"), trial.param_groups[0].get("step"))


def counted_like(example: Any, steps: float) -> Any:
    """Return a count of steps in the type of an example, and on its device."""
    return torch.full_like(example, steps) if isinstance(example, torch.Tensor) else type(example)(steps)
