"""Routes each path to the local or the remote storage. A checkpoint in a bucket may have its `--base` on a disk."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from shardmend.storage.base import Entry, Output, Range, Storage
from shardmend.storage.local import LocalStorage
from shardmend.storage.urls import is_url, missing_extra


class RoutingStorage(Storage):
    """A storage for local paths and URLs alike. The libraries for URLs are imported when the first one is used."""

    def __init__(self) -> None:
        self._local = LocalStorage()
        self._remote: Storage | None = None

    def _storage_for(self, path: str) -> Storage:
        if not is_url(path):
            return self._local
        if self._remote is None:
            self._remote = _remote_storage(path)
        return self._remote

    def _storages(self) -> list[Storage]:
        return [self._local, self._remote] if self._remote else [self._local]

    @property
    def is_remote(self) -> bool:
        return self._remote is not None

    def stat(self, path: str) -> Entry | None:
        return self._storage_for(path).stat(path)

    def listing(self, folder: str) -> dict[str, Entry]:
        return self._storage_for(folder).listing(folder)

    def special_files(self, folder: str) -> list[str]:
        return self._storage_for(folder).special_files(folder)

    def link_target(self, path: str) -> str | None:
        return self._storage_for(path).link_target(path)

    def has_unfinished_output(self, folder: str) -> bool:
        return self._storage_for(folder).has_unfinished_output(folder)

    @contextmanager
    def untracked_reads(self) -> Iterator[None]:
        with ExitStack() as stack:
            for storage in self._storages():
                stack.enter_context(storage.untracked_reads())
            yield

    def resolve(self, path: str) -> str:
        return self._storage_for(path).resolve(path)

    def parent(self, path: str) -> str:
        return self._storage_for(path).parent(path)

    def read_into(self, path: str, offset_bytes: int, buffer: memoryview) -> None:
        self._storage_for(path).read_into(path, offset_bytes, buffer)

    def prefetch_paths(self, paths: Iterable[str]) -> None:
        if urls := list(filter(is_url, paths)):
            self._storage_for(urls[0]).prefetch_paths(urls)

    def prefetch_metadata(self, ranges: Iterable[Range]) -> None:
        if self._remote:
            self._remote.prefetch_metadata(byte_range for byte_range in ranges if is_url(byte_range.path))

    def prefetching(self, ranges: Iterable[Range]) -> AbstractContextManager[None]:
        if self._remote is None:
            return nullcontext()
        return self._remote.prefetching(byte_range for byte_range in ranges if is_url(byte_range.path))

    def assert_unchanged(self) -> None:
        for storage in self._storages():
            storage.assert_unchanged()

    def refuse_occupied(self, folder: str, *, overwrite: bool) -> None:
        self._storage_for(folder).refuse_occupied(folder, overwrite=overwrite)

    def create_output(self, folder: str, *, overwrite: bool, sync: bool) -> Output:
        return self._storage_for(folder).create_output(folder, overwrite=overwrite, sync=sync)

    def close(self) -> None:
        for storage in self._storages():
            storage.close()


def _remote_storage(path: str) -> Storage:
    try:
        from shardmend.storage.remote.storage import RemoteStorage
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("obstore"):
            raise
        raise missing_extra(path) from None
    return RemoteStorage()
