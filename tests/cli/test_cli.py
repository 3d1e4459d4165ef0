"""Tests what the commands print, and how they handle odd names, errors and broken streams."""

import errno
import fcntl
import os
import pty
import re
import shlex
import shutil
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
import torch

import shardmend
from shardmend.cli import render
from shardmend.cli.main import COMMANDS
from shardmend.findings.formatting import shell_quote

from support import faults
from support.oracle import assert_same, truth_of, written

ROOT = Path(__file__).parents[2]


def test_inspect_reports_the_shapes_and_sizes_of_the_real_model(cli, live):
    truth = truth_of(live / "zero2-fp32-tied")
    answer = cli("inspect", live / "zero2-fp32-tied/run", "--json").json
    assert {name: entry["shape"] for name, entry in answer["tensors"].items()} == {
        name: list(tensor.shape) for name, tensor in truth.items()
    }
    assert answer["parameters"] == sum(tensor.numel() for name, tensor in truth.items() if name != "lm_head.weight")
    assert answer["step"] == 2
    assert answer["world_size"] == 3
    assert answer["optimizer_bytes"] == 8 * answer["parameters"]
    text = cli("inspect", live / "zero2-fp32-tied/run").out
    assert text.splitlines()[0].endswith("checkpoint-2 (DeepSpeed ZeRO-2, 3 ranks, step 2)")


def test_the_verdict_comes_first_and_fits_a_screen(cli, tmp_path):
    checkpoint = shutil.copytree(ROOT / "tests/data/ds-z3-bf16-w11/ckpt", tmp_path / "ckpt")
    for file in sorted(checkpoint.rglob("*optim_states.pt"))[1:]:
        faults.delete(file)
    lines = cli("check", checkpoint).out.splitlines()
    assert lines[0].startswith("lost: ")
    assert len(lines) <= 24
    findings = cli("check", checkpoint, "--json").json["findings"]
    assert len({finding["rank"] for finding in findings}) == 10
    assert all(finding.keys() >= {"id", "severity", "message", "file", "line", "fix"} for finding in findings)


@pytest.mark.parametrize("name", ["my run (v2) é", "-rf", "$(touch x); 'a'", "line\nbreak\x1b[2J", "bad\udcff"])
def test_the_next_command_works_for_a_folder_with_an_odd_name(name, cli, live, tmp_path, monkeypatch):
    shutil.copytree(live / "zero2/run/checkpoint-2", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    text = cli("check", f"./{name}").out
    assert "\x1b" not in text
    command = text.splitlines()[-1].removeprefix("Next: shardmend")
    subprocess.run(["bash", "-c", f"{shlex.quote(sys.executable)} -m shardmend {command}"], check=True)
    assert sorted(os.listdir()) == sorted([name, f"{name}-merged"])


@pytest.mark.parametrize("command", ["check", "doctor"])
def test_a_merged_model_is_not_told_to_merge_again(command, cli, here):
    run = ROOT / "examples/zero2-run"
    assert "shardmend merge" in cli("check", run).out
    assert cli("merge", run, "model").code == 0
    answer = cli(command, "model", "--json")
    assert answer.code == 0
    assert answer.json["commands"] == []
    assert "shardmend merge" not in cli(command, "model").out


def test_control_codes_in_a_tensor_name_are_escaped(cli, tmp_path):
    torch.save({"\x1b]0;title\x07\nhealthy: \u202e.weight": torch.full((1, 1), torch.nan)}, tmp_path / "in.pt")
    for words in (["check"], ["inspect", "--tensors"]):
        text = cli(*words, tmp_path / "in.pt").out
        assert text.replace("\n", "").isprintable()
        assert "\nhealthy" not in text


def test_quoting_survives_a_shell():
    word = "a'b\\c\n\x01é$x"
    assert subprocess.run(["bash", "-c", f"printf %s {shell_quote(word)}"], capture_output=True).stdout == word.encode()


@pytest.mark.parametrize(
    "words",
    [["merge", "a"], ["merge", "a", "b", "--dtype", "int4"], ["merge", "a", "b", "--max-shard-size", "big"], ["nope"]],
)
def test_bad_usage_exits_2_with_json_too(words, cli):
    answer = cli(*words, "--json")
    assert answer.code == 2
    assert answer.json["error"]
    assert answer.err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_exit_codes(command, cli):
    assert "Exit codes" in cli(command, "--help").out


def test_a_bug_is_a_message_and_not_a_traceback(cli, monkeypatch):
    monkeypatch.delenv("SHARDMEND_DEBUG")
    monkeypatch.setattr("shardmend.cli.check.check", lambda *args, **kwargs: 1 / 0)
    answer = cli("check", ".")
    assert answer.code == 2
    assert "This is a bug" in answer.err


def terminal_output(monkeypatch, updates):
    """Return what a terminal receives from a progress bar, given each update's pause, bytes done and total."""
    leader, follower = pty.openpty()
    fcntl.ioctl(follower, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with open(follower, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        with render.progress_bar("Merging") as progress:
            for pause_seconds, done_bytes, total_bytes in updates:
                time.sleep(pause_seconds)
                progress(done_bytes, total_bytes)
        print("END", end="", file=terminal, flush=True)
        output = b""
        while not output.endswith(b"END"):
            output += os.read(leader, 4096)
    os.close(leader)
    return output.decode().removesuffix("END")


def test_the_progress_bar_shows_the_rate_and_the_time_left_and_is_erased(monkeypatch):
    monkeypatch.setattr(render, "_PROGRESS_DELAY_SECONDS", 0)
    output = terminal_output(monkeypatch, [(0, 0, 4 * 10**9), (0.11, 10**9, 4 * 10**9)])
    assert re.search(r"Merging:  25%.* 1\.00G/4\.00G \[\d\d:\d\d<\d\d:\d\d, [\d.]+[MG]B/s\]", output)
    assert re.search(r"\r +\r$", output)


def test_the_progress_bar_starts_again_for_a_second_pass(monkeypatch):
    monkeypatch.setattr(render, "_PROGRESS_DELAY_SECONDS", 0)
    assert re.findall(r"\d+%", terminal_output(monkeypatch, [(0, 90, 100), (0, 10, 200)])) == ["90%", "5%"]


def test_a_short_command_neither_draws_a_bar_nor_imports_tqdm(monkeypatch):
    monkeypatch.setattr(render, "_PROGRESS_DELAY_SECONDS", 60)
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert terminal_output(monkeypatch, [(0, 50, 100)]) == ""


def imported_modules(code):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    )


def test_help_does_not_import_numpy():
    assert "numpy" not in imported_modules("from shardmend.cli.main import run; run(['--help'])")


def test_a_merge_imports_no_framework(live, tmp_path):
    call = f"import shardmend; shardmend.merge({str(live / 'zero2/run')!r}, {str(tmp_path / 'out')!r}, dtype='bf16')"
    assert not imported_modules(call) & {"torch", "deepspeed", "transformers", "safetensors", "ml_dtypes"}


def test_every_public_name_exists():
    assert all(getattr(shardmend, name) for name in shardmend.__all__)


def run_redirected(redirection, *words):
    """Run the real program in a shell that closes a stream, or sends it to a full disk."""
    if "/dev/full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    line = shlex.join([sys.executable, "-m", "shardmend", *map(str, words)])
    return subprocess.run(["bash", "-c", f"{line} {redirection}"], capture_output=True, text=True)


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full", "2>&-", "2>/dev/full", "<&- >&- 2>&-"])
def test_a_merge_needs_no_streams(redirection, live, tmp_path):
    assert run_redirected(redirection, "merge", live / "zero2/run", tmp_path / "out").returncode == 0
    assert_same(written(tmp_path / "out"), truth_of(live / "zero2"))
    assert run_redirected(redirection, "merge", live / "zero2/run", tmp_path / "out", "--json").returncode == 2


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
def test_an_answer_that_cannot_be_printed_is_a_failure(redirection, live):
    process = run_redirected(redirection, "latest", live / "zero2/run")
    assert process.returncode == 2
    assert process.stderr.startswith("error: Cannot write to stdout")


@pytest.mark.parametrize("redirection", [">/dev/full", "2>&-"])
def test_a_bad_verdict_keeps_its_exit_code_without_streams(redirection, copy_of):
    checkpoint = copy_of("zero3")
    faults.delete(faults.shards_of(checkpoint, "zero3")[0])
    assert run_redirected(redirection, "check", checkpoint).returncode == 3


def test_an_error_from_the_input_names_its_file(cli, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error", "run/train.log")

    monkeypatch.setattr("shardmend.cli.check.check", fail)
    answer = cli("check", ".")
    assert answer.code == 2
    assert answer.err == "error: Cannot use run/train.log: Input/output error.\n"
