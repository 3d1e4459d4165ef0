"""A config as a tree of nodes. A key that is absent is a node too, so that a rule can ask for any path."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches

from shardmend.findings.finding import Rule, Severity
from shardmend.findings.formatting import shorten
from shardmend.preflight.configs.reading.source import Edit, Issue, SourceFile

MAX_NODES = 2_000
"""The longest real configs have a tenth of this."""
MAX_DEPTH = 40
MAX_NUMBER = 10**30


class _Computed:
    """A value that only running the code would tell."""


COMPUTED = _Computed()


@dataclass(eq=False)
class Node:
    source: SourceFile
    path: tuple[str, ...]
    line: int | None
    value: object = None
    """A scalar, a list of plain values, or `COMPUTED`. None for a block."""
    entries: list["Node"] | None = None
    """A block's keys, in order and with repeats."""
    span: tuple[int, int] | None = None
    """Where the value stands, if it may be rewritten."""
    present: bool = True
    is_open: bool = field(default=False, kw_only=True)
    """Code may add keys to this block, so an absent one proves nothing."""

    def __bool__(self) -> bool:
        """Whether the key is certainly there."""
        return self.present

    def __getitem__(self, format_version: str) -> "Node":
        key, _, rest = format_version.partition(".")
        found = next((entry for entry in reversed(self.entries or ()) if entry.key == key), None)
        if found is None:
            value = COMPUTED if self.is_open or self.value is COMPUTED else None
            found = Node(self.source, (*self.path, key), self.line, value, present=False)
        return found[rest] if rest else found

    def __iter__(self) -> Iterator["Node"]:
        """The entries that count: of a repeated key, the last."""
        return iter({entry.key: entry for entry in self.entries or ()}.values())

    @property
    def key(self) -> str:
        return self.path[-1]

    @property
    def name(self) -> str:
        return shorten(".".join(self.path), 100)

    @property
    def is_block(self) -> bool:
        return self.entries is not None

    @property
    def is_unset(self) -> bool:
        """Certainly absent, or null."""
        return self.value is None and not self.is_block

    @property
    def is_deferred(self) -> bool:
        """Something that a linter cannot see will give the value."""
        return self.value is COMPUTED or self.value == "auto"

    @property
    def number(self) -> float | None:
        return self.value if isinstance(self.value, int | float) and not isinstance(self.value, bool) else None

    @property
    def shown(self) -> str:
        return "a block" if self.is_block else shorten(json.dumps(self.value, default=lambda _: "..."), 60)

    def walk(self) -> Iterator["Node"]:
        yield self
        for entry in self:
            yield from entry.walk()

    def issue(
        self,
        rule: Rule,
        message: str,
        fix: str | None = None,
        *,
        becomes: str | None = None,
        severity: Severity | None = None,
    ) -> Issue:
        """`becomes` is the text of the value that was certainly meant."""
        edits = [Edit(*self.span, becomes)] if becomes is not None and self.span else []
        if becomes is not None and self.source.path.endswith((".py", ".ipynb")):
            becomes = becomes.replace("true", "True").replace("false", "False")
        fix = fix or (None if becomes is None else f"Write {becomes}.")
        return self.source.issue(rule, self.line, message, fix, edits=edits, severity=severity)


def repeated_keys(root: Node, rule: Rule, outcome: str) -> Iterator[Issue]:
    for block in root.walk():
        first: dict[str, Node] = {}
        for entry in block.entries or ():
            earlier = first.setdefault(entry.key, entry)
            if earlier is not entry:
                is_same = (
                    not entry.is_block and entry.value is not COMPUTED and repr(entry.value) == repr(earlier.value)
                )
                message = f"{entry.name} is also on line {earlier.line}. {outcome}"
                yield entry.issue(rule, message, severity="note" if is_same and rule.severity != "error" else None)


def nearest(word: str, known: Collection[str]) -> str | None:
    """The name that a misspelt, shortened or lengthened word most likely stands for."""
    plain = word[:100].strip().lower().replace("-", "_")
    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(plain, by_lower, 1, 0.75)
    parts = set(plain.split("_"))
    related = [name for name in by_lower if parts <= set(name.split("_")) or set(name.split("_")) <= parts]
    return by_lower[(close or related)[0]] if close or len(related) == 1 else None
