"""One kind of file from every rank, read as one nested state."""

import math
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.distributed import Local, local_part
from shardmend.checkpoints.containers.inert_pickle import Instance
from shardmend.checkpoints.containers.scalars import read_scalar
from shardmend.checkpoints.containers.torch_file import TorchFile, TorchOpener, is_tensor
from shardmend.checkpoints.formats import state_tree
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.named_files import read_named
from shardmend.checkpoints.formats.part import MAX_RANKS, Folder, ReadOptions
from shardmend.checkpoints.formats.per_rank.joining import Held, Joiner
from shardmend.checkpoints.formats.state_extraction import map_tensors, take_apart
from shardmend.checkpoints.formats.state_tree import Path
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import UnreadableError, over_limit_error
from shardmend.findings.formatting import format_names
from shardmend.models.names import FLAT_PARAMETER, is_parameter_name
from shardmend.tensors.optimizer import OptimizerState
from shardmend.tensors.tensor import Tensor, unsharded_tensor

_MOST_LISTED = 1000
_STATED_SIZE = re.compile(r"(?i)(?:[-_]of[-_]?|world_?size[-_=]?)(\d{1,5})")


class Series(NamedTuple):
    prefix: str
    suffix: str
    names: dict[int, str]
    """The files that are there, by rank."""
    world_size: int | None
    """Where the names state it."""

    def name_of(self, rank: int) -> str:
        padded = (len(name) - len(self.prefix + self.suffix) for name in self.names.values())
        return self.names.get(rank) or f"{self.prefix}{rank:0{min(padded, default=1)}}{self.suffix}"


class _RankFile(NamedTuple):
    path: str
    tensors: dict[Path, Local]


def read_series(folder: Folder, series: Series, request: ReadOptions, *, is_model: bool) -> MetadataBuilder:
    metadata = MetadataBuilder(Layout("per-rank pickles", has_custom_file_names=True), undated=is_model, in_order=True)
    if not is_model and not request.optimizer:
        return metadata
    files = _read_ranks(folder, series, metadata)
    if not files:
        metadata.names_complete = False
        return metadata
    _reject_other_steps(folder, files, metadata)
    first = files[min(files)]
    with checked.parsing(first.path):
        file = TorchOpener(folder.storage).open(first.path)
        leaves = dict(state_tree.leaves(file.value, file.pickle_bytes))
        paths = {path: local for held in files.values() for path, local in held.tensors.items()}
        matrices = {path: local.dtype.castable and len(local.shape) > 1 for path, local in paths.items()}
        others = [path for path in leaves if path not in paths]
        found = state_tree.split(first.path, matrices, others, every_key=request.every_key)
        metadata.has_optimizer = found.has_optimizer
        held: Held = {rank: ranks_file.tensors for rank, ranks_file in files.items()}
        is_whole = len(files) == metadata.world_size
        tensors: dict[Path, Tensor] = {}
        if is_model:
            metadata.findings += found.findings
            named = {name: path for name, path in found.weights.items() if not FLAT_PARAMETER.fullmatch(name)}
            # With `use_orig_params`, a local state dict holds each weight twice: flat, and in pieces by name.
            is_twice = len(named) < len(found.weights) and any(is_parameter_name(name, 1) for name in named)
            weights = named if is_twice else found.weights
            joiner = Joiner(first.path, held, weights.values(), is_whole)
            tensors |= _add_weights(metadata, joiner, weights)
            metadata.flat_pieces = ("local state" if is_twice else "parameters") if joiner.is_flat else None
        if not request.optimizer:
            return metadata
        try:
            joiner = Joiner(first.path, held, found.optimizer.values(), is_whole, is_optimizer=True)
        except UnreadableError:
            obstacle = "each rank has its own, and nothing says how they join"
            metadata.findings.append(
                catalogue.UNCHECKED(f"The optimizer's values were not checked: {obstacle}.", first.path)
            )
            metadata.optimizers = [OptimizerState(first.path, obstacle=obstacle)]
            return metadata
        tensors |= {path: joiner.tensor(path, "moment") for path in found.optimizer.values()}
        metadata.optimizer_tensors = {name: tensors[path] for name, path in found.optimizer.items()}
        metadata.findings += joiner.findings
        if request.include_optimizer_state:
            tree = _tree(file, leaves, tensors)
            metadata.optimizers, extras = take_apart(first.path, tree, found.weights.values() if is_model else ())
            metadata.extras = {key: value for key, value in extras.items() if key != "rng"}
            for optimizer in metadata.optimizers:
                optimizer.is_flat = joiner.is_flat
    return metadata


def _tensors_in(file: TorchFile) -> _RankFile:
    leaves = state_tree.leaves(file.value, file.pickle_bytes)
    tensors = {at: local_part(file, value) for at, value in leaves if isinstance(value, Instance) and is_tensor(value)}
    return _RankFile(file.path, tensors)


def _read_ranks(folder: Folder, series: Series, metadata: MetadataBuilder) -> dict[int, _RankFile]:
    """Distributed tensors know the number of ranks, which shows if the last files are missing."""
    lowest = [series.names[rank] for rank in sorted(series.names)[:2]]
    glanced = read_named(folder, lowest, _tensors_in, MetadataBuilder()).values()
    claimed = max((local.ranks or 0 for file in glanced for local in file.tensors.values()), default=0)
    stated = _STATED_SIZE.search(series.prefix + series.suffix)
    numbered = max(series.names, default=0) + 1
    world_size = series.world_size or max(claimed, numbered, int(stated[1]) if stated else 0)
    if world_size > MAX_RANKS:
        raise over_limit_error(folder.path, f"its files claim more than {MAX_RANKS:,} ranks")
    names = {series.name_of(rank): rank for rank in range(min(world_size, len(series.names) + _MOST_LISTED))}
    metadata.world_size, metadata.ranks = world_size, {folder.path_of(n): rank for n, rank in names.items()}
    files = {names[name]: file for name, file in read_named(folder, names, _tensors_in, metadata).items()}
    for rank, file in list(files.items()):
        theirs = max((local.ranks or 0 for local in file.tensors.values()), default=0)
        if claimed and theirs not in (0, claimed) and len(files) > 1:
            message = f"The file is from a run on {theirs} ranks, and the first from one on {claimed}."
            metadata.findings.append(catalogue.MIXED_STEPS(message, files.pop(rank).path))
    return files


def _reject_other_steps(folder: Folder, files: dict[int, _RankFile], metadata: MetadataBuilder) -> None:
    """By the optimizer's count of steps, where the files have one."""
    steps = {}
    for rank, file in files.items():
        arrays = [a for path, local in file.tensors.items() if path[-1:] == ("step",) for _, a in local.parts]
        counts = (read_scalar(folder.storage, array) for array in arrays[:16])
        if (step := max((count for count in counts if not math.isnan(count)), default=None)) is not None:
            steps[rank] = step
    votes = Counter(steps.values())
    if votes:
        right = max(votes, key=lambda step: (votes[step], step))
        metadata.optimizer_step, metadata.undated = int(right), False
        for rank in [rank for rank, step in steps.items() if step != right]:
            message = f"The file is from optimizer step {steps[rank]:.0f}, and the others from step {right:.0f}."
            metadata.findings.append(catalogue.MIXED_STEPS(message, files.pop(rank).path))


def _add_weights(metadata: MetadataBuilder, joiner: Joiner, weights: dict[str, Path]) -> dict[Path, Tensor]:
    owners: dict[object, str] = {}
    for name, path in weights.items():
        tensor = joiner.tensor(path, "unknown")
        arrays = tuple(chunk.array for chunk in tensor.copies[0].chunks)
        owner = owners.setdefault(arrays, name) if arrays else name
        metadata.weights[name] = tensor._replace(tied_to=None if owner == name else owner)
    metadata.findings += joiner.findings
    gaps = [name for name, t in metadata.weights.items() if sum(p.region.numel for p in t.copies[0].chunks) < t.numel]
    errors = [index for index, finding in enumerate(metadata.findings) if finding.severity == "error"]
    for index in errors if gaps else ():
        metadata.findings[index] = replace(metadata.findings[index], tensors=tuple(gaps))
    if gaps and not errors:
        message = f"No file holds part of {format_names(gaps)}: the files of some rank are missing."
        metadata.findings.append(catalogue.MISSING(message, joiner.path, tensors=gaps))
    return {path: metadata.weights[name] for name, path in weights.items()}


def _own_part(file: TorchFile, joined: dict[int, Tensor], value: Instance) -> Tensor | None:
    """One rank's part of any other distributed tensor is of no use."""
    if id(value) in joined:
        return joined[id(value)]
    return unsharded_tensor(file.array(value), "moment") if local_part(file, value).ranks is None else None


def _tree(file: TorchFile, leaves: dict[Path, object], tensors: dict[Path, Tensor]) -> Any:
    """The first rank's state with whole tensors in it. FSDP1 leaves out the state of which a rank has no part."""
    joined = {id(value): tensors[path] for path, value in leaves.items() if path in tensors}
    tree = map_tensors(file.value, partial(_own_part, file, joined))
    for path in [path for path in tensors if path not in leaves]:
        node = tree
        for key in path[:-1]:
            node = (
                node[int(key)]
                if key.isdigit() and (isinstance(node, list) or int(key) in node)
                else node.setdefault(key, {})
            )
        node[path[-1]] = tensors[path]
    return tree
