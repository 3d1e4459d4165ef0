"""What a rule concludes."""

from dataclasses import dataclass
from typing import NamedTuple

from shardmend.findings.action import Action
from shardmend.findings.finding import Rule
from shardmend.logs.events import Event, Line


class Alternative(NamedTuple):
    """Another cause that fits the same evidence, and what would tell."""

    rule: Rule
    test: str


@dataclass(frozen=True)
class Verdict:
    rule: Rule
    message: str
    evidence: tuple[Line, ...]
    """The first is where the finding points."""
    event: Event | None = None
    """The error that came first, where there was one."""
    rank: int | None = None
    step: int | None = None
    """The first bad step."""
    fix: str | None = None
    """Worked out for this log. Otherwise the rule's own is used."""
    alternatives: tuple[Alternative, ...] = ()
    actions: tuple[Action, ...] = ()
    """The commands to run next. Their paths are as the log printed them."""
    world_size: int | None = None
    """This run's number of ranks, where the error states it."""
