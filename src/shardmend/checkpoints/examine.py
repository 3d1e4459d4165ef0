"""From a path to a description and its known damage: find the checkpoint, apply its seal, and assemble it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from shardmend.checkpoints.assemble import Assembled, assemble
from shardmend.checkpoints.foresight import foresee
from shardmend.checkpoints.locate import Located, locate, readable_folder
from shardmend.checkpoints.series import neighbouring_parts, signs_of_an_unfinished_save
from shardmend.checkpoints.stock_loader import add_loader_findings, code_in_other_pickles
from shardmend.findings import catalogue
from shardmend.findings.acceptance import apply_accepted
from shardmend.findings.errors import FileFault
from shardmend.findings.finding import Finding, errors_in
from shardmend.findings.words import command
from shardmend.formats import manifest, seal_folder
from shardmend.formats.part import Request
from shardmend.recovery.damage import Damage
from shardmend.recovery.records import arrays_of
from shardmend.recovery.seal_format import Seal, read_seal
from shardmend.recovery.unsealing import Unsealed
from shardmend.storage.base import Storage, is_folder, is_within, join
from shardmend.storage.overlay import Overlay, holding
from shardmend.storage.text import read_json
from shardmend.storage.urls import is_url
from shardmend.tensors.pieces import Record, Shape
from shardmend.transfer.executor import Progress

_ACCEPTED_EACH_TIME = frozenset({catalogue.PICKLED_CODE.id, catalogue.BAD_SIDE_FILE.id, catalogue.NOT_INCLUDED.id})


class Look(NamedTuple):
    """How closely to look at a checkpoint."""

    optimizer: bool = False
    """Whether all that a resume needs counts, or only the weights."""
    quick: bool = False
    """Whether a seal is held against the files' sizes only."""
    use_seal: bool = True
    key: str | None = None
    base_shapes: Mapping[str, Shape] | None = None
    progress: Progress | None = None
    carry: bool = False
    """Whether the optimizer is to be written elsewhere. It needs `optimizer`."""
    stock_loader: bool = False
    """Whether it counts as damage if the framework's own loader would refuse or ignore a file."""
    accept: frozenset[str] = frozenset()
    """The ids of the heuristic findings that do not count."""


class Examined(NamedTuple):
    source: Assembled
    """Its storage shows the files as the seal gives them back."""
    damage: Damage
    unsealed: Unsealed | None


def describe(storage: Storage, located: Located, look: Look) -> Assembled:
    request = Request(
        look.optimizer,
        look.key is not None,
        lambda: neighbouring_parts(storage, located),
        look.carry and look.optimizer,
    )
    foresee(storage, located, optimizer=look.optimizer)
    source = assemble(storage, located, request, look.key, look.base_shapes or {})
    source.description.findings += _unreadable_manifest(storage, located)
    if look.optimizer:
        source.description.findings += signs_of_an_unfinished_save(storage, located)
        source.description.findings += code_in_other_pickles(source)
    if look.stock_loader:
        add_loader_findings(source, quick=look.quick)
    description, accepted = source.description, _accepted_ids(source, look)
    description.findings = [apply_accepted(finding, accepted) for finding in description.findings]
    if catalogue.MIXED_STEPS.id in accepted:
        description.stale_files = set()
    return source


def _unreadable_manifest(storage: Storage, located: Located) -> list[Finding]:
    """Warn if the record of an earlier repair is damaged, since the weights then look better than they may be."""
    if manifest.NAME not in readable_folder(storage, located.home).entries:
        return []
    path = join(located.home, manifest.NAME)
    try:
        read_json(storage, path)
    except FileFault as fault:
        message = (
            f"{fault.finding.message} So it is unknown whether a repair filled in, reduced or left out any weight."
        )
        return [catalogue.UNCHECKED(message, path, fix="Copy the file again.", severity="warning")]
    return []


def _accepted_ids(source: Assembled, look: Look) -> frozenset[str]:
    """Return the ids that are accepted now, and those about the weights that were when these were written."""
    recorded = {finding.id for finding in source.description.findings if finding.accepted}
    return look.accept | (recorded - _ACCEPTED_EACH_TIME)


def _with_accepted_of(seal: Seal, look: Look) -> Look:
    """Also accept what was accepted about the weights when they were sealed."""
    return look._replace(accept=look.accept | (frozenset(seal.accepted) - _ACCEPTED_EACH_TIME))


def examine(storage: Storage, path: str, look: Look, damage: Damage | None = None) -> Examined:
    """Read a checkpoint's metadata. `damage` is that of another checkpoint, for which this one is read."""
    examined = _examine(storage, path, look, damage or Damage())
    if damage is None:
        if examined.unsealed:
            look = _with_accepted_of(examined.unsealed.seal, look)
        examined.damage.accepted = _accepted_ids(examined.source, look)
    for file in examined.source.description.stale_files:
        examined.damage.condemn(file)
    return examined


def _examine(storage: Storage, path: str, look: Look, damage: Damage) -> Examined:
    located = None
    # A seal may give back the very file that was named.
    folders = [*_seal_beside(storage, path), join(storage.parent(path), seal_folder.NAME)]
    storage.expect_paths([path, *folders])
    entry, folders = storage.stat(path), [folder for folder in folders if is_folder(storage, folder)]
    if entry or not folders:
        located = locate(storage, path)
        folders = _seal_folders(storage, located)
    for folder in folders if look.use_seal else ():
        seal = read_seal(storage, folder)
        if seal is None:
            damage.findings.append(
                catalogue.BAD_SEAL("No copy of the seal's list is intact, so it was not used.", folder)
            )
        elif level := (_sealed_level(storage, located, folder, seal) if located else path):
            unsealed = Unsealed(storage, folder, seal, hashed=not look.quick, progress=look.progress)
            if located and (fresh := _saved_over(storage, located, unsealed, look)):
                message = "The checkpoint was saved again after it was sealed, so the seal was not used."
                fix = f"Seal it again: {command('seal', located.path, options=['--overwrite'])}"
                if errors_in(fresh.description.findings):
                    fix = "Repair it, and seal the result."
                damage.findings.append(catalogue.BAD_SEAL(message, folder, fix=fix))
                return Examined(fresh, damage, None)
            source = _describe_unsealed(storage, level, unsealed, _with_accepted_of(seal, look), damage)
            source.description.findings += located.findings if located else []
            return Examined(source, damage, unsealed)
    return Examined(describe(storage, located or locate(storage, path), look), damage, None)


def _saved_over(storage: Storage, located: Located, unsealed: Unsealed, look: Look) -> Assembled | None:
    """Return the checkpoint as it is now, if a resumed job has saved its step again since it was sealed.

    Such a save rewrites every file of weights and of optimizer state, and its files agree on their step. If only
    the weights have changed, they may as well have been copied from another step.
    """
    rewritten = {storage.resolve(path) for path in unsealed.beyond_repair if unsealed.is_rewritten(path)}
    if len(rewritten) < 2:
        return None
    description = describe(storage, located, look._replace(optimizer=True, stock_loader=False)).description
    tensors = [tensor for tensor in description.weights.values() if len(tensor.shape) > 1]
    tensors += [tensor for tensor in description.optimizer.values() if tensor.shape]
    files = {piece.array.record.file for tensor in tensors for piece in tensor.copies[0].pieces}
    is_training_state = description.has_optimizer or any(part.kind == "training" for part in located.weights)
    is_mixed = any(found.id == catalogue.MIXED_STEPS.id for found in errors_in(description.findings))
    if files and set(map(storage.resolve, files)) <= rewritten and is_training_state and not is_mixed:
        return describe(storage, located, look)
    return None


def _seal_folders(storage: Storage, located: Located) -> list[str]:
    around = [part.path for part in located.weights[:1]] + [located.home, *located.outer[:1]]
    folders = [*_seal_beside(storage, located.path), *(join(folder, seal_folder.NAME) for folder in around)]
    folders += [part.path for part in located.support if seal_folder.is_seal(part.path) and not located.weights]
    return [folder for folder in dict.fromkeys(folders) if is_folder(storage, folder)]


def _seal_beside(storage: Storage, path: str) -> list[str]:
    """A lone file's seal. Beside a whole bucket, that name would be another bucket's."""
    return [] if is_url(path) and storage.parent(path) == path else [f"{path}.{seal_folder.NAME}"]


def _sealed_level(storage: Storage, located: Located, folder: str, seal: Seal) -> str | None:
    """The checkpoint's path, spelled from the seal's own folder as the sealed files are. None if it seals another."""
    root = storage.parent(folder)

    def from_root(path: str) -> str:
        entry = storage.stat(path)
        real = (
            storage.resolve(path)
            if entry and entry.is_folder
            else join(storage.resolve(storage.parent(path)), os.path.basename(path))
        )
        return os.path.relpath(real, storage.resolve(root))

    part = from_root(located.weights[0].path) if located.weights else "."
    is_covered = part == "." or any(is_within(name, part) for name in seal.files)
    # What it sealed may be gone, so that a lesser copy was found in its place.
    if not is_covered and (root != located.home or all(storage.stat(join(root, name)) for name in seal.files)):
        return None
    level = from_root(located.path)
    return root if level == "." else located.path if level.startswith("..") else join(root, level)


def _describe_unsealed(storage: Storage, path: str, unsealed: Unsealed, look: Look, damage: Damage) -> Assembled:
    view = Overlay(storage, unsealed.mended)
    source = describe(view, locate(view, path), look)
    if untrusted := _with_bad_metadata(source, unsealed):
        # As empty files they are still found, and say nothing.
        view = Overlay(view, dict.fromkeys(untrusted, holding(b"")))
        source = describe(view, locate(view, path), look)
    for file, ranges in unsealed.beyond_repair.items():
        for offset_bytes, size_bytes in ranges:
            damage.condemn(file, offset_bytes, size_bytes)
    if not look.quick:
        damage.sealed_files |= unsealed.data.keys()
    description, blamed = source.description, {finding.file for finding in unsealed.findings}
    named = {found.file: found.tensors for found in description.findings}
    description.findings = [
        found for found in description.findings if found.file not in blamed or found.severity == "note"
    ]
    unused = [] if look.optimizer else [part.path for part in source.located.support]
    for finding in unsealed.findings:
        file = finding.file or ""
        held = [name for name, array in arrays_of(description.weights) if array.record.file == file]
        finding = replace(finding, tensors=named.get(file) or tuple(dict.fromkeys(held)))
        spares_weights = any(is_within(file, part) for part in unused)
        description.findings.append(replace(finding, severity="warning") if spares_weights else finding)
    return source


def _with_bad_metadata(source: Assembled, unsealed: Unsealed) -> list[str]:
    """Files in which names or shapes may have changed: a bad block outside their tensors, and no checksum to tell."""
    records: dict[str, set[Record]] = {file: set() for file in unsealed.beyond_repair}
    description = source.description
    arrays = arrays_of(description.weights | description.optimizer) if records else ()
    for record in [*description.records, *(array.record for _, array in arrays)]:
        records.get(record.file, set()).add(record)
    return [
        file
        for file, held in records.items()
        if not any(record.crc is not None for record in held) or file.endswith(".safetensors")
        if not held or unsealed.beyond_repair[file][0][0] < min(record.offset_bytes for record in held)
    ]
