"""Locks a folder of a bucket while an output is committed, so that only one of two writers succeeds.

A writer stores an empty object with a random name and then lists the folder. It has the lock if the listing shows no
other such object; otherwise it deletes its own and tries again after a random pause. Of two writers, at least one
sees the other. This needs listings that show completed writes, and no conditional writes, which many
S3-compatible stores ignore.

The holder rewrites a second object as a heartbeat. A lock that shows no change for `_EXPIRY_SECONDS` was left by a
killed process, and is deleted. The lock object itself is never written again, so a holder that was only suspended
finds out that it has lost the lock.
"""

import contextlib
import os
import random
import threading
import time

from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import concurrent_write_error
from shardmend.storage.remote.bucket import LOCK_PREFIX, Bucket
from shardmend.storage.remote.object_store import ObjectInfo

_EXPIRY_SECONDS = 20.0
_HEARTBEAT_SECONDS = 3.0
_MAX_PAUSE_SECONDS = 0.5

_random = random.SystemRandom()
"""Two jobs may have seeded the global generator alike, and a training loop's state must not be disturbed."""


def without_locks(objects: dict[str, ObjectInfo]) -> dict[str, ObjectInfo]:
    """Return the objects that are not locks."""
    return {name: info for name, info in objects.items() if not name.startswith(LOCK_PREFIX)}


class FolderLock:
    """The lock of one writer on one folder."""

    def __init__(self, bucket: Bucket, folder: str) -> None:
        self._bucket = bucket
        self._folder = folder
        self._prefix = f"{folder}/" if folder else ""
        self._name = ""
        """The name of this writer's lock object, while one may exist."""
        self._released = threading.Event()
        self._heartbeat: threading.Thread | None = None

    def acquire(self, expected: dict[str, ObjectInfo]) -> None:
        """Wait for the lock. Raises an error as soon as the folder holds anything but the expected objects."""
        watched_locks: dict[str, ObjectInfo] = {}
        watched_since = time.monotonic()
        expired: set[str] = set()
        while True:
            objects = self._bucket.objects_below(self._folder)
            if without_locks(objects) != expected:
                raise concurrent_write_error(self._bucket.url_of(self._folder))
            other_locks = {name: objects[name] for name in objects.keys() - expected.keys() - expired - {self._name}}
            if not other_locks and self._name:
                break
            if not other_locks:
                self._name = LOCK_PREFIX + os.urandom(8).hex()
                self._bucket.put(self._prefix + self._name, b"")
                continue
            if self._name:
                self._bucket.delete(self._prefix + self._name)
                self._name = ""
            if other_locks != watched_locks:
                watched_locks = other_locks
                watched_since = time.monotonic()
            elif time.monotonic() - watched_since > _EXPIRY_SECONDS:
                for name in other_locks:
                    self._bucket.delete(self._prefix + name)
                expired.update(other_locks)
            time.sleep(_random.uniform(0, _MAX_PAUSE_SECONDS))
        self._heartbeat = threading.Thread(target=self._beat, args=(f"{self._prefix}{self._name}-alive",), daemon=True)
        self._heartbeat.start()

    def _beat(self, key: str) -> None:
        has_written = False
        while not self._released.wait(_HEARTBEAT_SECONDS):
            has_written = True
            with contextlib.suppress(ShardmendError):
                self._bucket.put(key, os.urandom(8))
        if has_written:
            with contextlib.suppress(ShardmendError):
                self._bucket.delete(key)

    def assert_held(self) -> None:
        """Raise an error if another writer has taken over the lock."""
        if self._bucket.head(self._prefix + self._name) is None:
            raise concurrent_write_error(self._bucket.url_of(self._folder))

    def release(self) -> None:
        """Delete the lock. A failure is not reported, because an abandoned lock expires."""
        self._released.set()
        if self._heartbeat:
            self._heartbeat.join()
        name, self._name = self._name, ""
        if name:
            with contextlib.suppress(ShardmendError):
                self._bucket.delete(self._prefix + name)
