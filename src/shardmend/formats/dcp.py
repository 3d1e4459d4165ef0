"""torch.distributed.checkpoint: `.metadata` places chunks, each a small torch.save zip, in `.distcp` files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shardmend.containers import checked
from shardmend.containers.torch_chunks import ChunkReader
from shardmend.findings import catalogue
from shardmend.findings.errors import FileFault
from shardmend.findings.finding import Finding
from shardmend.findings.words import clipped, some
from shardmend.formats import state_tree
from shardmend.formats.dcp_metadata import Metadata, StoredTensor, Stretch, read_metadata
from shardmend.formats.part import Folder, Kind, Part, Request
from shardmend.storage.text import size_of
from shardmend.tensors.description import Copy, Description, Role, Tensor
from shardmend.tensors.geometry import carve, everything, place
from shardmend.tensors.pieces import Array, Box, Record

_LAYOUT = "DCP"
_DATA = re.compile(r"__(\d+)_\d+\.distcp")
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_SUBFOLDERS: dict[str, Kind] = {r"pytorch_model_fsdp(_0)?|model": "training", r"optim(izer)?(_\d+)?": "support"}
_ZIP_END_BYTES = 22


def _own_names(folder: Folder) -> frozenset[str]:
    return frozenset(
        name
        for name in folder.files()
        if name == ".metadata" or _DATA.fullmatch(name) or _RANK_METADATA.fullmatch(name)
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


def _read(folder: Folder, kind: Kind, request: Request) -> Description:
    description = Description(_LAYOUT)
    if kind == "support" and not request.optimizer:
        return description
    metadata = _read_all_metadata(folder, description)
    with checked.parsing(folder.path_of(".metadata")):
        if kind == "support":
            found = state_tree.Split({}, {".".join(path): path for path in metadata.tensors}, True, [])
        else:
            matrices = {path: t.dtype.castable and len(t.shape) > 1 for path, t in metadata.tensors.items()}
            found = state_tree.split(folder.path, matrices, metadata.blobs, every_key=request.every_key)
    description.findings += found.findings
    description.has_optimizer = found.has_optimizer

    data = _DataFiles(folder, metadata, description)
    wanted = (
        metadata.tensors if request.optimizer else {path: metadata.tensors[path] for path in found.weights.values()}
    )
    arrays = {path: data.arrays_of(".".join(path), tensor) for path, tensor in wanted.items()}
    if request.optimizer:
        for path, stretch in metadata.blobs.items():
            data.open_blob(".".join(path), stretch)
    data.finish()

    def tensor_at(path: state_tree.Path, role: Role) -> Tensor:
        dtype, shape, _ = metadata.tensors[path]
        pieces = [place(shape, box.offsets, array) for box, array in arrays[path] if data.trusts(array.record)]
        disjoint, gaps = carve(shape, everything(shape), pieces)
        if gaps and len(pieces) == len(metadata.tensors[path].chunks):
            uncovered.append(".".join(path))
        return Tensor(shape, (Copy(dtype, disjoint),), role)

    uncovered: list[str] = []
    description.weights = {name: tensor_at(path, "unknown") for name, path in found.weights.items()}
    if request.optimizer:
        description.optimizer = {name: tensor_at(path, "moment") for name, path in found.optimizer.items()}
    if uncovered:
        message = f"No chunk holds part of {some(uncovered)}: the files of some rank are missing."
        description.findings.append(catalogue.MISSING(message, folder.path, tensors=uncovered))
    return description


def _read_all_metadata(folder: Folder, description: Description) -> Metadata:
    """`.metadata` or, from a save without collectives, the union of each rank's own."""
    ranks = {int(match[1]): match[0] for match in map(_RANK_METADATA.fullmatch, folder.entries) if match}
    names = [".metadata"]
    if ranks and ".metadata" not in folder.entries:
        ranks = {int(m[1]): f"__{m[1]}.metadata" for m in map(_DATA.fullmatch, folder.entries) if m} | ranks
        names = [ranks[rank] for rank in sorted(ranks)]
    union = Metadata({}, {}, [], [])
    for path in map(folder.path_of, names):
        description.files.append(path)
        try:
            _add_to(union, read_metadata(folder.storage, path), path)
        except FileFault as fault:
            missing = fault.finding.id == catalogue.MISSING.id
            message = "The file is missing, and the .distcp files do not name their tensors."
            description.findings.append(catalogue.NO_INDEX(message, path) if missing else fault.finding)
            description.names_complete = False
    description.findings += union.findings
    return union


def _add_to(union: Metadata, metadata: Metadata, path: str) -> None:
    for key, tensor in metadata.tensors.items():
        if union.tensors.get(key, tensor)[:2] != tensor[:2]:
            message = f"It gives {clipped('.'.join(key))} another shape or type than the other ranks do."
            raise FileFault(catalogue.MIXED_STEPS(message, path))
    for key, tensor in metadata.tensors.items():
        chunks = union.tensors.setdefault(key, tensor).chunks
        # Every rank stores a replicated value. Buffers may differ between ranks, and the lowest rank's is taken.
        chunks.update({box: stretch for box, stretch in tensor.chunks.items() if box not in chunks})
    union.blobs.update(metadata.blobs)
    union.stretches.extend(metadata.stretches)
    union.findings.extend(metadata.findings)


class _DataFiles:
    """Opens chunks, and judges each file as a whole.

    A chunk does not say which tensor it is part of. So once a file proves not to be the one that the metadata
    describes, none of its chunks is trusted, however well they fit.
    """

    def __init__(self, folder: Folder, metadata: Metadata, description: Description) -> None:
        self._folder, self._description = folder, description
        self._chunks = ChunkReader(folder.storage)
        self._expected: dict[str, int] = defaultdict(int)
        for file, offset_bytes, size_bytes in metadata.stretches:
            self._expected[file] = max(self._expected[file], offset_bytes + size_bytes)
        self._paths = {file: folder.path_of(file) for file in self._expected}
        self._faults: dict[str, Finding] = {}
        self._victims: dict[str, list[str]] = defaultdict(list)
        self._distrusted: set[str] = set()
        self._sizes = {file: self._usable_bytes(file) for file in self._expected}
        description.files += self._paths.values()
        ranks = [int(match[1]) for match in map(_DATA.fullmatch, self._expected) if match]
        description.world_size = max(ranks) + 1 if ranks else None
        # A rank with nothing to save writes an empty file, which no metadata lists.
        strays = [n for n in folder.files() if _DATA.fullmatch(n) and folder.entries[n].size_bytes]
        if (strays := [name for name in strays if name not in self._expected]) and description.names_complete:
            message = f"The metadata does not list {some(strays)}."
            description.findings.append(catalogue.LEFTOVERS(message, folder.path_of(strays[0])))

    def _usable_bytes(self, file: str) -> int:
        storage, path, expected = self._folder.storage, self._paths[file], self._expected[file]
        try:
            size_bytes = size_of(storage, path)
        except FileFault as fault:
            self._faults[file] = fault.finding
            return 0
        if size_bytes == expected:
            return size_bytes
        sizes = f"it has {size_bytes:,} bytes, and the metadata describes {expected:,}"
        if size_bytes > expected or storage.read(path, max(size_bytes - _ZIP_END_BYTES, 0), min(size_bytes, 4)) == (
            b"PK\x05\x06"
        ):
            self._distrust(file, catalogue.MIXED_STEPS(f"The file is another rank's or another save's: {sizes}.", path))
            return 0
        self._faults[file] = catalogue.TRUNCATED(f"The file is cut short: {sizes}.", path)
        return size_bytes

    def _distrust(self, file: str, finding: Finding) -> None:
        self._faults[file] = finding
        self._distrusted.add(self._paths[file])

    def trusts(self, record: Record) -> bool:
        return record.file not in self._distrusted

    def arrays_of(self, key: str, tensor: StoredTensor) -> list[tuple[Box, Array]]:
        arrays = []
        for box, stretch in tensor.chunks.items():
            if array := self._open(key, stretch, is_tensor=True):
                if array.shape == box.sizes and array.dtype == tensor.dtype:
                    arrays.append((box, array))
                    continue
                message = f"The file is another rank's or another save's: its chunk of {clipped(key)} does not fit."
                self._distrust(stretch.file, catalogue.MIXED_STEPS(message, array.record.file))
        return arrays

    def open_blob(self, key: str, stretch: Stretch) -> None:
        self._open(key, stretch, is_tensor=False)

    def _open(self, key: str, stretch: Stretch, *, is_tensor: bool) -> Array | None:
        file, offset_bytes, size_bytes = stretch
        path = self._paths[file]
        if offset_bytes + size_bytes <= self._sizes[file]:
            try:
                if is_tensor:
                    array = self._chunks.array(path, offset_bytes, size_bytes)
                    self._description.records.append(array.record)
                    return array
                blob = self._chunks.value(path, offset_bytes, size_bytes)
                with checked.parsing(path):
                    self._description.records += blob.records()
                self._description.findings += blob.findings()
                return None
            except FileFault:
                broken = catalogue.MALFORMED(f"The zip of {clipped(key)}, at byte {offset_bytes:,}, is broken.", path)
                if self._sizes[file] < self._expected[file]:
                    self._distrust(file, self._faults[file])
                self._faults.setdefault(file, broken)
        self._victims[file].append(key)
        return None

    def finish(self) -> None:
        for file, finding in self._faults.items():
            rank = int(match[1]) if (match := _DATA.fullmatch(file)) else None
            tensors = tuple(dict.fromkeys(self._victims[file]))
            self._description.findings.append(replace(finding, rank=rank, tensors=tensors))
