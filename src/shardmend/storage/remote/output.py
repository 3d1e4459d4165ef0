"""Writes an output folder in a bucket, where nothing can be renamed.

Files are uploaded in parts, which no reader can see. `commit` locks the folder and makes sure that it still holds
what it held at the start. It then deletes the old objects and completes the new ones. The files that a loader opens
first are deleted first and completed last. So old and new objects are never mixed, and a folder whose commit is cut
off does not load. Any failure aborts the uploads and deletes what was completed.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby

from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Output, RemoteWriter, WrittenRanges, destination_occupied_error
from shardmend.storage.remote.bucket import Bucket, ignore_not_found
from shardmend.storage.remote.lock import FolderLock, without_locks
from shardmend.storage.remote.object_store import ObjectInfo
from shardmend.storage.remote.parts import MIN_PART_BYTES, PartUploader, Upload, part_bytes_for
from shardmend.storage.remote.requests import run_concurrently

_MANIFEST = "shardmend.json"
_ENTRY_POINTS = (
    r"(.*/)?((adapter_)?config|trainer_state|seal-\d+)\.json|.*optim[^/]*(\.index\.json|/\.metadata)",
    r"(.*/)?(\.metadata|[^/]*(\.index\.json|_model_states\.pt)|(adapter_|pytorch_)?model(_fsdp)?\.(safetensors|bin|pt))",
    r"(.*/)?latest",
)
"""The files that a loader opens first. The later a pattern, the later its files appear."""


def _commit_stage(name: str) -> int:
    if name == _MANIFEST:  # first to appear and last to go, so that an interrupted output is recognised as ours
        return 0
    for number, pattern in enumerate(_ENTRY_POINTS, 2):
        if re.fullmatch(pattern, name):
            return number
    return 1


def _stages(names: Iterable[str]) -> list[list[str]]:
    """Group names in the order in which they may appear. Those of one group may appear together."""
    return [list(group) for _, group in groupby(sorted(names, key=_commit_stage), _commit_stage)]


def replaceable_objects(store: Bucket, folder: str, *, overwrite: bool) -> dict[str, ObjectInfo]:
    """Return the objects at a destination, or raise an error if they may not be replaced."""
    objects = without_locks(store.objects_below(folder))
    url = store.url_of(folder)
    if folder and (info := store.head(folder)) and info.entry.size_bytes:
        raise ShardmendError(f"Cannot write {url}: it is an object, not a folder.", "Name a new folder.")
    if objects and not folder:
        raise ShardmendError(
            f"{url} is a whole bucket, and is not empty.", f"Name a folder in it, such as {url}/model."
        )
    if objects and not overwrite:
        raise destination_occupied_error(url)
    return objects


class BucketOutput(Output):
    """An output that consists of unfinished multipart uploads until it is committed."""

    def __init__(self, store: Bucket, folder: str, *, overwrite: bool) -> None:
        self._store = store
        self._folder = folder
        self._old = replaceable_objects(store, folder, overwrite=overwrite)
        """Only these versions of these objects are replaced."""
        self._prefix = f"{folder}/" if folder else ""
        self._lock = FolderLock(store, folder)
        self._multipart = store.request("write", folder, store.multipart_client)
        self._files: dict[str, Upload] = {}
        """The uploads that are neither complete nor aborted."""
        self._parts = PartUploader(store, self._multipart, self._files)
        self._etags: WrittenRanges = {}
        self._single_requests: dict[str, bytes] = {}
        self._completed: list[str] = []

    @property
    def part_bytes(self) -> int:
        return max((file.part_bytes for file in self._files.values()), default=MIN_PART_BYTES)

    def reserve(self, sizes_bytes: dict[str, int]) -> None:
        self._single_requests |= {name: b"" for name, size_bytes in sizes_bytes.items() if not size_bytes}
        run_concurrently(
            (partial(self._begin, name, size) for name, size in sizes_bytes.items() if size), wait_on_failure=True
        )

    def _begin(self, name: str, size_bytes: int) -> None:
        key = self._prefix + name
        url = self._store.url_of(key)
        if name in self._old and not self._multipart.survives_deletion:
            raise ShardmendError(
                f"Cannot replace {url}: this service discards an upload when the old object is deleted.",
                f"Delete {self._store.url_of(self._folder)} first, or name a new folder.",
            )
        part_bytes = part_bytes_for(url, size_bytes, self._multipart.max_parts)
        upload = self._store.request("write", key, partial(self._multipart.begin, key))
        self._files[name] = Upload(key, upload, size_bytes, part_bytes)

    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        if len(data):
            self._parts.write(name, offset_bytes, data)

    def put(self, name: str, data: bytes) -> None:
        self._single_requests[name] = data

    def remote_writer(self) -> RemoteWriter:
        return self._parts

    def accept(self, etags: WrittenRanges) -> None:
        self._etags |= etags

    def commit(self) -> None:
        self.accept(self._parts.finish())
        steps: dict[str, Callable[[], None]] = {
            name: partial(self._complete, name, self._etags_of(name)) for name in self._files
        }
        steps |= {
            name: partial(self._store.put, self._prefix + name, data) for name, data in self._single_requests.items()
        }
        self._lock.acquire(self._old)
        self._delete(self._old)
        for names in _stages(steps):
            self._completed += names
            run_concurrently((steps[name] for name in names), wait_on_failure=True)
            self._lock.assert_held()
        self._completed = []
        self._lock.release()

    def _etags_of(self, name: str) -> list[str]:
        _, _, size_bytes, part_bytes = self._files[name]
        part_ranges = [(name, at, min(part_bytes, size_bytes - at)) for at in range(0, size_bytes, part_bytes)]
        if not all(part_range in self._etags for part_range in part_ranges):
            raise AssertionError(f"{name} was not written exactly once")
        return [self._etags[part_range] for part_range in part_ranges]

    def _complete(self, name: str, etags: list[str]) -> None:
        key, upload, size_bytes, _ = self._files[name]
        tries = 0

        def call() -> None:
            nonlocal tries
            tries += 1
            # An earlier try may have succeeded, with only its response lost. The upload's id is then invalid.
            if tries == 1 or not ((info := self._store.head(key)) and info.entry.size_bytes == size_bytes):
                self._multipart.complete(key, upload, etags)

        self._store.request("commit", key, call)
        del self._files[name]

    def _delete(self, names: Iterable[str]) -> None:
        for stage in reversed(_stages(names)):
            self._lock.assert_held()
            run_concurrently((partial(self._store.delete, self._prefix + name) for name in stage), wait_on_failure=True)

    def _abort(self, file: Upload) -> None:
        def call() -> None:
            with ignore_not_found():
                self._multipart.abort(file.key, file.id)

        with contextlib.suppress(ShardmendError):
            self._store.request("abort", file.key, call)

    def close(self) -> None:
        """Abort and delete what is unfinished. Errors are ignored, so that they do not hide the original failure."""
        files, completed, self._completed = list(self._files.values()), self._completed, []
        self._files.clear()
        run_concurrently(partial(self._abort, file) for file in files)
        with contextlib.suppress(ShardmendError):
            self._delete(completed)
        self._lock.release()
