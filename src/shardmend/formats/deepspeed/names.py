"""Matching the two names that the model states have for each weight.

`module` has the keys of `state_dict`. The lists of trained, frozen and tied parameters and of buffers have the names
of `named_parameters` and `named_buffers`. The two differ under torch's wrappers, and under any module that overrides
`state_dict`, as TRL's value-head model does to drop its `pretrained_model.` prefix.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection

from shardmend.architectures.wrappers import splits
from shardmend.formats.deepspeed.files import Model
from shardmend.tensors.names import without_wrappers

_MOST_CANDIDATES = 16
"""An ending that more keys share than this, such as `weight`, identifies none of them."""


def state_dict_names(model: Model) -> dict[str, str]:
    """Map each name in the model states to the weight's key in the state dict, without torch's wrappers."""
    shapes = {name: shape for group in [*model.groups, model.frozen] for name, shape in group.items()}
    listed = without_wrappers(dict.fromkeys([*shapes, *model.buffers, *model.shared, *model.shared.values()]))
    keys = without_wrappers(model.module)
    arrays = {bare: model.module[key] for key, bare in keys.items()}
    bare_shapes = {listed[name]: shape for name, shape in shapes.items()}

    def fits(name: str, key: str) -> bool:
        is_stand_in = arrays[key].shape in ((0,), (1,))  # stage 3 keeps no shape there
        return is_stand_in or bare_shapes.get(name, arrays[key].shape) == arrays[key].shape

    unmatched = set(listed.values()) - arrays.keys()
    matches = _match(unmatched, arrays.keys() - set(listed.values()), fits)
    if (unmatched & bare_shapes.keys()) - matches.keys():
        # Some parameters are not in the state dict at all, so a like ending alone may be chance.
        matches = {name: key for name, key in matches.items() if name.endswith(f".{key}") or key.endswith(f".{name}")}
    return {name: matches.get(bare, bare) for name, bare in listed.items()} | keys


def _match(names: Collection[str], keys: Collection[str], fits: Callable[[str, str], bool]) -> dict[str, str]:
    """Pair each name with the key that shares its longest ending, and then its longest beginning.

    A name stays unpaired if two keys do that equally well, or if another name has as good a claim to its key.
    """
    by_ending = defaultdict(list)
    for key in keys:
        for _, ending in splits(key):
            by_ending[ending].append(key)
    claims: dict[str, Counter[str]] = defaultdict(Counter)
    for name in names:
        ending = next((ending for _, ending in splits(name) if ending in by_ending), "")
        candidates = by_ending.get(ending, [])
        if len(candidates) > _MOST_CANDIDATES:
            continue
        scores = Counter({key: _shared_beginning(name, key) for key in candidates if fits(name, key)})
        if best := _only_best(scores):
            claims[best][name] = len(ending)
    return {owner: key for key, scores in claims.items() if (owner := _only_best(scores))}


def _shared_beginning(name: str, key: str) -> int:
    return max(len(prefix) for prefix, _ in splits(name) if key.startswith(prefix))


def _only_best(scores: Counter[str]) -> str | None:
    ranked = scores.most_common(2)
    if not ranked or (len(ranked) == 2 and ranked[0][1] == ranked[1][1]):
        return None
    return ranked[0][0]
