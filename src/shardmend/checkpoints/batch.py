"""The global batch of a run, and how to keep it on another number of ranks."""

import contextlib
import re
from dataclasses import dataclass
from math import isqrt
from typing import Any

from shardmend.checkpoints.assemble import Assembled
from shardmend.containers import checked
from shardmend.containers.torch_file import TorchOpener
from shardmend.findings.errors import ShardmendError
from shardmend.formats import manifest
from shardmend.storage.base import join
from shardmend.storage.text import read_json

RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl")
_LARGEST = 10**9


@dataclass(frozen=True)
class Batch:
    micro_batch: int
    accumulation: int
    ranks: int

    @property
    def samples(self) -> int:
        """In one optimizer step."""
        return self.micro_batch * self.accumulation * self.ranks

    def on(self, ranks: int) -> "Batch":
        """The same samples, or the nearest number that divides. A rank's batch never grows, so that it still fits."""
        each = max(round(self.samples / ranks), 1)
        divisors = {d for low in range(1, isqrt(each) + 1) if each % low == 0 for d in (low, each // low)}
        micro_batch = max(divisor for divisor in divisors if divisor <= self.micro_batch)
        return Batch(micro_batch, each // micro_batch, ranks)

    def to_json(self) -> dict[str, object]:
        return {**vars(self), "samples": self.samples}


def _count(value: object) -> int:
    """0 for "auto", and for anything else that is no count."""
    return int(value) if isinstance(value, (int, float)) and 1 <= value <= _LARGEST else 0


def _batch(micro_batch: object, accumulation: object, ranks: object) -> Batch | None:
    batch = Batch(_count(micro_batch), _count(accumulation), _count(ranks))
    return batch if 0 < batch.samples <= _LARGEST else None


def _json(source: Assembled, name: str) -> dict[str, Any]:
    try:
        return read_json(source.storage, join(source.located.home, name))
    except ShardmendError:
        return {}


def reshard_record(source: Assembled) -> dict[str, Any]:
    """What `reshard` noted, if it wrote this checkpoint. The Trainer's own files then tell of the run before."""
    noted = _json(source, manifest.NAME).get("resume")
    return noted if isinstance(noted, dict) else {}


def ranks_of(source: Assembled) -> int | None:
    """How many ranks saw different data."""
    if source.description.engine:
        return source.description.engine.data_ranks
    states = sum(bool(RANDOM_STATE.fullmatch(name)) for name in source.storage.listing(source.located.home))
    return _count(reshard_record(source).get("ranks")) or states or source.description.world_size


def batch_of(source: Assembled) -> Batch | None:
    ranks = ranks_of(source) or 0
    if engine := source.description.engine:
        keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
        samples, micro_batch, accumulation = (_count(engine.config.get(key)) for key in keys)
        micro_batch = micro_batch or samples // ranks // (accumulation or 1)
        if batch := _batch(micro_batch, accumulation or samples // ranks // (micro_batch or 1) or 1, ranks):
            return batch
    if isinstance(noted := reshard_record(source).get("batch"), dict):
        return _batch(noted.get("micro_batch"), noted.get("accumulation"), noted.get("ranks"))
    arguments = training_arguments(source)
    # The state has the size that `auto_find_batch_size` came down to.
    found = _json(source, "trainer_state.json").get("train_batch_size")
    per_device = found or arguments.get("per_device_train_batch_size")
    return _batch(per_device, arguments.get("gradient_accumulation_steps"), ranks)


def training_arguments(source: Assembled) -> dict[str, Any]:
    """Return the Trainer's arguments, or nothing if the checkpoint has none that can be read."""
    path = join(source.located.home, "training_args.bin")
    with contextlib.suppress(ShardmendError), checked.parsing(path):
        return dict(TorchOpener(source.storage).open(path).value.attributes)
    return {}
