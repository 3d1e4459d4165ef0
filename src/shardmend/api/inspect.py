"""`inspect`: what is in a checkpoint, from its metadata alone."""

from collections import Counter
from contextlib import closing
from typing import NamedTuple

from shardmend.checkpoints.loading.load import LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.tensors.tensor import Tensor


class CheckpointSummary(NamedTuple):
    path: str
    layout: str
    step: int | None
    world_size: int | None
    written_by: str | None
    model_type: str | None
    parameters: int
    """Elements of all weights and buffers, those that the files record as tied counted once."""
    weights_bytes: int
    dtypes: dict[str, int]
    has_optimizer: bool
    optimizer_bytes: int
    files: dict[str, int]
    """The size of each file that is there."""
    tensors: dict[str, Tensor]
    findings: tuple[Finding, ...]

    def to_json(self) -> dict[str, object]:
        tensors = {
            name: {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "tied_to": tensor.tied_to}
            for name, tensor in self.tensors.items()
        }
        return {**self._asdict(), "tensors": tensors, "findings": [finding.to_json() for finding in self.findings]}


def inspect(path: PathLike, *, key: str | None = None) -> CheckpointSummary:
    storage, typed = open_storage(path)
    with closing(storage):
        checkpoint = load_checkpoint(storage, typed, LoadOptions(optimizer=True, quick=True, key=key))
    paths, metadata, config = checkpoint.paths, checkpoint.metadata, checkpoint.config
    stored = metadata.stored_weights().values()
    model_type = (config or {}).get("model_type")
    return CheckpointSummary(
        paths.path,
        metadata.layout.label,
        metadata.step,
        metadata.world_size,
        metadata.written_by,
        model_type if isinstance(model_type, str) else None,
        sum(tensor.numel for tensor in stored),
        sum(tensor.size_bytes for tensor in stored),
        dict(Counter(tensor.dtype.name for tensor in metadata.weights.values())),
        metadata.training.has_optimizer or bool(metadata.training.optimizer_tensors),
        sum(tensor.size_bytes for tensor in metadata.training.optimizer_tensors.values()),
        {file: entry.size_bytes for file in metadata.files.paths if (entry := storage.stat(file))},
        dict(metadata.weights),
        sort_by_severity(metadata.findings),
    )
