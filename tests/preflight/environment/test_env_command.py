"""`shardmend env` on this machine, on pasted reports, and under real launchers on loopback."""

import ast
import json
import os
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from shardmend.preflight.environment import probe

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
COLLECTIVE = ["-m", "shardmend", "env", "--collective", "--json"]
DS_REPORT = """\
DeepSpeed C++/CUDA extension op report
ninja .................. \x1b[92m[OKAY]\x1b[0m
op name ................ installed .. compatible
\x1b[93m [WARNING] \x1b[0m async_io requires the dev libaio .so object and headers but these were not found.
async_io ............... \x1b[93m[NO]\x1b[0m ....... \x1b[93m[NO]\x1b[0m
cpu_adam ............... [NO] ....... [OKAY]
 [WARNING]  Please specify the CUTLASS repo directory as environment variable $CUTLASS_PATH
 [WARNING]  using untested triton version (3.0.0), only 1.0.0 is known to be compatible
torch version .................... 2.4.0+cu121
deepspeed info ................... 0.15.4, unknown, unknown
torch cuda version ............... 12.1
torch hip version ................ None
nvcc version ..................... 12.1
deepspeed wheel compiled w. ...... torch 2.1, cuda 11.8
shared memory (/dev/shm) size .... 1,007.72 GB
"""


@pytest.fixture
def check_pasted(cli, tmp_path):
    def call(text, *options):
        (tmp_path / "pasted").write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli("env", "--from", tmp_path / "pasted", *options)

    return call


def problem_ids(answer):
    return [finding["id"] for finding in answer.json["findings"] if finding["id"] != "env-harmless"]


def test_this_machine_is_described(cli):
    import torch

    answer = cli("env", "--json").json
    packages = answer["software"]["packages"]
    assert packages["torch"] == torch.__version__
    assert packages["deepspeed"] == version("deepspeed")
    assert len(answer["gpus"]["usable"]) == torch.cuda.device_count()
    assert answer["host"]["free_disk_bytes"]["."] > 0


def test_the_probe_has_the_syntax_of_python_3_8_and_needs_no_shardmend():
    tree = ast.parse(Path(probe.__file__).read_text(), feature_version=(3, 8))
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    assert imported <= sys.stdlib_module_names


@pytest.mark.parametrize("path", ["/no/such/python", "/bin/sh"])
def test_a_path_that_is_not_python_is_refused(cli, path):
    answer = cli("env", "--python", path)
    assert answer.code == 2
    assert path in answer.err


def test_the_usual_warnings_of_ds_report_are_called_harmless(check_pasted):
    answer = check_pasted(DS_REPORT)
    assert answer.code == 0
    assert answer.out.split(":")[0] == "no errors"
    assert answer.out.count("[env-harmless]") == 4
    quoted = "".join(f"> {line}\r\n" for line in DS_REPORT.splitlines()).encode("utf-16")
    assert check_pasted(quoted).out == answer.out


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("version ..................... 12.1", "version ..................... 11.7", "env-toolkit-mismatch"),
        ("version ..................... 12.1", "version ..... [FAIL] cannot find CUDA_HOME", "env-toolkit-missing"),
        ("\x1b[92m[OKAY]", "[FAIL]", "env-build-tool-missing"),
        ("1,007.72 GB", "64.00 MB", "env-shm-small"),
        ("0.15.4", "0.16.0", "env-data-loss-release"),
        ("cpu_adam ............... [NO]", "cpu_adam ............... [YES]", "env-ops-mismatch"),
        ("using untested triton", "something new", "env-unchecked"),
        ("using untested triton", "Setting accelerator to CPU.", "env-no-gpu"),
    ],
)
def test_a_fault_in_ds_report(check_pasted, old, new, expected):
    assert problem_ids(check_pasted(DS_REPORT.replace(old, new), "--json")) == [expected]


@pytest.mark.parametrize(
    "listing",
    [
        "Package    Version\n---------- -------\naccelerate 0.34.2\ntorchvision 0.19.0\ntorch      2.4.0\n",
        "accelerate==0.34.2\ntorch==2.4.0\n",
        "# Name  Version  Build  Channel\naccelerate  0.34.2  pypi_0  pypi\npytorch  2.4.0  cuda12.1_0  pytorch\n",
        "dependencies:\n  - pytorch=2.4.0=py3.11_cuda12.1_0\n  - pip:\n      - accelerate==0.34.2\n",
        "- `Accelerate` version: 0.34.2\n- PyTorch version: 2.4.0 (True)\n",
    ],
)
def test_versions_are_read_from_each_listing_format(check_pasted, listing):
    answer = check_pasted(listing, "--json")
    assert answer.json["software"]["packages"] == {"accelerate": "0.34.2", "torch": "2.4.0"}
    assert problem_ids(answer) == ["env-data-loss-release"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(b"", "empty"), (bytes(range(256)), "no training library"), (b"x" * (2 << 20), "too long")],
    ids=len,
)
def test_a_text_that_is_not_a_listing_is_refused(check_pasted, text, cause):
    answer = check_pasted(text)
    assert answer.code == 2
    assert cause in answer.err


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def start_rank(rank, port, seconds):
    ranks = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    words = [sys.executable, *COLLECTIVE, f"--timeout={seconds}"]
    return subprocess.Popen(words, env=os.environ | LOOPBACK | ranks, stdout=subprocess.PIPE, text=True)


def test_ranks_join_under_torchrun():
    launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    words = [sys.executable, *launch, "--nproc-per-node=2", *COLLECTIVE]
    done = subprocess.run(words, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    answer = json.loads(done.stdout)
    assert answer["world_size"] == 2
    assert answer["backend"] == "gloo"
    assert answer["seconds"] > 0


def test_the_rank_that_did_not_join_is_named():
    port = free_port()
    ranks = [start_rank(rank, port, 8) for rank in (0, 2)]
    answers = [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks]
    assert [(answer["missing"], answer["findings"][0]["id"]) for answer in answers] == [([1], "env-rank-missing")] * 2
    assert [rank.returncode for rank in ranks] == [1, 1]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, "env-torch-broken"),
        ({"imported": True}, "env-rank-missing"),
        ({"imported": True, "connected": True, "backend": "nccl"}, "env-collective-failed"),
    ],
)
def test_a_rank_that_hangs_reports_its_last_phase(cli, tmp_path, monkeypatch, facts, expected):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho '{probe.LINE_PREFIX}{json.dumps(facts)}'\nexec sleep 600\n")
    python.chmod(0o755)
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    answer = cli("env", "--collective", "--python", python, "--timeout=1", "--json")
    assert answer.code == 1
    assert problem_ids(answer) == [expected]


def test_collective_needs_a_launcher(cli, monkeypatch):
    for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"):
        monkeypatch.delenv(name, raising=False)
    answer = cli("env", "--collective")
    assert answer.code == 2
    assert "torchrun" in answer.err
