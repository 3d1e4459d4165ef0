"""`shardmend` exports the types of its results, and imports them only on first use."""

import subprocess
import sys

import shardmend


def test_results_have_the_exported_types(copy_of, tmp_path):
    path = copy_of("zero2")
    report = shardmend.check(path, quick=True)
    assert isinstance(report, shardmend.CheckReport)
    assert isinstance(report.findings[0], shardmend.Finding)
    assert isinstance(report.actions[0], shardmend.Action)
    checkpoint = shardmend.open(path)
    assert isinstance(checkpoint, shardmend.Checkpoint)
    assert isinstance(checkpoint.weights["model.norm.weight"], shardmend.Weight)
    assert isinstance(shardmend.diff(path, path), shardmend.DiffResult)
    assert isinstance(shardmend.merge(path, tmp_path / "merged", sync=False), shardmend.ExportResult)
    assert isinstance(shardmend.reshard(path, tmp_path / "resharded", ranks=2, sync=False), shardmend.ReshardResult)
    assert isinstance(shardmend.seal(path, sync=False), shardmend.SealResult)


def test_importing_the_package_imports_none_of_its_subpackages():
    script = "import sys, shardmend; print(*(name for name in sys.modules if name.startswith('shardmend.')))"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.split() == ["shardmend._version"]
