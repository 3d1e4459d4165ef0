"""`reshard`: the same run, in another layout or for another number of ranks."""

from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from shardmend.checkpoints import regrouping
from shardmend.checkpoints.advice import report_on
from shardmend.checkpoints.assemble import Assembled
from shardmend.checkpoints.base_model import find_base
from shardmend.checkpoints.batch import Batch, batch_of, ranks_of, training_arguments
from shardmend.checkpoints.check import audited
from shardmend.checkpoints.companions import config_in
from shardmend.checkpoints.destination import Destination, refuse_overlap
from shardmend.checkpoints.examine import Look, examine
from shardmend.checkpoints.fp32_parameters import kept_in_fp32
from shardmend.checkpoints.locate import PathLike, storage_for
from shardmend.checkpoints.optimizer import parameters_in_order, refuse_partition_state, saved_optimizers
from shardmend.checkpoints.relayout import Target, relayout
from shardmend.checkpoints.resume_call import ResumeCall, call_for_output, noted_optimizer_class
from shardmend.checkpoints.resuming import optimizer_steps, saved_step, snapshot_of
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, errors_in
from shardmend.findings.words import counted
from shardmend.formats.deepspeed import settings
from shardmend.formats.deepspeed.files import section
from shardmend.formats.optimizer_kinds import optimizer_count, whole_tensor_optimizer
from shardmend.formats.part import MAX_RANKS
from shardmend.formats.snapshot import Files, Snapshot, torch_file
from shardmend.formats.targets import WRITERS
from shardmend.formats.torch_state import FSDP_FULL
from shardmend.formats.torch_targets import scheduler_file
from shardmend.recovery.verdict import DamagedCheckpointError, findings_of
from shardmend.storage.base import Storage, join
from shardmend.storage.text import json_bytes, read_json, read_option_json
from shardmend.tensors.training import Optimizer
from shardmend.transfer.cluster import on_cluster
from shardmend.transfer.executor import Progress


@dataclass(frozen=True)
class Resharded:
    """What `reshard` wrote. `layout`, `step` and `world_size` are the source's."""

    path: str
    to: str
    ranks: int
    source: str
    layout: str
    step: int | None
    world_size: int | None
    files: tuple[str, ...]
    size_bytes: int
    labels: dict[str, int]
    batch: Batch | None
    """The micro batch and accumulation to resume with. None if the files do not give the run's own."""
    source_batch: Batch | None
    loop: str | None
    """`trainer` or `accelerate`, if the files are named for that library."""
    findings: tuple[Finding, ...]
    resume: ResumeCall
    """`str` of this is the line of Python that resumes from `path`."""

    def to_json(self) -> dict[str, object]:
        return vars(self) | {
            "batch": self.batch and self.batch.to_json(),
            "source_batch": self.source_batch and self.source_batch.to_json(),
            "files": list(self.files),
            "findings": [found.to_json() for found in self.findings],
            "resume": str(self.resume),
        }


def reshard(
    src: PathLike,
    dst: PathLike,
    *,
    ranks: int | None = None,
    to: Literal["zero1", "zero2", "zero3", "dcp", "torch"] | None = None,
    config: PathLike | None = None,
    base: PathLike | None = None,
    accept: Accept = (),
    overwrite: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
    ray: str | None = None,
) -> Resharded:
    """Write the checkpoint at `src` to the new folder `dst`, so that it resumes as `to` on `ranks` ranks.

    Both default to the source's own. `config` is the DeepSpeed config of the job that will resume, where that is
    not the source's. Raises `DamagedCheckpointError` unless the source is healthy.
    """
    if to is not None and to not in WRITERS:
        raise ShardmendError(f"{to!r} is not one of {', '.join(WRITERS)}.")
    if ranks is not None and not (type(ranks) is int and 1 <= ranks <= MAX_RANKS):
        raise ShardmendError(f"The number of ranks has to be between 1 and {MAX_RANKS:,}.")
    (storage, path), destination = storage_for(src), storage_for(dst)[1]
    with closing(storage), on_cluster(ray):
        base_model = None if base is None else find_base(base, storage)
        inputs = [storage_for(given)[1] for given in (config, base_model and base_model.folder.path) if given]
        stated = None if config is None else _read_config(storage, inputs[0])
        look = Look(
            optimizer=True,
            carry=True,
            progress=progress,
            base_shapes=base_model and base_model.shapes,
            accept=parse_accept(accept),
        )
        examined = examine(storage, path, look)
        refuse_overlap(examined.source, path, destination, inputs)
        output = Destination(destination, overwrite, sync)
        output.refuse_occupied()
        source, damage, _ = examined
        if base_model and not source.config and (found := config_in(storage, base_model.folder.path)):
            source = source._replace(config=found[0])
        if not errors_in(findings_of(source.description, damage)):  # refuse what can be refused before reading it all
            layout, optimizers = _layout(source, to, stated), saved_optimizers(source, source.storage)
            _refuse_unfit_optimizers(source, optimizers, layout)
        examined = audited(examined, look)
        if errors_in(findings_of(examined.source.description, damage)):
            raise DamagedCheckpointError(report_on(examined, was_read=True, key=None))
        snapshot = snapshot_of(source, damage.mend(source.storage), optimizers)
        target, before = _target(source, snapshot, layout, ranks)
        if to is None and not layout.startswith("zero"):
            _keep_own_names(source, snapshot, layout)
        if snapshot.engine is None:
            regrouping.name_scheduler_and_scaler(snapshot, layout)
        if not optimizers[0].has_groups:
            regrouping.check_inferred_groups(snapshot)
        _adapt(source, snapshot, target, stated)
        written = relayout(examined, snapshot, target, destination, output.create_output, progress)
    origin = written.source, written.layout, written.step, written.world_size
    made = written.files, written.size_bytes, written.labels
    resume = call_for_output(snapshot, layout, destination)
    return Resharded(
        destination, layout, target.ranks, *origin, *made, target.batch, before, snapshot.loop, written.findings, resume
    )


def _refuse_unfit_optimizers(source: Assembled, optimizers: list[Optimizer], layout: str) -> None:
    for optimizer in optimizers:
        refuse_partition_state(optimizer, source.description)
        if layout.startswith("zero") and (kind := whole_tensor_optimizer(optimizer.groups)):
            raise ShardmendError(
                f"{source.located.path} cannot be written as ZeRO: its optimizer, {kind}, needs whole tensors, and "
                "ZeRO would give it flat partitions.",
                "Add --to dcp or --to torch.",
            )
        if layout.startswith("zero") and optimizer_count(optimizer.groups) > 1:
            raise ShardmendError(
                f"{source.located.path} cannot be written as ZeRO: it holds optimizers of different kinds, and an "
                "engine has one.",
                "Add --to dcp or --to torch.",
            )


def _read_config(storage: Storage, path: str) -> dict[str, object]:
    config = read_option_json(storage, path, "--config")
    if not section(config, "zero_optimization"):
        raise ShardmendError(f"{path} is no DeepSpeed config for ZeRO: it has no `zero_optimization`.")
    return config


def _layout(source: Assembled, to: str | None, stated: dict[str, object] | None) -> str:
    engine, path = source.description.engine, source.located.path
    stage = section(stated, "zero_optimization").get("stage")
    if to is None and stated is None and engine and (engine.parallelism or not engine.stage):
        raise ShardmendError(
            f"{path} is {source.description.layout}, which is not written.", "Choose a layout with --to."
        )
    is_whole = source.description.layout.startswith(("torch", "Transformers", "safetensors"))
    layout = to or (f"zero{stage}" if stated else f"zero{engine.stage}" if engine else "torch" if is_whole else "dcp")
    if stated and (layout not in WRITERS or layout != f"zero{stage}"):
        raise ShardmendError(f"--config is for ZeRO stage {stage!r}, so it does not fit {to or 'any layout'}.")
    if layout.startswith("zero") and engine and engine.parallelism in ("expert", "pipeline"):
        raise ShardmendError(
            f"{path} is {engine.parallelism} parallel, and DeepSpeed loads such a model only from files of that kind, "
            "which are not written.",
            "For the whole model and its optimizer, add --to dcp or --to torch.",
        )
    return layout


def _target(source: Assembled, snapshot: Snapshot, layout: str, ranks: int | None) -> tuple[Target, Batch | None]:
    own, before = ranks_of(source), batch_of(source)
    if ranks is None and own is None and layout.startswith("zero"):
        raise ShardmendError(f"{snapshot.path} does not say how many ranks it had.", "Add --ranks.")
    ranks = ranks or own or 1
    batch, replaced = before and before.on(ranks), Files()
    if before and batch and batch.samples != before.samples:
        fitting = [str(n) for n in range(min(2 * ranks, before.samples), 0, -1) if before.samples % n == 0][:4]
        message = (
            f"The global batch of {before.samples:,} does not divide among {counted(ranks, 'rank')}. At "
            f"{batch.samples:,}, a step "
            "means other samples, so the place in the data and the schedule shift."
        )
        snapshot.findings.append(
            catalogue.RESUME_SETTING(message, snapshot.path, fix=f"It divides among {', '.join(fitting)} ranks.")
        )
    if before and batch and snapshot.loop == "trainer" and batch.micro_batch != before.micro_batch:
        # The Trainer may take its batch size from here, whatever its arguments say.
        state = read_json(source.storage, join(source.located.home, "trainer_state.json"))
        replaced["trainer_state.json"] = [json_bytes(state | {"train_batch_size": batch.micro_batch})]
    return Target(layout, ranks, batch, ranks == own, replaced), before


def _keep_own_names(source: Assembled, snapshot: Snapshot, layout: str) -> None:
    """Without `--to`, the source's own loader is meant."""
    snapshot.is_full_fsdp = FSDP_FULL in source.located.weights[0].names
    if snapshot.loop is None or "rank" in source.description.layout:
        message = (
            f"It is written as {'DCP' if layout == 'dcp' else 'torch files'}, under names that the source's own "
            "loader may not look for."
        )
        snapshot.findings.append(catalogue.RESUME_SETTING(message, snapshot.path))


def _adapt(source: Assembled, snapshot: Snapshot, target: Target, stated: dict[str, object] | None) -> None:
    """Make the snapshot that of the job that will resume."""
    saved_scheduler = snapshot.extras.get("lr_scheduler")
    regrouping.follow_accelerate(snapshot, ranks_of(source), target.ranks)
    if not target.layout.startswith("zero"):
        _adapt_to_torch(source, snapshot, target.layout)
        return
    _set_config(snapshot, target, stated)
    _adapt_to_zero(source, snapshot, int(target.layout[-1]))
    if snapshot.loop and snapshot.extras.get("lr_scheduler") is not saved_scheduler:
        target.replaced.update(torch_file(scheduler_file(snapshot), snapshot.extras["lr_scheduler"]))


def _adapt_to_torch(source: Assembled, snapshot: Snapshot, layout: str) -> None:
    if snapshot.engine is None:
        snapshot.optimizer_class = noted_optimizer_class(source)
        return
    regrouping.record_adam_mode(snapshot)
    regrouping.warn_of_other_adam(snapshot)
    if snapshot.loop == "trainer":
        if kind := settings.optimizer_type(snapshot.engine.config):
            regrouping.split_group(snapshot, kind, source.config)
        else:
            regrouping.restore_dropped_group(snapshot, source.config)
    regrouping.leave_deepspeed_scheduler(snapshot)
    if layout == "torch":
        regrouping.warn_of_frozen_members(snapshot)


def _set_config(snapshot: Snapshot, target: Target, stated: dict[str, object] | None) -> None:
    """Give the snapshot the DeepSpeed config of the job that will resume."""
    config = snapshot.config = dict(snapshot.config if stated is None else stated)
    snapshot.is_config_named = stated is not None
    config["zero_optimization"] = section(config, "zero_optimization") | {"stage": int(target.layout[-1])}
    for key in ("bf16", "fp16"):
        if snapshot.engine and section(config, key).get("enabled") == "auto":  # the Trainer fills it in as before
            config[key] = section(config, key) | {"enabled": section(snapshot.engine.config, key).get("enabled", False)}
    if snapshot.engine and snapshot.engine.parallelism:
        config.pop("tensor_parallel", None)
        message = "The weights are whole again. Resume without `tensor_parallel` in the config."
        snapshot.findings.append(catalogue.RESUME_SETTING(message, snapshot.path))
    if target.batch:
        config["train_batch_size"] = target.batch.samples
        config["train_micro_batch_size_per_gpu"] = target.batch.micro_batch
        config["gradient_accumulation_steps"] = target.batch.accumulation


def _adapt_to_zero(source: Assembled, snapshot: Snapshot, stage: int) -> None:
    engine = snapshot.engine
    before = engine.config if engine else {}
    changes_optimizer = engine is None or before.get("optimizer") != snapshot.config.get("optimizer")
    if changes_optimizer:
        _change_optimizer(source, snapshot)
    regrouping.record_bias_correction(snapshot)
    if engine is None or bool(before.get("scheduler")) != bool(snapshot.config.get("scheduler")):
        regrouping.leave_deepspeed_scheduler(snapshot)
        regrouping.enter_deepspeed_scheduler(snapshot)
    if engine is None or bool(before.get("optimizer")) != bool(snapshot.config.get("optimizer")):
        regrouping.tell_how_deepspeed_loads(snapshot)
    snapshot.kept_in_fp32 = kept_in_fp32(snapshot, stage, source.config, training_arguments(source))
    if saved_step(source, snapshot.state) is None:
        message = "It does not record its step, and its optimizer counts none. DeepSpeed's global_steps starts from 0."
        snapshot.findings.append(catalogue.RESUME_SETTING(message, snapshot.path))
    taken = optimizer_steps(snapshot.state)
    if snapshot.extras.get("scaler") and taken is not None and taken < snapshot.step:
        snapshot.extras.setdefault("skipped_steps", snapshot.step - taken)


def _change_optimizer(source: Assembled, snapshot: Snapshot) -> None:
    """Fit the groups to a ZeRO job whose config does not build the optimizer as the run's did."""
    if snapshot.engine:
        regrouping.record_adam_mode(snapshot)
    if settings.optimizer_type(snapshot.config):
        regrouping.fit_config_optimizer(snapshot, parameters_in_order(source.description, source.config))
        return
    kind = settings.optimizer_type(snapshot.engine.config) if snapshot.engine else None
    if snapshot.loop == "trainer" and kind:
        regrouping.split_group(snapshot, kind, source.config)
    if snapshot.optimizer_class or noted_optimizer_class(source):
        reason = "the run's optimizer had one group, and the two that the Trainer would build are not proved to fit it"
        raise snapshot.refusal("ZeRO for a config without an optimizer", reason, "Keep `optimizer` in the config.")
