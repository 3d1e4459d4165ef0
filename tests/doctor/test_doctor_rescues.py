"""The commands that `doctor` prints lead from a failed run to a model that loads, or to a run that resumes."""

import ast
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from failed_runs import (
    FALCON,
    GRAD_NORM_ERROR,
    errors,
    finding_ids,
    loss_log,
    printed_commands,
    run_command,
    screen_text,
    uninitialised,
    write,
    write_export,
)

from support.oracle import DATA, assert_same, fingerprint, labels_of, load_strictly, truth_of, written

pytestmark = pytest.mark.usefixtures("here")


def assert_loads_as(folder, truth):
    load_strictly(transformers.AutoModelForCausalLM, folder)
    tensors = written(Path(folder))  # a tied weight is stored once
    assert_same(tensors, {name: truth[name] for name in tensors})


def resume_path(result):
    return ast.literal_eval(re.search(r"(?m)^Resume: .*?('.*')\)$", result.out)[1])


@pytest.mark.parametrize(
    ("export", "garbage", "log"),
    [
        ("run/export", uninitialised, GRAD_NORM_ERROR),
        ("run/checkpoint-3/output_dir", torch.zeros_like, GRAD_NORM_ERROR),
        ("run/fp32", torch.zeros_like, None),
        ("elsewhere/model", uninitialised, GRAD_NORM_ERROR),
        ("run/export", uninitialised, loss_log([math.nan] * 4)),
        ("run/model-merged", uninitialised, GRAD_NORM_ERROR),
        ("run/exports/step_3", uninitialised, GRAD_NORM_ERROR),
        ("run/init", uninitialised, GRAD_NORM_ERROR.replace("run/export", "run/init")),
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
        "loaded as the base",
        "partly blank",
        "shifted",
    ],
)
def test_a_garbage_export_of_a_healthy_checkpoint_is_the_cause_and_can_be_replaced(export, garbage, log, cli):
    run = shutil.copytree(FALCON / "ckpt", Path("run"))
    write_export(Path(export), garbage)
    if log:
        write("run/train.log", log)
    paths, before = ["run"], fingerprint(run)
    if not export.startswith("run/"):
        paths.append(export)
    result = cli("doctor", *paths)
    assert result.code == 1
    assert [(finding["id"], finding["file"]) for finding in errors(cli("doctor", *paths, "--json"))] == [
        ("run-bad-export", export)
    ]
    assert "0.16.0" in screen_text(result)
    assert_loads_as(run_command(cli, printed_commands(result)[0])[2], truth_of(FALCON))
    assert fingerprint(run) == before


def test_garbage_that_was_exported_over_the_checkpoints_own_model_is_one_fault(cli):
    shutil.copytree(FALCON / "ckpt", "run")
    shutil.copy(write_export(Path("out"), torch.zeros_like) / "model.safetensors", "run/checkpoint-3")
    write("run/train.log", GRAD_NORM_ERROR)
    result = cli("doctor", "run", "--json")
    assert finding_ids(result, "error") == ["ckpt-copies-disagree"]
    assert_loads_as(run_command(cli, result.json["commands"][0])[2], truth_of(FALCON))


def test_an_export_that_differs_a_little_is_a_suspect_once_training_from_it_has_failed(cli):
    shutil.copytree(FALCON / "ckpt", "run")
    write_export(Path("run/export"), lambda tensor: tensor * 1.01)
    write("run/train.log", GRAD_NORM_ERROR)
    assert "run-bad-export" in finding_ids(cli("doctor", "run", "--json"), "warning")


def test_an_export_that_agrees_is_cleared_and_the_next_test_is_named(cli):
    shutil.copytree(FALCON / "ckpt", "run")
    write_export(Path("run/export"))
    write("run/train.log", GRAD_NORM_ERROR)
    (cause,) = errors(cli("doctor", "run", "--json"))
    assert cause["id"] == "nonfinite-grad-norm"
    assert "run/export holds the weights of run/checkpoint-3" in cause["message"]
    assert "strict=True" in cause["fix"]


def test_a_flat_fsdp_save_is_repaired_from_its_sibling_file(cli):
    case = DATA / "fsdp-neox-flat-root-bin-sibling"
    shutil.copytree(case / "ckpt", "run")
    result = cli("doctor", "run")
    assert result.code == 1
    assert result.out.split()[1] == "ckpt-fsdp-flat,"
    assert_loads_as(run_command(cli, printed_commands(result)[0])[2], truth_of(case))


def test_a_flat_final_save_is_repaired_from_the_last_checkpoint(cli):
    case = DATA / "fsdp-neox-flat-root-bin-sibling"
    shutil.copytree(case / "ckpt", "run")
    shutil.move("run/checkpoint-3/model.safetensors", "run")
    shutil.copy("run/checkpoint-3/config.json", "run")
    result = cli("doctor", "run")
    assert result.code == 1
    assert result.out.split()[1] == "ckpt-fsdp-flat,"
    assert_loads_as(run_command(cli, printed_commands(result)[0])[2], truth_of(case))


def test_a_flat_fsdp_save_without_a_sibling_states_the_loss(cli):
    case, lost = DATA / "fsdp-neox-flat-root-no-sibling", {"embed_out.weight", "gpt_neox.final_layer_norm.bias"}
    shutil.copytree(case / "ckpt", "run")
    result = cli("doctor", "run")
    assert result.code == 3
    assert f"lost: run/checkpoint-3 has no intact copy of {', '.join(sorted(lost))}." in screen_text(result)
    partial = Path(run_command(cli, printed_commands(result)[0], code=3)[2])
    assert_same(written(partial), {name: tensor for name, tensor in truth_of(case).items() if name not in lost})

    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("run/checkpoint-3"))
    base.save_pretrained("start")
    filled = Path(run_command(cli, printed_commands(cli("doctor", "run", "start"))[0])[2])
    assert {name for name, label in labels_of(filled).items() if label == "filled"} == lost
    load_strictly(transformers.AutoModelForCausalLM, filled)


def test_a_zero3_run_killed_during_a_save_resumes_with_the_same_losses(train, here, cli):
    job = {"backend": 3, "micro_batch": 2, "accumulation": 1}
    undisturbed = train(2, "trainer", out=here / "undisturbed", **job)
    healthy = cli("doctor", "undisturbed")
    assert healthy.code == 0
    assert healthy.out.split()[0] == "healthy:"

    (here / "run").mkdir()
    train(2, "killed_while_saving", dies=True, log=here / "run/train.log", step=4, out=here / "run", **job)
    result = cli("doctor", "run")
    assert result.code == 1
    (cause,) = errors(cli("doctor", "run", "--json"))
    assert "while checkpoint-4 was being saved" in cause["message"]
    assert cli(*run_command(cli, printed_commands(result)[0])).out == "run/checkpoint-2\n"
    assert resume_path(result) == "run/checkpoint-2"
    resumed = train(2, "trainer", log=here / "run/train.log", out=here / "run", load=here / resume_path(result), **job)
    assert resumed["losses"] == {step: loss for step, loss in undisturbed["losses"].items() if step >= 2}
    assert cli("doctor", "run").code == 0


def test_a_resume_on_fewer_gpus_works_after_the_suggested_reshard(train, here, cli):
    first = train(3, "zero", stage=2, micro_batch=2, save=here / "run/checkpoint-2")
    train(2, "zero", dies=True, log=here / "run/resume.log", stage=2, micro_batch=2, load=here / "run/checkpoint-2")
    result = cli("doctor", "run")
    assert finding_ids(cli("doctor", "run", "--json"), "error") == ["ckpt-world-size-changed"]
    run_command(cli, printed_commands(result)[0])
    micro_batch = int(re.search(r"a micro batch of (\d+) and gradient_accumulation_steps=3", screen_text(result))[1])
    resumed = train(2, "zero", stage=2, micro_batch=micro_batch, load=here / resume_path(result))
    assert_same(resumed["weights"] | resumed["moments"], first["weights"] | first["moments"])
    assert resumed["losses"] == pytest.approx({step: first["losses"][step] for step in (2, 3, 4)}, rel=1e-4)


def test_a_batch_that_does_not_divide_is_traced_to_the_config_and_fixed(train, here, cli):
    config = {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
    write("run/ds.json", config)
    write("run/job.sh", "torchrun --nproc_per_node 2 train.py --deepspeed_config ds.json\n")
    (predicted,) = errors(cli("doctor", "run", "--json"))
    train(2, "zero", dies=True, log=here / "run/train.log", stage=2, micro_batch=4)
    (cause,) = errors(cli("doctor", "run", "--json"))
    assert cause["id"] == "batch-size-mismatch"
    assert cause["file"] == "run/ds.json"
    assert cause["line"] == 2
    (micro_batch,) = {re.search(r"To keep 12, use a micro batch of (\d+)", one["fix"])[1] for one in (predicted, cause)}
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


def test_token_ids_cast_to_half_are_traced_to_the_accelerate_config(cli):
    with pytest.raises(RuntimeError, match="indices") as raised:
        torch.nn.Embedding(3, 2)(torch.ones(1).half())
    write("run/train.log", HALF_IDS.format(error=raised.value))
    write("run/accelerate.yaml", ACCELERATE)
    result = cli("doctor", "run", "--json")
    (cause,) = errors(result)
    assert cause["id"] == "ids-cast-to-half"
    assert cause["file"] == "run/accelerate.yaml"
    assert cause["line"] == 7
    for advice in ("input_ids=", '"auto_cast": false', "0.15.3"):
        assert advice in cause["fix"]
    assert finding_ids(result, "warning") == []
    assert "--deepspeed-version=0.14.4" in run_command(cli, result.json["commands"][0])


def test_token_ids_cast_to_half_imply_an_affected_deepspeed_release(cli):
    error = "Expected tensor for argument #1 'indices' to have one of the following scalar types: Long, Int; but got "
    write("run/train.log", HALF_IDS.partition("\n")[2].format(error=f"{error}torch.cuda.HalfTensor instead"))
    write("run/accelerate.yaml", ACCELERATE)
    assert "--deepspeed-version=0.15.2" in printed_commands(cli("doctor", "run"))[0]


ONE_RANK = """\
import torch
import torch.distributed as dist

if dist.get_rank() == 0:
    optimizer.load_state_dict(torch.load("optimizer.pt", map_location="cpu"))
loss.backward()
"""


@pytest.mark.parametrize(("start", "severity", "code"), [("Resuming from ckpt\n", "error", 1), ("", "warning", 0)])
def test_an_optimizer_restored_on_one_rank_is_an_error_only_after_a_resume(start, severity, code, cli):
    write("run/train.py", ONE_RANK)
    write("run/train.log", f"{start}step 11 loss 2.1\nstep 12 loss 2.0\n")
    result = cli("doctor", "run")
    assert result.code == code
    assert finding_ids(cli("doctor", "run", "--json"), severity) == ["script-optimizer-on-one-rank"]
    assert "run/train.py:5" in result.out
    assert "from shardmend.training import resume; resume(path, model, optimizer)" in screen_text(result)


def test_an_empty_save_beside_a_base_model_is_reported_as_lost(cli):
    Path("run/checkpoint-3").mkdir(parents=True)
    result = cli("doctor", "run", write_export(Path("start")), "--json")
    assert result.code == 3
    assert finding_ids(result, "error") == ["ckpt-unfinished"]


def test_damage_is_still_listed_when_a_bad_export_is_the_cause(cli):
    shutil.copytree(FALCON / "ckpt", "run")
    shutil.copytree("run/checkpoint-3", "run/checkpoint-6")
    shutil.copy(write_export(Path("zeros"), torch.zeros_like) / "model.safetensors", "run/checkpoint-6")
    write_export(Path("run/fp32"), lambda tensor: tensor.flatten().roll(1).view(tensor.shape))
    write("run/train.log", GRAD_NORM_ERROR)
    assert finding_ids(cli("doctor", "run", "--json"), "error") == ["run-bad-export", "ckpt-copies-disagree"]
