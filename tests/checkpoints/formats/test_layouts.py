"""Every layout gives the tensors that the live process held, bit for bit."""

import argparse
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import shardmend
from shardmend.checkpoints.formats import manifest

from support.oracle import DATA, assert_same, fingerprint, labels_of, load_strictly, same_bits, truth_of, written

LIVE_MODELS = [
    *("zero1-bf16-optimizer", "zero2", "zero2-fp32-tied", "zero2-sgd", "zero3", "zero3-fp32-tied"),
    *("dcp", "dcp-tied", "dcp-columns", "dcp-top-level", "dcp-per-rank-metadata", "dcp-safetensors", "hf"),
]
LIVE = [*LIVE_MODELS, "zero1", "zero2-aligned-elastic", "zero3-odd", "zero3-lora-nofrozen"]
STORED = [
    *sorted(path.name for pattern in ("ds-v*", "dcp-*", "hf-*") for path in DATA.glob(pattern)),
    *("ds-cuda-z3-bf16-w2-fusedadam", "ds-z2-fp16-w3-offload", "ds-z3-bf16-w11", "ds-lightning-z2-w2"),
]


def assert_merges_to(source, truth, out, warnings=()):
    before = fingerprint(source if source.is_dir() else source.parent)
    report = shardmend.check(source)
    assert report.status == "healthy"
    assert [finding.id for finding in report.findings if finding.severity != "note"] == list(warnings)
    checkpoint = shardmend.open(source)
    assert checkpoint.weights.keys() == truth.keys()
    for name, weight in checkpoint.weights.items():
        array, expected = weight.read(), truth[name].detach()
        assert array.shape == expected.shape
        assert f"torch.{array.dtype}" == str(expected.dtype)
        assert array.tobytes() == expected.contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()
    assert fingerprint(source if source.is_dir() else source.parent) == before
    shardmend.merge(source, out, as_="state-dict")
    assert_same(written(out), truth)


@pytest.mark.parametrize("case", LIVE)
def test_a_fresh_checkpoint_gives_the_weights_of_its_process(case, live, tmp_path):
    assert_merges_to(live / case / "run", truth_of(live / case), tmp_path / "out")
    unchecked = case in ("hf", "dcp-safetensors")
    assert set(labels_of(tmp_path / "out").values()) == {"unchecked" if unchecked else "verified"}


@pytest.mark.parametrize("case", STORED)
def test_a_checkpoint_from_another_release_gives_the_recorded_weights(case, tmp_path):
    warnings = ["ckpt-bad-converter"] if "0.16.0" in case else []
    assert_merges_to(DATA / case / "ckpt", truth_of(DATA / case), tmp_path / "out", warnings)


@pytest.mark.parametrize("case", LIVE_MODELS)
def test_from_pretrained_gives_the_live_logits(case, live, tmp_path):
    logits = load_file(live / case / "logits.safetensors")["logits"]
    shardmend.merge(live / case / "run", tmp_path / "out", dtype="bf16" if logits.dtype == torch.bfloat16 else None)
    model = load_strictly(transformers.AutoModelForCausalLM, tmp_path / "out")
    with torch.no_grad():
        actual = model(torch.arange(3, 11).view(1, 8)).logits
    # Training in bf16 also rounds the rotary frequencies, which are not saved.
    tolerance = {"atol": 4e-3, "rtol": 0} if actual.dtype == torch.bfloat16 else {}
    torch.testing.assert_close(actual, logits, **tolerance)
    assert ("lm_head.weight" in written(tmp_path / "out")) == ("tied" not in case)


def test_one_ranks_dtensors_are_refused_under_any_name(cli, tmp_path):
    (tmp_path / "model.pt").write_bytes(min((DATA / "fsdp-verl-fsdp1-torch23/ckpt").glob("model_*")).read_bytes())
    result = cli("check", tmp_path / "model.pt")
    assert result.code == 2
    assert "DTensor" in result.err


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in/model.pt"


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_every_dtype_and_strided_view_is_read(options, file, tmp_path):
    base = torch.arange(360.0).reshape(6, 5, 12)
    dtypes = ["float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool", "complex64"]
    if "_use_new_zipfile_serialization" not in options:
        dtypes += ["float8_e4m3fn", "float8_e5m2", "uint16"]
    state = {f"{kind}.weight": base[0, :3, :5].to(getattr(torch, kind)) for kind in dtypes}
    views = [base.permute(2, 0, 1), base[1:, ::2, 3:9], base[2], base[0, 0].expand(4, 12), base[3, 4, 5], base[:0]]
    state |= {f"view.{index}": view for index, view in enumerate(views)}
    torch.save(state, file, **options)
    assert_merges_to(file, state, tmp_path / "out")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state, optimizer: {"model": state, "optimizer": optimizer, "args": argparse.Namespace(lr=1)},
        lambda state, optimizer: {"anything": state, "opt": optimizer, "rng": torch.get_rng_state()},
        lambda state, _: {"model_state_dict": state, "class_weight": torch.ones(3), "seen": np.arange(3), "s": {1}},
        lambda state, _: {"state": {"model": state}, "ema": {name: value + 1 for name, value in state.items()}},
        lambda state, optimizer: [state, optimizer, 3],
        lambda state, _: {f"_orig_mod.module.{name}": value for name, value in state.items()},
        lambda state, _: {name.replace(".", "._checkpoint_wrapped_module."): value for name, value in state.items()},
    ],
)
def test_the_model_is_found_in_a_nested_state(wrap, file, tmp_path):
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([1, 2])).sum().backward()
    optimizer.step()
    torch.save(wrap(model.state_dict(), optimizer.state_dict()), file)
    assert_merges_to(file, model.state_dict(), tmp_path / "out")


def test_the_model_is_recognised_by_its_matrices_and_other_weights_are_reported(file):
    model = {"W_in": torch.ones(2, 3), "W_out": torch.ones(3, 2)}
    torch.save({"sae": model, "loss": torch.tensor(0.5)}, file)
    assert shardmend.open(file).weights.keys() == model.keys()
    torch.save({"model": model, "prompt": {"tokens": torch.ones(4, 2)}}, file)
    [finding] = shardmend.open(file).findings
    assert finding.severity == "warning"
    assert "prompt" in finding.message


def test_an_empty_tensor_is_not_always_a_placeholder(file, tmp_path):
    state = {"a.weight": torch.ones(2, 2), "loss_weight": torch.ones(0)}
    torch.save(state, file)
    assert_merges_to(file, state, tmp_path / "out")


def test_a_whole_pickled_module_gives_its_state_dict(file, tmp_path):
    model = small_model()
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    torch.save(model, file)
    assert_merges_to(file, model.state_dict(), tmp_path / "out")


def test_a_submodule_called_module_keeps_its_name(file, tmp_path):
    state = {"module.weight": torch.ones(2, 2), "head.weight": torch.zeros(2, 2)}
    torch.save(state, file)
    assert_merges_to(file, state, tmp_path / "out")


def test_two_models_keep_their_keys_until_one_is_chosen(file, cli, tmp_path):
    first, second = nn.Linear(2, 3).state_dict(), nn.Linear(3, 1).state_dict()
    torch.save({"generator": first, "critic": second}, file)
    assert set(shardmend.open(file).weights) == {"generator.weight", "generator.bias", "critic.weight", "critic.bias"}
    assert cli("merge", file, tmp_path / "out", "--key", "critic").code == 0
    assert_same(written(tmp_path / "out"), second)
    assert "generator, critic" in cli("merge", file, tmp_path / "other", "--key", "typo").err


def test_a_file_without_crcs_is_healthy_and_unchecked(file, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(small_model().state_dict(), file)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_merges_to(file, small_model().state_dict(), tmp_path / "out")
    assert set(labels_of(tmp_path / "out").values()) == {"unchecked"}


def test_zip64_fields_are_read(file, tmp_path, monkeypatch):
    """Python's zipfile, told that everything is too large for 32 bits, writes what torch does past 4 GiB."""
    torch.save(small_model().state_dict(), tmp_path / "plain.pt")
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    with zipfile.ZipFile(tmp_path / "plain.pt") as plain, zipfile.ZipFile(file, "w") as zip64:
        for name in plain.namelist():
            zip64.writestr(name, plain.read(name))
    assert b"\xff" * 8 in file.read_bytes()
    assert_merges_to(file, small_model().state_dict(), tmp_path / "out")


def test_a_tied_name_that_save_model_dropped_is_restored(file, tmp_path):
    model = small_model()
    model[2].weight = model[0].weight
    save_model(model, file.with_name("model.safetensors"))
    assert_merges_to(file.parent, model.state_dict(), tmp_path / "out")


def test_the_more_precise_of_two_exports_is_used(file, tmp_path):
    weight = torch.randn(5, 5)
    torch.save({"a.weight": weight}, file.with_name("pytorch_model.bin"))
    save_file({"a.weight": weight.bfloat16()}, file.with_name("model.safetensors"))
    shardmend.merge(file.parent, tmp_path / "out")
    assert same_bits(written(tmp_path / "out")["a.weight"], weight)


@pytest.mark.parametrize(
    ("value", "name"),
    [(lambda: torch.eye(3).to_sparse(), "sparse"), (lambda: torch.empty(2, 2, device="meta"), "meta")],
)
def test_tensors_of_other_kinds_are_refused_by_name(value, name, file, cli):
    torch.save({"a.weight": torch.ones(2, 2), "b.weight": value()}, file)
    result = cli("check", file)
    assert result.code == 2
    assert name in result.err


def test_the_manifest_is_not_parsed_again_for_each_shard(file, tmp_path, monkeypatch):
    torch.save({f"layer{index}.weight": torch.ones(8, 8) for index in range(6)}, file)
    shardmend.merge(file, tmp_path / "out", as_="state-dict", max_shard_size=256)
    assert len(list(tmp_path.glob("out/*.safetensors"))) == 6
    read_json = Mock(wraps=manifest.read_json)
    monkeypatch.setattr(manifest, "read_json", read_json)
    shardmend.open(tmp_path / "out")
    assert 1 <= read_json.call_count <= 2
