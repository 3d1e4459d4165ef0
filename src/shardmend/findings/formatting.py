"""Wording for messages. Text from a user's file stays text, in a terminal and in a suggested command."""

import os
import shlex
from collections.abc import Collection
from itertools import islice


def printable(text: str) -> str:
    """Spell out control codes, line breaks and direction marks."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shell_quote(word: str) -> str:
    """Quote one word for a shell, on one printable line."""
    if word.isprintable():
        return shlex.quote(word)
    plain = frozenset(range(0x20, 0x7F)) - frozenset(b"\\'")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def format_command(verb: str, *paths: str, options: Collection[str] = ()) -> str:
    """A shardmend command that is ready to paste."""
    operands = (f"./{path}" if path.startswith("-") else path for path in paths)
    return " ".join(["shardmend", verb, *map(shell_quote, operands), *map(shell_quote, options)])


def shorten(text: str, width: int = 160) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def format_names(names: Collection[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(map(shorten, islice(names, most)))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_bytes(size_bytes: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= factor:
            return f"{size_bytes / factor:,.1f} {unit}"
    return format_count(int(size_bytes), "byte")
