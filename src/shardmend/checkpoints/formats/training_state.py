"""The input and the output of a format's writer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from shardmend.checkpoints.containers.torch_writer import Archive, Pickled
from shardmend.checkpoints.metadata import DeepSpeedState
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.tensors.chunks import constant_array
from shardmend.tensors.dtypes import FLOAT32, FLOAT64
from shardmend.tensors.optimizer import ParamGroup, Scalar
from shardmend.tensors.tensor import Tensor, unsharded_tensor

Files = dict[str, list[Archive | bytes]]
"""What a writer returns: by file name, the parts to concatenate. The files that make a folder loadable come last."""


@dataclass
class TrainingState:
    """All that a run needs to resume from one step, independent of any format. All names are the live model's."""

    path: str
    """The checkpoint that this came from, for messages."""
    weights: dict[str, Tensor]
    """Each has the role of a parameter or of a buffer."""
    groups: list[ParamGroup]
    state: dict[str, dict[str, object]]
    """For each parameter: tensors of its shape, and single values such as `step`, as numbers or `Scalar`s."""
    step: int
    extras: dict[str, object]
    """What else the script saved, such as its scheduler and its counters."""
    engine: DeepSpeedState | None
    config: dict[str, object]
    """The DeepSpeed config of the job that will resume, as far as it is known."""
    loop: Literal["trainer", "accelerate"] | None
    """The library whose training loop will resume, and so decides the files' names."""
    omits_frozen: bool
    guessed: list[str] = field(default_factory=list)
    """Untrained tensors of which neither the files nor the name say whether they are parameters or buffers."""
    has_user_config: bool = False
    """Whether the user gave `config`. Otherwise it comes from the checkpoint."""
    is_full_fsdp: bool = False
    """Whether the resumed job reads FSDP's full state dict."""
    has_order: bool = True
    """False if the order of the parameters within a group is not known."""
    kept_in_fp32: frozenset[str] | None = None
    """The parameters that the resumed ZeRO job keeps in fp32 beside 16-bit ones. None if it does as the run did."""
    optimizer_class: str | None = None
    """The class in `torch.optim` that the Trainer has to be given, if the optimizer that it builds would not fit."""
    overrides_learning_rates: bool = False
    """Whether the resumed job has to be given the scheduler's rates in `config`, because its own config has others."""
    findings: list[Finding] = field(default_factory=list)

    def refusal(self, target: str, reason: str, fix: str | None = None) -> ShardmendError:
        """Return the error that says why this state cannot be written in the format `target`."""
        return ShardmendError(f"{self.path} cannot be written as {target}: {reason}.", fix)

    def require_order(self, target: str) -> None:
        """Raise unless the parameters' positions are known. Call this for a format that restores by position."""
        if not self.has_order:
            reason = "ZeRO-3 sorted its parameters by dtype, and nothing gives their original order in their groups"
            raise self.refusal(target, reason, "DCP restores by name: add --to dcp.")

    def moment_keys(self) -> set[str]:
        """Return the keys of the state that has one value for each element of a parameter."""
        keys, not_elementwise = set(), {"step"}
        for name, state in self.state.items():
            for key, value in state.items():
                keys.add(key)
                if not isinstance(value, Tensor) or value.shape != self.weights[name].shape:
                    not_elementwise.add(key)
        return keys - not_elementwise


def torch_file(name: str, state: object) -> Files:
    """Return the one file that `torch.save(state, name)` would write."""
    stem = name.rpartition("/")[2].rpartition(".")[0]
    return {name: [Archive(stem, Pickled(state))]}


def for_pickling(entries: Mapping[str, object]) -> dict[str, object]:
    """Return a group's settings or a parameter's state, with each value in the type that the run saved it in.

    Every tensor is a new object. Two parameters that shared a `step` tensor would both increment it.
    """
    saved = dict(entries)
    for key, value in entries.items():
        if isinstance(value, Scalar):
            saved[key] = _constant_tensor(value)
        elif isinstance(value, Tensor):
            saved[key] = value._replace()
    return saved


def scalar(value: float) -> Tensor:
    """Return a step count as torch keeps it: in a float32 tensor, if that holds it exactly."""
    is_exact = abs(value) <= 2**24 and value == int(value)
    return _constant_tensor(Scalar(value, FLOAT32 if is_exact else FLOAT64))


def _constant_tensor(number: Scalar) -> Tensor:
    element = np.array(number.value, number.dtype.name).tobytes()
    return unsharded_tensor(constant_array(number.dtype, 1, element).view(0, number.shape), "moment")
