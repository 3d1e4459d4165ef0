"""`resume` and `save` in one process: layouts, optimizers, refusals and rotation."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch import nn, optim

import shardmend
from shardmend import ShardmendError
from shardmend.training import loading, resume, save

from live.common import llama
from support import faults
from support.oracle import DATA, assert_same, fingerprint, truth_of

INPUTS = torch.randn(8, 3, 5, 5, generator=torch.Generator().manual_seed(0))


def network(seed, outputs=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(0.2), nn.Linear(36, outputs))


def steps(model, optimizer, count=2, scheduler=None):
    for _ in range(count):
        model(INPUTS).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler and scheduler.step()


def fresh(seed=1, kind=optim.AdamW, **options):
    model = network(seed, **options)
    return model, kind(model.parameters())


@pytest.fixture
def trained():
    steps(*(pair := fresh(0)))
    return pair


def shaped_like(truth, trained):
    root = nn.Module()
    for name, tensor in truth.items():
        module, (*path, leaf) = root, name.split(".")
        for part in path:
            module = module._modules.setdefault(part, nn.Module())
        blank = torch.zeros_like(tensor)
        module.register_parameter(leaf, nn.Parameter(blank)) if name in trained else module.register_buffer(leaf, blank)
    return root


@pytest.mark.parametrize("case", sorted(path.parent.name for path in DATA.glob("*/optimizer-truth.safetensors")))
def test_every_stored_layout_gives_what_the_live_process_held(case):
    truth, moments = truth_of(DATA / case), load_file(DATA / case / "optimizer-truth.safetensors")
    moments = {name: tensor for name, tensor in moments.items() if not name.endswith(".step")}
    model = shaped_like(truth, {name.rpartition(".")[0] for name in moments})
    kind = optim.SGD if any(name.endswith("momentum_buffer") for name in moments) else optim.AdamW
    optimizer = kind([{"params": [parameter]} for parameter in model.parameters()])
    resume(DATA / case / "ckpt", model, optimizer)
    assert_same(model.state_dict(), truth)
    state = {f"{name}.{key}": held for name, p in model.named_parameters() for key, held in optimizer.state[p].items()}
    assert_same({name: state[name] for name in moments}, moments)


OPTIMIZERS = {
    "amsgrad": lambda held: optim.Adam(held, amsgrad=True),
    "fused": lambda held: optim.AdamW(held, fused=True),
    "tensor lr": lambda held: optim.AdamW(held, lr=torch.tensor(0.01), foreach=False),
    "sgd": lambda held: optim.SGD(held, 0.01),
    "momentum": lambda held: optim.SGD(held, 0.01, 0.9),
    "adafactor": optim.Adafactor,
    "adagrad": optim.Adagrad,
    "nadam": optim.NAdam,
    "rmsprop": lambda held: optim.RMSprop(held, centered=True),
}


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_goes_on_bit_for_bit(kind, by_hand, tmp_path):
    def build(seed):
        model, optimizer = fresh(seed, OPTIMIZERS[kind])
        phases = [optim.lr_scheduler.LinearLR(optimizer), optim.lr_scheduler.MultiStepLR(optimizer, [1])]
        return model, optimizer, optim.lr_scheduler.SequentialLR(optimizer, phases, [3])

    model, optimizer, scheduler = build(0)
    steps(model, optimizer, 2, scheduler)
    if by_hand:
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        torch.save({key: held.state_dict() for key, held in state.items()} | {"step": 2}, tmp_path / "last.pt")
    else:
        save(tmp_path, model, optimizer, step=2, scheduler=scheduler)
    random = torch.get_rng_state()
    steps(model, optimizer, 4, scheduler)
    second, optimizer, scheduler = build(1)
    assert resume(tmp_path, second, optimizer, scheduler=scheduler).step == 2
    if by_hand:
        torch.set_rng_state(random)
    steps(second, optimizer, 4, scheduler)
    assert_same(second.state_dict(), model.state_dict())


def test_files_under_any_names_and_a_scaler(trained, tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    files = [tmp_path / name for name in ("net 3.pth", "b.pth", "a.pth")]
    for file, held in zip(files, (*trained, scaler), strict=True):
        torch.save(held.state_dict(), file)
    (model, optimizer), scaler = fresh(), torch.amp.GradScaler("cpu")
    resumed = resume(files, model, optimizer, scaler=scaler)
    assert (resumed.step, resumed.restored, scaler.get_scale()) == (2, ("weights", "optimizer", "scaler"), 8)
    torch.testing.assert_close(optimizer.state_dict()["state"], trained[1].state_dict()["state"], rtol=0, atol=0)


def test_groups_in_another_order_keep_their_rates_and_schedules(tmp_path):
    def build(order):
        model = network(0)
        groups = [{"params": model[:2].parameters(), "lr": 0.1}, {"params": model[2:].parameters(), "lr": 0.001}]
        optimizer = optim.AdamW(groups[::order])
        return model, optimizer, optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    model, optimizer, scheduler = build(1)
    steps(model, optimizer, 2, scheduler)
    save(tmp_path, model, optimizer, step=2, scheduler=scheduler)
    model, optimizer, scheduler = build(-1)
    resume(tmp_path, model, optimizer, scheduler=scheduler)
    steps(model, optimizer, 1, scheduler)
    assert [group["lr"] for group in optimizer.param_groups] == [0.001 / 8, 0.1 / 8]


def test_strided_tensors_go_through_the_buffer_and_rounding_is_told(trained, tmp_path, monkeypatch):
    save(tmp_path, *trained, step=2)
    monkeypatch.setattr(loading, "HOST_BUFFER_BYTES", 40)
    model = network(1).to(torch.bfloat16, memory_format=torch.channels_last)
    resumed = resume(tmp_path, model)
    assert_same(model.state_dict(), trained[0].bfloat16().state_dict())
    assert any("rounded" in finding.message for finding in resumed.findings)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: fresh(outputs=5), r"4.weight is float32 \[4, 36\], not float32 \[5, 36\]"),
        (lambda: (network(1)[:2], None), "has 4.weight, 4.bias, which the model lacks"),
        (lambda: (network(1).append(nn.PReLU()), None), "has no 5.weight"),
        (lambda: (network(1), fresh()[1]), "6 tensors from outside the model"),
        (lambda: fresh(kind=optim.SGD), "not of the type SGD"),
        (lambda: (model := network(1), optim.AdamW(model[:2].parameters())), "which this one does not hold"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_change(build, words, trained, tmp_path):
    save(tmp_path, *trained, step=2)
    model, optimizer = build()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ShardmendError, match=words):
        resume(tmp_path, model, optimizer)
    assert_same(model.state_dict(), before)
    assert not (optimizer and optimizer.state)


def test_weights_alone_are_not_passed_off_as_a_resume(trained, tmp_path):
    torch.save(trained[0].state_dict(), tmp_path / "model.pt")
    with pytest.raises(ShardmendError, match=r"no optimizer state.*pass no optimizer"):
        resume(tmp_path, *fresh())


def test_a_run_means_its_newest_healthy_checkpoint_and_never_a_fresh_start(trained, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(ShardmendError, match="allow_none"):
        resume(run, *fresh())
    assert resume(run, *fresh(), allow_none=True).path is None
    older, newer = (run / os.path.basename(save(run, *trained, step=step)) for step in (9, 10))
    faults.flip_bit(newer / "__0_0.distcp", trained[0].state_dict())
    resumed = resume(run, *fresh())
    assert (resumed.step, resumed.findings[0].file) == (9, str(newer))
    with pytest.raises(ShardmendError, match=r"is damaged.*Nothing was changed"):
        resume(newer, *fresh())
    faults.truncate(older / "__0_0.distcp")
    with pytest.raises(ShardmendError, match="none is healthy"):
        resume(run, *fresh(), allow_none=True)


def test_old_checkpoints_go_only_once_the_new_one_is_sound(trained, tmp_path):
    (tmp_path / "checkpoint-0").mkdir()
    for step in (1, 2, 3):
        save(tmp_path, *trained, step=step, keep=2)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-0", "checkpoint-2", "checkpoint-3"]
    before = fingerprint(tmp_path)
    trained[0][0].weight.data[0] = torch.nan
    with pytest.raises(ShardmendError, match="older checkpoints are kept"):
        save(tmp_path, *trained, step=4, keep=1)
    assert fingerprint(tmp_path) == before


def test_a_killed_save_leaves_nothing_that_looks_like_a_checkpoint(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.rmtree", lambda *_, **__: None)
    monkeypatch.setattr("shardmend.training.saving.sync_folder", sys.exit)
    with pytest.raises(SystemExit):
        save(tmp_path, *trained, step=1)
    monkeypatch.undo()
    assert (len(os.listdir(tmp_path)), shardmend.latest(tmp_path)) == (1, None)
    assert save(tmp_path, *trained, step=1) == shardmend.latest(tmp_path)
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_neither_the_package_nor_the_name_training_imports_torch():
    script = "from shardmend import *; import shardmend, sys; shardmend.training; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


class Masters(optim.Optimizer):
    """As other libraries' are: with fp32 state for bf16 weights, and a running value that its group gains later."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["taken"] = group.get("taken", 0) + 1
        for parameter in group["params"]:
            master = self.state[parameter].setdefault("master", parameter.float())
            parameter.copy_(master.sub_(parameter.grad, alpha=group["lr"] / group["taken"]))


def test_another_librarys_optimizer_keeps_its_precision_and_running_values(tmp_path):
    def go_on(model, optimizer):
        for _ in range(2):
            model(INPUTS[0].bfloat16()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer.state[model.weight]

    first, second = ((model := nn.Linear(5, 5).bfloat16(), Masters(model.parameters())) for _ in range(2))
    go_on(*first)
    save(tmp_path, *first, step=2)
    resume(tmp_path, *second)
    assert_same(go_on(*second), go_on(*first))


def test_an_optimizer_with_its_state_in_another_is_refused(trained, tmp_path):
    save(tmp_path, *trained, step=2)
    model, inner = fresh()
    outer = optim.AdamW(model.parameters())
    outer.base_optimizer = inner
    for call in (lambda: resume(tmp_path, model, outer), lambda: save(tmp_path, model, outer, step=3)):
        with pytest.raises(ShardmendError, match="keeps state outside"):
            call()


def twins(is_tied):
    model = nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False))
    if is_tied:
        model[1].weight = model[0].weight
    return model, optim.AdamW(model.parameters())


@pytest.mark.parametrize(("was_tied", "words"), [(False, "tied in the model, but differ"), (True, "to_empty")])
def test_weights_tied_on_one_side_only_are_refused(was_tied, words, tmp_path):
    model, optimizer = twins(was_tied)
    steps(model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    model, optimizer = twins(not was_tied)
    with pytest.raises(ShardmendError, match=words):
        resume(tmp_path, model, optimizer if was_tied else None)


def test_a_parameter_named_like_an_old_mask_has_to_be_in_the_checkpoint(tmp_path):
    first, second = (nn.Sequential(nn.ModuleDict({"attn": nn.Linear(2, 2, bias)})) for bias in (False, True))
    torch.save(first.state_dict(), tmp_path / "model.pt")
    with pytest.raises(ShardmendError, match=r"has no 0\.attn\.bias"):
        resume(tmp_path, second)


@pytest.mark.parametrize("is_hollow", [False, True])
def test_rotary_frequencies_that_to_empty_left_unset_are_told(is_hollow, tmp_path):
    torch.save((model := llama()).state_dict(), tmp_path / "model.pt")
    if is_hollow:
        model.to_empty(device="cpu").model.rotary_emb.inv_freq.zero_()
    assert any("rotary_emb.inv_freq" in found.message for found in resume(tmp_path, model).findings) == is_hollow


def test_save_tells_what_resume_will_not_give_back(trained, tmp_path, caplog):
    save(tmp_path, *trained, step=np.int64(2), extra={"best": np.float32(1), "order": [{1: (2, None)}]})
    assert ("will not" in caplog.text, resume(tmp_path, *fresh()).extra["order"]) == (False, [{1: (2, None)}])
    trained[1].state[trained[0][0].weight]["history"] = [torch.ones(1)]
    save(tmp_path, *trained, step=3)
    assert "will not restore the optimizer's state" in caplog.text


def test_save_deletes_no_other_programs_checkpoint_and_tells_of_later_ones(trained, tmp_path, caplog):
    (tmp_path / "checkpoint-2").mkdir()
    torch.save(network(5).state_dict(), tmp_path / "checkpoint-2/pytorch_model.bin")
    for _ in range(2):
        save(tmp_path, *trained, step=2, keep=1)
    (kept,) = tmp_path.glob(".*/*/pytorch_model.bin")
    assert (str(kept.parent) in caplog.text, len(os.listdir(tmp_path))) == (True, 2)
    save(tmp_path, *trained, step=1, keep=1)
    assert "also holds checkpoint-2" in caplog.text
    assert resume(tmp_path, *fresh()).step == 2


def test_saving_a_step_again_keeps_the_files_that_were_added_to_it(trained, tmp_path, caplog):
    save(tmp_path, *trained, step=2)
    (tmp_path / "checkpoint-2/eval").mkdir()
    (tmp_path / "checkpoint-2/eval/scores.json").write_text("[1]")
    save(tmp_path, *trained, step=2, keep=1)
    (kept,) = tmp_path.glob(".*/checkpoint-2/eval/scores.json")
    assert kept.read_text() == "[1]"
    assert f"also held eval/scores.json, so it is kept as {kept.parents[1]}" in caplog.text


def test_another_programs_sealed_checkpoint_with_the_same_file_names_is_not_rotated_away(trained, tmp_path):
    dcp.save({"model": trained[0].state_dict()}, checkpoint_id=tmp_path / "checkpoint-1")
    torch.save({"epoch": 1}, tmp_path / "checkpoint-1/extra_state.pt")
    shardmend.seal(tmp_path / "checkpoint-1")
    save(tmp_path, *trained, step=2, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-1", "checkpoint-2"]


def test_no_file_of_a_checkpoint_names_the_folder_that_it_was_saved_in(trained, tmp_path):
    save(tmp_path / "private-project", *trained, step=2, extra={"model": torch.ones(2)}, parity=1)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in files].count(".metadata") == 2
    assert [path for path in files if b"private-project" in path.read_bytes()] == []


def test_a_url_is_not_taken_for_a_folders_name(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ShardmendError, match="is not a local path"):
        save("nowhere://run", *trained, step=1)
    assert os.listdir() == []


def test_names_that_transformers_changes_on_saving_are_followed(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=4, patch_size=2, **sizes), text_config=llama().config
    )
    first, second = (transformers.LlavaForConditionalGeneration(config) for _ in range(2))
    first.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() != first.state_dict().keys()
    resume(tmp_path, second)
    assert_same(second.state_dict(), first.state_dict())
