"""Knows how PEFT names the tensors of its methods, in the live model and in `adapter_model.safetensors`.

A live name has the adapter's own name after the attribute that holds the tensor, as in `q_proj.lora_A.default.weight`.
Saving removes it. `tools/peft_attributes.py` derives the table of those attributes from PEFT.
"""

import json
import re
from functools import cache
from importlib.resources import files

DEFAULT_ADAPTER = "default"
PROMPT_ENCODER = re.compile(r"(?P<owner>(?:.*\.)?)prompt_encoder\.(?P<adapter>[^.]+)\.(?P<tensor>.+)", re.DOTALL)
"""Matches the live name of a tensor that a prompt learning method has added."""
SAVED_PROMPT_NAMES = {
    "embedding.weight": "prompt_embeddings",
    "prefix_task_cols": "prefix_task_cols",
    "prefix_task_rows": "prefix_task_rows",
}
"""What PEFT calls the tensors of a prompt encoder that it saves unchanged."""

_MODULE_COPIES = "modules_to_save"
_MAGNITUDE = "lora_magnitude_vector"
_WITHOUT_ADAPTER_NAME = frozenset(
    {*SAVED_PROMPT_NAMES.values(), "adaption_prompt", "adaption_gate", "internal_xlora_classifier", "shira_indices"}
)
_PROMPT_TABLES = (*SAVED_PROMPT_NAMES, "trainable_embedding")


@cache
def _table() -> dict[str, dict[str, list[str]]]:
    data = files(__package__).joinpath("peft_attributes.json").read_bytes()
    table: dict[str, dict[str, list[str]]] = json.loads(data)
    return table


@cache
def _attributes(*kinds: str) -> frozenset[str]:
    return frozenset(attribute for method in _table().values() for kind in kinds for attribute in method[kind])


def is_known_method(peft_type: object) -> bool:
    """Return whether the table has the method that an adapter config's `peft_type` names."""
    return isinstance(peft_type, str) and peft_type in _table()


def adapter_attribute(name: str) -> str | None:
    """Return the part of a live or saved name that shows it to be an adapter's, such as `lora_A`, or None."""
    attributes = _attributes("tensors", "modules")
    for part in name.split("."):
        if part in attributes or part in _WITHOUT_ADAPTER_NAME:
            return part
        if part == "prompt_encoder" and (match := PROMPT_ENCODER.fullmatch(name)) and match["tensor"] in _PROMPT_TABLES:
            return part
    return None


def split_adapter_name(name: str) -> tuple[str, str | None]:
    """Return the name under which PEFT saves a live model's tensor, and the name of the adapter that it belongs to.

    A name that is saved already, or that is the base model's, is returned unchanged and with no adapter.
    """
    parts, attributes = name.split("."), _attributes("tensors", "modules")
    index = next((index for index, part in enumerate(parts) if part in attributes or part == _MODULE_COPIES), None)
    if index is None or index + 1 == len(parts):
        return name, None
    module, (attribute, adapter, *rest) = parts[:index], parts[index:]
    if attribute == _MODULE_COPIES:
        return (".".join(module + rest), adapter) if rest else (name, None)
    if rest == [DEFAULT_ADAPTER]:  # FRoD puts the kind of layer before the adapter's name
        return ".".join(parts[:-1]), DEFAULT_ADAPTER
    has_adapter_name = bool(rest) or attribute in _attributes("tensors") or attribute == _MAGNITUDE
    if adapter in ("weight", "bias") or (adapter.isdigit() and not attribute.startswith("lora_")):
        has_adapter_name = False
    if not has_adapter_name:
        return name, None
    if attribute == _MAGNITUDE:
        rest = []
    elif attribute in _table()["SHADOW"]["modules"]:  # it saves every adapter under the default name
        rest = [DEFAULT_ADAPTER, *rest]
    return ".".join([*module, attribute, *rest]), adapter


def insert_adapter_name(saved_name: str) -> str:
    """Return the live name that the default adapter has for one of its saved tensors."""
    attribute = adapter_attribute(saved_name)
    if attribute not in _attributes("tensors", "modules"):
        return saved_name
    module, _, rest = saved_name.rpartition(f".{attribute}")
    if attribute == _MAGNITUDE and not rest:
        rest = ".weight"
    return f"{module}.{attribute}.{DEFAULT_ADAPTER}{rest}"
