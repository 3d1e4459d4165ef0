"""What a resume needs of a DeepSpeed checkpoint beside its tensors: groups, counters, loss scaler, scheduler."""

import os
from math import isnan
from typing import Any

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import Instance
from shardmend.checkpoints.containers.torch_file import TorchFile
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.files import Model
from shardmend.checkpoints.formats.deepspeed.ranks import Ranks, TagFiles
from shardmend.checkpoints.formats.deepspeed.shares import Share
from shardmend.checkpoints.formats.state_extraction import extract_state
from shardmend.checkpoints.metadata import DeepSpeedState
from shardmend.findings.finding import only_errors
from shardmend.frameworks import deepspeed_config
from shardmend.tensors.dtypes import DType
from shardmend.tensors.optimizer import OptimizerState, ParamGroup, ParamKey
from shardmend.tensors.tensor import Tensor

LAYOUT_KEYS = frozenset(
    {"module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"}
    | {"shared_params", "dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "ds_config", "ds_version"}
    | {"universal_checkpoint_info", "num_experts", "ds_autoep_layers"}
)
"""The entries of the model states that describe the files. All others are the run's."""
_WRAPPER_KEYS = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")


def add_training_state(
    metadata: MetadataBuilder, found: TagFiles, ranks: Ranks, model: Model, bare: dict[str, str], shares: list[Share]
) -> None:
    assert ranks.first
    assert ranks.model
    with checked.parsing(ranks.first.path):
        file = found.opener.open(ranks.first.path)
        others = {key: value for key, value in file.value.items() if key not in LAYOUT_KEYS}
        metadata.extras = {checked.tensor_name(key): value for key, value in extract_state(file, others).items()}
        named = [*(name for group in ranks.model.groups for name in group), *ranks.model.frozen]
        metadata.engine = DeepSpeedState(
            ranks.stage or 0,
            ranks.world_size,
            os.path.basename(found.tag.path),
            ranks.first.version,
            extract_state(file, model.config),
            {},
            {bare[name]: (name, array.dtype) for name, array in ranks.model.module.items()},
            {bare[name]: name for name in named},
            extract_state(file, file.value.get("universal_checkpoint_info")),
            lists_frozen=file.value.get("frozen_param_fragments") is not None,
            is_universal=found.is_universal,
            flat_count=len(model.groups),
        )
    offered = (states for states in ranks.optimizer_states.values() if states.has_state)
    for states in sorted(offered, key=lambda states: (isnan(states.step or 0), bool(only_errors(states.findings))))[:1]:
        with checked.parsing(states.path):
            file = found.opener.open(states.path)
            add_optimizer(metadata, file, file.value["optimizer_state_dict"], [(s.flat, list(s.names)) for s in shares])


def add_optimizer(
    metadata: MetadataBuilder, file: TorchFile, wrapper: dict[str, Any], flats: list[tuple[int, list[str]]]
) -> None:
    """`flats` are the parameters of each flat tensor, by its number. Their moments are in the description already."""
    engine = metadata.engine
    assert engine
    engine.wrapper.update(extract_state(file, {key: wrapper[key] for key in _WRAPPER_KEYS if key in wrapper}))
    inner = wrapper.get("optimizer_state_dict") or wrapper.get("base_optimizer_state") or wrapper
    if isinstance(inner, list):  # `elastic_checkpoint` saves no settings
        inner = {"state": dict(enumerate(inner)), "param_groups": [{"params": [index]} for index in range(len(inner))]}
    optimizer, by_flat = OptimizerState(file.path), dict[int, list[str]]()
    for flat, names in flats:
        if deepspeed_config.is_round_robin(engine.config, engine.stage):
            names = deepspeed_config.before_round_robin(names, engine.data_ranks)
        by_flat.setdefault(flat, []).extend(names)
    for group in inner["param_groups"]:
        members: list[ParamKey] = []
        for flat in group["params"]:
            names = by_flat.pop(checked.count(flat, "a group's number"))
            members += names
            _add_state(optimizer, metadata, names, extract_state(file, inner.get("state", {}).get(flat, {})))
        if engine.stage == 3:
            _restore_order(optimizer, members, engine)
        kept = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        optimizer.groups.append(ParamGroup(extract_state(file, kept), members))
    if by_flat:
        optimizer.obstacle = "its groups do not list all the parameters that it holds"
    metadata.optimizers.append(optimizer)


def _restore_order(optimizer: OptimizerState, members: list[ParamKey], engine: DeepSpeedState) -> None:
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


def _add_state(
    optimizer: OptimizerState, metadata: MetadataBuilder, names: list[str], state: dict[str, object]
) -> None:
    for key, value in state.items():
        is_flat = isinstance(value, Tensor) and bool(value.shape) and key != "step"
        if isinstance(value, (dict, list, Instance)):
            optimizer.obstacle = (
                f"its state {checked.tensor_name(key)[:80]!r} is in a format of the optimizer's own, such as an 8-bit "
                "one, and describes a rank's flat partition"
            )
        for name in names:
            if is_flat and f"{name}.{key}" not in metadata.optimizer_tensors:
                optimizer.obstacle = f"its state {key[:80]!r} does not have one value for each element of a parameter"
                return
            optimizer.state.setdefault(name, {})[key] = (
                metadata.optimizer_tensors[f"{name}.{key}"] if is_flat else value
            )
