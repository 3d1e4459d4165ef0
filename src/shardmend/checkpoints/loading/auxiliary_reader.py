"""Reading the config and tokenizer files of a checkpoint, and telling whether Transformers can."""

import json
import re

from shardmend.checkpoints.loading.json_outline import outline
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.storage.base import Storage
from shardmend.storage.text import as_utf8, json_bytes, read_json, read_small, read_text

NOT_PLAIN_UTF8 = "it starts with a byte order mark, or is in UTF-16"

_JSON = re.compile(
    r"((adapter|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json|.+\.(safetensors|bin)\.index\.json"
    r"|(trainer_state|tokenizer|special_tokens_map|added_tokens|vocab|tekken|normalizer|chat_template)\.json"
)
_LARGE_JSON_BYTES = 1 << 20
_INDEX = ".index.json"
_INDEX_METADATA = "metadata"
_UNWRITTEN = bytes(16)
"""What a write that never reached the disk leaves. A vocabulary may hold a single zero byte as a token."""
_SENTENCEPIECE_START = b"\x0a"
"""The tag of a protocol buffer's first field: the first piece of the vocabulary."""


def is_loaded_as_json(name: str) -> bool:
    """Return whether Transformers or PEFT parses the file of this name with `json.loads`."""
    return bool(_JSON.fullmatch(name))


def find_json_fault(path: str, data: bytes) -> str | None:
    """Return why Transformers cannot use these bytes as the JSON file at `path`, or None if it can."""
    try:
        text = outline(data) if len(data) > _LARGE_JSON_BYTES else data.decode()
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


def read_auxiliary_file(storage: Storage, path: str) -> bytes:
    """Return a file's content in a form that Transformers reads: its own bytes, wherever they will do.

    Raises `DamagedFileError` if the file is missing, cut short or broken.
    """
    data = read_small(storage, path)
    if path.endswith(".json"):
        if find_json_fault(path, data) is None:
            return data
        document = read_json(storage, path)
        if path.endswith(_INDEX):
            document.setdefault(_INDEX_METADATA, {})
        return json_bytes(document)
    if path.endswith((".jinja", ".txt")):
        data = read_text(storage, path).encode()
        if _UNWRITTEN in data:
            raise DamagedFileError(catalogue.MALFORMED("Part of the text has been replaced by zero bytes.", path))
    if path.endswith((".model", ".spm")) and _is_broken_sentencepiece(data):
        raise DamagedFileError(catalogue.TRUNCATED("The SentencePiece model is cut short or broken.", path))
    return data


def _is_broken_sentencepiece(data: bytes) -> bool:
    if data.startswith(_SENTENCEPIECE_START):
        return not _is_whole_protobuf(data)
    return data.startswith(_UNWRITTEN)  # other tokenizers use the same file names


def _is_whole_protobuf(data: bytes) -> bool:
    """Return whether a SentencePiece model ends with a whole field, after the pieces. Each field has a length."""
    at, tag = 0, 0
    while at < len(data):
        tag, at = _varint(data, at)
        length, at = _varint(data, at)
        if tag & 7 != 2:
            return False
        at += length
    return at == len(data) and tag != _SENTENCEPIECE_START[0]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number at an offset, and the offset after it. That lies past the end if the number is cut off."""
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, at + index + 1
    return 0, len(data) + 1
