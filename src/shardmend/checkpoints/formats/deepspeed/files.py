"""Parsing the two main kinds of file in a tag folder: model states and optimizer states.

Call the constructors under `checked.parsing`. They keep only what they need, and not the file's pickle.
"""

import re
from collections.abc import Iterable, Sized
from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import Instance, PickleLimit, entries_of
from shardmend.checkpoints.containers.scalars import read_scalar
from shardmend.checkpoints.containers.torch_file import TorchFile, is_tensor
from shardmend.checkpoints.formats.deepspeed.names import state_dict_names
from shardmend.checkpoints.formats.optimizer_kinds import uses_muon
from shardmend.checkpoints.formats.part import MAX_RANKS
from shardmend.checkpoints.formats.unsupported import MEGATRON_FIX
from shardmend.findings.errors import unsupported_layout_error
from shardmend.frameworks.deepspeed_config import is_precision_enabled, lookup, section
from shardmend.frameworks.saved_state import LIGHTNING_KEY
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import Shape, StoredArray

NVME_FIX = "Load the checkpoint with DeepSpeed, with the same config and number of ranks, and call save_16bit_model."

MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d{2,5})_model_states\.pt")
OPTIMIZER_FILE = re.compile(r"(?:bf16_|fp16_)?zero_pp_rank_(\d+)_mp_rank_(\d{2,5})_optim_states\.pt")


class Coordinates(NamedTuple):
    """The model-parallel and the data-parallel rank of a process."""

    mp_rank: int
    rank: int


def coordinates_in(name: str) -> Coordinates | None:
    """Return the ranks in the name of a state file, or None for any other name."""
    match = MODEL_FILE.fullmatch(name) or OPTIMIZER_FILE.fullmatch(name)
    return Coordinates(int(match[2]), int(match[1] or 0)) if match else None


class ModelStates:
    """The counters and sizes in one file of model states. `Model` has the rest, which is slower to parse."""

    def __init__(self, file: TorchFile, *, with_checksums: bool) -> None:
        state = checked.expect(file.value, dict, "its pickle")
        if {"args", "checkpoint_version"} <= state.keys():
            raise unsupported_layout_error(file.path, "part of a Megatron-DeepSpeed checkpoint", MEGATRON_FIX)
        if state.get("ds_autoep_layers") or state.get("autoep_layers"):
            raise unsupported_layout_error(file.path, "part of a DeepSpeed AutoEP checkpoint")
        self.experts_per_layer: list[int] = state.get("num_experts") or []
        if not isinstance(self.experts_per_layer, list):
            raise unsupported_layout_error(file.path, "part of an MoE checkpoint from before DeepSpeed 0.6")
        if sum(checked.count(count, "a number of experts") for count in self.experts_per_layer) > MAX_RANKS:
            raise PickleLimit(f"it claims more than {MAX_RANKS:,} experts")
        mics_shard_size = lookup(state, "ds_config.zero_optimization.mics_shard_size")
        if isinstance(mics_shard_size, int) and mics_shard_size > 0:
            raise unsupported_layout_error(file.path, "part of a DeepSpeed MiCS checkpoint")

        self.path, self.saved_as = file.path, file.saved_as
        self.world_size = _world_size(state["dp_world_size"])
        self.mp_world_size = _world_size(state.get("mp_world_size", 1))
        self.is_pipeline = state["module"] is None
        self.uses_zero = state.get("param_shapes") is not None
        self.step = checked.count(state["global_steps"], "its step")
        self.skipped_steps = checked.count(state.get("skipped_steps", 0), "its count of skipped steps")
        version, lightning_version = state.get("ds_version"), state.get(LIGHTNING_KEY)
        self.version = version[:40] if isinstance(version, str) else ""
        self.lightning_version = lightning_version[:20] if isinstance(lightning_version, str) else None
        self.is_bf16 = is_precision_enabled(section(state, "ds_config"), "bf16")
        self.lists_frozen = state.get("frozen_param_shapes", ()) is not None
        fragments = state.get("frozen_param_fragments") or {}
        self.frozen_fragments = {checked.tensor_name(name): file.array(value) for name, value in fragments.items()}
        """This rank's partition of each frozen parameter, by the name that `named_parameters` gives it."""
        self.checksum_ranges = file.checksum_ranges() if with_checksums else []
        self.findings = file.findings()


class Model:
    """The module and its parameter lists, which the model states of every data-parallel rank repeat.

    A weight's `state_dict` key and its `named_parameters` name may differ. `state_dict_names` picks one name for both.
    """

    def __init__(self, file: TorchFile) -> None:
        state = file.value
        entries = entries_of(state["module"] or {})
        module = {checked.tensor_name(key): file.array(value) for key, value in entries.items() if is_tensor(value)}
        saved_groups = state.get("param_shapes") or []
        if isinstance(saved_groups, dict):
            saved_groups = [saved_groups]
        _limit_repetition(file, saved_groups)
        groups = [_shapes(group) for group in saved_groups]
        frozen = _shapes(state.get("frozen_param_shapes") or {})
        shapes = {name: shape for group in [*groups, frozen] for name, shape in group.items()}
        buffers = [checked.tensor_name(name) for name in state["buffer_names"]]
        tied = state.get("shared_params") or {}
        names = state_dict_names(module, shapes, [*buffers, *map(checked.tensor_name, [*tied, *tied.values()])])

        self.module = {names[key]: array for key, array in module.items()}
        self.identities = {names[key]: (file.storage_key(entries[key]), array) for key, array in module.items()}
        """Equal for two names exactly if they are one tensor, even if that is an empty placeholder."""
        self.non_tensor_keys = [checked.tensor_name(key) for key in entries if key not in module]
        self.buffers = frozenset(names[name] for name in buffers)
        self.groups = [{names[name]: shape for name, shape in group.items()} for group in groups]
        """The trained parameters in each of ZeRO's flat tensors."""
        self.frozen = {names[name]: shape for name, shape in frozen.items()}
        self.tied = {names[alias]: names[name] for alias, name in tied.items()}
        self.config = section(state, "ds_config")
        self.saved_keys = {names[key]: key for key in module}
        """Each weight's key in the saved state dict."""
        self.saved_names = {names[name]: name for name in shapes}
        """Each parameter's name in the saved parameter lists."""


class OptimizerStates:
    """One rank's partitions of the fp32 master weights and of the moments. The lists have one item for each group."""

    def __init__(self, storage: Storage, file: TorchFile, *, with_moments: bool) -> None:
        state = file.value["optimizer_state_dict"]
        self.path, self.saved_as = file.path, file.saved_as
        self.stage = saved_stage(state)
        counts = state["partition_count"]
        counts = [_world_size(count) for count in (counts if isinstance(counts, list) else [counts])]
        if state.get("ds_zero_partition_groups"):
            raise unsupported_layout_error(file.path, "part of a DeepSpeed AutoEP checkpoint")
        flats = state["fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"]
        if self.stage == 3 and any(flat is None for flat in flats):
            raise unsupported_layout_error(file.path, "part of a DeepSpeed checkpoint with NVMe offload", NVME_FIX)
        self.masters = [file.array(flat) for flat in flats]
        if any(master.strides is not None or not master.dtype.castable for master in self.masters):
            raise ValueError("a partition of its weights is not a flat tensor of floats")
        self.world_size = max(counts)
        self.partition_counts = counts if len(counts) == len(flats) else [self.world_size] * len(flats)
        """A group of experts is partitioned over fewer ranks than the others."""

        # The wrapped optimizer's state dict. People strip it to save space, and `elastic_checkpoint` writes a list.
        inner = state.get("optimizer_state_dict" if self.stage == 3 else "base_optimizer_state") or []
        by_group = dict(enumerate(inner)) if isinstance(inner, list) else inner.get("state", {})
        param_groups = [] if isinstance(inner, list) else inner.get("param_groups", [])
        states = [by_group.get(index, {}) for index in range(len(flats))]
        paddings = state.get("param_alignment_paddings") or []
        _limit_repetition(file, states)
        _limit_repetition(file, paddings)
        self.has_state = bool(inner)
        self.moments = [_moments(file, group) if with_moments else {} for group in states]
        self.muon_groups = frozenset(index for index, group in enumerate(param_groups) if uses_muon(group))
        self.paddings = [[checked.count(size, "a padding") for size in group] for group in paddings]
        """The number of elements to skip after each parameter. The list is empty if there is no alignment."""
        self.parameter_numels = _parameter_numels(file, state.get("param_slice_mappings"))
        """In stages 1 and 2, how many elements of each parameter this rank holds."""
        self.step = _read_step(storage, file, [*states[:1], *param_groups[:1]])
        """How often the optimizer has stepped. It is NaN if damage has destroyed the count."""
        self.has_group_step = not any("step" in group for group in states)
        """Whether `step` is that of a parameter group, because the optimizer keeps none for each parameter."""
        scaler = state.get("loss_scaler")
        scaler_step = scaler.attributes.get("cur_iter") if isinstance(scaler, Instance) else None
        self.scaler_step = scaler_step if isinstance(scaler_step, int) else None
        self.checksum_ranges = file.checksum_ranges() if with_moments else []
        self.findings = file.findings()


def saved_stage(state: dict[str, Any]) -> int:
    """Return the stage in the state of a ZeRO optimizer. `BF16_Optimizer`, which is stage 1, records none."""
    stage = state.get("zero_stage", 1)
    return checked.count(stage.args[0] if isinstance(stage, Instance) else stage, "its ZeRO stage")


def _world_size(value: object) -> int:
    world_size = checked.count(value, "its number of ranks")
    if world_size > MAX_RANKS:
        raise PickleLimit(f"it claims more than {MAX_RANKS:,} ranks")
    return max(world_size, 1)


def _limit_repetition(file: TorchFile, groups: Iterable[Sized]) -> None:
    """Refuse a small pickle that expands by referring to one large group many times."""
    if sum(map(len, groups)) > file.pickle_bytes:
        raise PickleLimit("its pickle expands to more entries than it has bytes")


def _shapes(group: dict[Any, Any]) -> dict[str, Shape]:
    return {checked.tensor_name(name): checked.shape(shape, "a parameter's shape") for name, shape in group.items()}


def _parameter_numels(file: TorchFile, mappings: object) -> dict[tuple[int, str], int]:
    if not isinstance(mappings, list) or sum(map(len, mappings)) > file.pickle_bytes:
        return {}
    return {
        (index, checked.tensor_name(name)): checked.count(address.attributes.get("numel", 0), "a fragment's size")
        for index, mapping in enumerate(mappings)
        for name, address in mapping.items()
    }


def _moments(file: TorchFile, state: dict[Any, Any]) -> dict[str, StoredArray]:
    arrays = {checked.tensor_name(key): file.array(value) for key, value in state.items() if is_tensor(value)}
    return {key: array for key, array in arrays.items() if key != "step" and array.shape and array.strides is None}


def _read_step(storage: Storage, file: TorchFile, candidates: list[dict[Any, Any]]) -> float | None:
    step = next((entries["step"] for entries in candidates if "step" in entries), None)
    if is_tensor(step):
        return read_scalar(storage, file.array(step))
    return float(step) if isinstance(step, (int, float)) else None
