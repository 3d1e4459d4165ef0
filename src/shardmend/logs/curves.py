"""What the loss, the gradient norm and the loss scale say, with or without a crash.

Every threshold errs towards silence: spikes that pass, overflows that settle and slow progress are all healthy.
"""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from shardmend.findings.causes import numerics, reading, resuming
from shardmend.findings.finding import Rule
from shardmend.logs.parse.events import Event, Kind, Line, ParsedRun, Sample
from shardmend.logs.verdict import Alternative, Verdict

_SETTLING_STEPS = 40
"""A loss scale that starts at 2**32 and has hysteresis may skip nearly this many steps."""
_LEAST_SCALE = 1e-4
"""apex halves its scale without end. fairseq, whose healthy runs do go below 1, gives up here."""
_FLAT_POINTS, _FLAT_STEPS = 5, 100
_MOST_RANKS_OF_A_NODE = 8
_CLASS_COUNTS = (2, 3, 4, 5, 10, 100, 1000)
_RANDOM_LANGUAGE_LOSS = 9.5
"""Just under the logarithm of the smallest vocabularies in use."""
_PRINT_LABELS = "Print one batch's labels: all -100 means this."


class Point(NamedTuple):
    """One step, over all the ranks that logged it."""

    line: Line
    step: int | None
    loss: float
    grad_norm: float | None
    rate: float | None
    epoch: float | None
    odd_rank: int | None
    """The one rank whose loss is not finite, where the others' is."""

    @property
    def is_invalid(self) -> bool:
        """The Trainer logs a NaN loss as 0.0."""
        return not math.isfinite(self.loss) or (
            self.loss == 0 and self.grad_norm is not None and not self.grad_norm > 0
        )

    @property
    def when(self) -> str:
        if self.step is not None:
            is_within = self.epoch and self.line.text.lower().lstrip("[").startswith("epoch")
            return f"step {self.step}" + (f" of epoch {self.epoch:g}" if is_within else "")
        return f"line {self.line.number}" if self.epoch is None else f"epoch {self.epoch:g}"

    def global_step(self, history: Sequence["Point"]) -> int | None:
        """Return the step, estimating it from the Trainer state's loss curve if the log gives only the epoch."""
        if self.step is not None or not (self.epoch and history and history[-1].step and history[-1].epoch):
            return self.step
        step = self.epoch * history[-1].step / history[-1].epoch
        return round(step) if 0 < step < 1e15 else None


def _point(samples: list[Sample]) -> Point:
    bad = [sample for sample in samples if not math.isfinite(sample.values["loss"])]
    first = (bad or samples)[0]
    loss = first.values["loss"] if bad else statistics.fmean(sample.values["loss"] for sample in samples)
    odd_rank = first.line.rank if len(bad) == 1 < len(samples) else None
    norm, rate, epoch = map(first.values.get, ("grad_norm", "learning_rate", "epoch"))
    return Point(first.line, first.step, loss, norm, rate, epoch, odd_rank)


def loss_curve(run: ParsedRun) -> list[Point]:
    """Ranks that log to files of their own are merged by step. Of other files, the one that says most is taken."""
    files = [list(group) for _, group in groupby(run.samples("loss"), lambda sample: sample.line.file)]
    samples = max(reversed(files), key=len, default=[])
    if len(files) > 1 and len({group[0].line.rank for group in files} - {None}) == len(files):
        steps = [[sample.step or 0 for sample in group] for group in files]
        if all(row[-1] and row == sorted(row) for row in steps):
            samples = sorted(run.samples("loss"), key=lambda sample: sample.step or 0)
    if len({(one.step, one.line.stream) for one in samples}) == 1 and len(samples) > _MOST_RANKS_OF_A_NODE:
        samples = [replace(one, step=None) for one in samples]  # a number that never moves is no step
    by_step = groupby(samples, lambda one: one.line.order if one.step is None else (one.step, one.values.get("epoch")))
    return [_point(list(group)) for _, group in by_step]


def _finite(run: ParsedRun) -> list[Point]:
    return [point for point in loss_curve(run) if not point.is_invalid]


def _precision(run: ParsedRun) -> str:
    """A model's config gives the type that it was saved in, which counts only if the run names none."""
    return run.setting("precision") or run.setting("dtype")


def _level(curve: Sequence[Point]) -> float:
    return statistics.median(point.loss for point in curve)


def non_finite(run: ParsedRun) -> Verdict | None:
    """The loss died, and stayed dead."""
    curve = loss_curve(run)
    has_norms = any(point.grad_norm is not None for point in curve)
    alive = len(curve)
    while alive and (curve[alive - 1].is_invalid or (not has_norms and curve[alive - 1].loss == 0)):
        alive -= 1
    if alive == len(curve):
        return None
    before, dead = [point for point in curve[:alive] if not point.is_invalid], curve[alive:]
    is_zero = before and all(point.loss == 0 and not point.grad_norm for point in dead)
    if is_zero and (len(dead) < 3 or min(point.loss for point in before[-3:]) < 0.05):
        return None  # a small problem may be learned to the last digit
    if all(point.grad_norm == 0 for point in dead):
        return _verdict(
            numerics.LABELS_ALL_MASKED, f"The loss and its gradient are empty from {dead[0].when}.", dead[0]
        )
    if not before:
        return _dead_from_the_start(run, dead)
    return _climb(before, dead[0]) or _sudden_death(run, before, dead[0])


def _verdict(rule: Rule, message: str, bad: Point, *more: Line) -> Verdict:
    return Verdict(rule, message, (bad.line, *more), step=bad.step, rank=bad.odd_rank)


def _dead_from_the_start(run: ParsedRun, dead: list[Point]) -> Verdict | None:
    first, is_fp16 = dead[0], _precision(run) == "fp16" or bool(run.of_kind(Kind.OVERFLOW))
    if first.loss == 0 and first.grad_norm is None and len(dead) < 3:
        return None
    message = f"The loss is {first.loss:g} from {first.when}, the first that was logged."
    masked = Alternative(numerics.LABELS_ALL_MASKED, _PRINT_LABELS)
    if hints := run.of_kind(Kind.NO_LABELS):
        return _verdict(numerics.LABELS_ALL_MASKED, f"{message} No label is left.", first, hints[0].line)
    if hints := run.of_kind(Kind.BAD_INPUT):
        return _verdict(numerics.NAN_IN_DATA, f"{message} The input is suspect.", first, hints[0].line)
    if is_fp16 or (_precision(run) != "bf16" and first.grad_norm is not None):
        echo = [run.settings["precision"].line] if "precision" in run.settings else []
        unsure = Alternative(numerics.NAN_IN_DATA, "The log does not show fp16. If it is off, test the inputs.")
        others = (masked,) * (first.grad_norm is None) + (unsure,) * (not is_fp16)
        verdict = _verdict(
            numerics.FP16_FORWARD_NAN, f"{message} {numerics.FP16_FORWARD_NAN.explanation}", first, *echo
        )
        return replace(verdict, alternatives=others)
    if first.loss == 0 and first.grad_norm is None:
        other = Alternative(numerics.FP16_FORWARD_NAN, "Log the gradient norm: NaN means this, and 0 masked labels.")
        return replace(_verdict(numerics.LABELS_ALL_MASKED, message, first), alternatives=(other,))
    others = (masked, Alternative(numerics.NAN_IN_DATA, "Test one batch's floats, and the weights, with `isfinite`."))
    return replace(_verdict(reading.UNKNOWN, message, first), alternatives=others)


def _climb(curve: list[Point], dead: Point | None) -> Verdict | None:
    """The last stretch, in which the loss or the gradient norm stands well above what came before."""
    width = min(5, max(1, len(curve) // 4))
    low = min(range(len(curve) - width + 1), key=lambda at: _level(curve[at : at + width]))
    floor = _level(curve[low : low + width])
    norms = [point.grad_norm for point in curve[: low + width] if point.grad_norm and math.isfinite(point.grad_norm)]
    usual_norm = statistics.median(norms[-20:]) if norms else math.inf
    recent = [point.loss for point in curve[max(0, low - 20) : low + width]]
    noise = statistics.median(abs(loss - statistics.median(recent)) for loss in recent) if len(recent) > 8 else 0
    ceiling = floor + max(0.15 * abs(floor), min(4 * noise, abs(floor)))
    start = len(curve)
    while start > low + 1 and (
        curve[start - 1].loss > ceiling or 4 * usual_norm < (curve[start - 1].grad_norm or 0) < math.inf
    ):
        start -= 1
    rise = curve[start:]
    if not rise or (len(rise) == 1 and rise[0].loss < 2 * floor and (rise[0].grad_norm or 0) < 10 * usual_norm):
        return None
    end = f", and is {dead.loss:g} at {dead.when}" if dead else ""
    peak = max(point.loss for point in rise)
    message = f"The loss was down to {floor:.3g}. From {rise[0].when} it climbs to {peak:.3g}{end}."
    rate = f" than {rise[0].rate:g}" if rise[0].rate else ""
    fix = f"Resume from before {rise[0].when}, with a lower learning rate{rate}, a warm-up and gradient clipping."
    verdict = _verdict(numerics.LOSS_DIVERGENCE, message, rise[0], curve[start - 1].line, (dead or rise[-1]).line)
    return replace(verdict, fix=fix)


def _sudden_death(run: ParsedRun, before: list[Point], dead: Point) -> Verdict:
    message = f"The loss is {before[-1].loss:.3g} at {before[-1].when}, and {dead.loss:g} from {dead.when} on."
    since = before[max(0, len(before) - 2)].line
    hints = [
        event.line
        for event in run.of_kind(Kind.BAD_INPUT)
        if event.line.file != since.file or event.line.order > since.order
    ]
    verdict = _verdict(numerics.NAN_IN_DATA, f"{message} Nothing led up to it.", dead, before[-1].line, *hints[:1])
    if hints:
        return replace(verdict, rank=dead.odd_rank if hints[0].rank is None else hints[0].rank)
    if len(before) == 1 and _precision(run) == "fp16":
        other = Alternative(numerics.LOSS_DIVERGENCE, "If bf16 turns NaN too, lower the learning rate.")
        return replace(verdict, rule=numerics.FP16_FORWARD_NAN, message=message, alternatives=(other,))
    other = Alternative(numerics.LOSS_DIVERGENCE, "Log every step, with another data order: bad data moves the step.")
    return replace(verdict, alternatives=(other,))


def _last_training(curve: list[Point]) -> list[Point]:
    """Folds, trials and stages each count from the start again, with the loss of a new model."""
    for at in range(len(curve) - 1, 0, -1):
        earlier, later = ((point.epoch or 0, point.step or 0) for point in curve[at - 1 : at + 1])
        if later < earlier and curve[at - 1].loss * 1.5 < curve[at].loss < curve[0].loss * 1.5:
            return curve[at:]
    return curve


def _is_running_sum(curve: list[Point]) -> bool:
    """A "total loss" is either the sum of a step's losses, or that of all the steps of an epoch so far."""
    is_rising = all(earlier.loss < later.loss or earlier.epoch != later.epoch for earlier, later in pairwise(curve))
    return is_rising and "total" in curve[-1].line.text.lower()


def divergence(run: ParsedRun) -> Verdict | None:
    """The loss has climbed and is still finite."""
    curve = _last_training(_finite(run))
    if len(curve) < 5 or _is_running_sum(curve):
        return None
    width = min(5, len(curve) // 3)
    start, end = _level(curve[:width]), _level(curve[-width:])
    floor = min(_level(curve[at : at + width]) for at in range(len(curve) - width + 1))
    has_lost_most = end > 2 * floor and end > floor + max(1, 0.4 * (start - floor))
    is_recovering = curve[-1].loss < floor + 0.3 * (end - floor)
    return _climb(curve, None) if floor > 0 and has_lost_most and not is_recovering else None


def endless_overflow(run: ParsedRun) -> Verdict | None:
    if lines := _scale_at_minimum(run) or _all_skipped(run) or _only_overflows(run):
        return Verdict(numerics.FP16_OVERFLOW_PERSISTENT, "", lines)
    curve = loss_curve(run)
    finite = [at for at, point in enumerate(curve) if point.grad_norm is None or math.isfinite(point.grad_norm)]
    bad = curve[finite[-1] + 1 :] if finite else curve
    if len(bad) < 5 or _span(bad) < _SETTLING_STEPS:
        return None
    message = f"The gradient norm is never finite from {bad[0].when} on, while the loss is."
    rule = reading.UNKNOWN if _precision(run) == "bf16" else numerics.FP16_OVERFLOW_PERSISTENT
    return _verdict(rule, message, bad[0], bad[-1].line)


def _scale_at_minimum(run: ParsedRun) -> tuple[Line, ...]:
    """Under bf16 the scale is always 1, and Megatron may log -1."""
    scales = [sample for sample in run.samples("loss_scale") if sample.values["loss_scale"] > 0]
    values = [sample.values["loss_scale"] for sample in scales]
    has_fallen = len(values) > 3 and values[-1] <= 1 < max(values)
    has_vanished = values and values[-1] < _LEAST_SCALE and run.of_kind(Kind.OVERFLOW)
    return (scales[0].line, scales[-1].line) if has_fallen or has_vanished else ()


def _all_skipped(run: ParsedRun) -> tuple[Line, ...]:
    """By DeepSpeed's count of skipped steps."""
    samples = run.series.get("skipped", [])[-2:]
    if len(samples) < 2:
        return ()
    steps = (samples[1].step or 0) - (samples[0].step or 0)
    before, now = (sample.values["skipped"] for sample in samples)
    return (samples[1].line, samples[0].line) if now > _SETTLING_STEPS and now - before >= 0.9 * steps > 0 else ()


def _only_overflows(run: ParsedRun) -> tuple[Line, ...]:
    """A log that begins when the scale is already at its minimum."""
    since = max((sample.line.order for sample in run.samples("loss", "skipped")), default=-1)
    lines = [event.line for event in run.of_kind(Kind.OVERFLOW) if event.line.order > since]
    scales = [sample.values["loss_scale"] for sample in run.samples("loss_scale") if sample.line.order > since]
    is_stuck = len(scales) > _SETTLING_STEPS and max(scales[-_SETTLING_STEPS:]) <= 1
    return (lines[0], lines[-1]) if lines and is_stuck else ()


def _span(curve: list[Point]) -> int:
    """How many steps it covers, at least."""
    return max(len(curve), (curve[-1].step or 0) - (curve[0].step or 0))


def flat(run: ParsedRun) -> Verdict | None:
    curve = _finite(run)
    if len(curve) < _FLAT_POINTS:
        return None
    losses, third = [point.loss for point in curve], len(curve) // 3
    early, late = statistics.fmean(losses[:third]), statistics.fmean(losses[-third:])
    noise = 2 * statistics.pstdev(losses[third:]) * math.sqrt(2 / third)
    if late < 0.1 or abs(early - late) > min(0.05 * early, max(0.01 * early, noise)) or losses[0] > 1.3 * late:
        return None
    reason = _why_flat(run, curve, late)
    if not reason and not (_is_whole_training(run, curve) and early - late + noise < 0.04 * early):
        return None
    message = f"The loss stays near {late:.3g} from {curve[0].when} to {curve[-1].when}. {reason}"
    return _verdict(numerics.LOSS_NOT_DECREASING, message.rstrip(), curve[0], curve[-1].line)


def _is_long(curve: list[Point]) -> bool:
    return _span(curve) >= _FLAT_STEPS or (curve[-1].epoch or 0) - (curve[0].epoch or 0) >= 1


def _is_whole_training(run: ParsedRun, curve: list[Point]) -> bool:
    """The tail of a run that has converged is flat too."""
    is_from_the_start = (curve[0].step or 0) < _span(curve) / 4 and (curve[0].epoch or 0) <= 1
    return is_from_the_start and _is_long(curve) and len(curve) >= 2 * _FLAT_POINTS and not run.of_kind(Kind.RESUME)


def _why_flat(run: ParsedRun, curve: list[Point], level: float) -> str:
    rates = [sample.values["learning_rate"] for sample in run.samples("learning_rate")]
    is_settling = _precision(run) == "fp16" and _span(curve) <= _SETTLING_STEPS  # the schedule waits for that
    if len(rates) > 2 and not any(rates[1:]) and not is_settling:
        return "The learning rate is 0."
    if all(point.grad_norm == 0 for point in curve):
        return "The gradient norm is 0."
    if not _is_long(curve) or statistics.pstdev(point.loss for point in curve[1:]) > 0.025 * level:
        return ""  # a healthy loss passes through ln(3) and ln(5) too
    for count in (run.number("classes") or 2, *_CLASS_COUNTS):
        if count > 1 and abs(level / math.log(count) - 1) < 0.015:
            return f"That is ln({count:.0f}): the loss of guessing among {count:.0f} classes."
    return ""


def _goes_on(earlier: Point, later: Point) -> bool:
    """Whether a counter shows that the later point is of the same training, not of a new one."""
    counters = ((earlier.step, later.step), (earlier.epoch, later.epoch))
    return any(then and now and now > 0.8 * then for then, now in counters)


def lost_weights(whole: ParsedRun) -> Verdict | None:
    """Takes all attempts: the loss before a resume is the measure of the loss after it."""
    resumes = whole.of_kind(Kind.RESUME) or whole.of_kind(Kind.LOAD, Kind.RESTART)
    if not resumes:
        return None
    resume, is_certain = resumes[-1].line, Kind.RESUME in resumes[-1].kinds
    curve = [_point([sample]) for sample in whole.samples("loss") if math.isfinite(sample.values["loss"])]
    before = [point for point in curve if point.line.order <= resume.order]
    after = curve[len(before) :][:2]
    if not after:
        return None
    now = min(point.loss for point in after)
    if not is_certain and not (before and _goes_on(before[-1], after[0])):
        return None
    if before:
        then, start = _level(before[-5:]), before[0].loss
        usual = max(point.loss for point in before[len(before) > 1 :][-4:])
        is_lost = then > 0 and now > max(1.3 * then, usual, then + 0.5 * (start - then), then + min(0.5, 0.5 * start))
        message = f"The loss was {then:.3g} before the resume, and is {after[0].loss:.3g} after it."
    else:
        is_late = (
            (after[0].step or 0) > _FLAT_STEPS
            or (after[0].epoch or 0) > 0.2
            or bool(re.search(r"(?:step.|checkpoint-)[1-9]\d\d", resume.text))
        )
        is_lost = is_late and now > _RANDOM_LANGUAGE_LOSS
        message = f"After the resume the loss is {after[0].loss:.3g}, as that of an untrained language model is."
    if not is_lost:
        return None
    verdict = _verdict(resuming.WEIGHTS_NOT_RESTORED, message, after[0], resume, *(point.line for point in before[-1:]))
    other = Alternative(reading.UNKNOWN, "If the loss was as high before the save, nothing was lost.")
    return replace(verdict, alternatives=() if before else (other,))


def last_step_failed(run: ParsedRun, error: Event) -> Verdict | None:
    """A script that stops at the first NaN never logs it."""
    curve = _finite(run)
    step = re.search(r"(?i)\b(?:step|iteration)[ =:#]{1,3}(\d{1,12})", error.line.text)
    dead = Point(error.line, int(step[1]) if step else None, math.nan, None, None, None, None)
    if not curve:
        return _dead_from_the_start(run, [dead])
    return _climb(curve, dead) or _sudden_death(run, curve, dead)
