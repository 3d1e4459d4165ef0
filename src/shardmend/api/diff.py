"""`diff`: whether two checkpoints of any layouts hold the same model."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice, product
from typing import Literal

from shardmend.checkpoints.auxiliary_diff import compare_auxiliary_files
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.checkpoints.recovery.audit import verify_data
from shardmend.checkpoints.recovery.checksums import verify_checksums
from shardmend.checkpoints.recovery.comparator import Distance, measure_distance
from shardmend.checkpoints.recovery.damage import plan_reads
from shardmend.checkpoints.recovery.replicas import compare_copies
from shardmend.checkpoints.recovery.verdict import all_findings
from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.checkpoints.transfer.executor import Executor, Progress
from shardmend.checkpoints.transfer.plan import TensorSource, tasks_for
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.finding import Finding, only_errors, sort_by_severity
from shardmend.findings.formatting import format_count, format_names
from shardmend.models.config_match import is_rebuilt_buffer
from shardmend.models.names import canonical_name
from shardmend.models.ties import tied_names, ties_embeddings
from shardmend.models.wrappers import prefix_splits

Verdict = Literal["equal", "equal after rounding", "different"]
_PREFIXES_TRIED = 5


@dataclass(frozen=True)
class DiffResult:
    """The answer of `diff`. Tensors go by their names in `a`."""

    a: str
    b: str
    verdict: Verdict
    equal: int
    rounded: int
    """How many tensors are equal once the more precise one is rounded."""
    different: dict[str, Distance]
    """The furthest apart first."""
    incomparable: dict[str, str]
    """Why, for each tensor that is on one side only, has another shape, or is lost."""
    findings: tuple[Finding, ...]
    damaged: tuple[str, ...]
    """Those of `a` and `b` that `check` would not call healthy, whatever the verdict on their weights."""

    def to_json(self) -> dict[str, object]:
        different = {name: asdict(distance) for name, distance in self.different.items()}
        return vars(self) | {"different": different, "findings": [finding.to_json() for finding in self.findings]}


def diff(
    a: PathLike,
    b: PathLike,
    *,
    key: str | None = None,
    accept: Accept = (),
    progress: Progress | None = None,
    ray: str | None = None,
) -> DiffResult:
    """Compare two models' weights, configs, tokenizers and chat templates, and check both. `key` applies to `a`."""
    storage, path = open_storage(a)
    load_options = LoadOptions(optimizer=True, framework_loader=True, accept=parse_accept(accept), progress=progress)
    with closing(storage), on_cluster(ray):
        first = load_checkpoint(storage, path, load_options._replace(key=key))
        second = load_checkpoint(first.storage, open_storage(b)[1], load_options)
        for side in (first, second):
            compare_copies(second.storage, side.metadata, side.damage, thorough=False)
        pairs, incomparable = _pairs(first, second)
        distances = _compare(first, second, pairs, incomparable, progress)
        findings = list(compare_auxiliary_files(first, second))
        # This comes last, so that implausible values are compared too, and not only called lost.
        for side in (first, second):
            verify_data(side.storage, side.metadata, side.damage, progress)
        storage.assert_unchanged()
    apart = {name: distance for name, distance in distances.items() if distance.kind == "different"}
    apart = dict(sorted(apart.items(), key=lambda item: -(item[1].relative or float("inf"))))
    rounded = sum(distance.kind == "rounded" for distance in distances.values())
    for side in (first, second):
        if not side.metadata.completeness.names_complete:
            incomparable[side.paths.path] = "some of its weights cannot be named"
    if apart:
        message = f"The values of {format_count(len(apart), 'tensor')} differ: {format_names(apart)}."
        findings.append(catalogue.DIFFERENT(message, second.paths.path, tensors=apart))
    if incomparable:
        message = f"Not comparable: {format_names([f'{name} ({why})' for name, why in incomparable.items()])}."
        findings.append(catalogue.DIFFERENT(message, second.paths.path, tensors=incomparable))
    verdict: Verdict = "different" if only_errors(findings) else "equal after rounding" if rounded else "equal"
    damaged = []
    for side in (first, second):
        own = all_findings(side.metadata, side.damage)
        findings += own
        if only_errors(own):
            damaged.append(side.paths.path)
    paths, equal = (first.paths.path, second.paths.path), len(distances) - len(apart) - rounded
    return DiffResult(*paths, verdict, equal, rounded, apart, incomparable, sort_by_severity(findings), tuple(damaged))


def _stripped(checkpoint: LoadedCheckpoint) -> Iterator[dict[str, str]]:
    """The names as they are, then without each further attribute that may be a wrapper's."""
    names = [
        name
        for name in [*checkpoint.metadata.weights, *checkpoint.metadata.completeness.absent]
        if not is_rebuilt_buffer(name)
    ]
    for prefix, _ in islice(prefix_splits(names[len(names) // 2] if names else ""), _PREFIXES_TRIED):
        bare = {canonical_name(name.removeprefix(prefix)): name for name in names}
        if len(bare) == len(names):
            yield bare


def _pairs(first: LoadedCheckpoint, second: LoadedCheckpoint) -> tuple[dict[str, tuple[str, str]], dict[str, str]]:
    """For each tensor its names on both sides, and those that have none. A tied head may be left out of a save."""
    left, right = max(
        product(_stripped(first), _stripped(second)),
        key=lambda both: len(both[0].keys() & both[1].keys()),
        default=({}, {}),
    )
    pairs, lone = {left[name]: (left[name], right[name]) for name in left if name in right}, {}
    for own, other, source, other_source in ((left, right, first, second), (right, left, second, first)):
        may_tie = other_source.config is None or ties_embeddings(other_source.config)
        tied = tied_names({"tie_word_embeddings": may_tie}, own)
        bare = {name: short for short, name in own.items()}
        for short, name in own.items():
            if short not in other:
                recorded = source.metadata.weights[name].tied_to if name in source.metadata.weights else None
                if partner := other.get(tied.get(short) or bare.get(recorded or "", "") * may_tie):
                    pairs[name] = (name, partner) if own is left else (partner, name)
                else:
                    lone[name] = f"only in {source.paths.path}"
    return pairs, lone


def _compare(
    first: LoadedCheckpoint,
    second: LoadedCheckpoint,
    pairs: dict[str, tuple[str, str]],
    incomparable: dict[str, str],
    progress: Progress | None,
) -> dict[str, Distance]:
    """Checksums of both sides settle most tensors in one pass. If that pass finds damage, it is made again."""
    sides = (first, second)
    while True:
        storage = first.damage.patch(second.damage.patch(second.storage))
        sources = {name: both for name, names in pairs.items() if (both := _sources(sides, name, names, incomparable))}
        executor = Executor(storage, progress, sum(source.size_bytes for both in sources.values() for source in both))
        executor.run(tasks_for(None, 0, (source for both in sources.values() for source in both)), digest=True)
        known = sum(len(side.damage.findings) for side in sides)
        for index, side in enumerate(sides):
            records = (chunk.array.checksum_range for both in sources.values() for chunk in both[index].chunks)
            verify_checksums(executor, records, side.metadata.weights, side.damage)
        if known == sum(len(side.damage.findings) for side in sides):
            break
    return {
        name: Distance("equal")
        if a.dtype == b.dtype and executor.digest(a.key) == executor.digest(b.key)
        else measure_distance(storage, a, b)
        for name, (a, b) in sources.items()
    }


def _sources(
    sides: tuple[LoadedCheckpoint, LoadedCheckpoint], name: str, names: tuple[str, str], incomparable: dict[str, str]
) -> list[TensorSource]:
    sources = []
    for index, (side, own) in enumerate(zip(sides, names, strict=True)):
        tensor = side.metadata.weights.get(own)
        read_plan = plan_reads(tensor, side.damage) if tensor else None
        if tensor is None or read_plan is None or read_plan.label == "lost":
            incomparable[name] = f"lost in {side.paths.path}"
            return []
        sources.append(TensorSource(f"{index}:{name}", tensor.shape, tensor.dtype, read_plan.chunks))
    a, b = sources
    if a.shape != b.shape or not (a.dtype == b.dtype or (a.dtype.castable and b.dtype.castable)):
        incomparable[name] = f"{a.dtype.name} {list(a.shape)} against {b.dtype.name} {list(b.shape)}"
        return []
    return sources
