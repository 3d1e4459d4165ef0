"""Inspects a live model and optimizer through their wrappers."""

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from shardmend.findings.causes import resuming
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, Severity
from shardmend.findings.formatting import format_count, format_names
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.tensors.chunks import Box

_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
}
_RECENT_LOSSES = 20


def is_a(value: object, class_name: str) -> bool:
    """Return whether a value is an instance of a class, by name, so that its library need not be imported."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def unwrapped(model: Any) -> Any:
    """Return the model inside any DDP, DeepSpeed or `torch.compile` wrappers."""
    while attribute := next((name for kind, name in _WRAPPERS.items() if is_a(model, kind)), None):
        model = getattr(model, attribute)
    return model


def unwrapped_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside Accelerate's and Lightning's wrappers. DeepSpeed's wrappers are kept."""
    while any(is_a(optimizer, kind) for kind in ("AcceleratedOptimizer", "LightningOptimizer")):
        optimizer = optimizer.optimizer
    return optimizer


def state_holder(optimizer: Any) -> Any:
    """Return the optimizer with this rank's state. `ZeroRedundancyOptimizer` keeps its shard in an inner one."""
    return getattr(optimizer, "optim", optimizer) if is_a(optimizer, "ZeroRedundancyOptimizer") else optimizer


def as_list(value: Any) -> list[Any]:
    """Return the items of an argument that may be None, one object, or a list or tuple of them."""
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def optimizers_in(argument: Any) -> list[Any]:
    """Return the optimizers that a script passed, without their wrappers."""
    return [unwrapped_optimizer(optimizer) for optimizer in as_list(argument)]


def refuse_unless_optimizers(optimizers: list[Any]) -> None:
    """Raise an error unless the list holds one or more optimizers."""
    for optimizer in optimizers or [None]:
        if not hasattr(optimizer, "param_groups"):
            kind = type(optimizer).__name__
            raise ShardmendError(f"Expected a torch optimizer or a list of them, but got {kind}.")


def refuse_shared_parameters(optimizers: list[Any]) -> None:
    """Raise if two optimizers hold one parameter, since state is stored under the parameter's name."""
    parameter_ids = [set(map(id, optimized_parameters(optimizer))) for optimizer in optimizers]
    if sum(map(len, parameter_ids)) > len(set().union(*parameter_ids)):
        raise ShardmendError(
            "Two of the optimizers hold the same parameter.",
            "Pass one of them in `extra` instead.",
        )


def refuse_hidden_state(optimizer: Any) -> None:
    """Raise an error if an optimizer has state outside `state` and `param_groups`, which would be lost."""
    holder = state_holder(optimizer)
    attributes = [value if isinstance(value, (list, tuple)) else [value] for value in vars(holder).values()]
    inner = [value for values in attributes for value in values if isinstance(value, torch.optim.Optimizer)]
    has_own_form = type(holder).state_dict is not torch.optim.Optimizer.state_dict
    if any(other.state is not holder.state for other in inner) or (
        has_own_form and holder.state_dict().keys() - {"state", "param_groups"}
    ):
        raise ShardmendError(
            f"{type(holder).__name__} keeps state outside its `state` and `param_groups`.",
            "Save and load it through its own state_dict.",
        )


def _bare(named: dict[str, Any]) -> dict[str, Any]:
    return {bare: named[name] for name, bare in strip_wrapper_prefixes(named).items()}


def state_of(model: Any) -> dict[str, Any]:
    """Return the state dict with the live tensors themselves, and no wrapper prefixes in its names."""
    return _bare(unwrapped(model).state_dict(keep_vars=True))


def module_states(entries: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a state dict that are not tensors, or that come from `get_extra_state`."""
    return {
        name: value
        for name, value in entries.items()
        if not isinstance(value, torch.Tensor) or (name.rpartition(".")[2] == "_extra_state" and not is_dtensor(value))
    }


def parameters_of(model: Any) -> dict[str, Any]:
    """Return the parameters as an optimizer holds them: sharded, even where FSDP2 has left them gathered."""
    inner, sharded = unwrapped(model), {}
    for unit in fsdp2_units(inner):
        state = unit._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for fsdp_param in (fsdp_param for group in groups if group for fsdp_param in group.fsdp_params):
            if hasattr(fsdp_param, "_unsharded_param"):
                sharded[id(fsdp_param._unsharded_param)] = fsdp_param.sharded_param
    return _bare({name: sharded.get(id(parameter), parameter) for name, parameter in inner.named_parameters()})


def fsdp2_units(model: Any) -> list[Any]:
    """Return the modules to which `fully_shard` was applied."""
    return [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]


def modules_of(model: Any) -> dict[str, Any]:
    """Return the modules by name. The model itself is named after its class."""
    inner = unwrapped(model)
    return {
        next(iter(strip_wrapper_prefixes([name]).values())) or type(inner).__name__: m
        for name, m in inner.named_modules()
    }


def has_fsdp1(model: Any) -> bool:
    """Return whether FSDP1 wraps any part of the model."""
    return any(is_a(module, "FullyShardedDataParallel") for module in model.modules())


def rank_local_parameters(model: Any) -> set[str]:
    """Return the names of the parameters that differ between ranks by design."""
    unsynced = getattr(unwrapped(model), "_ddp_params_and_buffers_to_ignore", ())
    return {name for name, parameter in parameters_of(model).items() if name in unsynced or _is_slice(parameter)}


def _is_slice(parameter: Any) -> bool:
    """Return whether this is a ZeRO-3, FSDP1, expert or Megatron-style shard, which does not record its offset."""
    marks = ("ds_id", "_fsdp_flattened", "_is_flat_param", "ds_is_replaced_module")
    is_split = getattr(parameter, "tensor_model_parallel", False) or not getattr(parameter, "allreduce", True)
    return is_split or any(hasattr(parameter, mark) for mark in marks)


def has_deepspeed(model: Any, optimizer: Any) -> bool:
    """Return whether DeepSpeed manages the model or the optimizer."""
    is_from_deepspeed = type(optimizer).__module__.startswith("deepspeed.runtime")
    is_its_optimizer = is_from_deepspeed and not isinstance(optimizer, torch.optim.Optimizer)
    return is_a(model, "DeepSpeedEngine") or is_its_optimizer or any(hasattr(p, "ds_id") for p in model.parameters())


def is_dtensor(value: object) -> bool:
    """Return whether a value is a DTensor."""
    return is_a(value, "DTensor")


def local(tensor: Any) -> Any:
    """Return this rank's shard of a tensor, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor)


def region(tensor: Any) -> Box:
    """Return the offsets and sizes of this rank's shard in the full tensor."""
    if not hasattr(tensor, "_local_tensor"):
        return Box((0,) * tensor.ndim, tuple(tensor.shape))
    if any(placement.is_partial() for placement in tensor.placements):
        raise ShardmendError("The model has a DTensor with a Partial placement. Redistribute it first.")
    if not local(tensor).numel():
        return Box((0,) * tensor.ndim, (0,) * tensor.ndim)
    (chunk,) = tensor.__create_chunk_list__()
    return Box(tuple(map(int, chunk.offsets)), tuple(map(int, chunk.sizes)))


def tensors_in(value: object, name: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Yield the tensors among a module's inputs or outputs, each with its nearest dictionary key."""
    if isinstance(value, torch.Tensor):
        yield name, local(value)
    elif depth and hasattr(value, "items") and hasattr(value, "keys"):
        for key, item in value.items():
            yield from tensors_in(item, str(key), depth - 1)
    elif depth and isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item, name, depth - 1)


def optimized_parameters(*optimizers: Any) -> list[Any]:
    """Return the parameters that the optimizers hold."""
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def find_stale_parameters(model: Any, optimizers: list[Any]) -> Finding | None:
    """Return a finding if an optimizer was built, or loaded, for parameters that have since been replaced.

    It is a warning if the optimizer may be meant to hold other tensors, such as fp32 copies of 16-bit weights.
    """
    parameters, optimized = (
        parameters_of(model),
        {id(parameter): parameter for parameter in optimized_parameters(*optimizers)},
    )
    model_ids = set(map(id, parameters.values()))
    unknown = [parameter for key, parameter in optimized.items() if key not in model_ids]
    left_out = [
        name for name, parameter in parameters.items() if parameter.requires_grad and id(parameter) not in optimized
    ]
    fix = "Wrap, shard and move the model first. Build the optimizer from its parameters after that, and load last."
    if unknown and left_out:
        message = (
            f"The optimizer holds {format_count(len(unknown), 'tensor')} from outside the model, and lacks the model's "
            f"{format_names(left_out)}."
        )
        kinds = {(old.shape, old.dtype) for old in unknown if isinstance(old, torch.nn.Parameter)}
        is_replaced = has_fsdp1(model) or all((parameters[n].shape, parameters[n].dtype) in kinds for n in left_out)
        severity: Severity = "error" if is_replaced else "warning"
        return resuming.OPTIMIZER_STATE_MISMATCH(message, fix=fix, tensors=left_out, severity=severity)
    keys = (key for optimizer in optimizers for key in optimizer.state)
    if orphans := sum(isinstance(key, torch.Tensor) and id(key) not in optimized for key in keys):
        message = (
            f"The optimizer's state is for {format_count(orphans, 'parameter')} that it no longer holds. "
            "Training would continue from empty moments, and the next save would raise KeyError."
        )
        return resuming.OPTIMIZER_STATE_MISMATCH(message, fix=fix)
    return None


@dataclass
class History:
    """The state that `resume`, `Guard` and `save` share for one model."""

    step: int = 0
    losses: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_LOSSES))
    is_resumed: bool = False
    losses_before: list[float] = field(default_factory=list)
    """The last losses before a resume, until the first loss after it has been compared with them."""
    loaded_states: dict[str, object] = field(default_factory=dict)
    """For each parameter, the `state_version` of the optimizer state that `resume` loaded."""


def state_version(state: dict[str, Any]) -> object:
    """Return a value that changes when an optimizer updates a parameter's state."""
    return [(id(value), value._version) if isinstance(value, torch.Tensor) else value for value in state.values()]


_HISTORIES: "weakref.WeakKeyDictionary[Any, History]" = weakref.WeakKeyDictionary()


def history_of(model: Any) -> History:
    """Return a model's history, which lives as long as the model."""
    return _HISTORIES.setdefault(unwrapped(model), History())
