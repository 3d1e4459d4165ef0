"""Every command that is given a run presents the same choice of checkpoint."""

import shutil

import pytest
import transformers
from safetensors.torch import load_file

import shardmend
from shardmend.training import ShardmendCallback, resume

from support import faults
from support.oracle import DATA, assert_same
from support.trainer_runs import EXAMPLE, HOUR, set_age, train_in

TRAINER_CHECKPOINT = DATA / "ds-v0.16.0-trainer-z2-falcon-w2/ckpt/checkpoint-3"


def copy_model(checkpoint, run):
    """Put a checkpoint's model at the top of a run, as `save_model` does."""
    for name in ("model.safetensors", "config.json", "training_args.bin"):
        shutil.copy(checkpoint / name, run)


def load_with_resume(run):
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(run / "checkpoint-10"))
    return resume(run, model).path


@pytest.mark.parametrize(
    ("name", "step", "reason"), [("diverged", 20, "run-saved-after-fault"), ("branched", 30, "run-abandoned-branch")]
)
def test_every_command_makes_the_same_choice(name, step, reason, request, cli, tmp_path):
    run = request.getfixturevalue(name)
    expected = run / f"checkpoint-{step}"
    latest, merged = cli("latest", run), cli("merge", run, tmp_path / "out")
    assert latest.out == f"{expected}\n"
    assert reason in latest.err
    assert reason in merged.err
    assert_same(load_file(tmp_path / "out/model.safetensors"), load_file(expected / "model.safetensors"))
    assert cli("doctor", run, "--json").json["resume_from"] == str(expected)
    assert cli("inspect", run, "--json").json["path"] == str(expected)
    assert shardmend.ls(run).resume_from == str(expected)
    assert shardmend.check(run).path == str(expected)
    assert shardmend.open(run).path == str(expected)
    assert cli("diff", run, expected).code == 0
    assert load_with_resume(run) == str(expected)


def test_a_rejected_checkpoint_is_used_if_it_is_named_or_accepted(diverged):
    newest = diverged / "checkpoint-50"
    assert shardmend.latest(newest) == str(newest)
    assert shardmend.check(newest).path == str(newest)
    assert shardmend.latest(diverged, accept="run-saved-after-fault") == str(newest)
    report = shardmend.check(diverged, accept="run-saved-after-fault")
    assert report.path == str(newest)
    assert [finding.id for finding in report.findings if finding.accepted] == ["run-saved-after-fault"]


def test_a_run_with_only_diverged_checkpoints_is_refused(diverged, cli, tmp_path):
    for step in (10, 20):
        shutil.rmtree(diverged / f"checkpoint-{step}")
    assert cli("latest", diverged, "--allow-none").code == 1
    assert cli("merge", diverged, tmp_path / "out").code == 1
    assert cli("rollback", diverged).code == 1


def test_an_ambiguous_run_is_refused_until_a_rollback_settles_it(cli, tmp_path):
    run = shutil.copytree(EXAMPLE, tmp_path / "run")
    set_age(run / "checkpoint-8", HOUR)
    set_age(run / "checkpoint-4", 0)
    assert cli("latest", run).code == 2
    assert cli("merge", run, tmp_path / "out").code == 2
    assert cli("doctor", run, "--json").json["safe"] is None
    assert shardmend.latest(run, accept="run-ambiguous") == str(run / "checkpoint-8")
    shardmend.rollback(run, to="checkpoint-8")
    assert shardmend.latest(run) == str(run / "checkpoint-8")


def test_deepspeeds_latest_file_confirms_that_a_lower_tag_was_saved_last(tmp_path):
    for step, age in {4: 0, 8: 5}.items():
        set_age(shutil.copytree(EXAMPLE / f"checkpoint-{step}/global_step{step}", tmp_path / f"global_step{step}"), age)
    assert shardmend.latest(tmp_path) == str(tmp_path / "global_step8")
    (tmp_path / "latest").write_text("global_step4")
    assert shardmend.latest(tmp_path) == str(tmp_path / "global_step4")


def test_only_a_resume_falls_back_from_a_damaged_checkpoint(branched, cli, tmp_path):
    faults.truncate(branched / "checkpoint-30/model.safetensors")
    assert shardmend.latest(branched) == str(branched / "checkpoint-20")
    assert shardmend.check(branched).path == str(branched / "checkpoint-30")
    assert cli("merge", branched, tmp_path / "out").code == 3


def test_damage_that_a_resume_does_not_read_costs_no_steps(copy_of, cli):
    checkpoint = copy_of("zero2")
    shardmend.merge(checkpoint, checkpoint.parent.parent / "model")
    shutil.copy(checkpoint.parent.parent / "model/model.safetensors", checkpoint)
    faults.truncate(checkpoint / "model.safetensors")
    assert shardmend.check(checkpoint).status == "recoverable"
    result = cli("latest", checkpoint.parent)
    assert result.out == f"{checkpoint}\n"
    assert "model.safetensors" in result.err
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(checkpoint))
    assert resume(checkpoint.parent, model).path == str(checkpoint)


def test_a_final_model_is_used_until_the_run_is_extended(tmp_path):
    train_in(tmp_path, max_steps=10).save_model()
    assert shardmend.check(tmp_path).path == str(tmp_path)
    train_in(tmp_path, max_steps=20, resume=True)
    assert shardmend.check(tmp_path).path == str(tmp_path / "checkpoint-20")
    set_age(tmp_path / "model.safetensors", 0)  # as in a copy
    assert shardmend.check(tmp_path).path == str(tmp_path / "checkpoint-20")
    assert shardmend.check(tmp_path, accept="run-stale-model").path == str(tmp_path)


def test_a_final_model_that_was_only_copied_first_is_not_stale(tmp_path):
    train_in(tmp_path, max_steps=10).save_model()
    set_age(tmp_path / "model.safetensors", 5)
    assert shardmend.check(tmp_path).path == str(tmp_path)


def test_the_final_model_of_a_diverged_run_is_rejected(diverged):
    copy_model(diverged / "checkpoint-50", diverged)
    assert shardmend.check(diverged).path == str(diverged / "checkpoint-20")


def test_the_zero_folder_of_save_model_is_merged_but_not_resumed(tmp_path):
    shutil.copytree(TRAINER_CHECKPOINT, tmp_path / "checkpoint-3")
    shutil.copytree(TRAINER_CHECKPOINT / "global_step3", tmp_path / "global_step4", copy_function=shutil.copy)
    (tmp_path / "latest").write_text("global_step4")
    assert shardmend.latest(tmp_path) == str(tmp_path / "checkpoint-3")
    assert shardmend.open(tmp_path).path == str(tmp_path)


@pytest.mark.parametrize(
    ("step", "expected"), [(20, ["run-abandoned-branch"]), (50, ["run-saved-after-fault"])], ids=["early", "diverged"]
)
def test_the_callback_warns_about_the_checkpoint_that_a_job_starts_from(step, expected, diverged):
    callback = ShardmendCallback()
    train_in(diverged, callback, resume=str(diverged / f"checkpoint-{step}"), stop=step + 1, max_steps=60)
    findings = [finding for finding in callback.findings if finding.id.startswith("run-")]
    assert [finding.id for finding in findings] == expected
    assert "shardmend rollback" in findings[0].fix


def test_check_takes_several_paths_and_exits_with_the_worst_code(diverged, cli):
    faults.truncate(diverged / "checkpoint-20/optimizer.pt")
    result = cli("check", diverged / "checkpoint-20", diverged / "checkpoint-10", "--json")
    assert result.code == 1
    assert [one["status"] for one in result.json["checkpoints"]] == ["recoverable", "healthy"]
    result = cli("check", diverged / "absent", diverged / "checkpoint-10")
    assert result.code == 2
    assert "healthy: " in result.out


def remove_checkpoints(run, *steps):
    for step in steps:
        shutil.rmtree(run / f"checkpoint-{step}")


@pytest.mark.parametrize("text", ["", '{"global_step": "30"}'])
@pytest.mark.parametrize("has_final_model", [False, True])
def test_an_unreadable_state_does_not_hide_a_divergence(text, has_final_model, diverged, cli, tmp_path):
    remove_checkpoints(diverged, 40, 50)
    (diverged / "checkpoint-30/trainer_state.json").write_text(text)
    if has_final_model:
        copy_model(diverged / "checkpoint-30", diverged)
    refused = cli("merge", diverged, tmp_path / "out")
    assert refused.code == 1
    assert "run-unknown-loss" in refused.out + refused.err
    assert cli("check", diverged).code == 1
    assert cli("merge", diverged, tmp_path / "out", "--accept", "run-unknown-loss").code == 0


def test_a_save_that_was_killed_before_its_state_is_merged_with_a_warning(branched, tmp_path):
    remove_checkpoints(branched, 40, 50)
    (branched / "checkpoint-30/trainer_state.json").unlink()
    result = shardmend.merge(branched, tmp_path / "out")
    assert "run-unchecked" in [finding.id for finding in result.findings if finding.severity == "warning"]


def test_a_stale_final_model_does_not_beat_a_checkpoint_without_a_state(branched):
    remove_checkpoints(branched, 40, 50)
    (branched / "checkpoint-30/trainer_state.json").unlink()
    copy_model(branched / "checkpoint-20", branched)
    set_age(branched, HOUR)
    set_age(branched / "checkpoint-30", 0)
    assert shardmend.check(branched).path == str(branched / "checkpoint-30")


def test_lost_weights_are_not_filled_from_a_diverged_checkpoint(diverged, tmp_path):
    damaged = shutil.copytree(diverged / "checkpoint-10", tmp_path / "damaged")
    faults.truncate(damaged / "model.safetensors")
    shardmend.repair(damaged, tmp_path / "from-run", fill_from=diverged)
    shardmend.repair(damaged, tmp_path / "from-20", fill_from=diverged / "checkpoint-20")
    assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("from-run", "from-20")))


def test_a_diverged_run_is_refused_as_a_base(diverged, cli, tmp_path):
    checkpoint = diverged / "checkpoint-10"
    assert "is ruled out" in cli("drift", checkpoint, "--base", diverged).err
    copy_model(diverged / "checkpoint-50", diverged)
    assert "is ruled out" in cli("repair", checkpoint, tmp_path / "out", "--base", diverged).err
    assert cli("merge", checkpoint, tmp_path / "out", "--base", diverged / "model.safetensors").code == 0
