"""Draw the README's picture of the HTML report: `python docs/screenshot.py`. It needs Chromium on the PATH.

The checkpoints are those of examples/zero2-run. The log is made up: its loss diverges between the two.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent
LOSSES = [4.6, 3.8, 3.2, 2.8, 2.6, 6.1, 11.0, 19.0, float("nan"), float("nan")]
WINDOW_SIZE = "1000,1070"


def write_report(folder):
    run = shutil.copytree(DOCS.parent / "examples/zero2-run", folder / "run", copy_function=shutil.copy)
    lines = [f"step {step} loss {loss} grad_norm {loss**2 / 10:.2f}\n" for step, loss in enumerate(LOSSES, 1)]
    (run / "train.log").write_text("".join(lines))
    subprocess.run([sys.executable, "-m", "shardmend", "report", "run", "-o", "report.html"], cwd=folder, check=True)
    return folder / "report.html"


def take_screenshot(page, picture):
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--hide-scrollbars"]
    flags += [f"--user-data-dir={page.parent / 'profile'}", f"--window-size={WINDOW_SIZE}", f"--screenshot={picture}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root otherwise
    subprocess.run(["chromium", *flags, page.as_uri()], check=True, capture_output=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        take_screenshot(write_report(Path(scratch)), DOCS / "report.png")
