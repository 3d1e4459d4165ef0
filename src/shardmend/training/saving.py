"""Implements `save`, which writes a DCP checkpoint that appears only once it has been checked and sealed."""

import operator
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from isal.isal_zlib import crc32

from shardmend.api.seal import seal
from shardmend.checkpoints.formats import seal_folder
from shardmend.checkpoints.formats.torch_state import EXTRAS_FILE
from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.findings import training as rules
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_command, format_names
from shardmend.storage.local_output import sync_folder
from shardmend.storage.urls import refuse_url
from shardmend.training import extra_loading, extra_saving, fault, live, random_state, ranks, replicas, run_record
from shardmend.training.run_record import RunRecord
from shardmend.training.schedules import optimizer_of
from shardmend.training.values import find_unsupported

_UNFINISHED = ".shardmend-saving"
_DISCARDED = ".shardmend-discarded"
_DISPLACED = ".shardmend-displaced-"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_OWN_FILE = re.compile(
    rf"({extra_saving.FOLDER}/)?(\.metadata|__\d+_\d+\.distcp)|(scheduler|scaler|extra_state)\.pt|rng_state(_\d+)?\.pth"
    rf"|{seal_folder.NAME}/(seal-\d+\.json|parity-\d+)"
)


def save(
    run: PathLike,
    model: Any,
    optimizer: Any,
    *,
    step: int,
    scheduler: Any = None,
    scaler: Any = None,
    extra: Mapping[str, Any] | None = None,
    keep: int | None = None,
    parity: int = 0,
) -> str:
    """Write `run/checkpoint-STEP`, and return its path. Every rank calls it, and all must see the same folder.

    `optimizer` and `scheduler` may be lists. `extra` comes back from `resume`. It may hold plain data, DTensors and
    objects with a `state_dict`, and may differ between the ranks; anything else is refused before a file is written.
    Once the new checkpoint has proved healthy, only the newest `keep` are kept. If it does not, all ranks raise
    `ShardmendError`, and nothing is deleted.
    """
    optimizers, schedulers = live.optimizers_in(optimizer), live.as_list(scheduler)
    with ranks.on_device_of(model):
        root, step = ranks.run_on_all_ranks(lambda: _validate_arguments(run, step, keep))
        ranks.assert_same_arguments({"step": step, "keep": keep})
        ranks.run_on_all_ranks(lambda: _refuse_unsupported(model, optimizers), outcome="Nothing was written.")
        _refuse_stages(list(live.state_of(model)))
        state = _state(model, optimizers)
        files = ranks.run_on_all_ranks(lambda: _small_files(schedulers, scaler))
        packed = extra_saving.pack(extra, model, _reserved_keys(schedulers, scaler))
        if ranks.current_rank() == 0:
            losses, scheduled = list(live.history_of(model).losses), _scheduled(model, schedulers)
            record = RunRecord(losses, packed.modules, packed.folder is not None, scheduled)
            files[EXTRAS_FILE] = packed.script | record.entries(step)
        drifts = [_as_warning(finding) for finding in replicas.find_diverged_replicas(model, optimizers)]
        final = os.path.join(root, f"checkpoint-{step}")
        _write(final, state, packed.folder, files, parity)
        ranks.run_on_rank_zero(lambda: fault.log([*drifts, *_unreadable(state, files, final), *_later(root, step)]))
        if keep is not None and not drifts:
            ranks.run_on_rank_zero(lambda: _rotate(root, step, keep))
    return final


def _validate_arguments(run: PathLike, step: Any, keep: int | None) -> tuple[str, int]:
    refuse_url(os.fspath(run), "Save to a disk, and copy from there.")
    root = open_storage(os.fspath(run) or ".")[1]
    if not hasattr(step, "__index__") or step < 0 or (keep is not None and keep < 1):
        raise ShardmendError("step has to be a non-negative integer, and keep has to be at least 1.")
    return root, operator.index(step)


def _refuse_unsupported(model: Any, optimizers: list[Any]) -> None:
    if live.has_deepspeed(model, next(iter(optimizers), None)) or live.has_fsdp1(model):
        raise ShardmendError("`save` supports neither DeepSpeed nor FSDP1.", "Use their save, then shardmend.seal.")
    live.refuse_unless_optimizers(optimizers)
    live.refuse_shared_parameters(optimizers)
    if finding := live.find_stale_parameters(model, optimizers):
        raise ShardmendError(finding.message, finding.fix)
    parameters = live.parameters_of(model)
    model_ids = set(map(id, parameters.values()))
    for optimizer in optimizers:
        live.refuse_hidden_state(optimizer)
        states = live.state_holder(optimizer).state
        if any(id(key) not in model_ids for key in [*live.optimized_parameters(optimizer), *states]):
            raise ShardmendError("The optimizer holds parameters or state that are not the model's.")
        for _, tensor in live.tensors_in(list(states.values())):
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                kinds = type(optimizer).__name__, type(tensor).__name__
                message = (
                    f"{kinds[0]} keeps its state in {kinds[1]}, a tensor subclass that `resume` could not restore."
                )
                raise ShardmendError(message, "Save and load it through its own state_dict.")
    slices = [name for name in sorted(live.rank_local_parameters(model)) if not live.is_dtensor(parameters[name])]
    if slices and ranks.world_size() > 1:
        message = f"Each rank has its own slice of {format_names(slices)}, with no record of its offset in the tensor."
        raise ShardmendError(message, "Save with the library that split the model.")


def _state(model: Any, optimizers: list[Any]) -> dict[str, Any]:
    """Lay out the state as `get_state_dict` does, which would take a step with an optimizer that has no state yet."""
    names = {id(parameter): name for name, parameter in live.parameters_of(model).items()}
    groups = [
        group | {"params": [names[id(parameter)] for parameter in group["params"]]}
        for optimizer in optimizers
        for group in optimizer.param_groups
    ]
    weights = {
        name: value.detach() if isinstance(value, torch.Tensor) else value
        for name, value in live.state_of(model).items()
    }
    return {"model": weights, "optimizer": {"state": replicas.current_state(model, optimizers), "param_groups": groups}}


def _refuse_stages(names: list[str]) -> None:
    """Raise an error for pipeline stages, of which only rank 0's parameter groups would be saved."""
    if len(set(ranks.gather(crc32("\n".join(sorted(names)).encode())))) > 1:
        raise ShardmendError("The ranks hold different modules, as the stages of a pipeline do. save needs one model.")


def _small_files(schedulers: list[Any], scaler: Any) -> dict[str, Any]:
    """Return the states that this rank writes with `torch.save`, by the names of their files."""
    files: dict[str, Any] = {random_state.file_name(): random_state.capture()}
    if ranks.current_rank() == 0 and schedulers:
        states = [scheduler.state_dict() for scheduler in schedulers]
        files["scheduler.pt"] = states if len(states) > 1 else states[0]
    if ranks.current_rank() == 0 and scaler is not None:
        files["scaler.pt"] = scaler.state_dict()
    return files


def _reserved_keys(schedulers: list[Any], scaler: Any) -> list[str]:
    """Return the keys under which a reader finds the rest of the checkpoint."""
    keys = [*run_record.KEYS, "model", "optimizer"]
    if schedulers:
        keys.append("lr_scheduler")
    if scaler is not None:
        keys.append("scaler")
    return keys


def _scheduled(model: Any, schedulers: list[Any]) -> list[str]:
    """Name one parameter of each scheduler's optimizer, by which `resume` tells the schedulers apart."""
    names = {id(parameter): name for name, parameter in live.parameters_of(model).items()}
    scheduled = []
    for optimizer in map(optimizer_of, schedulers):
        members = live.optimized_parameters(optimizer) if hasattr(optimizer, "param_groups") else []
        scheduled.append(names.get(id(members[0]), "") if members else "")
    return scheduled


def _as_warning(finding: Finding) -> Finding:
    """Turn a finding of diverged replicas into a warning, since saving one replica is better than saving none."""
    message = f"{finding.message} Only the first replica is saved, and no older checkpoint is deleted."
    return replace(finding, message=message, severity="warning")


def _unreadable(state: dict[str, Any], files: dict[str, Any], path: str) -> Iterator[Finding]:
    """Warn of state that `resume` will not restore, while the run can still save it in another way."""
    names = ["the scheduler's state"] if find_unsupported(files.get("scheduler.pt")) else []
    values = (value for entries in state["optimizer"]["state"].values() for value in entries.values())
    if not all(value is None or isinstance(value, (torch.Tensor, int, float)) for value in values):
        names.append("the optimizer's state")
    if names:
        message = f"`resume` reads only tensors and plain data, so it will not restore {format_names(names)}."
        yield rules.NOT_RESTORED(message, path)


def _later(root: str, step: int) -> Iterator[Finding]:
    if later := [os.path.basename(folder) for number, folder in _numbered(root) if number > step]:
        message = f"The run also holds {format_names(later)}, from an earlier job. `resume` may take one of those."
        command = format_command("rollback", root, options=["--to", f"checkpoint-{step}"])
        yield rules.OTHER_CHECKPOINT(message, root, fix=f"To move them away, run: {command}")


def _write(final: str, state: dict[str, Any], extra: dict[str, Any] | None, files: dict[str, Any], parity: int) -> None:
    """Write the checkpoint in a hidden folder, and move it into place once it has proved healthy."""
    hidden = os.path.join(os.path.dirname(final), _UNFINISHED)
    staging = os.path.join(hidden, os.path.basename(final))
    ranks.run_on_rank_zero(lambda: shutil.rmtree(hidden, ignore_errors=True))
    try:
        ranks.run_on_rank_zero(lambda: os.makedirs(staging))
        _save_sharded(state, staging)
        if extra is not None:
            _save_sharded(extra, os.path.join(staging, extra_saving.FOLDER))
        ranks.run_on_all_ranks(lambda: _save_files(staging, files))
        ranks.run_on_rank_zero(lambda: _publish(staging, final, parity))
    finally:
        if ranks.current_rank() == 0:
            shutil.rmtree(hidden, ignore_errors=True)


class _Writer(dcp.FileSystemWriter):  # type: ignore[misc]
    """DCP's writer, except that `.metadata` does not record the folder's path, which may name a user or a project."""

    def storage_meta(self) -> Any:
        return replace(super().storage_meta(), checkpoint_id=None)


def _save_sharded(state: dict[str, Any], folder: str) -> None:
    # Buffers may differ between ranks, and DDP goes on with those of rank 0.
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.save(state, storage_writer=_Writer(folder), planner=planner)
    except dcp.CheckpointException as error:  # raised on every rank
        rank, (cause, _) = min(error.failures.items())
        raise ShardmendError(f"The checkpoint could not be written on rank {rank}: {cause}") from error


def _save_files(folder: str, states: Mapping[str, object]) -> None:
    for name, state in states.items():
        with open(os.path.join(folder, name), "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())


def _is_from_save(folder: str) -> bool:
    """Return whether `save` wrote this checkpoint."""
    marks = (seal_folder.NAME, ".metadata")
    if os.path.islink(folder) or not all(os.path.exists(os.path.join(folder, mark)) for mark in marks):
        return False
    try:
        with closing(open_storage(folder)[0]) as storage:
            return run_record.is_from_save(run_record.read_entries(storage, folder))
    except ShardmendError:
        return False


def _added_files(folder: str) -> list[str]:
    """Return the files in a checkpoint of `save` that something else has put there."""
    paths = (os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in files + folders)
    names = (os.path.relpath(path, folder) for path in paths if os.path.islink(path) or not os.path.isdir(path))
    return sorted(name for name in names if not _OWN_FILE.fullmatch(name))


def _publish(staging: str, final: str, parity: int) -> None:
    try:
        with closing(open_storage(staging)[0]) as storage:
            if run_record.record_in(run_record.read_entries(storage, staging), staging).has_folder:
                extra_loading.SavedFolder(storage, staging)
        seal(staging, parity=parity)
    except ShardmendError as error:
        raise ShardmendError(
            f"{final} was not saved, and the older checkpoints are kept. {error}", findings=error.findings
        ) from None
    for folder, _, _ in os.walk(staging):
        sync_folder(folder)
    root, name = os.path.split(final)
    if not os.path.lexists(final):
        os.rename(staging, final)
        sync_folder(root)
        return
    # A resumed run passes the step of a checkpoint that it could not use. A kill between the renames loses neither.
    aside = os.path.join(tempfile.mkdtemp(prefix=_DISPLACED, dir=root), name)
    os.rename(final, aside)
    os.rename(staging, final)
    sync_folder(root)
    if not _is_from_save(aside):
        fault.log(
            [rules.OTHER_CHECKPOINT(f"A folder of this name that `save` did not write was moved to {aside}.", final)]
        )
    elif added := _added_files(aside):
        message = f"The earlier checkpoint of this name also held {format_names(added)}, so it is kept as {aside}."
        fault.log([rules.OTHER_CHECKPOINT(message, final, fix="Delete it when you no longer need those files.")])
    else:
        shutil.rmtree(os.path.dirname(aside), ignore_errors=True)


def _numbered(root: str) -> list[tuple[int, str]]:
    matches = filter(None, map(_CHECKPOINT.fullmatch, os.listdir(root)))
    return sorted((int(match[1]), os.path.join(root, match[0])) for match in matches)


def _rotate(root: str, step: int, keep: int) -> None:
    """Delete old checkpoints, but only those that `save` wrote, and none of a later step."""
    for folder in [folder for number, folder in _numbered(root) if number <= step and _is_from_save(folder)][:-keep]:
        # It is deleted under another name, so that a kill leaves no partial checkpoint under the original one.
        aside = os.path.join(root, _DISCARDED)
        shutil.rmtree(aside, ignore_errors=True)
        os.rename(folder, aside)
        shutil.rmtree(aside, ignore_errors=True)
