"""Writing the inert reader's values as a pickle of protocol 2, in the opcodes that `weights_only` allows.

Python's pickler cannot: it imports every class that it names.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from shardmend.checkpoints.containers.inert_pickle import Global, Instance, Members, Ordered, Persistent, Size

_BATCH = 1000
_CONSTANTS = {None: b"N", True: b"\x88", False: b"\x89"}


def call(name: str, *args: object) -> Instance:
    module, _, function = name.rpartition(".")
    return Instance(Global(module, function), args)


def instance(name: str, state: object) -> Instance:
    """An object of a class, with this state."""
    module, _, kind = name.rpartition(".")
    return Instance(Global(module, kind), (), state, is_new=True)


def dumps(value: object, stand_in: Callable[[Any], object] | None = None) -> bytes:
    """`stand_in` gives what to write for a value of any other type. Raises ValueError for what cannot be written."""
    pickler = _Pickler(stand_in)
    try:
        pickler.save(value)
    except RecursionError:
        raise ValueError("a value holds itself in a way that no pickle can") from None
    return b"\x80\x02" + pickler.out + b"."


class _Pickler:
    def __init__(self, stand_in: Callable[[Any], object] | None) -> None:
        self.out, self._stand_in = bytearray(), stand_in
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
        elif known := self._memo.get(_identity(value)):
            self.out += known
        elif type(value) is str:
            data = value.encode("utf-8", "surrogatepass")
            self._begin(value, b"X" + struct.pack("<I", len(data)) + data)
        elif type(value) is tuple:
            self.out += b"("
            self._save_all(value)
            self._begin(value, b"t")
        elif type(value) is list:
            self._begin(value, b"]")
            self._fill(value, b"e")
        elif type(value) is dict:
            self._begin(value, b"}")
            self._set_items(value)
        elif type(value) is Global:
            self._global(value)
        elif type(value) is Persistent:
            self.save(value.id)
            self.out += b"Q"
        else:
            self._instance(value, self._as_instance(value))

    def _begin(self, value: object, opcodes: bytes) -> None:
        index = struct.pack("<I", len(self._alive))
        self.out += opcodes + b"r" + index
        self._memo[_identity(value)] = b"j" + index
        self._alive.append(value)

    def _save_all(self, values: Sequence[object]) -> None:
        for value in values:
            self.save(value)

    def _fill(self, values: Sequence[object], opcode: bytes) -> None:
        for start in range(0, len(values), _BATCH):
            self.out += b"("
            self._save_all(values[start : start + _BATCH])
            self.out += opcode

    def _set_items(self, items: dict[Any, Any]) -> None:
        self._fill([part for item in items.items() for part in item], b"u")

    def _global(self, name: Global) -> None:
        if not str(name).isprintable():  # a line break would end the name, and the rest would be opcodes
            raise ValueError("a class has an impossible name")
        outer, dot, inner = name.name.rpartition(".")
        if dot:
            self._instance(name, call("builtins.getattr", Global(name.module, outer), inner))
        else:
            self._begin(name, f"c{name.module}\n{name.name}\n".encode())

    def _as_instance(self, value: Any) -> Instance:
        if type(value) is Ordered:
            ordered = call("collections.OrderedDict")
            ordered.items = value
            return ordered
        if type(value) is Size:
            return call("torch.Size", tuple(value))
        if type(value) is Members:
            return call("builtins.set", list(value))
        if type(value) is bytes:
            return call("_codecs.encode", value.decode("latin-1"), "latin1")
        made = value if type(value) is Instance or self._stand_in is None else self._stand_in(value)
        assert isinstance(made, Instance)
        return made

    def _instance(self, value: object, made: Instance) -> None:
        if made.keywords:
            self._save_all([Global("copyreg", "__newobj_ex__"), (made.kind, made.args, made.keywords)])
        else:
            self._save_all([made.kind, made.args])
        self._begin(value, b"\x81" if made.is_new and not made.keywords else b"R")
        self._fill(made.appended or (), b"e")
        self._set_items(made.items or {})
        if made.state is not None:
            self.save(made.state)
            self.out += b"b"


def _identity(value: object) -> object:
    return value if type(value) in (str, Global) else id(value)


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return b"K" + bytes([value])
    if -(2**31) <= value < 2**31:
        return b"J" + struct.pack("<i", value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    return (b"\x8a" + bytes([len(data)]) if len(data) < 256 else b"\x8b" + struct.pack("<I", len(data))) + data
