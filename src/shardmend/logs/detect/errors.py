"""Detects the error that began a failure, among the secondary errors that it caused."""

from collections.abc import Iterable
from dataclasses import replace

from shardmend.logs.attempts import RunViews
from shardmend.logs.detect import signatures
from shardmend.logs.parse.events import Event, Kind, ParsedRun
from shardmend.logs.parse.patterns import matches
from shardmend.logs.ranking import Candidates, Tier
from shardmend.logs.verdict import Verdict

_MAX_ERRORS_TO_EXPLAIN = 16
_MAX_SECONDARY_TO_EXPLAIN = 8
_QUOTED_CHARS = 50


def detect(views: RunViews) -> Candidates:
    """Propose causes for the first specific error or, if all errors are vague, from the lines around them."""
    run = views.unrecovered
    errors = _distinct(event for event in run.of_kind(Kind.EXCEPTION) if not event.is_ignored)
    if not run.markdown_files and any(error.is_uncaught and error.is_primary for error in errors):
        errors.sort(key=lambda error: not error.is_uncaught)
    for error in errors:
        if verdict := signatures.recognize([error], run):
            return {Tier.KNOWN_ERROR: _with_full_traceback(verdict, errors, run)}
        if error.name and not error.is_vague and not signatures.recognize([error], run, allow_vague=True):
            return {
                Tier.ERROR_EXPLAINED_BY_WARNING: _explain_by_warning([error], views.last_attempt),
                Tier.OTHER_ERROR: _guess_or_quote(error, run),
            }
    messages = [event for event in run.of_kind(Kind.KNOWN_MESSAGE) if not event.is_warning]
    secondary = run.of_kind(Kind.SECONDARY, Kind.TIMEOUT, Kind.STOP)[:_MAX_SECONDARY_TO_EXPLAIN]
    not_warnings = [error for error in errors if not error.is_warning]
    primary = next((error for error in errors if error.is_primary), None)
    return {
        Tier.KNOWN_MESSAGE: _attach_error(signatures.recognize(_distinct(messages), run), errors),
        Tier.VAGUE_ERROR_EXPLAINED_BY_WARNING: _explain_by_warning([*errors, *secondary], views.last_attempt),
        Tier.KNOWN_VAGUE_ERROR: signatures.recognize([*not_warnings, *messages], run, allow_vague=True),
        Tier.OTHER_VAGUE_ERROR: _guess_or_quote(primary, run) if primary else None,
        Tier.KNOWN_WARNING: _known_warning(run),
    }


def _distinct(events: Iterable[Event]) -> list[Event]:
    """Return the first copy of each error. Several files are ordered by their clocks, if every event has a time."""
    ordered = list(events)
    if len({event.line.file for event in ordered}) > 1 and all(event.line.time for event in ordered):
        ordered.sort(key=lambda event: event.line.time or 0)
    firsts: dict[object, Event] = {}
    for event in ordered:
        firsts.setdefault((event.text, event.frames), event)
    return list(firsts.values())


def _guess_or_quote(error: Event, run: ParsedRun) -> Verdict:
    return signatures.paraphrase(error, run) or signatures.unknown_error(error)


def _with_full_traceback(verdict: Verdict, errors: list[Event], run: ParsedRun) -> Verdict:
    """Prefer a copy of the error that has frames. It may be quoted before its traceback, or printed by another rank."""
    first = verdict.event
    if first is None or first.frames:
        return verdict
    copies = (error for error in errors if error.frames and error.line.text[:_QUOTED_CHARS] in first.text)
    return signatures.recognize(copies, run) or verdict


def _attach_error(verdict: Verdict | None, errors: list[Event]) -> Verdict | None:
    """Add the error that a line of native code led to, because only the error has a rank and frames."""
    error = next((error for error in errors if error.is_primary and error.frames), None)
    if verdict is None or error is None or verdict.evidence[0].rank not in (None, error.line.rank):
        return verdict
    return replace(verdict.with_evidence(error.line), event=error)


def _explain_by_warning(errors: list[Event], run: ParsedRun) -> Verdict | None:
    """Find a warning that is harmless by itself, but whose signature makes it the cause of one of these errors."""
    warnings = [
        (signature, warning)
        for warning in _distinct(run.of_kind(Kind.KNOWN_MESSAGE))
        for signature in signatures.signatures_in(warning.text)
        if signature.only_before
    ]
    for error in errors[:_MAX_ERRORS_TO_EXPLAIN]:
        for signature, warning in warnings:
            if matches(error.text, *signature.only_before) and (verdict := signatures.apply(signature, warning, run)):
                return replace(verdict.with_evidence(error.line), event=error)
    return None


def _known_warning(run: ParsedRun) -> Verdict | None:
    """Find a warning or an ignored exception that matches a signature, if the run failed or never trained."""
    not_ignored = [event for event in run.events if not event.is_ignored]
    has_failed = any(event.code or event.name or Kind.TIMEOUT in event.kinds for event in not_ignored)
    if not has_failed and (run.finishes or run.has_trained):
        return None
    warnings = _distinct(event for event in run.events if Kind.KNOWN_MESSAGE in event.kinds or event.is_ignored)
    errors = [event for event in not_ignored if Kind.EXCEPTION in event.kinds]
    return _attach_error(signatures.recognize(warnings, run), errors)
