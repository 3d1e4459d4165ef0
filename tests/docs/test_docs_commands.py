"""Each shardmend command that a page shows is run, and prints what the page says. `...` stands for lines left out."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from manual import ROOT, blocks, install
from safetensors.numpy import save_file

import shardmend
from shardmend.cli.main import cli as group

PAGES = ["diagnosing", "preflight", "recovering", "resuming", "troubleshooting"]
LLAMA_7B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
LLAMA_7B |= {"num_attention_heads": 32, "vocab_size": 32000, "tie_word_embeddings": False}
PLACEHOLDERS = {"LOG": "job.log", "CONFIG": "ds.json", "SCRIPT": "requeue.sbatch", "MODEL": "llama-7b", "RUN": "run"}
PLACEHOLDERS |= {"CHECKPOINT": "run/checkpoint-8", "EXPORT": "base", "OTHER_RUN": "run", "N": "2", "S": "512"}


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """What the pages name."""
    install(tmp_path, monkeypatch, ds_report="echo 'torch version ........ 2.4.0+cu121'")
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree("examples/zero2-run", "run")
    shutil.copytree("run/checkpoint-8", "run/checkpoint-600")
    shutil.copy("examples/requeue.sbatch", ".")
    shutil.copy(ROOT / "tests/logs/captured/host-oom-kill.ddp.log", "job.log")
    write("ds.json", blocks("docs/preflight.md", "json")[0])
    write("llama-7b/config.json", json.dumps(LLAMA_7B))
    write("packages.txt", "torch==2.4.0\n")
    # A Python without torch, since importing that takes seconds.
    write("envs/train/bin/python", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -S "$@"\n')
    Path("envs/train/bin/python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "envs/train/bin/python"))
    shardmend.merge("run", "base", sync=False)
    adapter = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    write("lora-run/adapter_config.json", json.dumps(adapter))
    factors = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{factor}.weight": numpy.ones(shape, "f4")
        for layer in (0, 1)
        for factor, shape in (("A", (2, 16)), ("B", (16, 2)))
    }
    save_file(factors, "lora-run/adapter_model.safetensors")


def shown(page):
    """The commands with their output, where the page gives it."""
    for block in blocks(page, "console"):
        yield from (entry.split("\n", 1) for entry in re.split(r"(?m)^\$ ", block)[1:])
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    yield from ((line, None) for line in dict.fromkeys(lines) if "shardmend " in line)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_commands_of_a_page(page, cli):
    if page == "README.md":
        shutil.rmtree("run")
    commands = list(shown(page))
    assert commands
    for number, (line, expected) in enumerate(commands):
        names = PLACEHOLDERS | {"OUT": f"out-{number}", "~/envs/train": "envs/train"}
        words = [names.get(word, word) for word in shlex.split(line, comments=True)]
        if words[0] in ("srun", "torchrun"):  # tests/preflight runs these under a launcher
            name, *rest = words[words.index("shardmend") + 1 :]
            group.get_command(group.make_context("shardmend", [name]), name).make_context(name, rest)
        elif words[0] != "shardmend":
            subprocess.run(["bash", "-c", line], check=True, capture_output=True)
        else:
            answer = cli(*words[1:])
            if expected is None:
                assert answer.code == 0 or (
                    answer.code == 1 and words[1] in ("doctor", "env", "lint", "logs", "plan")
                ), answer
            else:
                assert re.fullmatch(re.escape(expected).replace("\\.\\.\\.\\\n", "(?:.*\n)+"), answer.out), answer.out


@pytest.mark.usefixtures("files")
def test_the_lines_that_resume_from_latest(monkeypatch):
    write("bin/python", '#!/bin/sh\necho "$@"\n')
    Path("bin/python").chmod(0o755)
    monkeypatch.setenv("RUN", "examples/zero2-run")
    done = subprocess.run(["bash", "-c", blocks("docs/resuming.md", "bash")[0]], capture_output=True, text=True)
    assert done.stdout == "train.py --resume_from_checkpoint examples/zero2-run/checkpoint-8\n"
