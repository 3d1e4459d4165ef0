"""`repair --as original` writes a healthy copy, with a tag folder and a `latest` that DeepSpeed finds."""

import shutil
from unittest.mock import Mock

import pytest

import shardmend
from shardmend.checkpoints.loading import load

from support import faults
from support.oracle import DATA, assert_continues, contents

STATES_OF_LATEST = {
    "right": None,
    "missing": faults.delete,
    "empty": faults.empty,
    "naming nothing": lambda latest: latest.write_text("gone"),
    "with a byte order mark": lambda latest: latest.write_text(latest.read_text(), "utf-8-sig"),
}


def rename_tag(folder, tag):
    (folder / "global_step2").rename(folder / tag)
    (folder / "latest").write_text(tag)


@pytest.mark.parametrize("state", STATES_OF_LATEST)
@pytest.mark.parametrize("level", ["{run}", "{folder}", "{tag}", "{tag}/mp_rank_00_model_states.pt"])
@pytest.mark.parametrize("tag", ["global_step2", "best", "epoch 3", "step_2"])
def test_every_level_gives_the_same_layout(tag, level, state, copy_of, tmp_path):
    folder = copy_of("zero2")
    rename_tag(folder, tag)
    expected = contents(folder)
    if STATES_OF_LATEST[state]:
        STATES_OF_LATEST[state](folder / "latest")
    path = level.format(run=folder.parent, folder=folder, tag=folder / tag)
    shardmend.repair(path, tmp_path / "out", as_="original", sync=False)
    assert contents(tmp_path / "out") == expected


def an_older_tag(folder):
    rename_tag(folder, "best")
    shutil.copytree(folder / "best", folder / "last")
    (folder / "latest").write_text("last")
    return folder / "best"


def a_tag_that_was_moved_out(folder):
    return (folder / "global_step2").rename(folder.with_name("my model"))


def a_tag_named_latest(folder):
    return (folder / "global_step2").rename(folder.with_name("latest"))


def a_tag_that_has_to_be_rewritten(folder):
    faults.truncate(next(folder.glob("*/*rank_1_*model_states.pt")))
    return an_older_tag(folder)


@pytest.fixture(scope="module")
def saved(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "run"
    return folder, train(2, "zero", stage=3, save=folder)


@pytest.mark.parametrize(
    "arrange", [an_older_tag, a_tag_that_was_moved_out, a_tag_named_latest, a_tag_that_has_to_be_rewritten]
)
def test_deepspeed_resumes_from_a_restored_tag(arrange, saved, train, tmp_path):
    folder, run = saved
    tag = arrange(shutil.copytree(folder, tmp_path / "run"))
    shardmend.repair(tag, tmp_path / "out", as_="original")
    assert_continues(train(2, "zero", stage=3, load=tmp_path / "out"), run, 0)


def test_a_universal_tag_by_itself_keeps_its_folder_of_parameters(tmp_path):
    original = next((DATA / "ds-universal-z2-w3").rglob("*_universal/zero")).parent
    tag = shutil.copytree(original, tmp_path / "in/universal")
    shardmend.repair(tag, tmp_path / "out", as_="original")
    assert contents(tmp_path / "out/universal") == contents(tag)
    assert shardmend.seal(tag).files == sum(path.is_file() for path in original.rglob("*"))


def test_a_damaged_export_beside_the_named_tag_is_not_copied_unchecked(tmp_path):
    tag = next((DATA / "ds-trainer-z3-placeholders-w2").rglob("global_step*"))
    shardmend.repair(tag, tmp_path / "out", as_="original")
    assert shardmend.check(tmp_path / "out").status == "healthy"


@pytest.mark.parametrize("case", ["healthy", "sealed", "only the tag named", "a rank lost", "reshard"])
def test_the_metadata_is_read_once(case, copy_of, tmp_path, monkeypatch):
    folder = copy_of("zero2")
    if case == "sealed":
        shardmend.seal(folder)
    if case == "a rank lost":
        folder = shutil.copytree(DATA / "ds-z2-fp16-w3-offload/ckpt", tmp_path / "fp16")
        faults.delete(next(folder.glob("*/*rank_1_*optim_states.pt")))
    read_parts = Mock(wraps=load.read_parts)
    monkeypatch.setattr(load, "read_parts", read_parts)
    if case == "reshard":
        shardmend.reshard(folder, tmp_path / "out", ranks=2)
    else:
        path = folder / "global_step2" if case == "only the tag named" else folder
        shardmend.repair(path, tmp_path / "out", as_="original", reset_moments=True)
    assert read_parts.call_count == 1
