"""Tell the event that began a failure from the cascade and the teardown.

In order: a rank's own error, a telling line of native code, a death by signal, a hang, a fault that the metrics
show, a stop from outside, and last whatever shows only that the run failed.
"""

from collections.abc import Iterable
from dataclasses import replace

from shardmend.findings.action import Action
from shardmend.findings.causes import reading, resuming
from shardmend.findings.formatting import shorten
from shardmend.logs import attempts, curves, endings, hangs, kills, speed
from shardmend.logs.detect import checkpoint_errors as checkpoints
from shardmend.logs.notices import TURNING_POINTS
from shardmend.logs.parse.events import Event, Kind, ParsedRun
from shardmend.logs.signs.paraphrases import paraphrased
from shardmend.logs.signs.table import VAGUE, explained, recognised
from shardmend.logs.verdict import Verdict
from shardmend.logs.wording import says

_MOST_EXPLAINED = 16
_ORDINARY = ("KeyError", "AttributeError", "TypeError", "NameError", "IndexError", "FileNotFoundError")
"""These mean what they say, even if they mention NCCL."""
_BAD_NUMBERS = (curves.non_finite, curves.endless_overflow, curves.divergence)
_POOR_PROGRESS = (speed.swapping, curves.flat, speed.bottleneck)


def judge(whole: ParsedRun, attempt: ParsedRun, live: ParsedRun) -> Verdict | None:
    """`attempt` is the last attempt of `whole`, and `live` is that less the errors that it outlived."""
    verdict = _crash(live, attempt) or hangs.stale_lock(live) or hangs.hang(live) or hangs.silent_start(live)
    if verdict is None or (verdict.rule is reading.UNKNOWN and _is_vague(verdict.event)):
        verdict = _by_last_warning(live) or verdict
    if verdict and verdict.rule is reading.UNKNOWN and verdict.event:
        verdict = _after_bad_numbers(verdict.event, attempt) or verdict
    verdict = verdict or _wrong_weights(whole, attempt) or _first(rule(attempt) for rule in _BAD_NUMBERS)
    stop = kills.from_outside(live)
    verdict = verdict or (None if stop else _unexplained(live, attempt) or endings.last_words(live))
    if verdict:
        return verdict
    # People and time limits stop the runs that get nowhere.
    slow = _first(rule(attempt) for rule in _POOR_PROGRESS)
    return replace(slow, evidence=(*slow.evidence, stop.evidence[0])) if slow and stop else slow or stop


def _after_bad_numbers(error: Event, run: ParsedRun) -> Verdict | None:
    """An error that says NaN, or that comes once the loss is NaN, only followed that."""
    history = curves.non_finite(run)
    if Kind.NON_FINITE in error.kinds:
        history = history or curves.last_step_failed(run, error)
        history = history and replace(history, event=error)
    return history and replace(history, evidence=(*history.evidence, error.line))


def _in_time(events: Iterable[Event]) -> list[Event]:
    """Within a file, the order of lines holds. Across files there are only clocks, if each file has one."""
    listed = list(events)
    if len({event.line.file for event in listed}) > 1 and all(event.line.time for event in listed):
        return sorted(listed, key=lambda event: event.line.time or 0)
    return listed


def _distinct(events: Iterable[Event]) -> list[Event]:
    """The first of each set of ranks that say the same."""
    firsts: dict[object, Event] = {}
    for event in _in_time(events):
        firsts.setdefault((event.text, event.frames), event)
    return list(firsts.values())


def _is_own(error: Event) -> bool:
    return error.kinds.isdisjoint((Kind.SECONDARY, Kind.TIMEOUT, Kind.STOP))


def _is_vague(error: Event | None) -> bool:
    if error is None or not _is_own(error) or not error.frames:
        return True
    return says(error.text, *VAGUE) and error.telling[-1].name not in _ORDINARY


def _first(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    return next(filter(None, verdicts), None)


def _crash(run: ParsedRun, attempt: ParsedRun) -> Verdict | None:
    errors = _distinct(event for event in run.of_kind(Kind.EXCEPTION) if not event.is_ignored)
    if not run.posts and any(event.is_uncaught and _is_own(event) for event in errors):
        errors.sort(key=lambda event: not event.is_uncaught)
    vague: list[Event] = []
    for error in errors:
        if verdict := recognised(error, run):
            return _fullest(verdict, errors, run)
        if error.name and not _is_vague(error) and not recognised(error, run, vague=True):
            return _by_warning([error], attempt) or paraphrased(error, run) or _unknown(error)
        vague.append(error)
    if verdict := _by_message(run):
        return _raised_as(verdict, vague)
    others = run.of_kind(Kind.SECONDARY, Kind.TIMEOUT, Kind.STOP)[:8]
    return _by_warning([*vague, *others], attempt) or _by_vague(vague, run)


def _raised_as(verdict: Verdict, vague: list[Event]) -> Verdict:
    """A line of native code has no rank and no frames, but the error that it led to has."""
    error = next((error for error in vague if _is_own(error) and error.frames), None)
    if error is None or verdict.evidence[0].rank not in (None, error.line.rank):
        return verdict
    return replace(verdict, evidence=(*verdict.evidence, error.line), event=error)


def _fullest(verdict: Verdict, errors: list[Event], run: ParsedRun) -> Verdict:
    """An error may be quoted before its traceback, or come without the frames that another rank printed."""
    first = verdict.event
    if first is None or first.frames:
        return verdict
    same = (error for error in errors if error.frames and error.line.text[:50] in first.text)
    return _first(recognised(error, run) for error in same) or verdict


def _by_message(run: ParsedRun) -> Verdict | None:
    lines = _distinct(event for event in run.of_kind(Kind.MESSAGE) if not _is_warning(event))
    return _first(recognised(event, run) for event in lines)


def _by_last_warning(run: ParsedRun) -> Verdict | None:
    """Healthy runs warn too, so a warning is the cause only of a failure that nothing else explains."""
    has_failed = any(
        event.code or event.name or Kind.TIMEOUT in event.kinds for event in run.events if not event.is_ignored
    )
    has_failed = has_failed or not (run.of_kind(Kind.FINISH, Kind.COMPLETION_MESSAGE) or run.has_trained)
    lines = _distinct(event for event in run.events if Kind.MESSAGE in event.kinds or event.is_ignored)
    verdict = _first(recognised(event, run) for event in lines) if has_failed else None
    return verdict and _raised_as(verdict, [error for error in run.of_kind(Kind.EXCEPTION) if not error.is_ignored])


def _is_warning(event: Event) -> bool:
    return event.is_ignored or (not event.name and says(event.text[:200], "warning", "[W", "retry", " INFO ", "[INFO"))


def _by_warning(errors: list[Event], attempt: ParsedRun) -> Verdict | None:
    warnings = _distinct(attempt.of_kind(Kind.MESSAGE))
    for error in errors[:_MOST_EXPLAINED]:
        if verdict := _first(explained(error, warning, attempt) for warning in warnings):
            return replace(verdict, evidence=(*verdict.evidence, error.line), event=error)
    return None


def _by_vague(errors: list[Event], run: ParsedRun) -> Verdict | None:
    verdict = _first(
        recognised(event, run, vague=True) for event in [*errors, *run.of_kind(Kind.MESSAGE)] if not _is_warning(event)
    )
    own = [error for error in errors if _is_own(error)]
    return verdict or kills.by_signal(run) or (paraphrased(own[0], run) or _unknown(own[0]) if own else None)


def _unknown(error: Event) -> Verdict:
    last = error.telling[-1]
    is_wrapper = says(last.line.text, *VAGUE, *TURNING_POINTS[Kind.SECONDARY], "Caught ")
    root = error.origin if is_wrapper else last
    if not root.name and root.frames:
        return Verdict(reading.UNKNOWN, "The log ends inside a traceback, before its error.", (root.line,), error)
    return Verdict(
        reading.UNKNOWN,
        f"This error came first, and is not a known one: {shorten(root.line.text.strip())}",
        (root.line,),
        error,
    )


def _wrong_weights(whole: ParsedRun, run: ParsedRun) -> Verdict | None:
    lost = curves.lost_weights(whole)
    if lost and (path := checkpoints.find_checkpoint_path(None, whole)):
        lost = replace(lost, actions=(Action("check", (path,)),))
    return _skipped_keys(run, lost) or lost


def _skipped_keys(run: ParsedRun, lost: Verdict | None) -> Verdict | None:
    """A load that is not strict only warns, and then trains a model that got none of its weights."""
    warnings = run.of_kind(Kind.KEYS_MISSED)[:50]
    prefix = checkpoints.key_prefix(" ".join(event.text for event in warnings))
    if prefix is None:
        return None
    evidence = (*(event.line for event in warnings[:2]), *(lost.evidence[:1] if lost else ()))
    return checkpoints.with_prefix(Verdict(resuming.KEY_PREFIX, "", evidence), prefix)


def _unexplained(run: ParsedRun, attempt: ParsedRun) -> Verdict | None:
    exits = [event for event in run.of_kind(Kind.EXIT) if event.code]
    traces = [event for event in run.of_kind(Kind.SECONDARY, Kind.NATIVE) if not _is_warning(event)]
    if natives := [event for event in traces if Kind.SECONDARY not in event.kinds]:
        return _unknown(natives[0])
    if not (exits or traces):
        return None
    # The steps that seemed to come after it were only buffered output.
    outlived = [error for error in attempt.of_kind(Kind.EXCEPTION) if _is_own(error) and not error.is_ignored]
    if exits and outlived and not attempts.Timeline(attempt).went_far_after(outlived[-1].line):
        return recognised(outlived[-1], attempt, vague=True) or _unknown(outlived[-1])
    return Verdict(
        reading.UNKNOWN,
        "The run failed, but this input holds only what followed: the first error is not in it.",
        tuple(event.line for event in [*exits[:1], *traces[:1]]),
        fix="Add the stderr of every node. With torchrun, `--tee 3 --log-dir DIR` keeps each rank's.",
    )
