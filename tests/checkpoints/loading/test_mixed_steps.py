"""Files that agree with each other, but are all from another step than their checkpoint, are not the trained model."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import shardmend

from support import faults
from support.oracle import assert_same, errors_of, truth_of, written
from support.saved_models import accepted_in, follow_advice


@pytest.fixture
def stale_zero3(copy_of):
    """A ZeRO-3 checkpoint whose optimizer files, which hold its weights, are all from the step before."""
    checkpoint = copy_of("zero3")
    for file in faults.shards_of(checkpoint, "zero3"):
        faults.older_step(file)
    return checkpoint


def test_zero3_weights_from_another_step_are_lost(stale_zero3, cli, here):
    assert errors_of(shardmend.check(stale_zero3, quick=True)) == {"ckpt-mixed-steps"}
    assert cli("merge", stale_zero3, "out").code == 3
    assert cli("repair", stale_zero3, "out").code == 3
    assert cli("reshard", stale_zero3, "out", "--ranks", 2).code == 3
    follow_advice(cli, "check", stale_zero3)


def test_latest_skips_weights_from_another_step_unless_they_are_accepted(stale_zero3, cli):
    result = cli("latest", stale_zero3.parent)
    assert result.out == f"{stale_zero3.with_name('checkpoint-1')}\n"
    assert "--accept ckpt-mixed-steps" in result.err

    result = cli("latest", stale_zero3.parent, "--accept", "ckpt-mixed-steps")
    assert result.out == f"{stale_zero3}\n"
    assert "the optimizer has taken 1 steps" in result.err


def test_zero3_advances_a_groups_own_count_once_for_each_sub_group(train, tmp_path):
    job = {"layout": "zero3", "optimizer": "counting by group", "save": {"path": tmp_path / "run"}}
    train(2, "small_runs.many", runs={"": job})
    saved = torch.load(next(tmp_path.glob("run/global_step3/*optim_states.pt")), weights_only=False)
    assert saved["optimizer_state_dict"]["optimizer_state_dict"]["param_groups"][0]["step"] == 6
    assert shardmend.check(tmp_path / "run").status == "healthy"


def test_a_restarted_optimizer_can_be_accepted(stale_zero3, tmp_path):
    shardmend.merge(stale_zero3, tmp_path / "out", accept=["ckpt-mixed-steps"])
    assert accepted_in(shardmend.check(tmp_path / "out")) == {"ckpt-mixed-steps"}


def test_an_export_that_agrees_shows_that_the_optimizer_was_restarted(stale_zero3, tmp_path):
    shardmend.merge(stale_zero3.with_name("checkpoint-1"), tmp_path / "same", dtype="bf16")
    save_file(written(tmp_path / "same"), stale_zero3 / "model.safetensors")
    assert shardmend.check(stale_zero3).status == "healthy"


def test_an_export_that_differs_supplies_the_weights(stale_zero3, live, tmp_path):
    rounded = {name: tensor.bfloat16() for name, tensor in truth_of(live / "zero3").items()}
    save_file(rounded, stale_zero3 / "model.safetensors")
    assert shardmend.check(stale_zero3).status == "recoverable"
    shardmend.repair(stale_zero3, tmp_path / "out", dtype="bf16")
    assert_same(written(tmp_path / "out"), rounded)


@pytest.mark.parametrize("evidence", ["the other checkpoint", "trainer_state.json"])
@pytest.mark.parametrize("case", ["zero2", "zero2-sgd", "zero3"])
def test_a_whole_tag_from_another_step_is_lost(case, evidence, copy_of, cli, tmp_path):
    checkpoint = copy_of(case)
    for file in (checkpoint / "global_step2").iterdir():
        faults.older_step(file)
    if evidence == "trainer_state.json":
        shutil.rmtree(checkpoint.with_name("checkpoint-1"))
        (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": 2}))
    assert errors_of(shardmend.check(checkpoint)) == {"ckpt-mixed-steps"}
    assert cli("merge", checkpoint, tmp_path / "out").code == 3


def test_a_script_may_number_its_tags_in_its_own_way(live, tmp_path):
    for step in (1, 2):
        tag = live / f"zero3/run/checkpoint-{step}/global_step{step}"
        shutil.copytree(tag, tmp_path / f"global_step{2 * step}")
    (tmp_path / "latest").write_text("global_step4")
    assert shardmend.check(tmp_path).status == "healthy"


@pytest.mark.parametrize(("fp16", "status"), [(True, "healthy"), (False, "recoverable")])
def test_an_optimizer_counts_fewer_steps_than_the_trainer_only_in_fp16(fp16, status, copy_of):
    checkpoint = copy_of("dcp")
    (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": 5}))
    torch.save({"last_epoch": 5}, checkpoint / "scheduler.pt")
    arguments = transformers.TrainingArguments(checkpoint, use_cpu=True)
    arguments.fp16 = fp16
    torch.save(arguments, checkpoint / "training_args.bin")
    assert shardmend.check(checkpoint).status == status
