"""Matching the two names that the model states have for each weight.

`module` has the keys of `state_dict`. The lists of trained, frozen and tied parameters and of buffers have the names
of `named_parameters` and `named_buffers`. The two differ under torch's wrappers, and under any module that overrides
`state_dict`, as TRL's value-head model does to drop its `pretrained_model.` prefix.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping

from shardmend.checkpoints.metadata import DeepSpeedState
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.models.wrappers import prefix_splits
from shardmend.tensors.chunks import Shape, StoredArray

_Score = tuple[int, ...]
_ShapesAgree = Callable[[str, str], bool]
_MAX_CANDIDATES = 16
"""A suffix that more keys share than this, such as `weight`, identifies none of them."""


def state_dict_names(
    module: dict[str, StoredArray], shapes: dict[str, Shape], other_names: list[str]
) -> dict[str, str]:
    """Map every key of `module` and every listed name to the weight's key in the state dict, without wrappers.

    `shapes` has the parameters. A parameter whose key cannot be told from another's keeps its own name.
    """
    listed = strip_wrapper_prefixes(dict.fromkeys([*shapes, *other_names]))
    keys = strip_wrapper_prefixes(module)
    key_shapes = {unwrapped: module[key].shape for key, unwrapped in keys.items()}
    parameters = {listed[name]: shape for name, shape in shapes.items()}

    def shapes_agree(name: str, key: str) -> bool:
        is_placeholder = key_shapes[key] in ((0,), (1,))  # the state dict of stage 3 has no shapes
        return is_placeholder or name not in parameters or parameters[name] == key_shapes[key]

    unmatched = set(listed.values()) - key_shapes.keys()
    free_keys = key_shapes.keys() - set(listed.values())
    close_matches = _match_except_one_component(unmatched, free_keys, shapes_agree)
    unmatched -= close_matches.keys()
    free_keys -= set(close_matches.values())
    matches = _match_by_suffix(unmatched, free_keys, shapes_agree)
    if len(unmatched) == len(free_keys):
        matches |= _match_within_module(unmatched - matches.keys(), free_keys - set(matches.values()), shapes_agree)
    if (unmatched & parameters.keys()) - matches.keys():
        # Some parameters may not be in the state dict at all, so a common suffix alone may be chance.
        matches = {name: key for name, key in matches.items() if name.endswith(f".{key}") or key.endswith(f".{name}")}
        free_keys -= set(matches.values())
        keyless = [name for name in parameters if name in unmatched and name not in matches]
        placeholders = [key for key, shape in key_shapes.items() if key in free_keys and shape == (0,)]
        if len(keyless) == len(placeholders):
            # Each placeholder is the key of one of these parameters. It holds no data, so any pairing will do.
            owners = dict(zip(placeholders, keyless, strict=True))
            keys = {key: owners.get(unwrapped, unwrapped) for key, unwrapped in keys.items()}
    matches |= close_matches
    return {name: matches.get(unwrapped, unwrapped) for name, unwrapped in listed.items()} | keys


def has_unpaired_keys(engine: DeepSpeedState) -> bool:
    """Return whether some trained weights keep their parameter's name, since their keys could not be told apart."""
    keys = strip_wrapper_prefixes([key for key, _ in engine.module.values()])
    return any(name not in engine.module or keys[engine.module[name][0]] != name for name in engine.parameter_names)


def _match_except_one_component(names: Collection[str], keys: Collection[str], agree: _ShapesAgree) -> dict[str, str]:
    """Pair a name and a key that differ as PEFT's `lora_A.default.weight` and `lora_A.weight` do."""
    pairs = {(name, key) for name in names for key in _without_one_component(name) if key in keys}
    pairs |= {(name, key) for key in keys for name in _without_one_component(key) if name in names}
    possible = [pair for pair in pairs if agree(*pair)]
    uses = Counter(either for pair in possible for either in pair)
    return {name: key for name, key in possible if uses[name] == uses[key] == 1}


def _without_one_component(name: str) -> list[str]:
    return [prefix + rest.partition(".")[2] for prefix, rest in prefix_splits(name) if prefix and "." in rest]


def _match_within_module(names: Collection[str], keys: Collection[str], agree: _ShapesAgree) -> dict[str, str]:
    """Pair the one name and the one key that are left in a module, as when `bias` is saved as `beta`."""
    by_module: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for name in names:
        by_module[name.rpartition(".")[0]][0].append(name)
    for key in keys:
        by_module[key.rpartition(".")[0]][1].append(key)
    pairs = [(names[0], keys[0]) for names, keys in by_module.values() if len(names) == len(keys) == 1]
    return {name: key for name, key in pairs if agree(name, key)}


def _match_by_suffix(names: Collection[str], keys: Collection[str], agree: _ShapesAgree) -> dict[str, str]:
    """Pair each name with the key that shares its longest suffix.

    Among several such keys, the one with the longest common prefix wins, and then the one whose change of prefix
    explains the most other names. A name stays unpaired if that leaves a tie, or if another name has as good a claim.
    """
    by_suffix = defaultdict(list)
    for key in keys:
        for _, suffix in prefix_splits(key):
            by_suffix[suffix].append(key)
    suffixes = {name: next((suffix for _, suffix in prefix_splits(name) if suffix in by_suffix), "") for name in names}
    changes: dict[str, dict[str, tuple[str, str]]] = {}
    for name, suffix in suffixes.items():
        if len(by_suffix[suffix]) <= _MAX_CANDIDATES:
            candidates = [key for key in by_suffix[suffix] if agree(name, key)]
            changes[name] = {key: (name.removesuffix(suffix), key.removesuffix(suffix)) for key in candidates}
    names_explained = Counter(change for by_key in changes.values() for change in by_key.values())
    claims: dict[str, dict[str, _Score]] = defaultdict(dict)
    for name, by_key in changes.items():
        scores = {key: (_common_prefix_length(name, key), names_explained[change]) for key, change in by_key.items()}
        if best := _sole_best(scores):
            claims[best][name] = (len(suffixes[name]),)
    return {owner: key for key, scores in claims.items() if (owner := _sole_best(scores))}


def _common_prefix_length(name: str, key: str) -> int:
    return max(len(prefix) for prefix, _ in prefix_splits(name) if key.startswith(prefix))


def _sole_best(scores: Mapping[str, _Score]) -> str | None:
    highest = max(scores.values(), default=())
    best = [name for name, score in scores.items() if score == highest]
    return best[0] if len(best) == 1 else None
