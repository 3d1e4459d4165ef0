"""Decides which parameters the Trainer applies weight decay to.

Transformers 5 exempts a parameter if its name has one of a few words, or if it lies in an `nn.LayerNorm`. Earlier
releases also went by other classes. A checkpoint does not record any module's class, but the table of families does.
"""

import re
from collections.abc import Mapping

from shardmend.models.config_match import match_config
from shardmend.models.families import Config
from shardmend.models.names import is_adapter_name
from shardmend.tensors.chunks import Shape

_NORM_BY_NAME = re.compile(r"layernorm|rmsnorm|(^|[._])norm($|\.)")


def decayed_by_name(shapes: Mapping[str, Shape], config: Config | None) -> dict[str, bool | None]:
    """Return whether the Trainer decays each parameter, or None where that depends on a class that is unknown."""
    config = config or {}
    is_from_4 = str(config.get("transformers_version")).startswith("4.")
    match = None if config.get("auto_map") else match_config(config, [n for n in shapes if not is_adapter_name(n)])
    kinds = {name: match.model.tensors[live].module_kind for name, live in match.live_names.items()} if match else {}

    def is_decayed(name: str) -> bool | None:
        if "bias" in name.lower() or kinds.get(name) == "LayerNorm":
            return False
        if _NORM_BY_NAME.search(name.lower()):
            return None if is_from_4 else False
        if name in kinds and not is_from_4:
            return True
        module, _, attribute = name.rpartition(".")
        is_shaped_like_norm = len(shapes[name]) == 1 or shapes.get(f"{module}.bias") == shapes[name]
        may_be_norm = attribute == "weight" and is_shaped_like_norm and ".lora_" not in name
        return None if may_be_norm else True

    return {name: is_decayed(name) for name in shapes}
