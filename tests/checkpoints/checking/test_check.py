"""`check` names the damaged file, and `merge` refuses whatever `check` would."""

import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardmend

from support import faults
from support.oracle import DATA, assert_same, errors_of, fingerprint, truth_of, written


def assert_refused(cli, checkpoint, damaged_file, rule, status):
    before = fingerprint(checkpoint.parent.parent)
    checked = cli("check", checkpoint, "--json")
    merged = cli("merge", checkpoint, checkpoint.parent.parent / "out", "--json")
    for result in (checked, merged):
        assert result.code == {"recoverable": 1, "lost": 3}[status]
        assert result.json["status"] == status
        assert (rule, str(damaged_file)) in {(finding["id"], finding["file"]) for finding in result.json["findings"]}
        assert bool(result.json["lost"] or not result.json["lost_complete"]) == (status == "lost")
    assert fingerprint(checkpoint.parent.parent) == before
    return checked.json


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize(("case", "fault"), faults.DETECTABLE_FAULTS)
def test_a_damaged_shard_is_named_and_refused(case, fault, position, copy_of, live, cli):
    checkpoint = copy_of(case)
    damaged_file = faults.shards_of(checkpoint, case)[position]
    fault(damaged_file, truth_of(live / case))
    result = assert_refused(
        cli, checkpoint, damaged_file, faults.FINDING_BY_FAULT[fault], "recoverable" if case == "zero2" else "lost"
    )
    assert result["resumable"] is False


@pytest.mark.parametrize("case", ["zero2", "zero3", "hf"])
def test_swapped_files_are_named_and_refused(case, copy_of, cli):
    checkpoint = copy_of(case)
    first, second, _ = faults.shards_of(checkpoint, case)
    faults.swap(first, second)
    assert_refused(cli, checkpoint, second, "ckpt-swapped-files", "recoverable")


def test_a_stale_rank_without_a_step_count_is_found_by_its_16_bit_copy(copy_of, cli):
    checkpoint = copy_of("zero2-sgd")
    damaged_file = faults.shards_of(checkpoint, "zero2")[1]
    faults.older_step(damaged_file)
    assert_refused(cli, checkpoint, damaged_file, "ckpt-copies-disagree", "recoverable")


def test_an_accepted_nan_in_a_buffer_survives_a_cast(copy_of, tmp_path):
    checkpoint = copy_of("zero1")
    payload = torch.tensor([0x7FFF_FFFF, 0], dtype=torch.int32).view(torch.float32)
    faults.resave(
        checkpoint / "global_step2/mp_rank_00_model_states.pt", lambda state: state["module"].update(window=payload)
    )
    assert shardmend.check(checkpoint).lost == ("window",)
    shardmend.merge(checkpoint, tmp_path / "out", dtype="bf16", as_="state-dict", accept="ckpt-non-finite")
    assert written(tmp_path / "out")["window"].isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("case", "name", "status"),
    [("dcp", "optimizer_0/__1_0.distcp", "recoverable"), ("dcp-top-level", "__1_0.distcp", "lost")],
)
def test_a_dcp_file_is_dated_by_the_optimizers_counts_in_it(case, name, status, copy_of, cli, tmp_path):
    checkpoint = copy_of(case)
    faults.older_step(checkpoint / name)
    report = shardmend.check(checkpoint)
    assert report.status == status
    assert report.findings[0].id == "ckpt-mixed-steps"
    assert report.findings[0].file == str(checkpoint / name)
    assert cli("merge", checkpoint, tmp_path / "out").code == (3 if status == "lost" else 0)


@pytest.mark.parametrize(
    ("step", "has_scheduler", "severities"),
    [(2, True, []), (1, True, ["error"]), (5, True, ["error"]), (2, False, ["error"])],
)
def test_the_trainers_files_have_to_belong_together(step, has_scheduler, severities, copy_of):
    checkpoint = copy_of("dcp")
    (checkpoint / "trainer_state.json").write_text(f'{{"global_step": {step}}}')
    if has_scheduler:
        torch.save({"last_epoch": step}, checkpoint / "scheduler.pt")
    assert [
        finding.severity for finding in shardmend.check(checkpoint).findings if finding.severity != "note"
    ] == severities


def test_a_changed_letter_in_dcp_metadata_is_detected(tmp_path):
    metadata = shutil.copytree(DATA / "dcp-app-state/ckpt", tmp_path / "ckpt") / ".metadata"
    faults.patch(metadata, metadata.read_bytes().index(b"embed.weight"), b"a")
    assert errors_of(shardmend.check(metadata.parent)) == {"ckpt-malformed"}


@pytest.mark.parametrize("count", [1, 2])
def test_ranks_that_agree_with_a_stale_module_are_stale_too(count, copy_of):
    checkpoint = copy_of("zero2-sgd")
    stale = [*faults.shards_of(checkpoint, "zero2")[:count], checkpoint / "global_step2/mp_rank_00_model_states.pt"]
    for file in stale:
        faults.older_step(file)
    report = shardmend.check(checkpoint)
    blamed = {finding.file for finding in report.findings if finding.severity == "error"}
    assert report.status == "lost"
    assert blamed == set(map(str, stale))


def test_an_absurd_header_length_is_damage_to_one_shard(copy_of, cli):
    checkpoint = copy_of("hf")
    damaged_file = faults.shards_of(checkpoint, "hf")[1]
    faults.patch(damaged_file, 6, b"\x01")
    assert_refused(cli, checkpoint, damaged_file, "ckpt-malformed", "lost")


def test_stale_ranks_are_blamed_even_if_they_are_the_majority(copy_of):
    checkpoint = copy_of("zero3")
    stale = faults.shards_of(checkpoint, "zero3")[:2]
    for file in stale:
        faults.older_step(file)
    assert [finding.file for finding in shardmend.check(checkpoint).findings] == list(map(str, stale))


@pytest.mark.parametrize(
    ("case", "name", "rule", "status"),
    [
        ("zero3", "global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt", "ckpt-missing-shards", "recoverable"),
        ("zero3-odd", "global_step2/zero_pp_rank_1_mp_rank_00_model_states.pt", "ckpt-missing-shards", "lost"),
        ("dcp", "pytorch_model_fsdp_0/.metadata", "ckpt-missing-index", "lost"),
        ("dcp-per-rank-metadata", "__2.metadata", "ckpt-missing-index", "lost"),
        ("dcp-safetensors", "shard-00002-model-00001-of-00001.safetensors", "ckpt-missing-shards", "lost"),
        ("hf", "model.safetensors.index.json", "ckpt-missing-index", "recoverable"),
    ],
)
def test_a_missing_metadata_file_is_named_and_refused(case, name, rule, status, copy_of, cli):
    checkpoint = copy_of(case)
    shutil.rmtree(checkpoint.parent / "checkpoint-1")
    (checkpoint / name).unlink()
    assert_refused(cli, checkpoint, checkpoint / name, rule, status)


@pytest.mark.parametrize(("case", "pattern"), [("dcp-safetensors", "shard-00003*"), ("dcp-per-rank-metadata", "__2*")])
def test_a_missing_last_rank_is_found_although_no_file_lists_it(case, pattern, copy_of, cli):
    checkpoint = copy_of(case)
    for file in checkpoint.glob(pattern):
        file.unlink()
    assert_refused(cli, checkpoint, checkpoint, "ckpt-missing-shards", "lost")


@pytest.mark.parametrize("case", ["zero3", "dcp"])
def test_a_nan_in_the_moments_stops_a_resume_but_not_a_merge(case, copy_of, live, tmp_path):
    checkpoint = copy_of(case)
    if case == "dcp":
        damaged_file = checkpoint / "optimizer_0/__1_0.distcp"
        faults.patch_with_checksum(
            damaged_file,
            damaged_file.read_bytes().rindex(b"PK\x07\x08", 0, damaged_file.read_bytes().rindex(b"/version", 0, -600))
            - 4,
            struct.pack("<f", torch.nan),
        )
    else:
        damaged_file = faults.shards_of(checkpoint, case)[1]
        faults.resave(
            damaged_file,
            lambda state: state["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["exp_avg"].fill_(torch.nan),
        )
    report = shardmend.check(checkpoint)
    assert report.status == "recoverable"
    assert not report.resumable
    assert errors_of(report) == {"ckpt-non-finite"}
    shardmend.merge(checkpoint, tmp_path / "out")
    assert_same(written(tmp_path / "out"), truth_of(live / case))


def test_nan_in_padding_is_ignored(copy_of):
    checkpoint = copy_of("zero3-odd")
    # The last rank's share of the one-element parameter, which leads its group, is all padding.
    faults.resave(
        faults.shards_of(checkpoint, "zero3")[2],
        lambda state: state["optimizer_state_dict"]["fp32_flat_groups"][1].data[:1].fill_(torch.nan),
    )
    assert shardmend.check(checkpoint).findings == ()


@pytest.mark.parametrize(("case", "old", "new"), [("zero3", "rank_2_", "rank_3_"), ("dcp", "__2_", "__3_")])
def test_leftovers_are_only_a_warning(case, old, new, copy_of):
    checkpoint = copy_of(case)
    last = faults.shards_of(checkpoint, case)[-1]
    shutil.copy(last, last.with_name(last.name.replace(old, new)))
    report = shardmend.check(checkpoint)
    assert report.status == "healthy"
    assert report.resumable
    assert [finding.id for finding in report.findings if finding.severity == "warning"] == ["ckpt-leftover-files"]


def test_an_export_must_equal_its_checkpoint_after_rounding(copy_of, live, cli):
    checkpoint, truth = copy_of("zero3"), truth_of(live / "zero3")
    export = checkpoint / "model.safetensors"
    for rounded in (lambda t: t, lambda t: t.bfloat16(), lambda t: t.bfloat16().float()):
        save_file({name: rounded(tensor) for name, tensor in truth.items()}, export)
        assert shardmend.check(checkpoint).status == "healthy"
    save_file({name: tensor * 1.01 for name, tensor in truth.items()}, export)
    assert assert_refused(cli, checkpoint, export, "ckpt-copies-disagree", "recoverable")["resumable"] is True


@pytest.mark.parametrize(
    ("case", "rule", "lost"),
    [
        ("ds-trainer-z3-placeholders-w2", "ckpt-zero3-placeholders", set()),
        ("fsdp-neox-flat-root-bin-sibling", "ckpt-fsdp-flat", set()),
        ("fsdp-neox-flat-root-indexed-renamed", "ckpt-fsdp-flat", set()),
        ("fsdp-neox-flat-root-no-sibling", "ckpt-fsdp-flat", {"embed_out.weight", "gpt_neox.final_layer_norm.bias"}),
        ("fsdp-llama-flat-root-dropped-keys-torch21", "ckpt-fsdp-flat", {"lm_head.weight", "model.norm.weight"}),
    ],
)
def test_placeholders_and_flat_shards_are_reported(case, rule, lost, cli, tmp_path):
    report = shardmend.check(DATA / case / "ckpt")
    assert report.status == ("lost" if lost else "recoverable")
    assert set(report.lost) == lost
    assert rule in errors_of(report)
    assert cli("merge", DATA / case / "ckpt", tmp_path / "out").code == (3 if lost else 1)


def test_flat_shards_are_noticed_without_a_config(tmp_path):
    file = shutil.copy(DATA / "fsdp-neox-flat-root-no-sibling/ckpt/checkpoint-3/model.safetensors", tmp_path)
    report = shardmend.check(file)
    assert report.status == "lost"
    assert not report.lost_complete
    assert errors_of(report) == {"ckpt-fsdp-flat"}


def test_a_tensor_that_the_config_needs_and_no_file_holds_is_lost(live, tmp_path):
    shardmend.merge(live / "zero2/run", tmp_path / "model")
    file = tmp_path / "model/model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if name != "model.norm.weight"}, file)
    assert shardmend.check(file).lost == ("model.norm.weight",)


def test_quick_reads_no_data_and_says_so(copy_of, live):
    checkpoint = copy_of("zero3")
    faults.zero_range(faults.shards_of(checkpoint, "zero3")[0], truth_of(live / "zero3"))
    report = shardmend.check(checkpoint, quick=True)
    assert report.status == "healthy"
    assert [finding.id for finding in report.findings] == ["ckpt-unchecked"]


@pytest.mark.parametrize("fault", [faults.zero_range, faults.nan, faults.delete])
def test_reading_a_damaged_weight_raises_and_the_others_still_read(fault, copy_of, live):
    checkpoint, truth = copy_of("dcp"), truth_of(live / "dcp")
    fault(faults.shards_of(checkpoint, "dcp")[0], truth)
    weights, lost = shardmend.open(checkpoint).weights, shardmend.check(checkpoint).lost
    assert len(lost) == (len(truth) if fault is faults.delete else 1)
    for name, weight in weights.items():
        if name in lost:
            with pytest.raises(shardmend.DamagedCheckpointError):
                weight.read()
        else:
            assert (weight.read() == truth[name].numpy()).all()
