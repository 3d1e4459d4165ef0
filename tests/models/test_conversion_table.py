"""The table of conversions, against the installed Transformers."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

import shardmend
from shardmend.findings.errors import ShardmendError
from shardmend.models import conversions
from shardmend.tensors.views import stored_views

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools/conversions.py"))
TABLE = json.loads(TOOL["TABLE"].read_text())
STALE = "Run `python tools/conversions.py`."
CLASSES = [
    "Dinov2Model",
    "ErgoModel",
    "GraniteMoeForCausalLM",
    "Kimi_K25ForConditionalGeneration",
    "LlavaModel",
    "Molmo2ForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "ShieldGemma2ForImageClassification",
]
MIXTRAL = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
FUSED = "model.layers.0.mlp.experts.gate_up_proj"


def shapes_of(tensors):
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def test_the_rules_are_current():
    assert json.loads(json.dumps(TOOL["describe_rules"]())) == TABLE["rules"], STALE


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_is_converted_as_transformers_does(name):
    model = TOOL["build"](getattr(transformers, name))
    assert TOOL["describe_classes"](model)[name] == TABLE["classes"][name], STALE
    config = model.config.to_dict() | {"architectures": [name]}
    live, saved = shapes_of(model.state_dict()), shapes_of(revert_weight_conversion(model, model.state_dict()))
    for form in (live, saved):
        assert shapes_of(conversions.to_saved(config, stored_views(form))) == saved
        assert conversions.live_shapes(config, form, live) == live
        assert conversions.shapes_in_form_of(config, form, saved) == saved


def test_the_class_that_fsdp_makes_is_converted():
    config = MIXTRAL | {"architectures": ["FSDPMixtralForCausalLM"]}
    assert len(conversions.to_saved(config, stored_views({FUSED: (3, 8, 4)}))) == 6


@pytest.mark.parametrize("own", [{"architectures": ["MyMixtral"]}, {"auto_map": {"AutoModelForCausalLM": "my.Model"}}])
def test_a_model_with_its_own_code_keeps_its_names(own):
    assert list(conversions.to_saved(MIXTRAL | own, stored_views({FUSED: (3, 8, 4)}))) == [FUSED]


def test_experts_with_a_gap_in_their_numbers_are_not_stacked():
    shapes = {f"model.layers.0.block_sparse_moe.experts.{number}.w2.weight": (4, 8) for number in (0, 2)}
    assert conversions.live_shapes(MIXTRAL, shapes) == shapes


def test_a_quantized_tensor_is_not_cut_apart_from_its_scales():
    tensors = stored_views({FUSED: (3, 8, 4), f"{FUSED}_scale_inv": (3, 1, 1)})
    with pytest.raises(ShardmendError, match="gate_up_proj_scale_inv cannot be converted"):
        conversions.to_saved(MIXTRAL, tensors)


def test_a_conversion_that_is_no_view_is_refused_by_name():
    tensors = stored_views({"lm_head.weight": (8, 4), "model.embed_tokens.weight": (8, 4)})
    with pytest.raises(ShardmendError, match=r"lm_head\.weight cannot be converted.*Inkling2UnpadVocab"):
        conversions.to_saved({"model_type": "inkling2_text"}, tensors)


def test_diff_refuses_two_forms_that_no_view_relates(tmp_path):
    forms = {
        "live": ["lm_head.weight", "model.embed_tokens.weight"],
        "saved": ["model.llm.unembed.weight", "model.llm.embed.weight"],
    }
    for form, names in forms.items():
        (tmp_path / form).mkdir()
        (tmp_path / form / "config.json").write_text(json.dumps({"model_type": "inkling2_text"}))
        save_file({name: torch.ones(8, 4) for name in names}, tmp_path / form / "model.safetensors")
    with pytest.raises(ShardmendError, match=r"unembed\.weight .* cannot be compared.*Inkling2UnpadVocab"):
        shardmend.diff(tmp_path / "live", tmp_path / "saved")
    assert shardmend.diff(tmp_path / "saved", tmp_path / "saved").verdict == "equal"
