"""Flight-recorder dumps, written here in NCCL's form, and faults injected into a real job on three gloo ranks."""

import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from shardmend.logs.diagnosis import diagnose

JOB = Path(__file__).with_name("faulty_job.py")
GROUPS = {"0": {"ranks": "[0, 1, 2, 3]"}, "1": {"ranks": "[0, 1]"}, "2": {"ranks": "[1, 3]"}}


def entry(sequence, name="all_reduce", size=8, group="0", state="started"):
    return {
        "process_group": (group, ""),
        "collective_seq_id": sequence,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": state,
        "frames": [{"filename": "/job/train.py", "line": 40, "name": "main"}],
    }


WAITING = [entry(100)]
DUMPS = {
    "another operation": ([WAITING, WAITING, [entry(100, "broadcast")], WAITING], "collective-mismatch", 2),
    "another size": ([WAITING, [entry(100, size=9)], WAITING, WAITING], "collective-mismatch", 1),
    "the first difference": (
        [
            [*WAITING, entry(101, size=9)],
            [*WAITING, entry(101)],
            [*WAITING, entry(101)],
            [entry(100, size=1), entry(101)],
        ],
        "collective-mismatch",
        3,
    ),
    "two against two": ([WAITING, WAITING, [entry(100, size=9)], [entry(100, size=9)]], "collective-mismatch", None),
    "behind": ([WAITING, [], WAITING, WAITING], "slow-rank-timeout", 1),
    "no dump of the last rank": ([WAITING, WAITING, WAITING], "slow-rank-timeout", 3),
    "waiting for a rank that waits in another group": (
        [[entry(1, group="1")], [entry(1, group="2")], [], []],
        "slow-rank-timeout",
        3,
    ),
    "all ranks waiting": ([WAITING] * 4, "unknown", None),
    "all done": ([[]] * 4, "none", None),
}


@pytest.mark.parametrize("encode", [pickle.dumps, lambda dump: json.dumps(dump).encode()], ids=["pickle", "json"])
@pytest.mark.parametrize("case", DUMPS)
def test_dumps_show_the_cause_and_the_rank(tmp_path, case, encode):
    last_entries, cause, rank = DUMPS[case]
    done = [entry(sequence, state="completed") for sequence in range(1, 100)]
    for number, entries in enumerate(last_entries):
        dump = {"version": "2.4", "pg_config": GROUPS, "entries": done + entries}
        (tmp_path / f"nccl_trace_{number}").write_bytes(encode(dump))
    diagnosis = diagnose([str(tmp_path)])
    assert diagnosis.cause == cause
    assert diagnosis.rank == rank


def test_nothing_that_a_dump_names_is_run(tmp_path, cli):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"version": "2.4", "entries": [Trap()]}))
    result = cli("logs", tmp_path / "trace_0")
    assert result.code == 2
    assert "cannot be used" in result.err
    assert not (tmp_path / "created").exists()


def test_a_damaged_dump_is_reported_and_nothing_is_called_healthy(tmp_path):
    dump = pickle.dumps({"version": "2.4", "entries": [entry(1, state="completed")]})
    (tmp_path / "trace_0").write_bytes(dump)
    (tmp_path / "trace_1").write_bytes(dump[:-20])
    diagnosis = diagnose([str(tmp_path)])
    assert diagnosis.cause == "unknown"
    assert [Path(note.file).name for note in diagnosis.notes] == ["trace_1"]


def run_job(folder, fault, *options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    (folder / "dumps").mkdir()
    launch = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    settings = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "TORCH_FR_BUFFER_SIZE": "100"}
    with open(folder / "job.log", "w") as log:
        command = [*launch, "--nproc-per-node=3", *options, JOB, fault, "dumps"]
        subprocess.run(command, cwd=folder, env=os.environ | settings, stdout=log, stderr=log, timeout=300)


def test_a_real_sigkill_is_blamed_on_its_rank(tmp_path):
    run_job(tmp_path, "sigkill")
    diagnosis = diagnose([str(tmp_path)])
    assert diagnosis.cause == "host-oom-kill"
    assert diagnosis.rank == 1


def test_a_real_hang_is_explained_by_its_dumps_alone(tmp_path):
    run_job(tmp_path, "extra-collective", "--monitor-interval=5")  # so that every rank gets to leave its dump
    diagnosis = diagnose([str(tmp_path / "dumps")])
    assert diagnosis.cause == "collective-mismatch"
    assert diagnosis.rank == 1
    assert "rank 1 called broadcast [3]" in diagnosis.verdict.message


def test_a_real_restart_that_succeeds_is_healthy(tmp_path):
    run_job(tmp_path, "restart", "--max-restarts=1")
    diagnosis = diagnose([str(tmp_path / "job.log")])
    assert diagnosis.cause == "none"
    assert "index-out-of-range" in diagnosis.notes[0].message
