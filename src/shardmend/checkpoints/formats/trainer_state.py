"""The Trainer's own record of a checkpoint."""

from shardmend.checkpoints.containers.inert_pickle import Instance
from shardmend.checkpoints.containers.torch_file import TorchOpener
from shardmend.findings.errors import DamagedFileError, ShardmendError
from shardmend.storage.base import Storage, join
from shardmend.storage.text import read_json


def trainer_step(storage: Storage, folder: str) -> int | None:
    """Return the step in a folder's `trainer_state.json`, if it has a readable one."""
    try:
        step = read_json(storage, join(folder, "trainer_state.json")).get("global_step")
    except DamagedFileError:
        return None
    return step if type(step) is int else None


def may_have_skipped_steps(storage: Storage, folder: str) -> bool:
    """Return whether the Trainer ran in fp16. Many releases of Transformers 4 did not save the loss scaler."""
    if storage.stat(join(folder, "scaler.pt")):
        return True
    try:
        arguments = TorchOpener(storage).open(join(folder, "training_args.bin")).value
    except ShardmendError:
        return False
    return isinstance(arguments, Instance) and arguments.attributes.get("fp16") is True
