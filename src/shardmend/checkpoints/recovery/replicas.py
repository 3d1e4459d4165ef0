"""Deciding which of two copies that disagree is wrong.

A checksum proves that bytes are as they were written, but only a second copy shows that they are from the right step
and rank. The rules are, in order:

1. Local damage is in the side that has no checksum.
2. A file of primary copies is stale (from another save) if it disagrees with a replica that most others agree with.
3. Otherwise the primary copy is right, because it is the one that the framework would resume from.
"""

from collections import defaultdict
from collections.abc import Iterable

from shardmend.checkpoints.metadata import CheckpointMetadata
from shardmend.checkpoints.recovery.checksums import verify_checksums
from shardmend.checkpoints.recovery.comparator import Agreement
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.recovery.replica_samples import Sample, compare_samples
from shardmend.checkpoints.transfer.executor import Executor
from shardmend.findings import catalogue
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import StoredArray

_MIN_STALE_TENSORS = 3
"""Local damage does not make this many tensors differ, so the whole file is then from another save."""

_Outcomes = dict[Sample, Agreement]
_OutcomesByPrimaryFile = dict[str, _Outcomes]


def compare_copies(storage: Storage, metadata: CheckpointMetadata, damage: Damage, *, thorough: bool) -> None:
    """Compare the replicas with the primary copies, and add what is wrong to `damage`.

    With `thorough`, copies without checksums are compared in full, and later calls do nothing.
    """
    if damage.compared:
        return
    damage.compared = thorough
    by_replica_file: dict[str, _OutcomesByPrimaryFile] = defaultdict(lambda: defaultdict(dict))
    local_damage: dict[str, list[Sample]] = defaultdict(list)
    for sample, agreement in _compare_verified(storage, metadata, damage, thorough).items():
        if agreement == "rounded":
            damage.rounded_files.add(sample.replica.file)
        unverified = [a for a in _locally_damaged_sides(sample, agreement) if not damage.is_verified(a.checksum_range)]
        for array in unverified:
            damage.mark_array_corrupt(array)
            local_damage[array.file].append(sample)
        if not unverified:
            by_replica_file[sample.replica.file][sample.primary.file][sample] = agreement
    for file, samples in local_damage.items():
        _report(damage, file, samples, "differ in places from their other copy, and this file has no checksums.")
    damage.suspect_files |= metadata.files.suspect | _contradicted_by_all_replicas(by_replica_file.values())
    for replica_file, by_primary_file in by_replica_file.items():
        _resolve_disagreements(replica_file, by_primary_file, metadata, damage)


def agreeing_samples(storage: Storage, metadata: CheckpointMetadata, damage: Damage) -> list[Sample] | None:
    """Return the samples that were compared if all copies agree wherever they are intact, and None otherwise."""
    outcomes = compare_samples(damage.overlay(storage), metadata, damage, thorough=True)
    return None if _differing(outcomes) else list(outcomes)


def _compare_verified(storage: Storage, metadata: CheckpointMetadata, damage: Damage, thorough: bool) -> _Outcomes:
    """Compare the copies, without bytes that fail their own checksum: those are no evidence against another copy."""
    while True:
        compared = compare_samples(damage.overlay(storage), metadata, damage, thorough=thorough)
        # A NaN is no evidence either. It is reported wherever it is read.
        outcomes: _Outcomes = {sample: outcome for sample, outcome in compared.items() if outcome != "not finite"}
        ranges = [array.checksum_range for _, primary, replica in _differing(outcomes) for array in (primary, replica)]
        finding_count = len(damage.findings)
        verify_checksums(Executor(damage.overlay(storage)), ranges, metadata.weights, damage)
        if len(damage.findings) == finding_count:
            return outcomes


def _locally_damaged_sides(sample: Sample, agreement: Agreement) -> list[StoredArray]:
    """Return the sides in which local damage would explain the difference."""
    sides = []
    if agreement in ("primary zero", "isolated"):
        sides.append(sample.primary)
    if agreement in ("replica zero", "isolated"):
        sides.append(sample.replica)
    return sides


def _contradicted_by_all_replicas(by_replica_file: Iterable[_OutcomesByPrimaryFile]) -> set[str]:
    """Return the primary files that several replica files all contradict, if they are at most half of all.

    A pipeline layer's file may overlap only one rank's file, so that it has no majority of its own to go by.
    """
    votes: dict[str, list[bool]] = defaultdict(list)
    for by_primary_file in by_replica_file:
        for file, outcomes in by_primary_file.items():
            votes[file].append(bool(_differing(outcomes)) and _is_stale(outcomes))
    contradicted = {file for file, stale in votes.items() if len(stale) > 1 and all(stale)}
    return contradicted if 2 * len(contradicted) <= len(votes) else set()


def _differing(outcomes: _Outcomes) -> list[Sample]:
    return [sample for sample, agreement in outcomes.items() if agreement not in ("equal", "rounded")]


def _names(samples: Iterable[Sample]) -> list[str]:
    return list(dict.fromkeys(sample.name for sample in samples))


def _is_stale(outcomes: _Outcomes) -> bool:
    names = _names(s for s in _differing(outcomes) if s.replica.numel > 1 and outcomes[s] != "isolated")
    return len(names) >= _MIN_STALE_TENSORS or 2 * len(names) >= len(_names(outcomes))


def _resolve_disagreements(
    replica_file: str, by_primary_file: _OutcomesByPrimaryFile, metadata: CheckpointMetadata, damage: Damage
) -> None:
    """Mark as corrupt either the primary files that disagree with a replica file, or the copies in that file."""
    differing = {file: samples for file, outcomes in by_primary_file.items() if (samples := _differing(outcomes))}
    stale = [file for file in differing if _is_stale(by_primary_file[file])]
    is_outvoted = 2 * len(differing) <= len(by_primary_file) and replica_file not in damage.suspect_files
    rejected = [file for file in stale if is_outvoted or file in damage.suspect_files]
    for file in rejected:
        samples = differing.pop(file)
        damage.mark_corrupt(file)
        reason = "agrees with the other files" if is_outvoted else "is more likely to be from the right save"
        _report(damage, file, samples, f"differ from the copy in {replica_file}, which {reason}.")
        if len(_names(samples)) < _MIN_STALE_TENSORS and not damage.is_verified(samples[0].replica.checksum_range):
            for sample in samples:  # The replica may be damaged just there, so neither side can be trusted.
                damage.mark_array_corrupt(sample.replica)
    samples = [sample for file_samples in differing.values() for sample in file_samples]
    if not samples:
        return
    problem = f"differ by more than rounding from the primary copy in {format_names(differing, 1)}."
    _report(damage, replica_file, samples, problem)
    if len(stale) == len(rejected):  # the remaining differences are local
        for sample in samples:
            damage.mark_array_corrupt(sample.replica)
        return
    if replica_file in metadata.files.ranks:
        # A rank's file that agrees with a stale copy of trained weights is as stale as that copy.
        for file in by_primary_file.keys() - {*differing, *rejected}:
            damage.mark_corrupt(file)
            problem = f"are from the same step as {replica_file}, unlike those of the other ranks."
            _report(damage, file, list(by_primary_file[file]), problem)
    _mark_replicas_stale(replica_file, metadata, damage)


def _mark_replicas_stale(file: str, metadata: CheckpointMetadata, damage: Damage) -> None:
    if file in damage.suspect_files or file in metadata.files.spare:
        damage.mark_corrupt(file)
        damage.outdated_replica_files.add(file)
        return
    # The file's buffers and frozen weights are kept: they have no other copy, and there is no evidence against them.
    for tensor in metadata.weights.values():
        for copy in tensor.copies[1:]:
            for _, array in copy.chunks:
                if array.file == file:
                    damage.mark_array_corrupt(array)


def _report(damage: Damage, file: str, samples: list[Sample], problem: str) -> None:
    names = _names(samples)
    # Scripts clamp a scalar, such as CLIP's temperature, after the step. The optimizer's copy is not clamped.
    is_clamped = all(s.replica.numel == 1 and damage.is_verified(s.replica.checksum_range) for s in samples)
    message = f"The file's values of {format_names(names)} {problem}"
    damage.findings.append(
        catalogue.COPIES_DISAGREE(message, file, tensors=names, severity="warning" if is_clamped else "error")
    )
