"""`doctor` and `report` read each checkpoint's metadata once."""

import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
from failed_runs import (
    FALCON,
    copy_example,
    optimizer_shard,
    write_export,
)

from shardmend.checkpoints.loading import load

pytestmark = pytest.mark.usefixtures("here")
COMMANDS = [["doctor"], ["doctor", "--quick"], ["report"], ["report", "-o", "report.html"]]


@pytest.fixture
def loads(monkeypatch):
    """Count how often the metadata of each checkpoint is read, by the checkpoint's name."""
    counts, read_parts = Counter(), load.read_parts

    def count_and_read(storage, paths, *arguments):
        counts[os.path.basename(paths.path)] += 1
        return read_parts(storage, paths, *arguments)

    monkeypatch.setattr(load, "read_parts", count_and_read)
    return counts


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_healthy_run_needs_one_load(command, cli, loads):
    copy_example()
    cli(*command, "run")
    assert loads == {"checkpoint-8": 1}


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_damaged_checkpoint_and_its_fallback_are_each_loaded_once(command, cli, loads):
    optimizer_shard(copy_example() / "checkpoint-8").unlink()
    cli(*command, "run")
    assert loads == {"checkpoint-8": 1, "checkpoint-4": 1}


@pytest.mark.parametrize("command", [["doctor", "--quick"], ["report", "--quick"]], ids=" ".join)
def test_an_export_and_its_checkpoint_are_each_loaded_once(command, cli, loads):
    shutil.copytree(FALCON / "ckpt", "run")
    write_export(Path("run/export"))
    cli(*command, "run")
    assert loads == {"checkpoint-3": 1, "export": 1}
