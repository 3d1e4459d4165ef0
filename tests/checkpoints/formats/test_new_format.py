"""A format that is added in one module works with the commands, with no other change."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import shardmend
from shardmend.checkpoints.formats.registry import FORMATS

VECTORS = {"norm.weight": [0.5, 1.5, 2.5], "norm.bias": [3.0, 4.0, 5.0]}


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    for name, values in VECTORS.items():
        np.array(values, "<f4").tofile(folder / f"{name}.f32")
    return folder


@pytest.fixture
def toy_format():
    module = runpy.run_path(str(Path(__file__).with_name("toy_format.py")))
    yield
    FORMATS.remove(module["find"])


def values_in(path):
    return {name: weight.read().tolist() for name, weight in shardmend.open(path).weights.items()}


def test_an_unregistered_format_is_not_a_checkpoint(checkpoint):
    with pytest.raises(shardmend.ShardmendError, match="no checkpoint"):
        shardmend.check(checkpoint)


def test_a_registered_format_is_checked_and_merged(toy_format, checkpoint, tmp_path):
    assert shardmend.check(checkpoint).status == "healthy"
    shardmend.merge(checkpoint, tmp_path / "out", as_="state-dict")
    assert values_in(tmp_path / "out") == VECTORS
    assert shardmend.diff(checkpoint, tmp_path / "out").verdict == "equal"


def test_damage_to_a_registered_format_is_reported_and_the_rest_is_recovered(toy_format, checkpoint, tmp_path):
    (checkpoint / "norm.bias.f32").write_bytes(b"abcde")
    report = shardmend.check(checkpoint)
    assert report.lost == ("norm.bias",)
    assert "ckpt-truncated" in [finding.id for finding in report.findings]
    with pytest.raises(shardmend.DamagedCheckpointError):
        shardmend.merge(checkpoint, tmp_path / "merged", as_="state-dict")
    shardmend.repair(checkpoint, tmp_path / "out", as_="state-dict", allow_partial=True)
    assert values_in(tmp_path / "out") == {"norm.weight": VECTORS["norm.weight"]}
