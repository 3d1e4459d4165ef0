"""Exported adapters and merged models, compared with what PEFT itself loads and merges."""

import copy
import json
import runpy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardmend

from live.common import PROBE, llama
from support import faults
from support.oracle import load_strictly, written

ROOT = Path(__file__).parents[3]
SWEEP = runpy.run_path(str(ROOT / "benchmarks/peft_sweep.py"))


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=47, n_embd=12, n_layer=2, n_head=2, n_positions=16)
    return transformers.GPT2LMHeadModel(config).eval()


def tied():
    return llama(tie_word_embeddings=True)


CASES = {
    "plain": (llama, {"target_modules": ["q_proj", "down_proj"]}),
    "rank-stabilised": (llama, {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        llama,
        {
            "target_modules": ["q_proj", "v_proj"],
            "rank_pattern": {"v_proj": 5},
            "alpha_pattern": {r"layers\.1\..*\.q_proj": 20},
        },
    ),
    "conv1d": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d-unstated": (gpt2, {"target_modules": ["c_proj"]}),
    "modules-to-save": (llama, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}),
    "tied-head-saved": (tied, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "embeddings": (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-embedding": (tied, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied": (tied, {"target_modules": ["q_proj"]}),
    "biases": (gpt2, {"target_modules": ["c_attn"], "bias": "all"}),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trained_peft_model(folder, build, settings, kind=peft.LoraConfig, dtype=torch.float32):
    base = build().to(dtype)
    base.save_pretrained(folder / "base")
    scale = {"r": 3, "lora_alpha": 7} if kind is peft.LoraConfig else {}
    model = peft.get_peft_model(base, kind(**scale, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 10 * parameter.requires_grad)
    return model


def save(model, folder, form):
    model.save_pretrained(folder)
    if form == "live":
        (folder / "adapter_model.safetensors").unlink()
        trained_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trained_parameters, lr=0, momentum=0.9)
        for parameter in trained_parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "state.pt")
    return folder


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=PROBE).logits


@pytest.mark.parametrize("form", ["saved", "live"])
@pytest.mark.parametrize("case", CASES)
def test_the_adapter_and_the_merged_model_both_equal_the_trained_model(case, form, tmp_path):
    model = trained_peft_model(tmp_path, *CASES[case])
    source = save(model, tmp_path / "in", form)
    shardmend.merge(source, tmp_path / "adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(CASES[case][0](), tmp_path / "adapter")), logits(model))
    assert not [
        name for name in load_file(tmp_path / "adapter/adapter_model.safetensors") if "proj.base_layer.weight" in name
    ]

    shardmend.merge(source, tmp_path / "merged", as_="lora-merged", base=tmp_path / "base")
    merged = load_strictly(transformers.AutoModelForCausalLM, tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-5, rtol=1e-5)
    assert merged.config.tie_word_embeddings == (case in ("tied", "conv1d", "conv1d-unstated", "biases"))
    if case != "tied-embedding":  # there PEFT's merge also changes the head, and so the model
        torch.testing.assert_close(merged.state_dict(), copy.deepcopy(model).merge_and_unload().state_dict())


def test_a_large_16_bit_matrix_is_merged_in_parts_and_rounded_once(tmp_path):
    def build():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=150_000, **sizes))

    model = trained_peft_model(tmp_path, build, {"target_modules": ["embed_tokens", "lm_head"]}, dtype=torch.bfloat16)
    shardmend.merge(save(model, tmp_path / "in", "saved"), tmp_path / "out", as_="lora-merged", base=tmp_path / "base")
    exact = {name: tensor.bfloat16() for name, tensor in model.float().merge_and_unload().state_dict().items()}
    got = written(tmp_path / "out")
    torch.testing.assert_close(got, exact, atol=1e-6, rtol=2**-7)
    assert (got["lm_head.weight"] != exact["lm_head.weight"]).float().mean() < 0.001


def test_a_classifier_on_a_language_model_is_merged(tmp_path):
    llama(pad_token_id=0).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"], init_lora_weights=False)
    )
    shardmend.merge(save(model, tmp_path / "in", "saved"), tmp_path / "out", as_="lora-merged", base=tmp_path / "base")
    merged = load_strictly(transformers.AutoModelForSequenceClassification, tmp_path / "out")
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-5, rtol=1e-5)


def test_a_base_that_was_saved_without_its_head_can_be_used(tmp_path):
    model = trained_peft_model(tmp_path, *CASES["conv1d"])
    gpt2().transformer.save_pretrained(tmp_path / "bare")
    shardmend.merge(save(model, tmp_path / "in", "saved"), tmp_path / "out", as_="lora-merged", base=tmp_path / "bare")
    torch.testing.assert_close(
        logits(load_strictly(transformers.GPT2LMHeadModel, tmp_path / "out")), logits(model), atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_adapter_needs_its_alpha(stage, train, tmp_path, cli):
    run = train(2, "zero", stage=stage, model="lora", save=tmp_path / "run", until=2)
    settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    live = peft.get_peft_model(llama(), settings)
    live.load_state_dict(run["weights"])
    llama().save_pretrained(tmp_path / "base")
    for options in ([], ["--as", "lora-merged", "--base", tmp_path / "base"]):
        refused = cli("merge", tmp_path / "run", tmp_path / "out", *options)
        assert refused.code == 2
        assert "--lora-alpha" in refused.err
        assert not (tmp_path / "out").exists()
    assert cli("merge", tmp_path / "run", tmp_path / "out", "--lora-alpha", 6, "--optimizer").code == 0
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path / "out")), logits(live))
    names = load_file(tmp_path / "out/adapter_model.safetensors").keys()
    assert {key.rpartition(".")[0] for key in load_file(tmp_path / "out/optimizer.safetensors")} == names
    shardmend.merge(tmp_path / "run", tmp_path / "merged", as_="lora-merged", base=tmp_path / "base", lora_alpha=6)
    merged = load_strictly(transformers.AutoModelForCausalLM, tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(live), atol=1e-5, rtol=1e-5)


def test_an_inferred_config_has_each_modules_rank(tmp_path):
    model = trained_peft_model(
        tmp_path, llama, {"target_modules": ["q_proj", "k_proj", "v_proj"], "rank_pattern": {"v_proj": 5}}
    )
    (save(model, tmp_path / "in", "live") / "adapter_config.json").rename(tmp_path / "config.json")
    for out, options in (("inferred", {"lora_alpha": 7}), ("named", {"adapter_config": tmp_path / "config.json"})):
        shardmend.merge(tmp_path / "in", tmp_path / out, **options)
        assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path / out)), logits(model))


@pytest.mark.parametrize(
    ("kind", "settings", "feature"),
    [
        (peft.LoraConfig, {"use_dora": True}, "use_dora"),
        (peft.LoraConfig, {"lora_bias": True}, "lora_bias"),
        (peft.IA3Config, {"feedforward_modules": []}, "IA3"),
    ],
)
def test_other_variants_give_an_adapter_and_are_not_merged(kind, settings, feature, tmp_path, cli):
    model = trained_peft_model(tmp_path, llama, {"target_modules": ["q_proj"], **settings}, kind)
    source = save(model, tmp_path / "in", "live")
    answer = cli("merge", source, tmp_path / "out", "--as", "lora-merged", "--base", tmp_path / "base")
    assert answer.code == 2
    assert feature in answer.err
    assert not (tmp_path / "out").exists()
    shardmend.merge(source, tmp_path / "out")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path / "out")), logits(model))


def change_config(**changes):
    def change(folder):
        path = folder / "in/adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("break_input", "message"),
    [
        (lambda folder: (folder / "base/model.safetensors").unlink(), "has no complete weights"),
        (lambda folder: gpt2().save_pretrained(folder / "base"), "it has no model.layers.0"),
        (lambda folder: llama(head_dim=4).save_pretrained(folder / "base"), "is [8, 12], not [12, 12]"),
        (lambda folder: faults.nan(folder / "base/model.safetensors", llama().state_dict()), "base model is damaged"),
        (change_config(peft_type="XLORA"), "mixes other adapters"),
        (change_config(r=4), "the rank 4"),
        (change_config(lora_alpha=None), "no number"),
        (change_config(init_lora_weights="pissa"), "pissa"),
        (change_config(alpha_pattern={"(.*)*x": 1}), "too complex"),
        (change_config(alpha_pattern={"(": 1}), "invalid"),
    ],
)
def test_a_merge_that_would_be_wrong_is_refused(break_input, message, tmp_path, cli):
    save(trained_peft_model(tmp_path, *CASES["plain"]), tmp_path / "in", "saved")
    break_input(tmp_path)
    answer = cli("merge", tmp_path / "in", tmp_path / "out", "--as", "lora-merged", "--base", tmp_path / "base")
    assert answer.code == 2, answer.err
    assert message in answer.err
    assert not (tmp_path / "out").exists()


def test_a_missing_base_or_adapter_is_named(tmp_path, cli):
    save(trained_peft_model(tmp_path, *CASES["plain"]), tmp_path / "in", "saved")
    assert "--base" in cli("merge", tmp_path / "in", tmp_path / "out", "--as", "lora-merged").err
    assert "no PEFT adapter" in cli("merge", tmp_path / "base", tmp_path / "out", "--as", "adapter").err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_weights_trained_beside_the_adapter_are_not_dropped(has_optimizer, tmp_path):
    model = trained_peft_model(tmp_path, llama, {"target_modules": ["q_proj"], "trainable_token_indices": [3, 4]})
    model.base_model.model.model.norm.weight.requires_grad_().data.mul_(2)
    source = save(model, tmp_path / "in", "live")
    if not has_optimizer:
        torch.save(model.state_dict(), source / "state.pt")
    with pytest.raises(shardmend.ShardmendError, match="may not be the trained model") as refusal:
        shardmend.merge(source, tmp_path / "without base")
    assert "--base" in refusal.value.fix
    shardmend.merge(source, tmp_path / "out", base=tmp_path / "base")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path / "out")), logits(model))


def merge_lora(folder, source="in", **options):
    return shardmend.merge(folder / source, folder / "out", as_="lora-merged", base=folder / "base", **options)


def test_the_table_of_peft_attributes_is_current():
    tool = runpy.run_path(str(ROOT / "tools/peft_attributes.py"))
    assert tool["TABLE"].read_text() == tool["render"](), "Run `python tools/peft_attributes.py`."


@pytest.mark.parametrize(
    ("family", "method", "adapter", "merged"),
    [
        ("llama", "adalora", "right", "refused"),
        ("llama", "adaption_prompt", "right", "refused"),
        ("llama", "vera", "right", "refused"),
        ("llama", "multitask_prompt_tuning", "right", "refused"),
        ("llama", "p_tuning", "refused", "refused"),
        ("gpt-neox", "lora-head", "right", "right"),
        ("mixtral", "lora-saved-mlp", "right", "right"),
        ("gemma3", "lora-embedding", "right", "right"),
        ("gemma3", "lora-resized", "right", "right"),
        ("bert", "lora-embedding", "right", "right"),
        ("bart", "lora-resized", "right", "right"),
        ("bart", "lora-saved-head", "right", "refused"),
    ],
)
def test_a_live_model_is_exported_as_peft_does_or_refused(family, method, adapter, merged, tmp_path):
    base = SWEEP["save_base"](SWEEP["FAMILIES"][family], tmp_path / "base")
    trial = SWEEP["Trial"](SWEEP["FAMILIES"][family], method, base, tmp_path / "base", tmp_path)
    for form, expected in {"auto": adapter, "lora-merged": merged}.items():
        outcome, reason = trial.judge("live", form)
        assert outcome == expected, reason


def test_resized_embeddings_that_peft_did_not_save_are_noticed(tmp_path):
    family = SWEEP["FAMILIES"]["gemma3"]
    SWEEP["Trial"](family, "lora-resized", SWEEP["save_base"](family, tmp_path / "base"), tmp_path / "base", tmp_path)
    with pytest.raises(shardmend.ShardmendError, match="embeddings after the first 64"):
        merge_lora(tmp_path, "saved")


def test_resized_embeddings_come_from_pefts_file_if_the_training_state_lacks_them(tmp_path):
    family = SWEEP["FAMILIES"]["llama"]
    base = SWEEP["save_base"](family, tmp_path / "base")
    trial = SWEEP["Trial"](family, "lora-resized", base, tmp_path / "base", tmp_path)
    trained = {name: parameter.data for name, parameter in trial.model.named_parameters() if parameter.requires_grad}
    torch.save(trained, tmp_path / "saved/pytorch_model_fsdp.bin")
    assert trial.judge("saved", "auto") == ("right", "")
    assert trial.judge("saved", "lora-merged") == ("right", "")


def test_an_adapter_from_transformers_4_has_the_saved_names_of_the_experts(tmp_path):
    SWEEP["save_base"](SWEEP["FAMILIES"]["mixtral"], tmp_path / "base")
    module, a, b = "model.layers.0.block_sparse_moe.experts.1.w3", torch.randn(2, 32), torch.randn(64, 2)
    peft.LoraConfig(r=2, lora_alpha=2, target_modules=["w3"]).save_pretrained(tmp_path / "in")
    factors = {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    save_file(factors, tmp_path / "in/adapter_model.safetensors")
    merge_lora(tmp_path)
    expected = load_file(tmp_path / "base/model.safetensors")
    expected[f"{module}.weight"] += b @ a
    torch.testing.assert_close(written(tmp_path / "out"), expected)


@pytest.mark.parametrize(("named", "is_other"), [("org/Instruct", True), ("org/Base", False), (None, False)])
def test_another_base_than_the_adapters_is_pointed_out(named, is_other, tmp_path):
    save(trained_peft_model(tmp_path, *CASES["plain"]), tmp_path / "in", "saved")
    change_config(base_model_name_or_path=named)(tmp_path)
    assert ("export-other-base" in {finding.id for finding in merge_lora(tmp_path).findings}) == is_other


def test_a_head_that_no_file_holds_is_pointed_out(tmp_path):
    llama(pad_token_id=0).save_pretrained(tmp_path / "base")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(classifier, peft.LoraConfig(target_modules=["q_proj"]))  # without a task_type
    save(model, tmp_path / "in", "saved")
    with pytest.raises(shardmend.ShardmendError, match=r"LlamaForSequenceClassification.*score\.weight"):
        merge_lora(tmp_path)
    findings = shardmend.merge(tmp_path / "in", tmp_path / "adapter").findings
    assert "export-unsaved-weights" in {finding.id for finding in findings}
    shardmend.merge(save(model, tmp_path / "live", "live"), tmp_path / "whole", base=tmp_path / "base")
    assert "base_model.model.score.weight" in load_file(tmp_path / "whole/adapter_model.safetensors")


@pytest.mark.parametrize("form", ["saved", "live"])
def test_a_projector_that_was_trained_beside_the_adapter_is_kept(form, tmp_path):
    model = trained_peft_model(tmp_path, *CASES["plain"])
    model.get_base_model().model.projector = projector = torch.nn.Sequential(torch.nn.Linear(4, 12, bias=False))
    name, source = "model.projector.0.weight", save(model, tmp_path / "in", form)
    if form == "saved":
        torch.save({f"base_model.model.{name}": projector[0].weight.data}, source / "non_lora_trainables.bin")
    merge_lora(tmp_path)
    assert torch.equal(written(tmp_path / "out")[name], projector[0].weight)
    shardmend.merge(source, tmp_path / "adapter", base=tmp_path / "base")
    assert f"base_model.model.{name}" in load_file(tmp_path / "adapter/adapter_model.safetensors")


def test_unknown_weights_beside_an_adapter_have_to_be_accepted(tmp_path):
    source = save(trained_peft_model(tmp_path, *CASES["plain"]), tmp_path / "in", "saved")
    torch.save({"weight": torch.ones(2, 2)}, source / "projector.bin")
    with pytest.raises(shardmend.ShardmendError, match=r"projector\.bin may hold weights"):
        merge_lora(tmp_path)
    assert "model.safetensors" in merge_lora(tmp_path, accept=["ckpt-not-included"]).files


def test_a_method_of_a_later_release_is_copied_if_peft_saved_it_and_refused_otherwise(tmp_path):
    model = trained_peft_model(tmp_path, *CASES["plain"])
    tensors = {name.replace("lora_", "novel_"): tensor for name, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path / "in")
    change_config(peft_type="NOVEL")(tmp_path)
    saved = {name.replace(".default", ""): tensor for name, tensor in tensors.items() if "novel_" in name}
    save_file(saved, tmp_path / "in/adapter_model.safetensors")
    shardmend.merge(tmp_path / "in", tmp_path / "adapter")
    torch.testing.assert_close(load_file(tmp_path / "adapter/adapter_model.safetensors"), saved)
    torch.save(tensors, tmp_path / "in/pytorch_model_fsdp.bin")
    with pytest.raises(shardmend.ShardmendError, match="does not know how PEFT saves it"):
        shardmend.merge(tmp_path / "in", tmp_path / "out")
