"""More copies of the weights, looked for only once some are lost."""

from collections.abc import Iterator

from shardmend.architectures.ties import tied_names
from shardmend.architectures.wrappers import match_base
from shardmend.checkpoints.examine import Examined, Look, describe, examine
from shardmend.checkpoints.locate import Located, parts_beside, readable_folder, step_order, true_parent
from shardmend.checkpoints.shapes import without_omission_warnings
from shardmend.findings import catalogue
from shardmend.findings.errors import FileFault, ShardmendError
from shardmend.findings.finding import errors_in
from shardmend.findings.words import command
from shardmend.formats.part import Part
from shardmend.formats.trainer_state import trainer_step
from shardmend.recovery.damage import best_cover
from shardmend.recovery.witnesses import agree, compare_copies
from shardmend.storage.base import Storage, join
from shardmend.storage.text import read_json
from shardmend.tensors.description import Copy, Description, Tensor
from shardmend.tensors.names import same_weight

_MOST_CANDIDATES = 3


def with_siblings(examined: Examined, look: Look) -> Examined | None:
    """The checkpoint with every other copy of the same step that can be found, if there is one."""
    return _with_other_parts(examined, look) or (examined if _pair_tied(examined) else None)


def _weight_parts(storage: Storage, folder: str) -> list[Part]:
    return [part for part in parts_beside(storage, folder) if part.kind in ("training", "export")]


def _candidates(storage: Storage, located: Located) -> Iterator[tuple[list[Part], str]]:
    """The rest of the folder, if only a part of it was named. For a final save, the run's last checkpoints."""
    own, beside = {part.path for part in located.weights}, _weight_parts(storage, located.home)
    if own < {part.path for part in beside}:
        yield beside, located.home
    if located.is_export and not step_order(located.home.rpartition("/")[2]):
        for run in (readable_folder(storage, path) for path in (located.home, true_parent(storage, located.home))):
            numbered = sorted(((order, name) for name in run.folders() if (order := step_order(name))), reverse=True)
            for _, name in numbered[:_MOST_CANDIDATES]:
                if parts := _weight_parts(storage, run.path_of(name)):
                    yield parts + located.weights, run.path_of(name)


def _with_other_parts(examined: Examined, look: Look) -> Examined | None:
    (storage, located, description, *_), damage, _ = examined
    for parts, folder in _candidates(storage, located):
        try:
            lender = examine(storage, folder, look._replace(optimizer=False), damage.without_findings()).source
            wider = describe(
                lender.storage, located._replace(weights=parts, support=[]), look._replace(optimizer=False)
            )
        except ShardmendError:
            continue
        samples = agree(wider.storage, wider.description, damage)
        if samples is None or not description.weights.keys() & wider.description.weights.keys():
            continue
        matrices = [
            s
            for s in samples
            if s.witness.record.file in description.files and len(wider.description.weights[s.name].shape) > 1
        ]
        if folder == located.home or _is_same_step(storage, located.home, folder, agreeing=bool(matrices)):
            joined = wider.description
            joined.findings = [*description.findings, *joined.findings]
            message = "It is of the same step, and supplies what is lost."
            joined.findings.append(catalogue.BORROWED(message, parts[0].path, severity="note"))
            joined.has_optimizer = False
            return examined._replace(source=wider)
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
    except FileFault:
        return agreeing
    # The save at the top of a finished run is of its last step, unless the best model was loaded first.
    is_last = state.get("max_steps") == step and not state.get("best_model_checkpoint")
    return agreeing or (is_last and storage.parent(checkpoint) == final)


def _pair_tied(examined: Examined) -> bool:
    """DCP stores a tied weight twice. If the two agree wherever both survive, each is a copy of the other."""
    (storage, _, description, config, *_), damage, _ = examined
    weights, paired = description.weights, False
    for name, other in tied_names(config or {}, weights).items():
        first, second = weights[name], weights[other]
        if first.shape == second.shape and "lost" in (
            best_cover(first, damage).label,
            best_cover(second, damage).label,
        ):
            both = Description("", {name: Tensor(first.shape, (first.copies[0], second.copies[0]), "parameter")})
            if first.copies != second.copies and agree(storage, both, damage):
                weights[name] = first._replace(copies=first.copies + second.copies)
                weights[other] = second._replace(copies=second.copies + first.copies)
                paired = True
    return paired


def with_filler(examined: Examined, path: str, look: Look, *, only_omitted: bool = False) -> Examined:
    """Add another checkpoint's or a base model's weights, as the copies of last resort.

    With `only_omitted`, only the frozen weights that the save left out are added.
    """
    source, damage, _ = examined
    quiet = damage.without_findings()
    filler = examine(source.storage, path, look._replace(optimizer=False, stock_loader=False), quiet).source
    compare_copies(filler.storage, filler.description, quiet, thorough=False)
    description, theirs = source.description, filler.description.weights
    spelled = {same_weight(name): name for name in theirs}
    own = {same_weight(name): name for name in [*description.weights, *description.absent, *description.omitted]}
    pairs = {name: spelled[same] for same, name in own.items() if same in spelled}
    for match in match_base(own, spelled, str((source.config or {}).get("model_type")))[:1]:
        pairs = {own[same]: spelled[other] for same, other in match.names.items()} | pairs
    fitting = {n: theirs[o] for n, o in pairs.items() if description.weights.get(n, theirs[o]).shape == theirs[o].shape}
    if own and 2 * len(fitting) <= len(pairs):
        raise ShardmendError(
            f"{filler.located.path} holds another model than {source.located.path}: their names or shapes differ.",
            "Name an older checkpoint of the same run, or the model that it started from.",
        )
    is_same_model = bool(own) and pairs == {name: name for name in own.values()}
    if only_omitted:
        fitting = {name: tensor for name, tensor in fitting.items() if name in description.omitted}
    elif is_same_model and not description.names_complete and filler.description.names_complete:
        fitting |= {name: tensor for name, tensor in theirs.items() if name not in pairs}
        description.names_complete = True
    for name, tensor in fitting.items():
        held = description.weights.get(name) or Tensor(tensor.shape, (Copy(tensor.dtype, ()),), tensor.role)
        if held.dtype == tensor.dtype or (held.dtype.castable and tensor.dtype.castable):
            copies = tuple(copy._replace(origin="filler") for copy in tensor.copies)
            description.weights[name] = held._replace(copies=held.copies + copies)
    description.share_copies_with_ties()
    description.absent = [name for name in description.absent if name not in description.weights]
    if description.omitted:
        description.omitted = [name for name in description.omitted if name not in description.weights]
        if not description.omitted:
            description.findings = without_omission_warnings(description.findings)
    if errors_in([*filler.description.findings, *quiet.findings]):
        message = "It is damaged too, and fills only what survives in it."
        description.findings.append(catalogue.BORROWED(message, filler.located.path, fix=command("check", path)))
    description.fillers |= dict.fromkeys(filler.description.files, filler.located.path)
    return examined._replace(source=source._replace(storage=filler.storage))
