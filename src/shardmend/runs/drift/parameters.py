"""Lists the parameters of one checkpoint, each with its weight and its optimizer's state."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

from shardmend.checkpoints.formats.optimizer_kinds import is_adam
from shardmend.checkpoints.loading.forms import conversion_to_trained_form, convert_optimizer, with_conversion
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.optimizer import read_numbers, saved_optimizers
from shardmend.checkpoints.recovery.damage import plan_reads
from shardmend.checkpoints.recovery.verdict import all_findings
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import only_errors
from shardmend.findings.formatting import format_names
from shardmend.frameworks.trainer import detect_training_loop
from shardmend.models.config_match import is_rebuilt_buffer
from shardmend.models.names import canonical_name, is_buffer_name
from shardmend.models.wrappers import match_base
from shardmend.runs.drift.history import Settings
from shardmend.tensors.chunks import Shape
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16
from shardmend.tensors.optimizer import OptimizerState, ParamGroup, as_number
from shardmend.tensors.tensor import Tensor
from shardmend.tensors.views import invert, stored_views

_RESOLUTIONS = {BFLOAT16: 2.0**-7, FLOAT16: 2.0**-10}
_FLOAT32_RESOLUTION = 2.0**-23


class Parameter(NamedTuple):
    """A weight with its Adam moments. State that belongs to no known name has no weight."""

    shape: Shape
    weight: Tensor | None
    exp_avg: Tensor | None
    exp_avg_sq: Tensor | None
    settings: Settings


class Parameters(NamedTuple):
    """The parameters of one checkpoint."""

    by_name: Mapping[str, Parameter]
    optimizer_problem: str | None = None
    """Why the weights have no moments, as a clause."""
    optimizer_omits_frozen: bool = False


class _State(NamedTuple):
    moments: tuple[Tensor | None, Tensor | None]
    settings: Settings


def find_parameters(checkpoint: LoadedCheckpoint) -> Parameters:
    """Return a checkpoint's parameters. Raise if a weight is damaged, since another copy's rounding is no drift."""
    weights, unnamed, problem = _intact_weights(checkpoint), {}, None
    with closing(checkpoint.storage) as storage:
        is_from_trainer = detect_training_loop(storage.listing(checkpoint.paths.folder)) == "trainer"
        try:
            optimizers, has_names = _optimizers_by_stored_name(checkpoint), True
        except ShardmendError:
            optimizers, has_names = (
                [each for each in checkpoint.metadata.training.optimizers if not each.unusable_reason],
                False,
            )
        try:
            states = dict(_read_states(checkpoint, optimizers))
        except ShardmendError:
            states, problem = {}, "the optimizer's state is damaged"
    outside = Settings(in_optimizer=0 if states and has_names else math.nan)
    if not states:
        problem = problem or "there is no optimizer state that can be read"
    elif not has_names:
        problem = "the optimizer's state does not say which weights it belongs to, so it was only checked for resets"
        unnamed = {
            f"parameter {key} of the optimizer": Parameter(moment.shape, None, None, moment, state.settings)
            for key, state in states.items()
            if (moment := state.moments[1])
        }
        states = _infer_members(weights, states)
    by_name = {}
    for name, weight in weights.items():
        moments, settings = states.get(name, _State((None, None), outside))
        first, second = (moment if moment and moment.shape == weight.shape else None for moment in moments)
        settings = settings._replace(resolution=_RESOLUTIONS.get(weight.dtype, _FLOAT32_RESOLUTION))
        by_name[canonical_name(name)] = Parameter(weight.shape, weight, first, second, settings)
    # The Trainer's own optimizer has two groups, with and without weight decay, and no frozen parameter.
    omits_frozen = is_from_trainer and all(len(optimizer.groups) == 2 for optimizer in optimizers)
    return Parameters(by_name | unnamed, problem, omits_frozen)


def find_base_parameters(base: LoadedCheckpoint, run: Parameters) -> Parameters:
    """Return the weights of a base model under the names that they have in the run."""
    weights = {name: parameter for name, parameter in find_parameters(base).by_name.items() if parameter.weight}
    names = {name.replace(".base_layer.", "."): name for name in run.by_name}
    matches = match_base(names, weights, str((base.config or {}).get("model_type", "")))
    base_names = max((match.names for match in matches), key=len, default={})
    if not base_names:
        raise ShardmendError(
            f"The run has none of the tensors of the base model {base.paths.path}.",
            "Check that this is the model that the run started from. For a run that saves adapters, leave out --base.",
        )
    return Parameters({names[name]: weights[base_name] for name, base_name in base_names.items()})


def _optimizers_by_stored_name(checkpoint: LoadedCheckpoint) -> list[OptimizerState]:
    """Match the optimizers with the weights as they were trained, and cut their state as the weights are stored."""
    to_trained = conversion_to_trained_form(checkpoint)
    trained = with_conversion(checkpoint, to_trained)
    optimizers = saved_optimizers(trained, checkpoint.storage, any_shape=True)
    if trained is checkpoint:
        return optimizers
    to_stored = invert(to_trained, stored_views({name: view.shape for name, view in to_trained.items()}))
    return [convert_optimizer(checkpoint.storage, each, to_stored, trained.metadata.weights) for each in optimizers]


def _is_intact(tensor: Tensor, checkpoint: LoadedCheckpoint) -> bool:
    read_plan = plan_reads(tensor, checkpoint.damage)
    return read_plan.label != "lost" and not read_plan.borrowed_copies


def _intact_weights(checkpoint: LoadedCheckpoint) -> dict[str, Tensor]:
    metadata = checkpoint.metadata
    weights = {
        name: tensor
        for name, tensor in metadata.stored_weights().items()
        if tensor.dtype.castable and tensor.numel and tensor.role != "buffer"
        if not is_buffer_name(name) and not (is_rebuilt_buffer(name) and len(tensor.shape) != 1)
    }
    damaged = [*metadata.completeness.absent, *(name for name in weights if not _is_intact(weights[name], checkpoint))]
    needs_restoring = checkpoint.seal_check and checkpoint.seal_check.restored_files
    if damaged or needs_restoring or not metadata.completeness.all_names_known:
        errors = only_errors(all_findings(metadata, checkpoint.damage))
        raise ShardmendError(errors[0].message if errors else f"The data of {format_names(damaged)} is damaged.")
    if not weights:
        raise ShardmendError("It has no floating-point weights.")
    return weights


def _read_states(checkpoint: LoadedCheckpoint, optimizers: list[OptimizerState]) -> Iterator[tuple[str, _State]]:
    """Yield the state of each member of the optimizers. Raise if any of it is damaged."""
    for optimizer in optimizers:
        states = {str(key): state for key, state in optimizer.state.items()}
        for group in optimizer.groups:
            beta1, beta2 = _betas_of(group) if is_adam(group, states) else (math.nan, math.nan)
            for key in map(str, group.members):
                state = states.get(key, {})
                moments = _float_tensor(state.get("exp_avg")), _float_tensor(state.get("exp_avg_sq"))
                if not all(_is_intact(moment, checkpoint) for moment in moments if moment):
                    raise ShardmendError(f"The optimizer's state in {optimizer.file} is damaged.")
                count = as_number(read_numbers(checkpoint.storage, optimizer.file, state, ["step"]).get("step"))
                # Plain SGD keeps no state for any parameter.
                has_state = bool(state) if any(states.values()) else math.nan
                yield key, _State(moments, Settings(1, has_state, math.nan if count is None else count, beta1, beta2))


def _infer_members(weights: Mapping[str, Tensor], states: Mapping[str, _State]) -> dict[str, _State]:
    """Return the weights that an optimizer without names must hold, since it has as many of their shape, or in all."""
    state_shapes = Counter(state.moments[0].shape for state in states.values() if state.moments[0])
    weight_shapes = Counter(weight.shape for weight in weights.values())
    members = {}
    for name, weight in weights.items():
        if state_shapes[weight.shape] == weight_shapes[weight.shape]:
            members[name] = _State((None, None), Settings(in_optimizer=1, has_state=1))
        elif len(states) == len(weights):
            members[name] = _State((None, None), Settings(in_optimizer=1))
    return members


def _float_tensor(value: object) -> Tensor | None:
    return value if isinstance(value, Tensor) and value.dtype.castable and value.numel else None


def _betas_of(group: ParamGroup) -> tuple[float, float]:
    betas = group.settings["betas"]
    if not isinstance(betas, (list, tuple)) or len(betas) != 2:
        return math.nan, math.nan
    return as_number(betas[0]) or math.nan, as_number(betas[1]) or math.nan
