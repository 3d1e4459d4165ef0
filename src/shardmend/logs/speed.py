"""Runs that work, but slowly. Only a log's own timers can show that."""

import statistics

from shardmend.findings.causes import memory, speed
from shardmend.logs.parse.events import Line, ParsedRun
from shardmend.logs.verdict import Alternative, Verdict

_MOST_OF_A_STEP = 0.5


def _typical(run: ParsedRun, name: str) -> float:
    """The first step pays for warming up."""
    values = [sample.values[name] for sample in run.samples(name)]
    return statistics.median(values[len(values) > 2 :]) if values else 0


def _last(run: ParsedRun, *names: str) -> tuple[Line, ...]:
    lines = [run.series[name][-1].line for name in names if run.series.get(name)]
    return tuple(dict.fromkeys([*lines, *(run.settings[name].line for name in names if name in run.settings)]))


def swapping(run: ParsedRun) -> Verdict | None:
    ram = [sample.values["ram_percent"] for sample in run.samples("ram_percent")]
    swap = [sample.values["swap_gib"] for sample in run.samples("swap_gib")]
    if max(ram[-3:], default=0) < 95 and not (swap and swap[-1] > swap[0] + 1):
        return None
    for name in ("step_seconds", "optimizer_seconds"):
        samples = list(run.samples(name))
        times = [sample.values[name] for sample in samples]
        third = max(1, len(times) // 3)
        if len(times) >= 3 and statistics.median(times[-third:]) > 2 * min(times[:third]) > 0:
            slowed = f"from {min(times[:third]):.3g} s to {times[-1]:.3g} s"
            message = f"The host's RAM is full, and steps slowed {slowed}."
            return Verdict(
                memory.HOST_SWAPPING,
                message,
                (*_last(run, "ram_percent", "swap_gib"), samples[0].line, samples[-1].line),
            )
    return None


def _comm_per_step(run: ParsedRun) -> float:
    totals = run.series.get("comm_total_seconds")
    if not totals:
        return 0
    steps = totals[-1].step or len(run.series.get("forward_seconds", ())) or 1
    return totals[-1].values["comm_total_seconds"] / steps


def bottleneck(run: ParsedRun) -> Verdict | None:
    compute = _typical(run, "forward_seconds") + _typical(run, "backward_seconds") or _typical(run, "compute_seconds")
    data, talk, optimizer = (_typical(run, f"{name}_seconds") for name in ("data", "comm", "optimizer"))
    talk += _typical(run, "scatter_seconds")
    step = _typical(run, "step_seconds") or (compute and compute + optimizer + data + talk)

    waiting = _typical(run, "data_share") or (step and len(run.series.get("data_seconds", ())) > 1 and data / step)
    if _MOST_OF_A_STEP < waiting < 1.05:
        message = f"Waiting for data takes {waiting:.0%} of a step."
        return Verdict(speed.DATALOADER_BOUND, message, _last(run, "data_share", "data_seconds", "step_seconds"))
    if compute and optimizer > 3 * compute and optimizer > _MOST_OF_A_STEP * step and run.setting("offload"):
        message = f"The offloaded optimizer takes {optimizer:.3g} s, and forward and backward together {compute:.3g} s."
        other = Alternative(memory.HOST_SWAPPING, "Look at `free -h` during a step.")
        evidence = _last(run, "optimizer_seconds", "offload")
        return Verdict(
            speed.OFFLOAD_BOUND, message, evidence, alternatives=() if "ram_percent" in run.series else (other,)
        )
    talking = _typical(run, "comm_share") or (step and (talk or _comm_per_step(run)) / step)
    if run.number("zero_stage") == 3 and talking > _MOST_OF_A_STEP:
        evidence = _last(run, "comm_share", "comm_seconds", "comm_total_seconds", "step_seconds", "zero_stage")
        return Verdict(speed.ZERO3_COMM_BOUND, f"Collectives take {min(1, talking):.0%} of a ZeRO-3 step.", evidence)
    return None
