"""More copies of the weights, looked for only once some are lost."""

from collections.abc import Iterator
from dataclasses import replace

from shardmend.checkpoints.formats.part import Part
from shardmend.checkpoints.formats.trainer_state import trainer_step
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint, reload_checkpoint
from shardmend.checkpoints.loading.locate import (
    CheckpointPaths,
    list_or_empty,
    parts_beside,
    sort_newest_first,
    step_order,
    true_parent,
)
from shardmend.checkpoints.loading.shapes import without_omission_warnings
from shardmend.checkpoints.metadata import CheckpointMetadata, share_copies_with_ties
from shardmend.checkpoints.recovery.damage import plan_reads
from shardmend.checkpoints.recovery.replicas import agreeing_samples, compare_copies
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, ShardmendError
from shardmend.findings.finding import only_errors
from shardmend.findings.formatting import format_command
from shardmend.models.names import canonical_name
from shardmend.models.ties import tied_names
from shardmend.models.wrappers import match_base
from shardmend.storage.base import Storage, join
from shardmend.storage.text import read_json
from shardmend.tensors.tensor import Copy, Tensor

_MOST_CANDIDATES = 3


def with_sibling_copies(checkpoint: LoadedCheckpoint, load_options: LoadOptions) -> LoadedCheckpoint | None:
    """The checkpoint with every other copy of the same step that can be found, if there is one."""
    return _with_other_parts(checkpoint, load_options) or _with_tied_copies(checkpoint)


def _weight_parts(storage: Storage, folder: str) -> list[Part]:
    return [part for part in parts_beside(storage, folder) if part.kind in ("training", "export")]


def _candidates(storage: Storage, paths: CheckpointPaths) -> Iterator[tuple[list[Part], str]]:
    """The rest of the folder, if only a part of it was named. For a final save, the run's last checkpoints."""
    own, beside = {part.path for part in paths.weights}, _weight_parts(storage, paths.home)
    if own < {part.path for part in beside}:
        yield beside, paths.home
    if paths.is_export and not step_order(paths.home.rpartition("/")[2]):
        for run in (list_or_empty(storage, path) for path in (paths.home, true_parent(storage, paths.home))):
            for name in sort_newest_first(run.folders())[:_MOST_CANDIDATES]:
                if parts := _weight_parts(storage, run.path_of(name)):
                    yield parts + paths.weights, run.path_of(name)


def _with_other_parts(checkpoint: LoadedCheckpoint, load_options: LoadOptions) -> LoadedCheckpoint | None:
    storage, paths, metadata, damage = checkpoint.storage, checkpoint.paths, checkpoint.metadata, checkpoint.damage
    for parts, folder in _candidates(storage, paths):
        try:
            lender = load_checkpoint(storage, folder, load_options._replace(optimizer=False), damage.without_findings())
            both = replace(checkpoint, storage=lender.storage, paths=paths._replace(weights=parts, support=[]))
            wider = reload_checkpoint(both, load_options._replace(optimizer=False))
        except ShardmendError:
            continue
        samples = agreeing_samples(wider.storage, wider.metadata, damage)
        if samples is None or not metadata.weights.keys() & wider.metadata.weights.keys():
            continue
        matrices = [
            s
            for s in samples
            if s.replica.file in metadata.files.paths and len(wider.metadata.weights[s.name].shape) > 1
        ]
        if folder == paths.home or _is_same_step(storage, paths.home, folder, agreeing=bool(matrices)):
            note = catalogue.BORROWED(
                "It is of the same step, and supplies what is lost.", parts[0].path, severity="note"
            )
            joined = replace(
                wider.metadata,
                findings=(*metadata.findings, *wider.metadata.findings, note),
                training=replace(wider.metadata.training, has_optimizer=False),
            )
            return replace(wider, metadata=joined)
    return None


def _is_same_step(storage: Storage, final: str, checkpoint: str, *, agreeing: bool) -> bool:
    """Norms alone may not change from one step to the next, so without a matrix in common the steps must be known."""
    step = trainer_step(storage, checkpoint)
    if step is None:
        return agreeing
    if (own := trainer_step(storage, final)) is not None:
        return own == step
    try:
        state = read_json(storage, join(checkpoint, "trainer_state.json"))
    except DamagedFileError:
        return agreeing
    # The save at the top of a finished run is of its last step, unless the best model was loaded first.
    is_last = state.get("max_steps") == step and not state.get("best_model_checkpoint")
    return agreeing or (is_last and storage.parent(checkpoint) == final)


def _with_tied_copies(checkpoint: LoadedCheckpoint) -> LoadedCheckpoint | None:
    """DCP stores a tied weight twice. If the two agree wherever both survive, each is a copy of the other."""
    storage, metadata, config, damage = checkpoint.storage, checkpoint.metadata, checkpoint.config, checkpoint.damage
    weights, paired = dict(metadata.weights), False
    for name, other in tied_names(config or {}, weights).items():
        first, second = weights[name], weights[other]
        if first.shape == second.shape and "lost" in (
            plan_reads(first, damage).label,
            plan_reads(second, damage).label,
        ):
            both = CheckpointMetadata(
                metadata.layout, {name: Tensor(first.shape, (first.copies[0], second.copies[0]), "parameter")}
            )
            if first.copies != second.copies and agreeing_samples(storage, both, damage):
                weights[name] = first._replace(copies=first.copies + second.copies)
                weights[other] = second._replace(copies=second.copies + first.copies)
                paired = True
    return replace(checkpoint, metadata=replace(metadata, weights=weights)) if paired else None


def with_fallback_weights(
    checkpoint: LoadedCheckpoint, path: str, load_options: LoadOptions, *, only_omitted: bool = False
) -> LoadedCheckpoint:
    """Add another checkpoint's or a base model's weights, as the copies of last resort.

    With `only_omitted`, only the frozen weights that the save left out are added.
    """
    damage = checkpoint.damage
    quiet = damage.without_findings()
    fallback = load_checkpoint(
        checkpoint.storage, path, load_options._replace(optimizer=False, framework_loader=False), quiet
    )
    compare_copies(fallback.storage, fallback.metadata, quiet, thorough=False)
    metadata, theirs = checkpoint.metadata, fallback.metadata.weights
    spelled = {canonical_name(name): name for name in theirs}
    own = {
        canonical_name(name): name
        for name in [*metadata.weights, *metadata.completeness.absent, *metadata.completeness.omitted]
    }
    pairs = {name: spelled[same] for same, name in own.items() if same in spelled}
    for match in match_base(own, spelled, str((checkpoint.config or {}).get("model_type")))[:1]:
        pairs = {own[same]: spelled[other] for same, other in match.names.items()} | pairs
    fitting = {n: theirs[o] for n, o in pairs.items() if metadata.weights.get(n, theirs[o]).shape == theirs[o].shape}
    if own and 2 * len(fitting) <= len(pairs):
        raise ShardmendError(
            f"{fallback.paths.path} holds another model than {checkpoint.paths.path}: their names or shapes differ.",
            "Name an older checkpoint of the same run, or the model that it started from.",
        )
    is_same_model = bool(own) and pairs == {name: name for name in own.values()}
    completeness = metadata.completeness
    if only_omitted:
        fitting = {name: tensor for name, tensor in fitting.items() if name in completeness.omitted}
    elif is_same_model and not completeness.names_complete and fallback.metadata.completeness.names_complete:
        fitting |= {name: tensor for name, tensor in theirs.items() if name not in pairs}
        completeness = replace(completeness, names_complete=True)
    weights = dict(metadata.weights)
    for name, tensor in fitting.items():
        held = weights.get(name) or Tensor(tensor.shape, (Copy(tensor.dtype, ()),), tensor.role)
        if held.dtype == tensor.dtype or (held.dtype.castable and tensor.dtype.castable):
            copies = tuple(copy._replace(origin="fallback") for copy in tensor.copies)
            weights[name] = held._replace(copies=held.copies + copies)
    absent = tuple(name for name in completeness.absent if name not in weights)
    omitted = tuple(name for name in completeness.omitted if name not in weights)
    findings = list(metadata.findings)
    if completeness.omitted and not omitted:
        findings = without_omission_warnings(findings)
    if only_errors([*fallback.metadata.findings, *quiet.findings]):
        message = "It is damaged too, and fills only what survives in it."
        findings.append(catalogue.BORROWED(message, fallback.paths.path, fix=format_command("check", path)))
    fallback_files = dict.fromkeys(fallback.metadata.files.paths, fallback.paths.path)
    metadata = replace(
        metadata,
        weights=share_copies_with_ties(weights),
        completeness=replace(completeness, absent=absent, omitted=omitted),
        files=replace(metadata.files, fallbacks={**metadata.files.fallbacks, **fallback_files}),
        findings=tuple(findings),
    )
    return replace(checkpoint, storage=fallback.storage, metadata=metadata)
