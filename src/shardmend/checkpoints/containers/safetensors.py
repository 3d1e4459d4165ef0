"""safetensors: the length of a header, a JSON header, then every tensor's bytes with no gaps. No checksum."""

import json
from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple

from isal.isal_zlib import crc32

from shardmend.checkpoints.containers import checked
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, over_limit_error, unsupported_layout_error
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_bytes, shorten
from shardmend.storage.base import Storage
from shardmend.storage.text import size_of
from shardmend.tensors import dtypes
from shardmend.tensors.chunks import ChecksumRange, Shape, StoredArray
from shardmend.tensors.dtypes import DType

MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

_FREE_VALUES = 500_000
_DATA_ALIGNMENT = 64


class SafetensorsFile(NamedTuple):
    arrays: dict[str, StoredArray]
    """In the order of their data."""
    metadata: dict[str, str]
    header_crc: int
    findings: list[Finding]


def is_safetensors(head: bytes) -> bool:
    return head[8:].lstrip().startswith(b"{")


def read_safetensors(storage: Storage, path: str) -> SafetensorsFile:
    size_bytes = size_of(storage, path)
    head = storage.read(path, 0, min(size_bytes, 32))
    if size_bytes > 8 and not is_safetensors(head):
        raise checked.malformed(path, "it does not start with a safetensors header")
    start = 8 + int.from_bytes(head[:8], "little")
    if start > max(8 + MAX_HEADER_BYTES, size_bytes):
        raise checked.malformed(path, f"its header claims {start:,} bytes, and the file has {size_bytes:,}")
    if start > 8 + MAX_HEADER_BYTES:
        raise over_limit_error(
            path, f"its header claims {format_bytes(start)}, and the limit is {format_bytes(MAX_HEADER_BYTES)}"
        )
    if start > size_bytes:
        raise DamagedFileError(
            catalogue.TRUNCATED(f"The file ends after {format_bytes(size_bytes)}, inside its header.", path)
        )
    raw = storage.read(path, 0, start)
    if raw.count(b"{") + raw.count(b"[") + raw.count(b",") > _FREE_VALUES + start // 6:
        raise over_limit_error(path, "its header holds more than one value for every 6 bytes")
    with checked.parsing(path):
        try:
            header = json.loads(raw[8:].decode(), object_pairs_hook=_without_repeats)
        except RecursionError:
            raise over_limit_error(path, "its header nests too deeply") from None
        metadata = header.pop("__metadata__", None) or {}
        not_text = [key for key, value in metadata.items() if not isinstance(value, str)]
        metadata = {key: value for key, value in metadata.items() if key not in not_text}
        arrays = {checked.tensor_name(name): _array(path, start, name, entry) for name, entry in header.items()}
        arrays = dict(sorted(arrays.items(), key=lambda item: item[1].checksum_range[1:3]))
        end = start
        for name, array in arrays.items():
            if array.offset_bytes != end:
                raise ValueError(f"{shorten(name)} does not start where the tensor before it ends")
            end += array.span_bytes
        if end < size_bytes:
            raise ValueError(f"it goes on for {format_bytes(size_bytes - end)} after its last tensor")
    cut = f"The file is cut short: it has {size_bytes:,} of the {end:,} bytes that its header claims."
    findings = [catalogue.TRUNCATED(cut, path)] if end > size_bytes else []
    if not_text:
        message = (
            f"safetensors cannot read the file: the value of {shorten(not_text[0])!r} in its metadata is not text."
        )
        findings.append(catalogue.MALFORMED(message, path))
    for name, array in arrays.items():
        if array.offset_bytes + array.span_bytes > size_bytes:
            arrays[name] = array._replace(checksum_range=array.checksum_range._replace(truncated_at=size_bytes))
    return SafetensorsFile(arrays, metadata, crc32(raw), findings)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("its header has one name twice")
    return entries


def _array(path: str, start: int, name: str, entry: dict[str, Any]) -> StoredArray:
    code = checked.expect(entry["dtype"], str, "a tensor's type")
    if code not in dtypes.BY_CODE:
        raise unsupported_layout_error(path, f"a file with tensors of type {shorten(code, 20)}")
    dtype, shape = dtypes.BY_CODE[code], checked.shape(entry["shape"], "a tensor's shape")
    begin, end = checked.counts(entry["data_offsets"], "a tensor's place")
    if end - begin != prod(shape) * dtype.itemsize:
        raise ValueError(f"the shape {list(shape)} of {shorten(name)} does not fit its {end - begin:,} bytes")
    return StoredArray(ChecksumRange(path, start + begin, end - begin, None), start + begin, dtype, shape)


def header_for(tensors: Iterable[tuple[str, DType, Shape]]) -> bytes:
    """The start of a file whose data is these tensors, in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dtype, shape in tensors:
        end = offset + prod(shape) * dtype.itemsize
        entries[name] = {"dtype": dtype.code, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _DATA_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text
