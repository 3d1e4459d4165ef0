"""Reading what a resume needs beside the tensors: parameter groups, counters, the loss scaler and the scheduler."""

import os
from collections import defaultdict
from collections.abc import Iterable
from math import isnan
from typing import Any

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import Instance
from shardmend.checkpoints.containers.torch_file import TorchFile
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.files import Model
from shardmend.checkpoints.formats.deepspeed.ranks import Ranks, TagFiles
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
"""The entries of the model states that describe the files. All other entries are training state."""
_WRAPPER_KEYS = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")

FlatNames = Iterable[tuple[int, Iterable[str]]]
"""The index of each flat tensor, with its parameters. An index is repeated if ranks hold different experts."""


def add_training_state(
    metadata: MetadataBuilder, files: TagFiles, ranks: Ranks, model: Model, flats: FlatNames
) -> None:
    """Add the engine's state from the first model states, and the optimizer's from the least damaged rank's file."""
    assert ranks.first
    with checked.parsing(ranks.first.path):
        file = files.opener.open(ranks.first.path)
        extras = {key: value for key, value in file.value.items() if key not in LAYOUT_KEYS}
        metadata.extras = {checked.tensor_name(key): value for key, value in extract_state(file, extras).items()}
        metadata.engine = DeepSpeedState(
            stage=ranks.stage or 0,
            data_ranks=ranks.world_size,
            tag=os.path.basename(files.tag.path),
            version=ranks.first.version,
            config=extract_state(file, model.config),
            scaler_and_clipping={},
            module={name: (model.saved_keys[name], array.dtype) for name, array in model.module.items()},
            parameter_names=model.saved_names,
            universal_info=extract_state(file, file.value.get("universal_checkpoint_info")),
            lists_frozen=file.value.get("frozen_param_fragments") is not None,
            is_universal=files.is_universal,
            flat_count=len(model.groups),
        )
    if candidates := [states for states in ranks.optimizer_states.values() if states.has_state]:
        best = min(candidates, key=lambda states: (isnan(states.step or 0), bool(only_errors(states.findings))))
        with checked.parsing(best.path):
            file = files.opener.open(best.path)
            add_optimizer(metadata, file, file.value["optimizer_state_dict"], flats)


def add_optimizer(metadata: MetadataBuilder, file: TorchFile, wrapper: dict[str, Any], flats: FlatNames) -> None:
    """Add the optimizer inside ZeRO's `wrapper`, by parameter name. `metadata` must have its moments already."""
    engine = metadata.engine
    assert engine
    engine.scaler_and_clipping.update(
        extract_state(file, {key: wrapper[key] for key in _WRAPPER_KEYS if key in wrapper})
    )
    inner = wrapper.get("optimizer_state_dict") or wrapper.get("base_optimizer_state") or wrapper  # such as Adam's
    if isinstance(inner, list):  # `elastic_checkpoint` saves no settings
        inner = {"state": dict(enumerate(inner)), "param_groups": [{"params": [index]} for index in range(len(inner))]}
    names_by_flat: dict[int, list[str]] = {}
    for flat, names in flats:
        if deepspeed_config.is_round_robin(engine.config, engine.stage):
            names = deepspeed_config.before_round_robin(list(names), engine.data_ranks)
        names_by_flat.setdefault(flat, []).extend(names)
    optimizer = OptimizerState(file.path)
    for group in inner["param_groups"]:
        members: list[ParamKey] = []
        for flat in group["params"]:
            names = names_by_flat.pop(checked.count(flat, "a group's index"))
            members += names
            _add_state(optimizer, metadata, names, extract_state(file, inner.get("state", {}).get(flat, {})))
        if engine.stage == 3:
            _restore_order(optimizer, members, engine)
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        optimizer.groups.append(ParamGroup(extract_state(file, settings), members))
    if names_by_flat:
        optimizer.unusable_reason = "its groups do not list all the parameters that it holds"
    metadata.optimizers.append(optimizer)


def _restore_order(optimizer: OptimizerState, members: list[ParamKey], engine: DeepSpeedState) -> None:
    """Undo stage 3's sorting of a group by dtype, if the parameters of each dtype are in the model's order."""
    positions = {name: position for position, name in enumerate(engine.module)}
    by_dtype: dict[DType, list[int]] = defaultdict(list)
    for name in map(str, members):
        if name in positions:
            _, dtype = engine.module[name]
            by_dtype[dtype].append(positions[name])
    if len(by_dtype) < 2:
        return
    if all(name in positions for name in members) and all(each == sorted(each) for each in by_dtype.values()):
        members.sort(key=lambda name: positions[str(name)])
    else:
        optimizer.has_order = False


def _add_state(
    optimizer: OptimizerState, metadata: MetadataBuilder, names: list[str], state: dict[str, object]
) -> None:
    """Give each parameter of a flat tensor its own part of the moments, and the single values that all share."""
    for key, value in state.items():
        is_moment = isinstance(value, Tensor) and bool(value.shape) and key != "step"
        if isinstance(value, (dict, list, Instance)):
            optimizer.unusable_reason = (
                f"its state {checked.tensor_name(key)[:80]!r} is in a format of the optimizer's own, such as an 8-bit "
                "one, and describes a rank's flat partition"
            )
        for name in names:
            moment = metadata.optimizer_tensors.get(f"{name}.{key}")
            if is_moment and moment is None:
                optimizer.unusable_reason = (
                    f"its state {key[:80]!r} does not have one value for each element of a parameter"
                )
                return
            optimizer.state.setdefault(name, {})[key] = moment if is_moment else value
