"""The files that hold parts of the module in place of the model states: a pipeline's layers, and experts."""

import re
from collections.abc import Collection, Iterator
from functools import partial

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import entries_of
from shardmend.checkpoints.containers.scalars import leading_bytes
from shardmend.checkpoints.containers.torch_file import TorchFile, is_tensor
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.shares import EXPERT
from shardmend.checkpoints.formats.named_files import read_named
from shardmend.checkpoints.formats.part import Folder, ReadOptions
from shardmend.checkpoints.formats.unsupported import MEGATRON_FIX
from shardmend.findings import catalogue
from shardmend.findings.errors import unsupported_layout_error
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import StoredArray
from shardmend.tensors.tensor import Tensor, unsharded_tensor

LAYER_FILE = re.compile(r"layer_(\d{2,5})((?:-\w+_(\d+))?)-model_states\.pt")
EXPERT_FILE = re.compile(r"layer_(\d+)_expert_(\d+)_mp_rank_\d+_model_states\.pt")
_TIED = re.compile(r"(tied_modules\.[^.]+\.)(.+)", re.DOTALL)
_IN_LAYER = re.compile(r"(\d{1,5})\.")


def _arrays(metadata: MetadataBuilder, file: TorchFile) -> dict[str, StoredArray]:
    entries = {checked.tensor_name(name): value for name, value in entries_of(file.value).items()}
    if others := [name for name, value in entries.items() if not is_tensor(value)]:
        metadata.findings.append(catalogue.not_tensors(others, file.path))
    return {name: file.array(value) for name, value in entries.items() if is_tensor(value)}


def _add(metadata: MetadataBuilder, name: str, array: StoredArray, buffers: Collection[str]) -> None:
    held = metadata.weights.get(name)
    if held is None:
        metadata.weights[name] = unsharded_tensor(array, "buffer" if name in buffers else "parameter")
        if metadata.frozen is not None and name not in buffers:
            metadata.frozen.add(name)
    elif held.shape != array.shape or held.dtype.castable != array.dtype.castable:
        message = f"Its {name} is {list(array.shape)}, and the optimizer's is {list(held.shape)}."
        metadata.findings.append(catalogue.MIXED_STEPS(message, array.file, tensors=[name]))
    elif held.role == "parameter":
        metadata.weights[name] = held._replace(copies=held.copies + unsharded_tensor(array).copies)


def _note_absent(metadata: MetadataBuilder, names: Collection[str], path: str) -> None:
    if absent := [name for name in names if name not in metadata.weights]:
        metadata.absent += absent
        metadata.findings.append(
            catalogue.MISSING_TENSORS(f"No file holds {format_names(absent)}.", path, tensors=absent)
        )


def add_experts(metadata: MetadataBuilder, tag: Folder, counts: list[int], buffers: Collection[str]) -> None:
    """Each expert has a file, in which it has its number among all the experts of its layer."""
    seats = {
        f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt": (layer, expert)
        for layer, count in enumerate(counts)
        for expert in range(count)
    }
    held = read_named(tag, seats, partial(_arrays, metadata), metadata)
    local = {(match[1], match[3]) for match in map(EXPERT.fullmatch, buffers) if match}
    examples: dict[int, list[re.Match[str]]] = {}
    for file, arrays in held.items():
        examples[seats[file][0]] = matches = [match for match in map(EXPERT.fullmatch, arrays) if match]
        own_buffers = {match[0] for match in matches if (match[1], match[3]) in local}
        for name, array in arrays.items():
            _add(metadata, name, array, own_buffers)
    # The experts of a layer are alike, so any of them says what a lost one had.
    lost = [seat for file, seat in seats.items() if file not in held]
    _note_absent(
        metadata, [f"{m[1]}{expert}{m[3]}" for layer, expert in lost for m in examples.get(layer, ())], tag.path
    )
    if any(layer not in examples for layer, _ in lost) and (local or metadata.frozen != set()):
        metadata.names_complete = False


def add_layers(metadata: MetadataBuilder, tag: Folder, buffers: Collection[str], request: ReadOptions) -> None:
    """Each layer that is a module has a file, with names of its own. The model calls a tied one by its key."""
    on_disk = [match for match in map(LAYER_FILE.fullmatch, tag.files()) if match]
    if any(int(match[3] or 0) for match in on_disk):
        raise unsupported_layout_error(
            tag.path, "a pipeline checkpoint with Megatron's tensor parallelism", MEGATRON_FIX
        )
    known = {int(match[1]) for match in map(_IN_LAYER.match, [*metadata.weights, *buffers]) if match}
    numbers = sorted(known | {int(match[1]) for match in on_disk})
    files = {f"layer_{number:02}{on_disk[0][2] if on_disk else ''}-model_states.pt": number for number in numbers}
    held = {
        files[file]: arrays for file, arrays in read_named(tag, files, partial(_arrays, metadata), metadata).items()
    }
    prefixes = _tied_prefixes(tag.storage, metadata, {n: arrays for n, arrays in held.items() if n not in known})
    for number, arrays in held.items():
        for name, array in arrays.items():
            _add(metadata, prefixes.get(number, f"{number}.") + name, array, buffers)
    _note_absent(metadata, sorted(buffers), tag.path)
    unfiled = [name for name, tensor in metadata.weights.items() if _TIED.fullmatch(name) and len(tensor.copies) < 2]
    if unfiled and metadata.frozen is not None and len(held) == len(files):
        message = f"The file of the tied layer that holds {format_names(unfiled)} is missing."
        metadata.findings.append(catalogue.MISSING(message, tag.path, tensors=unfiled))
    metadata.names_complete &= all(number in held or number in known for number in numbers) or (
        metadata.frozen == set() and any(map(_TIED.fullmatch, metadata.weights))
    )
    _note_layers_without_a_file(metadata, tag, set(numbers), request)


def _note_layers_without_a_file(
    metadata: MetadataBuilder, tag: Folder, numbers: set[int], request: ReadOptions
) -> None:
    """A layer that is a function has no file. The run's other checkpoints show whether a layer should have one."""
    for other in request.neighbours():
        theirs = {int(match[1]): match[0] for match in map(LAYER_FILE.fullmatch, other.files()) if match}
        if not theirs:
            continue
        for number in sorted(theirs.keys() - numbers):
            message = f"The file is missing. {other.path} has it."
            metadata.findings.append(catalogue.MISSING(message, tag.path_of(theirs[number])))
            metadata.names_complete = False
        return
    if gaps := [str(number) for number in range(max(numbers, default=0)) if number not in numbers]:
        message = (
            f"Layer {format_names(gaps)} has no file. That is right for a function, and a loss for a frozen or "
            "tied module."
        )
        fix = "Compare the layers with those of the model's PipelineModule."
        metadata.findings.append(catalogue.POSSIBLY_INCOMPLETE(message, tag.path, fix=fix, heuristic=True))


def _tied_prefixes(
    storage: Storage, metadata: MetadataBuilder, layers: dict[int, dict[str, StoredArray]]
) -> dict[int, str]:
    """Of the layers that have no parameter under their own number: those that are tied, rather than frozen."""
    modules: dict[str, dict[str, Tensor]] = {}
    for match in filter(None, map(_TIED.fullmatch, metadata.weights)):
        modules.setdefault(match[1], {})[match[2]] = metadata.weights[match[0]]
    alike = [
        (number, prefix)
        for number, arrays in layers.items()
        for prefix, tensors in modules.items()
        if all(name in arrays and arrays[name].shape == tensor.shape for name, tensor in tensors.items())
    ]
    prefixes = {n: prefix for n, prefix in alike if all(_agreements(storage, modules[prefix], layers[n]))}
    for number, prefix in alike:  # a tied module's only file is its copy even if it is damaged
        if prefix not in prefixes.values():
            prefixes.setdefault(number, prefix)
    return prefixes


def _agreements(storage: Storage, masters: dict[str, Tensor], layer: dict[str, StoredArray]) -> Iterator[bool]:
    for name, tensor in masters.items():
        for region, array in list(tensor.copies[0].chunks)[:1]:
            theirs = layer[name].view(region[0] if isinstance(region[0], int) else 0, array.shape)
            yield leading_bytes(storage, array, theirs.dtype) == leading_bytes(storage, theirs, theirs.dtype)
