"""The scripts in examples/, each started twice."""

import copy
import runpy
import sys
from pathlib import Path

from support import faults
from support.oracle import assert_same, written

EXAMPLES = Path(__file__).parents[2] / "examples"


def start(monkeypatch, script, *words):
    monkeypatch.setattr(sys, "argv", [script, "--cpu", *map(str, words)])
    return runpy.run_path(str(EXAMPLES / script))


def test_the_plain_loop_goes_on_where_it_stopped(monkeypatch, tmp_path):
    whole = start(monkeypatch, "plain_loop.py", tmp_path / "whole")
    start(monkeypatch, "plain_loop.py", tmp_path / "run", "--steps", 25)
    second = start(monkeypatch, "plain_loop.py", tmp_path / "run")
    assert (second["start"], second["guard"].findings) == (20, [])
    assert_same(second["model"].state_dict(), whole["model"].state_dict())


def test_the_trainer_passes_over_a_damaged_checkpoint(monkeypatch, tmp_path):
    start(monkeypatch, "trainer.py", tmp_path)
    weights = copy.deepcopy(written(last := tmp_path / "checkpoint-30"))  # not a view of the file
    faults.flip_bit(last / "model.safetensors", weights)
    start(monkeypatch, "trainer.py", tmp_path)
    assert_same(written(last), weights)
