"""Writing a ZeRO 1, 2 or 3 checkpoint for any number of ranks.

DeepSpeed restores the masters and moments by position and checks no name. So the flat tensors are laid out exactly
as the engine of the new job will lay out its own: in its order, with its padding and its sub-groups.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from shardmend.checkpoints.containers.inert_pickle import Ordered, Size
from shardmend.checkpoints.containers.pickling import call, instance
from shardmend.checkpoints.containers.torch_writer import Archive, Pickled, Stored, stored
from shardmend.checkpoints.formats.deepspeed import scaler
from shardmend.checkpoints.formats.deepspeed.engine import LAYOUT_KEYS
from shardmend.checkpoints.formats.deepspeed.names import has_unpaired_keys
from shardmend.checkpoints.formats.deepspeed.partitions import Group, partition_numel
from shardmend.checkpoints.formats.optimizer_kinds import uses_muon
from shardmend.checkpoints.formats.training_state import Files, TrainingState, for_pickling, torch_file
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_names
from shardmend.frameworks import deepspeed_config
from shardmend.frameworks.saved_state import LIGHTNING_KEY
from shardmend.tensors.chunks import FlatRange
from shardmend.tensors.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType
from shardmend.tensors.optimizer import as_number
from shardmend.tensors.slicing import FlatSlice
from shardmend.tensors.tensor import Tensor

_LAYOUT_VERSION = "0.20.3"
"""The release whose layout this is. DeepSpeed refuses a checkpoint that names none."""
_ALIGNMENT_BYTES = 16


class _Flat(NamedTuple):
    """One flat tensor: a parameter group in stages 1 and 2, or a sub-group in stage 3."""

    group_index: int
    layout: Group
    paddings: list[int]


def write_zero(stage: int, training: TrainingState, ranks: int) -> Files:
    """Return the files of a tag folder and its `latest`. Add any warnings to `training.findings`."""
    return _Writer(stage, training, ranks).files()


class _Writer:
    def __init__(self, stage: int, training: TrainingState, ranks: int) -> None:
        self._stage, self._training, self._ranks = stage, training, ranks
        self._engine, self._weights, self._config = training.engine, training.weights, training.config
        self._version = self._engine.version if self._engine and self._engine.version else _LAYOUT_VERSION
        self._moment_keys = training.moment_keys()
        if stage < 3 or training.kept_in_fp32 is not None:
            training.require_order(f"ZeRO-{stage}")
        if self._engine and self._engine.stage == 3 and stage < 3 and has_unpaired_keys(self._engine):
            raise self._refusal("its model's state_dict renames parameters, and no file says which key is whose")
        self._groups = self._trained_groups()
        self._flats = [flat for index, (_, names) in enumerate(self._groups) for flat in self._flats_of(index, names)]
        self._trained = {name for _, names in self._groups for name in names}
        self._is_elastic = not all(settings for settings, _ in self._groups)
        if self._is_elastic and stage == 3:
            raise self._refusal("it was saved with elastic_checkpoint, which keeps none of the optimizer's settings")
        self._scaler = scaler.for_deepspeed(training) or {}
        if not self._scaler and stage == 3:  # stages 1 and 2 keep their own scaler if the files have none
            self._scaler = scaler.static_scaler(1.0)
            message = "The run had no loss scaler, so the loss scale is fixed at 1. To resume in fp16, pass --config."
            training.findings.append(catalogue.RESUME_SETTING(message, training.path))
        if training.guessed and stage > 1:
            guesses = format_names([f"{name} as a {self._weights[name].role}" for name in training.guessed])
            message = (
                f"The checkpoint does not say which untrained tensors are buffers, so the output has {guesses}. "
                "If that is wrong, DeepSpeed will fail to load them."
            )
            finding = catalogue.UNCHECKED(message, training.path, tensors=training.guessed, severity="warning")
            training.findings.append(finding)

    def _refusal(self, reason: str) -> ShardmendError:
        return self._training.refusal(f"ZeRO-{self._stage}", reason, "DCP has no such limit: add --to dcp.")

    def _trained_groups(self) -> list[tuple[dict[str, object], list[str]]]:
        """Return each group's settings and parameters. DeepSpeed leaves out frozen ones, and then empty groups."""
        state, groups, stateless = self._training.state, [], []
        has_stepped = any(state.values())
        for group in self._training.groups:
            names = [str(name) for name in group.members if name in self._weights and self._weights[name].numel]
            is_sgd_without_momentum = "dampening" in group.settings and as_number(group.settings.get("momentum")) == 0
            if has_stepped and not is_sgd_without_momentum:
                stateless += [name for name in names if not state.get(name)]
                names = [name for name in names if state.get(name)]
            if doubles := [name for name in names if self._weights[name].dtype == FLOAT64]:
                raise self._refusal(f"ZeRO keeps its weights in float32, and {format_names(doubles)} would be rounded")
            for name in names:
                if _group_wide_state(state.get(name, {})) != _group_wide_state(state.get(names[0], {})):
                    raise self._refusal(f"ZeRO counts steps for a whole group, and {name} differs from {names[0]}")
            if names:
                groups.append((group.settings, names))
        if stateless:
            message = (
                f"The optimizer has no state for {format_names(stateless)}, so they were written as frozen. "
                "DeepSpeed will fail to load them unless the job freezes them too."
            )
            self._training.findings.append(catalogue.RESUME_SETTING(message, self._training.path, tensors=stateless))
        if not groups:
            raise self._refusal("its optimizer holds no parameter")
        return groups

    def _module_dtype(self, name: str) -> DType:
        kept_in_fp32, precision = self._training.kept_in_fp32, deepspeed_config.precision(self._config)
        if kept_in_fp32 is None and self._engine and name in self._engine.module:
            return self._engine.module[name][1]
        if precision == FLOAT32 and self._stage < 3:  # the config may simply not state a precision
            return self._weights[name].dtype
        return FLOAT32 if name in (kept_in_fp32 or ()) else precision

    def _flats_of(self, index: int, names: list[str]) -> list[_Flat]:
        if self._stage == 3:
            return [self._flat(index, sub_group, [0] * len(sub_group)) for sub_group in self._sub_groups(names)]
        if deepspeed_config.is_round_robin(self._config, self._stage):
            names = deepspeed_config.round_robin(names, self._ranks)
        is_aligned = deepspeed_config.is_aligned(self._config, self._stage)
        alignment = _ALIGNMENT_BYTES // self._module_dtype(names[0]).itemsize if is_aligned else 1
        return [self._flat(index, names, [*(-self._weights[name].numel % alignment for name in names[:-1]), 0])]

    def _flat(self, index: int, names: list[str], paddings: list[int]) -> _Flat:
        shapes = {name: self._weights[name].shape for name in names}
        return _Flat(index, Group(shapes, paddings, self._stage, self._ranks), paddings)

    def _sub_groups(self, names: list[str]) -> Iterator[list[str]]:
        """Split a group as stage 3 does: by dtype, in the order of the dtypes' names, and then by size."""
        max_numel = deepspeed_config.sub_group_size(self._config)
        by_dtype: dict[str, dict[str, int]] = defaultdict(dict)
        for name in names:
            by_dtype[self._module_dtype(name).name][name] = partition_numel(self._weights[name].numel, self._ranks)
        for _, numels in sorted(by_dtype.items()):
            sub_group: list[str] = []
            sub_group_numel = 0
            for name, numel in numels.items():
                if sub_group and sub_group_numel >= max_numel:
                    yield sub_group
                    sub_group, sub_group_numel = [], 0
                sub_group.append(name)
                sub_group_numel += numel
            yield sub_group

    def files(self) -> Files:
        """Return every file. In stage 3 all ranks have the same pickles, which are then made only once."""
        tag, files = self._tag(), Files()
        prefix = "bf16_" if deepspeed_config.precision(self._config) == BFLOAT16 else ""
        shared = Pickled(self._optimizer_states(0)) if self._stage == 3 else None
        for rank in range(self._ranks):
            stem = f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states"
            files[f"{tag}/{stem}.pt"] = [Archive(stem, shared or Pickled(self._optimizer_states(rank)), rank)]
        if self._stage < 3:
            files |= torch_file(f"{tag}/mp_rank_00_model_states.pt", self._model_states())
        else:
            shared = Pickled(self._model_states())
            for rank in range(self._ranks):
                stem = f"zero_pp_rank_{rank}_mp_rank_00_model_states"
                files[f"{tag}/{stem}.pt"] = [Archive(stem, shared, rank)]
        return files | {"latest": [tag.encode("utf-8", "surrogateescape")]}

    def _tag(self) -> str:
        """The Trainer looks for `global_step`, Accelerate for `pytorch_model`, and Lightning for `checkpoint`."""
        if self._engine and self._engine.tag not in ("", ".", "..", "latest"):
            return self._engine.tag
        if self._training.loop == "accelerate":
            return "pytorch_model"
        return "checkpoint" if LIGHTNING_KEY in self._training.extras else f"global_step{self._training.step}"

    def _parameter_name(self, name: str) -> str:
        saved_name = self._engine.parameter_names.get(name) if self._engine else None
        return saved_name or self._module_key(name)

    def _module_key(self, name: str) -> str:
        return self._engine.module[name][0] if self._engine and name in self._engine.module else name

    def _module_entry(self, name: str, tensor: Tensor) -> Stored:
        dtype = self._module_dtype(name) if name in self._trained else tensor.dtype
        is_placeholder = self._stage == 3 and tensor.role == "parameter"
        return Stored(dtype, (0,), slices=lambda _: ()) if is_placeholder else stored(tensor, dtype)

    def _model_states(self) -> dict[str, object]:
        training, engine, weights = self._training, self._engine, self._weights
        entries = {name: self._module_entry(name, tensor) for name, tensor in weights.items() if tensor.tied_to is None}
        names = list(weights)
        if engine and not engine.parallelism and not engine.is_universal:
            # Leave out a parameter that the run's state dict had no key for.
            names = [name for name in names if name in engine.module or name not in self._trained]
        frozen_shapes, frozen_fragments = Ordered(), Ordered()
        for name, entry in entries.items():
            tensor = weights[name]
            if tensor.role == "parameter" and name not in self._trained:
                frozen_shapes[self._parameter_name(name)] = Size(tensor.shape)
                fragment = self._stage3_partition([tensor], tensor.dtype) if self._stage == 3 else entry
                frozen_fragments[self._parameter_name(name)] = fragment
        lists_frozen = self._stage > 1 and not (training.omits_frozen and (self._stage == 2 or not frozen_shapes))
        # A source of stage 0 or 1 may lack frozen parameters. DeepSpeed demands them all if fragments are listed.
        may_omit_frozen = not frozen_shapes and engine is not None and not engine.lists_frozen
        states = {
            "module": Ordered((self._module_key(name), entries[weights[name].tied_to or name]) for name in names),
            "buffer_names": [self._module_key(name) for name, tensor in weights.items() if tensor.role == "buffer"],
            "optimizer": None,
            "param_shapes": [
                Ordered((self._parameter_name(name), Size(shape)) for name, shape in flat.layout.shapes.items())
                for flat in self._flats
            ],
            "frozen_param_shapes": frozen_shapes if lists_frozen else None,
            "frozen_param_fragments": frozen_fragments if lists_frozen and not may_omit_frozen else None,
            "shared_params": {
                self._module_key(name): self._parameter_name(tensor.tied_to)
                for name, tensor in weights.items()
                if tensor.tied_to and tensor.role == "parameter"
            },
            "lr_scheduler": None,
            "skipped_steps": 0,
            "global_steps": training.step,
            **{key: value for key, value in training.extras.items() if key not in LAYOUT_KEYS},
            "dp_world_size": self._ranks,
            "mp_world_size": 1,
            "checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 1},
            "ds_config": self._config,
            "ds_version": self._version,
        }
        if engine and engine.universal_info and not engine.parallelism:
            states["universal_checkpoint_info"] = engine.universal_info
        return states

    def _stage3_partition(self, tensors: list[Tensor], dtype: DType) -> Stored:
        numel = sum(partition_numel(tensor.numel, self._ranks) for tensor in tensors)
        return Stored(dtype, (numel,), partial(_stage3_slices, tensors, self._ranks))

    def _state_dtype(self, tensors: list[Tensor]) -> DType:
        """Return float32, unless a ZeRO run kept these masters or moments in a smaller dtype and will again."""
        dtypes, engine = {tensor.dtype for tensor in tensors}, self._engine
        is_unchanged = engine is not None and engine.stage > 0 and not self._training.has_user_config
        return dtypes.pop() if is_unchanged and len(dtypes) == 1 else FLOAT32

    def _partition(self, layout: Group, tensors: list[Tensor], rank: int, *, is_padded: bool) -> Stored:
        dtype = self._state_dtype(tensors)
        if self._stage == 3:
            return self._stage3_partition(tensors, dtype)
        numel = layout.part_numel if is_padded else layout.part_numel - _end_padding(layout, rank)
        return Stored(dtype, (numel,), lambda _: _stage2_slices(layout, tensors, rank, numel))

    def _moments(self, names: Iterable[str], key: str) -> list[Tensor]:
        values = (self._training.state[name][key] for name in names)
        return [value for value in values if isinstance(value, Tensor)]

    def _flat_state(self, flat: _Flat, rank: int) -> dict[str, object]:
        layout, (settings, _) = flat.layout, self._groups[flat.group_index]
        state = for_pickling(self._training.state.get(next(iter(layout.shapes)), {}))
        for key in state.keys() & self._moment_keys:
            if uses_muon(settings) and deepspeed_config.keeps_whole_momentum(self._config, self._stage):
                state[key] = self._whole_momentum(layout.unsplit_layouts[rank], key)
            else:
                moments = self._moments(layout.shapes, key)
                state[key] = self._partition(layout, moments, rank, is_padded=not self._is_elastic)
        return state

    def _whole_momentum(self, matrices: Group, key: str) -> Stored:
        tensors = self._moments(matrices.shapes, key)
        slices = [FlatSlice(tensor, FlatRange(0, tensor.numel)) for tensor in tensors]
        return Stored(self._state_dtype(tensors), (matrices.end,), lambda _: slices)

    def _optimizer_states(self, rank: int) -> dict[str, object]:
        is_padded = deepspeed_config.uses_bf16_optimizer(self._config, self._stage)
        masters = []
        for flat in self._flats:
            weights = [self._weights[name] for name in flat.layout.shapes]
            masters.append(self._partition(flat.layout, weights, rank, is_padded=is_padded))
        states = [self._flat_state(flat, rank) for flat in self._flats]
        groups = []
        for group_index, (settings, _) in enumerate(self._groups):
            flat_indices = [index for index, flat in enumerate(self._flats) if flat.group_index == group_index]
            groups.append(for_pickling(settings) | {"params": flat_indices})
        inner = {"state": {index: state for index, state in enumerate(states) if state}, "param_groups": groups}
        entries = self._scaler | {"zero_stage": call("deepspeed.runtime.zero.config.ZeroStageEnum", self._stage)}
        if self._stage == 3:
            entries |= {"partition_count": self._ranks, "optimizer_state_dict": inner, "fp32_flat_groups": masters}
        else:
            entries["base_optimizer_state"] = states if self._is_elastic else inner
            entries["single_partition_of_fp32_groups"] = masters
            entries["group_paddings"] = [_end_padding(flat.layout, rank) for flat in self._flats]
            entries["partition_count"] = [self._ranks] * len(self._flats)
            if deepspeed_config.is_aligned(self._config, self._stage):
                entries["param_alignment_paddings"] = [flat.paddings for flat in self._flats]
            if self._engine and "clip_grad" in self._engine.scaler_and_clipping:
                entries["clip_grad"] = self._engine.scaler_and_clipping["clip_grad"]
            entries["ds_version"] = self._version
            entries["param_slice_mappings"] = [self._fragment_addresses(flat.layout, rank) for flat in self._flats]
            if self._is_elastic:
                entries["base_optimizer_state_step"] = states[0].get("step", 0)
        return {"optimizer_state_dict": entries, "ds_config": self._config, "ds_version": self._version}

    def _fragment_addresses(self, layout: Group, rank: int) -> Ordered:
        addresses = Ordered()
        for name, elements, start in _fragments(layout, rank):
            fields = {"numel": elements.numel, "start": start}
            addresses[self._parameter_name(name)] = instance("deepspeed.utils.tensor_fragment.fragment_address", fields)
        return addresses


def _group_wide_state(state: dict[str, object]) -> dict[str, object]:
    """Return what all the parameters of a group must have in common: the keys, and each single value."""
    return {key: None if isinstance(value, Tensor) else value for key, value in state.items()}


def _stage3_slices(tensors: list[Tensor], ranks: int, rank: int) -> Iterator[FlatSlice]:
    """Yield a rank's partition of each tensor, and then its padding, which is a slice without a tensor."""
    for tensor in tensors:
        numel = tensor.numel
        part_numel = partition_numel(numel, ranks)
        elements = FlatRange(min(rank * part_numel, numel), min((rank + 1) * part_numel, numel))
        yield FlatSlice(tensor, elements)
        yield FlatSlice(None, FlatRange(elements.numel, part_numel))


def _end_padding(layout: Group, rank: int) -> int:
    return min(max((rank + 1) * layout.part_numel - layout.end, 0), layout.part_numel)


def _fragments(layout: Group, rank: int) -> Iterator[tuple[str, FlatRange, int]]:
    """Yield each parameter in a partition of stage 1 or 2, the elements that lie there, and their offset in it."""
    for name, start in layout.starts.items():
        elements = layout.overlap(name, rank)
        if elements.numel > 0:
            yield name, elements, start + elements.start - rank * layout.part_numel


def _stage2_slices(layout: Group, tensors: list[Tensor], rank: int, numel: int) -> Iterator[FlatSlice]:
    by_name, position = dict(zip(layout.shapes, tensors, strict=True)), 0
    for name, elements, start in _fragments(layout, rank):
        yield FlatSlice(None, FlatRange(position, start))
        yield FlatSlice(by_name[name], elements)
        position = start + elements.numel
    yield FlatSlice(None, FlatRange(position, numel))
