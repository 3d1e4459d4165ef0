"""Compares the models that were exported from a run with its checkpoints.

An export may rightly differ: the last save of a run comes some steps after its last checkpoint, and the base model may
lie beside them. So a difference is a fault only if the export's path says where it is from, or if it is garbage.
"""

import os
import re
from dataclasses import dataclass
from enum import Enum, auto

from shardmend.api.diff import DiffResult
from shardmend.checkpoints.loading.locate import step_order
from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.doctor.checkpoint_reader import CheckpointReader
from shardmend.doctor.failure import Failure, loaded_name
from shardmend.doctor.inventory import Inventory
from shardmend.doctor.safe_checkpoint import summarize_damage
from shardmend.findings import catalogue, runs
from shardmend.findings.causes import reading
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_count, format_names
from shardmend.logs.diagnosis import Diagnosis
from shardmend.runs.log_files import read_head
from shardmend.storage.base import is_within

_MAX_COMPARED = 3
_MAX_LOGS_SEARCHED = 4
_FAR_DISTANCE = 0.7
"""Relative to a tensor's norm. Zeros are 1 away and unrelated values 1.4, while fine-tuning moves far less."""
_UNRELATED_DISTANCE = 1.2
_MIN_FAR_SHARE = 0.9
_MAX_PLAUSIBLE_DIFFERENCE = 1e6
_BASE_MODEL_NAME = re.compile(r"(?i)(?:^|[-_.])(?:base|pretrained|init|initial|teacher|ref|reference|ema)(?:$|[-_.])")
_MAY_BLAME_AN_EXPORT = (
    reading.UNKNOWN,
    catalogue.PLACEHOLDERS,
    catalogue.FLAT_ROOT,
    catalogue.TRUNCATED,
    catalogue.MISSING,
)


class Outcome(Enum):
    """Says what checking an export showed."""

    DAMAGED = auto()
    WRONG_WEIGHTS = auto()
    MATCHES = auto()
    SUSPECT = auto()
    """There is a reason to doubt the export, and `--quick` prevented the comparison."""
    INCONCLUSIVE = auto()


@dataclass(frozen=True)
class ExportCheck:
    """Holds the result for one export."""

    export: CheckReport
    outcome: Outcome
    findings: tuple[Finding, ...] = ()
    checkpoint: CheckReport | None = None
    """The checkpoint that it was compared with."""


@dataclass(frozen=True)
class ExportChecker:
    """Decides which exports matter to a diagnosis, and checks them."""

    inventory: Inventory
    failure: Failure
    safe: CheckReport | None
    reader: CheckpointReader
    loaded_at_end: CheckReport | None = None
    """The best checkpoint, if the Trainer loads that before the final model is saved."""

    def choose(self, log: Diagnosis | None) -> tuple[list[str], list[str]]:
        """Return the exports to check, and the others. The named ones come first, then the one that the job loaded."""
        named, loaded = self.inventory.named, loaded_name(log)
        paths = sorted(self.inventory.saves.exports, key=lambda p: (p not in named, os.path.basename(p) != loaded))
        chosen = [path for path in paths if path in named or self._may_be_to_blame(path)][:_MAX_COMPARED]
        return chosen, [path for path in paths if path not in chosen]

    def check(self, path: str) -> ExportCheck | None:
        """Check an export, and compare it with its checkpoint. Return None if there is nothing to say about it."""
        export = self.reader.check(path, read_data=False)
        if export and export.status == "healthy" and self.safe:
            return self._compare(export, *self._find_source(path, self.safe))
        export = self.reader.check(path, read_data=True)
        if export is None or export.status == "healthy":
            return None
        return ExportCheck(export, Outcome.DAMAGED, tuple(summarize_damage(export)))

    @property
    def _has_bad_converter(self) -> bool:
        return self.safe is not None and any(one.id == catalogue.BAD_CONVERTER.id for one in self.safe.findings)

    @property
    def _has_reason_to_doubt(self) -> bool:
        return self.failure.bad_from_first_step or self._has_bad_converter

    def _may_be_to_blame(self, path: str) -> bool:
        failure, name = self.failure, os.path.basename(path)
        is_unexplained = failure.verdict is None or failure.verdict.rule in _MAY_BLAME_AN_EXPORT
        if failure.diverged or not (is_unexplained or self._has_reason_to_doubt):
            return False
        if not _BASE_MODEL_NAME.search(name):
            return True
        # A base model matters only if an attempt that went wrong at once loaded it.
        logs = failure.source.run.files[:_MAX_LOGS_SEARCHED] if failure.source and failure.bad_from_first_step else []
        return any(re.search(rf"/{re.escape(name)}(?![\w.-])", read_head(log)) for log in logs)

    def _find_source(self, export: str, safe: CheckReport) -> tuple[CheckReport, bool]:
        """Return the checkpoint to compare with, and whether the export's path says that it was made from that."""
        saves, name = self.inventory.saves, os.path.basename(export)
        if "merged" not in name:  # merging an adapter changes the weights on purpose
            order, real_path = step_order(name), os.path.realpath(export)
            for path in saves.checkpoints:
                has_same_step = order is not None and order == step_order(os.path.basename(path))
                if has_same_step or (path != self.inventory.paths[0] and is_within(real_path, os.path.realpath(path))):
                    report = self.reader.check(path, read_data=True)
                    return (report, True) if report and report.status == "healthy" else (safe, False)
        if self.loaded_at_end and os.path.normpath(export) == os.path.dirname(self.loaded_at_end.path):
            return self.loaded_at_end, False
        return safe, saves.is_one_named and (export in self.inventory.named or is_within(export, safe.path))

    def _compare(self, export: CheckReport, checkpoint: CheckReport, is_source: bool) -> ExportCheck:
        def result(finding: Finding, outcome: Outcome = Outcome.INCONCLUSIVE) -> ExportCheck:
            return ExportCheck(export, outcome, (finding,), checkpoint)

        path = export.path
        if self.reader.quick:
            note = runs.UNCHECKED(f"{path} was not compared with {checkpoint.path}, because that needs their data.")
            return result(note, Outcome.SUSPECT) if self._has_reason_to_doubt else result(note)
        try:
            diff = self.reader.diff(checkpoint.path, path)
        except ShardmendError as error:
            return result(runs.UNCHECKED(str(error), path))
        if diff.different:
            if is_source or (self._is_garbage(diff) and not self.failure.diverged):
                return result(self._describe_wrong_weights(diff), Outcome.WRONG_WEIGHTS)
            message = f"The weights of {path} differ from those of {checkpoint.path}."
            if self.failure.bad_from_first_step:
                message += " Unless they are from another step, that is the likely cause."
                return result(runs.BAD_EXPORT(message, path, severity="warning"))
            return result(runs.UNCHECKED(f"{message} They may just be from another step.", path))
        if not (diff.equal or diff.rounded):
            return result(runs.UNCHECKED(f"{path} seems to be another model than {checkpoint.path}.", path))
        if diff.incomparable:
            message = f"{format_names(diff.incomparable)} could not be compared with {diff.a}. The rest are equal."
            return result(runs.UNCHECKED(message, diff.b))
        return ExportCheck(export, Outcome.MATCHES, (), checkpoint)

    def _is_garbage(self, diff: DiffResult) -> bool:
        distances = diff.different.values()
        min_far_share = _MIN_FAR_SHARE / 2 if self._has_reason_to_doubt else _MIN_FAR_SHARE
        far = sum((distance.relative or 0) > _FAR_DISTANCE for distance in distances)
        is_far = far >= min_far_share * _count_compared(diff)
        is_implausible = any((one.max_absolute or float("inf")) > _MAX_PLAUSIBLE_DIFFERENCE for one in distances)
        # Only zeros are exactly one norm away. Uninitialised memory is mostly zeros, but so is an untrained bias.
        matrices = [one.relative or 0 for name, one in diff.different.items() if _is_randomly_initialised(name)]
        is_blank = any(abs(relative - 1) < 1e-6 for relative in matrices)
        unrelated = sum(relative > _UNRELATED_DISTANCE for relative in matrices)
        is_scrambled = len(matrices) > 1 and unrelated > len(matrices) / 2
        return is_far or is_implausible or is_blank or is_scrambled

    def _describe_wrong_weights(self, diff: DiffResult) -> Finding:
        count = f"{len(diff.different):,} of {format_count(_count_compared(diff), 'tensor')} differ"
        if non_finite := sum(distance.max_absolute is None for distance in diff.different.values()):
            count += f", {non_finite:,} with NaN or infinity"
        message = f"{diff.b} does not hold the weights of {diff.a}: {count}. The checkpoint itself is healthy."
        if self._has_bad_converter:
            message += " It was saved by DeepSpeed 0.16.0, whose zero_to_fp32.py writes uninitialised memory."
        return runs.BAD_EXPORT(message, diff.b, tensors=diff.different)


def _count_compared(diff: DiffResult) -> int:
    return len(diff.different) + diff.equal + diff.rounded


def _is_randomly_initialised(name: str) -> bool:
    return name.endswith("weight") and not re.search(r"(?i)norm|\bln_|lora_|gate\.|adapter", name)
