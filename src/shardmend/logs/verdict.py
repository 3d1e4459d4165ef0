"""Defines a verdict: a cause of failure, with the evidence for it in one log."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmend.findings.action import Action
from shardmend.findings.causes import reading
from shardmend.findings.finding import Rule
from shardmend.findings.formatting import format_names
from shardmend.logs.parse.events import Event, Line


class Alternative(NamedTuple):
    """Names another cause that fits the same evidence, and a test that tells the two apart."""

    rule: Rule
    test: str


@dataclass(frozen=True)
class Verdict:
    """Describes how a cause shows in one log. Without a message or a fix, the rule's own text is used."""

    rule: Rule
    message: str = ""
    evidence: tuple[Line, ...] = ()
    """The lines that show the cause. The finding points to the first one."""
    event: Event | None = None
    """The error that came first, if there was one."""
    rank: int | None = None
    step: int | None = None
    """The first bad step."""
    fix: str | None = None
    alternatives: tuple[Alternative, ...] = ()
    actions: tuple[Action, ...] = ()
    """The commands to run next. Their paths are as the log printed them."""
    world_size: int | None = None
    """This run's number of ranks, if the error states it."""

    @property
    def is_unknown(self) -> bool:
        """Return whether the run failed for a reason that is not in the catalogue."""
        return self.rule is reading.UNKNOWN

    def with_evidence(self, *lines: Line) -> "Verdict":
        """Return a copy with more lines of evidence."""
        return replace(self, evidence=(*self.evidence, *lines))

    def with_alternative(self, rule: Rule, test: str) -> "Verdict":
        """Return a copy that names one more cause that fits."""
        return replace(self, alternatives=(*self.alternatives, Alternative(rule, test)))


def format_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3", or "ranks 0, 1, 2" for several."""
    numbers = [str(rank) for rank in sorted(ranks)]
    noun = "ranks" if len(numbers) > 1 else "rank"
    return f"{noun} {format_names(numbers, 6)}"
