"""The report of an output: what was written, and where its values came from."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.metadata import CheckpointMetadata
from shardmend.checkpoints.recovery.damage import ReadPlan
from shardmend.findings import catalogue
from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.findings.formatting import format_count, format_names

_CHECKPOINT_NAME = re.compile(r"((checkpoint|ckpt|global_step|step|epoch|iter)[-_=]?\d+[-_]?)+(\.\w+)?")
_ORIGIN_DESCRIPTIONS = {
    "own": "which holds the same values",
    "reduced": "which holds them at lower precision",
    "other rank": "which another rank saved. Buffers may differ between ranks",
    "fallback": "which is another checkpoint or the base model",
}


@dataclass(frozen=True)
class OutputResult:
    """What a command wrote. `layout`, `step` and `world_size` are those of the source."""

    path: str
    source: str
    layout: str
    step: int | None
    world_size: int | None
    files: tuple[str, ...]
    size_bytes: int
    findings: tuple[Finding, ...]
    labels: dict[str, int]
    """How many tensors have each label. shardmend.json gives the label of each tensor."""

    def to_json(self) -> dict[str, object]:
        """Return the object that `--json` prints."""
        fields = {key: list(value) if isinstance(value, tuple) else value for key, value in vars(self).items()}
        return fields | {"findings": [finding.to_json() for finding in self.findings]}


@dataclass(frozen=True)
class ExportResult(OutputResult):
    """What `merge` or `repair` wrote."""

    dtypes: dict[str, int] = field(default_factory=dict)
    """How many tensors have each dtype. Empty for a checkpoint in its original format."""
    model_class: str | None = None
    """The class that loads the output, if that is known."""
    lost: tuple[str, ...] = ()
    lost_complete: bool = True
    """False if more weights may be lost than `lost` names."""
    optimizer_tensors: int = 0
    omitted: tuple[str, ...] = ()
    """The frozen weights that the checkpoint was saved without, and that the output lacks too."""
    library: str = "transformers"
    """The package that has `model_class`: transformers, diffusers or sentence_transformers."""


def describe_output(
    path: str,
    source: LoadedCheckpoint,
    sizes: Mapping[str, int],
    findings: Iterable[Finding],
    labels: Mapping[str, int],
) -> OutputResult:
    """Return the result for the output at `path`, which holds files of these sizes."""
    return OutputResult(
        path=path,
        source=source.paths.path,
        layout=source.metadata.layout.label,
        step=source.metadata.step,
        world_size=source.metadata.world_size,
        files=tuple(sizes),
        size_bytes=sum(sizes.values()),
        findings=sort_by_severity(findings),
        labels=dict(labels),
    )


def publishable_path(path: str, *, is_file: bool = False) -> str:
    """Return the parts of a path that may be published: the usual names of a checkpoint's folders, and a file's name.

    The other parts may name a person, a client or a bucket.
    """
    *folders, name = path.split("/")
    parts = [folder for folder in folders[-2:] if _CHECKPOINT_NAME.fullmatch(folder)]
    if is_file or _CHECKPOINT_NAME.fullmatch(name):
        parts.append(name)
    return "/".join(parts)


def describe_source(checkpoint: LoadedCheckpoint) -> dict[str, object]:
    """Return the manifest's entry for the checkpoint that an output was made from."""
    return {
        "path": publishable_path(checkpoint.storage.resolve(checkpoint.paths.path)),
        "layout": checkpoint.metadata.layout.label,
        "step": checkpoint.metadata.step,
        "world_size": checkpoint.metadata.world_size,
        "written_by": checkpoint.metadata.written_by,
    }


def report_substitutions(metadata: CheckpointMetadata, read_plans: Mapping[str, ReadPlan]) -> Iterator[Finding]:
    """Yield a finding for each replica or fallback that supplied values in place of the primary copy."""
    weights = metadata.stored_weights()
    elements: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for name in weights:
        read_plan = read_plans[name]
        if read_plan.label == "lost":
            continue
        for copy, (region, array) in read_plan.borrowed:
            origin: str = "reduced" if copy.origin == "own" and read_plan.label == "reduced" else copy.origin
            elements[origin, metadata.files.fallbacks.get(array.file, array.file)][name] += region.numel
    total = sum(tensor.numel for tensor in weights.values())
    for (origin, path), numels in elements.items():
        amount = f"{format_count(numels.total(), 'value')} ({100 * numels.total() / total:.3g}% of the model)"
        message = f"{amount} in {format_names(numels, 2)} came from this source, {_ORIGIN_DESCRIPTIONS[origin]}."
        yield catalogue.BORROWED(message, path, tensors=numels, severity="note" if origin == "own" else "warning")
