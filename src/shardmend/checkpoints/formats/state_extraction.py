"""Extracting the pickled state beside the weights, such as the optimizer's, as values that a writer can copy."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import MAX_DEPTH, Instance, Persistent, PickleLimit
from shardmend.checkpoints.containers.torch_file import TorchFile, is_tensor
from shardmend.checkpoints.formats.optimizer_kinds import UNRECORDED_IF_NONE
from shardmend.checkpoints.formats.state_tree import KeyPath, key_text
from shardmend.tensors.optimizer import OptimizerState, ParamGroup, ParamKey
from shardmend.tensors.tensor import Tensor, unsharded_tensor

_MAX_SEARCH_DEPTH = 3
_MAX_SEARCH_WIDTH = 64
_FLAT_KEY = re.compile(r"(?:optim(?:izer)?s?(?:_\d+)?\.)?(state|param_groups)\.(.+)\.(\w+)", re.DOTALL)


def map_tensors(value: object, convert: Callable[[Instance], object]) -> Any:
    """Return a copy of a pickled value in which each tensor is converted. What the pickle shares stays shared."""
    copies: dict[int, Any] = {}

    def copy(old: Any, depth: int) -> Any:
        if not isinstance(old, (dict, list, tuple, Instance, Persistent)):
            return old
        if isinstance(old, Persistent):
            raise ValueError("it holds a storage that belongs to no tensor")
        if depth > MAX_DEPTH:
            raise PickleLimit(f"its pickle nests more than {MAX_DEPTH} levels deep")
        if id(old) not in copies:
            add_copy(old, depth + 1)
        return copies[id(old)]

    def add_copy(old: Any, depth: int) -> None:
        # A container is registered before its contents, which may lead back to it.
        if isinstance(old, tuple):
            copies[id(old)] = type(old)([copy(item, depth) for item in old])
        elif isinstance(old, list):
            copies[id(old)] = type(old)()
            copies[id(old)] += [copy(item, depth) for item in old]
        elif isinstance(old, dict):
            copies[id(old)] = type(old)()
            copies[id(old)].update({key: copy(item, depth) for key, item in old.items()})
        elif is_tensor(old):
            copies[id(old)] = convert(old)
        else:
            new = copies[id(old)] = Instance(copy(old.kind, depth), copy(old.args, depth), is_new=old.is_new)
            new.state, new.keywords = copy(old.state, depth), copy(old.keywords, depth)
            new.items, new.appended = copy(old.items, depth), copy(old.appended, depth)

    return copy(value, 0)


def extract_state(file: TorchFile, value: object) -> Any:
    """Return a copy of a value from this file's pickle, with a `Tensor` for each pickled tensor."""
    return map_tensors(value, lambda tensor: unsharded_tensor(file.array(tensor), "moment"))


def extract_optimizers(
    file: str, tree: object, weights: Collection[KeyPath]
) -> tuple[list[OptimizerState], dict[str, object]]:
    """Return the optimizers in a nested state, and the entries that are neither optimizers nor weights."""
    optimizers, removed = [], set(weights)
    for paths, optimizer in _find_optimizers(file, tree, ()):
        optimizers.append(optimizer)
        removed.update(paths)
    if () in removed or not isinstance(tree, dict):
        return optimizers, {}
    ancestors = {path[:depth] for path in removed for depth in range(len(path))}

    def remaining_entries(node: object, root: KeyPath) -> dict[str, object]:
        remaining: dict[str, object] = {}
        for key, item in _entries(node).items():
            path = (*root, key_text(key))
            if path in ancestors:
                if below := remaining_entries(item, path):
                    remaining[path[-1]] = below
            elif path not in removed:
                remaining[path[-1]] = item
        return remaining

    return optimizers, remaining_entries(tree, ())


def _entries(node: object) -> dict[Any, Any]:
    if isinstance(node, list):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _find_optimizers(file: str, node: object, root: KeyPath) -> Iterator[tuple[list[KeyPath], OptimizerState]]:
    """Yield the paths of the entries that hold each optimizer, and that optimizer."""
    entries = _entries(node)
    if "param_groups" in entries:
        yield [root], parse_optimizer(file, entries)
        return
    matches = [match for key in entries if isinstance(key, str) and (match := _FLAT_KEY.fullmatch(key))]
    if any(match[1] == "param_groups" for match in matches):
        yield [(*root, match[0]) for match in matches], _parse_flattened_optimizer(file, entries, matches)
    if len(root) < _MAX_SEARCH_DEPTH:
        children = [(key, item) for key, item in entries.items() if isinstance(item, (dict, list))]
        for key, item in children[:_MAX_SEARCH_WIDTH]:
            yield from _find_optimizers(file, item, (*root, key_text(key)))


def parse_optimizer(file: str, state_dict: Mapping[str, Any]) -> OptimizerState:
    """Parse what `torch.optim.Optimizer.state_dict` returns."""
    optimizer = OptimizerState(file)
    names: dict[ParamKey, str] = {}
    for group in _entries(state_dict["param_groups"]).values():
        settings = {key_text(key): value for key, value in checked.expect(group, dict, "a group").items()}
        if "params" not in settings:
            return OptimizerState(file, unusable_reason="its groups do not list their parameters")
        keys = settings.pop("params")
        members: list[ParamKey] = [key if type(key) is int else checked.tensor_name(key) for key in keys]
        for key in UNRECORDED_IF_NONE:
            if settings.get(key) is None:
                settings.pop(key, None)
        if "param_names" in settings:  # from torch 2.6, if the script passed `named_parameters()`
            names |= zip(members, map(checked.tensor_name, settings.pop("param_names")), strict=True)
        optimizer.groups.append(ParamGroup(settings, members))
    # DCP turns every key of the state into text.
    by_text = {str(key): key for group in optimizer.groups for key in group.members}
    if len(by_text) < sum(len(group.members) for group in optimizer.groups):
        return OptimizerState(file, unusable_reason="its groups list a parameter twice")
    for key, state in _entries(state_dict.get("state")).items():
        if key_text(key) not in by_text or not isinstance(state, dict):
            return OptimizerState(file, unusable_reason=f"its state {key_text(key)[:80]!r} belongs to no parameter")
        optimizer.state[by_text[key_text(key)]] = {checked.tensor_name(name): value for name, value in state.items()}
    return optimizer.renamed(names) if len(set(names.values())) == len(by_text) else optimizer


def _parse_flattened_optimizer(file: str, entries: Mapping[str, Any], matches: list[re.Match[str]]) -> OptimizerState:
    """Parse what `flatten_optimizer_state_dict` saves, which is each parameter's settings and not the groups."""
    state: dict[ParamKey, dict[str, object]] = {}
    settings: dict[ParamKey, dict[str, object]] = {}
    # Only the sharded tensors are listed in the parameters' order. DCP spreads all other entries over the ranks.
    sharded = {key for key, value in entries.items() if isinstance(value, Tensor) and value.shape}
    for match in sorted(matches, key=lambda match: match[0] not in sharded):
        table, name, key = match.groups()
        (state if table == "state" else settings).setdefault(name, {})[key] = entries[match[0]]
    for parameter_settings in settings.values():
        parameter_settings.pop("param_names", None)
    groups = [ParamGroup(settings.get(name, {}), [name]) for name in state | settings]
    return OptimizerState(file, groups, state, has_groups=False)
