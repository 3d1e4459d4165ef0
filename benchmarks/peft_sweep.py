"""Export every PEFT method on several model families, and compare each output with PEFT's own.

    python benchmarks/peft_sweep.py [--only REGEX] [--verbose]

A cell is a method, a family, a source (the folder that PEFT saves, or the live model's state dict) and an output.

An adapter is right if it has the config and the tensors that PEFT saves. It may have more tensors only if they differ
from the base model's, and then it has to give the trained model's logits. A merged model is right if it loads with no
missing key and has the logits of `merge_and_unload()`. Where that call itself changes the logits, as it does when only
one of two tied weights is adapted, the trained model's logits decide. The exit code is 1 if any cell is wrong.
"""

import argparse
import copy
import dataclasses
import functools
import json
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING
from safetensors.torch import load_file

import shardmend

TOKENS = torch.tensor([[5, 6, 7, 8, 9, 10]])
TOLERANCE = 1e-4
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "eos_token_id": 2}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
BART = {"vocab_size": 64, "d_model": 32, "max_position_embeddings": 32} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}


class Family(NamedTuple):
    """A tiny model, and the names of the modules that the methods adapt."""

    model_class: str
    settings: dict
    linear: str = "q_proj"
    norm: str = "input_layernorm"
    embedding: str = "embed_tokens"
    head: str = "lm_head"
    task: str | None = "CAUSAL_LM"


FAMILIES = {
    "llama": Family("LlamaForCausalLM", TEXT),
    "qwen2-tied": Family("Qwen2ForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "gpt2": Family(
        "GPT2LMHeadModel", {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}, "c_proj", "ln_1", "wte"
    ),
    "gpt-neox": Family("GPTNeoXForCausalLM", SIZES | {"vocab_size": 64}, "dense", embedding="embed_in"),
    "mixtral": Family("MixtralForCausalLM", TEXT | {"num_local_experts": 2}),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4}
    ),
    "llava": Family("LlavaForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}),
    "t5": Family(
        "T5ForConditionalGeneration",
        {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2},
        "q",
        "final_layer_norm",
        task="SEQ_2_SEQ_LM",
    ),
    "bart": Family("BartForConditionalGeneration", BART, norm="final_layer_norm", task="SEQ_2_SEQ_LM"),
    "bert": Family(
        "BertForMaskedLM", SIZES | {"vocab_size": 64}, "query", "LayerNorm", "word_embeddings", "decoder", None
    ),
}


def methods(family):
    """Return the PEFT type and the settings of each case: every method, and the variants of LoRA."""
    linear, embedding, head = family.linear, family.embedding, family.head
    required = {
        "ADALORA": {"total_step": 10},
        "ADAMSS": {"r": 8, "num_subspaces": 2},
        "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
        "C3A": {"block_size": 8},
        "CPT": {"cpt_token_ids": [1, 2, 3], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]},
        "FOURIERFT": {"n_frequency": 8},
        "IA3": {"feedforward_modules": []},
        "LN_TUNING": {"target_modules": [family.norm]},
        "MISS": {"r": 4},
        "MULTITASK_PROMPT_TUNING": {"num_tasks": 2},
        "OFT": {"oft_block_size": 8},
        "PEANUT": {"depth": 1},
        "PSOFT": {"r": 4},
        "P_TUNING": {"encoder_hidden_size": 8},
        "ROAD": {"group_size": 8},
        "SHIRA": {"r": 2},
        "TRAINABLE_TOKENS": {"target_modules": [embedding], "token_indices": [5, 6]},
        "UNILORA": {"theta_d_length": 16},
        "VBLORA": {"vector_length": 8, "num_vectors": 4},
        "WAVEFT": {"n_frequency": 8},
    }
    variants = {
        "all-linear": {"target_modules": "all-linear", "use_rslora": True},
        "dora": {"use_dora": True},
        "kasa": {"kasa_config": {}},
        "velora": {"velora_config": {}},
        "pissa": {"init_lora_weights": "pissa"},
        "lora-bias": {"lora_bias": True},
        "biases": {"bias": "all"},
        "tokens": {"trainable_token_indices": [5, 6]},
        "embedding": {"target_modules": [linear, embedding]},
        "head": {"target_modules": [linear, head]},
        "both-tied": {"target_modules": [linear, embedding], "ensure_weight_tying": True},
        "saved-norm": {"modules_to_save": [family.norm]},
        "saved-embedding": {"modules_to_save": [embedding]},
        "saved-head": {"modules_to_save": [head]},
        "saved-tied": {"modules_to_save": [embedding], "ensure_weight_tying": True},
        "parameters": {"target_modules": [], "target_parameters": [f"{linear}.weight", "experts.gate_up_proj"]},
        "saved-mlp": {"modules_to_save": ["mlp"]},
        "resized": {},
        "resized-saved": {"modules_to_save": [embedding, head]},
    }
    cases = {kind.value.lower(): (kind.value, required.get(kind.value, {})) for kind in PEFT_TYPE_TO_CONFIG_MAPPING}
    cases["prefix-projected"] = ("PREFIX_TUNING", {"prefix_projection": True, "encoder_hidden_size": 8})
    cases["vera-unsaved"] = ("VERA", {"save_projection": False})
    cases["vblora-top-k"] = ("VBLORA", required["VBLORA"] | {"save_only_topk_weights": True})
    return cases | {f"lora-{name}": ("LORA", settings) for name, settings in variants.items()}


def logits(model):
    """Return the model's output for the probe."""
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    if isinstance(getattr(model, "active_peft_config", None), peft.MultitaskPromptTuningConfig | peft.PolyConfig):
        inputs["task_ids"] = torch.tensor([0])
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **inputs).logits


def is_close(got, expected):
    """Return whether two outputs differ only by rounding."""
    return got.shape == expected.shape and (got - expected).norm() <= TOLERANCE * expected.norm()


def save_base(family, folder):
    """Save a family's base model, and return it as `from_pretrained` loads it."""
    torch.manual_seed(0)
    model_class = getattr(transformers, family.model_class)
    model_class(model_class.config_class(**copy.deepcopy(family.settings))).save_pretrained(folder)
    return model_class.from_pretrained(folder)


class Trial:
    """One method on one family. Creating it raises whatever PEFT raises for a combination that it does not support."""

    def __init__(self, family, method, base, base_folder, folder):
        self.base, self.base_folder, self.folder, self.is_resized = base, base_folder, folder, "resized" in method
        kind, settings = methods(family)[method]
        config_class = PEFT_TYPE_TO_CONFIG_MAPPING[kind]
        fields = {field.name for field in dataclasses.fields(config_class)}
        usual = {"target_modules": [family.linear], "num_virtual_tokens": 3, "task_type": family.task}
        config = config_class(**{key: value for key, value in usual.items() if key in fields} | settings)
        torch.manual_seed(1)
        self.model = peft.get_peft_model(self.fresh_base(), config)
        with torch.no_grad():
            for parameter in self.model.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter) / 10)
        self.logits = logits(self.model)
        self.model.save_pretrained(folder / "saved")
        if self.is_resized:
            tokenizer = transformers.BertTokenizer({f"word{index}": index for index in range(64)})
            tokenizer.save_pretrained(folder / "saved")  # its special tokens come after the base model's 64
        (folder / "live").mkdir()
        (folder / "live/adapter_config.json").write_bytes((folder / "saved/adapter_config.json").read_bytes())
        torch.save(self.model.state_dict(), folder / "live/pytorch_model_fsdp.bin")

    def fresh_base(self):
        """Return a copy of the base model, with new random rows if the method resizes its embeddings."""
        base = copy.deepcopy(self.base)
        if self.is_resized:
            base.resize_token_embeddings(72, mean_resizing=False)
        return base

    def judge(self, source, form):
        """Return "right", "refused" or "wrong", with the reason."""
        output = self.folder / f"{source}-{form}"
        try:
            shardmend.merge(self.folder / source, output, as_=form, base=self.base_folder, sync=False)
        except shardmend.ShardmendError as error:
            return "refused", str(error)
        try:
            fault = self._adapter_fault(output) if form == "auto" else self._merged_fault(output)
        except Exception as error:
            fault = f"it does not load: {error!r}"
        return ("wrong", fault) if fault else ("right", "")

    def _adapter_fault(self, output):
        written, saved = (load_file(path / "adapter_model.safetensors") for path in (output, self.folder / "saved"))
        configs = [json.loads((path / "adapter_config.json").read_text()) for path in (output, self.folder / "saved")]
        # PEFT saves the copy in `modules_to_save` of a resized embedding twice, and the unused original too.
        saved = {
            name: tensor for name, tensor in saved.items() if not re.search("original_module|modules_to_save", name)
        }
        if differing := [name for name in saved if name not in written or not torch.equal(written[name], saved[name])]:
            return f"it lacks PEFT's {differing[:3]}"
        if configs[0] != configs[1]:
            return "its config differs"
        # Frozen weights that differ from the base model's, as after resizing, are needed even if PEFT omits them.
        extra = sorted(written.keys() - saved.keys())
        for name in extra:
            is_unchanged = any(torch.equal(written[name], tensor) for tensor in self.base.state_dict().values())
            if is_unchanged or not name.endswith(("weight", "bias")):
                return f"PEFT does not save {name}"
        if extra and not is_close(logits(peft.PeftModel.from_pretrained(self.fresh_base(), output)), self.logits):
            return "its logits differ"
        return None

    def _merged_fault(self, output):
        merged, report = type(self.base).from_pretrained(output, output_loading_info=True)
        if any(report.values()):
            return f"loading reports {report}"
        return None if is_close(logits(merged), self.merged_logits) else "its logits differ"

    @functools.cached_property
    def merged_logits(self):
        """The logits of PEFT's merged model or, if merging changes them, those of the trained one."""
        merged = logits(self.model.merge_and_unload())
        return merged if is_close(merged, self.logits) else self.logits


def main():
    """Run the sweep, and print each wrong cell and the counts."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the cases whose 'family/method' matches this")
    parser.add_argument("--verbose", action="store_true", help="also print refusals and what PEFT cannot train")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    counts, untrainable = Counter(), 0
    with tempfile.TemporaryDirectory() as temporary:
        for family_name, family in FAMILIES.items():
            root = Path(temporary) / family_name
            base = save_base(family, root / "base")
            for method in methods(family):
                case = f"{family_name}/{method}"
                if not re.search(arguments.only, case):
                    continue
                try:
                    trial = Trial(family, method, base, root / "base", root / method)
                except Exception as error:
                    untrainable += 1
                    if arguments.verbose:
                        print(f"{case}: PEFT cannot train this: {error!r:.150}")
                    continue
                for source in ("saved", "live"):
                    for form in ("auto", "lora-merged"):
                        outcome, reason = trial.judge(source, form)
                        counts[source, form, outcome] += 1
                        if outcome == "wrong" or (arguments.verbose and outcome == "refused"):
                            print(f"{case}, {source}, --as {form}: {outcome}: {reason:.300}", flush=True)
    for source, form in sorted({key[:2] for key in counts}):
        outcomes = ", ".join(f"{counts[source, form, outcome]} {outcome}" for outcome in ("right", "refused", "wrong"))
        print(f"{source}, --as {form}: {outcomes}")
    print(f"PEFT cannot train {untrainable} of the combinations.")
    return int(any(outcome == "wrong" for _, _, outcome in counts))


if __name__ == "__main__":
    raise SystemExit(main())
