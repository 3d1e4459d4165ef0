"""What a checkpoint holds beside its weights: the optimizer, and what DeepSpeed keeps about itself.

A value of type `object` is plain data, a `Tensor`, or the inert record of a pickled object. Writers copy it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from shardmend.tensors.dtypes import DType

Parallelism = Literal["expert", "pipeline", "tensor"]
Key = str | int
"""A parameter's name or, where the optimizer has none for it, its position."""


LIGHTNING_KEY = "pytorch-lightning_version"
"""Lightning's Trainer saves this entry beside the weights."""
_SCHEDULER_KEYS = ("lr_scheduler", "scheduler", "scheduler_state_dict", "lr_scheduler_state_dict", "lr_schedulers")


def scheduler_in(extras: Mapping[str, object]) -> object:
    """The scheduler's state, under any of the keys that scripts give it. Lightning keeps a list."""
    state = next((extras[key] for key in _SCHEDULER_KEYS if extras.get(key)), None)
    return (state[0] if len(state) == 1 else None) if isinstance(state, list) else state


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


class Group(NamedTuple):
    settings: dict[str, object]
    members: list[Key]
    """In the order in which the script gave them to the optimizer."""


@dataclass
class Optimizer:
    file: str
    groups: list[Group] = field(default_factory=list)
    state: dict[Key, dict[str, object]] = field(default_factory=dict)
    is_flat: bool = False
    """Whether its tensors are FSDP1's flat shards, joined, which have lost their shapes."""
    obstacle: str | None = None
    """Why it cannot be taken out of the checkpoint, if it cannot."""
    has_groups: bool = True
    """False if the files give each parameter's settings, and do not say which parameters shared a group."""
    has_order: bool = True
    """False if the files do not give the order of the parameters within a group."""

    def renamed(self, names: Mapping[Key, str]) -> "Optimizer":
        """Only the parameters that `names` has."""
        groups = [Group(settings, [names[key] for key in members if key in names]) for settings, members in self.groups]
        state: dict[Key, dict[str, object]] = {names[key]: held for key, held in self.state.items() if key in names}
        return replace(self, groups=groups, state=state)


class Engine(NamedTuple):
    """A DeepSpeed engine's own state."""

    stage: int
    data_ranks: int
    """How many ranks saw different data."""
    tag: str
    version: str
    config: dict[str, object]
    wrapper: dict[str, object]
    """The loss scaler and the clipping, as its optimizer's wrapper saves them."""
    module: dict[str, tuple[str, DType]]
    """For each weight, its key in the module's state dict and the type that it is trained in."""
    parameter_names: dict[str, str]
    """As `named_parameters` spells them, with the wrappers that the state dict drops."""
    universal_info: object = None
    parallelism: Parallelism | None = None
    lists_frozen: bool = True
    """False if the files do not list the frozen parameters, so that `exclude_frozen_parameters` may have been used."""
    is_universal: bool = False
    flat_count: int = 0
    """How many groups, or sub-groups of stage 3, its optimizer had."""
