"""Each rule for an Accelerate config, with a near miss, and the link to a DeepSpeed config."""

import json

import pytest

from shardmend.preflight.configs.deepspeed.job import Release
from shardmend.preflight.configs.lint import lint
from shardmend.preflight.configs.report import LintOptions

DDP = "distributed_type: MULTI_GPU\n"
JSON = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2}}


def deepspeed(*lines):
    return "distributed_type: DEEPSPEED\ndeepspeed_config:\n" + "".join(f"  {line}\n" for line in lines)


def fsdp(*lines):
    return "distributed_type: FSDP\nfsdp_config:\n" + "".join(f"  fsdp_{line}\n" for line in lines)


@pytest.fixture
def findings(tmp_path):
    def of(text, trainer="hf", version="0.20.3", name="run.yaml"):
        (tmp_path / "ds.json").write_text(json.dumps(JSON))
        (tmp_path / name).write_text(text)
        return lint([str(tmp_path / name)], LintOptions(trainer, None, Release.parse(version, "given"))).findings

    return of


LINK, SAVE = "deepspeed_config_file: ds.json", "zero3_save_16bit_model: true"
RULES = [
    ("yaml-syntax", DDP + "fsdp_config:\n\tx: 1", "\ufeff" + DDP + "fsdp_config: {}"),
    ("yaml-syntax", DDP + "dynamo_config: !ours {}", DDP + "dynamo_config: !!map {}"),
    ("yaml-lost-indent", deepspeed() + "zero_stage: 2", deepspeed()),
    ("duplicate-key", DDP + "debug: true\ndebug: false", "<<: {debug: true}\ndebug: false\n" + DDP),
    ("accel-unknown-key", deepspeed("zero_stage: 2") + "gradient_clipping: 1", DDP + "fp16: true"),
    ("accel-missing-key", "num_processes: 1", "distributed_type: NO"),
    ("accel-bad-value", DDP + "mixed_precision: no", DDP + "mixed_precision: 'no'"),
    ("accel-bad-value", DDP + "mixed_precision: bfloat16", DDP + "mixed_precision: BF16"),
    ("accel-bad-value", "distributed_type: fsdp", "distributed_type: FSDP"),
    ("accel-bad-value", DDP + "gpu_ids: [0, 1]", DDP + "gpu_ids: 0,1"),
    ("accel-bad-value", DDP + "gpu_ids: '0'", DDP + "gpu_ids: '0'\nnum_machines: 2"),
    ("accel-bad-value", fsdp("auto_wrap_policy: SIZE_BASED_WRAP", "min_num_params: 1e8"), fsdp("min_num_params: 1e8")),
    ("accel-bad-value", fsdp("sharding_strategy: FULL"), fsdp("sharding_strategy: 1")),
    ("accel-bad-value", fsdp("version: 2", "reshard_after_forward: FULL_SHARD"), fsdp("reshard_after_forward: 1")),
    ("accel-bad-value", fsdp("version: 2", "state_dict_type: 2"), fsdp("state_dict_type: LOCAL_STATE_DICT")),
    ("accel-bad-value", DDP + "compute_environment:", DDP + "compute_environment: LOCAL_MACHINE"),
    ("accel-nested-key-ignored", deepspeed("stage: 3"), deepspeed("mixed_precision: bf16")),
    ("accel-nested-key-ignored", fsdp("offload: true"), fsdp() + "  offload_params: true"),
    ("accel-ds-conflict", deepspeed(LINK) + "mixed_precision: 'no'", deepspeed(LINK, "zero3_init_flag: false")),
    ("accel-ds-conflict", deepspeed(LINK, "zero_stage: 2"), deepspeed("deepspeed_config_file: none", "zero_stage: 2")),
    ("accel-ds-file-missing", deepspeed("deepspeed_config_file: other.json"), deepspeed(LINK)),
    ("accel-section-unused", DDP + "fsdp_config: {fsdp_version: 2}", DDP + "deepspeed_config: {}"),
    ("accel-process-split", DDP + "num_processes: 8\nnum_machines: 3", DDP + "num_processes: 9\nnum_machines: 3"),
    ("accel-single-process", "distributed_type: NO\nnum_processes: 2", "distributed_type: NO\nnum_processes: 1"),
    ("accel-nvme-path-dropped", deepspeed("offload_param_nvme_path: /x"), deepspeed("offload_param_nvme_path: none")),
    ("launch-gpu-count", DDP + "gpu_ids: 0,1\nnum_processes: 4", DDP + "gpu_ids: 0,1\nnum_processes: 2"),
    ("offload-param-needs-stage3", deepspeed("offload_param_device: cpu"), deepspeed("offload_optimizer_device: cpu")),
    ("stage3-no-gather", deepspeed("zero_stage: 3"), deepspeed("zero_stage: 3", SAVE)),
    ("string-boolean", deepspeed("zero3_save_16bit_model: 'yes'"), deepspeed("zero3_save_16bit_model: yes")),
    ("zero3-init-without-stage3", deepspeed(LINK, "zero3_init_flag: true"), deepspeed("zero3_init_flag: false")),
    ("fsdp1-key-under-fsdp2", fsdp("version: 2", "sharding_strategy: 2"), fsdp("version: 2", "sharding_strategy: 1")),
    ("fsdp1-key-under-fsdp2", fsdp("version: 2", "forward_prefetch: true"), fsdp("forward_prefetch: true")),
    (
        "fsdp2-key-under-fsdp1",
        fsdp("reshard_after_forward: false"),
        fsdp("reshard_after_forward: false", "sharding_strategy: SHARD_GRAD_OP"),
    ),
    (
        "fsdp-sync-required",
        fsdp("sync_module_states: false", "cpu_ram_efficient_loading: 'false'"),
        fsdp("sync_module_states: false", "cpu_ram_efficient_loading: false"),
    ),
    (
        "fsdp-no-wrap",
        fsdp("transformer_layer_cls_to_wrap: Block"),
        fsdp("transformer_layer_cls_to_wrap: Block", "auto_wrap_policy: transformer_based_wrap"),
    ),
    ("batch-mismatch", deepspeed(LINK) + "num_processes: 4", deepspeed(LINK) + "num_processes: 8"),
]


@pytest.mark.parametrize(("rule", "fault", "near_miss"), RULES)
def test_a_rule_and_its_near_miss(findings, rule, fault, near_miss):
    (finding,) = findings(fault)
    assert finding.id == rule
    assert finding.line
    assert finding.fix
    assert findings(near_miss) == ()


def test_the_fix_for_auto_cast_works_with_a_yaml(findings):
    fp16 = deepspeed("zero_stage: 2") + "mixed_precision: fp16"
    severities = [findings(fp16, *setting)[0].severity for setting in (("none", "0.14.4"), ("hf", "0.14.4"), ("none",))]
    assert severities == ["warning", "note", "note"]
    assert "auto_cast" not in findings(fp16, "none", "0.14.4")[0].fix
    (ignored,) = findings(deepspeed("auto_cast: false"))
    assert "Move all DeepSpeed settings and the precision" in ignored.fix


def test_an_accelerate_config_may_be_json(findings):
    (finding,) = findings('{"distributed_type": "NO", "num_processes": 2}', name="run.json")
    assert finding.id == "accel-single-process"


def test_the_link_is_looked_up_in_the_working_folder_first(findings, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "here/ds.json").write_text("{}")
    monkeypatch.chdir(tmp_path / "here")
    assert {each.id for each in findings(deepspeed(LINK))} == {"batch-missing", "hf-zero-block-missing"}


def test_the_json_of_an_unused_section_is_still_read_as_accelerate_would(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(JSON | {"train_batch_size": "auto"}))
    (tmp_path / "run.yaml").write_text(deepspeed(LINK).replace("DEEPSPEED", "MULTI_GPU"))
    report = lint([str(tmp_path / "run.yaml"), str(tmp_path / "ds.json")], LintOptions("none"))
    assert [finding.id for finding in report.findings] == ["accel-section-unused"]
