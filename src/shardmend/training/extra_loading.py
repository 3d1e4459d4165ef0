"""Restore the script's extra state and the modules' `_extra_state`. `extra_saving` describes the files."""

from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.distributed import tensor as dtensor

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import Instance, Ordered
from shardmend.checkpoints.formats.dcp import reader as dcp_reader
from shardmend.checkpoints.formats.part import ReadOptions, list_folder
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.findings import training as rules
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_count, format_names
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.storage.base import Storage, is_folder, join
from shardmend.tensors.tensor import Tensor
from shardmend.training import live, ranks
from shardmend.training.extra_saving import FOLDER, MODULE, SCRIPT, TENSOR, Path, Sharding, format_path, is_stateful
from shardmend.training.loading import Load, dtype_of
from shardmend.training.values import Deserializer, NotPlainDataError, with_empty_entries


class SavedFolder:
    """The subfolder with the extra state that is sharded or differs between the ranks."""

    def __init__(self, storage: Storage, checkpoint: str) -> None:
        path = join(checkpoint, FOLDER)
        parts = list(dcp_reader.find(list_folder(storage, path))) if is_folder(storage, path) else []
        if not parts:
            raise ShardmendError(f"{path} is missing, and with it the extra state.", exit_code=1)
        metadata = parts[0].read(ReadOptions(optimizer=True, use_full_paths=True, optimizer_by_parameter=True)).build()
        if errors := only_errors(metadata.findings):
            message = f"The extra state is damaged. {errors[0].file}: {errors[0].message}"
            raise ShardmendError(message, exit_code=1, findings=errors)
        self.tensors = metadata.weights
        entries: dict[str, Any] = dict(metadata.training.extras)
        with checked.parsing(path):
            self.world_size, self._shared, self.places = entries["index"]
            self._by_rank = [entries[f"rank_{rank}"][0] for rank in range(self.world_size)]

    def values(self, rank: int | None) -> dict[Any, Any]:
        """Return what one rank saved. For None, that is what all had in common, and rank 0's state of a module."""
        tree = dict(self._shared)
        for position, (path, is_in_module) in enumerate(self.places):
            rank_values = self._by_rank[rank or 0] if rank is not None or is_in_module else {}
            tree = _replaced(tree, path, rank_values, position)
        return tree


def _replaced(node: dict[Any, Any], path: Path, rank_values: dict[int, Any], position: int) -> dict[Any, Any]:
    """Copy nested dictionaries, with `rank_values[position]` at the path, or with nothing there if it is missing."""
    copied, key = type(node)(node), path[0]
    if len(path) > 1:
        copied[key] = _replaced(node[key], path[1:], rank_values, position)
        if not copied[key]:
            del copied[key]
    elif position in rank_values:
        copied[key] = rank_values[position]
    else:
        del copied[key]
    return copied


class ExtraPlan:
    """Plans how the extra state is restored. Nothing changes until `loads` fill the tensors and `finish` runs.

    `stored` has the values from the checkpoint's main files, under keys such as `(SCRIPT, "epoch")`. `targets` has
    the script's live objects.
    """

    def __init__(
        self,
        checkpoint: LoadedCheckpoint,
        model: Any,
        stored: dict[Any, Any],
        targets: Mapping[str, Any],
        *,
        has_folder: bool,
    ) -> None:
        self._path, self._targets, self._deserialize = checkpoint.paths.path, targets, Deserializer(checkpoint.storage)
        self._entries = live.state_of(model)
        self._folder = SavedFolder(checkpoint.storage, checkpoint.paths.folder) if has_folder else None
        self._per_rank: list[Path] = []
        self.loads: list[Load] = []
        self.not_plain: list[str] = []
        self.by_rank: dict[str, list[Any]] = {}
        if self._folder is not None:
            stored = stored | self._from_folder(self._folder)
        self._refuse_missing(stored)
        self.script: dict[str, Any] = {}
        self.modules: dict[str, Any] = {}
        for (owner, key), value in stored.items():
            try:
                if owner == SCRIPT:
                    self.script[key] = self._to_live(value, targets.get(key), ((owner, key),))
                elif key in self._entries:
                    self.modules[key] = self._to_live(value, self._entries[key], ((owner, key),))
            except NotPlainDataError as why:
                if owner == SCRIPT and key in targets:
                    message = f"extra[{key!r}] cannot be read from {self._path}: {why}."
                    raise ShardmendError(message) from None
                self.not_plain.append(format_path(((owner, key),)))

    def _from_folder(self, folder: SavedFolder) -> dict[Any, Any]:
        if folder.world_size == ranks.world_size():
            return folder.values(ranks.current_rank())
        self._per_rank = [path for path, is_in_module in folder.places if not is_in_module]
        keys = dict.fromkeys(path[0] for path in self._per_rank)
        trees = [folder.values(rank) for rank in range(folder.world_size)] if keys else []
        for key in keys:
            self.by_rank[key[1]] = [self._own_part(tree, key) for tree in trees]
        return folder.values(None)

    def _own_part(self, tree: dict[Any, Any], key: Any) -> Any:
        """Return one saved rank's value, without the entries that are the same on all ranks."""

        def pruned(node: Any, path: Path) -> Any:
            if path in self._per_rank or not isinstance(node, dict):
                return self._to_live(node, None, path)
            below = dict.fromkeys(other[len(path)] for other in self._per_rank if other[: len(path)] == path)
            return {name: pruned(node[name], (*path, name)) for name in below}

        return pruned(tree.get(key), (key,))

    def _refuse_missing(self, stored: dict[Any, Any]) -> None:
        for key in self._targets:
            if key in self.by_rank:
                raise ShardmendError(
                    f"extra[{key!r}] in {self._path} differs between the ranks that saved it, and this job has "
                    f"another number of ranks.",
                    "Do not pass it to `resume`. The result's `extra_by_rank` has each saved rank's values.",
                )
            if (SCRIPT, key) not in stored:
                raise ShardmendError(f"{self._path} has no extra[{key!r}].")

    def _to_live(self, value: Any, target: Any, path: Path) -> Any:
        """Return a saved value as a live one. `target` is its live counterpart, or None."""
        module = target if isinstance(target, torch.nn.Module) else None
        if is_stateful(target):
            target = target.state_dict()
            value = with_empty_entries(value, target)
            if module is not None and isinstance(value, dict):
                value = _wrapped_like(value, target)
        elif target is not None and self._is_passed(path):
            self._refuse_other_container(value, target, path)
        if isinstance(value, Tensor):
            return self._tensor(value, None, target, path)
        if self._folder and type(value) is tuple and len(value) == 3 and value[0] == TENSOR:
            return self._tensor(self._folder.tensors[value[1]], value[2] and Sharding(*value[2]), target, path)
        if isinstance(value, list) and isinstance(target, dict) and list(target) == list(range(len(value))):
            value = dict(enumerate(value))  # DCP stores the two alike
        if isinstance(value, dict):
            restored = self._dictionary(value, target if isinstance(target, Mapping) else {}, path)
            if module is not None:
                self._refuse_other_module(restored, target, path)
            return restored
        if type(value) in (list, tuple):
            items = dict(enumerate(target)) if isinstance(target, (list, tuple)) else {}
            return type(value)(
                self._to_live(item, items.get(index), (*path, index)) for index, item in enumerate(value)
            )
        return self._deserialize(value)

    def _refuse_other_container(self, value: Any, target: Any, path: Path) -> None:
        """Refuse a container of the script's in which something would be left without its saved state."""
        if isinstance(value, Instance):  # a Counter, for example
            value = self._deserialize(value)
        if isinstance(target, Mapping):
            stored = dict(enumerate(value)) if isinstance(value, list) else value
            keys = set(map(str, stored)) if isinstance(stored, Mapping) else set()
            if lacking := [repr(key) for key in target if str(key) not in keys]:
                raise ShardmendError(f"{format_path(path)} in {self._path} has no {format_names(lacking)}.")
        elif isinstance(target, (list, tuple)) and _holds_live_objects(target):
            length = len(value) if isinstance(value, (list, tuple)) else None
            if length != len(target):
                message = f"{format_path(path)} in {self._path} is not a list of {format_count(len(target), 'item')}."
                raise ShardmendError(message)

    def _is_passed(self, path: Path) -> bool:
        """Return whether the script passed this target itself, and not as a part of a stateful object."""
        (owner, key), *below = path
        target = self._targets.get(key) if owner == SCRIPT else None
        for step in below:
            if target is None or is_stateful(target):
                return False
            target = target[step]
        return target is not None

    def _dictionary(self, value: dict[Any, Any], target: Mapping[Any, Any], path: Path) -> dict[Any, Any]:
        # A checkpoint that `dcp.save` wrote has turned every key into text.
        numbers = {str(key): key for key in target if isinstance(key, int) and str(key) not in target}
        restored: dict[Any, Any] = OrderedDict() if isinstance(value, Ordered) else {}
        for stored_key, item in value.items():
            key = numbers.get(stored_key, self._deserialize(stored_key))
            restored[key] = self._to_live(item, target.get(key), (*path, key))
        return restored

    def _refuse_other_module(self, restored: dict[str, Any], entries: dict[str, Any], path: Path) -> None:
        mismatched = sorted(map(str, restored.keys() ^ entries.keys()))
        for name in sorted(restored.keys() & entries.keys() - live.module_states(entries).keys()):
            if getattr(restored[name], "shape", None) != entries[name].shape:
                mismatched.append(name)
        if mismatched:
            message = f"{format_path(path)} in {self._path} differs from the module in {format_names(mismatched)}."
            raise ShardmendError(message, "Build and wrap it as the run did.")

    def _tensor(self, saved: Tensor, sharding: Sharding | None, target: Any, path: Path) -> Any:
        dtype = getattr(torch, saved.dtype.name)
        has_target = isinstance(target, torch.Tensor)
        if has_target and path[0][0] == MODULE and not live.is_dtensor(target):
            return self._deserialize(saved).to(target.device)
        if has_target and tuple(target.shape) == saved.shape and not live.local(target).is_meta:
            into = target if dtype_of(target) == saved.dtype else torch.empty_like(target, dtype=dtype)
        elif has_target and self._is_passed(path):
            message = f"{format_path(path)} is {list(saved.shape)} in {self._path}, not {list(target.shape)}."
            raise ShardmendError(message)
        else:
            into = self._distributed(saved, sharding, dtype) if sharding else None
        if into is None:
            return self._deserialize(saved)
        # As a buffer it may hold infinities, which a running minimum does.
        self.loads.append(Load(format_path(path), saved._replace(role="buffer"), into))
        return into

    def _distributed(self, saved: Tensor, sharding: Sharding, dtype: Any) -> Any:
        """Allocate a tensor on the model's mesh. Returns None if the model does not show how to distribute it."""
        like = self._entries.get(sharding.like or "")
        if like is not None and live.is_dtensor(like) and tuple(like.shape) == saved.shape:
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
        for mesh in (tensor.device_mesh for tensor in self._entries.values() if live.is_dtensor(tensor)):
            if mesh.mesh_dim_names == sharding.mesh_names and mesh.ndim == len(sharding.axes):
                placements = [dtensor.Replicate() if axis is None else dtensor.Shard(axis) for axis in sharding.axes]
                return dtensor.empty(saved.shape, dtype=dtype, device_mesh=mesh, placements=placements)
        return None

    def finish(self) -> None:
        """Give the script's live objects their state, once the loads have run."""
        _restore_in_place(self._targets, {key: self.script[key] for key in self._targets})

    def findings(self) -> Iterator[Finding]:
        """Report the values that are left out because the number of ranks has changed."""
        if self._folder and self._per_rank:
            message = (
                f"{format_names([format_path(path) for path in self._per_rank])} differed between the "
                f"{format_count(self._folder.world_size, 'rank')} that saved it, so it is left out of `extra`."
            )
            yield rules.NOT_RESTORED(message, self._path, fix="`extra_by_rank` has each saved rank's values.")


def _wrapped_like(saved: dict[str, Any], entries: dict[str, Any]) -> dict[str, Any]:
    """Give a module's saved entries the live module's names, if only wrappers such as DDP make them differ."""
    if saved.keys() == entries.keys() or not all(isinstance(name, str) for name in saved):
        return saved
    live_names = {bare: name for name, bare in strip_wrapper_prefixes(entries).items()}
    bare_names = strip_wrapper_prefixes(saved)
    if sorted(bare_names.values()) != sorted(live_names):
        return saved
    return {live_names[bare_names[name]]: value for name, value in saved.items()}


def _holds_live_objects(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_live_objects, value.values()))
    if isinstance(value, (list, tuple)):
        return any(map(_holds_live_objects, value))
    return isinstance(value, torch.Tensor) or is_stateful(value)


def _restore_in_place(target: Any, value: Any) -> Any:
    """Restore a live object in place, and return it. For one that cannot change, such as a number, return `value`."""
    if is_stateful(target):
        target.load_state_dict(value)
    elif isinstance(target, torch.Tensor):
        if target is not value:
            target.detach().copy_(torch.as_tensor(value))
    elif isinstance(target, Mapping) and isinstance(value, Mapping):
        for key, item in value.items():
            restored = _restore_in_place(target.get(key), item)
            if isinstance(target, MutableMapping):
                target[key] = restored
    elif isinstance(target, (list, tuple)) and isinstance(value, (list, tuple)):
        items = list(map(_restore_in_place, target, value)) if len(target) == len(value) else value
        if isinstance(target, tuple):
            return tuple(items)
        target[:] = items
    elif type(target) is not type(value):
        return value
    elif isinstance(target, deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, set):
        target.clear()
        target.update(value)
    elif isinstance(target, (Namespace, SimpleNamespace)):
        _restore_in_place(vars(target), vars(value))
    elif isinstance(target, np.ndarray) and (target.shape, target.dtype) == (value.shape, value.dtype):
        target[...] = value
    else:
        return value
    return target
