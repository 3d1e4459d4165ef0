"""Every command treats a model's live form and the form that `save_pretrained` writes as one model."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import shardmend
from shardmend.training import resume

from support import faults

TEXT = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "vocab_size": 31}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
FUSED = "model.layers.1.mlp.experts.gate_up_proj"
EXPERT = "model.layers.1.block_sparse_moe.experts.{}.weight"


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, num_local_experts=3))


def llava_with_experts():
    text, vision = mixtral().config, transformers.CLIPVisionConfig(**VISION, image_size=8, patch_size=4)
    return transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(text_config=text, vision_config=vision))


def fused_attention():
    config = transformers.NomicBertConfig(**VISION, vocab_size=31, tie_word_embeddings=False)
    return transformers.NomicBertModel(config)


def transposed_experts():
    text = TEXT | {"moe_intermediate_size": 6, "num_experts": 3, "num_experts_per_tok": 2, "head_dim": 8}
    vision = {"hidden_size": 16, "intermediate_size": 12, "depth": 1, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def randomized(build, seed=0):
    torch.manual_seed(seed)
    model = build()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.1)
    return model


def stepped(model, kind=torch.optim.AdamW):
    optimizer = kind(model.parameters(), lr=0.01)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


def save_both(model, folder, optimizer=None):
    """Save the live form in `live`, and with `save_pretrained` in `saved`."""
    model.save_pretrained(folder / "saved")
    (folder / "live").mkdir()
    shutil.copy(folder / "saved/config.json", folder / "live")
    if optimizer:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "live/state.pt")
    else:
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "live/pytorch_model_fsdp_0", no_dist=True)
    return folder / "live", folder / "saved"


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def labels_in(folder):
    return {
        name: entry["label"] for name, entry in json.loads((folder / "shardmend.json").read_text())["tensors"].items()
    }


def cut_inside(path, values):
    """Truncate a file where it holds these values."""
    data = path.read_bytes()
    path.write_bytes(data[: data.index(values.detach().numpy().tobytes()) + 8])


@pytest.mark.parametrize("build", [mixtral, llava_with_experts, fused_attention])
def test_merge_writes_what_save_pretrained_writes(build, tmp_path):
    live, saved = save_both(randomized(build), tmp_path)
    shardmend.merge(live, tmp_path / "out")
    assert_same(weights_in(tmp_path / "out"), weights_in(saved))
    assert shardmend.check(tmp_path / "out").status == "healthy"
    assert shardmend.diff(live, saved).verdict == "equal"
    assert shardmend.diff(saved, live).verdict == "equal"


def test_a_state_dict_keeps_the_live_names(cli, tmp_path):
    model = randomized(mixtral)
    cli("merge", save_both(model, tmp_path)[0], tmp_path / "out", "--as", "state-dict")
    assert_same(weights_in(tmp_path / "out"), model.state_dict())


def test_diff_finds_two_swapped_experts(tmp_path):
    live, saved = save_both(randomized(mixtral), tmp_path)
    weights, first, second = weights_in(saved), EXPERT.format("0.w1"), EXPERT.format("1.w1")
    save_file(weights | {first: weights[second], second: weights[first]}, saved / "model.safetensors")
    assert list(shardmend.diff(live, saved).different) == [FUSED]


def with_older_vision_names(name, tensor):
    return name.replace("vision_tower.", "vision_tower.vision_model."), tensor


def with_experts_transposed(name, tensor):
    return name, tensor.transpose(1, 2).contiguous() if ".experts." in name else tensor


@pytest.mark.parametrize(
    ("build", "as_on_the_hub"),
    [(llava_with_experts, with_older_vision_names), (transposed_experts, with_experts_transposed)],
)
def test_the_base_models_form_is_the_target(build, as_on_the_hub, tmp_path):
    model = randomized(build)
    live, saved = save_both(model, tmp_path)
    expected = dict(as_on_the_hub(*pair) for pair in weights_in(saved).items())
    save_file({name: tensor + 1 for name, tensor in expected.items()}, saved / "model.safetensors")
    shardmend.merge(live, tmp_path / "out", base=saved)
    assert_same(weights_in(tmp_path / "out"), expected)
    assert_same(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


def test_a_bad_value_is_reported_under_its_stored_name(tmp_path):
    model = randomized(mixtral)
    model.state_dict()[FUSED][2, 20, 3] = float("nan")
    with pytest.raises(shardmend.ShardmendError, match=f"NaN in {FUSED}"):
        shardmend.merge(save_both(model, tmp_path)[0], tmp_path / "out")


@pytest.fixture
def cut_in_last_expert(tmp_path):
    """Live weights in a file that ends inside the second half of the last expert, and the same weights as saved."""
    model = randomized(mixtral)
    model.save_pretrained(tmp_path / "saved")
    model.save_pretrained(tmp_path / "live", save_original_format=False)
    cut_inside(tmp_path / "live/model.safetensors", model.state_dict()[FUSED][2, 20])
    return tmp_path / "live", tmp_path / "saved"


def test_a_partial_repair_keeps_the_intact_experts_of_a_damaged_tensor(cut_in_last_expert, cli, tmp_path):
    live, saved = cut_in_last_expert
    cli("repair", live, tmp_path / "out", "--allow-partial")
    written, expected = weights_in(tmp_path / "out"), weights_in(saved)
    assert EXPERT.format("2.w1") in written
    assert EXPERT.format("2.w3") not in written
    assert_same(written, {name: expected[name] for name in written})


def test_lost_values_are_filled_from_the_saved_form(cut_in_last_expert, tmp_path):
    live, saved = cut_in_last_expert
    shardmend.repair(live, tmp_path / "out", fill_from=saved)
    assert_same(weights_in(tmp_path / "out"), weights_in(saved))
    labels = labels_in(tmp_path / "out")
    assert labels[EXPERT.format("2.w1")] == "unchecked"
    assert labels[EXPERT.format("2.w3")] == "filled"


def test_a_lost_shard_of_the_saved_form_is_filled_from_the_live_form(tmp_path):
    model = randomized(mixtral)
    live, saved = save_both(model, tmp_path)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="4KB")
    index = json.loads((tmp_path / "sharded/model.safetensors.index.json").read_text())
    faults.delete(tmp_path / "sharded" / index["weight_map"][EXPERT.format("1.w3")])
    shardmend.repair(tmp_path / "sharded", tmp_path / "out", fill_from=live)
    assert_same(weights_in(tmp_path / "out"), weights_in(saved))


def test_an_export_beside_the_live_weights_is_a_copy_of_them(tmp_path):
    model = randomized(mixtral)
    live, saved = save_both(model, tmp_path)
    shutil.copy(saved / "model.safetensors", live)
    assert shardmend.check(live).status == "healthy"
    cut_inside(next(live.glob("*/*.distcp")), model.state_dict()[FUSED][1, 3])
    assert shardmend.check(live).status == "recoverable"
    shardmend.repair(live, tmp_path / "out")
    assert_same(weights_in(tmp_path / "out"), weights_in(saved))


def test_an_export_with_other_experts_contradicts_the_live_weights(tmp_path):
    live, saved = save_both(randomized(mixtral), tmp_path)
    other = {name: -tensor if ".experts." in name else tensor for name, tensor in weights_in(saved).items()}
    save_file(other, live / "model.safetensors")
    assert shardmend.check(live).status == "recoverable"


@pytest.mark.parametrize("build", [mixtral, fused_attention])
def test_moments_are_converted_like_their_weights_and_resume_converts_them_back(build, tmp_path):
    model = randomized(build)
    optimizer = stepped(model)
    shardmend.merge(save_both(model, tmp_path, optimizer)[0], tmp_path / "out", optimizer=True)
    moments = {name: optimizer.state[parameter]["exp_avg"] for name, parameter in model.named_parameters()}
    model.save_pretrained(tmp_path / "moments", state_dict=moments)
    written, expected = load_file(tmp_path / "out/optimizer.safetensors"), weights_in(tmp_path / "moments")
    assert_same({name: written[f"{name}.exp_avg"] for name in expected}, expected)

    fresh = randomized(build, seed=1)
    fresh_optimizer = torch.optim.AdamW(fresh.parameters())
    resume(tmp_path / "out", fresh, fresh_optimizer)
    assert_same(fresh.state_dict(), model.state_dict())
    assert_same(fresh_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_reshard_gives_a_merged_model_its_live_form_again(tmp_path):
    model = randomized(mixtral)
    live, _ = save_both(model, tmp_path, stepped(model))
    config = json.loads((live / "config.json").read_text()) | {"transformers_version": "4.36.0"}  # as on the Hub
    (live / "config.json").write_text(json.dumps(config))
    shardmend.merge(live, tmp_path / "out", optimizer=True)
    shardmend.reshard(tmp_path / "out", tmp_path / "dcp", to="dcp", ranks=1)
    assert shardmend.open(tmp_path / "dcp").weights.keys() == model.state_dict().keys()


def test_resume_joins_saved_weights_with_the_trainers_live_optimizer(tmp_path):
    model = randomized(mixtral)
    optimizer = stepped(model)
    model.save_pretrained(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    fresh = randomized(mixtral, seed=1)
    fresh_optimizer = torch.optim.AdamW(fresh.parameters())
    resume(tmp_path, fresh, fresh_optimizer)
    assert_same(fresh.state_dict(), model.state_dict())
    assert_same(fresh_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_parameters_with_different_step_counts_are_not_joined(tmp_path):
    model = randomized(fused_attention)
    optimizer = stepped(model)
    query = next(parameter for name, parameter in model.named_parameters() if "q_proj" in name)
    optimizer.state[query]["step"] = optimizer.state[query]["step"] + 1
    with pytest.raises(shardmend.ShardmendError, match=r"q_proj.*differ in step"):
        shardmend.merge(save_both(model, tmp_path, optimizer)[0], tmp_path / "out", optimizer=True)
