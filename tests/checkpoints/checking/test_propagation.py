"""Labels and warnings reach `latest`, `diff` and every output, and private paths do not."""

import json
import shlex
import shutil

import peft
import pytest
import torch

import shardmend

from live.common import llama
from support import faults
from support.oracle import DATA, labels_of, truth_of
from support.saved_models import accepted_in, follow_advice, manifest_of, save_llama


@pytest.mark.parametrize(("case", "label"), [("zero2", "reduced"), ("zero3", "filled")])
def test_labels_survive_a_merge_and_a_cast(case, label, copy_of, here):
    checkpoint = copy_of(case)
    faults.shards_of(checkpoint, case)[1].unlink()
    shardmend.repair(checkpoint, "repaired", fill_from=checkpoint.with_name("checkpoint-1"))
    labels = labels_of(here / "repaired")
    assert label in labels.values()
    shardmend.merge("repaired", "merged", max_shard_size=5000)
    shardmend.merge("merged", "cast", dtype="bf16")
    assert labels_of(here / "cast") == labels
    assert shardmend.check("cast").labels[label] == list(labels.values()).count(label)


@pytest.mark.parametrize("layout", ["zero3", "dcp", "torch"])
def test_labels_and_reset_moments_survive_a_reshard(layout, copy_of, here):
    checkpoint = copy_of("zero2")
    faults.shards_of(checkpoint, "zero2")[1].unlink()
    shardmend.repair(checkpoint, "restored", as_="original", reset_moments=True)
    labels = labels_of(here / "restored")
    assert "reduced" in labels.values()
    shardmend.reshard("restored", "resharded", to=layout, ranks=2)
    assert "repair-moments-reset" in {finding.id for finding in shardmend.check("resharded").findings}
    shardmend.merge("resharded", "merged")
    assert labels_of(here / "merged") == labels


def test_labels_end_when_a_job_saves_another_step_into_the_folder(copy_of, here):
    checkpoint = copy_of("zero2")
    older = checkpoint.with_name("checkpoint-1")
    faults.shards_of(checkpoint, "zero2")[1].unlink()
    shardmend.repair(checkpoint, "restored", as_="original", reset_moments=True)
    shutil.copytree(older, "restored", dirs_exist_ok=True)
    assert shardmend.check("restored").labels.keys() == {"verified"}


def test_a_stored_manifest_with_findings_is_read():
    report = shardmend.check(DATA / "manifest-1-findings")
    assert report.status == "healthy"
    assert accepted_in(report) == {"ckpt-huge-values"}


def test_latest_shows_the_warnings_of_the_checkpoint_that_it_prints(copy_of, cli):
    checkpoint = copy_of("zero3")
    last = faults.shards_of(checkpoint, "zero3")[-1]
    shutil.copy(last, last.with_name(last.name.replace("rank_2_", "rank_3_")))
    result = cli("latest", checkpoint.parent)
    assert result.out == f"{checkpoint}\n"
    assert "ckpt-leftover-files" in result.err
    assert [finding["id"] for finding in cli("latest", checkpoint.parent, "--json").json["findings"]] == [
        "ckpt-leftover-files"
    ]


DAMAGE_OUTSIDE_THE_WEIGHTS = {
    "a truncated optimizer": lambda checkpoint: faults.truncate(checkpoint / "optimizer_0/__1_0.distcp"),
    "a missing optimizer file": lambda checkpoint: faults.delete(checkpoint / "optimizer_0/__1_0.distcp"),
    "a truncated tokenizer": lambda checkpoint: (checkpoint / "tokenizer.json").write_text('{"model": {'),
}


@pytest.mark.parametrize("fault", DAMAGE_OUTSIDE_THE_WEIGHTS)
def test_diff_reports_a_damaged_side_whose_weights_are_equal(fault, copy_of, live, cli):
    checkpoint, intact = copy_of("dcp"), live / "dcp/run/checkpoint-2"
    DAMAGE_OUTSIDE_THE_WEIGHTS[fault](checkpoint)
    for sides in ((intact, checkpoint), (checkpoint, intact)):
        result = cli("diff", *sides)
        assert result.code == 1
        assert result.out.startswith(f"damaged: {checkpoint}\nequal: ")


def test_diff_reports_nan_that_both_sides_hold(tmp_path):
    folder = save_llama(tmp_path / "a", lambda model: model.lm_head.weight[0].fill_(torch.nan))
    copy = shutil.copytree(folder, tmp_path / "b")
    assert shardmend.diff(folder, copy).damaged == (str(folder), str(copy))


FAULTS = [faults.delete, faults.truncate, faults.nan, faults.older_step]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("case", ["zero1", "zero2-nofrozen", "zero3-odd", "zero3-lora-nofrozen", "dcp-tied", "hf"])
def test_every_suggested_command_works(case, fault, copy_of, live, cli, here):
    checkpoint = copy_of(case)
    fault(faults.shards_of(checkpoint, case.replace("zero1", "zero2"))[1], truth_of(live / case))
    assert follow_advice(cli, "check", checkpoint)


@pytest.mark.parametrize("verb", ["merge", "repair"])
@pytest.mark.parametrize("case", ["zero2", "zero3"])
def test_every_command_suggested_after_a_refusal_works(case, verb, copy_of, cli, here):
    checkpoint = copy_of(case)
    shardmend.merge(checkpoint, "earlier")
    faults.delete(faults.shards_of(checkpoint, case)[1])
    if (case, verb) == ("zero2", "repair"):
        faults.delete(checkpoint / "global_step2/mp_rank_00_model_states.pt")
    for destination in (["new"], ["earlier", "--overwrite"]):
        for command in cli(verb, checkpoint, *destination, "--json").json["commands"]:
            assert cli(*shlex.split(command)[1:]).code == (3 if "--allow-partial" in command else 0), command
            shutil.rmtree("new", ignore_errors=True)


def test_reshard_does_not_suggest_restoring_a_checkpoint_whose_config_is_broken(copy_of, cli, here):
    checkpoint = copy_of("zero2")
    faults.delete(faults.shards_of(checkpoint, "zero2")[1])
    faults.truncate(checkpoint / "config.json")
    assert follow_advice(cli, "reshard", checkpoint, "out", "--ranks", 2)


def test_latest_does_not_suggest_checking_an_empty_folder(copy_of, cli):
    run = copy_of("zero3").parent
    for shard in run.rglob("*rank_1_*_optim_states.pt"):
        faults.delete(shard)
    (run / "checkpoint-3").mkdir()
    assert cli("latest", run, "--json").json["fix"].endswith(f"shardmend check {run / 'checkpoint-2'}")


def test_a_damaged_manifest_does_not_hide_a_repair(copy_of, here):
    shardmend.merge(copy_of("hf"), "model")
    faults.truncate(here / "model/shardmend.json")
    for result in (shardmend.check("model"), shardmend.merge("model", "again")):
        assert [finding.file for finding in result.findings if finding.severity == "warning"] == [
            "model/shardmend.json"
        ]


def files_that_hold(folder, text):
    return [file.name for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def test_no_output_holds_a_private_path(live, tmp_path):
    run = shutil.copytree(live / "zero3/run", tmp_path / "alice/acme-run")
    config = json.loads((run / "checkpoint-2/config.json").read_text())
    (run / "checkpoint-2/config.json").write_text(json.dumps(config | {"_name_or_path": "/home/alice/base"}))
    shardmend.merge(run, tmp_path / "alice/acme-model")
    shardmend.merge(tmp_path / "alice/acme-model", tmp_path / "out/merged")
    shardmend.reshard(run / "checkpoint-1", tmp_path / "out/resharded", ranks=2)
    faults.shards_of(run / "checkpoint-2", "zero3")[1].unlink()
    shardmend.repair(run, tmp_path / "out/repaired", fill_from=run / "checkpoint-1")
    for private in ("alice", "acme", str(tmp_path)):
        assert files_that_hold(tmp_path / "out", private) == []
    assert manifest_of(tmp_path / "out/repaired")["source"]["path"] == "checkpoint-2"


def test_an_adapter_does_not_record_where_its_base_lies(tmp_path):
    base = save_llama(tmp_path / "alice/base")
    peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "in")
    shardmend.merge(tmp_path / "in", tmp_path / "out", base=base)
    assert files_that_hold(tmp_path / "out", "alice") == []
