"""From an audited checkpoint to a `TrainingState`: the run as its live model and optimizer held it."""

import re
from typing import Literal

from shardmend.checkpoints.export.adapter_config import adapter_config_of, live_adapter_names
from shardmend.checkpoints.formats.training_state import TrainingState
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.optimizer import parameters_in_order, read_scalars
from shardmend.findings.errors import ShardmendError
from shardmend.models.config_match import is_rebuilt_buffer, match_config
from shardmend.models.families import is_from_transformers_5
from shardmend.models.names import (
    canonical_name,
    is_adapter_name,
    is_buffer_name,
    is_parameter_name,
    strip_wrapper_prefixes,
)
from shardmend.models.ties import ties_embeddings
from shardmend.storage.base import Storage
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.optimizer import OptimizerState, ParamGroup, ParamKey, as_number
from shardmend.tensors.tensor import Role, Tensor

_IN_A_LAYER = re.compile(r"\.\d+\.")


def extract_training_state(
    checkpoint: LoadedCheckpoint, storage: Storage, optimizers: list[OptimizerState]
) -> TrainingState:
    """`storage` is the source's, mended."""
    metadata, path = checkpoint.metadata, checkpoint.paths.path
    if len(optimizers) > 1:
        fix = "`shardmend merge --optimizer` gives the state of all of them, by parameter."
        raise ShardmendError(f"{path} holds {len(optimizers)} optimizers, and these layouts hold one.", fix)
    names = _live_names(checkpoint)
    optimizer = _in_script_order(checkpoint, optimizers[0])
    optimizer = optimizer.renamed({key: names.get(str(key), str(key)) for g in optimizer.groups for key in g.members})
    weights = {
        names[name]: tensor._replace(tied_to=tensor.tied_to and names[tensor.tied_to])
        for name, tensor in _with_tied_head(checkpoint).items()
        if names.setdefault(name, name)
    }
    singles = _single_value_keys(optimizer, weights)
    state = {str(name): read_scalars(storage, path, held, singles) for name, held in optimizer.state.items()}
    groups = [ParamGroup(read_scalars(storage, path, held, held), members) for held, members in optimizer.groups]
    has_base = any(".base_layer.weight" in name and _IN_A_LAYER.search(name) for name in weights)
    trained = {str(key) for group in groups for key in group.members}
    return TrainingState(
        path,
        _with_roles(weights, trained),
        groups,
        state,
        saved_step(checkpoint, state) or 0,
        dict(metadata.training.extras),
        metadata.training.engine,
        dict(metadata.training.engine.config) if metadata.training.engine else {},
        loop_of(checkpoint),
        metadata.completeness.omits_frozen
        or (any(map(is_adapter_name, weights)) and not has_base and not metadata.training.frozen),
        [
            name
            for name, tensor in weights.items()
            if (tensor.tied_to or name) not in trained and _is_in_doubt(name, tensor)
        ],
        has_order=optimizer.has_order,
    )


def _single_value_keys(optimizer: OptimizerState, weights: dict[str, Tensor]) -> set[str]:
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


def saved_step(checkpoint: LoadedCheckpoint, state: dict[str, dict[str, object]]) -> int | None:
    """Return the run's own count of steps or else the optimizer's, and None if neither was saved."""
    metadata = checkpoint.metadata
    counts = [metadata.step, *(metadata.training.extras.get(key) for key in ("global_steps", "global_step", "step"))]
    return next((count for count in counts if type(count) is int), optimizer_steps(state))


def loop_of(checkpoint: LoadedCheckpoint) -> Literal["trainer", "accelerate"] | None:
    """Return the library whose file names the checkpoint has."""
    names, engine = checkpoint.storage.listing(checkpoint.paths.home), checkpoint.metadata.training.engine
    if "trainer_state.json" in names:
        return "trainer"
    by_accelerate = {"random_states_0.pkl", "optimizer.bin", "optimizer_0", "optimizer_0_rank0.bin"} & names.keys()
    return "accelerate" if by_accelerate or (engine and engine.tag == "pytorch_model") else None


def _live_names(checkpoint: LoadedCheckpoint) -> dict[str, str]:
    """`save_pretrained` changes some names. Only DeepSpeed's are certain to be the model's own."""
    weights = checkpoint.metadata.weights
    if checkpoint.metadata.training.engine:
        return {name: name for name in weights}
    names = live_adapter_names(weights, adapter_config_of(checkpoint) if any(map(is_adapter_name, weights)) else None)
    # The Trainer saves no adapter config under FSDP. There the optimizer's names show which modules PEFT has copied.
    keys = [
        key for optimizer in checkpoint.metadata.training.optimizers for key in optimizer.state if isinstance(key, str)
    ]
    for name in strip_wrapper_prefixes(keys).values():
        if ".modules_to_save." in name and canonical_name(name) in weights:
            names[canonical_name(name)] = name
    if "embed_out.weight" in weights and checkpoint.paths.is_export and is_from_transformers_5(checkpoint.config or {}):
        names["embed_out.weight"] = "lm_head.weight"
    return names


def _with_tied_head(checkpoint: LoadedCheckpoint) -> dict[str, Tensor]:
    """safetensors leaves a tied head out, and a strict load wants it."""
    weights, config = dict(checkpoint.metadata.weights), checkpoint.config
    model = match_config(config, weights) if config and ties_embeddings(config) else None
    has_other_head = model is not None and any(not name.startswith(model.embedding.split(".")[0]) for name in weights)
    if model and model.head and model.head not in weights and model.embedding in weights and not has_other_head:
        return weights | {model.head: weights[model.embedding]._replace(tied_to=model.embedding)}
    return weights


def _in_script_order(checkpoint: LoadedCheckpoint, optimizer: OptimizerState) -> OptimizerState:
    """Without `use_orig_params`, FSDP1 lists the root unit's parameters first, which no other wrapper would."""
    order = None if checkpoint.metadata.training.engine else parameters_in_order(checkpoint.metadata, checkpoint.config)
    if order is None or len(optimizer.groups) != 1 or not set(optimizer.groups[0].members) <= set(order):
        return optimizer
    settings, members = optimizer.groups[0]
    held = set(members)
    in_model: list[ParamKey] = [name for name in order if name in held]
    if members == sorted(in_model, key=lambda name: bool(_IN_A_LAYER.search(str(name)))):
        optimizer.groups = [ParamGroup(settings, in_model)]
    return optimizer


def _checksums(tensor: Tensor) -> object:
    """Equal for two tensors only if their values are. DCP stores a tied weight once for each of its names."""
    chunks = tensor.copies[0].chunks
    if not isinstance(chunks, (list, tuple)) or len(tensor.shape) < 2:
        return None
    marks = [
        (region, array.checksum_range.crc)
        for region, array in chunks
        if array.span_bytes == array.checksum_range.size_bytes
    ]
    return (tensor.shape, frozenset(marks)) if len(marks) == len(chunks) and all(crc for _, crc in marks) else None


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
