"""Whenever a writer is stopped or raced while it moves its output into place, one whole output survives."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest

import shardmend
from shardmend.storage import local_commit
from shardmend.storage.local_output import LocalOutput

from support.oracle import contents

# Each attempt is a fork of one small process, which runs the real command line and signals itself before the Nth
# change to a folder. It prints each attempt's exit code, and waits for the next N.
STOP_AT_THE_NTH_CHANGE = """
import itertools, os, signal, sys
import shardmend.cli.merge, shardmend.cli.repair, shardmend.cli.reshard, shardmend.cli.seal
from shardmend.cli.main import main
from shardmend.storage import local_commit

place, name, errors = (sys.argv.pop(1) for _ in range(3))
signal.signal(signal.SIGTERM, signal.SIG_DFL)
if place == "without exchange":
    local_commit.exchange = lambda *_: False

def stopping(real):
    def call(*args, **kwargs):
        if next(calls) == victim:
            signal.raise_signal(getattr(signal, name))
        return real(*args, **kwargs)
    return call

while line := sys.stdin.readline():
    calls, victim = itertools.count(), int(line)
    if not os.fork():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        if place == "working directory":
            os.chdir("out")
        for owner, function in [(os, "rename"), (os, "unlink"), (os, "rmdir"), (local_commit, "exchange")]:
            setattr(owner, function, stopping(getattr(owner, function)))
        try:
            main()
        except SystemExit as stop:
            os._exit(stop.code if next(calls) > victim else 99)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
NOT_STOPPED = 99
PLACES = ["with exchange", "without exchange", "working directory"]
WRITERS = {"merge": ["merge"], "restore": ["repair", "--as=original"], "reshard": ["reshard", "--ranks=2"]}


def stopped_attempts(work, place, signal_name, words, reset):
    """Yield the exit code and stderr of an attempt that is stopped at each change in turn."""
    errors = work.parent / "errors"
    command = [sys.executable, "-c", STOP_AT_THE_NTH_CHANGE, place, signal_name, errors, *words, "--no-sync"]
    with subprocess.Popen(command, cwd=work, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        for victim in itertools.count():
            reset()
            print(victim, file=server.stdin, flush=True)
            code = int(server.stdout.readline())
            if code == NOT_STOPPED:
                assert victim > 3, errors.read_text()
                return
            yield code, errors.read_text()


def visible(folder):
    return {name: digest for name, digest in contents(folder).items() if not name.parts[0].startswith(".shardmend-")}


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def old(live, tmp_path):
    shardmend.merge(live / "hf/run", tmp_path / "old")
    return tmp_path / "old"


def restart_from(old, work):
    for folder in work.iterdir():
        shutil.rmtree(folder)
    shutil.copytree(old, work / "out")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_kill_leaves_the_old_output_or_the_new(writer, place, old, work, live, cli, tmp_path):
    words, out = [*WRITERS[writer], live / "zero2/run"], work / "out"
    cli(*words, tmp_path / "new")
    whole = [contents(old), contents(tmp_path / "new")]
    for _ in stopped_attempts(work, place, "SIGKILL", [*words, out, "--overwrite"], lambda: restart_from(old, work)):
        if visible(out) not in whole:
            assert place != "with exchange"
            answer = cli("check", out)
            assert answer.code == 2
            assert "is unfinished" in answer.err
        assert cli(*words, out).code == 2  # a retry that writes nothing
        assert visible(out) in whole
        assert cli(*words, out, "--overwrite", "--no-sync").code == 0
        assert contents(out) == whole[1]
        assert os.listdir(work) == ["out"]


def test_a_kill_in_an_empty_working_directory_needs_no_flag_to_retry(work, live, cli, tmp_path):
    (tmp_path / "empty").mkdir()
    words, out = ["merge", live / "zero2/run"], work / "out"
    cli(*words, tmp_path / "new")
    for _ in stopped_attempts(
        work, PLACES[2], "SIGKILL", [*words, "."], lambda: restart_from(tmp_path / "empty", work)
    ):
        if visible(out) != contents(tmp_path / "new"):
            assert cli("check", out).code == 2
            assert cli("check", out / "model.safetensors").code == 2
            assert cli(*words, out).code == 0


@pytest.mark.parametrize("place", PLACES[:2])
def test_a_kill_does_not_lose_a_seals_parity(place, old, work):
    shardmend.seal(old, parity=1)
    for _ in stopped_attempts(work, place, "SIGKILL", ["seal", "out", "--overwrite"], lambda: restart_from(old, work)):
        assert shardmend.seal(work / "out", sync=False).parity == 1
        assert contents(work / "out") == contents(old)


@pytest.mark.parametrize("place", PLACES)
def test_a_signal_during_the_commit_lets_it_finish(place, old, work, live, cli, tmp_path):
    words, out = ["merge", live / "zero2/run"], work / "out"
    cli(*words, tmp_path / "new")
    attempts = stopped_attempts(work, place, "SIGTERM", [*words, out, "--overwrite"], lambda: restart_from(old, work))
    for code, errors in attempts:
        assert code == 0
        assert errors == ""
        assert contents(out) == contents(tmp_path / "new")
        assert os.listdir(work) == ["out"]


def test_a_retry_keeps_files_that_took_the_old_outputs_place(old, work, live, cli):
    words, out = ["merge", live / "zero2/run", work / "out", "--overwrite"], work / "out"
    refusals = 0
    for _ in stopped_attempts(work, PLACES[2], "SIGKILL", words, lambda: restart_from(old, work)):
        if not (out / "config.json").exists() and not (out / "model.safetensors").exists():
            (out / "config.json").write_text("mine")
            assert "other files have taken its place" in cli(*words).err
            assert (out / "config.json").read_text() == "mine"
            assert set(contents(old).values()) <= set(contents(out).values())
            refusals += 1
    assert refusals


def staged(folder, text, overwrite):
    output = LocalOutput(str(folder), overwrite=overwrite, sync=False)
    output.put("a", text)
    output.put("b", text)
    return output


def has_committed(output):
    try:
        output.commit()
    except shardmend.ShardmendError:
        return False
    finally:
        output.close()
    return True


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_writers_exactly_one_succeeds(overwrite, place, tmp_path, monkeypatch):
    """The second writer commits before the first one's Nth rename, for every N."""
    real_rename, state = os.rename, {}

    def rename(source, target):
        if next(state["calls"]) == state["victim"]:
            state["won"] = has_committed(state["second"])
        real_rename(source, target)

    monkeypatch.setattr(os, "rename", rename)
    if place == "without exchange":
        monkeypatch.setattr(local_commit, "exchange", lambda *_: False)
    for victim in itertools.count():
        out = tmp_path / str(victim)
        out.mkdir()
        if overwrite:
            (out / "a").write_text("old")
        monkeypatch.chdir(out if place == "working directory" else tmp_path)
        first = staged(out, b"first", overwrite)
        state |= {
            "second": staged(out, b"second", overwrite),
            "calls": itertools.count(),
            "victim": victim,
            "won": None,
        }
        first_won = has_committed(first)
        if state["won"] is None:
            state["second"].close()
            break
        assert first_won != state["won"]
        winner = "first" if first_won else "second"
        assert {file.name: file.read_text() for file in out.iterdir()} == {"a": winner, "b": winner}
    assert victim > 3


def test_a_file_that_arrives_just_before_the_exchange_is_kept(old, live, monkeypatch):
    real_exchange = local_commit.exchange

    def exchange(first, second):
        monkeypatch.undo()
        (old / "notes.txt").write_text("mine")
        return real_exchange(first, second)

    monkeypatch.setattr(local_commit, "exchange", exchange)
    with pytest.raises(shardmend.ShardmendError, match="Another process wrote"):
        shardmend.merge(live / "zero2/run", old, overwrite=True)
    assert (old / "notes.txt").read_text() == "mine"
