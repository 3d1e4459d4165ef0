"""Finds the model that training started from (`--base`)."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from shardmend.checkpoints.formats.part import Folder, ReadOptions, list_folder
from shardmend.checkpoints.formats.registry import parts_in
from shardmend.checkpoints.loading.auxiliary_files import read_model_config
from shardmend.checkpoints.loading.locate import PathLike, hub_snapshot, open_storage, parts_of_kind
from shardmend.checkpoints.loading.prefetch import prefetch_files
from shardmend.findings.errors import ShardmendError
from shardmend.models.conversions import shapes_in_form_of
from shardmend.models.families import Config
from shardmend.storage.base import Storage, join
from shardmend.tensors.chunks import Shape

_REPOSITORY_ID = re.compile(r"[\w.-]+(/[\w.-]+)?")


class BaseModel(NamedTuple):
    """Holds a base model's folder, and the shapes of its weights."""

    folder: Folder
    shapes: dict[str, Shape]
    """Empty if the folder has no weights, or not all of them."""
    config: Config | None = None

    def shapes_in_form_of(self, shapes: Mapping[str, Shape], config: Config | None) -> dict[str, Shape]:
        """Return the base's shapes in the form of a checkpoint that has these shapes and, perhaps, a config."""
        return shapes_in_form_of(config or self.config, self.shapes, shapes)


def find_base(base: PathLike, storage: Storage) -> BaseModel:
    """Return the base model at a path, or of that name in the Hugging Face cache."""
    folder = _find_folder(storage, open_storage(base)[1])
    prefetch_files(folder)
    try:
        exports = [part.read(ReadOptions(optimizer=False)) for part in parts_of_kind(parts_in(folder), "export")]
    except ShardmendError:
        exports = []  # its config and tokenizer may still be usable
    weights = next((export.weights for export in exports if export.all_names_known and not export.absent), {})
    try:
        config, _ = read_model_config(folder.storage, folder.path) or (None, None)
    except ShardmendError:
        config = None  # this is reported where the config is needed
    return BaseModel(folder, {name: tensor.shape for name, tensor in weights.items()}, config)


def _find_folder(storage: Storage, path: str) -> Folder:
    if entry := storage.stat(path):
        folder = path if entry.is_folder else storage.parent(path)
        return list_folder(storage, hub_snapshot(storage, folder) or folder)
    if not _REPOSITORY_ID.fullmatch(path):
        raise ShardmendError(f"--base {path} does not exist.")
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.path.expanduser(os.environ.get("HF_HUB_CACHE") or os.path.join(home, "hub"))
    if snapshot := hub_snapshot(storage, join(cache, "models--" + path.replace("/", "--"))):
        return list_folder(storage, snapshot)
    raise ShardmendError(
        f"--base {path} is not a folder, and there is no model in the Hugging Face cache by that name.",
        f"If that is a model on the Hub, give it as hf://{path}, or first run: hf download {path}",
    )
