"""From what the user typed to streams of UTF-8: files, folders, pipes and stdin, packed or not.

Logs are read front to back and may still be growing, so this does not go through `Storage`.
"""

import bz2
import codecs
import contextlib
import gzip
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from io import BufferedIOBase
from typing import NamedTuple, cast

from shardmend.findings.causes import reading
from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.storage.urls import refuse_url

STDIN = "-"
MAX_ENTRIES = 200_000
"""Files and folders under one folder. A job of 16,000 ranks with a log and a dump for each has a quarter of this."""
_HEAD_BYTES = 4096
_READ_BYTES = 32 << 10
_NOT_LOGS = re.compile(
    r"\.(pt|pth|bin|ckpt|safetensors|distcp|np[yz]|arrow|parquet|h5|onnx|gguf|model|metadata|py|pyc|sh|sbatch|slurm"
    r"|ya?ml|toml|cfg|ini|jinja|csv|tsv|md|html|ipynb|so|o|cu|cpp|h|png|jpe?g|pdf|zip|tar|wandb)$"
    r"|^(latest|merges\.txt|vocab\.\w+|requirements.*|events\.out\.tfevents.*|random_states_.*|.*\.index\.json)$"
    r"|^(\w*config|tokenizer\w*|special_tokens_map|added_tokens|shardmend)\.json$"
)
_ATTEMPT = re.compile(r"attempt_(\d{1,9})")
_JOB = re.compile(r"(slurm-|.*?\D(?=[1-9]\d{4})|(?=[1-9]\d{4}))(\d{1,12})\.(?:out|err)(?:\.gz)?")
_UNPACKERS: dict[bytes, Callable[..., object]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Source(NamedTuple):
    path: str
    is_named: bool
    """Whether the user asked for this very file, and so has to hear if it cannot be used."""
    data: bytes | None = None
    """The log itself, where it was pasted and is no file."""

    @property
    def name(self) -> str:
        return "stdin" if self.path == STDIN else self.path


def find_sources(paths: Sequence[str], notes: list[Finding]) -> list[Source]:
    found: dict[str, Source] = {}
    for path in paths:
        refuse_url(path, "Download the log, or pipe it to `shardmend logs -`.")
        if path != STDIN and os.path.isdir(path):
            sources = [Source(file, False) for file in _files_under(path, notes)]
        else:
            sources = [Source(path, True)]
        for source in sources:
            found.setdefault(os.path.realpath(source.path), source)
    return list(found.values())


def _files_under(top: str, notes: list[Finding]) -> list[str]:
    def note(error: OSError) -> None:
        notes.append(reading.UNCHECKED(f"Cannot read it: {error.strerror}.", error.filename))

    files: list[str] = []
    seen, entries = {os.path.realpath(top)}, 0
    for folder, folders, names in os.walk(top, onerror=note, followlinks=True):
        if (entries := entries + len(folders) + len(names)) > MAX_ENTRIES:
            raise ShardmendError(f"{top} holds more than {MAX_ENTRIES:,} files.", "Name the logs, or their folder.")
        if "pyvenv.cfg" in names:
            folders.clear()
            continue
        real = {
            os.path.realpath(os.path.join(folder, name)): name for name in keep_last_attempt(folder, folders, notes)
        }
        folders[:] = [name for path, name in real.items() if path not in seen and not name.startswith((".", "__"))]
        seen.update(real)
        logs = [name for name in keep_last_job(folder, names, notes) if name[0] != "." and not _NOT_LOGS.search(name)]
        files += filter(os.path.isfile, (os.path.join(folder, name) for name in logs))
    return _with_last_state(sorted(files, key=natural_sort_key))


def natural_sort_key(path: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", path)]


def keep_last_attempt(folder: str, names: list[str], notes: list[Finding]) -> list[str]:
    """torchrun keeps the logs of each restart in a folder of its own."""
    older = sorted(filter(_ATTEMPT.fullmatch, names), key=natural_sort_key)[:-1]
    if older:
        notes.append(reading.UNCHECKED(f"Only the last attempt was read, not {format_names(older)}.", folder))
    return sorted(set(names) - set(older))


def keep_last_job(folder: str, names: list[str], notes: list[Finding]) -> list[str]:
    """SLURM names its files for the job, and people keep those of many jobs together."""
    jobs = {
        name: int(match[2])
        for name in names
        if (match := _JOB.fullmatch(name)) and not re.search(r"(?i)(rank|node|worker|gpu|task|host|\d_)\W?$", match[1])
    }
    newest = max(jobs.values(), default=0)
    older = sorted(name for name, job in jobs.items() if job < newest)
    if older:
        notes.append(reading.UNCHECKED(f"Only job {newest} was read, not {format_names(older)}.", folder))
    return sorted(set(names) - set(older))


def _with_last_state(files: list[str]) -> list[str]:
    """Each checkpoint repeats the history of those before it. The final state lies above them."""
    states = [file for file in files if os.path.basename(file) == "trainer_state.json"]
    newest = max(reversed(states), key=os.path.getsize, default=None)
    return [file for file in files if file == newest or file not in states]


def read_chunks(source: Source, notes: list[Finding]) -> Iterator[bytes]:
    """The unpacked bytes. An archive that is cut short or damaged gives what it can, and a note."""
    if source.data is not None:
        yield source.data
        return
    try:
        with contextlib.ExitStack() as stack:
            raw = sys.stdin.buffer if source.path == STDIN else stack.enter_context(open(source.path, "rb"))
            stream = cast(BufferedIOBase, raw)
            magic = raw.peek(8) if hasattr(raw, "peek") else b""
            unpack = next((unpack for mark, unpack in _UNPACKERS.items() if magic.startswith(mark)), None)
            if unpack:
                yield from _unpacked(cast(BufferedIOBase, unpack(stream)), source, notes)
            else:
                yield from iter(lambda: stream.read(_READ_BYTES), b"")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        if source.is_named:
            raise UnreadableError(f"Cannot read {source.name}: {reason}.") from None
        notes.append(reading.UNCHECKED(f"Cannot read it: {reason}.", source.name, severity="warning"))


def _unpacked(stream: BufferedIOBase, source: Source, notes: list[Finding]) -> Iterator[bytes]:
    try:
        yield from iter(lambda: stream.read1(_READ_BYTES), b"")
    except (EOFError, OSError, zlib.error, lzma.LZMAError):
        message = "The archive is cut short or damaged, so the end of the log was not seen."
        notes.append(reading.UNCHECKED(message, source.name, severity="warning"))


def encoding_of(head: bytes) -> str | None:
    """None for what is not text."""
    head = head[:_HEAD_BYTES]
    if marked := next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 3 and min(even, odd) < len(head) / 20:
        return "utf-16-le" if odd > even else "utf-16-be"
    # A run of zeros is what NFS and log rotation leave in a text file.
    text = re.sub(rb"\0{16,}", b"", head)
    controls = len(text) - len(text.translate(None, bytes([*range(7), *range(14, 27), *range(28, 32)])))
    return None if controls > max(8, len(text) / 20) else "utf-8"


def as_utf8(pieces: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    if encoding == "utf-8":
        return pieces
    return (text.encode() for text in codecs.iterdecode(pieces, encoding, "replace"))
