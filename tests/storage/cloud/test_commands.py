"""In a bucket, every command gives what it gives on a disk."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardmend
from cloud.services import ON_BOTH_SERVERS, files_in
from shardmend import training
from shardmend.storage.remote.parts import part_bytes_for

from support import faults
from support.oracle import truth_of


@pytest.mark.parametrize(("case", "fault"), faults.DETECTABLE_FAULTS)
@ON_BOTH_SERVERS
def test_the_damage_table(case, fault, copy_of, live, bucket, cli):
    checkpoint = copy_of(case)
    victim = faults.shards_of(checkpoint, case)[-1]
    fault(victim, truth_of(live / case))
    url, status = bucket.upload(checkpoint, "checkpoint-2"), "recoverable" if case == "zero2" else "lost"
    checked, merged = cli("check", url, "--json"), cli("merge", url, f"{bucket.url}/out", "--json")
    for answer in (checked, merged):
        assert (answer.code, answer.json["status"]) == ({"recoverable": 1, "lost": 3}[status], status)
        found = {(finding["id"], finding["file"]) for finding in answer.json["findings"]}
        assert (faults.FINDING_BY_FAULT[fault], f"{url}/{victim.relative_to(checkpoint)}") in found
    assert checked.json["lost"] == list(shardmend.check(checkpoint).lost)
    assert ([r for r in bucket.service.log if r.shows_an_object], bucket.open_uploads()) == ([], [])


@pytest.mark.parametrize(
    ("case", "words", "last"),
    [
        ("zero3", ["merge", "--dtype=bf16", "--optimizer"], "model.safetensors"),
        ("dcp", ["merge", "--max-shard-size=1kB"], "model.safetensors.index.json"),
        ("zero2", ["reshard", "--ranks=2"], "latest"),
        ("zero3", ["reshard", "--to=dcp"], ".metadata"),
        ("hf", ["repair", "--as=original"], "model.safetensors.index.json"),
    ],
)
@ON_BOTH_SERVERS
def test_the_output_is_the_local_one_and_what_loads_comes_last(case, words, last, live, bucket, cli, tmp_path):
    run = live / case / "run"
    url = bucket.upload(run, "run")
    assert cli(words[0], run, tmp_path / "out", *words[1:]).code == 0
    assert cli(words[0], url, f"{bucket.url}/out", *words[1:]).code == 0
    changes = [request for request in bucket.service.log if request.method not in ("GET", "HEAD")]
    changes = [request for request in changes if not request.is_for_a_lock]
    assert {request.path.split("/")[2] for request in changes} == {"out"}
    assert changes[-1].path.endswith(f"/{last}")
    assert bucket.files("out") == files_in(tmp_path / "out")


@ON_BOTH_SERVERS
def test_a_large_file_goes_up_in_equal_parts(large, bucket, tmp_path):
    url = bucket.upload(large, "in")
    shardmend.merge(large, tmp_path / "out")
    shardmend.merge(url, f"{bucket.url}/out")
    parts = {int(r.query["partNumber"]): r.headers for r in bucket.service.log if "partNumber" in r.query}
    assert [int(parts[number]["content-length"]) for number in range(1, len(parts))] == [8 << 20] * 4
    assert bucket.files("out")["model.safetensors"] == (tmp_path / "out/model.safetensors").read_bytes()


@pytest.mark.parametrize("size_bytes", [1, 10_000 << 23, (10_000 << 23) + 1, 5 << 40])
def test_parts_stay_within_the_limits_of_s3(size_bytes):
    part_bytes = part_bytes_for("s3://b/k", size_bytes, 10_000)
    assert 5 << 20 <= part_bytes <= 5 << 30
    assert size_bytes <= 10_000 * part_bytes


@ON_BOTH_SERVERS
def test_a_seal_in_a_bucket_gives_back_a_lost_file(copy_of, bucket, cli):
    checkpoint = copy_of("zero3")
    url = bucket.upload(checkpoint, "checkpoint-2")
    assert [cli("seal", path, "--parity=2").code for path in (checkpoint, url, url)] == [0, 0, 0]
    assert bucket.files("checkpoint-2") == files_in(checkpoint)
    for victim in faults.shards_of(checkpoint, "zero3")[:2]:
        bucket.service.client.delete_object(Bucket=bucket.name, Key=str(victim.relative_to(checkpoint.parent)))
    assert cli("repair", url, f"{bucket.url}/out", "--as=original").code == 0
    assert bucket.files("out") == files_in(checkpoint)


@ON_BOTH_SERVERS
def test_one_command_may_use_several_places(copy_of, live, bucket, cli, tmp_path):
    checkpoint = copy_of("zero3")
    url = bucket.upload(checkpoint, "whole")
    assert cli("diff", checkpoint, url, "--json").json["verdict"] == "equal"
    faults.delete(faults.shards_of(checkpoint, "zero3")[0])
    assert cli("repair", checkpoint, tmp_path / "out", "--fill-from", url).code == 0
    name, truth = next(iter(truth_of(live / "zero3").items()))
    assert (shardmend.open(url).weights[name].read() == truth.numpy()).all()


@ON_BOTH_SERVERS
def test_doctor_judges_the_checkpoints_of_a_bucket(copy_of, bucket, cli):
    checkpoint = copy_of("zero2")
    faults.delete(faults.shards_of(checkpoint, "zero2")[0])
    url = bucket.upload(checkpoint.parent, "run")
    answer = cli("doctor", url)
    assert (answer.code, "ckpt-missing-shards" in answer.out, f"{url}/checkpoint-2" in answer.out) == (1, True, True)


def test_plan_reads_a_config_in_a_bucket(live, bucket, cli):
    run, options = live / "hf/run", ["--gpus=1", "--seq-len=8", "--json"]
    assert (
        cli("plan", bucket.upload(run, "run"), *options).json["parameters"]
        == cli("plan", run, *options).json["parameters"]
    )


@ON_BOTH_SERVERS
def test_a_training_loop_resumes_from_a_bucket(bucket, tmp_path):
    saved, fresh = (torch.nn.Linear(3, 2) for _ in range(2))
    optimizer, new_optimizer = (torch.optim.AdamW(model.parameters()) for model in (saved, fresh))
    saved(torch.rand(3)).sum().backward()
    optimizer.step()
    training.save(tmp_path, saved, optimizer, step=7)
    assert training.resume(f"{bucket.url}/run", fresh, new_optimizer, allow_none=True).path is None
    resumed = training.resume(bucket.upload(tmp_path, "run"), fresh, new_optimizer)
    assert (resumed.path, resumed.restored[-1]) == (f"{bucket.url}/run/checkpoint-7", "random state")
    assert torch.equal(fresh.weight, saved.weight)
    assert torch.equal(new_optimizer.state[fresh.bias]["exp_avg"], optimizer.state[saved.bias]["exp_avg"])


def test_what_needs_a_file_system_never_takes_a_url_for_a_folder(live, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = ["plan", live / "hf/run", "--gpus=2", "--seq-len=8", "--strategy=zero2", "--write"]
    for words in (["lint"], ["logs"], ["env", "--from"], plan):
        answer = cli(*words, "s3://b/ds.json")
        assert (answer.code, "s3://... is not a local path" in answer.err) == (2, True), words
    model = torch.nn.Linear(1, 1)
    with pytest.raises(shardmend.ShardmendError, match="is not a local path"):
        training.save(Path("s3://b/run"), model, torch.optim.SGD(model.parameters()), step=1)
    assert list(tmp_path.iterdir()) == []


@ON_BOTH_SERVERS
def test_latest_and_the_next_command_keep_the_url(copy_of, bucket, cli):
    checkpoint = copy_of("zero2")
    faults.delete(faults.shards_of(checkpoint, "zero2")[0])
    url = bucket.upload(checkpoint.parent, "my runs/a")
    for marker in ("my runs/a/", "my runs/a/checkpoint-2/", "my runs/a/checkpoint-2_$folder$"):
        bucket.put(marker, b"")
    assert cli("latest", f"{url}//", "--quick").out == f"{url}/checkpoint-1\n"
    assert f"Next: shardmend repair '{url}/checkpoint-2' " in cli("check", url).out
    assert shardmend.latest(f"{bucket.url}/not/started") is None


@ON_BOTH_SERVERS
def test_a_checkpoint_at_the_top_of_a_bucket_and_a_pathlib_url(live, bucket):
    for name, data in files_in(live / "zero2/run/checkpoint-2").items():
        bucket.put(name, data)
    report = shardmend.check(Path(bucket.url))
    assert (report.status, report.path) == ("healthy", bucket.url)
    assert {request.path.split("/")[1] for request in bucket.service.log} == {bucket.name}


def test_a_listing_of_several_pages(live, bucket, monkeypatch):
    url = bucket.upload(live / "zero3/run/checkpoint-2", "checkpoint-2")
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    assert shardmend.check(url, quick=True).resumable
    assert sum("continuation-token" in request.query for request in bucket.service.log) > 1


@pytest.mark.parametrize("words", [["inspect"], ["check", "--quick"], ["latest", "--quick"]])
@ON_BOTH_SERVERS
def test_a_quick_look_fetches_only_metadata(words, large, chunked, bucket, cli):
    for folder in (large, chunked):
        assert cli(words[0], bucket.upload(folder, folder.name), *words[1:]).code == 0
        assert 0 < sum(r.sent_bytes for r in bucket.service.log) < sum(map(len, files_in(folder).values())) / 100


def test_neighbouring_reads_are_joined(chunked, bucket, tmp_path):
    shardmend.merge(bucket.upload(chunked, "in"), tmp_path / "out")
    sizes = [request.sent_bytes for request in bucket.service.log if request.is_read]
    assert len([size for size in sizes if size > 100_000]) <= 6
    assert len(sizes) < 2 * 24
    assert sum(sizes) < 1.02 * (24 << 20)


@pytest.mark.parametrize("destination", ["", "/run", "/run/", "//run/x/../checkpoint-2", "/run/checkpoint-2/new"])
def test_an_output_may_not_hold_the_input_or_lie_in_it(destination, live, bucket, cli):
    url = bucket.upload(live / "hf/run/checkpoint-2", "run/checkpoint-2")
    answer = cli("merge", url, bucket.url + destination, "--overwrite")
    assert (answer.code, "never changes its input" in answer.err) == (2, True)
    assert {request.method for request in bucket.service.log} <= {"GET", "HEAD"}


@ON_BOTH_SERVERS
def test_a_whole_bucket_is_never_replaced(live, bucket, cli):
    bucket.put("precious/file", b"1")
    answer = cli("merge", live / "hf/run", bucket.url, "--overwrite")
    assert (answer.code, "whole bucket" in answer.err, bucket.files("precious")) == (2, True, {"file": b"1"})


def test_the_answer_says_how_to_fetch_an_output(live, bucket, cli):
    lines = cli("merge", live / "hf/run", f"{bucket.url}/models/new").out.splitlines()
    assert lines[-2] == f"Fetch it: aws s3 sync {bucket.url}/models/new ./new"
    assert lines[-1].endswith("from_pretrained('./new')")


def test_the_extras_are_not_imported_unless_used_and_are_named_when_absent(live, tmp_path):
    script = (
        "import json, sys; sys.modules.update(obstore=None, botocore=None, huggingface_hub=None, ray=None)\n"
        "from shardmend.cli.main import run\n"
        "print([run(words) for words in json.loads(sys.argv[1])])"
    )
    run = str(shutil.copytree(live / "hf/run", tmp_path / "run"))
    commands = [["merge", run, str(tmp_path / "out")], ["check", "s3://b/run"], ["check", run, "--ray=local"]]
    done = subprocess.run([sys.executable, "-c", script, json.dumps(commands)], capture_output=True, text=True)
    assert done.stdout.endswith("[0, 2, 2]\n")
    assert re.findall(r"needs the extra `(\w+)`", done.stderr) == ["cloud", "ray"]
