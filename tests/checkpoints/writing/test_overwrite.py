"""`--overwrite` replaces an earlier output or a folder of model files, and nothing else."""

import os
import shutil

import pytest
import transformers

import shardmend

from support import faults
from support.oracle import DATA, assert_same, contents, fingerprint, truth_of, written

COMMANDS = {
    "merge": ["merge"],
    "repair": ["repair"],
    "restore": ["repair", "--as=original"],
    "reshard": ["reshard", "--ranks=2"],
}


def a_project(folder, live):
    (folder / ".git").mkdir(parents=True)
    (folder / ".git/HEAD").write_text("ref: refs/heads/main")
    (folder / "train.py").write_text("print()")


def a_model(folder, live):
    shutil.copytree(live / "hf/run/checkpoint-1", folder)


def a_model_with(name):
    def make(folder, live):
        a_model(folder, live)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")

    return make


def a_model_with_a_link(target):
    def make(folder, live):
        a_model(folder, live)
        (folder / "tokenizer.json").symlink_to(target)

    return make


def a_config_alone(folder, live):
    folder.mkdir()
    (folder / "config.json").write_text("{}")


def an_output_with_notes(folder, live):
    shardmend.merge(live / "zero2/run", folder)
    (folder / "results.csv").write_text("0.93")


def an_output_with_the_users_optimizer_settings(folder, live):
    shardmend.merge(live / "zero2/run", folder)
    (folder / "optimizer.json").write_text("{}")


def a_resharded_output_that_a_job_saved_into(folder, live):
    shardmend.reshard(live / "zero2/run/checkpoint-1", folder, ranks=3)
    shutil.copytree(live / "zero2/run/checkpoint-2", folder, dirs_exist_ok=True)


def a_resharded_output_whose_tag_was_saved_again(folder, live):
    shardmend.reshard(live / "zero2/run/checkpoint-1", folder, ranks=3)
    shutil.copytree(live / "zero2/run/checkpoint-1", folder, dirs_exist_ok=True)


def a_checkpoint_with_a_stray_manifest(folder, live):
    shutil.copytree(live / "dcp/run/checkpoint-1", folder)
    shutil.copy(DATA / "manifest-1/shardmend.json", folder)


KEPT = {
    "a project": a_project,
    "a DeepSpeed checkpoint": lambda folder, live: shutil.copytree(live / "zero2/run/checkpoint-1", folder),
    "a run": lambda folder, live: shutil.copytree(live / "hf/run", folder),
    "a model with a README": a_model_with("README.md"),
    "a model in git": a_model_with(".git/HEAD"),
    "a model with a trainer's state": a_model_with("trainer_state.json"),
    "a model with an optimizer": a_model_with("optimizer.pt"),
    "a model with another program's shardmend.json": a_model_with("shardmend.json"),
    "a model with a link": a_model_with_a_link("config.json"),
    "a model with a broken link": a_model_with_a_link("nowhere"),
    "a config alone": a_config_alone,
    "an output with notes": an_output_with_notes,
    "an output with the user's optimizer.json": an_output_with_the_users_optimizer_settings,
    "an output that a job saved into": a_resharded_output_that_a_job_saved_into,
    "an output whose tag was saved again": a_resharded_output_whose_tag_was_saved_again,
    "a checkpoint with a stray manifest": a_checkpoint_with_a_stray_manifest,
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("kind", KEPT)
def test_other_data_is_kept_and_the_flag_is_not_suggested(kind, command, live, cli, tmp_path):
    KEPT[kind](tmp_path / "out", live)
    before = fingerprint(tmp_path)
    arguments = [*COMMANDS[command], live / "zero2/run", tmp_path / "out"]
    without_flag, with_flag = cli(*arguments), cli(*arguments, "--overwrite")
    assert without_flag.code == 2
    assert "--overwrite" not in without_flag.err
    assert with_flag.code == 2
    assert "will not be replaced" in with_flag.err
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize("through", ["a link", "the working directory"])
def test_a_project_is_kept_however_it_is_named(through, live, cli, here, monkeypatch):
    a_project(here / "project", live)
    (here / "link").symlink_to("project")
    if through == "the working directory":
        monkeypatch.chdir("project")
    answer = cli("merge", live / "zero2/run", "link" if through == "a link" else ".", "--overwrite")
    assert ".git, train.py" in answer.err
    assert sorted(os.listdir(here / "project")) == [".git", "train.py"]


def test_a_trainers_checkpoint_of_only_weights_is_kept(copy_of, cli):
    newest = copy_of("hf")
    before = fingerprint(newest.parent)
    assert cli("merge", newest, newest.with_name("checkpoint-1"), "--overwrite").code == 2
    assert fingerprint(newest.parent) == before


def a_saved_model(folder, live):
    transformers.AutoModelForCausalLM.from_pretrained(live / "hf/run/checkpoint-1").save_pretrained(folder)


def a_sealed_output(folder, live):
    shardmend.merge(live / "zero3/run", folder, optimizer=True, max_shard_size="9KB")
    shardmend.seal(folder, parity=1)


REPLACED = {
    "save_pretrained": a_saved_model,
    "a sealed output": a_sealed_output,
    "an output of the first release": lambda folder, live: shutil.copytree(DATA / "manifest-1", folder),
    "reshard to ZeRO": lambda folder, live: shardmend.reshard(live / "zero3/run", folder, ranks=4),
    "reshard to DCP": lambda folder, live: shardmend.reshard(live / "zero3/run", folder, to="dcp"),
    "reshard to torch": lambda folder, live: shardmend.reshard(live / "zero3/run", folder, to="torch"),
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("kind", REPLACED)
def test_models_and_outputs_are_replaced_whole(kind, command, live, cli, tmp_path):
    REPLACED[kind](tmp_path / "out", live)
    arguments = [*COMMANDS[command], live / "zero2/run"]
    assert "--overwrite" in cli(*arguments, tmp_path / "out").err
    assert cli(*arguments, tmp_path / "out", "--overwrite").code == 0
    cli(*arguments, tmp_path / "fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_an_output_with_the_models_own_code_is_replaced(copy_of, tmp_path):
    checkpoint = copy_of("hf")
    config = (checkpoint / "config.json").read_text().replace("{", '{"auto_map": {"AutoModel": "own.Model"},', 1)
    (checkpoint / "config.json").write_text(config)
    (checkpoint / "own.py").write_text("class Model: ...")
    assert "own.py" in shardmend.merge(checkpoint, tmp_path / "out").files
    shardmend.merge(checkpoint, tmp_path / "out", overwrite=True)


def test_a_link_to_an_output_stays_a_link(live, tmp_path):
    shardmend.merge(live / "hf/run", tmp_path / "real")
    (tmp_path / "link").symlink_to("real")
    shardmend.merge(live / "zero2/run", tmp_path / "link", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert_same(written(tmp_path / "real"), truth_of(live / "zero2"))


def test_a_link_to_a_disk_that_is_not_mounted_is_not_filled_in(live, cli, tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "disk/models/out")
    assert cli("merge", live / "zero2/run", tmp_path / "out").code == 2
    assert not (tmp_path / "disk").exists()


def test_a_restored_checkpoint_is_replaced_only_by_the_same_bytes(live, cli, tmp_path):
    arguments = ["repair", live / "zero2/run", tmp_path / "out", "--as=original", "--overwrite"]
    assert cli(*arguments).code == 0
    assert cli(*arguments).code == 0
    faults.patch(faults.shards_of(tmp_path / "out", "zero2")[0], 2000, b"a later save")
    assert cli(*arguments).code == 2


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_that_arrives_during_the_merge_is_kept(overwrite, live, tmp_path):
    out = tmp_path / "out"
    if overwrite:
        shardmend.merge(live / "hf/run", out)

    def add_notes(*_):
        out.mkdir(exist_ok=True)
        (out / "notes.txt").write_text("mine")

    with pytest.raises(shardmend.ShardmendError, match="Another process wrote" if overwrite else "is not empty"):
        shardmend.merge(live / "zero2/run", out, overwrite=overwrite, progress=add_notes)
    assert (out / "notes.txt").read_text() == "mine"
    assert os.listdir(tmp_path) == ["out"]
