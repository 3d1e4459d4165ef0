"""A checkpoint that may lack weights keeps its status, but is not exported as a model."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import shardmend

from live.common import llama
from support.oracle import DATA, assert_same, errors_of, labels_of, load_strictly, truth_of, written
from support.saved_models import accepted_in, follow_advice, save_llama


@pytest.fixture(params=["with config", "without config"])
def without_frozen(request, copy_of):
    """A checkpoint that DeepSpeed saved with `exclude_frozen_parameters`."""
    checkpoint = copy_of("zero2-nofrozen")
    if request.param == "without config":
        (checkpoint / "config.json").unlink()
    return checkpoint


def test_a_save_without_frozen_weights_is_healthy_and_says_what_it_lacks(without_frozen, cli, here):
    report = shardmend.check(without_frozen)
    assert report.status == "healthy"
    assert report.resumable
    assert not report.complete
    assert "frozen" in cli("check", without_frozen).out
    assert "ckpt-missing-tensors" in cli("latest", without_frozen.parent).err
    follow_advice(cli, "check", without_frozen)


@pytest.mark.parametrize("verb", ["merge", "repair"])
def test_a_save_without_frozen_weights_is_refused_without_a_base(verb, without_frozen, cli, tmp_path):
    answer = cli(verb, without_frozen, tmp_path / "out")
    assert answer.code == 2
    assert "--base" in answer.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("write", [shardmend.merge, shardmend.repair])
def test_the_base_supplies_the_frozen_weights(write, without_frozen, live, tmp_path):
    write(without_frozen, tmp_path / "out", base=live / "hf/run/checkpoint-2")
    trained = truth_of(live / "zero2-nofrozen")
    state = load_strictly(transformers.AutoModelForCausalLM, tmp_path / "out").state_dict()
    assert_same(state, truth_of(live / "hf") | trained)
    assert {name for name, label in labels_of(tmp_path / "out").items() if label != "filled"} == trained.keys()


def test_a_state_dict_holds_what_is_stored_and_records_that_weights_are_missing(without_frozen, live, cli, here):
    shardmend.merge(without_frozen, "stored", as_="state-dict")
    assert_same(written(here / "stored"), truth_of(live / "zero2-nofrozen"))
    assert cli("merge", "stored", "out").code == 2
    shardmend.merge("stored", "out", base=live / "hf/run/checkpoint-2")
    load_strictly(transformers.AutoModelForCausalLM, here / "out")


def test_accepting_missing_tensors_writes_the_rest_without_a_load_line(copy_of, cli, tmp_path):
    answer = cli("merge", copy_of("zero2-nofrozen"), tmp_path / "out", "--accept", "ckpt-missing-tensors")
    assert answer.code == 0
    assert "Load it" not in answer.out
    assert shardmend.check(tmp_path / "out").status == "lost"


def save_rank_files(folder, state, ranks, kept):
    """Write the files of `HuggingFaceStorageWriter` for the first `kept` of `ranks` ranks."""
    folder.mkdir()
    for rank in range(kept):
        chunks = {name: tensor.chunk(ranks)[rank].contiguous() for name, tensor in state.items()}
        offsets = {
            name: {"saved_offsets": [rank * len(tensor.chunk(ranks)[0]), *[0] * (tensor.ndim - 1)]}
            for name, tensor in state.items()
        }
        metadata = {"format": "pt", "DCP_SHARDING_INFO": json.dumps(offsets)}
        save_file(chunks, folder / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors", metadata)
    return folder


@pytest.mark.parametrize("has_last_rank", [True, False])
def test_rank_files_without_a_world_size_need_a_base_to_prove_them_complete(
    has_last_rank, copy_of, live, cli, tmp_path
):
    checkpoint, base = copy_of("dcp-safetensors"), live / "hf/run/checkpoint-2"
    (checkpoint / "config.json").unlink()
    if not has_last_rank:
        next(checkpoint.glob("shard-00003*")).unlink()
    assert shardmend.check(checkpoint).status == "healthy"
    refused = cli("merge", checkpoint, tmp_path / "out")
    assert refused.code == 2
    assert "--accept ckpt-possibly-incomplete" in refused.err
    assert cli("merge", checkpoint, tmp_path / "out", "--base", base).code == (0 if has_last_rank else 3)


def test_a_short_last_chunk_proves_that_no_rank_is_missing(tmp_path):
    state = {"a.weight": torch.randn(46, 4), "b.weight": torch.randn(12, 4)}
    shardmend.merge(save_rank_files(tmp_path / "in", state, ranks=3, kept=3), tmp_path / "out")
    assert_same(written(tmp_path / "out"), state)


def test_a_pipeline_layer_that_another_checkpoint_has_is_missing(tmp_path):
    for step in (3, 6):
        shutil.copytree(DATA / "ds-pipeline-z1-w2-frozen/ckpt", tmp_path / f"checkpoint-{step}")
    for layer in sorted((tmp_path / "checkpoint-6").glob("*/layer_*")):
        content = layer.read_bytes()
        layer.unlink()
        assert "ckpt-missing-shards" in errors_of(shardmend.check(tmp_path / "checkpoint-6")), layer.name
        layer.write_bytes(content)


def test_weights_beside_the_model_are_not_dropped_silently(tmp_path, cli, here):
    model, head = llama().state_dict(), torch.nn.Linear(12, 2).state_dict()
    torch.save({"model": model, "head": head}, "in.pt")
    assert cli("merge", "in.pt", "out").code == 2
    follow_advice(cli, "check", "in.pt")
    assert cli("merge", "in.pt", "chosen", "--key", "model").code == 0
    assert accepted_in(shardmend.merge("in.pt", "out", accept="ckpt-not-included")) == {"ckpt-not-included"}


def test_trained_biases_that_the_config_lacks_are_refused(tmp_path, cli, here):
    base = save_llama(tmp_path / "base")
    torch.save(llama(attention_bias=True).state_dict(), "in.pt")
    answer = cli("merge", "in.pt", "out", "--base", base)
    assert answer.code == 2
    assert "q_proj.bias" in answer.err
    follow_advice(cli, "check", "in.pt", "--base", base)
