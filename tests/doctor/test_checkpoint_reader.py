"""`doctor` and `report` read each checkpoint's metadata once, and go on if a checkpoint is deleted meanwhile."""

import os
import shutil
from pathlib import Path

import pytest
from failed_runs import (
    FALCON,
    HEALTHY_LOSSES,
    copy_example,
    finding_ids,
    loss_log,
    optimizer_shard,
    screen_text,
    write,
    write_export,
)

from shardmend.doctor import facts

pytestmark = pytest.mark.usefixtures("here")
COMMANDS = [["doctor"], ["doctor", "--quick"], ["report"], ["report", "-o", "report.html"]]


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_healthy_run_needs_one_load_of_each_checkpoint_that_is_read(command, cli, loads):
    copy_example()
    cli(*command, "run")
    assert loads == ({"checkpoint-8": 1} if "--quick" in command else {"checkpoint-8": 1, "checkpoint-4": 1})


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_damaged_checkpoint_and_its_fallback_are_each_loaded_once(command, cli, loads):
    optimizer_shard(copy_example() / "checkpoint-8").unlink()
    cli(*command, "run")
    assert loads == {"checkpoint-8": 1, "checkpoint-4": 1}


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_an_export_and_its_checkpoint_are_each_loaded_once(command, cli, loads):
    shutil.copytree(FALCON / "ckpt", "run")
    write_export(Path("run/export"))
    cli(*command, "run")
    assert loads == {"checkpoint-3": 1, "export": 1}


def delete_before(monkeypatch, function_name, *folders):
    """Delete the folders just before `gather_facts` calls one of its stages."""
    function = getattr(facts, function_name)

    def delete_and_call(*arguments):
        for folder in folders:
            shutil.rmtree(folder)
        return function(*arguments)

    monkeypatch.setattr(facts, function_name, delete_and_call)


@pytest.mark.parametrize("stage", ["read_logs", "read_record", "select_checkpoint"])
def test_a_deleted_checkpoint_is_skipped_and_is_not_a_fault(stage, cli, monkeypatch):
    copy_example()
    delete_before(monkeypatch, stage, "run/checkpoint-8")
    result = cli("doctor", "run", "--json")
    assert result.code == 0
    assert result.json["safe"] == "run/checkpoint-4"
    assert finding_ids(result, "warning") == []


def test_a_run_whose_checkpoints_were_all_deleted_is_not_called_healthy(cli, monkeypatch):
    copy_example()
    delete_before(monkeypatch, "select_checkpoint", "run/checkpoint-4", "run/checkpoint-8")
    result = cli("doctor", "run")
    assert result.out.startswith("unsure:")
    assert "run/checkpoint-8: The checkpoint was deleted during the check." in screen_text(result)


@pytest.mark.parametrize("command", ["doctor", "report"])
@pytest.mark.parametrize("deleted", ["checkpoint-4", "checkpoint-8"])
def test_a_checkpoint_may_be_deleted_at_any_moment(command, deleted, cli, monkeypatch):
    real_stat, calls_left = os.stat, 0

    def stat(*arguments, **options):
        nonlocal calls_left
        calls_left -= 1
        if calls_left == 0:
            os.rename(f"run/{deleted}", "deleted")
        return real_stat(*arguments, **options)

    copy_example()
    write("run/train.log", loss_log(HEALTHY_LOSSES))
    cli(command, "run")  # so that imports are not counted
    monkeypatch.setattr(os, "stat", stat)
    cli(command, "run")
    total_calls = -calls_left
    for moment in range(1, total_calls, total_calls // 12):
        calls_left = moment
        result = cli(command, "run", "--json")
        assert result.code == 0, (moment, result.out)
        assert result.json["status"] == "healthy", moment
        os.rename("deleted", f"run/{deleted}")
