"""Reading results with the real libraries, never with our own readers."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

DATA = Path(__file__).parents[1] / "data"


def written(folder):
    """Return the weights in a folder's safetensors files."""
    return {name: t for file in sorted(folder.glob("model*.safetensors")) for name, t in load_file(file).items()}


def moments_in(folder):
    """Return the optimizer's moments in an export."""
    files = sorted(folder.glob("optimizer*.safetensors"))
    return {name: t for file in files for name, t in load_file(file).items() if not name.endswith(".step")}


def truth_of(case_folder):
    """Return the weights that the framework itself gathered when it saved this case."""
    return load_file(case_folder / "truth.safetensors")


def labels_of(folder):
    """Return each tensor's label in an export's manifest."""
    return {
        name: entry["label"] for name, entry in json.loads((folder / "shardmend.json").read_text())["tensors"].items()
    }


def same_bits(first, second):
    as_bytes = (tensor.detach().contiguous().flatten().clone().view(torch.uint8) for tensor in (first, second))
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(*as_bytes)


def assert_same(actual, truth):
    """Assert that two state dicts have the same names, types, shapes and bits."""
    assert actual.keys() == truth.keys()
    assert [name for name in truth if not same_bits(actual[name], truth[name])] == []


def fingerprint(folder):
    """Return every path below a folder, with each file's hash."""
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*")}


def errors_of(report):
    return {finding.id for finding in report.findings if finding.severity == "error"}


def load_strictly(model_class, folder):
    """Load a model with Transformers, and assert that no weight is missing, unexpected or mismatched."""
    model, info = model_class.from_pretrained(folder, output_loading_info=True)
    assert {kind: names for kind, names in info.items() if names} == {}
    return model.eval()


def assert_true_to_labels(folder, truth, fallback=None):
    """Assert that every tensor differs from the truth only as its label allows, and return the labels."""
    labels, actual = labels_of(folder), written(folder)
    assert {name for name, label in labels.items() if label != "lost"} == actual.keys()
    for name, tensor in actual.items():
        allowed = [truth[name]]
        if labels[name] in ("reduced", "filled"):
            allowed.append(truth[name].bfloat16().float())
        if labels[name] == "filled":
            allowed.append(fallback[name])
        assert tensor.shape == truth[name].shape, name
        assert torch.stack([tensor == values for values in allowed]).any(0).all(), (
            f"{name} is wrong, and {labels[name]}"
        )
    return labels


def contents(folder):
    """Return a folder's `fingerprint` with relative paths, to compare it with another folder's."""
    return {path.relative_to(folder): digest for path, digest in fingerprint(folder).items()}


def assert_continues(resumed, run, tolerance=1e-4):
    """Assert that a resumed job starts from exactly the run's state, and then has nearly the same losses."""
    assert_same(resumed["weights"], run["weights"])
    assert_same(resumed["moments"], run["moments"])
    assert resumed["steps"] == run["steps"]
    assert resumed["lr"] == pytest.approx(run["lr"])
    assert resumed["losses"] == pytest.approx({step: run["losses"][step] for step in (2, 3, 4)}, abs=tolerance)
