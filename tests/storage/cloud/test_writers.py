"""Of two writers to one folder of a bucket only one succeeds, and an interrupted one leaves nothing that loads."""

import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

import shardmend
from cloud.services import ON_BOTH_SERVERS, ON_SEAWEEDFS, error, files_in
from shardmend import ShardmendError
from shardmend.storage.remote import lock
from shardmend.storage.routing import RoutingStorage


@pytest.fixture
def writer(bucket):
    """Return a function that uploads two files to `out`, each holding the given mark, and does not commit them."""
    with ExitStack() as stack:

        def start(mark, *, overwrite):
            output = RoutingStorage().create_output(f"{bucket.url}/out", overwrite=overwrite, sync=False)
            stack.enter_context(closing(output))
            output.reserve({"model.safetensors": len(mark)})
            output.write("model.safetensors", 0, mark)
            output.put("config.json", mark)
            return output

        yield start


def written_by(mark):
    return {"config.json": mark, "model.safetensors": mark}


def commits(output):
    """Commit and close an output, and return whether it won."""
    with closing(output):
        try:
            output.commit()
        except ShardmendError as refusal:
            if "Another process wrote" not in str(refusal):
                raise
            return False
    return True


def pause_at(bucket, is_the_request):
    """Hold back the first such request. Return an event that says it has come, and one that lets it go on."""
    arrived, resume = threading.Event(), threading.Event()

    def spoil(request, answer):
        if is_the_request(request) and not arrived.is_set():
            arrived.set()
            resume.wait(60)
        return answer()

    bucket.service.spoil = spoil
    return arrived, resume


@ON_BOTH_SERVERS
@pytest.mark.parametrize("overwrite", [False, True])
def test_of_writers_that_commit_at_the_same_moment_one_succeeds(overwrite, bucket, writer):
    if overwrite:
        bucket.put("out/model.safetensors", b"old")
    marks = [b"one", b"two", b"six"]
    outputs = [writer(mark, overwrite=overwrite) for mark in marks]
    all_have_looked, count = threading.Barrier(len(marks)), itertools.count()

    def spoil(request, answer):
        if request.method == "PUT" and next(count) < len(marks):
            all_have_looked.wait(60)
        return answer()

    bucket.service.spoil = spoil
    with ThreadPoolExecutor(len(marks)) as pool:
        wins = list(pool.map(commits, outputs))
    assert sum(wins) == 1
    assert bucket.files("out") == written_by(marks[wins.index(True)])
    assert bucket.open_uploads() == []


@ON_BOTH_SERVERS
def test_overwrite_does_not_replace_what_another_writer_has_finished_meanwhile(bucket, writer):
    slow, fast = writer(b"slow", overwrite=True), writer(b"fast", overwrite=True)
    assert commits(fast)
    assert not commits(slow)
    assert bucket.files("out") == written_by(b"fast")


def test_a_writer_that_starts_during_a_commit_waits_and_loses(bucket, writer):
    first = writer(b"first", overwrite=True)
    arrived, resume = pause_at(bucket, lambda request: request.method == "POST" and request.shows_an_object)
    with ThreadPoolExecutor(2) as pool:
        first_wins = pool.submit(commits, first)
        assert arrived.wait(60)
        second_wins = pool.submit(commits, writer(b"second", overwrite=True))
        resume.set()
        assert first_wins.result()
        assert not second_wins.result()
    assert bucket.files("out") == written_by(b"first")


def test_a_slow_commit_shows_that_it_is_alive(bucket, writer, monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.01)
    beats, two_beats = set(), threading.Event()

    def spoil(request, answer):
        if request.method == "PUT" and request.path.endswith("-alive"):
            beats.add(request.body)
            if len(beats) > 1:
                two_beats.set()
        if request.shows_an_object:
            two_beats.wait(60)
        return answer()

    bucket.service.spoil = spoil
    assert commits(writer(b"slow", overwrite=False))
    assert two_beats.is_set()
    assert bucket.files("out") == written_by(b"slow")


def test_a_suspended_writer_that_lost_its_lock_changes_nothing(bucket, writer, monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 600)
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 0)
    bucket.put("out/model.safetensors", b"old")
    suspended, other = writer(b"suspended", overwrite=True), writer(b"other", overwrite=True)
    arrived, resume = pause_at(bucket, lambda request: request.method == "HEAD" and request.is_for_a_lock)
    with ThreadPoolExecutor(1) as pool:
        suspended_wins = pool.submit(commits, suspended)
        assert arrived.wait(60)
        assert commits(other)
        resume.set()
        assert not suspended_wins.result()
    assert bucket.files("out") == written_by(b"other")


def test_credentials_that_may_not_delete_can_write_a_new_folder(bucket, small):
    bucket.service.spoil = lambda r, answer: error(403, "AccessDenied") if r.method == "DELETE" else answer()
    shardmend.merge(small, f"{bucket.url}/out")
    assert list(RoutingStorage().listing(f"{bucket.url}/out")) == ["model.safetensors", "shardmend.json"]


@ON_SEAWEEDFS
def test_overwrite_can_be_run_again_after_a_kill(bucket, live, cli, monkeypatch):
    words = ["merge", live / "hf/run", f"{bucket.url}/out", "--overwrite", "--max-shard-size=40kB"]
    assert cli(*words).code == 0
    whole = bucket.files("out")

    def spoil(request, answer):
        if request.method == "PUT" and request.path.endswith("/config.json"):
            process.kill()
            return None
        return answer()

    bucket.service.spoil = spoil
    with subprocess.Popen([sys.executable, "-m", "shardmend", *words]) as process:
        assert process.wait() == -signal.SIGKILL
    bucket.service.reset()
    assert cli("check", f"{bucket.url}/out").code != 0
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 0)
    assert cli(*words).code == 0
    assert bucket.files("out") == whole


def is_change(request):
    is_deletion = request.method == "DELETE" and "uploadId" not in request.query and not request.is_for_a_lock
    return is_deletion or request.shows_an_object


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("hf", ["merge", "--max-shard-size=40kB"]),
        ("zero3", ["merge", "--optimizer"]),
        ("zero2", ["reshard", "--ranks=2"]),
        ("zero2", ["reshard", "--to=zero3", "--ranks=2"]),
        ("zero3", ["reshard", "--to=dcp"]),
        ("zero3", ["reshard", "--to=torch"]),
    ],
)
def test_no_state_that_a_kill_could_leave_looks_finished(case, words, live, bucket, cli, tmp_path):
    """The folder is looked at after every change that `--overwrite` makes."""
    run, verb, options = live / case / "run", words[0], words[1:]
    assert cli(verb, run / "checkpoint-1", tmp_path / "old", *options).code == 0
    assert cli(verb, run / "checkpoint-2", tmp_path / "new", *options).code == 0
    old, new = files_in(tmp_path / "old"), files_in(tmp_path / "new")
    url = bucket.upload(tmp_path / "old", "out")
    assert cli(verb, run / "checkpoint-2", url, "--overwrite", *options).code == 0
    changes = [request for request in bucket.service.log if is_change(request)]
    assert bucket.files("out") == new

    state = dict(old)
    for number, request in enumerate(changes[:-1]):
        name = request.path.partition("/out/")[2]
        if request.shows_an_object:
            state[name] = new[name]
        else:
            del state[name]
        assert state.items() <= old.items() or state.items() <= new.items()
        if not any(whole == state | {"latest": whole.get("latest")} for whole in (old, new)):  # a tag folder is whole
            assert cli("check", write_files(tmp_path / f"state-{number}", state)).code != 0, sorted(state)


@pytest.mark.parametrize("failing_change", [1, -2, -1])
def test_a_refused_request_during_overwrite_leaves_no_new_file(failing_change, live, bucket, cli):
    words = ["merge", live / "hf/run", f"{bucket.url}/out", "--overwrite", "--max-shard-size=40kB"]
    assert cli(*words, "--dtype=bf16").code == 0
    old, count = bucket.files("out"), itertools.count()
    assert cli(*words).code == 0
    victim = failing_change % (len(old) + len(bucket.files("out")))
    assert cli(*words, "--dtype=bf16").code == 0

    def spoil(request, answer):
        return error(403, "AccessDenied") if is_change(request) and next(count) == victim else answer()

    bucket.service.spoil = spoil
    assert cli(*words).code == 2
    assert bucket.files("out").items() < old.items()
    assert bucket.open_uploads() == []
