"""Trains tiny models with the real Trainer, and changes the times of their files as copies and restarts do."""

import os
import shutil
import time
from pathlib import Path

import torch
import transformers

EXAMPLE = Path(__file__).parents[2] / "examples/zero2-run"
HOUR = 3600


def train_in(folder, *callbacks, resume=None, stop=None, noise_from=None, **changes):
    """Train for 50 steps, saving every 10, and return the Trainer. From `noise_from` on, the weights are disturbed."""
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in (torch.randint(16, (64, 1)) + torch.arange(6)) % 16]

    class Faults(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if noise_from is not None and state.global_step >= noise_from:
                for parameter in model.parameters():
                    parameter.data.add_(torch.randn_like(parameter))

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop

    settings = {"max_steps": 50, "save_steps": 10, "logging_steps": 2, "learning_rate": 1e-2}
    settings |= {"eval_strategy": "steps", "eval_steps": 10, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **settings | changes)
    data = {"train_dataset": rows, "eval_dataset": rows[:4]}
    trainer = transformers.Trainer(model, arguments, callbacks=[Faults(), *callbacks], **data)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def make_runs(folder):
    """Make `diverged`, whose loss rises after step 24, and `branched`, which then resumed from step 20 up to 30."""
    train_in(folder / "diverged", noise_from=24)
    shutil.copytree(folder / "diverged", folder / "branched")
    train_in(folder / "branched", resume=str(folder / "branched/checkpoint-20"), stop=30)
    return folder


def set_age(path, seconds):
    """Make a file, or everything in a folder, this many seconds old."""
    modified = time.time() - seconds
    for file in [path, *Path(path).rglob("*")]:
        os.utime(file, (modified, modified))


def steps_in(run):
    """Return the steps of the checkpoints that the Trainer sees in a folder."""
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in run.glob("checkpoint-*"))
