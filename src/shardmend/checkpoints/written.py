"""The account of an output: what was written, and from what."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from shardmend.checkpoints.assemble import Assembled
from shardmend.findings import catalogue
from shardmend.findings.finding import Finding
from shardmend.findings.words import counted, some
from shardmend.recovery.damage import Cover
from shardmend.tensors.description import Description

_CHECKPOINT_NAME = re.compile(r"((checkpoint|ckpt|global_step|step|epoch|iter)[-_=]?\d+[-_]?)+(\.\w+)?")


@dataclass(frozen=True)
class Written:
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


def provenance(source: Assembled) -> dict[str, object]:
    """Return the manifest's account of the checkpoint that an output was made from."""
    facts = {name: getattr(source.description, name) for name in ("layout", "step", "world_size", "written_by")}
    return {"path": public_name(source.storage.resolve(source.located.path)), **facts}


def borrowing(description: Description, covers: dict[str, Cover]) -> Iterator[Finding]:
    """How much came from where."""
    stored = description.stored_weights()
    elements: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for name in stored:
        for copy, (region, array) in covers[name].borrowed if covers[name].label != "lost" else ():
            file = array.record.file
            kind: str = copy.origin if copy.origin != "own" or covers[name].label != "reduced" else "reduced"
            elements[kind, description.fillers.get(file, file)][name] += region.numel
    total = sum(tensor.numel for tensor in stored.values())
    remarks = {
        "own": "which holds the same values",
        "reduced": "which holds them at lower precision",
        "other rank": "another rank's. Buffers may differ between ranks",
        "filler": "which is another checkpoint or the base model",
    }
    for (kind, path), counts in elements.items():
        amount = f"{counted(counts.total(), 'value')} ({100 * counts.total() / total:.3g}% of the model)"
        message = f"{amount} in {some(counts, 2)} came from here, {remarks[kind]}."
        yield catalogue.BORROWED(message, path, tensors=counts, severity="note" if kind == "own" else "warning")
