"""Lists the files that make up a checkpoint, which are those that a seal covers and a restored copy has.

A link that leads out of the checkpoint may lead to anything, such as a data set or a private key. It is followed only
to the checkpoint's own weights and state, to a standard file of the same name, or into a Hugging Face cache's blobs.
"""

import os
import re

from shardmend.checkpoints.formats import seal_folder
from shardmend.checkpoints.loading.auxiliary_files import is_model_file
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.locate import step_order
from shardmend.checkpoints.loading.series import find_numbered_path
from shardmend.findings import catalogue
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage, is_within, join

_STANDARD_FOLDERS = re.compile(r"huggingface|additional_chat_templates|tokenizer\w*|__extra|\d_\w+")
"""`__extra` is from `training.save`. The last are the modules of Sentence Transformers."""
_STATE_FILES = re.compile(r"latest(_universal)?|(trainer_state|shardmend)\.json|zero_to_\w+\.py")
_MAX_DEPTH = 6


def list_checkpoint_files(storage: Storage, checkpoint: LoadedCheckpoint, root: str) -> dict[str, int]:
    """Return the sizes of the checkpoint's files, by their paths relative to `root`."""
    return _FileWalk(storage, checkpoint, root).files


def external_link_warnings(storage: Storage, checkpoint: LoadedCheckpoint, root: str) -> list[Finding]:
    """Return a warning that names the links that `list_checkpoint_files` does not follow, if there are any."""
    links = _FileWalk(storage, checkpoint, root).links
    if not links:
        return []
    message = f"These links lead out of the checkpoint, and were left out: {format_names(links)}."
    fix = "If one belongs to the checkpoint, replace the link with a copy of its target."
    return [catalogue.NOT_INCLUDED(message, root, fix=fix, severity="warning")]


class _FileWalk:
    """Collects a checkpoint's `files`, and the `links` that were not followed."""

    def __init__(self, storage: Storage, checkpoint: LoadedCheckpoint, root: str) -> None:
        self._storage, self._root = storage, root
        self._parts = [storage.resolve(part.path) for part in checkpoint.paths.weights + checkpoint.paths.state_parts]
        self._read_files = set(map(storage.resolve, checkpoint.metadata.files.paths))
        self._read_folders = set(map(os.path.dirname, self._read_files))
        self.files: dict[str, int] = {}
        self.links: list[str] = []
        for name in self._top_names(checkpoint):
            self._add(name, storage.resolve(root), _MAX_DEPTH)

    def _top_names(self, checkpoint: LoadedCheckpoint) -> list[str]:
        """Return the checkpoint's entries in the root. A run's own folder also holds other checkpoints and logs."""
        storage, root, paths = self._storage, self._root, checkpoint.paths
        if paths.is_standalone_file:
            names = [os.path.basename(file) for file in checkpoint.metadata.files.paths]
            return [*names, f"{os.path.basename(paths.path)}.{seal_folder.NAME}"]
        owns_root = root != paths.folder or find_numbered_path(storage, paths) == root
        # Where the root is itself the tag, the tag's own folders lie in it, such as a universal checkpoint's `zero`.
        claimed = {name for part in paths.weights if part.path == root for name in part.names}
        names = []
        for name, entry in storage.listing(root).items():
            real_path = storage.resolve(join(root, name))
            holds_part = name in claimed or any(is_within(part, real_path) for part in self._parts)
            belongs = _STANDARD_FOLDERS.fullmatch(name) or seal_folder.is_seal(name) or (owns_root and name[0] != ".")
            if not entry.is_folder or holds_part or (belongs and not step_order(name)):
                names.append(name)
        return names

    def _add(self, name: str, boundary: str, depth: int) -> None:
        """Add a file, or all below a folder. `boundary` is the real folder that links may lead within."""
        path = join(self._root, name)
        entry = self._storage.stat(path)
        if entry is None:
            return
        if self._storage.link_target(path):
            target = self._storage.resolve(path)
            if entry.is_folder and is_within(self._storage.resolve(self._storage.parent(path)), target):
                return  # following it would loop
            if not is_within(target, boundary):
                if not self._belongs_to_checkpoint(name, target, is_folder=entry.is_folder):
                    self.links.append(name)
                    return
                boundary = target
        if not entry.is_folder:
            self.files[name] = entry.size_bytes
        elif depth:
            for child in self._storage.listing(path):
                if not child.startswith(".shardmend-"):
                    self._add(f"{name}/{child}", boundary, depth - 1)

    def _belongs_to_checkpoint(self, name: str, target: str, *, is_folder: bool) -> bool:
        """Return whether the target of a link that leads out is a part of the checkpoint."""
        if is_folder:
            return target in self._parts or target in self._read_folders
        if target in self._read_files:
            return True
        folder, target_name = os.path.split(target)
        is_blob = os.path.basename(folder) == "blobs"
        if is_blob and folder in self._read_folders:
            return True
        is_standard = is_model_file(name) or bool(_STATE_FILES.fullmatch(name))
        return is_standard and (is_blob or target_name == os.path.basename(name))
