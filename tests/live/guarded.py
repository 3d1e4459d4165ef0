"""Jobs for ranks.py that train under a guard, healthy or with a fault on the last rank."""

import contextlib

import deepspeed
import jobs
import torch
import torch.distributed as dist
from loops import MODELS, of_all_ranks, wrapped

from shardmend.training import Guard, TrainingFault

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
VICTIM, FAULTY_STEP = "model.layers.1.mlp.up_proj", 3


class Loop:
    """`engine` is a layout of loops.py or a ZeRO stage. `recipe` is fp32, bf16, fp16, lora or accumulation."""

    def __init__(self, engine, recipe, config=(), network=None):
        self.network = network or MODELS["lora" if recipe == "lora" else "dropout"]()
        self.parts, self.is_zero = 2 if recipe == "accumulation" else 1, isinstance(engine, int)
        self.half = None if self.is_zero else HALVES.get(recipe)
        # A scale this large overflows at first, as in any real run.
        self.scaler = torch.amp.GradScaler("cpu", 2.0**20, enabled=self.half == torch.float16)
        if self.is_zero:
            precision = {"bf16": {"enabled": True}, "fp16": {"enabled": True, "initial_scale_power": 20}}
            settings = jobs.zero_config(engine, **dict(config), **{k: v for k, v in precision.items() if k == recipe})
            settings |= {"train_micro_batch_size_per_gpu": 6 // self.parts, "gradient_accumulation_steps": self.parts}
            own = jobs.optimizer_of(self.network)[0]
            self.model, self.optimizer = deepspeed.initialize(model=self.network, optimizer=own, config=settings)[:2]
        else:
            self.model = wrapped(engine, self.network)
            self.optimizer = jobs.optimizer_of(self.network)[0]

    def step(self, number, guard, spoil=lambda batch: batch):
        losses = []
        for part in range(self.parts):
            ids = jobs.rows_of(number, part, self.parts)
            with torch.autocast("cpu", self.half) if self.half else contextlib.nullcontext():
                losses.append(self.model(**spoil({"input_ids": ids, "labels": ids})).loss)
            self.model.backward(losses[-1]) if self.is_zero else self.scaler.scale(losses[-1] / self.parts).backward()
            guard and guard.check(losses[-1])
            self.is_zero and self.model.step()
        if not self.is_zero:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return [loss.item() for loss in losses]

    @property
    def scale(self):
        return getattr(self.optimizer, "cur_scale", 1) if self.is_zero else self.scaler.get_scale()


def healthy(engine, recipes):
    """For each recipe: all ranks' findings, and the losses with and without the guard."""
    answer = {}
    for recipe in recipes:
        bare = Loop(engine, recipe)
        unguarded = [bare.step(number, None) for number in range(8)]
        loop = Loop(engine, recipe)
        guard = Guard(loop.model, loop.optimizer, every=2)
        losses = [loop.step(number, guard) for number in range(8)]
        answer[recipe] = {"found": of_all_ranks(guard.findings), "losses": (losses, unguarded), "scale": loop.scale}
    return answer


def arm(fault, network):
    """Returns what sets the fault off and spoils a batch. A compiled model would not see a hook that came later."""
    victim, intact = network.get_submodule(VICTIM), torch.ones(())
    if fault == "output":
        victim.register_forward_hook(lambda _, __, output: output / intact, prepend=True)
    elif fault == "gradient":  # the root's slope at 0 is infinite
        victim.register_forward_hook(lambda _, __, output: output + (output * 0 + intact).sqrt())
    changes = {"padding": lambda ids: {"attention_mask": ids % 2}, "masked": lambda ids: {"labels": ids * 0 - 100}}

    def spoil(batch):
        intact.zero_()
        if fault == "drift":
            getattr(victim.weight, "_local_tensor", victim.weight).detach()[0, 0] += 1e-3
        return batch | changes.get(fault, lambda _: {})(batch["input_ids"])

    return spoil


def faulty(engine, faults, recipe="fp32", config=()):
    """For each fault, what every rank raises."""
    answer = {}
    for fault in faults:
        loop, found = Loop(engine, recipe, config), None
        guard = Guard(loop.model, loop.optimizer, every=1, raise_on=["guard-padding-in-loss", "labels-all-masked"])
        spoil = arm(fault, loop.network)
        for number in range(FAULTY_STEP - 1):
            loop.step(number, guard)
        is_guilty = dist.get_rank() == dist.get_world_size() - 1
        try:
            loop.step(FAULTY_STEP, guard, *[spoil] * is_guilty)
        except TrainingFault as error:
            found = error.findings
        answer[fault] = of_all_ranks(found)
    return answer


def odd_but_healthy(kind):
    """Sparse momentum under DDP, or FSDP2 that keeps its weights gathered from one micro batch to the next."""
    if kind == "sparse":
        model = wrapped("ddp", torch.nn.Embedding(47, 4, sparse=True))
    else:
        model = wrapped("fsdp2", MODELS["llama"]())
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    guard = Guard(model, optimizer, every=1)
    for step in range(4):
        if kind != "sparse":
            model.set_requires_gradient_sync(step % 2)
            model.set_reshard_after_backward(step % 2)
        (loss := model(jobs.rows_of(step, 0, 1)).sum() if kind == "sparse" else jobs.loss_of(model, step)).backward()
        guard.check(loss)
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return of_all_ranks(guard.findings)


def unused_parameter(engine):
    network = MODELS["llama"]()
    network.spare = torch.nn.Linear(2, 2, bias=False)
    loop = Loop(engine, "fp32", network=network)
    guard = Guard(loop.model, loop.optimizer)
    loop.step(0, guard)
    return guard.findings


def own_slices():
    """Train a model of which each rank has another part, as tensor parallelism by hand does."""
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Linear(2, 2)
    guard = Guard(model, torch.optim.SGD(model.parameters()))
    model(torch.ones(2)).sum().backward()
    guard.check()
    return of_all_ranks(guard.findings)


def ids_cast_by_deepspeed():
    """`fp16.auto_cast` did this from DeepSpeed 0.7.0 to 0.15.2, inside the engine's forward pass."""
    loop = Loop(2, "fp16")
    guard = Guard(loop.model, loop.optimizer)
    loop.network.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {key: value.half() for key, value in kwargs.items()}), with_kwargs=True
    )
    with contextlib.suppress(TrainingFault):
        loop.step(0, guard)
    return of_all_ranks(guard.findings)
