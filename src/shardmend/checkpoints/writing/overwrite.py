"""What `--overwrite` may delete: an earlier output of shardmend, or a folder that holds only a model's files."""

import os
import re
from collections.abc import Iterator

from shardmend.checkpoints.formats import manifest, seal_folder
from shardmend.checkpoints.loading.auxiliary_files import WEIGHT_FILE, is_model_file
from shardmend.checkpoints.loading.locate import step_order
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage, join
from shardmend.storage.local_commit import is_bookkeeping

_MERGED_OPTIMIZER = re.compile(r"optimizer(\.json|(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?)")
_TRAINING_STATE = re.compile(
    r"latest|trainer_state\.json|training_args\.bin|\.metadata|.*\.distcp|.*_states\.pt|global_step\d+/.*"
    r"|(optimizer|scheduler|rng_state|random_states|pytorch_model_fsdp)(_\d+)?(\.(pt|pth|bin|pkl)|/.*)"
)
"""This only chooses the wording of a refusal: any file that is not known to be replaceable is kept."""
SEAL_FILE = re.compile(r"seal-(\d+)\.json|parity-(\d+)")
_FINDER_FILE = ".DS_Store"
_MAX_ENTRIES = 200_000
"""No output has this many files. The limit ends the listing of a data set or a home folder quickly."""

Contents = dict[str, int | None]
"""The size of each file below a folder. None stands for a link, a device or a folder that was not entered."""


def list_contents(storage: Storage, folder: str) -> Contents:
    """Return everything that replacing a folder would delete."""
    contents: Contents = {}
    if storage.stat(folder) is None:
        return contents
    for name, size_bytes in _walk(storage, folder):
        if len(contents) == _MAX_ENTRIES:
            return contents | {name: None}  # an entry without a size is never replaceable
        contents[name] = size_bytes
    return contents


def _walk(storage: Storage, folder: str, prefix: str = "") -> Iterator[tuple[str, int | None]]:
    entries, special = storage.listing(folder), storage.special_files(folder)
    if prefix and not entries and not special:
        yield prefix.removesuffix("/"), None
    for name in special:
        yield prefix + name, None
    for name, entry in entries.items():
        path = join(folder, name)
        if name == _FINDER_FILE or (is_bookkeeping(name) and not prefix):
            continue
        if storage.link_target(path) or (entry.is_folder and name.startswith(".")):
            yield prefix + name, None
        elif entry.is_folder:
            yield from _walk(storage, path, f"{prefix}{name}/")
        else:
            yield prefix + name, entry.size_bytes


def reason_to_keep(storage: Storage, folder: str, contents: Contents) -> str | None:
    """Return why a folder with these contents must not be replaced, or None if it may be."""
    recorded_sizes = _read_recorded_sizes(storage, folder) if contents.get(manifest.NAME) else None
    protected = [name for name, size_bytes in contents.items() if not _is_replaceable(name, size_bytes, recorded_sizes)]
    names = format_names(dict.fromkeys(name.partition("/")[0] for name in protected))
    if protected and recorded_sizes is not None:
        return f"it holds {names}, which its {manifest.NAME} does not record as written by shardmend"
    if any(_TRAINING_STATE.fullmatch(name) for name in protected):
        return f"it is a trainer's checkpoint, with {names}"
    if protected:
        return f"it holds files that are not part of a model: {names}"
    if recorded_sizes is not None or not contents:
        return None
    if not any(WEIGHT_FILE.fullmatch(name) for name in contents):
        return f"it holds {format_names(contents)}, and no model"
    if step_order(os.path.basename(storage.resolve(folder))):
        return "it is named like a trainer's checkpoint, and shardmend did not write it"
    return None


def _is_replaceable(name: str, size_bytes: int | None, recorded_sizes: dict[str, object] | None) -> bool:
    if size_bytes is None:
        return False
    folder, _, file = name.rpartition("/")
    if is_model_file(name) or (seal_folder.is_seal(folder) and SEAL_FILE.fullmatch(file)):
        return True
    if recorded_sizes is None:
        return False
    if name == manifest.NAME:
        return True
    if not recorded_sizes:  # the first release recorded no sizes
        return bool(_MERGED_OPTIMIZER.fullmatch(name))
    return recorded_sizes.get(name) == size_bytes


def _read_recorded_sizes(storage: Storage, folder: str) -> dict[str, object] | None:
    """Return the file sizes in a folder's manifest, or None if shardmend did not write that file."""
    document = manifest.read_manifest(storage, folder).document
    if "schema" not in document or "tensors" not in document:
        return None
    sizes = document.get("sizes")
    return sizes if isinstance(sizes, dict) else {}
