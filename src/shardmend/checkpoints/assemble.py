"""One description from all the parts of a checkpoint: a model that is stored twice gets two copies."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from shardmend.architectures.families import Config
from shardmend.architectures.fit import fit
from shardmend.architectures.wrappers import match_base, splits
from shardmend.checkpoints import flat_parameters, shapes
from shardmend.checkpoints.companions import find_config
from shardmend.checkpoints.locate import Located
from shardmend.findings import catalogue
from shardmend.findings.errors import FileFault, ShardmendError, past_limit
from shardmend.findings.finding import Finding
from shardmend.findings.words import byte_size, clipped, some
from shardmend.formats import manifest
from shardmend.formats.part import Part, Request
from shardmend.formats.trainer_state import may_have_skipped_steps, trainer_step
from shardmend.storage.base import Storage
from shardmend.tensors.description import Copy, Description, Tensor
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.names import same_weight, without_wrappers
from shardmend.tensors.pieces import Shape

MAX_EXPANSION = 64
"""Tied names and broadcast views make a model larger than its files, but not by more than this factor."""
_FREE_BYTES = 256 << 20


class Assembled(NamedTuple):
    storage: Storage
    located: Located
    description: Description
    config: Config | None
    config_path: str | None
    owns_config: bool
    """False for a config from a folder around the checkpoint, which may be another model's."""


def assemble(
    storage: Storage, located: Located, request: Request, key: str | None, base_shapes: Mapping[str, Shape]
) -> Assembled:
    parts = _read_weights(located, request, key)
    findings = list(located.findings)
    try:
        config, config_path = find_config(storage, located) or (None, None)
    except FileFault as fault:
        config, config_path = None, fault.finding.file
        findings.append(catalogue.BAD_SIDE_FILE(fault.finding.message, config_path, severity="warning"))

    owns_config = config_path is not None and storage.parent(config_path) not in located.outer
    step = trainer_step(storage, located.home)
    for _, part_description in parts[:1]:
        manifest.recall_resumable(storage, located.home, part_description, step)
    for _, part_description in parts:
        part_description.apply_recorded_labels()
    description = _joined(located, parts, config, base_shapes)
    _let_second_copy_decide(description)
    model = fit(config, dict.fromkeys([*description.weights, *description.absent])) if config else None
    if model and config_path and (owns_config or description.shapes_inferred):
        shapes.judge_against_config(description, located.path, config_path, model, is_export=located.is_export)
    elif description.shapes_inferred:
        shapes.judge_inferred_shapes(description, located.path, config, base_shapes)
    if (description.omits_frozen or description.may_omit_frozen) and not description.was_compared:
        shapes.judge_against_base(description, located.path, base_shapes, config)
    for part in located.support:
        support = part.read(request)
        _add_support(description, support, part.path)
        if step is not None and support.optimizer_step not in (None, step):
            findings += _other_step(storage, located, part.path, step, support.optimizer_step or 0)
    description.findings += findings
    if description.step is None:
        description.step = step
    _bound_size(storage, located.path, description)
    return Assembled(storage, located, description, config, config_path, owns_config)


def _let_second_copy_decide(description: Description) -> None:
    """Drop the guess that ZeRO-3's weights are from another save, if an export beside them can decide that."""
    if not description.stale_files or not description.stale_files <= description.suspect_files:
        return
    for tensor in description.weights.values():
        files = [{piece.array.record.file for piece in copy.pieces} for copy in tensor.copies]
        if len(tensor.shape) > 1 and files[0] and files[0] <= description.stale_files and any(files[1:]):
            description.findings = [
                found
                for found in description.findings
                if not (found.heuristic and found.file in description.stale_files)
            ]
            description.stale_files = set()
            return


def _other_step(storage: Storage, located: Located, path: str, step: int, counted: int) -> list[Finding]:
    """An optimizer never counts more steps than the Trainer. It counts fewer if fp16 skipped some, or it was reset."""
    if counted < step and may_have_skipped_steps(storage, located.home):
        return []
    message = f"The optimizer has taken {counted} steps, and trainer_state.json is from step {step}."
    if counted > step:
        return [catalogue.MIXED_STEPS(message, path)]
    message += " Unless it was restarted on a resume, it is from another save."
    return [catalogue.MIXED_STEPS(message, path, heuristic=True)]


def _read_weights(located: Located, request: Request, key: str | None) -> list[tuple[Part, Description]]:
    parts = []
    for part in located.weights:
        try:
            parts.append((part, part.read(request)))
        except ShardmendError as error:
            exports = [other.path for other in located.weights if other.kind == "export" and other is not part]
            if exports and error.fix is None:
                error.fix = f"The folder also holds {exports[0]}. To take that copy of the weights, name that file."
            raise
    if key is not None:
        for _, description in parts:
            _keep_key(description, key, located.path, required=description is parts[0][1])
    if parts and parts[0][0].kind == "export":
        # Of two exports of one model, the more precise is the authority.
        names = parts[0][1].weights.keys()
        parts.sort(key=lambda pair: -_widest(pair[1]) if pair[1].weights.keys() >= names else 0)
    return parts


def _widest(description: Description) -> int:
    return max((tensor.dtype.itemsize for tensor in description.weights.values() if len(tensor.shape) > 1), default=0)


def _keep_key(description: Description, key: str, path: str, *, required: bool) -> None:
    names, end = [*description.weights, *description.absent], f".{key.removesuffix('.')}."
    prefixes = dict.fromkeys(prefix for name in names for prefix, _ in splits(name) if f".{prefix}".endswith(end))
    prefixes = {end[1:]: None} if end[1:] in prefixes else prefixes
    if required and names and len(prefixes) != 1:
        keys = [prefix[:-1] for prefix in prefixes] or dict.fromkeys(name.partition(".")[0] for name in names)
        how = "several sets of" if prefixes else "no"
        raise ShardmendError(f"{path} has {how} tensors under {clipped(key)!r}.", f"Its keys are {some(keys, 10)}.")
    below = {name: name.removeprefix(prefix) for prefix in prefixes for name in names if name.startswith(prefix)}
    bare = without_wrappers(list(below.values()))
    renamed = {name: bare[rest] for name, rest in below.items()}
    description.absent = [renamed[name] for name in description.absent if name in renamed]
    description.weights = {
        renamed[name]: tensor._replace(tied_to=renamed.get(tensor.tied_to or ""))
        for name, tensor in description.weights.items()
        if name in renamed
    }


def _joined(
    located: Located, parts: list[tuple[Part, Description]], config: Config | None, base_shapes: Mapping[str, Shape]
) -> Description:
    if not parts:
        finding = catalogue.MISSING("The folder has training state, but no file of weights.", located.path)
        return Description("no weights", names_complete=False, findings=[finding])
    for part, description in parts:
        flat_parameters.name_flat_parameters(description, part.path, config)
    known = _known_shapes([description for _, description in parts], config)
    for match in match_base(parts[0][1].weights, base_shapes, str((config or {}).get("model_type")))[:1]:
        known = {same_weight(name): base_shapes[theirs] for name, theirs in match.names.items()} | known
    for part, description in parts:
        own = {name: known[same_weight(name)] for name in description.weights if same_weight(name) in known}
        flat_parameters.shape_flat_pieces(description, part.path, own)
        shapes.restore_shapes(description, part.path, own)
    (first, description), *siblings = parts
    if not description.weights and not description.absent and description.names_complete:
        raise ShardmendError(f"{first.path} holds no weights of a model.", "Name the model's own file or folder.")
    for part, sibling in siblings:
        _add_sibling(description, sibling, part.path)
        # Beside shards, a resume would load the single file.
        files = description.spare_files if first.kind == "training" else description.suspect_files
        files |= {part.path, *sibling.files}
    return description


def _known_shapes(descriptions: list[Description], config: Config | None) -> dict[str, Shape]:
    """The shapes that a config or another part vouches for."""
    known: dict[str, Shape] = {}
    for description in descriptions if len(descriptions) > 1 else ():
        for name, tensor in () if description.flat_pieces else description.weights.items():
            other = known.get(same_weight(name), (0,))
            if (len(tensor.shape), tensor.numel) > (len(other), prod(other)) and not shapes.looks_flat(name, tensor):
                known[same_weight(name)] = tensor.shape
    for description in descriptions:
        if config and (model := fit(config, description.weights)):
            known = {same_weight(name): shape for name, shape in model.shapes.items()} | {
                name: shape for name, shape in known.items() if len(shape) > 1 or name not in model.shapes
            }
    return known


def _add_sibling(description: Description, sibling: Description, path: str) -> None:
    names = {same_weight(name): name for name in [*description.weights, *description.absent]}
    if names and sibling.weights and not any(same_weight(name) in names for name in sibling.weights):
        message = "It holds other weights than the rest of the folder, and was not read."
        finding = catalogue.NOT_INCLUDED(message, path, fix="To read it, name it.", severity="warning")
        description.findings.append(finding)
        return
    unlike = []
    for theirs, tensor in sibling.weights.items():
        name = names.get(same_weight(theirs), theirs)
        if name in description.weights:
            own = description.weights[name]
            if tensor.shape != own.shape:
                unlike.append(f"{theirs} is {list(tensor.shape)}, not {list(own.shape)}")
            elif tensor.dtype == own.dtype or (tensor.dtype.castable and own.dtype.castable):
                for same in [name] if own.tied_to is None else [name, own.tied_to]:
                    held = description.weights[same]
                    description.weights[same] = held._replace(copies=held.copies + tensor.copies)
        elif name in description.absent or not description.names_complete:
            description.weights[name] = _adopted(tensor, description)
    description.share_copies_with_ties()
    if unlike:
        message = f"It holds another model than the rest of the folder: {some(unlike, 2)}."
        description.findings.append(catalogue.COPIES_DISAGREE(message, path))
    description.absent = [name for name in description.absent if name not in description.weights]
    if not description.names_complete:
        description.absent += [name for name in sibling.absent if name not in {*description.weights, *names.values()}]
        description.names_complete = sibling.names_complete
    description.take_in(sibling)


def _adopted(tensor: Tensor, description: Description) -> Tensor:
    """A weight that only a sibling has. If that copy has 16 bits, what was lost may have had more."""
    widths = {other.dtype.itemsize for other in description.weights.values() if other.dtype.castable}
    lost = (Copy(FLOAT32, ()),) if tensor.dtype.castable and tensor.dtype.itemsize < max(widths, default=4) else ()
    return Tensor(tensor.shape, lost + tensor.copies, tensor.role)


def _add_support(description: Description, support: Description, path: str) -> None:
    label = path.rpartition("/")[2]
    description.optimizer |= {f"{label}: {name}": tensor for name, tensor in support.optimizer.items()}
    description.has_optimizer |= support.has_optimizer
    description.optimizers += support.optimizers
    description.extras |= {key: value for key, value in support.extras.items() if description.extras.get(key) is None}
    description.take_in(support)
    description.written_by = description.written_by or support.written_by
    description.step = support.step if description.step is None else description.step


def _bound_size(storage: Storage, path: str, description: Description) -> None:
    tensors = [*description.weights.values(), *description.optimizer.values()]
    claimed = sum(tensor.size_bytes for tensor in tensors)
    if claimed > _FREE_BYTES:
        stored = sum(entry.size_bytes for file in set(description.files) if (entry := storage.stat(file)))
        limit = _FREE_BYTES + MAX_EXPANSION * stored
        # A damaged checkpoint claims much more than it holds. That costs nothing, since only pieces are read.
        if claimed > limit and sum(_held_bytes(tensor) for tensor in tensors) > limit:
            raise past_limit(path, f"it repeats {byte_size(stored)} of data to {byte_size(claimed)} of tensors")


def _held_bytes(tensor: Tensor) -> int:
    return sum(piece.region.numel * copy.dtype.itemsize for copy in tensor.copies for piece in copy.pieces)
