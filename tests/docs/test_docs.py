"""The pages are current, their links lead somewhere, and their Python runs."""

import re
import shutil
import subprocess
import sys

import pytest
from manual import ROOT, blocks, install


def test_the_generated_pages_are_current_and_a_stale_one_is_noticed(tmp_path):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    check = [sys.executable, docs / "generate.py", "--check"]
    assert subprocess.run(check, capture_output=True, text=True).stderr == ""
    (docs / "troubleshooting.md").write_text("old")
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 1
    assert "troubleshooting.md" in done.stderr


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


def test_the_python_example_runs(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/zero2-run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(blocks("docs/reference.md", "python")[0], names)
    assert names["resume_from"] == "run/checkpoint-8"
    assert names["embedding"].shape == (101, 16)
    assert (tmp_path / "model/config.json").exists()


def test_the_examples_of_extending_are_the_tested_modules():
    modules = ["tests/checkpoints/formats/toy_format.py", "tests/logs/toy_cause.py"]
    assert blocks("docs/extending.md", "python") == [(ROOT / module).read_text() for module in modules]


@pytest.mark.parametrize("page", ["architecture.md", "extending.md"])
def test_the_source_paths_on_a_page_exist(page):
    paths = re.findall(r"`(\w+/[\w./]+)`", (ROOT / "docs" / page).read_text("utf-8"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/shardmend" / path).exists()] == []
