"""Checks and seals the Trainer's checkpoints in a background thread, without ever stopping the training.

An asynchronous writer or another callback may still be writing a checkpoint, and the Trainer may rewrite or delete
it without telling any callback. So a result counts only if the files did not change during the check.
"""

import glob
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from shardmend.api.check import check
from shardmend.api.seal import seal
from shardmend.checkpoints.formats import seal_folder
from shardmend.findings import catalogue
from shardmend.findings import training as rules
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_command
from shardmend.frameworks.trainer import ARGUMENTS_FILE
from shardmend.storage.folder_time import preserving_mtime

QUIET_SECONDS = 10.0
"""A checkpoint that looks damaged may be half written. It is reported once its files have not changed for this long."""

_Listing = dict[str, tuple[int, int]]


def _listing(folder: str) -> _Listing:
    """Return the size and modification time of each file outside the seal."""
    files = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != seal_folder.NAME and not name.startswith(".shardmend-")]
        for path in (os.path.join(parent, name) for name in names):
            with suppress(OSError):
                status = os.stat(path)
                files[path] = status.st_size, status.st_mtime_ns
    return files


def _awaits_commit(folder: str, files: _Listing) -> bool:
    """Return whether DeepSpeed is still writing. It writes `latest` last, a step later if its writer is decoupled."""
    if not glob.glob("global_step*", root_dir=folder):
        return False
    latest, begun = (files.get(os.path.join(folder, name), (0, 0))[1] for name in ("latest", ARGUMENTS_FILE))
    return not latest or latest < begun


def _remove_seal(folder: str) -> None:
    with preserving_mtime(folder):
        shutil.rmtree(os.path.join(folder, seal_folder.NAME), ignore_errors=True)
    with suppress(OSError):
        os.rmdir(folder)  # if it is empty, the seal alone kept the Trainer from deleting it


@dataclass
class _Damage:
    """The errors that a check found, and the listing of the files at that time."""

    findings: list[Finding]
    files: _Listing
    found_at: float
    is_reported: bool = False

    @property
    def seconds_to_wait(self) -> float:
        return max(self.found_at + QUIET_SECONDS - time.monotonic(), 0.0)


class BackgroundSealer:
    """Runs on rank 0. With a `parity` of None it only checks. `limit` is the Trainer's `save_total_limit`."""

    def __init__(self, parity: int | None, limit: int | None, report: Callable[[list[Finding]], None]) -> None:
        self._parity, self._limit, self._report = parity, limit, report
        self._pending: dict[str, _Damage | None] = {}
        """The checkpoints that have not proved healthy yet."""
        self._known: dict[str, _Listing] = {}
        self._thread: threading.Thread | None = None
        self._damaged_in_a_row = 0

    def add(self, folder: str) -> None:
        """Queue a checkpoint that was just saved. Any seal in its folder is from an earlier save, and is removed."""
        self.wait()
        self._pending = {path: damage for path, damage in self._pending.items() if not (damage and damage.is_reported)}
        _remove_seal(folder)
        self._pending[folder] = None

    def add_if_changed(self, folder: str) -> None:
        """Queue a checkpoint that the Trainer may have saved without an event, unless its seal is up to date."""
        self.wait()
        files = _listing(folder)
        if files and files != self._known.get(folder):
            self.add(folder)

    def leave_alone(self, folder: str) -> None:
        """Record a checkpoint of an earlier job, whose seal is kept as long as its files are unchanged."""
        self._known[folder] = _listing(folder)

    def start(self) -> None:
        """Start the thread for the queued checkpoints, unless it is running."""
        if not self._pending or (self._thread and self._thread.is_alive()):
            return
        thread = threading.Thread(target=self._work, name="shardmend-seal")
        with suppress(RuntimeError):  # the process may have no thread to spare, and the next step tries again
            thread.start()
            self._thread = thread

    def wait(self) -> None:
        """Wait for the thread."""
        if self._thread:
            self._thread.join()

    def finish(self) -> None:
        """Seal or report every queued checkpoint."""
        self.wait()
        self._work()
        time.sleep(max((damage.seconds_to_wait for damage in self._pending.values() if damage), default=0.0))
        self._work()
        for folder, damage in self._pending.items():
            if damage is None or not damage.is_reported:
                message = "The checkpoint was still being written when training ended, so it is not checked or sealed."
                fix = f"Once the job has ended, run: {format_command('seal', folder)}"
                self._report([catalogue.UNCHECKED(message, folder, fix=fix, severity="warning")])
        self._pending.clear()

    def _work(self) -> None:
        for folder, damage in list(self._pending.items()):
            files = _listing(folder)
            if not files:
                del self._pending[folder]
            elif damage and files == damage.files:
                if not damage.is_reported and not damage.seconds_to_wait:
                    self._report_damage(folder, damage)
            elif not _awaits_commit(folder, files):
                self._check_and_seal(folder, files)

    def _check_and_seal(self, folder: str, files: _Listing) -> None:
        errors, failure = [], None
        try:
            if self._parity is None:
                errors = only_errors(check(folder).findings)
            else:
                seal(folder, parity=self._parity, overwrite=True)
        except ShardmendError as error:
            errors, failure = only_errors(error.findings), str(error)
        except Exception as error:  # training has to go on, because only it still has the current state
            failure = f"{type(error).__name__}: {error}"
        if _listing(folder) != files:
            _remove_seal(folder)
        elif errors:
            self._pending[folder] = _Damage(errors, files, time.monotonic())
        elif failure is not None:
            del self._pending[folder]
            self._report([catalogue.UNCHECKED(f"The checkpoint was not sealed. {failure}", folder, severity="warning")])
        else:
            del self._pending[folder]
            self._known, self._damaged_in_a_row = {folder: files}, 0

    def _report_damage(self, folder: str, damage: _Damage) -> None:
        damage.is_reported = True
        self._report(damage.findings)
        self._damaged_in_a_row += 1
        if self._limit and self._damaged_in_a_row >= max(self._limit - 1, 1):
            message = (
                f"The last {self._damaged_in_a_row} saves are damaged, and save_total_limit is {self._limit}: the "
                "last good checkpoint will be deleted next."
            )
            self._report([rules.MAY_DELETE_LAST_GOOD(message, folder, fix="Copy the older checkpoints elsewhere now.")])
