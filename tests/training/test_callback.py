"""The callback leaves a healthy run of the real Trainer as it would have been without it."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers
from transformers.trainer_utils import rotate_checkpoints

import shardmend
from shardmend.findings import catalogue
from shardmend.training import ShardmendCallback, background_seal

from conftest import LIVE, ON_LOOPBACK
from live.common import llama
from support import faults
from support.oracle import assert_same

ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 39).view(6, 6)]


def trainer_in(folder, *callbacks, model=None, rows=ROWS, **changes):
    settings = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 1, "logging_strategy": "no"}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **settings | quiet | changes)
    data = {"train_dataset": rows, "eval_dataset": rows}
    return transformers.Trainer(model or llama(), arguments, callbacks=list(callbacks), **data)


def on(event, work):
    """Return a callback that calls `work(step)` at one event."""

    def method(self, args, state, control, **_):
        work(state.global_step)

    return type(event, (transformers.TrainerCallback,), {event: method})()


def assert_sealed(checkpoint):
    report = shardmend.check(checkpoint)
    assert report.sealed
    assert [found for found in report.findings if found.severity != "note"] == []


def vision_language_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=4, patch_size=2, **sizes)
    text = llama().config
    return transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(vision_config=vision, text_config=text))


def sparse_experts():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    experts = {"num_local_experts": 16, "num_experts_per_tok": 1, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=47, **sizes, **experts))


def failing_to_give_its_head(error):
    def build():
        def fail():
            raise error

        model = llama()
        model.get_output_embeddings = fail
        return model

    return build


@pytest.mark.parametrize(
    ("build", "rows", "warnings"),
    [
        (vision_language_model, ROWS, ["no-grad-path"]),
        (sparse_experts, ROWS, []),
        (llama, [*ROWS[1:], ROWS[0] | {"labels": torch.full([6], -100)}], ["labels-all-masked"]),
        (llama, [row | {"attention_mask": torch.arange(6) < 4} for row in ROWS], ["guard-padding-in-loss"]),
        (failing_to_give_its_head(NotImplementedError), ROWS, []),
        (failing_to_give_its_head(RuntimeError), ROWS, [catalogue.UNCHECKED.id]),
    ],
    ids=["unused tower", "unused experts", "one answer cut off", "loss on padding", "no head", "guard fails"],
)
def test_an_unusual_run_ends_with_the_same_weights(build, rows, warnings, tmp_path):
    bare = trainer_in(tmp_path, model=build(), rows=rows, save_strategy="no")
    guarded = trainer_in(tmp_path, callback := ShardmendCallback(), model=build(), rows=rows, save_strategy="no")
    bare.train()
    guarded.train()
    assert_same(guarded.model.state_dict(), bare.model.state_dict())
    assert [found.id for found in callback.findings] == warnings


def test_the_final_rotation_leaves_only_the_best_checkpoint(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    callback = ShardmendCallback(ignore=["guard-save-limit"])
    trainer_in(tmp_path, callback, save_total_limit=1, eval_strategy="steps", eval_steps=2, **best).train()
    assert os.listdir(tmp_path) == ["checkpoint-2"]
    assert_sealed(tmp_path / "checkpoint-2")
    assert callback.findings == []


def test_what_a_later_callback_changes_in_a_checkpoint_is_sealed_too(tmp_path):
    later = on("on_save", lambda step: (tmp_path / f"checkpoint-{step}/generation_config.json").write_text("{}"))
    trainer_in(tmp_path, callback := ShardmendCallback(), later).train()
    assert callback.findings == []
    for step in (2, 4, 6):
        assert_sealed(tmp_path / f"checkpoint-{step}")


def wait_for_the_seal():
    for thread in threading.enumerate():
        if thread.name == "shardmend-seal":
            thread.join()


def test_a_file_that_is_finished_later_is_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(background_seal, "QUIET_SECONDS", 600)
    path, whole = tmp_path / "checkpoint-2/optimizer.pt", []

    def begin(step):
        if step == 2:
            whole.append(path.read_bytes())
            faults.truncate(path)

    def finish(step):
        wait_for_the_seal()
        if step == 5:
            path.write_bytes(whole[0])

    trainer_in(tmp_path, on("on_save", begin), callback := ShardmendCallback(), on("on_step_end", finish)).train()
    assert callback.findings == []
    assert_sealed(path.parent)


def test_a_damaged_save_is_reported_and_not_sealed(tmp_path, monkeypatch):
    monkeypatch.setattr(background_seal, "QUIET_SECONDS", 0)
    spoil = on("on_save", lambda step: step == 6 and faults.truncate(tmp_path / "checkpoint-6/optimizer.pt"))
    trainer_in(tmp_path, spoil, callback := ShardmendCallback(), save_total_limit=2).train()
    assert [found.id for found in callback.findings] == ["ckpt-truncated", "guard-save-limit"]
    assert not (tmp_path / "checkpoint-6/shardmend-seal").exists()


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_optimizer_step"])
@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_checkpoint_that_sigterm_makes_the_trainer_write_is_sealed_as_it_ends_up(event, is_sealed, tmp_path):
    def request_save(step):
        if step == 2:
            if is_sealed:
                wait_for_the_seal()
            manager.is_checkpoint_requested = True  # as its handler does, three seconds after the signal

    handler, callback = signal.getsignal(signal.SIGTERM), ShardmendCallback()
    trainer = trainer_in(tmp_path, callback, on(event, request_save), enable_jit_checkpoint=True)
    (manager,) = (own.jit_manager for own in trainer.callback_handler.callbacks if hasattr(own, "jit_manager"))
    trainer.train()
    signal.signal(signal.SIGTERM, handler)
    assert trainer.state.global_step == 3
    assert callback.findings == []
    for checkpoint in tmp_path.iterdir():
        assert_sealed(checkpoint)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), MemoryError()])
def test_a_seal_that_fails_is_a_warning(error, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr("shardmend.api.seal.write_seal", fail)
    trainer_in(tmp_path, callback := ShardmendCallback(), max_steps=4).train()
    assert [(found.severity, Path(found.file).name) for found in callback.findings] == [
        ("warning", "checkpoint-2"),
        ("warning", "checkpoint-4"),
    ]
    assert list(tmp_path.rglob("*shardmend*")) == []
    assert shardmend.latest(tmp_path) == str(tmp_path / "checkpoint-4")


def test_a_checkpoint_that_is_deleted_while_it_is_sealed_leaves_nothing(tmp_path, monkeypatch):
    def seal_during_rotation(folder, **options):
        shardmend.seal(folder, **options)
        for path in Path(folder).iterdir():
            if path.is_file():
                path.unlink()

    monkeypatch.setattr(background_seal, "seal", seal_during_rotation)
    trainer_in(tmp_path, callback := ShardmendCallback(), max_steps=2).train()
    assert callback.findings == []
    assert os.listdir(tmp_path) == []


def test_sealing_an_old_checkpoint_does_not_save_it_from_the_trainers_rotation(tmp_path):
    trainer_in(tmp_path).train()
    for step in (2, 4, 6):
        os.utime(tmp_path / f"checkpoint-{step}", (1000 * step, 1000 * step))
    shardmend.seal(tmp_path / "checkpoint-2")
    rotate_checkpoints(tmp_path, save_total_limit=2, use_mtime=True)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-4", "checkpoint-6"]


def test_deepspeeds_decoupled_writer_finishes_before_the_seal_begins(tmp_path):
    command = [sys.executable, LIVE / "decoupled.py", tmp_path]
    done = subprocess.run(command, env=os.environ | ON_LOOPBACK, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    (finding,) = torch.load(tmp_path / "findings.pt", weights_only=False)
    assert finding.file == str(tmp_path / "checkpoint-4")
    assert "still being written" in finding.message
    assert_sealed(tmp_path / "checkpoint-2")
    assert not (tmp_path / "checkpoint-4/shardmend-seal").exists()
