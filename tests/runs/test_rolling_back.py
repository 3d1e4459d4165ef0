"""After a rollback the frameworks resume from the right checkpoint, and a kill at any point loses nothing."""

import itertools
import os
import shlex
import shutil

import pytest
import torch

import shardmend
from shardmend.runs.checker import RunChecker

from support import faults
from support.trainer_runs import EXAMPLE, steps_in, train_in


def contents(run):
    """Return each file's bytes and each link's target, by its path in the run."""
    files = (path for path in run.rglob("*") if path.is_symlink() or path.is_file())
    return {path.relative_to(run): path.readlink() if path.is_symlink() else path.read_bytes() for path in files}


@pytest.fixture(autouse=True)
def skip_flushes(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def tags(tmp_path):
    """Return a folder of DeepSpeed tags whose last two are damaged, with each kind of pointer to the last."""
    run = tmp_path / "tags"
    for step, source in {4: 4, 8: 8, 12: 8}.items():
        shutil.copytree(EXAMPLE / f"checkpoint-{source}/global_step{source}", run / f"global_step{step}")
    for step in (8, 12):
        next(run.glob(f"global_step{step}/*optim_states.pt")).unlink()
    (run / "latest").write_text("global_step12")
    (run / "latest_checkpointed_iteration.txt").write_text("12")
    (run / "last").symlink_to("global_step12")
    return run


def test_the_trainer_resumes_and_rotates_correctly_afterwards(diverged):
    shardmend.rollback(diverged)
    trainer = train_in(diverged, resume=True, stop=30, save_total_limit=2)
    assert trainer.state.global_step == 30
    assert steps_in(diverged) == [20, 30]
    assert steps_in(diverged / "_rolled_back/1") == [30, 40, 50]
    assert not shardmend.ls(diverged).has_fault


def test_the_printed_undo_restores_every_file(diverged, cli):
    before = contents(diverged)
    undo = cli("rollback", diverged).out.splitlines()[-1].removeprefix("Undo: shardmend ")
    assert steps_in(diverged) == [10, 20]
    assert cli(*shlex.split(undo)).code == 0
    assert contents(diverged) == before
    assert not (diverged / "_rolled_back").exists()


def test_a_dry_run_changes_nothing_and_predicts_the_result(tags):
    before = contents(tags)
    planned = shardmend.rollback(tags, dry_run=True)
    assert contents(tags) == before
    assert shardmend.rollback(tags) == planned


def test_every_pointer_names_the_good_checkpoint(tags):
    shardmend.rollback(tags)
    assert (tags / "latest").read_text() == "global_step4"
    assert (tags / "latest_checkpointed_iteration.txt").read_text() == "4"
    assert os.readlink(tags / "last") == "global_step4"


def test_an_undo_never_replaces_a_newer_checkpoint(diverged, cli):
    shardmend.rollback(diverged)
    shutil.copytree(diverged / "checkpoint-20", diverged / "checkpoint-40")
    before = contents(diverged)
    assert cli("rollback", diverged, "--undo").code == 1
    assert contents(diverged) == before


def test_going_back_to_an_abandoned_branch_moves_the_other_one(branched):
    shardmend.rollback(branched, to="checkpoint-40")
    assert steps_in(branched) == [10, 20, 40]


def test_a_diverged_final_model_is_moved_with_the_evidence_against_it(diverged):
    for name in ("model.safetensors", "config.json", "trainer_state.json"):
        shutil.copy(diverged / "checkpoint-50" / name, diverged)
    before = contents(diverged)
    shardmend.rollback(diverged)
    assert shardmend.check(diverged).path == str(diverged / "checkpoint-20")
    assert not (diverged / "trainer_state.json").exists()
    shardmend.rollback(diverged, undo=True)
    assert contents(diverged) == before


def test_an_exported_model_stays_where_it_is(diverged):
    shardmend.merge(diverged, diverged.parent / "model")
    shutil.move(diverged.parent / "model", diverged / "final")
    assert list(shardmend.rollback(diverged).moved) == [str(diverged / f"checkpoint-{step}") for step in (30, 40, 50)]


def test_a_damaged_target_is_refused(diverged, cli):
    faults.truncate(diverged / "checkpoint-10/optimizer.pt")
    assert cli("rollback", diverged, "--to", diverged / "checkpoint-10").code == 1
    assert steps_in(diverged) == [10, 20, 30, 40, 50]


def test_a_single_file_moves_with_its_seal(tmp_path):
    for step in (1, 2):
        torch.save({"layer.weight": torch.ones(2, 2)}, tmp_path / f"step_{step}.pt")
    shardmend.seal(tmp_path / "step_2.pt")
    shardmend.rollback(tmp_path, to="1")
    assert sorted(os.listdir(tmp_path)) == ["_rolled_back", "step_1.pt"]


class Killed(BaseException):
    """Stands for SIGKILL: no handler of the code under test catches it."""


def is_killed_at_call(number, function, monkeypatch):
    """Call a function, and stop it before its Nth change to the disk. Return False if it makes fewer."""
    calls = itertools.count(1)

    def counted(real):
        def call(*arguments, **options):
            if next(calls) == number:
                raise Killed
            return real(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("mkdir", "rename", "symlink", "unlink", "rmdir"):
            patch.setattr(os, name, counted(getattr(os, name)))
        try:
            function()
        except Killed:
            return True
    return False


@pytest.mark.parametrize(("name", "is_finished_afterwards"), [("diverged", True), ("tags", True), ("tags", False)])
def test_a_killed_rollback_can_be_finished_or_undone(name, is_finished_afterwards, request, monkeypatch):
    run = request.getfixturevalue(name)
    before, good = contents(run), shardmend.latest(run)
    shardmend.rollback(run)
    after = contents(run)
    shardmend.rollback(run, undo=True)
    for number in itertools.count(1):
        if not is_killed_at_call(number, lambda: shardmend.rollback(run, quick=True), monkeypatch):
            break
        assert shardmend.latest(run, quick=True) == good
        if is_finished_afterwards:
            shardmend.rollback(run, quick=True)
            assert contents(run) == after
        if any(run.glob("_rolled_back/*")):
            shardmend.rollback(run, undo=True)
        assert contents(run) == before
    assert number > 5


def test_a_killed_undo_can_be_finished(tags, monkeypatch):
    before = contents(tags)
    for number in itertools.count(1):
        shardmend.rollback(tags, quick=True)
        if not is_killed_at_call(number, lambda: shardmend.rollback(tags, undo=True), monkeypatch):
            break
        if any(tags.glob("_rolled_back/*")):
            shardmend.rollback(tags, undo=True)
        assert contents(tags) == before
    assert number > 5


def test_a_run_that_saves_during_the_check_is_left_alone(diverged, cli, monkeypatch):
    verdict = RunChecker.verdict

    def save_and_check(*arguments, **options):
        (diverged / "checkpoint-60").mkdir(exist_ok=True)
        return verdict(*arguments, **options)

    monkeypatch.setattr(RunChecker, "verdict", save_and_check)
    assert cli("rollback", diverged).code == 2
    assert steps_in(diverged) == [10, 20, 30, 40, 50, 60]
