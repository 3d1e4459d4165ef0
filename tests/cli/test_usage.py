"""Tests alternative spellings of the command line, and the messages for mistakes in it."""

import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "examples/zero2-run"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["chek", "x"], "Did you mean `check`?"),
        (["convert", "a", "b"], "Did you mean `merge`?"),
        ([RUN], "Name a command first"),
        (["plan", "m", "--gpus"], "shardmend plan --help"),
        (["plan", "m", "--gpus=2"], "Tokens per sequence"),
        (["plan", "m", "--gpus=2", "--seq-len=4k"], "not a whole number"),
        (["inspect", "a", "b\x07"], "b\\x07"),
    ],
)
def test_bad_usage_reads_like_any_other_error(words, advice, cli):
    answer = cli(*words)
    assert answer.code == 2
    assert answer.out == ""
    assert answer.err.startswith("error: ")
    assert advice in answer.err
    assert cli("--json", *words).json["fix"]


def test_help_and_version_have_their_usual_aliases(cli):
    assert cli("help", "merge") == cli("merge", "-h")
    assert cli("help").out == cli("--help").out
    without_arguments = cli()
    assert without_arguments.out + without_arguments.err == cli("--help").out
    assert cli("-V") == cli("--version")


def test_options_can_be_spelt_as_in_the_frameworks(cli, tmp_path):
    usual = cli("plan", RUN, "--gpus=2", "--seq-len=64", "--strategy=zero3")
    assert usual.code == 0
    assert cli("plan", RUN, "--world_size=2", "--seq_len=64", "--strategy=ZeRO3") == usual
    assert cli("merge", RUN, tmp_path / "Out_1", "--dtype=bfloat16", "--json").json["dtypes"] == {"bfloat16": 21}
    assert (tmp_path / "Out_1").is_dir()
    assert cli("reshard", RUN, tmp_path / "two", "--gpus=2", "--json").json["ranks"] == 2
    (tmp_path / "ds.json").write_text('{"train_batch_size": 8, "zero_optimization": {"stage": 2}}')
    assert cli("lint", tmp_path / "ds.json", "--gpus=2").code == 0
    assert cli("lint", tmp_path / "ds.json", "--gpus=3").code == 1


def test_env_without_torch_points_to_the_active_environment(cli, tmp_path, monkeypatch):
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"\n')
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("VIRTUAL_ENV", "/envs/train")
    assert cli("env").out.endswith("Next: shardmend env --python=/envs/train\n")


@pytest.mark.parametrize("verb", ["average", "avg", "unmerge", "unseal", "resume", "reset", "test", "import", "prune"])
def test_another_verb_is_not_taken_for_a_typing_error(verb, cli):
    answer = cli(verb, "a", "b")
    assert answer.code == 2
    assert "Did you mean" not in answer.err


@pytest.mark.parametrize(("typed", "intended"), [("mrege", "merge"), ("repairr", "repair"), ("doc", "doctor")])
def test_a_typing_error_gets_one_suggestion(typed, intended, cli):
    answer = cli(typed, "a")
    assert f"Did you mean `{intended}`?" in answer.err
    assert answer.err.count("Did you mean") == 1


def test_only_a_mistyped_option_gets_a_suggestion(cli):
    assert "--overwrite" in cli("merge", "a", "b", "--overwite").err
    assert "--overwrite" not in cli("merge", "a", "b", "--no-overwrite").err
    assert "Did you mean" not in cli("merge", "a", "b", "--average").err
