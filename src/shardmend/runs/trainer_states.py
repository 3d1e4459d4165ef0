"""Reads what the choice of a checkpoint needs from a `trainer_state.json`.

A resumed job continues the history of the checkpoint that it loaded, so each history repeats those of its ancestors.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmend.findings.errors import ShardmendError
from shardmend.frameworks import trainer
from shardmend.storage.base import Storage, is_folder, join
from shardmend.storage.text import read_json

_EVAL_LOSS = re.compile(r"eval_(.+_)?loss")


class LogEntry(NamedTuple):
    """Identifies one logged training step. Two jobs that trained differently do not log the same values."""

    step: int
    values: str
    """The loss, gradient norm and learning rate, as text so that NaN equals NaN."""


@dataclass(frozen=True)
class StateSummary:
    """Holds a few facts of one state. A run may have hundreds of states, with many thousands of entries each."""

    file: str
    step: int
    first_entry: LogEntry | None
    last_entry: LogEntry | None
    loss: float | None
    """The last training loss that was logged."""
    eval_loss: float | None
    """The evaluation loss of exactly this step, on the first dataset if there are several."""
    best_step: int | None
    """The step of the checkpoint that the Trainer considers the best, by `metric_for_best_model`."""
    save_steps: int | None
    is_finished: bool
    """Whether the job stopped at this step, because it was the last or because a callback asked for that."""


def summarize_state(storage: Storage, folder: str) -> StateSummary | None:
    """Return the summary of a folder's Trainer state, or None if it has no readable one."""
    file = join(folder, trainer.STATE_FILE)
    state = read_state(storage, file) if is_folder(storage, folder) else None
    if state is None or state.step is None:
        return None
    records, entries = state.log_history or [], state.entries
    first = next(filter(_is_training_record, records), None)
    last = next(filter(_is_training_record, reversed(records)), None)
    best = re.search(r"checkpoint-(\d{1,18})[/\\]*$", str(entries.get("best_model_checkpoint")))
    save_steps, max_steps = entries.get("save_steps"), entries.get("max_steps")
    control: Any = entries
    for key in ("stateful_callbacks", "TrainerControl", "args", "should_training_stop"):
        control = control.get(key) if isinstance(control, dict) else None
    return StateSummary(
        file=file,
        step=state.step,
        first_entry=_entry(first) if first else None,
        last_entry=_entry(last) if last else None,
        loss=to_number(last["loss"]) if last else None,
        eval_loss=read_eval_losses(state, only_step=state.step).get(state.step),
        best_step=int(best[1]) if best else None,
        save_steps=save_steps if type(save_steps) is int and save_steps > 0 else None,
        is_finished=control is True or (type(max_steps) is int and 0 < max_steps <= state.step),
    )


def read_state(storage: Storage, file: str) -> trainer.TrainerState | None:
    """Return a Trainer state, or None if it is missing or damaged. `check` reports that as damage."""
    try:
        return trainer.TrainerState(read_json(storage, file))
    except ShardmendError:
        return None


def training_records(state: trainer.TrainerState) -> list[dict[str, Any]]:
    """Return the records of the history that have a step and a training loss."""
    return list(filter(_is_training_record, state.log_history or []))


def read_log_entries(storage: Storage, file: str) -> set[LogEntry]:
    """Return every training step that a state has logged."""
    state = read_state(storage, file)
    return set(map(_entry, training_records(state))) if state else set()


def read_eval_losses(state: trainer.TrainerState, only_step: int | None = None) -> dict[int, float]:
    """Return the evaluation loss by step."""
    losses: dict[int, float] = {}
    for record in state.log_history or []:
        if isinstance(record, dict) and type(record.get("step")) is int and only_step in (None, record["step"]):
            name = "eval_loss" if "eval_loss" in record else next(filter(_EVAL_LOSS.fullmatch, record), None)
            if name and (loss := to_number(record[name])) is not None:
                losses.setdefault(record["step"], loss)
    return losses


def to_number(value: Any) -> float | None:
    """Return a logged value as a number. Some releases of the Trainer write NaN as text."""
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):
        return None


def _is_training_record(record: object) -> bool:
    return isinstance(record, dict) and type(record.get("step")) is int and to_number(record.get("loss")) is not None


def _entry(record: dict[str, Any]) -> LogEntry:
    values = [to_number(record.get(name)) for name in ("loss", "grad_norm", "learning_rate")]
    return LogEntry(record["step"], repr(values))
