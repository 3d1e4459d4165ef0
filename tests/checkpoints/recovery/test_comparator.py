"""`check` and `diff` agree on whether two copies of the weights are equal after rounding."""

import pytest
from safetensors.torch import save_file

import shardmend

from support.oracle import errors_of, truth_of

CASES = {
    "unchanged": (lambda tensor: tensor, "equal"),
    "bf16": (lambda tensor: tensor.bfloat16(), "equal after rounding"),
    "fp16": (lambda tensor: tensor.half(), "equal after rounding"),
    "bf16, then fp32": (lambda tensor: tensor.bfloat16().float(), "equal after rounding"),
    "bf16, then fp16": (lambda tensor: tensor.bfloat16().half(), "equal after rounding"),
    "scaled by less than the precision of bf16": (lambda tensor: tensor * 1.0001, "different"),
}


@pytest.mark.parametrize("case", CASES)
def test_check_reports_a_copy_exactly_when_diff_calls_it_different(case, copy_of, live, tmp_path):
    convert, verdict = CASES[case]
    checkpoint, exported = copy_of("dcp"), tmp_path / "model.safetensors"
    save_file({name: convert(tensor) for name, tensor in truth_of(live / "dcp").items()}, exported)
    assert shardmend.diff(checkpoint, exported).verdict == verdict

    exported.rename(checkpoint / exported.name)
    assert errors_of(shardmend.check(checkpoint)) == ({"ckpt-copies-disagree"} if verdict == "different" else set())
