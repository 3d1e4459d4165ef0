"""Finding the model that a config describes among a checkpoint's names."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from shardmend.architectures.families import Config, blueprint_of
from shardmend.architectures.ties import ties_embeddings
from shardmend.tensors.names import is_adapter_name
from shardmend.tensors.pieces import Shape

_OPTIONAL_PARTS = ("pooler.", "position_ids", "inv_freq", "attn.bias", "attention.bias", "masked_bias")
_NUMBER = re.compile(r"\.\d+\.")
_STRUCTURAL = frozenset({"encoder", "decoder", "layers", "layer", "h", "blocks"})


class Fit(NamedTuple):
    """All names here are the checkpoint's."""

    wrapper: str
    """What stands before the model's own names, such as Lightning's `model.`."""
    shapes: dict[str, Shape]
    """What the config asks of each name that is there or should be."""
    missing: list[str]
    foreign: list[str]
    """Tensors that the config's model does not have."""
    embedding: str
    head: str | None
    """The output embedding's name, there or not. None for a bare body."""
    surplus_layers: bool
    """Whether some of `foreign` are layers beyond the number that the config gives."""


def roots_of(config: Config, names: Collection[str]) -> list[str]:
    """Each prefix under which a good part of the config's model lies."""
    blueprint = blueprint_of(config)
    if blueprint is None or any(map(is_adapter_name, names)):
        return []
    hits: Counter[str] = Counter()
    for name in names:
        starts = [0, *(index + 1 for index, char in enumerate(name) if char == ".")]
        hits.update(name[:start] for start in starts[:16] if name[start:] in blueprint.body)
    most = max(hits.values(), default=0)
    return [root for root, count in hits.items() if count * 2 > most]


def fit(config: Config, names: Collection[str]) -> Fit | None:
    """None if the family is unknown, or if the names hold its model not exactly once."""
    blueprint, roots = blueprint_of(config), roots_of(config, names)
    if blueprint is None or len(roots) != 1:
        return None
    root, backbone = roots[0], f"{blueprint.family.backbone}."
    wrapper = root.removesuffix(backbone) if f".{root}".endswith(f".{backbone}") else root
    shapes = {_spelling(root + name, names): shape for name, shape in blueprint.body.items()}
    embedding = root + blueprint.embedding
    missing = [name for name in shapes if name not in names]
    foreign = [
        name
        for name in names
        if name.startswith(root) and name not in shapes and not any(part in name for part in _OPTIONAL_PARTS)
    ]
    if config.get("auto_map") and foreign:  # the model's own code decides what it has
        return None
    head = None
    if blueprint.family.head and root != wrapper:
        spellings = (wrapper + blueprint.family.head, f"{wrapper}lm_head.weight")
        head = next((name for name in spellings if name in names), spellings[0])
        if head in names:
            shapes[head] = shapes[embedding]
        elif is_language_model(config) and not ties_embeddings(config):
            shapes[head] = shapes[embedding]
            missing.append(head)
            beside = (name for name in names if name.startswith(wrapper) and not name.startswith(root))
            foreign += [name for name in beside if not name.endswith("lm_head.bias")]
    patterns = {_NUMBER.sub("#", name) for name in shapes}
    surplus_layers = any(_NUMBER.sub("#", name) in patterns for name in foreign)
    return Fit(wrapper, shapes, missing, foreign, embedding, head, surplus_layers)


def _spelling(name: str, names: Collection[str]) -> str:
    """The first BERT files call a norm's parameters gamma and beta, and Transformers still loads them."""
    old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return old if old in names else name


def is_language_model(config: Config) -> bool:
    classes = config.get("architectures")
    return isinstance(classes, list) and any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in classes)


def common_wrapper(matrix_names: Collection[str]) -> str:
    """For an unknown family: the attributes that lead to every matrix. A live model's head always ends them."""
    paths = [name.split(".")[:-2] for name in matrix_names]
    shared = []
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1 or parts[0] in _STRUCTURAL or parts[0].isdigit():
            break
        shared.append(parts[0])
    return "".join(f"{part}." for part in shared)
