"""Batch arithmetic, release numbers and the Trainer's files."""

import pytest

from shardmend.frameworks import trainer
from shardmend.frameworks.batch import Batch, PartialBatch, describe_batch_fix
from shardmend.frameworks.releases import BROKEN_CONVERTER, BROKEN_FSDP_SAVE, is_release, parse_version
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.16.0", (0, 16, 0)),
        (" v0.16", (0, 16)),
        ("0.14.5+unknown", (0, 14, 5)),
        ("2.1.0a0+32f93b1", (2, 1, 0)),
        ("0.16.0-vendor build", (0, 16, 0)),
        ("535.104.05", (535, 104, 5)),
        ("ROCm 6.1", ()),
        ("", ()),
    ],
)
def test_parse_version(text, expected):
    assert parse_version(text) == expected


def test_a_version_belongs_to_a_release():
    assert is_release("0.16.0+cu121", BROKEN_CONVERTER)
    assert not is_release("0.16.1", BROKEN_CONVERTER)
    assert is_release("0.34.2", BROKEN_FSDP_SAVE)


@pytest.mark.parametrize(("ranks", "expected"), [(2, Batch(4, 6, 2)), (8, Batch(3, 2, 8)), (7, Batch(1, 7, 7))])
def test_the_micro_batch_never_grows_on_other_ranks(ranks, expected):
    assert Batch(4, 3, 4).on(ranks) == expected


def test_one_unknown_figure_is_solved():
    assert PartialBatch(48, 2, None, 4).solve() == PartialBatch(48, 2, 6, 4)
    assert PartialBatch(48, 2, None, None).solve() == PartialBatch(48, 2, None, None)
    assert not PartialBatch(50, 2, None, 4).is_consistent


@pytest.mark.parametrize(
    ("samples", "ending"),
    [
        (48, "set gradient_accumulation_steps to 3."),
        (24, "use a micro batch of 3 and 2 for accumulation."),
        (50, "Set train_batch_size to 16, or remove it."),
    ],
)
def test_the_fix_keeps_the_global_batch_where_it_can(samples, ending):
    assert describe_batch_fix(samples, Batch(4, 1, 4)).endswith(ending)


def test_the_trainers_state_overrides_its_arguments():
    arguments = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    assert trainer.training_batch(trainer.TrainerState({"train_batch_size": 4}), arguments, 3) == Batch(4, 2, 3)
    assert trainer.training_batch(trainer.TrainerState({}), arguments, 3) == Batch(8, 2, 3)
    assert trainer.training_batch(trainer.TrainerState({}), {}, 3) is None


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"bf16": True}, BFLOAT16), ({"bf16": False, "fp16": True}, FLOAT16), ({"bf16": False}, FLOAT32), ({}, None)],
)
def test_training_precision(arguments, expected):
    assert trainer.training_precision(arguments) == expected
