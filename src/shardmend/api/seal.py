"""`seal` adds checksums and parity to a healthy checkpoint."""

import re
from contextlib import closing, suppress
from dataclasses import dataclass

from shardmend.checkpoints.checking.next_actions import build_report
from shardmend.checkpoints.checking.verification import check_options, verify_checkpoint
from shardmend.checkpoints.formats import seal_folder
from shardmend.checkpoints.loading.file_list import external_link_warnings, list_checkpoint_files
from shardmend.checkpoints.loading.load import load_checkpoint
from shardmend.checkpoints.loading.locate import CheckpointPaths, PathLike, locate_checkpoint, open_storage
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
from shardmend.findings.acceptance import Accept, accepted_ids
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.runs.selection import choose_for_reading
from shardmend.storage.base import Storage, is_folder, join
from shardmend.storage.folder_time import preserving_mtime

_UNSEALED_FILES = re.compile(r"latest|\.DS_Store|.*\.(log|out|err)|events\.out\.tfevents\..*", re.DOTALL)
"""A running job goes on writing these. `repair` can write `latest` anew without a seal."""


@dataclass(frozen=True)
class SealResult:
    """Holds the result of `seal`."""

    path: str
    seal: str
    """The folder that was added."""
    parity: int
    files: int
    size_bytes: int
    """The total size of the sealed files."""
    seal_bytes: int
    findings: tuple[Finding, ...]

    def to_json(self) -> dict[str, object]:
        """Return the fields of `seal --json`."""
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

    `parity` defaults to that of an existing seal, or 0. With `overwrite`, the files are not compared with that seal.
    Raises `DamagedCheckpointError` unless the checkpoint is healthy.
    """
    if parity is not None and not 0 <= parity <= MAX_PARITY:
        raise ShardmendError(f"The parity must be between 0 and {MAX_PARITY}.")
    storage, path = open_storage(path)
    options = check_options(accept=accept, progress=progress)._replace(use_seal=not overwrite)
    with closing(storage), on_cluster(ray):
        path, options = choose_for_reading(storage, path, options)
        paths = locate_checkpoint(storage, path) if overwrite else locate_with_seal(storage, path)
        # A seal covers the whole checkpoint, whichever part of it was named.
        whole_checkpoint = paths.folder if paths.owns_folder else paths.path
        checkpoint = verify_checkpoint(load_checkpoint(storage, whole_checkpoint, options), options)
        report = build_report(checkpoint, was_read=True, key=None)
        if report.status != "healthy":
            raise DamagedCheckpointError(report)
        root, folder = _seal_location(storage, checkpoint.paths)
        if storage.link_target(folder):
            raise ShardmendError(f"{folder} is a link, and a seal is never written through one.", "Delete the link.")
        destination = Destination(folder, overwrite=True, sync=sync, reason_to_keep=_describe_other_files)
        destination.refuse_occupied()
        if parity is None:
            parity = len(checkpoint.seal_check.parity) if checkpoint.seal_check else _existing_parity(storage, folder)
        sizes = {
            name: size_bytes
            for name, size_bytes in list_checkpoint_files(storage, checkpoint, root).items()
            if not _UNSEALED_FILES.fullmatch(name) and not seal_folder.is_seal(name.rpartition("/")[0])
            if join(root, name) not in checkpoint.metadata.files.corrections
        }
        all_findings = [*paths.findings, *report.findings, *external_link_warnings(storage, checkpoint, root)]
        with preserving_mtime(root) as restore_mtime, closing(destination.create_output()) as (output, commit):
            restore_mtime()  # a live job may rotate its checkpoints while the seal is written
            written = write_seal(storage, root, sizes, output, parity, progress, tuple(accepted_ids(report.findings)))
            storage.assert_unchanged()
            commit()
    seal_bytes = len(written.text) * (parity + 1) + sum(file.size_bytes for file in written.parity)
    findings = tuple(finding for finding in dict.fromkeys(all_findings) if finding.id != catalogue.BAD_SEAL.id)
    return SealResult(report.path, folder, parity, len(sizes), sum(sizes.values()), seal_bytes, findings)


def _describe_other_files(_storage: Storage, _folder: str, contents: Contents) -> str | None:
    others = [name for name in contents if not SEAL_FILE.fullmatch(name)]
    return f"it holds files that are not part of a seal: {format_names(others)}" if others else None


def _existing_parity(storage: Storage, folder: str) -> int:
    """Return the parity of a seal that was not used. If its list cannot be read, the files' names still show it."""
    if not is_folder(storage, folder):
        return 0
    with suppress(ShardmendError):
        if old := read_seal(storage, folder):
            return len(old.parity)
    matches = filter(None, map(SEAL_FILE.fullmatch, storage.listing(folder)))
    return min(max((int(match[1] or match[2]) for match in matches), default=0), MAX_PARITY)


def _seal_location(storage: Storage, paths: CheckpointPaths) -> tuple[str, str]:
    """Return the folder that the sealed files' paths are relative to, and the seal's own folder."""
    if paths.is_standalone_file:
        return paths.folder, f"{paths.path}.{seal_folder.NAME}"
    root = paths.folder
    # Where DeepSpeed keeps several tags in one folder, each is sealed by itself.
    numbered = find_numbered_path(storage, paths)
    if numbered and is_folder(storage, numbered) and any(find_other_checkpoints(storage, paths)):
        root = numbered
    return root, join(root, seal_folder.NAME)
