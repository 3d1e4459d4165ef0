"""The config of the model that a path or a cached model's name stands for. A bare name downloads nothing."""

from contextlib import closing

from shardmend.checkpoints.loading.auxiliary_files import find_config, read_model_config
from shardmend.checkpoints.loading.base_model import find_base
from shardmend.checkpoints.loading.locate import PathLike, hub_snapshot, locate_checkpoint, open_storage
from shardmend.findings.errors import DamagedFileError, ShardmendError
from shardmend.findings.formatting import format_bytes, shell_quote
from shardmend.models.families import Config
from shardmend.storage.base import Storage
from shardmend.storage.text import read_json

_MAX_CONFIG_BYTES = 8 << 20
"""A classifier's config with 20,000 labels is a quarter of this."""


def read_config(typed: PathLike) -> Config:
    storage, path = open_storage(typed)
    with closing(storage):
        entry = storage.stat(path)
        if entry and entry.size_bytes > _MAX_CONFIG_BYTES:
            raise ShardmendError(f"{path} is {format_bytes(entry.size_bytes)}, which is too large for a config.")
        try:
            return read_json(storage, path)
        except DamagedFileError as fault:  # whose advice is for a checkpoint's files
            raise ShardmendError(str(fault), "Name a config in JSON.") from None


def find_model_config(typed: PathLike) -> tuple[Config, str]:
    """The config, and its path."""
    storage, path = open_storage(typed)
    with closing(storage):
        entry = storage.stat(path)
        if entry is None:
            path = _cached(storage, path)
        elif not entry.is_folder and not path.endswith((".safetensors", ".bin", ".pt", ".pth", ".distcp", ".ckpt")):
            return read_config(path), path
        found = read_model_config(storage, hub_snapshot(storage, path) or path) or _of_checkpoint(storage, path)
    if found is None:
        raise ShardmendError(
            f"{path} has no config.json, and weights alone do not tell what the forward pass keeps.",
            "Name the config.json or the folder of the model that training started from.",
        )
    return found


def _of_checkpoint(storage: Storage, path: str) -> tuple[Config, str] | None:
    try:
        paths = locate_checkpoint(storage, path)
    except ShardmendError:
        return None
    return find_config(storage, paths)


def _cached(storage: Storage, name: str) -> str:
    try:
        return find_base(name, storage).folder.path
    except ShardmendError:
        fix = f"For a model on the Hub, give hf://{name}, or first run: hf download {shell_quote(name)} config.json"
        is_name = name.count("/") <= 1 and not name.endswith(".json")
        raise ShardmendError(f"{name} does not exist.", fix if is_name else None) from None
