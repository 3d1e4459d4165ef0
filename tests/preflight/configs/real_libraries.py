"""Give configs to the real libraries, as rank 0 of a fake process group, and record what they do with each.

    python real_libraries.py CASES.json VERDICTS.json

A case is a path, a route and a world size. A verdict is an error's text, or what the run resolved to.
"""

import functools
import gc
import importlib
import json
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}

import accelerate
import deepspeed
import torch
import transformers
from accelerate.commands import launch
from accelerate.utils import DummyOptim, DummyScheduler
from deepspeed.accelerator import get_accelerator
from torch.testing._internal.distributed.fake_pg import FakeStore

# The machine is not what is being judged, and nothing is to be compiled.
get_accelerator().is_fp16_supported = lambda: True
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
torch.set_num_threads(1)

ARGUMENTS = {
    "per_device_train_batch_size": ["train_micro_batch_size_per_gpu"],
    "gradient_accumulation_steps": ["gradient_accumulation_steps"],
    "max_grad_norm": ["gradient_clipping"],
    "warmup_steps": ["scheduler", "params", "warmup_num_steps"],
    "fp16": ["fp16", "enabled"],
    "bf16": ["bf16", "enabled"],
}


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.config = transformers.PretrainedConfig(hidden_size=16)

    def forward(self, x):
        return (super().forward(x.to(self.weight.dtype)).float().mean() * 1e-3,)


class StopAtOnce(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop, control.should_save = True, False


def trained(engine):
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(torch.ones(1, 16))[0])
        engine.step()
    return resolved(engine)


def resolved(engine):
    precision = "fp16" if engine.fp16_enabled() else "bf16" if engine.bfloat16_enabled() else "fp32"
    return {"stage": int(engine.zero_optimization_stage()), "precision": precision, "batch": engine.train_batch_size()}


def raw(path):
    model = Model()
    return trained(deepspeed.initialize(model=model, model_parameters=model.parameters(), config=path)[0])


def prepared(accelerator):
    model, config = Model(), accelerator.deepspeed_plugin.deepspeed_config
    optimizer = (DummyOptim if "optimizer" in config else torch.optim.AdamW)(model.parameters())
    schedulers = [DummyScheduler(optimizer, total_num_steps=4000, warmup_num_steps=10)] * ("scheduler" in config)
    loader = torch.utils.data.DataLoader(range(64), batch_size=2)
    return trained(accelerator.prepare(model, optimizer, loader, *schedulers)[0])


def under_accelerate(path):
    return prepared(accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=path)))


def under_the_trainer(path):
    """With arguments that agree with the file's literal values, as a linter has to assume."""
    config = json.loads(Path(path).read_text())
    arguments = {"per_device_train_batch_size": 2, "max_steps": 2000, "learning_rate": 1e-4}
    for name, (*blocks, key) in ARGUMENTS.items():
        block = functools.reduce(
            lambda outer, inner: outer.get(inner) if isinstance(outer, dict) else None, blocks, config
        )
        if isinstance(block, dict) and isinstance(block.get(key), int | float):
            arguments[name] = block[key]
    if isinstance(config.get("train_batch_size"), int):
        ranks, total = int(os.environ["WORLD_SIZE"]), config["train_batch_size"]
        arguments.setdefault(
            "gradient_accumulation_steps", max(total // ranks // arguments["per_device_train_batch_size"], 1)
        )
    with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
        arguments = transformers.TrainingArguments(f"{path}.out", deepspeed=path, **arguments)
    trainer = transformers.Trainer(Model(), arguments, train_dataset=[{"x": torch.ones(16)}] * 512)
    trainer.add_callback(StopAtOnce)
    trainer.train()
    return resolved(trainer.deepspeed)


def launched(path):
    """Up to the point where the launcher would start processes, and then what such a process does first."""
    arguments = launch.launch_command_parser().parse_args(["--config_file", path, "train.py"])
    started = {}
    with (
        mock.patch("torch.distributed.run.run", lambda given: started.update(os.environ, count=given.nproc_per_node)),
        mock.patch.object(launch, "_run_subprocess", lambda _, env, __: started.update(env, count="1")),
        mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False),
    ):
        launch.launch_command(arguments)
    verdict = {"per_machine": int(started.pop("count"))}
    with mock.patch.dict(os.environ, started):
        if "ACCELERATE_USE_DEEPSPEED" in started:
            return verdict | prepared(accelerate.Accelerator())
        if "ACCELERATE_USE_FSDP" in started:
            with mock.patch("accelerate.utils.dataclasses.get_torch_accelerator_backend", return_value=("cuda", None)):
                accelerate.FullyShardedDataParallelPlugin()
    return verdict


def verdict_of(path, route, world_size):
    os.environ["WORLD_SIZE"] = str(world_size)
    torch.distributed.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    try:
        return {"raw": raw, "accelerate": under_accelerate, "trainer": under_the_trainer, "launch": launched}[route](
            path
        )
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:300]}


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    for module in ("deepspeed.module_inject.auto_ep_layer", "functorch.compile"):  # or each child would import them
        importlib.import_module(module)
    gc.freeze()  # or DeepSpeed's collections would go through all that is imported
    # A process for each case: the libraries keep their state in globals.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        Path(sys.argv[2]).write_text(json.dumps(pool.starmap(verdict_of, cases, chunksize=1)))
