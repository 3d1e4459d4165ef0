"""torch.distributed.checkpoint: `.metadata` places chunks, each a small torch.save zip, in `.distcp` files."""

import re
from collections.abc import Iterator
from functools import partial

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.formats import state_tree
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.dcp.data_files import DATA_FILE, DataFiles
from shardmend.checkpoints.formats.dcp.metadata_file import DcpIndex, read_dcp_metadata
from shardmend.checkpoints.formats.part import Folder, Kind, Part, ReadOptions
from shardmend.checkpoints.formats.state_extraction import nested, take_apart
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.formatting import format_names, shorten
from shardmend.models.names import is_parameter_name
from shardmend.tensors.geometry import cover_regions, full_region, place_chunk
from shardmend.tensors.tensor import Copy, Role, Tensor

_LAYOUT = Layout("DCP")
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_SUBFOLDERS: dict[str, Kind] = {r"pytorch_model_fsdp(_0)?|model": "training", r"optim(izer)?(_\d+)?": "support"}


def _own_names(folder: Folder) -> frozenset[str]:
    return frozenset(
        name
        for name in folder.files()
        if name == ".metadata" or DATA_FILE.fullmatch(name) or _RANK_METADATA.fullmatch(name)
    )


def find(folder: Folder) -> Iterator[Part]:
    names = _own_names(folder)
    # Some writers of safetensors pieces leave a `.metadata` beside them.
    if names - {".metadata"} or (names and not any(name.endswith(".safetensors") for name in folder.entries)):
        yield Part("training", folder.path, names, partial(_read, folder, "training"))
    for name in folder.folders():
        for pattern, kind in _SUBFOLDERS.items():
            if re.fullmatch(pattern, name):
                child = folder.child(name)
                if _own_names(child) or (name.endswith("_0") and not child.entries):
                    yield Part(kind, child.path, frozenset([name]), partial(_read, child, kind))


def _read(folder: Folder, kind: Kind, request: ReadOptions) -> MetadataBuilder:
    metadata = MetadataBuilder(_LAYOUT)
    if kind == "support" and not request.optimizer:
        return metadata
    index = _read_all_metadata(folder, metadata)
    if not metadata.names_complete and (borrowed := _by_neighbour(folder, kind, request)):
        borrowed.findings += metadata.findings
        return borrowed
    _describe(folder, kind, request, index, metadata)
    return metadata


def _by_neighbour(folder: Folder, kind: Kind, request: ReadOptions) -> MetadataBuilder | None:
    """Another step's `.metadata` serves if every file has its size, and every chunk its place, shape and type."""
    for neighbour in request.neighbours():
        path = neighbour.path_of(".metadata")
        if ".metadata" not in neighbour.entries or any(map(_RANK_METADATA.fullmatch, folder.entries)):
            continue
        try:
            index = read_dcp_metadata(folder.storage, path)
        except DamagedFileError:
            continue
        proof, metadata = (
            MetadataBuilder(_LAYOUT),
            MetadataBuilder(_LAYOUT, files=[folder.path_of(".metadata"), path]),
        )
        _describe(folder, kind, request._replace(optimizer=True), index, proof)
        if not any(finding.severity == "error" or finding.id == catalogue.LEFTOVERS.id for finding in proof.findings):
            _describe(folder, kind, request, index, metadata)
            message = "This file of another step stands in for the lost one: every file and chunk is as it describes."
            metadata.findings.append(catalogue.BORROWED(message, path, severity="note"))
            metadata.corrections[folder.path_of(".metadata")] = path
            return metadata
    return None


def _describe(folder: Folder, kind: Kind, request: ReadOptions, index: DcpIndex, metadata: MetadataBuilder) -> None:
    with checked.parsing(folder.path_of(".metadata")):
        if kind == "support":
            found = state_tree.Split({}, {".".join(path): path for path in index.tensors}, True, [])
        else:
            matrices = {path: t.dtype.castable and len(t.shape) > 1 for path, t in index.tensors.items()}
            found = state_tree.split(folder.path, matrices, index.blobs, every_key=request.every_key)
    metadata.findings += found.findings
    metadata.has_optimizer, metadata.undated = found.has_optimizer, True

    data = DataFiles(folder, index, metadata, include_optimizer_state=request.include_optimizer_state)
    wanted = index.tensors if request.optimizer else {path: index.tensors[path] for path in found.weights.values()}
    arrays = {
        path: [data.arrays_of(".".join(path), tensor.dtype, chunks) for chunks in (tensor.chunks, tensor.replicas)]
        for path, tensor in wanted.items()
    }
    blobs = {path: data.open_blob(".".join(path), at) for path, at in index.blobs.items() if request.optimizer}
    counters = {name: index.tensors[path] for name, path in found.optimizer.items() if name.endswith(".step")}
    data.date((name, stretch) for name, tensor in counters.items() for stretch in tensor.chunks.values())
    data.finish()
    uncovered: list[str] = []

    def tensor_at(path: state_tree.Path, role: Role) -> Tensor:
        dtype, shape, chunks, replicas = index.tensors[path]
        own, spare = (
            [place_chunk(shape, box.offsets, a) for box, a in held if data.trusts(a.checksum_range)]
            for held in arrays[path]
        )
        disjoint, gaps = cover_regions(shape, full_region(shape), own)
        if gaps and len(own) == len(chunks):
            uncovered.append(".".join(path))
        copies = [Copy(dtype, disjoint)]
        if replicas:
            alike = role == "moment" or is_parameter_name(path[-1], len(shape))
            copies.append(
                Copy(dtype, cover_regions(shape, full_region(shape), spare)[0], "own" if alike else "other rank")
            )
        return Tensor(shape, tuple(copies), role)

    metadata.weights = {name: tensor_at(path, "unknown") for name, path in found.weights.items()}
    if request.optimizer:
        metadata.optimizer_tensors = {name: tensor_at(path, "moment") for name, path in found.optimizer.items()}
    if request.include_optimizer_state:
        known = {path: metadata.optimizer_tensors[name] for name, path in found.optimizer.items()}
        weights = set(found.weights.values())
        tensors = {path: known.get(path) or tensor_at(path, "moment") for path in index.tensors if path not in weights}
        with checked.parsing(folder.path_of(".metadata")):
            metadata.optimizers, metadata.extras = take_apart(folder.path, nested(tensors | blobs), weights)
    if uncovered:
        message = f"No chunk holds part of {format_names(uncovered)}: the files of some rank are missing."
        metadata.findings.append(catalogue.MISSING(message, folder.path, tensors=uncovered))


def _read_all_metadata(folder: Folder, metadata: MetadataBuilder) -> DcpIndex:
    """`.metadata` or, from a save without collectives, the union of each rank's own."""
    ranks = {int(match[1]): match[0] for match in map(_RANK_METADATA.fullmatch, folder.entries) if match}
    names = [".metadata"]
    if ranks and ".metadata" not in folder.entries:
        ranks = {int(m[1]): f"__{m[1]}.metadata" for m in map(DATA_FILE.fullmatch, folder.entries) if m} | ranks
        names = [ranks[rank] for rank in sorted(ranks)]
    union = DcpIndex({}, {}, [], [])
    for path in map(folder.path_of, names):
        metadata.files.append(path)
        try:
            _add_to(union, read_dcp_metadata(folder.storage, path), path)
        except DamagedFileError as fault:
            missing = fault.finding.id == catalogue.MISSING.id
            message = "The file is missing, and the .distcp files do not name their tensors."
            metadata.findings.append(catalogue.NO_INDEX(message, path) if missing else fault.finding)
            metadata.names_complete = False
    metadata.findings += union.findings
    return union


def _add_to(union: DcpIndex, index: DcpIndex, path: str) -> None:
    for key, tensor in index.tensors.items():
        if union.tensors.get(key, tensor)[:2] != tensor[:2]:
            message = f"It gives {shorten('.'.join(key))} another shape or type than the other ranks do."
            raise DamagedFileError(catalogue.MIXED_STEPS(message, path))
    for key, tensor in index.tensors.items():
        first = union.tensors.setdefault(key, tensor)
        # Every rank stores a replicated value. The lowest rank's is the authority, and the next one's a spare.
        for box, stretch in tensor.chunks.items() if first is not tensor else ():
            (first.replicas if box in first.chunks else first.chunks).setdefault(box, stretch)
    union.blobs.update(index.blobs)
    union.stretches.extend(index.stretches)
    union.findings.extend(index.findings)
