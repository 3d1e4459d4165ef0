"""A cause that is added in one module works in `logs` and `explain`, with no other change."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from log_builders import diagnose_text, traceback

ERROR = "PermissionError: data server at 10.0.0.5: token has expired"
MAIN = """
import sys
from shardmend.cli.main import run
from shardmend.findings import causes
causes.__path__.append(sys.argv[1])
sys.exit(run([*sys.argv[2:], "--json"]))
"""


@pytest.fixture
def run_with_toy_cause(tmp_path):
    """Return a function that runs shardmend as if `toy_cause.py` were in `findings/causes`."""
    folder = tmp_path / "causes"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("toy_cause.py"), folder)

    def run(*arguments, stdin=""):
        command = [sys.executable, "-c", MAIN, folder, *arguments]
        return json.loads(subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True).stdout)

    return run


def test_the_error_is_unknown_without_the_module(tmp_path):
    assert diagnose_text(tmp_path, traceback(ERROR)).cause == "unknown"


def test_logs_names_the_new_cause_and_its_rank(run_with_toy_cause):
    result = run_with_toy_cause("logs", "-", stdin=traceback(ERROR, rank=3))
    assert result["cause"] == "data-token-expired"
    assert result["rank"] == 3
    assert result["findings"][0]["fix"].startswith("Renew the token")


@pytest.mark.parametrize("query", ["data-token-expired", ERROR], ids=["id", "error"])
def test_explain_finds_the_new_cause(run_with_toy_cause, query):
    assert run_with_toy_cause("explain", query)["causes"][0]["id"] == "data-token-expired"
