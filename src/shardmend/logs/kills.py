"""Processes that died of a signal, and so said nothing themselves."""

from dataclasses import replace
from itertools import pairwise

from shardmend.findings.causes import environment, memory, reading
from shardmend.logs.detect.out_of_memory import host_memory
from shardmend.logs.parse.events import Event, Kind, Line, ParsedRun
from shardmend.logs.parse.exits import signal_name
from shardmend.logs.verdict import Alternative, Verdict
from shardmend.logs.wording import says

_SIGHUP, _SIGINT, _SIGABRT, _SIGBUS, _SIGKILL, _SIGTERM = -1, -2, -6, -7, -9, -15
_FROM_OUTSIDE = (_SIGHUP, _SIGINT, _SIGTERM)
_LAUNCHER_KILLS = ("forcefully exit*ing via", "closing signal SIGKILL", "Job step aborted", "srun: Terminating")


def _first_deaths(run: ParsedRun) -> list[Event]:
    """Deaths by a signal that no launcher or scheduler is known to have sent. SIGABRT is how a watchdog gives up."""
    exits = [event for event in run.of_kind(Kind.EXIT) if event.code]
    senders = [*run.of_kind(Kind.STOP), *run.saying(*_LAUNCHER_KILLS)]
    if exits and exits[0].code != _SIGKILL:
        senders += run.of_kind(Kind.TIMEOUT)[:1]
    deaths = [event for event in exits if (event.code or 0) < 0 and event.code not in (_SIGABRT, *_FROM_OUTSIDE)]
    return [
        death
        for death in deaths
        if death.code != _SIGKILL or not any(_precedes(sender, death) for sender in senders[:64])
    ]


def _precedes(one: Event, other: Event) -> bool:
    if one.line.file == other.line.file:
        return one.line.order < other.line.order
    return one.line.time is not None and other.line.time is not None and one.line.time < other.line.time


def _best_placed(deaths: list[Event]) -> Event:
    """Launchers report one death several times, and only some reports have the global rank."""
    same = [death for death in deaths if death.code == deaths[0].code]
    local = next((death.line.local_rank for death in same if death.line.local_rank is not None), None)
    ranked = [death for death in same if death.line.rank is not None and death.line.local_rank in (local, None)]
    return (ranked or same)[0]


def by_signal(run: ParsedRun) -> Verdict | None:
    deaths = _first_deaths(run)
    if not deaths:
        return None
    death = _best_placed(deaths)
    evidence = tuple(dict.fromkeys([deaths[0].line, death.line]))
    if death.code == _SIGKILL:
        verdict = host_memory(Verdict(memory.HOST_OOM_KILL, "", evidence, death), death, run)
        if len(verdict.evidence) > len(evidence) or says(deaths[0].text, "out of memory"):
            return verdict
        test = "`dmesg -T | grep -i oom` on that host, or `sacct -o State,MaxRSS`, shows whether it was memory."
        message = "A process got SIGKILL, with no error before it. Nearly always that is the kernel, out of RAM."
        return replace(verdict, message=message, alternatives=(Alternative(environment.EXTERNAL_KILL, test),))
    if death.code == _SIGBUS:
        other = Alternative(reading.UNKNOWN, "If `df -h /dev/shm` shows room, a mapped file was cut short or lost.")
        return Verdict(memory.SHM_TOO_SMALL, "", evidence, death, alternatives=(other,))
    message = f"A process died of {signal_name(death.code or 0)} in native code."
    return Verdict(reading.UNKNOWN, message, evidence, death, fix="Run with `PYTHONFAULTHANDLER=1` to see where.")


def from_outside(run: ParsedRun) -> Verdict | None:
    exits = [event for event in run.of_kind(Kind.EXIT) if event.code]
    stops = run.of_kind(Kind.STOP) or [event for event in exits[:1] if event.code in _FROM_OUTSIDE]
    if not stops or (exits and (exits[0].code or 0) > 0 and _precedes(exits[0], stops[0])):
        return None
    steps = list(run.samples("loss", "progress", "skipped"))
    evidence = (stops[0].line, *(sample.line for sample in steps[-1:]))
    if not steps:
        other = Alternative(reading.UNKNOWN, "No step was logged, so it may have been stopped because it hung.")
        return Verdict(
            environment.EXTERNAL_KILL, "The run was stopped from outside.", evidence, stops[0], alternatives=(other,)
        )
    if idle := _idle_minutes([sample.line for sample in run.samples("loss")], stops[0].line):
        message = f"The run had logged no step for {idle} minutes when it was stopped: it hung, or was at other work."
        return Verdict(reading.UNKNOWN, message, evidence, fix="Next time, `py-spy dump` shows where it waits.")
    return Verdict(environment.EXTERNAL_KILL, "", evidence, stops[0])


def _idle_minutes(steps: list[Line], stop: Line) -> int:
    """Only a line with a clock of its own counts. A scheduler's clock may be in another zone, by whole half hours."""
    times = [step.time for step in steps[-20:] if step.is_record and step.time]
    if len(times) < 3 or stop.time is None:
        return 0
    longest, idle = max(later - earlier for earlier, later in pairwise(times)), stop.time - times[-1]
    return int(idle // 60) if idle > max(1200, 10 * longest) and idle % 1800 > 2 * longest else 0
