"""Check and seal the Trainer's checkpoints beside the training, without ever stopping it.

The folders are not ours. An asynchronous writer or another callback may still be writing one, and the Trainer may
rewrite or delete it without telling any callback. So a result counts only if the files did not change meanwhile.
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
from shardmend.storage.folder_time import keeping_mtime

QUIET_SECONDS = 10.0
"""A checkpoint that looks damaged may be half written. It is reported once its files have not changed for so long."""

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
    latest, begun = (files.get(os.path.join(folder, name), (0, 0))[1] for name in ("latest", "training_args.bin"))
    return not latest or latest < begun


def _remove_seal(folder: str) -> None:
    with keeping_mtime(folder):
        shutil.rmtree(os.path.join(folder, seal_folder.NAME), ignore_errors=True)
    with suppress(OSError):
        os.rmdir(folder)  # if it is empty, the seal alone kept the Trainer from deleting it


@dataclass
class _Damage:
    """What an examination found, and the files as they were then."""

    findings: list[Finding]
    files: _Listing
    found_at: float
    is_reported: bool = False

    @property
    def seconds_to_wait(self) -> float:
        return max(self.found_at + QUIET_SECONDS - time.monotonic(), 0.0)


class BackgroundSealer:
    """Used on rank 0. With a `parity` of None it only checks. `limit` is the Trainer's `save_total_limit`."""

    def __init__(self, parity: int | None, limit: int | None, report: Callable[[list[Finding]], None]) -> None:
        self._parity, self._limit, self._report = parity, limit, report
        self._open: dict[str, _Damage | None] = {}
        """The checkpoints that have not proved healthy yet."""
        self._known: dict[str, _Listing] = {}
        self._thread: threading.Thread | None = None
        self._damaged_in_a_row = 0

    def add(self, folder: str) -> None:
        """Note a checkpoint that was just saved. A seal that is still in its folder describes an earlier save."""
        self.wait()
        self._open = {path: damage for path, damage in self._open.items() if not (damage and damage.is_reported)}
        _remove_seal(folder)
        self._open[folder] = None

    def add_if_changed(self, folder: str) -> None:
        """Note a checkpoint that the Trainer may have saved unannounced, unless it is sealed as it is now."""
        self.wait()
        files = _listing(folder)
        if files and files != self._known.get(folder):
            self.add(folder)

    def leave_alone(self, folder: str) -> None:
        """Note a checkpoint of an earlier job, whose seal stays as long as its files do."""
        self._known[folder] = _listing(folder)

    def start(self) -> None:
        """Work on the open checkpoints in a thread, unless that is under way."""
        if not self._open or (self._thread and self._thread.is_alive()):
            return
        thread = threading.Thread(target=self._work, name="shardmend-seal")
        with suppress(RuntimeError):  # the process may have no thread to spare, and the next step tries again
            thread.start()
            self._thread = thread

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def finish(self) -> None:
        """Seal or report every open checkpoint."""
        self.wait()
        self._work()
        time.sleep(max((damage.seconds_to_wait for damage in self._open.values() if damage), default=0.0))
        self._work()
        for folder, damage in self._open.items():
            if damage is None or not damage.is_reported:
                message = "It was still being written when training ended, so it is not checked or sealed."
                fix = f"Once the job has ended, run: {format_command('seal', folder)}"
                self._report([catalogue.UNCHECKED(message, folder, fix=fix, severity="warning")])
        self._open.clear()

    def _work(self) -> None:
        for folder, damage in list(self._open.items()):
            files = _listing(folder)
            if not files:
                del self._open[folder]
            elif damage and files == damage.files:
                if not damage.is_reported and not damage.seconds_to_wait:
                    self._report_damage(folder, damage)
            elif not _awaits_commit(folder, files):
                self._examine(folder, files)

    def _examine(self, folder: str, files: _Listing) -> None:
        errors, failure = [], None
        try:
            if self._parity is None:
                errors = only_errors(check(folder).findings)
            else:
                seal(folder, parity=self._parity, overwrite=True)
        except ShardmendError as error:
            errors, failure = only_errors(error.findings), str(error)
        except Exception as error:  # whatever it is, the run holds the one good copy of its state, and has to go on
            failure = f"{type(error).__name__}: {error}"
        if _listing(folder) != files:
            _remove_seal(folder)
        elif errors:
            self._open[folder] = _Damage(errors, files, time.monotonic())
        elif failure is not None:
            del self._open[folder]
            self._report([catalogue.UNCHECKED(f"It was not sealed. {failure}", folder, severity="warning")])
        else:
            del self._open[folder]
            self._known, self._damaged_in_a_row = {folder: files}, 0

    def _report_damage(self, folder: str, damage: _Damage) -> None:
        damage.is_reported = True
        self._report(damage.findings)
        self._damaged_in_a_row += 1
        if self._limit and self._damaged_in_a_row >= max(self._limit - 1, 1):
            message = (
                f"The last {self._damaged_in_a_row} saves are damaged, and save_total_limit is {self._limit}: the "
                "last good one is next to go."
            )
            self._report([rules.MAY_DELETE_LAST_GOOD(message, folder, fix="Copy the older checkpoints elsewhere now.")])
