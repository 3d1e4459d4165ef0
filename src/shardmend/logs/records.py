"""Inputs that are data, not text: flight-recorder dumps, `trainer_state.json` and torchrun's `error.json`."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from shardmend.findings.formatting import shorten
from shardmend.logs import metrics
from shardmend.logs.lines import rank_in_name
from shardmend.logs.parse.events import Collective, Dump, Event, Kind, Line, ParsedRun

MAX_RECORD_BYTES = 64 << 20
"""A dump of the default 2,000 collectives with their stacks is under 20 MB, and so are 100,000 logged steps."""
_MOST_COLLECTIVES = 2000
_KEPT_OF_A_GROUP = 32
_MOST_RANKS = 1 << 20


def is_dump(value: object) -> bool:
    return isinstance(value, dict) and "version" in value and not value.keys().isdisjoint(("entries", "pg_config"))


def read_dump(file: str, value: dict[str, Any], orders: Iterator[int]) -> Dump:
    """Raises `ValueError` where the dump is not as torch writes it."""
    rank = rank_in_name(file)
    if rank is None:
        numbers = re.findall(r"\d{1,6}", os.path.basename(file))
        if not numbers:
            raise ValueError("its name does not end in its rank, and a dump does not record that")
        rank = int(numbers[-1])
    try:
        entries = [entry for entry in value.get("entries", [])[-_MOST_COLLECTIVES:] if not entry.get("is_p2p")]
        collectives = [_collective(Line(file, 0, next(orders), "", rank), rank, entry) for entry in entries]
        members = {_text(name): _ranks(group["ranks"]) for name, group in value.get("pg_config", {}).items()}
    except (AttributeError, KeyError, TypeError, IndexError, OverflowError):
        raise ValueError("its entries are not those of a flight recorder") from None
    return Dump(file, rank, _telling(collectives), members)


def _text(value: object) -> str:
    """Only scalars: a pickle can make a list whose text fills the memory."""
    if not isinstance(value, str | int):
        raise TypeError
    return shorten(str(value), 300)


def _ranks(listed: str | list[int]) -> list[int]:
    words = re.findall(r"\d{1,6}", listed) if isinstance(listed, str) else listed
    return [int(word) for word in words[:_MOST_RANKS]]


def _collective(line: Line, rank: int, entry: dict[str, Any]) -> Collective:
    named = entry.get("process_group") or [entry["pg_id"]]
    backend, _, operation = _text(entry["profiling_name"]).rpartition(":")
    sequence = int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"])
    shapes = [f"[{', '.join(map(_text, shape[:8]))}]" for shape in entry.get("input_sizes", [])[:4]]
    sizes = " ".join([*shapes, *dict.fromkeys(map(_text, (entry.get("input_dtypes") or [])[:4]))])
    is_done = None if backend == "gloo" else entry.get("state") == "completed"
    place = "" if is_done else _caller(entry.get("frames") or [])
    text = f"rank {rank}, collective {sequence} of group {_text(named[0])}: {operation} {sizes}".rstrip() + place
    return Collective(line._replace(text=text), rank, _text(named[0]), sequence, operation, sizes, is_done)


def _caller(frames: list[dict[str, Any]]) -> str:
    """The innermost frame outside torch."""
    places = (f", at {_text(frame['filename'])}:{_text(frame['line'])}" for frame in frames[:40])
    return next((place for place in places if "/torch/" not in place), "")


def _telling(collectives: list[Collective]) -> list[Collective]:
    """Of each group, those around the first that is unfinished, and the last. A large job has millions."""
    groups: dict[str, list[Collective]] = defaultdict(list)
    for collective in collectives:
        groups[collective.group].append(collective)
    kept: list[Collective] = []
    for group in groups.values():
        first = next((at for at, collective in enumerate(group) if collective.is_done is False), len(group))
        kept += [*group[max(0, first - _KEPT_OF_A_GROUP) : first + _KEPT_OF_A_GROUP], group[-1]]
    return list(dict.fromkeys(kept))


def read_trainer_state(run: ParsedRun, file: str, state: dict[str, Any], text: str, orders: Iterator[int]) -> None:
    number, at = 1, 0
    start = text.find('"log_history"')
    for record in state["log_history"]:
        start = max(text.find("{", start + 1), at)
        number, at = number + text.count("\n", at, start), start
        if isinstance(record, dict):
            line = Line(file, number, next(orders), shorten(json.dumps(record), 300))
            if sample := metrics.from_record(line, record):
                metrics.add_sample(run.series, sample)
            elif "train_runtime" in record:
                run.events.append(Event(line, frozenset({Kind.FINISH})))


def recorded_traceback(value: object) -> str | None:
    """The traceback in an `error.json`."""
    for key in ("message", "extraInfo", "py_callstack"):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else None
