"""Read every source into one `ParsedRun`, in bounded memory."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from ahocorasick_rs import BytesAhoCorasick

from shardmend.checkpoints.containers.inert_pickle import BadPickle, PickleLimit, unpickle
from shardmend.findings.causes import reading
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_bytes
from shardmend.logs import metrics, notices, records, skim
from shardmend.logs.facts import note_facts
from shardmend.logs.lines import LineParser
from shardmend.logs.parse import exits
from shardmend.logs.parse.events import Event, Kind, Line, ParsedRun
from shardmend.logs.parse.sources import Source, read_chunks, to_utf8
from shardmend.logs.parse.tracebacks import MAX_LINE_WIDTH, Assembler
from shardmend.logs.signs.table import SIGNS
from shardmend.logs.wording import Index, anchor, says, shape

MAX_EVENTS = 8000
_SNIFFED_CHARS = 4096
_BINARY_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_MAX_CONTROL_SHARE, _MIN_ALLOWED_CONTROLS = 0.05, 8
_MOST_RANKS = 100_000
_SEARCHED = {
    **notices.TURNING_POINTS,
    Kind.MESSAGE: tuple(wording for sign in SIGNS for wording in sign.wordings if not sign.places),
    Kind.EXIT: exits.ANCHORS,
}
_OPENINGS = ("error:", "exception:", "exception ignored", "exception in", "-- process ")
"""An error without a traceback, or what introduces one."""
_OF_EXCEPTIONS = frozenset({Kind.SECONDARY, Kind.TIMEOUT, Kind.STOP, Kind.NON_FINITE, Kind.COLLECTIVE})
_MOST_REPLIES = 12
_REPLY = re.compile(
    r"(?i)\b(?:repl(?:y|ied|ies)|comment(?:ed|s)?|answers?|wrote|(?:same|similar) (?:here|issue|problem|error))\b"
    r"|^-{3,30}$|^\*\*@?[\w-]{1,40}\*\*|^@\w|#\d{1,4}$"
)
_NONE_COUNTED = re.compile(r"(?i)(?:oom.kill\w{0,20}|[\w -]{1,40}(?:errors?|events?|count) ?[:=]) {0,20}0(?![\w.:])")
_IS_LOG = re.compile(r"(?i)(?:log|metric|state|out|err)[^/]*$")
_OF_TRAINING = frozenset({"loss", "forward_seconds", "data_share", "comm_total_seconds"})
_DOWNLOADERS = ("urllib", "requests/", "httpx", "botocore", "aiohttp")
"""A connection that these lose was not one to another rank."""


class _Unusable(Exception):
    """Why a file gave nothing, in words that follow its name."""


@cache
def _index() -> Index[Kind]:
    return Index((_SEARCHED | notices.ACTIVITIES).items())


@cache
def _searcher() -> BytesAhoCorasick:
    anchors = [anchor(wording) for wordings in _SEARCHED.values() for wording in wordings]
    return skim.searcher([*anchors, *metrics.NON_FINITE_ANCHORS, *_OPENINGS])


class Reader:
    def __init__(self, sources: Sequence[Source], notes: list[Finding]) -> None:
        self._sources = sources
        self._notes = notes
        self._orders = itertools.count()
        self._run = ParsedRun()
        self.unusable: dict[Source, str] = {}
        self.skimmed: list[str] = []

    def read(self) -> ParsedRun:
        for source in self._sources:
            try:
                self._read_source(source)
                self._run.files.append(source.name)
            except _Unusable as reason:
                self.unusable[source] = str(reason)
                self._run.ends.pop(source.name, None)
        self._run.events.sort(key=lambda event: event.line.order)
        return self._run

    def _read_source(self, source: Source) -> None:
        pieces = read_chunks(source, self._notes)
        head = next(pieces, b"")
        whole: Iterator[bytes] = itertools.chain([head], pieces)
        if not head.strip() and len(head) < 1024:
            raise _Unusable("is empty")
        if head[:1] == b"\x80" and head[1:2] in b"\2\3\4\5":
            return self._read_pickle(source, head, whole)
        text, whole = to_utf8(head, pieces)
        self._require_text(source, text[:_SNIFFED_CHARS])
        if text.lstrip().startswith(('{"', "{\n", "{\r", "{ ")):
            data, is_whole = _at_most(whole)
            if is_whole and self._read_json(source, data):
                return None
            if b'"profiling_name"' in data[:65536]:
                raise self._bad_dump(source, ValueError("its JSON is cut short, damaged or too large"))
            whole = itertools.chain((data[at : at + 65536] for at in range(0, len(data), 65536)), whole)
        if source.path.endswith((".json", ".jsonl")) and not (source.is_named or _IS_LOG.search(source.path)):
            raise _Unusable("is data")
        return self._read_text(source, whole)

    def _require_text(self, source: Source, head: str) -> None:
        head = re.sub(r"\0{16,}", "", head)  # NFS and log rotation leave runs of zeros in text files
        allowed = max(_MIN_ALLOWED_CONTROLS, _MAX_CONTROL_SHARE * len(head))
        controls = len(_BINARY_CONTROL.findall(head))
        if controls <= allowed:
            return
        if controls - head.count("\0") + head.count("\ufffd") > allowed:
            raise _Unusable("is not text")
        reason = (
            "has zero bytes between its characters, so it is probably UTF-32, or UTF-16 without a byte-order mark. "
            "Convert it to UTF-8, for example with `iconv -f UTF-16LE -t UTF-8`"
        )
        if not source.is_named:
            self._notes.append(reading.UNCHECKED(f"The file {reason}.", source.name, severity="warning"))
        raise _Unusable(reason)

    def _read_pickle(self, source: Source, head: bytes, pieces: Iterator[bytes]) -> None:
        if not any(key in head for key in (b"pg_config", b"entries", b"profiling_name")):
            raise _Unusable("is a pickle, but no flight-recorder dump")
        data, is_whole = _at_most(pieces)
        try:
            if not is_whole:
                raise ValueError(f"it is larger than {format_bytes(records.MAX_RECORD_BYTES)}")
            value = unpickle(data).value
        except (ValueError, BadPickle, PickleLimit) as error:
            raise self._bad_dump(source, error) from None
        if not records.is_dump(value):
            raise _Unusable("is a pickle, but no flight-recorder dump")
        self._add_dump(source, value)

    def _add_dump(self, source: Source, value: dict[str, object]) -> None:
        try:
            self._run.dumps.append(records.read_dump(source.name, value, self._orders))
        except ValueError as error:
            raise self._bad_dump(source, error) from None

    def _bad_dump(self, source: Source, error: Exception) -> _Unusable:
        if not source.is_named:
            self._notes.append(reading.UNCHECKED(f"This dump was not used: {error}.", source.name, severity="warning"))
        return _Unusable(f"is a flight-recorder dump that cannot be used: {error}")

    def _read_json(self, source: Source, data: bytes) -> bool:
        """Whether it is one JSON document. A log may also begin with a brace."""
        text = data.decode("utf-8", "replace")
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return False
        if records.is_dump(value):
            self._add_dump(source, value)
        elif isinstance(value.get("log_history"), list):
            records.read_trainer_state(self._run, source.name, value, text, self._orders)
        elif traceback := records.recorded_traceback(value):
            self._read_text(source, [traceback.encode("utf-8", "replace")])
        elif "\n" in text.strip() or not source.is_named:
            raise _Unusable("is JSON, but neither a Trainer state nor a flight-recorder dump")
        else:
            return False
        return True

    def _read_text(self, source: Source, pieces: Iterable[bytes]) -> None:
        parser = _TextParser(self._run)
        lines = LineParser(source.name, self._orders)
        skimmer = skim.Skimmer(_searcher(), len(self._sources), lambda: parser.assembler.is_open)
        for number, raw in skimmer.lines(pieces):
            for line in lines.parse(number, raw):
                parser.feed(line)
        parser.assembler.finish()
        if not parser.found and not self._run.records[source.name]:
            raise _Unusable("does not look like a log: it has no error, no metric and no logger's line")
        if skimmer.has_skipped:
            self.skimmed.append(source.name)
        if skimmer.is_flooded:
            message = f"After {skim.MOST_TRACEBACKS:,} tracebacks, errors that were seen before were not counted."
            self._notes.append(reading.UNCHECKED(message, source.name))


def _at_most(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """The start of a stream, and whether that is all of it. A second JSON document ends the search early."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) > records.MAX_RECORD_BYTES or (data[:1] == b"{" and b"}\n{" in piece):
            return bytes(data), False
    return bytes(data), True


class _TextParser:
    """Hands each line of one file to the parsers that may want it."""

    def __init__(self, run: ParsedRun) -> None:
        self._run = run
        self._exits = exits.ExitParser()
        self._metrics = metrics.MetricParser()
        self.assembler = Assembler(self._add_exception)
        self.found = False
        self._is_fenced = False

    def feed(self, line: Line) -> None:
        self._note_speaker(line)
        self._note_markdown(line)
        if self.assembler.feed(line):
            return
        self._exits.note(line)
        found = dict(_index().find(line.text))
        if kind := notices.by_form(line.text):
            found.setdefault(kind, 0)
        if Kind.EXIT in found and (event := self._exits.parse(line)):
            self._add(event)
        if Kind.COMPLETION_MESSAGE in found and not _is_farewell(line.text, found[Kind.COMPLETION_MESSAGE]):
            del found[Kind.COMPLETION_MESSAGE]
        kinds = frozenset(found) - {Kind.EXIT}
        if kinds and not _is_harmless(line, found.get(Kind.MESSAGE)):
            self._add(Event(_around(line, found.get(Kind.MESSAGE, min(found.values()))), kinds))
        note_facts(self._run, line)
        if Kind.TIMEOUT not in found and (sample := self._metrics.parse(line)):
            metrics.add_sample(self._run.series, sample)
            self.found = self.found or sample.step is not None or not _OF_TRAINING.isdisjoint(sample.values)

    def _note_speaker(self, line: Line) -> None:
        run = self._run
        run.ends[line.file] = line = _around(line, 0)
        if line.is_record or line.rank is not None or line.time:
            run.records[line.file] += 1
        if line.rank is not None and line.rank < _MOST_RANKS:
            run.last_line_by_rank[line.rank] = line
        if line.host and len(run.hosts) < _MOST_RANKS:
            run.hosts.setdefault(line.host, set()).update([line.rank] if line.rank in run.last_line_by_rank else [])

    def _note_markdown(self, line: Line) -> None:
        is_fence = line.text.lstrip().startswith("```")
        if is_fence or line.file.endswith(".md"):
            self._run.posts.add(line.file)
        if is_fence and line.text.count("```") == 1:
            self._is_fenced = not self._is_fenced
        elif line.file in self._run.posts and not self._is_fenced and len(self._run.replies) < _MOST_REPLIES:
            self._run.replies += [line] * bool(_REPLY.search(line.text, 0, 100))

    def _add_exception(self, event: Event) -> None:
        first = event.origin
        event.kinds |= _OF_EXCEPTIONS.intersection(kind for kind, _ in _index().find(first.text))
        if not event.name and event.passes_through("torch/distributed/run.py", "commands/launch.py"):
            event.kinds |= {Kind.SECONDARY}
        if first.passes_through(*_DOWNLOADERS):
            event.kinds -= {Kind.SECONDARY}
        if Kind.EXIT in dict(_index().find(event.line.text)) and (ended := self._exits.parse(event.line)):
            self._add(ended)
        self._add(event)

    def _add(self, event: Event) -> None:
        self.found = self.found or not event.kinds <= notices.ACTIVITIES.keys() - {Kind.BUILD_WAIT}
        self._run.events.append(event)
        if len(self._run.events) > MAX_EVENTS:
            self._run.events = _thinned(self._run.events)


def _is_farewell(text: str, at: int) -> bool:
    return not says(text[max(0, at - 24) : at], *notices.CHORES) and not says(text[at : at + 60], "with errors")


def _is_harmless(line: Line, message_at: int | None) -> bool:
    """A bystander's complaint, or a health check's count of no faults."""
    is_none_counted = message_at is not None and _NONE_COUNTED.match(line.text, message_at)
    return bool(is_none_counted) or says(line.text[:300], *notices.BYSTANDERS)


def _around(line: Line, at: int) -> Line:
    if len(line.text) <= MAX_LINE_WIDTH:
        return line
    start = max(0, at - MAX_LINE_WIDTH // 5)
    return line._replace(text=line.text[start : start + MAX_LINE_WIDTH])


def _thinned(events: list[Event]) -> list[Event]:
    """Keep the first and the last of each shape, so that a flood of one message pushes out no other."""
    shapes: dict[object, list[Event]] = defaultdict(list)
    for event in events:
        is_minor = event.kinds <= notices.ACTIVITIES.keys()
        shapes[event.kinds, event.code, is_minor or shape(event.line.text)].append(event)
    groups = list(shapes.values())
    if len(groups) > MAX_EVENTS // 8:
        by_kind: dict[object, list[Event]] = defaultdict(list)
        for event in events:
            by_kind[event.kinds].append(event)
        groups = list(by_kind.values())
    half = MAX_EVENTS // 2
    while half > 1 and sum(min(len(group), 2 * half) for group in groups) > MAX_EVENTS // 2:
        half = half * 3 // 4
    for group in groups:
        if len(group) > 2 * half:
            group[-half].repeats += sum(event.repeats for event in group[half:-half])
            del group[half:-half]
    return sorted(itertools.chain(*groups), key=lambda event: event.line.order)
