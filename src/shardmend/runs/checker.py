"""Checks several checkpoints of one run, and reads the metadata of each only once."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from shardmend.checkpoints.checking.next_actions import MAX_OLDER_CHECKPOINTS, build_report
from shardmend.checkpoints.checking.verification import check_options, finish_check
from shardmend.checkpoints.loading.load import LoadedCheckpoint, load_checkpoint
from shardmend.checkpoints.loading.locate import open_storage
from shardmend.checkpoints.recovery.verdict import CheckReport, Status
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import Storage

_MAX_LOADED = 1 + MAX_OLDER_CHECKPOINTS
"""A caller that goes from the newest checkpoint back needs only the current one, and those that its advice loaded."""


class RunChecker:
    """Shares one load of each checkpoint between a quick check, a full check, the advice and the caller.

    Metadata can be large, so only the last few loads are kept, and `extra_loaded` more. `on_load` is called with the
    path and the result of each, so that the caller can keep the few facts that it needs later. With
    `optimizer_by_parameter`, every load includes the optimizer's state by parameter, where that can be read.
    """

    def __init__(
        self,
        *,
        accept: Accept = (),
        progress: Progress | None = None,
        on_load: Callable[[str, LoadedCheckpoint], None] = lambda _path, _checkpoint: None,
        optimizer_by_parameter: bool = True,
        extra_loaded: int = 0,
    ) -> None:
        self._options = check_options(quick=True, accept=accept, progress=progress)
        self._on_load = on_load
        self._include_optimizer_state = optimizer_by_parameter
        self._max_loaded = _MAX_LOADED + extra_loaded
        self._loaded: dict[str, LoadedCheckpoint] = {}
        self._statuses: dict[str, Status] = {}

    def load(self, path: str) -> LoadedCheckpoint:
        """Return the checkpoint as a quick check sees it. Raises `ShardmendError` if it cannot be read."""
        if path not in self._loaded:
            if len(self._loaded) == self._max_loaded:
                del self._loaded[next(iter(self._loaded))]
            storage, normal_path = open_storage(path)
            with closing(storage):
                checkpoint = self._load_with_optimizer_state(storage, normal_path)
                self._on_load(path, checkpoint)
            self._loaded[path] = checkpoint
        return self._loaded[path]

    def check(self, path: str, *, quick: bool) -> CheckReport:
        """Return what `shardmend.check` returns, and raise what it raises."""
        checkpoint = self._verify(path, quick=quick)
        with closing(checkpoint.raw_storage):
            return build_report(checkpoint, was_read=not quick, key=None, status_of=self._status_of)

    def verdict(self, path: str, *, quick: bool) -> CheckReport:
        """Return the result of a check without its advice, which would load older checkpoints."""
        return self._verify(path, quick=quick).verdict(was_read=not quick)

    def _verify(self, path: str, *, quick: bool) -> LoadedCheckpoint:
        checkpoint = self.load(path)
        storage, options = checkpoint.raw_storage, self._options._replace(quick=quick)
        with closing(storage):
            if not quick:
                checkpoint = load_checkpoint(storage, open_storage(path)[1], options, earlier=checkpoint)
            return finish_check(checkpoint, options)

    def _status_of(self, path: str) -> Status:
        if path not in self._statuses:
            try:
                self._statuses[path] = self.load(path).verdict(was_read=False).status
            except ShardmendError:
                self._statuses[path] = "lost"
        return self._statuses[path]

    def _load_with_optimizer_state(self, storage: Storage, path: str) -> LoadedCheckpoint:
        """Load with the optimizer's state by parameter, without letting that change the verdict.

        A check does not need this state. If reading it may have caused a failure or a finding, a second load decides.
        """
        if not self._include_optimizer_state:
            return load_checkpoint(storage, path, self._options)
        try:
            with_state = load_checkpoint(storage, path, self._options._replace(optimizer_by_parameter=True))
        except ShardmendError:
            return load_checkpoint(storage, path, self._options)
        if not _may_have_findings_from_state(with_state):
            return with_state
        checkpoint = load_checkpoint(storage, path, self._options)
        training = replace(
            with_state.metadata.training,
            has_optimizer=checkpoint.metadata.training.has_optimizer,
            optimizer_tensors=checkpoint.metadata.training.optimizer_tensors,
        )
        return replace(checkpoint, metadata=replace(checkpoint.metadata, training=training))


def _may_have_findings_from_state(checkpoint: LoadedCheckpoint) -> bool:
    """Return whether a reader met a structure that it does not know, or DCP tensors without chunks for some part."""
    part_paths = {part.path for part in checkpoint.paths.weights + checkpoint.paths.state_parts}
    return any(
        finding.id in (catalogue.MALFORMED.id, catalogue.UNCHECKED.id)
        or (finding.id == catalogue.MISSING.id and finding.tensors and finding.file in part_paths)
        for finding in checkpoint.metadata.findings
    )
