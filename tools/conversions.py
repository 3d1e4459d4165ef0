"""Write the table of the conversions between live and saved weights: `python tools/conversions.py`.

The rules come from the conversion mapping of the installed Transformers. They also apply to a model inside another
one, so each class that may contain such a model is built on the meta device, to see where its sub-models are. That
takes about a minute. A test fails when the table is stale.
"""

import contextlib
import importlib
import json
import logging
import re
import warnings
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel, conversion_mapping
from transformers import core_model_loading as loading
from transformers.models.auto import modeling_auto

from shardmend.models.conversion_rules import outer_module

TABLE = Path(__file__).parents[1] / "src/shardmend/models/conversions.json"
MAPPING = conversion_mapping._build_checkpoint_conversion_mapping()
MAX_LAYERS = 4


def describe_operation(operation, live_patterns):
    """Return one of Transformers' loading operations as a list of shardmend's."""
    match operation:
        case loading.MergeModulelist():
            return [{"kind": "stack", "axis": operation.dim}]
        case loading.Concatenate():
            return [{"kind": "concatenate", "axis": operation.dim, "count_key": operation.num_shards_attribute}]
        case loading.Chunk():
            return [{"kind": "split", "axis": operation.dim, "count_key": operation.num_shards_attribute}]
        case loading.Split():
            return [{"kind": "split", "axis": operation.dim, "needs_shapes": True}]
        case loading.Transpose():
            axes = {"axis": operation.dim0, "other_axis": operation.dim1}
            return [{"kind": "transpose", **axes, "needs_shapes": operation.check_dims}]
        case loading.Interleave():
            return [{"kind": "permute", "axis": operation.dim, "inverse": operation.inverse}]
        case loading.PermuteForRope():
            names = operation.permute_layer_names or [""]
            skipped = [index for index, live in enumerate(live_patterns) if not any(name in live for name in names)]
            heads = {"count_key": "num_attention_heads", "config_key": operation.subconfig_key}
            return [{"kind": "permute", "inverse": operation.inverse, "skipped": skipped, **heads}]
        case loading.ErnieFuseAndSplitTextVisionExperts(stack_dim=0):
            return [{"kind": "stack in groups", "axis": operation.concat_dim}]
    return [{"kind": type(operation).__name__}]


def describe_direction(transform):
    """Return the patterns that a transform matches, each as a complete regular expression, and what replaces them."""
    patterns = [pattern.replace("*.", r"(?P<index>\d+)\.") for pattern in transform.source_patterns]
    patterns = [pattern + r"(?!\w)" if pattern[-1].isalnum() else pattern for pattern in patterns]
    return [patterns, transform.target_patterns]


def without_defaults(fields):
    """Return a dict without its empty values, which the reader supplies."""
    return {key: value for key, value in fields.items() if value}


def describe_rule(transform):
    """Return one rule in both directions."""
    operations = getattr(transform, "operations", [])
    described = [each for operation in operations for each in describe_operation(operation, transform.target_patterns)]
    rule = {
        "load": describe_direction(transform),
        "save": describe_direction(transform.reverse_transform()),
        "operations": [without_defaults(operation) for operation in described],
        "is_optional": isinstance(transform, loading.PrefixChange),
        "is_pairwise": isinstance(transform, loading.GroupWeightRename),
        "offset": getattr(transform, "offset", 0),
    }
    return without_defaults(rule)


def describe_rules():
    """Return the rules by class name or model type. A list that occurred before is given as the earlier key."""
    rules, first_keys = {}, {}
    for key, transforms in sorted(MAPPING.items()):
        described = [describe_rule(each) for each in transforms if not isinstance(each, loading.LayerPairCollapse)]
        first_key = first_keys.setdefault(json.dumps(described), key)
        rules[key] = described if first_key == key else first_key
    return rules


def relevant_classes():
    """Yield the model classes of every family that has rules, sub-models or weights that are never saved."""
    folders = {
        config_class.__module__.split(".")[2]
        for model_type, config_class in CONFIG_MAPPING.items()
        if model_type in MAPPING or config_class.sub_configs
    }
    # A model type with rules may borrow the classes of a family that has none.
    listed = MAPPING.keys() | {name for key, name in modeling_auto.MODEL_MAPPING_NAMES.items() if key in MAPPING}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = path.read_text("utf-8")
        names = re.findall(r"^class (\w+)", source, re.MULTILINE)
        if path.parent.name in folders or listed.intersection(names) or "_keys_to_ignore_on_save" in source:
            with contextlib.suppress(ImportError):  # it needs an optional package
                module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
                for name in names:
                    member = getattr(module, name)
                    is_model = issubclass(member, PreTrainedModel) and "PreTrained" not in name
                    if is_model and getattr(member.config_class, "model_type", None):
                        yield member


def sub_configs(config):
    """Return the configs directly inside a config, by key."""
    return {key: value for key, value in vars(config).items() if isinstance(value, PreTrainedConfig)}


def with_few_layers(config):
    """Cut the number of layers, which is what building a model spends its time on."""
    for key in ("num_hidden_layers", "num_layers", "depth", "encoder_layers", "decoder_layers"):
        if isinstance(vars(config).get(key), int):
            setattr(config, key, min(vars(config)[key], MAX_LAYERS))
    for sub_config in sub_configs(config).values():
        with_few_layers(sub_config)
    return config


def build(model_class):
    """Return a model on the meta device, or None if no default config gives one."""
    config_class = model_class.config_class
    for make_config in (
        lambda: with_few_layers(config_class()),
        config_class,
        lambda: config_class(**{key: {"model_type": "bert"} for key in config_class.sub_configs}),
    ):
        with contextlib.suppress(Exception):
            config = make_config()
            with torch.device("meta"):
                return model_class(config)
    return None


def tolerate_failures(module_class=torch.nn.Module):
    """Let Transformers' modules stay half built where they fail, for want of a setting or of an optional package."""
    for subclass in module_class.__subclasses__():
        tolerate_failures(subclass)
    if module_class.__module__.startswith("transformers.models") and "__init__" in vars(module_class):
        initialize = module_class.__init__

        def try_to_initialize(self, *args, **kwargs):
            if not hasattr(self, "_modules"):
                torch.nn.Module.__init__(self)
                self.config = args[0] if args else kwargs.get("config")
            with contextlib.suppress(Exception):
                initialize(self, *args, **kwargs)

        module_class.__init__ = try_to_initialize


def sub_models(module, prefix=""):
    """Yield the outermost models inside a module, with their paths."""
    for name, child in module.named_children():
        if isinstance(child, PreTrainedModel):
            yield prefix + name, child
        else:
            yield from sub_models(child, f"{prefix}{name}.")


def config_key_of(child, parent):
    """Return the key of a sub-model's config in that of its parent, or "" if it is not a config of its own."""
    keys = [key for key, config in sub_configs(parent.config).items() if type(config) is type(child.config)]
    return next((key for key in keys if getattr(parent.config, key) is child.config), keys[0] if keys else "")


def describe_classes(model):
    """Return the entry of a model's class, and those of the classes inside it."""
    children = list(sub_models(model))
    entry = {
        "body": model.base_model_prefix,
        "modules": sorted({outer_module(name) for name in model.state_dict()}),
        "children": [
            [path, config_key_of(child, model), type(child).__name__, child.config.model_type]
            for path, child in children
        ],
        "unsaved": sorted(model._keys_to_ignore_on_save or ()),
    }
    inner = {name: each for _, child in children for name, each in describe_classes(child).items()}
    return inner | {type(model).__name__: {"model_type": model.config.model_type} | without_defaults(entry)}


def render(sections):
    """Return the table as JSON, with one line for each entry."""
    blocks = []
    for title, entries in sections.items():
        lines = (f"{json.dumps(key)}:{json.dumps(entries[key], separators=(',', ':'))}" for key in sorted(entries))
        blocks.append(f'"{title}":{{\n' + ",\n".join(lines) + "\n}")
    return "{" + ",\n".join(blocks) + "}\n"


def describe_auto_classes(classes):
    """Return the classes that `AutoModel` and `AutoModelForCausalLM` build for each model type in the table."""
    tables = {"bodies": modeling_auto.MODEL_MAPPING_NAMES, "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    return {title: {key: name for key, name in table.items() if name in classes} for title, table in tables.items()}


def describe_all(model_classes):
    """Return the entries of the classes that can be built, and of the classes inside them."""
    built, inner = {}, {}
    for model_class in model_classes:
        if (model := build(model_class)) is not None:
            inner |= describe_classes(model)
            built[model_class.__name__] = inner[model_class.__name__]
    return inner | built


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    model_classes = list(relevant_classes())
    classes = describe_all(model_classes)
    tolerate_failures()
    classes = describe_all(each for each in model_classes if each.__name__ not in classes) | classes
    sections = {"versions": {"transformers": transformers.__version__}, "rules": describe_rules(), "classes": classes}
    TABLE.write_text(render(sections | describe_auto_classes(classes)), "utf-8")
    unbuilt = [each.__name__ for each in model_classes if each.__name__ not in classes]
    print(f"The table has {len(classes)} classes. These could not be built: {unbuilt}")


if __name__ == "__main__":
    main()
