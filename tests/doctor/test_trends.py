"""What `doctor` says about a run's history short of a failure, and its command for a lower learning rate."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from failed_runs import (
    DIVERGING,
    copy_example,
    finding_ids,
    loss_log,
    printed_commands,
    run_command,
    screen_text,
    write,
)

from live.common import llama

pytestmark = pytest.mark.usefixtures("here")
ROWS = torch.randint(47, (8, 6), generator=torch.Generator().manual_seed(0)).tolist()


def make_trainer(**settings):
    """It has four random rows to learn by heart, and four others to be evaluated on."""
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    usual = {"max_steps": 12, "save_steps": 4, "logging_steps": 1, "learning_rate": 0.02, "disable_tqdm": True}
    arguments = transformers.TrainingArguments("run", use_cpu=True, report_to=[], **usual | settings)
    return transformers.Trainer(llama(), arguments, train_dataset=rows[:4], eval_dataset=rows[4:])


def logged_rates(trainer):
    return {entry["step"]: entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry}


def test_the_printed_lines_resume_a_diverged_run_at_half_the_rate(cli):
    original = make_trainer()
    original.train()
    for path in Path("run").glob("*/trainer_state.json"):
        state = json.loads(path.read_text())
        for entry, loss in zip(state["log_history"], [*DIVERGING[:-2], 95.0, 99.0, 99.0, 99.0], strict=False):
            entry["loss"] = loss
        write(path, state)
    result = cli("doctor", "run")
    assert run_command(cli, printed_commands(result)[0])[:2] == ["reshard", "run/checkpoint-4"]
    resumed = make_trainer()
    exec(result.out.rpartition("Resume:")[2].strip(), {"trainer": resumed})
    expected = {step: rate / 2 if step > 4 else rate for step, rate in logged_rates(original).items()}
    assert logged_rates(resumed) == pytest.approx(expected)


def test_a_lower_rate_is_only_the_second_choice_after_fp16_overflows(cli):
    write(
        copy_example() / "train.log",
        "Exception: Current loss scale already at minimum - cannot decrease scale anymore.\n",
    )
    result = cli("doctor", "run", "run/train.log")
    assert any("--lr-scale" in command for command in printed_commands(result))
    assert "lower-lr" not in result.out.rpartition("Resume:")[2]


def test_a_rate_that_reshard_cannot_scale_gets_the_reason_and_no_command(cli):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Rprop(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    write("run/train.log", loss_log(DIVERGING))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 4}, "run/step-4.pt")
    result = cli("doctor", "run", "--json")
    assert result.json["lower_rate"] is None
    assert "run-learning-rate-not-scalable" in finding_ids(result, "warning")


def test_an_overfitted_run_names_its_best_checkpoint_and_merges_that_first(cli):
    trainer = make_trainer(max_steps=24, eval_strategy="steps", eval_steps=4, load_best_model_at_end=True)
    trainer.train()
    trainer.save_model()
    best, result = trainer.state.best_model_checkpoint, cli("doctor", "run")
    assert f"The best checkpoint is {best}." in screen_text(result)
    assert "differ from" not in screen_text(result)
    assert run_command(cli, printed_commands(result)[0])[:2] == ["merge", best]
    assert cli("report", "run", "-o", "report.md").code == 0
    assert "run-evaluation-worse" in Path("report.md").read_text()


def test_a_run_that_was_extended_at_a_resume_has_a_jump_in_its_rate(cli):
    make_trainer(max_steps=8).train()
    assert finding_ids(cli("doctor", "run", "--json"), "warning") == []
    make_trainer(max_steps=16).train(resume_from_checkpoint=True)
    assert "the learning rate went from 0 at step 9 to 0.00875 at step 10" in screen_text(cli("doctor", "run"))


def test_a_restart_of_the_schedule_at_a_resume_is_no_jump(cli):
    schedule = {"lr_scheduler_type": "cosine_with_restarts", "lr_scheduler_kwargs": {"num_cycles": 2}, "max_steps": 16}
    make_trainer(**schedule, resume_from_checkpoint="run/checkpoint-8").train()  # it only records that argument
    assert finding_ids(cli("doctor", "run", "--json"), "warning") == []


def noisy_losses(noise):
    generator = random.Random(0)
    return [(1 + 3 / (1 + step / 10)) * generator.lognormvariate(0, noise) for step in range(300)]


def test_a_spike_that_passed_is_a_warning(cli):
    losses = noisy_losses(0.05)
    losses[100:106] = [5.0, 9.0, 7.0, 5.0, 3.0, 2.5]
    write("train.log", loss_log(losses))
    result = cli("doctor", "train.log")
    assert result.code == 0
    assert "to 9 at step 101, and was back at" in screen_text(result)


@pytest.mark.parametrize(
    "losses",
    [
        noisy_losses(0.6),
        [*noisy_losses(0.05)[:100], 9.0, *noisy_losses(0.05)[100:]],
        [0.1, -0.2] * 10 + [3.0] * 5 + [0.1, -0.2] * 10,
    ],
    ids=["noise", "one hard batch", "a policy loss"],
)
def test_these_are_no_spikes(losses, cli):
    write("train.log", loss_log(losses))
    assert "run-loss-spike" not in finding_ids(cli("doctor", "train.log", "--json"), "warning")
