"""Layouts that are recognised by their file names, and refused: half of such a checkpoint looks like a model."""

import re
from collections.abc import Iterable, Iterator

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder, Kind, Part, ReadOptions
from shardmend.findings.errors import unsupported_layout_error

MEGATRON_FIX = "Megatron's checkpoints need its own converter, which knows how each layer is cut."
OTHER_FILES = {
    ".gguf": "a GGUF file",
    ".h5": "a Keras file",
    ".msgpack": "a Flax file",
    ".nemo": "a NeMo archive",
    ".onnx": "an ONNX file",
}
_LAYOUTS = {
    r"mp_rank_\d+(_\d+)*|model_optim_rng\.pt|distrib_optim\.pt": ("a Megatron checkpoint", MEGATRON_FIX),
    r"_CHECKPOINT_METADATA|manifest\.ocdbt": ("an Orbax checkpoint", None),
}


def refused(path: str, names: Iterable[str], layout: str, fix: str | None = None, kind: Kind = "training") -> Part:
    def read(_: ReadOptions) -> MetadataBuilder:
        raise unsupported_layout_error(path, layout, fix)

    return Part(kind, path, frozenset(names), read)


def find(folder: Folder) -> Iterator[Part]:
    if {"common.pt", "metadata.json"} <= folder.entries.keys():
        yield refused(folder.path, folder.entries, "a Megatron distributed checkpoint", MEGATRON_FIX)
        return
    # verl writes this file too, beside its `global_step_N` folders.
    if "latest_checkpointed_iteration.txt" in folder.entries and not any(map(_is_step_folder, folder.entries)):
        yield refused(folder.path, folder.entries, "a Megatron checkpoint", MEGATRON_FIX)
        return
    for pattern, (layout, fix) in _LAYOUTS.items():
        if names := [name for name in folder.entries if re.fullmatch(pattern, name)]:
            yield refused(folder.path, names, layout, fix)
            return


def _is_step_folder(name: str) -> bool:
    return name.startswith("global_step")
