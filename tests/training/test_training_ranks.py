"""`resume`, `save` and the Trainer's callback on real ranks, held against runs that never stopped."""

import os
import shutil

import pytest

import shardmend

from support import faults
from support.oracle import assert_continues, assert_same, fingerprint


@pytest.fixture(scope="module")
def zero3(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero3")
    return folder, train(3, "zero", stage=3, save=folder)


@pytest.fixture(scope="module")
def torch_files(zero3, tmp_path_factory):
    return shardmend.reshard(zero3[0], tmp_path_factory.mktemp("torch") / "files", to="torch").path


@pytest.mark.parametrize(
    ("layout", "model", "has_state"),
    [("ddp", "dropout", False), ("fsdp2", "tied", True), ("ddp", "odd", True), ("compiled", "lora", False)],
)
def test_a_resumed_run_equals_the_one_that_never_stopped(layout, model, has_state, train, tmp_path):
    run = train(2, "loops.loop", layout=layout, model=model, save=tmp_path)
    before = fingerprint(tmp_path)
    resumed = train(2, "loops.loop", layout=layout, model=model, load=tmp_path, has_state=has_state)
    assert_continues(resumed, run, tolerance=0)
    assert_same(resumed["end"]["weights"] | resumed["end"]["moments"], run["end"]["weights"] | run["end"]["moments"])
    for told in resumed["resumed"]:
        assert (told.path, told.step, told.extra["epoch"]) == (str(tmp_path / "checkpoint-2"), 2, 7)
        assert told.restored == ("weights", "optimizer", "scheduler", "random state")
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize(("layout", "ranks"), [("fsdp2", 2), ("plain", 1), ("hsdp", 4)])
def test_zero3_resumes_in_torch_on_other_ranks(layout, ranks, zero3, train):
    resumed = train(ranks, "loops.loop", layout=layout, load=zero3[0])
    assert_continues(resumed, zero3[1])
    assert [(told.step, told.restored[-1]) for told in resumed["resumed"]] == [(2, "scheduler")] * ranks


@pytest.mark.parametrize(("layout", "ranks"), [("tp", 2), ("fsdp2+tp", 4)])
def test_tensor_parallel_ranks_get_their_own_slices(layout, ranks, zero3, train):
    resumed = train(ranks, "loops.loop", layout=layout, load=zero3[0], until=2)
    assert_same(resumed["weights"] | resumed["moments"], zero3[1]["weights"] | zero3[1]["moments"])


@pytest.mark.parametrize("layout", ["fsdp2", "zero redundancy"])
def test_a_run_that_evaluates_before_it_saves_goes_on_bit_for_bit(layout, train, tmp_path):
    assert_same(*train(2, "loops.interrupted", out=tmp_path, layout=layout))


def test_ranks_that_call_differently_are_all_told_and_drift_deletes_nothing(train, tmp_path):
    told, kept = train(2, "loops.out_of_step", out=tmp_path)
    expected = {
        "optimizer": "rank 0 has weights, optimizer, and rank 1 has weights.",
        "path": "rank 1 has no path",
        "step": "rank 0 has 2, and rank 1 has 3",
        "extra": "On rank 0: extra has to be a dictionary",
        "stages": "different modules",
        "slices": "own slice of lm_head.weight",
    }
    for name, words in expected.items():
        assert told[name][0] == told[name][1]
        assert words in told[name][0]["error"]
    assert kept == ["checkpoint-1", "checkpoint-5"]


def test_what_save_writes_loads_in_stock_dcp_on_other_ranks(train, tmp_path):
    run = train(3, "loops.loop", layout="fsdp2", save=tmp_path)
    loaded = train(2, "loops.stock_load", load=tmp_path / "checkpoint-2")
    assert_continues(loaded, run)


def test_accelerates_saved_state_resumes_in_what_it_has_prepared(train, tmp_path):
    run = train(2, "loops.accelerated", save=tmp_path)
    resumed = train(2, "loops.accelerated", load=tmp_path)
    assert_continues(resumed, run, tolerance=0)
    assert "random state" in resumed["resumed"][1].restored


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's count of peak memory")
def test_an_optimizer_loaded_on_every_rank_is_held_twice_unless_resumed(train, tmp_path):
    extra = train(2, "loops.host_memory", out=tmp_path)
    assert min(extra["stock"]) > 0.8
    assert max(extra["ours"]) < 0.4


def test_an_optimizer_loaded_on_one_rank_drifts_without_a_word_unless_guarded(torch_files, train):
    alone = train(2, "loops.by_hand", load=torch_files, mistake="on rank 0", guarded=False)
    assert (alone["told"], alone["apart"] > 0.05) == ([None, None], True)
    guarded = train(2, "loops.by_hand", load=torch_files, mistake="on rank 0", guarded=True)
    assert ([told["ids"] for told in guarded["told"]], guarded["apart"]) == ([["replicas-diverged"]] * 2, 0)


def test_an_optimizer_loaded_before_sharding_breaks_the_next_save_unless_guarded(torch_files, train):
    alone = train(2, "loops.by_hand", load=torch_files, mistake="before sharding", guarded=False)
    assert (alone["told"], alone["save"]) == ([None, None], "KeyError")
    guarded = train(2, "loops.by_hand", load=torch_files, mistake="before sharding", guarded=True)
    assert [told["ids"] for told in guarded["told"]] == [["optimizer-state-mismatch"]] * 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("other model on rank 1", "On rank 1: "),
        ("sharded after the optimizer was built", "Build the optimizer from its parameters after that"),
        ("deepspeed", "--to zero2 --ranks 2"),
    ],
)
def test_a_refusal_is_the_same_on_all_ranks_and_changes_nothing(fault, words, zero3, train):
    first, second = train(2, "loops.refused", load=zero3[0], fault=fault)
    assert first == second
    assert words in first["error"]
    assert first["unchanged"]


def test_a_bad_byte_that_one_rank_reads_stops_all(zero3, train, tmp_path):
    tag = shutil.copytree(zero3[0], tmp_path / "run") / "global_step2"
    faults.zero_range(victim := next(tag.glob("*rank_2_*optim_states.pt")), zero3[1]["weights"])
    first, second = train(2, "loops.refused", load=tag, fault="damaged")
    assert first["error"] == second["error"]
    assert victim.name in first["error"]


def test_a_trainer_killed_in_a_save_ends_where_an_undisturbed_one_does(train, tmp_path):
    undisturbed = train(2, "loops.trainer", out=tmp_path / "undisturbed")
    train(2, "loops.trainer", dies=True, out=tmp_path / "run", kill_at=4)
    assert (tmp_path / "run/checkpoint-4/optimizer.pt").exists()
    restarted = train(2, "loops.trainer", out=tmp_path / "run")
    assert (undisturbed["start"], restarted["start"]) == (None, str(tmp_path / "run/checkpoint-2"))
    assert_same(restarted["weights"], undisturbed["weights"])
    assert undisturbed["findings"] + restarted["findings"] == []
    assert all(map(is_sealed_and_healthy, (tmp_path / "run").glob("checkpoint-*")))


def is_sealed_and_healthy(path):
    return (path / "shardmend-seal").is_dir() and shardmend.check(path).status == "healthy"


@pytest.mark.parametrize(
    ("backend", "changes", "ids"),
    [
        (2, {"config": {"gradient_cliping": 1.0}}, ["unknown-key-ignored"]),
        (
            3,
            {"save_total_limit": 1, "config": {"zero": {"stage3_gather_16bit_weights_on_model_save": True}}},
            ["guard-save-limit"],
        ),
        ("fsdp", {"save_total_limit": 2}, []),
    ],
)
def test_the_callback_lints_warns_and_seals_under_each_backend(backend, changes, ids, train, tmp_path):
    job = train(2, "loops.trainer", out=tmp_path, backend=backend, **changes)
    assert [found.id for found in job["findings"] if found.severity != "note"] == ids
    assert is_sealed_and_healthy(tmp_path / "checkpoint-6")


@pytest.mark.parametrize("backend", ["ddp", "fsdp", 0, 2, 3])
def test_the_callback_stops_at_a_nan_before_the_weights_take_it(backend, train, tmp_path):
    job = train(2, "loops.trainer", out=tmp_path, backend=backend, nan_at=2, gradient_accumulation_steps=1)
    (error,) = [found for found in job["findings"] if found.id.startswith(("guard", "no-grad"))]
    assert error.message.startswith("Step 2, rank 1: model.norm ")
    assert all(tensor.isfinite().all() for tensor in job["weights"].values())
