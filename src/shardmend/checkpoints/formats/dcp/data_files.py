"""The `.distcp` files of a DCP checkpoint, held against what its metadata says of them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.scalars import read_scalar
from shardmend.checkpoints.containers.torch_chunks import ChunkReader
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.dcp.metadata_file import DcpIndex, Stretch
from shardmend.checkpoints.formats.part import Folder
from shardmend.checkpoints.formats.state_extraction import extract_state
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names, shorten
from shardmend.storage.text import size_of
from shardmend.tensors.chunks import Box, ChecksumRange, StoredArray
from shardmend.tensors.dtypes import DType

DATA_FILE = re.compile(r"__(\d{1,9})_\d+\.distcp")
_ZIP_END_BYTES = 22
_COUNTERS_READ = 16


class DataFiles:
    """Opens chunks, and judges each file as a whole.

    A chunk does not say which tensor it is part of. So once a file proves not to be the one that the metadata
    describes, none of its chunks is trusted, however well they fit.
    """

    def __init__(
        self, folder: Folder, index: DcpIndex, metadata: MetadataBuilder, *, include_optimizer_state: bool
    ) -> None:
        self._folder, self._description, self._carry = folder, metadata, include_optimizer_state
        self._values: dict[str, object] = {}
        self._chunks = ChunkReader(folder.storage)
        self._expected: dict[str, int] = defaultdict(int)
        for file, offset_bytes, size_bytes in index.stretches:
            self._expected[file] = max(self._expected[file], offset_bytes + size_bytes)
        self._paths = {file: folder.path_of(file) for file in self._expected}
        self._faults: dict[str, Finding] = {}
        self._victims: dict[str, list[str]] = defaultdict(list)
        self._distrusted: set[str] = set()
        metadata.files += self._paths.values()
        metadata.ranks |= {self._paths[m[0]]: int(m[1]) for m in map(DATA_FILE.fullmatch, self._expected) if m}
        metadata.world_size = max(metadata.ranks.values(), default=-1) + 1 or None
        self._put_back_swapped()
        self._sizes = {file: self._usable_bytes(file) for file in self._expected}
        # A rank with nothing to save writes an empty file, which no metadata lists.
        strays = [n for n in folder.files() if DATA_FILE.fullmatch(n) and folder.entries[n].size_bytes]
        if (strays := [name for name in strays if name not in self._expected]) and metadata.names_complete:
            message = f"The metadata does not list {format_names(strays)}."
            metadata.findings.append(catalogue.LEFTOVERS(message, folder.path_of(strays[0])))
            metadata.corrections |= dict.fromkeys(map(folder.path_of, strays))

    def _put_back_swapped(self) -> None:
        """A file can be told by its size, but only if no other should have that size."""
        entries, rivals = self._folder.entries, Counter(self._expected.values())
        wrong = {
            file: entries[file].size_bytes
            for file, size in self._expected.items()
            if file in entries and entries[file].size_bytes != size
        }
        holders = {size_bytes: file for file, size_bytes in wrong.items()}
        for file, size_bytes in self._expected.items():
            if size_bytes in holders and rivals[size_bytes] == 1 and (file in wrong or file not in entries):
                path, self._paths[file] = self._paths[file], self._folder.path_of(holders[size_bytes])
                self._description.corrections[path] = self._paths[file]
                message = (
                    f"The file's chunks are in {holders[size_bytes]}, which alone has the size that it should have."
                )
                self._description.findings.append(catalogue.MISPLACED(message, path))

    def _usable_bytes(self, file: str) -> int:
        storage, path, expected = self._folder.storage, self._paths[file], self._expected[file]
        try:
            size_bytes = size_of(storage, path)
        except DamagedFileError as fault:
            self._faults[file] = fault.finding
            return 0
        if size_bytes == expected:
            return size_bytes
        sizes = f"it has {size_bytes:,} bytes, and the metadata describes {expected:,}"
        if size_bytes > expected or storage.read(path, max(size_bytes - _ZIP_END_BYTES, 0), min(size_bytes, 4)) == (
            b"PK\x05\x06"
        ):
            self._distrust(file, catalogue.MIXED_STEPS(f"The file is another rank's or another save's: {sizes}.", path))
            return 0
        self._faults[file] = catalogue.TRUNCATED(f"The file is cut short: {sizes}.", path)
        return size_bytes

    def _distrust(self, file: str, finding: Finding) -> None:
        self._faults[file] = finding
        self._distrusted.add(self._paths[file])

    def trusts(self, record: ChecksumRange) -> bool:
        return record.file not in self._distrusted

    def arrays_of(self, key: str, dtype: DType, chunks: dict[Box, Stretch]) -> list[tuple[Box, StoredArray]]:
        arrays = []
        for box, stretch in chunks.items():
            if array := self._open(key, stretch, is_tensor=True):
                if array.shape == box.sizes and array.dtype == dtype:
                    arrays.append((box, array))
                    continue
                message = f"The file is another rank's or another save's: its chunk of {shorten(key)} does not fit."
                self._distrust(stretch.file, catalogue.MIXED_STEPS(message, array.file))
        return arrays

    def date(self, counters: Iterable[tuple[str, Stretch]]) -> None:
        """Compare the files' counts of optimizer steps. Parameters may differ in theirs, but not file by file."""
        by_file: dict[str, list[float]] = defaultdict(list)
        for key, stretch in counters:
            if len(by_file[stretch.file]) < _COUNTERS_READ and (array := self._open(key, stretch, is_tensor=True)):
                by_file[stretch.file].append(read_scalar(self._folder.storage, array))
        read = {file: [step for step in steps if not math.isnan(step)] for file, steps in by_file.items()}
        read = {
            file: steps for file, steps in read.items() if len(steps) >= 3 and self._paths[file] not in self._distrusted
        }
        if not read or any(len(set(steps)) > 1 for steps in read.values()):
            return
        votes = Counter(steps[0] for steps in read.values())
        right = max(votes, key=lambda step: (votes[step], step))
        self._description.optimizer_step = int(right)
        self._description.undated = len(read) < len(self._expected)
        for file, steps in read.items():
            if steps[0] != right:
                message = f"The file is from optimizer step {steps[0]:.0f}, and the others from step {right:.0f}."
                self._distrust(file, catalogue.MIXED_STEPS(message, self._paths[file]))

    def open_blob(self, key: str, stretch: Stretch) -> object:
        """An entry that is no tensor. Its value is None if it is damaged, or if none is to be carried."""
        self._open(key, stretch, is_tensor=False)
        return self._values.pop(key, None)

    def _open(self, key: str, stretch: Stretch, *, is_tensor: bool) -> StoredArray | None:
        file, offset_bytes, size_bytes = stretch
        path = self._paths[file]
        if offset_bytes + size_bytes <= self._sizes[file]:
            try:
                if is_tensor:
                    array = self._chunks.array(path, offset_bytes, size_bytes)
                    self._description.checksum_ranges.append(array.checksum_range)
                    return array
                blob = self._chunks.value(path, offset_bytes, size_bytes)
                with checked.parsing(path):
                    self._description.checksum_ranges += blob.records()
                    self._values[key] = extract_state(blob, blob.value) if self._carry else None
                self._description.findings += blob.findings()
                return None
            except DamagedFileError:
                broken = catalogue.MALFORMED(f"The zip of {shorten(key)}, at byte {offset_bytes:,}, is broken.", path)
                if self._sizes[file] < self._expected[file]:
                    self._distrust(file, self._faults[file])
                self._faults.setdefault(file, broken)
        self._victims[file].append(key)
        return None

    def finish(self) -> None:
        self._description.findings += self._chunks.findings
        for file, finding in self._faults.items():
            tensors = tuple(dict.fromkeys(self._victims[file]))
            self._description.findings.append(replace(finding, tensors=tensors))
