"""An optimizer's saved state: its parameter groups, and the state of each parameter.

A value of type `object` is plain data, a `Tensor`, or a pickled object that was parsed but not built. Writers copy it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardmend.tensors.dtypes import DType

ParamKey = str | int
"""A parameter's name or, where the optimizer has none for it, its position."""


@dataclass(frozen=True)
class Scalar:
    """A tensor of one element whose value has been read, such as a step count or a learning rate."""

    value: float
    dtype: DType
    shape: tuple[int, ...] = ()


def as_number(value: object) -> float | None:
    """Return the value of a number or of a `Scalar`, and None for anything else."""
    if isinstance(value, Scalar):
        return value.value
    return value if isinstance(value, (int, float)) else None


class ParamGroup(NamedTuple):
    """One entry of an optimizer's `param_groups`."""

    settings: dict[str, object]
    members: list[ParamKey]
    """The parameters, in the order in which the script gave them to the optimizer."""


@dataclass
class OptimizerState:
    """The contents of one optimizer's `state_dict`, joined across ranks."""

    file: str
    groups: list[ParamGroup] = field(default_factory=list)
    state: dict[ParamKey, dict[str, object]] = field(default_factory=dict)
    is_flat: bool = False
    """Whether its tensors are FSDP1's flat shards, joined, which have lost their shapes."""
    unusable_reason: str | None = None
    """The reason why the state cannot be extracted from the checkpoint, or None if it can."""
    has_groups: bool = True
    """False if the files give each parameter's settings, and do not say which parameters shared a group."""
    has_order: bool = True
    """False if the files do not give the order of the parameters within a group."""
    was_converted: bool = False
    """True if the parameters are named and shaped as the model is saved, and not as it was trained."""

    def renamed(self, names: Mapping[ParamKey, str]) -> "OptimizerState":
        """Return a copy that has only the parameters in `names`, under their new names."""
        groups = [
            ParamGroup(settings, [names[key] for key in members if key in names]) for settings, members in self.groups
        ]
        state: dict[ParamKey, dict[str, object]] = {
            names[key]: values for key, values in self.state.items() if key in names
        }
        return replace(self, groups=groups, state=state)
