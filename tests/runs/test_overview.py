"""`ls` shows each checkpoint as the Trainer recorded it, and never calls a needed one deletable."""

import json
import shutil

from safetensors.torch import load_file, save_file

import shardmend

from support import faults
from support.trainer_runs import train_in


def test_the_rows_hold_what_the_trainer_logged_and_wrote(diverged, cli):
    result = cli("ls", diverged, "--json")
    rows, folder = result.json["checkpoints"], diverged / "checkpoint-20"
    *_, trained, evaluated = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    assert result.code == 1
    assert [row["rejected"] for row in rows] == [None] * 2 + ["run-saved-after-fault"] * 3
    assert rows[1] == {
        "path": str(folder),
        "step": 20,
        "status": "healthy",
        "resumable": True,
        "size_bytes": sum(file.stat().st_size for file in folder.iterdir()),
        "loss": trained["loss"],
        "eval_loss": evaluated["eval_loss"],
        "rejected": None,
    }
    assert result.json["best"] == str(folder)


def test_the_best_a_spare_and_the_target_of_a_link_are_not_deletable(tmp_path):
    worst_is_best = {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer = train_in(tmp_path, **worst_is_best)
    listing = shardmend.ls(tmp_path)
    assert listing.best == trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-10")
    assert listing.deletable == (str(tmp_path / "checkpoint-20"), str(tmp_path / "checkpoint-30"))
    assert shardmend.ls(tmp_path, quick=True).deletable == ()
    (tmp_path / "published").symlink_to("checkpoint-20")
    assert shardmend.ls(tmp_path).deletable == (str(tmp_path / "checkpoint-30"),)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("30")
    assert shardmend.ls(tmp_path).deletable == ()
    (tmp_path / "latest_checkpointed_iteration.txt").unlink()
    faults.truncate(tmp_path / "checkpoint-40/optimizer.pt")
    assert shardmend.ls(tmp_path).deletable == ()


def test_the_last_checkpoint_before_a_tensor_exploded_is_not_deletable(branched):
    assert shardmend.ls(branched).deletable == (str(branched / "checkpoint-10"),)
    for step in (20, 30):
        file = branched / f"checkpoint-{step}/model.safetensors"
        weights = load_file(file)
        weights["model.layers.0.self_attn.o_proj.weight"] *= 900
        save_file(weights, file, metadata={"format": "pt"})
    listing = shardmend.ls(branched)
    assert listing.deletable == ()
    assert "drift-exploded" in [finding.id for finding in listing.findings]


def test_a_save_that_wrote_nothing_is_listed_as_lost(branched):
    (branched / "checkpoint-60").mkdir()
    listing = shardmend.ls(branched)
    assert listing.checkpoints[-1].status == "lost"
    assert listing.resume_from == str(branched / "checkpoint-30")


def test_nothing_is_chosen_past_a_checkpoint_that_cannot_be_read(copy_of):
    run = copy_of("zero2").parent
    shutil.copytree(run / "checkpoint-2", run / "checkpoint-3", ignore=shutil.ignore_patterns("*"))
    (run / "checkpoint-3/_CHECKPOINT_METADATA").write_text("{}")
    listing = shardmend.ls(run)
    assert listing.checkpoints[-1].status == "unreadable"
    assert listing.resume_from is None


def test_under_zero3_it_says_that_the_optimizer_files_hold_the_weights(copy_of, cli):
    result = cli("ls", copy_of("zero3").parent)
    assert result.code == 0
    assert "the optimizer files hold the weights" in result.out
