"""What a log is parsed into. No I/O and no judgement."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from shardmend.logs.wording import says

_TEARDOWN = ("teardown", "destroy", "shutdown", "cleanup", "interrupt")
_CLEAN_UP = (*_TEARDOWN, "__exit__", "exception", "error")
_NO_FAULTS = ("StopIteration", "queue.Empty", "_queue.Empty")
_ABSENT = ("No module named", "cannot import name")
_REFUSALS = ("TypeError*argument", "Weights only load failed", "key(s) in state_dict")
"""These say that a call was not made the right way, and leave nothing damaged for a second try."""
_CALL = re.compile(r"(\w{1,99})\(")


class Line(NamedTuple):
    """A line without its prefixes and control codes. Lines that ran together share a `number`."""

    file: str
    number: int
    order: int
    """Rises through the whole input."""
    text: str
    rank: int | None = None
    host: str | None = None
    time: float | None = None
    """Seconds since the start of the year, by the last clock reading in the file. Not every logger prints a year."""
    stream: str = ""
    """The prefixes that tell this process's lines from those of the others in the file."""
    local_rank: int | None = None
    """What a launcher called the process. It is the rank only where there is one node."""
    is_record: bool = False
    """Whether it begins with a logger's own header, and so continues no earlier message."""


class Frame(NamedTuple):
    file: str
    line: int | None
    function: str
    code: str = ""

    def is_in(self, *places: str) -> bool:
        """Whether "file in function: code" holds one of these, which are in lower case."""
        text = f"{self.file} in {self.function}: {self.code}".lower().replace("\\", "/")
        return any(place in text for place in places)

    @property
    def package(self) -> str | None:
        """The installed library that the frame is in."""
        _, found, rest = self.file.replace("\\", "/").rpartition("-packages/")
        return rest.partition("/")[0] if found else None


class Kind(Enum):
    EXCEPTION = auto()
    MESSAGE = auto()
    """A line outside any traceback that has the wording of a cause."""
    NATIVE = auto()
    """A fatal error of native code or of a logger, whatever it says."""
    SECONDARY = auto()
    """What is printed because something else has failed."""
    TIMEOUT = auto()
    EXIT = auto()
    STOP = auto()
    """A signal or cancellation from outside."""
    START = auto()
    RESTART = auto()
    FINISH = auto()
    COMPLETION_MESSAGE = auto()
    """A script's own word that it has finished. A shell script says that after a crash as well."""
    RESUME = auto()
    LOAD = auto()
    BUSY = auto()
    """Long work that one rank may do alone."""
    DATA_END = auto()
    BAD_INPUT = auto()
    NON_FINITE = auto()
    NO_LABELS = auto()
    OVERFLOW = auto()
    KEYS_MISSED = auto()
    BUILD_WAIT = auto()
    BUILD = auto()
    P2P = auto()
    NETWORK = auto()
    COLLECTIVE = auto()
    """A watchdog's account of the collectives that a rank has issued."""
    ALARM = auto()
    """Words of failure in no known wording. They count only as the last that a run said."""
    STACK = auto()
    """A frame of a live process, as py-spy or faulthandler print it."""


@dataclass(slots=True)
class Event:
    line: Line
    kinds: frozenset[Kind]
    name: str = ""
    """An exception's type."""
    continuation: tuple[Line, ...] = ()
    """The further lines of its message."""
    frames: tuple[Frame, ...] = ()
    context: "Event | None" = None
    """The exception that it was raised from, or while handling."""
    is_ignored: bool = False
    """Python or a logger printed it and went on: it is from a destructor, a thread or a warning."""
    code: int | None = None
    """An exit status, negative for a signal."""
    repeats: int = 1
    """How many like events it stands for, in a log with too many to keep."""

    @property
    def lines(self) -> tuple[Line, ...]:
        return (self.line, *self.continuation)

    @property
    def chain(self) -> list["Event"]:
        """The exceptions that led to this one, the first one first, and then itself."""
        return [*self.context.chain, self] if self.context else [self]

    @property
    def origin(self) -> "Event":
        """The first exception of the chain that was not dealt with. The later ones are what handling it led to."""
        return self.telling[0]

    @property
    def telling(self) -> list["Event"]:
        """The part of the chain that tells of the failure: after what was dealt with, and before the teardown."""
        if self.context is None:
            return [self]
        chain = self.chain
        pairs = list(enumerate(pairwise(chain)))
        start = next((at for at, pair in pairs if not _is_dealt_with(*pair)), len(pairs))
        end = next((at for at, pair in pairs[start:] if _is_torn_down(*pair)), len(pairs))
        return chain[start : end + 1]

    @property
    def text(self) -> str:
        """The messages that tell, on one line: terminals and forums wrap them anywhere."""
        return " ".join(word for event in self.telling for line in event.lines for word in line.text.split())

    @property
    def stack(self) -> list[Frame]:
        return [frame for event in self.telling for frame in event.frames]

    @property
    def is_uncaught(self) -> bool:
        """A traceback that was caught and printed begins at the handler, not at the top of the program."""
        tops = ("<module>", "_run_module_as_main", "_bootstrap")
        return bool(self.frames) and self.frames[0].function in tops and not self.is_ignored

    def passes_through(self, *places: str) -> bool:
        return any(frame.is_in(*places) for frame in self.stack)


def _handling(caught: Event, later: Event) -> tuple[Frame, ...]:
    """The later error's frames from the handler on, or none if the handler only raised.

    A caught error's traceback begins in that same function.
    """
    places = [(frame.file, frame.function) for frame in later.frames]
    handler = (caught.frames[0].file, caught.frames[0].function) if caught.frames else None
    way = later.frames[places.index(handler) :] if handler in places else ()
    return () if way and way[0].code.startswith("raise") else way


def _is_torn_down(caught: Event, later: Event) -> bool:
    """A rank that has failed has no peers left to meet in a last barrier."""
    way = _handling(caught, later)
    if not way:
        return False
    return says(f"{way[0].function} {way[0].code}", *_TEARDOWN) or way[-1].is_in("distributed_c10d.py")


def _is_dealt_with(caught: Event, later: Event) -> bool:
    """Whether the handler took another way. Python prints that just as it prints a `finally`, so this errs to no."""
    if caught.name in _NO_FAULTS:
        return True
    way = _handling(caught, later)
    if not way:
        return False
    tried = caught.frames[0].code
    if tried.startswith(("import ", "from ")):
        return says(caught.line.text, *_ABSENT) and not says(later.line.text, *_ABSENT)
    calls = _CALL.findall(tried)[:1]
    if calls and tried != way[0].code and calls == _CALL.findall(way[0].code)[:1]:
        return says(" ".join(line.text for line in caught.lines[:3]), *_REFUSALS)
    return _fell_back(caught, way)


def _fell_back(caught: Event, way: tuple[Frame, ...]) -> bool:
    """Whether a library caught an error of its own, took another way, and failed in a collective there.

    The Trainer saves ZeRO-3 like that, so every failure of such a save is printed below a harmless ValueError.
    """
    is_collective = len(way) > 1 and way[-1].is_in("distributed_c10d.py")
    is_own = all(frame.package for frame in caught.frames)
    return is_collective and is_own and not any(frame.is_in(*_CLEAN_UP) for frame in way)


@dataclass(slots=True)
class Sample:
    """The metrics of one line, under the names of `metrics.NAMES`."""

    line: Line
    step: int | None
    values: dict[str, float]


class Fact(NamedTuple):
    value: str
    line: Line


class Collective(NamedTuple):
    """One rank's part in one collective, from a flight recorder or a watchdog."""

    line: Line
    rank: int
    group: str
    sequence: int
    operation: str
    sizes: str
    is_done: bool | None = False
    """None from gloo, which records no state."""


class Dump(NamedTuple):
    """One rank's flight recorder."""

    file: str
    rank: int
    collectives: list[Collective]
    members: dict[str, list[int]]
    """The ranks of each process group, where the dump says."""


@dataclass
class ParsedRun:
    """All that was read. Events and samples are in the order of the input."""

    files: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    series: dict[str, list[Sample]] = field(default_factory=dict)
    versions: dict[str, Fact] = field(default_factory=dict)
    settings: dict[str, Fact] = field(default_factory=dict)
    dumps: list[Dump] = field(default_factory=list)
    last_line_by_rank: dict[int, Line] = field(default_factory=dict)
    """The last thing that each rank said."""
    ends: dict[str, Line] = field(default_factory=dict)
    """The last line of each file."""
    posts: set[str] = field(default_factory=set)
    """The files that are Markdown: what comes later in them is a reply, not a later attempt."""
    replies: list[Line] = field(default_factory=list)
    """The lines at which a reply may begin, if their file is a post."""
    hosts: dict[str, set[int]] = field(default_factory=dict)
    """The ranks that were seen on each host."""
    records: Counter[str] = field(default_factory=Counter)
    """How many lines of each file have a logger's header or a launcher's prefix."""
    _by_kinds: dict[tuple[Kind, ...], list[Event]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def has_trained(self) -> bool:
        return any(self.samples("loss", "skipped")) or any(one.values["progress"] for one in self.samples("progress"))

    @property
    def has_full_bar(self) -> bool:
        """A bar that counts within an epoch is full at the end of each."""
        last = self.series.get("progress", [])[-1:]
        return any(sample.values["progress"] == 1 and "epoch" not in sample.values for sample in last)

    def only(self, is_kept: Callable[[Line], bool]) -> "ParsedRun":
        return replace(
            self,
            events=[event for event in self.events if is_kept(event.line)],
            series={name: [one for one in samples if is_kept(one.line)] for name, samples in self.series.items()},
            last_line_by_rank={rank: line for rank, line in self.last_line_by_rank.items() if is_kept(line)},
        )

    def of_kind(self, *kinds: Kind) -> list[Event]:
        """Only for a run that has been read to its end. The answer is kept, since a rule may ask for each event."""
        if kinds not in self._by_kinds:
            self._by_kinds[kinds] = [event for event in self.events if not event.kinds.isdisjoint(kinds)]
        return self._by_kinds[kinds]

    def saying(self, *wordings: str) -> list[Event]:
        return [event for event in self.events if says(event.text, *wordings)]

    def samples(self, *names: str) -> Iterator[Sample]:
        return (sample for name in names for sample in self.series.get(name, ()))

    def setting(self, name: str) -> str:
        return self.settings[name].value.lower() if name in self.settings else ""

    def number(self, name: str) -> float | None:
        try:
            return float(self.setting(name))
        except ValueError:
            return None
