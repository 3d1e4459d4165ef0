"""Assigns saved state and settings to the parameters and groups of the live optimizers."""

import ctypes
import mmap
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import torch

from shardmend.checkpoints.formats.optimizer_kinds import KIND_SETTINGS
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.optimizer import named_optimizers, read_numbers
from shardmend.findings.causes import resuming
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_count, format_names
from shardmend.tensors.optimizer import OptimizerState, ParamGroup, as_number
from shardmend.tensors.positions import shape_of
from shardmend.tensors.tensor import Tensor
from shardmend.training import live
from shardmend.training.loading import Load
from shardmend.training.matching import refusal
from shardmend.training.optimizer_probe import SET_BY_SCHEDULERS, StepCounts, counted_like, step_counts
from shardmend.training.values import Deserializer

_HUGE_PAGE_BYTES = 2 << 20
_PROCESS_SETTINGS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
_OTHER_ADAM_SETTINGS = frozenset({"step", "bias_correction", "correct_bias"})
"""What DeepSpeed's, Apex's and Transformers' Adams keep in a group. In torch's optimizers it would go stale."""


class GroupOrigins(NamedTuple):
    """Where the groups of one live optimizer are in the checkpoint."""

    groups: list[int | None]
    """For each live group, the position of the saved one whose settings it takes, or None."""
    saved_groups: int
    names: frozenset[str]
    """The parameters that the optimizer holds."""
    rates: frozenset[float | None]
    """The learning rates that its groups were saved with."""

    def positions(self, length: int) -> list[int | None] | None:
        """Return each live group's position in a saved scheduler's list of this length, or None if that is unknown.

        Several optimizers may have been saved as one. A scheduler's list then covers only its own optimizer's groups.
        """
        if length == self.saved_groups:
            return self.groups
        saved_positions = sorted({origin for origin in self.groups if origin is not None})
        return (
            [None if origin is None else saved_positions.index(origin) for origin in self.groups]
            if length == len(saved_positions)
            else None
        )


class _GroupPlan(NamedTuple):
    optimizer: Any
    position: int
    settings: dict[str, Any]
    counts: StepCounts | None


class OptimizerPlan:
    """Plans how optimizers are restored, and changes nothing before `apply`.

    `names` maps the id of each live tensor to its name in the checkpoint.
    """

    def __init__(
        self, checkpoint: LoadedCheckpoint, model: Any, optimizers: list[Any], names: Mapping[int, str]
    ) -> None:
        self._checkpoint, self._model, self._optimizers = checkpoint, model, optimizers
        self._deserialize = Deserializer(checkpoint.storage)
        self._names = {id(tensor): names.get(id(tensor), name) for name, tensor in live.parameters_of(model).items()}
        self._check_live()
        self._parameters = {
            self._names[id(parameter)]: parameter for parameter in live.optimized_parameters(*optimizers)
        }
        named = self._named()
        saved = [self._closest(named, optimizer) for optimizer in optimizers]
        self._stored = {str(name): state for saved_optimizer in saved for name, state in saved_optimizer.state.items()}
        self._counts = {name: self._count_of(state) for name, state in self._stored.items() if "step" in state}
        self.steps = int(max(self._counts.values(), default=0))
        self._check_members(saved)
        self._origins: dict[int, GroupOrigins] = {}
        self._groups: list[_GroupPlan] = []
        self.lacks_bias_correction = False
        """Whether the saved Adam ran without the bias correction that the live one always applies."""
        for optimizer, saved_optimizer in zip(optimizers, saved, strict=True):
            self._plan_groups(optimizer, saved_optimizer)

    def origins_of(self, optimizer: Any) -> GroupOrigins | None:
        """Return where a live optimizer's groups were saved. None stands for the only optimizer."""
        if optimizer is None and len(self._optimizers) == 1:
            optimizer = self._optimizers[0]
        return self._origins.get(id(optimizer))

    def _check_live(self) -> None:
        live.refuse_unless_optimizers(self._optimizers)
        live.refuse_shared_parameters(self._optimizers)
        for optimizer in self._optimizers:
            live.refuse_hidden_state(optimizer)
        if finding := live.find_stale_parameters(self._model, self._optimizers):
            raise ShardmendError(finding.message, finding.fix, findings=[finding])
        optimized = set(map(id, live.optimized_parameters(*self._optimizers)))
        if unknown := optimized - self._names.keys():
            how = f"it holds {format_count(len(unknown), 'parameter')} that the model does not have"
            raise self._refusal(how, [], "Pass a module that has them all.")
        if tied := [name for name, times in Counter(self._names[key] for key in optimized).items() if times > 1]:
            how = f"{format_names(tied)} is tied to another weight in the checkpoint, but not in this model"
            raise self._refusal(how, tied, "Tie them again before building the optimizer: `to_empty` unties them.")

    def _refusal(self, how: str, names: list[str], fix: str | None = None) -> ShardmendError:
        message = f"The optimizer does not match the one in {self._checkpoint.paths.path}: {how}."
        fix = fix or "Build it as the run did, or resume without it."
        return refusal(resuming.OPTIMIZER_STATE_MISMATCH, message, fix, names)

    def _named(self) -> list[OptimizerState]:
        metadata = self._checkpoint.metadata
        weights = metadata.weights
        if not metadata.training.in_model_order:  # the live model gives the order that the files do not
            weights = {name: weights[name] for name in self._names.values() if name in weights} | dict(weights)
        optimizers = tuple(self._by_own_positions(*pair) for pair in enumerate(metadata.training.optimizers))
        training = replace(metadata.training, optimizers=optimizers, in_model_order=True)
        ordered = replace(self._checkpoint, metadata=replace(metadata, weights=weights, training=training))
        try:
            return named_optimizers(ordered, self._checkpoint.storage, any_shape=True)
        except ShardmendError as error:
            fix = "To load only the weights, pass no optimizer."
            raise ShardmendError(str(error), fix) from None

    def _by_own_positions(self, index: int, saved: OptimizerState) -> OptimizerState:
        """Name state that is saved by position. Groups of the same sizes and shapes come from the same script."""
        candidates = [[optimizer] for optimizer in self._optimizers]
        keys = [key for group in saved.groups for key in group.members]
        if saved.is_flat or not all(isinstance(key, int) for key in keys):
            return saved
        for optimizers in [*candidates[index:], *candidates[:index], self._optimizers]:
            sizes = [len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups]
            if sizes != [len(group.members) for group in saved.groups]:
                continue
            pairs = dict(zip(keys, live.optimized_parameters(*optimizers), strict=True))
            if all(_may_belong(saved.state.get(key, {}), tensor) for key, tensor in pairs.items()):
                return saved.renamed({key: self._names[id(parameter)] for key, parameter in pairs.items()})
        return saved

    def _names_in(self, optimizer: Any) -> frozenset[str]:
        return frozenset(self._names[id(parameter)] for parameter in live.optimized_parameters(optimizer))

    def _closest(self, saved: list[OptimizerState], optimizer: Any) -> OptimizerState:
        """Return the saved optimizer that held the most of a live one's parameters."""
        names = self._names_in(optimizer)
        return max(
            saved, key=lambda candidate: sum(name in names for group in candidate.groups for name in group.members)
        )

    def _count_of(self, state: dict[str, object]) -> float:
        count = read_numbers(self._checkpoint.storage, self._checkpoint.paths.path, state, ["step"])["step"]
        if not isinstance(count, (int, float)):
            raise self._refusal("its step count is not a single number", [])
        return count

    def _check_members(self, saved: list[OptimizerState]) -> None:
        for optimizer, saved_optimizer in zip(self._optimizers, saved, strict=True):
            lacking = self._names_in(optimizer).difference(*(group.members for group in saved_optimizer.groups))
            if new := [
                name for name, parameter in self._parameters.items() if name in lacking and parameter.requires_grad
            ]:
                raise self._refusal(f"the saved one did not hold {format_names(new)}", new)
        if dropped := [name for name, state in self._stored.items() if state and name not in self._parameters]:
            how = f"the saved one has state for {format_names(dropped)}, which this one does not hold"
            raise self._refusal(
                how, dropped, "Build the optimizer as the run did. If it had several, pass them as a list."
            )
        for name, state in self._stored.items():
            unsharded_keys = [
                key
                for key, v in state.items()
                if _is_unsharded(v, self._parameters[name]) and v.shape and key != "step"
            ]
            if unsharded_keys and live.is_dtensor(self._parameters[name]):
                how = f"{unsharded_keys[0]} of {name} does not have the parameter's shape, so it cannot be sharded"
                raise self._refusal(how, [name])

    def _plan_groups(self, optimizer: Any, saved: OptimizerState) -> None:
        group_of = {name: index for index, group in enumerate(saved.groups) for name in group.members}
        origins: list[int | None] = []
        for index, group in enumerate(optimizer.param_groups):
            names = [self._names[id(parameter)] for parameter in group["params"]]
            name_by_origin = {group_of[name]: name for name in names if name in group_of}
            candidates = [_settings_for(optimizer, group, saved.groups[origin]) for origin in name_by_origin]
            if any(offer != candidates[0] for offer in candidates):
                how = f"{format_names(list(name_by_origin.values()))} had different settings, and are in one group here"
                raise self._refusal(how, [])
            for settings in filter(None, (saved.groups[origin].settings for origin in name_by_origin)):
                if any((key in group) != (key in settings) for key in KIND_SETTINGS):
                    raise self._refusal(f"the saved one is not of the type {type(optimizer).__name__}", [])
                if _is_torch_optimizer(optimizer) and False in (
                    settings.get("bias_correction"),
                    settings.get("correct_bias"),
                ):
                    self.lacks_bias_correction = True
            origin = next(iter(name_by_origin), None)
            is_same_layout = len(saved.groups) == len(optimizer.param_groups)
            if not names and is_same_layout and not saved.groups[index].members:
                origin = index
            origins.append(origin)
            settings = {}
            if origin is not None:
                notes = _common_settings([saved.groups[position] for position in name_by_origin or [origin]])
                settings = self._deserialize(notes | _settings_for(optimizer, group, saved.groups[origin]))
            self._groups.append(_GroupPlan(optimizer, index, settings, self._step_counts(optimizer, group, names)))
        rates = frozenset(as_number(saved.groups[index].settings.get("lr")) for index in origins if index is not None)
        self._origins[id(optimizer)] = GroupOrigins(origins, len(saved.groups), self._names_in(optimizer), rates)

    def _step_counts(self, optimizer: Any, group: dict[str, Any], names: list[str]) -> StepCounts | None:
        """Return how the live optimizer counts a group's steps, and refuse if it needs a count that was not saved."""
        stateful = [name for name in names if self._stored.get(name)]
        uncounted = [name for name in stateful if name not in self._counts]
        if not stateful or (uncounted == stateful and not _is_torch_optimizer(optimizer)):
            return None
        counts = step_counts(live.state_holder(optimizer), group)
        if counts and counts.of_parameter is not None and uncounted:
            raise self._refusal(f"the saved one did not count the steps of {format_names(uncounted)}", uncounted)
        return counts

    def apply(self) -> list[Load]:
        """Set the settings and step counts, allocate the state tensors, and return the loads that fill them."""
        loads = []
        for optimizer, position, settings, counts in self._groups:
            holder, group = live.state_holder(optimizer), optimizer.param_groups[position]
            if counts and counts.of_group is not None:
                names = (self._names[id(parameter)] for parameter in group["params"])
                steps = max(self._counts.get(name, 0) for name in names)
                group["step"] = counted_like(counts.of_group, steps)
            _set(group, settings)
            if holder is not optimizer:
                _set(holder.param_groups[position], settings)
            for parameter in holder.param_groups[position]["params"]:
                loads += self._make_state(holder, group, parameter, counts)
        return loads

    def _make_state(self, holder: Any, group: dict[str, Any], parameter: Any, counts: StepCounts | None) -> list[Load]:
        name, old, loads = self._names[id(parameter)], holder.state.pop(parameter, {}), []
        scalar_device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
        for key, value in self._stored.get(name, {}).items():
            restored = old.pop(key, None)
            if key == "step" and counts and counts.of_parameter is not None:
                restored = counted_like(counts.of_parameter, self._counts[name])
            elif isinstance(value, Tensor) and (key == "step" or _is_unsharded(value, parameter)):
                # Several parameters may share one stored tensor, and each updates its own in place.
                restored = self._deserialize(value).to(parameter.device if value.shape else scalar_device, copy=True)
            elif isinstance(value, Tensor):
                if not isinstance(restored, torch.Tensor) or restored.shape != parameter.shape:
                    restored = _empty_like(parameter, self._dtype(holder, name, value))
                loads.append(Load(f"{key} of {name}", value, restored))
            else:
                restored = value
            holder.state[parameter][key] = restored
        return loads

    def _dtype(self, holder: Any, name: str, state: Tensor) -> Any:
        """Return the parameter's type, unless the optimizer chose another, as for fp32 moments of bf16 weights."""
        is_own_choice = not _is_torch_optimizer(holder) and state.dtype != self._checkpoint.metadata.weights[name].dtype
        return getattr(torch, state.dtype.name) if is_own_choice else self._parameters[name].dtype

    def finish(self) -> None:
        """Let each optimizer adjust the loaded state, as `load_state_dict` does. AdamW restores its flags there."""
        loaded, own_names = {}, {id(tensor): name for name, tensor in live.parameters_of(self._model).items()}
        for optimizer in self._optimizers:
            holder = live.state_holder(optimizer)
            holder.__setstate__({"state": holder.state, "param_groups": holder.param_groups})
            if holder is not optimizer:
                for outer, inner in zip(optimizer.param_groups, holder.param_groups, strict=True):
                    outer.update({key: value for key, value in inner.items() if key not in _PROCESS_SETTINGS})
            for parameter in live.optimized_parameters(holder):
                if parameter in holder.state and not live.is_dtensor(parameter):
                    loaded[own_names[id(parameter)]] = live.state_version(holder.state[parameter])
        live.history_of(self._model).loaded_states = loaded


def _is_torch_optimizer(optimizer: Any) -> bool:
    """Return whether the optimizer keeps its state as torch does, which a subclass that leaves `step` alone does."""
    return bool(type(live.state_holder(optimizer)).step.__module__.startswith("torch."))


def _settings_for(optimizer: Any, group: dict[str, Any], saved: ParamGroup) -> dict[str, object]:
    """Return the saved settings that a live group takes. Other libraries' optimizers add their own as they go."""
    targets = group.keys() | SET_BY_SCHEDULERS if _is_torch_optimizer(optimizer) else saved.settings.keys()
    return {key: value for key, value in saved.settings.items() if key in targets and key not in _PROCESS_SETTINGS}


def _common_settings(groups: list[ParamGroup]) -> dict[str, object]:
    """Return the entries on which saved groups agree. A script may have added some, such as a base rate, as it ran."""
    first, *others = (group.settings for group in groups)
    keys = [key for key in first if key not in _PROCESS_SETTINGS | _OTHER_ADAM_SETTINGS]
    return {key: first[key] for key in keys if all(key in other and other[key] == first[key] for other in others)}


def _set(group: dict[str, Any], settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if isinstance(group.get(key), torch.Tensor) and isinstance(value, (int, float)):
            group[key].fill_(value)
        else:
            group[key] = tuple(value) if isinstance(group.get(key), tuple) else value


def _is_unsharded(value: object, parameter: Any) -> TypeGuard[Tensor]:
    """Return whether every rank loads this state in full: a count, Adafactor's factors, or 8-bit moments."""
    return isinstance(value, Tensor) and (value.shape != tuple(parameter.shape) or not value.dtype.castable)


def _may_belong(state: Mapping[str, object], parameter: Any) -> bool:
    """Return whether saved state fits a parameter's shape. Adafactor keeps a row and a column for a matrix."""
    sizes = {size for value in state.values() if isinstance(value, Tensor) for size in value.shape} - {1}
    is_factored = any("row" in key for key in state) and sizes == set(parameter.shape) - {1}
    return is_factored or shape_of(state) in (None, tuple(parameter.shape))


def _empty_like(parameter: Any, dtype: Any) -> Any:
    """Allocate state for a parameter. On the CPU it uses huge pages, as page faults would outlast the read."""
    restored = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    part = live.local(restored)
    if sys.platform == "linux" and part.device.type == "cpu" and part.nbytes >= 2 * _HUGE_PAGE_BYTES:
        skip_bytes = -part.data_ptr() % mmap.PAGESIZE
        size_bytes = (part.nbytes - skip_bytes) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(part.data_ptr() + skip_bytes)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size_bytes), mmap.MADV_HUGEPAGE)  # only a hint
    return restored
