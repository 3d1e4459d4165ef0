"""Parse a shell script into commands, without running any of it.

A variable that is assigned once is substituted. Anything else that the shell would compute becomes `UNKNOWN`,
and the checks skip any word that contains it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from shardmend.preflight.configs.reading.source import BOM, SourceFile

UNKNOWN = "\0"
_MAX_VALUE_CHARS = 10_000
_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"

_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"
_QUOTED = rf""""(?:{_SUBSTITUTION}|\\.|[^"\\$`]|\$(?!\())*"|'[^']*'"""
_PIECE = rf"{_SUBSTITUTION}|\$\{{[^}}]{{0,200}}\}}|{_QUOTED}|\\[^\n]|=\([^()]*\)"
_TOKEN = re.compile(
    r"(?P<skip>\\\r?\n|[ \t\r]+|#[^\n]*)"
    r"|(?P<document><<-?[ \t]*['\"]?(?P<tag>\w+).*?(?:\n[ \t]*(?P=tag)\b|\Z))"
    r"|(?P<end>[\n;&|()])"
    rf"|(?P<word>(?:{_PIECE}|[<>]&|[^\s;&|()\\])+)",
    re.DOTALL,
)
_VARIABLE = rf"{_SUBSTITUTION}|\$\{{(\w+)\}}|\$(\w+)|\$\{{[^}}]{{0,200}}\}}|\$[@*]"
_EXPANSION = re.compile(rf"""{_VARIABLE}|('[^']*')|(\\\r?\n)|\\(.)|["]""", re.DOTALL)
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_KEYWORDS = ("export", "local", "then", "else", "do", "{", "exec", "time", "nohup", "env", "eval", "!")


class Command(NamedTuple):
    """One command of a script, with its words expanded."""

    line: int
    words: list[str]
    visible_devices: str
    """The value that the script gives CUDA_VISIBLE_DEVICES for this command."""


def split_statements(source: SourceFile) -> Iterator[tuple[int, list[str]]]:
    """Yield each statement's line and its words as they are written, without comments and here-documents."""
    words: list[str] = []
    start = 0
    for token in _TOKEN.finditer(source.text.replace(BOM, " ") + "\n"):
        if token["word"]:
            start = start if words else token.start()
            words.append(token["word"])
        elif words and not token["skip"]:
            yield source.line_at(start), words
            words = []


def _expand(word: str, variables: dict[str, str]) -> str:
    def replacement(match: re.Match[str]) -> str:
        name, single_quoted, continuation, escaped = match[1] or match[2], match[3], match[4], match[5]
        if name:
            return variables.get(name, UNKNOWN)
        if single_quoted:
            return single_quoted[1:-1]
        if continuation:
            return " "
        return escaped or ("" if match[0] == '"' else UNKNOWN)

    expanded = _EXPANSION.sub(replacement, word)
    return expanded if len(expanded) <= _MAX_VALUE_CHARS else UNKNOWN


def parse_commands(source: SourceFile) -> list[Command]:
    """Return the commands of a script in order."""
    assignment_counts = Counter(re.findall(r"(?m)(?<![\w-])(\w+)\+?=", re.sub(r"(?m)^[ \t]*#.*", "", source.text)))
    variables: dict[str, str] = {}
    commands = []
    for line, words in split_statements(source):
        assigned = {}
        while words and (words[0] in _KEYWORDS or _ASSIGNMENT.fullmatch(words[0])):
            if assignment := _ASSIGNMENT.fullmatch(words.pop(0)):
                name, value = assignment.groups()
                assigned[name] = UNKNOWN if value.startswith("(") else _expand(value, variables)
        if words:
            # Splitting quoted text too finds the launcher in `bash -c "..."`.
            expanded = [part for word in words for part in _expand(word, variables).split()]
            visible_devices = assigned.get(_VISIBLE_DEVICES, variables.get(_VISIBLE_DEVICES, UNKNOWN))
            commands.append(Command(line, expanded, visible_devices))
        else:
            variables |= {name: value if assignment_counts[name] == 1 else UNKNOWN for name, value in assigned.items()}
    return commands
