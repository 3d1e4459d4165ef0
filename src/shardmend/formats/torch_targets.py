"""Writing for torch's own loaders: plain files for `torch.load`, and what DCP's writer shares with them."""

from shardmend.containers.inert_pickle import Ordered
from shardmend.containers.torch_writer import stored
from shardmend.formats.deepspeed import scaler
from shardmend.formats.snapshot import Files, Snapshot, as_saved, torch_file
from shardmend.formats.torch_state import EXTRAS_FILE, FSDP_FULL
from shardmend.tensors.description import Tensor
from shardmend.tensors.names import is_adapter_name, saved_by_peft
from shardmend.tensors.training import Group


def _groups(snapshot: Snapshot, target: str) -> list[Group]:
    """Return the groups with the settings that the run saved. torch's optimizers fill in any others as they load."""
    if not all(group.settings for group in snapshot.groups):
        reason = "it was saved with elastic_checkpoint, which keeps none of the optimizer's settings"
        raise snapshot.refusal(target, reason, "For the moments alone, use `shardmend merge --optimizer`.")
    return [Group(as_saved(settings), members) for settings, members in snapshot.groups]


def saves_only_adapter(snapshot: Snapshot) -> bool:
    """The Trainer resumes a PEFT model from the adapter alone, under the names that PEFT saves."""
    return snapshot.loop == "trainer" and any(map(is_adapter_name, snapshot.weights))


def saved_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {saved_by_peft(name)[0]: tensor for name, tensor in weights.items() if ".original_module." not in name}


def extras_of(snapshot: Snapshot) -> dict[str, object]:
    extras = {key: value for key, value in snapshot.extras.items() if value is not None}
    return extras | ({"scaler": state} if (state := scaler.for_torch(snapshot.engine)) else {})


def scheduler_file(snapshot: Snapshot) -> str:
    return "scheduler.bin" if snapshot.loop == "accelerate" else "scheduler.pt"


def extra_files(snapshot: Snapshot) -> Files:
    """The scheduler and the scaler where the Trainer and Accelerate look for them, and the rest in one file."""
    extras, files = extras_of(snapshot), Files()
    names = {"lr_scheduler": scheduler_file(snapshot), "scaler": "scaler.pt"}
    for key in [key for key in names if key in extras]:
        files |= torch_file(names[key], extras.pop(key))
    return files | (torch_file(EXTRAS_FILE, extras) if extras else {})


def optimizer_by_name(snapshot: Snapshot, target: str) -> dict[str, object]:
    """As FSDP and `get_state_dict` give it."""
    return {
        "state": {name: as_saved(state) for name, state in snapshot.state.items()},
        "param_groups": [settings | {"params": list(members)} for settings, members in _groups(snapshot, target)],
    }


def _state_dict(weights: dict[str, Tensor]) -> Ordered:
    entries = {name: stored(tensor) for name, tensor in weights.items()}
    return Ordered((name, entries.get(tensor.tied_to or name, entries[name])) for name, tensor in weights.items())


def write_torch(snapshot: Snapshot, _: int) -> Files:
    if snapshot.is_full_fsdp:
        model = saved_names(snapshot.weights) if saves_only_adapter(snapshot) else snapshot.weights
        files = torch_file("optimizer.bin", optimizer_by_name(snapshot, "torch files")) | extra_files(snapshot)
        return files | torch_file(FSDP_FULL, _state_dict(model))
    snapshot.require_order("torch files")
    groups = _groups(snapshot, "torch files")
    places = {name: place for place, name in enumerate(name for group in groups for name in group.members)}
    optimizer = {
        "state": {
            place: as_saved(snapshot.state[str(name)]) for name, place in places.items() if name in snapshot.state
        },
        "param_groups": [
            settings | {"params": [places[name] for name in members], "param_names": list(members)}
            for settings, members in groups
        ],
    }
    files = torch_file("optimizer.bin" if snapshot.loop == "accelerate" else "optimizer.pt", optimizer)
    return files | extra_files(snapshot) | torch_file("pytorch_model.bin", _state_dict(snapshot.weights))
