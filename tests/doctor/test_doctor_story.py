"""How `doctor` joins its evidence, and what it makes of the folders that people really have."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from dead_runs import (
    CAPTURED,
    DIVERGING,
    FALCON,
    LLAMA_7B,
    OUT_OF_MEMORY,
    ZERO3,
    captured,
    cut_short,
    errors,
    example,
    export_of_falcon,
    follow,
    ids,
    printed,
    prose,
    shard_of,
    steps,
    uninitialised,
    write,
)

from support.faults import patch

pytestmark = pytest.mark.usefixtures("here")
HEALTHY = steps([3.1, 2.7, 2.5, 2.4, 2.3, 2.2, 2.2, 2.1])
NO_DIRECTORY = "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory"


def test_a_full_disk_and_the_checkpoint_it_cut_short_are_one_fault(cli):
    cut_short(shard_of(example() / "checkpoint-8"))
    write("run/train.log", HEALTHY + captured("disk-full"))
    answer, screen = cli("doctor", "run", "--json"), cli("doctor", "run")
    (cause,) = errors(answer)
    assert (answer.code, cause["id"], answer.json["resume_from"]) == (1, "disk-full", "run/checkpoint-4")
    assert "while checkpoint-8 was being saved" in cause["message"]
    assert len(screen.out.splitlines()) <= 24
    for line in printed(screen):
        follow(cli, line)


def as_state(losses):
    history = [{"step": step, "epoch": step / 8, "loss": loss} for step, loss in enumerate(losses, 1)]
    return {"global_step": 8, "log_history": history}


@pytest.mark.parametrize("told_by", ["log", "state", "log behind a crash", "log without steps"])
def test_an_intact_checkpoint_from_after_a_divergence_is_not_chosen(told_by, cli):
    example()
    if told_by in ("state", "log without steps"):
        write("run/trainer_state.json", as_state(DIVERGING[: 8 if told_by == "state" else 4]))
    if told_by == "log without steps":
        write(
            "run/train.log", "".join(f"{{'loss': {loss}, 'epoch': {n / 8}}}\n" for n, loss in enumerate(DIVERGING, 1))
        )
    elif told_by != "state":
        write("run/train.log", steps(DIVERGING) + captured("disk-full") * ("crash" in told_by))
    answer = cli("doctor", "run", "--json")
    assert (answer.json["first_bad_step"], answer.json["resume_from"]) == (6, "run/checkpoint-4")
    assert ids(answer, "error").count("loss-divergence") == 1
    assert ids(answer, "warning") == ["run-saved-after-fault"]
    assert [one["data_read"] for one in answer.json["checkpoints"]] == [False, True]
    assert not any("checkpoint-8" in line or " latest " in line for line in answer.json["commands"])


def test_no_checkpoint_is_called_safe_where_the_bad_step_is_unknown(cli):
    example()
    write("run/train.log", "".join(f"{{'loss': {loss}, 'epoch': {n / 8}}}\n" for n, loss in enumerate(DIVERGING, 1)))
    answer = cli("doctor", "run", "--json")
    assert (answer.code, answer.json["safe"], answer.json["resume"]) == (1, None, None)


def test_the_settings_that_fit_are_for_this_model_and_config(cli):
    write("run/train.log", OUT_OF_MEMORY)
    write("run/ds.json", ZERO3)
    assert "config.json was not found" in prose(cli("doctor", "run"))
    write("base/config.json", LLAMA_7B)
    screen = cli("doctor", "run", "base/config.json")
    assert "zero3 with 16 x 2,048 tokens on 8 GPUs" in prose(screen)
    assert "assumed" not in screen.out.partition("fix:")[0]
    follow(cli, printed(screen)[0])
    planned = json.loads(Path("planned-zero3.json").read_text())
    assert planned["train_micro_batch_size_per_gpu"] < 16
    assert planned["train_micro_batch_size_per_gpu"] * planned["gradient_accumulation_steps"] == 16


def test_a_failed_load_and_the_damage_that_made_it_fail_are_one_fault(cli):
    shard = shard_of(example() / "checkpoint-8")
    cut_short(shard)
    write("resume.log", f"Resuming from run/checkpoint-8\n{NO_DIRECTORY}\n")
    for paths in (["run", "resume.log"], ["resume.log"]):
        answer = cli("doctor", *paths, "--json")
        assert [(found["id"], found["file"]) for found in errors(answer)] == [("ckpt-truncated", str(shard))]
        assert answer.json["resume_from"] == "run/checkpoint-4"


def test_a_failed_load_of_a_checkpoint_that_is_whole_says_so(cli):
    example()
    write("run/resume.log", f"{NO_DIRECTORY}\n")
    assert "run/checkpoint-8 is whole here" in prose(cli("doctor", "run"))


def test_a_file_that_is_named_for_another_number_of_ranks_is_not_missing(cli):
    example()
    error = "FileNotFoundError: [Errno 2] No such file or directory: 'run/model_world_size_2_rank_0.pt'"
    write("run/resume.log", f"{error}\n")
    assert ids(cli("doctor", "run", "--json"), "error") == ["ckpt-world-size-changed"]


def test_quick_reads_no_data_and_says_so(cli):
    shard = shard_of(example() / "checkpoint-8")
    patch(shard, shard.stat().st_size // 2, b"\xff" * 64)
    quick = cli("doctor", "run", "--quick")
    assert (quick.code, cli("doctor", "run").code) == (0, 1)
    assert "its data was not read" in prose(quick)


def test_a_final_model_of_a_later_step_and_a_base_model_are_no_faults(cli):
    shutil.copytree(FALCON / "ckpt", "run")
    export_of_falcon(Path("run/final"), lambda tensor: tensor * 1.01)
    export_of_falcon(Path("run/base_model"), uninitialised)
    answer = cli("doctor", "run")
    assert answer.code == 0
    assert "run/final: It is not the model of run/checkpoint-3" in prose(answer)


def test_the_release_is_the_one_that_the_checkpoint_records(cli):
    shutil.copytree(FALCON / "ckpt", "run")
    write("run/ds.json", ZERO3 | {"zero_optimisation": {}})
    answer = cli("doctor", "run", "--json")
    assert answer.json["versions"]["deepspeed"] == "0.16.0"
    assert not any("is assumed" in found["message"] for found in answer.json["findings"])


@pytest.mark.parametrize(
    ("old", "new", "age_seconds"),
    [
        ("first.log", "second.log", 600),
        ("slurm-99998.out", "slurm-100001.out", 0),
        ("logs/attempt9.log", "logs/attempt10.log", 0),
        ("train_2025-01-02_10-00.log", "train_2025-01-03_09-00.log", 0),
        ("old/train.log", "train.log", 0),
        ("2025-01-02/10-00-00/train.log", "2025-01-02/11-30-00/train.log", 0),
    ],
)
def test_the_logs_of_earlier_attempts_are_not_blamed(old, new, age_seconds, cli):
    write(f"run/{new}", HEALTHY)
    write(f"run/{old}", OUT_OF_MEMORY, age_seconds=age_seconds)
    answer = cli("doctor", "run")
    assert answer.code == 0
    assert os.path.basename(old) in answer.out
    assert cli("doctor", "run", f"run/{old}", "--json").json["cause"] == "oom-activations"


@pytest.mark.parametrize(
    ("first", "other"), [("rank1.log", "rank0.log"), ("job.err", "job.out"), ("1/stderr", "0/stdout")]
)
def test_the_logs_of_one_attempt_are_read_together_whenever_they_ended(first, other, cli):
    write(f"run/{first}", OUT_OF_MEMORY, age_seconds=1800)
    write(f"run/{other}", HEALTHY)
    assert cli("doctor", "run", "--json").json["cause"] == "oom-activations"


@pytest.mark.parametrize(("logged", "code"), [(2, 0), (8, 1)])
def test_a_log_is_old_only_if_the_run_got_further_after_it(logged, code, cli):
    example()
    write("run/train.log", steps([3.0 - step / 9 for step in range(logged)]) + OUT_OF_MEMORY, age_seconds=900)
    answer = cli("doctor", "run", "--json")
    assert (answer.code, "run-old-log" in ids(answer, "warning")) == (code, not code)


def test_a_newer_log_of_something_else_does_not_hide_the_jobs(cli):
    write("run/train.log", OUT_OF_MEMORY, age_seconds=7200)
    write("run/monitor.log", "2025-01-07 12:00:00 INFO sampling every 5 s\n")
    assert cli("doctor", "run", "--json").json["cause"] == "oom-activations"


def test_a_node_that_ended_earlier_is_read_when_the_others_hold_only_echoes(cli):
    own, _, echo = OUT_OF_MEMORY.partition("[rank0]")
    write("run/kestrel.log", own, age_seconds=900)
    write("run/osprey.log", f"[rank0]{echo}")
    assert cli("doctor", "run", "--json").json["cause"] == "oom-activations"


def test_clutter_changes_nothing(cli):
    example("project/outputs")
    write("project/outputs/train.log", HEALTHY)
    write("project/data/train.txt", OUT_OF_MEMORY)
    write("project/corpus.jsonl", json.dumps({"text": OUT_OF_MEMORY}))
    write("project/README.md", OUT_OF_MEMORY)
    write("project/wandb/run-20250101_1-a/logs/debug.log", OUT_OF_MEMORY)
    write("project/wandb/run-20250101_1-a/files/requirements.txt", "torch==2.4.1\n")
    write("project/features/0.pt", "not a checkpoint")
    write("project/eval/step_100/scores.csv", "1,2")
    write("project/train.bin", "tokens")
    os.truncate("project/train.bin", 1 << 36)
    for name in ("a", "b"):
        write(f"project/configs/{name}.json", ZERO3 | {"fp16": {"enabled": True}})
    Path("project/outputs/loop").symlink_to("..")
    Path("project/gone.log").symlink_to("nowhere")
    os.mkfifo("project/pipe.log")
    answer = cli("doctor", "project", "--json")
    assert (answer.code, answer.json["safe"]) == (0, "project/outputs/checkpoint-8")
    assert (answer.json["logs"], answer.json["versions"]["torch"]) == (["project/outputs/train.log"], "2.4.1")


@pytest.mark.parametrize("name", ["log.txt", "logs/0", "train.output", "train.log.txt", ".logs/a.log"])
def test_a_log_is_found_by_its_end(name, cli):
    example()
    write(f"run/{name}", "loading a shard\n" * 9000 + captured("disk-full"))
    assert cli("doctor", "run", "--json").json["cause"] == "disk-full"


def test_a_log_beside_the_run_is_pointed_at_and_not_taken(cli):
    example()
    write("slurm-7.out", OUT_OF_MEMORY)
    answer = cli("doctor", "run")
    assert (answer.code, "If slurm-7.out is this run's" in prose(answer)) == (0, True)


@pytest.mark.parametrize("folder", ["sft_alpaca_data", "_ckpt"])
def test_checkpoints_in_a_folder_that_is_named_like_clutter(folder, cli):
    example(f"run/{folder}")
    assert cli("doctor", "run", "--json").json["safe"] == f"run/{folder}/checkpoint-8"


def test_numbered_exports_are_no_second_run(cli):
    shutil.copytree(FALCON / "ckpt", "run/checkpoints")
    export_of_falcon(Path("run/hf_models/step_3"))
    answer = cli("doctor", "run")
    assert (answer.code, "1 export" in answer.out) == (0, True)


@pytest.mark.parametrize(
    ("cause", "verb"), [("disk-full", "latest"), ("host-oom-kill", "latest"), ("unknown", "report")]
)
def test_the_first_command_suits_the_fault(cause, verb, cli):
    example()
    write("run/train.log", HEALTHY + ("ValueError: no\n" if cause == "unknown" else captured(cause)))
    assert follow(cli, printed(cli("doctor", "run"))[0])[0] == verb


def test_the_card_that_the_error_names_bounds_the_number_of_gpus(cli):
    write("run/train.log", OUT_OF_MEMORY.partition("=8\n")[2].partition("[rank0]")[0].replace("[rank3]: ", ""))
    write("run/config.json", LLAMA_7B)
    assert "on 4 GPUs" in prose(cli("doctor", "run"))


def test_states_that_did_not_fit_are_not_blamed_on_a_length_that_was_made_up(cli):
    log = OUT_OF_MEMORY.replace(" --per_device_train_batch_size 16 --max_seq_length 2048", "")
    place = 'transformers/models/llama/modeling_llama.py", line 190, in forward'
    write(
        "run/train.log", log.replace(place, 'deepspeed/runtime/zero/stage3.py", line 9, in initialize_optimizer_states')
    )
    write("run/ds.json", ZERO3)
    write("run/config.json", LLAMA_7B)
    (cause,) = errors(cli("doctor", "run", "--json"))
    assert (cause["id"], "1 x 512 tokens" in cause["message"]) == ("oom-model-states", True)


def test_a_checkpoint_command_sends_a_log_here(cli):
    write("job.log", OUT_OF_MEMORY)
    follow(cli, cli("check", "job.log").err.rpartition(": ")[2], code=1)


def test_several_runs_are_not_mixed(cli):
    example("runs/a"), example("runs/b")
    answer = cli("doctor", "runs")
    assert answer.code == 2
    assert "holds 2 runs: runs/a, runs/b" in answer.err
    follow(cli, answer.err.rpartition(": ")[2])


def test_a_save_that_left_an_empty_folder(cli):
    (example() / "checkpoint-12").mkdir()
    answer = cli("doctor", "run", "--json")
    assert (ids(answer, "error"), answer.json["resume_from"]) == (["ckpt-unfinished"], "run/checkpoint-8")


@pytest.mark.parametrize("name", ["my run", "it's; $(touch hit)", "-rf", "new\nline\x1b[2J"])
def test_every_command_runs_in_a_shell(name, cli):
    cut_short(shard_of(example(name) / "checkpoint-8"))
    answer = cli("doctor", "--", name)
    assert "\x1b" not in answer.out
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = "\n".join(printed(answer)[:2])
    subprocess.run(["bash", "-ec", script], env=os.environ | {"PATH": path}, check=True, capture_output=True)
    assert sorted(os.listdir()) == sorted([name, "checkpoint-8-repaired"])


def test_from_inside_the_run_with_no_argument(cli, monkeypatch):
    monkeypatch.chdir(example())
    answer = cli("doctor")
    assert (answer.code, answer.out.split()[0]) == (0, "healthy:")
    follow(cli, printed(answer)[0])
    assert sorted(os.listdir()) == ["checkpoint-4", "checkpoint-8"]


@pytest.mark.parametrize("path", ["checkpoint-4", "checkpoint-4/global_step4", "checkpoint-4/latest"])
def test_a_lone_checkpoint_at_any_level(path, cli):
    example()
    answer = cli("doctor", f"run/{path}", "--json")
    assert (answer.code, [one["step"] for one in answer.json["checkpoints"]]) == (0, [4])


def test_a_lone_log_gives_the_cause_that_was_injected(cli):
    logs = sorted(CAPTURED.glob("*.log"))
    assert [cli("doctor", log, "--json").json["cause"] for log in logs] == [log.name.split(".")[0] for log in logs]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(encoding, cli):
    Path("console.txt").write_bytes(OUT_OF_MEMORY.replace("\n", "\r\n").encode(encoding))
    assert cli("doctor", "--json").json["cause"] == "oom-activations"


@pytest.mark.parametrize("path", ["absent", "empty", "notes.txt", "blank.json"])
def test_what_is_no_run_exits_2(path, cli):
    Path("empty").mkdir(), write("notes.txt", "Buy milk.\n"), write("blank.json", "")
    answer = cli("doctor", path)
    assert (answer.code, answer.out) == (2, "")
    assert path in answer.err


def test_a_run_whose_log_may_not_be_read_is_never_called_healthy(cli, monkeypatch):
    example()
    write("run/train.log", OUT_OF_MEMORY)
    monkeypatch.setattr(os, "access", lambda path, _: not path.endswith(".log"))  # root may read any file
    answer = cli("doctor", "run", "--json")
    assert (answer.code, answer.json["status"], answer.json["safe"]) == (2, "unchecked", "run/checkpoint-8")


def test_a_checkpoint_that_cannot_be_read_is_never_called_healthy(cli):
    write("run/checkpoint-9/latest_checkpointed_iteration.txt", "9")
    write("run/checkpoint-9/model.gguf", "GGUF")
    write("run/train.log", HEALTHY)
    answer = cli("doctor", "run", "--json")
    assert (answer.code, answer.json["status"]) == (2, "unchecked")
