"""Caches listings and object metadata, so that a command sees one state of a bucket and asks for it only once."""

import threading
from collections.abc import Callable, Iterable
from functools import partial

from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import AccessDeniedError
from shardmend.storage.remote.failures import OutageError
from shardmend.storage.remote.object_store import FOLDER, ObjectInfo, Store
from shardmend.storage.remote.requests import run_concurrently
from shardmend.storage.remote.services import open_store
from shardmend.storage.urls import root_and_key

_MAX_PREFETCHED_FOLDERS = 4
"""Sibling folders are listed together if there are no more than this, as in a checkpoint. A run may have hundreds."""


class ListingCache:
    """Looks up normalized URLs, and keeps every response."""

    def __init__(self, known_objects: dict[str, ObjectInfo] | None = None) -> None:
        self._lock = threading.Lock()
        self.stores: dict[str, Store] = {}
        self._listings: dict[str, dict[str, ObjectInfo] | None] = {}
        self._objects: dict[str, ObjectInfo | None] = dict(known_objects or {})
        """The metadata of single objects in folders that were not listed, or that another machine looked up."""

    def store_of(self, url: str) -> tuple[Store, str]:
        """Return the store and the key of a URL, and connect to the store if necessary."""
        root, key = root_and_key(url)
        with self._lock:
            if root not in self.stores:
                self.stores[root] = open_store(root)
        return self.stores[root], key

    def find(self, url: str) -> ObjectInfo | None:
        """Return the object or folder at a URL, or None if there is none."""
        if info := self._objects.get(url):
            return info
        folder, _, name = url.rpartition("/")
        if not root_and_key(url)[1]:
            self.listing(url)
            return ObjectInfo(FOLDER)
        if self._is_below_a_listing(url):
            if self.find(folder) != ObjectInfo(FOLDER):
                return None
            return (self.listing(folder) or {}).get(name)
        self.prefetch([url])
        try:
            if self.listing(url) is not None:
                return ObjectInfo(FOLDER)
        except AccessDeniedError:
            if self._objects.get(url) is None:  # one object may be shared without its listing
                raise
        return self._object(url)

    def _is_below_a_listing(self, url: str) -> bool:
        root, key = root_and_key(url)
        parts = key.split("/")
        return bool(key) and any("/".join([root, *parts[:depth]]) in self._listings for depth in range(len(parts)))

    def _object(self, url: str) -> ObjectInfo | None:
        if url not in self._objects:
            store, key = self.store_of(url)
            self._objects[url] = store.head(key)
        return self._objects[url]

    def _list(self, url: str) -> dict[str, ObjectInfo] | None:
        if url not in self._listings:
            store, key = self.store_of(url)
            self._listings[url] = store.listing(key)
        return self._listings[url]

    def listing(self, url: str) -> dict[str, ObjectInfo] | None:
        """Return the entries of a folder, or None if it does not exist."""
        folder = url.rpartition("/")[0]
        if url not in self._listings and (parent_entries := self._listings.get(folder)):
            siblings = [f"{folder}/{name}" for name, info in parent_entries.items() if info.entry.is_folder]
            if len(siblings) <= _MAX_PREFETCHED_FOLDERS and root_and_key(folder)[1]:
                run_concurrently(partial(_try_lookup, self._list, sibling) for sibling in siblings)
        return self._list(url)

    def prefetch(self, urls: Iterable[str]) -> None:
        """Look up several URLs concurrently. Errors are ignored here, and raised when the result is needed."""
        unknown = [url for url in urls if self.store_of(url)[1] and not self._is_below_a_listing(url)]
        unknown = [url for url in unknown if url not in self._listings]
        run_concurrently(partial(_try_lookup, lookup, url) for url in unknown for lookup in (self._list, self._object))

    def first_changed(self, objects: dict[str, ObjectInfo]) -> str | None:
        """Return the first of these objects that has changed in the store, or None. This bypasses the cache."""
        by_folder: dict[str, list[str]] = {}
        for url in objects:
            by_folder.setdefault(url.rpartition("/")[0], []).append(url)

        def fetch_current(folder: str, urls: list[str]) -> dict[str, ObjectInfo | None]:
            store, key = self.store_of(folder)
            if len(urls) == 1 and urls[0] in self._objects:
                return {urls[0]: store.head(root_and_key(urls[0])[1])}
            return {f"{folder}/{name}": info for name, info in (store.listing(key) or {}).items()}

        for folder in by_folder:
            self.store_of(folder)  # connect before the concurrent requests
        responses = run_concurrently(partial(fetch_current, folder, urls) for folder, urls in by_folder.items())
        now = {url: info for response in responses for url, info in response.items()}
        return next((url for url, info in objects.items() if now.get(url) != info), None)


def _try_lookup(lookup: Callable[[str], object], url: str) -> None:
    try:
        lookup(url)
    except OutageError:
        raise
    except ShardmendError:
        return
