"""Which file is which rank's, and whether they all come from one step of one run.

No key in a file says so. The evidence is the zip's inner folder, which keeps the name that the file was saved
under; the number of ranks that it was cut for; and the optimizer's count of steps.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchFile, TorchOpener
from shardmend.checkpoints.formats.deepspeed import files
from shardmend.checkpoints.formats.deepspeed.files import (
    MODEL_FILE,
    OPTIMIZER_FILE,
    Model,
    ModelStates,
    OptimizerStates,
    seat_in,
)
from shardmend.checkpoints.formats.part import MAX_RANKS, Folder, ReadOptions
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.finding import Finding, Rule
from shardmend.findings.formatting import format_names

States = TypeVar("States", ModelStates, OptimizerStates)


@dataclass
class Ranks:
    """The files that belong to the checkpoint, by the rank that wrote them."""

    stage: int | None = None
    world_size: int = 1
    has_partitions: bool = True
    """Whether each rank has a file of optimizer states."""
    index: int = 0
    """Which slice of the model they hold."""
    model: Model | None = None
    model_states: dict[int, ModelStates] = field(default_factory=dict)
    optimizer_states: dict[int, OptimizerStates] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    """Every file that there should be, with its rank."""
    restored: dict[str, bytes | str | None] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def first(self) -> ModelStates | None:
        return self.model_states[min(self.model_states)] if self.model_states else None

    def reject(self, table: dict[int, States], rank: int, message: str, rule: Rule = catalogue.MIXED_STEPS) -> None:
        self.findings.append(rule(message, table.pop(rank).path))


def version_of(states: ModelStates) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", states.version)[:3]))


class TagFiles:
    """Every state file of a tag folder, read once."""

    def __init__(self, tag: Folder, request: ReadOptions) -> None:
        self.tag, self.opener = tag, TorchOpener(tag.storage)
        self.is_universal = "zero" in tag.folders()
        self.faults: dict[str, Finding] = {}
        self.models = self._read_all(
            MODEL_FILE, lambda file: files.read_model_states(file, with_records=request.optimizer)
        )
        self.optimizers = self._read_all(
            OPTIMIZER_FILE, lambda file: files.read_optimizer_states(tag.storage, file, with_moments=request.optimizer)
        )
        self.first = next(iter(self.models.values()), None)
        self.names: dict[int, list[str]] = defaultdict(list)
        """By the slice of the model."""
        for name in tag.files():
            if seat := seat_in(name):
                self.names[seat[0]].append(name)
        self.slices = self.first.slices if self.first else max(self.names, default=0) + 1

    def _read_all(self, pattern: re.Pattern[str], read: Callable[[TorchFile], States]) -> dict[str, States]:
        results = {}
        for name in sorted(filter(pattern.fullmatch, self.tag.files()), key=lambda name: seat_in(name) or ()):
            try:
                with checked.parsing(self.tag.path_of(name)):
                    results[name] = read(self.opener.open(self.tag.path_of(name)))
            except DamagedFileError as fault:
                self.faults[name] = fault.finding
        return results


def gather(found: TagFiles, index: int) -> Ranks:
    """The files of one slice of the model, which is all of it without pipeline or tensor parallelism."""
    tag, present = found.tag, found.names[index]
    ranks = _extent(found, present)
    ranks.index = index
    model_names, optimizer_names = _expected_names(found, ranks)
    ranks.files = {tag.path_of(n): rank for names in (model_names, optimizer_names) for rank, n in enumerate(names)}
    for name in [*model_names, *optimizer_names]:
        if name not in found.models and name not in found.optimizers:
            missing = catalogue.MISSING("The file is missing.", tag.path_of(name))
            ranks.findings.append(found.faults.get(name, missing))
    beyond = [name for other, names in found.names.items() if other >= found.slices and not index for name in names]
    if leftovers := sorted({*present, *beyond} - {*model_names, *optimizer_names}):
        message = f"This is a checkpoint of {ranks.world_size} ranks, and {format_names(leftovers)} is no part of it."
        ranks.findings.append(catalogue.LEFTOVERS(message, tag.path_of(leftovers[0])))
        ranks.restored |= dict.fromkeys(map(tag.path_of, leftovers))
    ranks.model_states = _seat(found, ranks, model_names, found.models)
    ranks.optimizer_states = _seat(found, ranks, optimizer_names, found.optimizers)
    _reject_other_runs(ranks)
    _reject_other_steps(ranks)
    while ranks.first and ranks.model is None:
        try:
            with checked.parsing(ranks.first.path):
                ranks.model = files.read_model(found.opener.open(ranks.first.path))
        except DamagedFileError as fault:
            ranks.reject(ranks.model_states, min(ranks.model_states), fault.finding.message, catalogue.MALFORMED)
    return ranks


def _extent(found: TagFiles, present: list[str]) -> Ranks:
    """The stage and the number of ranks. A later, smaller run overwrites the lowest ranks, so those decide."""
    in_order = sorted(present, key=lambda name: seat_in(name) or ())
    optimizers = [found.optimizers[name] for name in in_order if name in found.optimizers]
    models = [found.models[name] for name in in_order if name in found.models] or list(filter(None, [found.first]))
    sizes, claimed = [states.world_size for states in optimizers], [states.world_size for states in models]
    per_rank_models = any(name.startswith("zero_pp") and MODEL_FILE.fullmatch(name) for name in present)
    if models and not models[0].is_partitioned:
        return Ranks(3 if per_rank_models else 0, claimed[0], has_partitions=False)
    numbered = max(((seat_in(name) or (0, 0))[1] for name in present), default=0) + 1
    agreed = [size for size in claimed if size in sizes or models[0].experts]
    world_size = next(iter(agreed + sizes + claimed), min(numbered, MAX_RANKS))
    stages = [
        states.stage for states in optimizers if states.world_size == world_size or (models[:1] and models[0].experts)
    ]
    stage = stages[0] if stages else 3 if per_rank_models else None
    return Ranks(stage, world_size, has_partitions=not found.is_universal and bool(models or len(present) > 1 or sizes))


def _expected_names(found: TagFiles, ranks: Ranks) -> tuple[list[str], list[str]]:
    numbers, stem = range(ranks.world_size), f"mp_rank_{ranks.index:02}"
    model_names = [f"{stem}_model_states.pt"]
    if ranks.stage == 3:
        model_names = [f"zero_pp_rank_{rank}_{stem}_model_states.pt" for rank in numbers]
    prefixes = {name.partition("zero_pp")[0] for name in found.names[ranks.index] if OPTIMIZER_FILE.fullmatch(name)}
    prefix = prefixes.pop() if len(prefixes) == 1 else "bf16_" if found.first and found.first.bf16 else ""
    optimizer_names = [f"{prefix}zero_pp_rank_{rank}_{stem}_optim_states.pt" for rank in numbers]
    return model_names, optimizer_names * ranks.has_partitions


def _seat(found: TagFiles, ranks: Ranks, names: list[str], read: dict[str, States]) -> dict[int, States]:
    """Give each file the rank that saved it, whatever it is called now."""
    seated: dict[int, States] = {}
    for rank, name in enumerate(names):
        if states := read.get(name):
            saved = seat_in(f"{states.saved_as}.pt")
            if saved in (None, (ranks.index, rank)):
                seated[rank] = states
            else:
                whose = f"rank {saved[1]}" if saved and saved[1] != rank else "another slice of the model"
                message = f"The file has rank {rank}'s name, but was saved by {whose}, as {states.saved_as}.pt."
                ranks.findings.append(catalogue.MISPLACED(message, states.path))
    for states in read.values() if len(seated) < len(names) else ():
        index, rank = seat_in(f"{states.saved_as}.pt") or (-1, 0)
        if index == ranks.index and rank < len(names) and rank not in seated and ranks.restored.get(states.path, True):
            seated[rank], ranks.restored[found.tag.path_of(names[rank])] = states, states.path
    return dict(sorted(seated.items()))


def _reject_other_runs(ranks: Ranks) -> None:
    has_experts = bool(ranks.first and ranks.first.experts)
    for rank, states in list(ranks.optimizer_states.items()):
        is_cut_alike = (
            ranks.world_size % states.world_size == 0 if has_experts else states.world_size == ranks.world_size
        )
        if states.stage != ranks.stage or not is_cut_alike:
            message = (
                f"The file is from a ZeRO-{states.stage} run on {states.world_size} ranks, and the checkpoint "
                f"from a ZeRO-{ranks.stage} run on {ranks.world_size}."
            )
            ranks.reject(ranks.optimizer_states, rank, message)


def optimizer_steps_for(states: ModelStates) -> tuple[int, ...]:
    """What the optimizer may have counted by this step, likeliest first. Old releases step once at start-up."""
    taken, version = states.step - states.skipped_steps, version_of(states)
    return (taken,) if version >= (0, 14, 4) else (taken + 1,) if version <= (0, 10, 3) else (taken + 1, taken)


def _reject_other_steps(ranks: Ranks) -> None:
    counted = Counter(states.step for states in ranks.optimizer_states.values())
    if ranks.model_states:
        votes = Counter(states.step for states in ranks.model_states.values())
        chosen = max(
            ranks.model_states.values(),
            key=lambda states: sum(counted[step] for step in optimizer_steps_for(states)) + votes[states.step],
        )
        for rank, model in list(ranks.model_states.items()):
            if model.step != chosen.step:
                message = f"The file is from step {model.step}, and the checkpoint from step {chosen.step}."
                ranks.reject(ranks.model_states, rank, message)

    dated = {rank: states for rank, states in ranks.optimizer_states.items() if not math.isnan(states.step or 0)}
    marks = Counter((states.step, states.scaler_step) for states in dated.values())
    if len(marks) < 2:
        return
    expected = optimizer_steps_for(ranks.first) if ranks.first else ()
    model_step = ranks.first.step if ranks.first else None
    likeliest = [mark for step in expected for mark, _ in marks.most_common() if mark[0] in (step, None)]
    likeliest.sort(key=lambda mark: (mark[0] is None, mark[1] not in (model_step, None)))
    right = next(iter(likeliest), marks.most_common()[0][0])
    for rank, states in dated.items():
        mark = states.step, states.scaler_step
        if mark != right:
            found, wanted = next(pair for pair in zip(mark, right, strict=True) if pair[0] != pair[1])
            message = f"The file is from optimizer step {_shown(found)}, and the checkpoint from step {_shown(wanted)}."
            ranks.reject(ranks.optimizer_states, rank, message)


def _shown(step: float | None) -> str:
    return "0" if step is None else f"{step:.0f}"
