"""Lists of optimizers and schedulers, and what `resume` sets in a live optimizer."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardmend
from shardmend import ShardmendError
from shardmend.training import resume, save

from support.oracle import assert_same


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def steps(model, optimizers, schedulers=()):
    for _ in range(3):
        (model(torch.eye(4)) - 1).square().mean().backward()
        for stepped in (*optimizers, *schedulers):
            stepped.step()
        model.zero_grad()
    return model.state_dict()


def muon_and_adamw(seed):
    model = network(seed)
    biases = [{"params": [model[0].bias]}, {"params": [model[2].bias], "lr": 0.05}]
    optimizers = [optim.Muon([model[0].weight, model[2].weight], 0.02), optim.AdamW(biases, 0.01)]
    cosine = optim.lr_scheduler.CosineAnnealingLR(optimizers[0], 10)
    return model, optimizers, [cosine, optim.lr_scheduler.LambdaLR(optimizers[1], lambda step: 0.5**step)]


def by_save(folder, model, optimizers, schedulers):
    return save(folder, model, optimizers, step=3, scheduler=schedulers)


def by_dcp(folder, model, optimizers, schedulers):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizers), strict=True))
    dcp.save(state | {"schedulers": [scheduler.state_dict() for scheduler in schedulers]}, checkpoint_id=folder)
    return folder


def in_one_file(folder, model, optimizers, schedulers):
    lists = {"optimizers": optimizers, "lr_schedulers": schedulers}
    state = {key: [own.state_dict() for own in held] for key, held in lists.items()}
    torch.save(state | {"model": model.state_dict()}, folder / "last.pt")
    return folder


def in_five_files(folder, model, optimizers, schedulers):
    files = [folder / f"{letter}.pt" for letter in "abcde"]
    for file, held in zip(files, (model, *optimizers, *schedulers), strict=True):
        torch.save(held.state_dict(), file)
    return files


@pytest.mark.parametrize(
    ("write", "order"), [(by_save, 1), (by_save, -1), (by_dcp, 1), (in_one_file, 1), (in_five_files, 1)]
)
def test_muon_with_adamw_goes_on_bit_for_bit(write, order, tmp_path):
    steps(*(first := muon_and_adamw(0)))
    path = write(tmp_path, *first)
    model, optimizers, schedulers = muon_and_adamw(1)
    assert resume(path, model, optimizers[::order], scheduler=schedulers[::order]).step == 3
    assert_same(steps(model, optimizers, schedulers), steps(*first))


def test_a_part_of_the_lists_is_refused(tmp_path):
    steps(*(first := muon_and_adamw(0)))
    by_save(tmp_path, *first)
    model, optimizers, schedulers = muon_and_adamw(1)
    with pytest.raises(ShardmendError, match="pass them as a list"):
        resume(tmp_path, model, optimizers[0])
    with pytest.raises(ShardmendError, match="2 schedulers, and the call passes 1"):
        resume(tmp_path, model, optimizers, scheduler=schedulers[0])


def test_two_optimizers_of_one_parameter_are_refused(tmp_path):
    model = network(0)
    with pytest.raises(ShardmendError, match="hold the same parameter"):
        save(tmp_path, model, [optim.SGD(model.parameters()), optim.Adam([model[0].bias])], step=1)


def saved_with(folder, model, optimizer, change):
    state = copy.deepcopy(optimizer.state_dict())
    change(state)
    torch.save({"model": model.state_dict(), "optimizer": state}, folder / "last.pt")


@pytest.mark.parametrize("stored", [{}, {"decoupled_weight_decay": False}])
def test_adamw_stays_adamw_and_keeps_the_settings_that_were_not_stored(stored, tmp_path):
    def forget(state):
        for key in ("decoupled_weight_decay", "eps", "weight_decay"):
            del state["param_groups"][0][key]
        state["param_groups"][0] |= stored

    first, second = network(0), network(1)
    old, new = (optim.AdamW(model.parameters(), 0.01, eps=0.1, weight_decay=0.3) for model in (first, second))
    steps(first, [old])
    saved_with(tmp_path, first, old, forget)
    resume(tmp_path, second, new)
    assert_same(steps(second, [new]), steps(first, [old]))


def test_a_group_that_was_not_saved_keeps_its_own_rate_under_a_scheduler(tmp_path):
    model = network(0)
    model[2].requires_grad_(False)
    optimizer = optim.AdamW(model[0].parameters(), 0.1)
    save(tmp_path, model, optimizer, step=0, scheduler=optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1))
    optimizer = optim.AdamW([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.007}])
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    resume(tmp_path, model, optimizer, scheduler=scheduler)
    steps(model, [optimizer], [scheduler])
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.007]


class CountsInTensors(optim.Optimizer):
    """Another library's optimizer, whose kernel needs an int64 tensor."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            count = self.state[parameter].setdefault("step", torch.tensor(0)).add_(1)
            parameter.sub_(parameter.grad / count, alpha=self.param_groups[0]["lr"])


@pytest.mark.parametrize("stored", [int, float, lambda step: torch.tensor(float(step))], ids=["int", "float", "tensor"])
@pytest.mark.parametrize("kind", [optim.AdamW, transformers.Adafactor, CountsInTensors])
def test_the_step_gets_the_type_that_the_live_optimizer_uses(kind, stored, tmp_path):
    def convert(state):
        for held in state["state"].values():
            held["step"] = stored(held["step"])

    first, second = network(0), network(1)
    old, new = kind(first.parameters()), kind(second.parameters())
    steps(first, [old])
    saved_with(tmp_path, first, old, convert)
    resume(tmp_path, second, new)
    assert repr(new.state[second[0].bias]["step"]) == repr(old.state[first[0].bias]["step"])
    assert_same(steps(second, [new]), steps(first, [old]))


def test_moments_without_a_count_of_steps_are_refused(tmp_path):
    def forget(state):
        for held in state["state"].values():
            del held["step"]

    model = network(0)
    steps(model, [optimizer := optim.AdamW(model.parameters())])
    saved_with(tmp_path, model, optimizer, forget)
    with pytest.raises(ShardmendError, match="did not count the steps"):
        resume(tmp_path, model, optim.AdamW(model.parameters()))


def with_transformers_schedule(seed):
    model = network(seed)
    optimizer = optim.AdamW([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.05}], 0.01)
    return model, [optimizer], [transformers.get_cosine_schedule_with_warmup(optimizer, 2, 10)]


@pytest.mark.parametrize("layout", [None, "dcp", "torch"])
def test_a_transformers_schedule_resumes_although_dcp_leaves_out_its_lambdas(layout, tmp_path):
    steps(*(first := with_transformers_schedule(0)))
    path = by_dcp(tmp_path / "saved", *first)
    model, (optimizer,), (scheduler,) = second = with_transformers_schedule(1)
    if layout:
        names = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        line = str(shardmend.reshard(path, tmp_path / "out", to=layout).resume)
        exec(line, names | {"torch": torch, "shardmend": shardmend})
    else:
        resume(path, model, optimizer, scheduler=scheduler)
    assert_same(steps(*second), steps(*first))


def test_what_a_script_noted_in_a_group_comes_back_as_from_load_state_dict(tmp_path):
    model = network(0)
    steps(model, [optimizer := optim.AdamW(model.parameters())])
    optimizer.param_groups[0] |= {"base_lr": 0.5, "tokens_seen": 1200}
    save(tmp_path, model, optimizer, step=3)
    stock, ours = optim.AdamW(model.parameters()), optim.AdamW(model.parameters())
    stock.load_state_dict(optimizer.state_dict())
    resume(tmp_path, model, ours)
    assert ours.state_dict()["param_groups"] == stock.state_dict()["param_groups"]


def test_an_adam_without_bias_correction_does_not_silently_become_torchs(tmp_path):
    model = network(0)
    steps(model, [optimizer := optim.AdamW(model.parameters())])
    saved_with(tmp_path, model, optimizer, lambda state: state["param_groups"][0].update(bias_correction=False))
    findings = resume(tmp_path, model, optim.AdamW(model.parameters())).findings
    assert [found.severity for found in findings if "no bias correction" in found.message] == ["warning"]


def under_own_keys(folder, model, optimizers, schedulers):
    """The schedulers are in the other order than their optimizers."""
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizers), strict=True))
    state |= {f"sched_{index}": scheduler.state_dict() for index, scheduler in enumerate(reversed(schedulers))}
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    dcp.save({"app": state | {"amp": scaler.state_dict()}}, checkpoint_id=folder)


@pytest.mark.parametrize("layout", [None, "dcp", "torch"])
@pytest.mark.parametrize("build", [with_transformers_schedule, muon_and_adamw])
def test_the_printed_line_restores_schedulers_and_a_scaler_under_any_keys(build, layout, cli, tmp_path):
    steps(*(first := build(0)))
    under_own_keys(path := tmp_path / "saved", *first)
    if layout:
        line = str(shardmend.reshard(path, tmp_path / "out", to=layout).resume)
    else:
        line = cli("doctor", path, "--json").json["resume"]
    model, optimizers, schedulers = second = build(1)
    names = {"model": model, "scaler": torch.amp.GradScaler("cpu"), "torch": torch, "shardmend": shardmend}
    if len(optimizers) == 1:
        names |= {"optimizer": optimizers[0], "scheduler": schedulers[0]}
    else:
        names |= {"optimizers": optimizers, "schedulers": schedulers}
    exec(line, names)
    assert names["scaler"].get_scale() == 8
    assert_same(steps(*second), steps(*first))


def test_schedulers_under_own_keys_that_nothing_tells_apart_are_refused(tmp_path):
    def build():
        model = network(0)
        optimizers = [optim.AdamW(model[index].parameters()) for index in (0, 2)]
        return model, optimizers, [optim.lr_scheduler.StepLR(own, 10 + index) for index, own in enumerate(optimizers)]

    steps(*(first := build()))
    under_own_keys(tmp_path, *first)
    model, optimizers, schedulers = build()
    with pytest.raises(ShardmendError, match="which is which"):
        resume(tmp_path, model, optimizers, scheduler=schedulers)


def test_optimizers_of_two_kinds_are_not_written_for_one_engine(tmp_path):
    model = network(0)
    optimizers = [optim.SGD(model[0].parameters(), momentum=0.9), optim.AdamW(model[2].parameters())]
    steps(model, optimizers)
    path = by_save(tmp_path / "run", model, optimizers, None)
    with pytest.raises(ShardmendError, match="a DeepSpeed engine has only one"):
        shardmend.reshard(path, tmp_path / "out", to="zero2", ranks=1)
