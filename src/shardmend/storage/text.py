"""Reads small text files as people really save them: with a byte order mark, in UTF-16, with comments."""

import codecs
import json
from collections.abc import Callable

import webencodings

from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, ShardmendError, over_limit_error
from shardmend.findings.formatting import format_bytes
from shardmend.storage.base import Storage

Parser = Callable[[str], object]

MAX_TEXT_BYTES = 256 << 20
"""The largest tokenizers and indexes in use are a fifth of this."""

_LFS_POINTER = b"version https://git-lfs"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def checked_file_size(storage: Storage, path: str) -> int:
    """Return the size of a file. Raises `DamagedFileError` if it is missing, empty or a Git LFS pointer."""
    entry = storage.stat(path)
    if entry is None or entry.is_folder:
        raise DamagedFileError(catalogue.MISSING("The file is missing.", path))
    if not entry.size_bytes:
        raise DamagedFileError(catalogue.TRUNCATED("The file is empty.", path))
    if entry.size_bytes < 1024 and storage.read(path, 0, entry.size_bytes).startswith(_LFS_POINTER):
        raise DamagedFileError(catalogue.LFS_POINTER("The file is a Git LFS pointer, not the data.", path))
    return entry.size_bytes


def read_whole_file(storage: Storage, path: str, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Return the contents of a file that is no larger than `max_bytes`."""
    size_bytes = checked_file_size(storage, path)
    if size_bytes > max_bytes:
        raise over_limit_error(
            path, f"it is {format_bytes(size_bytes)}, and the limit for its kind is {format_bytes(max_bytes)}"
        )
    return storage.read(path, 0, size_bytes)


def as_utf8(data: bytes) -> bytes:
    """Return the same text in UTF-8, without a byte order mark."""
    if not data.startswith(_BYTE_ORDER_MARKS):
        return data
    text: str = webencodings.decode(data, "utf-8")[0]
    return text.encode()


def read_text(storage: Storage, path: str) -> str:
    """Return the text of a file. Raises `DamagedFileError` if it cannot be decoded."""
    data = as_utf8(read_whole_file(storage, path))
    if b"\0" in data:
        message = "The file contains zero bytes: it is damaged, or is UTF-16 without a byte order mark."
        raise DamagedFileError(catalogue.MALFORMED(message, path))
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DamagedFileError(catalogue.MALFORMED(f"Line {line} is not UTF-8 or UTF-16 text.", path)) from None


def _parse_edited_json(text: str) -> object:
    """Parse JSON that has comments or trailing commas. Raises `ValueError` with the line of any other error."""
    import rapidjson

    try:
        return rapidjson.loads(text, parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)
    except rapidjson.JSONDecodeError as error:
        position, _, reason = str(error).removeprefix("Parse error at offset ").partition(": ")
        line = text.encode().count(b"\n", 0, int(position)) + 1
        raise ValueError(f"{reason.rstrip('.')}, in line {line}") from None


def read_json(storage: Storage, path: str, parse_edited: Parser = _parse_edited_json) -> dict[str, object]:
    """Return the JSON object in a file. `parse_edited` is used if it is not standard JSON."""
    text = read_text(storage, path)
    try:
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            value = parse_edited(text)
    except RecursionError:
        raise over_limit_error(path, "its JSON nests too deeply") from None
    except ValueError as error:
        raise DamagedFileError(catalogue.MALFORMED(f"The file is not valid JSON: {error}.", path)) from None
    if not isinstance(value, dict):
        raise DamagedFileError(catalogue.MALFORMED("The file holds no JSON object.", path))
    return value


def read_option_json(
    storage: Storage, path: str, option: str, parse_edited: Parser = _parse_edited_json
) -> dict[str, object]:
    """Return the JSON object in a file that an option names. An error in it does not count as checkpoint damage."""
    try:
        return read_json(storage, path, parse_edited)
    except DamagedFileError as fault:
        raise ShardmendError(str(fault), f"Correct that file, or pass another one to {option}.") from None


def json_bytes(value: object) -> bytes:
    """Return a value as indented JSON."""
    return json.dumps(value, indent=2).encode() + b"\n"
