"""Opening the zips in DCP's `.distcp` files, and checking those files against `.metadata`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.scalars import read_scalar
from shardmend.checkpoints.containers.torch_chunks import ChunkReader
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.dcp.metadata_file import DcpMetadata, StorageInfo
from shardmend.checkpoints.formats.file_sets import known_steps, majority_step, optimizer_step_message
from shardmend.checkpoints.formats.part import Folder
from shardmend.checkpoints.formats.state_extraction import extract_state
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names, shorten
from shardmend.storage.text import checked_file_size
from shardmend.tensors.chunks import Box, StoredArray
from shardmend.tensors.dtypes import DType

DATA_FILE = re.compile(r"__(\d{1,9})_\d+\.distcp")
_ZIP_END_MAGIC = b"PK\x05\x06"
_ZIP_END_BYTES = 22
_MIN_STEPS_READ, _MAX_STEPS_READ = 3, 16
"""A file's step is known if at least the minimum of its parameters record one. At most the maximum are read."""


class DataFiles:
    """The data files of one checkpoint. Opening their zips collects what is wrong with each file as a whole.

    A chunk does not say which tensor it is part of. So once a file proves not to be the one that `.metadata`
    describes, none of its chunks is trusted, even those of the right shape.
    """

    def __init__(self, folder: Folder, dcp_metadata: DcpMetadata, builder: MetadataBuilder) -> None:
        self._folder, self._builder = folder, builder
        self._reader = ChunkReader(folder.storage)
        self._expected_bytes: dict[str, int] = defaultdict(int)
        for file, offset_bytes, size_bytes in dcp_metadata.storage_infos:
            self._expected_bytes[file] = max(self._expected_bytes[file], offset_bytes + size_bytes)
        self._paths = {file: folder.path_of(file) for file in self._expected_bytes}
        self._errors: dict[str, Finding] = {}
        self._lost_keys: dict[str, list[str]] = defaultdict(list)
        self.rejected_paths: set[str] = set()
        """The files of another rank or save, as far as the zips opened so far have shown."""
        builder.files += self._paths.values()
        for file, path in self._paths.items():
            if match := DATA_FILE.fullmatch(file):
                builder.ranks[path] = int(match[1])
        builder.world_size = max(builder.ranks.values(), default=-1) + 1 or None
        self._put_back_swapped()
        self._usable_bytes = {file: self._count_usable_bytes(file) for file in self._paths}
        # A rank with nothing to save writes an empty file, which no metadata lists.
        on_disk = [name for name in folder.files() if DATA_FILE.fullmatch(name) and folder.entries[name].size_bytes]
        leftovers = [name for name in on_disk if name not in self._paths]
        if leftovers and builder.all_names_known:  # otherwise a metadata file is lost, which may have listed them
            message = f"The metadata does not list {format_names(leftovers)}."
            builder.report_leftovers(list(map(folder.path_of, leftovers)), message)

    def _put_back_swapped(self) -> None:
        """Identify a misnamed file by its size, if no other file should have that size."""
        entries = self._folder.entries
        files_per_size = Counter(self._expected_bytes.values())
        wrong_sizes = {
            file: entries[file].size_bytes
            for file, size_bytes in self._expected_bytes.items()
            if file in entries and entries[file].size_bytes != size_bytes
        }
        by_size = {size_bytes: file for file, size_bytes in wrong_sizes.items()}
        for file, size_bytes in self._expected_bytes.items():
            is_wrong_or_missing = file in wrong_sizes or file not in entries
            if is_wrong_or_missing and size_bytes in by_size and files_per_size[size_bytes] == 1:
                path = self._paths[file]
                self._paths[file] = self._builder.corrections[path] = self._folder.path_of(by_size[size_bytes])
                message = f"The file was renamed to {by_size[size_bytes]}, the only file that has its expected size."
                self._builder.findings.append(catalogue.MISPLACED(message, path))

    def _count_usable_bytes(self, file: str) -> int:
        storage, path, expected = self._folder.storage, self._paths[file], self._expected_bytes[file]
        try:
            size_bytes = checked_file_size(storage, path)
        except DamagedFileError as error:
            self._errors[file] = error.finding
            return 0
        if size_bytes == expected:
            return size_bytes
        sizes = f"it has {size_bytes:,} bytes, and the metadata describes {expected:,}"
        # A short file that ends with a complete zip was written that way, and not truncated.
        zip_end = max(size_bytes - _ZIP_END_BYTES, 0)
        if size_bytes > expected or storage.read(path, zip_end, min(size_bytes, 4)) == _ZIP_END_MAGIC:
            self._reject(file, f"The file is from another rank or another save: {sizes}.")
            return 0
        self._errors[file] = catalogue.TRUNCATED(f"The file is truncated: {sizes}.", path)
        return size_bytes

    def _reject(self, file: str, message: str) -> None:
        self._errors[file] = catalogue.MIXED_STEPS(message, self._paths[file])
        self.rejected_paths.add(self._paths[file])

    def open_chunks(self, key: str, dtype: DType, chunks: dict[Box, StorageInfo]) -> list[tuple[Box, StoredArray]]:
        """Return the array of each chunk that is readable, and has the expected shape and dtype."""
        arrays = []
        for box, info in chunks.items():
            array = self._open_array(key, info)
            if array and array.shape == box.sizes and array.dtype == dtype:
                arrays.append((box, array))
            elif array:
                reason = f"its chunk of {shorten(key)} has the wrong shape or dtype"
                self._reject(info.file, f"The file is from another rank or another save: {reason}.")
        return arrays

    def _open_array(self, key: str, info: StorageInfo) -> StoredArray | None:
        if self._is_present(key, info):
            try:
                array = self._reader.array(self._paths[info.file], info.offset_bytes, info.size_bytes)
                self._builder.checksum_ranges.append(array.checksum_range)
                return array
            except DamagedFileError:
                self._report_broken_zip(key, info)
        return None

    def open_blob(self, key: str, info: StorageInfo, *, extract: bool) -> object:
        """Check an entry that is not a tensor. Return its value if `extract` is set and it is intact, or else None."""
        path = self._paths[info.file]
        if self._is_present(key, info):
            try:
                blob = self._reader.value(path, info.offset_bytes, info.size_bytes)
                with checked.parsing(path):
                    self._builder.checksum_ranges += blob.checksum_ranges()
                    value = extract_state(blob, blob.value) if extract else None
                self._builder.findings += blob.findings()
                return value
            except DamagedFileError:
                self._report_broken_zip(key, info)
        return None

    def _is_present(self, key: str, info: StorageInfo) -> bool:
        """Return whether the zip lies in the usable part of its file. If not, record its key as lost."""
        if info.offset_bytes + info.size_bytes <= self._usable_bytes[info.file]:
            return True
        self._lost_keys[info.file].append(key)
        return False

    def _report_broken_zip(self, key: str, info: StorageInfo) -> None:
        path = self._paths[info.file]
        # A short file with a broken zip may have lost bytes in the middle, which would shift all later chunks.
        if self._usable_bytes[info.file] < self._expected_bytes[info.file]:
            self.rejected_paths.add(path)
        message = f"The stored data of {shorten(key)}, a zip at byte {info.offset_bytes:,}, is broken."
        self._errors.setdefault(info.file, catalogue.MALFORMED(message, path))
        self._lost_keys[info.file].append(key)

    def reject_other_steps(self, counters: Iterable[tuple[str, StorageInfo]]) -> None:
        """Reject a file whose optimizer step differs from the majority's. Skip this if steps differ within a file."""
        steps_by_file: dict[str, list[float]] = defaultdict(list)
        for key, info in counters:
            if len(steps_by_file[info.file]) < _MAX_STEPS_READ and (array := self._open_array(key, info)):
                steps_by_file[info.file].append(read_scalar(self._folder.storage, array))
        file_steps = {}
        for file in steps_by_file:
            steps = known_steps(steps_by_file[file])
            if len(steps) >= _MIN_STEPS_READ and self._paths[file] not in self.rejected_paths:
                if len(set(steps)) > 1:
                    return
                file_steps[file] = steps[0]
        majority = majority_step(file_steps.values())
        if majority is None:
            return
        self._builder.optimizer_step = int(majority)
        self._builder.lacks_steps = len(file_steps) < len(self._paths)
        for file, step in file_steps.items():
            if step != majority:
                self._reject(file, optimizer_step_message(step, majority))

    def findings(self) -> list[Finding]:
        """Return what is wrong with each file, and which of the entries opened so far are lost with it."""
        return self._reader.findings + [
            replace(finding, tensors=tuple(dict.fromkeys(self._lost_keys[file])))
            for file, finding in self._errors.items()
        ]
