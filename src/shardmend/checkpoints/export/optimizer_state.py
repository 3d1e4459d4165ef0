"""`--optimizer`: the state of each parameter, under the name that the parameter has in the output."""

from collections.abc import Mapping

from shardmend.checkpoints.export.conversion import ExportPlan
from shardmend.checkpoints.formats import named_optimizer
from shardmend.checkpoints.formats.training_state import scalar
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.forms import conversion_to_trained_form, convert_optimizer, with_conversion
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.optimizer import read_scalars, refuse_partition_state, saved_optimizers
from shardmend.checkpoints.recovery.moments import parameters_with_lost_state, reset_lost_moments
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.tensors.optimizer import OptimizerState, ParamGroup
from shardmend.tensors.tensor import Tensor
from shardmend.tensors.views import Stored, View, invert, stored_views


def recover_optimizers(
    checkpoint: LoadedCheckpoint, base: BaseModel | None, *, reset: bool
) -> tuple[list[OptimizerState], list[Finding]]:
    """Return the optimizers with complete state, and findings on the moments that were reset to complete it."""
    damage = checkpoint.damage
    optimizers = saved_optimizers(checkpoint, damage.overlay(checkpoint.storage), base.config if base else None)
    lost = parameters_with_lost_state(optimizers, damage)
    if not lost:
        return optimizers, []
    if not reset:
        raise ShardmendError(
            f"The optimizer state of {format_names(lost)} is lost in {checkpoint.paths.path}.",
            "To continue with those moments reset, add --reset-moments.",
        )
    findings = []
    for optimizer in optimizers:
        findings += reset_lost_moments(checkpoint.storage, optimizer, damage)
    return optimizers, findings


def add_optimizer(plan: ExportPlan, checkpoint: LoadedCheckpoint, base: BaseModel | None, *, reset: bool) -> None:
    """Add the optimizer's tensors and the file with its parameter groups to a plan."""
    to_trained = conversion_to_trained_form(checkpoint)
    trained = with_conversion(checkpoint, to_trained)
    optimizers, findings = recover_optimizers(trained, base, reset=reset)
    weights, storage = checkpoint.metadata.weights, checkpoint.damage.overlay(checkpoint.storage)
    if trained is not checkpoint:  # the state was matched with the live weights, and the plan is of the stored ones
        to_stored = invert(to_trained, stored_views({name: view.shape for name, view in to_trained.items()}))
        optimizers = [convert_optimizer(storage, each, to_stored, trained.metadata.weights) for each in optimizers]
    conversion = _parameter_conversion(plan, weights)
    keys: dict[str, str] = {}
    numbers: dict[str, object] = {}
    groups = []
    for optimizer in optimizers:
        refuse_partition_state(optimizer, checkpoint.metadata)
        converted = convert_optimizer(storage, optimizer, conversion, weights)
        for parameter, state in converted.state.items():
            for state_key, value in state.items():
                assert isinstance(value, (Tensor, int, float))
                name = f"{parameter}.{state_key}"
                keys[name] = f"{state_key} of {parameter}"
                if not isinstance(value, Tensor):
                    numbers[name] = value
                plan.extra_tensors[keys[name]] = value if isinstance(value, Tensor) else scalar(value)
        for settings, members in converted.groups:
            groups.append(ParamGroup(read_scalars(storage, optimizer.file, settings, keys=settings), members))
    groups_file = named_optimizer.GROUPS_FILE
    plan.keys_by_file_prefix[named_optimizer.STEM] = keys
    was_converted = plan.is_converted or trained is not checkpoint
    rendered = named_optimizer.render_groups(groups, numbers, was_converted=was_converted)
    plan.small_files = {groups_file: rendered} | plan.small_files
    plan.findings += findings
    omitted = {key for settings, _ in groups for key, value in settings.items() if not named_optimizer.is_plain(value)}
    if omitted:
        message = f"JSON cannot hold the setting {format_names(sorted(omitted))}, so {groups_file} lacks it."
        plan.findings.append(catalogue.NOT_INCLUDED(message, checkpoint.paths.path, severity="warning"))


def _parameter_conversion(plan: ExportPlan, weights: Mapping[str, Tensor]) -> dict[str, View]:
    """Return the output's weights as views of the parameters. Tied weights are one parameter, with one name."""
    conversion: dict[str, View] = {}
    names_by_parameter: dict[str, str] = {}
    for name, key in (pair for keys in plan.keys_by_file_prefix.values() for pair in keys.items()):
        if key in plan.views:
            conversion[name] = plan.views[key]
        elif key in weights and weights[key].tied_to:
            names_by_parameter.setdefault(str(weights[key].tied_to), name)
        elif key in weights:
            names_by_parameter[key] = name
    return conversion | {name: Stored(weights[key].shape, key) for key, name in names_by_parameter.items()}
