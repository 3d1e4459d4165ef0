"""`merge` and `repair`: their arguments, checked."""

import re
from contextlib import closing
from functools import partial
from typing import Literal

from shardmend.checkpoints.base_model import find_base
from shardmend.checkpoints.convert import Conversion, Written
from shardmend.checkpoints.destination import refuse_overlap
from shardmend.checkpoints.examine import Look, examine
from shardmend.checkpoints.locate import PathLike, locate, storage_for
from shardmend.checkpoints.original import restore_original
from shardmend.findings.errors import ShardmendError
from shardmend.storage.overlay import NoOutput
from shardmend.tensors import dtypes
from shardmend.transfer.executor import Progress

_SIZE = re.compile(r"(?i)\s*(\d{1,18}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?\s*")


def merge(
    src: PathLike,
    dst: PathLike,
    *,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    as_: Literal["auto", "state-dict"] = "auto",
    base: PathLike | None = None,
    key: str | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> Written:
    """Write the checkpoint at `src` as one model in the new folder `dst`, whole or not at all.

    The arguments are the options of `shardmend merge`. `progress` is called with the bytes done and the bytes
    in all. Raises `DamagedCheckpointError` if the weights fail a test, and `ShardmendError` for any other refusal.
    """
    _choose(as_, "auto", "state-dict")
    look = Look(key=key, progress=progress)
    conversion = _prepare(src, dst, dtype, as_, base, max_shard_size, look, [], overwrite=overwrite, sync=sync)
    with closing(conversion.examined.source.storage):
        return conversion.merge()


def repair(
    src: PathLike,
    dst: PathLike,
    *,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    as_: Literal["auto", "state-dict", "original"] = "auto",
    base: PathLike | None = None,
    fill_from: PathLike | None = None,
    allow_partial: bool = False,
    dry_run: bool = False,
    key: str | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> Written:
    """As `merge`, from whatever survives. Raises `DamagedCheckpointError` if weights are lost, unless `allow_partial`.

    Lost values are taken from `fill_from` and then from `base`, if those are given, and never made up.
    """
    _choose(as_, "auto", "state-dict", "original")
    if as_ == "original" and (dtype or base or fill_from or allow_partial or key):
        raise ShardmendError(
            "--as original gives back the files as they were, so it takes no --dtype, --base, --fill-from, "
            "--allow-partial or --key."
        )
    fillers = [] if fill_from is None else [storage_for(fill_from)[1]]
    look = Look(optimizer=as_ == "original", key=key, progress=progress)
    conversion = _prepare(
        src, dst, dtype, as_, base, max_shard_size, look, fillers, overwrite=overwrite, sync=sync, dry_run=dry_run
    )
    with closing(conversion.examined.source.storage):
        if as_ == "original":
            return restore_original(conversion.examined, look, conversion.destination, conversion.new_output)
        fillers += [conversion.base.folder.path] if conversion.base and conversion.base.shapes else []
        return conversion.repair(fillers, allow_partial=allow_partial)


def _choose(value: str | None, *choices: str | None) -> None:
    if value not in choices:
        raise ShardmendError(f"{value!r} is not one of {', '.join(filter(None, choices))}.")


def _size_in_bytes(size: int | str) -> int:
    """`5GB` is 5 * 10**9 and `5GiB` is 5 * 2**30, as in Transformers."""
    match = _SIZE.fullmatch(str(size))
    power = " kmgt".index((match[2] or " ").lower()) if match else 0
    size_bytes = int(float(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
    if size_bytes < 1:
        raise ShardmendError(f"{size!r} is not a shard size.", "Give a size such as 5GB or 500MiB.")
    return size_bytes


def _prepare(
    src: PathLike,
    dst: PathLike,
    dtype: str | None,
    as_: str,
    base: PathLike | None,
    max_shard_size: int | str,
    look: Look,
    fillers: list[str],
    *,
    overwrite: bool,
    sync: bool,
    dry_run: bool = False,
) -> Conversion:
    """Everything that can be refused before any weight is read."""
    _choose(dtype, None, *dtypes.BY_OPTION)
    max_shard_bytes = _size_in_bytes(max_shard_size)
    (storage, path), (output_storage, destination) = storage_for(src), storage_for(dst)
    with closing(storage):
        base_model = None if base is None else find_base(base, storage)
        look = look._replace(base_shapes=base_model.shapes if base_model else None)
        examined = examine(storage, path, look)
        others = [*(locate(storage, filler).path for filler in fillers), *fillers]
        refuse_overlap(examined.source, path, destination, others + ([base_model.folder.path] if base_model else []))
    output_storage.refuse_occupied(destination, overwrite=overwrite)
    new_output = partial(output_storage.create_output, destination, overwrite=overwrite, sync=sync)
    target = dtypes.BY_OPTION.get(dtype or "")
    return Conversion(
        examined,
        look,
        destination,
        NoOutput if dry_run else new_output,
        target,
        as_ == "state-dict",
        base_model,
        max_shard_bytes,
    )
