"""The files that make up a checkpoint: all that a seal covers and a restored copy has."""

import os
import re
from collections.abc import Iterator

from shardmend.checkpoints.assemble import Assembled
from shardmend.checkpoints.locate import step_order
from shardmend.checkpoints.series import numbered_level
from shardmend.formats import seal_folder
from shardmend.storage.base import Storage, is_within, join

_OWN_FOLDERS = re.compile(r"huggingface|additional_chat_templates|tokenizer\w*|\d_\w+")
"""The last are the modules of Sentence Transformers."""
_MAX_DEPTH = 6


def files_of(storage: Storage, source: Assembled, root: str) -> dict[str, int]:
    """Their sizes, by their names from `root`. A run's own folder also holds other checkpoints and its logs."""
    located = source.located
    if located.weights and located.weights[0].kind == "loose":
        names = [os.path.basename(file) for file in source.description.files]
        seal = f"{os.path.basename(located.path)}.{seal_folder.NAME}"
        return dict(pair for name in [*names, seal] for pair in _walk(storage, root, name, _MAX_DEPTH))
    parts = [storage.resolve(part.path) for part in located.weights + located.support]
    all_its_own = root != located.home or numbered_level(storage, located) == root
    files: dict[str, int] = {}
    for name, entry in storage.listing(root).items():
        holds_part = any(is_within(part, storage.resolve(join(root, name))) for part in parts)
        is_own = _OWN_FOLDERS.fullmatch(name) or seal_folder.is_seal(name) or (all_its_own and not name.startswith("."))
        if not entry.is_folder or holds_part or (is_own and not step_order(name)):
            files |= _walk(storage, root, name, _MAX_DEPTH)
    return files


def _walk(storage: Storage, root: str, name: str, depth: int) -> Iterator[tuple[str, int]]:
    entry = storage.stat(join(root, name))
    if entry and not entry.is_folder:
        yield name, entry.size_bytes
    elif entry and depth:
        for child in storage.listing(join(root, name)):
            if not child.startswith(".shardmend-"):
                yield from _walk(storage, root, f"{name}/{child}", depth - 1)
