"""From an audited checkpoint to a `Snapshot`: the run as its live model and optimizer held it."""

import re
from typing import Literal

from shardmend.architectures.families import is_from_transformers_5
from shardmend.architectures.fit import fit, is_rebuilt_buffer
from shardmend.architectures.ties import ties_embeddings
from shardmend.checkpoints.adapter_config import adapter_config_of, live_names
from shardmend.checkpoints.assemble import Assembled
from shardmend.checkpoints.optimizer import parameters_in_order, read_scalars
from shardmend.findings.errors import ShardmendError
from shardmend.formats.snapshot import Snapshot
from shardmend.storage.base import Storage
from shardmend.tensors.description import Role, Tensor
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.names import is_adapter_name, is_buffer_name, is_parameter_name, same_weight, without_wrappers
from shardmend.tensors.training import Group, Key, Optimizer, as_number

_IN_A_LAYER = re.compile(r"\.\d+\.")


def snapshot_of(source: Assembled, storage: Storage, optimizers: list[Optimizer]) -> Snapshot:
    """`storage` is the source's, mended."""
    description, path = source.description, source.located.path
    if len(optimizers) > 1:
        fix = "`shardmend merge --optimizer` gives the state of all of them, by parameter."
        raise ShardmendError(f"{path} holds {len(optimizers)} optimizers, and these layouts hold one.", fix)
    names = _live_names(source)
    optimizer = _in_script_order(source, optimizers[0])
    optimizer = optimizer.renamed({key: names.get(str(key), str(key)) for g in optimizer.groups for key in g.members})
    weights = {
        names[name]: tensor._replace(tied_to=tensor.tied_to and names[tensor.tied_to])
        for name, tensor in _with_tied_head(source).items()
        if names.setdefault(name, name)
    }
    singles = _single_value_keys(optimizer, weights)
    state = {str(name): read_scalars(storage, path, held, singles) for name, held in optimizer.state.items()}
    groups = [Group(read_scalars(storage, path, held, held), members) for held, members in optimizer.groups]
    has_base = any(".base_layer.weight" in name and _IN_A_LAYER.search(name) for name in weights)
    trained = {str(key) for group in groups for key in group.members}
    return Snapshot(
        path,
        _with_roles(weights, trained),
        groups,
        state,
        saved_step(source, state) or 0,
        dict(description.extras),
        description.engine,
        dict(description.engine.config) if description.engine else {},
        loop_of(source),
        description.omits_frozen or (any(map(is_adapter_name, weights)) and not has_base and not description.frozen),
        [
            name
            for name, tensor in weights.items()
            if (tensor.tied_to or name) not in trained and _is_in_doubt(name, tensor)
        ],
        has_order=optimizer.has_order,
    )


def _single_value_keys(optimizer: Optimizer, weights: dict[str, Tensor]) -> set[str]:
    """Return the keys of the state that is one number for a whole parameter, such as NAdam's `mu_product`."""
    keys = {"step"}
    for name, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dtype == FLOAT32 and value.shape != weights[str(name)].shape:
                keys.add(key)
    return keys


def optimizer_steps(state: dict[str, dict[str, object]]) -> int | None:
    """Return how often the optimizer has stepped, or None if it does not count."""
    counts = (as_number(held.get("step")) for held in state.values())
    return max((int(count) for count in counts if count is not None), default=None)


def saved_step(source: Assembled, state: dict[str, dict[str, object]]) -> int | None:
    """Return the run's own count of steps or else the optimizer's, and None if neither was saved."""
    description = source.description
    counts = [description.step, *(description.extras.get(key) for key in ("global_steps", "global_step", "step"))]
    return next((count for count in counts if type(count) is int), optimizer_steps(state))


def loop_of(source: Assembled) -> Literal["trainer", "accelerate"] | None:
    """Return the library whose file names the checkpoint has."""
    names, engine = source.storage.listing(source.located.home), source.description.engine
    if "trainer_state.json" in names:
        return "trainer"
    by_accelerate = {"random_states_0.pkl", "optimizer.bin", "optimizer_0", "optimizer_0_rank0.bin"} & names.keys()
    return "accelerate" if by_accelerate or (engine and engine.tag == "pytorch_model") else None


def _live_names(source: Assembled) -> dict[str, str]:
    """`save_pretrained` changes some names. Only DeepSpeed's are certain to be the model's own."""
    weights = source.description.weights
    if source.description.engine:
        return {name: name for name in weights}
    names = live_names(weights, adapter_config_of(source) if any(map(is_adapter_name, weights)) else None)
    # The Trainer saves no adapter config under FSDP. There the optimizer's names show which modules PEFT has copied.
    keys = [key for optimizer in source.description.optimizers for key in optimizer.state if isinstance(key, str)]
    for name in without_wrappers(keys).values():
        if ".modules_to_save." in name and same_weight(name) in weights:
            names[same_weight(name)] = name
    if "embed_out.weight" in weights and source.located.is_export and is_from_transformers_5(source.config or {}):
        names["embed_out.weight"] = "lm_head.weight"
    return names


def _with_tied_head(source: Assembled) -> dict[str, Tensor]:
    """safetensors leaves a tied head out, and a strict load wants it."""
    weights, config = source.description.weights, source.config
    model = fit(config, weights) if config and ties_embeddings(config) else None
    has_other_head = model is not None and any(not name.startswith(model.embedding.split(".")[0]) for name in weights)
    if model and model.head and model.head not in weights and model.embedding in weights and not has_other_head:
        return weights | {model.head: weights[model.embedding]._replace(tied_to=model.embedding)}
    return weights


def _in_script_order(source: Assembled, optimizer: Optimizer) -> Optimizer:
    """Without `use_orig_params`, FSDP1 lists the root unit's parameters first, which no other wrapper would."""
    order = None if source.description.engine else parameters_in_order(source.description, source.config)
    if order is None or len(optimizer.groups) != 1 or not set(optimizer.groups[0].members) <= set(order):
        return optimizer
    settings, members = optimizer.groups[0]
    held = set(members)
    in_model: list[Key] = [name for name in order if name in held]
    if members == sorted(in_model, key=lambda name: bool(_IN_A_LAYER.search(str(name)))):
        optimizer.groups = [Group(settings, in_model)]
    return optimizer


def _checksums(tensor: Tensor) -> object:
    """Equal for two tensors only if their values are. DCP stores a tied weight once for each of its names."""
    pieces = tensor.copies[0].pieces
    if not isinstance(pieces, (list, tuple)) or len(tensor.shape) < 2:
        return None
    marks = [(region, array.record.crc) for region, array in pieces if array.span_bytes == array.record.size_bytes]
    return (tensor.shape, frozenset(marks)) if len(marks) == len(pieces) and all(crc for _, crc in marks) else None


def _is_in_doubt(name: str, tensor: Tensor) -> bool:
    is_named = is_parameter_name(name, len(tensor.shape)) or is_buffer_name(name) or is_rebuilt_buffer(name)
    return tensor.role == "unknown" and tensor.dtype.castable and not is_named and "mask" not in name


def _with_roles(weights: dict[str, Tensor], trained: set[str]) -> dict[str, Tensor]:
    owners = {_checksums(weights[name]): name for name in reversed(weights) if name in trained}
    settled = {}
    for name, tensor in weights.items():
        owner = tensor.tied_to or name
        if owner not in trained and tensor.role == "unknown" and (mark := _checksums(tensor)):
            owner = owners.get(mark, owner)
        is_matrix = len(tensor.shape) > 1 and _IN_A_LAYER.search(name) is not None
        looks_frozen = is_parameter_name(name, len(tensor.shape)) or (is_matrix and _is_in_doubt(name, tensor))
        guessed: Role = "parameter" if owner in trained or looks_frozen else "buffer"
        role = guessed if tensor.role == "unknown" else tensor.role
        settled[name] = tensor._replace(role=role, tied_to=None if owner == name else owner)
    return settled
