"""Which rank and host a verdict is about."""

import re

from shardmend.findings.causes import environment, reading
from shardmend.logs.parse.events import Event, Kind, Line, ParsedRun
from shardmend.logs.verdict import Verdict
from shardmend.logs.wording import shape

_MOST_EXITS = 64
"""Placing one takes a pass over all events, and so many do not single out a rank."""


def rank_of(verdict: Verdict, run: ParsedRun) -> int | None:
    event = verdict.event
    if verdict.rank is not None or event is None:
        return verdict.rank
    if Kind.TIMEOUT in event.kinds or (verdict.rule is environment.EXTERNAL_KILL and not event.code):
        return None  # those that wait are not to blame, and a stop is for the whole job
    if Kind.SECONDARY in event.kinds and verdict.rule is reading.UNKNOWN:
        return None
    if event.name.endswith("ChildFailedError"):  # in a paste on one line, it follows some rank's prefix
        return _from_the_launcher(event, run)
    lines = [event.line] if Kind.SECONDARY not in event.kinds else [*verdict.evidence, event.line]
    ranks = (_global_rank(line, run) for line in lines)
    rank = next((rank for rank in ranks if rank is not None), None)
    return _from_the_launcher(event, run) if rank is None else rank


def _global_rank(line: Line, run: ParsedRun) -> int | None:
    if line.rank is not None or line.local_rank is None:
        return line.rank
    known = [*(event.line for event in run.events), *run.last_line_by_rank.values()]
    twins = {
        other.rank
        for other in known
        if other.rank is not None and other.local_rank == line.local_rank and (other.file == line.file or other.host)
        if line.host is None or other.host is None or other.host.split(".")[0] == line.host.split(".")[0]
    }
    if twins:
        return twins.pop() if len(twins) == 1 else None
    has_launcher = any("local_rank" in event.text for event in run.of_kind(Kind.EXIT))
    if "srun: " in line.text or re.fullmatch(r"\d+", line.stream):
        # srun's tasks are the ranks, unless each task is a launcher for a whole node.
        return None if has_launcher else line.local_rank
    hosts = {host.split(".")[0] for host in [*run.hosts, *(other.host for other in known)] if host} - {"localhost"}
    return line.local_rank if len(hosts) <= 1 and (run.number("nodes") or 1) == 1 else None


def _from_the_launcher(error: Event, run: ParsedRun) -> int | None:
    """An error without a prefix. The launcher's word is good only if no other rank exited with an error."""
    if match := re.search(r"(?i)\b(?:on|in|from) rank (\d{1,6})\b", error.line.text):
        return int(match[1])
    exits = [event for event in run.of_kind(Kind.EXIT) if event.code and event.code != -15]
    wanted = [event for event in exits if event.code == -9] if Kind.EXCEPTION not in error.kinds else []
    ranks = {_global_rank(event.line, run) for event in (wanted or exits)[:_MOST_EXITS]} - {None}
    is_echoed = any(
        event.frames and Kind.SECONDARY in event.kinds and "Child" not in event.name and "Process" not in event.name
        for event in run.events
    )
    return ranks.pop() if len(ranks) == 1 and (wanted or not is_echoed) else None


def host_of(verdict: Verdict, rank: int | None, run: ParsedRun) -> str | None:
    own = [verdict.event.line] if verdict.event and Kind.TIMEOUT not in verdict.event.kinds else []
    if rank is not None:
        lines = [*own, *verdict.evidence, *(event.line for event in run.of_kind(Kind.EXIT))]
        own = [line for line in lines if line.rank == rank or line in own]
    hosts = [*(line.host for line in own), *(host for host, ranks in run.hosts.items() if rank in ranks)]
    return next((host for host in hosts if host and host != "localhost"), None)


def ranks_alike(error: Event, run: ParsedRun) -> list[int]:
    """Every rank with the same error, but for its numbers."""
    same = (event for event in run.events if shape(event.line.text) == shape(error.line.text))
    return sorted({event.line.rank for event in same if event.line.rank is not None})
