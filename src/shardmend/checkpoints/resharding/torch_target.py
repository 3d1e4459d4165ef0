"""The targets that torch's own optimizers load: DCP, and plain files for `torch.load`."""

from dataclasses import replace

from shardmend.checkpoints.formats.dcp.writer import write_dcp
from shardmend.checkpoints.formats.optimizer_kinds import optimizer_count
from shardmend.checkpoints.formats.torch_targets import extras_of, write_torch
from shardmend.checkpoints.formats.training_state import Files, TrainingState
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.resharding import adaptation
from shardmend.checkpoints.resharding.adaptation import Target, has_weight_decay, with_advice, with_groups
from shardmend.checkpoints.resharding.resume_call import ResumeCall, recorded_optimizer_class
from shardmend.frameworks import deepspeed_config
from shardmend.frameworks.batch import Batch
from shardmend.models.families import Config
from shardmend.tensors.optimizer import ParamGroup


class DcpTarget(Target):
    """`torch.distributed.checkpoint`, which restores by name on any number of ranks."""

    name, label = "dcp", "DCP"

    def adapt(self, training: TrainingState, source: LoadedCheckpoint, batch: Batch | None) -> TrainingState:
        return _adapt_to_torch(training, source)

    def lay_out(self, training: TrainingState, ranks: int) -> Files:
        return write_dcp(training, ranks)

    def resume_call(self, training: TrainingState, path: str) -> ResumeCall:
        call = _resume_call(training, path)
        return replace(call, remark="with FSDP's SHARDED_STATE_DICT") if training.loop else call


class TorchFilesTarget(Target):
    """The files of `torch.save`, from which an optimizer restores by position."""

    name, label = "torch", "torch files"

    def adapt(self, training: TrainingState, source: LoadedCheckpoint, batch: Batch | None) -> TrainingState:
        training = _adapt_to_torch(training, source)
        if training.engine and training.loop != "trainer" and _has_frozen_parameters(training):
            # torch's optimizers count frozen parameters among their positions, and DeepSpeed has dropped those.
            message = "The optimizer's file lists only trained parameters, so give the optimizer no frozen ones."
            return with_advice(training, message)
        return training

    def lay_out(self, training: TrainingState, ranks: int) -> Files:
        return write_torch(training, ranks)

    def resume_call(self, training: TrainingState, path: str) -> ResumeCall:
        call = _resume_call(training, path)
        if training.loop or training.is_full_fsdp or call.optimizer_count != 1 or call.scheduler_count > 1:
            return call
        return replace(call, loader="torch", model_argument="strict=False" if training.omits_frozen else None)


def _resume_call(training: TrainingState, path: str) -> ResumeCall:
    if training.loop:
        return ResumeCall(training.loop, path, optimizer_class=training.optimizer_class)
    return ResumeCall.by_shardmend(path, optimizer_count(training.groups), extras_of(training))


def _adapt_to_torch(training: TrainingState, source: LoadedCheckpoint) -> TrainingState:
    if training.engine is None:
        return replace(training, optimizer_class=recorded_optimizer_class(source))
    optimizer_type = deepspeed_config.optimizer_type(training.engine.config)
    training = _warn_of_different_adam(adaptation.add_adam_mode(training))
    if training.loop == "trainer" and optimizer_type:
        training = adaptation.split_for_trainer(training, optimizer_type, source.config)
    elif training.loop == "trainer" and len(training.groups) == 1:
        training = _restore_empty_group(training, source.config)
    return adaptation.convert_deepspeed_scheduler(training)


def _warn_of_different_adam(training: TrainingState) -> TrainingState:
    """Warn if torch's AdamW, which most scripts build, would not take the same steps as the run's Adam."""
    for group in training.groups:
        if group.settings.get("bias_correction") is False:
            return with_advice(training, "The run's Adam had no bias correction, but torch's Adams always apply it.")
        is_coupled = group.settings.get("decoupled_weight_decay") is False and has_weight_decay(group)
        if is_coupled and training.loop != "trainer":
            message = "The run added weight decay to the gradient. Resume with torch.optim.Adam, not AdamW."
            return with_advice(training, message)
    return training


def _restore_empty_group(training: TrainingState, config: Config | None) -> TrainingState:
    """Put back the Trainer's group that DeepSpeed dropped for being empty, as it is when only LoRA is trained."""
    group, decay = training.groups[0], set(adaptation.decay_by_name(training, config).values())
    if {True, False} <= decay:  # the script built this optimizer, and will do so again
        return training
    if True in decay or has_weight_decay(group):
        return with_groups(training, [group, ParamGroup(group.settings | {"weight_decay": 0.0}, [])])
    if False in decay:
        return with_groups(training, [ParamGroup(group.settings, []), group])
    reason = "DeepSpeed dropped one of the Trainer's two parameter groups, and no file shows which"
    raise training.refusal("a checkpoint for the Trainer's optimizer", reason, adaptation.RESUME_HINT)


def _has_frozen_parameters(training: TrainingState) -> bool:
    trained = {name for group in training.groups for name in group.members}
    parameters = {name for name, each in training.weights.items() if each.role == "parameter" and not each.tied_to}
    return training.omits_frozen or not parameters <= trained
