"""Replace secrets and identities, each by the same stand-in wherever it appears.

It takes two passes. The first learns names from the places that give them away, such as `/home/NAME`. The second
also replaces them where nothing would, such as in the middle of a message.
"""

import contextlib
import getpass
import re
import socket
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator

from ahocorasick_rs import AhoCorasick, Implementation, MatchKind

from shardmend.doctor.report import machines, people
from shardmend.doctor.report.names import is_name
from shardmend.doctor.report.secrets import Span, secrets_in, url_paths_in
from shardmend.findings.formatting import printable

KINDS = {
    "SECRET": "tokens, keys and passwords",
    "PATH": "paths and queries of URLs",
    "EMAIL": "e-mail addresses",
    "IP": "IP addresses",
    "HOST": "host names",
    "USER": "user names",
}
"""Where two claim the same text, the earlier has it."""
_SHORTEST = {"SECRET": 6, "HOST": 3, "USER": 3}
"""Shorter ones are replaced only where they were recognised: elsewhere they are likelier to be something else."""
_QUICK_TO_BUILD = Implementation.NoncontiguousNFA
"""The default takes quadratic time to build for one long, repetitive pattern."""
_COLOUR = re.compile(r"\x1b\[[\d;]{0,40}[A-Za-z]")
_NUMBERED = re.compile(r"(?<![\w-])[A-Za-z][\w-]{2,62}(?:\[[\d,-]{1,200}\])?")
_DIGITS = re.compile(r"\d*\[[\d,-]+\]|\d+")
_CLIPPED = re.compile(r"(?<=[^\s.])\.{3,4}(?!\S)")
_SHORTEST_STUMP, _LONGEST_STUMP = 3, 160
_GENERAL = frozenset({"rank#", "gpu#", "cuda#", "step#", "epoch#", "layer#"})


def plain(text: str) -> str:
    """Without colours, which could split a secret, and with all other control codes spelled out."""
    lines = re.split(r"\r\n?|\n", _COLOUR.sub("", text).removeprefix("\ufeff"))
    return "\n".join(printable(line.expandtabs(4)) for line in lines)


def _recognised(text: str) -> Iterator[tuple[str, Span]]:
    finders = {
        "SECRET": secrets_in,
        "PATH": url_paths_in,
        "EMAIL": people.emails_in,
        "IP": machines.addresses_in,
        "HOST": machines.hosts_in,
        "USER": people.users_in,
    }
    return ((kind, span) for kind, find in finders.items() for span in find(text))


def own_names() -> tuple[list[str], list[str]]:
    """This machine's host and user, which a path may hold in any place."""
    with contextlib.suppress(OSError, KeyError):
        return [socket.gethostname()], [getpass.getuser()]
    return [], []


class Redactor:
    def __init__(
        self, texts: Iterable[str], hosts: Iterable[str] = (), users: Iterable[str] = (), secrets: Iterable[str] = ()
    ) -> None:
        """It learns from `texts`, which should be all that it will be given."""
        self._known: dict[str, str] = {}
        self._seen: dict[str, str] = {}
        self._numbers: dict[str, dict[str, int]] = {kind: {} for kind in KINDS}
        for kind, names in (("HOST", hosts), ("USER", users)):
            for name in filter(is_name, names):
                self._learn(kind, plain(name))
        for text in map(plain, texts):
            for kind, (start, end) in _recognised(text):
                self._learn(kind, text[start:end])
        for secret in secrets:
            self._learn("SECRET", plain(secret))
        self._search = AhoCorasick(list(self._known), MatchKind.LeftmostLongest, implementation=_QUICK_TO_BUILD)
        self._sorted = sorted(self._seen)
        shapes = {_DIGITS.sub("#", name) for name, kind in self._known.items() if kind == "HOST"}
        self._host_shapes = {shape for shape in shapes if "#" in shape} - _GENERAL

    def _learn(self, kind: str, name: str) -> None:
        names = (
            [name, name.partition(".")[0]] if kind == "HOST" and re.search(r"[\d-]", name.partition(".")[0]) else [name]
        )
        names += name.split(":", 1)[1:] if kind == "SECRET" else []  # the password of a URL's `user:password`
        self._seen.setdefault(name, kind)
        for each in names:
            if kind in _SHORTEST and len(each) >= _SHORTEST[kind]:
                self._known.setdefault(each, kind)

    def _remembered(self, text: str) -> Iterator[tuple[str, Span]]:
        for _, start, end in self._search.find_matches_as_indexes(text):
            if not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
                yield self._known[text[start:end]], (start, end)
        # The nodes of a cluster differ only in their numbers.
        for match in _NUMBERED.finditer(text) if self._host_shapes else ():
            if _DIGITS.sub("#", match[0]) in self._host_shapes:
                yield "HOST", match.span()
        yield from (("USER", span) for span in people.areas_in(text))
        yield from self._cut_short(text)

    def _cut_short(self, text: str) -> Iterator[tuple[str, Span]]:
        """A message that quotes a line may have clipped it in the middle of a secret, which then has no form."""
        for end in (match.start() for match in _CLIPPED.finditer(text)):
            for start in range(max(0, end - _LONGEST_STUMP), end - _SHORTEST_STUMP + 1):
                stump = text[start:end]
                whole = self._sorted[(at := bisect_right(self._sorted, stump)) : at + 1]
                if whole and whole[0].startswith(stump) and not text[start - 1 : start].isalnum():
                    yield self._seen[whole[0]], (start, end)
                    break

    def __call__(self, text: str) -> str:
        text, order = plain(text), list(KINDS)
        found = sorted(
            [*_recognised(text), *self._remembered(text)], key=lambda one: (order.index(one[0]), one[1][0] - one[1][1])
        )
        taken, kept = bytearray(len(text)), []
        for kind, (start, end) in found:
            # Of a claim that overlaps another, what is left over is replaced too.
            while 0 <= (start := taken.find(0, start, end)) < end:
                stop = end if (at := taken.find(1, start, end)) < 0 else at
                taken[start:stop] = b"\1" * (stop - start)
                kept += [(start, stop, kind)] * any(map(str.isalnum, text[start:stop]))
        chunks, at = [], 0
        for start, stop, kind in sorted(kept):
            chunks += [text[at:start], self._stand_in(kind, text[start:stop])]
            at = stop
        return "".join([*chunks, text[at:]])

    def _stand_in(self, kind: str, name: str) -> str:
        """Safe in a shell, in Markdown and in HTML. A host has one, with or without its domain."""
        short = name.partition(".")[0]
        key = short if kind == "HOST" and self._known.get(short) == "HOST" else name
        numbers = self._numbers[kind]
        return f"{kind}-{numbers.setdefault(key, len(numbers) + 1)}"

    @property
    def replaced(self) -> Counter[str]:
        """How many different ones of each kind, so far."""
        return +Counter({KINDS[kind]: len(numbers) for kind, numbers in self._numbers.items()})
