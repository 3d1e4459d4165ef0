"""One way in which a cause shows."""

from collections.abc import Callable
from typing import NamedTuple

from shardmend.findings.finding import Rule
from shardmend.logs.parse.events import Event, ParsedRun
from shardmend.logs.verdict import Verdict

Refinement = Callable[[Verdict, Event, ParsedRun], Verdict | None]


class Sign(NamedTuple):
    rule: Rule
    wordings: tuple[str, ...]
    places: tuple[str, ...] = ()
    """If given, the traceback has to pass through one of these."""
    explains: tuple[str, ...] = ()
    """If given, the wordings are of a warning that healthy runs print too. It counts where an error says this."""
    is_vague: bool = False
    """The error says only that something failed, so a more telling line elsewhere comes first."""
    refine: Refinement | None = None
    """Fills in this log's numbers, picks among causes that read alike, or rejects a near miss with None."""
