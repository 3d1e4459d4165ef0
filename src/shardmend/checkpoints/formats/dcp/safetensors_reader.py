"""Reading what DCP's `HuggingFaceStorageWriter` saves before consolidation: safetensors files of each rank's chunks.

A file's header has the offsets of its chunks, but no file has the shape of a whole tensor.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice, product

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.safetensors import read_safetensors
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import MAX_MISSING_FILES, Folder, Part, ReadOptions
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.formatting import format_names, shorten
from shardmend.models.names import strip_wrapper_prefixes
from shardmend.tensors.chunks import Shape, StoredArray
from shardmend.tensors.geometry import cover_regions, full_region, place_chunk
from shardmend.tensors.tensor import Copy, Tensor

_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")

_Chunks = list[tuple[Shape, StoredArray]]
"""The offsets and the array of each chunk of one tensor."""


def find(folder: Folder) -> Iterator[Part]:
    """Yield all the ranks' files as one part."""
    if matches := [match for match in map(_FILE.fullmatch, folder.files()) if match]:
        yield Part("training", folder.path, frozenset(match[0] for match in matches), partial(_read, folder, matches))


def _read(folder: Folder, on_disk: list[re.Match[str]], _: ReadOptions) -> MetadataBuilder:
    world_size = max(int(match[1]) for match in on_disk)
    files_per_rank = max(int(match[3]) for match in on_disk)
    metadata = MetadataBuilder(Layout("DCP, safetensors pieces"), world_size=world_size, lacks_steps=True)
    # A rank saves its chunk of every sharded tensor, even an empty one, so all ranks have the same number of files.
    numbers = product(range(1, world_size + 1), range(1, files_per_rank + 1))
    expected = (f"shard-{rank:05}-model-{number:05}-of-{files_per_rank:05}.safetensors" for rank, number in numbers)
    names = {match[0] for match in on_disk} | set(islice(expected, len(on_disk) + MAX_MISSING_FILES))

    chunks: dict[str, _Chunks] = defaultdict(list)
    for path in map(folder.path_of, sorted(names)):
        metadata.files.append(path)
        try:
            _add_file(folder, path, chunks, metadata)
        except DamagedFileError as error:
            metadata.findings.append(error.finding)
            metadata.all_names_known = False

    incomplete = []
    for name, unwrapped in strip_wrapper_prefixes(chunks).items():
        ends = [tuple(map(sum, zip(offsets, array.shape, strict=True))) for offsets, array in chunks[name]]
        shape = tuple(map(max, zip(*ends, strict=True)))
        placed = [place_chunk(shape, offsets, array) for offsets, array in chunks[name] if array.numel]
        disjoint, gaps = cover_regions(shape, full_region(shape), placed)
        if gaps:
            incomplete.append(unwrapped)
        metadata.weights[unwrapped] = Tensor(shape, (Copy(chunks[name][0][1].dtype, disjoint),))
    is_complete = not metadata.findings and any(_proves_world_size(each, world_size) for each in chunks.values())
    metadata.shapes_inferred = not is_complete
    if incomplete and not metadata.findings:
        message = f"Part of {format_names(incomplete)} is in no file: a file of at least one rank is missing."
        metadata.findings.append(catalogue.MISSING(message, folder.path, tensors=incomplete))
    return metadata


def _proves_world_size(chunks: _Chunks, world_size: int) -> bool:
    """Return whether a tensor's short last chunk shows that no later rank's file can be missing."""
    if len(chunks) != world_size or world_size < 2 or not chunks[0][1].shape:
        return False
    if any(any(offsets[1:]) for offsets, _ in chunks) or len({offsets for offsets, _ in chunks}) < world_size:
        return False
    rows = [array.shape[0] for _, array in sorted(chunks, key=lambda chunk: chunk[0])]
    # Under two-dimensional sharding, a chunk that is one row short may also lie in the middle.
    is_remainder = len(set(rows[:-1])) == 1 and 0 < rows[-1] < rows[0] - 1
    return is_remainder and -(-sum(rows) // (world_size + 1)) < rows[0]


def _add_file(folder: Folder, path: str, chunks: dict[str, _Chunks], metadata: MetadataBuilder) -> None:
    """Add all of a file's chunks or, if it is damaged, none."""
    file = read_safetensors(folder.storage, path)
    with checked.parsing(path):
        try:
            sharding = json.loads(file.metadata["DCP_SHARDING_INFO"])
        except RecursionError:
            raise ValueError("its DCP_SHARDING_INFO nests too deeply") from None
        offsets = {name: checked.shape(sharding[name]["saved_offsets"], "a chunk's offsets") for name in file.arrays}
        for name, array in file.arrays.items():
            first = chunks[name][0][1] if name in chunks else array
            if not len(offsets[name]) == len(array.shape) == len(first.shape) or array.dtype != first.dtype:
                raise ValueError(f"its chunk of {shorten(name)} does not fit those of the other ranks")
    metadata.findings += file.findings
    for name, array in file.arrays.items():
        chunks[name].append((offsets[name], array))
