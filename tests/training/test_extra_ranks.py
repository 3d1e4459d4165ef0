"""Extra state and lists of optimizers on real ranks, held against what the live run held."""

import os
import shutil

import pytest
import torch

import shardmend

from support import faults
from support.oracle import assert_same, written

TABLE = torch.arange(35.0).view(5, 7)


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extras")
    return folder, train(2, "extras.saved", out=folder)


def assert_restored(resumed, then):
    assert_same(resumed["by hand"]["ema"], then["ema"])
    assert torch.equal(resumed["by hand"]["table"], TABLE)
    assert resumed["by hand"]["text"] == "text"
    assert_same(resumed["then"]["ema"], then["ema"])
    assert_same(resumed["then"]["weights"], then["weights"])


def test_on_the_same_ranks_each_gets_its_own_state_and_goes_on_bit_for_bit(run, train):
    resumed = train(2, "extras.resumed", load=run[0], layout="fsdp2")
    assert_restored(resumed, run[1]["then"])
    assert_same(resumed["end"]["weights"], run[1]["end"]["weights"])
    assert_same(resumed["end"]["ema"], run[1]["end"]["ema"])
    assert resumed["positions"] == [10, 11]
    first, second = (told.extra for told in resumed["told"])
    assert [first.pop("order").tolist(), second.pop("order").tolist()] == [[0, 1, 2, 3], [3, 0, 1, 2]]
    assert first == {"seen": 5, "loader": {"epoch": 3, "position": 10}, "only on 0": 0}
    assert second == {"seen": 5, "loader": {"epoch": 3, "position": 11}, "only on 0": 0, "only on 1": 1}


@pytest.mark.parametrize(("layout", "ranks"), [("fsdp2", 3), ("plain", 1)])
def test_on_other_ranks_sharded_state_is_cut_anew_and_no_rank_gets_anothers_values(layout, ranks, run, train):
    resumed = train(ranks, "extras.resumed", load=run[0], layout=layout)
    assert_restored(resumed, run[1]["then"])
    torch.testing.assert_close(resumed["end"], run[1]["end"], rtol=0, atol=2e-3)  # Muon computes in bf16
    assert "differs between the ranks" in resumed["loader"]["error"]
    assert resumed["positions"] == [None] * ranks
    for told in resumed["told"]:
        assert told.extra == {"seen": 5, "loader": {"epoch": 3}, "only on 0": 0}
        assert told.extra_by_rank["loader"] == [{"position": 10}, {"position": 11}]
        assert told.extra_by_rank["only on 1"] == [None, 1]
        assert any("extra['loader']['position']" in found.message for found in told.findings)


def test_stock_dcp_loads_both_optimizers(run, train):
    assert_same(train(2, "extras.stock_load", load=run[0] / "checkpoint-2")["weights"], run[1]["end"]["weights"])


def test_merge_takes_the_model_unless_it_is_pointed_at_the_average(run, tmp_path):
    shardmend.merge(run[0], tmp_path / "model")
    assert_same(written(tmp_path / "model"), run[1]["then"]["weights"])
    shardmend.merge(run[0] / "checkpoint-2/__extra", tmp_path / "ema", key="ema")
    assert_same(written(tmp_path / "ema"), run[1]["then"]["ema"])


@pytest.mark.parametrize("damage", [faults.delete, faults.truncate, faults.flip_bit])
def test_damage_to_the_extra_state_makes_the_checkpoint_unfit_to_resume(damage, run, tmp_path):
    checkpoint = shutil.copytree(run[0] / "checkpoint-2", tmp_path / "checkpoint-2")
    damage(checkpoint / "__extra/__0_0.distcp", run[1]["then"]["ema"])
    assert not shardmend.check(checkpoint).resumable


def test_what_could_not_be_restored_is_refused_on_all_ranks_before_anything_is_written(train, tmp_path):
    told, is_written = train(2, "extras.refused", out=tmp_path / "run")
    expected = {
        "object": "On rank 1: extra['x'] holds an object of the class object",
        "partial": "partial sum",
        "one rank": "do not pass the same DTensors",
        "meshes": "other values on each of several meshes",
    }
    for name, words in expected.items():
        assert told[name][0] == told[name][1]
        assert words in told[name][0]["error"]
    assert not is_written


def test_a_modules_own_state_returns_to_its_rank_and_on_other_ranks_is_rank_0s(train, tmp_path):
    assert train(2, "extras.module_state", out=tmp_path, save=True) == [[0, 0], [1, 1, 1]]
    assert train(1, "extras.module_state", out=tmp_path, save=False) == [[0, 0]]


def test_an_optimizer_that_divides_its_state_among_the_ranks_survives_two_resumes(train, tmp_path):
    ends, findings = train(2, "extras.divided", out=tmp_path)
    assert_same(*ends)
    assert findings == []
    assert os.listdir(tmp_path) == ["checkpoint-6"]


def test_accelerates_numbered_optimizers_and_schedulers_resume(train, tmp_path):
    assert_same(*train(1, "extras.accelerated", out=tmp_path))
