"""Moves a staged output into place, so that neither a killed process nor a second writer loses anything.

A writer first renames its staging folder to a fixed name, called the claim. A rename onto a folder that is not empty
fails, so only one writer commits at a time. It continues only if the destination is unchanged since it started.

Usually one more rename finishes the commit: onto a missing or empty folder, or as an atomic exchange with the old
output. Two cases need several renames. Without an exchange, as on NFS, the old folder is first moved into the claim.
A mount point, the working directory and a folder in a read-only parent cannot be renamed at all, so the output is
staged inside them and its files move one by one. If that is interrupted, the claim still holds whatever is not in
the destination. Readers then refuse the folder, and the next writer restores the old output.
"""

import contextlib
import ctypes
import errno
import fcntl
import glob
import json
import os
import shutil
import sys
import zlib
from collections.abc import Iterable

from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import is_within, working_directory

STAGING = ".shardmend-partial-"
LOCK = "lock"
NEW = "new"
_OLD = "old"
_JOURNAL = "journal.json"
_CLAIM = "commit"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2

FolderState = dict[str, list[int]]
"""The size and modification time of everything below a folder, by relative name. Folders have neither."""


def is_bookkeeping(name: str) -> bool:
    """Return whether an entry is a staging folder or `lost+found`, which do not count as a folder's contents."""
    return name.startswith(STAGING) or name == "lost+found"


def names_in(folder: str) -> list[str]:
    """Return the names in a destination, which need not exist."""
    try:
        return sorted(name for name in os.listdir(folder) if not is_bookkeeping(name))
    except FileNotFoundError:
        return []


def folder_state(folder: str, names: Iterable[str] | None = None) -> FolderState:
    """Return the state of these entries of a folder, by default of all. Links are not followed."""
    state: FolderState = {}
    if names is None:
        names = names_in(folder)
    for name in names:
        path = os.path.join(folder, name)
        if os.path.isdir(path) and not os.path.islink(path):
            state[name] = []
            state |= {f"{name}/{below}": value for below, value in folder_state(path).items()}
        else:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path)
                state[name] = [status.st_size, status.st_mtime_ns]
    return state


def staging_parent(folder: str) -> str:
    """Return the folder in which to stage an output: its parent, or itself if it cannot be renamed."""
    parent, working = os.path.dirname(folder), working_directory()
    if not os.path.isdir(folder):
        return parent
    if working is not None and is_within(working, folder):
        return folder
    if _is_mount_point(folder) or not os.access(parent, os.W_OK) or any(map(is_bookkeeping, os.listdir(folder))):
        return folder
    return parent


def _is_mount_point(folder: str) -> bool:
    """Return whether something is mounted here. `ismount` misses a bind mount from the same disk.

    Linux refuses a rename between mounts before it looks for the source, so a missing source makes a harmless probe.
    """
    missing = STAGING + os.urandom(8).hex()
    try:
        os.replace(os.path.join(folder, missing), os.path.join(os.path.dirname(folder), missing))
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    return os.path.ismount(folder)


def staging_prefix(folder: str) -> str:
    """Return how the names of a destination's staging folders start."""
    return f"{STAGING}{zlib.crc32(os.fsencode(os.path.basename(folder))):08x}-"


def _claim_for(folder: str, parent: str) -> str:
    """Return the claim's path. Inside the destination its name is fixed, to survive a rename of the folder."""
    if parent == folder:
        return os.path.join(folder, STAGING + _CLAIM)
    return os.path.join(parent, staging_prefix(folder) + _CLAIM)


def _is_locked(staging: str, *, if_unknown: bool) -> bool:
    """Return whether a live process holds a staging folder. Some file systems have no locks, and cannot tell."""
    try:
        with open(os.path.join(staging, LOCK), "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    except OSError:
        return if_unknown
    return False


def remove_abandoned(folder: str) -> None:
    """Delete the staging folders of killed writers. A claim is left alone, because it may hold an old output."""
    for parent, prefix in ((os.path.dirname(folder), staging_prefix(folder)), (folder, STAGING)):
        for path in glob.glob(os.path.join(glob.escape(parent), f"{prefix}*")):
            if not path.endswith(_CLAIM) and not _is_locked(path, if_unknown=True):
                shutil.rmtree(path, ignore_errors=True)


def _is_unfinished(claim: str) -> bool:
    """Return whether a commit of several renames has begun, and has not moved all of the new output."""
    with contextlib.suppress(OSError):
        return os.path.exists(os.path.join(claim, _JOURNAL)) and bool(os.listdir(os.path.join(claim, NEW)))
    return False


def has_unfinished_commit(folder: str) -> bool:
    """Return whether a commit into this folder is under way or was cut off."""
    if os.path.isdir(folder):
        return _is_unfinished(_claim_for(folder, folder))
    return _is_unfinished(_claim_for(folder, os.path.dirname(folder)))


def recover(folder: str) -> None:
    """Undo the unfinished commit of a killed writer, if there is one, and remove its claim."""
    for parent in (os.path.dirname(folder), folder):
        claim = _claim_for(folder, parent)
        # A commit takes a moment, so where locks do not work, a claim is assumed to be abandoned.
        if os.path.isdir(claim) and not _is_locked(claim, if_unknown=False):
            discarded = os.path.join(parent, staging_prefix(folder) + os.urandom(4).hex())
            with contextlib.suppress(FileNotFoundError):  # its writer has just finished
                _release(claim, folder, discarded)
            shutil.rmtree(discarded, ignore_errors=True)


def commit(staging: str, folder: str, names: list[str], expected: FolderState) -> bool:
    """Replace a folder with a staged output, whose `names` are in the order in which they may appear.

    Returns False, and changes nothing, if another writer is committing or the folder's state is not `expected`.
    """
    claim = _claim_for(folder, os.path.dirname(staging))
    try:
        if not _rename_unless_occupied(staging, claim) or folder_state(folder) != expected:
            return False
        if os.path.dirname(staging) == folder:
            return _move_files(claim, folder, names, expected)
        if not expected:
            return _rename_unless_occupied(os.path.join(claim, NEW), folder)
        return _replace_folder(claim, folder, expected)
    finally:
        if os.path.isdir(claim) and not os.path.lexists(staging):
            _release(claim, folder, staging)


def _rename_unless_occupied(source: str, target: str) -> bool:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def exchange(first: str, second: str) -> bool:
    """Swap two folders atomically. Returns False where the system or the file system cannot."""
    libc, paths = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if sys.platform == "darwin":
        return bool(libc.renamex_np(*paths, _RENAME_EXCHANGE) == 0)
    if not hasattr(libc, "renameat2"):  # glibc before 2.28
        return False
    return bool(libc.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE) == 0)


def _replace_folder(claim: str, folder: str, expected: FolderState) -> bool:
    """Replace a whole folder. The old folder is checked for changes again once it has been moved away."""
    new, old = os.path.join(claim, NEW), os.path.join(claim, _OLD)
    if exchange(new, folder):
        if folder_state(new) == expected:
            return True
        exchange(new, folder)
        return False
    _write_journal(claim, arriving={})
    os.rename(folder, old)
    return folder_state(old) == expected and _rename_unless_occupied(new, folder)


def _move_files(claim: str, folder: str, names: list[str], expected: FolderState) -> bool:
    """Replace a folder's entries. The files that a loader opens first leave first and arrive last."""
    new, old = os.path.join(claim, NEW), os.path.join(claim, _OLD)
    _write_journal(claim, {name: folder_state(new, [name]) for name in names})
    os.mkdir(old)
    old_names = [name for name in expected if "/" not in name]
    for name in sorted(old_names, key=is_entry_point, reverse=True):
        os.rename(os.path.join(folder, name), os.path.join(old, name))
    if folder_state(old) != expected or names_in(folder):
        return False
    for name in sorted(names, key=is_entry_point):
        os.rename(os.path.join(new, name), os.path.join(folder, name))
    return True


def is_entry_point(name: str) -> bool:
    """Return whether a file is one that a framework opens first, so that nothing loads without it."""
    return name.endswith(("latest", ".metadata", ".json"))


def _write_journal(claim: str, arriving: dict[str, FolderState]) -> None:
    """Record the entries that are about to move into the destination one by one."""
    with open(os.path.join(claim, _JOURNAL), "x") as journal:
        json.dump(arriving, journal)


def _release(claim: str, folder: str, discarded: str) -> None:
    """Undo what is unfinished, then rename the claim to a name under which it may be deleted."""
    if os.path.isdir(os.path.join(claim, _OLD)) and _is_unfinished(claim):
        _undo(claim, folder)
    try:
        os.rename(claim, discarded)
    except OSError:  # the outcome is settled, and this must not turn it into a failure
        shutil.rmtree(claim, ignore_errors=True)


def _undo(claim: str, folder: str) -> None:
    """Put the old output back. Whatever someone else has written to the destination since is left there."""
    new, old = os.path.join(claim, NEW), os.path.join(claim, _OLD)
    if os.path.dirname(claim) != folder:
        if not _rename_unless_occupied(old, folder):
            raise _cannot_put_back(old, folder)
        return
    with open(os.path.join(claim, _JOURNAL)) as journal:
        arriving: dict[str, FolderState] = json.load(journal)
    for name in sorted(names_in(folder), key=is_entry_point, reverse=True):
        if not os.path.lexists(os.path.join(new, name)) and folder_state(folder, [name]) == arriving.get(name):
            os.rename(os.path.join(folder, name), os.path.join(new, name))
    for name in sorted(names_in(old), key=is_entry_point):
        if os.path.lexists(os.path.join(folder, name)):
            raise _cannot_put_back(old, folder)
        os.rename(os.path.join(old, name), os.path.join(folder, name))


def _cannot_put_back(old: str, folder: str) -> ShardmendError:
    return ShardmendError(
        f"An interrupted command left the earlier content of {folder} in {old}, and other files have taken its place.",
        f"Move what you want to keep out of {old}, then delete {os.path.dirname(old)}.",
    )
