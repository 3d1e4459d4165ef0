"""`--optimizer`: the state of each parameter, under the name that the parameter has in the output."""

from shardmend.checkpoints.export.model import Export
from shardmend.checkpoints.formats import named_optimizer
from shardmend.checkpoints.formats.training_state import scalar
from shardmend.checkpoints.loading.auxiliary_files import config_in
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.optimizer import read_scalars, refuse_partition_state, saved_optimizers
from shardmend.checkpoints.recovery.moments import lost_state, reset_lost
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.tensors.optimizer import OptimizerState, ParamGroup
from shardmend.tensors.tensor import Tensor


def whole_optimizers(
    checkpoint: LoadedCheckpoint, base: BaseModel | None, *, reset: bool
) -> tuple[list[OptimizerState], list[Finding]]:
    """The optimizers with no gap in their state, and what it took."""
    damage = checkpoint.damage
    found = config_in(base.folder.storage, base.folder.path) if base else None
    optimizers = saved_optimizers(checkpoint, damage.mend(checkpoint.storage), found and found[0])
    if (lost := lost_state(optimizers, damage)) and not reset:
        raise ShardmendError(
            f"The optimizer's state of {format_names(lost)} is lost in {checkpoint.paths.path}.",
            "To go on with those moments reset, add --reset-moments.",
        )
    return optimizers, [found for held in optimizers if lost for found in reset_lost(checkpoint.storage, held, damage)]


def add_optimizer(export: Export, checkpoint: LoadedCheckpoint, base: BaseModel | None, *, reset: bool) -> None:
    optimizers, findings = whole_optimizers(checkpoint, base, reset=reset)
    weights, storage = checkpoint.metadata.weights, checkpoint.damage.mend(checkpoint.storage)
    names = {own: name for stem in export.stems.values() for name, own in reversed(stem.items())}
    names = {weights[own].tied_to or own: name for own, name in names.items() if own in weights} | names
    entries: dict[str, str] = {}
    numbers: dict[str, object] = {}
    groups = []
    for optimizer in optimizers:
        refuse_partition_state(optimizer, checkpoint.metadata)
        for name, state in optimizer.state.items():
            for key, value in state.items():
                assert isinstance(value, (Tensor, int, float))
                entry = f"{names.get(str(name), name)}.{key}"
                own = entries[entry] = f"{key} of {name}"
                if isinstance(value, Tensor):
                    export.tensors[own] = value
                else:
                    export.tensors[own], numbers[entry] = scalar(value), value
        for settings, members in optimizer.groups:
            renamed = [names.get(str(name), name) for name in members]
            groups.append(ParamGroup(read_scalars(storage, optimizer.file, settings, settings), renamed))
    export.stems[named_optimizer.STEM] = entries
    export.files = {named_optimizer.GROUPS_FILE: named_optimizer.render_groups(groups, numbers)} | export.files
    export.findings += findings
    omitted = {key for settings, _ in groups for key, value in settings.items() if not named_optimizer.is_plain(value)}
    if omitted:
        message = (
            f"JSON cannot hold the setting {format_names(sorted(omitted))}, so {named_optimizer.GROUPS_FILE} lacks it."
        )
        export.findings.append(catalogue.NOT_INCLUDED(message, checkpoint.paths.path, severity="warning"))
