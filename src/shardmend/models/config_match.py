"""Finding the model that a config describes among a checkpoint's names."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from shardmend.models.families import Config, parameters_from_config
from shardmend.models.names import is_adapter_name
from shardmend.models.ties import ties_embeddings
from shardmend.models.wrappers import HEAD_MODULES, dominant_prefixes, prefix_splits
from shardmend.tensors.chunks import Shape

_REBUILT = (".position_ids", ".rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")
_NUMBER = re.compile(r"\.\d+\.")


class ConfigMatch(NamedTuple):
    """All names here are the checkpoint's."""

    wrapper: str
    """What stands before the model's own names, such as Lightning's `model.`."""
    shapes: dict[str, Shape]
    """What the config asks of each name that is there or should be."""
    missing: list[str]
    unexpected: list[str]
    """Tensors that the config's model does not have."""
    extra_modules: list[str]
    """Tensors beside the body that are none of Transformers' heads."""
    embedding: str
    head: str | None
    """The output embedding's name, there or not. None for a bare body."""
    has_extra_layers: bool
    """Whether some of `foreign` are layers beyond the number that the config gives."""


def find_body_prefixes(config: Config, names: Collection[str]) -> list[str]:
    """Each prefix under which a good part of the config's model lies."""
    blueprint = parameters_from_config(config)
    if blueprint is None or any(map(is_adapter_name, names)):
        return []
    return dominant_prefixes(
        Counter(prefix for name in names for prefix, rest in prefix_splits(name) if rest in blueprint.body)
    )


def match_config(config: Config, names: Collection[str]) -> ConfigMatch | None:
    """None if the family is unknown, or if the names hold its model not exactly once."""
    blueprint, roots = parameters_from_config(config), find_body_prefixes(config, names)
    if blueprint is None or len(roots) != 1:
        return None
    root = wrapper = roots[0]
    # The question-answering classes call the body `transformer`, whatever the family.
    for body in (blueprint.family.backbone, "transformer"):
        outer = root.removesuffix(f"{body}.")
        if f".{root}".endswith(f".{body}.") and (
            body == blueprint.family.backbone or f"{outer}qa_outputs.weight" in names
        ):
            wrapper = outer
    shapes = {_spelling(root + name, names): shape for name, shape in blueprint.body.items()}
    embedding = root + blueprint.embedding
    missing = [name for name in shapes if name not in names]
    foreign = [
        name
        for name in names
        if name.startswith(root) and name not in shapes and ".pooler." not in f".{name}" and not is_rebuilt_buffer(name)
    ]
    if config.get("auto_map") and foreign:  # the model's own code decides what it has
        return None
    head = None
    outside = [name for name in names if name.startswith(wrapper) and not name.startswith(root)]
    if blueprint.family.head and root != wrapper:
        spellings = (wrapper + blueprint.family.head, f"{wrapper}lm_head.weight")
        head = next((name for name in spellings if name in names), spellings[0])
        if head in names:
            shapes[head] = shapes[embedding]
        elif is_language_model(config) and not ties_embeddings(config):
            shapes[head] = shapes[embedding]
            missing.append(head)
            foreign += [name for name in outside if not name.endswith("lm_head.bias")]
    patterns = {_NUMBER.sub("#", name) for name in shapes}
    surplus_layers = any(_NUMBER.sub("#", name) in patterns for name in foreign)
    beside = [name for name in outside if name.removeprefix(wrapper).partition(".")[0] not in HEAD_MODULES]
    return ConfigMatch(wrapper, shapes, missing, foreign, beside, embedding, head, surplus_layers)


def _spelling(name: str, names: Collection[str]) -> str:
    """The first BERT files call a norm's parameters gamma and beta, and Transformers still loads them."""
    old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return old if old in names else name


def ignored_weights(model: ConfigMatch) -> list[str]:
    """Return the tensors inside the model's body that its stock class does not have."""
    return [name for name in model.unexpected if ".crossattention." not in name and ".ln_cross_attn." not in name]


def is_language_model(config: Config) -> bool:
    classes = config.get("architectures")
    return isinstance(classes, list) and any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in classes)


def is_rebuilt_buffer(name: str) -> bool:
    """Masks and tables that old releases of Transformers saved, and that every release makes for itself."""
    return name.endswith(_REBUILT)
