"""Knows which tensors Transformers' models ask to keep in fp32 while the rest trains in 16 bits.

A pattern may match anywhere in a name.
"""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from shardmend.models.conversions import to_live
from shardmend.models.families import Config, expected_model, model_classes, model_types_in, table_header
from shardmend.models.order import has_known_modules
from shardmend.tensors.chunks import Shape
from shardmend.tensors.views import stored_views


def matching_names(patterns: Collection[str], names: Collection[str]) -> set[str]:
    """Return the names that any pattern matches. As in Transformers, a dot stands for any one character."""
    globs = [f"*{pattern.replace('.', '?')}*" for pattern in patterns]
    return {name for name in names if any(fnmatchcase(name, glob) for glob in globs)}


def _patterns(lists: Mapping[str, list[str]], *, is_fp16: bool) -> list[str]:
    return [*lists.get("fp32_always", ()), *(lists.get("fp32_under_fp16", ()) if is_fp16 else ())]


def _config_patterns(config: Config, *, is_fp16: bool) -> list[str]:
    if model := expected_model(config):
        return _patterns(model.patterns, is_fp16=is_fp16)
    families = (table_header()["fp32"].get(model_type, {}) for model_type in model_types_in(config))
    return [pattern for family in families for pattern in _patterns(family, is_fp16=is_fp16)]


def family_patterns(config: Config | None, *, is_fp16: bool) -> list[str] | None:
    """Return the patterns of the config's family, or None if no config names one of Transformers' own."""
    if not config or "model_type" not in config or config.get("auto_map"):
        return None
    return _config_patterns(config, is_fp16=is_fp16)


def kept_in_fp32(config: Config | None, shapes: Mapping[str, Shape], *, is_fp16: bool) -> set[str]:
    """Return the tensors that `from_pretrained` keeps in fp32 when it loads a model in 16 bits, in either form.

    Where the family is unknown, these are the biases that other families keep under the same name.
    """
    patterns = _config_patterns(config or {}, is_fp16=is_fp16)
    for model_type in model_types_in(config or {}):  # Some constructors give a tensor its type themselves.
        patterns += table_header()["fp32"].get(model_type, {}).get("fp32_built", [])
    if not model_classes(config or {}):
        patterns += [pattern for pattern in _bias_patterns() if any(name.endswith(f".{pattern}") for name in shapes)]
    if not patterns:
        return set()
    live = to_live(config, stored_views(shapes))
    return {key for name in matching_names(patterns, live) for key in live[name].keys}


def _bias_patterns() -> set[str]:
    """Return the names of the special biases, such as a router's, that any family keeps in fp32."""
    patterns = {pattern for family in table_header()["fp32"].values() for pattern in _patterns(family, is_fp16=False)}
    return {pattern for pattern in patterns if pattern.endswith("_bias")}


def possible_patterns(names: Collection[str], *, is_fp16: bool) -> list[str]:
    """Return the patterns of every family that a model with these tensors, and no config, could belong to."""
    if has_known_modules(names):
        return []
    joined = "".join(f".{name}.\n" for name in names)
    families = (_patterns(family, is_fp16=is_fp16) for family in table_header()["fp32"].values())
    return [pattern for family in families if all(f".{part}." in joined for part in family) for pattern in family]
