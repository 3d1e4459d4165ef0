"""The zip files that torch writes: stored members under one folder, with zip64 where it is needed.

An archive may be a whole file or, as in DCP, a stretch of one. Offsets inside it count from its own start.
"""

import struct
from typing import NamedTuple

from isal.isal_zlib import crc32

from shardmend.findings import catalogue
from shardmend.findings.errors import FileFault, not_read_yet, past_limit
from shardmend.findings.words import byte_size, clipped
from shardmend.storage.base import Storage
from shardmend.tensors.pieces import Record

MAGIC = b"PK\x03\x04"
MAX_DIRECTORY_BYTES = 128 << 20
"""Room for a million tensors in one file."""

_WINDOW_BYTES = 2048
"""Read at least this much at once. It takes in all the headers at either end of a DCP chunk."""
_MAX_COMMENT_BYTES = 0xFFFF
_IN_ZIP64 = 0xFFFFFFFF
_END = struct.Struct("<4s6xHIIH")
_END64_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_CENTRAL = struct.Struct("<4s6xH4xIIIHHH8xI")
_CENTRAL_CRC_OFFSET = 16
_LOCAL = struct.Struct("<4s22xHH")


class Member(NamedTuple):
    header_offset: int
    size_bytes: int
    crc: int
    crc_offset: int
    """Where the directory keeps the CRC."""


class ZipArchive:
    """Raises ValueError for a broken structure, so use it under `checked.parsing`."""

    def __init__(self, storage: Storage, path: str, start: int, size_bytes: int) -> None:
        self._storage, self.path, self._start, self._size = storage, path, start, size_bytes
        self._window, self._window_start = b"", 0
        self.folder = b""
        """The file's stem when it was saved, or `archive` if it was saved to a stream."""
        self.members: dict[bytes, Member] = {}
        self.directory_offset = 0
        self._read_directory()
        # After `set_crc32_options(False)`, torch writes 0 for every CRC.
        self._has_crcs = any(member.crc for member in self.members.values())

    def _bytes(self, offset: int, size_bytes: int) -> bytes:
        if offset < 0 or offset + size_bytes > self._size:
            raise ValueError("its zip directory points outside the file")
        if not self._window_start <= offset <= self._window_start + len(self._window) - size_bytes:
            length = min(max(size_bytes, _WINDOW_BYTES), self._size - offset)
            self._window, self._window_start = self._storage.read(self.path, self._start + offset, length), offset
        return self._window[offset - self._window_start : offset - self._window_start + size_bytes]

    def _find_end(self) -> int:
        for tail_bytes in (_WINDOW_BYTES, _MAX_COMMENT_BYTES + _END.size):
            start = max(self._size - tail_bytes, 0)
            tail = self._bytes(start, self._size - start)
            at = tail.rfind(b"PK\x05\x06", 0, max(len(tail) - _END.size + 4, 0))
            if at >= 0:
                return start + at
        raise FileFault(
            catalogue.TRUNCATED(f"The file is cut short after {byte_size(self._size)}: its zip has no end.", self.path)
        )

    def _read_directory(self) -> None:
        end = self._find_end()
        _, entries, size_bytes, offset, _ = _END.unpack(self._bytes(end, _END.size))
        magic, end64 = _END64_LOCATOR.unpack(self._bytes(end - _END64_LOCATOR.size, _END64_LOCATOR.size))
        if magic == b"PK\x06\x07":
            magic, entries, size_bytes, offset = _END64.unpack(self._bytes(end64, _END64.size))
            if magic != b"PK\x06\x06":
                raise ValueError("its zip64 end record is not where it should be")
        if MAX_DIRECTORY_BYTES < size_bytes <= self._size:
            raise past_limit(self.path, f"its zip directory is larger than {byte_size(MAX_DIRECTORY_BYTES)}")
        self.directory_offset = offset
        directory, at = self._bytes(offset, size_bytes), 0
        if entries * _CENTRAL.size > size_bytes:
            raise ValueError("its zip directory claims more members than it holds")
        for _ in range(entries):
            at = self._read_entry(directory, at)

    def _read_entry(self, directory: bytes, at: int) -> int:
        magic, method, crc, stored, size, name_length, extra, comment, offset = _CENTRAL.unpack_from(directory, at)
        if magic != b"PK\x01\x02":
            raise ValueError("its zip directory is broken")
        name_end = at + _CENTRAL.size + name_length
        folder, _, name = directory[at + _CENTRAL.size : name_end].partition(b"/")
        if _IN_ZIP64 in (size, stored, offset):
            size, stored, offset = _widened(directory[name_end : name_end + extra], [size, stored, offset])
        if method == 8 and size:
            raise not_read_yet(self.path, "a compressed zip", "If it is an archive of a checkpoint, unpack it first.")
        if stored != size or offset + size > self._size:
            raise ValueError(f"its member {_shown(name)} claims more bytes than the file holds")
        self.folder = self.folder or folder
        self.members[name] = Member(offset, size, crc, self.directory_offset + at + _CENTRAL_CRC_OFFSET)
        return int(name_end + extra + comment)

    def record(self, name: bytes) -> Record:
        if name not in self.members:
            raise ValueError(f"its zip has no member {_shown(name)}")
        offset, size_bytes, crc, _ = self.members[name]
        if size_bytes:
            # Only the local header knows the padding that aligns the data.
            full_name = self.folder + b"/" + name
            header = self._bytes(offset, _LOCAL.size + len(full_name))
            magic, name_length, extra_length = _LOCAL.unpack_from(header)
            offset += _LOCAL.size + name_length + extra_length
            if magic != MAGIC or header[_LOCAL.size :] != full_name or offset + size_bytes > self._size:
                raise ValueError(f"the header of its member {_shown(name)} is broken")
        return Record(self.path, self._start + offset, size_bytes, crc if self._has_crcs else None)

    def read(self, name: bytes, most_bytes: int) -> bytes:
        """A small member, verified."""
        record = self.record(name)
        if record.size_bytes > most_bytes:
            raise past_limit(self.path, f"its member {_shown(name)} is larger than {byte_size(most_bytes)}")
        data = self._bytes(record.offset_bytes - self._start, record.size_bytes)
        if record.crc not in (None, crc32(data)):
            raise FileFault(catalogue.BAD_CHECKSUM(f"The file's {_shown(name)} fails its checksum.", self.path))
        return data


def _shown(name: bytes) -> str:
    return clipped(name.decode("utf-8", "replace"), 60)


def _widened(extra: bytes, fields: list[int]) -> list[int]:
    """Replace each field that did not fit in 32 bits by its value from the zip64 extra field."""
    at = 0
    while True:
        kind, length = struct.unpack_from("<HH", extra, at)
        if kind == 1:
            values = list(struct.unpack_from(f"<{length // 8}Q", extra, at + 4))
            return [values.pop(0) if field == _IN_ZIP64 else field for field in fields]
        at += 4 + length
