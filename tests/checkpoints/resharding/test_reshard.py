"""`reshard` without a resume: chains of layouts, the batch, the files around the tensors, and refusals."""

import collections
import copy
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import zipfile
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shardmend
from shardmend.checkpoints.containers import torch_writer
from shardmend.checkpoints.formats.dcp import writer
from shardmend.frameworks.batch import Batch

from support import faults
from support.oracle import DATA, assert_same, fingerprint, moments_in, truth_of, written

LAYOUTS = ["zero1", "zero2", "zero3", "dcp", "torch"]


def save_torch_state(folder, shapes, frozen=0, **extras):
    """Save parameters of these shapes in two groups, a tied weight and a buffer. Return the weights and moments."""
    torch.manual_seed(0)
    weights = {f"layer{number}.weight": torch.randn(shape) for number, shape in enumerate(shapes)}
    trained = [(name, tensor.requires_grad_()) for name, tensor in list(weights.items())[frozen:]]
    optimizer = torch.optim.Adam([{"params": part} for part in (trained[0::2], trained[1::2]) if part], amsgrad=True)
    for _, tensor in trained:
        tensor.grad = torch.randn_like(tensor)
    optimizer.step()
    weights = {name: tensor.detach() for name, tensor in weights.items()}
    weights |= {"again.weight": weights[trained[0][0]], "count": torch.tensor(2**40 + 1)}
    folder.mkdir()
    torch.save({"model": weights, "optimizer": optimizer.state_dict(), **extras}, folder / "state.pt")
    return weights, {f"{name}.{key}": t for name, p in trained for key, t in optimizer.state[p].items()}


def loaded_by_torch(folder):
    saved = torch.load(folder / "optimizer.pt", weights_only=True)
    names = {
        p: n for group in saved["param_groups"] for p, n in zip(group["params"], group["param_names"], strict=True)
    }
    state = {
        f"{names[position]}.{key}": tensor
        for position, values in saved["state"].items()
        for key, tensor in values.items()
    }
    return torch.load(folder / "pytorch_model.bin", weights_only=True, mmap=True), state


ZERO_SETTINGS = st.fixed_dictionaries(
    {"round_robin_gradients": st.booleans(), "parameter_alignment": st.booleans(), "sub_group_size": st.integers(1, 40)}
)


@settings(max_examples=60)
@given(
    shapes=st.lists(st.lists(st.integers(1, 7), max_size=3), min_size=2, max_size=7),
    frozen=st.integers(0, 1),
    hops=st.lists(
        st.tuples(st.sampled_from(LAYOUTS), st.integers(1, 9), st.none() | ZERO_SETTINGS), min_size=1, max_size=4
    ),
)
def test_any_chain_of_layouts_gives_the_same_tensors_back(shapes, frozen, hops):
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "start")
        weights, state = save_torch_state(source, shapes, frozen)
        for number, (layout, ranks, zero) in enumerate([*hops, ("torch", 1, None)]):
            config = Path(scratch, "ds.json") if zero and layout.startswith("zero") else None
            if config:
                config.write_text(json.dumps({"zero_optimization": zero | {"stage": int(layout[-1])}}))
            source = Path(
                shardmend.reshard(
                    source, Path(scratch, str(number)), to=layout, ranks=ranks, config=config, sync=False
                ).path
            )
        for got, expected in zip(loaded_by_torch(source), (weights, state), strict=True):
            assert_same(got, expected)


def test_column_shards_and_large_chunks_are_converted(live, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MIN_CHUNK_BYTES", 100)
    shardmend.reshard(live / "dcp-columns/run", tmp_path / "zero", to="zero2", ranks=5)
    shardmend.reshard(tmp_path / "zero", tmp_path / "dcp", to="dcp", ranks=4)
    shardmend.merge(live / "dcp-columns/run", tmp_path / "merged", optimizer=True)
    for name, folder in (("model", "pytorch_model_fsdp_0"), ("optimizer", "optimizer_0")):
        assert len(list((tmp_path / "dcp" / folder).glob("*.distcp"))) == 4
        dcp_to_torch_save(tmp_path / "dcp" / folder, tmp_path / name)
    assert_same(torch.load(tmp_path / "model")["model"], truth_of(live / "dcp-columns"))
    state = torch.load(tmp_path / "optimizer")["optimizer"]["state"]
    assert_same(
        {f"{n}.{key}": t for n, values in state.items() for key, t in values.items() if key != "step"},
        moments_in(tmp_path / "merged"),
    )


@pytest.mark.parametrize(
    "case",
    [
        "ds-v0.8.3-z2-fp16-w3",
        "ds-v0.9.2-z3-fp16-w2",
        "ds-lightning-z2-w2",
        "ds-autotp-z1-w4",
        "ds-universal-z3-w3",
        "ds-z0-fp16-w2-fused",
    ],
)
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_own_converter_reads_the_output(case, stage, tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    shardmend.reshard(DATA / case / "ckpt", tmp_path / "out", to=f"zero{stage}", ranks=5)
    got, truth = get_fp32_state_dict_from_zero_checkpoint(tmp_path / "out"), truth_of(DATA / case)
    assert got.keys() == truth.keys()
    assert all(torch.equal(got[name].to(expected.dtype), expected) for name, expected in truth.items())


def test_zip64_members_are_read_by_torch_and_zipfile(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_writer, "ZIP64_FROM", 1000)
    weights, _ = save_torch_state(tmp_path / "in", [(40, 40), (3,), (5, 2)])
    shardmend.reshard(tmp_path / "in", tmp_path / "out")
    assert_same(loaded_by_torch(tmp_path / "out")[0], weights)
    assert zipfile.ZipFile(tmp_path / "out/pytorch_model.bin").testzip() is None
    assert shardmend.check(tmp_path / "out").status == "healthy"


def test_the_scripts_own_state_is_copied_unchanged(tmp_path):
    loop = Namespace()
    loop.itself = loop
    plain = {
        "args": Namespace(rate=0.5, name="\u00e9", data=b"\xff", huge=-(2**70)),
        "recent": collections.deque([1.5, None], 5),
        "kinds": (
            collections.OrderedDict(a={2}),
            torch.Size([2]),
            frozenset([3]),
            collections.Counter("aab"),
            torch.bfloat16,
        ),
    }
    save_torch_state(
        tmp_path / "in",
        [(2, 3), (3,)],
        epoch=4,
        own=plain,
        loop=loop,
        rng=torch.arange(6).view(2, 3).T.to(torch.uint16),
    )
    shardmend.reshard(tmp_path / "in", tmp_path / "zero", to="zero3", ranks=2)
    shardmend.reshard(tmp_path / "zero", tmp_path / "out", to="torch")
    extras = torch.load(tmp_path / "out/extra_state.pt", weights_only=False)
    assert extras["epoch"] == 4
    assert repr(extras["own"]) == repr(plain)
    assert extras["loop"].itself is extras["loop"]
    assert extras["rng"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_the_loss_scale_moves_between_deepspeed_and_torch(tmp_path):
    shardmend.reshard(DATA / "ds-z2-fp16-w3-offload/ckpt", tmp_path / "torch", to="torch")
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(torch.load(tmp_path / "torch/scaler.pt"))
    shardmend.reshard(tmp_path / "torch", tmp_path / "zero", to="zero3", ranks=1)
    before, after = (
        torch.load(min(folder.glob("*/*optim_states.pt")), weights_only=False)["optimizer_state_dict"]["loss_scaler"]
        for folder in (DATA / "ds-z2-fp16-w3-offload/ckpt", tmp_path / "zero")
    )
    assert scaler.get_scale() == before.cur_scale
    assert type(after) is type(before)
    assert vars(after) == vars(before)


@pytest.mark.parametrize(
    ("before", "ranks", "after"),
    [
        ((2, 1, 8), 4, (2, 2)),
        ((4, 2, 2), 8, (2, 1)),
        ((6, 1, 4), 3, (4, 2)),
        ((7, 1, 2), 1, (7, 2)),
        ((2, 1, 4), 3, (1, 3)),
        ((1, 1, 2), 8, (1, 1)),
    ],
)
def test_the_global_batch_is_kept_and_no_ranks_batch_grows(before, ranks, after):
    assert Batch(*before).on(ranks) == Batch(*after, ranks)


def test_the_output_gives_the_batch_and_warns_if_it_does_not_divide(tmp_path, cli):
    source = DATA / "ds-z2-fp16-w3-offload/ckpt"
    answer = cli("reshard", source, tmp_path / "two", "--ranks", 2)
    assert answer.out.startswith("resharded: ")
    assert "train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=3" in answer.out
    document = cli("reshard", source, tmp_path / "four", "--ranks", 4, "--json").json
    assert document["to"] == "zero2"
    assert document["source_batch"]["samples"] == 6
    assert document["batch"]["samples"] == 8
    (finding,) = document["findings"]
    assert finding["fix"].endswith("--ranks: 6, 3, 2, 1.")


def test_the_trainers_files_are_copied_and_random_state_only_for_the_same_ranks(tmp_path):
    source = DATA / "ds-v0.16.0-trainer-z2-falcon-w2/ckpt/checkpoint-3"
    for ranks in (2, 4):
        shardmend.reshard(source, tmp_path / str(ranks), ranks=ranks)
    copied = {"config.json", "training_args.bin", "trainer_state.json", "rng_state_0.pth", "rng_state_1.pth"}
    assert all((tmp_path / "2" / name).read_bytes() == (source / name).read_bytes() for name in copied)
    assert not list((tmp_path / "4").glob("rng*"))
    assert not list(tmp_path.glob("*/model.safetensors"))
    assert json.loads((tmp_path / "4/trainer_state.json").read_text())["train_batch_size"] == 1


def test_many_ranks_need_few_open_files(tmp_path):
    weights, _ = save_torch_state(tmp_path / "0", [(30, 20), (700,)])

    def run_with_few_descriptors(*arguments):
        command = [sys.executable, "-m", "shardmend", *map(str, arguments), "--no-sync"]
        subprocess.run(command, check=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))

    run_with_few_descriptors("reshard", tmp_path / "0", tmp_path / "1", "--to=zero3", "--ranks=150")
    run_with_few_descriptors("reshard", tmp_path / "1", tmp_path / "2", "--to=zero2", "--ranks=140")
    run_with_few_descriptors("merge", tmp_path / "2", tmp_path / "3")
    assert_same(written(tmp_path / "3"), weights)


def test_a_damaged_source_is_refused(copy_of, live, tmp_path, cli):
    checkpoint = copy_of("zero2")
    faults.zero_range(faults.shards_of(checkpoint, "zero2")[1], truth_of(live / "zero2"))
    answer = cli("reshard", checkpoint, tmp_path / "out", "--ranks", 2)
    assert answer.code == 1
    assert "ckpt-bad-checksum" in answer.err
    assert not (tmp_path / "out").exists()


def unequal_steps(state):
    state["optimizer"]["state"][0]["step"] += 1


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("ds-moe-z2-w4", ["--to=zero2"], "--to dcp"),
        ("ds-pipeline-z1-w4", [], "--to"),
        ("ds-z0-fp32-w2", [], "--to"),
        ("hf-sharded-bin-torch21", ["--to=dcp"], "no optimizer state"),
        ("ds-z3-bf16-w11", ["--ranks=0"], "between 1 and"),
        ("ds-z3-bf16-w11", ["--config", DATA / "ds-autotp-z1-w4/ckpt/config.json"], "not a DeepSpeed config"),
        ("ds-z3-bf16-w11", ["--config", DATA / "README.md"], "pass another one to --config"),
        (lambda state: None, ["--to=zero2"], "--ranks"),
        (unequal_steps, ["--to=zero2", "--ranks=2"], "counts steps for a whole group"),
        (
            lambda state: state["model"].update({"layer1.weight": torch.ones(3).double()}),
            ["--to=zero3", "--ranks=2"],
            "would be rounded",
        ),
        (lambda state: state.update(second=state["optimizer"]), [], "another optimizer"),
    ],
)
def test_what_the_target_cannot_hold_is_refused_with_nothing_written(source, options, message, tmp_path, cli):
    if callable(source):
        save_torch_state(tmp_path / "in", [(2, 3), (3,), (4,)])
        faults.resave(tmp_path / "in/state.pt", source)
    else:
        shutil.copytree(DATA / source / "ckpt", tmp_path / "in")
    before = fingerprint(tmp_path)
    answer = cli("reshard", tmp_path / "in", tmp_path / "out", *options)
    assert answer.code == 2, answer.err
    assert message in answer.err
    assert fingerprint(tmp_path) == before


def test_the_first_schema_of_a_resharded_manifest_opens(tmp_path):
    assert shardmend.reshard(DATA / "resharded-1", tmp_path / "out", to="zero2").ranks == 2


def save_separate_files(folder, optimizer_name="optimizer.pt", weights_name="model.pt", steps=2, **others):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.named_parameters(), weight_decay=0.1)
    for _ in range(steps):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    folder.mkdir()
    for name, state in {weights_name: model.state_dict(), optimizer_name: optimizer.state_dict(), **others}.items():
        torch.save(state, folder / name)
    return optimizer


def test_adam_from_an_old_release_does_not_become_adamw(tmp_path):
    optimizer = save_separate_files(tmp_path / "in")
    faults.resave(tmp_path / "in/optimizer.pt", lambda state: state["param_groups"][0].pop("decoupled_weight_decay"))
    shardmend.reshard(tmp_path / "in", tmp_path / "out")
    optimizer.load_state_dict(torch.load(tmp_path / "out/optimizer.pt"))
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is False


@pytest.mark.parametrize("layout", ["zero2", "dcp", "torch"])
def test_accelerates_scheduler_counts_for_the_new_ranks(layout, tmp_path):
    per_rank = {f"random_states_{rank}.pkl": {} for rank in range(4)}
    save_separate_files(
        tmp_path / "in", "optimizer.bin", "pytorch_model.bin", **per_rank, **{"scheduler.bin": {"last_epoch": 8}}
    )
    shardmend.reshard(tmp_path / "in", tmp_path / "out", to=layout, ranks=3)
    assert torch.load(tmp_path / "out/scheduler.bin")["last_epoch"] == 6


def test_fsdps_full_state_dict_keeps_its_names(tmp_path):
    save_separate_files(tmp_path / "in", "optimizer.bin", "pytorch_model_fsdp.bin")
    shardmend.reshard(tmp_path / "in", tmp_path / "out", ranks=3)
    assert (
        torch.load(tmp_path / "out/optimizer.bin")["state"].keys()
        == torch.load(tmp_path / "out/pytorch_model_fsdp.bin").keys()
    )


def test_milestones_are_still_numbers_after_dcp(tmp_path):
    scheduler = torch.optim.lr_scheduler.MultiStepLR(save_separate_files(tmp_path / "in"), [3, 5])
    torch.save(scheduler.state_dict(), tmp_path / "in/scheduler.pt")
    shardmend.reshard(tmp_path / "in", tmp_path / "dcp", to="dcp")
    torch.distributed.checkpoint.load(
        {"lr_scheduler": copy.deepcopy(scheduler.state_dict())}, checkpoint_id=tmp_path / "dcp"
    )
    shardmend.reshard(tmp_path / "dcp", tmp_path / "out", to="torch")
    assert torch.load(tmp_path / "out/scheduler.pt") == scheduler.state_dict()


@pytest.mark.parametrize(
    ("case", "precision", "scale", "is_dynamic"),
    [
        ("ds-z3-bf16-w11", {"fp16": {"enabled": True, "initial_scale_power": 12}}, 4096, True),
        ("ds-z2-fp16-w3-offload", {"bf16": {"enabled": True}}, 1, False),
    ],
)
def test_another_precision_gets_its_own_scaler(case, precision, scale, is_dynamic, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}} | precision))
    shardmend.reshard(DATA / case / "ckpt", tmp_path / "out", ranks=1, config=tmp_path / "ds.json")
    state = torch.load(next(tmp_path.glob("out/*/*optim_states.pt")), weights_only=False)["optimizer_state_dict"]
    assert state["loss_scaler"].cur_scale == scale
    assert state["dynamic_loss_scale"] == is_dynamic


def test_a_scheduler_under_another_key_and_frozen_experts_reach_deepspeed(tmp_path):
    save_torch_state(tmp_path / "in", [(2, 3), (3,)], scheduler={"last_epoch": 1})
    faults.resave(
        tmp_path / "in/state.pt", lambda state: state["model"].update({"layers.0.experts": torch.ones(2, 2, 2)})
    )
    result = shardmend.reshard(tmp_path / "in", tmp_path / "out", to="zero3", ranks=1)
    state = torch.load(next(tmp_path.glob("out/*/*model_states.pt")), weights_only=False)
    assert state["lr_scheduler"] == {"last_epoch": 1}
    assert list(state["frozen_param_shapes"]) == ["layers.0.experts"]
    assert ("layers.0.experts",) in [finding.tensors for finding in result.findings]


def test_optimizers_that_differ_by_rank_leave_the_model_healthy_but_are_not_resharded(tmp_path, cli):
    optimizer = save_separate_files(tmp_path / "in", "optimizer_rank0.pt")
    optimizer.step()
    torch.save(
        optimizer.state_dict() | {"state": {0: {"exp_avg": torch.ones(2, 3)}}}, tmp_path / "in/optimizer_rank1.pt"
    )
    assert cli("check", tmp_path / "in").code == 0
    assert "nothing says how they join" in cli("reshard", tmp_path / "in", tmp_path / "out").err


def test_a_config_with_comments_gives_the_same_files(tmp_path):
    settings = '"bf16": {"enabled": true}, "zero_optimization": {"stage": 3}'
    contents = {}
    for name, text in {"plain": f"{{{settings}}}", "edited": f"{{\n# mine\n{settings},\n}}"}.items():
        (tmp_path / f"{name}.json").write_text(text)
        shardmend.reshard(DATA / "ds-z3-bf16-w11/ckpt", tmp_path / name, ranks=2, config=tmp_path / f"{name}.json")
        contents[name] = [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.pt"))]
    assert contents["plain"]
    assert contents["edited"] == contents["plain"]
