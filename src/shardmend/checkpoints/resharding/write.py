"""Writing a snapshot as a checkpoint, with the source's other files around it. `reshard` and `repair` share it."""

import os
from collections import Counter
from contextlib import closing
from typing import NamedTuple

from shardmend.checkpoints.formats import manifest, seal_folder
from shardmend.checkpoints.formats.targets import WRITERS
from shardmend.checkpoints.formats.torch_state import is_carried
from shardmend.checkpoints.formats.training_state import Files, TrainingState
from shardmend.checkpoints.loading.auxiliary_files import is_auxiliary_file
from shardmend.checkpoints.loading.auxiliary_reader import is_loaded_as_json, read_auxiliary_file
from shardmend.checkpoints.loading.file_list import external_link_warnings, list_checkpoint_files
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.recovery.checksums import verify_checksums
from shardmend.checkpoints.recovery.damage import plan_reads
from shardmend.checkpoints.recovery.verdict import all_findings
from shardmend.checkpoints.transfer.executor import Executor, Progress
from shardmend.checkpoints.writing.destination import Destination
from shardmend.checkpoints.writing.files import ArchiveFile, CopiedFile, OutputFile, TensorSlicer
from shardmend.checkpoints.writing.result import ExportResult, describe_source, report_substitutions
from shardmend.checkpoints.writing.writer import OutputWriter, inconsistent_read_error
from shardmend.findings import catalogue
from shardmend.findings.finding import only_errors, sort_by_severity
from shardmend.findings.formatting import format_names
from shardmend.frameworks.batch import Batch
from shardmend.frameworks.trainer import RNG_STATE_FILE
from shardmend.storage.base import Storage, join
from shardmend.storage.text import read_small


class Target(NamedTuple):
    layout: str
    ranks: int
    batch: Batch | None
    keeps_ranks: bool
    replaced: Files
    """Side files that have to change."""
    keeps_exports: bool = False


def write_training_checkpoint(
    checkpoint: LoadedCheckpoint,
    training_state: TrainingState,
    target: Target,
    destination: Destination,
    progress: Progress | None,
) -> ExportResult:
    damage = checkpoint.damage
    metadata = checkpoint.metadata
    try:
        files = target.replaced | WRITERS[target.layout].lay_out(training_state, target.ranks)
    except ValueError as error:
        raise training_state.refusal(target.layout, f"in the state that the script saved, {error}") from None
    read_plans = {name: plan_reads(tensor, damage) for name, tensor in metadata.weights.items()}
    labels = {name: read_plan.label for name, read_plan in read_plans.items()}
    resume: dict[str, object] = {
        "layout": target.layout,
        "ranks": target.ranks,
        "batch": target.batch and target.batch.to_json(),
    }
    if training_state.optimizer_class:
        resume["optimizer_class"] = training_state.optimizer_class
    findings = [*all_findings(metadata, damage), *training_state.findings]
    resume["reset"] = [name for found in findings if found.id == catalogue.MOMENTS_RESET.id for name in found.tensors]
    copies = {name: held for name, held in _side_files(checkpoint, training_state, target).items() if name not in files}
    copies.pop(manifest.NAME, None)
    files |= _mend_side_files(checkpoint.storage, copies)
    copies = {name: held for name, held in copies.items() if name not in files}
    slicer = TensorSlicer(damage)
    output: dict[str, OutputFile] = {name: CopiedFile(*copy) for name, copy in copies.items()}
    archives = {name: ArchiveFile(name, parts, slicer) for name, parts in files.items()}
    sizes = {name: file.size_bytes for name, file in (output | archives).items()}
    record = manifest.render_resumable(describe_source(checkpoint), labels, resume, findings, sizes)
    output |= {manifest.NAME: ArchiveFile(manifest.NAME, [record], slicer), **archives}

    def verify_again(executor: Executor) -> None:
        known = len(damage.findings)
        verify_checksums(executor, executor.checksum_ranges_read(), {}, damage)
        if changed := damage.findings[known:]:
            raise inconsistent_read_error(changed[0].file or "")

    with closing(OutputWriter(destination, damage.patch(checkpoint.storage), output, progress)) as writer:
        writer.write(verify_again)
        writer.commit()
    return ExportResult(
        destination.path,
        checkpoint.paths.path,
        metadata.layout.label,
        metadata.step,
        metadata.world_size,
        tuple(reversed(output)),
        sum(file.size_bytes for file in output.values()),
        sort_by_severity(
            [*all_findings(metadata, damage), *report_substitutions(metadata, read_plans), *training_state.findings]
        ),
        dict(Counter(map(str, labels.values()))),
        {},
    )


def _mend_side_files(storage: Storage, copies: dict[str, tuple[str, int]]) -> Files:
    """Return those configs and tokenizer files that Transformers reads only once they are rewritten.

    Raises `FileFault` for a damaged one, which would make the output damaged too.
    """
    mended = Files()
    for name, (path, _) in copies.items():
        if is_loaded_as_json(name) or is_auxiliary_file(name):
            readable = read_auxiliary_file(storage, path)
            if readable != read_small(storage, path):
                mended[name] = [readable]
    return mended


def _side_files(
    checkpoint: LoadedCheckpoint, training_state: TrainingState, target: Target
) -> dict[str, tuple[str, int]]:
    """All that the checkpoint holds beside its weights and its optimizer: configs, tokenizer, the Trainer's state."""
    damage = checkpoint.damage
    storage, paths, metadata = checkpoint.storage, checkpoint.paths, checkpoint.metadata
    home, is_zero = paths.home, target.layout.startswith("zero")
    names = list_checkpoint_files(storage, checkpoint, home)
    training_state.findings += external_link_warnings(storage, checkpoint, home)
    if checkpoint.config_path and checkpoint.owns_config and (entry := storage.stat(checkpoint.config_path)):
        names[os.path.relpath(checkpoint.config_path, home)] = entry.size_bytes
    kept = {part.path for part in paths.support if not is_carried(os.path.basename(part.path))}
    faulty = {found.file for found in only_errors(all_findings(metadata, damage))}
    kept |= metadata.files.spare if target.keeps_exports and not faulty & metadata.files.spare else set()
    parts = [part for part in [*paths.weights, *paths.support] if part.path not in kept]
    taken = {join(home, name) for part in parts for name in part.names if name != "huggingface"}
    taken |= {part.path for part in parts if part.path != home} | {
        *metadata.files.paths,
        *metadata.files.corrections,
    } - kept
    taken -= {found.file for found in metadata.findings if found.id == catalogue.BAD_SIDE_FILE.id}
    flawed = {found.file for found in metadata.findings if found.id == catalogue.BAD_CONVERTER.id}
    copies, random_states = {}, []
    for name, size_bytes in names.items():
        path = join(home, name)
        folders = [join(home, name[:end]) for end, char in enumerate(name) if char == "/"]
        if path in taken or taken.intersection(folders) or path in flawed or any(map(seal_folder.is_seal, folders)):
            continue
        if RNG_STATE_FILE.fullmatch(name) and not target.keeps_ranks:
            random_states.append(name)
        elif is_zero or name != "zero_to_fp32.py":
            copies[name] = path, size_bytes
    if random_states or any(os.path.basename(part.path).startswith("extra_state_world") for part in parts):
        message = (
            "Each rank's random state stays behind. Dropout will differ from the run's own, and so will any "
            "shuffling that is not seeded by the epoch."
        )
        training_state.findings.append(catalogue.NOT_CARRIED(message, training_state.path))
    if exports := [os.path.relpath(part.path, home) for part in paths.weights[1:] if part in parts]:
        training_state.findings.append(
            catalogue.NOT_CARRIED(
                f"{format_names(exports)} stays behind: resuming does not read it.", training_state.path
            )
        )
    return copies
