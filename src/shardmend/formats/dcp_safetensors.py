"""DCP's `HuggingFaceStorageWriter` before consolidation: each rank's pieces, with their offsets in the header."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice, product

from shardmend.containers import checked
from shardmend.containers.safetensors import read_safetensors
from shardmend.findings import catalogue
from shardmend.findings.errors import FileFault
from shardmend.findings.words import clipped, some
from shardmend.formats.part import Folder, Part, Request
from shardmend.tensors.description import Copy, Description, Tensor
from shardmend.tensors.geometry import carve, everything, place
from shardmend.tensors.names import without_wrappers
from shardmend.tensors.pieces import Array, Shape

_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_MOST_LISTED = 1000

_Pieces = dict[str, list[tuple[Shape, Array]]]
"""For each name: each piece's offsets and its array."""


def find(folder: Folder) -> Iterator[Part]:
    if names := [name for name in folder.files() if _FILE.fullmatch(name)]:
        yield Part("training", folder.path, frozenset(names), partial(_read, folder, names))


def _read(folder: Folder, names: list[str], _: Request) -> Description:
    description = Description("DCP, safetensors pieces", shapes_inferred=True, undated=True)
    numbers = [tuple(map(int, match.groups())) for match in map(_FILE.fullmatch, names) if match]
    description.world_size = max(rank for rank, _, _ in numbers)
    total = max(total for _, _, total in numbers)
    # A rank saves its piece of every sharded tensor, even an empty one, so each rank has a file for each group.
    grid = product(range(1, description.world_size + 1), range(1, total + 1))
    expected = (f"shard-{rank:05}-model-{group:05}-of-{total:05}.safetensors" for rank, group in grid)
    names = sorted({*names, *islice(expected, len(names) + _MOST_LISTED)})

    pieces: _Pieces = defaultdict(list)
    for path in map(folder.path_of, names):
        description.files.append(path)
        try:
            _add_file(folder, path, pieces, description)
        except FileFault as fault:
            description.findings.append(fault.finding)
            description.names_complete = False

    uncovered = []
    for name, bare in without_wrappers(pieces).items():
        extents = [tuple(map(sum, zip(offsets, array.shape, strict=True))) for offsets, array in pieces[name]]
        shape = tuple(map(max, zip(*extents, strict=True)))
        held = [place(shape, offsets, array) for offsets, array in pieces[name] if array.numel]
        disjoint, gaps = carve(shape, everything(shape), held)
        uncovered += [bare] * bool(gaps)
        description.weights[bare] = Tensor(shape, (Copy(pieces[name][0][1].dtype, disjoint),))
    if not description.findings and any(_ends_at_last_rank(held, description.world_size) for held in pieces.values()):
        description.shapes_inferred = False
    if uncovered and not description.findings:
        message = f"No file holds part of {some(uncovered)}: a file of some rank is missing."
        description.findings.append(catalogue.MISSING(message, folder.path, tensors=uncovered))
    return description


def _ends_at_last_rank(pieces: list[tuple[Shape, Array]], world_size: int) -> bool:
    """Return whether a tensor's last piece is a remainder that no larger number of ranks would have left."""
    if len(pieces) != world_size or world_size < 2 or not pieces[0][1].shape:
        return False
    if any(any(offsets[1:]) for offsets, _ in pieces) or len({offsets for offsets, _ in pieces}) < world_size:
        return False
    rows = [array.shape[0] for _, array in sorted(pieces, key=lambda piece: piece[0])]
    # Under two-dimensional sharding, a piece that is one row short may also lie in the middle.
    is_remainder = len(set(rows[:-1])) == 1 and 0 < rows[-1] < rows[0] - 1
    return is_remainder and -(-sum(rows) // (world_size + 1)) < rows[0]


def _add_file(folder: Folder, path: str, pieces: _Pieces, description: Description) -> None:
    file = read_safetensors(folder.storage, path)
    with checked.parsing(path):
        try:
            placed = json.loads(file.metadata["DCP_SHARDING_INFO"])
        except RecursionError:
            raise ValueError("its DCP_SHARDING_INFO nests too deeply") from None
        offsets = {name: checked.shape(placed[name]["saved_offsets"], "a piece's offsets") for name in file.arrays}
        for name, array in file.arrays.items():
            first = pieces[name][0][1] if name in pieces else array
            if not len(offsets[name]) == len(array.shape) == len(first.shape) or array.dtype != first.dtype:
                raise ValueError(f"its piece of {clipped(name)} does not fit those of the other ranks")
    description.findings += file.findings
    for name, array in file.arrays.items():
        pieces[name].append((offsets[name], array))
