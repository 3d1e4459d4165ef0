"""Reading the files in which Transformers' Trainer describes a checkpoint."""

from typing import Any

from shardmend.checkpoints.containers.inert_pickle import Instance
from shardmend.checkpoints.containers.torch_file import TorchOpener
from shardmend.findings.errors import DamagedFileError, ShardmendError
from shardmend.frameworks import trainer
from shardmend.storage.base import Storage, join
from shardmend.storage.text import read_json


def trainer_step(storage: Storage, folder: str) -> int | None:
    """Return the step in a folder's `trainer_state.json`, if it has a readable one."""
    try:
        return trainer.TrainerState(read_json(storage, join(folder, trainer.STATE_FILE))).step
    except DamagedFileError:
        return None


def may_have_skipped_steps(storage: Storage, folder: str) -> bool:
    """Return whether the Trainer ran in fp16. Many releases of Transformers 4 did not save the loss scaler."""
    if storage.stat(join(folder, trainer.SCALER_FILE)):
        return True
    return read_arguments(storage, folder).get("fp16") is True


def read_arguments(storage: Storage, folder: str) -> dict[str, Any]:
    """Return the attributes of a folder's `TrainingArguments`, or none if it has no readable ones."""
    try:
        arguments = TorchOpener(storage).open(join(folder, trainer.ARGUMENTS_FILE)).value
    except ShardmendError:
        return {}
    return dict(arguments.attributes) if isinstance(arguments, Instance) else {}
