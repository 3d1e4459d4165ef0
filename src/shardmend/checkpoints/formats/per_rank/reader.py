"""Recognising, by their names, the files that differ only in the number of the rank that saved them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice

from shardmend.checkpoints.formats import transformers_folder
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder, Kind, Part, ReadOptions
from shardmend.checkpoints.formats.per_rank.joining import COPY_ONE_FILE_FIX
from shardmend.checkpoints.formats.per_rank.rank_files import RankFiles, read_rank_files
from shardmend.checkpoints.formats.suffixes import WEIGHT_SUFFIXES, suffix_pattern
from shardmend.checkpoints.formats.unsupported import unsupported_part
from shardmend.checkpoints.metadata import Layout
from shardmend.findings.errors import DamagedFileError
from shardmend.storage.text import read_json

_RANK_FILE = re.compile(
    rf"(?i)(.*(?:rank|consolidated)[-_.=]?)(\d{{1,9}})((?:\D.*)?{suffix_pattern(*WEIGHT_SUFFIXES)})"
)
_VERL_PREFIX = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,5})_rank_")
_ACCELERATE_PREFIX = re.compile(r"(pytorch_model_fsdp|optimizer)(_\d+)?_rank")
_OTHER_STATE = re.compile(r"(?i)_states\.pt$|rng|random|extra|schedul|sampler|loader")

_FileSets = dict[tuple[str, str], dict[int, str]]
"""The file of each rank, by what comes before and after the rank in its name."""


def find(folder: Folder) -> Iterator[Part]:
    """Yield a part for each set of per-rank files."""
    if "actor" in folder.folders() and "data.pt" in folder.files():  # verl's data loader, beside its models
        path = folder.path_of("data.pt")
        yield Part("support", path, frozenset(["data.pt"]), lambda _: MetadataBuilder(Layout("verl")))
    file_sets: _FileSets = defaultdict(dict)
    for name in folder.files():
        if (match := _RANK_FILE.fullmatch(name)) and not name.startswith("."):
            file_sets[match[1], match[3]][int(match[2])] = name
    yield from _find_verl(folder, file_sets)
    model_kind: Kind = "training"
    for (prefix, suffix), names in file_sets.items():
        # `lora_rank8.pt` and `lora_rank16.pt` are two models, and not two ranks.
        are_ranks = len(names) > 1 and (0 in names or any(rank + 1 in names for rank in names))
        is_wanted = _ACCELERATE_PREFIX.fullmatch(prefix) or (are_ranks and not _OTHER_STATE.search(prefix + suffix))
        if not is_wanted or _VERL_PREFIX.fullmatch(prefix):
            continue
        files = RankFiles(prefix, suffix, names)
        if "optim" in (prefix + suffix).lower():
            yield _part(folder, "support", files)
        else:
            yield _part(folder, model_kind, files)
            model_kind = "standalone"  # a job resumes from only one model, so later sets are unrelated weights


def _part(folder: Folder, kind: Kind, files: RankFiles) -> Part:
    names = [files.names[rank] for rank in sorted(files.names)]
    path = folder.path_of(names[0] if names else files.name_of(0))
    if files.suffix.endswith(".safetensors"):
        description = "one of several ranks' safetensors files, which do not say how they join"
        kind = "training" if kind == "standalone" else kind
        return unsupported_part(path, names, description, COPY_ONE_FILE_FIX, kind)
    return Part(kind, path, frozenset(names), partial(read_rank_files, folder, files, is_model=kind != "support"))


def _find_verl(folder: Folder, file_sets: _FileSets) -> Iterator[Part]:
    world_sizes = {key: int(match[2]) for key in file_sets if (match := _VERL_PREFIX.fullmatch(key[0]))}
    if not world_sizes:
        return
    # The folder may hold saves with two numbers of ranks. verl writes this file last, so it names the newer save.
    try:
        stated_world_size = read_json(folder.storage, folder.path_of("fsdp_config.json")).get("world_size")
    except DamagedFileError:
        stated_world_size = None
    world_size = next((size for size in world_sizes.values() if size == stated_world_size), max(world_sizes.values()))
    for stem in ("model", "optim", "extra_state"):
        prefix = f"{stem}_world_size_{world_size}_rank_"
        if (prefix, ".pt") in file_sets or stem == "model":
            files = RankFiles(prefix, ".pt", file_sets.get((prefix, ".pt"), {}), world_size)
            yield _part(folder, "training" if stem == "model" else "support", files)
    other_saves = [file_sets[key] for key, size in world_sizes.items() if size != world_size]
    if leftovers := sorted(name for names in other_saves for name in names.values()):
        read = partial(_report_leftovers, folder, leftovers, world_size)
        yield Part("support", folder.path_of(leftovers[0]), frozenset(leftovers), read)
    if "huggingface" in folder.folders():
        for export in islice(transformers_folder.find(folder.child("huggingface")), 1):
            yield export._replace(names=frozenset(["huggingface"]))


def _report_leftovers(folder: Folder, names: list[str], world_size: int, _: ReadOptions) -> MetadataBuilder:
    message = f"The save with {world_size} ranks was read. {len(names)} files are from another world size."
    metadata = MetadataBuilder(Layout("verl"))
    metadata.report_leftovers(list(map(folder.path_of, names)), message)
    return metadata
