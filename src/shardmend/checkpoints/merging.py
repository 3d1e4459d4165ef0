"""From a checkpoint to one model. `merge` is this when it accepts no damage, and `repair` when it does.

Nothing is read twice in the hope of finding damage. The best cover is streamed at once, and if that shows more
damage, the output is thrown away and the next best cover is streamed.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from shardmend.checkpoints.checking.next_actions import build_report
from shardmend.checkpoints.checking.verification import verify_checkpoint
from shardmend.checkpoints.export.lora import refuse_damaged_base
from shardmend.checkpoints.export.model import Export
from shardmend.checkpoints.export.optimizer_state import add_optimizer
from shardmend.checkpoints.export.planning import ExportOptions, plan_export
from shardmend.checkpoints.export.weight_writer import WeightWriter
from shardmend.checkpoints.formats import manifest, named_optimizer
from shardmend.checkpoints.loading.fallbacks import with_fallback_weights, with_sibling_copies
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions
from shardmend.checkpoints.loading.shapes import without_omission_warnings
from shardmend.checkpoints.recovery.audit import verify_data
from shardmend.checkpoints.recovery.damage import ReadPlan, plan_reads
from shardmend.checkpoints.recovery.replicas import compare_copies
from shardmend.checkpoints.recovery.verdict import DamagedCheckpointError, all_findings, has_lost_weights
from shardmend.checkpoints.writing.result import ExportResult, borrowing, provenance
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors, sort_by_severity
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Output


@dataclass
class Conversion:
    checkpoint: LoadedCheckpoint
    load_options: LoadOptions
    destination: str
    new_output: Callable[[], Output]
    options: ExportOptions
    max_shard_bytes: int
    reset_moments: bool = False

    def __post_init__(self) -> None:
        self._with_optimizer = self.checkpoint if self.load_options.include_optimizer_state else None

    def merge(self) -> ExportResult:
        base = self.options.base
        if base and base.shapes and self.options.form == "auto":
            self._add_frozen_weights([base.folder.path])
        if not self._errors():
            written = self._attempt(self._covers(), accept=lambda: not self._errors())
            if written:
                return written
        raise self._refusal()

    def repair(self, fallbacks: list[str], *, allow_partial: bool) -> ExportResult:
        self._add_frozen_weights(fallbacks)
        if allow_partial:
            self._count_omitted_as_lost()
        helpers = self._more_copies(fallbacks)
        source, damage = self.checkpoint, self.checkpoint.damage
        if self._with_optimizer:  # what stands in for lost moments is estimated from those that are sound
            verify_data(source.storage, source.metadata, damage, self.load_options.progress)
        compare_copies(source.storage, source.metadata, damage, thorough=True)
        while True:
            while has_lost_weights(self.checkpoint.metadata, damage) and (wider := next(helpers, None)):
                self._use(wider)
            read_plans = self._covers()
            whole = {name: read_plan for name, read_plan in read_plans.items() if read_plan.label != "lost"}
            if has_lost_weights(self.checkpoint.metadata, damage) and not (allow_partial and whole):
                if allow_partial:
                    damage.findings.append(
                        catalogue.NOT_INCLUDED("No tensor is whole, so there is nothing to write.", source.paths.path)
                    )
                raise self._refusal()
            if written := self._attempt(read_plans, accept=partial(self._still_good, whole)):
                return written

    def _add_frozen_weights(self, paths: list[str]) -> None:
        """Take the weights that the save left out on purpose from the first of these models that has them."""
        for path in paths:
            if self.checkpoint.metadata.completeness.omitted:
                self._use(with_fallback_weights(self.checkpoint, path, self.load_options, only_omitted=True))

    def _count_omitted_as_lost(self) -> None:
        metadata = self.checkpoint.metadata
        if omitted := metadata.completeness.omitted:
            completeness = replace(metadata.completeness, absent=metadata.completeness.absent + omitted, omitted=())
            finding = catalogue.MISSING_TENSORS(f"No file holds {format_names(omitted)}.", self.checkpoint.paths.path)
            findings = (*without_omission_warnings(metadata.findings), finding)
            metadata = replace(metadata, completeness=completeness, findings=findings)
            self._use(replace(self.checkpoint, metadata=metadata))

    def _use(self, checkpoint: LoadedCheckpoint) -> None:
        """Go on with a checkpoint that has more copies of the weights. It may have been read without its optimizer."""
        if self._with_optimizer and checkpoint.metadata.training is self._with_optimizer.metadata.training:
            self._with_optimizer = checkpoint
        self.checkpoint = checkpoint

    def _more_copies(self, fallbacks: list[str]) -> Iterator[LoadedCheckpoint]:
        if wider := with_sibling_copies(self.checkpoint, self.load_options):
            yield wider
        for path in fallbacks:
            yield with_fallback_weights(self.checkpoint, path, self.load_options)

    def _errors(self) -> list[Finding]:
        return only_errors([*self.checkpoint.metadata.findings, *self.checkpoint.damage.findings])

    def _covers(self) -> dict[str, ReadPlan]:
        source, damage = self.checkpoint, self.checkpoint.damage
        return {name: plan_reads(tensor, damage) for name, tensor in source.metadata.weights.items()}

    def _still_good(self, read_plans: dict[str, ReadPlan]) -> bool:
        return not any(
            self.checkpoint.damage.touches(chunk.array)
            for read_plan in read_plans.values()
            for chunk in read_plan.chunks
        )

    def _refusal(self) -> ShardmendError:
        """Whether the weights survive depends on their other copies, so those are read too."""
        checkpoint = self.checkpoint
        if has_lost_weights(checkpoint.metadata, checkpoint.damage):
            checkpoint = with_sibling_copies(checkpoint, self.load_options) or checkpoint
        was_read = not has_lost_weights(checkpoint.metadata, checkpoint.damage)
        checkpoint = verify_checkpoint(checkpoint, self.load_options) if was_read else checkpoint
        report = build_report(
            checkpoint,
            was_read=was_read,
            key=self.load_options.key,
            base=self.options.base,
            destination=self.destination,
            only_weights=not self.load_options.optimizer,
        )
        return DamagedCheckpointError(report)

    def _export(self, read_plans: dict[str, ReadPlan]) -> tuple[Export, list[str]]:
        """What to write, and the names that are left out because they are lost. Adds covers for the export's own."""
        source, damage = self.checkpoint, self.checkpoint.damage
        export = plan_export(self.checkpoint, read_plans, self.options)
        if self._with_optimizer:
            add_optimizer(export, self._with_optimizer, self.options.base, reset=self.reset_moments)
        read_plans |= {
            key: plan_reads(tensor, damage) for key, tensor in export.tensors.items() if key not in read_plans
        }
        lost = [
            name for names in export.stems.values() for name, own in names.items() if read_plans[own].label == "lost"
        ]
        for stem, names in export.stems.items():
            export.stems[stem] = {name: own for name, own in names.items() if read_plans[own].label != "lost"}
        return export, [*lost, *source.metadata.completeness.absent]

    def _attempt(self, read_plans: dict[str, ReadPlan], accept: Callable[[], bool]) -> ExportResult | None:
        source, damage = self.checkpoint, self.checkpoint.damage
        metadata = source.metadata
        export, lost = self._export(read_plans)
        damage.findings += only_errors(export.findings)
        if not accept():
            return None
        storage = export.storage or source.storage
        writer = WeightWriter(
            export, {**metadata.weights, **export.tensors}, read_plans, self.options.dtype, self.max_shard_bytes
        )
        with closing(self.new_output()) as output:
            mended = writer.stream(
                storage, output, damage, metadata.completeness.expected_names, self.load_options.progress
            )
            compare_copies(storage, metadata, damage, thorough=False)
            storage.assert_unchanged()
            refuse_damaged_base(export.base_files, damage.findings)
            if mended or not accept():
                return None
            writer.refuse_overflow(self.options.dtype)
            header_crcs, entries = writer.finish(output)
            findings = sort_by_severity(
                [*all_findings(metadata, damage), *borrowing(metadata, read_plans), *export.findings]
            )
            sizes = {file.name: file.size_bytes for file in writer.files}
            sizes |= {name: len(data) for name, data in (writer.indexes | export.files).items()}
            small = {
                manifest.NAME: manifest.render(
                    provenance(source),
                    header_crcs,
                    entries,
                    lost,
                    metadata.completeness.names_complete,
                    findings,
                    sizes,
                )
            }
            # What makes the folder loadable comes last, for the places where files appear one by one.
            small |= writer.indexes | export.files
            for name, data in small.items():
                output.put(name, data)
            output.commit()
        of_weights = [entry for entry in entries.values() if not entry.file.startswith(named_optimizer.STEM)]
        labels = Counter(entry.label for entry in of_weights) + Counter(["lost"] * len(lost))
        return ExportResult(
            self.destination,
            source.paths.path,
            metadata.layout.label,
            metadata.step,
            metadata.world_size,
            (*header_crcs, *reversed(small)),
            sum(file.size_bytes for file in writer.files),
            findings,
            {str(label): count for label, count in labels.items()},
            dict(Counter(entry.dtype.name for entry in of_weights)),
            export.model_class,
            tuple(lost),
            metadata.completeness.names_complete,
            len(entries) - len(of_weights),
            tuple(metadata.completeness.omitted),
        )
