"""The guard under DDP, FSDP2 and DeepSpeed, on real ranks."""

import pytest

RECIPES = ["fp32", "bf16", "fp16", "lora", "accumulation"]
VICTIM = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", 1, 2, 3])
def test_healthy_runs_raise_nothing_and_keep_their_numbers(engine, train):
    # Ranks of FSDP2 that overflow alone need a scaler that torch has only for GPUs.
    recipes = [recipe for recipe in RECIPES if (engine, recipe) != ("fsdp2", "fp16")]
    for recipe, run in train(2, "guarded.healthy", engine=engine, recipes=recipes).items():
        assert run["found"] == [[], []], recipe
        assert run["losses"][0] == run["losses"][1], recipe
        assert run["scale"] < 2**20, "no step of fp16 was skipped"


@pytest.mark.parametrize(
    ("engine", "recipe", "config"),
    [
        ("ddp", "fp32", {}),
        ("compiled", "fp32", {}),
        ("fsdp2", "bf16", {}),
        (0, "fp32", {}),
        (1, "bf16", {"data_types": {"grad_accum_dtype": "fp32"}}),
        (1, "fp32", {}),
        (2, "bf16", {}),
        (3, "bf16", {}),
    ],
)
def test_a_fault_on_one_rank_is_raised_on_all_with_its_step_rank_and_place(engine, recipe, config, train):
    expected = {
        "output": ("guard-non-finite-output", f"Step 3, rank 1: {VICTIM} (Linear)"),
        "gradient": ("guard-non-finite-gradient", f"The gradient of {VICTIM}.weight "),
        "padding": ("guard-padding-in-loss", "Step 3, rank 1: "),
        "masked": ("labels-all-masked", "Step 3, rank 1: "),
    }
    raised = train(2, "guarded.faulty", engine=engine, recipe=recipe, config=config, faults=list(expected))
    for fault, (name, words) in expected.items():
        first, second = raised[fault]
        assert first == second, fault
        assert (first[0].id, words in first[0].message) == (name, True), first


@pytest.mark.parametrize(("engine", "ranks"), [("ddp", 3), ("hsdp", 4), (2, 3)])
def test_one_changed_value_on_one_replica_is_found(engine, ranks, train):
    raised = train(ranks, "guarded.faulty", engine=engine, faults=["drift"])["drift"]
    assert {(found[0].id, found[0].rank, found[0].tensors) for found in raised} == {
        ("replicas-diverged", ranks - 1, (f"{VICTIM}.weight",))
    }


def test_ids_that_deepspeed_casts_are_named_before_the_embedding_crashes(train):
    assert [[found.id for found in own] for own in train(2, "guarded.ids_cast_by_deepspeed")] == [
        ["ids-cast-to-half"]
    ] * 2


@pytest.mark.parametrize("engine", ["fsdp2", 2, 3])
def test_a_parameter_that_no_gradient_reaches_is_named(engine, train):
    found = train(2, "guarded.unused_parameter", engine=engine)
    assert [(finding.id, finding.tensors) for finding in found] == [("no-grad-path", ("spare.weight",))]


@pytest.mark.parametrize("kind", ["sparse", "gathered"])
def test_sparse_state_and_weights_left_gathered_are_no_fault(kind, train):
    assert train(2, "guarded.odd_but_healthy", kind=kind) == [[], []]


def test_weights_that_differ_where_no_framework_replicates_them_do_not_stop_the_run(train):
    for found in train(2, "guarded.own_slices"):
        assert [(finding.id, finding.severity) for finding in found] == [("replicas-diverged", "warning")]
