"""`diff` ignores differences of layout, ties and wrappers, and measures those of the values."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import shardmend

from support import faults
from support.oracle import DATA, truth_of


@pytest.mark.parametrize("case", ["zero2", "zero3-fp32-tied", "zero3-odd", "dcp-tied", "dcp-columns", "hf"])
@pytest.mark.parametrize(("dtype", "verdict"), [(None, "equal"), ("bf16", "equal after rounding")])
def test_a_checkpoint_equals_its_export(case, dtype, verdict, live, cli, tmp_path):
    shardmend.merge(live / case / "run", tmp_path / "out", dtype=dtype)
    for sides in ([live / case / "run", tmp_path / "out"], [tmp_path / "out", live / case / "run"]):
        answer = cli("diff", *sides)
        assert answer.code == 0
        assert answer.out.split(":")[0] == verdict


def test_a_wrapped_model_that_went_through_bf16_is_equal_after_rounding(live, tmp_path):
    state = {f"net.{name}": tensor.bfloat16().float() for name, tensor in truth_of(live / "zero3").items()}
    torch.save({"state_dict": state}, tmp_path / "last.ckpt")
    assert shardmend.diff(live / "zero3/run", tmp_path / "last.ckpt").verdict == "equal after rounding"


def test_it_says_which_tensors_differ_and_by_how_much(live, cli, tmp_path):
    truth = truth_of(live / "dcp-columns")
    changed = {name: tensor.clone() for name, tensor in truth.items()}
    changed["lm_head.weight"][3, :2] += torch.tensor([0.5, -0.25])
    changed["model.norm.weight"][0] = torch.nan
    changed["model.embed_tokens.weight"] = changed["model.embed_tokens.weight"][1:]
    changed["extra.weight"] = changed.pop("model.layers.0.mlp.up_proj.weight")
    save_file(changed, tmp_path / "other.safetensors")
    answer = cli("diff", live / "dcp-columns/run", tmp_path / "other.safetensors", "--json")
    assert answer.code == 1
    assert answer.json["verdict"] == "different"
    assert answer.json["equal"] == len(truth) - 4
    head, norm = answer.json["different"]["lm_head.weight"], answer.json["different"]["model.norm.weight"]
    relative = float((changed["lm_head.weight"] - truth["lm_head.weight"]).norm() / truth["lm_head.weight"].norm())
    assert head["elements"] == 2
    assert head["max_absolute"] == pytest.approx(0.5, rel=1e-5)
    assert head["relative"] == pytest.approx(relative, rel=1e-5)
    assert norm["elements"] == 1
    assert norm["max_absolute"] is None
    assert answer.json["incomparable"].keys() == {
        "model.embed_tokens.weight",
        "extra.weight",
        "model.layers.0.mlp.up_proj.weight",
    }
    assert (
        "lm_head.weight differs in 2 values, by at most 0.5"
        in cli("diff", live / "dcp-columns/run", tmp_path / "other.safetensors").out
    )


def test_bf16_and_fp16_exports_of_one_model_are_equal_after_rounding(live, tmp_path):
    for dtype in ("bf16", "fp16"):
        shardmend.merge(live / "zero3/run", tmp_path / dtype, dtype=dtype)
    shardmend.merge(live / "zero3/run/checkpoint-1", tmp_path / "older", dtype="fp16")
    verdicts = [shardmend.diff(tmp_path / "bf16", tmp_path / other).verdict for other in ("fp16", "older")]
    assert verdicts == ["equal after rounding", "different"]


def test_two_steps_differ(live):
    assert shardmend.diff(live / "zero2/run/checkpoint-1", live / "zero2/run/checkpoint-2").verdict == "different"


def test_an_export_of_flat_pieces_is_not_its_checkpoint():
    checkpoint = DATA / "fsdp-neox-flat-root-bin-sibling/ckpt/checkpoint-3"
    answer = shardmend.diff(checkpoint / "pytorch_model_fsdp.bin", checkpoint / "model.safetensors")
    assert answer.incomparable.keys() == {"embed_out.weight", "gpt_neox.final_layer_norm.bias"}


def test_damaged_bytes_are_not_compared_as_if_they_were_weights(copy_of, live):
    checkpoint = copy_of("dcp")
    faults.zero_range(faults.shards_of(checkpoint, "dcp")[0], truth_of(live / "dcp"))
    answer = shardmend.diff(checkpoint, checkpoint)
    assert answer.verdict == "different"
    assert len(answer.incomparable) == 1


@pytest.mark.parametrize(
    ("files", "difference"),
    [
        ({"config.json": {"rms_norm_eps": 0.1}}, "rms_norm_eps is 1e-06 in the first and 0.1 in the second"),
        (
            {"config.json": {"rope_parameters": None, "rope_theta": 1e6}},
            "rope_theta is 10000.0 in the first and 1000000.0 in the second",
        ),
        ({"config.json": {"rope_parameters": None, "rope_theta": 1e4, "rope_scaling": None}}, None),
        ({"tokenizer_config.json": {"chat_template": None}}, "no chat template"),
        ({"tokenizer.json": {"model": {"vocab": {"a": 0, "b": 1}}}}, "tokenizer differs"),
        ({"tokenizer_config.json": {"chat_template": "other"}}, "chat template differs"),
        ({"config.json": {"transformers_version": "4.0", "dtype": "float16", "use_cache": False}}, None),
    ],
)
def test_configs_tokenizers_and_chat_templates_are_compared(files, difference, live, cli, tmp_path):
    for side in "ab":
        shardmend.merge(live / "hf/run", tmp_path / side)
        (tmp_path / side / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    (tmp_path / "a/tokenizer_config.json").write_text("{}")
    (tmp_path / "a/chat_template.jinja").write_text("same")
    (tmp_path / "b/tokenizer_config.json").write_text(json.dumps({"chat_template": "same"}))
    for name, changes in files.items():
        (tmp_path / "b" / name).write_text(json.dumps(json.loads((tmp_path / "b" / name).read_text()) | changes))
    answer = cli("diff", tmp_path / "a", tmp_path / "b")
    assert answer.code == (1 if difference else 0)
    assert (difference or "equal:") in answer.out


def test_an_untied_head_may_not_be_missing(live, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(live / "hf/run/checkpoint-2")
    model.config.save_pretrained(tmp_path)
    save_file(
        {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"},
        tmp_path / "model.safetensors",
    )
    assert shardmend.diff(live / "hf/run", tmp_path).incomparable.keys() == {"lm_head.weight"}
