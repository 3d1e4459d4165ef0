"""`check` names the damaged file, and `merge` refuses whatever `check` would."""

import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardmend

from support import faults
from support.oracle import DATA, assert_same, errors_of, fingerprint, truth_of, written


def assert_refused(cli, checkpoint, victim, rule, status):
    before = fingerprint(checkpoint.parent.parent)
    checked = cli("check", checkpoint, "--json")
    merged = cli("merge", checkpoint, checkpoint.parent.parent / "out", "--json")
    for answer in (checked, merged):
        assert (answer.code, answer.json["status"]) == ({"recoverable": 1, "lost": 3}[status], status)
        assert (rule, str(victim)) in {(found["id"], found["file"]) for found in answer.json["findings"]}
        assert bool(answer.json["lost"] or not answer.json["lost_complete"]) == (status == "lost")
    assert fingerprint(checkpoint.parent.parent) == before
    return checked.json


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize(("case", "fault"), faults.DETECTABLE_FAULTS)
def test_a_damaged_shard(case, fault, position, copy_of, live, cli):
    checkpoint = copy_of(case)
    victim = faults.shards_of(checkpoint, case)[position]
    fault(victim, truth_of(live / case))
    answer = assert_refused(
        cli, checkpoint, victim, faults.FINDING_BY_FAULT[fault], "recoverable" if case == "zero2" else "lost"
    )
    assert answer["resumable"] is False


@pytest.mark.parametrize("case", ["zero2", "zero3", "hf"])
def test_swapped_files(case, copy_of, cli):
    checkpoint = copy_of(case)
    first, second, _ = faults.shards_of(checkpoint, case)
    faults.swap(first, second)
    assert_refused(cli, checkpoint, second, "ckpt-swapped-files", "recoverable")


def test_a_stale_rank_without_a_step_count_is_found_by_its_16_bit_copy(copy_of, cli):
    checkpoint = copy_of("zero2-sgd")
    victim = faults.shards_of(checkpoint, "zero2")[1]
    faults.older_step(victim)
    assert_refused(cli, checkpoint, victim, "ckpt-copies-disagree", "recoverable")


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
    assert (report.status, report.findings[0].id, report.findings[0].file) == (
        status,
        "ckpt-mixed-steps",
        str(checkpoint / name),
    )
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
    assert [found.severity for found in shardmend.check(checkpoint).findings if found.severity != "note"] == severities


def test_a_changed_letter_in_dcp_metadata(tmp_path):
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
    blamed = {found.file for found in report.findings if found.severity == "error"}
    assert (report.status, blamed) == ("lost", set(map(str, stale)))


def test_an_absurd_header_length_is_damage_to_one_shard(copy_of, cli):
    checkpoint = copy_of("hf")
    victim = faults.shards_of(checkpoint, "hf")[1]
    faults.patch(victim, 6, b"\x01")
    assert_refused(cli, checkpoint, victim, "ckpt-malformed", "lost")


def test_stale_ranks_do_not_win_by_their_number(copy_of):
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
def test_a_missing_description(case, name, rule, status, copy_of, cli):
    checkpoint = copy_of(case)
    shutil.rmtree(checkpoint.parent / "checkpoint-1")
    (checkpoint / name).unlink()
    assert_refused(cli, checkpoint, checkpoint / name, rule, status)


@pytest.mark.parametrize(("case", "pattern"), [("dcp-safetensors", "shard-00003*"), ("dcp-per-rank-metadata", "__2*")])
def test_a_last_rank_that_left_no_trace(case, pattern, copy_of, cli):
    checkpoint = copy_of(case)
    for file in checkpoint.glob(pattern):
        file.unlink()
    assert_refused(cli, checkpoint, checkpoint, "ckpt-missing-shards", "lost")


@pytest.mark.parametrize("case", ["zero3", "dcp"])
def test_a_nan_in_the_moments_stops_a_resume_but_not_a_merge(case, copy_of, live, tmp_path):
    checkpoint = copy_of(case)
    if case == "dcp":
        victim = checkpoint / "optimizer_0/__1_0.distcp"
        faults.patch_with_checksum(
            victim,
            victim.read_bytes().rindex(b"PK\x07\x08", 0, victim.read_bytes().rindex(b"/version", 0, -600)) - 4,
            struct.pack("<f", torch.nan),
        )
    else:
        victim = faults.shards_of(checkpoint, case)[1]
        faults.resave(
            victim,
            lambda state: state["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["exp_avg"].fill_(torch.nan),
        )
    report = shardmend.check(checkpoint)
    assert (report.status, report.resumable, errors_of(report)) == ("recoverable", False, {"ckpt-non-finite"})
    shardmend.merge(checkpoint, tmp_path / "out")
    assert_same(written(tmp_path / "out"), truth_of(live / case))


def test_padding_is_never_judged(copy_of):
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
    assert (report.status, report.resumable) == ("healthy", True)
    assert [found.id for found in report.findings if found.severity == "warning"] == ["ckpt-leftover-files"]


def test_an_export_that_differs_from_its_checkpoint(copy_of, live, cli):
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
def test_a_save_that_looks_fine_and_will_not_load(case, rule, lost, cli, tmp_path):
    report = shardmend.check(DATA / case / "ckpt")
    assert (report.status, set(report.lost)) == ("lost" if lost else "recoverable", lost)
    assert rule in errors_of(report)
    assert cli("merge", DATA / case / "ckpt", tmp_path / "out").code == (3 if lost else 1)


def test_flat_pieces_are_noticed_without_a_config(tmp_path):
    file = shutil.copy(DATA / "fsdp-neox-flat-root-no-sibling/ckpt/checkpoint-3/model.safetensors", tmp_path)
    report = shardmend.check(file)
    assert (report.status, report.lost_complete, errors_of(report)) == ("lost", False, {"ckpt-fsdp-flat"})


def test_a_tensor_that_the_config_needs_and_no_file_holds(live, tmp_path):
    shardmend.merge(live / "zero2/run", tmp_path / "model")
    file = tmp_path / "model/model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if name != "model.norm.weight"}, file)
    assert shardmend.check(file).lost == ("model.norm.weight",)


def test_quick_reads_no_data_and_says_so(copy_of, live):
    checkpoint = copy_of("zero3")
    faults.zero_range(faults.shards_of(checkpoint, "zero3")[0], truth_of(live / "zero3"))
    report = shardmend.check(checkpoint, quick=True)
    assert (report.status, [finding.id for finding in report.findings]) == ("healthy", ["ckpt-unchecked"])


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
