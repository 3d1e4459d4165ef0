"""`check` calls a checkpoint healthy only if its framework's own loader takes it, and runs no code in doing so."""

import argparse
import collections
import datetime
import enum
import functools
import io
import json
import pathlib
import pickle
import random
import shutil
import zipfile

import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import shardmend

from live.common import PROBE, llama
from support import faults
from support.oracle import DATA, assert_same, errors_of, load_strictly, written
from support.saved_models import follow_advice, save_llama

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=PROBE).logits


def rename(file, change):
    save_file({change(name): tensor.clone() for name, tensor in load_file(file).items()}, file, {"format": "pt"})


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "pretrained_model.", "net."])
def test_prefixed_names_that_from_pretrained_ignores_are_reported_and_repaired(prefix, tmp_path, cli, here):
    folder = save_llama(tmp_path / "model")
    rename(folder / "model.safetensors", lambda name: prefix + name)
    assert transformers.LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]

    report = shardmend.check(folder)
    assert report.status == "recoverable"
    assert errors_of(report) == {"ckpt-ignored-names"}
    follow_advice(cli, "check", folder)
    assert torch.equal(logits(load_strictly(transformers.LlamaForCausalLM, "model-repaired")), logits(llama()))


def test_a_value_heads_prefix_is_found_in_an_unknown_architecture(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.OlmoForCausalLM(transformers.OlmoConfig(vocab_size=47, eos_token_id=2, **sizes))
    model.save_pretrained(tmp_path / "model")
    rename(tmp_path / "model/model.safetensors", lambda name: f"pretrained_model.{name}")
    assert errors_of(shardmend.check(tmp_path / "model")) == {"ckpt-ignored-names"}
    shardmend.merge(tmp_path / "model", tmp_path / "out")
    assert torch.equal(logits(load_strictly(transformers.OlmoForCausalLM, tmp_path / "out")), logits(model))


ADAPTER_NAMES = {
    "as PEFT saves them": lambda name: name,
    "compiled": lambda name: f"_orig_mod.{name}",
    "under DDP": lambda name: f"module.{name}",
    "wrapped twice": lambda name: f"base_model.model.{name}",
    "activation checkpointing": lambda name: name.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn."),
    "with the adapter's name": lambda name: name.replace(".weight", ".default.weight"),
    "with another adapter's name": lambda name: name.replace(".weight", ".policy.weight"),
    "without PEFT's prefix": lambda name: name.removeprefix("base_model.model."),
}


@pytest.mark.parametrize("names", ADAPTER_NAMES)
def test_an_adapter_is_healthy_exactly_if_peft_loads_it(names, tmp_path):
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.normal_()
    model.save_pretrained(tmp_path / "in")
    rename(tmp_path / "in/adapter_model.safetensors", ADAPTER_NAMES[names])
    peft_loads_it = torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path / "in")), logits(model))
    assert shardmend.check(tmp_path / "in").status == ("healthy" if peft_loads_it else "recoverable")
    shardmend.repair(tmp_path / "in", tmp_path / "out")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path / "out")), logits(model))


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"attention_bias": False}])
def test_weights_that_from_pretrained_drops_are_an_error(change, tmp_path, cli, here):
    folder = save_llama(tmp_path / "model", attention_bias=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    assert transformers.LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)[1]["unexpected_keys"]
    assert errors_of(shardmend.check(folder)) == {"ckpt-shape-mismatch"}
    assert cli("merge", folder, "out").code == 2
    follow_advice(cli, "check", folder)


def test_a_trainer_checkpoint_of_a_modified_model_resumes_and_is_not_merged_as_the_stock_class(train, cli, here):
    train(1, "trainer", out=here / "run", backend="ddp", model="norms", micro_batch=12, accumulation=1)
    checkpoint = here / "run/checkpoint-2"
    report = shardmend.check(checkpoint)
    assert report.status == "healthy"
    assert report.resumable
    assert [finding.id for finding in report.findings if finding.severity == "warning"] == ["ckpt-shape-mismatch"]
    assert cli("merge", checkpoint, "out").code == 2
    follow_advice(cli, "check", checkpoint)


HAND_EDITS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "comment": lambda text: f"// edited\n{text}".encode(),
    "trailing comma": lambda text: f"{text.rstrip()[:-1].rstrip()},\n}}".encode(),
}


@pytest.mark.parametrize("edit", HAND_EDITS)
@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_json_that_from_pretrained_cannot_parse_is_reported_and_corrected(name, edit, copy_of, tmp_path):
    checkpoint = copy_of("hf")
    (checkpoint / name).write_bytes(HAND_EDITS[edit]((checkpoint / name).read_text()))
    with pytest.raises((OSError, ValueError)):
        transformers.LlamaForCausalLM.from_pretrained(checkpoint)

    report = shardmend.check(checkpoint, quick=True)
    assert report.status == "recoverable"
    assert [finding.file for finding in report.findings if finding.severity == "error"] == [str(checkpoint / name)]
    shardmend.merge(checkpoint, tmp_path / "merged")
    load_strictly(transformers.LlamaForCausalLM, tmp_path / "merged")
    shardmend.repair(checkpoint, tmp_path / "restored", as_="original")
    load_strictly(transformers.LlamaForCausalLM, tmp_path / "restored")


@pytest.mark.parametrize("edit", HAND_EDITS)
def test_a_trainer_state_that_the_trainer_cannot_parse_is_reported_and_corrected(edit, tmp_path, cli, here):
    checkpoint = shutil.copytree(DATA / "ds-v0.16.0-trainer-z2-falcon-w2/ckpt/checkpoint-3", here / "run/checkpoint-3")
    state = checkpoint / "trainer_state.json"
    state.write_bytes(HAND_EDITS[edit](state.read_text()))
    with pytest.raises(ValueError):  # noqa: PT011
        transformers.TrainerState.load_from_json(state)

    assert not shardmend.check(checkpoint).resumable
    follow_advice(cli, "check", checkpoint)
    assert transformers.TrainerState.load_from_json("checkpoint-3-restored/trainer_state.json").global_step == 3
    shardmend.reshard(checkpoint, "resharded", ranks=1)
    assert transformers.TrainerState.load_from_json("resharded/trainer_state.json").global_step == 3


def test_windows_line_ends_are_healthy(copy_of):
    config = copy_of("hf") / "config.json"
    config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    assert shardmend.check(config.parent).status == "healthy"


TOKENIZER = b'{"added_tokens": [{"id": 46, "content": "<tool>"}], "model": {"vocab": {"a": 0}}}'
BASE_TOKENIZER = b'{"added_tokens": [], "model": {"vocab": {"a": 0}}}'


@pytest.mark.parametrize("kept_bytes", [0, 30, TOKENIZER.index(b"]"), len(TOKENIZER) - 1])
def test_a_truncated_tokenizer_is_not_replaced_by_the_bases(kept_bytes, copy_of, cli, here):
    checkpoint, base = copy_of("zero2"), save_llama(here / "base")
    (base / "tokenizer.json").write_bytes(BASE_TOKENIZER)
    (checkpoint / "tokenizer.json").write_bytes(TOKENIZER[:kept_bytes])
    report = shardmend.check(checkpoint)
    assert errors_of(report) == {"ckpt-bad-side-file"}
    assert report.resumable
    follow_advice(cli, "check", checkpoint)

    assert cli("merge", checkpoint, "merged", "--base", base).code == 1
    assert not (here / "merged").exists()
    assert "tokenizer.json" not in shardmend.repair(checkpoint, "repaired", base=base).files
    shardmend.merge(checkpoint, "merged", base=base, accept="ckpt-bad-side-file")
    assert (here / "merged/tokenizer.json").read_bytes() == BASE_TOKENIZER


def test_a_truncated_sentencepiece_model_is_an_error(copy_of):
    checkpoint = copy_of("zero2")
    pieces, trainer_settings = b"\x0a\x03\x0a\x01a" * 20, b"\x12\x02\x18\x01"
    (checkpoint / "tokenizer.model").write_bytes(pieces + trainer_settings)
    assert shardmend.check(checkpoint).status == "healthy"
    for kept_bytes in (50, 52, len(pieces) + 3):
        (checkpoint / "tokenizer.model").write_bytes((pieces + trainer_settings)[:kept_bytes])
        assert errors_of(shardmend.check(checkpoint)) == {"ckpt-bad-side-file"}


UNUSABLE_FILES = {
    "a config that is no object": ("config.json", b"[]"),
    "a tokenizer config that is no object": ("tokenizer_config.json", b"null"),
    "a template in Latin-1": ("chat_template.jinja", "café".encode("latin-1")),
    "merges that end in zeros": ("merges.txt", b"a b\n" + bytes(4096)),
    "a SentencePiece model of zeros": ("tokenizer.model", bytes(4096)),
}


@pytest.mark.parametrize("case", UNUSABLE_FILES)
def test_an_auxiliary_file_that_transformers_cannot_use_is_an_error(case, copy_of, cli, here):
    checkpoint, (name, content) = copy_of("hf"), UNUSABLE_FILES[case]
    (checkpoint / name).write_bytes(content)
    assert errors_of(shardmend.check(checkpoint)) == {"ckpt-bad-side-file"}
    assert cli("merge", checkpoint, "out").code != 0
    follow_advice(cli, "check", checkpoint)


def test_an_index_without_its_metadata_is_reported_and_corrected(copy_of, tmp_path):
    checkpoint = copy_of("hf")
    index = checkpoint / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"]}))
    with pytest.raises(KeyError):
        transformers.LlamaForCausalLM.from_pretrained(checkpoint)
    assert errors_of(shardmend.check(checkpoint)) == {"ckpt-bad-side-file"}
    shardmend.repair(checkpoint, tmp_path / "restored", as_="original")
    load_strictly(transformers.LlamaForCausalLM, tmp_path / "restored")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_latest_file_that_deepspeed_would_misread_is_reported_and_corrected(encoding, copy_of, cli, here):
    checkpoint = copy_of("zero2")
    (checkpoint / "latest").write_text("global_step2", encoding)
    report = shardmend.check(checkpoint)
    assert errors_of(report) == {"ckpt-bad-latest"}
    assert not report.resumable
    follow_advice(cli, "check", checkpoint)
    assert (here / "checkpoint-2-restored/latest").read_bytes() == b"global_step2"


def test_doctor_reads_the_latest_file_that_several_tags_share(copy_of, cli):
    checkpoint = copy_of("zero2")
    shutil.copytree(checkpoint.with_name("checkpoint-1") / "global_step1", checkpoint / "global_step1")
    run = checkpoint.rename(checkpoint.parent.with_name("saves"))
    assert cli("doctor", run).code == 0
    faults.empty(run / "latest")
    result = cli("doctor", run)
    assert result.code == 1
    assert "ckpt-bad-latest" in result.out


def test_a_truncated_config_is_not_replaced_by_the_bases(copy_of, cli, here):
    checkpoint, base = copy_of("zero2"), save_llama(here / "base")
    faults.truncate(checkpoint / "config.json")
    assert cli("merge", checkpoint, "out", "--base", base).code == 2
    assert cli("merge", checkpoint, "out", "--base", base, "--accept", "ckpt-bad-side-file").code == 0
    follow_advice(cli, "check", checkpoint)


def single_bit_flips(data, start, count):
    """Yield `count` copies of the data, each with one random bit flipped from `start` on."""
    for position in random.Random(0).sample(range(8 * start, 8 * len(data)), count):
        flipped = bytearray(data)
        flipped[position // 8] ^= 1 << position % 8
        yield position, bytes(flipped)


def loads_equal_state(load, state):
    try:
        assert_same(load(), state)
    except BaseException:  # DCP's CheckpointException is no Exception
        return False
    return True


def test_a_flipped_bit_in_a_zip_directory_is_healthy_only_if_torch_load_agrees(tmp_path):
    torch.manual_seed(0)
    file, state = tmp_path / "model.pt", {"a.weight": torch.randn(4, 4), "b.weight": torch.randn(4, 3)}
    torch.save(state, file)
    outcomes = collections.Counter()
    for position, flipped in single_bit_flips(file.read_bytes(), zipfile.ZipFile(file).start_dir, 800):
        file.write_bytes(flipped)
        torch_loads_it = loads_equal_state(functools.partial(torch.load, file), state)
        status = shardmend.check(file).status
        outcomes[torch_loads_it, status] += 1
        assert torch_loads_it or status != "healthy", position
        assert not torch_loads_it or status != "lost", position
    assert outcomes[False, "recoverable"] > 300
    assert outcomes[True, "healthy"] > 200


def test_the_weights_behind_a_broken_zip_directory_are_recovered(tmp_path):
    torch.manual_seed(0)
    file, state = tmp_path / "model.pt", {"a.weight": torch.randn(4, 4), "b.weight": torch.randn(4, 3)}
    torch.save(state, file)
    for position, flipped in single_bit_flips(file.read_bytes(), zipfile.ZipFile(file).start_dir, 100):
        file.write_bytes(flipped)
        if shardmend.check(file).status != "lost":
            shardmend.repair(file, tmp_path / str(position), sync=False)
            assert_same(written(tmp_path / str(position)), state)


def test_a_flipped_bit_after_a_dcp_chunk_is_healthy_only_if_dcp_load_agrees(tmp_path):
    torch.manual_seed(0)
    state = {"a.weight": torch.randn(4, 4), "b.weight": torch.randn(4, 4)}
    dcp.save(state, checkpoint_id=tmp_path)
    file = tmp_path / "__0_0.distcp"
    data = file.read_bytes()
    after_last_tensor = max(data.index(tensor.numpy().tobytes()) for tensor in state.values()) + 64

    def load():
        loaded = {name: torch.zeros(4, 4) for name in state}
        dcp.load(loaded, checkpoint_id=tmp_path)
        return loaded

    refused = 0
    for position, flipped in single_bit_flips(data, after_last_tensor, 300):
        file.write_bytes(flipped)
        if not loads_equal_state(load, state):
            refused += 1
            assert shardmend.check(tmp_path).status != "healthy", position
    assert refused > 50


def pickle_calling(module, name):
    """Return a pickle that would call a function. No test loads it."""
    return b"\x80\x02c" + f"{module}\n{name}\n".encode() + b"X\x04\x00\x00\x00true\x85R."


def as_torch_file(data, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        archive.writestr("archive/data.pkl", data)
        archive.writestr("archive/version", "3")
    return buffer.getvalue()


PICKLES = {
    "os.system": ("scheduler.pt", as_torch_file(pickle_calling("posix", "system"))),
    "eval": ("rng_state_0.pth", as_torch_file(pickle_calling("__builtin__", "eval"))),
    "through another module": ("scheduler.pt", as_torch_file(pickle_calling("torch", "os.system"))),
    "elsewhere in the standard library": ("scheduler.pt", as_torch_file(pickle_calling("timeit", "timeit"))),
    "in another package": ("scheduler.pt", as_torch_file(pickle_calling("torch.hub", "load"))),
    "a plain pickle": ("random_states_0.pkl", pickle_calling("posix", "system")),
    "compressed": ("scheduler.pt", as_torch_file(pickle_calling("posix", "system"), zipfile.ZIP_DEFLATED)),
    "a file of the script's own": ("data_loader.pt", as_torch_file(pickle_calling("posix", "system"))),
    "another suffix": ("sampler.pickle", pickle_calling("posix", "system")),
    "in the folder of a part": ("optimizer_0/client.pt", as_torch_file(pickle_calling("posix", "system"))),
    "in a folder of the script's own": ("loader/rank_0.pt", as_torch_file(pickle_calling("posix", "system"))),
}


@pytest.mark.parametrize("case", PICKLES)
def test_a_checkpoint_that_would_run_code_is_not_resumed_from(case, copy_of, cli, here):
    checkpoint, (name, content) = copy_of("dcp"), PICKLES[case]
    (checkpoint / name).parent.mkdir(exist_ok=True)
    (checkpoint / name).write_bytes(content)
    report = shardmend.check(checkpoint)
    assert errors_of(report) == {"ckpt-pickled-code"}
    assert report.status == "recoverable"
    assert not report.resumable
    assert shardmend.latest(checkpoint.parent, quick=True) == str(checkpoint.with_name("checkpoint-1"))
    assert cli("reshard", checkpoint, "resharded", "--ranks", 2).code != 0
    follow_advice(cli, "check", checkpoint)


def test_a_call_of_os_system_cannot_be_accepted(copy_of):
    checkpoint, (name, content) = copy_of("dcp"), PICKLES["os.system"]
    (checkpoint / name).write_bytes(content)
    assert not shardmend.check(checkpoint, accept="ckpt-pickled-code").resumable


class Schedule(enum.Enum):
    COSINE = "cosine"


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_what_training_scripts_really_pickle_is_healthy(protocol, copy_of):
    checkpoint, layer = copy_of("dcp"), torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    state = {
        "arguments": argparse.Namespace(output=pathlib.Path("out"), schedule=Schedule.COSINE, kinds={torch.nn.Linear}),
        "trainer": transformers.TrainingArguments(checkpoint, use_cpu=True),
        "config": llama().config,
        "random": [random.getstate(), np.random.get_state(), np.random.default_rng(0), torch.Generator()],
        "values": [np.float32(1), np.arange(3), torch.bfloat16, torch.device("cpu"), torch.eye(2).to_sparse()],
        "plain": [datetime.timedelta(1), collections.defaultdict(list), collections.deque(), range(3), b"bytes", 1j],
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1]).state_dict(),
        "activation": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
        "module": layer,
    }
    torch.save(state, checkpoint / "custom_checkpoint_0.pkl", pickle_protocol=protocol)
    assert [finding for finding in shardmend.check(checkpoint).findings if finding.severity != "note"] == []
