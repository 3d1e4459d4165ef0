"""`diff`: whether two checkpoints of any layouts hold the same model."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice, product
from typing import Literal

from shardmend.architectures.fit import is_rebuilt_buffer
from shardmend.architectures.ties import tied_names, ties_embeddings
from shardmend.architectures.wrappers import splits
from shardmend.checkpoints.assemble import Assembled
from shardmend.checkpoints.diff_companions import compare_companions
from shardmend.checkpoints.examine import Examined, Look, examine
from shardmend.checkpoints.locate import PathLike, storage_for
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.finding import Finding, errors_in, worst_first
from shardmend.findings.words import counted, some
from shardmend.recovery.audit import audit
from shardmend.recovery.damage import best_cover
from shardmend.recovery.distance import Distance, measure
from shardmend.recovery.records import verify
from shardmend.recovery.verdict import findings_of
from shardmend.recovery.witnesses import compare_copies
from shardmend.tensors.names import same_weight
from shardmend.transfer.cluster import on_cluster
from shardmend.transfer.executor import Executor, Progress
from shardmend.transfer.plan import Source, tasks_for

Verdict = Literal["equal", "equal after rounding", "different"]
_PREFIXES_TRIED = 5


@dataclass(frozen=True)
class Difference:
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
) -> Difference:
    """Compare two models' weights, configs, tokenizers and chat templates, and check both. `key` applies to `a`."""
    storage, path = storage_for(a)
    look = Look(optimizer=True, stock_loader=True, accept=parse_accept(accept), progress=progress)
    with closing(storage), on_cluster(ray):
        first = examine(storage, path, look._replace(key=key))
        second = examine(first.source.storage, storage_for(b)[1], look)
        for side in (first, second):
            compare_copies(second.source.storage, side.source.description, side.damage, thorough=False)
        pairs, incomparable = _pairs(first.source, second.source)
        distances = _compare(first, second, pairs, incomparable, progress)
        findings = list(compare_companions(first.source, second.source))
        # This comes last, so that implausible values are compared too, and not only called lost.
        for side in (first, second):
            audit(side.source.storage, side.source.description, side.damage, progress)
        storage.assert_unchanged()
    apart = {name: distance for name, distance in distances.items() if distance.kind == "different"}
    apart = dict(sorted(apart.items(), key=lambda item: -(item[1].relative or float("inf"))))
    rounded = sum(distance.kind == "rounded" for distance in distances.values())
    for side in (first, second):
        if not side.source.description.names_complete:
            incomparable[side.source.located.path] = "some of its weights cannot be named"
    if apart:
        message = f"The values of {counted(len(apart), 'tensor')} differ: {some(apart)}."
        findings.append(catalogue.DIFFERENT(message, second.source.located.path, tensors=apart))
    if incomparable:
        message = f"Not comparable: {some([f'{name} ({why})' for name, why in incomparable.items()])}."
        findings.append(catalogue.DIFFERENT(message, second.source.located.path, tensors=incomparable))
    verdict: Verdict = "different" if errors_in(findings) else "equal after rounding" if rounded else "equal"
    damaged = []
    for side in (first, second):
        own = findings_of(side.source.description, side.damage)
        findings += own
        if errors_in(own):
            damaged.append(side.source.located.path)
    paths, equal = (first.source.located.path, second.source.located.path), len(distances) - len(apart) - rounded
    return Difference(*paths, verdict, equal, rounded, apart, incomparable, worst_first(findings), tuple(damaged))


def _stripped(source: Assembled) -> Iterator[dict[str, str]]:
    """The names as they are, then without each further attribute that may be a wrapper's."""
    names = [name for name in [*source.description.weights, *source.description.absent] if not is_rebuilt_buffer(name)]
    for prefix, _ in islice(splits(names[len(names) // 2] if names else ""), _PREFIXES_TRIED):
        bare = {same_weight(name.removeprefix(prefix)): name for name in names}
        if len(bare) == len(names):
            yield bare


def _pairs(first: Assembled, second: Assembled) -> tuple[dict[str, tuple[str, str]], dict[str, str]]:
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
                recorded = source.description.weights[name].tied_to if name in source.description.weights else None
                if partner := other.get(tied.get(short) or bare.get(recorded or "", "") * may_tie):
                    pairs[name] = (name, partner) if own is left else (partner, name)
                else:
                    lone[name] = f"only in {source.located.path}"
    return pairs, lone


def _compare(
    first: Examined,
    second: Examined,
    pairs: dict[str, tuple[str, str]],
    incomparable: dict[str, str],
    progress: Progress | None,
) -> dict[str, Distance]:
    """Checksums of both sides settle most tensors in one pass. If that pass finds damage, it is made again."""
    sides = (first, second)
    while True:
        storage = first.damage.mend(second.damage.mend(second.source.storage))
        sources = {name: both for name, names in pairs.items() if (both := _sources(sides, name, names, incomparable))}
        executor = Executor(storage, progress, sum(source.size_bytes for both in sources.values() for source in both))
        executor.run(tasks_for(None, 0, (source for both in sources.values() for source in both)), digest=True)
        known = sum(len(side.damage.findings) for side in sides)
        for index, side in enumerate(sides):
            records = (piece.array.record for both in sources.values() for piece in both[index].pieces)
            verify(executor, records, side.source.description.weights, side.damage)
        if known == sum(len(side.damage.findings) for side in sides):
            break
    return {
        name: Distance("equal")
        if a.dtype == b.dtype and executor.digest(a.key) == executor.digest(b.key)
        else measure(storage, a, b)
        for name, (a, b) in sources.items()
    }


def _sources(
    sides: tuple[Examined, Examined], name: str, names: tuple[str, str], incomparable: dict[str, str]
) -> list[Source]:
    sources = []
    for index, (side, own) in enumerate(zip(sides, names, strict=True)):
        tensor = side.source.description.weights.get(own)
        cover = best_cover(tensor, side.damage) if tensor else None
        if tensor is None or cover is None or cover.label == "lost":
            incomparable[name] = f"lost in {side.source.located.path}"
            return []
        sources.append(Source(f"{index}:{name}", tensor.shape, tensor.dtype, cover.pieces))
    a, b = sources
    if a.shape != b.shape or not (a.dtype == b.dtype or (a.dtype.castable and b.dtype.castable)):
        incomparable[name] = f"{a.dtype.name} {list(a.shape)} against {b.dtype.name} {list(b.shape)}"
        return []
    return sources
