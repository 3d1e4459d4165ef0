"""Put tracebacks together from lines: Python's own, a notebook's and rich's, with their chains.

Each stream has its own state, so ranks may interleave. Where they interleave without prefixes, the frames of
several ranks end up in one list, and every error that closes it gets them all.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from shardmend.findings.formatting import shorten
from shardmend.logs.lines import EXCEPTION_NAME
from shardmend.logs.parse.events import Event, Frame, Kind, Line
from shardmend.logs.wording import says

MAX_LINE_WIDTH = 1500
MAX_FRAMES = 120
_MOST_CHAINED = 8
_MOST_STREAMS = 20_000
_MOST_MESSAGE_LINES = 40
_MOST_FLUSH_LEFT = 12
"""Lines of a message that are not indented, and so may as well be something else."""
_PATIENCE = 400
"""Lines of other streams after which a stream's message has ended."""
_FRAME = re.compile(
    r"""[\s|│]{0,12}(?:
      (?:File[ ])?"(?P<a>[^"]{1,300})",[ ]line[ ](?P<a_line>\d{1,9}),?(?:[ ]in[ ](?P<a_in>\S{1,99}))?(?P<code>.*)
    | (?:File[ ])?(?P<b>[~/<.A-Z]\S{1,300}?(?:\.py|>))(?::(?P<b_line>\d{1,9}),?)?[ ]in[ ](?P<b_in>[\w.<>]{1,99})
    | (?P<c>(?:Cell|Input)[ ]In[ ]?\[\d{1,9}\]),[ ](?:line[ ](?P<c_line>\d{1,9}))?
    )""",
    re.VERBOSE,
)
_MARKED_CODE = re.compile(r"(?:-{1,6}>|│ ❱) {0,6}\d{1,9} (.*)")
_ERROR = re.compile(rf"[\s`*\"|]{{0,12}}({EXCEPTION_NAME})(?:\(\w{{1,40}}\))?(?::(?!:)|$)")
_ANY_ERROR = re.compile(r"((?:\w{1,40}\.){1,8}[A-Za-z_]\w{0,60}|[A-Z][a-z]{1,20}(?:[A-Z][a-z]{1,20}){1,6})(?:: |$)")
_TORN_ERROR = re.compile(r"([A-Z]\w{0,40}?Error)[^\s(),]")
"""Python writes an error's name, colon and message one by one, and another rank may write in between."""
_MESSAGE_END = re.compile(
    r"```|~~~|={20}|\{'|.{0,60}\d%\||frame #\d|Exception raised from|#{1,4} |.{0,40}\bloss[ =:]+\d"
)
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_INTRODUCTIONS = ("Exception in device=", "-- Process ")
_WENT_ON = ("exception ignored", "--- logging error ---", "error in atexit", "exception in thread", "warn", "retrying")
_GENERATED = ("prompt:", "completion:", "generated:", "response:")
"""A model may write of errors too."""
_NOT_THE_MAIN_PROGRAM = ("__del__", "_bootstrap_inner", "_run_finalizers", "_exitfunc")
_EXCEPTION = frozenset({Kind.EXCEPTION})


@dataclass
class _Stream:
    key: str
    last: Line
    frames: list[Frame] = field(default_factory=list)
    open_tracebacks: int = 0
    is_ignored: bool = False
    error: Event | None = None
    """The exception whose message may go on."""
    context: Event | None = None
    """The exception that the next one is chained to."""
    flush_left: int = 0
    frame_indent: int = 0
    rank: int | None = None
    """From the words that introduce a traceback whose lines have no prefix."""


class Assembler:
    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._streams: dict[str, _Stream] = {}
        self._before: dict[str, Line] = {}
        self._last_stream = ""

    @property
    def is_open(self) -> bool:
        return bool(self._streams)

    def feed(self, line: Line) -> bool:
        """Whether the line is a part of a traceback that says nothing by itself."""
        if self._streams and line.order % 64 == 0:
            self._close([key for key, stream in self._streams.items() if line.order - stream.last.order > _PATIENCE])
        if len(self._before) > _MOST_STREAMS:
            self._before.clear()
        before, self._before[line.stream] = self._before.get(line.stream), _short(line)
        stream = self._streams.get(line.stream)
        if "Traceback (most recent call last)" in line.text:
            self._begin(line, stream, before)
            return True
        if frame := _frame(_unwrapped(before, line.text)):
            self._add_frame(line, stream, frame)
            return stream is not None and stream.open_tracebacks > 0
        if name := _error_name(line, stream):
            self._raise(line, stream, name, before)
            return True
        if stream is None and not line.stream:
            stream = self._wrapped(line)
        return stream is not None and self._go_on(line, stream)

    def _wrapped(self, line: Line) -> _Stream | None:
        """The rest of a line that was wrapped has no prefix."""
        last = self._streams.get(self._last_stream)
        if last is None or last.error is None or line.is_record:
            return None
        return last if last.last.order == line.order - 1 and not last.last.text.endswith((".", "!")) else None

    def finish(self) -> None:
        self._close(list(self._streams))

    def _close(self, keys: list[str]) -> None:
        for key in keys:
            stream = self._streams.pop(key)
            if stream.open_tracebacks and stream.frames and not stream.error:  # the log was cut off
                stream.error = Event(stream.last, _EXCEPTION, "", (), tuple(stream.frames), stream.context)
                stream.error.is_ignored = stream.is_ignored
            if event := stream.error or stream.context:
                self._emit(event)

    def _end_message(self, stream: _Stream) -> None:
        if stream.error:
            self._emit(stream.error)
            stream.error = None
            if not stream.open_tracebacks:
                stream.frames, stream.is_ignored = [], False

    def _stream_for(self, line: Line, stream: _Stream | None) -> _Stream:
        stream = stream or self._streams.setdefault(line.stream, _Stream(line.stream, line))
        stream.last, self._last_stream = line, line.stream
        return stream

    def _begin(self, line: Line, stream: _Stream | None, before: Line | None) -> None:
        stream = self._stream_for(line, stream)
        if stream.error and (line.text.startswith("Original") or stream.error.lines[-1].text.endswith("Original")):
            stream.context, stream.error, stream.frames = stream.error, None, []  # a loader's worker raised it
        self._end_message(stream)
        if not stream.open_tracebacks:
            stream.frames = []
            stream.is_ignored = stream.context.is_ignored if stream.context else _went_on(before, line)
        stream.open_tracebacks += 1
        is_introduced = before is not None and before.text.startswith(_INTRODUCTIONS)
        stream.rank = before.rank if before and is_introduced else line.rank

    def _add_frame(self, line: Line, stream: _Stream | None, frame: Frame) -> None:
        stream = self._stream_for(line, stream)
        self._end_message(stream)
        if len(stream.frames) == MAX_FRAMES:
            del stream.frames[MAX_FRAMES // 3]
        if not stream.frames and frame.function in _NOT_THE_MAIN_PROGRAM:
            stream.is_ignored = True
        stream.frames.append(frame)
        stream.frame_indent = _indent(line.text)

    def _raise(self, line: Line, stream: _Stream | None, name: str, before: Line | None) -> None:
        stream = self._stream_for(line, stream)
        if stream.error and not stream.error.continuation and stream.error.line.text == line.text:
            stream.error.repeats += 1  # ranks without prefixes, whose further lines are still to come
            stream.open_tracebacks = max(0, stream.open_tracebacks - 1)
            return
        if stream.error and _is_detail(stream.error, line):
            stream.error.continuation += (_short(line),)
            return
        self._end_message(stream)
        earlier = stream.context if stream.context and len(stream.context.chain) < _MOST_CHAINED else None
        is_ignored = stream.is_ignored or (not stream.frames and _went_on(before, line, same_line=True))
        line = line._replace(rank=stream.rank) if line.rank is None and stream.frames else line
        stream.error = Event(_short(line), _EXCEPTION, name, (), tuple(stream.frames), earlier, is_ignored)
        stream.context, stream.flush_left = None, 0
        stream.open_tracebacks = max(0, stream.open_tracebacks - 1)

    def _go_on(self, line: Line, stream: _Stream) -> bool:
        text = line.text
        if stream.error and text.lstrip().startswith(_CHAINED):
            stream.context, stream.error, stream.frames = stream.error, None, []
            return True
        if stream.error:
            is_item = _indent(text) > _indent(stream.error.line.text) or text.startswith(("-", "size mismatch"))
            stream.flush_left += not is_item
            is_full = stream.flush_left > _MOST_FLUSH_LEFT or len(stream.error.continuation) >= _MOST_MESSAGE_LINES
            if is_full or line.is_record or _MESSAGE_END.match(text.lstrip()):
                self._end_message(stream)
                if not stream.open_tracebacks:
                    del self._streams[stream.key]
            else:
                stream.error.continuation += (_short(line),)
                stream.last = line
            return False
        return bool(stream.frames) and self._add_code(line, stream)

    def _add_code(self, line: Line, stream: _Stream) -> bool:
        marked = _MARKED_CODE.match(line.text)
        if not marked and not line.text.startswith(("  ", "│")):
            return False
        if marked or not stream.frames[-1].code:
            code = (marked[1] if marked else line.text).strip(" │")
            stream.frames[-1] = stream.frames[-1]._replace(code=shorten(code, 200))
        stream.last = line
        return stream.open_tracebacks > 0


def _short(line: Line) -> Line:
    """A list of keys may fill a megabyte, and an error's advice comes after it."""
    if len(line.text) <= MAX_LINE_WIDTH:
        return line
    return line._replace(text=f"{line.text[: MAX_LINE_WIDTH - 400]} ... {line.text[-395:]}")


def _unwrapped(before: Line | None, text: str) -> str:
    """A terminal breaks a long frame at its edge, and rich at that of its box."""
    head = before.text.strip(" │") if before and len(before.text) < 400 else ""
    if not head.startswith(('File "', "/")) or _frame(text) or ((frame := _frame(head)) and frame.function):
        return text
    tail = text.strip(" │")
    is_between_words = head.endswith((",", " in", " line")) or tail.startswith(("in ", "line "))
    return head + " " * is_between_words + tail


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _frame(text: str) -> Frame | None:
    if not ("line " in text or " in " in text) or not (match := _FRAME.match(text)):
        return None
    number = match["a_line"] or match["b_line"] or match["c_line"]
    function = match["a_in"] or match["b_in"] or ("<module>" if match["c"] else "")
    code = shorten((match["code"] or "").strip(), 200)
    return Frame(match["a"] or match["b"] or match["c"], int(number) if number else None, function, code)


def _error_name(line: Line, stream: _Stream | None) -> str | None:
    is_due = stream is not None and stream.open_tracebacks and stream.frames and not stream.error
    match = _ERROR.match(line.text)
    if stream and is_due:
        if _indent(line.text) > max(stream.frame_indent, 1):
            return None  # source code that names an exception
        match = match or _ANY_ERROR.match(line.text.lstrip()) or _TORN_ERROR.match(line.text.lstrip())
    return match[1] if match else None


def _is_detail(error: Event, line: Line) -> bool:
    """Whether what looks like a new exception is quoted by the message before it."""
    if len(error.continuation) >= _MOST_MESSAGE_LINES or "ChildFailed" in error.name:
        return False
    return _indent(line.text) > _indent(error.line.text) + 1 and not line.text.lstrip().startswith(error.name)


def _went_on(before: Line | None, line: Line, *, same_line: bool = False) -> bool:
    """Whether the text that leads up to a traceback says that it is not fatal."""
    if before is None or (same_line and before.number != line.number):
        return False
    if before.number == line.number or before.text.endswith(":"):
        return says(before.text[:300], *_WENT_ON, *_GENERATED)
    return says(before.text[:300], *_WENT_ON[:3])
