"""Whether `check` notices weights that a save left out, in known and in unknown families."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardmend

SIZES = {"vocab_size": 31, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "pad_token_id": 0}
SIZES |= {"intermediate_size": 20, "num_key_value_heads": 2}
EXPERT = "model.layers.1.block_sparse_moe.experts.1.w3.weight"


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=3))


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    """The model's weights as `save_pretrained` names them."""
    folder = tmp_path_factory.mktemp("saved")
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def write(folder, model, weights, without="nothing", **settings):
    folder.mkdir(parents=True)
    save_file({name: each for name, each in weights.items() if without not in name}, folder / "model.safetensors")
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def suspected(report):
    return [name for finding in report.findings if finding.id == "ckpt-possibly-incomplete" for name in finding.tensors]


@pytest.mark.parametrize("is_live", [True, False])
def test_a_whole_model_is_complete_in_either_form(model, saved, is_live, tmp_path):
    report = shardmend.check(write(tmp_path / "in", model, model.state_dict() if is_live else saved))
    assert (report.status, report.complete) == ("healthy", True)


@pytest.mark.parametrize("name", [EXPERT, "model.layers.3.block_sparse_moe.gate.weight", "lm_head.weight"])
def test_a_tensor_that_a_saved_model_lacks_is_lost(model, saved, name, tmp_path):
    assert shardmend.check(write(tmp_path / "in", model, saved, name)).lost == (name,)


def test_a_tensor_that_a_live_model_lacks_is_lost(model, tmp_path):
    name = "model.layers.2.mlp.experts.down_proj"
    assert shardmend.check(write(tmp_path / "in", model, model.state_dict(), name)).lost == (name,)


def test_an_option_of_a_later_release_leaves_completeness_untested(model, saved, tmp_path):
    folder = write(tmp_path / "in", model, saved, "model.norm", transformers_version="99.0.0", use_final_norm=False)
    report = shardmend.check(folder)
    assert (report.status, report.complete) == ("healthy", None)


def test_a_config_that_names_the_base_models_class_is_corrected(tmp_path):
    model = transformers.Wav2Vec2ForCTC(
        transformers.Wav2Vec2Config(**SIZES, conv_dim=[4] * 7, num_conv_pos_embeddings=4)
    )
    model.config.architectures = ["Wav2Vec2ForPreTraining"]
    model.config.save_pretrained(tmp_path / "in")
    torch.save({"state_dict": model.state_dict(), "epoch": 1}, tmp_path / "in/last.ckpt")
    shardmend.merge(tmp_path / "in", tmp_path / "out")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").architectures == ["Wav2Vec2ForCTC"]


def test_a_whole_model_of_an_unknown_family_is_healthy_and_untested(model, saved, tmp_path):
    report = shardmend.check(write(tmp_path / "in", model, saved, model_type="new"))
    assert (report.status, report.complete, suspected(report)) == ("healthy", None, [])


@pytest.mark.parametrize(
    "without", ["model.layers.2.", "layers.1.block_sparse_moe.experts.1.", EXPERT, "3.self_attn.q_"]
)
def test_a_gap_in_an_unknown_family_is_named(model, saved, without, tmp_path):
    report = shardmend.check(write(tmp_path / "in", model, saved, without, model_type="new"))
    assert report.status == "healthy"
    assert sorted(suspected(report)) == sorted(name for name in saved if without in name)


def test_a_model_with_a_gap_is_merged_only_if_that_is_accepted(model, saved, tmp_path):
    folder = write(tmp_path / "in", model, saved, EXPERT, model_type="new")
    with pytest.raises(shardmend.ShardmendError, match="seems to lack"):
        shardmend.merge(folder, tmp_path / "out")
    shardmend.merge(folder, tmp_path / "out", accept=["ckpt-possibly-incomplete"])
    assert load_file(tmp_path / "out/model.safetensors").keys() == saved.keys() - {EXPERT}


def test_an_unknown_family_is_compared_with_the_previous_checkpoint(model, saved, tmp_path):
    write(tmp_path / "checkpoint-1", model, saved, model_type="new")
    folder = write(tmp_path / "checkpoint-2", model, saved, "model.norm", model_type="new")
    assert suspected(shardmend.check(folder)) == ["model.norm.weight"]


def test_an_unknown_family_is_compared_with_the_base_model(model, saved, tmp_path):
    base = write(tmp_path / "base", model, saved, model_type="new")
    folder = write(tmp_path / "in", model, saved, "model.norm", model_type="new")
    assert suspected(shardmend.check(folder, base=base)) == ["model.norm.weight"]
    assert shardmend.check(base, base=base).complete


@pytest.mark.parametrize(
    ("model_type", "settings", "dtype"),
    [
        ("glm4_moe", {"n_routed_experts": 4}, torch.bfloat16),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 8}, torch.float16),
        ("lfm2_moe", {"num_experts": 4, "layer_types": ["conv", "full_attention"] * 2}, torch.bfloat16),
    ],
)
def test_a_cast_keeps_in_fp32_what_transformers_keeps(model_type, settings, dtype, tmp_path):
    sizes = SIZES | settings | {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "in")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype=dtype).save_pretrained(tmp_path / "theirs")
    shardmend.merge(tmp_path / "in", tmp_path / "out", dtype="bf16" if dtype == torch.bfloat16 else "fp16")
    ours, theirs = (load_file(tmp_path / folder / "model.safetensors") for folder in ("out", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
