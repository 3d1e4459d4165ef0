"""A bucket or a Hub repository that can be read: listings, and byte ranges of one version of an object."""

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from obstore.exceptions import BaseError

from shardmend.findings.errors import UnreadableError
from shardmend.storage.base import Entry, changed
from shardmend.storage.remote.body import Body, Chunks
from shardmend.storage.remote.failures import Cause, Failure, obstore_failures, refusal
from shardmend.storage.remote.requests import retried, timeout_seconds, together

if TYPE_CHECKING:
    import obstore

Answer = TypeVar("Answer")

FOLDER = Entry(True, 0)
_CHUNK_BYTES = 256 << 10
_COMPRESSION = re.compile(r"(?i)\b(gzip|deflate|br|zstd)\b")


class Found(NamedTuple):
    entry: Entry
    version: str = ""
    """An object's ETag, less its quotes: Azure has them in a header, and not in a listing."""


def variable(*names: str) -> str | None:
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


def _chunks(answer: "obstore.GetResult") -> Chunks:
    with contextlib.suppress(BaseError, OSError):
        yield from answer.stream(_CHUNK_BYTES)


class Store(ABC):
    sign_in: ClassVar[str]
    """Where the credentials come from, as advice."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.name = root.partition("://")[2]
        self._has_answered = False
        try:
            together([partial(retried, self._connect, is_first=True)])
        except Failure as failure:
            raise refusal(failure, "reach", root, root, self.sign_in) from None
        except (BaseError, ValueError, OSError):
            raise UnreadableError(
                f"Cannot reach {root}: its settings are incomplete or malformed.", self.sign_in
            ) from None

    @abstractmethod
    def _connect(self) -> None:
        """Read the settings and create the clients."""

    @abstractmethod
    def head(self, key: str) -> Found | None:
        """Return the size and version of an object, or None if there is none."""

    @abstractmethod
    def listing(self, key: str) -> dict[str, Found] | None:
        """Return all entries of one folder, or None if no name starts with it."""

    @abstractmethod
    def _get_range(self, key: str, start: int, stop: int, listed: Found) -> "obstore.GetResult":
        """Make one request for a range, and refuse if the object is not the one that was listed."""

    def _refresh_credentials(self) -> None:
        """Renew the credentials if they are about to expire. This runs before every try of a request."""
        return

    def _recover(self, failure: Failure) -> bool:
        """Change what this failure asks for, if anything, and return whether to try again at once."""
        return False

    def url_of(self, key: str) -> str:
        return f"{self.root}/{key}" if key else self.root

    def request(self, verb: str, key: str, call: Callable[[], Answer]) -> Answer:
        """Make a request, with retries, and put its final failure into words."""

        def send() -> Answer:
            self._refresh_credentials()
            with obstore_failures():
                return call()

        def attempt() -> Answer:
            try:
                return send()
            except Failure as failure:
                if not self._recover(failure):
                    raise
            return send()

        # A change that is under way has to end before the clean-up, or another writer, may start.
        settle = verb in ("commit", "delete")
        try:
            [answer] = together([partial(retried, attempt, is_first=not self._has_answered)], settle=settle)
        except Failure as failure:
            raise refusal(failure, verb, self.url_of(key), self.root, self.sign_in) from None
        self._has_answered = True
        return answer

    def _answer(self, key: str, start: int, stop: int, listed: Found) -> "obstore.GetResult":
        try:
            with obstore_failures():
                answer = self._get_range(key, start, stop, listed)
        except Failure as failure:
            if failure.is_absence or failure.status in (412, 416):
                raise changed(self.url_of(key)) from None
            raise
        if _COMPRESSION.search(answer.attributes.get("Content-Encoding", "")):
            raise Failure(Cause.COMPRESSED)
        return answer

    def get(self, key: str, start: int, stop: int, listed: Found, *, streamed: bool) -> Body:
        """Fetch a range of the very object that was listed."""

        def whole() -> memoryview:
            data = memoryview(self._answer(key, start, stop, listed).bytes())
            if len(data) != stop - start:
                raise Failure(Cause.CUT_SHORT)
            return data

        fetch_whole = partial(self.request, "read", key, whole)
        if not streamed or stop - start <= _CHUNK_BYTES:
            return Body(fetch_whole)
        answer = self.request("read", key, partial(self._answer, key, start, stop, listed))
        return Body(fetch_whole, _chunks(answer))
