"""Gives `doctor` its only access to checkpoints, so that the metadata of each is read once.

The job may still be running, so a checkpoint may be deleted at any moment. That is reported and is not a fault.
"""

import contextlib
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from shardmend.api.diff import DiffResult, diff_loaded
from shardmend.api.inspect import CheckpointSummary, summarize
from shardmend.checkpoints.checking.next_actions import unused_output_path
from shardmend.checkpoints.checking.verification import check_options
from shardmend.checkpoints.loading.load import LoadedCheckpoint, load_checkpoint
from shardmend.checkpoints.loading.locate import CheckpointPaths, NoCheckpointError, open_storage
from shardmend.checkpoints.loading.run_settings import read_batch, read_training_arguments
from shardmend.checkpoints.metadata import Layout
from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.checkpoints.resharding.reshard import ReshardOptions, preview_resume_call
from shardmend.checkpoints.resharding.resume_call import ResumeCall, call_for_checkpoint
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings import catalogue, runs
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.frameworks.batch import Batch
from shardmend.runs.checker import RunChecker
from shardmend.runs.drift.measure import WINDOW

_MAX_VALUE_CHARS = 400


@dataclass(frozen=True)
class CheckpointDetails:
    """Holds what a checkpoint's metadata says beyond its health. It is small, unlike the metadata."""

    paths: CheckpointPaths
    summary: CheckpointSummary
    """The result of `inspect`, without its list of tensors."""
    tensor_count: int
    file_ranks: Mapping[str, int | None]
    """Each file, with the rank that wrote it."""
    versions: Mapping[str, str]
    config_path: str | None
    deepspeed_config: Mapping[str, object] | None
    batch: Batch | None
    training_arguments: Mapping[str, str]
    resume_call: ResumeCall | None

    def unused_output_path(self, suffix: str) -> str:
        """Return a new folder outside the run, for a command to write to."""
        with closing(open_storage(self.paths.path)[0]) as storage:
            return unused_output_path(storage, self.paths, suffix)


class CheckpointReader:
    """Checks checkpoints on request, and remembers the results."""

    def __init__(self, *, quick: bool, accept: Accept, progress: Progress | None) -> None:
        self.quick = quick
        self.reports: dict[str, CheckReport] = {}
        self.details: dict[str, CheckpointDetails] = {}
        self.failures: dict[str, Finding] = {}
        """The reason for each checkpoint that could not be checked."""
        self.deleted: set[str] = set()
        self.accept, self._progress = parse_accept(accept), progress
        self._checker = RunChecker(
            accept=self.accept, progress=progress, on_load=self._keep_details, extra_loaded=WINDOW
        )
        self._data_was_read: set[str] = set()
        self.load = self._checker.load

    def read_details(self, path: str) -> CheckpointDetails | None:
        """Return a checkpoint's details, or None if it cannot be read."""
        if path not in self.details:
            with contextlib.suppress(ShardmendError):
                self.load(path)
        return self.details.get(path)

    def check(self, path: str, *, read_data: bool) -> CheckReport | None:
        """Return the verdict on a checkpoint, or None if it cannot be read. `--quick` overrules `read_data`."""
        read_data = read_data and not self.quick
        if path in self.failures:
            return None
        if path in self._data_was_read or (path in self.reports and not read_data):
            return self.reports[path]
        try:
            self.reports[path] = self._checker.check(path, quick=not read_data)
        except ShardmendError as error:
            return self._record_failure(path, error)
        if read_data:
            self._data_was_read.add(path)
        return self.reports[path]

    def diff(self, checkpoint: str, export: str) -> DiffResult:
        """Compare the weights of a checkpoint and an export."""
        options = check_options(accept=self.accept, progress=self._progress)
        first, second = self.load(checkpoint), self.load(export)
        with closing(first.raw_storage), closing(second.raw_storage) as export_storage:
            first = load_checkpoint(first.raw_storage, checkpoint, options, earlier=first)
            # Both are read through one storage, which would drop any corrections to the export's files.
            earlier = replace(second, storage=first.storage) if second.storage is export_storage else None
            second = load_checkpoint(first.storage, export, options, earlier=earlier)
            result = diff_loaded(first, second, self._progress)
            export_storage.assert_unchanged()
        return result

    def preview_reshard(self, path: str, options: ReshardOptions, output: str) -> ResumeCall:
        """Return the call that would resume from the output of `reshard`, or raise as that would."""
        checkpoint = self.load(path)
        with closing(checkpoint.raw_storage):
            return preview_resume_call(checkpoint, options, output)

    def _record_failure(self, path: str, error: ShardmendError) -> CheckReport | None:
        if _was_deleted(path):
            message = "The checkpoint was deleted during the check. A running job deletes its older checkpoints."
            self.failures[path] = runs.UNCHECKED(message, path)
            self.deleted.add(path)
            self.reports.pop(path, None)
        elif isinstance(error, NoCheckpointError):
            self.reports[path] = _report_empty_save(path)
        else:
            self.failures[path] = runs.UNCHECKED(str(error), fix=error.fix, severity="warning")
        return None if path in self.failures else self.reports[path]

    def _keep_details(self, path: str, checkpoint: LoadedCheckpoint) -> None:
        metadata, engine = checkpoint.metadata, checkpoint.metadata.training.engine
        with contextlib.suppress(ShardmendError):
            self.details[path] = CheckpointDetails(
                paths=checkpoint.paths,
                summary=summarize(checkpoint)._replace(tensors={}),
                tensor_count=len(metadata.weights),
                file_ranks=dict.fromkeys(metadata.files.paths) | dict(metadata.files.ranks),
                versions=metadata.versions,
                config_path=checkpoint.config_path if checkpoint.config else None,
                deepspeed_config=engine.config if engine else None,
                batch=read_batch(checkpoint),
                training_arguments=scalars_as_text(read_training_arguments(checkpoint)),
                resume_call=call_for_checkpoint(checkpoint),
            )
            # A report has the path of the file if that is all that a checkpoint's folder holds.
            self.details.setdefault(checkpoint.paths.path, self.details[path])


def scalars_as_text(values: Mapping[Any, Any]) -> dict[str, str]:
    """Return the strings, numbers and booleans among values that were read from a file, as text."""
    texts = {}
    for name, value in values.items():
        is_scalar = isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 1 << 63)
        if isinstance(name, str) and is_scalar:
            texts[name] = str(value)[:_MAX_VALUE_CHARS]
    return texts


def _was_deleted(path: str) -> bool:
    """Return whether nothing is at the path any more. A broken link still counts as a checkpoint."""
    if "://" not in path:
        return not os.path.lexists(path)
    with contextlib.suppress(ShardmendError), closing(open_storage(path)[0]) as storage:
        return storage.stat(path) is None
    return False


def _report_empty_save(path: str) -> CheckReport:
    return CheckReport(
        path=path,
        stored_as=Layout("no weights"),
        step=None,
        world_size=None,
        status="lost",
        resumable=False,
        lost=(),
        lost_complete=False,
        labels={},
        sealed=False,
        findings=(catalogue.UNFINISHED("The save ended before it wrote any weights.", path),),
    )
