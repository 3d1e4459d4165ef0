"""`merge --optimizer`: state by name, and only where the name is proved."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import shardmend
from shardmend.models.order import in_module_order

from live.common import llama
from support import faults
from support.oracle import DATA, assert_same, errors_of, moments_in

OPTIMIZERS = {
    "amsgrad": lambda groups: torch.optim.Adam(groups, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, 0.1, 0.9),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, momentum=0.5, centered=True),
    "nadam": torch.optim.NAdam,
    "tensor-lr": lambda groups: torch.optim.AdamW(groups, torch.tensor(0.5)),
}


def after_two_steps(optimizer):
    for _ in range(2):
        for parameter in (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad):
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return optimizer


def by_dimensions(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]


def live_state(model, optimizer):
    return {f"{name}.{key}": t for name, p in model.named_parameters() for key, t in optimizer.state.get(p, {}).items()}


def save(tmp_path, model, optimizer):
    (tmp_path / "in").mkdir(exist_ok=True)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in/state.pt")
    return tmp_path / "in"


def save_as_trainer(tmp_path, model, optimizer):
    model.save_pretrained(tmp_path / "in")
    torch.save(optimizer.state_dict(), tmp_path / "in/optimizer.pt")
    return tmp_path / "in"


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("saver", [save, save_as_trainer])
def test_any_per_element_state_comes_with_its_steps_and_settings(kind, saver, tmp_path):
    model = llama(tie_word_embeddings=True)
    optimizer = after_two_steps(OPTIMIZERS[kind](by_dimensions(model)))
    shardmend.merge(saver(tmp_path, model, optimizer), tmp_path / "out", optimizer=True, dtype="bf16")
    assert_same(load_file(tmp_path / "out/optimizer.safetensors"), live_state(model, optimizer))
    groups = json.loads((tmp_path / "out/optimizer.json").read_text())["param_groups"]
    assert [group["lr"] for group in groups] == [float(group["lr"]) for group in optimizer.param_groups]
    assert groups[1]["params"] == [name for name, p in model.named_parameters() if p.ndim == 1]


def layers(count, **options):
    return nn.Sequential(*(nn.Linear(3, 3, **options) for _ in range(count)))


def test_state_gets_the_right_names_despite_buffers_and_frozen_parameters(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(3), layers(2), nn.BatchNorm1d(3))
    model[1][0].requires_grad_(False)
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad][::-1]
    for number, parameters in enumerate([model.parameters(), named]):
        optimizer = after_two_steps(torch.optim.Adam(parameters))
        shardmend.merge(save(tmp_path, model, optimizer), tmp_path / str(number), optimizer=True)
        assert_same(load_file(tmp_path / f"{number}/optimizer.safetensors"), live_state(model, optimizer))


@pytest.mark.parametrize(
    ("model", "choose", "message"),
    [
        (layers(3), lambda model: torch.optim.Adam(model[1:].parameters()), "more than one way"),
        (
            layers(2),
            lambda model: torch.optim.Adam([{"params": layer.parameters()} for layer in model[::-1]]),
            "more than one way",
        ),
        (
            layers(12, bias=False),
            lambda model: torch.optim.Adam(p for _, p in sorted(model.named_parameters())),
            "alphabet",
        ),
        (layers(2), lambda _: torch.optim.Adam(nn.Linear(5, 5).parameters()), "not those of the model"),
        (layers(2), lambda _: torch.optim.Adam(nn.Linear(5, 5).named_parameters()), "no weight for"),
        (layers(2), lambda model: torch.optim.Adafactor(model.named_parameters()), "not one float for each element"),
    ],
)
def test_state_that_cannot_be_matched_to_one_parameter_is_refused(model, choose, message, tmp_path, cli):
    source = save(tmp_path, model, after_two_steps(choose(model)))
    for command in (["merge", "--optimizer"], ["reshard"]):
        answer = cli(*command, source, tmp_path / "out")
        assert answer.code == 2, answer.err
        assert message in answer.err
        assert not (tmp_path / "out").exists()
    assert cli("merge", source, tmp_path / "out").code == 0


def test_an_unknown_parameter_order_or_a_missing_optimizer_is_named(tmp_path, cli):
    assert "order of the model's" in cli("merge", DATA / "accel-ddp/ckpt", tmp_path / "out", "--optimizer").err
    assert (
        "no optimizer state" in cli("merge", DATA / "hf-sharded-bin-torch21/ckpt", tmp_path / "out", "--optimizer").err
    )


@pytest.mark.parametrize("case", ["dcp-app-state", "dcp-fsdp1-sharded-torch21", "ds-z2-fp16-w3-offload"])
def test_stored_checkpoints_give_the_live_moments(case, tmp_path):
    shardmend.merge(DATA / case / "ckpt", tmp_path / "out", optimizer=True, max_shard_size=9000)
    expected = load_file(DATA / case / "optimizer-truth.safetensors")
    assert_same(moments_in(tmp_path / "out"), {name: t for name, t in expected.items() if not name.endswith(".step")})
    assert errors_of(shardmend.check(tmp_path / "out")) == set()
    faults.delete(min((tmp_path / "out").glob("optimizer-*")))
    assert errors_of(shardmend.check(tmp_path / "out")) == {"ckpt-missing-shards"}


def test_dcps_flattened_keys_are_read(live, tmp_path):
    for case in ("dcp", "dcp-top-level"):  # the same run, saved in two ways
        shardmend.merge(live / case / "run", tmp_path / case, optimizer=True)
    assert_same(*(load_file(tmp_path / case / "optimizer.safetensors") for case in ("dcp", "dcp-top-level")))
    assert (tmp_path / "dcp/optimizer.json").read_text().count("weight") == (
        tmp_path / "dcp-top-level/optimizer.json"
    ).read_text().count("weight")


def test_damaged_moments_are_refused_and_reset_only_on_request(tmp_path, cli):
    model = llama()
    optimizer = after_two_steps(torch.optim.Adam(model.parameters()))
    source, expected = save_as_trainer(tmp_path, model, optimizer), live_state(model, optimizer)
    damaged = "model.layers.1.mlp.up_proj.weight.exp_avg_sq"
    faults.zero_range(source / "optimizer.pt", {damaged: expected[damaged]})
    assert cli("merge", source, tmp_path / "out", "--optimizer").code == 1
    assert "--reset-moments" in cli("repair", source, tmp_path / "out", "--optimizer").err
    assert cli("repair", source, tmp_path / "out", "--optimizer", "--reset-moments").code == 0
    got = load_file(tmp_path / "out/optimizer.safetensors")
    same_in_other_layer = expected[damaged.replace("layers.1", "layers.0")]
    torch.testing.assert_close(got.pop(damaged), torch.full_like(same_in_other_layer, 4 * same_in_other_layer.mean()))
    assert_same(got, {name: tensor for name, tensor in expected.items() if name != damaged})


def test_the_first_schema_of_the_optimizers_files_opens(tmp_path):
    shardmend.reshard(DATA / "optimizer-1", tmp_path / "out")
    saved = torch.load(tmp_path / "out/optimizer.pt")
    assert saved["param_groups"][0]["param_names"] == ["weight", "bias"]
    assert torch.equal(
        saved["state"][1]["exp_avg"], load_file(DATA / "optimizer-1/optimizer.safetensors")["bias.exp_avg"]
    )


SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 11, "num_attention_heads": 2, "pad_token_id": 0}
FAMILIES = {
    **{
        kind: {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 8}
        for kind in ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma3_text")
    },
    "phi": {"qk_layernorm": True},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"word_embed_proj_dim": 8},
    "falcon": {"new_decoder_architecture": True},
    "bert": {},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_familys_order_is_that_of_transformers(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **FAMILIES[kind])
    task = transformers.AutoModelForSequenceClassification if kind == "bert" else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        names = [name for name, _ in task.from_config(config).named_parameters()]
    assert in_module_order(config.to_dict(), sorted(names)) == names
    assert in_module_order(config.to_dict(), [*names, "surprise.weight"]) is None
