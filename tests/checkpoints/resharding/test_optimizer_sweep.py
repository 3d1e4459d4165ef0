"""Optimizers by source layout by target. Each cell steps as the run that never stopped did, or is refused.

docs/resuming.md publishes the outcomes.
"""

from pathlib import Path

import pytest

import shardmend

PAGE = Path(__file__).parents[3] / "docs/resuming.md"
OPTIMIZERS = ["AdamW", "SGD with momentum", "NAdam", "Adafactor", "torch's Muon", "DeepSpeed's Muon", "8-bit AdamW"]
SOURCES = {"torch": "torch file", "dcp": "DCP", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
TARGETS = ["torch", "dcp", "zero1", "zero2", "zero3"]
UNSHARDED = ["Adafactor", "DeepSpeed's Muon", "8-bit AdamW"]
"""These do not step on FSDP2's DTensors, so their DCP is that of a whole model."""
TOLERANCE = 1e-5


def distance(first, second):
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def job_for(layout, optimizer):
    options = {"sharded": False} if layout == "dcp" and optimizer in UNSHARDED else {}
    return {"layout": layout, "optimizer": optimizer, "options": options}


def plan_resumes(folder, source, optimizer):
    """Reshard a source for each target. Return the runs that resume from those that were not refused."""
    line = f"shardmend.training.resume({str(folder / source)!r}, model, optimizer, scheduler=scheduler)"
    runs = {f"{source} resume": job_for("dcp", optimizer) | {"line": line}}
    for target in TARGETS:
        output = folder / f"{source}-{target}"
        try:
            result = shardmend.reshard(folder / source, output, to=target, ranks=2, sync=False)
        except shardmend.ShardmendError as refusal:
            if refusal.exit_code != 2 or not refusal.fix or output.exists():
                raise
            continue
        loading = {"load": output} if target == "dcp" else {"line": str(result.resume)}
        runs[f"{source} {target}"] = job_for(target, optimizer) | loading
    return runs


def outcome(resumed, run):
    if resumed is None or resumed.get("is refusal"):
        return "refused"
    if "error" in resumed:
        return resumed["error"]
    difference = distance(resumed["end"], run["end"])
    return "equal" if resumed["start"] == 3 and difference < TOLERANCE else f"differs by {difference}"


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_cell_is_equal_or_refused_as_the_published_table_says(optimizer, train, tmp_path):
    sources = {source: job_for(source, optimizer) | {"save": {"path": tmp_path / source}} for source in SOURCES}
    runs = train(3, "small_runs.many", runs=sources)
    trained = [source for source in SOURCES if "error" not in runs[source]]
    for source in trained:
        assert shardmend.check(tmp_path / source).status == "healthy", source

    resumes = {name: run for source in trained for name, run in plan_resumes(tmp_path, source, optimizer).items()}
    # The control restores everything but the optimizer's state, and has to end up elsewhere.
    control = resumes["torch resume"] | {"line": resumes["torch resume"]["line"] + "; optimizer.state.clear()"}
    resumed = train(2, "small_runs.many", runs=resumes | {"control": control})
    assert distance(resumed["control"]["end"], runs["torch"]["end"]) > 10 * TOLERANCE

    sources_by_outcome = {}
    for source in trained:
        cells = [outcome(resumed.get(f"{source} {to}"), runs[source]) for to in [*TARGETS, "resume"]]
        assert set(cells) <= {"equal", "refused"}, (source, cells)
        sources_by_outcome.setdefault(" | ".join(cells), []).append(SOURCES[source])
    rows = [f"| {optimizer} | {', '.join(names)} | {cells} |" for cells, names in sources_by_outcome.items()]
    table = PAGE.read_text().partition("## Optimizers by layout")[2]
    assert rows == [line for line in table.splitlines() if line.startswith(f"| {optimizer} |")]


OFFLOADED = {"offload_optimizer": {"device": "cpu"}}


@pytest.mark.parametrize("zero", [{"round_robin_gradients": True}, {"parameter_alignment": True}, OFFLOADED], ids=str)
def test_deepspeeds_muon_is_resharded_in_reordered_aligned_and_offloaded_partitions(zero, train, tmp_path):
    job = job_for("zero2", "DeepSpeed's Muon") | {"options": {"config": {"zero": zero}}}
    run = train(3, "small_runs.many", runs={"": job | {"save": {"path": tmp_path / "run"}}})[""]
    result = shardmend.reshard(tmp_path / "run", tmp_path / "out", ranks=2)
    resumed = train(2, "small_runs.many", runs={"": job | {"line": str(result.resume)}})[""]
    assert outcome(resumed, run) == "equal"
