"""Finds the saved state for live schedulers and for a gradient scaler."""

from typing import Any

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchOpener
from shardmend.checkpoints.formats.deepspeed import scaler as scalers
from shardmend.checkpoints.formats.schedule_state import listed_schedulers, scaler_in, schedulers_in
from shardmend.checkpoints.formats.state_extraction import extract_state
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_count
from shardmend.storage.base import join
from shardmend.training import live
from shardmend.training.optimizer_plan import GroupOrigins, OptimizerPlan
from shardmend.training.values import Deserializer, NotPlainDataError, with_empty_entries

_COUNTS = ("last_epoch", "last_batch_iteration")
"""The keys under which torch's and DeepSpeed's schedulers count steps."""
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def for_scaler(checkpoint: LoadedCheckpoint, scaler: Any) -> dict[str, Any]:
    """Return the state for a `GradScaler`, converted from DeepSpeed's loss scaler if necessary."""
    if not scaler.is_enabled():
        return {}
    saved = scaler_in(checkpoint.metadata.training.extras)
    return _plain(checkpoint, "scaler", scalers.for_torch(checkpoint.metadata.training.engine) or saved)


def optimizer_of(scheduler: Any) -> Any:
    """Return the torch optimizer that a scheduler drives, or None if it does not say."""
    inner = scheduler.scheduler if live.is_a(scheduler, "AcceleratedScheduler") else scheduler
    return live.unwrapped_optimizer(getattr(inner, "optimizer", None))


def for_schedulers(
    checkpoint: LoadedCheckpoint, schedulers: list[Any], plan: OptimizerPlan | None, scheduled: list[str]
) -> list[dict[str, Any]]:
    """Return the state for each scheduler. `scheduled` names a parameter of each saved one's optimizer, if known."""
    path, saved = checkpoint.paths.path, _saved_states(checkpoint)
    if len(saved) != len(schedulers):
        message = (
            f"{path} has the state of {format_count(len(saved), 'scheduler')}, and the call passes {len(schedulers)}."
        )
        raise ShardmendError(message, "Pass all of the run's schedulers as a list, or none.")
    extras = checkpoint.metadata.training.extras
    has_order = bool(listed_schedulers(extras)) or len(schedulers_in(extras)) == 1
    states, unused = [], list(range(len(saved)))
    for scheduler in schedulers:
        origins = plan.origins_of(optimizer_of(scheduler)) if plan else None
        fitting = unused
        if origins and len(scheduled) == len(saved):
            fitting = [index for index in unused if scheduled[index] in origins.names] or unused
        elif origins:
            fitting = [index for index in unused if _last_rates(saved[index]) == origins.rates] or unused
        state, live_state = _plain(checkpoint, "scheduler", saved[fitting[0]]), scheduler.state_dict()
        if not has_order and any(saved[index] != saved[fitting[0]] for index in fitting):
            raise ShardmendError(
                f"{path} has several schedulers, and nothing shows which is which.",
                "Pass them in `extra`, under the keys that they were saved with.",
            )
        unused.remove(fitting[0])
        if any(key in live_state and key not in state for key in _COUNTS):
            raise ShardmendError(
                f"{path} has the state of another library's scheduler.",
                "Pass no scheduler, and advance yours to the step that `resume` returns.",
            )
        states.append(with_empty_entries(_regrouped(state, live_state, origins) if origins else state, live_state))
    return states


def _saved_states(checkpoint: LoadedCheckpoint) -> list[object]:
    """Return the schedulers' states, from a list or from Accelerate's numbered files."""
    extras, storage = checkpoint.metadata.training.extras, checkpoint.storage
    states = schedulers_in(extras)
    if not states:
        raise _absent(checkpoint, "scheduler")
    while storage.stat(path := join(checkpoint.paths.folder, f"scheduler_{len(states)}.bin")):
        with checked.parsing(path):
            file = TorchOpener(storage).open(path)
            states.append(extract_state(file, file.value))
    return states


def _last_rates(state: object) -> frozenset[float] | None:
    """Return the rates that a saved scheduler had last set, by which its optimizer can be recognized."""
    rates = state.get("_last_lr") if isinstance(state, dict) else None
    if isinstance(rates, list) and all(isinstance(rate, (int, float)) for rate in rates):
        return frozenset(rates)
    return None


def _absent(checkpoint: LoadedCheckpoint, name: str) -> ShardmendError:
    message = f"{checkpoint.paths.path} has no {name} state."
    return ShardmendError(message, f"Pass no {name}, to start it from scratch.")


def _plain(checkpoint: LoadedCheckpoint, name: str, state: object) -> dict[str, Any]:
    if not isinstance(state, dict) or not state:
        raise _absent(checkpoint, name)
    try:
        return dict(Deserializer(checkpoint.storage)(state))
    except NotPlainDataError as why:
        message = f"The {name}'s state in {checkpoint.paths.path} is not plain data: {why}."
        raise ShardmendError(message) from None


def _regrouped(state: dict[str, Any], live_state: dict[str, Any], origins: GroupOrigins) -> dict[str, Any]:
    """Reorder a scheduler's lists for the live groups, which may be more, fewer or in another order.

    A group that was not saved keeps its value from `live_state`, the live scheduler's state.
    """
    moved = {}
    for key in _BY_GROUP:
        saved, present = state.get(key), live_state.get(key)
        if isinstance(saved, list) and (positions := origins.positions(len(saved))):
            defaults = present if isinstance(present, list) else [None] * len(positions)
            moved[key] = [
                default if position is None else saved[position]
                for position, default in zip(positions, defaults, strict=True)
            ]
    if isinstance(state.get("_schedulers"), list):
        inner = live_state.get("_schedulers", ())
        if len(inner) != len(state["_schedulers"]):
            raise ShardmendError("The saved scheduler has another number of phases than this one.")
        moved["_schedulers"] = [_regrouped(*pair, origins) for pair in zip(state["_schedulers"], inner, strict=True)]
    return state | moved
