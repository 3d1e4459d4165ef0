"""One suite for every storage."""

import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cloud.services import Bucket, files_in
from shardmend import ShardmendError
from shardmend.storage.base import Entry, Range
from shardmend.storage.routing import RoutingStorage

DATA = random.Random(0).randbytes(17 << 20)


class Folder:
    def __init__(self, path):
        self._path, self.url = path, str(path)

    def put(self, key, data):
        (self._path / key).parent.mkdir(parents=True, exist_ok=True)
        (self._path / key).write_bytes(data)

    def files(self, key):
        return files_in(self._path / key)

    def open_uploads(self):
        return list(self._path.glob(".shardmend-*"))


@pytest.fixture(params=["local", "s3", "seaweedfs", "gs"])
def place(request, tmp_path, bucket, monkeypatch):
    """moto also serves gs://, as Google's XML API is S3's."""
    if request.param == "local":
        return Folder(tmp_path)
    if request.param == "seaweedfs":
        bucket = Bucket(request.getfixturevalue("seaweed"), bucket.name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.service.endpoint)
    if request.param == "gs":
        monkeypatch.setenv("GOOGLE_BASE_URL", bucket.service.endpoint)
        monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "dummy")
        bucket.url = f"gs://{bucket.name}"
    return bucket


@pytest.fixture
def storage():
    with closing(RoutingStorage()) as storage:
        yield storage


def test_files_and_folders(place, storage):
    for key in ("run/b", "run/a/deep/c", "run/empty", "runner"):
        place.put(key, b"" if key.endswith("empty") else b"12345")
    run = f"{place.url}/run"
    assert [storage.stat(f"{run}{tail}") for tail in ("/a/deep/c", "", "/x", "/b/x", "n")] == [
        Entry(False, 5),
        Entry(True, 0),
        *[None] * 3,
    ]
    assert list(storage.listing(run).items()) == [("a", (True, 0)), ("b", (False, 5)), ("empty", (False, 0))]
    assert (storage.parent(f"{run}/a"), storage.resolve(f"{run}/a/../b")) == (run, f"{run}/b")


@pytest.mark.parametrize("name", ["epoch=1 step=2", "a+b&c", "100%25#1", "größe?", "[x]~*"])
def test_odd_names(name, place, storage):
    place.put(f"{name}/{name}", b"in")
    assert list(storage.listing(f"{place.url}/{name}")) == [name]
    assert storage.read(f"{place.url}/{name}/{name}", 0, 2) == b"in"
    with closing(storage.create_output(f"{place.url}/out", overwrite=False, sync=False)) as output:
        output.reserve({name: 3})
        output.write(name, 0, b"out")
        output.commit()
    assert place.files("out") == {name: b"out"}


def test_reads_are_right_whatever_was_expected(place, storage):
    place.put("f", DATA)
    path, choose = f"{place.url}/f", random.Random(1)
    storage.stat(path)
    ranges = [Range(path, choose.randrange(8 << 20), choose.choice([0, 1, 5000, 9 << 20])) for _ in range(12)]
    storage.prefetch_metadata([*ranges[:3], Range(path, len(DATA) - 1, 99), Range(f"{path}-absent", 0, 9)])
    with storage.prefetching(ranges[4:10]):
        for _, start, size_bytes in [*ranges, *ranges[::-3]]:
            assert storage.read(path, start, size_bytes) == DATA[start : start + size_bytes]
    with pytest.raises(ShardmendError, match="changed"):
        storage.read(path, len(DATA) - 1, 2)


def test_a_changed_file_is_noticed_here_and_by_a_copy_on_another_machine(place, storage):
    place.put("f", b"first")
    storage.read(f"{place.url}/f", 0, 5)
    storage.assert_unchanged()
    sent = pickle.dumps(storage)
    assert pickle.loads(sent).read(f"{place.url}/f", 1, 3) == b"irs"
    place.put("f", b"second")
    for holder in (storage, pickle.loads(sent)):
        with pytest.raises(ShardmendError, match=r"/f .*changed"):
            holder.assert_unchanged()


def test_an_output_appears_whole_and_only_on_commit(place, storage):
    offsets = random.Random(2).sample(range(0, len(DATA), 999_999), 18)
    with closing(storage.create_output(f"{place.url}/out", overwrite=False, sync=True)) as output:
        output.reserve({"deep/large": len(DATA), "empty": 0})
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda at: output.write("deep/large", at, DATA[at : at + 999_999]), offsets))
        output.put("small", b"text")
        assert place.files("out") == {}
        output.commit()
    assert (place.files("out"), place.open_uploads()) == ({"deep/large": DATA, "empty": b"", "small": b"text"}, [])


def test_an_unfinished_output_leaves_the_old_one_and_nothing_else(place, storage):
    place.put("out/f", b"old")
    with closing(storage.create_output(f"{place.url}/out", overwrite=True, sync=False)) as output:
        output.reserve({"f": 3, "g": 2})
        output.write("f", 0, b"new")
        output.write("g", 0, b"1")
        with pytest.raises(AssertionError, match="g was not written"):
            output.commit()
    assert (place.files("out"), place.open_uploads()) == ({"f": b"old"}, [])


def test_only_overwrite_replaces_a_folder_and_then_all_of_it(place, storage):
    for key in ("out/f", "out/deep/stale", "outer/f"):
        place.put(key, b"old")
    with pytest.raises(ShardmendError, match="is not empty"):
        storage.refuse_occupied(f"{place.url}/out", overwrite=False)
    with pytest.raises(ShardmendError, match="Cannot write"):
        storage.refuse_occupied(f"{place.url}/out/f", overwrite=True)
    with closing(storage.create_output(f"{place.url}/out", overwrite=True, sync=False)) as output:
        output.put("f", b"new")
        output.commit()
    assert (place.files("out"), place.files("outer")) == ({"f": b"new"}, {"f": b"old"})


def test_a_folder_that_was_filled_meanwhile_is_not_replaced(place, storage):
    with closing(storage.create_output(f"{place.url}/out", overwrite=False, sync=False)) as output:
        output.put("f", b"ours")
        place.put("out/f", b"theirs")
        with pytest.raises(ShardmendError, match=r"is not empty|Another process"):
            output.commit()
    assert place.files("out") == {"f": b"theirs"}


def test_a_delegate_may_repeat_itself_but_not_outlive_the_commit(place, storage, impatient):
    with closing(storage.create_output(f"{place.url}/out", overwrite=False, sync=True)) as output:
        output.reserve({"f": 4})
        dead, retried = (pickle.loads(pickle.dumps(output.remote_writer())) for _ in range(2))
        for delegate in (dead, retried):
            delegate.probe()
            delegate.write("f", 0, b"good")
        output.accept(retried.finish())
        output.commit()
    with pytest.raises(ShardmendError, match="Cannot write"):
        dead.write("f", 0, b"late")
    dead.finish()
    assert (place.files("out"), place.open_uploads()) == ({"f": b"good"}, [])


def test_a_copy_on_another_machine_keeps_the_meaning_of_a_relative_path(storage, tmp_path, monkeypatch):
    (tmp_path / "f").write_bytes(b"here")
    monkeypatch.chdir(tmp_path)
    sent = pickle.dumps(storage)
    os.chdir("/")
    assert pickle.loads(sent).read("f", 0, 4) == b"here"
