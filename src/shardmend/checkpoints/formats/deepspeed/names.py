"""Matching the two names that the model states have for each weight.

`module` has the keys of `state_dict`. The lists of trained, frozen and tied parameters and of buffers have the names
of `named_parameters` and `named_buffers`. The two differ under torch's wrappers, and under any module that overrides
`state_dict`, as TRL's value-head model does to drop its `pretrained_model.` prefix.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping

from shardmend.checkpoints.formats.deepspeed.files import Model
from shardmend.checkpoints.metadata import DeepSpeedState
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.models.wrappers import prefix_splits

_Score = tuple[int, ...]
_MOST_CANDIDATES = 16
"""An ending that more keys share than this, such as `weight`, identifies none of them."""


def state_dict_names(model: Model) -> dict[str, str]:
    """Map each name in the model states to the weight's key in the state dict, without torch's wrappers.

    A weight whose key cannot be told from another's keeps its parameter's name.
    """
    shapes = {name: shape for group in [*model.groups, model.frozen] for name, shape in group.items()}
    listed = strip_wrapper_prefixes(dict.fromkeys([*shapes, *model.buffers, *model.shared, *model.shared.values()]))
    keys = strip_wrapper_prefixes(model.module)
    arrays = {bare: model.module[key] for key, bare in keys.items()}
    bare_shapes = {listed[name]: shape for name, shape in shapes.items()}

    def fits(name: str, key: str) -> bool:
        is_stand_in = arrays[key].shape in ((0,), (1,))  # stage 3 keeps no shape there
        return is_stand_in or bare_shapes.get(name, arrays[key].shape) == arrays[key].shape

    unmatched = set(listed.values()) - arrays.keys()
    free_keys = arrays.keys() - set(listed.values())
    by_one_part = _match_but_for_one_part(unmatched, free_keys, fits)
    unmatched -= by_one_part.keys()
    free_keys -= set(by_one_part.values())
    matches = _match(unmatched, free_keys, fits)
    if len(unmatched) == len(free_keys):
        matches |= _match_in_one_module(unmatched - matches.keys(), free_keys - set(matches.values()), fits)
    if (unmatched & bare_shapes.keys()) - matches.keys():
        # Some parameters may not be in the state dict at all, so a like ending alone may be chance.
        matches = {name: key for name, key in matches.items() if name.endswith(f".{key}") or key.endswith(f".{name}")}
        left_keys = free_keys - set(matches.values())
        parameters = [name for name in bare_shapes if name in unmatched and name not in matches]
        stand_ins = [key for key in arrays if key in left_keys and arrays[key].shape == (0,)]
        if len(parameters) == len(stand_ins):
            # Each is some parameter's second name. It holds nothing, so it does no harm not to know whose.
            owners = dict(zip(stand_ins, parameters, strict=True))
            keys = {key: owners.get(bare, bare) for key, bare in keys.items()}
    matches |= by_one_part
    return {name: matches.get(bare, bare) for name, bare in listed.items()} | keys


def has_unpaired_keys(engine: DeepSpeedState) -> bool:
    """Return whether some trained weights keep their parameter's name, since their keys could not be told apart."""
    keys = strip_wrapper_prefixes([key for key, _ in engine.module.values()])
    return any(name not in engine.module or keys[engine.module[name][0]] != name for name in engine.parameter_names)


def _match_but_for_one_part(
    names: Collection[str], keys: Collection[str], fits: Callable[[str, str], bool]
) -> dict[str, str]:
    """Pair a name and a key that differ by one inner part, as PEFT's `lora_A.default.weight` and `lora_A.weight` do."""
    pairs = {(name, key) for name in names for key in _without_one_inner_part(name) if key in keys}
    pairs |= {(name, key) for key in keys for name in _without_one_inner_part(key) if name in names}
    fitting = [pair for pair in pairs if fits(*pair)]
    uses = Counter(either for pair in fitting for either in pair)
    return {name: key for name, key in fitting if uses[name] == uses[key] == 1}


def _without_one_inner_part(name: str) -> list[str]:
    return [prefix + rest.partition(".")[2] for prefix, rest in prefix_splits(name) if prefix and "." in rest]


def _match_in_one_module(
    names: Collection[str], keys: Collection[str], fits: Callable[[str, str], bool]
) -> dict[str, str]:
    """Pair the one name and the one key that are left in a module, as when `bias` is saved as `beta`."""
    by_module: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for name in names:
        by_module[name.rpartition(".")[0]][0].append(name)
    for key in keys:
        by_module[key.rpartition(".")[0]][1].append(key)
    pairs = [(own[0], theirs[0]) for own, theirs in by_module.values() if len(own) == len(theirs) == 1]
    return {name: key for name, key in pairs if fits(name, key)}


def _match(names: Collection[str], keys: Collection[str], fits: Callable[[str, str], bool]) -> dict[str, str]:
    """Pair each name with the key that shares its longest ending.

    Among several such keys, the one with the longest shared beginning wins, and then the one whose change of prefix
    explains the most other names. A name stays unpaired if that leaves a tie, or if another name has as good a claim.
    """
    by_ending = defaultdict(list)
    for key in keys:
        for _, ending in prefix_splits(key):
            by_ending[ending].append(key)
    endings = {name: next((ending for _, ending in prefix_splits(name) if ending in by_ending), "") for name in names}
    changes: dict[str, dict[str, tuple[str, str]]] = {}
    for name, ending in endings.items():
        if len(by_ending[ending]) <= _MOST_CANDIDATES:
            candidates = [key for key in by_ending[ending] if fits(name, key)]
            changes[name] = {key: (name.removesuffix(ending), key.removesuffix(ending)) for key in candidates}
    names_explained = Counter(change for by_key in changes.values() for change in by_key.values())
    claims: dict[str, dict[str, _Score]] = defaultdict(dict)
    for name, by_key in changes.items():
        scores = {key: (_shared_beginning(name, key), names_explained[change]) for key, change in by_key.items()}
        if best := _only_best(scores):
            claims[best][name] = (len(endings[name]),)
    return {owner: key for key, scores in claims.items() if (owner := _only_best(scores))}


def _shared_beginning(name: str, key: str) -> int:
    return max(len(prefix) for prefix, _ in prefix_splits(name) if key.startswith(prefix))


def _only_best(scores: Mapping[str, _Score]) -> str | None:
    highest = max(scores.values(), default=())
    best = [name for name, score in scores.items() if score == highest]
    return best[0] if len(best) == 1 else None
