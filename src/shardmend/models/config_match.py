"""Compares the names of a checkpoint's tensors with those of the model that a config describes."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from shardmend.models.families import Config, parameters_from_config
from shardmend.models.names import is_adapter_name
from shardmend.models.ties import ties_embeddings
from shardmend.models.wrappers import HEAD_MODULES, dominant_prefixes, prefix_splits
from shardmend.tensors.chunks import Shape

_REBUILT_BUFFERS = (".position_ids", ".rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")
_LAYER_INDEX = re.compile(r"\.\d+\.")


class ConfigMatch(NamedTuple):
    """Holds the result of `match_config`. All names are spelled as in the checkpoint."""

    wrapper: str
    """The prefix before the model's own names, such as Lightning's `model.`."""
    shapes: dict[str, Shape]
    """The expected shape of each parameter, whether or not the checkpoint has it."""
    missing: list[str]
    unexpected: list[str]
    """The tensors that the config's model does not have."""
    extra_modules: list[str]
    """The tensors outside the model's body that belong to none of Transformers' heads."""
    embedding: str
    head: str | None
    """The output embedding's name, whether or not the checkpoint has it. None for a body without a head."""
    has_extra_layers: bool
    """Whether some of `unexpected` are layers beyond the number that the config gives."""


def find_body_prefixes(config: Config, names: Collection[str]) -> list[str]:
    """Return each prefix under which the names include a large part of the config's model."""
    expected = parameters_from_config(config)
    if expected is None or any(map(is_adapter_name, names)):
        return []
    return dominant_prefixes(
        Counter(prefix for name in names for prefix, rest in prefix_splits(name) if rest in expected.body)
    )


def match_config(config: Config, names: Collection[str]) -> ConfigMatch | None:
    """Compare the names with the config's model. Return None unless its family is known and it occurs exactly once."""
    expected, prefixes = parameters_from_config(config), find_body_prefixes(config, names)
    if expected is None or len(prefixes) != 1:
        return None
    body = prefixes[0]
    wrapper = _wrapper_around(body, expected.family.backbone, names)
    shapes = {_stored_spelling(body + name, names): shape for name, shape in expected.body.items()}
    embedding = body + expected.embedding
    missing = [name for name in shapes if name not in names]
    unexpected = [
        name
        for name in names
        if name.startswith(body) and name not in shapes and ".pooler." not in f".{name}" and not is_rebuilt_buffer(name)
    ]
    if config.get("auto_map") and unexpected:  # the model's own code decides which parameters it has
        return None
    head = None
    outside_body = [name for name in names if name.startswith(wrapper) and not name.startswith(body)]
    if expected.family.head and body != wrapper:
        spellings = (wrapper + expected.family.head, f"{wrapper}lm_head.weight")
        head = next((name for name in spellings if name in names), spellings[0])
        if head in names:
            shapes[head] = shapes[embedding]
        elif is_language_model(config) and not ties_embeddings(config):
            shapes[head] = shapes[embedding]
            missing.append(head)
            unexpected += [name for name in outside_body if not name.endswith("lm_head.bias")]
    layer_patterns = {_LAYER_INDEX.sub("#", name) for name in shapes}
    has_extra_layers = any(_LAYER_INDEX.sub("#", name) in layer_patterns for name in unexpected)
    extra_modules = [name for name in outside_body if name.removeprefix(wrapper).partition(".")[0] not in HEAD_MODULES]
    return ConfigMatch(wrapper, shapes, missing, unexpected, extra_modules, embedding, head, has_extra_layers)


def _wrapper_around(body: str, backbone: str, names: Collection[str]) -> str:
    """Return the body's prefix without the attribute that holds the body."""
    # The question-answering classes call the body `transformer`, whatever the family.
    outer = body.removesuffix("transformer.")
    if f".{body}".endswith(".transformer.") and f"{outer}qa_outputs.weight" in names:
        return outer
    return body.removesuffix(f"{backbone}.") if f".{body}".endswith(f".{backbone}.") else body


def _stored_spelling(name: str, names: Collection[str]) -> str:
    # The first BERT files call a norm's parameters gamma and beta, and Transformers still loads them.
    legacy = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return legacy if legacy in names else name


def ignored_weights(model: ConfigMatch) -> list[str]:
    """Return the tensors that `from_pretrained` would drop, because the config's model class does not have them."""
    return [name for name in model.unexpected if ".crossattention." not in name and ".ln_cross_attn." not in name]


def is_language_model(config: Config) -> bool:
    """Return whether the config names a class with a language-modelling head."""
    classes = config.get("architectures")
    return isinstance(classes, list) and any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in classes)


def is_rebuilt_buffer(name: str) -> bool:
    """Return whether this is a mask or table that old releases of Transformers saved, and every release recomputes."""
    return name.endswith(_REBUILT_BUFFERS)
