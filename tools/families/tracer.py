"""Says what calls, attributes and items mean when the constructor of a config or a model runs symbolically.

The source of Transformers' models and of `torch.nn`'s layers is run as it is. Only their base classes, the Auto
classes and the functions that make tensors are modelled here.
"""

import collections.abc
import copy
import dataclasses
import functools
import inspect
import math
import numbers
import types

import numpy as np
import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, activations, backbone_utils, configuration_utils
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from shardmend.models.formulas import FUNCTIONS, MATCH_ANY
from tools.families.interpreter import PYTHON_ERRORS, Function, Interpreter, UnsupportedError
from tools.families.values import (
    DYNAMIC_CHILDREN,
    FAILED,
    SCALARS,
    UNDEFINED,
    UNKNOWN,
    Instance,
    Symbol,
    choice,
    compute,
    is_known,
    is_module,
    is_symbol,
    symbol,
)

_TRACED_PACKAGES = ("transformers.models.", "torch.nn.modules.", "transformers.activations")
_TRACED_PACKAGES += ("transformers.pytorch_utils", "transformers.modeling_layers", "transformers.backbone_utils")
_INITIALIZERS = ("reset_parameters", "_reset_parameters", "init_weights", "_init_weights", "reset_running_stats")
_DECLARED = {
    "ties": "_tied_weights_keys",
    "fp32_always": "_keep_in_fp32_modules_strict",
    "fp32_under_fp16": "_keep_in_fp32_modules",
    "optional": "_keys_to_ignore_on_load_missing",
    "ignored": "_keys_to_ignore_on_load_unexpected",
    "unsaved": "_keys_to_ignore_on_save",
    "body": "base_model_prefix",
}
_SHAPE_FIRST = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.Tensor, torch.FloatTensor)
_SAME_SHAPE = {"abs", "bool", "clamp", "clone", "contiguous", "detach", "exp", "expm1", "fill_", "float", "log", "long"}
_SAME_SHAPE |= {"normal_", "sqrt", "to", "tril", "uniform_", "zero_", "empty_like", "ones_like", "zeros_like"}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.Sequential)
_TYPE_NAMES = {
    int: ["int", "bool"],
    numbers.Integral: ["int"],
    tuple: ["list"],
    collections.abc.Iterable: ["list", "str", "dict"],
}
_TYPE_NAMES |= {collections.abc.Sequence: ["list", "str"], collections.abc.Mapping: ["dict"]}
_TYPE_NAMES |= {cls: [cls.__name__] for cls in (bool, float, str, list, dict)}
_LEGACY_LAYER_TYPES = configuration_utils._LEGACY_LAYER_TYPE_REMAP


class Config(Instance):
    """A config that is made from the dict `source`. Its class is `PreTrainedConfig` where only that dict names it."""

    def __init__(self, cls, depth, source):
        super().__init__(cls, depth)
        self.source, self.extras = source, {}
        self.initial = {}
        """The attributes as the constructor left them."""

    def as_dict(self):
        """Return the dict from which this config, with all later changes, would be made."""
        changes = {name: value for name, value in self.slots.items() if value is not self.initial.get(name, UNDEFINED)}
        if self.cls is not PreTrainedConfig:
            changes["model_type"] = self.cls.model_type
        changes = {name: value for name, value in changes.items() if not name.startswith("_")}
        result = self.source
        for name, value in changes.items():
            result = _with_change(result, name, value)
        return result


def _with_change(source, name, value):
    if is_symbol(value, "if") and value.has_objects:
        condition, *branches = value.arguments
        return choice(condition, *(_with_change(source, name, each) for each in branches))
    return source if value is UNDEFINED else symbol("with", source, name, value)


def _array(shape):
    return symbol("array", shape)


class Tracer(Interpreter):
    """Constructs configs and modules symbolically."""

    # Operators and containers

    def operate(self, operator, left, right):
        """Apply a binary operator."""
        shapes = [self.shape_of(each) for each in (left, right) if is_symbol(each, "array", "parameter")]
        if shapes:
            return _array(shapes[0] if shapes[0] == shapes[-1] else UNKNOWN)
        if operator == "+" and isinstance(left, list | tuple) and isinstance(right, list | tuple):
            return [*left, *right]
        if operator == "*" and isinstance(left, list | tuple) and isinstance(right, int):
            return list(left) * right
        if operator == "|" and isinstance(left, dict) and isinstance(right, dict):
            return left | right
        if operator == "|" and {} in (left, right):
            return left or right
        if operator == "|" and is_known(left) and is_known(right):
            return left | right
        return compute(operator, left, right)

    def equals(self, left, right):
        """Compare two values, for `==` and for `is`."""
        if isinstance(left, Symbol) and left.has_objects:
            return self.each(left, lambda each: self.equals(each, right))
        if right is None and left is not FAILED and (isinstance(left, list | dict | Instance) or is_module(left)):
            return False
        if isinstance(left, Instance) or is_symbol(left, "array", "extras"):
            return left is right
        return compute("==", left, right)

    def contains(self, container, key):
        """Evaluate `key in container`."""
        if isinstance(container, dict):
            container = list(container)
        if isinstance(container, Symbol) and container.has_objects:
            return self.each(container, lambda each: self.contains(each, key))
        if is_symbol(container, "extras") and key in container.arguments[1]:
            return False
        return compute("in", key, container)

    def elements(self, value):
        """Return what a loop over a value yields, as a list or a symbol."""
        if isinstance(value, set | frozenset):
            return sorted(value, key=str)
        return value if isinstance(value, Symbol) else list(value)

    def get(self, mapping, key, default):
        """Evaluate `mapping.get(key, default)`."""
        mapping = self.resolve(mapping)
        if isinstance(mapping, dict) and is_known(key):
            return mapping.get(key, default)
        if is_symbol(mapping, "if"):
            return self.each(mapping, lambda each: self.get(each, key, default))
        if is_symbol(mapping, "extras"):
            source, fields = mapping.arguments
            return default if key in fields else self.get(source, key, default)
        if is_symbol(mapping, "with", "without") and isinstance(key, str) and is_known(mapping.arguments[1]):
            if key != mapping.arguments[1]:
                return self.get(mapping.arguments[0], key, default)
            return mapping.arguments[2] if mapping.operation == "with" else default
        if isinstance(mapping, dict) and not all(isinstance(each, SCALARS) for each in mapping.values()):
            for name, value in reversed(mapping.items()):
                default = choice(compute("==", key, name), value, default)
            return default
        return UNKNOWN if mapping is UNKNOWN or mapping is FAILED else symbol("get", mapping, key, default)

    def item(self, container, key):
        """Evaluate `container[key]`."""
        if isinstance(container, Symbol) and container.has_objects:
            return self.each(container, lambda each: self.item(each, key))
        if container is activations.ACT2FN:
            return self._activation(key)
        if container is transformers.CONFIG_MAPPING and not is_known(key):
            return symbol("config_class", key)
        if is_symbol(container, "per_layer"):
            return self._layer_config(*container.arguments, key)
        if is_symbol(container, "array", "parameter"):
            adds_first_axis = key == [None, slice(None)]
            return _array(self.operate("+", [1], self.shape_of(container)) if adds_first_axis else UNKNOWN)
        if isinstance(key, slice):
            bounds = key.start, key.stop, key.step
            if isinstance(container, list | tuple) and is_known(bounds):
                return container[key]
            return compute("slice", container, *bounds)
        if isinstance(container, dict) and not is_known(key):
            has_modules = any(isinstance(each, type) or is_module(each) for each in container.values())
            if has_modules:
                return self.get(container, key, FAILED)
            return UNKNOWN if any(map(callable, container.values())) else compute("item", container, key)
        if isinstance(container, Symbol) or not is_known(key):
            return compute("item", container, key)
        return container[key]

    def with_item(self, container, key, value):
        """Return a container in which one item is replaced."""
        if isinstance(container, Instance):  # a subclass of `ModuleDict`
            self.set_attribute(container, key, value)
        if isinstance(container, Instance) or is_symbol(container, "array", "parameter", "buffer"):
            return container
        if isinstance(container, dict | list) and is_known(key):
            return FUNCTIONS["with"](container, key, value)
        return symbol("with", container, key, value)

    def mutate(self, container, method, arguments, keywords):
        """Return the result of a method that changes a list, a dict or a container of modules, and the new value."""
        if method == "append":
            return None, self.operate("+", container, arguments)
        if method == "extend":
            return None, self.operate("+", container, self.elements(arguments[0]))
        if method == "insert":
            before, after = (self.item(container, part) for part in (slice(arguments[0]), slice(arguments[0], None)))
            return None, self.operate("+", self.operate("+", before, arguments[1:]), after)
        if method == "reverse":
            return None, compute("reversed", container)
        if method == "add_module":
            return None, self.with_item(container, *arguments)
        if method == "update":
            return None, self.operate("|", container, self._dict(arguments, keywords))
        key, default = [*arguments, None][:2]
        value = self.get(container, key, default)
        if method == "setdefault":
            return value, self.with_item(container, key, value)
        if not isinstance(key, str):
            return UNKNOWN, UNKNOWN
        if isinstance(container, dict):
            return value, FUNCTIONS["without"](container, key)
        return value, symbol("without", container, key)

    def _dict(self, arguments, keywords):
        result = arguments[0] if arguments else {}
        result = dict(result) if isinstance(result, list) else result
        result = self.operate("|", result, keywords.get(None, {}))
        return self.operate("|", result, {name: value for name, value in keywords.items() if name is not None})

    # Attributes

    def attribute(self, value, name, default=UNKNOWN):
        """Return an attribute of a value, or `default` where it has none."""
        if isinstance(value, Instance):
            return self._instance_attribute(value, name, default)
        if isinstance(value, Symbol) and value.has_objects:
            return self.each(value, lambda each: self.attribute(each, name, default))
        if is_symbol(value, "super"):
            cls, instance = value.arguments
            bases = instance.cls.__mro__
            owner = next(base for base in bases[bases.index(cls) + 1 :] if name in vars(base))
            return symbol("method", vars(owner)[name], instance)
        if is_symbol(value, "array", "parameter", "buffer") and name in ("shape", "data"):
            return self.shape_of(value) if name == "shape" else _array(self.shape_of(value))
        if is_symbol(value, "auto") and name == "config":
            return Config(PreTrainedConfig, 0, value.arguments[1])
        if isinstance(value, Symbol | list | dict | str):
            is_method = any(hasattr(cls, name) for cls in (dict, list, str, torch.Tensor))
            if is_symbol(value, "setting") and not is_method:
                return symbol("setting", value, name)
            return symbol("method", name, value) if is_method else UNKNOWN
        return getattr(value, name, default)

    def _instance_attribute(self, instance, name, default):
        is_config = isinstance(instance, Config)
        if is_config:
            name = instance.cls.attribute_map.get(name, name)
        if is_config and name == "_attn_implementation":  # The implementations all have the same tensors.
            return "eager"
        if is_config and name == "per_layer_config":
            return symbol("per_layer", instance)

        def defined(value):
            if is_symbol(value, "if") and value.has_objects:
                return self.each(value, defined)
            return self._class_attribute(instance, name, default) if value is UNDEFINED else value

        return defined(self.resolve(instance.slots.get(name, UNDEFINED)))

    def _class_attribute(self, instance, name, default):
        if name == "__class__":
            return instance.cls
        value = inspect.getattr_static(instance.cls, name, default)
        if isinstance(value, types.FunctionType):
            return symbol("method", value, instance)
        if isinstance(value, staticmethod | classmethod):
            return getattr(instance.cls, name)
        if isinstance(instance, Config) and not name.startswith("_"):
            if instance.cls is PreTrainedConfig:
                if default is UNDEFINED:
                    return choice(compute("==", symbol("setting", instance.source, name, ()), ()), default, True)
                return symbol("setting", instance.source, name, *([] if default is UNKNOWN else [default]))
            if value is UNDEFINED:
                return choice(self.contains(instance.extras, name), True, UNDEFINED)
            if not isinstance(value, property) and name != "model_type":
                return self.get(instance.extras, name, value)
        if isinstance(value, property):
            return self.call(value.fget, [instance], {})
        return value

    def _has_attribute(self, value, name):
        def is_defined(each):
            if isinstance(each, Symbol) and each.has_objects:
                return self.each(each, is_defined)
            return UNKNOWN if each is UNKNOWN else each is not UNDEFINED

        return is_defined(self.attribute(value, name, UNDEFINED))

    def set_attribute(self, instance, name, value):
        """Assign an attribute. Changes to a tensor's values and flags are ignored."""
        if isinstance(instance, Symbol) and instance.has_objects:
            self.each(instance, lambda each: self.set_attribute(each, name, value))
        if not isinstance(instance, Instance):
            return
        if not is_known(name):
            if not is_module(instance):
                raise UnsupportedError
            if not is_module(value):
                return
            children = self._instance_attribute(instance, DYNAMIC_CHILDREN, {})
            name, value = DYNAMIC_CHILDREN, self.with_item(children, name, value)
        if isinstance(instance, Config):
            name = instance.cls.attribute_map.get(name, name)
        member = inspect.getattr_static(instance.cls, name, None)
        if isinstance(member, property) and member.fset and member.fset.__module__.startswith(_TRACED_PACKAGES):
            self.call(member.fset, [instance, value], {})
            return
        if is_module(instance) and (is_module(value) or name == DYNAMIC_CHILDREN):
            condition = True
            for entry in reversed(self.context[instance.depth :]):
                if isinstance(entry, tuple):
                    condition = choice(entry[0], condition, False) if entry[1] else choice(entry[0], False, condition)
                else:
                    condition = True
            instance.assignments.append((name, condition))
        self.store(instance, name, value)

    # Calls

    def call(self, function, arguments, keywords):
        """Call anything."""
        if isinstance(function, Symbol):
            return self._call_symbol(function, arguments, keywords)
        if isinstance(function, Function):
            return self.call_source(function, arguments, keywords)
        if isinstance(function, functools.partial):
            return self.call(function.func, [*function.args, *arguments], function.keywords | keywords)
        if isinstance(function, Instance):
            return UNKNOWN
        for handler in (self._call_builtin, self._call_torch, self._call_transformers):
            if (result := handler(function, arguments, keywords)) is not NotImplemented:
                return result
        if isinstance(function, types.MethodType):
            return self.call(function.__func__, [function.__self__, *arguments], keywords)
        if isinstance(function, type) and issubclass(function, nn.Module):
            instance = Instance(function, len(self.context))
            self.call(function.__init__, [instance, *arguments], keywords)
            return instance
        if isinstance(function, types.FunctionType):
            function = inspect.unwrap(function)
            # A decorator that attaches kernels wraps the constructor without saying so.
            for cell in function.__closure__ or ():
                if isinstance(cell.cell_contents, types.FunctionType) and cell.cell_contents.__name__ == "__init__":
                    return self.call(cell.cell_contents, arguments, keywords)
            if function.__name__ in _INITIALIZERS:
                return None
            if function.__name__ == "is_flash_attention_requested":
                return False
            if function.__name__.startswith("is_") and not arguments:
                return function()
            if function.__module__.startswith(_TRACED_PACKAGES) or function.__name__ == "__init__":
                return self.call_source(function, arguments, keywords)
        return UNKNOWN

    def _call_symbol(self, function, arguments, keywords):
        if function.operation == "if":
            return self.each(function, lambda each: self.call(each, arguments, keywords))
        if function.operation == "config_class":
            source = self.with_item(self._dict([], keywords), "model_type", function.arguments[0])
            return Config(PreTrainedConfig, len(self.context), source)
        if function.operation == "partial":
            function, first, more = function.arguments
            return self.call(function, [*first, *arguments], more | keywords)
        if function.operation != "method":
            return FAILED
        method, value = function.arguments
        if not isinstance(method, str):
            return self.call(method, [value, *arguments], keywords)
        if is_symbol(value, "array", "parameter", "buffer"):
            return self._tensor_method(method, self.shape_of(value), arguments)
        if method == "get":
            return self.get(value, *[*arguments, None][:2])
        if method == "copy":
            return value
        if isinstance(value, dict) and method in ("items", "keys", "values"):
            return list(getattr(value, method)())
        if method == "keys":
            return compute("elements", value)
        if isinstance(value, str) and is_known(arguments):
            return getattr(value, method)(*arguments)
        return compute(method, value, *arguments) if method in FUNCTIONS else UNKNOWN

    def _call_builtin(self, function, arguments, keywords):
        name = getattr(function, "__name__", "")
        if function is isinstance:
            return self._is_instance(*arguments)
        if function is getattr:
            return self.attribute(*arguments) if is_known(arguments[1]) else UNKNOWN
        if function is hasattr:
            return self._has_attribute(*arguments)
        if function is setattr:
            return self.set_attribute(*arguments)
        if function in (copy.copy, copy.deepcopy):
            return self._copy(arguments[0])
        if function in (list, tuple):
            value = self.elements(arguments[0]) if arguments else []
            return compute("elements", value) if isinstance(value, Symbol) else value
        if function in (dict, collections.OrderedDict):
            return self._dict(arguments, keywords)
        if function is functools.partial:
            return symbol("partial", arguments[0], arguments[1:], keywords)
        if function in (len, enumerate, zip, reversed) and all(isinstance(each, list | tuple) for each in arguments):
            return FUNCTIONS[name](*arguments, *(keywords.values() if function is enumerate else ()))
        is_builtin = getattr(function, "__module__", None) in ("builtins", "math") or function is np.prod
        if (
            is_builtin
            and name in FUNCTIONS
            and name not in ("type", "slice")
            and keywords.keys() <= {"strict", "start"}
        ):
            return compute(name, *arguments, *([keywords["start"]] if "start" in keywords else []))
        if function in (pow, math.pow):
            return compute("**", *arguments)
        return None if function is object.__init__ else NotImplemented

    def _is_instance(self, value, classes):
        if isinstance(value, Symbol) and value.has_objects:
            return self.each(value, lambda each: self._is_instance(each, classes))
        if isinstance(classes, types.UnionType):
            classes = classes.__args__
        classes = tuple(classes) if isinstance(classes, list | tuple) else (classes,)
        if isinstance(value, Instance):
            return issubclass(value.cls, classes)
        if not isinstance(value, Symbol):
            return isinstance(value, classes) or (isinstance(value, list) and tuple in classes)
        names = sorted({name for cls in classes for name in _TYPE_NAMES.get(cls, ())})
        return compute("in", compute("type", value), names) if names else False

    def _copy(self, value):
        if isinstance(value, Symbol) and value.has_objects:
            return self.each(value, self._copy)
        if not isinstance(value, Instance):
            return value
        duplicate = copy.copy(value)
        duplicate.depth, duplicate.assignments = len(self.context), list(value.assignments)
        duplicate.slots = {
            name: self._copy(each) if isinstance(each, Config) else each for name, each in value.slots.items()
        }
        return duplicate

    # torch

    def shape_of(self, value):
        """Return the shape of a tensor."""
        if is_symbol(value, "if"):
            return self.each(value, self.shape_of)
        return value.arguments[0] if is_symbol(value, "array", "parameter", "buffer") else UNKNOWN

    def _shape(self, arguments):
        """Return the shape that is given as one sequence or as separate sizes."""
        if not isinstance(arguments, list) or len(arguments) != 1:
            return arguments
        size = arguments[0]
        if size is UNKNOWN or size is FAILED:
            return UNKNOWN
        if is_symbol(size, "*", "+", "//"):
            if not any(isinstance(each, list) for each in size.arguments):
                return choice(self._is_instance(size, list), size, arguments)
            return size
        return choice(self._is_instance(size, list | tuple), size, arguments)

    def _tensor_method(self, method, shape, arguments):
        if method in _SAME_SHAPE:
            return _array(shape)
        if method == "size":
            return self.item(shape, arguments[0]) if arguments else shape
        sizes = self._shape(arguments)
        if method == "unsqueeze" and isinstance(shape, list):
            position = arguments[0] % (len(shape) + 1)
            return _array([*shape[:position], 1, *shape[position:]])
        if method in ("expand", "view", "reshape") and isinstance(sizes, list):
            for axis in [axis for axis, size in enumerate(sizes) if size == -1]:
                rest = compute("//", compute("prod", shape), compute("-", 0, compute("prod", sizes)))
                sizes = self.with_item(sizes, axis, self.item(shape, axis - len(sizes)) if method == "expand" else rest)
            return _array(UNKNOWN if UNKNOWN in sizes else sizes)
        return UNKNOWN if method in ("item", "tolist", "numel") else _array(UNKNOWN)

    def _tensor(self, operation, value):
        if isinstance(value, Symbol) and value.has_objects:
            return self.each(value, lambda each: self._tensor(operation, each))
        return None if value is None else symbol(operation, self.shape_of(value))

    def _buffer(self, tensor, persistent=True):
        return self.branch(persistent, lambda: self._tensor("buffer", tensor), lambda: _array(self.shape_of(tensor)))

    def _call_torch(self, function, arguments, keywords):
        name = getattr(function, "__name__", "")
        if function is nn.Module.__init__:
            return None
        if function is nn.Parameter:
            return self._tensor("parameter", arguments[0] if arguments else keywords["data"])
        if function is nn.Buffer:
            return self._buffer(*arguments, **keywords)
        if function is nn.Module.register_buffer:
            keywords = dict(zip(("self", "name", "tensor", "persistent"), arguments, strict=False)) | keywords
            return self.set_attribute(keywords.pop("self"), keywords.pop("name"), self._buffer(**keywords))
        if function in (nn.Module.register_parameter, nn.Module.add_module):
            return self.set_attribute(*arguments, *keywords.values())
        if function in (nn.Module.to, nn.Module.eval, nn.Module.requires_grad_, nn.Module.float):
            return arguments[0]
        if function in _CONTAINERS:
            is_one_container = function is not nn.Sequential or (
                isinstance(arguments, list) and len(arguments) == 1 and not is_module(arguments[0])
            )
            return symbol("modules", arguments[0] if is_one_container and arguments else arguments)
        if function in (nn.utils.weight_norm, nn.utils.parametrizations.weight_norm):
            return self._weight_norm(function, *arguments, **keywords)
        if getattr(function, "__module__", None) == "torch.nn.modules.utils" and hasattr(function, "__closure__"):
            repeated = [arguments[0]] * function.__closure__[0].cell_contents if function.__closure__ else UNKNOWN
            return choice(self._is_instance(arguments[0], list | tuple), arguments[0], repeated)
        if function in _SHAPE_FIRST and not (function is torch.Tensor and isinstance(arguments[0], list)):
            return _array(self._shape(arguments or [keywords["size"]]))
        if function is torch.normal and "size" in keywords:
            return _array(keywords["size"])
        if function is torch.cat and isinstance(arguments[0], list) and len(arguments) == 1 and not keywords:
            shapes = list(map(self.shape_of, arguments[0]))
            rows = compute("sum", [self.item(shape, 0) for shape in shapes])
            return _array(UNKNOWN if UNKNOWN in shapes else self.with_item(shapes[0], 0, rows))
        if function is torch.full:
            return _array(self._shape(arguments[:1] or [keywords["size"]]))
        if function is torch.arange and len(arguments) < 3 and "step" not in keywords:
            return _array([compute("-", *arguments[::-1]) if len(arguments) == 2 else arguments[0]])
        if function is torch.tensor and is_known(arguments[0]):
            return _array(list(torch.tensor(arguments[0]).shape))
        if function is torch.tensor and isinstance(arguments[0], Symbol) and arguments[0] is not UNKNOWN:
            return _array(choice(self._is_instance(arguments[0], list), [compute("len", arguments[0])], []))
        if name and getattr(torch, name, None) is function and not isinstance(function, type):
            return _array(self.shape_of(arguments[0]) if name in _SAME_SHAPE else UNKNOWN)
        return NotImplemented

    def _weight_norm(self, function, module, name="weight", dim=0):
        shape = self.shape_of(self.attribute(module, name))
        ones = compute("*", [1], compute("len", shape))
        magnitude = symbol("parameter", self.with_item(ones, dim, self.item(shape, dim)))
        self.set_attribute(module, name, None)
        if function is nn.utils.weight_norm:
            self.set_attribute(module, f"{name}_g", magnitude)
            self.set_attribute(module, f"{name}_v", symbol("parameter", shape))
        else:
            originals = symbol("modules", {"original0": magnitude, "original1": symbol("parameter", shape)})
            self.set_attribute(module, "parametrizations", symbol("modules", {name: originals}))
        return module

    # Transformers

    def _activation(self, name):
        """Return the activation function of this name. Only those with parameters are told apart."""
        result = Instance(nn.Identity, len(self.context))
        for other, module in _activations_with_state().items():
            result = choice(compute("==", name, other), self._copy(module), result)
        return result

    def _call_transformers(self, function, arguments, keywords):
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        is_from_config = name in ("from_config", "_from_config") and isinstance(owner, type)
        if is_from_config:
            config = arguments[0] if arguments else keywords["config"]
            if issubclass(owner, _BaseAutoModelClass):
                return self._auto_model(owner.__name__, config)
            ignored = ("config", "dtype", "attn_implementation")
            return self.call(owner, [config], {key: value for key, value in keywords.items() if key not in ignored})
        if isinstance(function, type) and issubclass(function, PreTrainedConfig):
            return self.config(function, self._dict([], keywords))
        if name == "from_dict" and isinstance(owner, type):
            return self.config(owner, arguments[0])
        if name == "for_model":
            return (
                self.call(self.item(transformers.CONFIG_MAPPING, arguments[0]), [], keywords)
                if arguments
                else (Config(PreTrainedConfig, len(self.context), self._dict([], keywords)))
            )
        if function is activations.get_activation:
            return self._activation(arguments[0])
        if function is backbone_utils.load_backbone:
            return self._auto_model("AutoBackbone", self.attribute(arguments[0], "backbone_config"))
        if function is PreTrainedModel.__init__:
            return self.set_attribute(arguments[0], "config", arguments[1] if arguments[1:] else keywords["config"])
        if function is PreTrainedModel.post_init:
            return self._declare(arguments[0])
        if function is PreTrainedConfig.__post_init__:
            return self._finish_config(arguments[0], self._dict([], keywords))
        if function is PreTrainedConfig.get_text_config and len(arguments) == 1 and not keywords.get("encoder"):
            return (
                self._instance_attribute(arguments[0], "text_config", UNKNOWN)
                if ("text_config" in arguments[0].slots)
                else arguments[0]
            )
        if function is configuration_utils.remap_legacy_layer_types and arguments:
            return self.call_source(_current_layer_types, arguments, {})
        if function is PreTrainedConfig.update:
            for key, value in arguments[1].items():
                self.set_attribute(arguments[0], key, value)
            return None
        return NotImplemented

    def construct(self, model_class, config):
        """Return the model that a class builds from a config, or `FAILED`."""
        try:
            return self.call(model_class, [config], {})
        except (UnsupportedError, *PYTHON_ERRORS):
            return FAILED

    def _auto_model(self, auto_class, config):
        if is_symbol(config, "if"):
            return self.each(config, lambda each: self._auto_model(auto_class, each))
        return symbol("auto", auto_class, config.as_dict() if isinstance(config, Config) else config)

    def _declare(self, model):
        config = self.attribute(model, "config")
        declared = {key: self.attribute(model, attribute, None) for key, attribute in _DECLARED.items()}
        declared = {key: value for key, value in declared.items() if value}
        if "ties" in declared:
            declared["ties"] = choice(self.attribute(config, "tie_word_embeddings", False), declared["ties"], None)
        if "ignored" in declared and not is_known(declared["ignored"]):
            declared["ignored"] = symbol("try", declared["ignored"], [MATCH_ANY])
        model.declared = {"class": model.cls.__name__, "model_type": self.attribute(config, "model_type")} | declared

    def config(self, cls, source):
        """Return the config that a class makes of a dict."""
        config = Config(cls, len(self.context), source)
        fields = dataclasses.fields(cls)
        for field in fields:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            self.set_attribute(config, field.name, self.get(source, field.name, default))
        names = [field.name for field in fields]
        if isinstance(source, dict):
            extras = {name: value for name, value in source.items() if name not in names}
        else:
            extras = symbol("extras", source, names)
        self.call(cls.__post_init__, [config], extras if isinstance(extras, dict) else {None: extras})
        config.initial = dict(config.slots)
        return config

    def _finish_config(self, config, extras):
        """Do what `PreTrainedConfig.__post_init__` does: make the nested configs, and keep the undeclared keys."""
        for name, spec in config.cls.sub_configs_defaults.items():
            self.set_attribute(config, name, self._nested_config(spec, self.attribute(config, name, None)))
        labels = self.attribute(config, "id2label")
        count = choice(self.equals(labels, None), self.get(extras, "num_labels", 2), compute("len", labels))
        members = inspect.getmembers_static(config.cls, lambda member: isinstance(member, property) and member.fset)
        setters = [name for name, member in members if member.fset.__module__.startswith(_TRACED_PACKAGES)]
        for name in [*config.slots, *config.cls.attribute_map]:
            if (value := self.get(extras, name, UNDEFINED)) is not UNDEFINED and not name.startswith("_"):
                self.set_attribute(config, name, self.get(extras, name, self.attribute(config, name)))
        for name in setters:
            value = self.get(extras, name, None)
            assign = functools.partial(self.set_attribute, config, name, value)
            self.branch(self.contains(extras, name), assign, lambda: None)
        config.extras = extras
        if "num_labels" not in [field.name for field in dataclasses.fields(config.cls)]:
            self.store(config, config.cls.attribute_map.get("num_labels", "num_labels"), count)
        if "layer_types" in config.slots:
            self.store(config, "layer_types", self.call_source(_current_layer_types, [config.slots["layer_types"]], {}))

    def _nested_config(self, spec, value):
        if isinstance(value, Symbol) and value.has_objects:
            return self.each(value, lambda each: self._nested_config(spec, each))
        if isinstance(value, Instance):
            return value
        is_absent = self.equals(value, None)
        source = value if spec.optional else choice(is_absent, spec.init_kwargs, value)
        if issubclass(spec.config_class, PreTrainedConfig):
            # Wrapping a choice keeps the attributes from being written once for each of its branches.
            config = self.config(spec.config_class, symbol("|", {}, source) if isinstance(source, Symbol) else source)
        else:
            config = Config(PreTrainedConfig, len(self.context), symbol("|", {"model_type": spec.model_type}, source))
        return choice(is_absent, None, config) if spec.optional else config

    def _layer_config(self, config, layer):
        overrides = compute("layer_overrides", self.get(config.extras, "per_layer_config", None), layer)
        layer_config = self._copy(config)
        for name, value in config.slots.items():
            layer_config.slots[name] = self.get(overrides, name, value)
        return layer_config


def _current_layer_types(names):
    """Replace the names that earlier releases had for kinds of layers. This function is only run symbolically."""
    return names and [_LEGACY_LAYER_TYPES.get(name, name) for name in names]


@functools.cache
def _activations_with_state():
    modules = {}
    for name, entry in activations.ACT2CLS.items():
        cls, keywords = entry if isinstance(entry, tuple) else (entry, {})
        if activations.ACT2FN[name].state_dict():
            modules[name] = Tracer().call(cls, [], keywords)
    return modules
