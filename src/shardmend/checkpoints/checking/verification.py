"""Verifying one checkpoint: its metadata, and then its data."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from shardmend.checkpoints.checking.next_actions import accepted_options, build_report
from shardmend.checkpoints.loading.base_model import find_base
from shardmend.checkpoints.loading.fallbacks import with_sibling_copies
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.checkpoints.recovery import comparing
from shardmend.checkpoints.recovery.audit import verify_data
from shardmend.checkpoints.recovery.records import arrays_of
from shardmend.checkpoints.recovery.verdict import CheckReport, all_findings, has_lost_weights
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_command, format_names


def check_checkpoint(
    path: PathLike,
    *,
    quick: bool = False,
    base: PathLike | None = None,
    key: str | None = None,
    accept: Accept = (),
    progress: Progress | None = None,
) -> tuple[LoadedCheckpoint, CheckReport]:
    """Load and verify the checkpoint at `path`. Return it with its report, so that no caller reads it again."""
    storage, typed = open_storage(path)
    with closing(storage):
        base_model = None if base is None else find_base(base, storage)
        load_options = LoadOptions(
            optimizer=True,
            quick=quick,
            key=key,
            base_shapes=base_model.shapes if base_model else None,
            progress=progress,
            framework_loader=True,
            accept=parse_accept(accept),
        )
        checkpoint = verify_checkpoint(load_checkpoint(storage, typed, load_options), load_options)
        storage.assert_unchanged()
        checkpoint = replace(checkpoint, metadata=checkpoint.metadata.with_findings(*_unchecked(checkpoint, quick)))
        return checkpoint, build_report(checkpoint, was_read=not quick, key=key, base=base_model)


def verify_checkpoint(checkpoint: LoadedCheckpoint, load_options: LoadOptions) -> LoadedCheckpoint:
    """Read all the data. If weights are lost, look for their other copies too."""
    if load_options.quick:
        return checkpoint
    verify_data(checkpoint.storage, checkpoint.metadata, checkpoint.damage, load_options.progress)
    if has_lost_weights(checkpoint.metadata, checkpoint.damage) and (
        wider := with_sibling_copies(checkpoint, load_options)
    ):
        verify_data(wider.storage, wider.metadata, wider.damage, load_options.progress)
        return wider
    return checkpoint


def _unchecked(checkpoint: LoadedCheckpoint, quick: bool) -> Iterator[Finding]:
    paths, metadata, damage = checkpoint.paths, checkpoint.metadata, checkpoint.damage
    if quick:
        message = "No tensor data was read, so checksums, values and other copies are unchecked."
        yield catalogue.UNCHECKED(message, paths.path, fix="Run it again without --quick.")
        return
    fix = None
    if not only_errors(all_findings(metadata, damage)):
        seal = format_command("seal", paths.path, options=accepted_options(checkpoint))
        fix = f"While it is healthy, `{seal}` makes that provable."
    records = (array.checksum_range for _, array in arrays_of(metadata.weights))
    bare = [record.file for record in records if record.crc is None and record.cut_at is None]
    if names := dict.fromkeys(file.rpartition("/")[2] for file in bare if file not in damage.sealed_files):
        message = f"There are no checksums in {format_names(names, 2)}, so a changed byte there may go unnoticed."
        yield catalogue.UNCHECKED(message, paths.path, fix=fix)
    compared = comparing.comparable(metadata)
    if metadata.files.undated and not compared and not checkpoint.seal_check:
        message = "Its files do not say which step they are from, so one from another save would go unnoticed."
        yield catalogue.UNCHECKED(message, paths.path, fix=fix)
    if compared and not comparing.is_small(metadata):
        message = "Copies of the weights that both have checksums were compared by samples of each file."
        yield catalogue.UNCHECKED(message, paths.path)
