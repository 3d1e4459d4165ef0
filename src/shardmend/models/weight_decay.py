"""Decides which parameters the Trainer applies weight decay to, as far as names and shapes prove it.

Transformers 5 exempts a parameter from weight decay if its name has one of a few words, or if it lies in an
`nn.LayerNorm`. Earlier releases also went by other classes. A checkpoint does not record any module's class.
"""

import re
from collections.abc import Mapping

from shardmend.models.families import Config
from shardmend.tensors.chunks import Shape

LAYER_NORM_FAMILIES = ("bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "opt")
"""Every norm in these is an `nn.LayerNorm`."""

_NORM_BY_NAME = re.compile(r"layernorm|rmsnorm|(^|[._])norm($|\.)")
_SHORT_NORM = re.compile(r"(^|\.)ln_\w+\.")


def is_decayed(name: str, shapes: Mapping[str, Shape], config: Config | None) -> bool | None:
    """Return whether the Trainer applies weight decay to a parameter, or None if that depends on its module's class."""
    config, lowered = config or {}, name.lower()
    if "bias" in lowered:
        return False
    is_named_as_norm = _NORM_BY_NAME.search(lowered) is not None
    has_layer_norms = config.get("model_type") in LAYER_NORM_FAMILIES and not config.get("auto_map")
    if has_layer_norms and (is_named_as_norm or _SHORT_NORM.search(name)):
        return False
    if is_named_as_norm:
        return None if str(config.get("transformers_version")).startswith("4.") else False
    module, _, attribute = name.rpartition(".")
    is_shaped_like_norm = len(shapes[name]) == 1 or shapes.get(f"{module}.bias") == shapes[name]
    may_be_norm = attribute == "weight" and is_shaped_like_norm and ".lora_" not in name
    return None if may_be_norm else True
