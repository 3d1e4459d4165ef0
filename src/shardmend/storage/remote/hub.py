"""Reads a repository on the Hugging Face Hub without downloading it.

huggingface_hub finds the token, resolves the revision to a commit, lists the files and says where each is stored.
The Hub limits how often that may be asked, so it is asked once for each file, and byte ranges are then fetched from
that location directly.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import unquote, urljoin, urlsplit

import huggingface_hub
import obstore
from huggingface_hub import constants, utils
from huggingface_hub.hf_api import RepoFile
from obstore.store import HTTPStore

from shardmend.findings.errors import UnreadableError
from shardmend.storage.base import Entry, file_changed_error, is_safe_relative_path
from shardmend.storage.remote.failures import (
    FailureCause,
    RequestError,
    ServiceError,
    network_failure,
    obstore_failures,
)
from shardmend.storage.remote.object_store import (
    FOLDER,
    ObjectInfo,
    Store,
    checked_endpoint,
    client_settings,
    first_variable,
)
from shardmend.storage.remote.requests import timeout_seconds

_logger = logging.getLogger("shardmend")

_MAX_CLIENTS = 32
"""Each file's location needs a client of its own, which keeps its connections open."""
_UNKNOWN_RESET_SECONDS = 60
_STALE_LOCATION_STATUSES = (400, 401, 403, 410, 429)
"""After these the Hub is asked again: a signed URL has expired, or only the Hub can say how long to wait."""


def _rate_limit_seconds(headers: Mapping[str, str]) -> float | None:
    """Return how long to wait after HTTP 429, or None if the answer does not say."""
    if "RateLimit" in headers:
        parse = getattr(utils, "parse_ratelimit_headers", None)
        if parse is None:  # Transformers 4 needs a release that lacks it
            return _UNKNOWN_RESET_SECONDS
        limit = parse(headers)
        if limit and limit.remaining == 0:
            return float(limit.reset_in_seconds + 1)
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else None


class Hub(Store):
    """One commit of a repository on the Hugging Face Hub."""

    credentials_advice = (
        "Check the name. For a private or gated model, accept its terms, and set HF_TOKEN or run: hf auth login"
    )

    def __init__(self, root: str) -> None:
        self._endpoint = checked_endpoint(first_variable("HF_ENDPOINT") or constants.ENDPOINT, "HF_ENDPOINT")
        name, _, revision = root.removeprefix("hf://").partition("@")
        *kind, owner, repository = name.split("/")
        self._repo_type = kind[0].removesuffix("s") if kind else "model"
        self._repo_id = f"{owner}/{repository}"
        self._revision = unquote(revision) or "main"
        self._folders: dict[str, dict[str, ObjectInfo]] = {"": {}}
        self._locations: dict[str, str] = {}
        self._location_locks: dict[str, threading.Lock] = {}
        self._client_for = lru_cache(_MAX_CLIENTS)(self._new_client)
        self._limited_until = 0.0
        super().__init__(root)

    def _connect(self) -> None:
        api = huggingface_hub.HfApi(endpoint=self._endpoint)
        with self._hub_failures():
            self._headers = utils.build_hf_headers(library_name="shardmend")
            info = api.repo_info(
                self._repo_id, revision=self._revision, repo_type=self._repo_type, timeout=timeout_seconds()
            )
            if not info.sha:
                raise ValueError("no commit")
            self._commit = info.sha
            tree = api.list_repo_tree(self._repo_id, recursive=True, revision=self._commit, repo_type=self._repo_type)
            for entry in tree:
                if isinstance(entry, RepoFile) and is_safe_relative_path(entry.path):
                    self._add_with_parents(entry.path, ObjectInfo(Entry(False, int(entry.size)), entry.blob_id))

    def _add_with_parents(self, path: str, info: ObjectInfo) -> None:
        while path:
            path, _, name = path.rpartition("/")
            self._folders.setdefault(path, {})[name] = info
            info = ObjectInfo(FOLDER)

    @contextlib.contextmanager
    def _hub_failures(self) -> Iterator[None]:
        """Turn huggingface_hub's errors into ours. Their own text is not shown, because it may hold the token."""
        try:
            yield
        except utils.OfflineModeIsEnabled:
            fix = "Unset it, or name a local folder."
            raise UnreadableError(f"Cannot read {self.root}: HF_HUB_OFFLINE is set.", fix) from None
        except utils.HFValidationError:
            raise UnreadableError(f"{self.root} is not a valid name on the Hub.", "Give hf://OWNER/MODEL.") from None
        except utils.GatedRepoError:
            raise ServiceError(
                f"{self.root} is gated, and you have no access to it.", self.credentials_advice
            ) from None
        except utils.RepositoryNotFoundError:
            raise ServiceError(f"{self.root} is not on the Hub, or is private.", self.credentials_advice) from None
        except utils.RevisionNotFoundError:
            fix = "After the @, give a branch, a tag, a commit or refs/pr/N. Write any other slash as %2F."
            raise UnreadableError(f"{self._repo_id} has no revision {self._revision} on the Hub.", fix) from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise RequestError(FailureCause.NOT_UNDERSTOOD) from None
        except Exception as error:  # of requests, httpx or httpx2, depending on the release
            response = getattr(error, "response", None)
            if response is None:
                raise network_failure(f"{type(error).__name__} {error}") from None
            if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
                raise self._rate_limited(response.headers) from None
            raise RequestError(response.status_code, response.headers.get("X-Error-Code", "")) from None

    def _rate_limited(self, headers: Mapping[str, str]) -> RequestError:
        seconds = _rate_limit_seconds(headers)
        if seconds and time.monotonic() >= self._limited_until:
            self._limited_until = time.monotonic() + seconds
            _logger.warning("The Hub's rate limit is reached, and resets in about %d s.", seconds)
        return RequestError(HTTPStatus.TOO_MANY_REQUESTS, retry_after_seconds=seconds)

    def head(self, key: str) -> ObjectInfo | None:
        folder, _, name = key.rpartition("/")
        return self._folders.get(folder, {}).get(name)

    def listing(self, key: str) -> dict[str, ObjectInfo] | None:
        return dict(sorted(self._folders[key].items())) if key in self._folders else None

    def _location(self, key: str) -> str:
        """Return the URL that serves a file's bytes. For a large file it is a signed one on another host."""
        with self._location_locks.setdefault(key, threading.Lock()):
            if location := self._locations.get(key):
                return location
            with self._hub_failures():
                url = huggingface_hub.hf_hub_url(
                    self._repo_id, key, repo_type=self._repo_type, revision=self._commit, endpoint=self._endpoint
                )
                # Without an Accept header, recent releases ask for a Xet file's description and get no location.
                metadata = huggingface_hub.get_hf_file_metadata(
                    url, timeout=timeout_seconds(), headers={"Accept": "*/*"}
                )
            location = str(urljoin(url, metadata.location))
            self._locations[key] = location
            return location

    def _new_client(self, location: str) -> HTTPStore:
        """Return a client for one URL. Only the Hub's own host is sent the token."""
        is_hub = urlsplit(location)[:2] == urlsplit(self._endpoint.lower())[:2]
        headers = self._headers if is_hub else {}
        return HTTPStore(location, **client_settings(self._endpoint, default_headers=headers))

    def _get_range(self, key: str, start: int, stop: int, listed: ObjectInfo) -> "obstore.GetResult":
        options: obstore.GetOptions = {}
        if stop - start < listed.entry.size_bytes:  # a small file may be served only whole
            options["range"] = (start, stop)
        location = self._location(key)
        try:
            with obstore_failures():
                response = obstore.get(self._client_for(location), "", options=options)
        except RequestError as failure:
            if failure.status in _STALE_LOCATION_STATUSES and self._locations.get(key) == location:
                self._locations.pop(key, None)
            raise
        if response.meta["size"] != listed.entry.size_bytes:
            raise file_changed_error(self.url_of(key))
        return response

    def _recover(self, failure: RequestError) -> bool:
        return failure.status in _STALE_LOCATION_STATUSES and failure.retry_after_seconds is None
