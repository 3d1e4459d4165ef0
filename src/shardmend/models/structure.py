"""Finds signs of missing tensors in a model of an unknown family, from how its numbered layers repeat."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from shardmend.tensors.chunks import Shape

_NUMBERED = re.compile(r"(?:^|\.)(?:\w*layers?|\w*blocks?|h|experts)\.(?P<number>[0-9]{1,4})\.")
_MIN_SIBLINGS = 2

_Layers = dict[int, set[str]]
"""The names inside each member of a list of layers or experts, by its number."""


def find_structural_gaps(shapes: Mapping[str, Shape]) -> list[str]:
    """Return the names that the model lacks if its layers and experts are numbered without gaps, and are alike."""
    lists: dict[str, _Layers] = defaultdict(lambda: defaultdict(set))
    for name in shapes:
        for found in _NUMBERED.finditer(name):
            lists[name[: found.start("number")]][int(found["number"])].add(name[found.end() :])
    gaps = (
        name
        for prefix, layers in lists.items()
        for name in (*_in_skipped_layers(prefix, layers), *_lacking_from_one_layer(prefix, layers, shapes))
    )
    return list(dict.fromkeys(gaps))


def _in_skipped_layers(prefix: str, layers: _Layers) -> Iterator[str]:
    """Yield the names of skipped numbers. A `Sequential` skips those of its activations, between plain layers."""
    shared = set.intersection(*layers.values())
    skipped = [number for number in range(max(layers)) if number not in layers]
    if len(layers) >= _MIN_SIBLINGS and any("." in name for name in shared) and len(skipped) <= len(layers):
        yield from (f"{prefix}{number}.{name}" for number in skipped for name in sorted(shared))


def _lacking_from_one_layer(prefix: str, layers: _Layers, shapes: Mapping[str, Shape]) -> Iterator[str]:
    """Yield the names that most layers have and a single one lacks, although it has nothing in their place."""
    kinds = Counter(map(frozenset, layers.values()))
    usual, count = kinds.most_common(1)[0]
    if count < _MIN_SIBLINGS or 2 * count <= len(layers):
        return
    sibling = next(number for number, names in layers.items() if names == usual)
    for number, names in layers.items():
        if names < usual and 2 * len(names) > len(usual) and kinds[frozenset(names)] == 1:
            lacking = sorted(usual - names)
            # The first and the last layer often do without a norm or a whole module by design.
            is_one_matrix = len(lacking) == 1 and len(shapes[f"{prefix}{sibling}.{lacking[0]}"]) > 1
            if is_one_matrix or number not in (min(layers), max(layers)):
                yield from (f"{prefix}{number}.{name}" for name in lacking)
