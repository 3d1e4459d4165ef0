"""Reads config and tokenizer files, and tests whether Transformers can read them."""

import codecs
import json
import re

from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.storage.base import Storage
from shardmend.storage.text import as_utf8, json_bytes, read_json, read_text, read_whole_file

NOT_PLAIN_UTF8 = "it starts with a byte order mark, or is in UTF-16"

_JSON = re.compile(
    r"((adapter|generation|(audio_)?tokenizer|(video_)?(pre)?processor)_)?config\.json|.+\.(safetensors|bin)\.index\.json"
    r"|(trainer_state|tokenizer|special_tokens_map|added_tokens|vocab|tekken|normalizer|chat_template)\.json"
)
_LARGE_JSON_BYTES = 1 << 20
_INDEX = ".index.json"
_INDEX_METADATA = "metadata"
_ZERO_FILL = bytes(16)
"""What a write that never reached the disk leaves. A vocabulary may hold a single zero byte as a token."""
_SENTENCEPIECE_START = b"\x0a"
"""The tag of a protocol buffer's first field: the first piece of the vocabulary."""

_SPACE = rb"[ \t\r\n]*"
_CHARACTERS = rb'[^"\\\x00-\x1f]*'
_STRING = rb'"%s(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})%s)*"%s' % (_CHARACTERS, _CHARACTERS, _SPACE)
_NUMBER = rb"-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?%s" % _SPACE
_VOCABULARY_ENTRIES = (
    rb"%s:%s%s" % (_STRING, _SPACE, _NUMBER),  # a token and its id
    rb"\[%s%s,%s(?:%s|%s)\]%s" % (_SPACE, _STRING, _SPACE, _STRING, _NUMBER, _SPACE),  # a merge, or a token's score
    _STRING,  # a merge, as older releases write it
)
_ENTRY_RUNS = [rb"((?:%s,%s){2})(?:%s,%s){1,64}" % (entry, _SPACE, entry, _SPACE) for entry in _VOCABULARY_ENTRIES]
_ANY_STRING = rb'("[^"\\]*(?:\\.[^"\\]*)*"?)'
"""Matching the other strings too keeps a run from starting inside one."""
_RUN_OR_STRING = b"|".join([*_ENTRY_RUNS, _ANY_STRING])


def is_loaded_as_json(name: str) -> bool:
    """Return whether Transformers or PEFT parses the file of this name with `json.loads`."""
    return bool(_JSON.fullmatch(name))


def find_json_fault(path: str, data: bytes) -> str | None:
    """Return why Transformers cannot use these bytes as the JSON file at `path`, or None if it can."""
    try:
        text = shorten_vocabulary(data) if len(data) > _LARGE_JSON_BYTES else data.decode()
        # Each object is reduced to the one key that matters, so that a large file takes less memory.
        keys = json.loads(text, object_hook=lambda members: members.keys() & {_INDEX_METADATA})
    except UnicodeDecodeError:
        return "it is not UTF-8"
    except json.JSONDecodeError as error:
        if as_utf8(data) != data:
            return NOT_PLAIN_UTF8
        return f"line {error.lineno} is not valid JSON ({error.msg})"
    except (ValueError, RecursionError):
        return "it is not valid JSON"
    if not isinstance(keys, set):
        return None if path.endswith("vocab.json") else "it holds no JSON object"
    if path.endswith(_INDEX) and _INDEX_METADATA not in keys:
        return f'it has no "{_INDEX_METADATA}" entry'
    return None


def shorten_vocabulary(data: bytes) -> str:
    """Return the text with each run of well-formed vocabulary entries cut to its first two.

    Parsed whole, a vocabulary takes about ten times the size of its file. The result is valid JSON exactly if the data
    is, and has the same line numbers. Raises `UnicodeDecodeError` if the data is not UTF-8.
    """
    decoder = codecs.getincrementaldecoder("utf-8")()
    for start in range(0, len(data), _LARGE_JSON_BYTES):
        decoder.decode(data[start : start + _LARGE_JSON_BYTES])
    return re.sub(_RUN_OR_STRING, _shorten_run, data, flags=re.DOTALL).decode()


def _shorten_run(match: re.Match[bytes]) -> bytes:
    kept = match[match.lastindex or 0]
    return kept + b"\n" * match[0].count(b"\n", len(kept))


def read_auxiliary_file(storage: Storage, path: str) -> bytes:
    """Return a file's content in a form that Transformers reads: unchanged, if it already can.

    Raises `DamagedFileError` if the file is missing, truncated or corrupt.
    """
    data = read_whole_file(storage, path)
    if path.endswith(".json"):
        if find_json_fault(path, data) is None:
            return data
        document = read_json(storage, path)
        if path.endswith(_INDEX):
            document.setdefault(_INDEX_METADATA, {})
        return json_bytes(document)
    if path.endswith((".jinja", ".txt")):
        data = read_text(storage, path).encode()
        if _ZERO_FILL in data:
            raise DamagedFileError(catalogue.MALFORMED("Part of the text has been replaced by zero bytes.", path))
    if path.endswith((".model", ".spm")) and _is_broken_sentencepiece(data):
        raise DamagedFileError(catalogue.TRUNCATED("The SentencePiece model is truncated or corrupt.", path))
    return data


def _is_broken_sentencepiece(data: bytes) -> bool:
    if data.startswith(_SENTENCEPIECE_START):
        return not _is_whole_protobuf(data)
    return data.startswith(_ZERO_FILL)  # other tokenizers use the same file names


def _is_whole_protobuf(data: bytes) -> bool:
    """Return whether a SentencePiece model ends with a whole field, after the pieces. Each field has a length."""
    offset, tag = 0, 0
    while offset < len(data):
        tag, offset = _read_varint(data, offset)
        length, offset = _read_varint(data, offset)
        if tag & 7 != 2:
            return False
        offset += length
    return offset == len(data) and tag != _SENTENCEPIECE_START[0]


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the number at an offset, and the offset after it. That lies past the end if the number is cut off."""
    number = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, offset + index + 1
    return 0, len(data) + 1
