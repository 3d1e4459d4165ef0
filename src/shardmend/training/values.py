"""Defines which live values are plain data, such as a scheduler's state, and deserializes saved ones.

Only the types that are listed here are created. Nothing that a file names is imported or called.
"""

import copy
import io
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import PosixPath, PurePosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash

from shardmend.checkpoints.containers.inert_pickle import MAX_DEPTH, Global, Instance, Ordered, PickledSet, Size
from shardmend.checkpoints.recovery.checksums import verify_checksums
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.transfer.executor import Executor, read_into_memory
from shardmend.checkpoints.transfer.plan import TensorSource
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Storage
from shardmend.tensors import dtypes
from shardmend.tensors.tensor import Tensor

_NUMPY_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1")
_ATOMS = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, PosixPath, PurePosixPath)
_FROM_ARGUMENTS: dict[str, Any] = {
    "Counter": Counter,
    "set": set,
    "frozenset": frozenset,
    "device": torch.device,
    "PosixPath": PosixPath,
    "PurePosixPath": PurePosixPath,
}
_NAMESPACES: dict[str, Any] = {"Namespace": Namespace, "SimpleNamespace": SimpleNamespace}
_FACTORIES = {"int": int, "long": int, "float": float, "list": list, "dict": dict, "set": set}
"""The default factories of a `defaultdict`. The pickle protocol of `torch.save` calls `int` by its old name."""


class NotPlainDataError(ShardmendError):
    """A saved value contains an object that only its own class could create."""


def _contents(value: Any) -> list[Any] | None:
    """Return the values in a plain container, or None for anything else."""
    kind = type(value)
    if kind in (dict, OrderedDict, Counter):
        return [*value, *value.values()]
    if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
        return [*value, *value.values()]
    if kind in (list, tuple, set, frozenset, deque, torch.Size):
        return list(value)
    if kind in _NAMESPACES.values():
        return [vars(value)]
    if kind is io.BytesIO:
        return [value.getvalue(), value.tell()]
    return None


def find_unsupported(value: Any, depth: int = 0) -> str | None:
    """Describe the first part of a live value that would not come back from a file, or return None."""
    if depth > MAX_DEPTH // 4:
        return "containers that are nested too deeply"
    if (contents := _contents(value)) is not None:
        return next(filter(None, (find_unsupported(item, depth + 1) for item in contents)), None)
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.layout != torch.strided or value.is_meta or value.is_nested or value.is_conj() or value.is_neg():
            return "a tensor that is sparse, nested, lazily conjugated or on the meta device"
        return None if str(value.dtype).removeprefix("torch.") in dtypes.BY_NAME else f"a tensor of {value.dtype}"
    if type(value) is np.ndarray or isinstance(value, np.generic):
        is_known = value.dtype.isnative and value.dtype.str[1:] in _NUMPY_TYPES
        return None if is_known else f"NumPy data of the type {value.dtype}"
    return None if type(value) in _ATOMS else f"an object of the class {type(value).__name__}"


def digest(value: Any) -> int:
    """Hash plain data, so that the ranks can compare their values without sending them."""
    hashed = xxhash.xxh3_64(type(value).__name__.encode())
    if (contents := _contents(value)) is not None:
        parts = [digest(item) for item in contents]
        hashed.update(repr(sorted(parts) if isinstance(value, (set, frozenset)) else parts).encode())
    elif isinstance(value, torch.Tensor):
        hashed.update(repr((value.dtype, value.shape)).encode())
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
        hashed.update(flat.view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray):
        hashed.update(repr((value.dtype, value.shape)).encode() + value.tobytes())
    else:
        hashed.update(ascii(value).encode())
    return hashed.intdigest()


def with_empty_entries(saved: Any, live_state: Any) -> Any:
    """Return a saved state with the empty dictionaries that `live_state`, the live object's state, has and it lacks.

    DCP stores nothing for an empty dictionary, and `dcp.load` leaves the live one in its place.
    """
    if isinstance(saved, list) and isinstance(live_state, list) and len(saved) == len(live_state):
        return type(saved)(map(with_empty_entries, saved, live_state))
    if not isinstance(saved, dict) or not isinstance(live_state, dict):
        return saved
    filled = copy.copy(saved)
    for key, value in live_state.items():
        if key in saved:
            filled[key] = with_empty_entries(saved[key], value)
        elif str(key) not in saved and _is_dropped_by_dcp(value):
            filled[key] = value
    return filled


def _is_dropped_by_dcp(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_dropped_by_dcp, value.values()))
    return isinstance(value, list) and bool(value) and all(map(_is_dropped_by_dcp, value))


class Deserializer:
    """Turns the inert values of the pickle reader into live ones. Shared references stay shared."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._cache: dict[int, Any] = {}
        self._alive: list[object] = []

    def __call__(self, value: Any, depth: int = 0) -> Any:
        if value is None or isinstance(value, (bool, int, float, str, bytes)):
            return value
        if depth > MAX_DEPTH:
            raise NotPlainDataError("it contains itself")
        if id(value) not in self._cache:
            self._alive.append(value)
            self._cache[id(value)] = self._make(value, depth + 1)
        return self._cache[id(value)]

    def _make(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, dict):
            return (OrderedDict if isinstance(value, Ordered) else dict)(
                (self(k, depth), self(v, depth)) for k, v in value.items()
            )
        if isinstance(value, (list, tuple)):
            kind: Any = {PickledSet: set, Size: torch.Size}.get(type(value), type(value))
            return kind([self(item, depth) for item in value])
        if (
            isinstance(value, Global)
            and value.module == "torch"
            and isinstance(vars(torch).get(value.name), torch.dtype)
        ):
            return vars(torch)[value.name]
        if isinstance(value, Instance):
            return self._instance(value, depth)
        raise NotPlainDataError(f"it holds {value}")

    def _instance(self, value: Instance, depth: int) -> Any:
        name = value.name
        if name in _FROM_ARGUMENTS:
            return _FROM_ARGUMENTS[name](*self(value.args, depth))
        if name in _NAMESPACES:
            return _NAMESPACES[name](**self(value.attributes, depth))
        if name == "deque":
            return deque(self(value.appended or [], depth), *self(value.args[1:], depth))
        if name == "defaultdict" and all(getattr(factory, "name", "") in _FACTORIES for factory in value.args):
            factory = _FACTORIES[value.args[0].name] if value.args else None
            return defaultdict(factory, self(value.items or {}, depth))
        if name == "BytesIO" and isinstance(value.state, tuple):
            stream = io.BytesIO(self(value.state[0], depth))
            stream.seek(value.state[1])
            return stream
        if name == "bytes" and not value.args:
            return b""
        if name == "encode" and value.args[1:] == ("latin1",):
            return str(value.args[0]).encode("latin-1")
        if name == "scalar" and len(value.args) == 2:
            return _array(value.args[0], self(value.args[1], depth))[0].item()
        if name == "_reconstruct" and isinstance(value.state, tuple) and len(value.state) == 5:
            _, shape, dtype, is_fortran, data = value.state
            return _array(dtype, self(data, depth)).reshape(shape, order="F" if is_fortran else "C")
        raise NotPlainDataError(f"it holds an object of the class {value.kind if name else '?'}")

    def _tensor(self, tensor: Tensor) -> Any:
        dtype, chunks = getattr(torch, tensor.dtype.name), list(tensor.copies[0].chunks)
        if not tensor.numel:
            return torch.empty(tensor.shape, dtype=dtype)
        executor, damage = Executor(self._storage), Damage()
        data = read_into_memory(executor, [TensorSource("", tensor.shape, tensor.dtype, chunks)])
        verify_checksums(executor, (chunk.array.checksum_range for chunk in chunks), {}, damage)
        if damage.findings:
            raise ShardmendError(
                f"{damage.findings[0].file}: {damage.findings[0].message}", exit_code=1, findings=damage.findings
            )
        return torch.frombuffer(data, dtype=dtype).view(tensor.shape)


def _array(dtype: object, data: object) -> Any:
    code = dtype.args[0] if isinstance(dtype, Instance) and dtype.args else None
    if code not in _NUMPY_TYPES or not isinstance(data, bytes):
        raise NotPlainDataError("it holds a NumPy array that is not numeric")
    return np.frombuffer(data, f"<{code}").copy()
