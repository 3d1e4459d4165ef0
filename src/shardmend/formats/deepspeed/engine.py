"""What a resume needs of a DeepSpeed checkpoint beside its tensors: groups, counters, loss scaler, scheduler."""

import os
from math import isnan
from typing import Any

from shardmend.containers import checked
from shardmend.containers.inert_pickle import Instance
from shardmend.containers.torch_file import TorchFile
from shardmend.findings.finding import errors_in
from shardmend.formats.carried import carried
from shardmend.formats.deepspeed import settings
from shardmend.formats.deepspeed.files import Model
from shardmend.formats.deepspeed.ranks import Ranks, TagFiles
from shardmend.formats.deepspeed.shares import Share
from shardmend.tensors.description import Description, Tensor
from shardmend.tensors.dtypes import DType
from shardmend.tensors.training import Engine, Group, Key, Optimizer

LAYOUT_KEYS = frozenset(
    {"module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"}
    | {"shared_params", "dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "ds_config", "ds_version"}
    | {"universal_checkpoint_info", "num_experts", "ds_autoep_layers"}
)
"""The entries of the model states that describe the files. All others are the run's."""
_WRAPPER_KEYS = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")


def carry(
    description: Description, found: TagFiles, ranks: Ranks, model: Model, bare: dict[str, str], shares: list[Share]
) -> None:
    assert ranks.first
    assert ranks.model
    with checked.parsing(ranks.first.path):
        file = found.opener.open(ranks.first.path)
        others = {key: value for key, value in file.value.items() if key not in LAYOUT_KEYS}
        description.extras = {checked.tensor_name(key): value for key, value in carried(file, others).items()}
        named = [*(name for group in ranks.model.groups for name in group), *ranks.model.frozen]
        description.engine = Engine(
            ranks.stage or 0,
            ranks.world_size,
            os.path.basename(found.tag.path),
            ranks.first.version,
            carried(file, model.config),
            {},
            {bare[name]: (name, array.dtype) for name, array in ranks.model.module.items()},
            {bare[name]: name for name in named},
            carried(file, file.value.get("universal_checkpoint_info")),
            lists_frozen=file.value.get("frozen_param_fragments") is not None,
            is_universal=found.is_universal,
            flat_count=len(model.groups),
        )
    offered = (states for states in ranks.optimizer_states.values() if states.has_state)
    for states in sorted(offered, key=lambda states: (isnan(states.step or 0), bool(errors_in(states.findings))))[:1]:
        with checked.parsing(states.path):
            file = found.opener.open(states.path)
            add_optimizer(
                description, file, file.value["optimizer_state_dict"], [(s.flat, list(s.names)) for s in shares]
            )


def add_optimizer(
    description: Description, file: TorchFile, wrapper: dict[str, Any], flats: list[tuple[int, list[str]]]
) -> None:
    """`flats` are the parameters of each flat tensor, by its number. Their moments are in the description already."""
    engine = description.engine
    assert engine
    engine.wrapper.update(carried(file, {key: wrapper[key] for key in _WRAPPER_KEYS if key in wrapper}))
    inner = wrapper.get("optimizer_state_dict") or wrapper.get("base_optimizer_state") or wrapper
    if isinstance(inner, list):  # `elastic_checkpoint` saves no settings
        inner = {"state": dict(enumerate(inner)), "param_groups": [{"params": [index]} for index in range(len(inner))]}
    optimizer, by_flat = Optimizer(file.path), dict[int, list[str]]()
    for flat, names in flats:
        if settings.is_round_robin(engine.config, engine.stage):
            names = settings.before_round_robin(names, engine.data_ranks)
        by_flat.setdefault(flat, []).extend(names)
    for group in inner["param_groups"]:
        members: list[Key] = []
        for flat in group["params"]:
            names = by_flat.pop(checked.count(flat, "a group's number"))
            members += names
            _add_state(optimizer, description, names, carried(file, inner.get("state", {}).get(flat, {})))
        if engine.stage == 3:
            _restore_order(optimizer, members, engine)
        kept = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        optimizer.groups.append(Group(carried(file, kept), members))
    if by_flat:
        optimizer.obstacle = "its groups do not list all the parameters that it holds"
    description.optimizers.append(optimizer)


def _restore_order(optimizer: Optimizer, members: list[Key], engine: Engine) -> None:
    """Undo stage 3's sorting of a group by type, where the parameters of each type are in the model's order."""
    places = {name: place for place, name in enumerate(engine.module)}
    by_dtype: dict[DType, list[int]] = {}
    for name in map(str, members):
        if name in places:
            by_dtype.setdefault(engine.module[name][1], []).append(places[name])
    if len(by_dtype) < 2:
        return
    if all(name in places for name in members) and all(held == sorted(held) for held in by_dtype.values()):
        members.sort(key=lambda name: places[str(name)])
    else:
        optimizer.has_order = False


def _add_state(optimizer: Optimizer, description: Description, names: list[str], state: dict[str, object]) -> None:
    for key, value in state.items():
        is_flat = isinstance(value, Tensor) and bool(value.shape) and key != "step"
        if isinstance(value, (dict, list, Instance)):
            optimizer.obstacle = (
                f"its state {checked.tensor_name(key)[:80]!r} is in a format of the optimizer's own, such as an 8-bit "
                "one, and describes a rank's flat partition"
            )
        for name in names:
            if is_flat and f"{name}.{key}" not in description.optimizer:
                optimizer.obstacle = f"its state {key[:80]!r} does not have one value for each element of a parameter"
                return
            optimizer.state.setdefault(name, {})[key] = description.optimizer[f"{name}.{key}"] if is_flat else value
