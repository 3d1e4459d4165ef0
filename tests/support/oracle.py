"""Reading results with the real libraries, never with our own readers."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

DATA = Path(__file__).parents[1] / "data"


def written(folder):
    return {name: t for file in sorted(folder.glob("model*.safetensors")) for name, t in load_file(file).items()}


def moments_in(folder):
    files = sorted(folder.glob("optimizer*.safetensors"))
    return {name: t for file in files for name, t in load_file(file).items() if not name.endswith(".step")}


def truth_of(case_folder):
    return load_file(case_folder / "truth.safetensors")


def labels_of(folder):
    return {
        name: entry["label"] for name, entry in json.loads((folder / "shardmend.json").read_text())["tensors"].items()
    }


def same_bits(first, second):
    as_bytes = (tensor.detach().contiguous().flatten().clone().view(torch.uint8) for tensor in (first, second))
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(*as_bytes)


def assert_same(got, truth):
    assert got.keys() == truth.keys()
    assert [name for name in truth if not same_bits(got[name], truth[name])] == []


def fingerprint(folder):
    """Every name below a folder, with each file's content."""
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*")}


def errors_of(report):
    return {finding.id for finding in report.findings if finding.severity == "error"}


def load_strictly(model_class, folder):
    model, info = model_class.from_pretrained(folder, output_loading_info=True)
    assert {kind: found for kind, found in info.items() if found} == {}
    return model.eval()


def assert_true_to_labels(folder, truth, fallback=None):
    """Every tensor is the truth, or differs from it only as its label says. Returns the labels."""
    labels, got = labels_of(folder), written(folder)
    assert {name for name, label in labels.items() if label != "lost"} == got.keys()
    for name, tensor in got.items():
        allowed = [truth[name]]
        allowed += [truth[name].bfloat16().float()] * (labels[name] in ("reduced", "filled"))
        allowed += [fallback[name]] if labels[name] == "filled" else []
        assert tensor.shape == truth[name].shape, name
        assert torch.stack([tensor == values for values in allowed]).any(0).all(), (
            f"{name} is wrong, and {labels[name]}"
        )
    return labels


def contents(folder):
    return {path.relative_to(folder): digest for path, digest in fingerprint(folder).items()}


def assert_continues(resumed, run, tolerance=1e-4):
    """The same state to the bit, and then the same losses but for the order of summing."""
    assert_same(resumed["weights"], run["weights"])
    assert_same(resumed["moments"], run["moments"])
    assert (resumed["steps"], resumed["lr"]) == (run["steps"], pytest.approx(run["lr"]))
    assert resumed["losses"] == pytest.approx({step: run["losses"][step] for step in (2, 3, 4)}, abs=tolerance)
