"""After `reshard --lr-scale X`, the stock frameworks take each later step at X times the rate of the original run."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.optim import lr_scheduler, swa_utils

import shardmend
import shardmend.training

SCALE, RATE, SAVE_AT, LAST_STEP = 0.25, 0.01, 3, 14


def two_phases(optimizer):
    return [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 9, 1e-3)]


TORCH_SCHEDULERS = {
    "LambdaLR": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda optimizer: lr_scheduler.MultiplicativeLR(optimizer, lambda _: 0.9),
    "StepLR": lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
    "MultiStepLR": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 6]),
    "ConstantLR": lr_scheduler.ConstantLR,
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "PolynomialLR": lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 20, 1.5),
    "CosineAnnealingLR": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 6, 1e-3),
    "CosineAnnealingWarmRestarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5, 1, 1e-3),
    "CyclicLR": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 1e-3, 0.1, 4),
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 20),
    "ReduceLROnPlateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=3, min_lr=5e-4),
    "SequentialLR": lambda optimizer: lr_scheduler.SequentialLR(optimizer, two_phases(optimizer), [5]),
    "ChainedScheduler": lambda optimizer: lr_scheduler.ChainedScheduler(two_phases(optimizer)),
    "SWALR": lambda optimizer: swa_utils.SWALR(optimizer, 1e-3),
}
TRANSFORMERS_SETTINGS = {
    "cosine_with_min_lr": {"min_lr": 1e-3},
    "cosine_warmup_with_min_lr": {"min_lr": 1e-3},
    "warmup_stable_decay": {"num_decay_steps": 5},
    "greedy": {"patience": 1, "min_lr": 9e-3},
}


class WithFloor(lr_scheduler.LRScheduler):
    floor = None

    def get_lr(self):
        self.floor = 1e-3
        return [max(self.floor, rate / (1 + self.last_epoch)) for rate in self.base_lrs]


class Run:
    def __init__(self, make_scheduler, rate=RATE, make_optimizer=torch.optim.AdamW, **settings):
        self.model = torch.nn.Linear(3, 2)
        groups = [{"params": [self.model.weight]}, {"params": [self.model.bias], "lr": rate and 2 * rate}]
        self.optimizer = make_optimizer(groups, lr=rate, **settings)
        self.scheduler = make_scheduler and make_scheduler(self.optimizer)

    def train(self, steps):
        """Return the rates at which each step was taken."""
        rates = []
        for _ in range(steps):
            rates.append([float(group["lr"] or 0) for group in self.optimizer.param_groups])
            self.model(torch.ones(3)).sum().backward()
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step(*[1.0] * hasattr(self.scheduler, "patience"))
        return np.array(rates)

    def save(self, path, names=("model", "optimizer", "scheduler")):
        self.train(SAVE_AT)
        torch.save({name: getattr(self, name).state_dict() for name in names}, path)
        return path


def assert_scales(make_run, tmp_path, to=None):
    run = make_run()
    source = run.save(tmp_path / "state.pt")
    result = shardmend.reshard(source, tmp_path / "out", to=to, lr_scale=SCALE, sync=False)
    resumed = make_run()
    exec(str(result.resume), vars(resumed) | {"torch": torch, "shardmend": shardmend})
    np.testing.assert_allclose(resumed.train(LAST_STEP), SCALE * run.train(LAST_STEP), rtol=1e-5, atol=1e-12)


def test_the_sweep_has_every_scheduler_of_torch():
    assert set(lr_scheduler.__all__) - set(TORCH_SCHEDULERS) == {"LRScheduler"}


@pytest.mark.parametrize("to", [None, "dcp"])
@pytest.mark.parametrize("name", TORCH_SCHEDULERS)
def test_each_scheduler_of_torch_is_scaled(name, to, tmp_path):
    assert_scales(lambda: Run(TORCH_SCHEDULERS[name]), tmp_path, to)


@pytest.mark.parametrize("name", [kind.value for kind in transformers.SchedulerType])
def test_each_scheduler_of_transformers_is_scaled(name, tmp_path):
    def make_scheduler(optimizer):
        return transformers.get_scheduler(name, optimizer, 5, LAST_STEP, TRANSFORMERS_SETTINGS.get(name))

    assert_scales(lambda: Run(make_scheduler), tmp_path, "torch")


@pytest.mark.parametrize("to", [None, "torch"])
def test_rates_that_are_tensors_are_scaled(to, tmp_path):
    assert_scales(lambda: Run(TORCH_SCHEDULERS["LambdaLR"], torch.tensor(RATE)), tmp_path, to)


def test_a_file_keeps_its_name_and_all_but_its_rates_whatever_the_optimizer(tmp_path, cli):
    run = Run(TORCH_SCHEDULERS["LambdaLR"], RATE, transformers.Adafactor, relative_step=False)
    source = run.save(tmp_path / "last.pt")
    answer = cli("reshard", source, tmp_path / "out", "--lr-scale", SCALE)
    assert str(tmp_path / "out/last.pt") in answer.out.rpartition("Resume: ")[2]
    old, new = torch.load(source), torch.load(tmp_path / "out/last.pt")
    torch.testing.assert_close(new["model"], old["model"], rtol=0, atol=0)
    torch.testing.assert_close(new["optimizer"]["state"], old["optimizer"]["state"], rtol=0, atol=0)
    assert new["scheduler"]["base_lrs"] == [SCALE * RATE, 2 * SCALE * RATE]
    assert shardmend.check(tmp_path / "out").resumable


def test_a_run_without_a_scheduler_is_scaled_with_a_warning(tmp_path, cli):
    source = Run(None).save(tmp_path / "state.pt", ["model", "optimizer"])
    answer = cli("reshard", source, tmp_path / "out", "--to", "torch", "--lr-scale", SCALE)
    assert "0.01 -> 0.0025" in answer.out
    assert "has no scheduler" in answer.out
    resumed = Run(None)
    exec(answer.out.rpartition("Resume: ")[2], vars(resumed) | {"torch": torch})
    assert resumed.train(2).tolist() == [[SCALE * RATE, 2 * SCALE * RATE]] * 2


@pytest.mark.parametrize(
    ("make_run", "saves_scheduler", "reason"),
    [
        (lambda: Run(WithFloor), True, "whether its 'floor' is a rate"),
        (lambda: Run(lr_scheduler.LinearLR), False, "whose state was not saved"),
        (lambda: Run(None, make_optimizer=torch.optim.Rprop), False, "Rprop"),
        (lambda: Run(None, None, transformers.Adafactor), False, "relative_step"),
    ],
)
def test_a_rate_that_would_not_hold_is_refused(make_run, saves_scheduler, reason, tmp_path, cli):
    source = make_run().save(tmp_path / "state.pt", ["model", "optimizer", *["scheduler"] * saves_scheduler])
    answer = cli("reshard", source, tmp_path / "out", "--lr-scale", SCALE)
    assert answer.code == 2
    assert reason in " ".join(answer.err.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("scale", ["0", "-1", "nan", "inf"])
def test_a_scale_that_is_not_a_positive_number_is_refused(scale, tmp_path, cli):
    answer = cli("reshard", tmp_path, tmp_path / "out", "--lr-scale", scale)
    assert answer.code == 2
    assert "a number above 0" in answer.err


def test_a_scheduler_that_accelerate_saves_as_a_custom_object_is_scaled(tmp_path):
    from accelerate import Accelerator

    def prepared():
        run, accelerator = Run(TORCH_SCHEDULERS["LambdaLR"]), Accelerator(cpu=True)
        accelerator.prepare(run.model, run.optimizer)
        accelerator.register_for_checkpointing(run.scheduler)
        return run, accelerator

    run, accelerator = prepared()
    run.train(SAVE_AT)
    accelerator.save_state(tmp_path / "state")
    result = shardmend.reshard(tmp_path / "state", tmp_path / "out", lr_scale=SCALE, sync=False)
    resumed, accelerator = prepared()
    exec(str(result.resume), {"accelerator": accelerator})
    np.testing.assert_allclose(resumed.train(3), SCALE * run.train(3))


OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}
WARMUP = {"warmup_min_lr": 1e-3, "warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}
COSINE = {"warmup_num_steps": "auto", "total_num_steps": "auto"}


@pytest.mark.parametrize(
    ("backend", "config"),
    [
        ("ddp", {}),
        ("fsdp", {}),
        (2, {}),
        (3, {"scheduler": {"type": "WarmupDecayLR", "params": WARMUP}}),
        (1, OPTIMIZER | {"scheduler": {"type": "WarmupCosineLR", "params": COSINE}}),
    ],
)
def test_the_trainer_resumes_at_the_scaled_rate(backend, config, train, tmp_path, cli):
    job = {"backend": backend, "config": config, "micro_batch": 2, "accumulation": 1, "warmup_steps": 3}
    run = train(1, "trainer", out=tmp_path / "run", **job)
    # Two scales multiply, and a later reshard keeps them.
    shardmend.reshard(tmp_path / "run/checkpoint-2", tmp_path / "once", lr_scale=0.5, sync=False)
    shardmend.reshard(tmp_path / "once", tmp_path / "twice", lr_scale=SCALE / 0.5, sync=False)
    result = shardmend.reshard(tmp_path / "twice", tmp_path / "out", sync=False)
    assert cli("doctor", result.path, "--json").json["resume"] == str(result.resume).partition("  #")[0]
    resumed = train(1, "trainer", out=tmp_path / "more", line=str(result.resume), **job)
    np.testing.assert_allclose(resumed["rates"], SCALE * np.array(run["rates"][2:]))


@pytest.mark.parametrize(
    ("kind", "rates", "others"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.001, "warmup_max_lr": 0.01}, {"warmup_num_steps": 5}),
        ("OneCycle", {"cycle_min_lr": 0.001, "cycle_max_lr": 0.01}, {"cycle_first_step_size": 4}),
    ],
)
def test_deepspeeds_scheduler_needs_the_new_rates_in_the_config(kind, rates, others, train, tmp_path, cli):
    def config(scale):
        scaled = {key: scale * rate for key, rate in rates.items()}
        return {
            "scheduler": {"type": kind, "params": scaled | others},
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 20_000},
        }

    run = train(1, "zero_rates", config=config(1), save=tmp_path / "run")
    command = ("reshard", tmp_path / "run", tmp_path / "out", "--lr-scale", SCALE)
    refusal = cli(*command)
    assert refusal.code == 2
    assert f"{list(rates)[1]} to 0.0025" in " ".join(refusal.err.split())
    assert cli(*command, "--to", "dcp").code == 2
    (tmp_path / "ds.json").write_text(json.dumps(config(SCALE)))
    assert cli(*command, "--config", tmp_path / "ds.json").code == 0
    resumed = train(1, "zero_rates", config=config(SCALE), load=tmp_path / "out")
    np.testing.assert_allclose(resumed, SCALE * np.array(run[2:]))
