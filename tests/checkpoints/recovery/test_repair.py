"""`repair` recovers every value that is intact, says where it came from, and never invents one."""

import json
import shlex
import shutil
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import shardmend
from shardmend.checkpoints.recovery.checksums import find_flipped_bit

from support import faults
from support.oracle import (
    DATA,
    assert_same,
    assert_true_to_labels,
    contents,
    errors_of,
    fingerprint,
    labels_of,
    load_strictly,
    truth_of,
    written,
)

FAULTS = [
    faults.delete,
    faults.empty,
    faults.truncate,
    faults.lfs_pointer,
    faults.zero_range,
    faults.nan,
    faults.older_step,
]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def older_weights(checkpoint, tmp_path):
    shardmend.merge(checkpoint.parent / "checkpoint-1", tmp_path / "older", as_="state-dict")
    return written(tmp_path / "older")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("case", "labels"), [("zero2", {"verified", "reduced"}), ("zero2-fp32-tied", {"verified"})])
def test_a_damaged_zero2_rank_is_recovered_from_the_16_bit_weights(case, labels, fault, copy_of, live, out):
    checkpoint, truth = copy_of(case), truth_of(live / case)
    fault(faults.shards_of(checkpoint, case)[1], truth)
    result = shardmend.repair(checkpoint, out, as_="state-dict")
    assert set(assert_true_to_labels(out, truth).values()) == labels
    assert result.labels == shardmend.check(checkpoint).labels


@pytest.mark.parametrize("case", ["zero2", "zero3", "hf"])
def test_swapped_files_are_restored(case, copy_of, live, out, tmp_path):
    checkpoint = copy_of(case)
    faults.swap(*faults.shards_of(checkpoint, case)[:2])
    shardmend.repair(checkpoint, out)
    assert_same(written(out), truth_of(live / case))
    shardmend.repair(checkpoint, tmp_path / "restored", as_="original")
    assert contents(tmp_path / "restored") == contents(live / case / "run/checkpoint-2")


def test_swapped_dcp_files_are_recognised_by_their_sizes(tmp_path, out):
    case = DATA / "dcp-fsdp2-tp-2x2"
    checkpoint = shutil.copytree(case / "ckpt", tmp_path / "ckpt")
    faults.swap(checkpoint / "__0_0.distcp", checkpoint / "__3_0.distcp")
    shardmend.repair(checkpoint, out)
    assert_same(written(out), truth_of(case))


@pytest.mark.parametrize("case", ["zero3", "zero3-odd"])
@pytest.mark.parametrize(
    "damage_end", [lambda data: data[: data.index(b"PK\x01\x02")], lambda data: data[:-300] + bytes(300)]
)
def test_zip_files_without_a_central_directory_are_recovered(damage_end, case, copy_of, live, out):
    checkpoint = copy_of(case)
    for file in checkpoint.glob("global_step2/*.pt"):
        file.write_bytes(damage_end(file.read_bytes()))
    assert shardmend.check(checkpoint).status == "recoverable"
    assert set(shardmend.repair(checkpoint, out, as_="state-dict").labels) == {"verified"}
    assert_same(written(out), truth_of(live / case))


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_a_truncated_file_gives_all_its_complete_tensors(form, tmp_path, out):
    state = {f"{index}.weight": torch.randn(30, 10) for index in range(6)}
    file = tmp_path / "weights"
    if form == "safetensors":
        save_file(state, file)
    else:
        torch.save(state, file, _use_new_zipfile_serialization=form == "zip")
    data = file.read_bytes()
    for size in range(len(data) // 3, len(data), 211):
        file.write_bytes(data[:size])
        whole = {name: tensor for name, tensor in state.items() if tensor.numpy().tobytes() in data[:size]}
        result = shardmend.repair(file, out, allow_partial=True, overwrite=True)
        assert_same(written(out), whole)
        assert set(result.lost) == state.keys() - whole.keys()


def test_one_broken_zip_header_costs_one_tensor(tmp_path):
    torch.save({"a.weight": torch.ones(9, 9), "b.weight": torch.ones(9, 9)}, tmp_path / "in.pt")
    faults.patch(tmp_path / "in.pt", (tmp_path / "in.pt").read_bytes().index(b"in/data/1") - 30, bytes(8))
    assert shardmend.check(tmp_path / "in.pt").lost == ("b.weight",)


@given(st.binary(min_size=1, max_size=3000), st.data())
def test_any_flipped_bit_is_located(data, draw):
    offset, mask = draw.draw(st.integers(0, len(data) - 1)), 1 << draw.draw(st.integers(0, 7))
    changed = data[:offset] + bytes([data[offset] ^ mask]) + data[offset + 1 :]
    assert find_flipped_bit(zlib.crc32(data) ^ zlib.crc32(changed), len(data)) == (offset, mask)


@pytest.mark.parametrize("case", ["zero3", "dcp"])
def test_a_flipped_bit_is_corrected_and_the_chance_of_error_is_stated(case, copy_of, live, out, tmp_path):
    checkpoint, truth = copy_of(case), truth_of(live / case)
    faults.flip_bit(faults.shards_of(checkpoint, case)[1], truth)
    result = shardmend.repair(checkpoint, out)
    assert_same(written(out), truth)
    assert "unchecked" in result.labels
    assert "1 time in" in result.findings[0].message
    shardmend.repair(checkpoint, tmp_path / "restored", as_="original")
    assert contents(tmp_path / "restored") == contents(live / case / "run/checkpoint-2")


def test_in_a_large_record_a_flipped_bit_is_not_guessed(tmp_path):
    state = {"a.weight": torch.randn(200, 200)}
    torch.save(state, tmp_path / "in.pt")
    faults.flip_bit(tmp_path / "in.pt", state)
    assert shardmend.check(tmp_path / "in.pt").status == "lost"


@pytest.mark.parametrize(
    ("case", "name"),
    [("hf", "model.safetensors.index.json"), ("dcp", "pytorch_model_fsdp_0/.metadata"), ("dcp-top-level", ".metadata")],
)
def test_a_lost_index_is_replaced(case, name, copy_of, live, out, tmp_path):
    checkpoint = copy_of(case)
    (checkpoint / name).unlink()
    shardmend.repair(checkpoint, out)
    assert_same(written(out), truth_of(live / case))
    shardmend.repair(checkpoint, tmp_path / "restored", as_="original")
    state = {key: torch.zeros_like(tensor) for key, tensor in truth_of(live / case).items()}
    if case == "hf":
        state = load_strictly(transformers.AutoModelForCausalLM, tmp_path / "restored").state_dict()
    else:
        dcp.load(
            {"model": state} if case == "dcp" else state,
            checkpoint_id=(tmp_path / "restored" / name).parent,
            no_dist=True,
        )
    assert_same(state, truth_of(live / case))


def test_mismatched_metadata_of_another_step_is_not_used(copy_of, live):
    checkpoint = copy_of("dcp")
    (checkpoint / "pytorch_model_fsdp_0/.metadata").unlink()
    shutil.copy(
        live / "dcp-columns/run/checkpoint-1/pytorch_model_fsdp_0/.metadata",
        checkpoint.parent / "checkpoint-1/pytorch_model_fsdp_0",
    )
    assert shardmend.check(checkpoint).status == "lost"


@pytest.mark.parametrize(("case", "lost"), [("zero2-fp32-tied", 0), ("zero1", 5)])
def test_lost_model_states_take_their_shapes_from_another_step(case, lost, copy_of, live, out):
    checkpoint = copy_of(case)
    (checkpoint / "global_step2/mp_rank_00_model_states.pt").unlink()
    result = shardmend.repair(checkpoint, out, as_="state-dict", allow_partial=True)
    assert len(result.lost) == lost
    assert assert_true_to_labels(out, truth_of(live / case)).keys() == truth_of(live / case).keys()


def test_another_ranks_buffers_are_not_called_verified(tmp_path, out):
    checkpoint = shutil.copytree(DATA / "ds-v0.14.4-z3-bf16-w3/ckpt", tmp_path / "ckpt")
    (checkpoint / "global_step3/zero_pp_rank_0_mp_rank_00_model_states.pt").unlink()
    result = shardmend.repair(checkpoint, out)
    assert {name for name, label in labels_of(out).items() if label != "verified"} == {
        "running_mean",
        "tokens_seen",
        "mask",
    }
    assert any("another rank" in finding.message for finding in result.findings)


def test_a_damaged_tied_weight_is_recovered_from_the_other_name(copy_of, live, out):
    checkpoint, truth = copy_of("dcp-tied"), truth_of(live / "dcp-tied")
    faults.zero_range(faults.shards_of(checkpoint, "dcp")[1], {"": truth["lm_head.weight"]})
    assert shardmend.check(checkpoint).status == "recoverable"
    shardmend.repair(checkpoint, out, as_="state-dict")
    assert_same(written(out), truth)


@pytest.mark.parametrize("level", ["", "model.safetensors"])
@pytest.mark.parametrize(
    "case", ["ds-trainer-z3-placeholders-w2", "fsdp-neox-flat-root-bin-sibling", "fsdp-neox-flat-root-indexed-renamed"]
)
def test_an_unloadable_model_is_repaired_from_a_sibling_file(case, level, out):
    source = next((DATA / case / "ckpt/checkpoint-3").glob(f"{level}*")) if level else DATA / case / "ckpt"
    assert shardmend.check(source).status == "recoverable"
    shardmend.repair(source, out)
    state = load_strictly(transformers.AutoModelForCausalLM, out).state_dict()
    assert_same(state, {name.replace("embed_out", "lm_head"): t for name, t in truth_of(DATA / case).items()})


@pytest.mark.parametrize("same_step", [True, False])
def test_a_final_save_is_repaired_only_from_a_checkpoint_of_the_same_step(same_step, tmp_path, out):
    case = DATA / "fsdp-neox-flat-root-bin-sibling"
    run = shutil.copytree(case / "ckpt", tmp_path / "run")
    shutil.copy(run / "checkpoint-3/config.json", run)
    saved = load_file(run / "checkpoint-3/model.safetensors")
    save_file(
        {name: tensor if same_step else tensor * 1.01 for name, tensor in saved.items()}, run / "model.safetensors"
    )
    assert shardmend.check(run).status == ("recoverable" if same_step else "lost")
    if same_step:
        shardmend.repair(run, out)
        assert_same(written(out), truth_of(case))


@pytest.mark.parametrize("case", ["fsdp-neox-flat-root-no-sibling", "fsdp-llama-flat-root-partial-embedding"])
def test_allow_partial_writes_the_intact_weights_and_names_the_lost_ones(case, cli, out):
    assert cli("repair", DATA / case / "ckpt", out).code == 3
    assert not out.exists()
    answer = cli("repair", DATA / case / "ckpt", out, "--allow-partial", "--json")
    labels = assert_true_to_labels(out, truth_of(DATA / case))
    assert answer.code == 3
    assert labels.keys() == truth_of(DATA / case).keys()
    assert {name for name, label in labels.items() if label == "lost"} == set(answer.json["lost"]) != set()
    (out / "config.json").unlink()
    assert set(shardmend.check(out).lost) == set(answer.json["lost"])


@pytest.mark.parametrize(
    ("folder", "best", "status"), [(".", None, "recoverable"), (".", "checkpoint-1", "lost"), ("best", None, "lost")]
)
def test_placeholders_are_not_filled_if_their_step_is_uncertain(folder, best, status, tmp_path):
    checkpoint = shutil.copytree(DATA / "ds-trainer-z3-placeholders-w2/ckpt", tmp_path / "run") / "checkpoint-3"
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    (checkpoint / "trainer_state.json").write_text(json.dumps(state | {"best_model_checkpoint": best}))
    (tmp_path / "run" / folder).mkdir(exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(checkpoint / name, tmp_path / "run" / folder)
    assert shardmend.check(tmp_path / "run" / folder).status == status


@pytest.mark.parametrize(
    ("case", "has_empty_config", "has_commands"),
    [("zero2", True, True), ("zero2", False, True), ("zero3", False, False)],
    ids=["empty config", "swapped and truncated", "the previous checkpoint lacks it too"],
)
def test_no_command_is_suggested_that_cannot_work(case, has_empty_config, has_commands, copy_of, cli, here):
    checkpoint = copy_of(case)
    shards = faults.shards_of(checkpoint, case)
    faults.swap(*shards[:2])
    if has_empty_config:
        faults.empty(checkpoint / "config.json")
    else:
        faults.truncate(shards[1])
    for file in checkpoint.parent.glob("checkpoint-1/*/*rank_0*optim*"):
        file.unlink()
    commands = cli("check", "run", "--json").json["commands"]
    assert bool(commands) == has_commands
    for command in commands:
        assert cli(*shlex.split(command)[1:]).code == 0, command


def test_the_base_gives_the_shapes_of_an_unknown_family_and_fills_the_rest(tmp_path, out):
    config = transformers.AutoConfig.for_model(
        "olmo",
        vocab_size=9,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
    )
    base = transformers.AutoModelForCausalLM.from_config(config)
    base.save_pretrained(tmp_path / "base")
    tuned = {name: tensor + 1 for name, tensor in base.state_dict().items()}
    config.save_pretrained(tmp_path / "in")
    chunks = {
        "model.embed_tokens.weight": tuned["model.embed_tokens.weight"].flatten(),
        "lm_head.weight": tuned["lm_head.weight"].flatten()[:20],
    }
    save_file(tuned | chunks, tmp_path / "in/model.safetensors")
    assert shardmend.check(tmp_path / "in", base=tmp_path / "base").lost == ("lm_head.weight",)
    assert shardmend.repair(tmp_path / "in", out, base=tmp_path / "base").labels["filled"] == 1
    head = torch.cat([chunks["lm_head.weight"], base.lm_head.weight.flatten()[20:]]).view(9, 8)
    assert_same(load_strictly(type(base), out).state_dict(), tuned | {"lm_head.weight": head})


@pytest.mark.parametrize("case", ["zero3", "dcp", "dcp-columns", "hf"])
def test_fill_from_takes_only_what_is_lost_and_says_how_much(case, copy_of, live, out, tmp_path):
    checkpoint, truth = copy_of(case), truth_of(live / case)
    older = older_weights(checkpoint, tmp_path)
    faults.delete(faults.shards_of(checkpoint, case)[1])
    with pytest.raises(shardmend.DamagedCheckpointError):
        shardmend.repair(checkpoint, out)
    result = shardmend.repair(checkpoint, out, fill_from=checkpoint.parent / "checkpoint-1")
    assert assert_true_to_labels(out, truth, older).keys() == truth.keys()
    changed = sum(int((tensor != truth[name]).sum()) for name, tensor in written(out).items())
    stated = sum(
        sum(entry.get("borrowed", {}).values())
        for entry in json.loads((out / "shardmend.json").read_text())["tensors"].values()
    )
    assert 0.9 * stated <= changed <= stated <= 0.45 * sum(tensor.numel() for tensor in truth.values())
    assert any(finding.message.startswith(f"{stated:,} values") for finding in result.findings)


def test_the_fill_from_checkpoint_is_checked_too(copy_of, live, out, tmp_path):
    checkpoint = copy_of("zero3")
    older, fallback = older_weights(checkpoint, tmp_path), checkpoint.parent / "checkpoint-1"
    faults.delete(faults.shards_of(checkpoint, "zero3")[1])
    faults.zero_range(next(fallback.glob("*/*rank_1*optim*")), older)
    with pytest.raises(shardmend.DamagedCheckpointError):
        shardmend.repair(checkpoint, out, fill_from=fallback)
    with pytest.raises(shardmend.ShardmendError, match="another model"):
        shardmend.repair(checkpoint, out, fill_from=live / "zero1/run")
    with pytest.raises(shardmend.ShardmendError, match="never changes its input"):
        shardmend.repair(checkpoint, fallback, fill_from=fallback, overwrite=True)


def test_a_dry_run_gives_the_same_result_and_writes_nothing(copy_of, live, cli, tmp_path, out):
    checkpoint = copy_of("zero2")
    faults.nan(faults.shards_of(checkpoint, "zero2")[0], truth_of(live / "zero2"))
    before = fingerprint(tmp_path)
    dry = cli("repair", checkpoint, out, "--dry-run", "--json")
    assert dry.code == 0
    assert fingerprint(tmp_path) == before
    assert dry.json | {"dry_run": False} == cli("repair", checkpoint, out, "--json").json


@pytest.mark.parametrize("text", ["global_step9", "\0" * 12, ""])
def test_as_original_omits_leftover_files_and_corrects_latest(text, copy_of, live, out):
    checkpoint = copy_of("zero3")
    last = faults.shards_of(checkpoint, "zero3")[-1]
    shutil.copy(last, last.with_name(last.name.replace("rank_2", "rank_3")))
    (checkpoint / "latest").write_text(text)
    assert errors_of(shardmend.check(checkpoint)) == {"ckpt-bad-latest"}
    shardmend.repair(checkpoint, out, as_="original")
    assert contents(out) == contents(live / "zero3/run/checkpoint-2")


def test_an_old_single_file_beside_newer_shards_is_reported_and_omitted(copy_of, live, out, tmp_path):
    checkpoint = copy_of("hf")
    save_file(older_weights(checkpoint, tmp_path), checkpoint / "model.safetensors")
    report = shardmend.check(checkpoint)
    assert report.status == "recoverable"
    assert report.findings[0].file == str(checkpoint / "model.safetensors")
    shardmend.repair(checkpoint, out, as_="original")
    assert contents(out) == contents(live / "hf/run/checkpoint-2")


def test_original_is_refused_where_a_file_cannot_be_restored(copy_of, cli, out):
    checkpoint = copy_of("zero2")
    faults.delete(faults.shards_of(checkpoint, "zero2")[1])
    answer = cli("repair", checkpoint, out, "--as", "original")
    assert answer.code == 2
    assert "rank_1" in answer.err
    assert "shardmend repair" in answer.err
    assert not out.exists()


def test_the_16_bit_weights_are_used_if_all_optimizer_files_are_older(copy_of, live, out):
    checkpoint = copy_of("zero2")
    for file in faults.shards_of(checkpoint, "zero2"):
        faults.older_step(file)
    shardmend.repair(checkpoint, out)
    assert set(assert_true_to_labels(out, truth_of(live / "zero2")).values()) == {"reduced"}


@pytest.mark.parametrize("fault", [faults.zero_range, faults.flip_bit])
def test_local_damage_is_attributed_to_the_copy_without_checksums(fault, copy_of, live, out):
    checkpoint, truth = copy_of("dcp"), truth_of(live / "dcp")
    save_file(truth, checkpoint / "model.safetensors")
    fault(checkpoint / "model.safetensors", truth)
    assert [finding.file for finding in shardmend.check(checkpoint).findings if finding.severity == "error"] == [
        str(checkpoint / "model.safetensors")
    ]
    assert set(shardmend.repair(checkpoint, out).labels) == {"verified"}


def test_a_clamped_scalar_is_only_a_warning(copy_of):
    checkpoint = copy_of("zero1")
    faults.resave(
        checkpoint / "global_step2/mp_rank_00_model_states.pt", lambda state: state["module"]["scale"].fill_(0.5)
    )
    report = shardmend.check(checkpoint)
    assert report.status == "healthy"
    assert [finding.id for finding in report.findings] == ["ckpt-copies-disagree"]


@pytest.mark.parametrize(
    ("case", "fault"),
    [("zero2", faults.delete), ("zero3", faults.delete), ("dcp", faults.flip_bit), ("hf", faults.truncate)],
)
def test_every_suggested_command_works(case, fault, copy_of, live, cli, here):
    checkpoint = copy_of(case)
    damaged_file = faults.shards_of(checkpoint, case)[1]
    fault(damaged_file, truth_of(live / case))
    answer = cli("check", "run", "--json").json
    first = answer["findings"][0]
    assert first["file"] == str(damaged_file.relative_to(here))
    assert first["rank"] == (None if case == "hf" else 1)
    assert first["tensors"]
    assert first["fix"].endswith(answer["commands"][0])
    for command in answer["commands"]:
        result = cli(*shlex.split(command)[1:])
        assert result.code == (3 if "--allow-partial" in command else 0), command
        assert result.out, command
