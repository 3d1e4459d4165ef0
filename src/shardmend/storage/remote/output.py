"""An output folder in a bucket, which has no rename.

Files are uploaded in parts, which no reader can see. `commit` locks the folder and makes sure that it still holds
what it held at the start. It deletes the old objects, those that make a folder loadable first, and then completes
the new ones, those that make it loadable last. So old and new are never there together, and a folder that is cut
off at either stage does not load. Any failure aborts the uploads and deletes what was completed.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby

from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Output, Receipts, RemoteWriter, occupied
from shardmend.storage.remote.bucket import Bucket
from shardmend.storage.remote.failures import Failure
from shardmend.storage.remote.lock import FolderLock, without_locks
from shardmend.storage.remote.parts import MIN_PART_BYTES, Parts, Upload, part_bytes_for
from shardmend.storage.remote.requests import together
from shardmend.storage.remote.store import Found

_MANIFEST = "shardmend.json"
_ENTRY_POINTS = (
    r"(.*/)?((adapter_)?config|trainer_state|seal-\d+)\.json|.*optim[^/]*(\.index\.json|/\.metadata)",
    r"(.*/)?(\.metadata|[^/]*(\.index\.json|_model_states\.pt)|(adapter_|pytorch_)?model(_fsdp)?\.(safetensors|bin|pt))",
    r"(.*/)?latest",
)
"""The files that a loader opens first. The later a pattern, the later its files appear."""


def _stage(name: str) -> int:
    if name == _MANIFEST:  # first to appear and last to go, so that an interrupted output is recognised as ours
        return 0
    for number, pattern in enumerate(_ENTRY_POINTS, 2):
        if re.fullmatch(pattern, name):
            return number
    return 1


def _stages(names: Iterable[str]) -> list[list[str]]:
    """Group names in the order in which they may appear. Those of one group may appear together."""
    return [list(group) for _, group in groupby(sorted(names, key=_stage), _stage)]


def replaceable_objects(store: Bucket, folder: str, *, overwrite: bool) -> dict[str, Found]:
    """Return what a destination holds now, or refuse if that may not be replaced."""
    objects = without_locks(store.objects_below(folder))
    url = store.url_of(folder)
    if folder and (found := store.head(folder)) and found.entry.size_bytes:
        raise ShardmendError(f"Cannot write {url}: it is an object, not a folder.", "Name a new folder.")
    if objects and not folder:
        raise ShardmendError(
            f"{url} is a whole bucket, and is not empty.", f"Name a folder in it, such as {url}/model."
        )
    if objects and not overwrite:
        raise occupied(url)
    return objects


class BucketOutput(Output):
    def __init__(self, store: Bucket, folder: str, *, overwrite: bool) -> None:
        self._store = store
        self._folder = folder
        self._old = replaceable_objects(store, folder, overwrite=overwrite)
        """Only these very objects are replaced."""
        self._prefix = f"{folder}/" if folder else ""
        self._lock = FolderLock(store, folder)
        self._uploads = store.request("write", folder, store.uploads)
        self._files: dict[str, Upload] = {}
        """The uploads that are neither complete nor aborted."""
        self._parts = Parts(store, self._uploads, self._files)
        self._receipts: Receipts = {}
        self._small: dict[str, bytes] = {}
        self._placed: list[str] = []

    @property
    def part_bytes(self) -> int:
        return max((file.part_bytes for file in self._files.values()), default=MIN_PART_BYTES)

    def reserve(self, sizes_bytes: dict[str, int]) -> None:
        self._small |= {name: b"" for name, size_bytes in sizes_bytes.items() if not size_bytes}
        together((partial(self._begin, name, size) for name, size in sizes_bytes.items() if size), settle=True)

    def _begin(self, name: str, size_bytes: int) -> None:
        key = self._prefix + name
        url = self._store.url_of(key)
        if name in self._old and not self._uploads.survive_deletion:
            raise ShardmendError(
                f"Cannot replace {url}: this service cannot hold the new file aside while the old one is deleted.",
                f"Delete {self._store.url_of(self._folder)} first, or name a new folder.",
            )
        part_bytes = part_bytes_for(url, size_bytes, self._uploads.most_parts)
        upload = self._store.request("write", key, partial(self._uploads.begin, key))
        self._files[name] = Upload(key, upload, size_bytes, part_bytes)

    def write(self, name: str, offset_bytes: int, data: bytes | memoryview) -> None:
        if len(data):
            self._parts.write(name, offset_bytes, data)

    def put(self, name: str, data: bytes) -> None:
        self._small[name] = data

    def delegate(self) -> RemoteWriter:
        return self._parts

    def accept(self, receipts: Receipts) -> None:
        self._receipts |= receipts

    def commit(self) -> None:
        self.accept(self._parts.finish())
        steps: dict[str, Callable[[], None]] = {
            name: partial(self._complete, name, self._receipts_of(name)) for name in self._files
        }
        steps |= {name: partial(self._store.put, self._prefix + name, data) for name, data in self._small.items()}
        self._lock.acquire(self._old)
        self._delete(self._old)
        for names in _stages(steps):
            self._placed += names
            together((steps[name] for name in names), settle=True)
            self._lock.assert_held()
        self._placed = []
        self._lock.release()

    def _receipts_of(self, name: str) -> list[str]:
        _, _, size_bytes, part_bytes = self._files[name]
        places = [(name, at, min(part_bytes, size_bytes - at)) for at in range(0, size_bytes, part_bytes)]
        if not all(place in self._receipts for place in places):
            raise AssertionError(f"{name} was not written exactly once")
        return [self._receipts[place] for place in places]

    def _complete(self, name: str, receipts: list[str]) -> None:
        key, upload, size_bytes, _ = self._files[name]
        tries = 0

        def call() -> None:
            nonlocal tries
            tries += 1
            # An earlier try may have succeeded, and lost only its answer. Then the upload's id is no more.
            if tries == 1 or not ((found := self._store.head(key)) and found.entry.size_bytes == size_bytes):
                self._uploads.complete(key, upload, receipts)

        self._store.request("commit", key, call)
        del self._files[name]

    def _delete(self, names: Iterable[str]) -> None:
        for stage in reversed(_stages(names)):
            self._lock.assert_held()
            together((partial(self._store.delete, self._prefix + name) for name in stage), settle=True)

    def _abort(self, file: Upload) -> None:
        def call() -> None:
            try:
                self._uploads.abort(file.key, file.id)
            except Failure as failure:
                if not failure.is_absence:
                    raise

        with contextlib.suppress(ShardmendError):
            self._store.request("abort", file.key, call)

    def close(self) -> None:
        """The failure that led here is the one to report, so those of the clean-up are not."""
        files, placed, self._placed = list(self._files.values()), self._placed, []
        self._files.clear()
        together(partial(self._abort, file) for file in files)
        with contextlib.suppress(ShardmendError):
            self._delete(placed)
        self._lock.release()
