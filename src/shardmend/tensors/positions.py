"""Naming the parameters of an optimizer that knows them only by position.

A script hands each group its parameters in the model's order, and may leave any out. So a group is a subsequence
of the model. A position is proved where the earliest and the latest way to lay the group along the model agree on
it. That parameter is then no other group's, which may prove more.
"""

from collections.abc import Hashable, Iterable, Mapping

from shardmend.tensors.chunks import Shape
from shardmend.tensors.optimizer import ParamKey
from shardmend.tensors.tensor import Tensor

Positions = list[dict[ParamKey, Hashable]]
"""For each group, its positions in order, each with a mark such as its shape. None fits any parameter."""

_MOST_COMPARISONS = 30_000_000


class AmbiguousParameters(Exception):
    """Its text completes the sentence "The optimizer knows its parameters only by position, and"."""


def shape_of(state: Mapping[str, object]) -> Shape | None:
    """The shape of a parameter, by its state."""
    shapes = [value.shape for key, value in state.items() if isinstance(value, Tensor) and key != "step"]
    return max(shapes, key=len, default=None)


def match_positions_to_names(slots: Positions, marks: Mapping[str, Hashable], *, in_order: bool) -> dict[ParamKey, str]:
    """The name of every position. `marks` are the parameters' own, `in_order` if they are listed as in the model."""
    if not in_order:
        try:
            return _settle([{key: mark} for group in slots for key, mark in group.items()], marks)
        except AmbiguousParameters:
            raise AmbiguousParameters("no file gives the order of the model's parameters") from None
    names = _settle(slots, marks)
    try:  # some scripts, such as minGPT's, sort a group by name
        rival = _settle(slots, dict(sorted(marks.items())))
    except AmbiguousParameters:
        return names
    if rival != names:
        raise AmbiguousParameters("its shapes fit both the model's order and the order of the alphabet")
    return names


def _settle(slots: Positions, marks: Mapping[str, Hashable]) -> dict[ParamKey, str]:
    names: dict[ParamKey, str] = {}
    owners: dict[str, int] = {}
    budget, known = _MOST_COMPARISONS, -1
    while known < len(names) and (budget := budget - len(slots) * len(marks)) > 0:
        known = len(names)
        for index, group in enumerate(slots):
            free = [(name, mark) for name, mark in marks.items() if owners.get(name, index) == index]
            earliest, latest = _lay(group.items(), free), _lay(reversed(group.items()), reversed(free))
            proved = {key: name for key, name in earliest.items() if latest[key] == name}
            names |= proved
            owners |= dict.fromkeys(proved.values(), index)
    if len(names) < sum(map(len, slots)):
        raise AmbiguousParameters("its groups and shapes fit the model's parameters in more than one way")
    return names


def _lay(group: Iterable[tuple[ParamKey, Hashable]], parameters: Iterable[tuple[str, Hashable]]) -> dict[ParamKey, str]:
    rest, laid = iter(parameters), {}
    for key, wanted in group:
        name = next((name for name, mark in rest if wanted is None or mark == wanted), None)
        if name is None:
            raise AmbiguousParameters("its shapes are not those of the model's parameters, in their order")
        laid[key] = name
    return laid
