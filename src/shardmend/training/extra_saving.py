"""Prepare the script's extra state and the modules' `_extra_state` for saving.

A value that is the same on all ranks goes into `extra_state.pt`. One that holds a DTensor, or that differs between
the ranks, goes into a second DCP checkpoint in the subfolder `FOLDER`, which has these entries:

- `extra.NAME` is a tensor.
- `index` is a tuple of the number of ranks, the values, and a list of the places where the ranks differ. The values
  are keyed by `(SCRIPT, key)` or `(MODULE, name)`, and hold a `TENSOR` reference in place of each tensor.
- `rank_N` is a tuple with one dictionary: that rank's values by their position in that list.

DCP stores a tuple as it is, whereas it would turn the keys of a dictionary into text and drop an empty one.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from shardmend.findings.errors import ShardmendError
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.training import live, ranks, values

FOLDER = "__extra"
"""The search for checkpoints skips a name with two underscores, so an EMA in there is never taken for the model."""
TENSOR = "shardmend.tensor"
"""Starts a reference: `(TENSOR, the entry's name, Sharding as a tuple or None)`."""
SCRIPT, MODULE = "script", "module"

Path = tuple[Any, ...]
"""The keys that lead to a value. The first is `(SCRIPT, key)` or `(MODULE, name)`."""

_PLAIN_DATA = "Pass tensors, numbers, strings and containers of them, or an object that has state_dict()."


class Sharding(NamedTuple):
    """How a DTensor was distributed, in terms that still apply on another number of ranks."""

    like: str | None
    """A tensor of the model with the same shape, mesh and placements."""
    mesh_names: tuple[str, ...] | None
    axes: tuple[int | None, ...]
    """For each dimension of the mesh, the tensor's axis that it shards, or None if it replicates."""


class PackedExtra(NamedTuple):
    """The extra state, sorted by the file in which it is stored."""

    script: dict[str, Any]
    """The script's values for `extra_state.pt`. Only rank 0's are written."""
    modules: dict[str, Any]
    """The same for the modules' states."""
    folder: dict[str, Any] | None
    """This rank's entries for `FOLDER`, or None on all ranks if the folder is not needed."""


def is_stateful(value: object) -> bool:
    """Return whether a value follows torch's `Stateful` protocol."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def format_path(path: Path) -> str:
    """Return the expression by which a script would name the value."""
    (owner, key), *below = path
    start = f"extra[{key!r}]" if owner == SCRIPT else key
    return start + "".join(f"[{step!r}]" for step in below)


def pack(extra: Mapping[str, Any] | None, model: Any, reserved: Collection[str]) -> PackedExtra:
    """Sort the extra state by where it is stored, or raise an error if it cannot be saved. Every rank calls it.

    `reserved` has the keys of `extra_state.pt` that are taken. A script's value under one of them goes to the
    folder.
    """
    packer = ranks.run_on_all_ranks(lambda: _Packer(extra, model))
    packer.refuse_unequal_dtensors()
    differing = list(_differing_entries(ranks.gather(packer.outline)))
    in_folder = packer.sharded_keys | {path[0] for path in differing}
    simple: dict[str, dict[str, Any]] = {SCRIPT: {}, MODULE: {}}
    for (owner, key), value in packer.tree.items():
        if (owner, key) in in_folder or not isinstance(key, str) or (owner == SCRIPT and key in reserved):
            in_folder.add((owner, key))
        else:
            simple[owner][key] = value
    if not any(ranks.gather(bool(in_folder))):
        return PackedExtra(simple[SCRIPT], simple[MODULE], None)
    return PackedExtra(simple[SCRIPT], simple[MODULE], packer.folder_entries(in_folder, differing))


def _mapped(value: Any, path: Path, change: Callable[[Any, Path], Any]) -> Any:
    """Copy nested dictionaries, lists and tuples, with `change` applied to all else."""
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _mapped(item, (*path, key), change)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, (*path, index), change) for index, item in enumerate(value))
    return change(value, path)


class _Packer:
    """One rank's extra state as plain data, with its DTensors set apart."""

    def __init__(self, extra: Mapping[str, Any] | None, model: Any) -> None:
        if extra is not None and not isinstance(extra, Mapping):
            raise ShardmendError(f"extra has to be a dictionary, and is of the type {type(extra).__name__}.")
        entries = live.state_of(model)
        self._model_dtensors = {name: value for name, value in entries.items() if live.is_dtensor(value)}
        self._tensors: dict[str, Any] = {}
        self._module_paths: list[Path] = []
        self._layouts: dict[str, object] = {}
        self._partial_meshes: dict[tuple[str, object], int] = {}
        self.sharded_keys: set[Any] = set()
        given = {(SCRIPT, key): value for key, value in (extra or {}).items()}
        given |= {(MODULE, name): value for name, value in live.module_states(entries).items()}
        self.tree = {key: _mapped(value, (key,), self._as_plain) for key, value in given.items()}
        self.outline = {key: _outline(value) for key, value in self.tree.items()}

    def _as_plain(self, value: Any, path: Path) -> Any:
        if is_stateful(value):
            if isinstance(value, torch.nn.Module):
                if live.has_deepspeed(value, None) or live.has_fsdp1(value):
                    raise ShardmendError(
                        f"{format_path(path)} is under DeepSpeed or FSDP1, which save their own files."
                    )
                self._module_paths.append(path)
            return _mapped(value.state_dict(), path, self._as_plain)
        is_sharded = live.is_dtensor(value)
        if unsupported := values.find_unsupported(live.local(value) if is_sharded else value):
            message = f"{format_path(path)} holds {unsupported}, which `resume` could not restore. Nothing was written."
            raise ShardmendError(message, _PLAIN_DATA)
        return self._add_dtensor(value, path) if is_sharded else value

    def _add_dtensor(self, tensor: Any, path: Path) -> tuple[object, ...]:
        if any(placement.is_partial() for placement in tensor.placements):
            message = f"{format_path(path)} is a DTensor that is a partial sum. Nothing was written."
            raise ShardmendError(message, "Pass its full_tensor(), or redistribute it first.")
        name = self._add_tensor(tensor, path)
        self.sharded_keys.add(path[0])
        self._layouts[format_path(path)] = name, tuple(tensor.shape), tensor.dtype
        if tensor.device_mesh.size() < ranks.world_size():
            self._partial_meshes[format_path(path), live.region(tensor)] = values.digest(live.local(tensor))
        axes = tuple(getattr(placement, "dim", None) for placement in tensor.placements)
        return TENSOR, name, tuple(Sharding(self._like(tensor, name), tensor.device_mesh.mesh_dim_names, axes))

    def _add_tensor(self, tensor: Any, path: Path) -> str:
        dotted = ".".join(map(str, ["extra", path[0][1], *path[1:]]))
        name = strip_wrapper_prefixes([dotted])[dotted]
        while name in self._tensors:
            name += "_"
        self._tensors[name] = tensor.detach()
        return name

    def _like(self, tensor: Any, name: str) -> str | None:
        """Return the name of a model's tensor that is distributed in the same way, if possible its namesake."""
        layout = tensor.shape, tensor.placements, tensor.device_mesh
        candidates = [
            candidate
            for candidate, other in self._model_dtensors.items()
            if (other.shape, other.placements, other.device_mesh) == layout
        ]
        return max(candidates, key=lambda candidate: f".{candidate}." in f"{name}.", default=None)

    def refuse_unequal_dtensors(self) -> None:
        """Raise unless the ranks' DTensors are parts of the same tensors. DCP keeps only one of two that differ."""
        if len(set(ranks.gather(repr(self._layouts)))) > 1:
            message = "The ranks do not pass the same DTensors in extra. Nothing was written."
            raise ShardmendError(message, "Pass sharded state on every rank, under the same keys.")
        digests: dict[tuple[str, object], int] = {}
        for rank_digests in ranks.gather(self._partial_meshes):
            for part, digest in rank_digests.items():
                if digests.setdefault(part, digest) != digest:
                    message = (
                        f"{part[0]} is a DTensor with other values on each of several meshes. Nothing was written."
                    )
                    raise ShardmendError(message, "Pass its to_local(), which is saved for each rank.")

    def folder_entries(self, keys: Collection[Any], differing: list[Path]) -> dict[str, Any]:
        """Return what this rank gives to `dcp.save`."""
        shared = {key: value for key, value in self.tree.items() if key in keys}
        rank_values = {}
        for position, (*above, last) in enumerate(differing):
            holder = shared
            for key in above:
                holder = holder[key]
            if last in holder:
                rank_values[position] = holder[last]
            holder[last] = None
        entries: dict[str, Any] = {f"rank_{ranks.current_rank()}": (rank_values,)}
        if ranks.current_rank() == 0:
            shared = {key: _mapped(value, (key,), self._with_reference) for key, value in shared.items()}
            places = [(path, self._is_in_module(path)) for path in differing]
            entries["index"] = ranks.world_size(), shared, places
        return entries | self._tensors

    def _with_reference(self, value: Any, path: Path) -> Any:
        return (TENSOR, self._add_tensor(value, path), None) if isinstance(value, torch.Tensor) else value

    def _is_in_module(self, path: Path) -> bool:
        return path[0][0] == MODULE or any(path[: len(above)] == above for above in self._module_paths)


def _outline(value: Any) -> Any:
    """Return the nested dictionaries of a value, with a digest in place of all else."""
    if type(value) in (dict, OrderedDict):
        return {key: _outline(item) for key, item in value.items()}
    return values.digest(value)


def _differing_entries(outlines: list[dict[Any, Any]]) -> Iterator[Path]:
    """Yield the places at which the ranks' values differ. What only rank 0 passes is meant for all."""
    for key in dict.fromkeys(key for outline in outlines for key in outline):
        if any(key in outline for outline in outlines[1:]):
            yield from _differing([outline.get(key) for outline in outlines], (key,))


def _differing(outlines: list[Any], path: Path) -> Iterator[Path]:
    first = outlines[0]
    if all(isinstance(outline, dict) and outline.keys() == first.keys() for outline in outlines):
        for key in first:
            yield from _differing([outline[key] for outline in outlines], (*path, key))
    elif any(outline != first for outline in outlines):
        yield path
