"""Saves and restores each rank's random state, in the Trainer's format. It reads Accelerate's too."""

import random
from typing import Any

import numpy as np
import torch

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchOpener
from shardmend.checkpoints.formats.state_extraction import extract_state
from shardmend.frameworks.trainer import RNG_STATE_FILE, rng_state_file
from shardmend.storage.base import Storage, join
from shardmend.training import ranks
from shardmend.training.values import Deserializer

_ACCELERATE_KEYS = {
    "random_state": "python",
    "numpy_random_seed": "numpy",
    "torch_manual_seed": "cpu",
    "torch_cuda_manual_seed": "cuda",
}


def file_name() -> str:
    """Return the name of this rank's file."""
    return rng_state_file(ranks.current_rank(), ranks.world_size())


def capture() -> dict[str, Any]:
    """Return the current random state, in types that `torch.load(weights_only=True)` accepts."""
    kind, keys, *rest = np.random.get_state(legacy=True)
    state = {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def read(storage: Storage, folder: str) -> dict[str, Any] | None:
    """Return this rank's saved state, or None unless the folder has exactly one for each rank."""
    names = list(filter(RNG_STATE_FILE.fullmatch, storage.listing(folder)))
    rank_names = [
        name
        for name in (file_name(), f"rng_state_{ranks.current_rank()}.pth", f"random_states_{ranks.current_rank()}.pkl")
        if name in names
    ]
    if len(names) != ranks.world_size() or not rank_names:
        return None
    with checked.parsing(path := join(folder, rank_names[0])):
        file = TorchOpener(storage).open(path)
        saved = {_ACCELERATE_KEYS.get(key, key): value for key, value in extract_state(file, file.value).items()}
        return {key: Deserializer(storage)(saved[key]) for key in _ACCELERATE_KEYS.values() if key in saved}


def restore(state: dict[str, Any]) -> None:
    """Set the generators to a saved state."""
    for key, setter in (("python", random.setstate), ("numpy", np.random.set_state), ("cpu", torch.set_rng_state)):
        if key in state:
            setter(state[key])
    if "cuda" in state and torch.cuda.is_available():
        device, saved = torch.cuda.current_device(), state["cuda"]
        # The Trainer and Accelerate keep the states of all the devices of a machine.
        torch.cuda.set_rng_state(saved[device % len(saved)] if isinstance(saved, list) else saved)
