"""`merge` and `repair`: their arguments, checked."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Literal

from shardmend.checkpoints.export.adapter_config import NAME as ADAPTER_CONFIG
from shardmend.checkpoints.export.adapter_config import AdapterOptions
from shardmend.checkpoints.export.planning import ExportOptions
from shardmend.checkpoints.loading.base_model import find_base
from shardmend.checkpoints.loading.load import LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, locate_checkpoint, open_storage
from shardmend.checkpoints.merging import Conversion
from shardmend.checkpoints.resharding.restore import restore_original, with_other_parts
from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.checkpoints.writing.destination import Destination, refuse_overlap
from shardmend.checkpoints.writing.result import ExportResult
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import join
from shardmend.tensors import dtypes

_FORMS = ("auto", "state-dict", "adapter", "lora-merged")
_SIZE = re.compile(r"(?i)\s*(\d{1,18}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?\s*")


def merge(
    src: PathLike,
    dst: PathLike,
    *,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    as_: Literal["auto", "state-dict", "adapter", "lora-merged"] = "auto",
    base: PathLike | None = None,
    optimizer: bool = False,
    lora_alpha: float | None = None,
    adapter_config: PathLike | None = None,
    key: str | None = None,
    accept: Accept = (),
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
    ray: str | None = None,
) -> ExportResult:
    """Write the checkpoint at `src` as one model in the new folder `dst`, whole or not at all.

    The arguments are the options of `shardmend merge`. `progress` is called with the bytes done and the bytes
    in all. Raises `DamagedCheckpointError` if the weights fail a test, and `ShardmendError` for any other refusal.
    """
    _choose(as_, *_FORMS)
    load_options = LoadOptions(
        optimizer=optimizer, include_optimizer_state=optimizer, key=key, progress=progress, accept=parse_accept(accept)
    )
    adapter = _adapter_options(lora_alpha, adapter_config)
    prepare = partial(_prepare, src, dst, dtype, as_, base, adapter, max_shard_size, overwrite=overwrite, sync=sync)
    with on_cluster(ray), prepare(load_options, []) as conversion:
        return conversion.merge()


def repair(
    src: PathLike,
    dst: PathLike,
    *,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    as_: Literal["auto", "state-dict", "adapter", "lora-merged", "original"] = "auto",
    base: PathLike | None = None,
    optimizer: bool = False,
    lora_alpha: float | None = None,
    adapter_config: PathLike | None = None,
    fill_from: PathLike | None = None,
    allow_partial: bool = False,
    reset_moments: bool = False,
    dry_run: bool = False,
    key: str | None = None,
    accept: Accept = (),
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
    ray: str | None = None,
) -> ExportResult:
    """As `merge`, from whatever survives. Raises `DamagedCheckpointError` if weights are lost, unless `allow_partial`.

    Lost values are taken from `fill_from` and then from `base`, if those are given, and never made up.
    """
    _choose(as_, *_FORMS, "original")
    if reset_moments and not (optimizer or as_ == "original"):
        raise ShardmendError("--reset-moments is for an output with an optimizer: add --as original, or --optimizer.")
    if as_ == "original" and (dtype or base or fill_from or allow_partial or key):
        raise ShardmendError(
            "--as original gives back the files as they were, so it takes no --dtype, --base, --fill-from, "
            "--allow-partial or --key."
        )
    fallbacks = [] if fill_from is None else [open_storage(fill_from)[1]]
    is_original = as_ == "original"
    load_options = LoadOptions(
        optimizer=optimizer or is_original,
        include_optimizer_state=optimizer and not is_original,
        key=key,
        progress=progress,
        framework_loader=is_original,
        accept=parse_accept(accept),
    )
    adapter = _adapter_options(lora_alpha, adapter_config)
    prepare = partial(_prepare, src, dst, dtype, as_, base, adapter, max_shard_size, overwrite=overwrite, sync=sync)
    with on_cluster(ray), prepare(load_options, fallbacks, dry_run=dry_run) as conversion:
        conversion.reset_moments = reset_moments
        if is_original:
            destination = Destination(conversion.destination, overwrite, sync, dry_run)
            return restore_original(conversion.checkpoint, load_options, destination, reset=reset_moments)
        base_model = conversion.options.base
        if base_model and base_model.shapes:
            fallbacks.append(base_model.folder.path)
        return conversion.repair(fallbacks, allow_partial=allow_partial)


def _choose(value: str | None, *choices: str | None) -> None:
    if value not in choices:
        raise ShardmendError(f"{value!r} is not one of {', '.join(filter(None, choices))}.")


def _adapter_options(alpha: float | None, config: PathLike | None) -> AdapterOptions:
    if alpha is not None and not 0 < alpha < 1e9:
        raise ShardmendError(f"--lora-alpha has to be a positive number, not {alpha}.")
    if config is None:
        return AdapterOptions(None, alpha)
    storage, path = open_storage(config)
    entry = storage.stat(path)
    return AdapterOptions(join(path, ADAPTER_CONFIG) if entry and entry.is_folder else path, alpha)


def _size_in_bytes(size: int | str) -> int:
    """`5GB` is 5 * 10**9 and `5GiB` is 5 * 2**30, as in Transformers."""
    match = _SIZE.fullmatch(str(size))
    power = " kmgt".index((match[2] or " ").lower()) if match else 0
    size_bytes = int(float(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
    if size_bytes < 1:
        raise ShardmendError(f"{size!r} is not a shard size.", "Give a size such as 5GB or 500MiB.")
    return size_bytes


@contextmanager
def _prepare(
    src: PathLike,
    dst: PathLike,
    dtype: str | None,
    as_: str,
    base: PathLike | None,
    adapter: AdapterOptions,
    max_shard_size: int | str,
    load_options: LoadOptions,
    fallbacks: list[str],
    *,
    overwrite: bool,
    sync: bool,
    dry_run: bool = False,
) -> Iterator[Conversion]:
    """Everything that can be refused before any weight is read. The input is closed afterwards."""
    _choose(dtype, None, *dtypes.BY_OPTION)
    if as_ == "lora-merged" and load_options.include_optimizer_state:
        raise ShardmendError("The optimizer's state is the adapter's, so it does not go with --as lora-merged.")
    max_shard_bytes = _size_in_bytes(max_shard_size)
    (storage, path), destination = open_storage(src), open_storage(dst)[1]
    with closing(storage):
        base_model = None if base is None else find_base(base, storage)
        load_options = load_options._replace(base_shapes=base_model.shapes if base_model else None)
        checkpoint = load_checkpoint(storage, path, load_options)
        if as_ == "original":
            checkpoint = with_other_parts(storage, checkpoint, load_options)
        others = [
            *(locate_checkpoint(storage, fallback).path for fallback in fallbacks),
            *fallbacks,
            *filter(None, [adapter.config_path]),
        ]
        refuse_overlap(checkpoint, path, destination, others + ([base_model.folder.path] if base_model else []))
        output = Destination(destination, overwrite, sync, dry_run)
        if not (as_ == "original" and overwrite):  # that may also replace a copy of the files that it will write
            output.refuse_occupied()
        target = dtypes.BY_OPTION.get(dtype or "")
        yield Conversion(
            checkpoint,
            load_options,
            destination,
            output.create_output,
            ExportOptions(as_, target, base_model, adapter),
            max_shard_bytes,
        )
