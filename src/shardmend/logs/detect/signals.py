"""Detects processes that a signal killed, and that therefore printed no error of their own."""

from dataclasses import replace
from itertools import pairwise

from shardmend.findings.causes import environment, memory, reading
from shardmend.logs.attempts import RunViews
from shardmend.logs.detect.out_of_memory import add_host_memory
from shardmend.logs.parse.events import Event, Kind, ParsedRun
from shardmend.logs.parse.exits import SIGABRT, SIGBUS, SIGHUP, SIGINT, SIGKILL, SIGTERM, signal_name
from shardmend.logs.parse.patterns import matches
from shardmend.logs.ranking import Candidates, Tier
from shardmend.logs.verdict import Verdict

_STOP_SIGNALS = (SIGHUP, SIGINT, SIGTERM)
_LAUNCHER_KILLS = ("forcefully exit*ing via", "closing signal SIGKILL", "Job step aborted", "srun: Terminating")
_MAX_SENDERS = 64
_RECENT_STEPS, _MIN_TIMED_STEPS = 20, 3
_MIN_IDLE_SECONDS, _MIN_IDLE_STEPS = 1200, 10
_TIME_ZONE_UNIT_SECONDS = 1800


def detect(views: RunViews) -> Candidates:
    """Propose a death by a signal that nobody is known to have sent, and a stop from outside."""
    run = views.unrecovered
    return {Tier.DEATH_BY_SIGNAL: _death_by_signal(run), Tier.EXTERNAL_STOP: _external_stop(run)}


def _unrequested_deaths(run: ParsedRun) -> list[Event]:
    """Return the deaths by a signal that no launcher or scheduler sent. NCCL's watchdog sends SIGABRT."""
    exits = run.failed_exits
    deaths = [event for event in exits if (event.code or 0) < 0 and event.code not in (SIGABRT, *_STOP_SIGNALS)]
    if not deaths:
        return []
    senders = [*run.of_kind(Kind.STOP), *run.matching(*_LAUNCHER_KILLS)]
    if exits[0].code != SIGKILL:
        senders += run.of_kind(Kind.TIMEOUT)[:1]
    del senders[_MAX_SENDERS:]
    return [death for death in deaths if death.code != SIGKILL or not any(_precedes(one, death) for one in senders)]


def _precedes(first: Event, second: Event) -> bool:
    if first.line.file == second.line.file:
        return first.line.order < second.line.order
    return first.line.time is not None and second.line.time is not None and first.line.time < second.line.time


def _death_by_signal(run: ParsedRun) -> Verdict | None:
    deaths = _unrequested_deaths(run)
    if not deaths:
        return None
    # Launchers report one death several times, and only some of the reports have the global rank.
    reports = [death for death in deaths if death.code == deaths[0].code]
    local_rank = next((death.line.local_rank for death in reports if death.line.local_rank is not None), None)
    ranked = [death for death in reports if death.line.rank is not None and death.line.local_rank in (local_rank, None)]
    death = (ranked or reports)[0]
    evidence = tuple(dict.fromkeys([deaths[0].line, death.line]))
    if death.code == SIGKILL:
        verdict = add_host_memory(Verdict(memory.HOST_OOM_KILL, evidence=evidence, event=death), death, run)
        if len(verdict.evidence) > len(evidence) or matches(deaths[0].text, "out of memory"):
            return verdict
        test = "`dmesg -T | grep -i oom` on that host, or `sacct -o State,MaxRSS`, shows whether memory ran out."
        message = (
            "A process got SIGKILL with no error before it. That nearly always means that the host ran out of RAM."
        )
        return replace(verdict, message=message).with_alternative(environment.EXTERNAL_KILL, test)
    if death.code == SIGBUS:
        test = "If `df -h /dev/shm` shows free space, a memory-mapped file was truncated or lost instead."
        return Verdict(memory.SHM_TOO_SMALL, evidence=evidence, event=death).with_alternative(reading.UNKNOWN, test)
    message = f"A process died of {signal_name(death.code or 0)} in native code."
    return Verdict(reading.UNKNOWN, message, evidence, death, fix="Run with `PYTHONFAULTHANDLER=1` to get a traceback.")


def _external_stop(run: ParsedRun) -> Verdict | None:
    exits = run.failed_exits
    stops = run.of_kind(Kind.STOP) or [event for event in exits[:1] if event.code in _STOP_SIGNALS]
    if not stops or (exits and (exits[0].code or 0) > 0 and _precedes(exits[0], stops[0])):
        return None
    stop, steps = stops[0], list(run.samples("loss", "progress", "skipped"))
    if not steps:
        verdict = Verdict(environment.EXTERNAL_KILL, "The run was stopped from outside.", (stop.line,), stop)
        return verdict.with_alternative(reading.UNKNOWN, "No step was logged, so it may have been stopped for hanging.")
    evidence = (stop.line, steps[-1].line)
    if minutes := _idle_minutes(run, stop):
        message = f"The run had logged no step for {minutes} minutes when it was stopped. It hung, or did other work."
        return Verdict(reading.UNKNOWN, message, evidence, fix="If it hangs again, `py-spy dump` shows where it waits.")
    return Verdict(environment.EXTERNAL_KILL, evidence=evidence, event=stop)


def _idle_minutes(run: ParsedRun, stop: Event) -> int:
    """Return an unusually long time between the last step and the stop, or 0. A time-zone offset does not count."""
    steps = [sample.line for sample in run.samples("loss")][-_RECENT_STEPS:]
    times = [step.time for step in steps if step.has_header and step.time]
    if len(times) < _MIN_TIMED_STEPS or stop.line.time is None:
        return 0
    longest_step, idle = max(later - earlier for earlier, later in pairwise(times)), stop.line.time - times[-1]
    is_long = idle > max(_MIN_IDLE_SECONDS, _MIN_IDLE_STEPS * longest_step)
    return int(idle // 60) if is_long and idle % _TIME_ZONE_UNIT_SECONDS > 2 * longest_step else 0
