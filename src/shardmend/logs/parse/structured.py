"""Parses inputs that are data rather than text: flight-recorder dumps, `trainer_state.json` and `error.json`."""

import contextlib
import json
import os
import re
from collections import defaultdict
from itertools import islice
from typing import Any

from shardmend.findings.formatting import shorten
from shardmend.logs.parse import metrics
from shardmend.logs.parse.events import Collective, Dump, Event, Kind, Line, LineCounter, ParsedRun, Sample
from shardmend.logs.parse.lines import rank_in_file_name

MAX_DOCUMENT_BYTES = 64 << 20
"""A dump of the default 2,000 collectives with their stacks is under 20 MB, and so are 100,000 logged steps."""
MAX_WORLD_SIZE = 1 << 20
MAX_STEP = 10**15
_MAX_COLLECTIVES = 2000
_KEPT_NEIGHBORS = 32


def is_dump(value: object) -> bool:
    """Return whether a parsed pickle or JSON document is a flight-recorder dump."""
    return isinstance(value, dict) and "version" in value and not value.keys().isdisjoint(("entries", "pg_config"))


def read_dump(file: str, value: dict[str, Any], counter: LineCounter) -> Dump:
    """Return the collectives in a dump. Raises `ValueError` if it is not in torch's format."""
    rank = rank_in_file_name(file)
    if rank is None:
        numbers = re.findall(r"\d{1,6}", os.path.basename(file))
        if not numbers:
            raise ValueError("a dump does not record its rank, and the file's name has no rank either")
        rank = int(numbers[-1])
    try:
        entries = [entry for entry in value.get("entries", [])[-_MAX_COLLECTIVES:] if not entry.get("is_p2p")]
        collectives = [_parse_collective(file, next(counter), rank, entry) for entry in entries]
        groups = {_text(name): _parse_ranks(group["ranks"]) for name, group in value.get("pg_config", {}).items()}
    except (AttributeError, KeyError, TypeError, IndexError, OverflowError):
        raise ValueError("its entries do not have a flight recorder's format") from None
    return Dump(file, rank, _keep_relevant(collectives), groups)


def _text(value: object) -> str:
    """Return a string or an integer as text.

    A list is refused: in a tiny pickle, it can refer to one item so often that `str` would use up all memory.
    """
    if not isinstance(value, str | int):
        raise TypeError
    return shorten(str(value), 300)


def _parse_ranks(ranks: str | list[int]) -> list[int]:
    items = re.findall(r"\d{1,6}", ranks) if isinstance(ranks, str) else ranks
    return [int(item) for item in items[:MAX_WORLD_SIZE]]


def _parse_collective(file: str, order: int, rank: int, entry: dict[str, Any]) -> Collective:
    group = _text((entry.get("process_group") or [entry["pg_id"]])[0])
    backend, _, operation = _text(entry["profiling_name"]).rpartition(":")
    sequence = int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"])
    shapes = [f"[{', '.join(map(_text, shape[:8]))}]" for shape in entry.get("input_sizes", [])[:4]]
    sizes = " ".join([*shapes, *dict.fromkeys(map(_text, (entry.get("input_dtypes") or [])[:4]))])
    is_done = entry.get("state") == "completed"
    text = f"rank {rank}, collective {sequence} of group {group}: {operation} {sizes}".rstrip()
    if backend == "gloo" or not is_done:
        callers = (f", at {_text(frame['filename'])}:{_text(frame['line'])}" for frame in entry.get("frames") or [])
        text += next((caller for caller in islice(callers, 40) if "/torch/" not in caller), "")
    line = Line(file, number=0, order=order, text=text, rank=rank)  # a dump has no line numbers
    if backend == "gloo":  # its flight recorder does not track whether a collective has finished
        return Collective(line, rank, group, sequence, operation, sizes, state="unknown")
    return Collective(line, rank, group, sequence, operation, sizes, state="done" if is_done else "pending")


def _keep_relevant(collectives: list[Collective]) -> list[Collective]:
    """Keep each group's last collective, and those around its first unfinished one. A large job has millions."""
    groups: dict[str, list[Collective]] = defaultdict(list)
    for collective in collectives:
        groups[collective.group].append(collective)
    kept: list[Collective] = []
    for group in groups.values():
        first = next((index for index, collective in enumerate(group) if collective.state == "pending"), len(group))
        kept += [*group[max(0, first - _KEPT_NEIGHBORS) : first + _KEPT_NEIGHBORS], group[-1]]
    return list(dict.fromkeys(kept))


def read_trainer_state(run: ParsedRun, file: str, state: dict[str, Any], text: str, counter: LineCounter) -> None:
    """Add the `log_history` of a Trainer state to the run. `text` is the file's text, which gives line numbers."""
    line_number, counted_to = 1, 0
    start = text.find('"log_history"')
    for record in state["log_history"]:
        start = max(text.find("{", start + 1), counted_to)
        line_number += text.count("\n", counted_to, start)
        counted_to = start
        if not isinstance(record, dict):
            continue
        line = Line(file, line_number, next(counter), shorten(json.dumps(record), 300))
        values = {}
        for name in record.keys() & {"loss", "grad_norm", "learning_rate", "epoch"}:
            with contextlib.suppress(ValueError):
                values[name] = metrics.parse_value(str(record[name]))
        if "loss" in values:
            step = record.get("step")
            is_valid = isinstance(step, int) and abs(step) < MAX_STEP
            metrics.add_sample(run.samples_by_metric, Sample(line, step if is_valid else None, values))
        elif "train_runtime" in record:
            run.events.append(Event(line, frozenset({Kind.FINISH})))


def recorded_traceback(value: object) -> str | None:
    """Return the traceback in torchrun's `error.json`."""
    for key in ("message", "extraInfo", "py_callstack"):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else None
