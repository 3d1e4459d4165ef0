"""Jobs for ranks.py that resume and save through shardmend.training."""

import contextlib
import ctypes
import functools
import os
import signal
from pathlib import Path

import accelerate
import deepspeed
import jobs
import torch
import torch.distributed as dist
import transformers
from common import llama
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardmend
from shardmend import training

MODELS = jobs.MODELS | {"dropout": lambda: llama(attention_dropout=0.3)}


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def shard(network, mesh):
    for unit in (*(module for module in network.modules() if "DecoderLayer" in type(module).__name__), network):
        fsdp.fully_shard(unit, mesh=mesh)
    return network


def split_mlps(network, mesh):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in network.model.layers:
        parallelize_module(layer.mlp, mesh, plan)
    return network


def wrapped(layout, network):
    """`layout` is plain, ddp, compiled, fsdp2, hsdp, tp or fsdp2+tp."""
    ranks = dist.get_world_size()
    if layout in ("hsdp", "fsdp2+tp"):
        mesh = init_device_mesh("cpu", (2, ranks // 2), mesh_dim_names=("outer", "inner"))
        return shard(network, mesh) if layout == "hsdp" else shard(split_mlps(network, mesh["inner"]), mesh["outer"])
    if layout in ("fsdp2", "tp"):
        return (shard if layout == "fsdp2" else split_mlps)(network, init_device_mesh("cpu", (ranks,)))
    model = network if layout == "plain" else torch.nn.parallel.DistributedDataParallel(network)
    return torch.compile(model, backend="eager") if layout == "compiled" else model


def scramble(network):
    """So that only a load can give it the right weights."""
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(1)
    return network


def loop(layout, model="llama", load=None, save=None, until=5, has_state=False):
    """As the jobs of jobs.py. Also gives the state at the end."""
    network, answer = MODELS[model](), {"losses": {}}
    outer = wrapped(layout, scramble(network) if load else network)
    optimizer, scheduler = jobs.optimizer_of(network)
    torch.manual_seed(dist.get_rank() + 100 * bool(load))
    if has_state:
        jobs.steps_of(outer, optimizer, scheduler, 1, {"losses": {}}, None)
    if load:
        answer["resumed"] = of_all_ranks(training.resume(load, outer, optimizer, scheduler=scheduler))
        answer |= jobs.held_by_torch(network, optimizer)

    def on_save():
        if save:
            training.save(save, outer, optimizer, step=jobs.SAVE_AT, scheduler=scheduler, extra={"epoch": 7})
            answer.update(jobs.held_by_torch(network, optimizer))

    jobs.steps_of(outer, optimizer, scheduler, until, answer, on_save)
    return answer | {"end": jobs.held_by_torch(network, optimizer)}


def interrupted(out, layout):
    """With an evaluation just before the save and before the resume. Gives both runs' weights at the end."""
    ends = []
    for is_resumed in (False, True):
        network = scramble(llama()) if is_resumed else llama()
        model = wrapped("ddp" if layout == "zero redundancy" else layout, network)
        kind = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
        optimizer = (kind if layout == "zero redundancy" else torch.optim.AdamW)(jobs.groups_of(network), lr=0.01)
        for step in range(2 * is_resumed, 4):
            if step == 2:
                with torch.no_grad():
                    jobs.loss_of(model, 9)
                training.resume(out, model, optimizer) if is_resumed else training.save(out, model, optimizer, step=2)
            jobs.loss_of(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        ends.append({name: jobs.whole(tensor) for name, tensor in network.state_dict().items()})
    return ends


def out_of_step(out):
    """For each way in which the ranks' calls can differ, what every rank is told. Then the run's checkpoints."""
    network, rank = llama(), dist.get_rank()
    optimizer, stage = jobs.optimizer_of(network)[0], llama(mlp_bias=rank == 1)
    training.save(out, network, optimizer, step=1)
    calls = {
        "optimizer": lambda: training.resume(out, network, None if rank else optimizer),
        "path": lambda: training.resume(None if rank else out, network, optimizer),
        "step": lambda: training.save(out, network, optimizer, step=2 + rank),
        "extra": lambda: training.save(out, network, optimizer, step=2, extra=None if rank else 5),
        "stages": lambda: training.save(out, stage, jobs.optimizer_of(stage)[0], step=2),
    }
    told = {name: of_all_ranks(outcome(call)) for name, call in calls.items()}
    training.save(out, scramble(network) if rank else network, optimizer, step=5, keep=1)
    network.lm_head.weight.tensor_model_parallel = True
    told["slices"] = of_all_ranks(outcome(lambda: training.save(out, network, optimizer, step=6)))
    return told, sorted(os.listdir(out))


def stock_load(load):
    """With nothing of ours."""
    network = wrapped("fsdp2", scramble(llama()))
    optimizer, scheduler = jobs.optimizer_of(network)
    weights, moments = jobs.get_state_dict(network, optimizer)
    jobs.dcp.load(state := {"model": weights, "optimizer": moments}, checkpoint_id=load)
    jobs.set_state_dict(network, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    scheduler.load_state_dict(torch.load(f"{load}/scheduler.pt"))
    answer = {"losses": {}} | jobs.held_by_torch(network, optimizer)
    return jobs.steps_of(network, optimizer, scheduler, 5, answer, None)


def accelerated(load=None, save=None):
    """Accelerate's own `save_state`, and `resume` into what it has prepared."""
    accelerator, network, answer = accelerate.Accelerator(cpu=True), llama(), {"losses": {}}
    own, scheduler = jobs.optimizer_of(scramble(network) if load else network)
    model, optimizer = accelerator.prepare(network, own)
    prepared = accelerator.prepare_scheduler(scheduler)
    if load:
        answer["resumed"] = of_all_ranks(training.resume(load, model, optimizer, scheduler=prepared))
        answer |= jobs.held_by_torch(network, own)

    def on_save():
        accelerator.save_state(save)
        answer.update(jobs.held_by_torch(network, own))

    jobs.steps_of(model, optimizer, scheduler, 5, answer, on_save)
    return answer | {"end": jobs.held_by_torch(network, own)}


def outcome(work):
    try:
        work()
    except shardmend.ShardmendError as error:
        return {"error": str(error), "ids": [finding.id for finding in error.findings]}
    return None


def refused(load, fault):
    """What each rank is told, and whether its weights are still its own."""
    network = scramble(llama(mlp_bias=fault == "other model on rank 1" and dist.get_rank() == 1))
    model, optimizer = network, jobs.optimizer_of(network)[0]
    if fault == "sharded after the optimizer was built":
        wrapped("fsdp2", network)
    elif fault == "damaged":
        optimizer = jobs.optimizer_of(wrapped("fsdp2", network))[0]
    elif fault == "deepspeed":
        settings = jobs.zero_config(2, train_micro_batch_size_per_gpu=1)
        model, optimizer = deepspeed.initialize(model=network, optimizer=optimizer, config=settings)[:2]
    before = [jobs.whole(parameter) for parameter in network.parameters()]
    told = outcome(lambda: training.resume(load, model, optimizer))
    is_unchanged = all(map(torch.equal, before, map(jobs.whole, network.parameters())))
    return of_all_ranks(told | {"unchanged": is_unchanged})


def resident_bytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def host_memory(out):
    """What each way to load needs at its peak on each rank, as a share of the state that the optimizer has anyway."""
    network = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(6)))
    optimizer, files = torch.optim.AdamW(network.parameters()), [f"{out}/model.pt", f"{out}/optimizer.pt"]
    network(torch.ones(2048)).sum().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        for holder, file in zip((network, optimizer), files, strict=True):
            torch.save(holder.state_dict(), file)
    state_bytes = 2 * sum(parameter.nbytes for parameter in network.parameters())

    def share(load):
        dist.barrier()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        live_bytes = resident_bytes("VmRSS")
        load()
        return of_all_ranks((resident_bytes("VmHWM") - live_bytes) / state_bytes)

    ours = share(lambda: training.resume(out, network, optimizer))
    return {"ours": ours, "stock": share(lambda: optimizer.load_state_dict(torch.load(files[1])))}


def by_hand(load, mistake, guarded):
    """Two ways to lose the optimizer's state. Gives the weights' distance between ranks, and what a save does."""
    network = llama()
    network.load_state_dict(torch.load(f"{load}/pytorch_model.bin"))
    optimizer = jobs.optimizer_of(network)[0]
    if mistake == "before sharding" or dist.get_rank() == 0:
        optimizer.load_state_dict(torch.load(f"{load}/optimizer.pt"))
    model = wrapped("fsdp2" if mistake == "before sharding" else "ddp", network)
    for group, fresh in zip(optimizer.param_groups, jobs.groups_of(network), strict=True):
        group["params"] = fresh["params"]  # as Accelerate's `prepare` does
    guard = training.Guard(model, optimizer) if guarded else None

    def steps():
        for step in range(2, 5):
            (loss := jobs.loss_of(model, step)).backward()
            guard and guard.check(loss)
            optimizer.step()
            optimizer.zero_grad()

    answer = {"told": of_all_ranks(outcome(steps))}
    first, second = of_all_ranks(jobs.whole(network.lm_head.weight))
    try:
        optimizer.state_dict()
    except KeyError:
        answer["save"] = "KeyError"
    return answer | {"apart": ((first - second).norm() / first.norm()).item()}


def trainer(out, kill_at=None, nan_at=None, **changes):
    """A job that is simply started again after a failure. `kill_at` is a step in whose save all ranks die."""
    settings = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "optim": "adamw_torch"}
    quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False, "ddp_backend": "gloo"}
    options = jobs.trainer_backend(changes.pop("backend", "ddp"), changes.pop("config", ()))
    batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(out, **settings | batch | quiet | options | changes)
    rows, callback = [{"input_ids": row, "labels": row} for row in jobs.ROWS], training.ShardmendCallback()
    job = transformers.Trainer(model=MODELS["dropout"](), args=arguments, train_dataset=rows, callbacks=[callback])
    stock = torch.save

    def save(value, path, **options):
        stock(value, path, **options)
        if str(path).endswith(f"checkpoint-{kill_at}/optimizer.pt"):
            os.truncate(path, os.path.getsize(path) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save
    job.model.model.norm.register_forward_hook(
        lambda _, __, output: output / (job.state.global_step + 1 != nan_at or dist.get_rank() == 0)
    )
    with contextlib.suppress(training.TrainingFault):
        job.train(resume_from_checkpoint=(start := shardmend.latest(out)))
    weights = {name: jobs.whole(tensor) for name, tensor in job.model.state_dict().items()}
    return {"start": start, "weights": weights, "findings": callback.findings}


def decoupled(out):
    """Train with a checkpoint writer that finishes each save during the next step. Returns the callback's findings."""
    writer = {"writer": {"type": "python", "decoupled": True, "data_parallel": "machine"}}
    config = {"checkpoint": writer, "zero": {"stage3_gather_16bit_weights_on_model_save": True}}
    settings = {"max_steps": 4, "save_steps": 2, "optim": "adamw_torch", "report_to": [], "ddp_backend": "gloo"}
    arguments = transformers.TrainingArguments(out, **settings, **jobs.trainer_backend(3, config))
    rows, callback = [{"input_ids": row, "labels": row} for row in jobs.ROWS], training.ShardmendCallback()
    job = transformers.Trainer(model=llama(), args=arguments, train_dataset=rows, callbacks=[callback])
    job.train()
    job.model_wrapped.destroy()
    return [finding for finding in callback.findings if finding.severity != "note"]
