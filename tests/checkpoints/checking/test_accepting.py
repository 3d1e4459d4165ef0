"""Every command that judges a checkpoint takes `--accept`, and what it writes records that."""

import json

import pytest
import torch

import shardmend
from shardmend.training import resume

from live.common import llama
from support.oracle import DATA
from support.saved_models import accepted_in, manifest_of

DOWN = "model.layers.1.mlp.down_proj.weight"
ZEROS = "ckpt-zero-weights"


@pytest.fixture
def checkpoint(tmp_path):
    """A resumable checkpoint in which one matrix is all zeros."""
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.tensor([[1, 2, 3]]), labels=torch.tensor([[1, 2, 3]])).loss.backward()
    optimizer.step()
    with torch.no_grad():
        model.get_parameter(DOWN).zero_()
    folder = tmp_path / "run/checkpoint-1"
    folder.mkdir(parents=True)
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return folder


def test_a_seal_records_what_was_accepted(checkpoint, cli):
    assert cli("seal", checkpoint).code == 3
    assert cli("seal", checkpoint, "--accept", ZEROS).code == 0
    assert json.loads((checkpoint / "shardmend-seal/seal-0.json").read_text())["accepted"] == [ZEROS]
    report = shardmend.check(checkpoint)
    assert report.status == "healthy"
    assert report.sealed
    assert accepted_in(report) == {ZEROS}
    assert cli("seal", checkpoint, "--overwrite").code == 3


def test_a_stored_seal_with_accepted_findings_opens():
    report = shardmend.check(DATA / "seal-1-accepted")
    assert report.status == "healthy"
    assert report.sealed
    assert accepted_in(report) == {ZEROS}


def test_a_resharded_checkpoint_records_what_was_accepted(checkpoint, tmp_path, cli):
    assert cli("reshard", checkpoint, tmp_path / "out", "--to", "dcp").code == 3
    assert cli("reshard", checkpoint, tmp_path / "out", "--to", "dcp", "--accept", ZEROS).code == 0
    assert manifest_of(tmp_path / "out")["findings"] == [{"id": ZEROS, "accepted": True, "tensors": [DOWN]}]
    assert accepted_in(shardmend.check(tmp_path / "out")) == {ZEROS}


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_restored_checkpoint_records_what_was_accepted(is_sealed, checkpoint, tmp_path):
    if is_sealed:
        shardmend.seal(checkpoint, accept=ZEROS)
    shardmend.repair(checkpoint, tmp_path / "out", as_="original", accept=() if is_sealed else ZEROS)
    assert manifest_of(tmp_path / "out")["findings"] == [{"id": ZEROS, "accepted": True, "tensors": [DOWN]}]
    report = shardmend.check(tmp_path / "out")
    assert report.status == "healthy"
    assert report.sealed == is_sealed
    assert accepted_in(report) == {ZEROS}


@pytest.mark.parametrize("level", [".", ".."])
def test_resume_refuses_zeroed_weights_unless_they_are_accepted(level, checkpoint):
    path = (checkpoint / level).resolve()
    with pytest.raises(shardmend.ShardmendError) as raised:
        resume(path, llama())
    assert ZEROS in str(raised.value.findings)
    model = llama()
    resume(path, model, accept=ZEROS)
    assert not model.get_parameter(DOWN).any()
