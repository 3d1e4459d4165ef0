"""A live model and optimizer, seen through their wrappers."""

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
    """By name, so that no library has to be imported."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def unwrapped(model: Any) -> Any:
    while attribute := next((name for kind, name in _WRAPPERS.items() if is_a(model, kind)), None):
        model = getattr(model, attribute)
    return model


def own_optimizer(optimizer: Any) -> Any:
    """Without Accelerate's and Lightning's wrappers. DeepSpeed's stay."""
    while any(is_a(optimizer, kind) for kind in ("AcceleratedOptimizer", "LightningOptimizer")):
        optimizer = optimizer.optimizer
    return optimizer


def state_holder(optimizer: Any) -> Any:
    """The optimizer that has this rank's state. torch's `ZeroRedundancyOptimizer` keeps its share in another."""
    return getattr(optimizer, "optim", optimizer) if is_a(optimizer, "ZeroRedundancyOptimizer") else optimizer


def listed(value: Any) -> list[Any]:
    """Return the items of an argument that may be None, one object, or a list or tuple of them."""
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def optimizers_in(argument: Any) -> list[Any]:
    """Return the optimizers that a script passed, without their wrappers."""
    return [own_optimizer(optimizer) for optimizer in listed(argument)]


def refuse_unless_optimizers(optimizers: list[Any]) -> None:
    for optimizer in optimizers or [None]:
        if not hasattr(optimizer, "param_groups"):
            kind = type(optimizer).__name__
            raise ShardmendError(f"A torch optimizer or a list of them is needed, and this is a {kind}.")


def refuse_shared_parameters(optimizers: list[Any]) -> None:
    """Raise if two optimizers hold one parameter, since state is stored under the parameter's name."""
    held = [set(map(id, members_of(optimizer))) for optimizer in optimizers]
    if sum(map(len, held)) > len(set().union(*held)):
        raise ShardmendError(
            "Two of the optimizers hold the same parameter. Nothing was changed.",
            "Pass one of them in `extra` instead.",
        )


def refuse_hidden_state(optimizer: Any) -> None:
    """Only `state` and `param_groups` are saved and loaded, so whatever lies elsewhere would start afresh."""
    holder = state_holder(optimizer)
    attributes = [value if isinstance(value, (list, tuple)) else [value] for value in vars(holder).values()]
    inner = [value for values in attributes for value in values if isinstance(value, torch.optim.Optimizer)]
    has_own_form = type(holder).state_dict is not torch.optim.Optimizer.state_dict
    if any(other.state is not holder.state for other in inner) or (
        has_own_form and holder.state_dict().keys() - {"state", "param_groups"}
    ):
        raise ShardmendError(
            f"{type(holder).__name__} keeps state outside its `state` and `param_groups`. Nothing was changed.",
            "Save and load it through its own state_dict.",
        )


def _bare(named: dict[str, Any]) -> dict[str, Any]:
    return {bare: named[name] for name, bare in strip_wrapper_prefixes(named).items()}


def state_of(model: Any) -> dict[str, Any]:
    """The state dict, with the live tensors themselves, under bare names."""
    return _bare(unwrapped(model).state_dict(keep_vars=True))


def module_states(entries: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a state dict that a module makes itself, and that may have any type or size."""
    return {
        name: value
        for name, value in entries.items()
        if not isinstance(value, torch.Tensor) or (name.rpartition(".")[2] == "_extra_state" and not is_dtensor(value))
    }


def parameters_of(model: Any) -> dict[str, Any]:
    """Those that an optimizer holds. After a forward pass alone, FSDP2 leaves gathered ones in their place."""
    inner, sharded = unwrapped(model), {}
    for unit in fsdp2_units(inner):
        state = unit._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for held in (held for group in groups if group for held in group.fsdp_params):
            if hasattr(held, "_unsharded_param"):
                sharded[id(held._unsharded_param)] = held.sharded_param
    return _bare({name: sharded.get(id(parameter), parameter) for name, parameter in inner.named_parameters()})


def fsdp2_units(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]


def modules_of(model: Any) -> dict[str, Any]:
    """The model itself is called by its class."""
    inner = unwrapped(model)
    return {
        next(iter(strip_wrapper_prefixes([name]).values())) or type(inner).__name__: m
        for name, m in inner.named_modules()
    }


def has_fsdp1(model: Any) -> bool:
    return any(is_a(module, "FullyShardedDataParallel") for module in model.modules())


def slices_of(model: Any) -> set[str]:
    """The parameters that each rank has its own of."""
    unsynced = getattr(unwrapped(model), "_ddp_params_and_buffers_to_ignore", ())
    return {name for name, parameter in parameters_of(model).items() if name in unsynced or _is_slice(parameter)}


def _is_slice(parameter: Any) -> bool:
    """ZeRO-3's, FSDP1's, experts' and Megatron-style slices differ between ranks on purpose, and do not say how."""
    marks = ("ds_id", "_fsdp_flattened", "_is_flat_param", "ds_is_replaced_module")
    is_split = getattr(parameter, "tensor_model_parallel", False) or not getattr(parameter, "allreduce", True)
    return is_split or any(hasattr(parameter, mark) for mark in marks)


def has_deepspeed(model: Any, optimizer: Any) -> bool:
    is_from_deepspeed = type(optimizer).__module__.startswith("deepspeed.runtime")
    is_its_optimizer = is_from_deepspeed and not isinstance(optimizer, torch.optim.Optimizer)
    return is_a(model, "DeepSpeedEngine") or is_its_optimizer or any(hasattr(p, "ds_id") for p in model.parameters())


def is_dtensor(value: object) -> bool:
    return is_a(value, "DTensor")


def local(tensor: Any) -> Any:
    """This rank's part of a tensor, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor)


def region(tensor: Any) -> Box:
    """Where this rank's part lies in the whole."""
    if not hasattr(tensor, "_local_tensor"):
        return Box((0,) * tensor.ndim, tuple(tensor.shape))
    if any(placement.is_partial() for placement in tensor.placements):
        raise ShardmendError("The model has a DTensor that is a partial sum, which has no part to load or compare.")
    if not local(tensor).numel():
        return Box((0,) * tensor.ndim, (0,) * tensor.ndim)
    (chunk,) = tensor.__create_chunk_list__()
    return Box(tuple(map(int, chunk.offsets)), tuple(map(int, chunk.sizes)))


def tensors_in(value: object, name: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """The tensors among a module's inputs or outputs, each with its nearest key."""
    if isinstance(value, torch.Tensor):
        yield name, local(value)
    elif depth and hasattr(value, "items") and hasattr(value, "keys"):
        for key, item in value.items():
            yield from tensors_in(item, str(key), depth - 1)
    elif depth and isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item, name, depth - 1)


def members_of(*optimizers: Any) -> list[Any]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def foreign_state(model: Any, optimizers: list[Any]) -> Finding | None:
    """Return a finding if an optimizer was built, or loaded, for parameters that have since been replaced.

    It is a warning if the optimizer may be meant to hold other tensors, such as fp32 copies of 16-bit weights.
    """
    parameters, held = parameters_of(model), {id(parameter): parameter for parameter in members_of(*optimizers)}
    own = set(map(id, parameters.values()))
    strangers = [parameter for key, parameter in held.items() if key not in own]
    left_out = [name for name, parameter in parameters.items() if parameter.requires_grad and id(parameter) not in held]
    fix = "Wrap, shard and move the model first. Build the optimizer from its parameters after that, and load last."
    if strangers and left_out:
        message = (
            f"The optimizer holds {format_count(len(strangers), 'tensor')} that the model does not have, and lacks its "
            f"{format_names(left_out)}."
        )
        kinds = {(old.shape, old.dtype) for old in strangers if isinstance(old, torch.nn.Parameter)}
        is_replaced = has_fsdp1(model) or all((parameters[n].shape, parameters[n].dtype) in kinds for n in left_out)
        severity: Severity = "error" if is_replaced else "warning"
        return resuming.OPTIMIZER_STATE_MISMATCH(message, fix=fix, tensors=left_out, severity=severity)
    keys = (key for optimizer in optimizers for key in optimizer.state)
    if orphans := sum(isinstance(key, torch.Tensor) and id(key) not in held for key in keys):
        message = (
            f"The optimizer's state is for {format_count(orphans, 'parameter')} that it no longer holds. "
            "Training would go "
            "on from empty moments, and the next save would raise KeyError."
        )
        return resuming.OPTIMIZER_STATE_MISMATCH(message, fix=fix)
    return None


@dataclass
class History:
    """What `resume`, `Guard` and `save` tell each other about a model."""

    step: int = 0
    losses: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_LOSSES))
    is_resumed: bool = False
    losses_before: list[float] = field(default_factory=list)
    """The last losses before a resume, until the first one after it has been held against them."""
    loaded_states: dict[str, object] = field(default_factory=dict)
    """For each parameter, the `state_version` of the optimizer state that `resume` loaded."""


def state_version(state: dict[str, Any]) -> object:
    """Return a value that changes when an optimizer updates a parameter's state."""
    return [(id(value), value._version) if isinstance(value, torch.Tensor) else value for value in state.values()]


_HISTORIES: "weakref.WeakKeyDictionary[Any, History]" = weakref.WeakKeyDictionary()


def history_of(model: Any) -> History:
    return _HISTORIES.setdefault(unwrapped(model), History())
