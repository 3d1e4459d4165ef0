"""Compares the derived formulas with real builds."""

from collections import defaultdict

from shardmend.models.families import evaluate_class
from shardmend.models.formulas import EVALUATION_ERRORS, MATCH_ANY
from tools.families.builds import PATTERNS


def find_difference(model, facts):
    """Return the first difference between an `ExpectedModel` and the facts of a real one, or None."""
    if names := model.tensors.keys() ^ facts["shapes"].keys():
        return f"only one of them has {min(names)}"
    for name, shape in model.shapes.items():
        if shape != facts["shapes"][name]:
            return f"{name} is {facts['shapes'][name]}, not {shape}"
    groups = defaultdict(set)
    for name, source in model.ties.items():
        groups[source] |= {name, source}
    derived = {
        "ties": sorted(map(sorted, groups.values())),
        "parameters": list(model.parameters),
        "layer_norms": [name for name, tensor in model.tensors.items() if tensor.module_kind == "LayerNorm"],
        "unsaved": sorted(model.unsaved),
        **{key: sorted(set(model.patterns.get(key, ()))) for key in PATTERNS},
    }
    if MATCH_ANY in derived["ignored"]:
        del derived["ignored"]
    return next((f"the {key} differ" for key, value in derived.items() if value != facts[key]), None)


def validate_family(samples, load_family):
    """Return for each class that must not be in the table why not, and the number of builds that were matched."""
    reasons, matched = {}, defaultdict(int)
    for name, config, facts in samples:
        try:
            difference = find_difference(evaluate_class(config, name, load_family), facts)
        except EVALUATION_ERRORS:
            continue
        if difference:
            reasons[name] = difference
        else:
            matched[name] += 1
    return {name: "not derived" for name, _, _ in samples if name not in matched} | reasons, dict(matched)
