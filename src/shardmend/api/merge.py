"""The public functions `merge` and `repair`."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Literal, get_args

from shardmend.checkpoints.export.adapter_config import ADAPTER_CONFIG, AdapterOptions
from shardmend.checkpoints.export.planning import ExportOptions, Form
from shardmend.checkpoints.loading.base_model import find_base
from shardmend.checkpoints.loading.load import LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, locate_checkpoint, open_storage
from shardmend.checkpoints.merging import Merger
from shardmend.checkpoints.resharding.restore import load_all_parts, restore_original
from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.checkpoints.writing.destination import Destination, refuse_overlap
from shardmend.checkpoints.writing.result import ExportResult
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import join
from shardmend.tensors import dtypes

_SIZE = re.compile(r"(?i)\s*(\d{1,18}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?\s*")
_MAX_LORA_ALPHA = 1e9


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
    """Write the checkpoint at `src` as one model in the new folder `dst`, completely or not at all.

    The arguments are the options of `shardmend merge`. `progress` is called with the bytes done and the total.
    Raises `DamagedCheckpointError` if the weights fail a check, and `ShardmendError` for any other refusal.
    """
    _require_choice(as_, *get_args(Form))
    load_options = LoadOptions(
        optimizer=optimizer, include_optimizer_state=optimizer, key=key, progress=progress, accept=parse_accept(accept)
    )
    options = _export_options(as_, dtype, max_shard_size, lora_alpha, adapter_config, with_optimizer=optimizer)
    destination = Destination(open_storage(dst)[1], overwrite, sync)
    with on_cluster(ray), _open_merger(src, destination, base, [], load_options, options) as merger:
        return merger.merge()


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
    """Recover a model from the damaged checkpoint at `src`, or with `as_="original"` the checkpoint itself.

    The arguments are the options of `shardmend repair`. Lost values are taken from `fill_from` and then from `base`,
    and are never made up. Raises `DamagedCheckpointError` if weights are still lost, unless `allow_partial` is set.
    """
    _require_choice(as_, *get_args(Form), "original")
    is_original = as_ == "original"
    if reset_moments and not (optimizer or is_original):
        raise ShardmendError("--reset-moments needs an output with an optimizer. Add --as original or --optimizer.")
    if is_original and (dtype or base or fill_from or allow_partial or key):
        raise ShardmendError(
            "--as original restores the files as they were, so it takes no --dtype, --base, --fill-from, "
            "--allow-partial or --key."
        )
    fallbacks = [] if fill_from is None else [open_storage(fill_from)[1]]
    load_options = LoadOptions(
        optimizer=optimizer or is_original,
        include_optimizer_state=optimizer and not is_original,
        key=key,
        progress=progress,
        framework_loader=is_original,
        accept=parse_accept(accept),
    )
    form: Form = "auto" if as_ == "original" else as_
    options = _export_options(form, dtype, max_shard_size, lora_alpha, adapter_config, with_optimizer=optimizer)
    destination = Destination(open_storage(dst)[1], overwrite, sync, dry_run)
    if is_original:
        storage, path = open_storage(src)
        with on_cluster(ray), closing(storage):
            checkpoint = load_all_parts(storage, path, load_options)
            refuse_overlap(checkpoint, path, destination.path, options.input_paths())
            return restore_original(checkpoint, load_options, destination, reset_moments=reset_moments)
    options = options._replace(reset_moments=reset_moments)
    with on_cluster(ray), _open_merger(src, destination, base, fallbacks, load_options, options) as merger:
        base_model = merger.options.base
        if base_model and base_model.shapes:
            fallbacks.append(base_model.folder.path)
        return merger.repair(fallbacks, allow_partial=allow_partial)


def _require_choice(value: str, *choices: str) -> None:
    if value not in choices:
        raise ShardmendError(f"{value!r} is not one of {', '.join(choices)}.")


def _export_options(
    form: Form,
    dtype: str | None,
    max_shard_size: int | str,
    lora_alpha: float | None,
    adapter_config: PathLike | None,
    *,
    with_optimizer: bool,
) -> ExportOptions:
    adapter = _adapter_options(lora_alpha, adapter_config)
    if dtype is not None:
        _require_choice(dtype, *dtypes.BY_OPTION)
    if form == "lora-merged" and with_optimizer:
        raise ShardmendError("--optimizer does not go with --as lora-merged: its state belongs to the adapter.")
    output_dtype = dtypes.BY_OPTION.get(dtype or "")
    return ExportOptions(form, output_dtype, adapter=adapter, max_shard_bytes=_parse_size(max_shard_size))


def _adapter_options(alpha: float | None, config: PathLike | None) -> AdapterOptions:
    if alpha is not None and not 0 < alpha < _MAX_LORA_ALPHA:
        raise ShardmendError(f"--lora-alpha has to be a positive number, not {alpha}.")
    if config is None:
        return AdapterOptions(None, alpha)
    storage, path = open_storage(config)
    entry = storage.stat(path)
    return AdapterOptions(join(path, ADAPTER_CONFIG) if entry and entry.is_folder else path, alpha)


def _parse_size(size: int | str) -> int:
    """Return a size in bytes. `5GB` is 5 * 10**9 and `5GiB` is 5 * 2**30, as in Transformers."""
    if match := _SIZE.fullmatch(str(size)):
        number, prefix, is_binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        if size_bytes := int(float(number) * (1024 if is_binary else 1000) ** power):
            return size_bytes
    raise ShardmendError(f"{size!r} is not a shard size.", "Give a size such as 5GB or 500MiB.")


@contextmanager
def _open_merger(
    src: PathLike,
    destination: Destination,
    base: PathLike | None,
    fallbacks: list[str],
    load_options: LoadOptions,
    options: ExportOptions,
) -> Iterator[Merger]:
    """Load the source, and refuse all that can be refused before any weight is read. Close the source afterwards."""
    storage, path = open_storage(src)
    with closing(storage):
        if base is not None:
            base_model = find_base(base, storage)
            options = options._replace(base=base_model)
            load_options = load_options._replace(base_shapes=base_model.shapes)
        checkpoint = load_checkpoint(storage, path, load_options)
        located = [locate_checkpoint(storage, fallback).path for fallback in fallbacks]
        refuse_overlap(checkpoint, path, destination.path, [*located, *fallbacks, *options.input_paths()])
        destination.refuse_occupied()
        yield Merger(checkpoint, load_options, destination, options)
