"""Writing ZeRO 1, 2 or 3 for any number of ranks.

DeepSpeed restores the masters and moments by position and checks no name. So the flat tensors are laid out exactly
as the engine of the new job will lay out its own: in its order, with its padding and its sub-groups.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

from shardmend.checkpoints.containers.inert_pickle import Ordered, Size
from shardmend.checkpoints.containers.pickling import call, instance
from shardmend.checkpoints.containers.torch_writer import Archive, Pickled, Stored, stored
from shardmend.checkpoints.formats.deepspeed import scaler
from shardmend.checkpoints.formats.deepspeed.engine import LAYOUT_KEYS
from shardmend.checkpoints.formats.deepspeed.names import has_unpaired_keys
from shardmend.checkpoints.formats.deepspeed.partitions import Group, partition_numel
from shardmend.checkpoints.formats.training_state import Files, TrainingState, as_saved, torch_file
from shardmend.findings import catalogue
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
    """A group of stages 1 and 2, or a sub-group of stage 3."""

    group: int
    layout: Group
    paddings: list[int]


def write_zero(stage: int, training_state: TrainingState, ranks: int) -> Files:
    return _Writer(stage, training_state, ranks).files()


class _Writer:
    def __init__(self, stage: int, training_state: TrainingState, ranks: int) -> None:
        self._stage, self._snapshot, self._ranks, self._engine = stage, training_state, ranks, training_state.engine
        self._weights, self._config = training_state.weights, training_state.config
        self._version = self._engine.version if self._engine and self._engine.version else _LAYOUT_VERSION
        self._moment_keys = training_state.moment_keys()
        if stage < 3 or training_state.kept_in_fp32 is not None:
            training_state.require_order(f"ZeRO-{stage}")
        if self._engine and self._engine.stage == 3 and stage < 3 and has_unpaired_keys(self._engine):
            raise self._refusal("its model's state_dict renames parameters, and no file says which key is whose")
        self._groups = self._trained_groups()
        self._flats = [flat for index, (_, names) in enumerate(self._groups) for flat in self._flats_of(index, names)]
        self._trained = {name for _, names in self._groups for name in names}
        self._is_elastic = not all(kept for kept, _ in self._groups)
        if self._is_elastic and stage == 3:
            raise self._refusal("it was saved with elastic_checkpoint, which keeps none of the optimizer's settings")
        self._scaler = self._scaler_entries()
        if training_state.guessed and stage > 1:
            kinds = [f"{name} as a {self._weights[name].role}" for name in training_state.guessed]
            message = (
                f"Nothing says which untrained tensors are buffers. It takes {format_names(kinds)}. If that is wrong, "
                "DeepSpeed fails to load them."
            )
            training_state.findings.append(
                catalogue.UNCHECKED(message, training_state.path, tensors=training_state.guessed, severity="warning")
            )

    def _refusal(self, reason: str) -> Exception:
        return self._snapshot.refusal(f"ZeRO-{self._stage}", reason, "DCP has no such limit: add --to dcp.")

    def _trained_groups(self) -> list[tuple[dict[str, object], list[str]]]:
        """DeepSpeed leaves out frozen parameters, and then empty groups."""
        state, groups, idle = self._snapshot.state, [], []
        has_stepped = any(state.values())
        for kept, members in self._snapshot.groups:
            # SGD keeps no state for a group without momentum.
            has_state = has_stepped and not ("dampening" in kept and as_number(kept.get("momentum")) == 0)
            names = [str(name) for name in members if name in self._weights and self._weights[name].numel]
            idle += [name for name in names if has_state and not state.get(name)]
            names = [name for name in names if state.get(name) or not has_state]
            if wide := [name for name in names if self._weights[name].dtype == FLOAT64]:
                raise self._refusal(f"ZeRO keeps its weights in float32, and {format_names(wide)} would be rounded")
            marks = {name: _shared_state(state.get(name, {})) for name in names}
            if odd := [name for name in names if marks[name] != marks[names[0]]]:
                raise self._refusal(f"ZeRO counts steps for a whole group, and {odd[0]} differs from {names[0]}")
            if names:
                groups.append((kept, names))
        if idle:
            message = (
                f"The optimizer has no state for {format_names(idle)}, which are written as frozen. DeepSpeed "
                "fails to load "
                "them if they are not."
            )
            self._snapshot.findings.append(catalogue.RESUME_SETTING(message, self._snapshot.path, tensors=idle))
        if not groups:
            raise self._refusal("its optimizer holds no parameter")
        return groups

    def _working_dtype(self, name: str) -> DType:
        """Return the type that a trained parameter has in the module."""
        kept_in_fp32, precision = self._snapshot.kept_in_fp32, deepspeed_config.precision(self._config)
        if kept_in_fp32 is None and self._engine and name in self._engine.module:
            return self._engine.module[name][1]
        if precision == FLOAT32 and self._stage < 3:  # the config may only be silent
            return self._weights[name].dtype
        return FLOAT32 if name in (kept_in_fp32 or ()) else precision

    def _flats_of(self, index: int, names: list[str]) -> Iterator[_Flat]:
        if self._stage == 3:  # a sub-group has one type, and DeepSpeed sorts the types by name
            by_dtype: dict[str, list[str]] = {}
            for name in names:
                by_dtype.setdefault(self._working_dtype(name).name, []).append(name)
            for _, alike in sorted(by_dtype.items()):
                for sub_group in self._sub_groups(alike):
                    yield self._flat(index, sub_group, [0] * len(sub_group))
            return
        if deepspeed_config.is_round_robin(self._config, self._stage):
            names = deepspeed_config.round_robin(names, self._ranks)
        is_aligned = deepspeed_config.is_aligned(self._config, self._stage)
        unit = _ALIGNMENT_BYTES // self._working_dtype(names[0]).itemsize if is_aligned else 1
        yield self._flat(index, names, [*(-self._weights[name].numel % unit for name in names[:-1]), 0])

    def _flat(self, index: int, names: list[str], paddings: list[int]) -> _Flat:
        shapes = {name: self._weights[name].shape for name in names}
        return _Flat(index, Group(shapes, paddings, self._stage, self._ranks), paddings)

    def _sub_groups(self, names: list[str]) -> list[list[str]]:
        limit, shares = (
            deepspeed_config.sub_group_size(self._config),
            [partition_numel(self._weights[n].numel, self._ranks) for n in names],
        )
        if sum(shares) <= limit:
            return [names]
        sub_groups: list[list[str]] = [[]]
        filled = 0
        for name, share in zip(names, shares, strict=True):
            if filled >= limit and sub_groups[-1]:
                sub_groups.append([])
                filled = 0
            sub_groups[-1].append(name)
            filled += share
        return sub_groups

    def _scaler_entries(self) -> dict[str, object]:
        """Stages 1 and 2 keep their own scaler if the files have none. Stage 3 has to be given one."""
        entries = scaler.for_deepspeed(self._snapshot)
        if entries or self._stage < 3:
            return entries or {}
        message = "The run had no loss scaler, and ZeRO-3 takes its own from the files. For fp16, name the config."
        self._snapshot.findings.append(catalogue.RESUME_SETTING(message, self._snapshot.path))
        return scaler.fixed_at(1.0)

    def files(self) -> Files:
        tag, files = self._tag(), Files()
        prefix = "bf16_" * (deepspeed_config.precision(self._config) == BFLOAT16)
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
        if self._snapshot.loop == "accelerate":
            return "pytorch_model"
        return "checkpoint" if LIGHTNING_KEY in self._snapshot.extras else f"global_step{self._snapshot.step}"

    def _parameter_name(self, name: str) -> str:
        spelled = self._engine.parameter_names.get(name) if self._engine else None
        return spelled or self._module_name(name)

    def _module_name(self, name: str) -> str:
        return self._engine.module[name][0] if self._engine and name in self._engine.module else name

    def _state_dict_names(self) -> list[str]:
        """Return the weights of `module`, which leave out a parameter that the run's state dict had no key for."""
        if self._engine and not self._engine.parallelism and not self._engine.is_universal:
            return [name for name in self._weights if name in self._engine.module or name not in self._trained]
        return list(self._weights)

    def _in_module(self, name: str, tensor: Tensor) -> Stored:
        dtype = self._working_dtype(name) if name in self._trained else tensor.dtype
        is_stand_in = self._stage == 3 and tensor.role == "parameter"
        return Stored(dtype, (0,), lambda _: ()) if is_stand_in else stored(tensor, dtype)

    def _model_states(self) -> dict[str, object]:
        training_state, own = self._snapshot, {name: t for name, t in self._weights.items() if t.tied_to is None}
        entries = {name: self._in_module(name, tensor) for name, tensor in own.items()}
        frozen = {name: t for name, t in own.items() if t.role == "parameter" and name not in self._trained}
        shapes = Ordered((self._parameter_name(name), Size(tensor.shape)) for name, tensor in frozen.items())
        fragments = Ordered(
            (self._parameter_name(name), self._dealt([tensor], tensor.dtype) if self._stage == 3 else entries[name])
            for name, tensor in frozen.items()
        )
        lists_frozen = self._stage > 1 and not (training_state.omits_frozen and (self._stage == 2 or not frozen))
        # Stages 0 and 1 may have left frozen parameters out unnoticed. Given any list, DeepSpeed would demand them.
        may_omit_frozen = not frozen and self._engine is not None and not self._engine.lists_frozen
        counters = {"lr_scheduler": None, "skipped_steps": 0, "global_steps": training_state.step}
        info = self._engine.universal_info if self._engine and not self._engine.parallelism else None
        return {
            "module": Ordered(
                (self._module_name(name), entries[self._weights[name].tied_to or name])
                for name in self._state_dict_names()
            ),
            "buffer_names": [self._module_name(name) for name, t in self._weights.items() if t.role == "buffer"],
            "optimizer": None,
            "param_shapes": [
                Ordered((self._parameter_name(name), Size(shape)) for name, shape in flat.layout.shapes.items())
                for flat in self._flats
            ],
            "frozen_param_shapes": shapes if lists_frozen else None,
            "frozen_param_fragments": fragments if lists_frozen and not may_omit_frozen else None,
            "shared_params": {
                self._module_name(name): self._parameter_name(tensor.tied_to)
                for name, tensor in self._weights.items()
                if tensor.tied_to and tensor.role == "parameter"
            },
            **counters,
            **{key: value for key, value in training_state.extras.items() if key not in LAYOUT_KEYS},
            "dp_world_size": self._ranks,
            "mp_world_size": 1,
            "checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 1},
            "ds_config": self._config,
            "ds_version": self._version,
            **({"universal_checkpoint_info": info} if info else {}),
        }

    def _dealt(self, tensors: list[Tensor], dtype: DType) -> Stored:
        numel = sum(partition_numel(tensor.numel, self._ranks) for tensor in tensors)
        return Stored(dtype, (numel,), partial(_dealt_cuts, tensors, self._ranks))

    def _state_dtype(self, tensors: list[Tensor]) -> DType:
        """Return float32, unless a ZeRO run kept these masters or moments in a smaller type and will again."""
        dtypes, engine = {tensor.dtype for tensor in tensors}, self._engine
        is_as_before = engine is not None and engine.stage > 0 and not self._snapshot.is_config_named
        return dtypes.pop() if is_as_before and len(dtypes) == 1 else FLOAT32

    def _partition(self, flat: _Flat, tensors: list[Tensor], rank: int, *, is_padded: bool) -> Stored:
        dtype = self._state_dtype(tensors)
        if self._stage == 3:
            return self._dealt(tensors, dtype)
        start = rank * flat.layout.part_numel
        numel = flat.layout.part_numel if is_padded else max(min(flat.layout.part_numel, flat.layout.end - start), 0)
        return Stored(dtype, (numel,), lambda _: _joined_cuts(flat.layout, tensors, FlatRange(start, start + numel)))

    def _moments(self, names: Iterable[str], key: str) -> list[Tensor]:
        return [held for name in names if isinstance(held := self._snapshot.state[name][key], Tensor)]

    def _state_of(self, flat: _Flat, rank: int) -> dict[str, object]:
        names = list(flat.layout.shapes)
        state = as_saved(self._snapshot.state.get(names[0], {}))
        is_muon = self._groups[flat.group][0].get("use_muon") is True
        for key in [key for key in state if key in self._moment_keys]:
            if is_muon and deepspeed_config.keeps_whole_momentum(self._config, self._stage):
                state[key] = self._whole_momentum(flat.layout.whole_parameters[rank], key)
            else:
                state[key] = self._partition(flat, self._moments(names, key), rank, is_padded=not self._is_elastic)
        return state

    def _whole_momentum(self, matrices: Group, key: str) -> Stored:
        tensors = self._moments(matrices.shapes, key)
        cuts = [FlatSlice(tensor, FlatRange(0, tensor.numel)) for tensor in tensors]
        return Stored(self._state_dtype(tensors), (matrices.end,), lambda _: cuts)

    def _optimizer_states(self, rank: int) -> dict[str, object]:
        is_padded = deepspeed_config.uses_bf16_optimizer(self._config, self._stage)
        masters = [
            self._partition(flat, [self._weights[name] for name in flat.layout.shapes], rank, is_padded=is_padded)
            for flat in self._flats
        ]
        states = [self._state_of(flat, rank) for flat in self._flats]
        groups = [
            as_saved(kept) | {"params": [number for number, flat in enumerate(self._flats) if flat.group == index]}
            for index, (kept, _) in enumerate(self._groups)
        ]
        inner = {"state": {number: state for number, state in enumerate(states) if state}, "param_groups": groups}
        entries = self._scaler | {"zero_stage": call("deepspeed.runtime.zero.config.ZeroStageEnum", self._stage)}
        if self._stage == 3:
            entries |= {"partition_count": self._ranks, "optimizer_state_dict": inner, "fp32_flat_groups": masters}
        else:
            entries |= {
                "base_optimizer_state": states if self._is_elastic else inner,
                "single_partition_of_fp32_groups": masters,
            }
            entries |= self._placement(rank)
            entries |= {"base_optimizer_state_step": states[0].get("step", 0)} if self._is_elastic else {}
        return {"optimizer_state_dict": entries, "ds_config": self._config, "ds_version": self._version}

    def _placement(self, rank: int) -> dict[str, object]:
        """What stages 1 and 2 record beside their partitions."""
        mappings, paddings = [], []
        for layout in (flat.layout for flat in self._flats):
            part = FlatRange(rank * layout.part_numel, (rank + 1) * layout.part_numel)
            paddings.append(min(max(part.stop - layout.end, 0), layout.part_numel))
            mappings.append(
                Ordered(
                    (self._parameter_name(name), _address(run.start - part.start, run.numel))
                    for name, run in _overlaps(layout, part)
                )
            )
        entries: dict[str, object] = {"group_paddings": paddings, "partition_count": [self._ranks] * len(self._flats)}
        if deepspeed_config.is_aligned(self._config, self._stage):
            entries["param_alignment_paddings"] = [flat.paddings for flat in self._flats]
        if self._engine and "clip_grad" in self._engine.wrapper:
            entries["clip_grad"] = self._engine.wrapper["clip_grad"]
        return entries | {"ds_version": self._version, "param_slice_mappings": mappings}


def _address(start: int, numel: int) -> object:
    return instance("deepspeed.utils.tensor_fragment.fragment_address", {"numel": numel, "start": start})


def _shared_state(state: dict[str, object]) -> dict[str, object]:
    """Return what all the parameters of a group must have in common: the keys, and each single value."""
    return {key: None if isinstance(value, Tensor) else value for key, value in state.items()}


def _dealt_cuts(tensors: list[Tensor], ranks: int, rank: int) -> Iterator[FlatSlice]:
    for tensor in tensors:
        numel = tensor.numel
        share = partition_numel(numel, ranks)
        run = FlatRange(min(rank * share, numel), min((rank + 1) * share, numel))
        yield FlatSlice(tensor, run)
        yield FlatSlice(None, FlatRange(run.numel, share))


def _overlaps(layout: Group, part: FlatRange) -> Iterator[tuple[str, FlatRange]]:
    for name, start in layout.starts.items():
        run = FlatRange(max(start, part.start), min(start + prod(layout.shapes[name]), part.stop))
        if run.numel > 0:
            yield name, run


def _joined_cuts(layout: Group, tensors: list[Tensor], part: FlatRange) -> Iterator[FlatSlice]:
    by_name, at = dict(zip(layout.shapes, tensors, strict=True)), part.start
    for name, run in _overlaps(layout, part):
        yield FlatSlice(None, FlatRange(at, run.start))
        yield FlatSlice(by_name[name], FlatRange(run.start - layout.starts[name], run.stop - layout.starts[name]))
        at = run.stop
    yield FlatSlice(None, FlatRange(at, part.stop))
