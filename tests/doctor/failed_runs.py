"""Builds runs for `doctor` from real checkpoints and captured logs, arranged as a job leaves them."""

import json
import math
import os
import shlex
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from support.oracle import DATA, truth_of

EXAMPLE = Path(__file__).parents[2] / "examples/zero2-run"
CAPTURED = Path(__file__).parents[1] / "logs/captured"
FALCON = DATA / "ds-v0.16.0-trainer-z2-falcon-w2"

GRAD_NORM_ERROR = """\
[2024-12-02 09:00:01,000] [INFO] [logging.py:128:log_dist] [Rank 0] DeepSpeed info: version=0.16.0, git-hash=unknown
loading weights file run/export/model.safetensors
[rank0]: Traceback (most recent call last):
[rank0]:   File "/job/train.py", line 90, in <module>
[rank0]:     trainer.train()
[rank0]:   File "/venv/site-packages/deepspeed/runtime/zero/stage_1_and_2.py", line 1817, in scaled_global_norm
[rank0]:     return torch.norm(torch.stack(norm_groups), p=norm_type)
[rank0]: RuntimeError: linalg.vector_norm: Expected a floating point or complex tensor as input. Got Long
"""
OUT_OF_MEMORY = """\
[2025-01-07 10:00:00,000] [INFO] [runner.py:607:main] cmd = /venv/bin/python -u -m deepspeed.launcher.launch \
--master_addr=10.4.0.17 train.py --deepspeed ds.json --per_device_train_batch_size 16 --max_seq_length 2048
[2025-01-07 10:00:01,000] [INFO] [launch.py:164:main] dist_world_size=8
[rank3]: Traceback (most recent call last):
[rank3]:   File "/job/train.py", line 90, in <module>
[rank3]:     trainer.train()
[rank3]:   File "/venv/site-packages/transformers/models/llama/modeling_llama.py", line 190, in forward
[rank3]:     down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 688.00 MiB. GPU 3 has a total capacity of \
79.18 GiB of which 474.19 MiB is free. Of the allocated memory 77.16 GiB is allocated by PyTorch, and 280.24 MiB is \
reserved by PyTorch but unallocated.
[rank0]: Traceback (most recent call last):
[rank0]:   File "/job/train.py", line 90, in <module>
[rank0]:     trainer.train()
[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.4.0.18]:4411
"""
LLAMA_7B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
LLAMA_7B |= {"num_attention_heads": 32, "vocab_size": 32000, "max_position_embeddings": 4096}
ZERO3 = {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}


HEALTHY_LOSSES = [3.1, 2.7, 2.5, 2.4, 2.3, 2.2, 2.2, 2.1]


def write(path, content, *, age_seconds=0):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
    modified = path.stat().st_mtime - age_seconds
    os.utime(path, (modified, modified))
    return path


def captured_log(cause):
    return next(CAPTURED.glob(f"{cause}.*")).read_text()


def copy_example(name="run"):
    """Copy a ZeRO-2 run on 3 ranks, with checkpoint-4 and checkpoint-8."""
    run = shutil.copytree(EXAMPLE, Path(name), copy_function=shutil.copy)
    for checkpoint in run.iterdir():
        os.utime(checkpoint)
    return run


def optimizer_shard(checkpoint, rank=1):
    return next(checkpoint.glob(f"global_step*/*rank_{rank}_*optim_states.pt"))


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def loss_log(losses):
    return "".join(f"step {step} loss {loss} grad_norm {loss / 2}\n" for step, loss in enumerate(losses, 1))


DIVERGING = [3.1, 2.7, 2.5, 2.4, 2.3, 5.9, 14.0, 90.0, math.nan, math.nan]
"""The loss diverges at step 6, which is between checkpoint-4 and checkpoint-8."""


def write_export(folder, change=lambda tensor: tensor):
    folder.mkdir(parents=True)
    shutil.copy(FALCON / "ckpt/checkpoint-3/config.json", folder)
    save_file({name: change(tensor) for name, tensor in truth_of(FALCON).items()}, folder / "model.safetensors")
    return folder


def uninitialised(tensor):
    noise = torch.randint(256, (4 * tensor.numel(),), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return noise.view(torch.float32).view(tensor.shape)


def errors(result):
    return [finding for finding in result.json["findings"] if finding["severity"] == "error"]


def finding_ids(result, severity):
    return [finding["id"] for finding in result.json["findings"] if finding["severity"] == severity]


def printed_commands(result):
    """Return the commands on the screen, as they would be pasted."""
    return [line.split(None, 1)[1] for line in result.out.splitlines() if line.startswith(("Next:", "Or:"))]


def run_command(cli, line, code=0):
    """Run a printed command, and return its arguments."""
    program, *words = shlex.split(line)
    result = cli(*words)
    assert program == "shardmend"
    assert result.code == code
    return words


def screen_text(result):
    """Return the output on one line, so that a match does not depend on where it wraps."""
    return " ".join(result.out.split())
