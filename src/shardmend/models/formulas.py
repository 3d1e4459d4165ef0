"""Evaluates the formulas in the table of model families, which give a model's modules as a function of its config.

A formula is JSON. A scalar stands for itself, and a list is an operation with its arguments:
`["*", ["get", ["config"], "num_heads", 32], 128]`. A module evaluates to a dict of its children.

The config is a user's file, so the number of steps and the size of every value are limited.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardmend.tensors.chunks import Shape

Formula = Any

MATCH_ANY = ".*"
"""The pattern that stands in for a list of ignored names that was not derived."""
_MAX_STEPS = 2_000_000
_MAX_LENGTH = 10_000
_MAX_NUMBER = 1 << 62


class NotDerivedError(Exception):
    """The table does not say what model a config describes, or the config describes none."""


EVALUATION_ERRORS = (
    NotDerivedError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
"""What a formula raises for a config with impossible values, or with an option whose effect was not derived."""


class Leaf(NamedTuple):
    """Describes a parameter or a persistent buffer."""

    shape: Shape | None
    """None if only the tensor's name was derived."""
    is_parameter: bool


class Module(dict[str, Any]):
    """Holds a module's tensors and submodules by name, in the order in which it defines them."""

    kind = ""
    """The class of `torch.nn` that it derives from, such as `Linear`, or Transformers' `Conv1D`."""
    model: Mapping[str, Any] | None = None
    """What the class declares, if it is a `PreTrainedModel`."""


def _limit_length(length: int) -> None:
    if length > _MAX_LENGTH:
        raise NotDerivedError


def _multiply(left: Any, right: Any) -> Any:
    for sequence, times in ((left, right), (right, left)):
        if isinstance(sequence, list | str):
            _limit_length(len(sequence) * operator.index(times))
    return left * right


def _range(*arguments: int) -> list[int]:
    _limit_length(len(range(*arguments)))
    return list(range(*arguments))


def _modules(children: Any) -> Module:
    if isinstance(children, dict):
        return Module({str(name): child for name, child in children.items()})
    return Module({str(index): child for index, child in enumerate(children)})


def _add(left: Any, right: Any) -> Any:
    if isinstance(left, Module):
        return _modules([*left.values(), *(right.values() if isinstance(right, Module) else right)])
    return left + right


def _with_item(container: Any, key: Any, value: Any) -> Any:
    copy = type(container)(container)
    copy[key] = value
    return copy


def _layer_overrides(per_layer_config: Mapping[Any, Any] | None, layer: int) -> Any:
    return {int(key): value for key, value in (per_layer_config or {}).items()}.get(layer, {})


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": _add,
    "-": operator.sub,
    "*": _multiply,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": lambda left, right: operator.mod(+left, right),  # The sign rejects a string, which `%` would format.
    "**": lambda base, exponent: base**exponent if abs(exponent) < 64 else math.pow(base, exponent),
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    "not": operator.not_,
    "in": lambda value, container: value in container,
    "type": lambda value: type(value).__name__,
    "item": operator.getitem,
    "slice": lambda sequence, *bounds: sequence[slice(*bounds)],
    "with": _with_item,
    "without": lambda mapping, key: {name: value for name, value in mapping.items() if name != key},
    "|": operator.or_,
    "list": lambda *items: list(items),
    "dict": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "range": _range,
    "elements": list,
    "enumerate": lambda *arguments: list(map(list, enumerate(*arguments))),
    "zip": lambda *sequences: list(map(list, zip(*sequences, strict=False))),
    "reversed": lambda sequence: list(reversed(sequence)),
    "set": lambda sequence: list(dict.fromkeys(sequence)),
    "items": lambda mapping: list(map(list, mapping.items())),
    "values": lambda mapping: list(mapping.values()),
    "index": lambda sequence, value: sequence.index(value),
    "count": lambda sequence, value: sequence.count(value),
    "prod": lambda numbers: math.prod(+number for number in numbers),
    "modules": _modules,
    "layer_overrides": _layer_overrides,
    **{function.__name__: function for function in (abs, all, any, bool, float, int, len, max, min, round, sorted)},
    **{function.__name__: function for function in (str, sum, math.ceil, math.floor, math.log, math.log2, math.sqrt)},
    **{name: getattr(str, name) for name in ("endswith", "lower", "split", "startswith", "strip")},
}
"""The operations that evaluate all their arguments. The others are the methods of `Evaluator`."""


class Evaluator:
    """Evaluates the formulas of one family for one config."""

    def __init__(
        self,
        family: Mapping[str, Any],
        config: Mapping[str, Any],
        load_family: Callable[[str], Mapping[str, Any] | None],
        parent: "Evaluator | None" = None,
    ) -> None:
        self.family, self.config, self._load_family = family, config, load_family
        self._root: Evaluator = parent._root if parent else self
        self._steps = 0
        self._variables: dict[str, Any] = {}
        self._variable_reads = 0
        self._constants: dict[int, Any] = {}
        """The values of the shared formulas that depend on no loop."""
        self._in_iteration: dict[int, Any] = {}
        """The values of the other shared formulas, until a loop advances."""
        self._parts: dict[int, Evaluator] = {}

    def evaluate(self, formula: Formula) -> Any:
        """Return a formula's value. Raises one of `EVALUATION_ERRORS` if it has none."""
        if not isinstance(formula, list):
            return formula
        self._root._steps += 1
        if self._root._steps > _MAX_STEPS:
            raise NotDerivedError
        operation, *arguments = formula
        if operation in FUNCTIONS:
            return FUNCTIONS[operation](*map(self.evaluate, arguments))
        return getattr(self, f"_{operation}")(*arguments)

    def setting(self, name: str) -> Any:
        """Return an attribute of the config as Transformers computes it, with its default, alias or derived value."""
        settings = self.family["settings"]
        return self.evaluate(settings[name]) if name in settings else self.config[name]

    def _config(self) -> Mapping[str, Any]:
        return self.config

    def _unknown(self) -> None:
        raise NotDerivedError

    def _ref(self, index: int) -> Any:
        if index in self._constants:
            return self._constants[index]
        if index in self._in_iteration:
            self._variable_reads += 1
            return self._in_iteration[index]
        reads = self._variable_reads
        value = self.evaluate(self.family["shared"][index])
        (self._constants if reads == self._variable_reads else self._in_iteration)[index] = value
        return value

    def _if(self, condition: Formula, then: Formula, otherwise: Formula) -> Any:
        return self.evaluate(then if self.evaluate(condition) else otherwise)

    def _get(self, mapping: Formula, key: Formula, default: Formula) -> Any:
        mapping, key = self.evaluate(mapping), self.evaluate(key)
        return mapping[key] if key in mapping else self.evaluate(default)

    def _var(self, name: str) -> Any:
        self._variable_reads += 1
        return self._variables[name]

    def _loop(self, is_closed: bool, variable: str, sequence: Formula, result: str, *states: Formula) -> Any:
        """Run a loop, and return the final value of one of its states. Each is a name, a first value and a step."""
        outer = self._variables, self._in_iteration, self._variable_reads
        names, steps = states[::3], states[2::3]
        values = dict(zip(names, map(self.evaluate, states[1::3]), strict=True))
        elements = list(self.evaluate(sequence))
        _limit_length(len(elements))
        try:
            for element in elements:
                self._variables, self._in_iteration = outer[0] | values | {variable: element}, {}
                values = dict(zip(names, map(self.evaluate, steps), strict=True))
        finally:
            self._variables, self._in_iteration = outer[:2]
        if is_closed:
            self._variable_reads = outer[2]
        return values[result]

    def _tensor(self, is_parameter: bool, shape: Formula) -> Leaf:
        sizes = self.evaluate(shape) if is_parameter else self._try(shape, None)
        if sizes is None:
            return Leaf(None, is_parameter)
        if not all(type(size) is int and size >= 0 for size in sizes) or math.prod(sizes) > _MAX_NUMBER:
            raise NotDerivedError
        return Leaf(tuple(sizes), is_parameter)

    def _module(self, kind: str, *entries: Formula) -> Module:
        """Build a module from pairs of a name and a child. A child without a name is a dict of further children."""
        module = Module()
        module.kind = kind
        for name, formula in zip(entries[::2], entries[1::2], strict=True):
            child = self.evaluate(formula)
            if name is None:
                module.update(child or {})
            elif isinstance(child, Module | Leaf):
                module[name] = child
        return module

    def _try(self, formula: Formula, fallback: Formula) -> Any:
        try:
            return self.evaluate(formula)
        except EVALUATION_ERRORS:
            return self.evaluate(fallback)

    def _rejects(self, condition: Formula) -> None:
        """Fail where the model's constructor raises an error. A condition that was not derived does not count."""
        if self._try(condition, False):
            raise ValueError

    def _pretrained(self, module: Formula, declared: Formula) -> Module:
        children = Module(self.evaluate(module))
        children.model = self.evaluate(declared)
        return children

    def _part(self, formula: Formula) -> "Evaluator":
        """Return the evaluator for a nested config whose family only its `model_type` tells."""
        config = self.evaluate(formula)
        if id(config) not in self._parts:
            family = self._load_family(config["model_type"])
            if family is None:
                raise NotDerivedError
            self._parts[id(config)] = Evaluator(family, config, self._load_family, self)
        return self._parts[id(config)]

    def _setting(self, config: Formula, name: str, *default: Formula) -> Any:
        part = self._part(config)
        if default and name not in part.family["settings"] and name not in part.config:
            return self.evaluate(default[0])
        return part.setting(name)

    def _auto(self, auto_class: str, config: Formula) -> Any:
        part = self._part(config)
        names: Sequence[str] = part.family["auto"][auto_class]
        name = next((name for name in part.config.get("architectures") or () if name in names), names[0])
        return part.evaluate(part.family["classes"][name])
