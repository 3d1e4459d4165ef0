"""Extra state in one process: what comes back, what is refused, and the stored formats."""

import io
import os
import pickle
import shutil
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch import nn, optim

import shardmend
from shardmend import ShardmendError
from shardmend.training import resume, save

from support.oracle import DATA, assert_same

PLAIN = {
    "keys": {1: {}, "1": [], (2, None): (), "a.b": 1, "a": {"b": 2}},
    "containers": [OrderedDict(b=1, a=2), Counter("aab"), {1}, frozenset(), deque([1, 2], 5), defaultdict(int, a=1)],
    "atoms": (b"", b"\xff", 2**100, float("inf"), torch.bfloat16, torch.device("cpu"), torch.Size([2])),
    "arguments": Namespace(data=Path("data/train"), rate=0.1),
    "generator": np.random.default_rng(0).bit_generator.state,
}
TENSORS = [torch.tensor(torch.inf), torch.ones(0, 3), torch.eye(2, dtype=torch.bool), torch.arange(6).view(2, 3).T]


def pair(outputs=6):
    model = nn.Linear(4, outputs)
    return model, optim.AdamW(model.parameters())


@pytest.mark.parametrize("key", ["mine", "global_step", "model", "lr_scheduler", "shardmend", 5])
def test_plain_data_comes_back_equal_under_any_key(key, tmp_path):
    model, optimizer = pair()
    scheduler, arrays = (
        optim.lr_scheduler.StepLR(optimizer, 1),
        [np.arange(6, dtype=np.int16).reshape(2, 3).T, np.ones(0)],
    )
    save(tmp_path, model, optimizer, step=3, scheduler=scheduler, extra={key: [PLAIN, TENSORS, arrays]})
    resumed = resume(tmp_path, model, optimizer, scheduler=scheduler)
    assert resumed.step == 3
    assert list(resumed.extra) == [key]
    assert repr(resumed.extra[key][0]) == repr(PLAIN)
    torch.testing.assert_close(resumed.extra[key][1:], [TENSORS, arrays], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": [object()]}, r"extra\['x'\]\['a'\]\[0\] holds an object of the class object"),
        (namedtuple("Point", "x")(1), "the class Point"),
        (torch.Generator(), "the class Generator"),
        (torch.eye(2).to_sparse(), "a tensor that is sparse"),
        (torch.ones(1, dtype=torch.complex128), "a tensor of torch.complex128"),
        (np.array(["text"]), "NumPy data"),
    ],
)
def test_what_would_not_come_back_is_refused_before_anything_is_written(value, words, tmp_path):
    with pytest.raises(ShardmendError, match=words):
        save(tmp_path, *pair(), step=1, extra={"x": value})
    assert os.listdir(tmp_path) == []


def test_live_objects_take_their_state_back(tmp_path):
    def build():
        critic, its_optimizer = pair()
        return {"gan": {"critic": critic, "optimizer": its_optimizer}, "counts": torch.zeros(3)}

    first, second = build(), build()
    first["gan"]["critic"](torch.ones(4)).sum().backward()
    first["gan"]["optimizer"].step()
    first["counts"] += 2
    save(tmp_path, *pair(), step=1, extra=first)
    resume(tmp_path, *pair(), extra=second)
    assert_same(second["gan"]["critic"].state_dict(), first["gan"]["critic"].state_dict())
    moments = (own["gan"]["optimizer"].state_dict()["state"] for own in (first, second))
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert second["counts"].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("saved", "new"),
    [
        ({"shadow": [torch.ones(2)], "updates": 7}, {"shadow": [torch.zeros(2)], "updates": 0}),
        ({"weight": torch.ones(2)}, {}),
        ([0.5, 0.25], []),
        (Counter(a=2, b=1), Counter(a=1)),
        (defaultdict(list, a=[1]), defaultdict(list)),
        (deque([1, 2], 3), deque(maxlen=3)),
        ({1}, {2}),
        (Namespace(best=0.5), Namespace(best=None)),
        (np.ones(2), np.zeros(2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_live_container_takes_back_all_that_it_held(saved, new, tmp_path):
    save(tmp_path, *pair(), step=1, extra={"mine": saved, "epoch": 4})
    resume(tmp_path, *pair(), extra=(state := {"mine": new, "epoch": 0}))
    assert repr(new) == repr(saved)
    assert state["epoch"] == 4


def test_a_module_in_extra_may_be_wrapped_otherwise_than_when_it_was_saved(tmp_path):
    saved, live = nn.Linear(4, 6), nn.Linear(4, 6)
    save(tmp_path, *pair(), step=1, extra={"ema": nn.DataParallel(saved)})
    resume(tmp_path, *pair(), extra={"ema": live})
    assert_same(live.state_dict(), saved.state_dict())


def test_an_object_whose_empty_state_dcp_left_out_loads(tmp_path):
    model, optimizer = pair()
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 10)
    scheduler.own_setting = 1
    dcp.save({"model": model.state_dict(), "warmup": scheduler.state_dict()}, checkpoint_id=tmp_path)
    scheduler.last_epoch = 5
    resume(tmp_path, model, extra={"warmup": scheduler})
    assert scheduler.last_epoch == 0


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"other": nn.Linear(4, 6)}, r"has no extra\['other'\]"),
        ({"ema": nn.Linear(4, 5)}, "differs from the module in bias, weight"),
        ({"ema": [torch.ones(6)]}, "is not a list of 1 item"),
        ({"ema": {"scale": torch.ones(1)}}, "has no 'scale'"),
        ({"ema": {"bias": torch.ones(1)}}, r"is \[6\] in .*, not \[1\]"),
    ],
)
def test_a_live_object_that_does_not_fit_is_refused_before_any_change(extra, words, tmp_path):
    save(tmp_path, *pair(), step=1, extra={"ema": nn.Linear(4, 6)})
    model, optimizer = pair()
    before = model.weight.clone()
    with pytest.raises(ShardmendError, match=words):
        resume(tmp_path, model, optimizer, extra=extra)
    assert torch.equal(model.weight, before)


def test_an_average_in_a_stock_checkpoint_goes_into_a_live_module(tmp_path):
    model, saved, live = (nn.Linear(4, 6) for _ in range(3))
    dcp.save({"model": model.state_dict(), "ema": saved.state_dict()}, checkpoint_id=tmp_path)
    resume(tmp_path, model, extra={"ema": live})
    assert_same(live.state_dict(), saved.state_dict())


def test_extra_state_survives_a_conversion_to_another_layout(tmp_path):
    model, optimizer = pair()
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    save(tmp_path / "run", model, optimizer, step=1, extra={"seen": 5, "model": PLAIN})
    for layout in ("dcp", "torch"):
        shardmend.reshard(tmp_path / "run", tmp_path / layout, to=layout)
        assert resume(tmp_path / layout, *pair()).extra == {"seen": 5, "model": PLAIN}


PACKINGS = {
    "bytes": (lambda held: torch.tensor(list(pickle.dumps(held)), dtype=torch.uint8), lambda s: pickle.loads(bytes(s))),
    "empty at first": (lambda held: torch.tensor(held or [], dtype=torch.int64), lambda state: state.tolist()),
    "None at first": (lambda held: held and torch.tensor(held), lambda state: state.tolist()),
    "stream": (lambda held: io.BytesIO(bytes(held or [])), lambda state: list(state.getvalue())),
    "dictionary": (lambda held: {3: torch.tensor(held or []), "kind": "max"}, lambda state: state[3].tolist()),
}


@pytest.mark.parametrize("writer", ["save", "dcp.save", "torch.save"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_modules_extra_state_may_differ_in_size_from_a_new_models(packing, writer, tmp_path):
    pack, unpack = PACKINGS[packing]

    class Scaled(nn.Linear):
        history = None

        def get_extra_state(self):
            return pack(self.history)

        def set_extra_state(self, state):
            self.history = unpack(state)

    first, second = (nn.Sequential(Scaled(2, 2), Scaled(2, 2)) for _ in range(2))
    first[0].history, first[1].history = [1, 2, 3], [4] * 9
    if writer == "save":
        save(tmp_path, first, optim.SGD(first.parameters()), step=7)
    elif writer == "dcp.save":
        dcp.save({"model": first.state_dict()}, checkpoint_id=tmp_path)
    else:
        torch.save(first.state_dict(), tmp_path / "model.pt")
    resume(tmp_path, second)
    assert [layer.history for layer in second] == [[1, 2, 3], [4] * 9]
    assert torch.equal(second[0].weight, first[0].weight)


def assert_as_stored(case, model, adam):
    live = load_file(DATA / case / "live.safetensors")
    assert_same(model.state_dict(), {name: live[name] for name in ("weight", "bias")})
    assert torch.equal(adam.state[model.bias]["exp_avg"], live["bias.exp_avg"])
    assert adam.param_groups[0]["lr"] == 0.001 / 4
    return live


@pytest.mark.parametrize(("run", "keys"), [("plain", ["epoch", "order"]), ("sharded-extra", ["epoch"])])
def test_a_checkpoint_of_schema_1_resumes(run, keys):
    model, optimizer = pair()
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    resumed = resume(DATA / "training-save-1" / run, model, optimizer, scheduler=scheduler)
    assert_as_stored("training-save-1", model, optimizer)
    assert resumed.step == scheduler.last_epoch == 2
    assert list(resumed.extra) == keys
    # That schema has only rank 0's part of a DTensor.
    lost = [found.severity for found in resumed.findings if "extra['ema']" in found.message]
    assert lost == (["warning"] if run == "sharded-extra" else [])


def test_a_checkpoint_of_schema_2_resumes():
    model, ema = nn.Linear(4, 6), nn.Linear(4, 6)
    optimizers = [optim.SGD([model.weight], 0.1, 0.9), optim.AdamW([model.bias])]
    schedulers = [optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in optimizers]
    resumed = resume(DATA / "training-save-2", model, optimizers, scheduler=schedulers, extra={"ema": ema})
    live = assert_as_stored("training-save-2", model, optimizers[1])
    assert torch.equal(ema.weight, live["ema.weight"])
    assert resumed.extra["epoch"] == 7
    assert resumed.extra_by_rank == {"position": [10, 11]}


def test_a_later_schema_and_a_lost_folder_of_extra_state_are_refused(tmp_path):
    checkpoint = shutil.copytree(DATA / "training-save-2/checkpoint-2", tmp_path / "checkpoint-2")
    for folder in ("shardmend-seal", "__extra"):
        shutil.rmtree(checkpoint / folder)
    with pytest.raises(ShardmendError, match="__extra is missing"):
        resume(checkpoint, nn.Linear(4, 6))
    entries = torch.load(checkpoint / "extra_state.pt")
    torch.save(entries | {"shardmend": {"schema": 3}}, checkpoint / "extra_state.pt")
    with pytest.raises(ShardmendError, match="a later release"):
        resume(checkpoint, nn.Linear(4, 6))
