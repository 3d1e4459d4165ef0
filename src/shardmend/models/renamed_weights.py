"""Knows which models Transformers 5 saves under names that differ from those in memory.

`save_pretrained` keeps the names of older releases, and `from_pretrained` converts them. `tools/renamed_weights.py`
derives the table from Transformers.
"""

import json
import re
from collections.abc import Collection
from functools import cache
from importlib.resources import files

from shardmend.models.families import Config, is_from_transformers_5, model_types_in


@cache
def _table() -> dict[str, list[str]]:
    table: dict[str, list[str]] = json.loads(files(__package__).joinpath("renamed_weights.json").read_bytes())
    return table


def may_be_renamed(config: Config, names: Collection[str]) -> bool:
    """Return whether `save_pretrained` may have changed these weights' names when it wrote them and the config."""
    if not is_from_transformers_5(config):
        return False
    if not set(model_types_in(config)).isdisjoint(_table()["model_types"]):
        return True
    return any(re.search(pattern, name) for pattern in _table()["legacy_patterns"] for name in names)
