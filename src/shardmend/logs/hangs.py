"""Runs in which ranks waited for each other, and no rank has an error of its own."""

import re
from collections import Counter
from dataclasses import replace

from shardmend.findings.causes import distributed, environment, reading
from shardmend.findings.formatting import shell_quote
from shardmend.logs import collectives
from shardmend.logs.collectives import Absence
from shardmend.logs.parse.events import Event, Kind, Line, ParsedRun
from shardmend.logs.verdict import Alternative, Verdict, format_ranks

_RECORD = "Set `TORCH_FR_BUFFER_SIZE=2000` and `TORCH_NCCL_DUMP_ON_TIMEOUT=1`, and give the dumps to this command."
_STACK = "During a hang, `py-spy dump` shows where a rank is."
_EARLY = 8
"""Collectives up to this number belong to setting up."""
_LINES_OF_SET_UP = 12
"""What NCCL may still print after its last channel."""


def stale_lock(run: ParsedRun) -> Verdict | None:
    """torch names the extensions' folder, then either builds, or waits in silence for whoever holds the lock."""
    marks = run.of_kind(Kind.BUILD_WAIT, Kind.BUILD, Kind.STACK)
    if not marks or Kind.BUILD in marks[-1].kinds or run.of_kind(Kind.FINISH, Kind.COMPLETION_MESSAGE):
        return None
    last = marks[-1].line
    if any(sample.line.order > last.order or sample.line.file != last.file for sample in run.samples("loss")):
        return None
    roots = [match[1] for mark in marks if (match := re.search(r"Using (/\S{1,300}) as PyTorch", mark.text))]
    fix = roots and f"While no job is building, remove the lock: rm {shell_quote(roots[-1])}/*/lock"
    return Verdict(environment.STALE_BUILD_LOCK, "", (last,), fix=fix or None)


def silent_start(run: ParsedRun) -> Verdict | None:
    """NCCL set up peer-to-peer channels, and nothing but NCCL has spoken since."""
    channels = run.of_kind(Kind.P2P)
    if not channels or run.has_trained or run.of_kind(Kind.FINISH, Kind.COMPLETION_MESSAGE):
        return None
    last = channels[-1].line
    end = next((stop.line for stop in run.of_kind(Kind.STOP) if stop.line.file == last.file), None)
    if "NCCL INFO" not in run.ends[last.file].text and not (end and end.number - last.number < _LINES_OF_SET_UP):
        return None
    other = Alternative(reading.UNKNOWN, _STACK)
    message = "NCCL set up peer-to-peer channels, and no step followed."
    return Verdict(distributed.NCCL_P2P, message, (last,), alternatives=(other,))


def hang(run: ParsedRun) -> Verdict | None:
    timeouts = run.of_kind(Kind.TIMEOUT)
    first = timeouts[0] if timeouts else None
    recorded = collectives.from_dumps(run) or collectives.from_watchdogs(run)
    differs = collectives.first_difference(recorded) if recorded else _different_calls(run, timeouts)
    absence = collectives.absence_in_dumps(run) or collectives.absence_in_watchdogs(run)
    if not (differs or absence or first):
        return None
    absence = absence or _absence_in_errors(run, timeouts)
    evidence = (absence.waiting[0].line,) if absence.waiting else (timeouts[0].line,) if timeouts else ()
    verdict = _ran_out(run, absence, evidence, differs) or differs
    verdict = verdict or _busy(run, absence, evidence) or _broken_link(run, absence, evidence)
    return replace(verdict or _undecided(run, absence, evidence), event=first)


def _absence_in_errors(run: ParsedRun, timeouts: list[Event]) -> Absence:
    """gloo's errors name no collective. A rank that waited has timed out, or has lost a peer that did."""
    for event in timeouts:
        if named := re.search(r"Ranks? ([\d, ]{1,200}) failed to pass monitoredBarrier", event.text):
            return Absence([], [int(rank) for rank in re.findall(r"\d{1,6}", named[1])], [])
    ranks = {event.line.rank for event in timeouts}
    lost = {event.line.rank for event in run.of_kind(Kind.SECONDARY)}
    absent = collectives.world(run) - ranks
    return Absence([], sorted(absent - lost or absent) if ranks - {None} else [], [])


def _waited(absence: Absence) -> str:
    waited = "Ranks timed out waiting"
    if absence.waiting:
        part, ranks = absence.waiting[0], format_ranks(part.rank for part in absence.waiting)
        waited = f"{ranks.capitalize()} waited in collective {part.sequence} ({part.operation})"
    if not absence.absent:
        return f"{waited}."
    who = format_ranks(absence.absent)
    return (
        f"{waited}, which {who} never reached." if absence.evidence else f"{waited}. There is no sign of {who} there."
    )


def _only(ranks: list[int]) -> int | None:
    return ranks[0] if len(ranks) == 1 else None


def _since_last_step(run: ParsedRun, *kinds: Kind) -> list[Event]:
    steps = {sample.line.file: sample.line.order for sample in run.samples("loss")}
    return [event for event in run.of_kind(*kinds) if event.line.order >= steps.get(event.line.file, 0)]


def _batch_counts(run: ParsedRun) -> list[Line]:
    """Two lines in which ranks give different numbers of batches, the smaller first."""
    counts = {sample.line.rank: sample for sample in run.samples("batches") if sample.line.rank is not None}
    ordered = sorted(counts.values(), key=lambda sample: sample.values["batches"])
    is_uneven = ordered and ordered[0].values["batches"] < ordered[-1].values["batches"]
    return [ordered[0].line, ordered[-1].line] if is_uneven else []


def _ran_out(run: ParsedRun, absence: Absence, evidence: tuple[Line, ...], differs: Verdict | None) -> Verdict | None:
    """A rank that is out of data goes on to another collective, or to none."""
    steps = {sample.line.rank: sample.line.order for sample in run.samples("loss")}
    ends = [event.line for event in run.of_kind(Kind.DATA_END, Kind.FINISH, Kind.COMPLETION_MESSAGE)]
    ends = [line for line in ends if line.order >= steps.get(line.rank, steps.get(None, 0))]
    suspects = [line.rank for line in differs.evidence] if differs else absence.absent
    ended = {line.rank for line in ends} - {None}
    is_partial = len(ended) < len(collectives.world(run)) and not _work_after(run, ends, differs)
    alone = [line for line in ends if line.rank is not None and line.rank in suspects and is_partial]
    counts = _batch_counts(run)
    if not (alone or counts):
        return None
    message = f"{distributed.UNEVEN_DATA.explanation} {differs.message if differs else _waited(absence)}"
    rank = (counts or alone)[0].rank
    return Verdict(distributed.UNEVEN_DATA, message, (*counts, *alone[-1:], *evidence), rank=rank)


def _work_after(run: ParsedRun, ends: list[Line], differs: Verdict | None) -> bool:
    """Often only rank 0 reports the end of an epoch, and then saves or evaluates while the others wait."""
    is_first_rank = {line.rank for line in ends} == {0}
    return is_first_rank and not differs and any(event.line.order >= ends[-1].order for event in run.of_kind(Kind.BUSY))


def _different_calls(run: ParsedRun, timeouts: list[Event]) -> Verdict | None:
    """Each rank's traceback shows the collective that it was in. DDP's own is in the backward pass."""
    calls = {
        event.line.rank: ("backward" if frame.is_in("torch/autograd") else frame.function, event.line)
        for event in ([*run.of_kind(Kind.SECONDARY), *timeouts] if timeouts else [])
        for frame in event.origin.frames[-1:]
        if frame.is_in("distributed_c10d.py", "torch/autograd") and event.line.rank is not None
    }
    counts = Counter(function for function, _ in calls.values()).most_common()
    if len(counts) < 2:
        return None
    usual, odd = ([line for function, line in calls.values() if function == counts[at][0]] for at in (0, -1))
    message = f"Rank {odd[0].rank} waited in {counts[-1][0]}, and rank {usual[0].rank} in {counts[0][0]}."
    rank = odd[0].rank if len(odd) == 1 < len(usual) else None
    return Verdict(distributed.COLLECTIVE_MISMATCH, message, (odd[0], usual[0]), rank=rank)


def _busy(run: ParsedRun, absence: Absence, evidence: tuple[Line, ...]) -> Verdict | None:
    work = [event.line for event in _since_last_step(run, Kind.BUSY) if event.line.rank in (None, *absence.absent)]
    is_everyone = absence.waiting and not absence.absent and len(absence.waiting) > 1
    if not work or is_everyone:
        return None
    other = Alternative(distributed.COLLECTIVE_MISMATCH, "If that work itself needs all ranks, no time-out is enough.")
    return Verdict(
        distributed.SLOW_RANK_TIMEOUT,
        f"{_waited(absence)} It was busy with other work.",
        (work[-1], *evidence),
        rank=work[-1].rank if work[-1].rank is not None else _only(absence.absent),
        alternatives=(other,) if re.search("(?i)saving|evaluat|validat", work[-1].text) else (),
    )


def _broken_link(run: ParsedRun, absence: Absence, evidence: tuple[Line, ...]) -> Verdict | None:
    """Every rank entered the very first collective, and it never ended."""
    channels = [event.line for event in run.of_kind(Kind.P2P)]
    if run.has_trained or not absence.waiting or absence.waiting[0].sequence > _EARLY:
        return None
    # Of many ranks, the first few that time out bring down the rest.
    if absence.evidence or (absence.absent and not (channels and len(absence.absent) > 1)):
        return None
    message = "The ranks entered one of the first collectives, and it never finished."
    bridges = [
        event.line for event in run.of_kind(Kind.NETWORK) if re.search(r"\[0\](docker|virbr|br-|veth)", event.text)
    ]
    if bridges and len(run.hosts) != 1:
        return Verdict(distributed.NCCL_WRONG_INTERFACE, f"{message} NCCL chose a bridge.", (bridges[0], *evidence))
    other = Alternative(distributed.NCCL_WRONG_INTERFACE, "Run with `NCCL_DEBUG=INFO`, which names each link.")
    return Verdict(distributed.NCCL_P2P, message, (*evidence, *channels[:1]), alternatives=() if channels else (other,))


def _undecided(run: ParsedRun, absence: Absence, evidence: tuple[Line, ...]) -> Verdict:
    rank = _only(absence.absent)
    last_words = absence.evidence[:1] or ([run.last_line_by_rank[rank]] if rank in run.last_line_by_rank else [])
    if rank is not None or absence.evidence or (run.dumps and 0 < len(absence.absent) < len(absence.waiting)):
        return Verdict(
            distributed.SLOW_RANK_TIMEOUT,
            f"{_waited(absence)} The input does not show why.",
            (*evidence, *last_words),
            rank=rank,
            fix=f"Read the logs of {format_ranks(absence.absent)}. {_STACK} If it was only slow, raise the time-out.",
            alternatives=(
                Alternative(distributed.UNEVEN_DATA, "Compare the ranks' numbers of batches."),
                Alternative(distributed.COLLECTIVE_MISMATCH, "Look for a collective that this rank's branch skips."),
            ),
        )
    return Verdict(
        reading.UNKNOWN,
        f"The run hung. {_waited(absence)} The input does not show why.",
        (*evidence, *last_words),
        fix="Add the logs of the other nodes. " + (_STACK if run.dumps else _RECORD),
    )
