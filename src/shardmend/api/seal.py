"""`seal`: block hashes and parity for a healthy checkpoint."""

import re
from contextlib import closing, suppress
from dataclasses import dataclass

from shardmend.checkpoints.checking.next_actions import build_report
from shardmend.checkpoints.checking.verification import verify_checkpoint
from shardmend.checkpoints.formats import seal_folder
from shardmend.checkpoints.loading.file_list import external_link_warnings, list_checkpoint_files
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, locate_checkpoint, open_storage
from shardmend.checkpoints.loading.seals import locate_with_seal
from shardmend.checkpoints.loading.series import find_numbered_path, find_other_checkpoints
from shardmend.checkpoints.recovery.seal_format import MAX_PARITY, read_seal
from shardmend.checkpoints.recovery.sealing import write_seal
from shardmend.checkpoints.recovery.verdict import DamagedCheckpointError
from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.checkpoints.writing.destination import Destination
from shardmend.checkpoints.writing.overwrite import SEAL_FILE, Contents
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, accepted_ids, parse_accept
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage, is_folder, join
from shardmend.storage.folder_time import keeping_mtime

_REWRITTEN = re.compile(r"latest|\.DS_Store|.*\.(log|out|err)|events\.out\.tfevents\..*", re.DOTALL)
"""Files that a running job goes on writing. `repair` can write `latest` anew without a seal."""


@dataclass(frozen=True)
class SealResult:
    path: str
    seal: str
    """The folder that was added."""
    parity: int
    files: int
    size_bytes: int
    """Of the files that it covers."""
    seal_bytes: int
    findings: tuple[Finding, ...]

    def to_json(self) -> dict[str, object]:
        return vars(self) | {"findings": [finding.to_json() for finding in self.findings]}


def seal(
    path: PathLike,
    *,
    parity: int | None = None,
    accept: Accept = (),
    overwrite: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
    ray: str | None = None,
) -> SealResult:
    """Check the checkpoint at `path`, then add a seal from which any `parity` lost files can be rebuilt.

    `parity` defaults to that of the present seal, or 0. `overwrite` disregards a seal that no longer fits, but
    for its parity.
    Raises `DamagedCheckpointError` unless the checkpoint is healthy.
    """
    if parity is not None and not 0 <= parity <= MAX_PARITY:
        raise ShardmendError(f"The parity has to be between 0 and {MAX_PARITY}.")
    storage, typed = open_storage(path)
    load_options = LoadOptions(
        optimizer=True, use_seal=not overwrite, progress=progress, framework_loader=True, accept=parse_accept(accept)
    )
    with closing(storage), on_cluster(ray):
        named = locate_checkpoint(storage, typed) if overwrite else locate_with_seal(storage, typed)
        # A seal covers the whole checkpoint, whichever part of it was named.
        lone = not named.weights or named.weights[0].kind == "loose"
        checkpoint = verify_checkpoint(
            load_checkpoint(storage, named.path if lone else named.home, load_options), load_options
        )
        report = build_report(checkpoint, was_read=True, key=None)
        if report.status != "healthy":
            raise DamagedCheckpointError(report)
        root, folder = _place(storage, checkpoint)
        if storage.link_target(folder):
            raise ShardmendError(f"{folder} is a link, and a seal is never written through one.", "Delete the link.")
        destination = Destination(folder, overwrite=True, sync=sync, reason_to_keep=_other_than_a_seal)
        destination.refuse_occupied()
        if parity is None:
            parity = len(checkpoint.seal_check.parity) if checkpoint.seal_check else _parity_in(storage, folder)
        sizes = {
            name: size_bytes
            for name, size_bytes in list_checkpoint_files(storage, checkpoint, root).items()
            if not _REWRITTEN.fullmatch(name) and not seal_folder.is_seal(name.rpartition("/")[0])
            if join(root, name) not in checkpoint.metadata.files.corrections
        }
        accepted = tuple(accepted_ids(report.findings))
        left_out = external_link_warnings(storage, checkpoint, root)
        with keeping_mtime(root) as put_back_mtime, closing(destination.create_output()) as (output, commit):
            put_back_mtime()  # a live job may rotate its checkpoints while the seal is written
            made = write_seal(storage, root, sizes, output, parity, progress, accepted)
            storage.assert_unchanged()
            commit()
    seal_bytes = len(made.text) * (parity + 1) + sum(file.size_bytes for file in made.parity)
    findings = tuple(
        found for found in [*named.findings, *report.findings, *left_out] if found.id != catalogue.BAD_SEAL.id
    )
    return SealResult(
        report.path, folder, parity, len(sizes), sum(sizes.values()), seal_bytes, tuple(dict.fromkeys(findings))
    )


def _other_than_a_seal(_storage: Storage, _folder: str, contents: Contents) -> str | None:
    foreign = [name for name in contents if not SEAL_FILE.fullmatch(name)]
    return f"it holds other files than a seal's: {format_names(foreign)}" if foreign else None


def _parity_in(storage: Storage, folder: str) -> int:
    """Return the parity of a seal that was not used. If its list cannot be read, the files' names still show it."""
    if not is_folder(storage, folder):
        return 0
    with suppress(ShardmendError):
        if old := read_seal(storage, folder):
            return len(old.parity)
    matches = filter(None, map(SEAL_FILE.fullmatch, storage.listing(folder)))
    return min(max((int(match[1] or match[2]) for match in matches), default=0), MAX_PARITY)


def _place(storage: Storage, checkpoint: LoadedCheckpoint) -> tuple[str, str]:
    """The folder that the sealed names count from, and the seal's folder."""
    paths = checkpoint.paths
    if paths.weights[0].kind == "loose":
        return paths.home, f"{paths.path}.{seal_folder.NAME}"
    # Where DeepSpeed keeps several tags in one folder, each is sealed by itself.
    level = find_numbered_path(storage, paths)
    root = level if level and is_folder(storage, level) and any(find_other_checkpoints(storage, paths)) else paths.home
    return root, join(root, seal_folder.NAME)
