"""`merge`: a checkpoint of any layout as one model."""

import re
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Literal

from shardmend.checkpoints.assemble import Assembled, assemble
from shardmend.checkpoints.base_model import find_base
from shardmend.checkpoints.destination import refuse_overlap
from shardmend.checkpoints.export import as_state_dict, as_transformers
from shardmend.checkpoints.locate import PathLike, storage_for
from shardmend.checkpoints.write import WeightWriter, are_equal
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, errors_in, worst_first
from shardmend.formats import manifest
from shardmend.recovery.audit import audit
from shardmend.recovery.damage import Damage, best_cover
from shardmend.recovery.verdict import DamagedCheckpointError, verdict
from shardmend.recovery.witnesses import compare_copies
from shardmend.tensors import dtypes
from shardmend.transfer.executor import Progress

_SIZE = re.compile(r"(?i)\s*(\d{1,18}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?\s*")


@dataclass(frozen=True)
class Merged:
    """What was written, and from what."""

    path: str
    source: str
    layout: str
    step: int | None
    world_size: int | None
    model_class: str | None
    """The Transformers class that the config names, if it names one of Transformers' own."""
    files: tuple[str, ...]
    size_bytes: int
    """Of the weight files."""
    dtypes: dict[str, int]
    """How many tensors have each type."""
    labels: dict[str, int]
    """How many tensors have each label. shardmend.json has each tensor's."""
    findings: tuple[Finding, ...]

    def to_json(self) -> dict[str, object]:
        return {**vars(self), "files": list(self.files), "findings": [finding.to_json() for finding in self.findings]}


def size_in_bytes(size: int | str) -> int:
    """`5GB` is 5 * 10**9 and `5GiB` is 5 * 2**30, as in Transformers."""
    match = _SIZE.fullmatch(str(size))
    power = " kmgt".index((match[2] or " ").lower()) if match else 0
    size_bytes = int(float(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
    if size_bytes < 1:
        raise ShardmendError(f"{size!r} is not a shard size.", "Give a size such as 5GB or 500MiB.")
    return size_bytes


def merge(
    src: PathLike,
    dst: PathLike,
    *,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    as_: Literal["auto", "state-dict"] = "auto",
    base: PathLike | None = None,
    key: str | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> Merged:
    """Write the checkpoint at `src` as one model in the new folder `dst`, whole or not at all.

    The arguments are the options of `shardmend merge`. `progress` is called with the bytes done and the bytes
    in all. Raises `DamagedCheckpointError` if the weights fail a test, and `ShardmendError` for any other refusal.
    """
    if dtype is not None and dtype not in dtypes.BY_OPTION:
        raise ShardmendError(f"{dtype!r} is not a type to merge to.", "Choose fp32, bf16 or fp16.")
    if as_ not in ("auto", "state-dict"):
        raise ShardmendError(f"{as_!r} is not a form to merge to.", "Choose auto or state-dict.")
    target, max_shard_bytes = dtypes.BY_OPTION.get(dtype or ""), size_in_bytes(max_shard_size)
    (storage, path), (output_storage, destination) = storage_for(src), storage_for(dst)
    base_model = None if base is None else find_base(base)
    with closing(storage), closing(base_model.folder.storage if base_model else storage):
        source = assemble(
            storage, path, optimizer=False, key=key, base_shapes=base_model.shapes if base_model else None
        )
        description, damage = source.description, Damage()
        refuse_overlap(source, path, destination, [base_model.folder.path] if base_model else [])
        with closing(output_storage.create_output(destination, overwrite=overwrite, sync=sync)) as output:
            if errors_in(description.findings):
                raise _refusal(source, progress)
            weights = description.weights
            covers = {name: best_cover(tensor, damage) for name, tensor in weights.items()}
            export = as_state_dict(weights)
            if as_ == "auto":
                export = as_transformers(source, target, base_model, partial(are_equal, storage, weights, covers))
            writer = WeightWriter(export, weights, covers, target, max_shard_bytes)
            for name, data in export.files.items():
                output.put(name, data)
            writer.stream(storage, output, damage, progress)
            compare_copies(storage, description, damage)
            storage.assert_unchanged()
            if errors_in(damage.findings):
                output.close()
                raise _refusal(source, progress)
            writer.refuse_overflow(target)
            header_crcs, entries = writer.finish(output)
            last = {manifest.NAME: manifest.render(_provenance(source), header_crcs, entries), **writer.indexes}
            for name, data in last.items():
                output.put(name, data)
            output.commit()
    return Merged(
        destination,
        source.located.path,
        description.layout,
        description.step,
        description.world_size,
        export.model_class,
        (*header_crcs, *export.files, *last),
        sum(file.size_bytes for file in writer.files),
        dict(Counter(entry.dtype.name for entry in entries.values())),
        dict(Counter(entry.label for entry in entries.values())),
        worst_first([*description.findings, *damage.findings, *export.findings]),
    )


def _refusal(source: Assembled, progress: Progress | None) -> ShardmendError:
    """Whether the weights survive depends on their other copies, so those are read too, unless it is too late."""
    report = verdict(source.located.path, source.description, None)
    if report.status != "lost":
        report = verdict(source.located.path, source.description, audit(source.storage, source.description, progress))
    if report.status == "healthy":
        return ShardmendError(
            f"{source.located.path} gave different bytes on two reads.",
            "Wait until the job has finished saving. If it has, suspect this machine's memory or the file system.",
        )
    return DamagedCheckpointError(report)


def _provenance(source: Assembled) -> dict[str, object]:
    description = source.description
    return {
        "path": source.storage.resolve(source.located.path),
        "layout": description.layout,
        "step": description.step,
        "world_size": description.world_size,
        "written_by": description.written_by,
    }
