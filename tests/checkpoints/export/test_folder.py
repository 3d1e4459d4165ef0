"""An exported folder has all that its library loads, and nothing that should not be uploaded.

diffusers and Sentence Transformers made the checkpoints in tests/data, through tools/library_fixtures.py.
"""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardmend

from support.saved_models import save_llama

ROOT = Path(__file__).parents[3]
DATA = ROOT / "tests/data"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello"]


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def contents(folder):
    """Return each file of a folder, parsed, except for the manifest."""
    parsers = {
        ".json": lambda path: json.loads(path.read_text()),
        ".safetensors": lambda path: as_lists(load_file(path)),
    }
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != "shardmend.json"]
    return {str(path.relative_to(folder)): parsers.get(path.suffix, Path.read_bytes)(path) for path in paths}


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def truncate(path):
    path.write_bytes(path.read_bytes()[:-8])


def messages(result):
    return " ".join(finding.message for finding in result.findings)


def test_the_list_of_tokenizer_files_is_current():
    tool = runpy.run_path(str(ROOT / "tools/tokenizer_files.py"))
    assert tool["TABLE"].read_text() == tool["render"](), "Run `python tools/tokenizer_files.py`."


def test_a_tokenizer_with_files_of_its_own_loads(tmp_path):
    ids = {word: index for index, word in enumerate(WORDS)}
    write_files(tmp_path, {"vocab.txt": "\n".join(WORDS), "shapes.json": ids, "sounds.json": ids})
    files = [str(tmp_path / name) for name in ("vocab.txt", "shapes.json", "sounds.json")]
    tokenizer = transformers.RoCBertTokenizer(*files)
    tokenizer.save_pretrained(save_llama(tmp_path / "in"))
    shardmend.merge(tmp_path / "in", tmp_path / "out")
    assert transformers.RoCBertTokenizer.from_pretrained(tmp_path / "out")("hello") == tokenizer("hello")


def test_what_the_configs_refer_to_is_copied_and_the_rest_is_named(tmp_path):
    needed = {
        "tokenizer_config.json": {
            "auto_map": {"AutoTokenizer": ["tokenization_mine.Mine", None]},
            "fast_tokenizer_files": ["tokenizer.4.0.json"],
            "log_file": "train.log",
            "secret_file": ".env",
        },
        "tokenizer.4.0.json": {},
        "tokenization_mine.py": 'from . import (\n    a,\n    b,\n)\nVOCAB_FILES_NAMES = {"vocab_file": "pieces.dat"}',
        "a.py": "from .c import d",
        "b.py": "pass",
        "c.py": "pass",
        "pieces.dat": "x",
        "processor_config.json": {"image_processor": {"auto_map": {"AutoImageProcessor": "images.Mine"}}},
        "images.py": "pass",
        "audio_tokenizer_config.json": {},
        "qformer_tokenizer/vocab.txt": "x",
        "custom_generate/generate.py": "pass",
    }
    private = dict.fromkeys([".env", "train.log", "launch.sh", "train.py", "notes.txt"], "x")
    source = save_llama(tmp_path / "in")
    saved = contents(source).keys()
    write_files(source, needed | private | {"qformer_tokenizer/train.log": "x"})
    result = shardmend.merge(source, tmp_path / "out")
    assert contents(tmp_path / "out").keys() == saved | needed.keys()
    assert [name for name in private if name not in messages(result)] == []


def test_a_file_with_a_tokenizers_name_does_not_hide_the_bases_tokenizer(tmp_path):
    write_files(save_llama(tmp_path / "in"), {"dict.txt": "private"})
    write_files(save_llama(tmp_path / "base"), {"vocab.txt": "x"})
    files = shardmend.merge(tmp_path / "in", tmp_path / "out", base=tmp_path / "base").files
    assert "vocab.txt" in files
    assert "dict.txt" not in files


def test_custom_code_comes_from_the_base_or_is_reported_missing(tmp_path):
    save_llama(tmp_path / "in", auto_map={"AutoModel": "modeling_mine.Mine"})
    write_files(save_llama(tmp_path / "base"), {"modeling_mine.py": "pass"})
    assert "modeling_mine.py, which is not here" in messages(shardmend.merge(tmp_path / "in", tmp_path / "bare"))
    assert "modeling_mine.py" in shardmend.merge(tmp_path / "in", tmp_path / "out", base=tmp_path / "base").files


@pytest.mark.parametrize(("source", "model"), [("", "unet"), ("checkpoint-1/unet_ema", "unet_ema")])
def test_a_diffusers_model_is_written_as_diffusers_saves_it(source, model, tmp_path, cli):
    answer = cli("merge", DATA / "diffusers" / source, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(DATA / "diffusers/checkpoint-1" / model)
    assert "diffusers.UNet2DModel.from_pretrained(" in answer.out


def test_a_diffusers_checkpoint_is_resumable():
    assert shardmend.check(DATA / "diffusers/checkpoint-1").resumable
    assert Path(shardmend.latest(DATA / "diffusers")) == DATA / "diffusers/checkpoint-1"


@pytest.mark.parametrize(
    ("file", "status"),
    [
        (f"unet/{DIFFUSERS_WEIGHTS}", "lost"),
        (f"unet_ema/{DIFFUSERS_WEIGHTS}", "recoverable"),
        ("optimizer.bin", "recoverable"),
    ],
)
def test_damage_to_any_part_of_a_diffusers_checkpoint_is_found(file, status, tmp_path):
    checkpoint = shutil.copytree(DATA / "diffusers/checkpoint-1", tmp_path / "checkpoint-1")
    truncate(checkpoint / file)
    report = shardmend.check(checkpoint)
    assert report.status == status
    assert not report.resumable


def test_diffusers_loads_the_output(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    shardmend.merge(DATA / "diffusers", tmp_path / "out", max_shard_size="2kB")
    loaded = diffusers.UNet2DModel.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(loaded, load_file(DATA / "diffusers/checkpoint-1/unet" / DIFFUSERS_WEIGHTS))


@pytest.mark.parametrize("source", ["saved", "state_dict.pt"])
def test_a_sentence_model_is_written_as_its_library_saves_it(source, tmp_path, cli):
    answer = cli("merge", DATA / "sentence" / source, tmp_path / "out", "--base", DATA / "sentence/saved")
    assert contents(tmp_path / "out") == contents(DATA / "sentence/saved")
    assert "sentence_transformers.SentenceTransformer(" in answer.out
    assert "other_tensors" not in answer.out
    assert shardmend.check(tmp_path / "out").status == "healthy"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: truncate(folder / "2_Dense/model.safetensors"), "weights of a module are damaged"),
        (lambda folder: (folder / "2_Dense/model.safetensors").unlink(), "no weights for the module 2_Dense"),
        (lambda folder: shutil.rmtree(folder / "1_Pooling"), "1_Pooling is missing"),
        (lambda folder: truncate(folder / "modules.json"), "not a valid list"),
    ],
)
def test_a_sentence_model_with_a_damaged_module_is_refused(damage, message, tmp_path):
    damage(shutil.copytree(DATA / "sentence/saved", tmp_path / "in"))
    with pytest.raises(shardmend.ShardmendError, match=message):
        shardmend.merge(tmp_path / "in", tmp_path / "out")
    report = shardmend.check(tmp_path / "in")
    assert report.status == "lost"
    assert not report.commands


def test_sentence_transformers_loads_the_output(tmp_path):
    model_class = pytest.importorskip("sentence_transformers").SentenceTransformer
    shardmend.merge(DATA / "sentence/state_dict.pt", tmp_path / "out", base=DATA / "sentence/saved")
    merged, saved = (
        model_class(str(folder)).encode("hello world") for folder in (tmp_path / "out", DATA / "sentence/saved")
    )
    assert merged.tolist() == saved.tolist()
