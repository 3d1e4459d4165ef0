"""Knows which tensors Transformers' models ask to keep in fp32 while the rest trains in 16 bits.

`tools/fp32_modules.py` derives the table from Transformers. A pattern may match anywhere in a name.
"""

import json
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files

from shardmend.models.families import Config, model_types_in
from shardmend.models.order import has_known_modules


@cache
def _table() -> dict[str, dict[str, list[str]]]:
    table: dict[str, dict[str, list[str]]] = json.loads(files(__package__).joinpath("fp32_modules.json").read_bytes())
    return table


def matching_names(patterns: Collection[str], names: Collection[str]) -> set[str]:
    """Return the names that any pattern matches. As in Transformers, a dot stands for any one character."""
    globs = [f"*{pattern.replace('.', '?')}*" for pattern in patterns]
    return {name for name in names if any(fnmatchcase(name, glob) for glob in globs)}


def _patterns(model_type: str, *, is_fp16: bool) -> list[str]:
    lists = _table().get(model_type, {})
    return [*lists.get("always", ()), *lists.get("under_fp16", ())] if is_fp16 else lists.get("always", [])


def family_patterns(config: Config | None, *, is_fp16: bool) -> list[str] | None:
    """Return the patterns of the config's family, or None if no config names one of Transformers' own."""
    if not config or "model_type" not in config or config.get("auto_map"):
        return None
    return [pattern for model_type in model_types_in(config) for pattern in _patterns(model_type, is_fp16=is_fp16)]


def possible_patterns(names: Collection[str], *, is_fp16: bool) -> list[str]:
    """Return the patterns of every family that a model with these tensors, and no config, could belong to."""
    if has_known_modules(names):
        return []
    joined = "".join(f".{name}.\n" for name in names)
    families = (_patterns(model_type, is_fp16=is_fp16) for model_type in _table())
    return [pattern for family in families if all(f".{part}." in joined for part in family) for pattern in family]
