"""In a bucket, `--overwrite` follows the same rule as on a disk."""

import pytest

import shardmend


def test_a_trainers_checkpoint_is_kept(live, bucket, cli):
    url = bucket.upload(live / "zero2/run/checkpoint-1", "out")
    before = bucket.files("out")
    assert "--overwrite" not in cli("merge", live / "hf/run", url).err
    assert "it is a trainer's checkpoint" in cli("merge", live / "hf/run", url, "--overwrite").err
    assert bucket.files("out") == before


def test_an_earlier_output_is_replaced(live, bucket, cli):
    shardmend.reshard(live / "zero2/run", f"{bucket.url}/out", ranks=2)
    assert "--overwrite" in cli("merge", live / "zero2/run", f"{bucket.url}/out").err
    assert cli("merge", live / "zero2/run", f"{bucket.url}/out", "--overwrite").code == 0
    assert sorted(bucket.files("out")) == ["config.json", "model.safetensors", "shardmend.json"]


def test_an_object_that_arrives_during_the_merge_is_kept(live, bucket):
    url = f"{bucket.url}/out"
    shardmend.merge(live / "hf/run", url)
    expected = bucket.files("out") | {"notes.txt": b"mine"}
    with pytest.raises(shardmend.ShardmendError, match="Another process wrote"):
        shardmend.merge(
            live / "zero2/run", url, overwrite=True, progress=lambda *_: bucket.put("out/notes.txt", b"mine")
        )
    assert bucket.files("out") == expected
    assert bucket.open_uploads() == []
