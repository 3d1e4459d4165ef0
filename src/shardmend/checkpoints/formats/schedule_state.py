"""Finding the states of schedulers and of a loss scaler in a checkpoint's extra state, whatever their keys."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardmend.frameworks.saved_state import find_scheduler_state

_LIST_KEY = re.compile(r"(lr_)?schedulers?(_state_dicts?|_states)?")
_SCALER_KEYS = ("scaler", "grad_scaler", "scaler_state_dict", "MixedPrecision")
_MAX_SEARCH_DEPTH = 3


def schedulers_in(extras: Mapping[str, object]) -> list[object]:
    """Return the state of each scheduler: those under a usual key, or else all that have the form of torch's."""
    if listed := listed_schedulers(extras):
        return listed
    under_usual_key = find_scheduler_state(extras)
    if under_usual_key and not isinstance(under_usual_key, str):  # a string is the name of a schedule
        return list(_search(under_usual_key, _is_scheduler)) or [under_usual_key]
    return list(_search(extras, _is_scheduler))


def listed_schedulers(extras: Mapping[str, object]) -> list[object]:
    """Return the schedulers' states if the script saved them as a list, and so in its own order."""
    for key, value in extras.items():
        if isinstance(key, str) and _LIST_KEY.fullmatch(key) and isinstance(value, (list, tuple)) and value:
            return list(value)
    return []


def scaler_in(extras: Mapping[str, object]) -> object:
    """Return the state of torch's `GradScaler`, or None."""
    for key in _SCALER_KEYS:
        if extras.get(key):
            return extras[key]
    scalers = list(_search(extras, lambda state: "scale" in state and "_growth_tracker" in state))
    return scalers[0] if len(scalers) == 1 else None


def _is_scheduler(state: Mapping[Any, object]) -> bool:
    return "_last_lr" in state or ("last_epoch" in state and "base_lrs" in state)


def _search(node: object, is_wanted: Callable[[Mapping[Any, object]], bool], depth: int = 0) -> Iterator[object]:
    if isinstance(node, Mapping) and is_wanted(node):
        yield node
    elif isinstance(node, (Mapping, list, tuple)) and depth < _MAX_SEARCH_DEPTH:
        items = node.values() if isinstance(node, Mapping) else node
        # A pickle may refer to one value many times.
        for item in {id(item): item for item in items}.values():
            yield from _search(item, is_wanted, depth + 1)
