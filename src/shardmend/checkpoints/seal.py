"""`seal`: block hashes and parity for a healthy checkpoint."""

import re
from contextlib import closing, suppress
from dataclasses import dataclass

from shardmend.checkpoints.advice import report_on
from shardmend.checkpoints.assemble import Assembled
from shardmend.checkpoints.check import audited
from shardmend.checkpoints.contents import files_of, links_left_out
from shardmend.checkpoints.destination import Destination
from shardmend.checkpoints.examine import Look, examine
from shardmend.checkpoints.locate import PathLike, storage_for
from shardmend.checkpoints.replaceable import SEAL_FILE, Contents
from shardmend.checkpoints.series import neighbours, numbered_level
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, accepted_ids, parse_accept
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.words import some
from shardmend.formats import seal_folder
from shardmend.recovery.seal_format import MAX_PARITY, read_seal
from shardmend.recovery.sealing import write_seal
from shardmend.recovery.verdict import DamagedCheckpointError
from shardmend.storage.base import Storage, is_folder, join
from shardmend.storage.folder_time import keeping_mtime
from shardmend.transfer.cluster import on_cluster
from shardmend.transfer.executor import Progress

_REWRITTEN = re.compile(r"latest|\.DS_Store|.*\.(log|out|err)|events\.out\.tfevents\..*", re.DOTALL)
"""Files that a running job goes on writing. `repair` can write `latest` anew without a seal."""


@dataclass(frozen=True)
class Sealed:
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
) -> Sealed:
    """Check the checkpoint at `path`, then add a seal from which any `parity` lost files can be rebuilt.

    `parity` defaults to that of the present seal, or 0. `overwrite` disregards a seal that no longer fits, but
    for its parity.
    Raises `DamagedCheckpointError` unless the checkpoint is healthy.
    """
    if parity is not None and not 0 <= parity <= MAX_PARITY:
        raise ShardmendError(f"The parity has to be between 0 and {MAX_PARITY}.")
    storage, typed = storage_for(path)
    look = Look(
        optimizer=True, use_seal=not overwrite, progress=progress, stock_loader=True, accept=parse_accept(accept)
    )
    with closing(storage), on_cluster(ray):
        named = examine(storage, typed, look._replace(optimizer=False, quick=True, stock_loader=False)).source.located
        # A seal covers the whole checkpoint, whichever part of it was named.
        lone = not named.weights or named.weights[0].kind == "loose"
        examined = audited(examine(storage, named.path if lone else named.home, look), look)
        report = report_on(examined, was_read=True, key=None)
        if report.status != "healthy":
            raise DamagedCheckpointError(report)
        root, folder = _place(storage, examined.source)
        if storage.link_target(folder):
            raise ShardmendError(f"{folder} is a link, and a seal is never written through one.", "Delete the link.")
        destination = Destination(folder, overwrite=True, sync=sync, reason_to_keep=_other_than_a_seal)
        destination.refuse_occupied()
        if parity is None:
            parity = len(examined.unsealed.parity) if examined.unsealed else _parity_in(storage, folder)
        sizes = {
            name: size_bytes
            for name, size_bytes in files_of(storage, examined.source, root).items()
            if not _REWRITTEN.fullmatch(name) and not seal_folder.is_seal(name.rpartition("/")[0])
            if join(root, name) not in examined.source.description.restored
        }
        accepted = tuple(accepted_ids(report.findings))
        left_out = links_left_out(storage, examined.source, root)
        with keeping_mtime(root) as put_back_mtime, closing(destination.create_output()) as output:
            put_back_mtime()  # a live job may rotate its checkpoints while the seal is written
            made = write_seal(storage, root, sizes, output, parity, progress, accepted)
            storage.assert_unchanged()
            output.commit()
    seal_bytes = len(made.text) * (parity + 1) + sum(file.size_bytes for file in made.parity)
    findings = tuple(
        found for found in [*named.findings, *report.findings, *left_out] if found.id != catalogue.BAD_SEAL.id
    )
    return Sealed(
        report.path, folder, parity, len(sizes), sum(sizes.values()), seal_bytes, tuple(dict.fromkeys(findings))
    )


def _other_than_a_seal(_storage: Storage, _folder: str, contents: Contents) -> str | None:
    foreign = [name for name in contents if not SEAL_FILE.fullmatch(name)]
    return f"it holds other files than a seal's: {some(foreign)}" if foreign else None


def _parity_in(storage: Storage, folder: str) -> int:
    """Return the parity of a seal that was not used. If its list cannot be read, the files' names still show it."""
    if not is_folder(storage, folder):
        return 0
    with suppress(ShardmendError):
        if old := read_seal(storage, folder):
            return len(old.parity)
    matches = filter(None, map(SEAL_FILE.fullmatch, storage.listing(folder)))
    return min(max((int(match[1] or match[2]) for match in matches), default=0), MAX_PARITY)


def _place(storage: Storage, source: Assembled) -> tuple[str, str]:
    """The folder that the sealed names count from, and the seal's folder."""
    located = source.located
    if located.weights[0].kind == "loose":
        return located.home, f"{located.path}.{seal_folder.NAME}"
    # Where DeepSpeed keeps several tags in one folder, each is sealed by itself.
    level = numbered_level(storage, located)
    root = level if level and is_folder(storage, level) and any(neighbours(storage, located)) else located.home
    return root, join(root, seal_folder.NAME)
