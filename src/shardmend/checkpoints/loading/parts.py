"""One description from all the parts of a checkpoint: a model that is stored twice gets two copies."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Part, ReadOptions
from shardmend.checkpoints.formats.trainer_state import may_have_skipped_steps, trainer_step
from shardmend.checkpoints.loading import flat_parameters, shapes
from shardmend.checkpoints.loading.auxiliary_files import find_config
from shardmend.checkpoints.loading.locate import CheckpointPaths
from shardmend.checkpoints.metadata import Layout, share_copies_with_ties
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, ShardmendError, over_limit_error
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_bytes, format_names, shorten
from shardmend.models.config_match import match_config
from shardmend.models.families import Config
from shardmend.models.names import canonical_name, strip_wrapper_prefixes
from shardmend.models.wrappers import match_base, prefix_splits
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import Shape
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.tensor import Copy, Tensor

MAX_EXPANSION = 64
"""Tied names and broadcast views make a model larger than its files, but not by more than this factor."""
_FREE_BYTES = 256 << 20


class CheckpointDraft(NamedTuple):
    storage: Storage
    paths: CheckpointPaths
    builder: MetadataBuilder
    config: Config | None
    config_path: str | None
    owns_config: bool
    """False for a config from a folder around the checkpoint, which may be another model's."""


def read_parts(
    storage: Storage, paths: CheckpointPaths, request: ReadOptions, key: str | None, base_shapes: Mapping[str, Shape]
) -> CheckpointDraft:
    parts = _read_weights(paths, request, key)
    findings = list(paths.findings)
    try:
        config, config_path = find_config(storage, paths) or (None, None)
    except DamagedFileError as fault:
        config, config_path = None, fault.finding.file
        findings.append(catalogue.BAD_SIDE_FILE(fault.finding.message, config_path, severity="warning"))

    owns_config = config_path is not None and storage.parent(config_path) not in paths.outer
    step = trainer_step(storage, paths.home)
    for _, part_metadata in parts[:1]:
        manifest.read_manifest(storage, paths.home).apply_to_resumable(part_metadata, step)
    for _, part_metadata in parts:
        part_metadata.apply_recorded_labels()
    metadata = _joined(paths, parts, config, base_shapes)
    _let_second_copy_decide(metadata)
    model = match_config(config, dict.fromkeys([*metadata.weights, *metadata.absent])) if config else None
    if model and config_path and (owns_config or metadata.shapes_inferred):
        shapes.judge_against_config(metadata, paths.path, config_path, model, is_export=paths.is_export)
    elif metadata.shapes_inferred:
        shapes.judge_inferred_shapes(metadata, paths.path, config, base_shapes)
    if (metadata.omits_frozen or metadata.may_omit_frozen) and not metadata.was_compared:
        shapes.judge_against_base(metadata, paths.path, base_shapes, config)
    for part in paths.support:
        support = part.read(request)
        _add_support(metadata, support, part.path)
        if step is not None and support.optimizer_step not in (None, step):
            findings += _other_step(storage, paths, part.path, step, support.optimizer_step or 0)
    metadata.findings += findings
    if metadata.step is None:
        metadata.step = step
    _bound_size(storage, paths.path, metadata)
    return CheckpointDraft(storage, paths, metadata, config, config_path, owns_config)


def _let_second_copy_decide(metadata: MetadataBuilder) -> None:
    """Drop the guess that ZeRO-3's weights are from another save, if an export beside them can decide that."""
    if not metadata.stale_files or not metadata.stale_files <= metadata.suspect_files:
        return
    for tensor in metadata.weights.values():
        files = [{chunk.array.file for chunk in copy.chunks} for copy in tensor.copies]
        if len(tensor.shape) > 1 and files[0] and files[0] <= metadata.stale_files and any(files[1:]):
            metadata.findings = [
                found for found in metadata.findings if not (found.heuristic and found.file in metadata.stale_files)
            ]
            metadata.stale_files = set()
            return


def _other_step(storage: Storage, paths: CheckpointPaths, path: str, step: int, counted: int) -> list[Finding]:
    """An optimizer never counts more steps than the Trainer. It counts fewer if fp16 skipped some, or it was reset."""
    if counted < step and may_have_skipped_steps(storage, paths.home):
        return []
    message = f"The optimizer has taken {counted} steps, and trainer_state.json is from step {step}."
    if counted > step:
        return [catalogue.MIXED_STEPS(message, path)]
    message += " Unless it was restarted on a resume, it is from another save."
    return [catalogue.MIXED_STEPS(message, path, heuristic=True)]


def _read_weights(paths: CheckpointPaths, request: ReadOptions, key: str | None) -> list[tuple[Part, MetadataBuilder]]:
    parts = []
    for part in paths.weights:
        try:
            parts.append((part, part.read(request)))
        except ShardmendError as error:
            exports = [other.path for other in paths.weights if other.kind == "export" and other is not part]
            if exports and error.fix is None:
                error.fix = f"The folder also holds {exports[0]}. To take that copy of the weights, name that file."
            raise
    if key is not None:
        for _, metadata in parts:
            _keep_key(metadata, key, paths.path, required=metadata is parts[0][1])
    if parts and parts[0][0].kind == "export":
        # Of two exports of one model, the more precise is the authority.
        names = parts[0][1].weights.keys()
        parts.sort(key=lambda pair: -_widest(pair[1]) if pair[1].weights.keys() >= names else 0)
    return parts


def _widest(metadata: MetadataBuilder) -> int:
    return max((tensor.dtype.itemsize for tensor in metadata.weights.values() if len(tensor.shape) > 1), default=0)


def _keep_key(metadata: MetadataBuilder, key: str, path: str, *, required: bool) -> None:
    names, end = [*metadata.weights, *metadata.absent], f".{key.removesuffix('.')}."
    prefixes = dict.fromkeys(
        prefix for name in names for prefix, _ in prefix_splits(name) if f".{prefix}".endswith(end)
    )
    prefixes = {end[1:]: None} if end[1:] in prefixes else prefixes
    if required and names and len(prefixes) != 1:
        keys = [prefix[:-1] for prefix in prefixes] or dict.fromkeys(name.partition(".")[0] for name in names)
        how = "several sets of" if prefixes else "no"
        raise ShardmendError(
            f"{path} has {how} tensors under {shorten(key)!r}.", f"Its keys are {format_names(keys, 10)}."
        )
    below = {name: name.removeprefix(prefix) for prefix in prefixes for name in names if name.startswith(prefix)}
    bare = strip_wrapper_prefixes(list(below.values()))
    renamed = {name: bare[rest] for name, rest in below.items()}
    metadata.absent = [renamed[name] for name in metadata.absent if name in renamed]
    metadata.weights = {
        renamed[name]: tensor._replace(tied_to=renamed.get(tensor.tied_to or ""))
        for name, tensor in metadata.weights.items()
        if name in renamed
    }


def _joined(
    paths: CheckpointPaths,
    parts: list[tuple[Part, MetadataBuilder]],
    config: Config | None,
    base_shapes: Mapping[str, Shape],
) -> MetadataBuilder:
    if not parts:
        finding = catalogue.MISSING("The folder has training state, but no file of weights.", paths.path)
        return MetadataBuilder(Layout("no weights"), names_complete=False, findings=[finding])
    for part, metadata in parts:
        flat_parameters.name_flat_parameters(metadata, part.path, config)
    known = _known_shapes([metadata for _, metadata in parts], config)
    for match in match_base(parts[0][1].weights, base_shapes, str((config or {}).get("model_type")))[:1]:
        known = {canonical_name(name): base_shapes[theirs] for name, theirs in match.names.items()} | known
    for part, metadata in parts:
        own = {name: known[canonical_name(name)] for name in metadata.weights if canonical_name(name) in known}
        flat_parameters.shape_flat_pieces(metadata, part.path, own)
        shapes.restore_shapes(metadata, part.path, own)
    (first, metadata), *siblings = parts
    if not metadata.weights and not metadata.absent and metadata.names_complete:
        raise ShardmendError(f"{first.path} holds no weights of a model.", "Name the model's own file or folder.")
    for part, sibling in siblings:
        _add_sibling(metadata, sibling, part.path)
        # Beside shards, a resume would load the single file.
        files = metadata.spare_files if first.kind == "training" else metadata.suspect_files
        files |= {part.path, *sibling.files}
    return metadata


def _known_shapes(all_metadata: list[MetadataBuilder], config: Config | None) -> dict[str, Shape]:
    """The shapes that a config or another part vouches for."""
    known: dict[str, Shape] = {}
    for metadata in all_metadata if len(all_metadata) > 1 else ():
        for name, tensor in () if metadata.flat_pieces else metadata.weights.items():
            other = known.get(canonical_name(name), (0,))
            if (len(tensor.shape), tensor.numel) > (len(other), prod(other)) and not shapes.looks_flat(name, tensor):
                known[canonical_name(name)] = tensor.shape
    for metadata in all_metadata:
        if config and (model := match_config(config, metadata.weights)):
            known = {canonical_name(name): shape for name, shape in model.shapes.items()} | {
                name: shape for name, shape in known.items() if len(shape) > 1 or name not in model.shapes
            }
    return known


def _add_sibling(metadata: MetadataBuilder, sibling: MetadataBuilder, path: str) -> None:
    names = {canonical_name(name): name for name in [*metadata.weights, *metadata.absent]}
    if names and sibling.weights and not any(canonical_name(name) in names for name in sibling.weights):
        message = "It holds other weights than the rest of the folder, and was not read."
        finding = catalogue.NOT_INCLUDED(message, path, fix="To read it, name it.", severity="warning")
        metadata.findings.append(finding)
        return
    unlike = []
    for theirs, tensor in sibling.weights.items():
        name = names.get(canonical_name(theirs), theirs)
        if name in metadata.weights:
            own = metadata.weights[name]
            if tensor.shape != own.shape:
                unlike.append(f"{theirs} is {list(tensor.shape)}, not {list(own.shape)}")
            elif tensor.dtype == own.dtype or (tensor.dtype.castable and own.dtype.castable):
                for same in [name] if own.tied_to is None else [name, own.tied_to]:
                    held = metadata.weights[same]
                    metadata.weights[same] = held._replace(copies=held.copies + tensor.copies)
        elif name in metadata.absent or not metadata.names_complete:
            metadata.weights[name] = _adopted(tensor, metadata)
    metadata.weights = share_copies_with_ties(metadata.weights)
    if unlike:
        message = f"It holds another model than the rest of the folder: {format_names(unlike, 2)}."
        metadata.findings.append(catalogue.COPIES_DISAGREE(message, path))
    metadata.absent = [name for name in metadata.absent if name not in metadata.weights]
    if not metadata.names_complete:
        metadata.absent += [name for name in sibling.absent if name not in {*metadata.weights, *names.values()}]
        metadata.names_complete = sibling.names_complete
    metadata.add_files_of(sibling)


def _adopted(tensor: Tensor, metadata: MetadataBuilder) -> Tensor:
    """A weight that only a sibling has. If that copy has 16 bits, what was lost may have had more."""
    widths = {other.dtype.itemsize for other in metadata.weights.values() if other.dtype.castable}
    lost = (Copy(FLOAT32, ()),) if tensor.dtype.castable and tensor.dtype.itemsize < max(widths, default=4) else ()
    return Tensor(tensor.shape, lost + tensor.copies, tensor.role)


def _add_support(metadata: MetadataBuilder, support: MetadataBuilder, path: str) -> None:
    label = path.rpartition("/")[2]
    metadata.optimizer_tensors |= {f"{label}: {name}": tensor for name, tensor in support.optimizer_tensors.items()}
    metadata.has_optimizer |= support.has_optimizer
    metadata.optimizers += support.optimizers
    metadata.extras |= {key: value for key, value in support.extras.items() if metadata.extras.get(key) is None}
    metadata.add_files_of(support)
    metadata.versions = metadata.versions or support.versions
    metadata.step = support.step if metadata.step is None else metadata.step


def _bound_size(storage: Storage, path: str, metadata: MetadataBuilder) -> None:
    tensors = [*metadata.weights.values(), *metadata.optimizer_tensors.values()]
    claimed = sum(tensor.size_bytes for tensor in tensors)
    if claimed > _FREE_BYTES:
        stored = sum(entry.size_bytes for file in set(metadata.files) if (entry := storage.stat(file)))
        limit = _FREE_BYTES + MAX_EXPANSION * stored
        # A damaged checkpoint claims much more than it holds. That costs nothing, since only pieces are read.
        if claimed > limit and sum(_held_bytes(tensor) for tensor in tensors) > limit:
            raise over_limit_error(
                path, f"it repeats {format_bytes(stored)} of data to {format_bytes(claimed)} of tensors"
            )


def _held_bytes(tensor: Tensor) -> int:
    return sum(chunk.region.numel * copy.dtype.itemsize for copy in tensor.copies for chunk in copy.chunks)
