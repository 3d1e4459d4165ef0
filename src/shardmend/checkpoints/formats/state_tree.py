"""Finding the model in a nested state: `{"model": ..., "optimizer": ..., "epoch": 3}` and its many spellings."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import MAX_DEPTH, Instance, PickleLimit
from shardmend.findings import catalogue
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.models.names import is_parameter_name, strip_wrapper_prefixes

Path = tuple[str, ...]

_MODEL_KEYS = (
    "state_dict",
    "model_state_dict",
    "model",
    "module",
    "model_state",
    "net",
    "network",
    "weights",
    "params",
)
_OPTIMIZER_KEY = re.compile(r"(\w+_)?optim(izer)?s?(_\w+|\d+)?")
_FLAT_OPTIMIZER_KEY = re.compile(r"optim(izer)?s?(_\d+)?\.(state|param_groups)\.")
_AVERAGE_KEY = re.compile(r"(?i)(^|_)(ema|swa|avg|averaged)(_|$)")
_NOT_TRAINED_KEY = re.compile(rf"{_AVERAGE_KEY.pattern}|^(hyper_parameters|callbacks)$")
"""An average of the weights, and what Lightning keeps beside them."""
_FREE_VISITS = 100_000


class Split(NamedTuple):
    weights: dict[str, Path]
    optimizer: dict[str, Path]
    has_optimizer: bool
    findings: list[Finding]


def key_text(key: object) -> str:
    return str(key)[: checked.MAX_NAME_LENGTH + 1] if isinstance(key, (str, int)) else "?"


def leaves(root: object, pickle_bytes: int) -> Iterator[tuple[Path, object]]:
    """Every value that is no container, with its path. Plain values in lists are passed over.

    Each value costs a pickle at least a byte, unless the pickle repeats it. That bounds the walk.
    """
    visits = _FREE_VISITS + pickle_bytes
    pending: list[tuple[Path, Any]] = [((), root)]
    while pending:
        path, value = pending.pop()
        if len(path) > MAX_DEPTH:
            raise PickleLimit(f"its pickle nests more than {MAX_DEPTH} levels deep")
        entries = _entries(value)
        if entries is None:
            yield path, value
            continue
        visits -= len(entries) * (1 + len(path) // 8)
        if visits < 0:
            raise PickleLimit("its pickle repeats itself to far more values than it has bytes")
        pairs = entries.items() if isinstance(entries, dict) else enumerate(entries)
        nested = isinstance(entries, dict)
        pending += reversed(
            [
                ((*path, key_text(key)), item)
                for key, item in pairs
                if nested or (isinstance(item, _CONTAINERS) and item)
            ]
        )


_CONTAINERS = (dict, list, tuple, Instance)


def _entries(value: object) -> dict[Any, Any] | list[Any] | tuple[Any, ...] | None:
    if isinstance(value, Instance):
        return _module_state(value) if "_parameters" in value.attributes else value.items
    return value if isinstance(value, (dict, list, tuple)) and value else None


def _module_state(root: Instance) -> dict[str, Any]:
    """The state dict of a whole pickled `nn.Module`."""
    state: dict[str, Any] = {}
    pending = [("", root)]
    for _ in range(_FREE_VISITS):
        if not pending:
            return state
        prefix, module = pending.pop()
        fields = module.attributes
        listed = fields.get("_non_persistent_buffers_set") or []
        transient = {key_text(name) for name in (listed.args[0] if isinstance(listed, Instance) else listed)}
        for name, tensor in [*fields["_parameters"].items(), *fields["_buffers"].items()]:
            if tensor is not None and name not in transient:
                state[checked.tensor_name(prefix + key_text(name))] = tensor
        children = [(key_text(name), child) for name, child in fields["_modules"].items() if child is not None]
        pending += [(checked.tensor_name(f"{prefix}{name}."), child) for name, child in reversed(children)]
        if len(state) + len(pending) > _FREE_VISITS * 2:
            break
    raise PickleLimit(f"its pickle holds more than {_FREE_VISITS:,} modules")


def split(file: str, tensors: Mapping[Path, bool], others: Collection[Path], *, every_key: bool) -> Split:
    """Sort tensors into the model's and the optimizer's.

    `tensors` says of each whether it is a matrix of floats. `others` are the entries that are no tensors.
    """
    roots = {path[: path.index("param_groups")] for path in others if "param_groups" in path}
    optimizer = {path: None for path in tensors if _is_optimizer(path, roots)}
    rest = [path for path in tensors if path not in optimizer]
    findings: list[Finding] = []
    weighty = {path for path in rest if tensors[path] or (path and is_parameter_name(path[-1], 1))}
    at, chosen = ((), rest) if every_key else _find_model(rest, weighty)
    if left := [path for path in rest if path not in chosen]:
        findings.append(_passed_over(file, left, {path for path in weighty if tensors[path] or len(path) > 1}))
    names = _named(chosen, len(at))
    bare = strip_wrapper_prefixes(names)
    extra = [path[-1] for path in others if path and path[:-1] == at and path[-1].endswith("_extra_state")]
    if extra:
        findings.append(catalogue.not_tensors(extra, file))
    weights = {bare[name]: path for name, path in names.items()}
    return Split(weights, _named(optimizer, 0), bool(optimizer or roots), findings)


def _named(paths: Collection[Path], skip: int) -> dict[str, Path]:
    named = {checked.tensor_name(".".join(path[skip:]) or "tensor"): path for path in paths}
    if len(named) != len(paths):
        raise ValueError("two of its tensors have the same name")
    return named


def _is_optimizer(path: Path, roots: set[Path]) -> bool:
    if any(_OPTIMIZER_KEY.fullmatch(key) for key in path[:-1]) or any(map(_FLAT_OPTIMIZER_KEY.match, path[-1:])):
        return True
    return any(key in ("state", "param_groups") and path[:depth] in roots for depth, key in enumerate(path))


def _find_model(paths: list[Path], weighty: set[Path]) -> tuple[Path, Collection[Path]]:
    """Go down while one entry is plainly the model. Where several are alike, keep them all under their keys."""
    at: Path = ()
    while True:
        direct = [path for path in paths if len(path) <= len(at) + 1]
        children: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            if len(path) > len(at) + 1:
                children[path[len(at)]].append(path)
        models = [key for key, below in children.items() if weighty.intersection(below)]
        candidates = [key for key in _MODEL_KEYS if key in children][:1] or models
        candidates = [key for key in candidates if not _AVERAGE_KEY.search(key)] or candidates
        own = weighty.intersection(direct)
        if own and len(own) >= max((len(children[key]) for key in candidates), default=0):
            return at, dict.fromkeys(direct)
        if not candidates and direct:
            return at, dict.fromkeys(paths)
        candidates = candidates or list(children)
        if len(candidates) != 1:
            return at, dict.fromkeys(path for path in paths if path in own or path[len(at)] in candidates)
        at, paths = (*at, candidates[0]), children[candidates[0]]


def _passed_over(file: str, paths: list[Path], weighty: set[Path]) -> Finding:
    """Name what is left out. An average or a random state is expected there; other weights are not."""
    suspicious = [path for path in paths if path in weighty and not any(map(_NOT_TRAINED_KEY.search, path))]
    keys = dict.fromkeys(".".join(path[: max(len(path) - 1, 1)]) for path in [*suspicious, *paths])
    return catalogue.NOT_INCLUDED(
        f"The tensors under {format_names(keys)} are not part of the model that was taken.",
        file,
        fix="To take another model instead, name it with --key." if weighty.intersection(paths) else None,
        severity="warning" if suspicious else "note",
        heuristic=bool(suspicious),
    )
