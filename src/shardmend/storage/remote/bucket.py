"""Implements what S3, Google Cloud Storage and Azure have in common."""

import base64
import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from mmap import mmap
from typing import TYPE_CHECKING, ClassVar

import obstore

from shardmend.storage.base import Entry, file_changed_error
from shardmend.storage.remote.failures import RequestError, obstore_failures
from shardmend.storage.remote.object_store import FOLDER, ObjectInfo, Store

if TYPE_CHECKING:
    from obstore.store import ObjectStore

LOCK_PREFIX = ".shardmend-lock-"
"""How the names of a writer's lock objects start. They are not part of a folder's contents."""
_HADOOP_MARKER = "_$folder$"


class MultipartClient(ABC):
    """Uploads objects in numbered parts, in any order and from any machine. Each method may raise `RequestError`.

    obstore cannot do this: it uploads one stream from one process, and the object appears as soon as that ends.
    """

    max_parts: ClassVar[int] = 10_000
    survives_deletion: ClassVar[bool] = True
    """Whether an upload outlasts the deletion of the old object of its name."""

    @abstractmethod
    def begin(self, key: str) -> str:
        """Start an upload, and return its id."""

    @abstractmethod
    def send(self, key: str, upload: str, number: int, data: mmap) -> str:
        """Upload one part, and return its ETag. Parts are numbered from 1, and may be sent again."""

    @abstractmethod
    def complete(self, key: str, upload: str, etags: Sequence[str]) -> None:
        """Join the parts, which makes the object visible."""

    @abstractmethod
    def abort(self, key: str, upload: str) -> None:
        """Discard the parts of an upload."""


def md5_of(data: mmap) -> str:
    """Return a part's Content-MD5, by which the service refuses a part that was changed on its way."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _object_info(meta: "obstore.ObjectMeta") -> ObjectInfo:
    return ObjectInfo(Entry(False, meta["size"]), (meta["e_tag"] or "").strip('"'))


class Bucket(Store):
    """A store that can also be written."""

    _client: "ObjectStore"

    @abstractmethod
    def multipart_client(self) -> MultipartClient:
        """Return a client for multipart uploads, with the endpoint and the credentials that reads use."""

    def head(self, key: str) -> ObjectInfo | None:
        def call() -> ObjectInfo | None:
            with ignore_not_found():
                return _object_info(obstore.head(self._client, key))
            return None

        return self.request("read", key, call)

    def listing(self, key: str) -> dict[str, ObjectInfo] | None:
        response = self.request("list", key, lambda: obstore.list_with_delimiter(self._client, key or None))
        paths = {meta["path"]: _object_info(meta) for meta in response["objects"]}
        paths |= dict.fromkeys(response["common_prefixes"], ObjectInfo(FOLDER))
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

    def objects_below(self, key: str) -> dict[str, ObjectInfo]:
        """Return every object below a folder, at any depth, by its name relative to the folder."""

        def call() -> Sequence["obstore.ObjectMeta"]:
            return obstore.list(self._client, key or None).collect()

        prefix = f"{key}/" if key else ""
        listed = self.request("list", key, call)
        return {meta["path"].removeprefix(prefix): _object_info(meta) for meta in listed if meta["path"] != key}

    def _get_range(self, key: str, start: int, stop: int, listed: ObjectInfo) -> "obstore.GetResult":
        options: obstore.GetOptions = {"range": (start, stop)}
        if listed.version:
            options["if_match"] = f'"{listed.version}"'
        response = obstore.get(self._client, key, options=options)
        info = _object_info(response.meta)
        if info.entry != listed.entry or listed.version not in ("", info.version):  # some stores ignore If-Match
            raise file_changed_error(self.url_of(key))
        return response

    def put(self, key: str, data: bytes) -> None:
        """Write a small object with one request."""
        self.request("commit", key, lambda: obstore.put(self._client, key, data, use_multipart=False))

    def _delete_object(self, key: str) -> None:
        obstore.delete(self._client, key)

    def delete(self, key: str) -> None:
        """Delete an object, if it exists."""

        def call() -> None:
            with ignore_not_found():
                self._delete_object(key)

        self.request("delete", key, call)


@contextlib.contextmanager
def ignore_not_found() -> Iterator[None]:
    """Suppress the failure of a request for an object or an upload that does not exist."""
    try:
        with obstore_failures():
            yield
    except RequestError as failure:
        if not failure.is_not_found:
            raise
