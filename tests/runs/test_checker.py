"""Sharing loads saves reads, and never changes a verdict."""

import shutil

import pytest

import shardmend
from shardmend.runs.checker import RunChecker

from support import faults
from support.oracle import DATA, truth_of


@pytest.mark.parametrize("is_sealed", [False, True])
def test_both_checks_and_the_advice_share_one_load(is_sealed, copy_of, loads):
    newest = copy_of("zero3")
    older = newest.parent / "checkpoint-1"
    if is_sealed:
        shardmend.seal(older)
    faults.delete(faults.shards_of(newest, "zero3")[1])
    expected = {
        (path, quick): shardmend.check(path, quick=quick) for path in (newest, older) for quick in (True, False)
    }
    loads.clear()
    checker = RunChecker()
    for (path, quick), report in expected.items():
        assert checker.check(str(path), quick=quick) == report
    assert checker.load(str(older)).metadata.training.engine.stage == 3
    assert loads == {newest.name: 1, older.name: 1}


def test_a_full_check_finds_what_only_the_seals_hashes_show(copy_of, live):
    checkpoint = copy_of("hf")
    shardmend.seal(checkpoint)
    faults.flip_bit(faults.shards_of(checkpoint, "hf")[1], truth_of(live / "hf"))
    checker = RunChecker()
    assert checker.check(str(checkpoint), quick=True).status == "healthy"
    assert checker.check(str(checkpoint), quick=False).status == "recoverable"


def test_a_full_check_reads_the_large_tokenizer_that_a_quick_one_skipped(copy_of):
    checkpoint = copy_of("hf")
    (checkpoint / "tokenizer.json").write_text('{"vocab": "' + "a" * (2 << 20))
    checker = RunChecker()
    assert checker.check(str(checkpoint), quick=True).status == "healthy"
    assert checker.check(str(checkpoint), quick=False).status == "recoverable"


def test_optimizer_state_that_cannot_be_read_by_parameter_does_not_change_the_verdict(tmp_path):
    shutil.copytree(DATA / "optimizer-1", tmp_path / "model")
    groups = next((tmp_path / "model").rglob("optimizer.json"))
    groups.write_text('{"schema": 1000}')
    assert RunChecker().check(str(groups.parent), quick=False) == shardmend.check(groups.parent)


def test_the_advice_stops_at_the_first_healthy_older_checkpoint(copy_of, loads):
    newest = copy_of("zero3")
    shutil.copytree(newest.parent / "checkpoint-1", newest.parent / "checkpoint-0")
    faults.delete(faults.shards_of(newest, "zero3")[1])
    shardmend.check(newest)
    assert loads == {newest.name: 1, "checkpoint-1": 1}


def test_seal_and_latest_load_each_checkpoint_once(copy_of, loads):
    newest = copy_of("zero3")
    shardmend.seal(newest)
    assert loads == {newest.name: 1}
    shutil.rmtree(newest / "shardmend-seal")
    faults.delete(faults.shards_of(newest, "zero3")[1])
    loads.clear()
    shardmend.latest(newest.parent)
    assert loads == {newest.name: 1, "checkpoint-1": 1}
