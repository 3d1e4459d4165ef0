"""A story in words, on one screen. The terminal and the report show the same paragraphs."""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.doctor.story import RunDiagnosis
from shardmend.findings.causes import reading
from shardmend.findings.finding import Finding, only_errors, sort_by_severity
from shardmend.findings.formatting import format_count, format_names, shorten
from shardmend.logs.diagnosis import cause_id

WIDTH = 100
_MARGIN = 9
_MOST_ERRORS = 3
_MOST_WARNINGS = 2
_MOST_SKIPPED = 5
_MOST_COMMANDS = 3
_SAYS_WHAT_WAS_SKIPPED = ("run-unchecked", "log-unchecked", "lint-unchecked")


class Paragraph(NamedTuple):
    lead: str = ""
    text: str = ""
    colour: str | None = None
    is_verbatim: bool = False
    """A command or a line of a log, which is never broken."""

    def rows(self) -> list[tuple[str, str]]:
        """Each with its lead, or with as many spaces."""
        if self.is_verbatim or not self.text:
            return [
                (
                    self.lead and f"{self.lead}:".ljust(_MARGIN),
                    " " * _MARGIN * bool(self.text and not self.lead) + self.text,
                )
            ]
        rows = textwrap.wrap(self.text, WIDTH - _MARGIN, break_long_words=False, break_on_hyphens=False)
        lead = f"{self.lead}: ".ljust(_MARGIN) if self.lead else ""
        return [(lead, row) if lead and not at else ("", " " * _MARGIN + row) for at, row in enumerate(rows)]


def paragraphs(story: RunDiagnosis) -> list[Paragraph]:
    blocks = [_what_happened(story), _what_is_safe(story), _other_findings(story), _skipped(story), _to_type(story)]
    return [one for block in map(list, blocks) if block for one in [Paragraph(), *block]][1:]


def _where(finding: Finding) -> str:
    if not finding.file or finding.file in finding.message:
        return ""
    return f"{finding.file}:{finding.line}: " if finding.line else f"{finding.file}: "


def _what_happened(story: RunDiagnosis) -> Iterator[Paragraph]:
    cause, failure = story.cause, story.failure
    run = {".": "this folder", "-": "stdin"}.get(story.evidence.paths[0], story.evidence.paths[0])
    if cause is None:
        warnings = sum(found.severity == "warning" for found in story.findings)
        tally = f", with {format_count(warnings, 'warning')}" * bool(warnings)
        if story.status == "healthy":
            yield Paragraph(
                "healthy", f"{run}: no fault in {_looked_at(story)}{tally}", "yellow" if tally else "green", True
            )
        else:
            yield Paragraph("unsure", f"{run}: no fault was seen, but not all of it can be read", "yellow", True)
        return
    verdict = failure.verdict if failure else None
    is_logged = story.is_cause_logged
    host = f" ({failure.host})" if failure and failure.host and is_logged else ""
    place = f", on rank {cause.rank}{host}" if cause.rank is not None and is_logged else ""
    yield Paragraph(story.status, f"{story.cause_id}{place}, in {run}", "red", True)
    yield Paragraph("", _where(cause) * (not is_logged) + cause.message)
    for line in verdict.evidence[:1] if verdict else ():
        where = f"{line.file}:{line.number}" if line.number else line.file
        yield Paragraph("log", f"{where}: {shorten(' '.join(line.text.split()), 160)}", is_verbatim=True)
    own = [frame for frame in verdict.event.stack if frame.package is None] if verdict and verdict.event else []
    for frame in own[-1:] if cause.id == reading.UNKNOWN.id else ():
        yield Paragraph(
            "", shorten(f"at {frame.file}:{frame.line} in {frame.function}: {frame.code}"), is_verbatim=True
        )
    if cause.fix:
        yield Paragraph("fix", cause.fix)
    for rule, test in verdict.alternatives[:1] if verdict and is_logged and verdict.rule.id == cause.id else ():
        yield Paragraph("", f"{'Something else' if rule is reading.UNKNOWN else cause_id(rule)} fits too. {test}")


def _looked_at(story: RunDiagnosis) -> str:
    evidence = story.evidence
    counts = {
        "log": len(evidence.log.run.files) if evidence.log else 0,
        "Trainer state": int(bool(evidence.history)),
        "config": len(evidence.linted.report.files) if evidence.linted else 0,
        "checkpoint": sum(path not in evidence.saves.exports for path in story.reports),
        "export": sum(path in evidence.saves.exports for path in story.reports),
    }
    return ", ".join(format_count(count, noun) for noun, count in counts.items() if count) or "what could be read"


def summary_of(report: CheckReport) -> str:
    ranks = [format_count(report.world_size, "rank")] if report.world_size else []
    return ", ".join([report.layout, *ranks, *([] if report.step is None else [f"step {report.step}"])])


def _what_is_safe(story: RunDiagnosis) -> Iterator[Paragraph]:
    safe = story.safe
    for path, report in story.reports.items():
        is_export = path in story.evidence.saves.exports
        if report.status == "lost" and not story.is_spoilt and (not safe or story.is_lost or is_export):
            rest = "" if report.lost_complete else ", and others that cannot be named"
            names = format_names(report.lost) + rest if report.lost else "weights that cannot be named"
            fill = " Only an older checkpoint or the base model can stand in: name it after the run." * (not safe)
            yield Paragraph("lost", f"{names}: no file of {path} holds them whole.{fill}", "red")
            break
    if safe:
        unchecked = safe.labels.get("unchecked", 0)
        tested = f"read, but {unchecked:,} have no checksum" if unchecked else "verified by checksum"
        weights = f"Its weights are {tested}" if safe.labels else "Its files are complete, and its data was not read"
        use = "it can be resumed from" if safe.resumable else "it has no optimizer state to resume with"
        spared = " The damage spares what training resumes from." * (safe.status != "healthy")
        yield Paragraph("safe", f"{safe.path} ({summary_of(safe)}).{spared} {weights}; {use}.", "green")
    elif whole := [one for one in story.reports.values() if one.status == "recoverable" and not story.is_spoilt]:
        yield Paragraph("safe", f"No checkpoint as it is. Every weight of {whole[0].path} can be recovered.", "yellow")
    elif story.evidence.saves.checkpoints and story.cause:
        yield Paragraph("safe", "No checkpoint of this run.", "red")


def _other_findings(story: RunDiagnosis) -> Iterator[Paragraph]:
    found = [one for one in sort_by_severity(story.findings) if one != story.cause and one.severity != "note"]
    errors = only_errors(found)
    shown = [*errors[:_MOST_ERRORS], *found[len(errors) :][:_MOST_WARNINGS]]
    for finding in shown:
        fix = f" {finding.fix}" if finding.fix else ""
        colour = "red" if finding.severity == "error" else "yellow"
        yield Paragraph(finding.severity, f"{_where(finding)}{finding.message}{fix} [{finding.id}]", colour)
    if len(found) > len(shown):
        yield Paragraph("", f"... and {len(found) - len(shown):,} more. --json lists all.")


def _skipped(story: RunDiagnosis) -> Iterator[Paragraph]:
    notes = [
        one for one in sort_by_severity(story.findings) if one.severity == "note" and one.id in _SAYS_WHAT_WAS_SKIPPED
    ]
    notes.sort(key=lambda note: ("--quick" not in note.message, note.id != _SAYS_WHAT_WAS_SKIPPED[0]))
    for at, note in enumerate(notes[:_MOST_SKIPPED]):
        yield Paragraph("" if at else "unseen", f"{_where(note)}{note.message}")
    if len(notes) > _MOST_SKIPPED:
        yield Paragraph("", f"... and {len(notes) - _MOST_SKIPPED:,} more. --json lists all.")


def _to_type(story: RunDiagnosis) -> Iterator[Paragraph]:
    for at, (line, purpose) in enumerate(list(story.commands.items())[:_MOST_COMMANDS]):
        yield Paragraph("Or" if at else "Next", line, is_verbatim=True)
        yield Paragraph("", f"({purpose})")
    if story.resume:
        yield Paragraph("Resume", story.resume, is_verbatim=True)
