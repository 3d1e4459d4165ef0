"""Jobs for ranks.py that save and resume extra state and several optimizers."""

import os

import jobs
import torch
import torch.distributed as dist
from common import llama
from loops import of_all_ranks, outcome, scramble, wrapped
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from shardmend import training

TABLE = torch.arange(35.0).view(5, 7)


def gathered(module):
    return {name: jobs.whole(tensor) for name, tensor in module.state_dict().items()}


class Loader:
    """A data loader whose position is its rank's own."""

    position = None

    def state_dict(self):
        return {"epoch": 3, "position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Run:
    """Muon for the layers' matrices and AdamW for the rest, each with a schedule, and an average of the weights."""

    def __init__(self, layout, is_new=False):
        self.network, self.ema = (scramble(llama()) if is_new else llama() for _ in range(2))
        self.model = wrapped(layout, self.network)
        if layout == "fsdp2":
            wrapped(layout, self.ema)
        named = dict(self.network.named_parameters())
        hidden = [named.pop(name) for name in list(named) if "proj" in name]
        self.optimizers = [torch.optim.Muon(hidden, 0.02), torch.optim.AdamW(named.values(), 0.01)]
        rates = zip(self.optimizers, (0.5, 0.9), strict=True)
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(*pair) for pair in rates]

    def train(self, steps):
        guard = training.Guard(self.model, self.optimizers, every=1)
        for step in steps:
            (loss := jobs.loss_of(self.model, step)).backward()
            guard.check(loss)
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            for average, parameter in zip(self.ema.parameters(), self.network.parameters(), strict=True):
                average.detach().lerp_(parameter.detach(), 0.1)
        guard.close()
        assert guard.findings == []
        return {"weights": gathered(self.network), "ema": gathered(self.ema)}


def saved(out):
    """Save at step 2 under FSDP2. Returns the state then, and that at step 4."""
    run, loader, rank = Run("fsdp2"), Loader(), dist.get_rank()
    then, loader.position = run.train(range(2)), 10 + rank
    table = distribute_tensor(TABLE, run.network.lm_head.weight.device_mesh, [Shard(1)])
    extra = {
        "ema": run.ema,
        "nested": [{7: (table, "text")}],
        "loader": loader,
        "order": torch.arange(4).roll(rank),
        "seen": 5,
        f"only on {rank}": rank,
    }
    training.save(out, run.model, run.optimizers, step=2, scheduler=run.schedulers, extra=extra)
    return {"then": then, "end": run.train(range(2, 4))}


def resumed(load, layout):
    """Resume in each of the ways that a script can get its extra state back."""
    run, answer = Run(layout, is_new=True), {}
    told = training.resume(load, run.model)
    run.ema.load_state_dict(told.extra.pop("ema"))
    table, text = told.extra.pop("nested")[0][7]
    answer["by hand"] = {"ema": gathered(run.ema), "table": jobs.whole(table), "text": text}
    answer["told"] = of_all_ranks(told)

    run, loader = Run(layout, is_new=True), Loader()
    answer["loader"] = outcome(lambda: training.resume(load, run.model, extra={"loader": loader}))
    answer["positions"] = of_all_ranks(loader.position)

    training.resume(load, run.model, run.optimizers, scheduler=run.schedulers, extra={"ema": run.ema})
    return answer | {"then": run.train([]), "end": run.train(range(2, 4))}


def stock_load(load):
    """Load both optimizers with nothing of ours, and go on."""
    run = Run("fsdp2", is_new=True)
    state = dict(zip(("model", "optimizer"), jobs.get_state_dict(run.model, run.optimizers), strict=True))
    jobs.dcp.load(state, checkpoint_id=load)
    jobs.set_state_dict(run.model, run.optimizers, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for scheduler, own in zip(run.schedulers, torch.load(f"{load}/scheduler.pt"), strict=True):
        scheduler.load_state_dict(own)
    return run.train(range(2, 4))


def refused(out):
    """Return what every rank is told for each extra that cannot be saved, and whether anything was written."""
    model, rank = torch.nn.Linear(2, 2), dist.get_rank()
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("outer", "inner"))
    extras = {
        "object": object() if rank else 0,
        "partial": DTensor.from_local(TABLE, mesh["outer"], [Partial()]),
        "one rank": DTensor.from_local(TABLE, mesh["outer"], [Shard(0)]) if rank == 0 else None,
        "meshes": DTensor.from_local(TABLE + rank, mesh["inner"], [Shard(0)]),
    }
    optimizer, told = torch.optim.SGD(model.parameters()), {}
    for name, value in extras.items():
        told[name] = of_all_ranks(outcome(lambda v=value: training.save(out, model, optimizer, step=1, extra={"x": v})))
    return told, os.path.exists(out)


class Scaled(torch.nn.Linear):
    """Keeps a history of any length, as an fp8 layer does."""

    history = ()

    def get_extra_state(self):
        return torch.tensor(self.history, dtype=torch.uint8)

    def set_extra_state(self, state):
        self.history = state.tolist()


def module_state(out, save):
    model = Scaled(2, 2)
    if save:
        torch.manual_seed(0)
        model.reset_parameters()
        model.history = [dist.get_rank()] * (2 + dist.get_rank())
        training.save(out, model, torch.optim.SGD(model.parameters()), step=1)
    training.resume(out, model := Scaled(2, 2))
    return of_all_ranks(model.history)


class Divided(torch.optim.Optimizer):
    """Each rank updates every other parameter and broadcasts it, as the distributed form of Muon does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            owner = index % dist.get_world_size()
            if owner == dist.get_rank():
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter.sub_(momentum.lerp_(parameter.grad, 0.5), alpha=0.01)
            dist.broadcast(parameter.data, owner)


def divided(out):
    """Return the last weights and the guards' findings of a run that never stops, and of one that stops twice."""
    ends, findings = [], []
    for segments in ([range(6)], [range(2), range(2, 4), range(4, 6)]):
        for steps in segments:
            model = wrapped("ddp", scramble(llama()) if steps[0] else llama())
            optimizer = Divided(model.parameters())
            training.resume(out if steps[0] else None, model, optimizer)
            guard = training.Guard(model, optimizer, every=1)
            for step in steps:
                jobs.loss_of(model, step).backward()
                guard.check()
                optimizer.step()
                optimizer.zero_grad()
            findings += guard.findings
            if len(segments) > 1:
                training.save(out, model, optimizer, step=steps[-1] + 1, keep=1)
        ends.append(gathered(model))
    return ends, findings


def accelerated(out):
    """Resume two optimizers and schedulers from Accelerate's `save_state`. Returns both runs' ends."""
    accelerator, first, second = jobs.accelerate.Accelerator(cpu=True), Run("plain"), Run("plain", is_new=True)
    accelerator.prepare(first.model, *first.optimizers, *first.schedulers)
    first.train(range(2))
    accelerator.save_state(out)
    training.resume(out, second.model, second.optimizers, scheduler=second.schedulers)
    return first.train(range(2, 4))["weights"], second.train(range(2, 4))["weights"]
