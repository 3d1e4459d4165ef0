"""Builds real models on the meta device, from configs of several sizes and options."""

import copy
import json
import random
import re
from collections import defaultdict

import torch
from torch import nn
from transformers.initialization import no_init_weights

_DEPTH = re.compile(r"(num_|n_)(\w+_)?layers?|(en|de)coder_layers|depth")
_WIDTH = re.compile(r".*(size|dim|rank|channels|experts|heads?|embeddings|positions)|d_\w+|n_embd|n_inner")
_LAYERS = 5
_OPTION_VARIANTS = 6
PATTERNS = {
    "fp32_always": "_keep_in_fp32_modules_strict",
    "fp32_under_fp16": "_keep_in_fp32_modules",
    "optional": "_keys_to_ignore_on_load_missing",
    "ignored": "_keys_to_ignore_on_load_unexpected",
}


def _real_config(config_class, config):
    return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(config)))


def real_facts(model_class, config_class, config):
    """Build a model, and return what the table has to know about it."""
    with torch.device("meta"), no_init_weights():
        model = model_class(_real_config(config_class, config))
    model.tie_weights()
    state = model.state_dict(keep_vars=True)
    names_by_tensor = defaultdict(list)
    for name, tensor in state.items():
        names_by_tensor[id(tensor)].append(name)
    modules = dict(model.named_modules(remove_duplicate=False))
    return {
        "shapes": {name: tuple(tensor.shape) for name, tensor in state.items()},
        "parameters": [name for name, _ in model.named_parameters()],
        "ties": sorted(sorted(names) for names in names_by_tensor.values() if len(names) > 1),
        "layer_norms": [name for name in state if isinstance(modules.get(name.rpartition(".")[0]), nn.LayerNorm)],
        "unsaved": sorted(model._keys_to_ignore_on_save or ()),
        **{key: sorted(getattr(model, attribute) or ()) for key, attribute in PATTERNS.items()},
    }


def _shallow(config):
    """Return a config with few layers. Lists with an entry for each layer keep every kind of entry."""
    depths = {value for key, value in config.items() if type(value) is int and _DEPTH.fullmatch(key)}
    result = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = _shallow(value)
        elif isinstance(value, list) and len(value) in depths and len(value) > _LAYERS:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            value = (kinds * _LAYERS)[:_LAYERS]
        elif type(value) is int and _DEPTH.fullmatch(key):
            value = min(value, _LAYERS)
        if key not in ("out_features", "out_indices", "stage_names", "per_layer_config"):  # These depend on the depth.
            result[key] = value
    return result


def _completed(config):
    """Return a config with values for the keys whose default, None, is one that the model cannot be built with."""
    heads, layers = config.get("num_attention_heads"), config.get("num_hidden_layers") or 0
    values = {"num_key_value_heads": heads, "head_dim": 8, "num_experts_per_tok": 2, "vocab_size": 200_000}
    values |= {"layer_types": ["full_attention"] * layers, "vocabulary_map": {}, "prediction_length": 4}
    values |= {key: 4 for key in config if re.search("experts|intermediate_size", key) and key not in values}
    result = {key: _completed(value) if isinstance(value, dict) else value for key, value in config.items()}
    return result | {key: value for key, value in values.items() if result.get(key, 0) is None}


def _varied(config, generator, size_share, option_share):
    """Return a config in which a share of the sizes is larger, and a share of the options is changed or left out."""
    result = {}
    for key, value in config.items():
        changes_option = generator.random() < option_share and key != "model_type"
        if isinstance(value, dict) and key.endswith("config"):
            value = _varied(value, generator, size_share, option_share)
        elif type(value) is int and _WIDTH.fullmatch(key) and generator.random() < size_share:
            value *= 2 if "head" in key else generator.choice([2, 4, 6])
        elif changes_option and type(value) is bool:
            value = not value
        elif changes_option and type(value) is int and value <= _LAYERS and not _DEPTH.fullmatch(key):
            value = generator.choice([0, 1, 2, 3])
        elif changes_option and value is None and _WIDTH.fullmatch(key):
            value = 8
        elif changes_option and isinstance(value, list) and generator.random() < 0.5:
            continue
        result[key] = value
    return result


def build_samples(config_class, classes):
    """Return real builds, each as a class's name, a config and the model's facts.

    Every class is built with other sizes than the default ones. The first class is also built from the default
    config, both in full and with every key left out, and from configs with other options.
    """
    generator, samples = random.Random(config_class.model_type), []

    def build_first(name, configs):
        for config in configs:
            try:
                samples.append((name, config, real_facts(classes[name], config_class, config)))
                return config
            except Exception:  # Transformers rejects a config with errors of any type.
                continue
        return None

    try:
        default = json.loads(config_class().to_json_string())
    except Exception:
        return []
    shallow, resized = _shallow(default), None
    for name in classes:
        candidates = [_varied(shallow, generator, share, 0) for share in (0.8, 0.6, 0.4, 0.2)]
        is_first = resized is None
        resized = (
            build_first(name, [*([] if is_first else [resized]), *candidates, shallow, default, _completed(shallow)])
            or resized
        )
        if is_first and resized:
            if build_first(name, [default]):
                samples.append((name, {"model_type": config_class.model_type}, samples[-1][2]))
            for _ in range(_OPTION_VARIANTS):
                build_first(name, [_varied(resized, generator, 0.1, share) for share in (0.5, 0.3, 0.15)])
    return samples


def built_in_fp32(model_class, config_class, config):
    """Return patterns for the tensors that a constructor makes in fp32 although the model's type is bfloat16."""
    with torch.device("meta"), no_init_weights():
        model = model_class._from_config(_real_config(config_class, config), dtype=torch.bfloat16)
    names = [name for name, tensor in model.state_dict().items() if tensor.dtype == torch.float32]
    return sorted({re.sub(r".*\.\d+\.(?=.*\.)|.*\.\d+(?=\.)", "", name) for name in names} - {".weight", ".bias"})
