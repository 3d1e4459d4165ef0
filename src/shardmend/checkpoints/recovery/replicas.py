"""Deciding which of two copies that disagree is wrong.

A checksum proves that bytes are as they were written, not that they are from the right step or rank. A second
copy does. Local damage is in the side that has no checksum. A file that stands alone against a witness is
stale. Otherwise the authority stands, as the copy that its framework would resume from.
"""

from collections import defaultdict
from collections.abc import Iterable

from shardmend.checkpoints.metadata import CheckpointMetadata
from shardmend.checkpoints.recovery.comparing import Agreement, Sample, compare
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.recovery.records import verify
from shardmend.checkpoints.transfer.executor import Executor
from shardmend.findings import catalogue
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage

_AGREEING = ("equal", "rounded")
_CONVINCING = 3
"""This many differing tensors are not one accident."""

_Outcomes = dict[Sample, Agreement]


def compare_copies(storage: Storage, metadata: CheckpointMetadata, damage: Damage, *, thorough: bool) -> None:
    if damage.compared:
        return
    damage.compared = thorough
    outcomes = _compare_verified(storage, metadata, damage, thorough)
    by_files: dict[str, dict[str, _Outcomes]] = defaultdict(lambda: defaultdict(dict))
    local: dict[str, list[Sample]] = defaultdict(list)
    for sample, agreement in outcomes.items():
        if agreement == "rounded":
            damage.rounded_files.add(sample.replica.file)
        blamed = {"authority blank": sample[1:2], "witness blank": sample[2:], "speck": sample[1:]}.get(agreement, ())
        unverified = [array for array in blamed if not damage.is_verified(array.checksum_range)]
        for array in unverified:
            damage.mark_array_corrupt(array)
            local[array.file].append(sample)
        if not unverified:
            by_files[sample.replica.file][sample.primary.file][sample] = agreement
    for file, samples in local.items():
        _report(damage, file, samples, "differ in places from their other copy, and this file has no checksums.")
    damage.suspect_files |= metadata.files.suspect | _alone_against_several(by_files)
    for replica, by_authority in by_files.items():
        _blame(replica, by_authority, metadata, damage)


def _alone_against_several(by_files: dict[str, dict[str, _Outcomes]]) -> set[str]:
    """A layer's file may see only one rank's. If several speak against that, and other ranks' agree, it is stale."""
    verdicts: dict[str, list[bool]] = defaultdict(list)
    for by_authority in by_files.values():
        for file, outcomes in by_authority.items():
            verdicts[file].append(bool(_differing(outcomes)) and _is_stale(outcomes))
    opposed = {file for file, stale in verdicts.items() if len(stale) > 1 and all(stale)}
    return opposed if 2 * len(opposed) <= len(verdicts) else set()


def agree(storage: Storage, metadata: CheckpointMetadata, damage: Damage) -> list[Sample] | None:
    """What was compared, if all the copies agree wherever they survive."""
    outcomes = compare(damage.mend(storage), metadata, damage, thorough=True)
    return list(outcomes) if all(agreement in _AGREEING for agreement in outcomes.values()) else None


def _compare_verified(storage: Storage, metadata: CheckpointMetadata, damage: Damage, thorough: bool) -> _Outcomes:
    """A record that fails its own checksum is no evidence against another."""
    compared = compare(damage.mend(storage), metadata, damage, thorough=thorough)
    # Nor is a NaN, which is condemned for itself wherever it is read.
    outcomes: _Outcomes = {sample: agreement for sample, agreement in compared.items() if agreement != "not finite"}
    records = [array.checksum_range for sample in _differing(outcomes) for array in sample[1:]]
    known = len(damage.findings)
    verify(Executor(damage.mend(storage)), records, metadata.weights, damage)
    return outcomes if len(damage.findings) == known else _compare_verified(storage, metadata, damage, thorough)


def _differing(outcomes: _Outcomes) -> list[Sample]:
    return [sample for sample, agreement in outcomes.items() if agreement not in _AGREEING]


def _names(samples: Iterable[Sample]) -> list[str]:
    return list(dict.fromkeys(sample.name for sample in samples))


def _report(damage: Damage, file: str, samples: list[Sample], how: str) -> None:
    names = _names(samples)
    # Scripts clamp a lone number, such as CLIP's temperature, after the step. The optimizer's copy never sees it.
    meant = all(sample.replica.numel == 1 and damage.is_verified(sample.replica.checksum_range) for sample in samples)
    finding = catalogue.COPIES_DISAGREE(
        f"Its values of {format_names(names)} {how}", file, tensors=names, severity="warning" if meant else "error"
    )
    damage.findings.append(finding)


def _is_stale(outcomes: _Outcomes) -> bool:
    apart = [sample for sample in _differing(outcomes) if sample.replica.numel > 1 and outcomes[sample] != "speck"]
    return len(_names(apart)) >= _CONVINCING or 2 * len(_names(apart)) >= len(_names(outcomes))


def _blame(replica: str, by_authority: dict[str, _Outcomes], metadata: CheckpointMetadata, damage: Damage) -> None:
    differing = {file: samples for file, outcomes in by_authority.items() if (samples := _differing(outcomes))}
    stale = [file for file in differing if _is_stale(by_authority[file])]
    outvoted = 2 * len(differing) <= len(by_authority) and replica not in damage.suspect_files
    convicted = [file for file in stale if outvoted or file in damage.suspect_files]
    for file in convicted:
        samples = differing.pop(file)
        damage.mark_corrupt(file)
        why = "agrees with the other files" if outvoted else "is the more trustworthy"
        _report(damage, file, samples, f"differ from the copy in {replica}, which {why}.")
        if len(_names(samples)) < _CONVINCING and not damage.is_verified(samples[0].replica.checksum_range):
            for sample in samples:  # or the witness is damaged just there: neither can be trusted
                damage.mark_array_corrupt(sample.replica)
    samples = [sample for held in differing.values() for sample in held]
    if not samples:
        return
    _report(
        damage,
        replica,
        samples,
        f"differ by more than rounding from those in {format_names(differing, 1)}, which stand.",
    )
    if len(stale) == len(convicted):
        for sample in samples:
            damage.mark_array_corrupt(sample.replica)
        return
    # A rank's file that agrees with a stale copy of trained weights is as stale as that copy.
    for file in by_authority.keys() - {*differing, *convicted} if replica in metadata.files.ranks else ():
        damage.mark_corrupt(file)
        _report(damage, file, list(by_authority[file]), f"are of the same step as {replica}, unlike the other ranks'.")
    if replica in damage.suspect_files or replica in metadata.files.spare:
        damage.mark_corrupt(replica)
        damage.stale_files.add(replica)
    else:  # its buffers and frozen weights have no other copy, and nothing speaks against them
        copies = (copy for tensor in metadata.weights.values() for copy in tensor.copies[1:])
        for array in (chunk.array for copy in copies for chunk in copy.chunks):
            if array.file == replica:
                damage.mark_array_corrupt(array)
