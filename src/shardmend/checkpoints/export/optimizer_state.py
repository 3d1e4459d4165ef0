"""`--optimizer`: the state of each parameter, under the name that the parameter has in the output."""

from shardmend.checkpoints.export.conversion import ExportPlan
from shardmend.checkpoints.formats import named_optimizer
from shardmend.checkpoints.formats.training_state import scalar
from shardmend.checkpoints.loading.auxiliary_files import read_model_config
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.optimizer import read_scalars, refuse_partition_state, saved_optimizers
from shardmend.checkpoints.recovery.moments import parameters_with_lost_state, reset_lost_moments
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.tensors.optimizer import OptimizerState, ParamGroup
from shardmend.tensors.tensor import Tensor


def recover_optimizers(
    checkpoint: LoadedCheckpoint, base: BaseModel | None, *, reset: bool
) -> tuple[list[OptimizerState], list[Finding]]:
    """Return the optimizers with complete state, and findings on the moments that were reset to complete it."""
    damage = checkpoint.damage
    base_config = read_model_config(base.folder.storage, base.folder.path) if base else None
    optimizers = saved_optimizers(checkpoint, damage.patch(checkpoint.storage), base_config[0] if base_config else None)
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
    optimizers, findings = recover_optimizers(checkpoint, base, reset=reset)
    weights, storage = checkpoint.metadata.weights, checkpoint.damage.patch(checkpoint.storage)
    output_names = {key: name for keys in plan.keys_by_stem.values() for name, key in reversed(keys.items())}
    tied_names = {weights[key].tied_to or key: name for key, name in output_names.items() if key in weights}
    output_names = tied_names | output_names
    keys: dict[str, str] = {}
    numbers: dict[str, object] = {}
    groups = []
    for optimizer in optimizers:
        refuse_partition_state(optimizer, checkpoint.metadata)
        for parameter, state in optimizer.state.items():
            for state_key, value in state.items():
                assert isinstance(value, (Tensor, int, float))
                name = f"{output_names.get(str(parameter), parameter)}.{state_key}"
                keys[name] = f"{state_key} of {parameter}"
                if not isinstance(value, Tensor):
                    numbers[name] = value
                plan.extra_tensors[keys[name]] = value if isinstance(value, Tensor) else scalar(value)
        for settings, members in optimizer.groups:
            renamed = [output_names.get(str(member), member) for member in members]
            groups.append(ParamGroup(read_scalars(storage, optimizer.file, settings, settings), renamed))
    groups_file = named_optimizer.GROUPS_FILE
    plan.keys_by_stem[named_optimizer.STEM] = keys
    plan.small_files = {groups_file: named_optimizer.render_groups(groups, numbers)} | plan.small_files
    plan.findings += findings
    omitted = {key for settings, _ in groups for key, value in settings.items() if not named_optimizer.is_plain(value)}
    if omitted:
        message = f"JSON cannot hold the setting {format_names(sorted(omitted))}, so {groups_file} lacks it."
        plan.findings.append(catalogue.NOT_INCLUDED(message, checkpoint.paths.path, severity="warning"))
