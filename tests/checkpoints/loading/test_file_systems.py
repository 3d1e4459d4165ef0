"""Runs on real file systems: checkpoints are rotated away, links break or lead out, and folders disappear."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import shardmend
from shardmend.storage.local import LocalStorage

from support.oracle import assert_same, contents, truth_of, written

COMMANDS = ["check", "latest", "merge", "seal", "doctor"]


def arguments_for(command, path, out):
    if command == "merge":
        return [command, path, out, "--no-sync", "--json"]
    if command == "seal":
        return [command, path, "--no-sync", "--json"]
    return [command, path, "--json"]


def results_under_rotation(command, case, deleted, live, cli, tmp_path, monkeypatch):
    """Yield the result when a checkpoint is deleted before the Nth listing, and before every fiftieth read."""
    state = {}

    def rotating(real, weight):
        def call(*args):
            before, state["clock"] = state["clock"], state["clock"] + weight
            if before <= 50 * state["delete_at"] < state["clock"]:
                shutil.rmtree(tmp_path / "run" / deleted, ignore_errors=True)
            return real(*args)

        return call

    monkeypatch.setattr(LocalStorage, "listing", rotating(LocalStorage.listing, 50))
    monkeypatch.setattr(LocalStorage, "read_into", rotating(LocalStorage.read_into, 1))
    for delete_at in itertools.count():
        for folder in tmp_path.iterdir():
            shutil.rmtree(folder)
        shutil.copytree(live / case / "run", tmp_path / "run")
        state |= {"clock": 0, "delete_at": delete_at}
        result = cli(*arguments_for(command, tmp_path / "run", tmp_path / "out"))
        if state["clock"] <= 50 * delete_at:
            assert delete_at > 5
            return
        yield result


@pytest.mark.parametrize("case", ["zero3", "hf"])
@pytest.mark.parametrize("command", COMMANDS)
def test_an_older_checkpoint_may_be_deleted_at_any_time(command, case, live, cli, tmp_path, monkeypatch):
    for result in results_under_rotation(command, case, "checkpoint-1", live, cli, tmp_path, monkeypatch):
        assert result.code == 0, result.out
        assert "checkpoint-2" in result.out


@pytest.mark.parametrize("case", ["zero3", "dcp", "hf"])
@pytest.mark.parametrize("command", ["check", "merge", "seal"])
def test_a_checkpoint_that_is_deleted_meanwhile_is_not_called_damaged(command, case, live, cli, tmp_path, monkeypatch):
    for result in results_under_rotation(command, case, "checkpoint-2", live, cli, tmp_path, monkeypatch):
        if result.code == 0:  # it was gone before the run was listed
            assert "checkpoint-2" not in result.out
        else:
            assert result.code == 2, result.err
            assert "deleted or moved" in result.err
            assert os.listdir(tmp_path) == ["run"]


def break_link(path, how="dangling"):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
    path.symlink_to(path.name if how == "looping" else f"{path}.elsewhere/{path.name}")


@pytest.mark.parametrize("how", ["dangling", "looping"])
@pytest.mark.parametrize(
    ("case", "pattern"),
    [("zero2", "checkpoint-2"), ("zero2", "checkpoint-2/global_step2"), ("hf", "checkpoint-2/*")],
)
@pytest.mark.parametrize("command", ["check", "latest", "merge", "seal"])
def test_a_broken_link_to_the_newest_checkpoint_is_refused(command, case, pattern, how, copy_of, cli, tmp_path):
    run = copy_of(case).parent
    for path in list(run.glob(pattern)):
        break_link(path, how)
    result = cli(*arguments_for(command, run, tmp_path / "out"))
    assert result.code == 2
    assert "checkpoint-2" in result.json["error"]
    assert "broken link" in result.json["error"]


def test_doctor_names_a_broken_link_to_the_newest_checkpoint(copy_of, cli):
    newest = copy_of("zero2")
    break_link(newest)
    assert "checkpoint-2 is a broken link" in " ".join(cli("doctor", newest.parent).out.split())


@pytest.mark.parametrize("has_latest", [True, False])
def test_an_older_tag_is_not_used_instead_of_a_broken_link(has_latest, copy_of, cli, tmp_path):
    folder = copy_of("zero2")
    shutil.move(folder.parent / "checkpoint-1/global_step1", folder)
    break_link(folder / "global_step2")
    if not has_latest:
        (folder / "latest").unlink()
    assert "global_step2 is a broken link" in cli("repair", folder, tmp_path / "out").err
    assert "global_step2 is a broken link" in cli("latest", folder).err


@pytest.mark.parametrize("case", ["zero2", "hf"])
def test_broken_links_to_older_checkpoints_and_other_things_do_no_harm(case, copy_of, cli, tmp_path):
    newest = copy_of(case)
    break_link(newest.with_name("checkpoint-1"))
    for name in ("best", "last", "wandb"):
        newest.with_name(name).symlink_to("checkpoint-0")
    (newest / "data").symlink_to("nowhere")
    assert shardmend.latest(newest.parent) == str(newest)
    assert shardmend.merge(newest.parent, tmp_path / "out").source == str(newest)


@pytest.mark.parametrize("link", ["run", "run/checkpoints", "run/checkpoint-5", "run/checkpoints/step_5"])
def test_a_run_behind_a_broken_link_does_not_start_from_scratch(link, cli, tmp_path):
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "disk" / link)
    assert cli("latest", tmp_path / "run", "--allow-none").code == 2


def test_a_new_run_may_hold_broken_links(cli, tmp_path):
    (tmp_path / "latest.log").symlink_to("nowhere")
    (tmp_path / "data").symlink_to("nowhere")
    assert cli("latest", tmp_path, "--allow-none").code == 0


@pytest.mark.parametrize(("name", "merge_code"), [("config.json", 1), ("optimizer_0", 0)])
def test_a_broken_link_in_a_checkpoint_is_damage(name, merge_code, copy_of, cli, tmp_path):
    checkpoint = copy_of("dcp")
    break_link(checkpoint / name)
    result = cli("check", checkpoint)
    assert result.code == 1
    assert f"{name}: The file is a broken link" in result.out
    assert cli("merge", checkpoint, tmp_path / "out").code == merge_code


@pytest.mark.parametrize("link", ["notes.txt", "tokenizer.model", "data", "global_step2/extra", "global_step2/data"])
def test_a_seal_and_a_copy_do_not_follow_a_link_that_leads_out(link, copy_of, cli, tmp_path):
    checkpoint, private = copy_of("zero2"), tmp_path / "private"
    private.mkdir()
    (private / "key").write_text("secret")
    (checkpoint / link).symlink_to(private if link.endswith("data") else private / "key")
    (checkpoint / "loop").symlink_to(".")
    for arguments in (["repair", checkpoint, tmp_path / "a", "--as=original"], ["reshard", checkpoint, tmp_path / "b"]):
        assert f"were left out: {link}." in cli(*arguments).out
        assert not (arguments[2] / link).exists()
        assert not (arguments[2] / "loop").exists()
    assert f"were left out: {link}." in cli("seal", checkpoint, "--parity=1").out
    (private / "key").write_text("another secret")
    assert shardmend.check(checkpoint).status == "healthy"


def link_into_a_cache(checkpoint, repository):
    (repository / "blobs").mkdir(parents=True)
    (repository / "snapshots/abc").mkdir(parents=True)
    for number, file in enumerate(checkpoint.iterdir()):
        shutil.copy(file, repository / f"blobs/{number}")
        (repository / "snapshots/abc" / file.name).symlink_to(f"../../blobs/{number}")
    return repository / "snapshots/abc"


def link_each_file(checkpoint, mirror):
    return shutil.copytree(checkpoint, mirror, copy_function=os.symlink)


def link_each_entry(checkpoint, mirror):
    mirror.mkdir()
    for path in checkpoint.iterdir():
        (mirror / path.name).symlink_to(path)
    return mirror


@pytest.mark.parametrize(
    ("case", "link"),
    [("hf", link_into_a_cache), *itertools.product(["zero2", "dcp", "hf"], [link_each_file, link_each_entry])],
)
def test_a_checkpoint_that_is_made_of_links_is_sealed_and_copied_whole(case, link, copy_of, tmp_path):
    checkpoint = copy_of(case)
    linked = link(checkpoint, tmp_path / "linked")
    shardmend.repair(linked, tmp_path / "out", as_="original")
    assert contents(tmp_path / "out") == contents(checkpoint)
    shardmend.seal(linked)
    sealed = json.loads((linked / "shardmend-seal/seal-0.json").read_text())["files"]
    assert {*sealed, "latest"} == {"latest", *(str(name) for name, digest in contents(checkpoint).items() if digest)}


@pytest.fixture
def deleted_directory(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()


@pytest.mark.parametrize("command", [*COMMANDS, "inspect", "report"])
def test_absolute_paths_need_no_working_directory(command, copy_of, cli, tmp_path, deleted_directory):
    (tmp_path / "out").mkdir()
    result = cli(*arguments_for(command, copy_of("zero2").parent, tmp_path / "out"))
    assert result.code == 0, result.err


@pytest.mark.parametrize("command", [*COMMANDS, "inspect", "report", "logs", "lint"])
def test_a_relative_path_in_a_deleted_directory_is_explained(command, cli, deleted_directory):
    result = cli(*arguments_for(command, ".", "out"))
    assert result.code == 2
    assert "working directory has been deleted" in result.err


@pytest.mark.parametrize("folder", ["~", "./~"])
def test_a_folder_named_tilde_is_not_the_home_folder(folder, live, cli, here, monkeypatch):
    monkeypatch.setenv("HOME", str(here / "home"))
    shutil.copytree(live / "hf/run", here / "home/run")
    shutil.copytree(live / "zero2/run", here / "~/run")
    assert cli("merge", f"{folder}/run", f"{folder}/out").code == 0
    assert_same(written(here / "~/out"), truth_of(live / "zero2"))
    assert cli("latest", f"{folder}/run").out == "./~/run/checkpoint-2\n"
    assert os.listdir(here / "home") == ["run"]


def test_a_tilde_is_otherwise_the_home_folder(live, here, monkeypatch):
    monkeypatch.setenv("HOME", str(here / "home"))
    assert shardmend.merge(live / "hf/run", "~/out").path == str(here / "home/out")
    assert shardmend.merge(live / "hf/run", "./~/out").path == "./~/out"


def test_a_copy_leaves_out_a_seal_that_covers_what_is_not_copied(copy_of, tmp_path):
    checkpoint = copy_of("hf")
    (checkpoint / "notes.txt").write_text("mine")
    shardmend.seal(checkpoint)
    (checkpoint / "notes.txt").symlink_to((checkpoint / "notes.txt").rename(tmp_path / "notes.txt"))
    shardmend.repair(checkpoint, tmp_path / "out", as_="original")
    assert shardmend.check(tmp_path / "out").status == "healthy"


def test_a_run_below_a_file_does_not_start_from_scratch(cli, tmp_path):
    (tmp_path / "file").touch()
    assert cli("latest", tmp_path / "file/run", "--allow-none").code == 2


@pytest.mark.parametrize(("command", "code"), [("merge", 0), ("check", 128 + signal.SIGPIPE)])
def test_a_closed_pipe_does_not_fail_a_command_that_wrote_its_output(command, code, live, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = arguments_for(command, live / "hf/run", tmp_path / "out")
    process = subprocess.run([sys.executable, "-m", "shardmend", *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert process.returncode == code
    assert process.stderr == b""
