"""Zeros and huge values in place of trained weights are damage. The zeros of real models are not."""

import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import shardmend
from shardmend.checkpoints.loading.load import LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import open_storage

from live.common import llama
from support import faults
from support.oracle import DATA, assert_same, errors_of, truth_of, written
from support.saved_models import accepted_in, follow_advice, manifest_of, save_llama

DOWN = "model.layers.1.mlp.down_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def keep_one_shard(weight, rank, ranks):
    for index, shard in enumerate(weight.chunk(ranks)):
        if index != rank:
            shard.zero_()


FAULTS = {
    "a matrix of 3e37": (DOWN, lambda weight: weight.fill_(3e37), "ckpt-huge-values"),
    "one huge negative value": (DOWN, lambda weight: weight[3, 4].fill_(-1e20), "ckpt-huge-values"),
    "a huge norm": ("model.norm.weight", lambda weight: weight.fill_(1e12), "ckpt-huge-values"),
    "an embedding of zeros": (EMBEDDING, torch.Tensor.zero_, "ckpt-zero-weights"),
    "a head of zeros": ("lm_head.weight", torch.Tensor.zero_, "ckpt-zero-weights"),
    "a matrix of zeros": (DOWN, torch.Tensor.zero_, "ckpt-zero-weights"),
    "the first of 2 shards": (DOWN, lambda weight: keep_one_shard(weight, 0, 2), "ckpt-zero-weights"),
    "the second of 3 shards": (DOWN, lambda weight: keep_one_shard(weight, 1, 3), "ckpt-zero-weights"),
    "one shard of the embedding": (EMBEDDING, lambda weight: keep_one_shard(weight, 0, 4), "ckpt-zero-weights"),
    "one shard of a norm": ("model.norm.weight", lambda weight: keep_one_shard(weight, 0, 2), "ckpt-zero-weights"),
}


@pytest.mark.parametrize("container", ["safetensors", "torch"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_weight_that_cannot_be_the_trained_one_is_lost(fault, container, tmp_path, cli):
    name, corrupt, finding_id = FAULTS[fault]
    folder = save_llama(tmp_path / "model", lambda model: corrupt(model.get_parameter(name)))
    stored = load_file(folder / "model.safetensors")
    if container == "torch":  # its checksums agree with the wrong values
        torch.save(stored, folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()

    report = shardmend.check(folder)
    assert errors_of(report) == {finding_id}
    assert report.lost == (name,)
    refused = cli("merge", folder, tmp_path / "out")
    assert refused.code == 3
    assert f"--accept {finding_id}" in refused.err
    assert not (tmp_path / "out").exists()
    with pytest.raises(shardmend.DamagedCheckpointError):
        shardmend.open(folder).weights[name].read()

    assert cli("merge", folder, tmp_path / "out", "--accept", finding_id).code == 0
    assert_same(written(tmp_path / "out"), stored)


def test_a_shard_of_zeros_in_every_matrix_is_damage(tmp_path):
    def lose_a_shard(model):
        for weight in model.parameters():
            weight.chunk(4)[1].zero_()

    report = shardmend.check(save_llama(tmp_path / "model", lose_a_shard))
    assert errors_of(report) == {"ckpt-zero-weights"}
    assert DOWN in report.lost


@pytest.mark.parametrize(("case", "status"), [("zero2", "recoverable"), ("zero3", "lost")])
def test_a_rank_that_saved_zeros_with_valid_checksums_is_damage(case, status, copy_of):
    def zero_weights(state):
        shards = state["optimizer_state_dict"]
        for flat in shards.get("fp32_flat_groups") or shards["single_partition_of_fp32_groups"]:
            flat.data.zero_()

    checkpoint = copy_of(case)
    faults.resave(faults.shards_of(checkpoint, case)[1], zero_weights)
    report = shardmend.check(checkpoint)
    assert report.status == status
    assert not report.resumable


def test_a_tensor_parallel_matrix_with_only_one_ranks_columns_is_lost(tmp_path, cli):
    name, folder = "blocks.0.down.weight", shutil.copytree(DATA / "dcp-fsdp2-tp-2x2/ckpt", tmp_path / "in")
    weights = load_checkpoint(*open_storage(folder), LoadOptions()).metadata.weights
    for _, array in list(weights[name].copies[0].chunks)[1:]:
        faults.patch_with_checksum(Path(array.file), array.offset_bytes, bytes(array.span_bytes))
    report = shardmend.check(folder)
    assert errors_of(report) == {"ckpt-zero-weights"}
    assert report.lost == (name,)
    assert cli("merge", folder, tmp_path / "out").code == 3


def test_a_zero_matrix_of_an_unknown_architecture_is_judged_by_the_other_layers(tmp_path):
    torch.manual_seed(0)
    state = {f"blocks.{layer}.{name}.weight": torch.randn(16, 16) for layer in range(3) for name in ("up", "down")}
    state |= {f"blocks.{layer}.modulation.weight": torch.zeros(16, 16) for layer in range(3)}
    save_file(state, tmp_path / "in.safetensors")
    assert shardmend.check(tmp_path / "in.safetensors").status == "healthy"
    state["blocks.1.up.weight"].zero_()
    save_file(state, tmp_path / "in.safetensors")
    assert shardmend.check(tmp_path / "in.safetensors").lost == ("blocks.1.up.weight",)


def test_lora_b_may_be_all_zeros_but_not_one_shard(tmp_path):
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules="all-linear")).requires_grad_(False)
    model.save_pretrained(tmp_path)
    assert shardmend.check(tmp_path).status == "healthy"
    factor = model.base_model.model.model.layers[0].mlp.up_proj.lora_B.default.weight
    keep_one_shard(factor.normal_(), 0, 2)
    model.save_pretrained(tmp_path)
    assert shardmend.check(tmp_path).lost == ("base_model.model.model.layers.0.mlp.up_proj.lora_B.weight",)


@pytest.mark.parametrize(
    ("start", "size", "lost"),
    [(8192, 4096, ("a.weight",)), (9001, 4096, ("a.weight",)), (36864, 8192, ("a.weight", "b.weight"))],
)
def test_a_zero_filled_range_is_repaired_to_the_last_byte(start, size, lost, tmp_path):
    torch.manual_seed(0)
    state = {f"{name}.weight": torch.randn(100, 100) for name in "abc"}
    save_file(state, tmp_path / "intact.safetensors")
    damaged = shutil.copy(tmp_path / "intact.safetensors", tmp_path / "damaged.safetensors")
    faults.patch(damaged, start, bytes(size))
    report = shardmend.check(damaged)
    assert errors_of(report) == {"ckpt-zeroed-hole"}
    assert report.lost == lost
    shardmend.repair(damaged, tmp_path / "out", fill_from=tmp_path / "intact.safetensors")
    assert_same(written(tmp_path / "out"), state)


def test_a_zero_filled_range_is_found_despite_a_valid_checksum(tmp_path):
    torch.manual_seed(0)
    weight = torch.randn(100, 100)
    weight.view(-1)[1234:3456] = 0
    torch.save({"a.weight": weight}, tmp_path / "in.pt")
    assert errors_of(shardmend.check(tmp_path / "in.pt")) == {"ckpt-zeroed-hole"}


def layers_with_zero_rows(*names):
    torch.manual_seed(0)
    state = {f"layers.{layer}.{kind}.weight": torch.randn(64, 128) for layer in range(3) for kind in "qkv"}
    for name in names:
        state[f"layers.{name}.weight"][16:32] = 0
    return state


def test_zero_filled_rows_are_found_and_only_those_rows_are_replaced(tmp_path, cli):
    damaged, older = (
        layers_with_zero_rows("1.k"),
        {name: weight + 1 for name, weight in layers_with_zero_rows().items()},
    )
    save_file(damaged, tmp_path / "damaged.safetensors")
    save_file(older, tmp_path / "older.safetensors")
    report = shardmend.check(tmp_path / "damaged.safetensors")
    assert errors_of(report) == {"ckpt-zeroed-hole"}
    assert report.lost == ("layers.1.k.weight",)
    assert cli("merge", tmp_path / "damaged.safetensors", tmp_path / "out").code == 3

    shardmend.repair(tmp_path / "damaged.safetensors", tmp_path / "out", fill_from=tmp_path / "older.safetensors")
    damaged["layers.1.k.weight"][16:32] = older["layers.1.k.weight"][16:32]
    assert_same(written(tmp_path / "out"), damaged)


@pytest.mark.parametrize("names", [("1.q", "1.k", "1.v"), ("0.k", "1.k", "2.k")], ids=["a pruned head", "padding"])
def test_zero_rows_that_other_matrices_share_are_healthy(names, tmp_path):
    save_file(layers_with_zero_rows(*names), tmp_path / "in.safetensors")
    assert shardmend.check(tmp_path / "in.safetensors").status == "healthy"


def zeroed(rows=slice(None), columns=slice(None), shape=(64, 4096)):
    weight = torch.randn(shape)
    weight[rows, columns] = 0
    return weight


HEALTHY = {
    "a padding token": lambda: {"embed_tokens.weight": zeroed(rows=0)},
    "mostly unused tokens": lambda: {"embed_tokens.weight": zeroed(rows=slice(25, None))},
    "reserved tokens in the middle": lambda: {"embed_tokens.weight": zeroed(rows=slice(3, 40))},
    "positions that were added": lambda: {"position_embeddings.weight": zeroed(rows=slice(32, None))},
    "padding rows": lambda: {"up.weight": zeroed(rows=slice(50, None))},
    "padding columns": lambda: {"down.weight": zeroed(columns=slice(2000, None))},
    "padding on both sides": lambda: {"a.weight": torch.nn.functional.pad(torch.randn(60, 2000), (0, 2000, 0, 4))},
    "pruned rows": lambda: {"a.weight": zeroed(rows=slice(None, None, 3))},
    "pruned values": lambda: {"a.weight": torch.randn(64, 4096) * (torch.rand(64, 4096) < 0.001)},
    "a triangular matrix": lambda: {"a.weight": torch.randn(2048, 2048).tril()},
    "a block-diagonal matrix": lambda: {"a.weight": torch.block_diag(*torch.randn(3, 8, 1500))},
    "one matrix that starts at zero": lambda: {"gate.weight": torch.zeros(64, 64), "a.weight": torch.randn(8, 8)},
    "a mask at the lowest float": lambda: {"attn.bias": torch.full((1, 1, 8, 8), torch.finfo().min).triu(1)},
}


@pytest.mark.parametrize("case", HEALTHY)
def test_legitimate_values_are_healthy(case, tmp_path):
    torch.manual_seed(0)
    save_file(HEALTHY[case](), tmp_path / "in.safetensors")
    assert [finding.id for finding in shardmend.check(tmp_path / "in.safetensors").findings] == ["ckpt-unchecked"]


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "FacebookAI/roberta-base",  # its token types and its padding position are zeros
        "google-t5/t5-small",  # its embedding holds values in the hundreds
    ],
)
def test_a_pretrained_model_is_healthy(name):
    weights = huggingface_hub.try_to_load_from_cache(name, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"{name} is not in the Hugging Face cache; `make models` downloads it")
    report = shardmend.check(weights)
    assert [finding for finding in report.findings if finding.severity != "note"] == []


def test_minus_infinity_among_trained_values_is_no_mask(tmp_path):
    torch.manual_seed(0)
    experts = torch.randn(4, 16, 16)
    experts[1, 2, 3] = -torch.inf
    save_file({"experts.gate_up_proj": experts}, tmp_path / "in.safetensors")
    assert shardmend.check(tmp_path / "in.safetensors").lost == ("experts.gate_up_proj",)


def test_an_accepted_finding_is_recorded_in_every_later_export(tmp_path, cli, here):
    folder = save_llama(tmp_path / "model", lambda model: model.get_parameter(DOWN).zero_())
    commands = follow_advice(cli, "check", folder, "--accept", "ckpt-zero-weights")
    assert commands == [f"shardmend merge {folder} model-merged --accept ckpt-zero-weights"]
    shardmend.merge("model-merged", "cast", dtype="bf16")
    assert manifest_of(here / "cast")["findings"] == [{"id": "ckpt-zero-weights", "accepted": True, "tensors": [DOWN]}]
    report = shardmend.check("cast")
    assert report.status == "healthy"
    assert accepted_in(report) == {"ckpt-zero-weights"}


def test_a_proven_fault_cannot_be_accepted(copy_of, live, tmp_path, cli):
    checkpoint = copy_of("zero3")
    faults.nan(faults.shards_of(checkpoint, "zero3")[0], truth_of(live / "zero3"))
    answer = cli("merge", checkpoint, tmp_path / "out", "--accept", "ckpt-non-finite")
    assert answer.code == 3
    assert "--accept" not in answer.err


@pytest.mark.parametrize("verb", ["check", "latest", "doctor"])
def test_a_mistyped_id_is_refused(verb, live, cli):
    answer = cli(verb, live / "zero2/run", "--accept", "ckpt-zeroed-holes")
    assert answer.code == 2
    assert "The most similar id is ckpt-zeroed-hole." in answer.err
