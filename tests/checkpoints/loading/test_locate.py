"""Any level of a run may be named, and a path that says too little is refused."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import shardmend

from support.oracle import assert_same, fingerprint, truth_of, written

LEVELS = {
    "zero2": ["global_step2", "global_step2/mp_rank_00_model_states.pt", "latest", "config.json"],
    "zero3": ["global_step2/", "global_step2/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"],
    "dcp": ["pytorch_model_fsdp_0", "pytorch_model_fsdp_0/.metadata", "optimizer_0", "optimizer_0/__1_0.distcp"],
    "hf": ["model.safetensors.index.json", "model-00002-of-00003.safetensors"],
}


@pytest.mark.parametrize(("case", "level"), [(case, level) for case in LEVELS for level in [*LEVELS[case], ".", ".."]])
def test_every_level_means_the_same_checkpoint(case, level, live, tmp_path):
    path = f"{live / case}/run/checkpoint-2/{level}"
    assert "config.json" in shardmend.merge(path, tmp_path / "out").files
    assert_same(written(tmp_path / "out"), truth_of(live / case))
    assert shardmend.check(path).resumable == (case != "hf")


@pytest.mark.parametrize("inside", [".", "checkpoint-2", "checkpoint-2/global_step2"])
def test_a_dot_means_the_checkpoint_of_the_working_directory(inside, live, tmp_path, monkeypatch):
    monkeypatch.chdir(live / "zero2/run" / inside)
    assert "config.json" in shardmend.merge(".", tmp_path / "out").files
    assert_same(written(tmp_path / "out"), truth_of(live / "zero2"))


@pytest.mark.parametrize(
    "target", ["checkpoint-2/global_step2", "checkpoint-2/global_step2/mp_rank_00_model_states.pt"]
)
def test_a_link_into_a_checkpoint_means_the_whole_checkpoint(target, live, tmp_path):
    (tmp_path / "best.pt").symlink_to(live / "zero2/run" / target)
    assert "config.json" in shardmend.merge(tmp_path / "best.pt", tmp_path / "out").files
    assert_same(written(tmp_path / "out"), truth_of(live / "zero2"))


@pytest.mark.parametrize("level", ["", "snapshots/abc", "snapshots/abc/model-00001-of-00003.safetensors"])
def test_a_model_in_the_hub_cache_is_read_through_its_links(level, live, tmp_path):
    repository = tmp_path / "models--org--name"
    for folder in ("blobs", "refs", "snapshots/abc", "snapshots/old"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    for number, file in enumerate((live / "hf/run/checkpoint-2").iterdir()):
        shutil.copy(file, repository / f"blobs/{number}")
        (repository / "snapshots/abc" / file.name).symlink_to(f"../../blobs/{number}")
    shardmend.merge(repository / level, tmp_path / "out")
    assert_same(written(tmp_path / "out"), truth_of(live / "hf"))
    assert not (tmp_path / "out/config.json").is_symlink()
    with pytest.raises(shardmend.ShardmendError, match="holds the input"):
        shardmend.merge(repository / "snapshots/abc", repository / "blobs", overwrite=True)


def save_checkpoints(root, *names):
    """Save a tiny checkpoint under each name. Its only weight is its position in the list."""
    for number, name in enumerate(names):
        file = root / name if name.endswith((".pt", ".ckpt")) else root / name / "pytorch_model.bin"
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"a.weight": torch.full((1, 1), float(number))}, file)


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoint-1000", "checkpoint-900", "tmp-checkpoint-1100", "base"],
        ["checkpoints/step_10", "checkpoints/step_9"],
        ["epoch=10-step=5.ckpt", "epoch=9-step=70.ckpt"],
        ["ckpt_20.pt", "ckpt_3.pt", "best.pt"],
        ["100", "20"],
        [".", "checkpoint-5"],
    ],
)
def test_the_newest_checkpoint_of_a_run_is_taken_and_named(names, tmp_path):
    save_checkpoints(tmp_path, *names)
    checkpoint = shardmend.open(tmp_path)
    assert checkpoint.weights["a.weight"].read().item() == 0
    assert "ckpt-chosen" in {finding.id for finding in checkpoint.findings}


def test_a_final_save_that_is_older_than_the_checkpoints_is_skipped(tmp_path):
    save_checkpoints(tmp_path, "checkpoint-50", ".")
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 20}))
    assert shardmend.open(tmp_path).weights["a.weight"].read().item() == 0


@pytest.mark.parametrize(
    "names",
    [
        ["run1", "run2"],
        ["step-900", "step-1k"],
        ["lora_rank8.pt", "lora_rank16.pt"],
        ["a.pt", "b.pt"],
        ["step_5", "epoch_2"],
        ["last.ckpt", "epoch=1.ckpt"],
        ["2024-01-05", "2025-02-01"],
    ],
)
def test_a_folder_of_unordered_checkpoints_is_refused_with_their_names(names, cli, tmp_path):
    save_checkpoints(tmp_path / "in", *names)
    result = cli("merge", tmp_path / "in", tmp_path / "out")
    assert result.code == 2
    for name in names:
        assert name in result.err


def test_a_newer_folder_that_is_empty_gets_a_warning(tmp_path):
    save_checkpoints(tmp_path, "checkpoint-1")
    (tmp_path / "checkpoint-2").mkdir()
    assert [finding.file for finding in shardmend.open(tmp_path).findings if finding.severity == "warning"] == [
        str(tmp_path / "checkpoint-2")
    ]


@pytest.mark.parametrize("text", [b"global_step2\r\n", "global_step2".encode("utf-16"), b"\xef\xbb\xbfglobal_step2"])
def test_a_hand_edited_latest_file_is_read_in_any_encoding(text, copy_of, tmp_path):
    checkpoint = copy_of("zero2")
    (checkpoint / "latest").write_bytes(text)
    assert shardmend.merge(checkpoint, tmp_path / "out").step == 2
    is_read_by_deepspeed = text.strip() == b"global_step2"
    report = shardmend.check(checkpoint)
    assert report.resumable == is_read_by_deepspeed
    assert [finding.id for finding in report.findings] == ([] if is_read_by_deepspeed else ["ckpt-bad-latest"])


def test_the_latest_file_decides_between_tags(copy_of):
    checkpoint = copy_of("zero2")
    shutil.move(checkpoint.parent / "checkpoint-1/global_step1", checkpoint)
    (checkpoint / "latest").write_text("global_step1")
    assert shardmend.open(checkpoint).step == 1
    (checkpoint / "latest").unlink()
    assert shardmend.open(checkpoint).step == 2


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "The folder is empty"),
        (lambda path: path.symlink_to("nowhere"), "broken link"),
        (lambda path: path.symlink_to(path), "symbolic links"),
        (lambda path: os.mkfifo(path), "device"),
        (lambda path: path.write_text("loss 0.3\n"), "is not a checkpoint"),
        (lambda path: (path.mkdir(), (path / "loop").symlink_to(path)), "no checkpoint"),
        (lambda path: (path.mkdir(), (path / "model.gguf").write_text("GGUF")), "GGUF"),
        (lambda path: torch.save({"epoch": 3}, path), "no weights"),
    ],
)
@pytest.mark.parametrize("command", ["inspect", "check", "merge"])
def test_a_path_that_holds_no_checkpoint_is_refused_with_the_reason(command, make, reason, cli, tmp_path):
    make(tmp_path / "in")
    output = [tmp_path / "out"] if command == "merge" else []
    result = cli(command, tmp_path / "in", *output, "--json")
    assert result.code == 2
    assert reason in result.err
    assert str(tmp_path / "in") in result.json["error"]
    assert not (tmp_path / "out").exists()


def test_an_unreadable_file_is_not_called_damage(copy_of, cli, tmp_path, monkeypatch):
    checkpoint, real_open = copy_of("zero2"), os.open

    def guarded_open(path, *args, **kwargs):  # the tests may run as root, whom no file mode stops
        if "rank_1" in str(path):
            raise PermissionError(13, "Permission denied")
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", guarded_open)
    result = cli("merge", checkpoint, tmp_path / "out")
    assert result.code == 2
    assert "rank_1" in result.err
    assert "Permission denied" in result.err


@pytest.mark.parametrize("out", ["run", "run/merged", "run/checkpoint-2/global_step2", ".", "link/merged"])
def test_an_output_that_overlaps_the_input_is_refused(out, copy_of, cli, tmp_path):
    run = copy_of("zero2").parent
    (tmp_path / "link").symlink_to(run)
    before = fingerprint(tmp_path)
    result = cli("merge", run, tmp_path / out, "--overwrite")
    assert result.code == 2
    assert "never changes its input" in result.err
    assert fingerprint(tmp_path) == before


def test_an_output_that_holds_the_base_or_the_link_to_the_input_is_refused(live, cli, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/link").symlink_to(live / "zero2/run")
    assert cli("merge", tmp_path / "out/link", tmp_path / "out", "--overwrite").code == 2
    assert cli("merge", live / "zero2/run", tmp_path / "out", "--overwrite", "--base", tmp_path / "out").code == 2
    assert (tmp_path / "out/link").is_symlink()


@pytest.mark.parametrize(("source", "out"), [("model.safetensors", "global_step2"), ("global_step2", "out")])
def test_the_rest_of_a_checkpoint_is_input_too(source, out, copy_of, live, cli):
    checkpoint = copy_of("zero2")
    shutil.copy(live / "zero2/truth.safetensors", checkpoint / "model.safetensors")
    assert "never changes its input" in cli("merge", checkpoint / source, checkpoint / out, "--overwrite").err


def test_an_output_next_to_a_standalone_file_is_allowed(tmp_path):
    save_file({"a.weight": torch.ones(2, 2)}, tmp_path / "weights.safetensors")
    assert shardmend.merge(tmp_path / "weights.safetensors", tmp_path / "new/out").labels == {"unchecked": 1}
