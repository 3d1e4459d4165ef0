"""A setting, a group or a dtype is copied, derived from the files, or refused. It is never guessed."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import shardmend
from shardmend import training
from shardmend.models import fp32_modules
from shardmend.models.weight_decay import decayed_by_name

from support import faults
from support.oracle import DATA


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3))


def train(model, optimizer, steps=3):
    for _ in range(steps):
        (model(torch.eye(4)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def save_run(folder, build, change=lambda state: None, **others):
    """Save a run after three steps, with `change` made to its optimizer's state. Return its weights after six."""
    model = network()
    optimizer = build(model.named_parameters())
    train(model, optimizer)
    folder.mkdir()
    for name, state in {"pytorch_model.bin": model.state_dict(), "optimizer.pt": optimizer.state_dict()}.items():
        torch.save(state, folder / name)
    for name, state in others.items():
        torch.save(state, folder / f"{name}.pt")
    faults.resave(folder / "optimizer.pt", change)
    return train(model, optimizer)


def load_files(folder, model, optimizer):
    model.load_state_dict(torch.load(folder / "pytorch_model.bin"))
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))


def load_dcp(folder, model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    dcp.load(state := {"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


LOADERS = [("torch", load_files), ("dcp", load_dcp), ("torch", training.resume), ("dcp", training.resume)]


def resumed_weights(folder, build, load):
    model = network()
    optimizer = build(model.named_parameters())
    load(folder, model, optimizer)
    return train(model, optimizer)


def as_fused_adam(state):
    """DeepSpeed's and Apex's Adams count in integers, and have none of torch's own settings."""
    for group in state["param_groups"]:
        for key in group.keys() - {"params", "param_names", "lr", "betas", "eps", "weight_decay"}:
            del group[key]
        group["bias_correction"] = True
    for values in state["state"].values():
        values["step"] = int(values["step"])


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize(("layout", "load"), LOADERS)
def test_an_adam_that_did_not_save_its_decay_mode_keeps_it(kind, layout, load, tmp_path):
    def build(parameters):
        return kind(parameters, 0.01, weight_decay=0.5)

    end = save_run(tmp_path / "in", build, as_fused_adam)
    shardmend.reshard(tmp_path / "in", tmp_path / "between", to="dcp")
    shardmend.reshard(tmp_path / "between", tmp_path / "out", to=layout)
    torch.testing.assert_close(resumed_weights(tmp_path / "out", build, load), end, rtol=0, atol=0)


class TypeCheckingOptimizer(torch.optim.Optimizer):
    """An optimizer that fails unless its step and its learning rate keep their types."""

    def __init__(self, parameters, make):
        super().__init__(parameters, {"lr": make(0.5)})
        self.make = make

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state.setdefault("step", self.make(0))
                assert type(state["step"]) is type(self.make(0))
                assert type(group["lr"]) is type(self.make(0.5))
                state["step"] += 1
                state["sum"] = state.get("sum", 0) + parameter.grad
                parameter -= group["lr"] * state["sum"] / state["step"]


MAKERS = {"number": lambda value: value, "tensor": lambda value: torch.tensor(float(value))}


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("through", ["zero2", "zero3", "dcp", "merge"])
@pytest.mark.parametrize(("layout", "load"), LOADERS[:2])
def test_a_step_and_a_rate_keep_their_types(make, through, layout, load, tmp_path):
    def build(parameters):
        return TypeCheckingOptimizer(parameters, MAKERS[make])

    end = save_run(tmp_path / "in", build)
    if through == "merge":
        shardmend.merge(tmp_path / "in", tmp_path / "between", as_="state-dict", optimizer=True)
    else:
        shardmend.reshard(tmp_path / "in", tmp_path / "between", to=through, ranks=2)
    shardmend.reshard(tmp_path / "between", tmp_path / "out", to=layout)
    torch.testing.assert_close(resumed_weights(tmp_path / "out", build, load), end, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["ds-cuda-z3-bf16-w2-fusedadam", "ds-z2-fp16-w3-offload"])
def test_a_rewritten_zero_checkpoint_has_the_settings_and_step_of_the_original(case, tmp_path):
    def inner_optimizer(folder):
        saved = torch.load(min(folder.glob("*/*optim_states.pt")), "cpu", weights_only=False)["optimizer_state_dict"]
        return saved.get("base_optimizer_state") or saved["optimizer_state_dict"]

    shardmend.reshard(DATA / case / "ckpt", tmp_path / "out")
    before, after = inner_optimizer(DATA / case / "ckpt"), inner_optimizer(tmp_path / "out")
    assert after["param_groups"] == [{"bias_correction": True} | group for group in before["param_groups"]]
    assert repr(after["state"][0]["step"]) == repr(before["state"][0]["step"])


def test_a_setting_that_json_cannot_hold_is_left_out_with_a_warning(tmp_path):
    save_run(tmp_path / "in", torch.optim.Adam, lambda state: state["param_groups"][0].update(kind=torch.bfloat16))
    result = shardmend.merge(tmp_path / "in", tmp_path / "out", as_="state-dict", optimizer=True)
    assert "kind" not in json.loads((tmp_path / "out/optimizer.json").read_text())["param_groups"][0]
    assert [finding.severity for finding in result.findings if "kind" in finding.message] == ["warning"]


def two_groups(parameters, **second):
    named = list(parameters)
    return torch.optim.AdamW([{"params": named[0::2]}, {"params": named[1::2], **second}], 0.01, weight_decay=0.1)


@pytest.mark.parametrize(
    ("build", "optimizer", "message"),
    [
        (lambda named: two_groups(named, weight_decay=0.0), {"type": "AdamW"}, "differ in weight_decay"),
        (lambda named: two_groups(named, lr=0.5), {"type": "AdamW"}, "differ in lr"),
        (lambda named: torch.optim.Adam(named, weight_decay=0.1), {"type": "Adam"}, "adam_w_mode"),
        (torch.optim.AdamW, {"type": "Adam", "params": {"adam_w_mode": False}}, "adam_w_mode"),
        (lambda named: torch.optim.AdamW(named, amsgrad=True), {"type": "AdamW"}, "amsgrad"),
        (lambda named: torch.optim.SGD(named, momentum=0.9), {"type": "AdamW"}, "was not"),
        (torch.optim.AdamW, {"type": "Muon"}, "Muon"),
    ],
)
def test_a_config_whose_optimizer_would_step_differently_is_refused(build, optimizer, message, tmp_path, cli):
    save_run(tmp_path / "in", build)
    (tmp_path / "in/trainer_state.json").write_text('{"global_step": 3}')
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "optimizer": optimizer}))
    answer = cli("reshard", tmp_path / "in", tmp_path / "out", "--ranks", 2, "--config", tmp_path / "ds.json")
    assert answer.code == 2
    assert message in " ".join(answer.err.split())
    assert not (tmp_path / "out").exists()


def test_a_group_without_momentum_is_not_taken_for_frozen(tmp_path):
    def build(parameters):
        named = list(parameters)
        return torch.optim.SGD([{"params": named[:2]}, {"params": named[2:], "momentum": 0}], 0.1, 0.9)

    end = save_run(tmp_path / "in", build)
    shardmend.reshard(tmp_path / "in", tmp_path / "zero", to="zero3", ranks=2)
    shardmend.reshard(tmp_path / "zero", tmp_path / "out", to="torch")
    torch.testing.assert_close(resumed_weights(tmp_path / "out", build, load_files), end, rtol=0, atol=0)


def save_flattened(folder, optimizer_of):
    model = network()
    optimizer = optimizer_of(model.named_parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    train(model, optimizer)
    weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    dcp.save({"model": weights, "optimizer": moments, "lr_scheduler": scheduler.state_dict()}, checkpoint_id=folder)
    return train(model, optimizer)


def test_flattened_groups_that_differ_only_in_a_tensor_stay_apart(tmp_path):
    def build(parameters):
        named = list(parameters)
        rates = torch.tensor(0.01), torch.tensor(0.1)
        return torch.optim.AdamW([{"params": named[:2], "lr": rates[0]}, {"params": named[2:], "lr": rates[1]}])

    end = save_flattened(tmp_path / "in", build)
    shardmend.reshard(tmp_path / "in", tmp_path / "out", to="torch")
    torch.testing.assert_close(resumed_weights(tmp_path / "out", build, load_files), end, rtol=0, atol=0)


def test_flattened_groups_with_equal_settings_are_refused(tmp_path):
    save_flattened(tmp_path / "in", two_groups)
    with pytest.raises(shardmend.ShardmendError, match="had 2 groups"):
        shardmend.reshard(tmp_path / "in", tmp_path / "out", to="torch")


def on_meta(model_type, **sizes):
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    config.num_hidden_layers = 2
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config)


@pytest.mark.parametrize(
    "model_type", ["bloom", "falcon", "gpt2", "vit", "llama", "qwen3", "bert", "mixtral", "qwen2_5_vl_text"]
)
def test_weight_decay_is_proved_as_the_trainer_applies_it(model_type):
    model = on_meta(model_type)
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    predicted = decayed_by_name(shapes, model.config.to_dict())
    assert predicted == {name: name in decayed for name in shapes}


def test_a_vector_that_may_or_may_not_be_a_layer_norms_is_not_guessed():
    shapes = {"visual.blocks.0.norm1.weight": (8,)}
    assert decayed_by_name(shapes, {"model_type": "new"}) == {"visual.blocks.0.norm1.weight": None}


@pytest.mark.parametrize("model_type", ["glm4_moe", "deepseek_v3", "gpt_oss", "t5", "llama"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_parameters_kept_in_fp32_are_those_that_deepspeed_keeps(model_type, dtype):
    from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern

    model = on_meta(model_type, first_k_dense_replace=1)
    names, pattern = list(model.state_dict()), keep_in_fp32_pattern(model, "auto", dtype)
    kept = {name for name in names if pattern and pattern.search(name)}
    is_fp16 = dtype == torch.float16
    assert (
        fp32_modules.matching_names(fp32_modules.family_patterns(model.config.to_dict(), is_fp16=is_fp16), names)
        == kept
    )
    assert fp32_modules.matching_names(fp32_modules.possible_patterns(names, is_fp16=is_fp16), names) >= kept


def test_a_schedulers_minimum_rates_follow_the_new_groups(tmp_path):
    def with_empty_group(parameters):
        return torch.optim.AdamW([{"params": []}, {"params": [parameter for _, parameter in parameters]}])

    def plateau(optimizer, min_lr):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=min_lr).state_dict()

    saved = plateau(with_empty_group(network().named_parameters()), [0.1, 0.2])
    save_run(tmp_path / "in", with_empty_group, scheduler=saved)
    (tmp_path / "in/trainer_state.json").write_text('{"global_step": 3}')
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW"}}))
    shardmend.reshard(tmp_path / "in", tmp_path / "out", ranks=2, config=tmp_path / "ds.json")
    expected = plateau(torch.optim.AdamW(network().parameters()), 0.2)
    assert torch.load(tmp_path / "out/scheduler.pt")["min_lrs"] == expected["min_lrs"]
