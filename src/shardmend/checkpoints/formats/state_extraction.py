"""The state beside the weights, as values that a writer can copy: the optimizer, a scheduler, the script's own."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import MAX_DEPTH, Instance, Persistent, PickleLimit
from shardmend.checkpoints.containers.pickling import call
from shardmend.checkpoints.containers.torch_file import TorchFile, is_tensor
from shardmend.checkpoints.formats.optimizer_kinds import UNRECORDED_IF_NONE
from shardmend.checkpoints.formats.state_tree import Path, key_text
from shardmend.tensors.optimizer import OptimizerState, ParamGroup, ParamKey
from shardmend.tensors.tensor import Tensor, unsharded_tensor

_SEARCH_DEPTH = 3
_SEARCH_WIDTH = 64
_OF_EVERY_SCHEDULER = frozenset(
    {"base_lrs", "last_epoch", "verbose", "_step_count", "_is_initial", "_get_lr_called_within_step", "_last_lr"}
)
_FLAT_KEY = re.compile(r"(?:optim(?:izer)?s?(?:_\d+)?\.)?(state|param_groups)\.(.+)\.(\w+)", re.DOTALL)


def map_tensors(value: object, tensor_of: Callable[[Instance], object]) -> Any:
    """A pickled value with each tensor replaced. What the pickle shares stays shared."""
    done: dict[int, Any] = {}

    def lift(old: Any, depth: int) -> Any:
        if not isinstance(old, (dict, list, tuple, Instance, Persistent)):
            return old
        if isinstance(old, Persistent):
            raise ValueError("it holds a storage that is no tensor's")
        if depth > MAX_DEPTH:
            raise PickleLimit(f"its pickle nests more than {MAX_DEPTH} levels deep")
        if id(old) not in done:
            fill(old, depth + 1)
        return done[id(old)]

    def fill(old: Any, depth: int) -> None:
        # A container is registered before its contents, which may lead back to it.
        if isinstance(old, tuple):
            done[id(old)] = type(old)([lift(item, depth) for item in old])
        elif isinstance(old, list):
            done[id(old)] = type(old)()
            done[id(old)] += [lift(item, depth) for item in old]
        elif isinstance(old, dict):
            done[id(old)] = type(old)()
            done[id(old)].update({key: lift(item, depth) for key, item in old.items()})
        elif is_tensor(old):
            done[id(old)] = tensor_of(old)
        else:
            new = done[id(old)] = Instance(lift(old.kind, depth), lift(old.args, depth), is_new=old.is_new)
            parts = old.state, old.keywords, old.items, old.appended
            new.state, new.keywords, new.items, new.appended = (lift(part, depth) for part in parts)

    return lift(value, 0)


def extract_state(file: TorchFile, value: object) -> Any:
    return map_tensors(value, lambda tensor: unsharded_tensor(file.array(tensor), "moment"))


def nested(leaves: Mapping[Path, object]) -> dict[str, Any]:
    """The tree that DCP took apart. It stored a list as the entries 0, 1 and so on."""
    root: dict[str, Any] = {}
    made = {id(root)}
    for path, value in leaves.items():
        node = root
        for key in path[:-1]:
            if key not in node:
                made.add(id(node.setdefault(key, {})))
            node = checked.expect(node[key], dict, "a key that others lie below")
        node[path[-1]] = value

    def with_lists(node: Any) -> Any:
        if id(node) not in made:
            return node
        if node.keys() == set(map(str, range(len(node)))):
            return [with_lists(node[str(index)]) for index in range(len(node))]
        entries = {key: _milestones(item) if key == "milestones" else with_lists(item) for key, item in node.items()}
        return _with_lambdas(entries)

    return {key: with_lists(item) for key, item in root.items()}


def _milestones(value: object) -> object:
    """DCP has turned MultiStepLR's steps into text, with which it would never lower the rate."""
    if isinstance(value, dict) and all(key.isascii() and key.isdigit() and len(key) < 19 for key in value):
        return call("collections.Counter", {int(key): count for key, count in value.items()})
    return value


def _with_lambdas(state: dict[str, Any]) -> dict[str, Any]:
    """Complete the state of a `LambdaLR`, which has no setting of its own but `lr_lambdas`, and needs that to load.

    With Transformers' schedules that is a list of empty dictionaries, for which DCP stores nothing.
    """
    if "last_epoch" in state and isinstance(state.get("base_lrs"), list) and state.keys() <= _OF_EVERY_SCHEDULER:
        return state | {"lr_lambdas": [{} for _ in state["base_lrs"]]}
    return state


def _entries(node: object) -> dict[Any, Any]:
    return node if isinstance(node, dict) else dict(enumerate(node)) if isinstance(node, list) else {}


def take_apart(file: str, tree: object, weights: Collection[Path]) -> tuple[list[OptimizerState], dict[str, object]]:
    """The optimizers in a nested state, and what is left without them and without the weights."""
    optimizers, taken = [], set(weights)
    for paths, optimizer in _search(file, tree, ()):
        optimizers.append(optimizer)
        taken.update(paths)
    above = {path[:depth] for path in taken for depth in range(len(path))}
    return optimizers, {} if () in taken or not isinstance(tree, dict) else _without(tree, (), taken, above)


def _without(node: object, at: Path, taken: set[Path], above: set[Path]) -> dict[str, object]:
    left: dict[str, object] = {}
    for key, item in _entries(node).items():
        path = (*at, key_text(key))
        if path in above:
            left |= {path[-1]: rest} if (rest := _without(item, path, taken, above)) else {}
        elif path not in taken:
            left[path[-1]] = item
    return left


def _search(file: str, node: object, at: Path) -> Iterator[tuple[list[Path], OptimizerState]]:
    entries = _entries(node)
    if "param_groups" in entries:
        yield [at], parse_optimizer(file, entries)
        return
    matches = [match for key in entries if isinstance(key, str) and (match := _FLAT_KEY.fullmatch(key))]
    if any(match[1] == "param_groups" for match in matches):
        yield [(*at, match[0]) for match in matches], _from_flat_keys(file, entries, matches)
    below = [(key, item) for key, item in entries.items() if isinstance(item, (dict, list))]
    for key, item in below[:_SEARCH_WIDTH] if len(at) < _SEARCH_DEPTH else ():
        yield from _search(file, item, (*at, key_text(key)))


def _key(value: object) -> ParamKey:
    return value if type(value) is int else checked.tensor_name(value)


def parse_optimizer(file: str, entries: Mapping[str, Any]) -> OptimizerState:
    """From what `OptimizerState.state_dict` returns."""
    optimizer, names = OptimizerState(file), dict[ParamKey, str]()
    for group in _entries(entries["param_groups"]).values():
        settings = {key_text(key): value for key, value in checked.expect(group, dict, "a group").items()}
        if "params" not in settings:
            return OptimizerState(file, obstacle="its groups do not list their parameters")
        members = [_key(key) for key in settings.pop("params")]
        for key in UNRECORDED_IF_NONE:
            if settings.get(key) is None:
                settings.pop(key, None)
        if "param_names" in settings:  # from torch 2.6, if the script passed `named_parameters()`
            names |= zip(members, map(checked.tensor_name, settings.pop("param_names")), strict=True)
        optimizer.groups.append(ParamGroup(settings, members))
    # DCP turns every key into text.
    spelled = {str(key): key for group in optimizer.groups for key in group.members}
    if len(spelled) < sum(len(group.members) for group in optimizer.groups):
        return OptimizerState(file, obstacle="its groups list a parameter twice")
    for key, state in _entries(entries.get("state")).items():
        if key_text(key) not in spelled or not isinstance(state, dict):
            return OptimizerState(file, obstacle=f"its state {key_text(key)[:80]!r} is no parameter's")
        optimizer.state[spelled[key_text(key)]] = {checked.tensor_name(name): value for name, value in state.items()}
    return optimizer.renamed(names) if len(set(names.values())) == len(spelled) else optimizer


def _from_flat_keys(file: str, entries: Mapping[str, Any], matches: list[re.Match[str]]) -> OptimizerState:
    """Read what `flatten_optimizer_state_dict` saves, which is each parameter's settings and not the groups."""
    tables: dict[str, dict[ParamKey, dict[str, object]]] = {"state": {}, "param_groups": {}}
    # The sharded tensors are listed in order. DCP deals all else out among the ranks.
    for match in sorted(matches, key=lambda match: not (isinstance(held := entries[match[0]], Tensor) and held.shape)):
        tables[match[1]].setdefault(match[2], {})[match[3]] = entries[match[0]]
    for settings in tables["param_groups"].values():
        settings.pop("param_names", None)
    groups = [
        ParamGroup(tables["param_groups"].get(name, {}), [name]) for name in tables["state"] | tables["param_groups"]
    ]
    return OptimizerState(file, groups, tables["state"], has_groups=False)
