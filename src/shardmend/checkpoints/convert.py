"""From a checkpoint to one model. `merge` is this when it accepts no damage, and `repair` when it does.

Nothing is read twice in the hope of finding damage. The best cover is streamed at once, and if that shows more
damage, the output is thrown away and the next best cover is streamed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from shardmend.checkpoints.advice import report_on
from shardmend.checkpoints.base_model import Base
from shardmend.checkpoints.check import audited
from shardmend.checkpoints.examine import Examined, Look
from shardmend.checkpoints.export import Export, as_state_dict, as_transformers
from shardmend.checkpoints.lenders import with_filler, with_siblings
from shardmend.checkpoints.write import WeightWriter, are_equal
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, errors_in, worst_first
from shardmend.findings.words import counted, some
from shardmend.formats import manifest
from shardmend.recovery.damage import Cover, best_cover
from shardmend.recovery.verdict import DamagedCheckpointError, findings_of, has_lost_weights
from shardmend.recovery.witnesses import compare_copies
from shardmend.storage.base import Output
from shardmend.tensors.description import Description
from shardmend.tensors.dtypes import DType


@dataclass(frozen=True)
class Written:
    """What `merge` or `repair` wrote, and from what."""

    path: str
    source: str
    layout: str
    step: int | None
    world_size: int | None
    files: tuple[str, ...]
    size_bytes: int
    findings: tuple[Finding, ...]
    labels: dict[str, int]
    """How many tensors have each label. shardmend.json has each tensor's."""
    dtypes: dict[str, int]
    """How many tensors have each type."""
    model_class: str | None = None
    """The Transformers class that loads it, where that is known."""
    lost: tuple[str, ...] = ()
    lost_complete: bool = True

    def to_json(self) -> dict[str, object]:
        lists = {"files": list(self.files), "lost": list(self.lost)}
        return vars(self) | lists | {"findings": [finding.to_json() for finding in self.findings]}


@dataclass
class Conversion:
    examined: Examined
    look: Look
    destination: str
    new_output: Callable[[], Output]
    dtype: DType | None
    as_state_dict: bool
    base: Base | None
    max_shard_bytes: int

    def merge(self) -> Written:
        if not self._errors():
            written = self._attempt(self._covers(), accept=lambda: not self._errors())
            if written:
                return written
        raise self._refusal()

    def repair(self, fillers: list[str], *, allow_partial: bool) -> Written:
        helpers = self._more_copies(fillers)
        source, damage, _ = self.examined
        compare_copies(source.storage, source.description, damage, thorough=True)
        while True:
            while has_lost_weights(self.examined.source.description, damage) and (wider := next(helpers, None)):
                self.examined = wider
            covers = self._covers()
            whole = {name: cover for name, cover in covers.items() if cover.label != "lost"}
            if has_lost_weights(self.examined.source.description, damage) and not (allow_partial and whole):
                if allow_partial:
                    damage.findings.append(
                        catalogue.NOT_INCLUDED("No tensor is whole, so there is nothing to write.", source.located.path)
                    )
                raise self._refusal()
            if written := self._attempt(covers, accept=partial(self._still_good, whole)):
                return written

    def _more_copies(self, fillers: list[str]) -> Iterator[Examined]:
        if wider := with_siblings(self.examined, self.look):
            yield wider
        for path in fillers:
            yield with_filler(self.examined, path, self.look)

    def _errors(self) -> list[Finding]:
        return errors_in([*self.examined.source.description.findings, *self.examined.damage.findings])

    def _covers(self) -> dict[str, Cover]:
        source, damage, _ = self.examined
        return {name: best_cover(tensor, damage) for name, tensor in source.description.weights.items()}

    def _still_good(self, covers: dict[str, Cover]) -> bool:
        return not any(self.examined.damage.touches(piece.array) for cover in covers.values() for piece in cover.pieces)

    def _refusal(self) -> ShardmendError:
        """Whether the weights survive depends on their other copies, so those are read too."""
        examined = self.examined
        if has_lost_weights(examined.source.description, examined.damage):
            examined = with_siblings(examined, self.look) or examined
        was_read = not has_lost_weights(examined.source.description, examined.damage)
        examined = audited(examined, self.look) if was_read else examined
        return DamagedCheckpointError(
            report_on(examined, was_read=was_read, key=self.look.key, destination=self.destination)
        )

    def _export(self, covers: dict[str, Cover]) -> tuple[Export, list[str]]:
        """What to write, and the names that are left out because they are lost."""
        source, damage, _ = self.examined
        weights = source.description.weights
        export = as_state_dict(weights)
        if not self.as_state_dict:
            equal = partial(are_equal, damage.mend(source.storage), weights, covers)
            export = as_transformers(source, self.dtype, self.base, equal)
        lost = [name for names in export.stems.values() for name, own in names.items() if covers[own].label == "lost"]
        for stem, names in export.stems.items():
            export.stems[stem] = {name: own for name, own in names.items() if covers[own].label != "lost"}
        return export, lost + source.description.absent

    def _attempt(self, covers: dict[str, Cover], accept: Callable[[], bool]) -> Written | None:
        source, damage, _ = self.examined
        storage, description = source.storage, source.description
        export, lost = self._export(covers)
        writer = WeightWriter(export, description.weights, covers, self.dtype, self.max_shard_bytes)
        with closing(self.new_output()) as output:
            mended = writer.stream(storage, output, damage, self.look.progress)
            compare_copies(storage, description, damage, thorough=False)
            storage.assert_unchanged()
            if mended or not accept():
                return None
            writer.refuse_overflow(self.dtype)
            header_crcs, entries = writer.finish(output)
            origin = {"path": storage.resolve(source.located.path), **_provenance(description)}
            small = {manifest.NAME: manifest.render(origin, header_crcs, entries, lost, description.names_complete)}
            # What makes the folder loadable comes last, for the places where files appear one by one.
            small |= writer.indexes | export.files
            for name, data in small.items():
                output.put(name, data)
            output.commit()
        labels = Counter(entry.label for entry in entries.values()) + Counter(["lost"] * len(lost))
        return Written(
            self.destination,
            source.located.path,
            description.layout,
            description.step,
            description.world_size,
            (*header_crcs, *reversed(small)),
            sum(file.size_bytes for file in writer.files),
            worst_first([*findings_of(description, damage), *_borrowing(description, covers), *export.findings]),
            {str(label): count for label, count in labels.items()},
            dict(Counter(entry.dtype.name for entry in entries.values())),
            export.model_class,
            tuple(lost),
            description.names_complete,
        )


def _provenance(description: Description) -> dict[str, object]:
    return {name: getattr(description, name) for name in ("layout", "step", "world_size", "written_by")}


def _borrowing(description: Description, covers: dict[str, Cover]) -> Iterator[Finding]:
    """How much came from where."""
    stored = description.stored_weights()
    elements: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for name in stored:
        for copy, (region, array) in covers[name].borrowed if covers[name].label != "lost" else ():
            file = array.record.file
            kind: str = copy.origin if copy.origin != "own" or covers[name].label != "reduced" else "reduced"
            elements[kind, description.fillers.get(file, file)][name] += region.numel
    total = sum(tensor.numel for tensor in stored.values())
    remarks = {
        "own": "which holds the same values",
        "reduced": "which holds them at lower precision",
        "other rank": "another rank's. Buffers may differ between ranks",
        "filler": "which is not of this step",
    }
    for (kind, path), counts in elements.items():
        amount = f"{counted(counts.total(), 'value')} ({100 * counts.total() / total:.3g}% of the model)"
        message = f"{amount} in {some(counts, 2)} came from here, {remarks[kind]}."
        yield catalogue.BORROWED(message, path, tensors=counts, severity="note" if kind == "own" else "warning")
