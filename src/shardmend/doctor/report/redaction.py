"""Replaces secrets and names with numbered placeholders. A value gets the same placeholder wherever it appears.

There are two passes. The first learns names from the contexts that reveal them, such as `/home/NAME`. The second
also replaces them where there is no such context, such as in the middle of a message.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from ahocorasick_rs import AhoCorasick, Implementation, MatchKind

from shardmend.doctor.report import identities, secrets
from shardmend.doctor.report.identities import Span
from shardmend.findings.formatting import printable

_KINDS = {
    "SECRET": (secrets.find_secrets, "tokens, keys and passwords"),
    "PATH": (secrets.find_url_paths, "paths and queries of URLs"),
    "EMAIL": (identities.find_emails, "e-mail addresses"),
    "IP": (identities.find_ip_addresses, "IP addresses"),
    "HOST": (identities.find_hosts, "host names"),
    "USER": (identities.find_users, "user names"),
}
"""Each kind of placeholder, with its finder and its description. Where matches overlap, the earlier kind wins."""
_MIN_LENGTHS = {"SECRET": 6, "HOST": 3, "USER": 3}
"""Shorter values are replaced only where a pattern found them: elsewhere they are likely to be something else."""
_FAST_TO_BUILD = Implementation.NoncontiguousNFA
"""The default takes quadratic time to build for one long, repetitive pattern."""
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]{0,40}[A-Za-z]")
_NUMBERED_NAME = re.compile(r"(?<![\w-])[A-Za-z][\w-]{2,62}(?:\[[\d,-]{1,200}\])?")
_DIGITS = re.compile(r"\d*\[[\d,-]+\]|\d+")
_ELLIPSIS = re.compile(r"(?<=[^\s.])\.{3,4}(?!\S)")
_MIN_PREFIX_LENGTH, _MAX_PREFIX_LENGTH = 3, 160
_NOT_HOST_TEMPLATES = frozenset({"rank#", "gpu#", "cuda#", "step#", "epoch#", "layer#"})


def _normalize(text: str) -> str:
    """Remove colour codes, which could split a secret, and escape all other control codes."""
    lines = re.split(r"\r\n?|\n", _COLOUR_CODE.sub("", text).removeprefix("\ufeff"))
    return "\n".join(printable(line.expandtabs(4)) for line in lines)


def _find_by_pattern(text: str) -> Iterator[tuple[str, Span]]:
    return ((kind, span) for kind, (find, _) in _KINDS.items() for span in find(text))


class Redactor:
    """Learns the private values in `texts`, which should include every text that it will then redact."""

    def __init__(
        self, texts: Iterable[str], hosts: Iterable[str] = (), users: Iterable[str] = (), passwords: Iterable[str] = ()
    ) -> None:
        self._kinds: dict[str, str] = {}  # of every value that was learned
        self._searched_kinds: dict[str, str] = {}  # of the values that are replaced without any context
        self._numbers: dict[str, dict[str, int]] = {kind: {} for kind in _KINDS}
        for kind, names in (("HOST", hosts), ("USER", users)):
            for name in filter(identities.is_identifying, names):
                self._learn(kind, _normalize(name))
        for text in map(_normalize, texts):
            for kind, (start, end) in _find_by_pattern(text):
                self._learn(kind, text[start:end])
        for password in passwords:
            self._learn("SECRET", _normalize(password))
        self._search = AhoCorasick(list(self._searched_kinds), MatchKind.LeftmostLongest, implementation=_FAST_TO_BUILD)
        self._sorted_values = sorted(self._kinds)
        templates = {_DIGITS.sub("#", name) for name, kind in self._searched_kinds.items() if kind == "HOST"}
        self._host_templates = {template for template in templates if "#" in template} - _NOT_HOST_TEMPLATES

    def _learn(self, kind: str, value: str) -> None:
        self._kinds.setdefault(value, kind)
        forms, without_domain = [value], value.partition(".")[0]
        if kind == "HOST" and re.search(r"[\d-]", without_domain):
            forms.append(without_domain)
        if kind == "SECRET" and ":" in value:
            forms.append(value.partition(":")[2])  # the password of a URL's `user:password`
        for form in forms:
            if kind in _MIN_LENGTHS and len(form) >= _MIN_LENGTHS[kind]:
                self._searched_kinds.setdefault(form, kind)

    def _find_learned(self, text: str) -> Iterator[tuple[str, Span]]:
        for _, start, end in self._search.find_matches_as_indexes(text):
            if not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
                yield self._searched_kinds[text[start:end]], (start, end)
        if self._host_templates:  # the nodes of a cluster differ only in their numbers
            for match in _NUMBERED_NAME.finditer(text):
                if _DIGITS.sub("#", match[0]) in self._host_templates:
                    yield "HOST", match.span()
        yield from (("USER", span) for span in identities.find_scratch_folders(text))
        yield from self._find_truncated(text)

    def _find_truncated(self, text: str) -> Iterator[tuple[str, Span]]:
        """Find the start of a learned value before an ellipsis. No pattern matches a secret that a quote cut short."""
        for end in (match.start() for match in _ELLIPSIS.finditer(text)):
            for start in range(max(0, end - _MAX_PREFIX_LENGTH), end - _MIN_PREFIX_LENGTH + 1):
                prefix = text[start:end]
                index = bisect_right(self._sorted_values, prefix)
                value = self._sorted_values[index] if index < len(self._sorted_values) else ""
                if value.startswith(prefix) and not text[start - 1 : start].isalnum():
                    yield self._kinds[value], (start, end)
                    break

    def redact(self, text: str) -> str:
        """Return the text with a placeholder for each secret and name, and without control codes."""
        text, priority = _normalize(text), list(_KINDS)
        matches = [*_find_by_pattern(text), *self._find_learned(text)]
        matches.sort(key=lambda match: (priority.index(match[0]), match[1][0] - match[1][1]))  # then the longest first
        is_taken, replacements = bytearray(len(text)), []
        for kind, (start, end) in matches:
            # Where a match overlaps an earlier one, the rest of it is replaced too.
            while (start := is_taken.find(0, start, end)) >= 0:
                next_taken = is_taken.find(1, start, end)
                stop = end if next_taken < 0 else next_taken
                is_taken[start:stop] = b"\1" * (stop - start)
                if any(map(str.isalnum, text[start:stop])):
                    replacements.append((start, stop, kind))
        parts, position = [], 0
        for start, stop, kind in sorted(replacements):
            parts += [text[position:start], self._placeholder(kind, text[start:stop])]
            position = stop
        return "".join([*parts, text[position:]])

    def _placeholder(self, kind: str, value: str) -> str:
        """Return a word that is safe in a shell, Markdown and HTML. A host has one, with or without its domain."""
        without_domain = value.partition(".")[0]
        if kind == "HOST" and self._searched_kinds.get(without_domain) == "HOST":
            value = without_domain
        numbers = self._numbers[kind]
        return f"{kind}-{numbers.setdefault(value, len(numbers) + 1)}"

    def count_replaced(self) -> dict[str, int]:
        """Return how many distinct values have been replaced so far, by the description of their kind."""
        return {_KINDS[kind][1]: len(numbers) for kind, numbers in self._numbers.items() if numbers}
