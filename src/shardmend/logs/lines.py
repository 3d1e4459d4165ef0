"""From a raw line to who said what, and when: control codes, the prefixes of launchers, and lines that ran together."""

import html
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from shardmend.logs.parse.events import Line

EXCEPTION_NAME = (
    r"(?:[A-Za-z_]\w{0,40}\.){0,8}(?:[A-Z_]\w{0,60}?(?:Error|Exception|Interrupt|NotFound)"
    r"|Exception|StopIteration|OutOfResources)"
)
_CONTROL = re.compile(
    r"(?:\x1b|#033|\\x1b|\\033|\^\[|␛|\ufffd)\[[0-9;?]{0,40}[A-Za-z]|\x1b\][^\x07\x1b]{0,500}(?:\x07|\x1b\\)"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\u200b-\u200f\u202a-\u202e\u2066-\u2069]"
)
_MARKDOWN_ESCAPE = re.compile(r"\\([_*<>\[\]`])")
_TYPESET = str.maketrans("\u201c\u201d\u2018\u2019\xa0", "\"\"'' ")
_RELAYED = (
    r"\[(?:rank|default)\d|[ \d]{0,4}\d: |\[?20\d\d-|Traceback \(| {2,}(?![ A-Z]{4})|srun: |Exception in "
    rf"|During handling|The above exception|{EXCEPTION_NAME}:"
)
"""After a clock, these show that it was stamped on another program's line, and is no logger's header."""
_PREFIX = re.compile(
    rf"""[ ]{{0,8}}\[rank(?P<rank>\d{{1,6}})\]:[ ]?
    | \[?(?P<bare>(?:\d{{4}}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d(?:[.,]\d{{1,9}})?)\]?[ ](?=(?-x:{_RELAYED}))
    """
    r"""| [ ]{0,8}\[(?:default|trainer|worker|(?P<node>[\w.-]{1,63}):)?(?P<local>\d{1,4})\]:[ ]?
    | \[(?:\d{1,6},)?(?:mpirank:)?(?P<mpi>\d{1,6})(?:,[\w.-]{1,63})?\]<std(?:out|err)>:[ ]?
    | [ ]{0,8}(?P<task>\d{1,5}):(?:[ ]|$)
    | [A-Z][a-z]{2}[ ][ \d]\d[ ][\d:]{8}[ ](?P<unit>[\w.-]{1,63}[ ][\w.-]{1,63}\[\d{1,9}\]):(?:[ ]|$)
    | \d{1,9}\.\ds[ ]{1,4}\d{1,9}(?:[ ]{4}|[ ]|$)
    | \((?P<actor>[\w.:-]{0,60}(?:,[ ]rank=\d{1,6})?,?[ ]?pid=\d{1,9})(?:,[ ]ip=(?P<ip>[\d.]{7,15}))?\)[ ]?
    | (?:\[(?P<agent_clock>[\dT:.-]{19,29})Z\][ ])?[0-9a-f]{8}[ ](?:\[rank=(?P<agent>\d{1,6})\][ ])?\|\|(?:[ ]|$)
    | \[pod/(?P<pod>[\w.-]{1,253})/[\w.-]{1,63}\][ ]?
    | (?P<stamp>\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:\d\d))(?:[ ]std(?:out|err)[ ][FP])?(?:[ ]|$)
    | \[(?P<clock>\d{4}-\d\d-\d\d[ T][\d:.,]{8,15})\](?:[ ](?!\[?[A-Z]{4,8}\b|torch\.\S+[ ]\[)|$)
    | (?P<host>(?!(?:step|epoch|iter|rank|[bf]{1,2}p?16|cuda|python|zero|stage))
        (?=[\w.-]{0,62}\d|localhost|master|worker)[a-z0-9][\w.-]{1,62})(?::(?:[ ]|$)|[ ]{1,20}\|[ ])
    | (?P<named>[a-z][\w.-]{1,62}):[ ](?=\[rank\d|\[20\d\d-|Traceback[ ]\(|[ ][ ]File[ ]")
    | >[ ]?
    """,
    re.VERBOSE,
)
_JOINT = re.compile(
    r"\[(?:rank|default)\d{1,6}\]:|Traceback \(most recent call last\):|File \"[^\"]{1,300}\", line \d"
    r"|\[20\d\d-\d\d-\d\d \d\d:|\{'(?:loss|eval_loss|train_runtime)':"
    r"|\[[EWF]\d{0,4} (?:\d\d:\d\d:|\w{1,40}\.cpp)|(?<=(?:it|/s)\])(?=[\w/.\[{(])|(?<= )> (?=[\w.-]{1,63}: )"
    r"|size mismatch for |Unexpected key\(s\)|During handling of the above|The above exception was"
    rf"|(?<![\w.]){EXCEPTION_NAME}:(?: |$)"
    r"|(?P<glued>(?:Runtime|Value|Type|Assertion|Key|Index|Attribute|Import|OS)Error: )"
)
_JOINT_HINT = re.compile(
    r'Error:|Exception: |\]:|Traceback \(|File "|\[[2EWF]|\{\'|(?:it|/s)\][^ ]| > | key\(| mismatch for'
)
_CLOCK = re.compile(r"(\d\d)[-/]?(\d\d)(?:/\d{4})?[ T_](\d\d):(\d\d):(\d\d(?:[.,]\d{1,9})?)")
_RECORD = re.compile(
    r"\[?(?:[IWEF]\d{3,4} \d\d:|\d{4}[-/]\d\d[-/]\d\d|\d\d/\d\d/\d{4}|\d\d:\d\d:\d\d"
    r"|(?:INFO|WARNING|ERROR|DEBUG)\b|[WE] \w)"
    r"|(?:srun|slurmstepd|wandb|pdsh@\S{1,63}):|\S{1,63}:\d{1,9}:\d{1,9} \[|\S{1,300}:\d{1,6}: \w{0,30}Warning:"
)
_OWN_RANK = re.compile(
    r"(?i)(?:^|[\[(|] ?|\] |- |\bPG [^\]]{0,60} |\bprocess |\bglobal[_ ])rank[ =:_]{0,2}(\d{1,6})\b"
    r"|(?:\brank=|^Exception in device=\w{3}:|^-- Process )(\d{1,6})\b"
)
_NCCL = re.compile(r"([\w.-]{1,63}):\d{1,9}:\d{1,9} \[(\d{1,2})\] ")
_RAY_WORKER = re.compile(r"ip=([\d.]{7,15}), pid=(\d{1,9})\) world_rank=(\d{1,6})")
_FILE_RANK = re.compile(r"(?i)(?<!node[-_])(?<![a-z])rank[-_.]?(\d{1,6})(?!\d)[^/]{0,40}(?:/std\w+\.\w+)?$")
_FILE_LOCAL_RANK = re.compile(r"(?:^|/)(\d{1,4})/(?:std(?:out|err)\.log|error\.json)")
_HEADER_WIDTH = 120
_COUNTED = re.compile(
    r"(?i)(?<![a-z])(step|iter|iteration|epoch|it|batch|update|loss)['\"]?[ :=\[]{1,12}(?:\d|nan|inf)"
)
_FEWEST_RECORDS = 4
_TASK = re.compile(r" \d{1,5}: ")
_WRAPPED_KEYS = ("log", "message", "msg", "textPayload", "MESSAGE")


def cleaned(raw: bytes) -> str:
    text = raw.decode("utf-8", "replace").rstrip()
    if not text.isprintable() or "[0" in text:
        text = _CONTROL.sub("", text).replace("\t", "    ")
    if not text.isascii():
        text = text.translate(_TYPESET)
    if "\\" in text:
        text = _MARKDOWN_ESCAPE.sub(r"\1", text)
    return html.unescape(text) if "&quot;" in text or "&gt;" in text or "&#39;" in text else text


def rank_in_name(file: str) -> int | None:
    return int(match[1]) if (match := _FILE_RANK.search(file)) else None


def _seconds(text: str) -> float | None:
    if not (match := _CLOCK.search(text, 0, _HEADER_WIDTH)):
        return None
    month, day, hour, minute = map(int, match.groups()[:4])
    return (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + float(match[5].replace(",", "."))


class LineParser:
    """Parses the lines of one file, in order."""

    def __init__(self, file: str, orders: Iterator[int]) -> None:
        self._file = file
        self._orders = orders
        self._rank = rank_in_name(file)
        self._local_rank = int(match[1]) if (match := _FILE_LOCAL_RANK.search(file)) else None
        self._time: float | None = None
        self._hosts: set[str] = set()
        self._ray_ranks: dict[str, int] = {}

    def parse(self, number: int, raw: bytes) -> Iterator[Line]:
        for inner in _unwrapped(raw):
            yield from self._parse(number, cleaned(inner))

    def _parse(self, number: int, text: str) -> Iterator[Line]:
        if "world_rank=" in text:
            self._ray_ranks |= {pid: int(rank) for _, pid, rank in _RAY_WORKER.findall(text)}
        prefixes: dict[str, str] = {}
        text = self._strip(text, prefixes)
        if "task" in prefixes and len(_TASK.findall(text)) > _FEWEST_RECORDS:
            del prefixes["task"]  # the lines of many tasks in one
        parts = _parts(text) if _JOINT_HINT.search(text, 1) else [text]
        for index, part in enumerate(record for piece in parts for record in _records(piece)):
            if part := (self._strip(part.removeprefix(" "), prefixes) if index else part).rstrip():
                yield self._line(number, part, prefixes)

    def _strip(self, text: str, prefixes: dict[str, str]) -> str:
        for _ in range(6):
            if match := _PREFIX.match(text):
                prefixes |= {name: value for name, value in match.groupdict().items() if value}
                if match["named"] and len(self._hosts) < 10_000:
                    self._hosts.add(match["named"])
                text = text[match.end() :]
            elif self._hosts and (host := text[:64].partition(":")[0]) in self._hosts:
                prefixes["named"], text = host, text[len(host) + 2 :]
            else:
                break
        return text

    def _line(self, number: int, text: str, prefixes: dict[str, str]) -> Line:
        get = prefixes.get
        host = get("host") or get("named") or get("pod") or get("node") or get("ip")
        rank, local = get("rank") or get("mpi") or get("agent"), get("local") or get("task")
        stream = (
            f"{host or ''} {get('task', '')} {get('local', '')} {get('actor') or get('unit', '')} {rank or ''}".strip()
        )
        is_record = bool(_RECORD.match(text.lstrip()))
        stamp = get("stamp") or get("clock") or get("bare") or get("agent_clock")
        if is_record or stamp:
            self._time = _seconds(stamp or text) or self._time
        if is_record and (nccl := _NCCL.match(text)):
            host, local = host or nccl[1], local or nccl[2]
        elif rank is None and (own := _OWN_RANK.search(text, 0, _HEADER_WIDTH)):
            rank = own[1] or own[2]
        known = self._ray_ranks.get(get("actor", "").rpartition("=")[2], self._rank)
        return Line(
            self._file,
            number,
            next(self._orders),
            text,
            int(rank) if rank else known,
            host,
            self._time,
            stream,
            int(local) if local else self._local_rank,
            is_record,
        )


def _unwrapped(raw: bytes) -> list[bytes]:
    """Docker and log collectors keep each line as a string in a JSON object. Its other numbers may be metrics."""
    if raw.startswith(b'{"'):
        try:
            record = json.loads(raw)
        except (ValueError, RecursionError):
            return [raw]
        inner: str | None = next((record[key] for key in _WRAPPED_KEYS if isinstance(record.get(key), str)), None)
        if inner is not None and ("stream" in record or b"loss" not in raw or "loss" in inner):
            return inner.encode("utf-8", "replace").splitlines()
    return [raw]


def _records(text: str) -> list[str]:
    """Cut metrics that lost their line breaks, at the first of the names that each of their lines had."""
    if len(text) < 60 or text.count("oss") + text.count("ime") < _FEWEST_RECORDS:
        return [text]
    places = defaultdict(list)
    for match in _COUNTED.finditer(text):
        places[match[1].lower()].append(match.start())
    repeated = {name: starts for name, starts in places.items() if len(starts) >= _FEWEST_RECORDS}
    if repeated.keys() <= {"loss"} and len(places["loss"]) < 3 * _FEWEST_RECORDS:
        return [text]  # one step may have several losses
    most = max(map(len, repeated.values()))
    starts = min(starts for starts in repeated.values() if len(starts) > most / 3)
    return [text[start:end] for start, end in pairwise([0, *starts, len(text)])]


def _parts(text: str) -> Iterator[str]:
    """Cut where another line plainly begins: two ranks wrote at once, or a paste lost its line breaks."""
    if "\\n" in text and "Traceback (most" in text:  # a traceback inside a JSON string or a repr
        for part in text.replace('\\"', '"').split("\\n"):
            yield from _parts(part)
        return
    if text.count(" > ") > 2 and 'File "' in text:  # a Markdown quote that lost its line breaks
        for part in re.split(r" >(?= |$)", text):
            yield from _parts(part)
        return
    starts = [0]
    for match in _JOINT.finditer(text):
        before = text[starts[-1] : min(match.start(), starts[-1] + _HEADER_WIDTH)]
        is_wrapped = match[0].endswith(": ") and _wraps_error(before)
        # Within a word, a name is a line's start only after source code: `XlaRuntimeError` is one name.
        is_one_name = match["glued"] and not before.startswith(("  ", 'File "'))
        if before.strip() and not is_wrapped and not is_one_name:
            starts.append(match.start())
    for start, end in pairwise([*starts, len(text)]):
        yield text[start:end]


def _wraps_error(before: str) -> bool:
    """Whether an exception's name after this text is part of the same message, or of a logger's record."""
    return bool(re.match(rf"\s*{EXCEPTION_NAME}: ", before) or re.search(r"(?i)warn|\binfo\b|retry", before))
