"""The pages are current, their links lead somewhere, and their Python runs."""

import re
import shutil
import subprocess
import sys

import numpy
from manual import ROOT, blocks, install

import shardmend
from shardmend.checkpoints.formats import registry
from shardmend.findings import catalogue


def test_the_generated_pages_are_current_and_a_stale_one_is_noticed(tmp_path):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    check = [sys.executable, docs / "generate.py", "--check"]
    assert subprocess.run(check, capture_output=True, text=True).stderr == ""
    (docs / "troubleshooting.md").write_text("old")
    done = subprocess.run(check, capture_output=True, text=True)
    assert (done.returncode, "troubleshooting.md" in done.stderr) == (1, True)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    pages = {page.resolve(): anchors(page) for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
    links = [
        ((page.parent / (path or page.name)).resolve(), anchor)
        for page in pages
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8"))
    ]
    assert len(links) > 100
    assert [(path, at) for path, at in links if not path.exists() or (at and at not in pages[path])] == []


def test_the_demo_rescues_a_model(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch)
    shutil.copytree(ROOT / "examples", "examples")
    done = subprocess.run(["bash", "examples/demo.sh"], capture_output=True, text=True, check=True)
    verdicts = re.findall(
        r"(?m)^(healthy|recoverable|refused|repaired|equal after rounding|sealed|restored):", done.stdout
    )
    assert verdicts == ["healthy", "recoverable", "repaired", "equal after rounding", "sealed", "restored", "healthy"]


def run_python(code):
    names = {}
    exec(code, names)
    return names


def test_the_python_example_runs(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/zero2-run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    names = run_python(blocks("docs/python.md", "python")[0])
    assert (names["resume_from"], names["embedding"].shape) == ("run/checkpoint-8", (101, 16))
    assert (tmp_path / "model/config.json").exists()


def test_the_example_of_a_layout_reads_and_notices_damage(tmp_path, monkeypatch):
    find = run_python(blocks("docs/extending.md", "python")[0])["find"]
    monkeypatch.setattr(registry, "_FINDERS", (*registry._FINDERS, find))
    (tmp_path / "in").mkdir()
    numpy.arange(5, dtype="<f4").tofile(tmp_path / "in/norm.weight.f32")
    shardmend.merge(tmp_path / "in", tmp_path / "out", as_="state-dict")
    assert shardmend.open(tmp_path / "out").weights["norm.weight"].read().tolist() == [0, 1, 2, 3, 4]
    (tmp_path / "in/norm.bias.f32").write_bytes(b"abcde")
    assert shardmend.check(tmp_path / "in").lost == ("norm.bias",)


def test_the_example_of_a_rule_is_explained(cli, monkeypatch):
    monkeypatch.setattr(catalogue, "RULES", dict(catalogue.all_rules()))
    finding = run_python(blocks("docs/extending.md", "python")[1])["finding"]
    assert finding.fix in cli("explain", finding.id).out
