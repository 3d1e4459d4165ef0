"""Casts round as torch does, and values that are not finite are judged by what the tensor is."""

import numpy as np
import pytest
import torch

import shardmend

from support.oracle import assert_same, errors_of, written

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def edge_cases(dtype):
    """Return every 16-bit pattern or, for wider types, each side of every rounding boundary, and random bits."""
    upper = np.arange(1 << 16, dtype=np.uint32)
    if dtype.itemsize == 2:
        return torch.from_numpy(upper.astype(np.uint16)).view(dtype)
    lower = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    noise = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, np.uint32)
    values = torch.from_numpy(np.append(upper[:, None] << 16 | lower, noise)).view(torch.float32)
    return values if dtype == torch.float32 else values.double() * (1 + 2**-40)


@pytest.mark.parametrize("option", TYPES)
@pytest.mark.parametrize("source", [torch.float64, *TYPES.values()])
def test_casts_round_as_torch_does(source, option, tmp_path):
    values = edge_cases(source)
    values = values[values.to(TYPES[option]).isfinite()]
    state = {"a.weight": values, "count": torch.tensor([2**60 + 1]), "flag": torch.tensor([True])}
    state["scaled"] = torch.ones(3).to(torch.float8_e4m3fn)
    torch.save(state, tmp_path / "in.pt")
    shardmend.merge(tmp_path / "in.pt", tmp_path / "out", dtype=option, accept="ckpt-huge-values")
    assert_same(written(tmp_path / "out"), state | {"a.weight": values.to(TYPES[option])})


@pytest.mark.parametrize("name", ["a.weight", "causal_mask"])
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_a_finite_value_that_overflows_fp16_is_an_error(name, source, cli, tmp_path):
    torch.save({name: torch.tensor([[1.0, -65520.0]]).to(source)}, tmp_path / "in.pt")
    answer = cli("merge", tmp_path / "in.pt", tmp_path / "out", "--dtype", "fp16")
    assert answer.code == 2
    assert name in answer.err
    assert "bf16" in answer.err
    assert [path.name for path in tmp_path.iterdir()] == ["in.pt"]


@pytest.mark.parametrize("option", TYPES)
def test_an_infinite_mask_is_cast(option, tmp_path):
    mask = torch.tensor([[0.0, -torch.inf, 65519.0]])
    torch.save({"mask": mask}, tmp_path / "in.pt")
    shardmend.merge(tmp_path / "in.pt", tmp_path / "out", dtype=option)
    assert_same(written(tmp_path / "out"), {"mask": mask.to(TYPES[option])})


@pytest.mark.parametrize("dtype", [torch.float64, *TYPES.values(), torch.float8_e5m2])
@pytest.mark.parametrize(
    ("name", "value", "severities"),
    [
        ("a.weight", torch.nan, ["error"]),
        ("a.weight", torch.inf, ["error"]),
        ("a.weight", -torch.inf, ["error"]),
        ("gate", torch.inf, ["error"]),
        ("attention_mask", torch.nan, ["error"]),
        ("attn.bias", -torch.inf, ["warning"]),
        ("tracker.best_loss", torch.inf, ["warning"]),
        ("tracker.best_loss", torch.nan, ["error"]),
        ("max_pool.gate", torch.inf, ["error"]),
        ("attention_mask", -torch.inf, []),
        ("a.weight", -57344.0, []),
    ],
)
def test_the_severity_of_a_non_finite_value_depends_on_the_tensor(name, value, severities, dtype, tmp_path):
    tensor = torch.ones(40, 40)
    tensor[-1, -1] = value
    torch.save({name: tensor.to(dtype)}, tmp_path / "in.pt")
    report = shardmend.check(tmp_path / "in.pt")
    assert [finding.severity for finding in report.findings] == severities
    assert report.lost == ((name,) if severities == ["error"] else ())


def test_an_infinite_parameter_is_damage_even_if_it_is_named_mask(tmp_path):
    torch.save({"mask": torch.nn.Parameter(torch.tensor([-torch.inf]))}, tmp_path / "in.pt")
    assert errors_of(shardmend.check(tmp_path / "in.pt")) == {"ckpt-non-finite"}


def test_an_infinite_amsgrad_maximum_is_damage(tmp_path):
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters(), amsgrad=True)
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.state[layer.bias]["max_exp_avg_sq"][0] = torch.inf
    torch.save({"model": layer.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in.pt")
    assert errors_of(shardmend.check(tmp_path / "in.pt")) == {"ckpt-non-finite"}


def test_a_nan_between_the_elements_of_a_view_is_no_damage(tmp_path):
    storage = torch.ones(10)
    storage[1::2] = torch.nan
    torch.save({"a.weight": storage[::2]}, tmp_path / "in.pt")
    assert shardmend.check(tmp_path / "in.pt").status == "healthy"
