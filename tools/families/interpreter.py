"""Runs Python source symbolically: both branches of a condition on the config, and a loop over it only once.

An assignment under such a condition stores a choice between the new and the old value. Whatever is not understood
becomes `UNKNOWN`. `tracer.py` adds what calls, attributes and items mean for torch and Transformers.
"""

import ast
import builtins
import inspect
from collections import ChainMap
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tools.families.values import (
    DYNAMIC_CHILDREN,
    FAILED,
    REJECTED,
    UNDEFINED,
    UNKNOWN,
    Instance,
    Loop,
    Scope,
    Symbol,
    choice,
    compute,
    is_module,
    is_symbol,
    symbol,
)

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%"}
_OPERATORS |= {ast.Pow: "**", ast.BitOr: "|"}
_MUTATING_METHODS = ("append", "extend", "insert", "update", "pop", "setdefault", "add_module", "reverse")
_RESULT = "return"
_MAX_CALL_DEPTH = 40
_MAX_UNROLLED = 64
PYTHON_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class UnsupportedError(Exception):
    """A statement or an expression cannot be run symbolically."""


class Frame(Scope):
    """Holds the local variables of a call. `outer` is the frame of an enclosing function, if there is one."""

    def __init__(self, depth, names, outer=None):
        super().__init__(depth)
        self.names, self.outer = names, outer
        self.owner = outer.owner if outer else None
        """The first argument, which in a method is the instance."""


class Function(NamedTuple):
    """A lambda or a nested function."""

    node: ast.AST
    frame: Frame


@cache
def _functions_in(path):
    nodes = [node for node in ast.walk(ast.parse(Path(path).read_bytes())) if isinstance(node, ast.FunctionDef)]
    return {min(each.lineno for each in [node, *node.decorator_list]): node for node in nodes}


@cache
def _contains(statement, *kinds):
    return any(isinstance(node, kinds) for node in ast.walk(statement))


@cache
def _targets(statement):
    """Return the variables and attributes that a statement may assign."""
    targets = []
    for node in ast.walk(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            targets.append(node)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _MUTATING_METHODS:
            targets.append(node.func.value)
    for index, target in enumerate(targets):
        while isinstance(target, ast.Subscript):
            targets[index] = target = target.value
    return [target for target in targets if isinstance(target, ast.Name | ast.Attribute)]


class Interpreter:
    """Runs statements and evaluates expressions. A method `_run_X` or `_evaluate_X` handles the AST class `X`."""

    def __init__(self):
        self.context = []
        """The open loops, and the open conditions, each as a symbol and the truth value that it is assumed to have."""
        self.call_depth = 0

    # Conditions and variables

    def truth(self, value):
        """Return True or False if the open conditions decide a value's truth, and otherwise a symbol."""
        value = self.resolve(value)
        if not isinstance(value, Symbol):
            return bool(value)
        if value.has_objects:
            return self.each(value, self.truth)
        if value.operation == "not":
            return compute("not", self.truth(value.arguments[0]))
        if value is not UNKNOWN:
            for entry in self.context:
                if isinstance(entry, tuple) and entry[0] is value:
                    return entry[1]
        return value

    def resolve(self, value):
        """Take the branch of a choice that the open conditions select."""
        while is_symbol(value, "if") and isinstance(truth := self.truth(value.arguments[0]), bool):
            value = value.arguments[1 if truth else 2]
        return value

    @contextmanager
    def inside(self, entry):
        """Open a loop or a condition."""
        while isinstance(entry, tuple) and is_symbol(entry[0], "not"):
            entry = entry[0].arguments[0], not entry[1]
        self.context.append(entry)
        try:
            yield
        finally:
            self.context.pop()

    def branch(self, condition, then, otherwise):
        """Call the function that a condition selects, or both and return the choice between their results."""
        condition = self.truth(condition)
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        with self.inside((condition, True)):
            first = then()
        with self.inside((condition, False)):
            return choice(condition, first, otherwise())

    def each(self, value, function):
        """Apply a function to both branches of a choice."""
        condition, then, otherwise = value.arguments
        return self.branch(condition, lambda: function(self.resolve(then)), lambda: function(self.resolve(otherwise)))

    def store(self, scope, name, value):
        """Assign a variable under the conditions that were opened after its scope was made."""
        context = self.context[scope.depth :]
        if isinstance(scope, Instance) and not is_module(scope):
            # Layers fill in their config's defaults, which has the same effect in every iteration.
            context = [entry for entry in context if not isinstance(entry, Loop) or (scope, name) in entry.slots]
        loops = [index for index, entry in enumerate(context) if isinstance(entry, Loop)]
        if any((scope, name) not in context[index].slots for index in loops):
            if name != REJECTED:
                scope.slots[name] = FAILED if is_module(value) else UNKNOWN
            return

        def assigned(old, conditions):
            if not conditions:
                return value
            (condition, truth), *inner = conditions
            is_same_choice = is_symbol(old, "if") and old.arguments[0] is condition
            then, otherwise = old.arguments[1:] if is_same_choice else (old, old)
            if truth:
                return choice(condition, assigned(then, inner), otherwise)
            return choice(condition, then, assigned(otherwise, inner))

        old = scope.slots.get(name, False if name == REJECTED else UNDEFINED)
        scope.slots[name] = assigned(old, context[loops[-1] + 1 :] if loops else context)

    def assign(self, target, value, frame):
        """Assign a value to the target of an assignment."""
        if isinstance(target, ast.Name):
            self.store(frame, target.id, value)
        elif isinstance(target, ast.Attribute):
            owner = self.evaluate(target.value, frame)
            is_inside_container = is_symbol(owner, "item", "auto", "unknown")
            if is_inside_container and is_module(frame.owner) and (value is None or is_module(value)):
                self.store(frame.owner, REJECTED, True)  # Such a change to a finished module is not followed.
            self.set_attribute(owner, target.attr, value)
        elif isinstance(target, ast.Subscript):
            container, key = self.evaluate(target.value, frame), self.evaluate(target.slice, frame)
            self.assign(target.value, self.with_item(container, key, value), frame)
        elif isinstance(target, ast.Tuple | ast.List) and not _contains(target, ast.Starred):
            for index, element in enumerate(target.elts):
                self.assign(element, self.item(value, index), frame)
        else:
            raise UnsupportedError

    # Calls

    def call_source(self, function, arguments, keywords):
        """Run a function's source, and return its result. Keywords that depend on the config are under `None`."""
        if isinstance(function, Function):
            node, frame = function.node, Frame(len(self.context), function.frame.names, function.frame)
        else:
            function = inspect.unwrap(function)
            code = function.__code__
            node = _functions_in(code.co_filename)[code.co_firstlineno]
            cells = {name: cell.cell_contents for name, cell in zip(code.co_freevars, function.__closure__ or ())}  # noqa: B905
            frame = Frame(len(self.context), ChainMap(cells, function.__globals__, vars(builtins)))
            frame.owner = arguments[0] if arguments else None
        if self.call_depth > _MAX_CALL_DEPTH or _contains(node, ast.Yield):
            raise UnsupportedError
        self._bind(node.args, list(arguments), dict(keywords), frame)
        self.call_depth += 1
        try:
            if isinstance(node, ast.Lambda):
                return self.evaluate(node.body, frame)
            frame.slots[_RESULT] = None
            self.run(node.body, frame)
            return frame.slots[_RESULT]
        finally:
            self.call_depth -= 1

    def _bind(self, signature, arguments, keywords, frame):
        positional = [*signature.posonlyargs, *signature.args]
        defaults = [None] * (len(positional) - len(signature.defaults)) + signature.defaults + signature.kw_defaults
        more = keywords.pop(None, {})
        for parameter, default in zip([*positional, *signature.kwonlyargs], defaults, strict=True):
            if arguments and parameter in positional:
                value = arguments.pop(0)
            elif parameter.arg in keywords:
                value = keywords.pop(parameter.arg)
            else:
                value = self.get(more, parameter.arg, self.evaluate(default, frame) if default else UNKNOWN)
            frame.slots[parameter.arg] = value
        if signature.vararg:
            frame.slots[signature.vararg.arg] = arguments
        if signature.kwarg:
            frame.slots[signature.kwarg.arg] = self.operate("|", more, keywords)

    # Statements

    def run(self, statements, frame):
        """Run a block. Return the statement that left it, if one did so unconditionally."""
        for index, statement in enumerate(statements):
            if isinstance(statement, ast.If):
                if _contains(statement, ast.Return, ast.Continue, ast.Break):
                    return self._run_If(statement, frame, statements[index + 1 :])
                self._run_If(statement, frame, [])
            elif isinstance(statement, ast.Return):
                self.store(frame, _RESULT, self.evaluate(statement.value, frame) if statement.value else None)
                return statement
            elif isinstance(statement, ast.Continue | ast.Break):
                return statement
            elif isinstance(statement, ast.Raise):
                if is_module(frame.owner) and frame.names["__name__"].startswith("transformers.models."):
                    self.store(frame.owner, REJECTED, True)
                return None
            elif not isinstance(statement, ast.Pass | ast.Assert | ast.Import | ast.ImportFrom):
                try:
                    if exit := getattr(self, f"_run_{type(statement).__name__}")(statement, frame):
                        return exit
                except (UnsupportedError, *PYTHON_ERRORS):
                    for target in _targets(statement):
                        self.assign(target, FAILED, frame)
                    if _contains(statement, ast.Return):
                        self.store(frame, _RESULT, FAILED)
                        return ast.Return()
        return None

    def _run_If(self, node, frame, rest):
        exit = self.branch(
            self.evaluate(node.test, frame),
            lambda: self.run(node.body + rest, frame),
            lambda: self.run(node.orelse + rest, frame),
        )
        return None if isinstance(exit, Symbol) else exit

    def _run_Expr(self, node, frame):
        self.evaluate(node.value, frame)

    def _run_Assign(self, node, frame):
        value = self.evaluate(node.value, frame)
        for target in node.targets:
            self.assign(target, value, frame)

    def _run_AnnAssign(self, node, frame):
        if node.value:
            self.assign(node.target, self.evaluate(node.value, frame), frame)

    def _run_AugAssign(self, node, frame):
        if not is_symbol(self.evaluate(node.target, frame), "parameter", "buffer"):
            self.assign(node.target, self.evaluate(ast.BinOp(node.target, node.op, node.value), frame), frame)

    def _run_Delete(self, node, frame):
        for target in node.targets:
            self.assign(target, UNDEFINED, frame)

    def _run_With(self, node, frame):
        return self.run(node.body, frame)

    def _run_Try(self, node, frame):
        needs_package = _contains(node, ast.Import, ast.ImportFrom)
        return self.run(node.handlers[0].body if needs_package else node.body + node.orelse, frame)

    def _run_FunctionDef(self, node, frame):
        self.store(frame, node.name, Function(node, frame))

    def _run_For(self, node, frame):
        if node.orelse or _contains(node, ast.Break, ast.Return):
            raise UnsupportedError
        slots = [(frame, target.id) for target in _targets(node) if isinstance(target, ast.Name)]
        for target in _targets(node):
            if isinstance(target, ast.Attribute) and isinstance(owner := self.evaluate(target.value, frame), Instance):
                slots.append((owner, target.attr))
        if isinstance(frame.owner, Instance):
            slots = [(scope, name) for scope, name in slots if scope.slots.get(name) is not frame.owner]
            slots.append((frame.owner, DYNAMIC_CHILDREN))
        self._iterate(node, frame, slots, lambda: self.run(node.body, frame))

    def _iterate(self, node, frame, slots, run_body):
        """Run the body of a loop. `slots` are the variables that it may assign, each as its scope and name."""
        sequence = self.elements(self.evaluate(node.iter, frame))
        if isinstance(sequence, list) and len(sequence) <= _MAX_UNROLLED:
            for element in sequence:
                self.assign(node.target, element, frame)
                run_body()
            return
        loop = Loop(f"i{sum(isinstance(entry, Loop) for entry in self.context)}", sequence)
        loop.slots = {slot: f"{loop.variable}.{index}" for index, slot in enumerate(dict.fromkeys(slots))}
        before = {(scope, name): scope.slots.get(name, UNDEFINED) for scope, name in loop.slots}
        for (scope, name), state in loop.slots.items():
            loop.first[state] = first = self.resolve(before[scope, name])
            if name == DYNAMIC_CHILDREN and first is UNDEFINED:
                loop.first[state] = {}
            scope.slots[name] = symbol("var", state, first)
        initial = {(scope, name): scope.slots[name] for scope, name in loop.slots}
        try:
            with self.inside(loop):
                self.assign(node.target, symbol("var", loop.variable, None), frame)
                run_body()
        finally:
            loop.steps = {state: scope.slots[name] for (scope, name), state in loop.slots.items()}
            for (scope, name), value in before.items():
                scope.slots[name] = value
                if value is UNDEFINED:
                    del scope.slots[name]
        for slot, state in loop.slots.items():
            if loop.steps[state] is not initial[slot]:
                self.store(*slot, symbol("final", loop, state))

    # Expressions

    def evaluate(self, node, frame):
        """Return the value of an expression."""
        try:
            return self.resolve(getattr(self, f"_evaluate_{type(node).__name__}")(node, frame))
        except (UnsupportedError, *PYTHON_ERRORS):
            return FAILED if isinstance(node, ast.Call) else UNKNOWN

    def _evaluate_Constant(self, node, frame):
        return node.value

    def _evaluate_Name(self, node, frame):
        while node.id not in frame.slots and frame.outer:
            frame = frame.outer
        return frame.slots[node.id] if node.id in frame.slots else frame.names[node.id]

    def _evaluate_NamedExpr(self, node, frame):
        value = self.evaluate(node.value, frame)
        self.assign(node.target, value, frame)
        return value

    def _evaluate_Attribute(self, node, frame):
        return self.attribute(self.evaluate(node.value, frame), node.attr)

    def _evaluate_Subscript(self, node, frame):
        return self.item(self.evaluate(node.value, frame), self.evaluate(node.slice, frame))

    def _evaluate_Slice(self, node, frame):
        return slice(*(part and self.evaluate(part, frame) for part in (node.lower, node.upper, node.step)))

    def _evaluate_Lambda(self, node, frame):
        return Function(node, frame)

    def _sequence(self, nodes, frame):
        result = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                result = self.operate("+", result, self.elements(self.evaluate(node.value, frame)))
            else:
                result = self.operate("+", result, [self.evaluate(node, frame)])
        return result

    def _evaluate_List(self, node, frame):
        return self._sequence(node.elts, frame)

    _evaluate_Tuple = _evaluate_Set = _evaluate_List

    def _evaluate_Dict(self, node, frame):
        result = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                result = self.operate("|", result, self.evaluate(value, frame))
            else:
                result = self.with_item(result, self.evaluate(key, frame), self.evaluate(value, frame))
        return result

    def _comprehension(self, node, outer, empty, add):
        frame = Frame(len(self.context), outer.names, outer)
        frame.slots[_RESULT] = empty
        names = [_RESULT, *(target.id for target in _targets(node) if isinstance(target, ast.Name))]

        def run(clauses):
            if not clauses:
                self.store(frame, _RESULT, add(self.resolve(frame.slots[_RESULT]), frame))
            elif isinstance(clauses[0], ast.comprehension):
                slots = [(frame, name) for name in names]
                self._iterate(clauses[0], frame, slots, lambda: run([*clauses[0].ifs, *clauses[1:]]))
            else:
                self.branch(self.evaluate(clauses[0], frame), lambda: run(clauses[1:]), lambda: None)

        run(node.generators)
        return frame.slots[_RESULT]

    def _evaluate_ListComp(self, node, outer):
        def add(result, frame):
            return self.operate("+", result, [self.evaluate(node.elt, frame)])

        return self._comprehension(node, outer, [], add)

    _evaluate_GeneratorExp = _evaluate_ListComp

    def _evaluate_SetComp(self, node, frame):
        return compute("set", self._evaluate_ListComp(node, frame))

    def _evaluate_DictComp(self, node, outer):
        def add(result, frame):
            return self.with_item(result, self.evaluate(node.key, frame), self.evaluate(node.value, frame))

        return self._comprehension(node, outer, {}, add)

    def _evaluate_JoinedStr(self, node, frame):
        result = ""
        for part in node.values:
            result = compute("+", result, self.evaluate(part, frame))
        return result

    def _evaluate_FormattedValue(self, node, frame):
        return UNKNOWN if node.format_spec else compute("str", self.evaluate(node.value, frame))

    def _evaluate_IfExp(self, node, frame):
        condition = self.evaluate(node.test, frame)
        return self.branch(
            condition, lambda: self.evaluate(node.body, frame), lambda: self.evaluate(node.orelse, frame)
        )

    def _evaluate_BoolOp(self, node, frame):
        first = self.evaluate(node.values[0], frame)
        if len(node.values) == 1:
            return first

        def rest():
            return self.evaluate(ast.BoolOp(node.op, node.values[1:]), frame)

        if isinstance(node.op, ast.And):
            return self.branch(first, rest, lambda: first)
        return self.branch(first, lambda: first, rest)

    def _evaluate_UnaryOp(self, node, frame):
        value = self.evaluate(node.operand, frame)
        if isinstance(node.op, ast.Not):
            return compute("not", self.truth(value))
        return self.operate({ast.USub: "-", ast.UAdd: "+"}[type(node.op)], 0, value)

    def _evaluate_BinOp(self, node, frame):
        left, right = self.evaluate(node.left, frame), self.evaluate(node.right, frame)
        return self.operate(_OPERATORS[type(node.op)], left, right)

    def _evaluate_Compare(self, node, frame):
        values, result = [self.evaluate(each, frame) for each in (node.left, *node.comparators)], True
        for operator, left, right in zip(node.ops, values, values[1:], strict=False):
            if isinstance(operator, ast.Gt | ast.GtE):
                left, right = right, left
            if isinstance(operator, ast.Lt | ast.Gt | ast.LtE | ast.GtE):
                test = compute("<" if isinstance(operator, ast.Lt | ast.Gt) else "<=", left, right)
            elif isinstance(operator, ast.In | ast.NotIn):
                test = self.contains(right, left)
            else:
                test = self.equals(left, right)
            if isinstance(operator, ast.NotEq | ast.IsNot | ast.NotIn):
                test = compute("not", test)
            result = choice(result, test, False)
        return result

    def _evaluate_Call(self, node, frame):
        if isinstance(node.func, ast.Name) and node.func.id == "super":
            cls = self.evaluate(node.args[0], frame) if node.args else frame.names["__class__"]
            return symbol("super", cls, frame.owner)
        arguments, keywords = self._sequence(node.args, frame), {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value, frame)
            if keyword.arg:
                keywords[keyword.arg] = value
            elif isinstance(value, dict):
                keywords |= value
            else:
                keywords[None] = self.operate("|", keywords.get(None, {}), value)
        if isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATING_METHODS:
            container = self.evaluate(node.func.value, frame)
            if isinstance(container, Symbol | list | dict):
                result, changed = self.mutate(container, node.func.attr, arguments, keywords)
                self.assign(node.func.value, changed, frame)
                return result
        return self.call(self.evaluate(node.func, frame), arguments, keywords)
