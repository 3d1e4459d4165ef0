"""Several faults at once, at random: the result is the truth, a labelled reduction, or a refusal."""

import contextlib
import os
import random
import shutil

import pytest

import shardmend

from support import faults
from support.oracle import assert_true_to_labels, fingerprint, labels_of, truth_of, written

SEEDS = int(os.environ.get("DAMAGE_SEEDS", "15"))
CASES = ["zero1", "zero2", "zero2-sgd", "zero2-fp32-tied", "zero3", "zero3-odd"]
CASES += ["dcp", "dcp-tied", "dcp-columns", "dcp-per-rank-metadata", "dcp-safetensors", "hf"]


def inflict(chance, checkpoint, truth, *, dated, sealed):
    """One fault. Those of which the files hold no evidence are left out, since no tool could notice them."""
    files = [path for path in sorted(checkpoint.rglob("*")) if path.is_file() and path.stat().st_size > 20]
    files = [path for path in files if path.name != "seal-0.json" and (sealed or path.name != "config.json")]
    victim = chance.choice(files)
    size, at = victim.stat().st_size, chance.randrange(victim.stat().st_size)
    kin = [
        other for other in files if other != victim and (other.parent, other.suffix) == (victim.parent, victim.suffix)
    ]
    choices = [faults.delete, faults.empty, faults.lfs_pointer, lambda path: path.write_bytes(path.read_bytes()[:at])]
    if sealed or victim.suffix in (".pt", ".distcp"):
        choices.append(lambda path: faults.patch(path, at, bytes([path.read_bytes()[at] ^ 1 << chance.randrange(8)])))
        choices.append(lambda path: faults.patch(path, at, bytes(min(chance.randrange(1, 600), size - at))))
        choices.append(lambda path: faults.patch(path, at, chance.randbytes(min(40, size - at))))
    if (dated or sealed) and victim.parent.name != "shardmend-seal":
        choices += [faults.older_step, lambda path: faults.swap(path, chance.choice(kin or [path]))]
    choices.append(lambda path: faults.nan(path, truth))
    with contextlib.suppress(AssertionError, ValueError, FileNotFoundError):  # no place for a NaN, or no older file
        chance.choice(choices)(victim)


def judge(checkpoint, out, truth, seed):
    """`check`, `merge` and `repair` have to tell one story, and it has to be true."""
    try:
        report = shardmend.check(checkpoint)
    except shardmend.ShardmendError:
        return "not understood"
    with contextlib.suppress(shardmend.DamagedCheckpointError):
        shardmend.merge(checkpoint, out, as_="state-dict", sync=False)
        assert set(assert_true_to_labels(out, truth).values()) <= {"verified", "unchecked"}, seed
        assert written(out).keys() == truth.keys(), seed
    try:
        result = shardmend.repair(checkpoint, out, as_="state-dict", allow_partial=True, overwrite=True, sync=False)
    except shardmend.DamagedCheckpointError:
        assert report.status == "lost", seed
        return "lost"
    assert_true_to_labels(out, truth)
    assert (set(result.lost), result.lost_complete) == (set(report.lost), report.lost_complete), seed
    assert not result.lost_complete or labels_of(out).keys() == truth.keys(), seed
    return report.status


@pytest.mark.parametrize("parity", [None, 0, 1])
@pytest.mark.parametrize("case", CASES)
def test_random_damage(case, parity, live, tmp_path):
    truth, sealed, outcomes = truth_of(live / case), parity is not None, set()
    pristine = shutil.copytree(live / case / "run", tmp_path / "pristine")
    if sealed:
        shardmend.seal(pristine / "checkpoint-2", parity=parity, sync=False)
    for seed in range(SEEDS):
        chance, run = random.Random(f"{case} {seed}"), shutil.copytree(pristine, tmp_path / f"{seed}/run")
        checkpoint, out = run / "checkpoint-2", run.parent / "out"
        for _ in range(chance.randint(1, 3)):
            inflict(chance, checkpoint, truth, dated=case.startswith("zero") and "sgd" not in case, sealed=sealed)
        before = fingerprint(run)
        outcomes.add(judge(checkpoint, out, truth, f"seed {seed}"))
        assert fingerprint(run) == before
    assert outcomes & {"recoverable", "lost"}
