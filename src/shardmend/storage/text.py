"""Reads small text files as people really save them: with a byte order mark, in UTF-16, with comments."""

import codecs
import json
import re

from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, ShardmendError, over_limit_error
from shardmend.findings.formatting import format_bytes
from shardmend.storage.base import Storage

MAX_TEXT_BYTES = 256 << 20
"""The largest tokenizers and indexes in use are a fifth of this."""

_LFS_POINTER = b"version https://git-lfs"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRING = r'("(?:[^"\\\n]|\\.)*"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])")


def size_of(storage: Storage, path: str) -> int:
    """Return the size of a file. Raises `DamagedFileError` if it is missing, empty or a Git LFS pointer."""
    entry = storage.stat(path)
    if entry is None or entry.is_folder:
        raise DamagedFileError(catalogue.MISSING("The file is missing.", path))
    if not entry.size_bytes:
        raise DamagedFileError(catalogue.TRUNCATED("The file is empty.", path))
    if entry.size_bytes < 1024 and storage.read(path, 0, entry.size_bytes).startswith(_LFS_POINTER):
        raise DamagedFileError(catalogue.LFS_POINTER("The file is a Git LFS pointer, not the data.", path))
    return entry.size_bytes


def read_small(storage: Storage, path: str, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Return the contents of a file that is no larger than `max_bytes`."""
    size_bytes = size_of(storage, path)
    if size_bytes > max_bytes:
        raise over_limit_error(
            path, f"it is {format_bytes(size_bytes)}, and the limit for its kind is {format_bytes(max_bytes)}"
        )
    return storage.read(path, 0, size_bytes)


def as_utf8(data: bytes) -> bytes:
    """Return the same text in UTF-8, without a byte order mark."""
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encoding is None and len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    return data.decode(encoding, "replace").encode() if encoding else data


def read_text(storage: Storage, path: str) -> str:
    """Return the text of a file. Raises `DamagedFileError` if it cannot be decoded."""
    data = as_utf8(read_small(storage, path))
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DamagedFileError(catalogue.MALFORMED(f"Line {line} is not UTF-8 or UTF-16 text.", path)) from None


def read_json(storage: Storage, path: str) -> dict[str, object]:
    """Return the JSON object in a file."""
    text = read_text(storage, path)
    try:
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            value = json.loads(_LAST_COMMA.sub(_keep_strings, _COMMENT.sub(_keep_strings, text)))
    except RecursionError:
        raise over_limit_error(path, "its JSON nests too deeply") from None
    except ValueError as error:
        raise DamagedFileError(catalogue.MALFORMED(f"The file is not valid JSON: {error}.", path)) from None
    if not isinstance(value, dict):
        raise DamagedFileError(catalogue.MALFORMED("The file holds no JSON object.", path))
    return value


def read_option_json(storage: Storage, path: str, option: str) -> dict[str, object]:
    """Return the JSON object in a file that an option names. An error in it does not count as checkpoint damage."""
    try:
        return read_json(storage, path)
    except DamagedFileError as fault:
        raise ShardmendError(str(fault), f"Correct that file, or pass another one to {option}.") from None


def _keep_strings(match: re.Match[str]) -> str:
    return match[1] or "\n" * match[0].count("\n")


def json_bytes(value: object) -> bytes:
    """Return a value as indented JSON."""
    return json.dumps(value, indent=2).encode() + b"\n"
