"""Reading the files that hold parts of the module instead of the model states: a pipeline's layers, and experts."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import partial

from shardmend.checkpoints.containers.scalars import leading_bytes
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.file_sets import read_torch_files
from shardmend.checkpoints.formats.part import Folder, ReadOptions
from shardmend.checkpoints.formats.unsupported import MEGATRON_FIX
from shardmend.checkpoints.formats.weights_file import read_state_dict
from shardmend.findings import catalogue
from shardmend.findings.errors import unsupported_layout_error
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import FlatRange, StoredArray
from shardmend.tensors.tensor import Tensor, unsharded_tensor

LAYER_FILE = re.compile(r"layer_(?P<layer>\d{2,5})(?P<suffix>(?:-\w+_(?P<tp_rank>\d+))?)-model_states\.pt")
EXPERT_FILE = re.compile(r"layer_\d+_expert_\d+_mp_rank_\d+_model_states\.pt")
EXPERT_PARAMETER = re.compile(
    r"(?P<layer>(?:.*\.)?deepspeed_moe\.experts\.deepspeed_experts\.)(?P<expert>\d{1,6})(?P<rest>\..+)", re.DOTALL
)
_TIED_PARAMETER = re.compile(r"(?P<module>tied_modules\.[^.]+\.)(?P<rest>.+)", re.DOTALL)
_LAYER_PREFIX = re.compile(r"(\d{1,5})\.")

_Arrays = dict[str, StoredArray]


def add_experts(metadata: MetadataBuilder, tag: Folder, experts_per_layer: list[int], buffers: Collection[str]) -> None:
    """Add the weights in each expert's file, whose names number it among all the experts of its layer."""
    expected = {
        f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt": (layer, expert)
        for layer, count in enumerate(experts_per_layer)
        for expert in range(count)
    }
    files = read_torch_files(tag, expected, partial(read_state_dict, metadata), metadata)
    expert_buffers = {match.group("layer", "rest") for match in map(EXPERT_PARAMETER.fullmatch, buffers) if match}
    examples: dict[int, list[re.Match[str]]] = {}
    for file, arrays in files.items():
        layer, _ = expected[file]
        examples[layer] = [match for match in map(EXPERT_PARAMETER.fullmatch, arrays) if match]
        file_buffers = {match[0] for match in examples[layer] if match.group("layer", "rest") in expert_buffers}
        for name, array in arrays.items():
            _add_weight(metadata, name, array, file_buffers)
    # The experts of a layer are alike, so any of them shows which weights a lost one had.
    lost = [expected[file] for file in expected if file not in files]
    names = [f"{match['layer']}{expert}{match['rest']}" for layer, expert in lost for match in examples.get(layer, ())]
    _report_absent(metadata, names, tag.path)
    may_have_untrained = bool(expert_buffers) or metadata.frozen != set()  # the optimizer names only trained weights
    if may_have_untrained and any(layer not in examples for layer, _ in lost):
        metadata.all_names_known = False


def add_layers(metadata: MetadataBuilder, tag: Folder, buffers: Collection[str], options: ReadOptions) -> None:
    """Add the weights in each layer's file. The model prefixes their names with the layer's number or tied key."""
    on_disk = [match for match in map(LAYER_FILE.fullmatch, tag.files()) if match]
    if any(int(match["tp_rank"] or 0) for match in on_disk):
        raise unsupported_layout_error(tag.path, "a Megatron tensor-parallel pipeline checkpoint", MEGATRON_FIX)
    with_masters = {int(match[1]) for match in map(_LAYER_PREFIX.match, [*metadata.weights, *buffers]) if match}
    numbers = with_masters | {int(match["layer"]) for match in on_disk}
    suffix = on_disk[0]["suffix"] if on_disk else ""
    expected = {f"layer_{number:02}{suffix}-model_states.pt": number for number in sorted(numbers)}
    files = read_torch_files(tag, expected, partial(read_state_dict, metadata), metadata)
    layers = {expected[file]: arrays for file, arrays in files.items()}
    without_masters = {number: arrays for number, arrays in layers.items() if number not in with_masters}
    prefixes = _tied_prefixes(tag.storage, metadata, without_masters)
    for number, arrays in layers.items():
        for name, array in arrays.items():
            _add_weight(metadata, prefixes.get(number, f"{number}.") + name, array, buffers)
    _report_absent(metadata, sorted(buffers), tag.path)
    tied = list(filter(_TIED_PARAMETER.fullmatch, metadata.weights))
    without_file = [name for name in tied if len(metadata.weights[name].copies) < 2]
    if without_file and metadata.frozen is not None and len(files) == len(expected):
        message = f"The file of the tied layer that holds {format_names(without_file)} is missing."
        metadata.findings.append(catalogue.MISSING(message, tag.path, tensors=without_file))
    # A lost layer without masters hides unknown weights, unless nothing is frozen and it can be taken to be tied.
    unknown_layers = numbers - layers.keys() - with_masters
    metadata.all_names_known &= not unknown_layers or (metadata.frozen == set() and bool(tied))
    _check_layers_without_file(metadata, tag, numbers, options)


def _add_weight(metadata: MetadataBuilder, name: str, array: StoredArray, buffers: Collection[str]) -> None:
    master = metadata.weights.get(name)
    if master is None:
        metadata.weights[name] = unsharded_tensor(array, "buffer" if name in buffers else "parameter")
        if metadata.frozen is not None and name not in buffers:
            metadata.frozen.add(name)
    elif master.shape != array.shape or master.dtype.castable != array.dtype.castable:
        message = f"{name} has the shape {list(array.shape)} in this file, and {list(master.shape)} in the optimizer."
        metadata.findings.append(catalogue.MIXED_STEPS(message, array.file, tensors=[name]))
    elif master.role == "parameter":
        metadata.weights[name] = master._replace(copies=master.copies + unsharded_tensor(array).copies)


def _report_absent(metadata: MetadataBuilder, names: Collection[str], path: str) -> None:
    if absent := [name for name in names if name not in metadata.weights]:
        metadata.absent += absent
        message = f"No file holds {format_names(absent)}."
        metadata.findings.append(catalogue.MISSING_TENSORS(message, path, tensors=absent))


def _check_layers_without_file(metadata: MetadataBuilder, tag: Folder, numbers: set[int], options: ReadOptions) -> None:
    """A layer that is a function has no file. The run's other checkpoints show whether a layer should have one."""
    for other in options.neighbours():
        if names := {int(match["layer"]): match[0] for match in map(LAYER_FILE.fullmatch, other.files()) if match}:
            for number in sorted(names.keys() - numbers):
                message = f"The file is missing, although {other.path} has one of that name."
                metadata.findings.append(catalogue.MISSING(message, tag.path_of(names[number])))
                metadata.all_names_known = False
            return
    if gaps := [str(number) for number in range(max(numbers, default=0)) if number not in numbers]:
        message = (
            f"There is no file for layer {format_names(gaps)}. That is normal for a layer that is a function, but "
            "means lost weights if it is a frozen or tied module."
        )
        fix = "Compare the layers with those of the model's PipelineModule."
        metadata.findings.append(catalogue.POSSIBLY_INCOMPLETE(message, tag.path, fix=fix, heuristic=True))


def _tied_prefixes(storage: Storage, metadata: MetadataBuilder, layers: dict[int, _Arrays]) -> dict[int, str]:
    """Return the prefix of each tied module among `layers`, which have no masters of their own. The rest are frozen."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for match in filter(None, map(_TIED_PARAMETER.fullmatch, metadata.weights)):
        modules[match["module"]][match["rest"]] = metadata.weights[match[0]]
    matches = [
        (number, prefix)
        for number, arrays in layers.items()
        for prefix, tensors in modules.items()
        if all(name in arrays and arrays[name].shape == tensor.shape for name, tensor in tensors.items())
    ]
    prefixes = {number: prefix for number, prefix in matches if _start_alike(storage, modules[prefix], layers[number])}
    for number, prefix in matches:  # a tied module's only file is its copy even if it is damaged
        if prefix not in prefixes.values():
            prefixes.setdefault(number, prefix)
    return prefixes


def _start_alike(storage: Storage, masters: dict[str, Tensor], layer: _Arrays) -> bool:
    """Return whether each master's first chunk starts with the values that the layer has there."""
    for name, tensor in masters.items():
        if chunk := next(iter(tensor.copies[0].chunks), None):
            copy = layer[name].view(chunk.region.start if isinstance(chunk.region, FlatRange) else 0, chunk.array.shape)
            if leading_bytes(storage, chunk.array, copy.dtype) != leading_bytes(storage, copy, copy.dtype):
                return False
    return True
