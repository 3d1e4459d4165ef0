"""Matches text against patterns: literal text in any case, where `*` stands for up to `MAX_GAP_CHARS` characters.

One Aho-Corasick pass finds each pattern's longest literal piece, its anchor. Only those patterns are then tried, so
the size of a table of patterns costs almost nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Generic, TypeVar

from ahocorasick_rs import AhoCorasick

MAX_GAP_CHARS = 600
_MAX_STARTS = 8
"""How often a pattern's first piece is tried, so that a line that repeats it does not take quadratic time."""
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")

Key = TypeVar("Key")


@cache
def _pieces(pattern: str) -> tuple[str, ...]:
    return tuple(pattern.lower().split("*"))


def _find(pattern: str, lowered: str) -> int | None:
    first, *rest = _pieces(pattern)
    start = -1
    for _ in range(_MAX_STARTS):
        start = lowered.find(first, start + 1)
        if start < 0:
            break
        end = start + len(first)
        for piece in rest:
            end = lowered.find(piece, end, end + MAX_GAP_CHARS + len(piece))
            if end < 0:
                break
            end += len(piece)
        else:
            return start
    return None


def matches(text: str, *patterns: str) -> bool:
    """Return whether the text contains any of the patterns."""
    lowered = text.lower()
    return any(_find(pattern, lowered) is not None for pattern in patterns)


def message_template(text: str) -> str:
    """Return the start of a message without its digits, which is the same on every rank that prints it."""
    return text[:200].translate(_WITHOUT_DIGITS)[:70]


def anchor(pattern: str) -> str:
    """Return the longest literal piece of a pattern."""
    return max(_pieces(pattern), key=len)


class PatternIndex(Generic[Key]):
    """Searches a text for a whole table of patterns at once."""

    def __init__(self, table: Mapping[Key, Iterable[str]]) -> None:
        self._keys = list(table)
        by_anchor: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for row, patterns in enumerate(table.values()):
            for pattern in patterns:
                by_anchor[anchor(pattern)].append((row, pattern))
        self._patterns_by_anchor = list(by_anchor.values())
        self._search = AhoCorasick(list(by_anchor)).find_matches_as_indexes

    def find(self, text: str) -> dict[Key, int]:
        """Return each key that has a pattern in the text, and where that begins, in the order of the table."""
        lowered = text.lower()
        starts = {}
        for hit in {hit for hit, _, _ in self._search(lowered, overlapping=True)}:
            for row, pattern in self._patterns_by_anchor[hit]:
                if (start := _find(pattern, lowered)) is not None:
                    starts[row] = start
        return {self._keys[row]: starts[row] for row in sorted(starts)}
