"""The formats, in order of precedence. Where a folder holds a model twice, the earlier format is the authority."""

from shardmend.checkpoints.formats import (
    deepspeed,
    named_optimizer,
    per_rank,
    seal_folder,
    torch_state,
    transformers_folder,
    unsupported,
)
from shardmend.checkpoints.formats.dcp import reader as dcp_reader
from shardmend.checkpoints.formats.dcp import safetensors_reader
from shardmend.checkpoints.formats.part import Folder, Part

_FINDERS = (
    seal_folder.find,
    unsupported.find,
    deepspeed.find,
    per_rank.find,
    named_optimizer.find,
    dcp_reader.find,
    safetensors_reader.find,
    torch_state.find_fsdp_full,
    transformers_folder.find,
    torch_state.find,
)


def parts_in(folder: Folder) -> list[Part]:
    """The parts of a folder. A file belongs to the first format that claims it."""
    parts: list[Part] = []
    for find in _FINDERS:
        claimed = {name for part in parts for name in part.names}
        parts += find(folder._replace(entries={n: entry for n, entry in folder.entries.items() if n not in claimed}))
    return parts
