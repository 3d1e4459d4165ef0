"""The `plan` command: what it reads, ranks, suggests and writes."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmend.models.layer_traits import LAYER_TRAITS
from shardmend.preflight.memory.estimate import GIB, estimate
from shardmend.preflight.memory.model import build_model
from shardmend.preflight.memory.setup import Setup

RUN = Path(__file__).parents[3] / "examples/zero2-run"
LLAMA_7B = {"model_type": "llama"}
PARAMETERS = 6_738_415_616


@pytest.fixture
def plan(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(options, config=LLAMA_7B, deepspeed=None):
        Path("config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        Path("ds.json").write_text(json.dumps(deepspeed))
        config_flags = ["--config=ds.json"] if deepspeed else []
        return cli("plan", "config.json", "--seq-len=2048", *options.split(), *config_flags)

    return call


@pytest.mark.parametrize(
    ("options", "measured_gb"),
    [
        ("--strategy zero3 --gpus 8 --checkpointing", 19.60),
        ("--strategy zero2 --gpus 8 --checkpointing", 30.41),
        ("--strategy fsdp2 --gpus 8 --seq-len 4096", 37.26),
        ("--strategy zero2 --gpus 4 --micro-batch 2 --checkpointing --lora-rank 16", 16.73),
    ],
)
def test_peaks_that_were_measured_on_an_h100(plan, options, measured_gb):
    answer = plan(f"{options} --json").json
    assert answer["parameters"] == PARAMETERS
    assert answer["peak_allocated_bytes"] == pytest.approx(measured_gb * 1e9, rel=0.02)
    assert sum(answer["peak_parts_bytes"].values()) == answer["peak_allocated_bytes"]


def test_fits_leaves_room_beyond_the_peak(plan):
    answer = plan("--strategy zero2 --gpus 8 --checkpointing --gpu-memory 32GB --json")
    assert answer.json["peak_allocated_bytes"] < 32 * GIB < answer.json["needed_bytes"]
    assert answer.code == 1
    assert not answer.json["fits"]
    assert answer.json["findings"][0]["id"] == "plan-no-fit"


def test_the_ranking_holds_only_what_fits_with_its_largest_micro_batch(plan):
    ranked = plan("--gpus 8 --gpu-memory 40GB --json").json["ranked"]
    assert [(each["strategy"], each["offload"]) for each in ranked][:3] == [
        ("zero2", "none"),
        ("fsdp2", "none"),
        ("zero3", "none"),
    ]
    for each in ranked:
        options = f"--gpus 8 --gpu-memory 40GB --strategy {each['strategy']} --offload {each['offload']}"
        if each["checkpointing"]:
            options += " --checkpointing"
        codes = [plan(f"{options} --micro-batch {each['largest_micro_batch'] + more}").code for more in (0, 1)]
        assert codes == [0, 1]


@pytest.mark.parametrize(
    "options",
    [
        "--gpus 8",
        "--gpus 1 --gpu-memory 24GB --strategy single",
        "--gpus 12 --micro-batch 500",
        "--gpus 1 --gpu-memory 8",
    ],
)
def test_the_next_command_fits_and_writes_a_config_that_passes_lint(cli, plan, options):
    words = shlex.split(plan(options).out.rpartition("Next: shardmend ")[2])
    answer = cli(*words, "--json").json
    assert answer["fits"]
    for trainer in ("hf", "none"):
        assert cli("lint", answer["written"], "--trainer", trainer, "--json").json["findings"] == []
    assert "exists" in cli(*words).err


def test_a_remedy_overrides_the_config_that_did_not_fit(cli, plan):
    config = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 32, "zero_optimization": {"stage": 1}}
    first = plan("--gpus 2 --gpu-memory 81559MiB", deepspeed=config)
    assert first.code == 1
    assert cli(*shlex.split(first.out.rpartition("Next: shardmend ")[2])).code == 0


def test_nothing_is_written_for_what_does_not_fit(plan):
    answer = plan("--gpus 2 --strategy ddp --write ddp.yaml")
    assert answer.code == 1
    assert not Path("ddp.yaml").exists()
    assert "These would fit" in answer.out


def test_a_deepspeed_config_gives_the_settings_and_survives_being_written(plan):
    zero = {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "reduce_bucket_size": "auto",
        "max_live_parameters": 1e8,
    }
    config = {"train_batch_size": 64, "gradient_accumulation_steps": 4, "bf16": {"enabled": "auto"}}
    first = plan("--gpus 8 --write out.json --json", deepspeed=config | {"zero_optimization": zero}).json
    assert [first[key] for key in ("strategy", "offload", "micro_batch", "accumulation")] == [
        "zero3",
        "optimizer",
        2,
        4,
    ]
    assert first["host_bytes"] > 18 * PARAMETERS
    assert any("GiB of RAM" in finding["message"] for finding in first["findings"])
    untuned = plan("--gpus 8 --strategy zero3 --offload optimizer --micro-batch 2 --json").json
    assert first["peak_allocated_bytes"] < untuned["peak_allocated_bytes"] - GIB
    again = plan("--gpus 8 --json", deepspeed=json.loads(Path("out.json").read_text())).json
    assert again["peak_parts_bytes"] == first["peak_parts_bytes"]


def test_settings_that_are_not_modelled_are_reported(plan):
    assert plan("--gpus 8", {"model_type": "gptj"}).out.startswith("fits, roughly:")
    assert plan("--gpus 8", {"model_type": "gpt2"}).out.startswith("fits:")
    config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}, "tensor_parallel": {"autotp_size": 2}}
    assert "leaves out tensor_parallel" in plan("--gpus 8", deepspeed=config).out


def test_a_dense_model_ignores_a_count_of_experts(plan):
    assert plan("--gpus 8 --json", LLAMA_7B | {"num_local_experts": 8}).json["parameters"] == PARAMETERS


def test_unfused_attention_is_counted_or_sized(plan):
    def activations(**others):
        return plan("--gpus 8 --strategy fsdp2 --json", {"model_type": "falcon", **others}).json["peak_parts_bytes"]

    scores_bytes = 32 * 71 * 2048 * 2048 * 4  # layers, heads and pairs of tokens, in fp32
    assert activations()["activations"] - activations(multi_query=False)["activations"] > scores_bytes
    assert "up to 6.8 GiB more" in plan("--gpus 8 --strategy fsdp2", {"model_type": "gemma2"}).out


@pytest.mark.parametrize("level", ["", "checkpoint-8", "checkpoint-8/global_step8", "checkpoint-8/config.json"])
def test_any_level_of_a_checkpoint_gives_its_model(cli, level):
    answer = cli("plan", RUN / level, "--gpus=3", "--seq-len=8", "--json").json
    assert answer["parameters"] == cli("inspect", RUN, "--json").json["parameters"]


def test_a_python_literal_in_a_deepspeed_config_is_refused(plan):
    Path("edited.json").write_text('{"bf16": {\n"enabled": True,\n},\n"zero_optimization": {"stage": 3}}')
    assert plan("--gpus 8 --config edited.json").code == 2


def test_a_cached_model_is_found_by_name(cli, tmp_path, monkeypatch):
    for name, text in (("refs/main", "abc"), ("snapshots/abc/config.json", json.dumps(LLAMA_7B))):
        path = tmp_path / "models--lab--seven" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert cli("plan", "lab/seven", "--gpus=8", "--seq-len=8", "--json").json["parameters"] == PARAMETERS
    assert "hf download lab/eight" in cli("plan", "lab/eight", "--gpus=8", "--seq-len=8").err


@pytest.mark.parametrize(
    ("options", "config", "cause"),
    [
        ("--gpus 1", b"", "empty"),
        ("--gpus 1", b"\xff\x01" * 50, "not UTF-8"),
        ("--gpus 1", b" " * (9 << 20), "too large"),
        ("--gpus 1", {"zero_optimization": {}}, "no known architecture"),
        ("--gpus 1", LLAMA_7B | {"hidden_size": "4096"}, "hidden_size"),
        ("--gpus 1", LLAMA_7B | {"num_hidden_layers": 10**6}, "no model"),
        ("--gpus 1", {"model_type": "mixtral", "num_local_experts": None}, "no model"),
        ("--gpus 1", LLAMA_7B | {"quantization_config": {"bits": 4}}, "quantised"),
        ("--gpus 1", LLAMA_7B | {"model_type": "new"}, "cannot be counted"),
        ("--gpus 1", LLAMA_7B | {"architectures": ["MyOwnRewardModel"]}, "cannot be counted"),
        ("--gpus 2 --strategy single", LLAMA_7B, "one GPU"),
        ("--gpus 2 --strategy zero2 --offload all", LLAMA_7B, "zero3"),
        ("--gpus 2 --gpu-memory lots", LLAMA_7B, "size of a GPU"),
        ("--gpus 8 --strategy zero3 --write out.yaml", LLAMA_7B, ".json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused(plan, options, config, cause):
    answer = plan(options, config)
    assert answer.code == 2
    assert cause in answer.err


@given(
    st.sampled_from(list(LAYER_TRAITS)),
    st.sampled_from(["ddp", "zero1", "zero2", "zero3", "fsdp2"]),
    st.integers(1, 100),
    st.integers(1, 8),
    st.integers(1, 9000),
    st.booleans(),
    st.sampled_from([0, 8]),
)
def test_a_larger_batch_never_needs_less(kind, strategy, gpus, batch, length, checkpointing, rank):
    """The search for the largest micro batch depends on this."""
    model = build_model({"model_type": kind}, "")
    small, large = (
        estimate(model, Setup(strategy, gpus, size, length, checkpointing, rank)) for size in (batch, batch + 1)
    )
    assert min(small.peak.parts.values()) >= 0
    assert small.needed_bytes <= large.needed_bytes


@pytest.mark.parametrize(
    ("precision", "is_fp32"),
    [
        ({"bf16": {"enabled": "yes"}}, False),
        ({"bf16": {"enabled": "auto"}}, False),
        ({"bf16": {"enabled": False}, "bfloat16": {"enabled": True}}, True),
    ],
)
def test_a_config_is_read_as_deepspeed_reads_it(plan, precision, is_fp32):
    answer = plan("--gpus 8 --json", deepspeed=precision | {"zero_optimization": {"stage": 3.0}}).json
    assert answer["strategy"] == "zero3"
    assert any("fp32" in finding["message"] for finding in answer["findings"]) == is_fp32


@pytest.mark.parametrize(
    ("text", "code"), [('{"zero_optimization": {"stage": 3,},  # was 2\n}', 0), ("{", 2), ("[]", 2)]
)
def test_a_deepspeed_config_is_parsed_as_hjson(plan, text, code):
    Path("edited.json").write_text(text)
    assert plan("--gpus 8 --checkpointing --config edited.json").code == code
