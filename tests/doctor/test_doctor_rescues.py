"""From a dead run's folder to a model that loads or a run that resumes, by what `doctor` prints and nothing else."""

import ast
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from dead_runs import (
    FALCON,
    GOT_LONG,
    errors,
    export_of_falcon,
    follow,
    ids,
    printed,
    prose,
    steps,
    uninitialised,
    write,
)

from support.oracle import DATA, assert_same, fingerprint, labels_of, load_strictly, truth_of, written

pytestmark = pytest.mark.usefixtures("here")


def assert_loads_as(folder, truth):
    load_strictly(transformers.AutoModelForCausalLM, folder)
    held = written(Path(folder))  # a tied weight is stored once
    assert_same(held, {name: truth[name] for name in held})


def resume_path(answer):
    return ast.literal_eval(re.search(r"(?m)^Resume: .*?('.*')\)$", answer.out)[1])


@pytest.mark.parametrize(
    ("export", "garbage", "log"),
    [
        ("run/export", uninitialised, GOT_LONG),
        ("run/checkpoint-3/output_dir", torch.zeros_like, GOT_LONG),
        ("run/fp32", torch.zeros_like, None),
        ("elsewhere/model", uninitialised, GOT_LONG),
        ("run/export", uninitialised, steps([math.nan] * 4)),
        ("run/model-merged", uninitialised, GOT_LONG),
        ("run/exports/step_3", uninitialised, GOT_LONG),
        ("run/init", uninitialised, GOT_LONG.replace("run/export", "run/init")),
        ("run/export", lambda tensor: tensor * (len(tensor) != max(map(len, truth_of(FALCON).values()))), None),
        ("run/export", lambda tensor: tensor.flatten().roll(1).view(tensor.shape) if tensor.ndim > 1 else tensor, None),
    ],
    ids=[
        "beside",
        "inside",
        "no log",
        "named",
        "NaN at once",
        "merged",
        "numbered",
        "a start",
        "partly blank",
        "shifted",
    ],
)
def test_a_garbage_export_of_a_sound_checkpoint(export, garbage, log, cli):
    run = shutil.copytree(FALCON / "ckpt", Path("run"))
    export_of_falcon(Path(export), garbage)
    if log:
        write("run/train.log", log)
    paths, before = ["run", *[export] * (not export.startswith("run"))], fingerprint(run)
    answer = cli("doctor", *paths)
    assert answer.code == 1
    assert [(found["id"], found["file"]) for found in errors(cli("doctor", *paths, "--json"))] == [
        ("run-bad-export", export)
    ]
    assert "0.16.0" in prose(answer)
    assert_loads_as(follow(cli, printed(answer)[0])[2], truth_of(FALCON))
    assert fingerprint(run) == before


def test_garbage_that_was_exported_over_the_checkpoints_own_model_is_one_fault(cli):
    shutil.copytree(FALCON / "ckpt", "run")
    shutil.copy(export_of_falcon(Path("out"), torch.zeros_like) / "model.safetensors", "run/checkpoint-3")
    write("run/train.log", GOT_LONG)
    answer = cli("doctor", "run", "--json")
    assert ids(answer, "error") == ["ckpt-copies-disagree"]
    assert_loads_as(follow(cli, answer.json["commands"][0])[2], truth_of(FALCON))


def test_an_export_that_differs_a_little_is_a_suspect_once_training_from_it_has_failed(cli):
    shutil.copytree(FALCON / "ckpt", "run")
    export_of_falcon(Path("run/export"), lambda tensor: tensor * 1.01)
    write("run/train.log", GOT_LONG)
    assert "run-bad-export" in ids(cli("doctor", "run", "--json"), "warning")


def test_an_export_that_agrees_is_cleared_and_the_next_test_is_named(cli):
    shutil.copytree(FALCON / "ckpt", "run")
    export_of_falcon(Path("run/export"))
    write("run/train.log", GOT_LONG)
    (cause,) = errors(cli("doctor", "run", "--json"))
    assert cause["id"] == "nonfinite-grad-norm"
    assert "run/export holds the weights of run/checkpoint-3" in cause["message"]
    assert "strict=True" in cause["fix"]


def test_a_flat_fsdp_save_with_a_sibling(cli):
    case = DATA / "fsdp-neox-flat-root-bin-sibling"
    shutil.copytree(case / "ckpt", "run")
    answer = cli("doctor", "run")
    assert (answer.code, answer.out.split()[1]) == (1, "ckpt-fsdp-flat,")
    assert_loads_as(follow(cli, printed(answer)[0])[2], truth_of(case))


def test_a_flat_final_save_is_mended_from_the_checkpoint_below_it(cli):
    case = DATA / "fsdp-neox-flat-root-bin-sibling"
    shutil.copytree(case / "ckpt", "run")
    shutil.move("run/checkpoint-3/model.safetensors", "run")
    shutil.copy("run/checkpoint-3/config.json", "run")
    answer = cli("doctor", "run")
    assert (answer.code, answer.out.split()[1]) == (1, "ckpt-fsdp-flat,")
    assert_loads_as(follow(cli, printed(answer)[0])[2], truth_of(case))


def test_a_flat_fsdp_save_without_a_sibling_states_the_loss(cli):
    case, lost = DATA / "fsdp-neox-flat-root-no-sibling", {"embed_out.weight", "gpt_neox.final_layer_norm.bias"}
    shutil.copytree(case / "ckpt", "run")
    answer = cli("doctor", "run")
    assert answer.code == 3
    assert f"lost: {', '.join(sorted(lost))}: no file of run/checkpoint-3 holds them whole" in prose(answer)
    partial = Path(follow(cli, printed(answer)[0], code=3)[2])
    assert_same(written(partial), {name: tensor for name, tensor in truth_of(case).items() if name not in lost})

    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("run/checkpoint-3"))
    base.save_pretrained("start")
    filled = Path(follow(cli, printed(cli("doctor", "run", "start"))[0])[2])
    assert {name for name, label in labels_of(filled).items() if label == "filled"} == lost
    load_strictly(transformers.AutoModelForCausalLM, filled)


def test_a_zero3_run_killed_during_a_save(train, here, cli):
    job = {"backend": 3, "micro_batch": 2, "accumulation": 1}
    undisturbed = train(2, "trainer", out=here / "undisturbed", **job)
    healthy = cli("doctor", "undisturbed")
    assert (healthy.code, healthy.out.split()[0]) == (0, "healthy:")

    (here / "run").mkdir()
    train(2, "killed_while_saving", dies=True, log=here / "run/train.log", step=4, out=here / "run", **job)
    answer = cli("doctor", "run")
    assert answer.code == 1
    (cause,) = errors(cli("doctor", "run", "--json"))
    assert "while checkpoint-4 was being saved" in cause["message"]
    assert cli(*follow(cli, printed(answer)[0])).out == f"{resume_path(answer)}\n" == "run/checkpoint-2\n"
    resumed = train(2, "trainer", log=here / "run/train.log", out=here / "run", load=here / resume_path(answer), **job)
    assert resumed["losses"] == {step: loss for step, loss in undisturbed["losses"].items() if step >= 2}
    assert cli("doctor", "run").code == 0


def test_a_resume_on_fewer_gpus(train, here, cli):
    first = train(3, "zero", stage=2, micro_batch=2, save=here / "run/checkpoint-2")
    train(2, "zero", dies=True, log=here / "run/resume.log", stage=2, micro_batch=2, load=here / "run/checkpoint-2")
    answer = cli("doctor", "run")
    assert ids(cli("doctor", "run", "--json"), "error") == ["ckpt-world-size-changed"]
    follow(cli, printed(answer)[0])
    micro_batch = int(re.search(r"a micro batch of (\d+) and gradient_accumulation_steps=3", prose(answer))[1])
    resumed = train(2, "zero", stage=2, micro_batch=micro_batch, load=here / resume_path(answer))
    assert_same(resumed["weights"] | resumed["moments"], first["weights"] | first["moments"])
    assert resumed["losses"] == pytest.approx({step: first["losses"][step] for step in (2, 3, 4)}, rel=1e-4)


def test_a_batch_that_does_not_divide(train, here, cli):
    config = {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
    write("run/ds.json", config)
    write("run/job.sh", "torchrun --nproc_per_node 2 train.py --deepspeed_config ds.json\n")
    (foreseen,) = errors(cli("doctor", "run", "--json"))
    train(2, "zero", dies=True, log=here / "run/train.log", stage=2, micro_batch=4)
    (cause,) = errors(cli("doctor", "run", "--json"))
    assert (cause["id"], cause["file"], cause["line"]) == ("batch-size-mismatch", "run/ds.json", 2)
    (micro_batch,) = {re.search(r"To keep 12, use a micro batch of (\d+)", one["fix"])[1] for one in (foreseen, cause)}
    assert train(2, "zero", stage=2, micro_batch=int(micro_batch), until=1)["losses"]


HALF_IDS = """\
[2024-05-09 14:27:15,015] [INFO] [logging.py:96:log_dist] [Rank 0] DeepSpeed info: version=0.14.4, git-hash=unknown
Traceback (most recent call last):
  File "/venv/site-packages/deepspeed/runtime/engine.py", line 1846, in forward
    loss = self.module(*inputs, **kwargs)
RuntimeError: {error}
"""
ACCELERATE = """\
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: 1
mixed_precision: fp16
"""


def test_token_ids_cast_to_half_under_accelerate(cli):
    with pytest.raises(RuntimeError, match="indices") as raised:
        torch.nn.Embedding(3, 2)(torch.ones(1).half())
    write("run/train.log", HALF_IDS.format(error=raised.value))
    write("run/accelerate.yaml", ACCELERATE)
    answer = cli("doctor", "run", "--json")
    (cause,) = errors(answer)
    assert (cause["id"], cause["file"], cause["line"]) == ("ids-cast-to-half", "run/accelerate.yaml", 7)
    assert all(advice in cause["fix"] for advice in ("input_ids=", '"auto_cast": false', "0.15.3"))
    assert ids(answer, "warning") == []
    assert "--deepspeed-version=0.14.4" in follow(cli, answer.json["commands"][0])


def test_halved_ids_date_a_run_that_recorded_no_release(cli):
    error = "Expected tensor for argument #1 'indices' to have one of the following scalar types: Long, Int; but got "
    write("run/train.log", HALF_IDS.partition("\n")[2].format(error=f"{error}torch.cuda.HalfTensor instead"))
    write("run/accelerate.yaml", ACCELERATE)
    assert "--deepspeed-version=0.15.2" in printed(cli("doctor", "run"))[0]


ONE_RANK = """\
import torch
import torch.distributed as dist

if dist.get_rank() == 0:
    optimizer.load_state_dict(torch.load("optimizer.pt", map_location="cpu"))
loss.backward()
"""


@pytest.mark.parametrize(("start", "severity", "code"), [("Resuming from ckpt\n", "error", 1), ("", "warning", 0)])
def test_an_optimizer_restored_on_one_rank(start, severity, code, cli):
    write("run/train.py", ONE_RANK)
    write("run/train.log", f"{start}step 11 loss 2.1\nstep 12 loss 2.0\n")
    answer = cli("doctor", "run")
    assert (answer.code, ids(cli("doctor", "run", "--json"), severity)) == (code, ["script-optimizer-on-one-rank"])
    assert "run/train.py:5" in answer.out
    assert "from shardmend.training import resume; resume(path, model, optimizer)" in prose(answer)
