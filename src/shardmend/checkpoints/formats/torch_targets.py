"""Writing for torch's own loaders: plain files for `torch.load`, and what DCP's writer shares with them."""

from shardmend.checkpoints.containers.inert_pickle import Ordered
from shardmend.checkpoints.containers.torch_writer import stored
from shardmend.checkpoints.formats.deepspeed import scaler
from shardmend.checkpoints.formats.torch_state import EXTRAS_FILE, FSDP_FULL
from shardmend.checkpoints.formats.training_state import Files, TrainingState, as_saved, torch_file
from shardmend.models.names import is_adapter_name, peft_saved_name
from shardmend.tensors.optimizer import ParamGroup
from shardmend.tensors.tensor import Tensor


def _groups(training_state: TrainingState, target: str) -> list[ParamGroup]:
    """Return the groups with the settings that the run saved. torch's optimizers fill in any others as they load."""
    if not all(group.settings for group in training_state.groups):
        reason = "it was saved with elastic_checkpoint, which keeps none of the optimizer's settings"
        raise training_state.refusal(target, reason, "For the moments alone, use `shardmend merge --optimizer`.")
    return [ParamGroup(as_saved(settings), members) for settings, members in training_state.groups]


def saves_only_adapter(training_state: TrainingState) -> bool:
    """The Trainer resumes a PEFT model from the adapter alone, under the names that PEFT saves."""
    return training_state.loop == "trainer" and any(map(is_adapter_name, training_state.weights))


def saved_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {peft_saved_name(name)[0]: tensor for name, tensor in weights.items() if ".original_module." not in name}


def extras_of(training_state: TrainingState) -> dict[str, object]:
    extras = {key: value for key, value in training_state.extras.items() if value is not None}
    return extras | ({"scaler": state} if (state := scaler.for_torch(training_state.engine)) else {})


def scheduler_file(training_state: TrainingState) -> str:
    return "scheduler.bin" if training_state.loop == "accelerate" else "scheduler.pt"


def extra_files(training_state: TrainingState) -> Files:
    """The scheduler and the scaler where the Trainer and Accelerate look for them, and the rest in one file."""
    extras, files = extras_of(training_state), Files()
    names = {"lr_scheduler": scheduler_file(training_state), "scaler": "scaler.pt"}
    for key in [key for key in names if key in extras]:
        files |= torch_file(names[key], extras.pop(key))
    return files | (torch_file(EXTRAS_FILE, extras) if extras else {})


def optimizer_by_name(training_state: TrainingState, target: str) -> dict[str, object]:
    """As FSDP and `get_state_dict` give it."""
    return {
        "state": {name: as_saved(state) for name, state in training_state.state.items()},
        "param_groups": [settings | {"params": list(members)} for settings, members in _groups(training_state, target)],
    }


def _state_dict(weights: dict[str, Tensor]) -> Ordered:
    entries = {name: stored(tensor) for name, tensor in weights.items()}
    return Ordered((name, entries.get(tensor.tied_to or name, entries[name])) for name, tensor in weights.items())


def write_torch(training_state: TrainingState, _: int) -> Files:
    if training_state.is_full_fsdp:
        model = saved_names(training_state.weights) if saves_only_adapter(training_state) else training_state.weights
        files = torch_file("optimizer.bin", optimizer_by_name(training_state, "torch files")) | extra_files(
            training_state
        )
        return files | torch_file(FSDP_FULL, _state_dict(model))
    training_state.require_order("torch files")
    groups = _groups(training_state, "torch files")
    places = {name: place for place, name in enumerate(name for group in groups for name in group.members)}
    optimizer = {
        "state": {
            place: as_saved(training_state.state[str(name)])
            for name, place in places.items()
            if name in training_state.state
        },
        "param_groups": [
            settings | {"params": [places[name] for name in members], "param_names": list(members)}
            for settings, members in groups
        ],
    }
    files = torch_file("optimizer.bin" if training_state.loop == "accelerate" else "optimizer.pt", optimizer)
    return files | extra_files(training_state) | torch_file("pytorch_model.bin", _state_dict(training_state.weights))
