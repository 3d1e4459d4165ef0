"""Finds the families of the installed Transformers, and derives each one's line of the table."""

import dataclasses
import importlib
from pathlib import Path

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import _BaseAutoModelClass
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tools.families.tracer import Tracer
from tools.families.values import FormulaWriter, is_symbol, symbol

_MODELS = Path(transformers.__file__).parent / "models"
_USUAL_HEADS = ("ImageTextToText", "Seq2SeqLM", "SpeechSeq2Seq", "MaskedLM", "CausalLM", "CTC")
_USUAL_CLASSES = (*(f"AutoModelFor{head}" for head in _USUAL_HEADS), "AutoModel")
"""The first of these that has a class for a family gives the one that is assumed where a config names none."""
_FP32_ATTRIBUTES = {"fp32_always": "_keep_in_fp32_modules_strict", "fp32_under_fp16": "_keep_in_fp32_modules"}
_AUTO_CLASSES = {
    name: cls._model_mapping._model_mapping
    for name, cls in vars(modeling_auto).items()
    if isinstance(cls, type) and issubclass(cls, _BaseAutoModelClass) and cls._model_mapping is not None
    if not name.startswith("_")
}
COMMON_KEYS = sorted(
    {field.name for field in dataclasses.fields(PreTrainedConfig)}
    | {"model_type", "_name_or_path", "torch_dtype", "use_cache", "pad_token_id", "bos_token_id", "eos_token_id"}
)
"""The keys that any config may have."""


def model_folders():
    """Return the names of the folders in `transformers.models` that define configs."""
    return sorted({path.parent.name for path in _MODELS.glob("*/configuration_*.py")} - {"auto"})


def _classes_in(folder, pattern, base):
    for path in sorted((_MODELS / folder).glob(pattern)):
        try:
            module = importlib.import_module(f"transformers.models.{folder}.{path.stem}")
        except ImportError:  # The model needs a package that is not installed.
            continue
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, base) and value.__module__ == module.__name__:
                yield value


def config_classes(folder):
    """Return the config classes of a folder by their `model_type`."""
    classes = _classes_in(folder, "configuration_*.py", PreTrainedConfig)
    return {
        cls.model_type: cls
        for cls in classes
        if cls.model_type and CONFIG_MAPPING_NAMES.get(cls.model_type, cls.__name__) == cls.__name__
    }


def _auto_classes(model_type):
    names = {auto: mapping[model_type] for auto, mapping in _AUTO_CLASSES.items() if model_type in mapping}
    return {auto: [value] if isinstance(value, str) else list(value) for auto, value in names.items()}


def model_classes(folder, config_class):
    """Return the public model classes that take a config class, by name. The usual one is the first."""
    auto = _auto_classes(config_class.model_type)
    names = [name for usual in _USUAL_CLASSES for name in auto.get(usual, ())]
    names += [name for each in auto.values() for name in each]
    for cls in _classes_in(folder, "modeling_*.py", PreTrainedModel):
        if cls.config_class is config_class and "pretrained" not in cls.__name__.lower():
            names.append(cls.__name__)
    classes = {name: getattr(transformers, name, None) for name in names}
    return {name: cls for name, cls in classes.items() if hasattr(cls, "__mro__") and PreTrainedModel in cls.__mro__}


def fp32_patterns(folder, config_class):
    """Return the patterns of the modules that any class of a family keeps in fp32."""
    classes = [cls for cls in _classes_in(folder, "modeling_*.py", PreTrainedModel) if cls.config_class is config_class]
    patterns = {
        key: sorted({pattern for cls in classes for pattern in getattr(cls, attribute) or ()})
        for key, attribute in _FP32_ATTRIBUTES.items()
    }
    return {key: each for key, each in patterns.items() if each}


def _keys_read(formula):
    if isinstance(formula, list) and formula:
        if formula[0] == "get" and isinstance(formula[2], str):
            yield formula[2]
        for part in formula:
            yield from _keys_read(part)


def derive_family(config_class, classes):
    """Return the table's line for a config class and its model classes."""
    tracer = Tracer()

    def new_config():
        return tracer.config(config_class, symbol("config"))

    config = new_config()
    names = [name for name in [*config.slots, *config_class.attribute_map] if not name.startswith("_")]
    names = [name for name in names if name not in COMMON_KEYS or name == "is_encoder_decoder"]
    settings = {name: tracer.attribute(config, name) for name in names}
    models = {name: tracer.construct(cls, new_config()) for name, cls in classes.items()}
    models = {name: model for name, model in models.items() if not is_symbol(model, "failed")}
    formulas = FormulaWriter().to_json({"classes": models, "settings": settings})
    reads = {key for formula in [*formulas["shared"], *formulas["classes"].values()] for key in _keys_read(formula)}
    return {
        "model_type": config_class.model_type,
        "auto": _auto_classes(config_class.model_type),
        "reads": sorted(reads - {*settings, *COMMON_KEYS}),
        **formulas,
    }
