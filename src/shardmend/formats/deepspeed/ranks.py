"""Which file is which rank's, and whether they all come from one step of one run.

No key in a file says so. The evidence is the zip's inner folder, which keeps the name that the file was saved
under; the number of ranks that it was cut for; and the optimizer's count of steps.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from shardmend.containers import checked
from shardmend.containers.torch_file import TorchFile, TorchOpener
from shardmend.findings import catalogue
from shardmend.findings.errors import FileFault
from shardmend.findings.finding import Finding, Rule
from shardmend.findings.words import some
from shardmend.formats.deepspeed import files
from shardmend.formats.deepspeed.files import MODEL_FILE, OPTIMIZER_FILE, Model, ModelStates, OptimizerStates
from shardmend.formats.part import Folder, Request

States = TypeVar("States", ModelStates, OptimizerStates)


@dataclass
class Ranks:
    """The files that belong to the checkpoint, by the rank that wrote them."""

    stage: int | None = None
    world_size: int = 1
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


def gather(tag: Folder, request: Request) -> Ranks:
    opener, faults = TorchOpener(tag.storage), dict[str, Finding]()

    def read_all(pattern: re.Pattern[str], read: Callable[[TorchFile], States]) -> dict[str, States]:
        results = {}
        for name in sorted(filter(pattern.fullmatch, tag.files()), key=lambda name: _rank_in(name) or 0):
            try:
                with checked.parsing(tag.path_of(name)):
                    results[name] = read(opener.open(tag.path_of(name)))
            except FileFault as fault:
                faults[name] = fault.finding
        return results

    models = read_all(MODEL_FILE, lambda file: files.read_model_states(file, with_records=request.optimizer))
    optimizers = read_all(
        OPTIMIZER_FILE, lambda file: files.read_optimizer_states(tag.storage, file, with_moments=request.optimizer)
    )
    ranks = _extent(tag, models, optimizers)
    model_names, optimizer_names = _expected_names(tag, ranks, models)
    ranks.files = {tag.path_of(n): rank for names in (model_names, optimizer_names) for rank, n in enumerate(names)}
    for names in (model_names, optimizer_names):
        for name in names:
            if name not in models and name not in optimizers:
                missing = catalogue.MISSING("The file is missing.", tag.path_of(name))
                ranks.findings.append(faults.get(name, missing))
    if leftovers := sorted({*models, *optimizers, *faults} - {*model_names, *optimizer_names}):
        message = f"This is a checkpoint of {ranks.world_size} ranks, and {some(leftovers)} is no part of it."
        ranks.findings.append(catalogue.LEFTOVERS(message, tag.path_of(leftovers[0])))
        ranks.restored |= dict.fromkeys(map(tag.path_of, leftovers))
    ranks.model_states = _seat(tag, ranks, model_names, models)
    ranks.optimizer_states = _seat(tag, ranks, optimizer_names, optimizers)
    _reject_other_runs(ranks)
    _reject_other_steps(ranks)
    while ranks.first and ranks.model is None:
        try:
            with checked.parsing(ranks.first.path):
                ranks.model = files.read_model(opener.open(ranks.first.path))
        except FileFault as fault:
            ranks.reject(ranks.model_states, min(ranks.model_states), fault.finding.message, catalogue.MALFORMED)
    return ranks


def _rank_in(name: str) -> int | None:
    match = MODEL_FILE.fullmatch(name) or OPTIMIZER_FILE.fullmatch(name)
    return int(match[1] or 0) if match else None


def _extent(tag: Folder, models: dict[str, ModelStates], optimizers: dict[str, OptimizerStates]) -> Ranks:
    """The stage and the number of ranks. A later, smaller run overwrites the lowest ranks, so those decide."""
    sizes = [states.world_size for states in optimizers.values()]
    claimed = [states.world_size for states in models.values()]
    numbered = max((_rank_in(name) or 0 for name in tag.files()), default=0) + 1
    agreed = [size for size in claimed if size in sizes]
    world_size = next(iter(agreed + sizes + claimed), min(numbered, files.MAX_RANKS))
    stages = [states.stage for states in optimizers.values() if states.world_size == world_size]
    per_rank_models = any(name.startswith("zero_pp") and MODEL_FILE.fullmatch(name) for name in tag.files())
    return Ranks(stages[0] if stages else 3 if per_rank_models else None, world_size)


def _expected_names(tag: Folder, ranks: Ranks, models: dict[str, ModelStates]) -> tuple[list[str], list[str]]:
    numbers = range(ranks.world_size)
    model_names = ["mp_rank_00_model_states.pt"]
    if ranks.stage == 3:
        model_names = [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in numbers]
    prefixes = {name.partition("zero_pp")[0] for name in tag.files() if OPTIMIZER_FILE.fullmatch(name)}
    bf16 = next((models[name].bf16 for name in model_names if name in models), False)
    prefix = prefixes.pop() if len(prefixes) == 1 else "bf16_" if bf16 else ""
    return model_names, [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in numbers]


def _seat(tag: Folder, ranks: Ranks, names: list[str], read: dict[str, States]) -> dict[int, States]:
    """Give each file the rank that saved it, whatever it is called now."""
    seated: dict[int, States] = {}
    moved: dict[int, States] = {}
    for rank, name in enumerate(names):
        if states := read.get(name):
            saved_rank = _rank_in(f"{states.saved_as}.pt")
            if saved_rank is None or saved_rank == rank:
                seated[rank] = states
                continue
            message = f"The file has rank {rank}'s name, but was saved by rank {saved_rank}, as {states.saved_as}.pt."
            ranks.findings.append(catalogue.MISPLACED(message, states.path))
            if saved_rank < len(names):
                moved[saved_rank] = states
    ranks.restored |= {tag.path_of(names[rank]): states.path for rank, states in moved.items() if rank not in seated}
    return dict(sorted((moved | seated).items()))


def _reject_other_runs(ranks: Ranks) -> None:
    for rank, states in list(ranks.optimizer_states.items()):
        if (states.stage, states.world_size) != (ranks.stage, ranks.world_size):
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
