"""An output is whole or absent, whatever goes wrong, and the input stays as it was."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardmend
from shardmend.findings.errors import UnreadableError
from shardmend.storage import local
from shardmend.storage.base import Output, Storage
from shardmend.storage.local_output import LocalOutput

from support import faults
from support.oracle import DATA, assert_same, contents, errors_of, fingerprint, truth_of, written

STOP_IN_THE_MIDDLE = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_DFL)  # a test run in the background inherits it as ignored
from shardmend.cli.main import main
real_write = os.pwrite
def write(descriptor, data, offset):
    if len(data) > 1000:
        os.write(1, b"writing\\n")
        time.sleep(60)
    return real_write(descriptor, data, offset)
os.pwrite = write
main()
"""


@pytest.fixture
def old_output(tmp_path):
    (tmp_path / "out").mkdir()
    save_file({"old.weight": torch.ones(2)}, tmp_path / "out/model.safetensors")
    (tmp_path / "out/generation_config.json").write_text("{}")
    return tmp_path / "out"


def test_an_existing_output_is_replaced_only_on_request(old_output, live, cli, tmp_path):
    before = fingerprint(tmp_path)
    answer = cli("merge", live / "zero2/run", old_output)
    assert (answer.code, "--overwrite" in answer.err, fingerprint(tmp_path)) == (2, True, before)
    assert cli("merge", live / "zero2/run", old_output, "--overwrite").code == 0
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        "config.json",
        "model.safetensors",
        "out",
        "shardmend.json",
    ]


def test_the_working_directory_stays_valid_as_an_output(old_output, live, monkeypatch):
    monkeypatch.chdir(old_output)
    shardmend.merge(live / "zero2/run", ".", overwrite=True)
    assert sorted(os.listdir(".")) == ["config.json", "model.safetensors", "shardmend.json"]


def test_a_file_is_never_replaced(old_output, live, cli):
    assert cli("merge", live / "zero2/run", old_output / "generation_config.json", "--overwrite").code == 2
    assert cli("merge", live / "zero2/run", old_output / "generation_config.json/below").code == 2
    assert (old_output / "generation_config.json").read_text() == "{}"


def test_free_space_is_checked_first(live, cli, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    answer = cli("merge", live / "zero2/run", tmp_path / "new/out")
    assert (answer.code, "5.0 kB is free" in answer.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("call", ["preadv", "pwrite", "fsync", "rename", "mkdir"])
def test_the_nth_system_call_fails(call, inside, old_output, copy_of, live, tmp_path, monkeypatch):
    checkpoint, real = copy_of("hf"), getattr(os, call)
    monkeypatch.chdir(old_output if inside else tmp_path)
    before = fingerprint(tmp_path)
    for victim in itertools.count():
        calls = itertools.count()

        def flaky(*args, victim=victim, calls=calls):
            if next(calls) == victim:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*args)

        monkeypatch.setattr(os, call, flaky)
        try:
            shardmend.merge(checkpoint, old_output, overwrite=True, max_shard_size="9KB")
        except shardmend.ShardmendError:
            if fingerprint(tmp_path) == before:
                continue
            assert call == "fsync"  # of the parent, after the whole output is in place
        break
    assert victim > 0
    assert_same(written(old_output), truth_of(live / "hf"))


def operation_on(name, checkpoint, out):
    """The command's words, and the folder that it writes."""
    if name == "seal":
        return ["seal", checkpoint, "--parity", "1"], checkpoint / "shardmend-seal"
    if name == "restore":
        shardmend.seal(checkpoint, parity=1)
    if name != "merge":
        faults.delete(faults.shards_of(checkpoint, "zero2")[1])
    return ["merge" if name == "merge" else "repair", checkpoint, out, *["--as=original"] * (name == "restore")], out


@pytest.mark.parametrize("name", ["merge", "repair", "restore", "seal"])
def test_the_nth_storage_call_fails(name, copy_of, cli, tmp_path, monkeypatch):
    checkpoint = copy_of("zero2-fp32-tied")
    words, out = operation_on(name, checkpoint, tmp_path / "out")
    before, state = fingerprint(tmp_path), {}

    def flaky(real):
        def call(*args, **kwargs):
            if next(state["calls"]) == state["victim"]:
                state["failed"] = True
                raise UnreadableError("injected")
            return real(*args, **kwargs)

        return call

    for owner, interface in ((local.LocalStorage, Storage), (LocalOutput, Output)):
        for method in interface.__abstractmethods__ - {"close"}:
            monkeypatch.setattr(owner, method, flaky(getattr(owner, method)))
    results = []
    for victim in itertools.count():
        state |= {"calls": itertools.count(), "victim": victim, "failed": False}
        answer = cli(*words, "--no-sync")
        # A look at a folder that was not asked for may fail without harm. Then the output has to be whole.
        assert (answer.code, out.exists()) in ((2, False), (0, True)), answer.err
        if out.exists():
            results.append(contents(out))
            shutil.rmtree(out)
        assert fingerprint(tmp_path) == before
        if not state["failed"]:
            break
    assert victim > 50
    assert all(result == results[-1] for result in results)


@pytest.mark.parametrize("name", ["repair", "restore", "seal"])
def test_kill_9_leaves_the_input_as_it_was(name, copy_of, cli, tmp_path):
    checkpoint = copy_of("zero2")
    words, out = operation_on(name, checkpoint, tmp_path / "out")
    before, status = fingerprint(tmp_path), shardmend.check(checkpoint).status
    process = start_and_stall(*words)
    process.kill()
    process.communicate()
    assert (out.exists(), fingerprint(tmp_path).items() > before.items()) == (False, True)
    assert shardmend.check(checkpoint).status == status
    assert (cli(*words).code, list(tmp_path.rglob(".shardmend-*"))) == (0, [])


@pytest.mark.parametrize("sync", [True, False])
def test_the_output_is_flushed_before_it_is_renamed(sync, live, tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append((os.fstat(fd).st_ino, (tmp_path / "out").exists())))
    shardmend.merge(live / "zero2/run", tmp_path / "out", sync=sync)
    everything = {(path.stat().st_ino, False) for path in tmp_path.rglob("*")} | {(tmp_path.stat().st_ino, True)}
    assert set(flushed) == (everything if sync else set())


def start_and_stall(*words):
    command = [sys.executable, "-c", STOP_IN_THE_MIDDLE, *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "writing\n"
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_that_looks_finished(number, live, tmp_path):
    process = start_and_stall("merge", live / "zero2/run", tmp_path / "out")
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=30)[1]
    if number == signal.SIGKILL:
        assert [path.name[:10] for path in tmp_path.iterdir()] == [".shardmend"]
        assert {path.suffix for path in tmp_path.rglob("*.*") if path.is_file()} == {".partial"}
    else:
        assert (process.returncode, list(tmp_path.iterdir())) == (128 + number, [])
    shardmend.merge(live / "zero2/run", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_live_attempts_staging_is_left_alone(live, tmp_path):
    process = start_and_stall("merge", live / "zero2/run", tmp_path / "out")
    try:
        shardmend.merge(live / "zero2/run", tmp_path / "out")
        assert len(list(tmp_path.glob(".shardmend-*/new/*.partial"))) == 1
    finally:
        process.kill()
        process.communicate()


def test_an_input_that_changes_meanwhile_is_refused(copy_of, tmp_path):
    checkpoint = copy_of("hf")
    shard = min(checkpoint.glob("*.safetensors"))
    with pytest.raises(shardmend.ShardmendError, match="changed while"):
        shardmend.merge(checkpoint, tmp_path / "out", progress=lambda *_: os.utime(shard, (1, 1)))
    assert not (tmp_path / "out").exists()


def test_many_ranks_need_few_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "MAX_OPEN_FILES", 4)
    counts = [len(os.listdir("/dev/fd"))]
    case = DATA / "ds-z3-bf16-w11"
    shardmend.merge(case / "ckpt", tmp_path / "out", progress=lambda *_: counts.append(len(os.listdir("/dev/fd"))))
    assert max(counts) - counts[0] <= 4 + 2  # the output, and its lock
    assert len(os.listdir("/dev/fd")) == counts[0]
    assert_same(written(tmp_path / "out"), truth_of(case))


def test_large_tensors_cross_chunks_and_tasks(tmp_path):
    torch.manual_seed(0)
    state = {"odd": torch.randn(7), "a.weight": torch.randn(3001, 3001), "b.weight": torch.randn(1500, 1001).T}
    torch.save(state, tmp_path / "in.pt")
    shardmend.merge(tmp_path / "in.pt", tmp_path / "out", dtype="bf16", sync=False)
    assert_same(written(tmp_path / "out"), {name: tensor.bfloat16() for name, tensor in state.items()})


def test_the_manifest_of_schema_1_still_verifies_its_output(tmp_path):
    out = shutil.copytree(DATA / "manifest-1", tmp_path / "out")
    assert shardmend.check(out).labels == {"verified": 2}
    file = out / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x0c")
    assert errors_of(shardmend.check(out)) == {"ckpt-bad-checksum"}


def test_a_manifest_does_not_condemn_a_later_save(live, tmp_path):
    shardmend.merge(live / "zero2/run", tmp_path / "out")
    assert set(shardmend.check(tmp_path / "out").labels) == {"verified"}
    file = tmp_path / "out/model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    report = shardmend.check(tmp_path / "out")
    assert (report.status, set(report.labels)) == ("healthy", {"unchecked"})
