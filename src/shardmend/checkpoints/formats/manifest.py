"""`shardmend.json`: where an output came from, and how far each of its tensors can be trusted."""

import contextlib
import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardmend._version import __version__
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.findings import catalogue
from shardmend.findings.acceptance import apply_accepted
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Storage, join
from shardmend.storage.text import read_json
from shardmend.tensors.chunks import Shape
from shardmend.tensors.dtypes import DType
from shardmend.tensors.tensor import Label

NAME = "shardmend.json"
SCHEMA = 1

_REPAIRS: dict[Label, str] = {
    "filled": "came partly or wholly from another checkpoint or the base model",
    "reduced": "came partly or wholly from a copy of lower precision",
}
_NOT_A_MANIFEST = (DamagedFileError, KeyError, TypeError, ValueError, AttributeError)


class Entry(NamedTuple):
    label: Label
    file: str
    dtype: DType
    shape: Shape
    crc: int
    borrowed: dict[str, int]
    """For a repaired tensor: how many elements came from each file other than the usual ones."""


def _hex(crc: int) -> str:
    return f"{crc:08x}"


def _recorded_findings(findings: Iterable[Finding]) -> dict[str, object]:
    """Return the entry for the findings that stay true of an output. Messages are left out, as they hold paths."""
    tensors: dict[tuple[str, bool], dict[str, None]] = {}
    for finding in findings:
        if finding.heuristic and finding.severity == "warning":
            tensors.setdefault((finding.id, finding.accepted), {}).update(dict.fromkeys(finding.tensors))
    entries = [{"id": key[0], "accepted": key[1], "tensors": list(names)} for key, names in tensors.items()]
    return {"findings": entries} if entries else {}


def render(
    source: dict[str, object],
    header_crcs: dict[str, int],
    entries: dict[str, Entry],
    lost: Iterable[str],
    lost_complete: bool,
    findings: Iterable[Finding],
    sizes: dict[str, int],
) -> bytes:
    """Return the manifest of a model.

    It holds no time, host or path: it is uploaded with the model, and the same input should give the same bytes.
    `sizes` has every other file of the output, which tells `--overwrite` what it may delete.
    """
    document = {
        "schema": SCHEMA,
        "shardmend": __version__,
        "source": source,
        "files": {name: {"header_crc32": _hex(crc)} for name, crc in header_crcs.items()},
        "tensors": {
            name: {"label": label, "file": file, "dtype": dtype.name, "shape": shape, "crc32": _hex(crc)}
            | ({"borrowed": borrowed} if borrowed else {})
            for name, (label, file, dtype, shape, crc, borrowed) in entries.items()
        }
        | {name: {"label": "lost"} for name in lost},
        "lost_complete": lost_complete,
        "sizes": sizes,
    }
    return json.dumps(document | _recorded_findings(findings), indent=1).encode() + b"\n"


def render_resumable(
    source: dict[str, object],
    labels: dict[str, Label],
    resume: dict[str, object],
    findings: Iterable[Finding],
    sizes: dict[str, int],
) -> bytes:
    """Return the manifest of a checkpoint in a framework's own layout, whose files have their own checksums."""
    document = {
        "schema": SCHEMA,
        "shardmend": __version__,
        "source": source,
        "resume": resume,
        "files": {},
        "tensors": {name: {"label": label} for name, label in labels.items()},
        "lost_complete": True,
        "sizes": sizes,
    }
    return json.dumps(document | _recorded_findings(findings), indent=1).encode() + b"\n"


def with_findings(storage: Storage, folder: str, findings: Iterable[Finding]) -> bytes | None:
    """Return a folder's manifest with this list of findings, or None if it has that list or cannot be read."""
    try:
        document = read_json(storage, join(folder, NAME))
    except DamagedFileError:
        return None
    updated = document | _recorded_findings(findings)
    return None if updated == document else json.dumps(updated, indent=1).encode() + b"\n"


def recall_model(storage: Storage, path: str, header_crc: int, metadata: MetadataBuilder) -> dict[str, int]:
    """Add to `description` what the manifest says of a safetensors file, and return its tensors' checksums.

    The manifest is ignored if anything else has written the file since.
    """
    folder, name = os.path.split(path)
    manifest_path = os.path.join(folder, NAME)
    with contextlib.suppress(*_NOT_A_MANIFEST):
        document: dict[str, Any] = read_json(storage, manifest_path)
        if document["schema"] == SCHEMA and document["files"][name]["header_crc32"] == _hex(header_crc):
            _recall(document, manifest_path, metadata)
            tensors = document["tensors"].items()
            return {key: int(entry["crc32"], 16) for key, entry in tensors if entry.get("file") == name}
    return {}


def recall_resumable(storage: Storage, folder: str, metadata: MetadataBuilder, trainer_step: int | None) -> None:
    """Add to `description` what the manifest of a resharded or restored checkpoint says.

    The manifest is ignored if a job has since saved another step into the folder.
    """
    path = join(folder, NAME)
    with contextlib.suppress(*_NOT_A_MANIFEST):
        document: dict[str, Any] = read_json(storage, path)
        step = trainer_step if metadata.step is None else metadata.step
        steps = {document["source"]["step"], step} - {None}
        if document["schema"] == SCHEMA and "resume" in document and len(steps) < 2:
            _recall(document, path, metadata)
            if reset := [str(name) for name in document["resume"].get("reset", ())]:
                message = f"An earlier repair reset the optimizer's moments of {format_names(reset, 2)}."
                metadata.findings.append(catalogue.MOMENTS_RESET(message, path, tensors=reset))


def _recall(document: dict[str, Any], path: str, metadata: MetadataBuilder) -> None:
    """Carry over labels and findings: a repaired model stays what it was, however well its bytes keep."""
    labels = {name: entry["label"] for name, entry in document["tensors"].items()}
    lost = [name for name, label in labels.items() if label == "lost"]
    if lost or not document["lost_complete"]:
        metadata.absent = lost
        metadata.names_complete &= bool(document["lost_complete"])
        message = f"This is a partial repair, without {format_names(lost) or 'some of its weights'}."
        metadata.findings.append(catalogue.MISSING_TENSORS(message, path, tensors=lost))
    for label, meaning in _REPAIRS.items():
        if names := [name for name in labels if labels[name] == label]:
            metadata.recorded_labels |= dict.fromkeys(names, label)
            message = f"This model was repaired: {format_names(names, 2)} {meaning}."
            metadata.findings.append(catalogue.BORROWED(message, path, tensors=names))
    for entry in document.get("findings", ()):
        rule = catalogue.RULES.get(entry["id"])
        if rule is None:  # from a later release
            continue
        names = [str(name) for name in entry["tensors"]]
        subject = f" ({format_names(names, 2)})" if names else ""
        if entry["accepted"]:
            message = f"This was written from a checkpoint that had this finding{subject}."
        else:
            message = f"This was written from a checkpoint that may lack weights{subject}."
        fix = None if rule is catalogue.MISSING_TENSORS else "Merge that checkpoint itself, to see what it needs."
        finding = rule(message, path, fix=fix, tensors=names, severity="warning", heuristic=True)
        metadata.findings.append(apply_accepted(finding, [rule.id] if entry["accepted"] else []))
        metadata.omits_frozen |= rule is catalogue.MISSING_TENSORS
