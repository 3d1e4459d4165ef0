"""`--as auto` writes a folder that `from_pretrained` loads, with the keys that `save_pretrained` would have written."""

import json

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import shardmend

from support.oracle import assert_same, load_strictly, truth_of, written

SIZES = {"vocab_size": 31, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
LLAMA_LIKE = {"intermediate_size": 20, "num_key_value_heads": 2}
VARIANTS = [
    *((kind, LLAMA_LIKE) for kind in ("llama", "mistral", "qwen2", "phi3", "phi")),
    *((kind, LLAMA_LIKE | {"head_dim": 6}) for kind in ("qwen3", "gemma", "gemma2", "gemma3_text")),
    ("llama", LLAMA_LIKE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("phi", LLAMA_LIKE | {"qk_layernorm": True}),
    ("gpt2", {}),
    ("gpt_neox", {"intermediate_size": 20}),
    ("opt", {"ffn_dim": 20}),
    ("opt", {"ffn_dim": 20, "word_embed_proj_dim": 8, "do_layer_norm_before": False, "enable_bias": False}),
    ("falcon", {}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("falcon", {"parallel_attn": False, "multi_query": False, "bias": True}),
    ("bert", {"intermediate_size": 20}),
]
OTHERS = [
    ("t5", {"d_ff": 20, "d_kv": 4}, transformers.AutoModelForSeq2SeqLM),
    ("bert", {"intermediate_size": 20}, transformers.AutoModelForSequenceClassification),
    ("roberta", {"intermediate_size": 20}, transformers.AutoModelForMaskedLM),
    ("distilbert", {"hidden_dim": 20}, transformers.AutoModel),
    ("llama", LLAMA_LIKE, transformers.AutoModel),
    ("llama", LLAMA_LIKE, transformers.AutoModelForQuestionAnswering),
    ("olmo", LLAMA_LIKE | {"tie_word_embeddings": True}, transformers.AutoModelForCausalLM),
]


def build(kind="llama", changes=LLAMA_LIKE, auto=None):
    auto = auto or (transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM)
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | changes))


def save(model, folder, prefix="", *, config=True, **extra):
    """Save a model as a training loop would. Cloning hides the ties, as DCP does."""
    folder.mkdir(exist_ok=True)
    state = {prefix + name: tensor.clone() for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": state | extra, "epoch": 1}, folder / "last.ckpt")
    if config:
        model.config.save_pretrained(folder)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize(("kind", "changes", "auto"), [*((*variant, None) for variant in VARIANTS), *OTHERS])
def test_the_output_is_what_transformers_would_have_saved(kind, changes, auto, prefix, tmp_path):
    model = build(kind, changes, auto)
    model.save_pretrained(tmp_path / "reference")
    shardmend.merge(save(model, tmp_path / "in", prefix), tmp_path / "out")
    assert_same(load_strictly(type(model), tmp_path / "out").state_dict(), model.state_dict())
    if not (prefix and auto is transformers.AutoModel and kind == "llama"):  # there `model.` is the model's own
        assert_same(written(tmp_path / "out"), written(tmp_path / "reference"))


def test_tensors_outside_the_wrapped_model_go_into_their_own_file(tmp_path):
    model, scale = build(), torch.ones(3)
    merged = shardmend.merge(save(model, tmp_path / "in", "net.lm.", **{"loss.weight": scale}), tmp_path / "out")
    assert_same(load_strictly(type(model), tmp_path / "out").state_dict(), model.state_dict())
    assert_same(load_file(tmp_path / "out/other_tensors.safetensors"), {"loss.weight": scale})
    assert [finding.tensors for finding in merged.findings if finding.severity == "warning"] == [("loss.weight",)]


@pytest.mark.parametrize("with_base", [True, False])
@pytest.mark.parametrize(("kind", "changes", "auto"), OTHERS[:4])
def test_the_model_is_found_in_a_wrapper_that_has_its_own_layer(kind, changes, auto, with_base, tmp_path):
    model = build(kind, changes, auto)
    model.save_pretrained(tmp_path / "base")
    source = save(
        model,
        tmp_path / "in",
        "lm." if with_base else "model.",
        config=not with_base,
        **{"aux.weight": torch.ones(2, 2)},
    )
    merged = shardmend.merge(source, tmp_path / "out", base=tmp_path / "base" if with_base else None)
    assert_same(load_strictly(type(model), tmp_path / "out").state_dict(), model.state_dict())
    assert "ckpt-unchecked" not in {finding.id for finding in merged.findings}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", LLAMA_LIKE), ("bert", {"intermediate_size": 20}), ("roberta", {"intermediate_size": 20})],
)
def test_the_base_config_is_adjusted_for_a_new_head_and_vocabulary(kind, changes, tmp_path):
    build(kind, changes).save_pretrained(tmp_path / "base")
    model = build(kind, changes | {"num_labels": 5}, transformers.AutoModelForSequenceClassification)
    model.resize_token_embeddings(40)
    merged = shardmend.merge(save(model, tmp_path / "in", config=False), tmp_path / "out", base=tmp_path / "base")
    assert_same(
        load_strictly(getattr(transformers, merged.model_class), tmp_path / "out").state_dict(), model.state_dict()
    )


def test_an_unknown_family_is_compared_with_the_base_model(cli, tmp_path):
    build("olmo", LLAMA_LIKE | {"num_hidden_layers": 3}).save_pretrained(tmp_path / "deeper")
    build("roberta", {"intermediate_size": 20}).save_pretrained(tmp_path / "other")
    source = save(build("olmo"), tmp_path / "in", config=False)
    for base in ("deeper", "other"):
        assert "another model" in cli("merge", source, tmp_path / "out", "--base", tmp_path / base).err


@pytest.mark.parametrize("folder", [".", "checkpoint-7"])
def test_the_base_replaces_a_config_of_another_model(folder, tmp_path):
    model = build()
    model.config.save_pretrained(tmp_path / "base")
    (tmp_path / "run").mkdir()
    save(model, tmp_path / "run/checkpoint-7", config=False)
    build("gpt2", {}).config.save_pretrained(tmp_path / "run" / folder)
    shardmend.merge(tmp_path / "run", tmp_path / "out", base=tmp_path / "base")
    assert_same(load_strictly(type(model), tmp_path / "out").state_dict(), model.state_dict())


def test_constants_of_old_releases_are_left_out(tmp_path):
    model = build("gpt2", {})
    shardmend.merge(
        save(model, tmp_path / "in", **{"transformer.h.0.attn.masked_bias": torch.tensor(-1e9)}),
        tmp_path / "out",
        dtype="fp16",
    )
    assert load_strictly(type(model), tmp_path / "out").dtype == torch.float16


def test_a_teacher_beside_a_student_has_to_be_chosen(cli, tmp_path):
    model = build()
    teacher = {f"teacher.{name}": tensor + 1 for name, tensor in model.state_dict().items()}
    source = save(model, tmp_path / "in", "student.", **teacher)
    answer = cli("merge", source, tmp_path / "out")
    assert answer.code == 2
    assert "--key" in answer.err
    assert cli("merge", source, tmp_path / "out", "--key", "student").code == 0
    assert_same(written(tmp_path / "out"), model.state_dict())


def test_a_head_that_drifted_from_its_embedding_is_kept(tmp_path):
    model = build(changes=LLAMA_LIKE | {"tie_word_embeddings": True})
    head = model.lm_head.weight.detach() + 1
    shardmend.merge(save(model, tmp_path / "in", **{"lm_head.weight": head}), tmp_path / "out")
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False
    assert_same(
        load_strictly(type(model), tmp_path / "out").state_dict(), model.state_dict() | {"lm_head.weight": head}
    )


@pytest.mark.parametrize(("option", "dtype"), [(None, "float32"), ("bf16", "bfloat16"), ("fp16", "float16")])
def test_the_config_names_the_type_that_was_written(option, dtype, copy_of, tmp_path):
    checkpoint = copy_of("zero2")
    config = config_of(checkpoint) | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    (checkpoint / "config.json").write_text(json.dumps(config))
    shardmend.merge(checkpoint, tmp_path / "out", dtype=option)
    assert config_of(tmp_path / "out") == config | {"dtype": dtype, "torch_dtype": dtype}
    assert load_strictly(transformers.AutoModelForCausalLM, tmp_path / "out").dtype == getattr(torch, dtype)


def save_base(model, folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "hi": 1}, "[UNK]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }}!")
    model.generation_config.max_length = 77
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_the_base_supplies_a_missing_config_and_tokenizer(cli, tmp_path):
    model = build()
    base = save_base(model, tmp_path / "base")
    model.resize_token_embeddings(33)
    source = save(model, tmp_path / "in", "model.", config=False)
    assert "--base" in cli("merge", source, tmp_path / "bare").out
    assert cli("merge", source, tmp_path / "out", "--base", base).code == 0
    loaded = load_strictly(type(model), tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.generation_config.max_length == 77
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi!"


def test_the_runs_own_chat_template_wins_over_the_bases(tmp_path):
    source = save(build(), tmp_path / "in")
    (source / "chat_template.jinja").write_text("own", "utf-8-sig")
    shardmend.merge(source, tmp_path / "out", base=save_base(build(), tmp_path / "base"))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "own"


def test_a_base_is_found_in_the_hub_cache(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--org--name"
    save_base(build(), repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    source = save(build(), tmp_path / "in", config=False)
    assert "tokenizer.json" in shardmend.merge(source, tmp_path / "out", base="org/name").files
    with pytest.raises(shardmend.ShardmendError, match="no model in the Hugging Face cache"):
        shardmend.merge(source, tmp_path / "other", base="org/absent")


@pytest.mark.parametrize(
    "other",
    [
        ("llama", LLAMA_LIKE | {"intermediate_size": 24}),
        ("llama", LLAMA_LIKE | {"num_hidden_layers": 1}),
        ("llama", LLAMA_LIKE | {"num_hidden_layers": 3}),
        ("gpt2", {}),
    ],
)
def test_a_base_of_another_model_is_refused(other, cli, tmp_path):
    build(*other).config.save_pretrained(tmp_path / "base")
    answer = cli("merge", save(build(), tmp_path / "in", config=False), tmp_path / "out", "--base", tmp_path / "base")
    assert answer.code == 2
    assert "config.json" in answer.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
        lambda text: ("// mine\n" + text.rstrip()[:-1].rstrip() + ", /* done */\n}").encode(),
    ],
)
def test_a_config_with_comments_or_another_encoding_is_normalized(encode, tmp_path):
    source = save(build(), tmp_path / "in")
    shardmend.merge(source, tmp_path / "clean")
    (source / "config.json").write_bytes(encode((source / "config.json").read_text()))
    shardmend.merge(source, tmp_path / "out")
    assert (tmp_path / "out/config.json").read_bytes() == (tmp_path / "clean/config.json").read_bytes()


@pytest.mark.parametrize(
    ("data", "cause"),
    [("{}".encode("utf-16-be"), "UTF-16 without a byte order mark"), (b"// mine\n{\n# no\n}", "line 3")],
)
def test_a_config_that_cannot_be_read_is_refused_with_the_cause(cli, tmp_path, data, cause):
    source = save(build(), tmp_path / "in")
    (source / "config.json").write_bytes(data)
    answer = cli("merge", source, tmp_path / "out")
    assert answer.code == 2
    assert cause in " ".join(answer.err.split())


def test_a_broken_config_is_named_with_its_line(cli, tmp_path):
    source = save(build(), tmp_path / "in")
    (source / "config.json").write_text('{\n"model_type": llama}')
    answer = cli("merge", source, tmp_path / "out")
    assert answer.code == 2
    assert "config.json" in answer.err
    assert "line 2" in answer.err
    assert cli("merge", source, tmp_path / "out", "--as", "state-dict").code == 0


def test_the_models_own_code_is_copied_and_not_run(tmp_path):
    model = build()
    model.config.auto_map = {"AutoModelForCausalLM": "modeling_mine.Mine"}
    source = save(model, tmp_path / "in")
    for name, text in {"modeling_mine": "from .layers import x\n1/0", "layers": "1/0", "train": "1/0"}.items():
        (source / f"{name}.py").write_text(text)
    shardmend.merge(source, tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").glob("*.py")} == {"modeling_mine.py", "layers.py"}


@pytest.mark.parametrize(("size", "limit_bytes"), [("5KB", 5000), ("4KiB", 4096), (3000, 3000)])
def test_shards_keep_to_the_limit_and_load(size, limit_bytes, live, tmp_path):
    shardmend.merge(live / "zero3/run", tmp_path / "out", max_shard_size=size)
    shards = [load_file(file) for file in (tmp_path / "out").glob("model-*.safetensors")]
    assert len(shards) > 3
    assert max(sum(tensor.nbytes for tensor in shard.values()) for shard in shards) <= limit_bytes
    assert_same(
        load_strictly(transformers.AutoModelForCausalLM, tmp_path / "out").state_dict(), truth_of(live / "zero3")
    )


def test_an_adapter_without_a_config_is_refused(cli, live, tmp_path):
    answer = cli("merge", live / "zero3-lora-nofrozen/run", tmp_path / "out")
    assert answer.code == 2
    assert "--as state-dict" in answer.err
