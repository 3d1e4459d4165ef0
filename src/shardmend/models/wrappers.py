"""For a family that we have no table of: what stands before the model's own names.

A base model's names are evidence. Without them, only the usual names of attributes are.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

HEAD_MODULES = frozenset(
    {"lm_head", "embed_out", "cls", "score", "classifier", "pre_classifier", "qa_outputs", "proj_out"}
)
"""What Transformers' own classes call the modules beside a model's body."""

_BODIES = ("model", "transformer")
_USUAL_WRAPPERS = frozenset({"model", "module", "net", "network", "backbone", "llm", "lm", "hf_model"})
_TRAINING_WRAPPERS = ("pretrained_model.", "hf_model.")
"""Attributes that hold a whole model, such as that of TRL's value head. No Transformers class has them."""
_MOST_PARTS = 16


class BaseMatch(NamedTuple):
    wrapper: str
    names: dict[str, str]
    """The base model's name for each of the checkpoint's that it has too."""
    missing: list[str]
    """What the checkpoint would call the tensors of the base model's body, and its language head, that it lacks."""


def prefix_splits(name: str) -> Iterator[tuple[str, str]]:
    """Every way to cut a name into a prefix, which may be empty, and a rest."""
    starts = [0, *(index + 1 for index, char in enumerate(name) if char == ".")]
    return ((name[:start], name[start:]) for start in starts[:_MOST_PARTS])


def modules_under(prefix: str, names: Collection[str]) -> set[str]:
    return {name.removeprefix(prefix).partition(".")[0] for name in names if name.startswith(prefix)}


def dominant_prefixes(hits: Counter[str]) -> list[str]:
    most = max(hits.values(), default=0)
    return [root for root, count in hits.items() if count * 2 > most]


def match_base(names: Collection[str], base_names: Collection[str], model_type: str) -> list[BaseMatch]:
    """Each place where the base model lies among the names. Either side may be a bare body, or have a head."""
    own_body = next(iter(Counter(name.partition(".")[0] for name in base_names).most_common(1)), ("", 0))[0]
    body = f"{own_body}." if _is_body(own_body, model_type) else ""
    inner = {name.removeprefix(body): name for name in base_names if name.startswith(body)}
    matches = []
    for root in dominant_prefixes(
        Counter(prefix for name in names for prefix, rest in prefix_splits(name) if rest in inner)
    ):
        outer, _, last = root.removesuffix(".").rpartition(".")
        outer += "." * bool(outer)
        beside = modules_under(outer, names)
        is_body = f"{last}." == body or (not body and _is_body(last, model_type) and _has_head(last, beside))
        wrapper = outer if root and is_body else root
        found = {root + rest: name for rest, name in inner.items()} | {wrapper + name: name for name in base_names}
        head = ["lm_head.weight"] * (
            "lm_head.weight" in base_names and not HEAD_MODULES & modules_under(wrapper, names)
        )
        wanted = [*(root + rest for rest in inner), *(wrapper + name for name in head if root != wrapper)]
        shared = {name: theirs for name, theirs in found.items() if name in names}
        matches.append(BaseMatch(wrapper, shared, [name for name in wanted if name not in names]))
    return matches


def _is_body(attribute: str, model_type: str) -> bool:
    """Most bodies are called `model`, `transformer`, or after their family: `bert`, and `roberta` in XLM-RoBERTa."""
    return attribute in _BODIES or (len(attribute) > 1 and attribute in model_type.replace("-", "_"))


def _has_head(body: str, beside: set[str]) -> bool:
    # People call their own attributes `model` and `classifier` too.
    return bool(beside & (HEAD_MODULES - {"classifier"} if body in _BODIES else HEAD_MODULES))


def training_wrapper_prefix(names: Collection[str]) -> str:
    """Return the prefix that nearly all names have if a wrapper, and not the model itself, was saved."""
    for prefix in _TRAINING_WRAPPERS:
        if 4 * sum(name.startswith(prefix) for name in names) > 3 * len(names):
            return prefix
    return ""


def guess_wrapper_prefix(matrix_names: Collection[str], *, is_wrapped: bool) -> str:
    """The usual attributes that lead to nearly every matrix. `is_wrapped`: the first is one whatever its name."""
    wrapper = ""
    while True:
        below = [name.removeprefix(wrapper) for name in matrix_names if name.startswith(wrapper)]
        counts = Counter(name.partition(".")[0] for name in below if name.count(".") > 1)
        first, count = next(iter(counts.most_common(1)), ("", 0))
        plausible = first in _USUAL_WRAPPERS or (is_wrapped and not wrapper and count == len(below))
        if not count or not plausible or count * 4 < len(below) * 3 or _has_head(first, modules_under("", below)):
            return wrapper
        wrapper += f"{first}."
