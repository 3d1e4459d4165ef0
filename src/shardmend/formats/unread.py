"""Layouts that are recognised by their file names, and refused: half of such a checkpoint looks like a model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from shardmend.findings.errors import not_read_yet
from shardmend.formats.part import Folder, Kind, Part, Request
from shardmend.tensors.description import Description

_LAYOUTS = {
    r"model_world_size_\d+_rank_\d+\.pt|optim_world_size_\d+_rank_\d+\.pt": "a verl checkpoint of per-rank pickles",
    r"(pytorch_model_fsdp|optimizer)(_\d+)?_rank\d+\.bin": "an Accelerate FSDP checkpoint of per-rank pickles",
    r"mp_rank_\d+(_\d+)*|model_optim_rng\.pt|distrib_optim\.pt|latest_checkpointed_iteration\.txt": (
        "a Megatron checkpoint"
    ),
    r"_CHECKPOINT_METADATA|manifest\.ocdbt": "an Orbax checkpoint",
}
_PER_RANK = re.compile(r"(?i)(.*(?:rank|consolidated)[-_.=]?)(\d{1,9})(\D.*)?\.(pt|pth|bin|ckpt|safetensors)")
_NOT_WEIGHTS = re.compile(r"(?i)optim|_states\.pt$|rng|random|extra|schedul|sampler|loader")
OTHER_FILES = {
    ".gguf": "a GGUF file",
    ".h5": "a Keras file",
    ".msgpack": "a Flax file",
    ".nemo": "a NeMo archive",
    ".onnx": "an ONNX file",
}


def refused(path: str, names: Iterable[str], layout: str, fix: str | None = None, kind: Kind = "training") -> Part:
    def read(_: Request) -> Description:
        raise not_read_yet(path, layout, fix)

    return Part(kind, path, frozenset(names), read)


def find(folder: Folder) -> Iterator[Part]:
    if {"common.pt", "metadata.json"} <= folder.entries.keys():
        yield refused(folder.path, folder.entries, "a Megatron distributed checkpoint")
        return
    for pattern, layout in _LAYOUTS.items():
        if names := [name for name in folder.entries if re.fullmatch(pattern, name)]:
            yield refused(folder.path, names, layout)
            return
    series: dict[tuple[str, ...], dict[int, str]] = defaultdict(dict)
    for name in folder.files():
        if (match := _PER_RANK.fullmatch(name)) and not _NOT_WEIGHTS.search(name):
            series[match.group(1, 3, 4)][int(match[2])] = name
    for by_rank in series.values():
        names = [by_rank[rank] for rank in sorted(by_rank)]
        # `lora_rank8.pt` and `lora_rank16.pt` are two models.
        if len(names) > 1 and (0 in by_rank or any(rank + 1 in by_rank for rank in by_rank)):
            yield refused(
                folder.path,
                names,
                f"a checkpoint of per-rank pieces ({names[0]}, {names[1]})",
                "If every rank saved the whole model, copy one of the files to a folder of its own and name that.",
            )
