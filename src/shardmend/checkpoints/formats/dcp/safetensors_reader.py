"""DCP's `HuggingFaceStorageWriter` before consolidation: each rank's pieces, with their offsets in the header."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice, product

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.safetensors import read_safetensors
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder, Part, ReadOptions
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.formatting import format_names, shorten
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.tensors.chunks import Shape, StoredArray
from shardmend.tensors.geometry import cover_regions, full_region, place_chunk
from shardmend.tensors.tensor import Copy, Tensor

_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_MOST_LISTED = 1000

_Pieces = dict[str, list[tuple[Shape, StoredArray]]]
"""For each name: each piece's offsets and its array."""


def find(folder: Folder) -> Iterator[Part]:
    if names := [name for name in folder.files() if _FILE.fullmatch(name)]:
        yield Part("training", folder.path, frozenset(names), partial(_read, folder, names))


def _read(folder: Folder, names: list[str], _: ReadOptions) -> MetadataBuilder:
    metadata = MetadataBuilder(Layout("DCP, safetensors pieces"), shapes_inferred=True, undated=True)
    numbers = [tuple(map(int, match.groups())) for match in map(_FILE.fullmatch, names) if match]
    metadata.world_size = max(rank for rank, _, _ in numbers)
    total = max(total for _, _, total in numbers)
    # A rank saves its piece of every sharded tensor, even an empty one, so each rank has a file for each group.
    grid = product(range(1, metadata.world_size + 1), range(1, total + 1))
    expected = (f"shard-{rank:05}-model-{group:05}-of-{total:05}.safetensors" for rank, group in grid)
    names = sorted({*names, *islice(expected, len(names) + _MOST_LISTED)})

    chunks: _Pieces = defaultdict(list)
    for path in map(folder.path_of, names):
        metadata.files.append(path)
        try:
            _add_file(folder, path, chunks, metadata)
        except DamagedFileError as fault:
            metadata.findings.append(fault.finding)
            metadata.names_complete = False

    uncovered = []
    for name, bare in strip_wrapper_prefixes(chunks).items():
        extents = [tuple(map(sum, zip(offsets, array.shape, strict=True))) for offsets, array in chunks[name]]
        shape = tuple(map(max, zip(*extents, strict=True)))
        held = [place_chunk(shape, offsets, array) for offsets, array in chunks[name] if array.numel]
        disjoint, gaps = cover_regions(shape, full_region(shape), held)
        uncovered += [bare] * bool(gaps)
        metadata.weights[bare] = Tensor(shape, (Copy(chunks[name][0][1].dtype, disjoint),))
    if not metadata.findings and any(_ends_at_last_rank(held, metadata.world_size) for held in chunks.values()):
        metadata.shapes_inferred = False
    if uncovered and not metadata.findings:
        message = f"No file holds part of {format_names(uncovered)}: a file of some rank is missing."
        metadata.findings.append(catalogue.MISSING(message, folder.path, tensors=uncovered))
    return metadata


def _ends_at_last_rank(chunks: list[tuple[Shape, StoredArray]], world_size: int) -> bool:
    """Return whether a tensor's last piece is a remainder that no larger number of ranks would have left."""
    if len(chunks) != world_size or world_size < 2 or not chunks[0][1].shape:
        return False
    if any(any(offsets[1:]) for offsets, _ in chunks) or len({offsets for offsets, _ in chunks}) < world_size:
        return False
    rows = [array.shape[0] for _, array in sorted(chunks, key=lambda chunk: chunk[0])]
    # Under two-dimensional sharding, a piece that is one row short may also lie in the middle.
    is_remainder = len(set(rows[:-1])) == 1 and 0 < rows[-1] < rows[0] - 1
    return is_remainder and -(-sum(rows) // (world_size + 1)) < rows[0]


def _add_file(folder: Folder, path: str, chunks: _Pieces, metadata: MetadataBuilder) -> None:
    file = read_safetensors(folder.storage, path)
    with checked.parsing(path):
        try:
            placed = json.loads(file.metadata["DCP_SHARDING_INFO"])
        except RecursionError:
            raise ValueError("its DCP_SHARDING_INFO nests too deeply") from None
        offsets = {name: checked.shape(placed[name]["saved_offsets"], "a piece's offsets") for name in file.arrays}
        for name, array in file.arrays.items():
            first = chunks[name][0][1] if name in chunks else array
            if not len(offsets[name]) == len(array.shape) == len(first.shape) or array.dtype != first.dtype:
                raise ValueError(f"its piece of {shorten(name)} does not fit those of the other ranks")
    metadata.findings += file.findings
    for name, array in file.arrays.items():
        chunks[name].append((offsets[name], array))
