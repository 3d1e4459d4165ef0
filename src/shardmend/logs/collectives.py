"""Line up the collectives of all ranks, and find the first that differs or that a rank never reached."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shardmend.findings.causes import distributed
from shardmend.logs.parse.events import Collective, Kind, Line, ParsedRun
from shardmend.logs.verdict import Verdict, format_ranks

_WATCHDOG = re.compile(r"WorkNCCL\((?:SeqNum=(\d{1,12}), )?OpType=(\w{1,40})(?:, NumelIn=(\d{1,15}))?")
_GROUP = re.compile(r"PG (?:ID \d{1,6} PG GUID )?(\w{1,40})")
_ENQUEUED = re.compile(r"(?i)last enqueued (?:NCCL )?work: (-?\d{1,12})")
_FINGERPRINT = re.compile(
    r"Rank (\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\((?:SequenceNumber=(\d{1,12}), ?)?"
    r"OpType=(\w{1,40})(?:, TensorShape=(\[[\d, ]{0,80}\]))?"
)
_SIZES_MAY_DIFFER = re.compile(r"(?i)all_?to_?all|^scatter|^gather|coalesced|barrier|send|recv")


class Absence(NamedTuple):
    """A collective that some ranks entered and others did not."""

    waiting: list[Collective]
    absent: list[int]
    evidence: list[Line]
    """What the absent ranks left."""


def from_watchdogs(run: ParsedRun) -> list[Collective]:
    found = []
    for event in run.of_kind(Kind.TIMEOUT):
        match, rank = _WATCHDOG.search(event.text), event.line.rank
        if match and rank is not None:
            group = _GROUP.search(event.text)
            name = "0" if group is None or "default_pg" in event.text else group[1]
            sizes = f"of {match[3]} elements" if match[3] else ""
            found.append(Collective(event.line, rank, name, int(match[1] or 0), match[2], sizes))
    return found


def from_fingerprints(run: ParsedRun) -> list[Collective]:
    """What `TORCH_DISTRIBUTED_DEBUG=DETAIL` prints. Each error describes two ranks."""
    return [
        Collective(event.line, int(rank), "0", 0, operation, shape)
        for event in run.saying("CollectiveFingerPrint")
        for rank, _, operation, shape in _FINGERPRINT.findall(event.text)
    ]


def from_dumps(run: ParsedRun) -> list[Collective]:
    return [collective for dump in run.dumps for collective in dump.collectives]


def _lined_up(collectives: Iterable[Collective]) -> list[list[Collective]]:
    """The ranks' parts in each collective, the earliest of each group first."""
    rows: dict[tuple[int, str], dict[int, Collective]] = defaultdict(dict)
    for collective in collectives:
        rows[collective.sequence, collective.group].setdefault(collective.rank, collective)
    return [list(rows[key].values()) for key in sorted(rows)]


def _call(part: Collective) -> str:
    return part.operation if _SIZES_MAY_DIFFER.search(part.operation) else f"{part.operation} {part.sizes}".strip()


def first_difference(collectives: Iterable[Collective]) -> Verdict | None:
    for parts in _lined_up(collectives):
        calls = Counter(map(_call, parts)).most_common()
        if len(calls) == 1 or all(part.is_done for part in parts):
            continue
        usual = [part for part in parts if _call(part) == calls[0][0]]
        odd = [part for part in parts if _call(part) == calls[-1][0]]
        which = f"collective {usual[0].sequence}" if usual[0].sequence else "the same collective"
        message = (
            f"At {which}, {format_ranks(part.rank for part in odd)} called {calls[-1][0]}, and "
            f"{format_ranks(part.rank for part in usual)} called {calls[0][0]}."
        )
        rank = odd[0].rank if len(odd) == 1 < len(usual) else None
        return Verdict(distributed.COLLECTIVE_MISMATCH, message, (odd[0].line, usual[0].line), rank=rank)
    return None


def world(run: ParsedRun) -> set[int]:
    """The ranks that the job is known to have."""
    seen = [*run.last_line_by_rank, *(dump.rank for dump in run.dumps)]
    seen += [event.line.rank for event in run.events if event.line.rank is not None]
    seen += [rank for dump in run.dumps for ranks in dump.members.values() for rank in ranks]
    return set(range(min(max(max(seen, default=-1) + 1, int(run.number("world_size") or 0)), 1 << 20)))


def absence_in_dumps(run: ParsedRun) -> Absence | None:
    """The first collective that a member of its group has not issued, whether or not that rank left a dump."""
    last: dict[str, dict[int, Collective]] = defaultdict(dict)
    for collective in from_dumps(run):
        last[collective.group][collective.rank] = collective
    dumped, found = {dump.rank for dump in run.dumps}, []
    for parts in _lined_up(from_dumps(run)):
        group, sequence = parts[0].group, parts[0].sequence
        members = next((dump.members[group] for dump in run.dumps if dump.members.get(group)), None)
        expected = set(members or (world(run) if group == "0" else last[group]))
        behind = {
            rank for rank in expected & dumped if rank not in last[group] or last[group][rank].sequence < sequence
        }
        is_last = sequence == max(part.sequence for part in last[group].values())
        absent = sorted(behind | (expected - dumped if is_last else set()))
        if absent and not all(part.is_done for part in parts):
            found.append(Absence(parts, absent, [last[group][rank].line for rank in absent if rank in last[group]]))
    return _root_of(found) if found else _all_waiting(last)


def _root_of(absences: list[Absence]) -> Absence:
    """A rank that waits in one group is absent from the next, and is not to blame for it."""
    waiting = {part.rank for absence in absences for part in absence.waiting if part.is_done is False}
    roots = [absence for absence in absences if not waiting.issuperset(absence.absent)] or absences
    absent = {rank for absence in roots for rank in absence.absent}
    guilty = absent - waiting or absent
    evidence = [line for absence in roots for line in absence.evidence if line.rank in guilty]
    return Absence(roots[0].waiting, sorted(guilty), evidence)


def _all_waiting(last: dict[str, dict[int, Collective]]) -> Absence | None:
    stuck = [parts for parts in last.values() if all(part.is_done is False for part in parts.values())]
    return Absence(list(stuck[0].values()), [], []) if stuck else None


def absence_in_watchdogs(run: ParsedRun) -> Absence | None:
    rows = _lined_up(from_watchdogs(run))
    if not rows:
        return None
    waiting = max(rows, key=len)
    entered = {part.rank for part in waiting}  # what these have enqueued may be of another group
    behind = {
        event.line.rank: event.line
        for event in run.of_kind(Kind.COLLECTIVE)
        if event.line.rank is not None
        and event.line.rank not in entered
        and (match := _ENQUEUED.search(event.text))
        and int(match[1]) < waiting[0].sequence
    }
    absent = sorted(behind or world(run) - {part.rank for row in rows for part in row})
    if not absent and len(rows) == 2 and len(other := min(rows, key=len)) < len(waiting):
        return Absence(waiting, [part.rank for part in other], [other[0].line])
    return Absence(waiting, absent, list(behind.values()))
