"""Every rank called `torch.save` on what it held: verl, Accelerate without DCP, and scripts that do it themselves."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from shardmend.checkpoints.formats import transformers_folder
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder, Kind, Part, ReadOptions
from shardmend.checkpoints.formats.per_rank.series import Series, read_series
from shardmend.checkpoints.formats.unsupported import refused
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.storage.text import read_json

_RANK_FILE = re.compile(r"(?i)(.*(?:rank|consolidated)[-_.=]?)(\d{1,9})((?:\D.*)?\.(?:pt|pth|bin|ckpt|safetensors))")
_VERL = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,5})_rank_")
_ACCELERATE = re.compile(r"(pytorch_model_fsdp|optimizer)(_\d+)?_rank")
_OTHER_STATE = re.compile(r"(?i)_states\.pt$|rng|random|extra|schedul|sampler|loader")


def find(folder: Folder) -> Iterator[Part]:
    if "actor" in folder.folders() and "data.pt" in folder.files():  # verl's data loader, beside its models
        yield Part(
            "support", folder.path_of("data.pt"), frozenset(["data.pt"]), lambda _: MetadataBuilder(Layout("verl"))
        )
    found: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_RANK_FILE.fullmatch, folder.files())):
        if not match[0].startswith("."):
            found[match[1], match[3]][int(match[2])] = match[0]
    verl_sizes = {int(match[2]) for match in (_VERL.fullmatch(prefix) for prefix, _ in found) if match}
    if verl_sizes:
        yield from _verl(folder, found, verl_sizes)
    models = 0
    for (prefix, suffix), names in found.items():
        # `lora_rank8.pt` and `lora_rank16.pt` are two models.
        is_series = len(names) > 1 and (0 in names or any(rank + 1 in names for rank in names))
        is_own = _ACCELERATE.fullmatch(prefix) or (is_series and not _OTHER_STATE.search(prefix + suffix))
        if is_own and not _VERL.fullmatch(prefix):
            kind: Kind = "support" if "optim" in (prefix + suffix).lower() else "training"
            models += kind == "training"
            yield _part(folder, kind, Series(prefix, suffix, names, None), is_second_model=models > 1)


def _part(folder: Folder, kind: Kind, series: Series, *, is_second_model: bool = False) -> Part:
    names = [series.names[rank] for rank in sorted(series.names)]
    path = folder.path_of(names[0] if names else series.name_of(0))
    if series.suffix.endswith(".safetensors"):
        fix = "If every rank saved the whole model, copy one of the files to a folder of its own and name that."
        return refused(
            path, names, "one of several ranks' safetensors files, which do not say how they join", fix, kind
        )
    kind = "loose" if is_second_model and kind == "training" else kind
    return Part(kind, path, frozenset(names), partial(read_series, folder, series, is_model=kind != "support"))


def _verl(folder: Folder, found: dict[tuple[str, str], dict[int, str]], sizes: set[int]) -> Iterator[Part]:
    """A run that resumed on other ranks may have saved into the same folder. `fsdp_config.json` is written last."""
    try:
        stated = read_json(folder.storage, folder.path_of("fsdp_config.json")).get("world_size")
    except DamagedFileError:
        stated = None
    world_size = next((size for size in sizes if size == stated), max(sizes))
    for stem in ("model", "optim", "extra_state"):
        prefix = f"{stem}_world_size_{world_size}_rank_"
        if (prefix, ".pt") in found or stem == "model":
            series = Series(prefix, ".pt", found.get((prefix, ".pt"), {}), world_size)
            yield _part(folder, "training" if stem == "model" else "support", series)
    others = (held for (prefix, _), held in found.items() if (m := _VERL.fullmatch(prefix)) and int(m[2]) != world_size)
    if names := sorted(name for held in others for name in held.values()):
        yield Part(
            "support", folder.path_of(names[0]), frozenset(names), partial(_leftovers, folder, names, world_size)
        )
    if "huggingface" in folder.folders():
        for part in list(transformers_folder.find(folder.child("huggingface")))[:1]:
            yield part._replace(names=frozenset(["huggingface"]))


def _leftovers(folder: Folder, names: list[str], world_size: int, _: ReadOptions) -> MetadataBuilder:
    message = f"The save of {world_size} ranks is taken. These {len(names)} files are from a save of another number."
    finding = catalogue.LEFTOVERS(message, folder.path_of(names[0]))
    return MetadataBuilder(Layout("verl"), corrections=dict.fromkeys(map(folder.path_of, names)), findings=[finding])
