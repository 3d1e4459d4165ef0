"""`resume`: from a checkpoint of any layout into a live model and optimizer, on any number of ranks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from shardmend.checkpoints.examine import Examined, Look, examine
from shardmend.checkpoints.latest import find_latest
from shardmend.checkpoints.locate import PathLike, storage_for
from shardmend.checkpoints.run_listing import newest_first
from shardmend.containers import checked
from shardmend.containers.torch_file import TorchOpener
from shardmend.findings import training as rules
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, errors_in
from shardmend.findings.words import command, counted, some
from shardmend.formats.carried import carried
from shardmend.formats.torch_state import EXTRAS_FILE, read_named_support
from shardmend.recovery.verdict import findings_of
from shardmend.recovery.witnesses import compare_copies
from shardmend.storage.base import Storage, join
from shardmend.training import fault, live, random_state, ranks, schedules
from shardmend.training.loading import Load, Loader
from shardmend.training.matching import hand_over_copies, match_weights, unset_buffers
from shardmend.training.optimizer_plan import OptimizerPlan
from shardmend.training.values import NotPlain, Reviver

RECENT_LOSSES = "recent_losses"
MODULE_STATES = "module_states"


@dataclass(frozen=True)
class Resumed:
    path: str | None
    """The checkpoint that was loaded. None if there was none."""
    step: int = 0
    restored: tuple[str, ...] = ()
    """Of `weights`, `optimizer`, `scheduler`, `scaler` and `random state`."""
    extra: dict[str, Any] = field(default_factory=dict)
    """What else the script saved, as far as it is plain data."""
    findings: tuple[Finding, ...] = ()


def resume(
    path: PathLike | Sequence[PathLike] | None,
    model: Any,
    optimizer: Any = None,
    *,
    scheduler: Any = None,
    scaler: Any = None,
    key: str | None = None,
    allow_none: bool = False,
) -> Resumed:
    """Load a checkpoint, or a run's newest healthy one. Every rank calls it, after wrapping the model.

    `path` may also be a model's file followed by those of its optimizer, scheduler and scaler. None loads
    nothing, and so does a run with no checkpoint yet if `allow_none`. Raises the same `ShardmendError` on all ranks.
    """
    holders = {"optimizer": live.own_optimizer(optimizer), "scheduler": scheduler, "scaler": scaler}
    wanted = {name: holder for name, holder in holders.items() if holder is not None}
    paths = [] if path is None else [path] if isinstance(path, (str, os.PathLike)) else list(path)
    with ranks.on_device_of(model):
        ranks.agree({"what they load": some(["weights", *wanted], 4) if paths else "no path"})
        return _resume(paths, model, wanted, key, allow_none) if paths else Resumed(None)


def _resume(paths: list[PathLike], model: Any, wanted: dict[str, Any], key: str | None, allow_none: bool) -> Resumed:
    first, *others = paths
    ranks.together(lambda: _refuse_other_engines(first, model, wanted.get("optimizer")))
    chosen, was_checked, skipped = ranks.on_first(lambda: _choose(first, allow_none))
    if chosen is None:
        return Resumed(None)
    with closing(storage_for(chosen)[0]) as storage:
        # Rank 0 holds the files against their seal for all, unless that has just been done.
        look = Look(optimizer=bool(wanted), carry=True, key=key, quick=was_checked or ranks.own() > 0)
        plan = ranks.together(lambda: _Plan(_examine(storage, chosen, others, look), model, wanted))
        Loader(plan.examined, [*plan.weights.loads, *ranks.together(plan.make_room)]).run()
        resumed = ranks.together(lambda: plan.finish(skipped))
    fault.log(resumed.findings if ranks.own() == 0 else ())
    return resumed


def _refuse_other_engines(path: PathLike, model: Any, optimizer: Any) -> None:
    source = os.fspath(path)
    if live.has_deepspeed(model, optimizer):
        stage = model.zero_optimization_stage() if live.is_a(model, "DeepSpeedEngine") else 3
        options = ["--to", f"zero{stage or 1}", "--ranks", str(ranks.count())]
        fix = (
            f"Run `{command('reshard', source, 'resharded', options=options)}`, and then "
            "engine.load_checkpoint('resharded')."
        )
        raise ShardmendError("A DeepSpeed engine loads its own files.", fix)
    if live.has_fsdp1(model):
        fix = f"Run `{command('reshard', source, 'resharded', options=['--to', 'dcp'])}`, and load that with dcp.load."
        raise ShardmendError("FSDP1 keeps its parameters flat, and loads its own files.", fix)


def _choose(typed: PathLike, allow_none: bool) -> tuple[str | None, bool, tuple[Finding, ...]]:
    """The checkpoint, whether all of it has been checked, and why newer ones were passed over."""
    storage, path = storage_for(typed)
    with closing(storage):
        entry = storage.stat(path)
        if (entry and not entry.is_folder) or newest_first(storage, path) == [path]:
            return path, False, ()
    found = find_latest(path, quick=False, progress=None)
    if found.path is None and not allow_none:
        raise ShardmendError(f"{path} has no checkpoint.", "To start from scratch in that case, pass allow_none=True.")
    return found.path, True, found.findings


def _examine(storage: Storage, path: str, others: Sequence[PathLike], look: Look) -> Examined:
    examined = examine(storage, path, look)
    source, damage, _ = examined
    for support in (read_named_support(storage, storage_for(other)[1]) for other in others):
        source.description.take_in(support)
        source.description.optimizers = support.optimizers or source.description.optimizers
        source.description.extras |= support.extras
    if not look.optimizer:
        source.description.extras |= _own_extras(storage, join(source.located.home, EXTRAS_FILE))
    if ranks.own() == 0:
        compare_copies(source.storage, source.description, damage, thorough=False)
    if found := errors_in(findings_of(source.description, damage)):
        message = f"{source.located.path} is damaged, and nothing was changed. {found[0].file}: {found[0].message}"
        raise ShardmendError(
            message, f"See what survives: {command('check', source.located.path)}", exit_code=1, findings=found
        )
    return examined


def _own_extras(storage: Storage, path: str) -> dict[str, object]:
    """The step and the modules' extra state belong with the weights, which damage here does not keep from loading."""
    with suppress(ShardmendError), checked.parsing(path):
        if storage.stat(path):
            file = TorchOpener(storage).open(path)
            return dict(checked.expect(carried(file, file.value), dict, "its pickle"))
    return {}


class _Plan:
    """Making one changes nothing, and refuses all that can be refused without reading the tensors."""

    def __init__(self, examined: Examined, model: Any, wanted: dict[str, Any]) -> None:
        self.examined, self._model, self._wanted = examined, model, wanted
        source = self._source = examined.source
        self.weights, self._optimizer, self._states = match_weights(source, model), None, {}
        if "optimizer" in wanted:
            self._optimizer = OptimizerPlan(source, model, wanted["optimizer"], self.weights.names)
        if "scheduler" in wanted:
            self._states["scheduler"] = schedules.for_scheduler(source, wanted["scheduler"], self._optimizer)
        if "scaler" in wanted:
            self._states["scaler"] = schedules.for_scaler(source, wanted["scaler"])
        self._random = random_state.read(source.storage, source.located.home) if wanted else None
        self._extra: dict[str, Any] = {}
        self._not_plain: list[str] = []
        for name, value in source.description.extras.items():
            try:
                self._extra[name] = Reviver(source.storage)(value)
            except NotPlain:
                self._not_plain.append(name)
        kept = self._extra.pop(MODULE_STATES, {})
        self._objects = {name: kept[name] for name in self.weights.objects if name in kept}

    def make_room(self) -> list[Load]:
        return self._optimizer.apply() if self._optimizer else []

    def finish(self, skipped: tuple[Finding, ...]) -> Resumed:
        hand_over_copies(self._model, self.weights.loads, self._objects)
        for name, state in self._states.items():
            self._wanted[name].load_state_dict(state)
        random_state.restore(self._random or {})
        history = live.history_of(self._model)
        history.step, history.is_resumed = self._step(), True
        losses = [loss for loss in self._extra.pop(RECENT_LOSSES, ()) if isinstance(loss, float)]
        history.losses_before = losses if self._optimizer else []  # the weights alone may start another task
        findings = (*skipped, *findings_of(self._source.description, self.examined.damage), *self._shortfalls())
        restored = ("weights", *self._wanted, *["random state"] * bool(self._random))
        return Resumed(self._source.located.path, history.step, restored, self._extra, findings)

    def _shortfalls(self) -> Iterator[Finding]:
        path, untouched = self._source.located.path, self.weights.untouched
        if self._wanted and not self._random:
            message = f"It has no random state for {counted(ranks.count(), 'rank')}, so dropout takes another course."
            yield rules.NOT_RESTORED(message, path, severity="note")
            if live.is_a(self._wanted.get("scheduler"), "AcceleratedScheduler"):
                message = "Accelerate steps a scheduler once for each rank. Its count is unchanged, so check the rate."
                yield rules.NOT_RESTORED(message, path)
        if untouched:
            message = f"It has no tensor for {some(untouched)}, which stay as they are."
            yield rules.NOT_RESTORED(message, path, tensors=untouched, severity="note")
        if lost := [name for name in self.weights.objects if name not in self._objects]:
            yield rules.NOT_RESTORED(f"{some(lost)} of the model is no tensor, and was not loaded.", path, tensors=lost)
        if self._not_plain:
            message = f"{some(self._not_plain)} holds more than plain data, and is left out of `extra`."
            yield rules.NOT_RESTORED(message, path, severity="note")
        if unset := unset_buffers(self._model):
            message = f"{some(unset)} is in no checkpoint, and holds no usable values, as after `to_empty`."
            yield rules.NOT_RESTORED(message, path, fix="Compute it again before training.", tensors=unset)
        if rounded := [
            load.name for load in self.weights.loads if load.into.element_size() < load.saved.dtype.itemsize
        ]:
            message = f"The model holds {some(rounded)} in a smaller type than the checkpoint, so they are rounded."
            yield rules.NOT_RESTORED(message, path, tensors=rounded, severity="note")

    def _step(self) -> int:
        """The script's own count, or else the optimizer's."""
        noted = (
            self._source.description.step,
            *(self._extra.get(key) for key in ("global_step", "global_steps", "step")),
        )
        return next((step for step in noted if type(step) is int), self._optimizer.steps if self._optimizer else 0)
