"""Writing a snapshot as a checkpoint, with the source's other files around it. `reshard` and `repair` share it."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from shardmend.checkpoints.batch import RANDOM_STATE, Batch
from shardmend.checkpoints.companions import is_companion
from shardmend.checkpoints.contents import files_of, links_left_out
from shardmend.checkpoints.examine import Examined
from shardmend.checkpoints.rewrite import Rewriter
from shardmend.checkpoints.side_files import is_loaded_as_json, read_side_file
from shardmend.checkpoints.written import Written, borrowing, provenance
from shardmend.findings import catalogue
from shardmend.findings.finding import errors_in, worst_first
from shardmend.findings.words import some
from shardmend.formats import manifest, seal_folder
from shardmend.formats.snapshot import Files, Snapshot
from shardmend.formats.targets import WRITERS
from shardmend.formats.torch_state import is_carried
from shardmend.recovery.damage import best_cover
from shardmend.recovery.verdict import findings_of
from shardmend.storage.base import Output, Storage, join
from shardmend.storage.text import read_small
from shardmend.transfer.executor import Progress


class Target(NamedTuple):
    layout: str
    ranks: int
    batch: Batch | None
    keeps_ranks: bool
    replaced: Files
    """Side files that have to change."""
    keeps_exports: bool = False


def relayout(
    examined: Examined,
    snapshot: Snapshot,
    target: Target,
    destination: str,
    new_output: Callable[[], Output],
    progress: Progress | None,
) -> Written:
    source, damage, _ = examined
    description = source.description
    try:
        files = target.replaced | WRITERS[target.layout](snapshot, target.ranks)
    except ValueError as error:
        raise snapshot.refusal(target.layout, f"in the state that the script saved, {error}") from None
    covers = {name: best_cover(tensor, damage) for name, tensor in description.weights.items()}
    labels = {name: cover.label for name, cover in covers.items()}
    resume: dict[str, object] = {
        "layout": target.layout,
        "ranks": target.ranks,
        "batch": target.batch and target.batch.to_json(),
    }
    if snapshot.optimizer_class:
        resume["optimizer_class"] = snapshot.optimizer_class
    findings = [*findings_of(description, damage), *snapshot.findings]
    resume["reset"] = [name for found in findings if found.id == catalogue.MOMENTS_RESET.id for name in found.tensors]
    copies = {name: held for name, held in _side_files(examined, snapshot, target).items() if name not in files}
    copies.pop(manifest.NAME, None)
    files |= _mend_side_files(source.storage, copies)
    copies = {name: held for name, held in copies.items() if name not in files}
    sizes = Rewriter(source.storage, damage, files, copies).sizes
    files = {manifest.NAME: [manifest.render_resumable(provenance(source), labels, resume, findings, sizes)], **files}
    rewriter = Rewriter(source.storage, damage, files, copies)
    with closing(new_output()) as output:
        rewriter.write(output, progress)
        output.commit()
    return Written(
        destination,
        source.located.path,
        description.layout,
        description.step,
        description.world_size,
        tuple(reversed(rewriter.sizes)),
        sum(rewriter.sizes.values()),
        worst_first([*findings_of(description, damage), *borrowing(description, covers), *snapshot.findings]),
        dict(Counter(map(str, labels.values()))),
        {},
    )


def _mend_side_files(storage: Storage, copies: dict[str, tuple[str, int]]) -> Files:
    """Return those configs and tokenizer files that Transformers reads only once they are rewritten.

    Raises `FileFault` for a damaged one, which would make the output damaged too.
    """
    mended = Files()
    for name, (path, _) in copies.items():
        if is_loaded_as_json(name) or is_companion(name):
            readable = read_side_file(storage, path)
            if readable != read_small(storage, path):
                mended[name] = [readable]
    return mended


def _side_files(examined: Examined, snapshot: Snapshot, target: Target) -> dict[str, tuple[str, int]]:
    """All that the checkpoint holds beside its weights and its optimizer: configs, tokenizer, the Trainer's state."""
    source, damage, _ = examined
    storage, located, description = source.storage, source.located, source.description
    home, is_zero = located.home, target.layout.startswith("zero")
    names = files_of(storage, source, home)
    snapshot.findings += links_left_out(storage, source, home)
    if source.config_path and source.owns_config and (entry := storage.stat(source.config_path)):
        names[os.path.relpath(source.config_path, home)] = entry.size_bytes
    kept = {part.path for part in located.support if not is_carried(os.path.basename(part.path))}
    faulty = {found.file for found in errors_in(findings_of(description, damage))}
    kept |= description.spare_files if target.keeps_exports and not faulty & description.spare_files else set()
    parts = [part for part in [*located.weights, *located.support] if part.path not in kept]
    taken = {join(home, name) for part in parts for name in part.names if name != "huggingface"}
    taken |= {part.path for part in parts if part.path != home} | {*description.files, *description.restored} - kept
    taken -= {found.file for found in description.findings if found.id == catalogue.BAD_SIDE_FILE.id}
    flawed = {found.file for found in description.findings if found.id == catalogue.BAD_CONVERTER.id}
    copies, random_states = {}, []
    for name, size_bytes in names.items():
        path = join(home, name)
        folders = [join(home, name[:end]) for end, char in enumerate(name) if char == "/"]
        if path in taken or taken.intersection(folders) or path in flawed or any(map(seal_folder.is_seal, folders)):
            continue
        if RANDOM_STATE.fullmatch(name) and not target.keeps_ranks:
            random_states.append(name)
        elif is_zero or name != "zero_to_fp32.py":
            copies[name] = path, size_bytes
    if random_states or any(os.path.basename(part.path).startswith("extra_state_world") for part in parts):
        message = (
            "Each rank's random state stays behind. Dropout will differ from the run's own, and so will any "
            "shuffling that is not seeded by the epoch."
        )
        snapshot.findings.append(catalogue.NOT_CARRIED(message, snapshot.path))
    if exports := [os.path.relpath(part.path, home) for part in located.weights[1:] if part in parts]:
        snapshot.findings.append(
            catalogue.NOT_CARRIED(f"{some(exports)} stays behind: resuming does not read it.", snapshot.path)
        )
    return copies
