"""Reads the settings of the run that saved a checkpoint: its ranks, its batch and the Trainer's arguments."""

from typing import Any

from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.formats.trainer_state import read_arguments
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.findings.errors import ShardmendError
from shardmend.frameworks import deepspeed_config, trainer
from shardmend.frameworks.batch import Batch, as_count
from shardmend.storage.base import join
from shardmend.storage.text import read_json


def read_reshard_record(checkpoint: LoadedCheckpoint) -> dict[str, Any]:
    """Return what `reshard` recorded, if it wrote this checkpoint. The Trainer's files then describe the old run."""
    record = _read_json_or_empty(checkpoint, manifest.NAME).get("resume")
    return record if isinstance(record, dict) else {}


def count_data_ranks(checkpoint: LoadedCheckpoint) -> int | None:
    """Return the number of data-parallel ranks, or None if the files do not say."""
    if engine := checkpoint.metadata.training.engine:
        return engine.data_ranks
    rng_files = list(filter(trainer.RNG_STATE_FILE.fullmatch, checkpoint.storage.listing(checkpoint.paths.folder)))
    return as_count(read_reshard_record(checkpoint).get("ranks")) or len(rng_files) or checkpoint.metadata.world_size


def read_batch(checkpoint: LoadedCheckpoint) -> Batch | None:
    """Return the global batch from DeepSpeed's config, `reshard`'s record or the Trainer's files, or None."""
    ranks, engine = count_data_ranks(checkpoint), checkpoint.metadata.training.engine
    if engine and (batch := deepspeed_config.stated_batch(engine.config, ranks).resolve()):
        return batch
    if isinstance(recorded := read_reshard_record(checkpoint).get("batch"), dict):
        return Batch.parse(recorded.get("micro_batch"), recorded.get("accumulation"), recorded.get("ranks"))
    state = trainer.TrainerState(_read_json_or_empty(checkpoint, trainer.STATE_FILE))
    return trainer.training_batch(state, read_training_arguments(checkpoint), ranks)


def read_training_arguments(checkpoint: LoadedCheckpoint) -> dict[str, Any]:
    """Return the Trainer's arguments, which are empty if the checkpoint has none that can be read."""
    return read_arguments(checkpoint.storage, checkpoint.paths.folder)


def _read_json_or_empty(checkpoint: LoadedCheckpoint, name: str) -> dict[str, Any]:
    try:
        return read_json(checkpoint.storage, join(checkpoint.paths.folder, name))
    except ShardmendError:
        return {}
