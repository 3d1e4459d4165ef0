import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_findings_page_is_current():
    generated = subprocess.run([sys.executable, ROOT / "docs/generate.py"], capture_output=True, text=True, check=True)
    assert generated.stdout == (ROOT / "docs/findings.md").read_text(), "run `make docs`"


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_demo_rescues_a_model(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    demo = ["bash", tmp_path / "examples/demo.sh"]
    done = subprocess.run(demo, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True)
    verdicts = re.findall(
        r"(?m)^(healthy|recoverable|refused|repaired|equal after rounding|sealed|restored):", done.stdout
    )
    assert verdicts == ["healthy", "recoverable", "repaired", "equal after rounding", "sealed", "restored", "healthy"]


def test_the_python_example_runs(tmp_path):
    shutil.copytree(ROOT / "examples/zero2-run", tmp_path / "run")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    done = subprocess.run(
        [sys.executable, "-c", f"{example}print(resume_from, embedding.shape)"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (done.stdout, (tmp_path / "model/config.json").exists()) == ("run/checkpoint-8 (101, 16)\n", True)
