"""Reading the small, concatenated `torch.save` zips of DCP, each with one tensor or one other value.

Two chunks of one shape and type differ only in their data and its CRC. So a chunk whose other bytes equal those
of one that was parsed in full is not parsed again, which is five times faster.
"""

from collections import defaultdict
from typing import NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchFile, TorchOpener
from shardmend.checkpoints.containers.zip_archive import ZipArchive
from shardmend.findings.finding import Finding
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import ChecksumRange, StoredArray

_SERIALIZATION_ID = b".data/serialization_id"
_DESCRIPTOR_CRC_OFFSET = 4
"""A member's data is followed by a descriptor, which repeats its CRC."""
_CRC_BITS = b"\xff" * 4
_DIGIT_BITS = b"\x0f"
"""The bits in which one ASCII digit differs from another."""
_MAX_HEAD_OR_TAIL_BYTES = 4096
_PATTERNS_PER_SIZE = 16


class _Pattern(NamedTuple):
    """The bytes around the data of a chunk that was parsed in full, to compare later chunks with."""

    head: bytes
    """The bytes before the data."""
    tail_bytes: int
    """The length of all that follows the data: the small members, and the zip directory."""
    mask: int
    tail: int
    """The bytes after the data as one integer. `mask` clears the bits that vary, such as the CRC's."""
    crc_offset: int
    array: StoredArray
    """Its offsets count from the start of the chunk."""


class ChunkReader:
    """Opens the zips at given places in files. Its methods raise `DamagedFileError` for a broken one."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._opener = storage, TorchOpener(storage)
        self._patterns: dict[int, list[_Pattern]] = defaultdict(list)
        self.findings: list[Finding] = []
        """The damage to chunks whose data could still be read."""

    def value(self, path: str, start: int, size_bytes: int) -> TorchFile:
        """Open a zip that holds an arbitrary pickled value."""
        with checked.parsing(path):
            return self._opener.open_zip(ZipArchive(self._storage, path, start, size_bytes))

    def array(self, path: str, start: int, size_bytes: int) -> StoredArray:
        """Return the array of a zip that holds one tensor."""
        patterns = self._patterns[size_bytes]
        if patterns and (array := self._match_pattern(patterns, path, start, size_bytes)):
            return array
        with checked.parsing(path):
            archive = ZipArchive(self._storage, path, start, size_bytes)
            chunk = self._opener.open_zip(archive)
            array = chunk.array(chunk.value)
            if findings := chunk.findings():
                self.findings += findings
            elif (
                len(patterns) < _PATTERNS_PER_SIZE
                and array.checksum_range.crc
                and array.checksum_range == archive.data_range(b"data/0")
            ):
                self._add_pattern(archive, array, start, size_bytes)
        return array

    def _match_pattern(self, patterns: list[_Pattern], path: str, start: int, size_bytes: int) -> StoredArray | None:
        head = self._storage.read(path, start, min(size_bytes, _MAX_HEAD_OR_TAIL_BYTES))
        for pattern in patterns:
            if head.startswith(pattern.head):
                tail = self._storage.read(path, start + size_bytes - pattern.tail_bytes, pattern.tail_bytes)
                if int.from_bytes(tail, "little") & pattern.mask != pattern.tail:
                    return None
                array, data = pattern.array, pattern.array.checksum_range
                crc = int.from_bytes(tail[pattern.crc_offset : pattern.crc_offset + 4], "little")
                checksum_range = ChecksumRange(path, start + data.offset_bytes, data.size_bytes, crc)
                return StoredArray(checksum_range, start + array.offset_bytes, array.dtype, array.shape, array.strides)
        return None

    def _add_pattern(self, archive: ZipArchive, array: StoredArray, start: int, size_bytes: int) -> None:
        head_bytes = array.checksum_range.offset_bytes - start
        tail_start = head_bytes + array.checksum_range.size_bytes
        tail_bytes = size_bytes - tail_start
        if (
            max(head_bytes, tail_bytes) > _MAX_HEAD_OR_TAIL_BYTES
            or archive.members[b"data.pkl"].header_offset > head_bytes
        ):
            return
        crc_offset = archive.members[b"data/0"].crc_offset - tail_start
        varying = [(_DESCRIPTOR_CRC_OFFSET, _CRC_BITS), (crc_offset, _CRC_BITS)]
        if _SERIALIZATION_ID in archive.members:
            identifier = archive.data_range(_SERIALIZATION_ID)
            offset = identifier.offset_bytes - start - tail_start
            varying.append((offset, _DIGIT_BITS * identifier.size_bytes))
            varying.append((offset + identifier.size_bytes + _DESCRIPTOR_CRC_OFFSET, _CRC_BITS))
            varying.append((archive.members[_SERIALIZATION_ID].crc_offset - tail_start, _CRC_BITS))
        if any(offset < 0 for offset, _ in varying):
            return
        mask = (1 << 8 * tail_bytes) - 1
        for offset, bits in varying:
            mask &= ~(int.from_bytes(bits, "little") << 8 * offset)
        head = self._storage.read(archive.path, start, head_bytes)
        tail = int.from_bytes(self._storage.read(archive.path, start + tail_start, tail_bytes), "little")
        relative = array._replace(
            checksum_range=array.checksum_range._replace(offset_bytes=head_bytes),
            offset_bytes=array.offset_bytes - start,
        )
        self._patterns[size_bytes].append(_Pattern(head, tail_bytes, mask, tail & mask, crc_offset, relative))
