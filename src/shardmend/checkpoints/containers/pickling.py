"""Writing the values that `inert_pickle` reads as a pickle of protocol 2, in the opcodes that `weights_only` allows.

Python's pickler cannot do this without torch: it imports every class that it names.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from shardmend.checkpoints.containers.inert_pickle import Global, Instance, Ordered, Persistent, PickledSet, Size

_BATCH_SIZE = 1000
_CONSTANTS = {None: b"N", True: b"\x88", False: b"\x89"}


def call(name: str, *args: object) -> Instance:
    """Return a value that unpickles as a call of the function with this dotted name."""
    module, _, function = name.rpartition(".")
    return Instance(Global(module, function), args)


def instance(name: str, state: object) -> Instance:
    """Return a value that unpickles as an object of the class with this dotted name, and with this state."""
    module, _, kind = name.rpartition(".")
    return Instance(Global(module, kind), (), state, is_new=True)


def dumps(value: object, reduce: Callable[[Any], object] | None = None) -> bytes:
    """Return a value as a pickle, or raise `ValueError`. `reduce` gives the `Instance` for any unknown type."""
    pickler = _Pickler(reduce)
    try:
        pickler.save(value)
    except RecursionError:
        raise ValueError("a value refers to itself in a way that cannot be pickled") from None
    return b"\x80\x02" + pickler.out + b"."


class _Pickler:
    def __init__(self, reduce: Callable[[Any], object] | None) -> None:
        self.out, self._reduce = bytearray(), reduce
        self._memo: dict[object, bytes] = {}
        self._alive: list[object] = []
        """Everything in the memo, so that no other object takes its id."""

    def save(self, value: Any) -> None:
        if value is None or type(value) is bool:
            self.out += _CONSTANTS[value]
        elif type(value) is int:
            self.out += _integer(value)
        elif type(value) is float:
            self.out += b"G" + struct.pack(">d", value)
        elif reference := self._memo.get(_identity(value)):
            self.out += reference
        elif type(value) is str:
            data = value.encode("utf-8", "surrogatepass")
            self._write_and_memoize(value, b"X" + struct.pack("<I", len(data)) + data)
        elif type(value) is tuple:
            self.out += b"("
            self._save_all(value)
            self._write_and_memoize(value, b"t")
        elif type(value) is list:
            self._write_and_memoize(value, b"]")
            self._save_in_batches(value, b"e")
        elif type(value) is dict:
            self._write_and_memoize(value, b"}")
            self._set_items(value)
        elif type(value) is Global:
            self._save_global(value)
        elif type(value) is Persistent:
            self.save(value.id)
            self.out += b"Q"
        else:
            self._save_instance(value, self._as_instance(value))

    def _write_and_memoize(self, value: object, opcodes: bytes) -> None:
        index = struct.pack("<I", len(self._alive))
        self.out += opcodes + b"r" + index
        self._memo[_identity(value)] = b"j" + index
        self._alive.append(value)

    def _save_all(self, values: Sequence[object]) -> None:
        for value in values:
            self.save(value)

    def _save_in_batches(self, values: Sequence[object], opcode: bytes) -> None:
        for start in range(0, len(values), _BATCH_SIZE):
            self.out += b"("
            self._save_all(values[start : start + _BATCH_SIZE])
            self.out += opcode

    def _set_items(self, items: dict[Any, Any]) -> None:
        self._save_in_batches([part for item in items.items() for part in item], b"u")

    def _save_global(self, name: Global) -> None:
        if not str(name).isprintable():  # a line break would end the name, and the rest would be opcodes
            raise ValueError("a class has an invalid name")
        outer, dot, inner = name.name.rpartition(".")
        if dot:
            self._save_instance(name, call("builtins.getattr", Global(name.module, outer), inner))
        else:
            self._write_and_memoize(name, f"c{name.module}\n{name.name}\n".encode())

    def _as_instance(self, value: Any) -> Instance:
        if type(value) is Ordered:
            ordered = call("collections.OrderedDict")
            ordered.items = value
            return ordered
        if type(value) is Size:
            return call("torch.Size", tuple(value))
        if type(value) is PickledSet:
            return call("builtins.set", list(value))
        if type(value) is bytes:
            return call("_codecs.encode", value.decode("latin-1"), "latin1")
        reduced = value if type(value) is Instance or self._reduce is None else self._reduce(value)
        assert isinstance(reduced, Instance)
        return reduced

    def _save_instance(self, value: object, reduced: Instance) -> None:
        if reduced.keywords:
            self._save_all([Global("copyreg", "__newobj_ex__"), (reduced.kind, reduced.args, reduced.keywords)])
        else:
            self._save_all([reduced.kind, reduced.args])
        self._write_and_memoize(value, b"\x81" if reduced.is_new and not reduced.keywords else b"R")
        self._save_in_batches(reduced.appended or (), b"e")
        self._set_items(reduced.items or {})
        if reduced.state is not None:
            self.save(reduced.state)
            self.out += b"b"


def _identity(value: object) -> object:
    return value if type(value) in (str, Global) else id(value)


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return b"K" + bytes([value])
    if -(2**31) <= value < 2**31:
        return b"J" + struct.pack("<i", value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if len(data) < 256:
        return b"\x8a" + bytes([len(data)]) + data
    return b"\x8b" + struct.pack("<I", len(data)) + data
