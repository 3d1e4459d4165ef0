"""A script or a notebook as one syntax tree, with what the rules ask of it: names, parents and places."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from shardmend.findings import configs as rules
from shardmend.findings.finding import Rule
from shardmend.preflight.configs.reading.source import BOM, Issue, SourceFile, UnrecognisedFileError, too_complex

_CELL_LINES = 100_000
"""A notebook's cells are numbered into the line: cell 3 begins at line 300,001."""
_MAGIC = re.compile(r"(?m)^([ \t]*)(?:\w+ *= *)?[!%](?![= ])(?:.*\\\n)*.*")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


def _parse(path: str, code: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the script's own escapes
            return ast.parse(re.sub("[\udc80-\udcff]", "?", code.removeprefix(BOM)))
    except (RecursionError, MemoryError):
        raise too_complex(path, "its code nests too deeply") from None


def _cells(source: SourceFile) -> Iterator[tuple[int, str]]:
    try:
        for number, cell in enumerate(json.loads(source.text.removeprefix(BOM))["cells"], 1):
            if cell["cell_type"] == "code":
                yield number, "".join(cell["source"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UnrecognisedFileError(f"{source.path} is not a Jupyter notebook of format 4.") from None


class Program:
    def __init__(self, source: SourceFile) -> None:
        self.source = source
        self.unread: list[Issue] = []
        self._is_notebook = source.path.endswith(".ipynb")
        self.module = self._notebook() if self._is_notebook else self._script()
        self.nodes = list(ast.walk(self.module))
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]

    def _script(self) -> ast.Module:
        try:
            return _parse(self.source.path, self.source.text)
        except SyntaxError as error:
            raise UnrecognisedFileError(
                f"{self.source.path}, line {error.lineno}, is not Python that this interpreter reads: {error.msg}."
            ) from None

    def _notebook(self) -> ast.Module:
        body = []
        for number, code in _cells(self.source):
            if re.match(r"\s*%%(?!time|capture|writefile \S+\.py)", code):
                continue
            try:
                cell = _parse(self.source.path, _MAGIC.sub(lambda m: m[1] + "pass" + "\n" * m[0].count("\n"), code))
            except (SyntaxError, ValueError):
                message = f"Cell {number} is not valid Python, and was not checked."
                self.unread.append(self.source.issue(rules.UNCHECKED, None, message))
            else:
                body += ast.increment_lineno(cell, number * _CELL_LINES).body
        return ast.Module(body, [])

    def placed(self, issue: Issue) -> Issue:
        """In a notebook, the message names the cell and the line counts from the cell's start."""
        if not self._is_notebook or not issue.finding.line:
            return issue
        cell, line = divmod(issue.finding.line, _CELL_LINES)
        return issue._replace(
            finding=replace(issue.finding, line=line, message=f"In cell {cell}: {issue.finding.message}")
        )

    def issue(self, rule: Rule, node: ast.expr | ast.stmt, message: str) -> Issue:
        return self.source.issue(rule, node.lineno, message)

    @cached_property
    def _imports(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for node in self.nodes:
            if isinstance(node, ast.Import):
                names |= {alias.asname: alias.name for alias in node.names if alias.asname}
            elif isinstance(node, ast.ImportFrom):
                names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        return names

    def name_of(self, node: ast.AST) -> str:
        """The format_version name, with imports resolved: `dist.barrier` is `torch.distributed.barrier`."""
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        return ".".join([self._imports.get(node.id, node.id) if isinstance(node, ast.Name) else "", *attributes])

    def calls_any(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self._called)

    @cached_property
    def _called(self) -> set[str]:
        return {self.name_of(call.func) for call in self.calls}

    def made_by(self, pattern: str) -> set[str]:
        """The variables that receive the result, or the first of the results, of a matching call."""
        found = set()
        for node in self.nodes:
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                target = node.targets[0]
                if re.search(pattern, self.name_of(node.value.func)):
                    found.add(self.name_of(target.elts[0] if isinstance(target, ast.Tuple) and target.elts else target))
        return found

    @cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def ancestry(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each enclosing node with its child on the way here, from the inside out to the function or the module."""
        while node in self._parents:
            yield self._parents[node], node
            node = self._parents[node]
            if isinstance(node, _SCOPES):
                return

    def scope_of(self, node: ast.AST) -> ast.AST:
        return [parent for parent, _ in self.ancestry(node)][-1]
