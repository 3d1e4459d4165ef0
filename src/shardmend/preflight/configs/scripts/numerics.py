"""A running total that keeps the graph, and the logarithm of a softmax."""

import ast
from collections.abc import Iterator

from shardmend.findings import scripts as rules
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.scripts.program import Program


def _terms(program: Program, node: ast.expr) -> set[str]:
    """The variables that a sum or a product is made of, leaving out those inside calls."""
    terms, pending = set(), [node]
    while pending:
        part = pending.pop()
        if isinstance(part, ast.BinOp):
            pending += [part.left, part.right]
        elif isinstance(part, ast.Name | ast.Attribute):
            terms.add(program.name_of(part))
    return terms


def _differentiated(program: Program, scope: ast.AST) -> set[str]:
    """Of `loss.backward()`, `engine.backward(loss)` and `scaler.scale(loss).backward()`, the loss."""
    names = set()
    for call in ast.walk(scope):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr == "backward":
            subject = call.args[0] if call.args else call.func.value
            names |= _terms(program, subject.args[0] if isinstance(subject, ast.Call) and subject.args else subject)
    return names


def _sum_of(program: Program, node: ast.AST) -> tuple[str, set[str]] | None:
    """Of `total += x` and `total = total + x`, the total and the terms."""
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add) and not isinstance(node.target, ast.Subscript):
        return program.name_of(node.target), _terms(program, node.value)
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp) and isinstance(node.value.op, ast.Add):
        total, terms = program.name_of(node.targets[0]), _terms(program, node.value)
        return (total, terms - {total}) if total in terms else None
    return None


def _is_cut_off(program: Program, loop: ast.AST, total: str, loss: str, statement: ast.stmt) -> bool:
    """The loop detaches the loss first, or starts the total anew."""
    for node in ast.walk(loop):
        if isinstance(node, ast.Assign) and node is not statement:
            target = program.name_of(node.targets[0])
            words = {part.attr for part in ast.walk(node.value) if isinstance(part, ast.Attribute)}
            if target == total or (target == loss and node.lineno < statement.lineno and words & {"item", "detach"}):
                return True
    return False


def check_totals(program: Program) -> Iterator[Issue]:
    for node in program.nodes:
        if not isinstance(node, ast.stmt) or (found := _sum_of(program, node)) is None:
            continue
        total, terms = found
        around = [parent for parent, _ in program.ancestry(node)]
        loop = next((parent for parent in around if isinstance(parent, ast.For | ast.While)), None)
        contexts = [item.context_expr for parent in around if isinstance(parent, ast.With) for item in parent.items]
        if loop is None or any("no_grad" in ast.unparse(context) for context in contexts):
            continue
        for loss in sorted(terms & _differentiated(program, loop)):
            if total not in _differentiated(program, around[-1]) and not _is_cut_off(program, loop, total, loss, node):
                message = f"{total} adds up the tensor {loss}, and so keeps the graph of every step."
                yield program.issue(rules.LOSS_KEEPS_GRAPH, node, message)


def _is_softmax(program: Program, node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return False
    name = program.name_of(node.func)
    is_module = isinstance(node.func, ast.Call) and program.name_of(node.func.func) == "torch.nn.Softmax"
    return is_module or name.endswith(".softmax")


def check_logarithms(program: Program) -> Iterator[Issue]:
    for call in program.calls:
        if program.name_of(call.func) == "torch.log" and call.args:
            subject = call.args[0]
        elif isinstance(call.func, ast.Attribute) and call.func.attr == "log" and not call.args:
            subject = call.func.value
        else:
            continue
        if _is_softmax(program, subject):
            yield program.issue(rules.LOG_OF_SOFTMAX, call, "The log of a softmax is -inf wherever that rounds to 0.")
