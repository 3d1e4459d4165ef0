"""The interpreter of DeepSpeed's config, compared with the installed DeepSpeed."""

import itertools
from types import SimpleNamespace

import pytest

from shardmend.frameworks import deepspeed_config
from shardmend.frameworks.deepspeed_config import COMPUTED, OpenBlock, lookup

SWITCH_VALUES = [True, False, 1, 0, 1.0, "1", "0", "true", "True", "TRUE", "false", "yes", "no", "on", "off", "auto"]


@pytest.fixture(scope="module")
def real():
    """Return DeepSpeed's module that reads a config."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        from deepspeed.runtime import config
    return config


@pytest.mark.parametrize("value", SWITCH_VALUES, ids=repr)
def test_switches_are_read_as_deepspeed_reads_them(real, value):
    block = {"enabled": value}
    assert (
        deepspeed_config.is_precision_enabled({"fp16": block}, "fp16")
        == real.get_float16_config({"fp16": block}).enabled
    )
    for config in ({"bf16": block}, {"bfloat16": block}, {"bf16": block, "bfloat16": {"enabled": True}}):
        assert deepspeed_config.is_precision_enabled(config, "bf16") == real.get_bfloat16_config(config).enabled

    config = {"zero_optimization": {"stage": 2, "round_robin_gradients": value, "cpu_offload": value}}
    zero = real.get_zero_config(config)
    assert deepspeed_config.is_round_robin(config, 2) == zero.round_robin_gradients
    assert deepspeed_config.is_offloaded(config, "optimizer") == (zero.offload_optimizer is not None)


@pytest.mark.parametrize("device", ["none", "cpu", "nvme", "auto"])
def test_offload_is_read_as_deepspeed_reads_it(real, device):
    config = {"zero_optimization": {"stage": 3, "offload_param": {"device": device}}}
    assert deepspeed_config.is_offloaded(config, "param") == (
        real.get_zero_config(config).offload_param.device != "none"
    )


@pytest.mark.parametrize("block", [True, False, {}, {"stage": 2}, {"stage": 3.0}, {"stage": "1"}], ids=repr)
def test_the_stage_is_read_as_deepspeed_reads_it(real, block):
    config = {"zero_optimization": block}
    assert deepspeed_config.zero_stage(config) == real.get_zero_config(config).stage


def test_batches_resolve_as_in_deepspeed(real):
    for sizes in itertools.product((None, 48, 50), (None, 2, 3), (None, 1, 4)):
        if sizes[:2] == (None, None):
            continue
        config = dict(zip(deepspeed_config.BATCH_KEYS, sizes, strict=True))
        expected = SimpleNamespace(**config, world_size=4)
        real.DeepSpeedConfig._set_batch_related_parameters(expected)
        batch = deepspeed_config.stated_batch(config, 4).resolve()
        assert batch.micro_batch == expected.train_micro_batch_size_per_gpu
        assert batch.accumulation == expected.gradient_accumulation_steps


def test_absent_auto_and_computed_are_distinct():
    config = {"fp16": {"enabled": "auto"}, "optimizer": COMPUTED, "zero_optimization": OpenBlock(stage=2)}
    assert lookup(config, "bf16.enabled") is None
    assert lookup(config, "fp16.enabled") == "auto"
    assert lookup(config, "optimizer.params.lr") is COMPUTED
    assert lookup(config, "zero_optimization.stage") == 2
    assert deepspeed_config.offload_device(config, "param") is None
    assert deepspeed_config.offload_device({}, "param") == "none"
    assert deepspeed_config.is_precision_auto_or_computed(config)
    assert not deepspeed_config.is_precision_auto_or_computed({})


def test_a_config_may_have_hash_comments_and_no_python_literals():
    assert deepspeed_config.parse_config('{\n# mine\n"bf16": {"enabled": true}}') == {"bf16": {"enabled": True}}
    with pytest.raises(ValueError, match="Python's True"):
        deepspeed_config.parse_config('{"bf16": {\n"enabled": True,\n}}')
