"""The one writer of checkpoints and models: it reserves the files, streams them, verifies the source and commits.

On a local disk the data is read once, and the framing is filled in afterwards. A bucket or a cluster needs each file
from front to back, so there torch archives take a first pass to compute the CRCs in their framing.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, zip_longest

from shardmend.checkpoints.transfer.executor import Executor, Progress
from shardmend.checkpoints.transfer.jobs import needs_order
from shardmend.checkpoints.transfer.plan import Task, TensorSource, tasks_for
from shardmend.checkpoints.writing.destination import Destination
from shardmend.checkpoints.writing.files import ArchiveFile, CopiedFile, CrcLookup, OutputFile, SafetensorsFile
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Storage

_INTERLEAVED_FILES = 8
"""A file system lets one thread at a time write to a file, so the threads take turns among several."""

_Stretches = Iterable[tuple[int, Iterable[TensorSource | bytes]]]


class OutputWriter:
    """Writes `files` from `storage`, and commits them in their order. Closing it without a commit discards them."""

    def __init__(
        self, destination: Destination, storage: Storage, files: Mapping[str, OutputFile], progress: Progress | None
    ) -> None:
        self._storage, self._files, self._progress = storage, files, progress
        self._copies = {name: file for name, file in files.items() if isinstance(file, CopiedFile)}
        self._safetensors = {name: file for name, file in files.items() if isinstance(file, SafetensorsFile)}
        self._archives = {name: file for name, file in files.items() if isinstance(file, ArchiveFile)}
        header_bytes = sum(len(file.header) for file in self._safetensors.values())
        self._total_bytes = sum(file.size_bytes for file in files.values()) - header_bytes
        self._executor = Executor(storage, progress, self._total_bytes)
        self._pending_headers: dict[str, bytes] = {}
        self._output, self._commit = destination.create_output()

    def write(self, verify: Callable[[Executor], None] | None = None) -> None:
        """Stream the files, and refuse if the source has changed meanwhile.

        `verify` is given the executor, which knows the checksums and anomalies of all that was read.
        """
        self._output.reserve({name: file.size_bytes for name, file in self._files.items()})
        if self._copies:
            self._storage.track(file.path for file in self._copies.values() if file.size_bytes)
            self._executor.write(chain.from_iterable(map(self._data_tasks, self._copies)), self._output)
        if needs_order(self._output):
            self._write_front_to_back()
        else:
            self._write_data_first()
        if verify:
            verify(self._executor)
        self._storage.assert_unchanged()

    def commit(self, small_files: Mapping[str, bytes] | None = None) -> None:
        """Add the files that could be rendered only after the pass, and put the output in its place."""
        for name, header in self._pending_headers.items():
            self._output.write(name, 0, header)
        for name, data in (small_files or {}).items():
            self._output.put(name, data)
        self._commit()

    def close(self) -> None:
        """Release the output, and remove it unless it was committed."""
        self._output.close()

    def _data_tasks(self, name: str) -> Iterator[Task]:
        for offset_bytes, sources in self._files[name].data():
            yield from tasks_for(name, offset_bytes, sources)

    def _write_data_first(self) -> None:
        if self._safetensors:
            tasks = chain.from_iterable(map(self._data_tasks, self._safetensors))
            self._executor.write(tasks, self._output, digest=True)
            # The headers wait for the commit, so that an unfinished file does not open.
            self._pending_headers = {name: file.header for name, file in self._safetensors.items()}
        names = list(self._archives)
        for start in range(0, len(names), _INTERLEAVED_FILES):
            group = names[start : start + _INTERLEAVED_FILES]
            interleaved = chain.from_iterable(zip_longest(*map(self._data_tasks, group)))
            self._executor.write(filter(None, interleaved), self._output, digest=True)
            for name in group:
                for offset_bytes, data in self._archives[name].framing(self._executor.take_digest):
                    self._output.write(name, offset_bytes, data)

    def _write_front_to_back(self) -> None:
        first_pass = Executor(self._storage, self._progress, self._total_bytes)
        if self._archives:
            stretches = (sources for file in self._archives.values() for _, sources in file.data())
            first_pass.run(tasks_for(None, 0, chain.from_iterable(stretches)), digest=True)
        if files := self._safetensors | self._archives:
            tasks = (tasks_for(name, 0, _contents_in_order(file, first_pass.digest)) for name, file in files.items())
            self._executor.write(chain.from_iterable(tasks), self._output, digest=True)
        for name, file in self._archives.items():
            if any(self._executor.digest(key) != first_pass.digest(key) for key in file.storage_keys()):
                raise inconsistent_read_error(f"The source of {name}")


def _contents_in_order(file: SafetensorsFile | ArchiveFile, crc_of: CrcLookup) -> Iterator[TensorSource | bytes]:
    data: _Stretches = file.data()
    framing: _Stretches = ((offset_bytes, [frame]) for offset_bytes, frame in file.framing(crc_of))
    for _, content in heapq.merge(data, framing, key=lambda stretch: stretch[0]):
        yield from content


def inconsistent_read_error(subject: str) -> ShardmendError:
    """Return the error for a source that gave different bytes on two reads."""
    fix = "The disk or the network connection may be faulty. Try again."
    return ShardmendError(f"{subject} gave different bytes when it was read a second time.", fix)
