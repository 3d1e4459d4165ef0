"""One storage for every path of a command: a checkpoint in a bucket may have its `--base` on a disk."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from shardmend.storage.base import Entry, Output, Range, Storage
from shardmend.storage.local import LocalStorage
from shardmend.storage.urls import is_url, missing_extra


class AnyStorage(Storage):
    def __init__(self) -> None:
        self._local = LocalStorage()
        self._remote: Storage | None = None

    def _place(self, path: str) -> Storage:
        if not is_url(path):
            return self._local
        if self._remote is None:
            self._remote = _remote_storage(path)
        return self._remote

    def _places(self) -> list[Storage]:
        return [self._local, self._remote] if self._remote else [self._local]

    @property
    def is_remote(self) -> bool:
        return self._remote is not None

    def stat(self, path: str) -> Entry | None:
        return self._place(path).stat(path)

    def listing(self, folder: str) -> dict[str, Entry]:
        return self._place(folder).listing(folder)

    def special_files(self, folder: str) -> list[str]:
        return self._place(folder).special_files(folder)

    def link_target(self, path: str) -> str | None:
        return self._place(path).link_target(path)

    def has_unfinished_output(self, folder: str) -> bool:
        return self._place(folder).has_unfinished_output(folder)

    @contextmanager
    def browsing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for place in self._places():
                stack.enter_context(place.browsing())
            yield

    def resolve(self, path: str) -> str:
        return self._place(path).resolve(path)

    def parent(self, path: str) -> str:
        return self._place(path).parent(path)

    def read_into(self, path: str, offset_bytes: int, buffer: memoryview) -> None:
        self._place(path).read_into(path, offset_bytes, buffer)

    def expect_paths(self, paths: Iterable[str]) -> None:
        if urls := list(filter(is_url, paths)):
            self._place(urls[0]).expect_paths(urls)

    def expect_metadata(self, ranges: Iterable[Range]) -> None:
        if self._remote:
            self._remote.expect_metadata(wanted for wanted in ranges if is_url(wanted.path))

    def expecting(self, ranges: Iterable[Range]) -> AbstractContextManager[None]:
        if self._remote is None:
            return nullcontext()
        return self._remote.expecting(wanted for wanted in ranges if is_url(wanted.path))

    def assert_unchanged(self) -> None:
        for place in self._places():
            place.assert_unchanged()

    def refuse_occupied(self, folder: str, *, overwrite: bool) -> None:
        self._place(folder).refuse_occupied(folder, overwrite=overwrite)

    def create_output(self, folder: str, *, overwrite: bool, sync: bool) -> Output:
        return self._place(folder).create_output(folder, overwrite=overwrite, sync=sync)

    def close(self) -> None:
        for place in self._places():
            place.close()


def _remote_storage(path: str) -> Storage:
    try:
        from shardmend.storage.remote.objects import RemoteStorage
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("obstore"):
            raise
        raise missing_extra(path) from None
    return RemoteStorage()
