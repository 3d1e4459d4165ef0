"""The command line as people type it, and its mistakes in the same form as every other error."""

import os
from collections.abc import Collection

import click

from shardmend.findings import formatting
from shardmend.findings.errors import ShardmendError

_SYNONYMS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_OTHER_VERBS = {"convert": "merge", "export": "merge", "verify": "check", "fix": "repair", "info": "inspect"}
_OTHER_VERBS |= {"list": "inspect", "consolidate": "merge", "unshard": "merge", "compare": "diff"}
_OTHER_VERBS |= dict.fromkeys(["diagnose", "debug", "analyze", "analyse", "rescue"], "doctor")


def canonical(word: str) -> str:
    """An option's name or a choice, which the frameworks spell `--world_size`, `ZeRO3` and `bfloat16`."""
    word = word.lower().replace("_", "-") if len(word) > 1 else word
    return _SYNONYMS.get(word, word)


def arranged(arguments: list[str]) -> list[str]:
    """`help merge` is `merge --help`, and `--json` may stand before the command."""
    if arguments[:1] == ["help"]:
        return [*arguments[1:2], "--help"]
    if arguments[:1] == ["--json"] and arguments[1:]:
        return [arguments[1], "--json", *arguments[2:]]
    return arguments


def refusal(error: click.ClickException, arguments: list[str], commands: Collection[str]) -> ShardmendError:
    if isinstance(error, click.NoSuchOption):
        meant = _misspelled(error.option_name, error.possibilities or [])
        error = click.NoSuchOption(error.option_name, possibilities=meant)
    elif hasattr(error, "possibilities"):  # newer releases of click also guess at an unknown command
        error = click.UsageError(error.message)
    message = error.format_message().replace("valid integer range", "whole number").replace("\n\t", " ")
    if isinstance(error, click.MissingParameter) and isinstance(error.param, click.Option):
        message += f" {error.param.help or ''}".rstrip()
    name = canonical(arguments[0])
    fix = f"See `shardmend {name} --help`." if name in commands else _instead_of(arguments[0], commands)
    return ShardmendError(message, fix)


def _instead_of(typed: str, commands: Collection[str]) -> str:
    word = canonical(typed)
    meant = [_OTHER_VERBS[word]] if word in _OTHER_VERBS else _misspelled(word, commands)[:1]
    if os.path.exists(typed):
        return f"Name a command first, as in: {formatting.format_command('doctor', typed)}"
    return "".join(f"Did you mean `{name}`? " for name in meant) + "`shardmend --help` lists the commands."


def _misspelled(typed: str, names: Collection[str]) -> list[str]:
    """Return the names that `typed` abbreviates, or misses by one slip of the hand.

    A word that is merely similar asks for something else: `average` is not `merge`, and `unseal` is not `seal`.
    """
    is_abbreviation = len(typed.lstrip("-")) > 2
    return [name for name in names if (is_abbreviation and name.startswith(typed)) or _is_one_slip(typed, name)]


def _is_one_slip(typed: str, name: str) -> bool:
    """Return whether one letter is added, missing or wrong, or two neighbours are swapped."""
    while typed and typed[0] == name[:1]:
        typed, name = typed[1:], name[1:]
    is_swap = typed[:2] == name[:2][::-1] and typed[2:] == name[2:]
    return is_swap or name in (typed[1:], name[:1] + typed, name[:1] + typed[1:])
