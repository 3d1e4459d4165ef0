"""Accepts common variants of the command line, and turns usage errors into ordinary errors with a suggestion."""

import os
from collections.abc import Collection

import click

from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_command

_DTYPE_ALIASES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_COMMAND_SYNONYMS = {
    "merge": ("convert", "export", "consolidate", "unshard"),
    "check": ("verify",),
    "repair": ("fix",),
    "inspect": ("info", "list"),
    "diff": ("compare",),
    "doctor": ("diagnose", "debug", "analyze", "analyse", "rescue"),
}
_MIN_ABBREVIATION_LENGTH = 3


def normalize_token(token: str) -> str:
    """Return our spelling of an option or a choice. The frameworks write `--world_size`, `ZeRO3` and `bfloat16`."""
    if len(token) > 1:  # the case of -V matters
        token = token.lower().replace("_", "-")
    return _DTYPE_ALIASES.get(token, token)


def normalize_arguments(arguments: list[str]) -> list[str]:
    """Rewrite `help merge` as `merge --help`, and move a leading `--json` after the command."""
    if arguments[:1] == ["help"]:
        return [*arguments[1:2], "--help"]
    if arguments[:1] == ["--json"] and arguments[1:]:
        return [arguments[1], "--json", *arguments[2:]]
    return arguments


def usage_error(error: click.ClickException, arguments: list[str], commands: Collection[str]) -> ShardmendError:
    """Return the error to show for a command line that click rejected."""
    if isinstance(error, click.NoSuchOption):
        suggestions = _intended_names(error.option_name, error.possibilities or [])
        error = click.NoSuchOption(error.option_name, possibilities=suggestions)
    elif hasattr(error, "possibilities"):  # drop the guess that newer releases of click make at an unknown command
        error = click.UsageError(error.message)
    message = error.format_message().replace("valid integer range", "whole number").replace("\n\t", " ")
    if isinstance(error, click.MissingParameter) and isinstance(error.param, click.Option) and error.param.help:
        message += f" {error.param.help}"
    command = normalize_token(arguments[0])
    if command in commands:
        return ShardmendError(message, f"See `shardmend {command} --help`.")
    if os.path.exists(arguments[0]):
        return ShardmendError(message, f"Name a command first, as in: {format_command('doctor', arguments[0])}")
    fix = "`shardmend --help` lists the commands."
    suggestions = [name for name, synonyms in _COMMAND_SYNONYMS.items() if command in synonyms]
    suggestions += _intended_names(command, commands)
    return ShardmendError(message, f"Did you mean `{suggestions[0]}`? {fix}" if suggestions else fix)


def _intended_names(typed: str, names: Collection[str]) -> list[str]:
    """Return the names that `typed` abbreviates, or misses by one typing error.

    A word that is merely similar asks for something else: `average` is not `merge`, and `unseal` is not `seal`.
    """
    can_abbreviate = len(typed.lstrip("-")) >= _MIN_ABBREVIATION_LENGTH
    return [name for name in names if (can_abbreviate and name.startswith(typed)) or _is_one_typo(typed, name)]


def _is_one_typo(typed: str, name: str) -> bool:
    """Return whether one letter is added, missing or wrong, or two neighbouring letters are swapped."""
    while typed and typed[0] == name[:1]:
        typed, name = typed[1:], name[1:]
    is_swap = typed[:2] == name[:2][::-1] and typed[2:] == name[2:]
    return is_swap or name in (typed[1:], name[:1] + typed, name[:1] + typed[1:])
