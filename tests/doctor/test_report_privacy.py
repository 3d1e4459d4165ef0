"""What the user wrote reaches a report only where it is known to be harmless, and the report is still of use."""

import json
from html import unescape
from pathlib import Path

import pytest
from failed_runs import FALCON, write
from made_up_secrets import CHOSEN, CRASH, GENERATED, MESSAGES, PLACES

from shardmend.doctor.diagnosis import diagnose_run
from shardmend.doctor.report.content import build_redacted_report
from shardmend.doctor.report.markdown import render_markdown
from shardmend.doctor.report.page import render_page

pytestmark = pytest.mark.usefixtures("here")


def everything_reported(files, secret):
    """Write a run with this secret in it, and return its report as Markdown, as JSON and as a page."""
    for name, text in files.items():
        write(f"run/{name}", text.replace("SECRET", secret))
    report = build_redacted_report(diagnose_run(["run"]))
    return render_markdown(report) + json.dumps(report.fields) + unescape(render_page(report))


@pytest.mark.parametrize("files", PLACES, ids=lambda files: next(iter(files.values()))[-60:])
def test_no_kind_of_secret_leaks_from_an_ordinary_place(files):
    secrets = (GENERATED | CHOSEN).values()
    assert [secret for secret in secrets if secret[:7] in everything_reported(files, secret)] == []


@pytest.mark.parametrize("message", MESSAGES)
@pytest.mark.parametrize("kind", GENERATED)
def test_a_generated_key_is_replaced_in_any_message(message, kind):
    text = everything_reported({"train.log": message}, GENERATED[kind])
    assert GENERATED[kind][:7] not in text
    assert GENERATED[kind][-7:] not in text


@pytest.mark.parametrize("message", MESSAGES)
@pytest.mark.parametrize(
    "source", [{"job.sh": "connect SECRET\ntorchrun train.py\n"}, {"train.py": "connect('SECRET')\nloss.backward()\n"}]
)
def test_a_password_of_a_script_is_replaced_where_a_message_repeats_it(source, message):
    assert "Walrus2019" not in everything_reported(source | {"train.log": message}, "Walrus2019")


JOB = """\
#!/bin/bash
#SBATCH --nodes=2 --gres=gpu:a100:8
#SBATCH -t 1-12:00:00
#SBATCH --account=physics
source ~/miniconda3/bin/activate
export NCCL_SOCKET_IFNAME=^lo,docker0 NCCL_IB_DISABLE=1
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
export WANDB_PROJECT=moonshot
LR=2e-5
ARGS="--fsdp 'full_shard auto_wrap' --run_name moonshot"
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node=8 train.py $ARGS \\
    --model_name_or_path Qwen/Qwen2.5-7B-Instruct --learning_rate $LR --max_seq_length 4096 --bf16
"""
JOB_EXCERPT = """\
   2  #SBATCH --nodes=2 --gres=gpu:a100:8
   3  #SBATCH -t 1-12:00:00
   4  #SBATCH --account=<omitted>
   6  NCCL_SOCKET_IFNAME=^lo,docker0 NCCL_IB_DISABLE=1
   7  PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
   9  LR=2e-5
  10  ARGS="--fsdp 'full_shard auto_wrap' --run_name <omitted>"
  11  srun torchrun --nnodes $SLURM_NNODES --nproc_per_node=8 train.py $ARGS \
--model_name_or_path Qwen/Qwen2.5-7B-Instruct --learning_rate $LR --max_seq_length 4096 --bf16
[Left out: 2 other commands, and all comments.]
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_script_keeps_its_launch_its_resources_and_its_harmless_variables(encoding, newline, cli):
    Path("job.sh").write_text(JOB, encoding=encoding, newline=newline)
    assert JOB_EXCERPT in cli("report", "job.sh").out


def test_the_report_counts_what_it_leaves_out(cli):
    result = cli("report", write("job.sh", JOB), "--json")
    assert result.json["left_out"]["commands"] == 2
    assert f"leaves out 2 commands and {result.json['left_out']['values']} values" in result.json["markdown"]


def test_a_config_keeps_its_settings(cli):
    config = {
        "train_batch_size": "auto",
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-5, "betas": [0.9, 0.95]}},
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 500_000_000,
            "stage3_gather_16bit_weights_on_model_save": True,
            "offload_param": {"device": "nvme", "nvme_path": "/local_nvme"},
        },
    }
    assert json.dumps(config, indent=2) in cli("report", write("ds.json", config)).out


def test_a_real_model_config_is_shown_whole(cli):
    config = json.loads((FALCON / "ckpt/checkpoint-3/config.json").read_text())
    assert json.dumps(config, indent=2) in cli("report", FALCON / "ckpt", "--quick").out


def test_a_finding_still_quotes_a_harmless_value(cli):
    config = {"train_batch_size": 8, "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "gpu"}}}
    findings = cli("report", write("ds.json", config), "--json").json["findings"]
    assert 'device is "gpu"' in findings[0]["message"]


def test_a_traceback_keeps_its_code_and_its_folders(cli):
    write("run/job.sh", JOB)
    code = 'loss = model(batch["input_ids"].to("cuda"), **kwargs)'
    write("run/train.log", CRASH.replace("main()", code).replace("train.py", "/opt/miniconda3/train.py"))
    assert f'File "/opt/miniconda3/train.py", line 3, in <module>\n    {code}\n' in cli("report", "run").out
