"""The optimizer's state under the names of the weights, in their shapes, or a refusal that says why not."""

import math
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from itertools import islice

from shardmend.checkpoints.containers.scalars import read_scalar
from shardmend.checkpoints.formats.optimizer_kinds import whole_tensor_optimizer
from shardmend.checkpoints.loading.flat_parameters import by_unit, starts_in
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.metadata import CheckpointMetadata
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_names, shorten
from shardmend.models.config_match import is_rebuilt_buffer
from shardmend.models.families import Config
from shardmend.models.names import canonical_name, is_adapter_name, is_buffer_name, strip_wrapper_prefixes
from shardmend.models.order import in_module_order
from shardmend.models.wrappers import prefix_splits
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import Shape
from shardmend.tensors.optimizer import OptimizerState, ParamGroup, ParamKey, Scalar
from shardmend.tensors.positions import AmbiguousParameters, Positions, match_positions_to_names, shape_of
from shardmend.tensors.slicing import unflatten
from shardmend.tensors.tensor import Tensor

_LAYER = re.compile(r".*?\.\d+\.", re.DOTALL)
_PREFIXES_TRIED = 4
_WITHOUT = "For the weights alone, use `shardmend merge` without --optimizer."
_BY_RESUME = "`shardmend.training.resume` loads such state into a model that is not sharded. " + _WITHOUT
_BITSANDBYTES_STATE = "__bnb_optimizer_quant_state__"
"""bitsandbytes saves a parameter's moments under this key, and takes them out again when it loads them."""


def saved_optimizers(
    checkpoint: LoadedCheckpoint, storage: Storage, base_config: Config | None = None, *, any_shape: bool = False
) -> list[OptimizerState]:
    """Return the checkpoint's optimizers by parameter name, with every value in the type that it was saved in.

    `storage` is the source's, mended. `any_shape` admits state that is not one float for each element.
    """
    metadata, config = checkpoint.metadata, checkpoint.config or base_config
    if not metadata.training.optimizers:
        what = (
            "optimizer state in a form that is not understood"
            if metadata.training.has_optimizer
            else "no optimizer state"
        )
        raise ShardmendError(f"{checkpoint.paths.path} holds {what}.", _WITHOUT)
    optimizers = [_named(optimizer, metadata, config, any_shape) for optimizer in metadata.training.optimizers]
    for optimizer in optimizers:
        if not optimizer.has_groups:
            optimizer.groups = _grouped_by_settings(storage, optimizer)
    names = [name for optimizer in optimizers for name in optimizer.state]
    if len(set(names)) < len(names):
        raise _refusal(optimizers[-1], "another optimizer of the checkpoint has state for the same parameters")
    return optimizers


def named_optimizers(
    checkpoint: LoadedCheckpoint, storage: Storage, base_config: Config | None = None, *, any_shape: bool = False
) -> list[OptimizerState]:
    """Return `saved_optimizers` for loading into a live one, with a setting that was a tensor as a number."""
    optimizers = saved_optimizers(checkpoint, storage, base_config, any_shape=any_shape)
    for optimizer in optimizers:
        refuse_partition_state(optimizer, checkpoint.metadata)
        optimizer.groups = [
            ParamGroup(read_numbers(storage, optimizer.file, held, held), members) for held, members in optimizer.groups
        ]
    return optimizers


def refuse_partition_state(optimizer: OptimizerState, metadata: CheckpointMetadata) -> None:
    """Refuse state that has a meaning only for the flat partitions that it was computed on."""
    is_flat = optimizer.is_flat or (metadata.training.engine is not None and metadata.training.engine.stage > 0)
    if is_flat and (kind := whole_tensor_optimizer(optimizer.groups)):
        raise _refusal(optimizer, f"{kind} ran on each rank's flat partition, and takes other steps on any other shape")


def read_scalars(storage: Storage, path: str, entries: Mapping[str, object], keys: Iterable[str]) -> dict[str, object]:
    """Return `entries` with a `Scalar` in place of each tensor of one element under these keys."""
    read = dict(entries)
    for key in keys:
        if isinstance(tensor := entries.get(key), Tensor) and tensor.numel == 1:
            value = next((read_scalar(storage, chunk.array) for chunk in tensor.copies[0].chunks), math.nan)
            if math.isnan(value):
                raise ShardmendError(f"The optimizer's {key[:40]!r} in {path} is lost, or is no number.", _WITHOUT)
            read[key] = Scalar(value, tensor.dtype, tensor.shape)
    return read


def read_numbers(storage: Storage, path: str, entries: Mapping[str, object], keys: Iterable[str]) -> dict[str, object]:
    """Return `entries` with a number in place of each tensor of one element under these keys."""
    read = read_scalars(storage, path, entries, keys)
    return {key: value.value if isinstance(value, Scalar) else value for key, value in read.items()}


def _grouped_by_settings(storage: Storage, optimizer: OptimizerState) -> list[ParamGroup]:
    """Join the parameters whose settings are all equal."""
    groups: dict[str, ParamGroup] = {}
    for settings, members in optimizer.groups:
        values = read_numbers(storage, optimizer.file, settings, settings)
        groups.setdefault(repr(sorted(values.items())), ParamGroup(settings, [])).members.extend(members)
    return list(groups.values())


def parameters_in_order(metadata: CheckpointMetadata, config: Config | None) -> list[str] | None:
    """All that may be parameters, as the model lists them. None if nothing gives that order."""
    names = _candidates(metadata)
    return names if metadata.training.in_order else in_module_order(config, names)


def _candidates(metadata: CheckpointMetadata) -> list[str]:
    return [
        name
        for name, tensor in metadata.stored_weights().items()
        if tensor.dtype.castable and tensor.role != "buffer" and not is_buffer_name(name)
        if not (is_rebuilt_buffer(name) and len(tensor.shape) != 1)
    ]


def _refusal(optimizer: OptimizerState, reason: str, fix: str = _WITHOUT) -> ShardmendError:
    return ShardmendError(f"The optimizer's state in {optimizer.file} cannot be used: {reason}.", fix)


def _named(
    optimizer: OptimizerState, metadata: CheckpointMetadata, config: Config | None, any_shape: bool
) -> OptimizerState:
    if optimizer.obstacle:
        raise _refusal(optimizer, optimizer.obstacle)
    if any_shape:
        optimizer = replace(optimizer, state={key: _unwrapped(state) for key, state in optimizer.state.items()})
    else:
        _refuse_compressed_state(optimizer)
    keys = [key for group in optimizer.groups for key in group.members]
    if any(isinstance(key, int) for key in keys):
        order = parameters_in_order(metadata, config)
        try:
            optimizer = _by_position(optimizer, metadata, order)
        except AmbiguousParameters as why:
            hint = "For a known family, its config.json or --base gives the order. " * (
                order is None and config is None
            )
            raise _refusal(optimizer, f"it knows its parameters only by position, and {why}", hint + _WITHOUT) from None
    else:
        optimizer = optimizer.renamed(_by_name(optimizer, metadata.weights, [str(key) for key in keys]))
    for settings, members in optimizer.groups:
        for name in (str(name) for name in members if name in optimizer.state):
            state = optimizer.state[name] = _shaped(optimizer, name, metadata.weights[name], any_shape)
            if state and "step" not in state and type(settings.get("step")) is int:  # Apex counts for the whole group
                state["step"] = settings["step"]
    return optimizer


def _unwrapped(state: dict[str, object]) -> dict[str, object]:
    """Return a parameter's state as the live optimizer holds it."""
    inner = state.get(_BITSANDBYTES_STATE)
    if not isinstance(inner, dict):
        return state
    return {key: value for key, value in state.items() if key != _BITSANDBYTES_STATE} | inner


def _refuse_compressed_state(optimizer: OptimizerState) -> None:
    """Refuse factored and quantized state by name, before its shapes are blamed for fitting no parameter."""
    for state in optimizer.state.values():
        if _BITSANDBYTES_STATE in state or "qmap1" in state:
            raise _refusal(optimizer, "it is in the format of bitsandbytes, not one float for each element", _BY_RESUME)
        if "row_var" in state or "exp_avg_sq_row" in state:
            reason = "it is factored into rows and columns, not one float for each element"
            raise _refusal(optimizer, reason, _BY_RESUME)


def _by_name(optimizer: OptimizerState, weights: Mapping[str, Tensor], keys: list[str]) -> dict[ParamKey, str]:
    """A parameter without state may be a frozen one that was not saved, and keeps its name."""
    owners = {canonical_name(name): tensor.tied_to or name for name, tensor in weights.items()}
    bare = strip_wrapper_prefixes(keys)
    stateful = [key for key in keys if optimizer.state.get(key)]

    def unfit(prefix: str) -> list[str]:
        return [key for key in stateful if canonical_name(bare[key].removeprefix(prefix)) not in owners]

    # `--key` takes an attribute's name off the weights.
    prefix = min(
        (prefix for key in keys[:1] for prefix, _ in islice(prefix_splits(bare[key]), _PREFIXES_TRIED)),
        key=lambda p: len(unfit(p)),
        default="",
    )
    if unfit(prefix):
        raise _refusal(optimizer, f"it has state for {format_names(unfit(prefix))}, which the model has no weight for")
    names: dict[str, ParamKey] = {}
    for key in [*stateful, *keys]:  # of tied names, the first that has state
        own = bare[key].removeprefix(prefix)
        names.setdefault(owners.get(canonical_name(own), own), key)
    return {key: name for name, key in names.items()}


def _by_position(optimizer: OptimizerState, metadata: CheckpointMetadata, order: list[str] | None) -> OptimizerState:
    names, weights = _candidates(metadata) if order is None else order, metadata.weights
    if sum(len(group.members) for group in optimizer.groups) < len(names) and any(map(is_adapter_name, names)):
        names = [name for name in names if ".original_module." not in name and not name.endswith(".base_layer.weight")]
    if optimizer.is_flat and order and (by_units := _by_units(optimizer, metadata, order)):
        return by_units
    slots: Positions = []
    for group in optimizer.groups:
        shapes: dict[ParamKey, Hashable] = {key: shape_of(optimizer.state.get(key, {})) for key in group.members}
        if group.settings.get("use_muon") is True:  # it sorts its matrices by shape, so only equal ones keep order
            for shape in dict.fromkeys(shapes.values()):
                slots.append({key: shape for key in shapes if shapes[key] == shape})
        else:
            slots.append(shapes)
    marks: dict[str, Hashable] = {n: (weights[n].numel,) if optimizer.is_flat else weights[n].shape for n in names}
    return optimizer.renamed(match_positions_to_names(slots, marks, in_order=order is not None))


def _by_units(optimizer: OptimizerState, metadata: CheckpointMetadata, order: list[str]) -> OptimizerState | None:
    """FSDP1's own flat parameters, if it wrapped each layer or only the root, and the optimizer has them all."""
    shapes = {name: metadata.weights[name].shape for name in order}
    layers = list(dict.fromkeys(match[0] for match in map(_LAYER.match, order) if match))
    for units in (["", *layers], [""]) if len(optimizer.groups) == 1 else ():
        members = [held for held in by_unit(shapes, units).values() if held]
        states = [optimizer.state.get(key, {}) for key in optimizer.groups[0].members]
        sizes = [(shape_of(state) or (0,))[0] for state in states]
        starts = [starts_in(held, size, metadata.world_size or 1) for held, size in zip(members, sizes, strict=False)]
        if len(members) == len(states) < len(order) and all(starts):
            named = OptimizerState(optimizer.file, [ParamGroup(optimizer.groups[0].settings, list(order))])
            for state, places in zip(states, starts, strict=True):
                for name, start in (places or {}).items():
                    named.state[name] = {key: _cut(value, start, shapes[name]) for key, value in state.items()}
            return named
    return None


def _cut(value: object, start: int, shape: Shape) -> object:
    return unflatten(value, start, shape) if isinstance(value, Tensor) and len(value.shape) == 1 else value


def _shaped(optimizer: OptimizerState, name: str, parameter: Tensor, any_shape: bool) -> dict[str, object]:
    state = {key: value for key, value in optimizer.state[name].items() if value is not None}
    for key, value in state.items():
        what = f"{shorten(key, 40)!r} of {shorten(name)}"
        if not isinstance(value, Tensor) and not (isinstance(value, (int, float)) and abs(value) < 2**63):
            raise _refusal(optimizer, f"{what} is neither a tensor nor a number")
        if isinstance(value, Tensor) and value.numel == 1:
            # A flat partition has one for all its parameters. Each needs its own, to update once a step.
            value = state[key] = value._replace()
        if isinstance(value, Tensor) and optimizer.is_flat and value.shape == (parameter.numel,) and key != "step":
            value = state[key] = unflatten(value, 0, parameter.shape)
        if (
            isinstance(value, Tensor)
            and (optimizer.is_flat or not any_shape)
            and value.numel != 1
            and (value.shape != parameter.shape or not value.dtype.castable)
        ):
            found = f"{value.dtype.name} {list(value.shape)}"
            raise _refusal(optimizer, f"{what} is {found}, not one float for each element of {list(parameter.shape)}")
    return state
