"""The public functions `merge` and `repair`."""

import re
from contextlib import closing
from typing import Literal, get_args

from shardmend.checkpoints.export.adapter_config import ADAPTER_CONFIG, AdapterOptions
from shardmend.checkpoints.export.planning import ExportOptions, Form
from shardmend.checkpoints.loading.base_model import find_base
from shardmend.checkpoints.loading.load import LoadOptions
from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.checkpoints.merging import Merger
from shardmend.checkpoints.resharding.restore import restore_original
from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.checkpoints.writing.destination import Destination
from shardmend.checkpoints.writing.result import ExportResult
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.errors import ShardmendError
from shardmend.runs.selection import choose_for_reading, refuse_ruled_out_base
from shardmend.storage.base import Storage, is_folder, join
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
        optimizer=optimizer, optimizer_by_parameter=optimizer, key=key, progress=progress, accept=parse_accept(accept)
    )
    destination = Destination(open_storage(dst)[1], overwrite, sync)
    storage, path = open_storage(src)
    with on_cluster(ray), closing(storage):
        options = _export_options(storage, as_, dtype, base, lora_alpha, adapter_config, max_shard_size)
        if base is not None and options.base and options.base.shapes:
            refuse_ruled_out_base(storage, base, load_options.accept)
        path, load_options = choose_for_reading(storage, path, load_options)
        return Merger(storage, path, load_options, destination, options).merge()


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
    load_options = LoadOptions(
        optimizer=optimizer or is_original,
        optimizer_by_parameter=optimizer and not is_original,
        key=key,
        progress=progress,
        must_load_in_framework=is_original,
        accept=parse_accept(accept),
    )
    destination = Destination(open_storage(dst)[1], overwrite, sync, dry_run)
    storage, path = open_storage(src)
    with on_cluster(ray), closing(storage):
        form: Form = "auto" if as_ == "original" else as_
        options = _export_options(storage, form, dtype, base, lora_alpha, adapter_config, max_shard_size)
        if base is not None and options.base and options.base.shapes:
            refuse_ruled_out_base(storage, base, load_options.accept)
        path, load_options = choose_for_reading(storage, path, load_options)
        if fill_from is not None:
            fill_options = LoadOptions(accept=load_options.accept)
            fill_from, fill_options = choose_for_reading(storage, open_storage(fill_from)[1], fill_options)
            reasons = dict.fromkeys([*load_options.choice_findings, *fill_options.choice_findings])
            load_options = load_options._replace(choice_findings=tuple(reasons))
        options = options._replace(reset_moments=reset_moments, fill_from=fill_from)
        if is_original:
            return restore_original(storage, path, load_options, destination, options)
        return Merger(storage, path, load_options, destination, options).repair(allow_partial=allow_partial)


def _require_choice(value: str, *choices: str) -> None:
    if value not in choices:
        raise ShardmendError(f"{value!r} is not one of {', '.join(choices)}.")


def _export_options(
    storage: Storage,
    form: Form,
    dtype: str | None,
    base: PathLike | None,
    lora_alpha: float | None,
    adapter_config: PathLike | None,
    max_shard_size: int | str,
) -> ExportOptions:
    if dtype is not None:
        _require_choice(dtype, *dtypes.BY_OPTION)
    if lora_alpha is not None and not 0 < lora_alpha < _MAX_LORA_ALPHA:
        raise ShardmendError(f"--lora-alpha has to be a positive number, not {lora_alpha}.")
    config_path = None if adapter_config is None else open_storage(adapter_config)[1]
    if config_path and is_folder(storage, config_path):
        config_path = join(config_path, ADAPTER_CONFIG)
    return ExportOptions(
        form=form,
        dtype=dtypes.BY_OPTION.get(dtype or ""),
        max_shard_bytes=_parse_size(max_shard_size),
        adapter=AdapterOptions(config_path, lora_alpha),
        base=None if base is None else find_base(base, storage),
    )


def _parse_size(size: int | str) -> int:
    """Return a size in bytes. `5GB` is 5 * 10**9 and `5GiB` is 5 * 2**30, as in Transformers."""
    if match := _SIZE.fullmatch(str(size)):
        number, prefix, is_binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        if size_bytes := int(float(number) * (1024 if is_binary else 1000) ** power):
            return size_bytes
    raise ShardmendError(f"{size!r} is not a shard size.", "Give a size such as 5GB or 500MiB.")
