"""The interface of a resharding target, and the changes to a training state that several targets share.

The Trainer builds two parameter groups, with and without weight decay. An optimizer that DeepSpeed builds from its
config has one, and DeepSpeed drops an empty group. So the groups change when a Trainer's run enters or leaves
DeepSpeed, but no parameter's settings ever do. Each step returns a new state, and leaves its argument as it was.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from shardmend.checkpoints.formats.optimizer_kinds import is_adam
from shardmend.checkpoints.formats.training_state import Files, TrainingState
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.resharding.resume_call import TORCH_OPTIMIZERS, ResumeCall
from shardmend.findings import catalogue
from shardmend.findings.finding import Severity
from shardmend.findings.formatting import format_names, shorten
from shardmend.frameworks import deepspeed_config
from shardmend.frameworks.batch import Batch
from shardmend.frameworks.saved_state import PER_GROUP_SCHEDULER_KEYS
from shardmend.models.families import Config
from shardmend.models.weight_decay import decayed_by_name
from shardmend.tensors.optimizer import OptimizerState, ParamGroup, ParamKey, as_number

RESUME_HINT = "In your own training loop, skip `reshard` and call `shardmend.training.resume` on the source."


class Target(ABC):
    """A format that `reshard` can write, with what its framework needs in order to resume."""

    name: str
    """The value of `reshard --to`."""
    label: str
    """The format's name for people."""
    zero_stage: int | None = None
    """Set for ZeRO, whose files load only on the number of ranks that they were written for."""

    def refuse_unsupported(self, source: LoadedCheckpoint, optimizer: OptimizerState) -> None:  # noqa: B027
        """Raise `ShardmendError` if the metadata already shows that this format cannot hold the run."""

    @abstractmethod
    def adapt(self, training: TrainingState, source: LoadedCheckpoint, batch: Batch | None) -> TrainingState:
        """Return the state with the groups, scheduler and config that the resumed job will have."""

    @abstractmethod
    def lay_out(self, training: TrainingState, ranks: int) -> Files:
        """Return the files that hold an adapted state."""

    @abstractmethod
    def resume_call(self, training: TrainingState, path: str) -> ResumeCall:
        """Return the call that resumes from an adapted state, once it is written to `path`."""


def with_advice(
    training: TrainingState, message: str, severity: Severity = "warning", fix: str | None = None
) -> TrainingState:
    """Return the state with a finding on how the resumed job has to be set up."""
    finding = catalogue.RESUME_SETTING(message, training.path, fix=fix, severity=severity)
    return replace(training, findings=[*training.findings, finding])


def with_scheduler(training: TrainingState, scheduler: object) -> TrainingState:
    """Return the state with another scheduler state."""
    return replace(training, extras=training.extras | {"lr_scheduler": scheduler})


def with_groups(training: TrainingState, groups: list[ParamGroup], old_index: int = 0) -> TrainingState:
    """Return the state with new groups, which all follow the schedule of the old group at `old_index`."""
    scheduler = training.extras.get("lr_scheduler")
    if isinstance(scheduler, dict):
        scheduler = dict(scheduler)
        for key in PER_GROUP_SCHEDULER_KEYS:
            if isinstance(scheduler.get(key), list) and len(scheduler[key]) > old_index:
                scheduler[key] = [scheduler[key][old_index]] * len(groups)
        training = with_scheduler(training, scheduler)
    return replace(training, groups=groups)


def has_weight_decay(group: ParamGroup) -> bool:
    """Return whether a group's weight decay is set and not zero."""
    return bool(as_number(group.settings.get("weight_decay")))


def decay_by_name(training: TrainingState, config: Config | None) -> dict[ParamKey, bool | None]:
    """Return whether the Trainer would decay each parameter of the first group, or None where that is unknown."""
    shapes = {name: tensor.shape for name, tensor in training.weights.items()}
    decayed = decayed_by_name(shapes, config)
    return {name: decayed[str(name)] for name in training.groups[0].members if name in shapes}


def add_adam_mode(training: TrainingState) -> TrainingState:
    """Add `decoupled_weight_decay` where the run's DeepSpeed config proves it. DeepSpeed's Adams do not save it."""
    engine = training.engine
    is_decoupled = deepspeed_config.saved_adam_w_mode(engine.config, engine.version) if engine else None
    if is_decoupled is None:
        return training
    return with_adam_defaults(training, lambda _: {"decoupled_weight_decay": is_decoupled})


def with_adam_defaults(training: TrainingState, defaults: Callable[[ParamGroup], dict[str, object]]) -> TrainingState:
    """Return the state with default settings added to each group that belongs to an Adam."""
    groups = [
        group._replace(settings=defaults(group) | group.settings) if is_adam(group, training.state) else group
        for group in training.groups
    ]
    return replace(training, groups=groups)


def split_for_trainer(training: TrainingState, optimizer_type: str, config: Config | None) -> TrainingState:
    """Split the one group of a DeepSpeed config's optimizer into the Trainer's two, which both keep its settings.

    If the Trainer's optimizer is not proved to fit, the group stays, and `optimizer_class` names the one to use.
    """
    if len(training.groups) != 1 or optimizer_type not in TORCH_OPTIMIZERS:
        reason = f"only DeepSpeed can build its {shorten(optimizer_type, 40)} optimizer with these parameter groups"
        raise training.refusal("a checkpoint for the Trainer's optimizer", reason, RESUME_HINT)
    group, class_name = training.groups[0], TORCH_OPTIMIZERS[optimizer_type]
    if optimizer_type in ("adam", "adamw"):
        is_decoupled = group.settings.get("decoupled_weight_decay")
        class_name = "Adam" if is_decoupled is False and has_weight_decay(group) else "AdamW"
        if is_decoupled is None and has_weight_decay(group):
            message = "This release of DeepSpeed did not save `adam_w_mode`, so its default, AdamW, is assumed."
            training = with_advice(training, message)
    decay = decay_by_name(training, config)
    if class_name != "AdamW":
        reason = f"The run's optimizer was {class_name}, but the Trainer builds AdamW."
    elif unknown := [str(name) for name in decay if decay[name] is None]:
        reason = f"No file shows whether the Trainer would apply weight decay to {format_names(unknown)}."
    else:
        decayed, others = [name for name in decay if decay[name]], [name for name in decay if not decay[name]]
        return with_groups(training, [group._replace(members=decayed), group._replace(members=others)])
    message = (
        f"{reason} The run's one parameter group is kept, so give the Trainer a torch.optim.{class_name} with one."
    )
    return with_advice(replace(training, optimizer_class=class_name), message)


def convert_deepspeed_scheduler(training: TrainingState) -> TrainingState:
    """Turn the step count of DeepSpeed's scheduler, which is all that it saves, into a torch scheduler's state."""
    scheduler = training.extras.get("lr_scheduler")
    if not isinstance(scheduler, dict) or type(scheduler.get("last_batch_iteration")) is not int:
        return training
    steps = scheduler["last_batch_iteration"] + 1
    rates = [as_number(group.settings.get("lr")) for group in training.groups]
    entries = {"last_epoch": steps, "_step_count": steps + 1, "_last_lr": rates, "lr_lambdas": [None] * len(rates)}
    message = f"DeepSpeed's scheduler saved only its step, {steps}. Give the resumed job the same schedule."
    if training.loop is None:
        message += " In dcp.load, ask only for its last_epoch."
    return with_advice(with_scheduler(training, scheduler | entries), message)
