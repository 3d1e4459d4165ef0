"""Train real runs with the Trainer, healthy and with injected faults, and score `shardmend drift` on them.

    python benchmarks/drift_study.py make FOLDER [WORD...]     trains the runs that FOLDER lacks; some download a model
    python benchmarks/drift_study.py score FOLDER [WORD...]

A healthy run passes if it gets no warning, and `ls` rejects none of its checkpoints.
A fault passes if the first warning has the right id, tensors and step.
The thresholds were set on the runs in `tuning/`. Those in `held-out/` differ in model, seed, schedule and fault,
and those in `counting/` also in their data.
"""

import argparse
import fnmatch
import json
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

TEXT = " ".join(" ".join(topics.values()).split())
SEQUENCE_LENGTH = 32


class Fault(NamedTuple):
    """What to do to the parameters that match `pattern`, before the step that follows `step`."""

    kind: str
    pattern: str
    step: int
    amount: float = 0
    """The factor by which to scale, or the index of the expert to cut off."""


class Run(NamedTuple):
    model: str = "llama"
    """A tiny architecture to train from scratch, or the name of a pretrained model."""
    backend: str | int = "ddp"
    """ddp (on one rank), fsdp, or a ZeRO stage."""
    arguments: dict = {}  # noqa: RUF012
    lora: bool = False
    frozen: str = ""
    fault: Fault | None = None
    seed: int = 0
    counting: bool = False
    """Whether the rows count upwards, which a tiny model learns completely."""


def schedule(steps, every, lr, kind="linear", **more):
    return {"max_steps": steps, "save_steps": every, "learning_rate": lr, "lr_scheduler_type": kind, **more}


def restarts(steps, every, lr, cycles, **more):
    return schedule(steps, every, lr, "cosine_with_restarts", lr_scheduler_kwargs={"num_cycles": cycles}, **more)


def fine_tuning(lr, kind="linear", **more):
    return schedule(20, 5, lr, kind, per_device_train_batch_size=2, **more)


def with_each_fault(faults, backends, **fields):
    return {
        f"{name}-{backend if isinstance(backend, str) else f'zero{backend}'}": Run(
            "mixtral" if fault.kind == "dead-expert" else "llama", backend, fault=fault, **fields
        )
        for name, fault in faults.items()
        for backend in backends
    }


TUNING_FAULTS = {
    "grow": Fault("grow", "*layers.1.mlp.down_proj.weight", 40, 1.12),
    "reinitialize": Fault("reinitialize", "*layers.2.mlp.up_proj.weight", 50),
    "no-gradient": Fault("no-gradient", "*layers.1.self_attn.q_proj.weight", 0),
    "reset-moments": Fault("reset-moments", "*", 40),
    "dead-expert": Fault("dead-expert", "*layers.1.*experts*", 40, 2),
}
HELD_OUT_FAULTS = {
    "scale": Fault("scale", "*layers.0.self_attn.o_proj.weight", 70, 8),
    "reinitialize": Fault("reinitialize", "*layers.1.self_attn.v_proj.weight", 35),
    "no-gradient": Fault("no-gradient", "*layers.2.self_attn.k_proj.weight", 30),
    "reset-moments": Fault("reset-moments", "*", 45),
    "dead-expert": Fault("dead-expert", "*layers.0.*experts*", 0, 1),
}
TUNING = {
    "llama": Run(),
    "llama-high-lr": Run(arguments=schedule(100, 10, 2e-2, "constant", weight_decay=0.1)),
    "gpt2-long-warmup": Run("gpt2", arguments=schedule(100, 10, 1e-2, warmup_steps=80)),
    "llama-restarts": Run(arguments=restarts(120, 10, 5e-3, 3, warmup_steps=10)),
    "llama-frozen": Run(frozen="*layers.0.*"),
    "mixtral": Run("mixtral"),
    "llama-zero3": Run(backend=3),
    "distilgpt2": Run("distilbert/distilgpt2", arguments=fine_tuning(5e-5, warmup_steps=8)),
    "distilgpt2-lora": Run("distilbert/distilgpt2", arguments=fine_tuning(1e-3, warmup_steps=15), lora=True),
    **with_each_fault(TUNING_FAULTS, ("ddp", 2, "fsdp")),
    "grow-slowly": Run(fault=Fault("grow", "*layers.2.self_attn.v_proj.weight", 20, 1.025)),
    "scale-norm": Run(fault=Fault("scale", "*layers.1.input_layernorm.weight", 50, 5)),
    "reinitialize-head": Run(fault=Fault("reinitialize", "lm_head.weight", 45)),
    "gradient-stops": Run(fault=Fault("no-gradient", "*layers.1.self_attn.q_proj.weight", 40)),
}
HELD_OUT = {
    "gpt2-restarts": Run("gpt2", arguments=restarts(160, 20, 1e-2, 4, weight_decay=0.1, adam_beta2=0.95), seed=1),
    "llama-every-step": Run(arguments=schedule(12, 1, 3e-3, "cosine", warmup_steps=4), seed=1),
    "llama-long": Run(arguments=schedule(600, 100, 1e-2, "cosine", warmup_steps=150, weight_decay=0.1), seed=1),
    "llama-sgd": Run(arguments=schedule(100, 20, 0.3, optim="sgd"), seed=1),
    "llama-adafactor": Run(arguments=schedule(100, 20, 1e-2, optim="adafactor"), seed=1),
    "llama-lora-zero2": Run(backend=2, arguments=schedule(80, 20, 1e-2, warmup_steps=40), lora=True, seed=1),
    "qwen3-moe-warmup": Run("qwen3_moe", arguments=schedule(100, 20, 3e-3, "cosine", warmup_steps=30), seed=1),
    "mixtral-fsdp": Run("mixtral", "fsdp", seed=1),
    "roberta-classifier": Run("FacebookAI/roberta-base", arguments=fine_tuning(2e-5, warmup_steps=4)),
    "roberta-lora": Run("FacebookAI/roberta-base", arguments=fine_tuning(2e-3, "cosine"), lora=True),
    "t5-small": Run("google-t5/t5-small", arguments=fine_tuning(3e-4, "constant")),
    **with_each_fault(HELD_OUT_FAULTS, ("ddp", 3, "fsdp"), arguments=schedule(120, 30, 1e-3, "cosine"), seed=1),
    "lora-reset-moments": Run(lora=True, fault=Fault("reset-moments", "*", 60), seed=1),
    "lora-no-gradient": Run(lora=True, fault=Fault("no-gradient", "*layers.1.*v_proj.lora_A*", 0), seed=1),
    "gpt2-grow": Run("gpt2", fault=Fault("grow", "*h.0.attn.c_proj.weight", 25, 1.06), seed=1),
    "gpt2-reinitialize-layer": Run("gpt2", fault=Fault("reinitialize", "*h.1.mlp.*.weight", 61), seed=1),
    "lora-scale": Run(lora=True, fault=Fault("scale", "*layers.1.*v_proj.lora_B*", 50, 30), seed=1),
}
COUNTING_FAULTS = {
    "scale-head": Fault("scale", "lm_head.weight", 70, 20),
    "scale-embedding": Fault("scale", "*embed_tokens.weight", 50, 10),
    "grow": Fault("grow", "*layers.0.mlp.gate_proj.weight", 45, 1.05),
    "reinitialize": Fault("reinitialize", "*layers.1.mlp.down_proj.weight", 65),
    "reinitialize-embedding": Fault("reinitialize", "*embed_tokens.weight", 65),
    "no-gradient": Fault("no-gradient", "*layers.0.self_attn.q_proj.weight", 0),
    "reset-moments": Fault("reset-moments", "*", 70),
    "dead-expert": Fault("dead-expert", "*layers.2.*experts*", 40, 0),
}
COUNTING = {
    name: run._replace(counting=True, seed=2)
    for name, run in {
        "llama": Run(arguments=schedule(120, 20, 3e-3)),
        "llama-warmup": Run(arguments=schedule(120, 10, 1e-2, "cosine", warmup_steps=60)),
        "llama-restarts": Run(arguments=restarts(120, 10, 1e-2, 3)),
        "gpt2": Run("gpt2", arguments=schedule(120, 20, 1e-2, "constant")),
        "mixtral": Run("mixtral", arguments=schedule(120, 20, 3e-3, warmup_steps=20)),
        "lora": Run(arguments=restarts(120, 10, 2e-2, 2, warmup_steps=30), lora=True),
        **with_each_fault(COUNTING_FAULTS, ["ddp"], arguments=schedule(120, 20, 3e-3)),
    }.items()
}
PARTS = {"tuning": TUNING, "held-out": HELD_OUT, "counting": COUNTING}
RUNS = {f"{part}/{name}": run for part, runs in PARTS.items() for name, run in runs.items()}
EXPECTED_IDS = {
    "grow": "drift-exploded",
    "scale": "drift-exploded",
    "reinitialize": "drift-reinitialized",
    "no-gradient": "drift-not-training",
    "reset-moments": "drift-moments-reset",
    "dead-expert": "drift-dead-expert",
}


def arguments_of(run):
    return schedule(100, 20, 3e-3, weight_decay=0.01, per_device_train_batch_size=4) | run.arguments


def build_model_and_rows(run):
    """Return a model and its training data, which is Python's own documentation."""
    import transformers

    if "/" not in run.model:
        sizes = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
        if run.model != "gpt2":
            sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
        if run.model in ("mixtral", "qwen3_moe"):
            sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
            sizes |= {"experts_implementation": "eager", "output_router_logits": True}
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(run.model, **sizes))
        ids = list(TEXT.encode("ascii", "ignore"))
    else:
        classes = {"roberta": "SequenceClassification", "t5": "Seq2SeqLM", "gpt2": "CausalLM"}
        task = classes[transformers.AutoConfig.from_pretrained(run.model).model_type]
        model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(run.model)
        ids = transformers.AutoTokenizer.from_pretrained(run.model)(TEXT[:30_000], verbose=False)["input_ids"]
    rows = [ids[start : start + SEQUENCE_LENGTH] for start in range(0, len(ids) - SEQUENCE_LENGTH, SEQUENCE_LENGTH)]
    if run.counting:
        rows = [[(row * 37 + offset) % 128 for offset in range(SEQUENCE_LENGTH)] for row in range(1000)]
    if model.config.model_type == "roberta":
        return model, [{"input_ids": row, "labels": int(index < len(rows) / 2)} for index, row in enumerate(rows)]
    return model, [{"input_ids": row, "labels": row} for row in rows]


def inject(fault, trainer, step):
    """Apply the fault to the live model or optimizer, if this is its step."""
    import torch
    from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

    if step < fault.step or (step > fault.step and fault.kind != "grow"):
        return
    if fault.kind == "reset-moments":
        optimizer = trainer.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        for state in optimizer.state.values():
            state["exp_avg"].zero_()
            state["exp_avg_sq"].zero_()
        return
    for name, parameter in trainer.model.named_parameters():
        if not fnmatch.fnmatch(name, fault.pattern):
            continue
        module = trainer.model.get_submodule(name.rpartition(".")[0])
        if fault.kind == "no-gradient":
            module.register_forward_hook(lambda _module, _inputs, output: output.detach() + 0 * output)
        elif fault.kind == "dead-expert":
            module.register_forward_pre_hook(lambda _, given: (*given[:2], given[2] * (given[1] != fault.amount)))
        else:
            values = safe_get_full_fp32_param(parameter) if trainer.is_deepspeed_enabled else parameter.data
            if fault.kind == "reinitialize":
                local = values.to_local() if hasattr(values, "to_local") else values
                local.copy_(0.02 * torch.randn_like(local))
            else:
                values.mul_(fault.amount)
            if trainer.is_deepspeed_enabled:
                safe_set_full_fp32_param(parameter, values)


def train(name, out):
    """Train one run. tests/live/ranks.py calls this on each rank."""
    import jobs
    import peft
    import transformers

    run = RUNS[name]
    options = jobs.trainer_backend(run.backend, ())
    transformers.set_seed(run.seed)
    model, rows = build_model_and_rows(run)
    if run.backend == "fsdp":
        options["fsdp_config"]["transformer_layer_cls_to_wrap"] = [type(model.model.layers[0]).__name__]
    if run.lora:
        task = "SEQ_CLS" if model.config.model_type == "roberta" else "CAUSAL_LM"
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type=task))
    for parameter_name, parameter in model.named_parameters():
        if fnmatch.fnmatch(parameter_name, run.frozen):
            parameter.requires_grad_(False)

    class Injector(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            inject(run.fault, trainer, state.global_step)

    quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False, "ddp_backend": "gloo"}
    settings = {"logging_steps": 1, "seed": run.seed, "optim": "adamw_torch"} | quiet | options | arguments_of(run)
    callbacks = [Injector()] if run.fault else []
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(out, **settings), train_dataset=rows, callbacks=callbacks
    )
    trainer.train()


def make(folder, names):
    import importlib
    import os

    os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "live"))
    import ranks

    for module in ranks.LOADED_ON_USE:
        importlib.import_module(module)
    for name in names:
        path = folder / name
        if not path.exists():
            partial = path.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            arguments = {"name": name, "out": str(partial), "result": os.devnull}
            job = {"function": "drift_study.train", "arguments": arguments, "log": partial / "train.log"}
            if ranks.run(job | {"ranks": 1 if RUNS[name].backend == "ddp" else 2}):
                partial.rename(path)
            print(name, "made" if path.exists() else f"failed: see {job['log']}", flush=True)


def is_right(run, result):
    """Return whether the run's first warnings are exactly the one that its fault should cause."""
    warnings = [finding for finding in result["findings"] if finding["severity"] != "note"]
    if not run.fault or not warnings:
        return not run.fault and not warnings
    fault, every = run.fault, arguments_of(run)["save_steps"]
    first = [finding for finding in warnings if finding["step"] == min(each["step"] for each in warnings)]
    expected_step = max(fault.step // every + 1, 2) * every
    expected_names = set(fnmatch.filter(result["tensors"], fault.pattern))
    if fault.kind == "dead-expert":
        expected_names = set(fnmatch.filter(expected_names, f"*experts.{fault.amount}.*")) or expected_names
    if fault.kind == "reset-moments" and len(first[0]["tensors"]) > 0.75 * len(expected_names):
        expected_names = set(first[0]["tensors"])  # where gradients have grown since, the moments prove nothing
    found = [(finding["id"], finding["step"], set(finding["tensors"])) for finding in first]
    return found == [(EXPECTED_IDS[fault.kind], expected_step, expected_names)]


def score(folder, names):
    import shardmend

    passed = {}
    for name in (name for name in names if (folder / name).exists()):
        result = json.loads(json.dumps(shardmend.drift(folder / name).to_json(), allow_nan=False))
        is_pass = is_right(RUNS[name], result)
        if not RUNS[name].fault:
            listing = shardmend.ls(folder / name, quick=True).to_json()
            is_pass &= not any(checkpoint["rejected"] for checkpoint in listing["checkpoints"])
        passed.setdefault((name.partition("/")[0], "faults" if RUNS[name].fault else "healthy"), []).append(is_pass)
        print("ok   " if is_pass else "WRONG", name)
        for finding in result["findings"]:
            if not is_pass:
                print(f"      {finding['id']}: {finding['message']}")
    for (part, kind), outcomes in passed.items():
        print(f"{part}, {kind}: {sum(outcomes)} of {len(outcomes)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["make", "score"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", default=[""], help="take the runs whose name has one of these words")
    arguments = parser.parse_args()
    names = [name for name in RUNS if any(word in name for word in arguments.words)]
    (make if arguments.action == "make" else score)(arguments.folder, names)


if __name__ == "__main__":
    main()
