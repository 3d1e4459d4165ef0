"""`report` writes what a maintainer needs, as Markdown or HTML, and overwrites nothing else."""

import json
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pytest
from failed_runs import (
    DIVERGING,
    LLAMA_7B,
    OUT_OF_MEMORY,
    ZERO3,
    copy_example,
    loss_log,
    optimizer_shard,
    truncate,
    write,
)
from markdown_it import MarkdownIt

from support.oracle import fingerprint

pytestmark = pytest.mark.usefixtures("here")

TOKEN = "hf_" + "aB3d" * 8
HOSTILE = "```` </pre></details><script>document.title=`hit`</script><img src=x> @everyone \x1b[2J"
PRIVATE = (TOKEN, "jdoe", "10.4.0.1", "gpu-node-7", "s3cr3t-pass")


@pytest.fixture
def run(here):
    """Make a run that diverged, saved badly and ran out of memory, with secrets and markup in all its texts."""
    folder = copy_example("home/jdoe/<b>run")
    truncate(optimizer_shard(folder / "checkpoint-8"))
    log = OUT_OF_MEMORY.replace("/job/", "/home/jdoe/").replace("train.py --", f"train.py --hub_token {TOKEN} --")
    log = log.replace("unallocated.", f"unallocated. On gpu-node-7. {HOSTILE}")
    write(folder / "train.log", f"gpu-node-7:11:12 [0] NCCL INFO Init\n{loss_log(DIVERGING)}{log}")
    write(folder / "ds.json", ZERO3 | {"wandb": {"password": "s3cr3t-pass", "project": HOSTILE}})
    write(folder / "train.py", "loss.backward()  # our own method\n")
    return [here / folder, write("base/config.json", LLAMA_7B)]


def test_the_markdown_has_what_a_maintainer_asks_for(run, cli):
    result = cli("report", *run)
    assert result.code == 0
    wanted = [
        "oom-activations",
        "--per_device_train_batch_size 16",
        '"stage": 3',
        "DeepSpeed ZeRO-2, 3 ranks",
        "79.2 GiB",
    ]
    wanted += ['File "/home/USER-1/train.py", line 90, in <module>\n    trainer.train()', "user names: 1"]
    assert [text for text in wanted if text not in result.out] == []
    assert "our own method" not in result.out


@pytest.mark.parametrize("words", [[], ["--json"], ["-o", "out.md"], ["-o", "out.html", "--json"]])
def test_no_format_holds_anything_private(words, run, cli):
    before = fingerprint(run[0])
    text = cli("report", *run, *words).out + "".join(path.read_text() for path in Path().glob("out.*"))
    assert "USER-1" in text
    assert [word for word in (*PRIVATE, "\x1b") if word in text] == []
    assert fingerprint(run[0]) == before


def test_log_text_stays_text_in_markdown(run, cli):
    html = MarkdownIt().render(cli("report", *run).out)
    assert "&lt;script&gt;" in html
    outside = re.sub(r"(?s)<pre><code.*?</code></pre>", "", html)
    assert [word for word in ("<script", "<img", "@everyone", "<b>") if word in outside] == []


def test_a_long_report_fits_an_issue_and_keeps_the_whole_traceback(cli):
    frames = "".join(f'  File "/job/m{n}.py", line {n}, in f\n    f{n}({"x, " * 55})\n' for n in range(100))
    write("run/train.log", f"Traceback (most recent call last):\n{frames}ValueError: the end\n")
    configs = [write(f"{name}.json", ZERO3 | {f"{'x' * 90}_{n}": n for n in range(190)}) for name in "abcd"]
    text = cli("report", "run", *configs).out
    assert len(text.encode()) < 65_536
    assert f"{frames}ValueError: the end" in text
    assert "bytes left out" in text


def test_a_report_never_replaces_an_input_and_needs_overwrite_for_an_earlier_report(run, cli):
    log = run[0] / "train.log"
    Path("link.md").symlink_to(log)
    before = fingerprint(run[0])
    for target in (log, "link.md", optimizer_shard(run[0] / "checkpoint-4"), run[1], "base", "absent/report.md"):
        assert cli("report", *run, "-o", target, "--overwrite").code == 2
    assert fingerprint(run[0]) == before
    own = run[0] / "report.md"
    assert cli("report", *run, "-o", own).code == 0
    assert cli("report", *run, "-o", own).code == 2
    assert cli("report", *run, "-o", own, "--overwrite").code == 0


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_report_never_replaces_another_kind_of_file(flags, run, cli):
    notes = write("notes.md", "Three weeks of notes\n")
    result = cli("report", *run, "-o", notes, *flags)
    assert result.code == 2
    assert "--overwrite" not in result.err
    assert notes.read_text() == "Three weeks of notes\n"


def test_a_report_never_replaces_a_link(run, cli):
    assert cli("report", *run, "-o", "first.md").code == 0
    Path("link.md").symlink_to("first.md")
    assert cli("report", *run, "-o", "link.md", "--overwrite").code == 2
    assert Path("link.md").is_symlink()


PROBE = """<iframe src="report.html" width="{width}" height="800"></iframe><pre id="measured"></pre><script>
onload = () => {{
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const drawn = (query) => all(query).map((node) => node.getBoundingClientRect());
  measured.textContent = JSON.stringify({{
    title: page.title, text: page.body.innerText, foreign: all("script, img, link, iframe, [src], [href]").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    curves: drawn("polyline").map((box) => box.width),
    marks: ["safe", "first-bad", "damaged"].map((name) => drawn("line." + name)[0].left),
    cells: ["intact", "damaged"].map((name) => getComputedStyle(all(".cells ." + name)[0]).backgroundColor),
    ranks: all(".ranks b").map((node) => node.textContent), bars: drawn(".bar").length,
  }});
}};
</script>"""


def measure_in_chromium(path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("chromium is not on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    if os.geteuid() == 0:
        flags += " --no-sandbox"
    profile = f"--user-data-dir={path.parent / 'profile'}"
    result = subprocess.run(
        [browser, *flags.split(), profile, path.as_uri()], capture_output=True, text=True, timeout=120
    )
    return json.loads(unescape(re.search(r'(?s)<pre id="measured">(.+?)</pre>', result.stdout)[1]))


@pytest.mark.parametrize("width", [360, 1200])
def test_the_page_shows_its_charts_in_a_browser_and_runs_nothing(width, run, here, cli):
    assert cli("report", *run, "-o", "report.html").code == 0
    page = measure_in_chromium(write(here / "probe.html", PROBE.format(width=width)))
    assert page["title"] == "shardmend report: oom-activations"
    assert page["foreign"] == 0
    assert page["overflow"] == 0
    assert "<script>document.title=`hit`</script>" in page["text"]
    assert len(page["curves"]) == 2
    assert min(page["curves"]) > width / 3
    assert page["marks"] == sorted(set(page["marks"])), "steps 4, 6 and 8, from left to right"
    assert len(set(page["cells"])) == 2
    assert page["ranks"] == ["rank 3", "rank 0"]
    assert page["bars"] == 3
