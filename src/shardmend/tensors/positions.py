"""Finding the names of the parameters of an optimizer that identifies them only by position.

A script gives each group its parameters in the model's order, and may leave any out. So a group is a subsequence
of the model's parameters. A position is proved if the earliest and the latest match of that subsequence agree on
its parameter. That parameter then belongs to no other group, which may prove more positions.
"""

from collections.abc import Hashable, Iterable, Mapping

from shardmend.tensors.chunks import Shape
from shardmend.tensors.optimizer import ParamKey
from shardmend.tensors.tensor import Tensor

Positions = list[dict[ParamKey, Hashable]]
"""For each group, its positions in order, each with a signature such as its shape. None matches any parameter."""

_MAX_COMPARISONS = 30_000_000


class AmbiguousParameters(Exception):
    """The positions cannot be named. The text completes "The optimizer knows its parameters only by position, and"."""


def shape_of(state: Mapping[str, object]) -> Shape | None:
    """Return the shape of a parameter, as the tensors of its optimizer state show it."""
    shapes = [value.shape for key, value in state.items() if isinstance(value, Tensor) and key != "step"]
    return max(shapes, key=len, default=None)


def match_positions_to_names(
    groups: Positions, signatures: Mapping[str, Hashable], *, in_model_order: bool
) -> dict[ParamKey, str]:
    """Return the name of the parameter at every position, or raise `AmbiguousParameters`.

    `signatures` has one entry for each of the model's parameters. `in_model_order` says that they are in the model's
    order.
    """
    if not in_model_order:
        try:
            return _prove_names([{key: value} for group in groups for key, value in group.items()], signatures)
        except AmbiguousParameters:
            raise AmbiguousParameters("no file gives the order of the model's parameters") from None
    names = _prove_names(groups, signatures)
    try:  # Some scripts, such as minGPT's, sort a group by name.
        alphabetical_names = _prove_names(groups, dict(sorted(signatures.items())))
    except AmbiguousParameters:
        return names
    if alphabetical_names != names:
        raise AmbiguousParameters("its shapes fit both the model's order and the order of the alphabet")
    return names


def _prove_names(groups: Positions, signatures: Mapping[str, Hashable]) -> dict[ParamKey, str]:
    names: dict[ParamKey, str] = {}
    group_of: dict[str, int] = {}
    comparisons_per_round = len(groups) * len(signatures)
    budget = _MAX_COMPARISONS
    while budget > comparisons_per_round:
        budget -= comparisons_per_round
        proved_before = len(names)
        for index, group in enumerate(groups):
            available = [(name, value) for name, value in signatures.items() if group_of.get(name, index) == index]
            earliest = _match_greedily(group.items(), available)
            latest = _match_greedily(reversed(group.items()), reversed(available))
            proved = {key: name for key, name in earliest.items() if latest[key] == name}
            names |= proved
            group_of |= dict.fromkeys(proved.values(), index)
        if len(names) == proved_before:
            break
    if len(names) < sum(map(len, groups)):
        raise AmbiguousParameters("its groups and shapes fit the model's parameters in more than one way")
    return names


def _match_greedily(
    group: Iterable[tuple[ParamKey, Hashable]], parameters: Iterable[tuple[str, Hashable]]
) -> dict[ParamKey, str]:
    remaining, names = iter(parameters), {}
    for key, wanted in group:
        name = next((name for name, signature in remaining if wanted is None or signature == wanted), None)
        if name is None:
            raise AmbiguousParameters("its shapes are not those of the model's parameters, in their order")
        names[key] = name
    return names
