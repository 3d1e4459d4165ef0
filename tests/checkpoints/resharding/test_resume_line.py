"""Every form of the `Resume:` line is run as printed, and has to continue the run that never stopped."""

import shlex
import shutil

import pytest
import torch

import shardmend

from support import faults
from support.oracle import assert_same, written

WITHOUT_FROZEN = {"frozen": True, "save": {"exclude_frozen_parameters": True}}
OWN_LOOPS = {
    "torch file": {"layout": "torch"},
    "with a scaler": {"layout": "torch", "options": {"scaled": True}},
    "DCP": {"layout": "dcp"},
    "training.save": {"layout": "own"},
    **{f"stage {stage}": {"layout": f"zero{stage}"} for stage in range(4)},
    "no latest": {"layout": "zero2", "save": {"save_latest": False}},
    "own tag": {"layout": "zero2", "save": {"tag": "it's best"}},
    "Lightning's tag": {"layout": "zero2", "save": {"tag": "checkpoint"}},
    "own tag, no latest": {"layout": "zero3", "save": {"tag": "best", "save_latest": False}},
    **{f"stage {stage} without frozen": {"layout": f"zero{stage}"} | WITHOUT_FROZEN for stage in range(4)},
    "universal 2": {"layout": "zero2", "save": {"then": "universal"}},
    "universal 3": {"layout": "zero3", "optimizer": "AdamW with one group", "save": {"then": "universal"}},
    "two groups": {"layout": "zero3", "save": {"then": "universal"}},
    **{
        f"stage {stage} wrapped": {"layout": f"zero{stage}", "wrapped": True, "frozen": stage > 1}
        for stage in (1, 2, 3)
    },
    **{
        f"stage {stage} {wrapper}": {"layout": f"zero{stage}", "wrapped": wrapper}
        for stage in (1, 3)
        for wrapper in ("twins", "old names", "adapter only")
    },
    "Accelerate": {"layout": "accelerate"},
    "Accelerate with FSDP": {"layout": "accelerate", "options": {"stage": "fsdp"}},
    "Accelerate with ZeRO": {"layout": "accelerate", "options": {"stage": 2}},
    "Accelerate without frozen": {"layout": "accelerate", "options": {"stage": 2}} | WITHOUT_FROZEN,
}
UNIVERSAL = {"config": {"checkpoint": {"load_universal": True}}}


@pytest.fixture(scope="module")
def saved(train, tmp_path_factory):
    """The folder with a run of each kind in it, and the runs' weights."""
    folder = tmp_path_factory.mktemp("runs")
    jobs = {
        name: job | {"save": job.get("save", {}) | {"path": folder / name / "checkpoint-3"}}
        for name, job in OWN_LOOPS.items()
    }
    runs = train(2, "small_runs.many", runs=jobs)
    assert {name: run["error"] for name, run in runs.items() if "error" in run} == {}
    for converted in folder.glob("*/checkpoint-3-universal"):
        shutil.rmtree(converted.with_name("checkpoint-3"))
        converted.rename(converted.with_name("checkpoint-3"))
    return folder, runs


def job_of(name):
    job = {key: value for key, value in OWN_LOOPS[name].items() if key != "save"}
    return job | {"options": UNIVERSAL} if name.startswith("universal") else job


def doctors_lines(cli, run):
    """Return doctor's lines for a run's folder, its checkpoint, each folder in that, and a file of the weights."""
    checkpoint = min(run.glob("checkpoint-*"))
    folders = [path for path in checkpoint.iterdir() if path.is_dir() and "seal" not in path.name]
    patterns = ("*model_states.pt", "*.distcp", "state.pt", "*.safetensors")
    files = [path for pattern in patterns for path in sorted(checkpoint.rglob(pattern))]
    lines = {path: cli("doctor", path, "--json").json["resume"] for path in [run, checkpoint, *folders, *files[:1]]}
    assert [path for path, line in lines.items() if line is None] == []
    return set(lines.values())


def assert_all_continue(train, ranks, resumes, runs):
    """`resumes` has the run's name and the job for each line."""
    answers = train(ranks, "small_runs.many", runs={line: job | {"line": line} for line, (_, job) in resumes.items()})
    assert {line: answer["error"] for line, answer in answers.items() if "error" in answer} == {}
    assert [line for line, answer in answers.items() if answer["start"] != 3] == []
    for line, (name, _) in resumes.items():
        torch.testing.assert_close(answers[line]["end"], runs[name]["end"], msg=line)


def test_doctors_line_resumes_each_layout_from_each_level_of_its_path(saved, train, cli):
    folder, runs = saved
    names = [name for name in runs if name != "two groups"]
    resumes = {line: (name, job_of(name)) for name in names for line in doctors_lines(cli, folder / name)}
    for line, (name, _) in resumes.items():
        assert ('"load_universal": true' in line) == name.startswith("universal")
    assert_all_continue(train, 2, resumes, runs)


def test_a_universal_checkpoint_that_stage_3_would_load_wrongly_is_resharded_first(saved, train, cli, here):
    folder, runs = saved
    answer = cli("doctor", folder / "two groups", "--json").json
    assert cli(*shlex.split(answer["commands"][0])[1:]).code == 0
    line = f"import os; os.chdir({str(here)!r}); {answer['resume']}"
    assert_all_continue(train, 2, {line: ("two groups", job_of("two groups"))}, runs)


def test_doctors_line_names_the_tag_that_latest_does_not(saved, train, cli, tmp_path):
    folder, runs = saved
    edits = {"other": b"global_step9", "marked": "global_step3".encode("utf-8-sig"), "crlf": b"global_step3\r\n"}
    resumes = {}
    for name, latest in edits.items():
        copy = shutil.copytree(folder / "stage 2/checkpoint-3", tmp_path / name)
        (copy / "latest").write_bytes(latest)
        if name == "other":
            shutil.copytree(copy / "global_step3", copy / "global_step9")
        resumes[cli("doctor", copy / "global_step3", "--json").json["resume"]] = "stage 2", job_of("stage 2")
    copy = shutil.copytree(folder / "universal 2/checkpoint-3", tmp_path / "universal")
    (copy / "latest_universal").unlink()
    resumes[cli("doctor", copy / "global_step3_universal", "--json").json["resume"]] = (
        "universal 2",
        job_of("universal 2"),
    )
    assert_all_continue(train, 2, resumes, runs)


def test_doctors_line_works_from_inside_the_tag(saved, train, cli, monkeypatch):
    folder, runs = saved
    inside = folder / "no latest/checkpoint-3/global_step3"
    monkeypatch.chdir(inside)
    line = f"import os; os.chdir({str(inside)!r}); " + cli("doctor", ".", "--json").json["resume"]
    assert_all_continue(train, 2, {line: ("no latest", job_of("no latest"))}, runs)


RESHARDED = {
    "torch file": ["torch", "dcp", "zero2"],
    "with a scaler": ["torch", "dcp"],
    "training.save": ["torch", "dcp"],
    "no latest": ["zero3", "torch", "dcp"],
    "Lightning's tag": ["zero2"],
    "universal 2": ["zero2"],
    "stage 1 without frozen": ["zero1", "zero3"],
    "stage 2 without frozen": ["zero1", "zero2", "zero3", "torch", "dcp"],
    "stage 3 wrapped": ["zero2", "zero3"],
    "stage 1 twins": ["zero2", "zero3"],
    "stage 3 twins": ["zero3", "torch"],
    "stage 3 old names": ["zero2"],
    "Accelerate": ["torch", "dcp", "zero2"],
    "Accelerate with ZeRO": ["torch", "zero2"],
    "Accelerate without frozen": ["zero2"],
}


def test_reshards_line_resumes_each_target_and_so_does_doctors(saved, train, cli, tmp_path):
    folder, runs = saved
    resumes = {}
    for name, targets in RESHARDED.items():
        for target in targets:
            output, job = tmp_path / f"{name} as {target}", job_of(name) | {"layout": target, "options": {}}
            if name.startswith("Accelerate"):
                job |= {"layout": "accelerate", "options": {"stage": {"zero2": 2, "dcp": "fsdp"}.get(target)}}
            if name == "with a scaler":
                job = job_of(name)
            answer = cli("reshard", folder / name, output, "--to", target, "--ranks", 1, "--no-sync")
            assert answer.code == 0, answer.err
            resumes[answer.out.rpartition("Resume: ")[2].strip()] = name, job
            resumes[cli("doctor", output, "--json").json["resume"]] = name, job
    assert_all_continue(train, 1, resumes, runs)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_weight_that_a_wrapper_renames_in_the_state_dict_is_one_weight(stage, saved, tmp_path):
    folder, runs = saved
    assert shardmend.check(folder / f"stage {stage} wrapped").status == "healthy"
    shardmend.merge(folder / f"stage {stage} wrapped", tmp_path / "out", as_="state-dict")
    live = runs[f"stage {stage} wrapped"]["saved"]
    assert_same(written(tmp_path / "out"), {name.removeprefix("pretrained_model."): t for name, t in live.items()})


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("prefix", ["outer.pretrained_model.", "policy.", "pretrained_model.inner."])
def test_a_prefix_may_also_be_added_or_replaced_in_the_state_dict(stage, prefix, saved, tmp_path):
    def rename(state):
        state["module"] = {key if "v_head" in key else prefix + key: t for key, t in state["module"].items()}

    folder, runs = saved
    for path in shutil.copytree(folder / f"stage {stage} wrapped", tmp_path / "run").rglob("*model_states.pt"):
        faults.resave(path, rename)
    shardmend.merge(tmp_path / "run", tmp_path / "out", as_="state-dict")
    live = runs[f"stage {stage} wrapped"]["saved"]
    assert_same(written(tmp_path / "out"), {name.replace("pretrained_model.", prefix): t for name, t in live.items()})


def test_a_key_whose_last_part_is_renamed_is_matched_within_its_module(saved, tmp_path):
    folder, runs = saved
    shardmend.merge(folder / "stage 3 old names", tmp_path / "out", as_="state-dict")
    live = runs["stage 3 old names"]["saved"]
    assert_same(written(tmp_path / "out"), {name.replace(".bias", ".beta"): t for name, t in live.items()})


@pytest.mark.parametrize("stage", [1, 3])
def test_a_key_that_lacks_an_inner_part_of_the_name_is_one_weight(stage, saved, tmp_path):
    folder, runs = saved
    shardmend.merge(folder / f"stage {stage} adapter only", tmp_path / "out", as_="state-dict")
    adapter = {name: tensor for name, tensor in written(tmp_path / "out").items() if "lora_" in name}
    live = runs[f"stage {stage} adapter only"]["saved"]
    assert_same(adapter, {name.replace(".default", ""): t for name, t in live.items() if "lora_" in name})


def test_ambiguous_keys_are_neither_lost_nor_guessed(saved, tmp_path):
    folder, runs = saved
    shardmend.merge(folder / "stage 3 twins", tmp_path / "out", as_="state-dict")
    assert_same(written(tmp_path / "out"), runs["stage 3 twins"]["saved"])
    with pytest.raises(shardmend.ShardmendError, match="which key is whose"):
        shardmend.reshard(folder / "stage 3 twins", tmp_path / "stage 2", to="zero2")


def test_a_placeholder_that_is_not_an_alias_of_a_trained_weight_is_lost(saved, tmp_path):
    def add(state):
        state["module"]["other.down.weight"] = torch.empty(0)

    for path in shutil.copytree(saved[0] / "stage 3 wrapped", tmp_path / "run").rglob("*model_states.pt"):
        faults.resave(path, add)
    assert list(shardmend.check(tmp_path / "run").lost) == ["other.down.weight"]


@pytest.mark.parametrize("backend", ["ddp", "fsdp", 3])
def test_doctors_line_resumes_the_trainer_from_each_level_of_its_path(backend, train, cli, tmp_path):
    job = {"backend": backend, "micro_batch": 6, "accumulation": 1}
    run = train(2, "trainer", out=tmp_path / "run", **job)
    for later in ("checkpoint-4", "checkpoint-5"):
        shutil.rmtree(tmp_path / "run" / later)
    (line,) = doctors_lines(cli, tmp_path / "run")
    resumed = train(2, "trainer", out=tmp_path / "more", line=line, **job)
    assert resumed["first step"] == 2
    assert resumed["losses"] == {step: run["losses"][step] for step in (2, 3, 4)}


def test_reshards_line_resumes_a_trainer_under_fsdp_whose_adapter_also_trains_the_head(train, tmp_path):
    job = {"backend": "fsdp", "model": "lora", "micro_batch": 6, "accumulation": 1}
    run = train(2, "trainer", out=tmp_path / "run", **job)
    line = str(shardmend.reshard(tmp_path / "run/checkpoint-2", tmp_path / "checkpoint-2").resume)
    resumed = train(2, "trainer", out=tmp_path / "more", line=line, **job)
    assert resumed["losses"] == {step: run["losses"][step] for step in (2, 3, 4)}


def test_the_lines_resume_lightning(train, cli, tmp_path):
    lines = {}
    for strategy in ("auto", "deepspeed"):
        path = tmp_path / strategy / "step=3.ckpt"
        end = train(1, "lightning_run.fit", strategy=strategy, save=path)
        for level in (path.parent, path, *path.glob("checkpoint")):
            lines[cli("doctor", level, "--json").json["resume"]] = strategy
        lines[str(shardmend.reshard(path, tmp_path / f"{strategy} out", to="zero2", ranks=1).resume)] = "deepspeed"
    for line, strategy in lines.items():
        resumed = train(1, "lightning_run.fit", strategy=strategy, line=line)
        assert resumed["start"] == 3, line
        torch.testing.assert_close(resumed["end"], end["end"], msg=line)


@pytest.mark.parametrize("model", ["experts", "neox"])
def test_doctors_line_restores_the_weights_that_transformers_saves_under_other_names(model, train, cli, tmp_path):
    job = {"model": model, "backend": "ddp", "micro_batch": 12, "accumulation": 1}
    run = train(1, "trainer", out=tmp_path / "run", **job)
    line = cli("doctor", tmp_path / "run/checkpoint-2", "--json").json["resume"]
    resumed = train(1, "trainer", out=tmp_path / "more", line=line, **job)
    assert_same(resumed["weights"], run["weights"])
    assert resumed["losses"] == {step: run["losses"][step] for step in (2, 3, 4)}
