"""The global batch of a run, and how to keep it on another number of ranks."""

import contextlib
from typing import Any

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchOpener
from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.findings.errors import ShardmendError
from shardmend.frameworks.batch import Batch
from shardmend.frameworks.trainer import RNG_STATE_FILE
from shardmend.storage.base import join
from shardmend.storage.text import read_json

_LARGEST = 10**9


def _count(value: object) -> int:
    """0 for "auto", and for anything else that is no count."""
    return int(value) if isinstance(value, (int, float)) and 1 <= value <= _LARGEST else 0


def _batch(micro_batch: object, accumulation: object, ranks: object) -> Batch | None:
    batch = Batch(_count(micro_batch), _count(accumulation), _count(ranks))
    return batch if 0 < batch.samples <= _LARGEST else None


def _json(checkpoint: LoadedCheckpoint, name: str) -> dict[str, Any]:
    try:
        return read_json(checkpoint.storage, join(checkpoint.paths.home, name))
    except ShardmendError:
        return {}


def read_reshard_record(checkpoint: LoadedCheckpoint) -> dict[str, Any]:
    """What `reshard` noted, if it wrote this checkpoint. The Trainer's own files then tell of the run before."""
    noted = _json(checkpoint, manifest.NAME).get("resume")
    return noted if isinstance(noted, dict) else {}


def count_data_ranks(checkpoint: LoadedCheckpoint) -> int | None:
    """How many ranks saw different data."""
    if checkpoint.metadata.training.engine:
        return checkpoint.metadata.training.engine.data_ranks
    states = sum(bool(RNG_STATE_FILE.fullmatch(name)) for name in checkpoint.storage.listing(checkpoint.paths.home))
    return _count(read_reshard_record(checkpoint).get("ranks")) or states or checkpoint.metadata.world_size


def read_batch(checkpoint: LoadedCheckpoint) -> Batch | None:
    ranks = count_data_ranks(checkpoint) or 0
    if engine := checkpoint.metadata.training.engine:
        keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
        samples, micro_batch, accumulation = (_count(engine.config.get(key)) for key in keys)
        micro_batch = micro_batch or samples // ranks // (accumulation or 1)
        if batch := _batch(micro_batch, accumulation or samples // ranks // (micro_batch or 1) or 1, ranks):
            return batch
    if isinstance(noted := read_reshard_record(checkpoint).get("batch"), dict):
        return _batch(noted.get("micro_batch"), noted.get("accumulation"), noted.get("ranks"))
    arguments = read_training_arguments(checkpoint)
    # The state has the size that `auto_find_batch_size` came down to.
    found = _json(checkpoint, "trainer_state.json").get("train_batch_size")
    per_device = found or arguments.get("per_device_train_batch_size")
    return _batch(per_device, arguments.get("gradient_accumulation_steps"), ranks)


def read_training_arguments(checkpoint: LoadedCheckpoint) -> dict[str, Any]:
    """Return the Trainer's arguments, or nothing if the checkpoint has none that can be read."""
    path = join(checkpoint.paths.home, "training_args.bin")
    with contextlib.suppress(ShardmendError), checked.parsing(path):
        return dict(TorchOpener(checkpoint.storage).open(path).value.attributes)
    return {}
