"""The values of a constructor that runs on an unknown config, and their translation into formulas.

A value is a plain Python value, a `Symbol` or an `Instance`. Lists and dicts may hold any of these and are never
changed in place: `layers.append(layer)` assigns a longer list to `layers`.
"""

from collections import Counter
from functools import cache

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardmend.models.formulas import EVALUATION_ERRORS, FUNCTIONS

SCALARS = (bool, int, float, str, type(None))
MODULE_OPERATIONS = ("parameter", "buffer", "modules", "auto", "failed")
DYNAMIC_CHILDREN = "*"
"""The attribute that holds the children whose names depend on the config."""
REJECTED = "!"
"""The attribute that is true where a constructor raises an error."""
_MIN_SHARED_CHARACTERS = 24


class Symbol:
    """An operation on values that depend on the config. Equal operations are one object."""

    def __init__(self, operation, arguments):
        self.operation, self.arguments = operation, arguments
        self.has_objects = operation == "if" and any(map(_is_object, arguments[1:]))
        """Whether this is a choice between things that no formula can compute with, such as classes."""


class Scope:
    """Holds variables. `depth` is the number of conditions and loops that were open when it was made."""

    def __init__(self, depth):
        self.depth, self.slots = depth, {}


class Instance(Scope):
    """An object under construction: a module, a config or a helper."""

    def __init__(self, cls, depth):
        super().__init__(depth)
        self.cls = cls
        self.assignments = []
        """The name and the condition of each assignment of a child. They decide the order of the parameters."""
        self.declared = None
        """What a `PreTrainedModel` declares about its tensors."""


class Loop:
    """A loop over a sequence that depends on the config, with the first value and the step of each state."""

    def __init__(self, variable, sequence):
        self.variable, self.sequence = variable, sequence
        self.slots, self.first, self.steps = {}, {}, {}


def _is_object(value):
    if isinstance(value, Symbol):
        return value.has_objects or value.operation in ("array", "undefined", "extras", *MODULE_OPERATIONS)
    return not isinstance(value, (*SCALARS, list, tuple, dict))


def _identity(value):
    if isinstance(value, list | tuple):
        return tuple(map(_identity, value))
    if isinstance(value, dict):
        return dict, _identity(list(value.items()))
    return (type(value), value) if isinstance(value, SCALARS) else id(value)


_SYMBOLS = {}


def symbol(operation, *arguments):
    """Return the symbol for an operation."""
    key = operation, _identity(arguments)
    if key not in _SYMBOLS:
        _SYMBOLS[key] = Symbol(operation, arguments)
    return _SYMBOLS[key]


UNKNOWN = symbol("unknown")
"""A value that was not derived. It matters only if a tensor depends on it."""
FAILED = symbol("failed")
"""A value that was not derived and may be a module."""
UNDEFINED = symbol("undefined")


def is_symbol(value, *operations):
    """Return whether a value is the symbol of one of these operations."""
    return isinstance(value, Symbol) and value.operation in operations


def is_known(value):
    """Return whether a value does not depend on the config."""
    if isinstance(value, dict):
        return all(map(is_known, value.items()))
    if isinstance(value, list | tuple):
        return all(map(is_known, value))
    return not isinstance(value, Symbol | Instance)


def compute(operation, *arguments):
    """Apply one of the formulas' functions now if its arguments are known, and otherwise return its symbol."""
    if any(argument is UNKNOWN or argument is FAILED for argument in arguments):
        return UNKNOWN
    if not is_known(arguments):
        return symbol(operation, *arguments)
    try:
        return FUNCTIONS[operation](*(list(each) if isinstance(each, tuple) else each for each in arguments))
    except EVALUATION_ERRORS:
        return UNKNOWN


def choice(condition, then, otherwise):
    """Return the value that is `then` where the condition holds, and `otherwise` elsewhere."""
    if not isinstance(condition, Symbol):
        return then if condition else otherwise
    if _identity(then) == _identity(otherwise):
        return then
    if condition.operation == "not":
        return choice(condition.arguments[0], otherwise, then)
    return symbol("if", condition, then, otherwise)


@cache
def _is_module_symbol(value):
    if value.operation == "if":
        return any(map(is_module, value.arguments[1:]))
    if value.operation == "final":
        loop, name = value.arguments
        return is_module(loop.first[name]) or is_module(loop.steps[name])
    if value.operation == "var":
        return is_module(value.arguments[1])
    if value.operation in ("+", "with", "|"):
        return is_module(value.arguments[0])
    return value.operation in MODULE_OPERATIONS


def is_module(value):
    """Return whether `torch.nn.Module` may register a value as a child."""
    if isinstance(value, Instance):
        return issubclass(value.cls, nn.Module)
    return isinstance(value, Symbol) and _is_module_symbol(value)


class Formula:
    """An operation of the table, with the loop variables that it reads."""

    def __init__(self, parts, variables):
        self.parts, self.variables = parts, variables


class FormulaWriter:
    """Translates the values of one family into formulas, and writes each repeated formula once."""

    def __init__(self):
        self._formulas, self._translated = {}, {}

    def _formula(self, *parts, reads=(), binds=()):
        key = _identity(parts)
        if key not in self._formulas:
            variables = set(reads).union(*(part.variables for part in parts if isinstance(part, Formula)))
            self._formulas[key] = Formula(parts, variables - set(binds))
        return self._formulas[key]

    def translate(self, value):
        """Return the formula for a value."""
        if isinstance(value, SCALARS):
            return value
        if isinstance(value, list | tuple):
            return self._formula("list", *map(self.translate, value))
        if isinstance(value, set | frozenset):
            return self.translate(sorted(value, key=str))
        if isinstance(value, dict):
            return self._formula("dict", *(self.translate(each) for item in value.items() for each in item))
        if not isinstance(value, Symbol | Instance):
            return self._formula("unknown")
        if value not in self._translated:
            self._translated[value] = self._formula("unknown")  # for a module that refers to its parent
            self._translated[value] = self._symbol(value) if isinstance(value, Symbol) else self._instance(value)
        return self._translated[value]

    def _symbol(self, value):
        operation, arguments = value.operation, value.arguments
        if operation in ("unknown", "failed", "undefined", "array", "method"):
            return self._formula("unknown")
        if operation == "extras":
            return self.translate(arguments[0])
        if operation == "var":
            return self._formula("var", arguments[0], reads=arguments[:1])
        if operation == "final":
            return self._loop(*arguments)
        if operation in ("parameter", "buffer"):
            shape = None if arguments[0] is UNKNOWN else self.translate(arguments[0])
            return self._formula("tensor", operation == "parameter", shape)
        if operation == "if":
            return self._if(*map(self.translate, arguments))
        return self._formula(operation, *map(self.translate, arguments))

    def _if(self, condition, then, otherwise):
        if _identity(then) == _identity(otherwise):
            return then
        return self._formula("if", condition, then, otherwise)

    def _loop(self, loop, result):
        """Return the formula for a state's final value. It keeps only the states that this one depends on."""
        names, states = [result], []
        for name in names:
            first, step = loop.first[name], self.translate(loop.steps[name])
            states += [name, None if first is UNDEFINED else self.translate(first), step]
            if isinstance(step, Formula):
                names += sorted(step.variables & loop.steps.keys() - set(names))
        parts = loop.variable, self.translate(loop.sequence), result, *states
        bound = [loop.variable, *names]
        is_closed = not self._formula("loop", False, *parts, binds=bound).variables
        return self._formula("loop", is_closed, *parts, binds=bound)

    def _child(self, value):
        """Return the formula for an attribute of a module, which is None where it holds no tensors."""
        if is_symbol(value, "if") and is_module(value):
            condition, then, otherwise = value.arguments
            return self._if(self.translate(condition), self._child(then), self._child(otherwise))
        if not is_module(value):
            return None
        formula = self.translate(value)
        return None if formula is self._formula("module", "") else formula

    def _instance(self, instance):
        if not is_module(instance):
            return self.translate(instance.as_dict()) if hasattr(instance, "as_dict") else self._formula("unknown")
        children = {name: self._child(instance.slots.get(name)) for name, _ in instance.assignments}
        if DYNAMIC_CHILDREN in children:
            children[DYNAMIC_CHILDREN] = self.translate(instance.slots[DYNAMIC_CHILDREN])
        assignments = [(name, condition) for name, condition in instance.assignments if children[name] is not None]
        entries, placed = [], set()
        for index, (name, condition) in enumerate(assignments):
            later = [other for other, _ in assignments[index + 1 :]]
            if name in placed or later[:1] == [name]:
                continue
            child = children[name]
            # Branches may assign the same children in different orders.
            conditions = [each for other, each in assignments[: index + 1] if other == name]
            if name in later and not any(each is True for each in conditions):
                for each in conditions[:-1]:
                    condition = choice(each, True, condition)
                child = self._if(self.translate(condition), child, None)
            else:
                placed.add(name)
            entries += [None if name == DYNAMIC_CHILDREN else name, child]
        if not entries:
            return self._formula("module", "")
        if instance.slots.get(REJECTED, False) is not False:
            entries += [None, self._formula("rejects", self.translate(instance.slots[REJECTED]))]
        bases = [cls for cls in instance.cls.__mro__ if cls is Conv1D or getattr(nn, cls.__name__, None) is cls]
        module = self._formula("module", "" if bases[0] is nn.Module else bases[0].__name__, *entries)
        return self._formula("pretrained", module, self.translate(instance.declared)) if instance.declared else module

    def to_json(self, groups):
        """Return dicts of values as dicts of JSON formulas, together with the list of the formulas that they share."""
        groups = {key: {name: self.translate(each) for name, each in group.items()} for key, group in groups.items()}
        uses, written, shared = Counter(), {}, []

        def count(formula):
            if isinstance(formula, Formula):
                uses[formula] += 1
                for part in formula.parts if uses[formula] == 1 else ():
                    count(part)

        def write(formula):
            if not isinstance(formula, Formula):
                return formula
            if formula not in written:
                written[formula] = list(map(write, formula.parts))
                if uses[formula] > 1 and len(str(written[formula])) >= _MIN_SHARED_CHARACTERS:
                    shared.append(written[formula])
                    written[formula] = ["ref", len(shared) - 1]
            return written[formula]

        for group in groups.values():
            for formula in group.values():
                count(formula)
        result = {key: {name: write(each) for name, each in group.items()} for key, group in groups.items()}
        return result | {"shared": shared}
