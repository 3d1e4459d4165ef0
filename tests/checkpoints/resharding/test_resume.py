"""Resharded and repaired checkpoints, resumed by the stock frameworks and compared with the run that never stopped."""

import json

import pytest
import torch
import transformers

import shardmend

from live.common import llama
from support import faults
from support.oracle import assert_continues, assert_same, fingerprint, labels_of

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 5, "loss_scale_window": 1}}
OWN_OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.0, "torch_adam": True}}}


def resume_line(answer):
    assert answer.code == 0, answer.err
    return answer.out.rpartition("Resume: ")[2]


@pytest.mark.parametrize(
    ("model", "config", "hops"),
    [
        ("llama", {}, [(2, 4), (2, 3)]),
        ("tied", {"zero": {"sub_group_size": 200}}, [(3, 3), (3, 2)]),
        ("odd", BF16, [(2, 2), (3, 3), (2, 2), (1, 1)]),
        ("frozen", FP16, [(3, 2), (2, 3), (3, 1)]),
        (
            "llama",
            BF16 | {"zero": {"round_robin_gradients": True, "parameter_alignment": True}},
            [(2, 3), (2, 2), (3, 2), (2, 4)],
        ),
        ("llama", BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}, [(1, 3), (1, 2), (2, 2)]),
        ("llama", {"zero": {"elastic_checkpoint": True}}, [(2, 3), (2, 2)]),
    ],
)
def test_zero_resumes_at_another_stage_on_other_ranks(model, config, hops, train, tmp_path):
    (stage, ranks), source = hops[0], tmp_path / "0"
    run = train(ranks, "zero", stage=stage, model=model, config=config, save=source)
    before = fingerprint(source)
    for hop, (stage, ranks) in enumerate(hops[1:], 1):
        result = shardmend.reshard(tmp_path / str(hop - 1), tmp_path / str(hop), ranks=ranks, to=f"zero{stage}")
        assert result.batch.samples == 12
        assert shardmend.check(result.path).resumable
        resumed = train(ranks, "zero", stage=stage, model=model, config=config, load=result.path)
        assert resumed["scale"] == run["scale"]
        assert resumed["client"]["tags"] == {"a"}
        assert resumed["client"]["seen"].tolist() == [0, 1, 2]
        if "elastic_checkpoint" in config.get("zero", ()):  # it keeps no learning rate, whoever wrote it
            assert_same(resumed["weights"] | resumed["moments"], run["weights"] | run["moments"])
        else:
            assert_continues(resumed, run, 0.02 if config.keys() & {"bf16", "fp16"} else 1e-4)
    assert fingerprint(source) == before


@pytest.mark.parametrize("model", ["llama", "tied", "frozen"])
def test_zero3_moves_to_fsdp2_and_to_plain_torch_and_back(model, train, tmp_path):
    run = train(3, "zero", stage=3, model=model, save=tmp_path / "zero")
    shardmend.reshard(tmp_path / "zero", tmp_path / "dcp", to="dcp")
    assert_continues(train(2, "fsdp2", model=model, load=tmp_path / "dcp"), run)
    shardmend.reshard(tmp_path / "dcp", tmp_path / "torch", to="torch")
    assert_continues(train(1, "ddp", model=model, load=tmp_path / "torch"), run)
    shardmend.reshard(tmp_path / "torch", tmp_path / "back", to="zero3", ranks=2)
    assert_continues(train(2, "zero", stage=3, model=model, load=tmp_path / "back"), run)


@pytest.mark.parametrize(("model", "replicas", "stage"), [("tied", None, 3), ("frozen", None, 2), ("llama", 2, 3)])
def test_what_fsdp2_saved_resumes_in_deepspeed(model, replicas, stage, train, tmp_path):
    run = train(4 if replicas else 3, "fsdp2", model=model, save=tmp_path / "fsdp", replicas=replicas)
    shardmend.reshard(tmp_path / "fsdp", tmp_path / "zero", to=f"zero{stage}", ranks=2)
    assert_continues(train(2, "zero", stage=stage, model=model, load=tmp_path / "zero"), run)


@pytest.mark.parametrize(
    ("model", "config", "backends"),
    [
        ("llama", {}, [(2, "zero2"), (2, "zero2"), (3, "zero3"), ("fsdp", "dcp"), ("ddp", "torch")]),
        ("tied", {}, [("ddp", ""), (2, "zero2"), ("fsdp", "dcp")]),
        ("llama", OWN_OPTIMIZER, [(3, ""), ("ddp", "torch"), ("fsdp", "dcp")]),
        ("llama", OWN_OPTIMIZER, [("fsdp", ""), (3, "zero3")]),
        ("lora", {}, [(3, ""), (2, "zero2"), ("ddp", "torch"), ("fsdp", "dcp")]),
    ],
)
def test_the_trainer_resumes_on_fewer_ranks_with_the_batch_that_is_printed(
    model, config, backends, train, tmp_path, cli
):
    job = {"model": model, "config": config}
    run = train(3, "trainer", out=tmp_path / "run", backend=backends[0][0], micro_batch=4, accumulation=1, **job)
    source = tmp_path / "run/checkpoint-2"
    for backend, layout in backends[1:]:
        options = ["--ranks", 2, "--to", layout]
        if config and layout.startswith("zero"):
            (tmp_path / "ds.json").write_text(json.dumps(config | {"zero_optimization": {"stage": backend}}))
            llama().config.save_pretrained(source)  # which gives the order of the parameters
            options += ["--config", tmp_path / "ds.json"]
        answer = cli("reshard", source, tmp_path / layout, *options)
        assert answer.code == 0, answer.err
        assert "random state" in answer.out
        if backends[0][0] != "fsdp":  # a sharded save has no training_args.bin
            assert "per_device_train_batch_size=3, gradient_accumulation_steps=2" in answer.out
        assert shardmend.check(tmp_path / layout).resumable
        resumed = train(
            2,
            "trainer",
            out=tmp_path / "more",
            backend=backend,
            micro_batch=3,
            accumulation=2,
            line=resume_line(answer),
            **job,
        )
        assert resumed["first step"] == 2
        assert_continues(resumed, run, 2e-3)


def test_zero2_that_lost_a_rank_resumes_once_its_moments_are_reset(train, tmp_path, cli):
    job = {"stage": 2, "config": BF16, "until": 10}
    run = train(3, "zero", save=tmp_path / "run", **job)
    faults.delete(next(tmp_path.glob("run/*/*rank_1_*optim_states.pt")))
    assert "--as original --reset-moments" in cli("check", tmp_path / "run").out
    refused = cli("repair", tmp_path / "run", tmp_path / "out", "--as", "original")
    assert refused.code == 2
    assert "--reset-moments" in refused.err
    assert not (tmp_path / "out").exists()

    answer = cli("repair", tmp_path / "run", tmp_path / "out", "--as", "original", "--reset-moments")
    assert answer.code == 0
    assert "repair-moments-reset" in answer.out
    assert shardmend.check(tmp_path / "out").resumable
    resumed, labels = train(3, "zero", load=tmp_path / "out", **job), labels_of(tmp_path / "out")
    reset = json.loads((tmp_path / "out/shardmend.json").read_text())["resume"]["reset"]
    assert 0 < len(reset) < len(labels)
    for name, expected in run["weights"].items():
        got = resumed["weights"][name]
        assert ((got == expected) | ((got == expected.bfloat16().float()) & (labels[name] == "reduced"))).all()
        assert torch.equal(resumed["moments"][f"{name}.exp_avg"], run["moments"][f"{name}.exp_avg"]) == (
            name not in reset
        )
        assert (resumed["moments"][f"{name}.exp_avg_sq"] > 0)[run["moments"][f"{name}.exp_avg_sq"] > 0].all()
    assert resumed["losses"] == pytest.approx({step: run["losses"][step] for step in range(2, 10)}, abs=0.03)


def test_zero3_that_lost_a_ranks_model_states_resumes_exactly(train, tmp_path):
    run = train(3, "zero", stage=3, save=tmp_path / "run")
    faults.truncate(next(tmp_path.glob("run/*/*rank_1_*model_states.pt")))
    shardmend.repair(tmp_path / "run", tmp_path / "out", as_="original")
    assert_continues(train(3, "zero", stage=3, load=tmp_path / "out"), run, 0)


@pytest.mark.parametrize("configs", [({}, OWN_OPTIMIZER), (OWN_OPTIMIZER, {})])
def test_the_trainer_resumes_when_the_config_gains_or_loses_its_optimizer(configs, train, tmp_path):
    batch = {"backend": 2, "micro_batch": 6, "accumulation": 1}
    run = train(2, "trainer", out=tmp_path / "run", config=configs[0], **batch)
    (tmp_path / "ds.json").write_text(json.dumps(configs[1] | {"zero_optimization": {"stage": 2}}))
    shardmend.reshard(tmp_path / "run/checkpoint-2", tmp_path / "out", config=tmp_path / "ds.json")
    assert_continues(train(2, "trainer", out=tmp_path / "more", config=configs[1], load=tmp_path / "out", **batch), run)


def decaying(**params):
    return {"optimizer": {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.5, "torch_adam": True, **params}}}


@pytest.mark.parametrize(
    ("model", "config", "targets", "optimizer_class"),
    [
        ("llama", decaying(), {"torch": "ddp"}, None),
        ("llama", decaying(adam_w_mode=False), {"torch": "ddp"}, "Adam"),
        ("norms", decaying(), {"torch": "ddp", "dcp": "fsdp"}, "AdamW"),
    ],
    ids=["proved groups", "Adam without W", "unproved groups"],
)
def test_the_trainer_leaves_a_configs_optimizer_with_the_same_weight_decay(
    model, config, targets, optimizer_class, train, tmp_path, cli
):
    job = {"model": model, "micro_batch": 6, "accumulation": 1, "weight_decay": 0.5}
    run = train(2, "trainer", out=tmp_path / "run", backend=2, config=config, **job)
    for layout, backend in targets.items():
        line = resume_line(cli("reshard", tmp_path / "run/checkpoint-2", tmp_path / layout, "--to", layout))
        if optimizer_class:
            assert line.startswith(f"trainer.optimizer = torch.optim.{optimizer_class}(")
        else:
            assert line.startswith("trainer.train(")
        assert line.startswith(cli("doctor", tmp_path / layout, "--json").json["resume"])
        resumed = train(2, "trainer", out=tmp_path / "more", backend=backend, line=line, **job)
        assert resumed["first step"] == 2
        assert_continues(resumed, run)


def test_parameters_kept_in_fp32_move_between_zero3_and_the_other_stages(train, tmp_path, cli):
    job = {"model": "experts", "config": BF16}
    run = train(2, "zero", stage=3, save=tmp_path / "zero3", **job)
    shardmend.reshard(tmp_path / "zero3", tmp_path / "zero2", to="zero2")
    assert_continues(train(2, "zero", stage=2, load=tmp_path / "zero2", **job), run, 0.02)

    refused = cli("reshard", tmp_path / "zero2", tmp_path / "back", "--to", "zero3")
    assert refused.code == 2
    assert "mlp.gate.weight" in refused.err
    transformers.Glm4MoeConfig().save_pretrained(tmp_path / "zero2")
    shardmend.reshard(tmp_path / "zero2", tmp_path / "back", to="zero3", ranks=1)
    assert_continues(train(1, "zero", stage=3, load=tmp_path / "back", **job), run, 0.02)

    keeps_none = BF16 | {"data_types": {"keep_in_fp32_modules": []}}
    (tmp_path / "ds.json").write_text(json.dumps(keeps_none | {"zero_optimization": {"stage": 3}}))
    shardmend.reshard(tmp_path / "zero3", tmp_path / "plain", config=tmp_path / "ds.json", ranks=1)
    resumed = train(1, "zero", stage=3, load=tmp_path / "plain", model="experts", config=keeps_none)
    assert_continues(resumed, run, 0.02)
