"""Dicts in Python code, from the syntax tree alone. What only running the code would tell is `COMPUTED`."""

import ast
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from shardmend.preflight.configs.reading.source import SourceFile, too_complex
from shardmend.preflight.configs.reading.tree import COMPUTED, MAX_DEPTH, MAX_NODES, MAX_NUMBER, Node

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_CHANGING_METHODS = frozenset({"update", "setdefault", "pop", "clear"})


def pairs_of(code: ast.AST) -> list[tuple[str | None, ast.AST, ast.expr]] | None:
    """The key, its place and the value of each entry of `{...}` or `dict(...)`. A key that is not text is None."""
    if isinstance(code, ast.Dict):
        return [
            (key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else None, key or value, value)
            for key, value in zip(code.keys, code.values, strict=True)
        ]
    if isinstance(code, ast.Call) and isinstance(code.func, ast.Name) and code.func.id == "dict":
        return [(None, value, value) for value in code.args] + [(word.arg, word, word.value) for word in code.keywords]
    return None


def _subscripts(code: ast.expr) -> tuple[str, list[str]]:
    """Of `a["b"]["c"]`, the variable and the keys, as far as they are literal."""
    keys: list[str] = []
    while isinstance(code, ast.Subscript):
        index = code.slice
        keys = [index.value, *keys] if isinstance(index, ast.Constant) and isinstance(index.value, str) else []
        code = code.value
    return code.id if isinstance(code, ast.Name) else code.attr if isinstance(code, ast.Attribute) else "", keys


class Dicts:
    """Builds trees from the dicts of one module."""

    def __init__(self, source: SourceFile, module: ast.Module) -> None:
        self._source, self._left = source, MAX_NODES
        self._variables: dict[ast.expr, str] = {}
        self._passed_on: set[ast.AST | str] = set()
        self._changes: dict[str, list[list[str]]] = defaultdict(list)
        self._bindings: Counter[str] = Counter()
        for code in ast.walk(module):
            self._note(code)
        self._constants = {name: value for value, name in self._variables.items() if self._bindings[name] == 1}

    def _note(self, code: ast.AST) -> None:
        if isinstance(code, ast.Assign | ast.AnnAssign) and code.value:
            target = code.targets[0] if isinstance(code, ast.Assign) else code.target
            if isinstance(target, ast.Name | ast.Attribute):
                self._variables[code.value] = _subscripts(target)[0]
        elif isinstance(code, ast.Name | ast.Attribute) and not isinstance(code.ctx, ast.Load):
            self._bindings[_subscripts(code)[0]] += 1
        elif isinstance(code, ast.arg):
            self._bindings[code.arg] += 1
        elif isinstance(code, ast.Return) and code.value:
            self._pass_on(code.value)
        elif isinstance(code, ast.Subscript) and not isinstance(code.ctx, ast.Load):
            self._change(code)
        elif isinstance(code, ast.Attribute) and code.attr in _CHANGING_METHODS:
            self._change(code.value)
        elif isinstance(code, ast.Call) and isinstance(code.func, ast.Attribute) and code.func.attr == "update":
            self._pass_on(*code.args)
        elif isinstance(code, ast.AugAssign):
            self._change(code.target)
            self._pass_on(code.value)
        elif isinstance(code, ast.BinOp) and isinstance(code.op, ast.BitOr):
            self._pass_on(code.left, code.right)
        elif isinstance(code, ast.Dict):
            self._pass_on(*(value for key, value in zip(code.keys, code.values, strict=True) if key is None))

    def _pass_on(self, *parts: ast.expr) -> None:
        self._passed_on.update(part.id if isinstance(part, ast.Name) else part for part in parts)

    def _change(self, target: ast.expr) -> None:
        variable, keys = _subscripts(target)
        self._changes[variable].append(keys)

    def variable_of(self, code: ast.expr) -> str:
        return self._variables.get(code, "")

    def tree(self, code: ast.expr) -> Node:
        self._left = MAX_NODES
        root = self._node(code, (), code.lineno, 0)
        # Whoever receives the dict may complete it.
        root.is_open |= code in self._passed_on or self.variable_of(code) in self._passed_on
        return root

    def _node(self, code: ast.expr, path: tuple[str, ...], line: int, depth: int) -> Node:
        self._left -= 1
        if self._left < 0:
            raise too_complex(self._source.path, "its dicts expand without end")
        if depth > MAX_DEPTH:
            return Node(self._source, path, line, COMPUTED)
        if isinstance(code, ast.Name) and code.id in self._constants:
            return self._node(self._constants[code.id], path, line, depth + 1)
        pairs = pairs_of(code)
        if pairs is None:
            return Node(self._source, path, line, self._value(code, depth + 1))
        node = Node(self._source, path, line, entries=[], is_open=any(key is None for key, _, _ in pairs))
        node.entries = [
            self._node(value, (*path, key), getattr(place, "lineno", line), depth + 1)
            for key, place, value in pairs
            if key is not None
        ]
        for keys in self._changes.get(self._variables.get(code, "?"), ()):
            _forget(node, keys)
        return node

    def _value(self, code: ast.expr, depth: int) -> object:
        def values(*parts: ast.expr) -> Iterator[object]:
            return (self._node(part, (), 0, depth).value for part in parts)

        if isinstance(code, ast.Constant):
            return COMPUTED if isinstance(code.value, int) and code.value > MAX_NUMBER else code.value
        if isinstance(code, ast.List | ast.Tuple):
            return list(values(*code.elts))
        if isinstance(code, ast.UnaryOp) and isinstance(code.op, ast.USub):
            (number,) = values(code.operand)
            return -number if isinstance(number, int | float) else COMPUTED
        if isinstance(code, ast.BinOp) and type(code.op) in _ARITHMETIC:
            left, right = values(code.left, code.right)
            if all(isinstance(side, int | float) and 0 < abs(side) < MAX_NUMBER for side in (left, right)):
                return _ARITHMETIC[type(code.op)](left, right)
        return COMPUTED


def _forget(block: Node, keys: list[str]) -> None:
    """Other code assigns to this path, so what the dict says there may not be what the library gets."""
    if block.entries is None:
        return
    if not keys:
        block.is_open = True
    elif len(keys) > 1 and block[keys[0]].is_block:
        _forget(block[keys[0]], keys[1:])
    else:
        kept = [entry for entry in block.entries if entry.key != keys[0]]
        block.entries = [*kept, Node(block.source, (*block.path, keys[0]), block[keys[0]].line, COMPUTED)]
