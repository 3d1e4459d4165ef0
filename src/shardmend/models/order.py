"""Knows the order in which a family's modules define their parameters, which safetensors and DCP do not keep.

Each order is the same in Transformers 4.31 to 5.27. Gemma 2's norms, and those of Falcon's sequential form,
were reordered between those releases. They all have one shape, so a wrong guess would go unnoticed: both are left out.
"""

import re
from collections.abc import Collection
from itertools import pairwise

from shardmend.models.families import Config

_LAYER_INDEX = re.compile(r"[0-9]{1,9}")
_LLAMA = (
    "embed_tokens layers norm self_attn mlp input_layernorm post_attention_layernorm pre_feedforward_layernorm "
    "post_feedforward_layernorm q_proj k_proj v_proj o_proj qkv_proj q_norm k_norm gate_proj up_proj gate_up_proj "
    "down_proj"
)
_ORDERS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma3_text"), _LLAMA),
    "phi": "embed_tokens layers final_layernorm self_attn mlp input_layernorm q_proj k_proj v_proj dense q_layernorm "
    "k_layernorm fc1 fc2",
    "gpt2": "wte wpe h ln_f ln_1 attn ln_2 mlp c_attn c_fc c_proj",
    "gpt_neox": "embed_in layers final_layer_norm input_layernorm post_attention_layernorm attention mlp "
    "query_key_value dense dense_h_to_4h dense_4h_to_h",
    "opt": "embed_tokens embed_positions project_out project_in self_attn self_attn_layer_norm fc1 fc2 "
    "final_layer_norm layers k_proj v_proj q_proj out_proj",
    "falcon": "word_embeddings h ln_f self_attention mlp ln_attn ln_mlp input_layernorm query_key_value dense "
    "dense_h_to_4h dense_4h_to_h",
    "bert": "embeddings encoder pooler word_embeddings position_embeddings token_type_embeddings attention self "
    "intermediate output query key value dense LayerNorm",
}
"""Only the order among the children of one module matters."""
_IN_ANY_FAMILY = (
    "model transformer gpt_neox bert lm_head embed_out score classifier qa_outputs weight bias base_layer lora_A "
    "lora_B lora_embedding_A lora_embedding_B lora_magnitude_vector original_module modules_to_save"
)


def in_module_order(config: Config | None, names: Collection[str]) -> list[str] | None:
    """Return the names in the order of `named_parameters`, or None if the family or any name's position is unknown."""
    order = _ORDERS.get(str((config or {}).get("model_type")))
    if order is None or (config or {}).get("auto_map"):
        return None
    positions = {module: position for position, module in enumerate(f"{order} {_IN_ANY_FAMILY}".split())}

    def position_of(module: str) -> int:
        return int(module) if _LAYER_INDEX.fullmatch(module) else positions.get(module, -1)

    paths = sorted((name.split(".") for name in names), key=lambda path: [(position_of(part), part) for part in path])
    for first, second in pairwise(paths):
        siblings = next((pair for pair in zip(first, second, strict=False) if pair[0] != pair[1]), ("", ""))
        if min(map(position_of, siblings)) < 0:
            return None
    return [".".join(path) for path in paths]


def has_known_modules(names: Collection[str]) -> bool:
    """Return whether a model consists only of the modules of one family whose order is known."""
    return any(in_module_order({"model_type": model_type}, names) is not None for model_type in _ORDERS)
