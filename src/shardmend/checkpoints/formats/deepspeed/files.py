"""The two kinds of file in a tag folder, reduced to what the layout needs."""

import re
from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import Instance, PickleLimit, entries_of
from shardmend.checkpoints.containers.scalars import read_scalar
from shardmend.checkpoints.containers.torch_file import TorchFile, is_tensor
from shardmend.checkpoints.formats.part import MAX_RANKS
from shardmend.checkpoints.formats.unsupported import MEGATRON_FIX
from shardmend.findings.errors import unsupported_layout_error
from shardmend.findings.finding import Finding
from shardmend.frameworks.deepspeed_config import section
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import ChecksumRange, Shape, StoredArray

NVME_FIX = "Load it with DeepSpeed, with the same config and ranks, and call save_16bit_model."

MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d{2,5})_model_states\.pt")
OPTIMIZER_FILE = re.compile(r"(?:bf16_|fp16_)?zero_pp_rank_(\d+)_mp_rank_(\d{2,5})_optim_states\.pt")
_ANY_FILE = re.compile(r"((bf16_|fp16_)?zero_pp_rank_\d+_?)?mp_rank_\d+_(model|optim)_states\.pt")


def is_state_file(name: str) -> bool:
    return bool(_ANY_FILE.fullmatch(name))


def seat_in(name: str) -> tuple[int, int] | None:
    """The slice of the model (`mp_rank`) and the data-parallel rank in a file's name."""
    match = MODEL_FILE.fullmatch(name) or OPTIMIZER_FILE.fullmatch(name)
    return (int(match[2]), int(match[1] or 0)) if match else None


class ModelStates(NamedTuple):
    path: str
    saved_as: str | None
    world_size: int
    slices: int
    """How many stages of a pipeline, or tensor-parallel ranks, there are."""
    is_pipeline: bool
    is_partitioned: bool
    """False without ZeRO."""
    experts: list[int]
    """How many each mixture-of-experts layer has."""
    step: int
    skipped_steps: int
    version: str
    bf16: bool
    lightning: str | None
    lists_frozen: bool
    fragments: dict[str, StoredArray]
    """This rank's share of each frozen parameter."""
    records: list[ChecksumRange]
    findings: list[Finding]


class Model(NamedTuple):
    """What every rank's model states repeat."""

    module: dict[str, StoredArray]
    storages: dict[str, object]
    """Equal for two names exactly if they are one tensor, even an empty stand-in."""
    other_entries: list[str]
    buffers: frozenset[str]
    groups: list[dict[str, Shape]]
    frozen: dict[str, Shape]
    shared: dict[str, str]
    config: dict[str, Any]


class OptimizerStates(NamedTuple):
    path: str
    saved_as: str | None
    stage: int
    world_size: int
    partitions: list[int]
    """How many ranks share each group. Fewer than all share a group of experts."""
    masters: list[StoredArray]
    moments: list[dict[str, StoredArray]]
    muon_groups: frozenset[int]
    """The numbers of the groups that DeepSpeed's Muon orthogonalizes."""
    paddings: list[list[int]] | None
    """The elements to skip after each parameter of each group."""
    slices: list[dict[str, int]]
    """Stages 1 and 2: how many elements of each parameter this rank holds, in each group."""
    has_state: bool
    step: float | None
    counts_by_group: bool
    """Whether `step` is that of a parameter group, because the optimizer keeps none for each parameter."""
    scaler_step: int | None
    records: list[ChecksumRange]
    findings: list[Finding]


def _world_size(value: object) -> int:
    if checked.count(value, "its number of ranks") > MAX_RANKS:
        raise PickleLimit(f"it claims more than {MAX_RANKS:,} ranks")
    return max(checked.count(value, "its number of ranks"), 1)


def read_model_states(file: TorchFile, *, with_records: bool) -> ModelStates:
    state = checked.expect(file.value, dict, "its pickle")
    config = state.get("ds_config")
    if {"args", "checkpoint_version"} <= state.keys():
        raise unsupported_layout_error(file.path, "part of a Megatron-DeepSpeed checkpoint", MEGATRON_FIX)
    if state.get("ds_autoep_layers") or state.get("autoep_layers"):
        raise unsupported_layout_error(file.path, "part of a DeepSpeed AutoEP checkpoint")
    experts = state.get("num_experts") or []
    if not isinstance(experts, list):
        raise unsupported_layout_error(file.path, "part of a mixture-of-experts checkpoint from before DeepSpeed 0.6")
    if sum(checked.count(count, "a number of experts") for count in experts) > MAX_RANKS:
        raise PickleLimit(f"it claims more than {MAX_RANKS:,} experts")
    mics = section(config, "zero_optimization").get("mics_shard_size")
    if isinstance(mics, int) and mics > 0:
        raise unsupported_layout_error(file.path, "part of a DeepSpeed MiCS checkpoint")
    lightning, version = state.get("pytorch-lightning_version"), state.get("ds_version")
    return ModelStates(
        file.path,
        file.saved_as,
        _world_size(state["dp_world_size"]),
        _world_size(state.get("mp_world_size", 1)),
        state["module"] is None,
        state.get("param_shapes") is not None,
        experts,
        checked.count(state["global_steps"], "its step"),
        checked.count(state.get("skipped_steps", 0), "its count of skipped steps"),
        version[:40] if isinstance(version, str) else "",
        any(section(config, name).get("enabled") is True for name in ("bf16", "bfloat16")),
        lightning[:20] if isinstance(lightning, str) else None,
        state.get("frozen_param_shapes", ()) is not None,
        {checked.tensor_name(n): file.array(value) for n, value in (state.get("frozen_param_fragments") or {}).items()},
        file.records() if with_records else [],
        file.findings(),
    )


def read_model(file: TorchFile) -> Model:
    state = file.value
    module = entries_of(state["module"] or {})
    tensors = {checked.tensor_name(name): value for name, value in module.items() if is_tensor(value)}
    arrays = {name: file.array(value) for name, value in tensors.items()}
    groups = state.get("param_shapes") or []
    groups = [groups] if isinstance(groups, dict) else groups
    if sum(map(len, groups)) > file.pickle_bytes:
        raise PickleLimit("its pickle repeats itself to more parameters than it has bytes")
    shared = state.get("shared_params") or {}
    return Model(
        arrays,
        {name: (file.storage_key(tensors[name]), array) for name, array in arrays.items()},
        [checked.tensor_name(name) for name in module if name not in tensors],
        frozenset(map(checked.tensor_name, state["buffer_names"])),
        [_shapes(group) for group in groups],
        _shapes(state.get("frozen_param_shapes") or {}),
        {checked.tensor_name(alias): checked.tensor_name(name) for alias, name in shared.items()},
        section(state, "ds_config"),
    )


def _shapes(group: dict[Any, Any]) -> dict[str, Shape]:
    return {checked.tensor_name(name): checked.shape(shape, "a parameter's shape") for name, shape in group.items()}


def read_optimizer_states(storage: Storage, file: TorchFile, *, with_moments: bool) -> OptimizerStates:
    state = file.value["optimizer_state_dict"]
    # BF16_Optimizer, which is stage 1, records no stage.
    stage = state.get("zero_stage", 1)
    stage = checked.count(stage.args[0] if isinstance(stage, Instance) else stage, "its ZeRO stage")
    counts = state["partition_count"]
    sizes = [_world_size(count) for count in (counts if isinstance(counts, list) else [counts])]
    if state.get("ds_zero_partition_groups"):
        raise unsupported_layout_error(file.path, "part of a DeepSpeed AutoEP checkpoint")
    flats = state["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"]
    if stage == 3 and any(flat is None for flat in flats):
        raise unsupported_layout_error(file.path, "part of a DeepSpeed checkpoint with NVMe offload", NVME_FIX)
    masters = [_flat(file, flat) for flat in flats]
    # People strip the moments to save space, and `elastic_checkpoint` writes a list.
    inner = state.get("optimizer_state_dict" if stage == 3 else "base_optimizer_state") or []
    by_group = dict(enumerate(inner)) if isinstance(inner, list) else inner.get("state", {})
    groups = [] if isinstance(inner, list) else inner.get("param_groups", [])
    states = [by_group.get(index, {}) for index in range(len(masters))]
    if sum(map(len, states)) > file.pickle_bytes:
        raise PickleLimit("its pickle repeats itself to more optimizer state than it has bytes")
    paddings = state.get("param_alignment_paddings")
    if sum(map(len, paddings or ())) > file.pickle_bytes:
        raise PickleLimit("its pickle repeats itself to more parameters than it has bytes")
    scaler = state.get("loss_scaler")
    scaler_step = scaler.attributes.get("cur_iter") if isinstance(scaler, Instance) else None
    return OptimizerStates(
        file.path,
        file.saved_as,
        stage,
        max(sizes),
        sizes if len(sizes) == len(masters) else [max(sizes)] * len(masters),
        masters,
        [_moments(file, group) if with_moments else {} for group in states],
        frozenset(index for index, group in enumerate(groups) if group.get("use_muon") is True),
        [[checked.count(size, "a padding") for size in group] for group in paddings] if paddings else None,
        _slices(state.get("param_slice_mappings"), file.pickle_bytes),
        bool(inner),
        _step(storage, file, [*states[:1], *groups[:1]]),
        not any("step" in held for held in states),
        scaler_step if isinstance(scaler_step, int) else None,
        file.records() if with_moments else [],
        file.findings(),
    )


def _slices(groups: object, pickle_bytes: int) -> list[dict[str, int]]:
    if not isinstance(groups, list) or sum(map(len, groups)) > pickle_bytes:
        return []
    return [
        {
            checked.tensor_name(name): checked.count(at.attributes.get("numel", 0), "a slice")
            for name, at in group.items()
        }
        for group in groups
    ]


def _flat(file: TorchFile, value: object) -> StoredArray:
    array = file.array(value)
    if array.strides is not None or not array.dtype.castable:
        raise ValueError("a partition of its weights is not a flat tensor of floats")
    return array


def _moments(file: TorchFile, state: dict[Any, Any]) -> dict[str, StoredArray]:
    arrays = {checked.tensor_name(key): file.array(value) for key, value in state.items() if is_tensor(value)}
    return {key: array for key, array in arrays.items() if key != "step" and array.shape and array.strides is None}


def _step(storage: Storage, file: TorchFile, holders: list[dict[Any, Any]]) -> float | None:
    """How often the optimizer has stepped. NaN if damage has taken the count."""
    step = next((holder["step"] for holder in holders if "step" in holder), None)
    if is_tensor(step):
        return read_scalar(storage, file.array(step))
    return float(step) if isinstance(step, (int, float)) else None
