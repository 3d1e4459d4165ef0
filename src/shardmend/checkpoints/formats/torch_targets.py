"""Writing plain files for `torch.load`. DCP's writer uses the same state dicts, scheduler file and scaler file."""

from shardmend.checkpoints.containers.inert_pickle import Ordered
from shardmend.checkpoints.containers.torch_writer import stored
from shardmend.checkpoints.formats.deepspeed import scaler
from shardmend.checkpoints.formats.torch_state import EXTRAS_FILE, FSDP_FULL
from shardmend.checkpoints.formats.training_state import Files, TrainingState, for_pickling, torch_file
from shardmend.frameworks import trainer
from shardmend.models.names import is_adapter_name, peft_saved_name
from shardmend.tensors.optimizer import ParamGroup
from shardmend.tensors.tensor import Tensor

_TARGET = "torch files"


def write_torch(training: TrainingState, _ranks: int) -> Files:
    """Return the files of an unsharded checkpoint, which is the same for any number of ranks."""
    if training.is_full_fsdp:
        files = torch_file(trainer.ACCELERATE_OPTIMIZER_FILE, optimizer_by_name(training, _TARGET))
        return files | extra_files(training) | torch_file(FSDP_FULL, _state_dict_with_ties(fsdp_weights(training)))
    optimizer_file = trainer.ACCELERATE_OPTIMIZER_FILE if training.loop == "accelerate" else trainer.OPTIMIZER_FILE
    files = torch_file(optimizer_file, _optimizer_by_position(training)) | extra_files(training)
    return files | torch_file("pytorch_model.bin", _state_dict_with_ties(training.weights))


def fsdp_weights(training: TrainingState) -> dict[str, Tensor]:
    """Return the weights as an FSDP job loads them. For a PEFT model, the Trainer wants the names that PEFT saves."""
    weights = training.weights
    if training.loop != "trainer" or not any(map(is_adapter_name, weights)):
        return weights
    return {peft_saved_name(name)[0]: tensor for name, tensor in weights.items() if ".original_module." not in name}


def extras_of(training: TrainingState) -> dict[str, object]:
    """Return the extra state to write, with DeepSpeed's loss scaler converted to torch's."""
    extras = {key: value for key, value in training.extras.items() if value is not None}
    if scaler_state := scaler.for_torch(training.engine):
        extras["scaler"] = scaler_state
    return extras


def scheduler_file(training: TrainingState) -> str:
    """Return the name of the file from which the resumed job loads its scheduler."""
    return trainer.ACCELERATE_SCHEDULER_FILE if training.loop == "accelerate" else trainer.SCHEDULER_FILE


def extra_files(training: TrainingState) -> Files:
    """Return the scheduler's and the scaler's files as the Trainer and Accelerate name them, and one for the rest."""
    extras, files = extras_of(training), Files()
    for key, name in (("lr_scheduler", scheduler_file(training)), ("scaler", trainer.SCALER_FILE)):
        if key in extras:
            files |= torch_file(name, extras.pop(key))
    if extras:
        files |= torch_file(EXTRAS_FILE, extras)
    return files


def optimizer_by_name(training: TrainingState, target: str) -> dict[str, object]:
    """Return the optimizer's state dict with parameter names as keys, as FSDP and `get_state_dict` give it."""
    return {
        "state": {name: for_pickling(state) for name, state in training.state.items()},
        "param_groups": [settings | {"params": list(members)} for settings, members in _groups(training, target)],
    }


def _optimizer_by_position(training: TrainingState) -> dict[str, object]:
    training.require_order(_TARGET)
    groups = _groups(training, _TARGET)
    positions = {name: index for index, name in enumerate(name for group in groups for name in group.members)}
    state = training.state
    return {
        "state": {index: for_pickling(state[str(name)]) for name, index in positions.items() if name in state},
        "param_groups": [
            settings | {"params": [positions[name] for name in members], "param_names": list(members)}
            for settings, members in groups
        ],
    }


def _groups(training: TrainingState, target: str) -> list[ParamGroup]:
    """Return the groups with the settings that the run saved. torch's optimizers fill in any others as they load."""
    if not all(group.settings for group in training.groups):
        reason = "it was saved with elastic_checkpoint, which keeps none of the optimizer's settings"
        raise training.refusal(target, reason, "For the moments alone, use `shardmend merge --optimizer`.")
    return [ParamGroup(for_pickling(settings), members) for settings, members in training.groups]


def _state_dict_with_ties(weights: dict[str, Tensor]) -> Ordered:
    entries = {name: stored(tensor) for name, tensor in weights.items()}
    return Ordered((name, entries.get(tensor.tied_to or name, entries[name])) for name, tensor in weights.items())
