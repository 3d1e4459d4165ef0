"""`doctor` names the layer that moved first, and the report draws the layers by step."""

import re
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.usefixtures("here")


def save_run(*, checkpoints=4, explodes_at=30, stack="layers", size=8):
    """Save a model whose weights take a random walk, and in which layer 2 grows tenfold at one step."""
    torch.manual_seed(0)
    weights = {f"{stack}.{layer}.weight": torch.randn(size, size) for layer in range(4)}
    Path("run").mkdir()
    for step in range(10, 10 * checkpoints + 1, 10):
        weights = {name: weight + torch.randn_like(weight) / 100 for name, weight in weights.items()}
        if step == explodes_at:
            weights[f"{stack}.2.weight"] *= 10
        torch.save(weights, f"run/checkpoint-{step}.pt")


@pytest.mark.parametrize("size", [8, 400], ids=["whole", "sampled"])
def test_doctor_names_the_layer_and_the_step(size, cli):
    save_run(size=size)
    result = cli("doctor", "run", "--json").json
    assert result["first_moved_layer"] == "layers.2"
    assert [one["step"] for one in result["findings"] if one["id"] == "drift-exploded"] == [30]


def test_an_early_explosion_in_a_long_run_is_found(cli):
    save_run(checkpoints=30)
    assert "The layer that moved first is layers.2." in cli("doctor", "run").out


def test_a_healthy_run_names_no_layer(cli):
    save_run(explodes_at=None)
    assert cli("doctor", "run", "--json").json["first_moved_layer"] is None


def test_the_heat_map_has_a_cell_for_each_layer_and_interval_and_escapes_names(cli):
    save_run(stack="<img>")
    assert cli("report", "run", "-o", "report.html").code == 0
    page = Path("report.html").read_text()
    cells = re.findall(r'<b class="(\w+)" style="left[^"]*" title="([^:]*):', page)
    assert len(cells) == 4 * 3
    assert [title for css_class, title in cells if css_class == "flagged"] == ["&lt;img&gt;.2, steps 20 to 30"]
    assert "<img>" not in page
