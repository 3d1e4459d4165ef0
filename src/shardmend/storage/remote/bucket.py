"""A store that can also be written: what S3, Google Cloud Storage and Azure have in common."""

import base64
import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from mmap import mmap
from typing import TYPE_CHECKING, ClassVar

import obstore

from shardmend.storage.base import Entry, changed
from shardmend.storage.remote.failures import Failure, obstore_failures
from shardmend.storage.remote.store import FOLDER, Found, Store

if TYPE_CHECKING:
    from obstore.store import ObjectStore

LOCK_PREFIX = ".shardmend-lock-"
"""How the names of a writer's lock objects start. They are not part of a folder's contents."""
_HADOOP_MARKER = "_$folder$"


class Uploads(ABC):
    """Objects written in numbered parts, in any order and from any machine. Each method may raise `Failure`.

    obstore uploads only a stream, from one process, and shows the object as soon as that ends.
    """

    most_parts: ClassVar[int] = 10_000
    survive_deletion: ClassVar[bool] = True
    """Whether an upload outlasts the deletion of the old object of its name."""

    @abstractmethod
    def begin(self, key: str) -> str:
        """Returns the upload's id."""

    @abstractmethod
    def send(self, key: str, upload: str, number: int, data: mmap) -> str:
        """Parts count from 1, and may be sent again. Returns the part's receipt."""

    @abstractmethod
    def complete(self, key: str, upload: str, receipts: Sequence[str]) -> None: ...

    @abstractmethod
    def abort(self, key: str, upload: str) -> None: ...


def md5_of(data: mmap) -> str:
    """Return a part's Content-MD5, by which the service refuses a part that was changed on its way."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _found(meta: "obstore.ObjectMeta") -> Found:
    return Found(Entry(False, meta["size"]), (meta["e_tag"] or "").strip('"'))


class Bucket(Store):
    _client: "ObjectStore"

    @abstractmethod
    def uploads(self) -> Uploads:
        """Return a client for multipart uploads, with the endpoint and the credentials that reads use."""

    def head(self, key: str) -> Found | None:
        def call() -> Found | None:
            with _unless_absent():
                return _found(obstore.head(self._client, key))
            return None

        return self.request("read", key, call)

    def listing(self, key: str) -> dict[str, Found] | None:
        answer = self.request("list", key, lambda: obstore.list_with_delimiter(self._client, key or None))
        paths = {meta["path"]: _found(meta) for meta in answer["objects"]}
        paths |= dict.fromkeys(answer["common_prefixes"], Found(FOLDER))
        if key and not paths:
            return None
        names = {}
        for path in sorted(paths):
            name = path.rpartition("/")[2]
            # Consoles and mounts mark a folder by an empty object, which comes back under the folder's own name.
            is_marker = path == key or name.endswith(_HADOOP_MARKER)
            if not is_marker and not name.startswith(LOCK_PREFIX):
                names[name] = paths[path]
        return names

    def objects_below(self, key: str) -> dict[str, Found]:
        """Return every object below a folder, at any depth, by its name relative to the folder."""

        def call() -> Sequence["obstore.ObjectMeta"]:
            return obstore.list(self._client, key or None).collect()

        prefix = f"{key}/" if key else ""
        listed = self.request("list", key, call)
        return {meta["path"].removeprefix(prefix): _found(meta) for meta in listed if meta["path"] != key}

    def _get_range(self, key: str, start: int, stop: int, listed: Found) -> "obstore.GetResult":
        options: obstore.GetOptions = {"range": (start, stop)}
        if listed.version:
            options["if_match"] = f'"{listed.version}"'
        answer = obstore.get(self._client, key, options=options)
        found = _found(answer.meta)
        if found.entry != listed.entry or listed.version not in ("", found.version):  # some stores ignore If-Match
            raise changed(self.url_of(key))
        return answer

    def put(self, key: str, data: bytes) -> None:
        self.request("commit", key, lambda: obstore.put(self._client, key, data, use_multipart=False))

    def _delete_object(self, key: str) -> None:
        obstore.delete(self._client, key)

    def delete(self, key: str) -> None:
        def call() -> None:
            with _unless_absent():
                self._delete_object(key)

        self.request("delete", key, call)


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        with obstore_failures():
            yield
    except Failure as failure:
        if not failure.is_absence:
            raise
