"""The account of an output: what was written, and from what."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.metadata import CheckpointMetadata
from shardmend.checkpoints.recovery.damage import ReadPlan
from shardmend.findings import catalogue
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_count, format_names

_CHECKPOINT_NAME = re.compile(r"((checkpoint|ckpt|global_step|step|epoch|iter)[-_=]?\d+[-_]?)+(\.\w+)?")


@dataclass(frozen=True)
class ExportResult:
    """What `merge` or `repair` wrote, and from what."""

    path: str
    source: str
    layout: str
    step: int | None
    world_size: int | None
    files: tuple[str, ...]
    size_bytes: int
    findings: tuple[Finding, ...]
    labels: dict[str, int]
    """How many tensors have each label. shardmend.json has each tensor's."""
    dtypes: dict[str, int]
    """How many tensors have each type."""
    model_class: str | None = None
    """The Transformers class that loads it, where that is known."""
    lost: tuple[str, ...] = ()
    lost_complete: bool = True
    optimizer_tensors: int = 0
    omitted: tuple[str, ...] = ()
    """The frozen weights that the checkpoint was saved without, and that the output lacks too."""

    def to_json(self) -> dict[str, object]:
        lists = {"files": list(self.files), "lost": list(self.lost), "omitted": list(self.omitted)}
        return vars(self) | lists | {"findings": [finding.to_json() for finding in self.findings]}


def public_name(path: str, *, is_file: bool = False) -> str:
    """Return what may be published of a path: the usual names of a checkpoint's folders, and a file's own name.

    The other parts may name a person, a client or a bucket.
    """
    *folders, name = path.split("/")
    parts = [folder for folder in folders[-2:] if _CHECKPOINT_NAME.fullmatch(folder)]
    if is_file or _CHECKPOINT_NAME.fullmatch(name):
        parts.append(name)
    return "/".join(parts)


def provenance(checkpoint: LoadedCheckpoint) -> dict[str, object]:
    """Return the manifest's account of the checkpoint that an output was made from."""
    return {
        "path": public_name(checkpoint.storage.resolve(checkpoint.paths.path)),
        "layout": checkpoint.metadata.layout.label,
        "step": checkpoint.metadata.step,
        "world_size": checkpoint.metadata.world_size,
        "written_by": checkpoint.metadata.written_by,
    }


def borrowing(metadata: CheckpointMetadata, read_plans: dict[str, ReadPlan]) -> Iterator[Finding]:
    """How much came from where."""
    stored = metadata.stored_weights()
    elements: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for name in stored:
        for copy, (region, array) in read_plans[name].borrowed if read_plans[name].label != "lost" else ():
            file = array.file
            kind: str = copy.origin if copy.origin != "own" or read_plans[name].label != "reduced" else "reduced"
            elements[kind, metadata.files.fallbacks.get(file, file)][name] += region.numel
    total = sum(tensor.numel for tensor in stored.values())
    remarks = {
        "own": "which holds the same values",
        "reduced": "which holds them at lower precision",
        "other rank": "another rank's. Buffers may differ between ranks",
        "fallback": "which is another checkpoint or the base model",
    }
    for (kind, path), counts in elements.items():
        amount = f"{format_count(counts.total(), 'value')} ({100 * counts.total() / total:.3g}% of the model)"
        message = f"{amount} in {format_names(counts, 2)} came from here, {remarks[kind]}."
        yield catalogue.BORROWED(message, path, tensors=counts, severity="note" if kind == "own" else "warning")
