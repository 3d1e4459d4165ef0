"""Defines a readable bucket or Hub repository, which gives listings and byte ranges of one version of an object."""

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from obstore.exceptions import BaseError

from shardmend.findings.errors import UnreadableError
from shardmend.storage.base import Entry, file_changed_error
from shardmend.storage.remote.failures import FailureCause, RequestError, describe_failure, obstore_failures
from shardmend.storage.remote.read_ahead import ResponseBody
from shardmend.storage.remote.requests import run_concurrently, timeout_seconds, with_retries

if TYPE_CHECKING:
    import obstore

Result = TypeVar("Result")

FOLDER = Entry(True, 0)
_CHUNK_BYTES = 256 << 10
_COMPRESSION = re.compile(r"(?i)\b(gzip|deflate|br|zstd)\b")


class ObjectInfo(NamedTuple):
    """The size and version of an object, or a folder."""

    entry: Entry
    version: str = ""
    """An object's ETag, without its quotes: Azure has them in a header, and not in a listing."""


def first_variable(*names: str) -> str | None:
    """Return the first of these environment variables that is set and not empty."""
    return next(filter(None, map(os.environ.get, names)), None)


def is_enabled(name: str) -> bool:
    """Return whether an environment variable is true, in any spelling that obstore accepts."""
    return os.environ.get(name, "").lower() in ("1", "true", "on", "yes", "y")


def checked_endpoint(endpoint: str, source: str) -> str:
    """Return an endpoint without its final slash. A refusal does not repeat it, because it may hold a secret."""
    if not re.fullmatch(r"(?i)https?://[^\s@?#/]+(/[^\s?#]*)?", endpoint):
        raise UnreadableError(f"{source} has to be like https://host or http://host:9000, with no user name or query.")
    return endpoint.rstrip("/")


def client_settings(endpoint: str, **client_options: object) -> dict[str, Any]:
    """Return obstore's timeouts and retries. Plain HTTP is allowed only for an endpoint that asks for it."""
    silence = timedelta(seconds=timeout_seconds())
    options = {
        "read_timeout": silence,
        "connect_timeout": silence / 3,
        "timeout": timedelta(hours=1),
        "allow_http": endpoint.lower().startswith("http://"),
    }
    return {"client_options": options | client_options, "retry_config": {"max_retries": 0}}


def _chunks(response: "obstore.GetResult") -> Iterator[bytes]:
    with contextlib.suppress(BaseError, OSError):
        yield from response.stream(_CHUNK_BYTES)


class Store(ABC):
    """A bucket or a Hub repository, with retries and error messages for every request."""

    credentials_advice: ClassVar[str]
    """Tells the user how to provide credentials for this service."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.name = root.partition("://")[2]
        self._has_answered = False
        try:
            run_concurrently([partial(with_retries, self._connect, is_first=True)])
        except RequestError as failure:
            raise describe_failure(failure, "reach", root, root, self.credentials_advice) from None
        except (BaseError, ValueError, OSError):
            raise UnreadableError(
                f"Cannot reach {root}: its settings are incomplete or malformed.", self.credentials_advice
            ) from None

    @abstractmethod
    def _connect(self) -> None:
        """Read the settings and create the clients."""

    @abstractmethod
    def head(self, key: str) -> ObjectInfo | None:
        """Return the size and version of an object, or None if there is none."""

    @abstractmethod
    def listing(self, key: str) -> dict[str, ObjectInfo] | None:
        """Return all entries of one folder, or None if no name starts with it."""

    @abstractmethod
    def _get_range(self, key: str, start: int, stop: int, listed: ObjectInfo) -> "obstore.GetResult":
        """Make one request for a range, and refuse if the object is not the one that was listed."""

    def _refresh_credentials(self) -> None:
        """Renew the credentials if they are about to expire. This runs before every try of a request."""
        return

    def _recover(self, failure: RequestError) -> bool:
        """Correct the cause of a failure if possible, such as a wrong region, and return whether to retry at once."""
        return False

    def url_of(self, key: str) -> str:
        """Return the URL of a key."""
        return f"{self.root}/{key}" if key else self.root

    def request(self, verb: str, key: str, call: Callable[[], Result]) -> Result:
        """Make a request with retries. A final failure raises an error that starts with "Cannot" and the verb."""

        def send() -> Result:
            self._refresh_credentials()
            with obstore_failures():
                return call()

        def attempt() -> Result:
            try:
                return send()
            except RequestError as failure:
                if not self._recover(failure):
                    raise
            return send()

        # A change that is under way has to end before the clean-up, or another writer, may start.
        wait_on_failure = verb in ("commit", "delete")
        try:
            [response] = run_concurrently(
                [partial(with_retries, attempt, is_first=not self._has_answered)], wait_on_failure=wait_on_failure
            )
        except RequestError as failure:
            raise describe_failure(failure, verb, self.url_of(key), self.root, self.credentials_advice) from None
        self._has_answered = True
        return response

    def _request_range(self, key: str, start: int, stop: int, listed: ObjectInfo) -> "obstore.GetResult":
        try:
            with obstore_failures():
                response = self._get_range(key, start, stop, listed)
        except RequestError as failure:
            if failure.is_not_found or failure.status in (412, 416):  # another ETag, or a range beyond the end
                raise file_changed_error(self.url_of(key)) from None
            raise
        if _COMPRESSION.search(response.attributes.get("Content-Encoding", "")):
            raise RequestError(FailureCause.COMPRESSED)
        return response

    def get(self, key: str, start: int, stop: int, listed: ObjectInfo, *, streamed: bool) -> ResponseBody:
        """Fetch a range of the version of an object that was listed."""

        def whole() -> memoryview:
            data = memoryview(self._request_range(key, start, stop, listed).bytes())
            if len(data) != stop - start:
                raise RequestError(FailureCause.CUT_SHORT)
            return data

        fetch_whole = partial(self.request, "read", key, whole)
        if not streamed or stop - start <= _CHUNK_BYTES:
            return ResponseBody(fetch_whole)
        response = self.request("read", key, partial(self._request_range, key, start, stop, listed))
        return ResponseBody(fetch_whole, _chunks(response))
