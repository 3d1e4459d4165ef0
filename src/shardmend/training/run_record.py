"""Reads and writes `extra_state.pt`: the step, the notes that `save` keeps, and the script's plain values."""

from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import Instance
from shardmend.checkpoints.containers.torch_file import TorchOpener
from shardmend.checkpoints.formats.state_extraction import map_tensors
from shardmend.checkpoints.formats.torch_state import EXTRAS_FILE
from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.storage.base import Storage, join
from shardmend.tensors.tensor import unsharded_tensor

SCHEMA = 2
"""Schema 1 has no `_NOTES`, one scheduler at most, and no folder of extra state."""
_STEP, _LOSSES, _MODULES, _NOTES = "global_step", "recent_losses", "module_states", "shardmend"
KEYS = (_STEP, _LOSSES, _MODULES, _NOTES)


class RunRecord(NamedTuple):
    """The notes that `save` leaves for `resume`."""

    losses: list[float]
    """The last losses that a guard saw."""
    modules: dict[str, Any]
    """The `_extra_state` entries of the model that are the same on all ranks."""
    has_folder: bool
    """Whether there is a folder of extra state."""
    scheduled: list[str]
    """For each scheduler, the name of a parameter that its optimizer holds, or an empty string."""

    def entries(self, step: int) -> dict[str, Any]:
        """Return the entries to store in the file."""
        notes = {"schema": SCHEMA, "has_folder": self.has_folder, "scheduled": self.scheduled}
        return {_STEP: step, _LOSSES: self.losses, _MODULES: self.modules, _NOTES: notes}


def is_from_save(entries: dict[str, Any]) -> bool:
    """Return whether these are the entries of a file that `save` wrote, in any schema."""
    return _STEP in entries and _LOSSES in entries


def record_in(entries: dict[str, Any], path: str) -> RunRecord:
    """Parse the entries of a checkpoint. Those of another program's give an empty record."""
    if not is_from_save(entries):
        return RunRecord([], {}, has_folder=False, scheduled=[])
    with checked.parsing(path):
        notes = entries.get(_NOTES, {"schema": 1})
        if notes["schema"] > SCHEMA:
            raise UnreadableError(f"{path} was saved by a later release of shardmend.", "Upgrade shardmend.")
        losses = [loss for loss in entries[_LOSSES] if isinstance(loss, float)]
        modules = dict(entries.get(_MODULES, {}))
        return RunRecord(losses, modules, bool(notes.get("has_folder")), list(notes.get("scheduled", ())))


def read_entries(storage: Storage, folder: str) -> dict[str, Any]:
    """Read a folder's `extra_state.pt`, if it has one. A tensor of an unreadable kind spoils only its own entry."""
    path = join(folder, EXTRAS_FILE)
    if not storage.stat(path):
        return {}
    with checked.parsing(path):
        file = TorchOpener(storage).open(path)

        def tensor_of(value: Instance) -> object:
            try:
                return unsharded_tensor(file.array(value), "moment")
            except ShardmendError:
                return value

        return dict(map_tensors(file.value, tensor_of)) if isinstance(file.value, dict) else {}
