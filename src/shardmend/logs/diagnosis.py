"""The way into this package: from paths to a diagnosis, with all that it rests on."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from shardmend.findings.causes import reading
from shardmend.findings.errors import UnreadableError
from shardmend.findings.finding import Finding, Rule
from shardmend.findings.formatting import format_count, format_names, shorten
from shardmend.logs import attempts, blame, curves
from shardmend.logs.detect.checkpoint_errors import find_checkpoint_path
from shardmend.logs.detect.out_of_memory import GpuMemory, parse_gpu_memory
from shardmend.logs.judge import judge
from shardmend.logs.parse.events import Event, Kind, Line, ParsedRun
from shardmend.logs.parse.sources import find_sources
from shardmend.logs.reader import Reader
from shardmend.logs.signs.table import recognised
from shardmend.logs.verdict import Verdict

_MOST_EVIDENCE = 5
_MAX_GPU_GIB = 4096


@dataclass(frozen=True)
class Diagnosis:
    run: ParsedRun
    """The events, metric series, versions, settings and dumps of all attempts."""
    verdict: Verdict | None
    """None for a healthy run."""
    rank: int | None
    host: str | None
    same_ranks: tuple[int, ...]
    """All the ranks that had the first error."""
    followers: int
    """How many other errors merely followed."""
    notes: tuple[Finding, ...]

    @property
    def cause(self) -> str:
        return "none" if self.verdict is None else cause_id(self.verdict.rule)

    @property
    def findings(self) -> tuple[Finding, ...]:
        verdict = self.verdict
        if verdict is None:
            return self.notes
        first = verdict.evidence[0]
        found = verdict.rule(verdict.message, first.file, fix=verdict.fix, rank=self.rank)
        return (replace(found, line=first.number or None), *self.notes)

    @cached_property
    def last_attempt(self) -> ParsedRun:
        """Return the part of the run after its last restart."""
        return attempts.last_attempt(self.run)

    @cached_property
    def loss_curve(self) -> list[curves.Point]:
        """Return the loss at each logged step of all attempts."""
        return curves.loss_curve(self.run)

    @cached_property
    def last_attempt_curve(self) -> list[curves.Point]:
        """Return the loss at each logged step of the last attempt."""
        return curves.loss_curve(self.last_attempt)

    @cached_property
    def loss_fault(self) -> Verdict | None:
        """Return the fault that corrupted the weights, even if a later crash or time limit is the verdict."""
        if self.verdict is None or self.verdict.rule.corrupts_weights:
            return self.verdict
        fault = curves.non_finite(self.last_attempt) or curves.divergence(self.last_attempt)
        if fault and (fault.rule.corrupts_weights or fault.rule is reading.UNKNOWN):
            return fault
        return None

    def first_bad_step(self, history: Sequence[curves.Point] = ()) -> int | None:
        """Return the global step at which `loss_fault` began. `history` is the Trainer state's loss curve.

        The step is unknown where the log counts steps from zero in each epoch, because checkpoints do not.
        """
        if self.loss_fault is None:
            return None
        for earlier, later in pairwise(self.loss_curve):
            if (earlier.step or 0) > (later.step or 0) and earlier.epoch != later.epoch:
                return None
        for point in self.loss_curve:
            if point.line == self.loss_fault.evidence[0]:
                return point.global_step(history)
        return self.loss_fault.step

    @cached_property
    def checkpoint_path(self) -> str | None:
        """Return the checkpoint that the error names or that the run last loaded, as the log printed it."""
        return find_checkpoint_path(self.verdict.event if self.verdict else None, self.run)

    @property
    def gpu_memory(self) -> GpuMemory | None:
        """Return what the first error says about GPU memory, or None if it gives no plausible capacity."""
        if self.verdict is None or self.verdict.event is None:
            return None
        usage = parse_gpu_memory(self.verdict.event.text)
        return usage if usage.capacity_gib and 1 <= usage.capacity_gib <= _MAX_GPU_GIB else None

    @property
    def world_size_in_file_name(self) -> int | None:
        """Return the number of ranks in the file name that the error quotes. verl names its shards that way."""
        match = self.verdict and re.search(r"_world_size_(\d{1,9})_rank_", self.verdict.evidence[0].text)
        return int(match[1]) if match else None

    def to_json(self) -> dict[str, object]:
        verdict = self.verdict or Verdict(reading.UNKNOWN, "", ())
        return {
            "cause": self.cause,
            "rank": self.rank,
            "host": self.host,
            "step": verdict.step,
            "evidence": [
                {"file": line.file, "line": line.number or None, "text": line.text} for line in verdict.evidence
            ],
            "followers": self.followers,
            "alternatives": [{"cause": cause_id(rule), "test": test} for rule, test in verdict.alternatives],
            "commands": [str(action) for action in verdict.actions],
            "versions": {name: fact.value for name, fact in self.run.versions.items()},
            "findings": [finding.to_json() for finding in self.findings],
        }


def cause_id(rule: Rule) -> str:
    return "unknown" if rule is reading.UNKNOWN else rule.id


def diagnose(paths: Sequence[str]) -> Diagnosis:
    """Files, folders and `-`, all of one run. Raises `UnreadableError` if there is no log among them."""
    notes: list[Finding] = []
    whole = _read(paths, notes)
    for story in [*attempts.openings(whole), whole]:
        attempt = attempts.last_attempt(story)
        live = attempts.without_survived_errors(attempt)
        verdict = judge(story, attempt, live)
        if verdict and verdict.rule is not reading.UNKNOWN:
            break
    verdict = verdict or _no_sign_of_life(attempt, notes)
    notes += _survived(story, attempt, live, verdict)
    if verdict is None:
        return Diagnosis(whole, None, None, None, (), 0, (*notes, *_open_end(attempt)))
    evidence = tuple(dict.fromkeys(verdict.evidence))[:_MOST_EVIDENCE]
    verdict = replace(verdict, message=verdict.message or verdict.rule.explanation, evidence=evidence)
    rank, first = blame.rank_of(verdict, live), verdict.event
    same = blame.ranks_alike(first, live) if first and rank is not None and first.line.rank == rank else []
    host = blame.host_of(verdict, rank, live)
    return Diagnosis(whole, verdict, rank, host, tuple(same), _followers(verdict, live), tuple(notes))


def _read(paths: Sequence[str], notes: list[Finding]) -> ParsedRun:
    reader = Reader(find_sources(paths, notes), notes)
    run = reader.read()
    named = {source.name: reason for source, reason in reader.unusable.items() if source.is_named}
    if not run.files:
        reasons = [f"{name} {reason}" for name, reason in named.items()] or [
            f"There is no log in {format_names(paths)}"
        ]
        reasons += [f"{note.file}: {note.message.rstrip('.')}" for note in notes]
        raise UnreadableError(
            f"{'. '.join(reasons[:3])}.", "Give the job's stdout and stderr, or the folder that holds them."
        )
    notes += [reading.UNCHECKED(f"The file {reason}.", name) for name, reason in named.items()]
    if reader.skimmed:
        message = "All of it was searched for errors. Between its start and its end, metrics were sampled."
        notes.append(reading.UNCHECKED(message, reader.skimmed[0]))
    return run


def _no_sign_of_life(run: ParsedRun, notes: list[Finding]) -> Verdict | None:
    """Health needs evidence too: a step, a finish, or collectives that agree, in an input that was read whole."""
    is_alive = (
        run.dumps
        or run.of_kind(Kind.FINISH, Kind.COMPLETION_MESSAGE)
        or run.has_trained
        or any(run.samples("step_seconds", "forward_seconds"))
        or any(event.code == 0 for event in run.events)
    )
    gaps = [note for note in notes if note.severity == "warning"]
    if is_alive and not gaps:
        return None
    ends = list(run.ends.values())[-1:] or [Line(run.files[-1], 0, 0, "")]
    if gaps:
        return Verdict(reading.UNKNOWN, "What could be read shows no fault, but not all could be.", tuple(ends))
    return Verdict(
        reading.UNKNOWN,
        "The log shows no error, and no training step either.",
        tuple(ends),
        fix="If the job is still there, `py-spy dump --pid PID` shows where it waits. Otherwise add its other logs.",
    )


def _errors(run: ParsedRun) -> list[Event]:
    return [
        event
        for event in run.events
        if event.name or (Kind.EXCEPTION not in event.kinds and event.kinds & {Kind.TIMEOUT, Kind.NATIVE})
    ]


def _followers(verdict: Verdict, run: ParsedRun) -> int:
    others = (event for event in _errors(run) if event is not verdict.event and event.line not in verdict.evidence)
    return sum(event.repeats for event in others) + verdict.event.repeats - 1 if verdict.event else 0


def _survived(whole: ParsedRun, attempt: ParsedRun, live: ParsedRun, verdict: Verdict | None) -> Iterator[Finding]:
    for larger, smaller, words in ((whole, attempt, "Earlier attempts had"), (attempt, live, "The run went on after")):
        kept = {id(event) for event in [*smaller.events, *([verdict.event] if verdict else [])]}
        past = [event for event in larger.events if id(event) not in kept and (event.name or event.code)]
        if past:
            known = recognised(past[0], larger)
            what = known.rule.id if known else shorten(past[0].line.text.strip(), 80)
            message = f"{words} {format_count(sum(event.repeats for event in past), 'error')}. The first: {what}."
            yield replace(reading.SURVIVED(message, past[0].line.file), line=past[0].line.number)


def _open_end(run: ParsedRun) -> Iterator[Finding]:
    if run.ends and not (run.of_kind(Kind.FINISH, Kind.COMPLETION_MESSAGE) or run.has_full_bar):
        yield reading.UNCHECKED(
            "The log does not say that training finished: the job may still run, or its end is elsewhere."
        )
