"""Restores the order of a model's parameters, which safetensors and DCP do not keep.

The table of families has the order in one release of Transformers. Parameters of one shape have changed places
between releases, and a wrong guess would go unnoticed. So the order counts as known only for a config that this
release saved, and for the families that were compared across releases.
"""

import re
from collections.abc import Collection

from shardmend.models.config_match import match_config
from shardmend.models.families import Config, expected_model, is_from_table_release, model_classes

_STABLE_FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma3_text"),
    *("phi", "gpt2", "gpt_neox", "opt", "falcon", "bert"),
)
"""Each of these has the same order in Transformers 4.31 to 5.27, apart from Falcon's sequential form."""
_PEFT_MODULES = ("base_layer", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
_PEFT_NAME = re.compile(
    rf"(?P<module>.*)\.(?:(?P<part>{'|'.join(_PEFT_MODULES)})(?P<rest>\..*)?"
    r"|(?P<copy>original_module|modules_to_save\.[^.]+)(?P<inner>\..*))"
)


def is_order_known(config: Config) -> bool:
    """Return whether the release that saved a config defines the model's parameters in the table's order."""
    if config.get("auto_map"):
        return False
    is_sequential_falcon = config.get("model_type") == "falcon" and not config.get("parallel_attn", True)
    return is_from_table_release(config) or (config.get("model_type") in _STABLE_FAMILIES and not is_sequential_falcon)


def _without_peft(name: str) -> str:
    """Return the name of the base model's tensor that a name of a PEFT model belongs to."""
    peft = _PEFT_NAME.fullmatch(name)
    if peft is None:
        return name
    if peft["part"] == "base_layer":
        return peft["module"] + (peft["rest"] or "")
    return peft["module"] + (peft["inner"] or ".weight")


def in_module_order(config: Config | None, names: Collection[str]) -> list[str] | None:
    """Return the names in the order of `named_parameters`, or None if the family or any name's position is unknown."""
    if not config or not is_order_known(config):
        return None
    base_names = {name: _without_peft(name) for name in names}
    match = match_config(config, dict.fromkeys(base_names.values()))
    if match is None or not all(name in match.live_names for name in base_names.values()):
        return None
    model = match.model
    positions: dict[str, int] = {}
    for position, name in enumerate(model.tensors):
        positions.setdefault(model.ties.get(name, name), position)

    def position_of(name: str) -> tuple[int, int, int, str, bool]:
        live_name, peft = match.live_names[base_names[name]], _PEFT_NAME.fullmatch(name)
        own = positions[model.ties.get(live_name, live_name)]
        if peft is None:
            return own, 0, 0, "", False
        # PEFT puts a module and what it adds to that module where the module was.
        module = live_name.removesuffix(base_names[name].removeprefix(peft["module"])) + "."
        first = next(index for index, other in enumerate(model.tensors) if other.startswith(module))
        if peft["part"] in (None, "base_layer"):
            return first, int(str(peft["copy"]).startswith("modules_to_save")), own, "", False
        return first, _PEFT_MODULES.index(peft["part"]), 0, name.rpartition(".")[0], name.endswith(".bias")

    return sorted(names, key=position_of)


def has_known_modules(names: Collection[str]) -> bool:
    """Return whether a model without a config consists only of the modules of one of the common dense families."""
    modules = {part for name in names for part in _without_peft(name).split(".")[-3:] if not part.isdigit()}
    for model_type in _STABLE_FAMILIES:
        config = {"model_type": model_type, "num_hidden_layers": 1}
        models = filter(None, (expected_model(config, class_name) for class_name in model_classes(config)))
        known = {part for model in models for name in model.tensors for part in name.split(".")}
        if modules <= known | {"base_model", "model", "bias", "embed_out"}:
            return True
    return False
