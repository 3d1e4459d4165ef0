"""From a checkpoint to one model. `merge` is this when it accepts no damage, and `repair` when it does.

Nothing is read twice in the hope of finding damage. The best cover is streamed at once, and if that shows more
damage, the output is thrown away and the next best cover is streamed.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from shardmend.checkpoints.advice import report_on
from shardmend.checkpoints.check import audited
from shardmend.checkpoints.examine import Examined, Look
from shardmend.checkpoints.export import Export
from shardmend.checkpoints.export_optimizer import add_optimizer
from shardmend.checkpoints.export_plan import ExportOptions, plan_export
from shardmend.checkpoints.lenders import with_filler, with_siblings
from shardmend.checkpoints.lora import refuse_damaged_base
from shardmend.checkpoints.shapes import without_omission_warnings
from shardmend.checkpoints.write import WeightWriter
from shardmend.checkpoints.written import Written, borrowing, provenance
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, errors_in, worst_first
from shardmend.findings.words import some
from shardmend.formats import manifest, named_optimizer
from shardmend.recovery.audit import audit
from shardmend.recovery.damage import Cover, best_cover
from shardmend.recovery.verdict import DamagedCheckpointError, findings_of, has_lost_weights
from shardmend.recovery.witnesses import compare_copies
from shardmend.storage.base import Output


@dataclass
class Conversion:
    examined: Examined
    look: Look
    destination: str
    new_output: Callable[[], Output]
    options: ExportOptions
    max_shard_bytes: int
    reset_moments: bool = False

    def __post_init__(self) -> None:
        # Looking for more copies of the weights replaces `examined` with one that has no optimizer.
        self._with_optimizer = self.examined if self.look.carry else None

    def merge(self) -> Written:
        base = self.options.base
        if base and base.shapes and self.options.form == "auto":
            self._add_frozen_weights([base.folder.path])
        if not self._errors():
            written = self._attempt(self._covers(), accept=lambda: not self._errors())
            if written:
                return written
        raise self._refusal()

    def repair(self, fillers: list[str], *, allow_partial: bool) -> Written:
        self._add_frozen_weights(fillers)
        if allow_partial:
            self._count_omitted_as_lost()
        helpers = self._more_copies(fillers)
        source, damage, _ = self.examined
        if self._with_optimizer:  # what stands in for lost moments is estimated from those that are sound
            audit(source.storage, source.description, damage, self.look.progress)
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

    def _add_frozen_weights(self, paths: list[str]) -> None:
        """Take the weights that the save left out on purpose from the first of these models that has them."""
        for path in paths:
            if self.examined.source.description.omitted:
                self.examined = with_filler(self.examined, path, self.look, only_omitted=True)

    def _count_omitted_as_lost(self) -> None:
        description = self.examined.source.description
        if omitted := description.omitted:
            description.absent, description.omitted = [*description.absent, *omitted], []
            finding = catalogue.MISSING_TENSORS(f"No file holds {some(omitted)}.", self.examined.source.located.path)
            description.findings = [*without_omission_warnings(description.findings), finding]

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
        report = report_on(
            examined,
            was_read=was_read,
            key=self.look.key,
            base=self.options.base,
            destination=self.destination,
            only_weights=not self.look.optimizer,
        )
        return DamagedCheckpointError(report)

    def _export(self, covers: dict[str, Cover]) -> tuple[Export, list[str]]:
        """What to write, and the names that are left out because they are lost. Adds covers for the export's own."""
        source, damage, _ = self.examined
        export = plan_export(self.examined, covers, self.options)
        if self._with_optimizer:
            add_optimizer(export, self._with_optimizer, self.options.base, reset=self.reset_moments)
        covers |= {key: best_cover(tensor, damage) for key, tensor in export.tensors.items() if key not in covers}
        lost = [name for names in export.stems.values() for name, own in names.items() if covers[own].label == "lost"]
        for stem, names in export.stems.items():
            export.stems[stem] = {name: own for name, own in names.items() if covers[own].label != "lost"}
        return export, lost + source.description.absent

    def _attempt(self, covers: dict[str, Cover], accept: Callable[[], bool]) -> Written | None:
        source, damage, _ = self.examined
        description = source.description
        export, lost = self._export(covers)
        damage.findings += errors_in(export.findings)
        if not accept():
            return None
        storage = export.storage or source.storage
        writer = WeightWriter(
            export, description.weights | export.tensors, covers, self.options.dtype, self.max_shard_bytes
        )
        with closing(self.new_output()) as output:
            mended = writer.stream(storage, output, damage, description.expected_names, self.look.progress)
            compare_copies(storage, description, damage, thorough=False)
            storage.assert_unchanged()
            refuse_damaged_base(export.base_files, damage.findings)
            if mended or not accept():
                return None
            writer.refuse_overflow(self.options.dtype)
            header_crcs, entries = writer.finish(output)
            findings = worst_first(
                [*findings_of(description, damage), *borrowing(description, covers), *export.findings]
            )
            sizes = {file.name: file.size_bytes for file in writer.files}
            sizes |= {name: len(data) for name, data in (writer.indexes | export.files).items()}
            small = {
                manifest.NAME: manifest.render(
                    provenance(source), header_crcs, entries, lost, description.names_complete, findings, sizes
                )
            }
            # What makes the folder loadable comes last, for the places where files appear one by one.
            small |= writer.indexes | export.files
            for name, data in small.items():
                output.put(name, data)
            output.commit()
        of_weights = [entry for entry in entries.values() if not entry.file.startswith(named_optimizer.STEM)]
        labels = Counter(entry.label for entry in of_weights) + Counter(["lost"] * len(lost))
        return Written(
            self.destination,
            source.located.path,
            description.layout,
            description.step,
            description.world_size,
            (*header_crcs, *reversed(small)),
            sum(file.size_bytes for file in writer.files),
            findings,
            {str(label): count for label, count in labels.items()},
            dict(Counter(entry.dtype.name for entry in of_weights)),
            export.model_class,
            tuple(lost),
            description.names_complete,
            len(entries) - len(of_weights),
            tuple(description.omitted),
        )
