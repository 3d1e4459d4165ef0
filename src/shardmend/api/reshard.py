"""`reshard`: the same run, in another layout or for another number of ranks."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

from shardmend.checkpoints.checking.next_actions import build_report
from shardmend.checkpoints.checking.verification import verify_checkpoint
from shardmend.checkpoints.formats.optimizer_kinds import optimizer_count, whole_tensor_optimizer
from shardmend.checkpoints.formats.part import MAX_RANKS
from shardmend.checkpoints.formats.targets import WRITERS
from shardmend.checkpoints.formats.torch_state import FSDP_FULL
from shardmend.checkpoints.formats.torch_targets import scheduler_file
from shardmend.checkpoints.formats.training_state import Files, TrainingState, torch_file
from shardmend.checkpoints.loading.auxiliary_files import read_model_config
from shardmend.checkpoints.loading.base_model import find_base
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import PathLike, open_storage
from shardmend.checkpoints.loading.optimizer import parameters_in_order, refuse_partition_state, saved_optimizers
from shardmend.checkpoints.loading.run_settings import count_data_ranks, read_batch, read_training_arguments
from shardmend.checkpoints.recovery.verdict import DamagedCheckpointError, all_findings
from shardmend.checkpoints.resharding import param_groups
from shardmend.checkpoints.resharding.extraction import extract_training_state, optimizer_steps, saved_step
from shardmend.checkpoints.resharding.fp32_parameters import kept_in_fp32
from shardmend.checkpoints.resharding.resume_call import ResumeCall, call_for_output, noted_optimizer_class
from shardmend.checkpoints.resharding.write import Target, write_training_checkpoint
from shardmend.checkpoints.transfer.cluster import on_cluster
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.checkpoints.writing.destination import Destination, refuse_overlap
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_count
from shardmend.frameworks import deepspeed_config
from shardmend.frameworks.batch import Batch
from shardmend.frameworks.deepspeed_config import section
from shardmend.storage.base import Storage, join
from shardmend.storage.text import json_bytes, read_json, read_option_json
from shardmend.tensors.optimizer import OptimizerState


@dataclass(frozen=True)
class ReshardResult:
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
) -> ReshardResult:
    """Write the checkpoint at `src` to the new folder `dst`, so that it resumes as `to` on `ranks` ranks.

    Both default to the source's own. `config` is the DeepSpeed config of the job that will resume, where that is
    not the source's. Raises `DamagedCheckpointError` unless the source is healthy.
    """
    if to is not None and to not in WRITERS:
        raise ShardmendError(f"{to!r} is not one of {', '.join(WRITERS)}.")
    if ranks is not None and not (type(ranks) is int and 1 <= ranks <= MAX_RANKS):
        raise ShardmendError(f"The number of ranks has to be between 1 and {MAX_RANKS:,}.")
    (storage, path), destination = open_storage(src), open_storage(dst)[1]
    with closing(storage), on_cluster(ray):
        base_model = None if base is None else find_base(base, storage)
        inputs = [open_storage(given)[1] for given in (config, base_model and base_model.folder.path) if given]
        stated = None if config is None else _read_config(storage, inputs[0])
        load_options = LoadOptions(
            optimizer=True,
            include_optimizer_state=True,
            progress=progress,
            base_shapes=base_model and base_model.shapes,
            accept=parse_accept(accept),
        )
        checkpoint = load_checkpoint(storage, path, load_options)
        refuse_overlap(checkpoint, path, destination, inputs)
        output = Destination(destination, overwrite, sync)
        output.refuse_occupied()
        source = checkpoint
        damage = checkpoint.damage
        if base_model and not source.config and (found := read_model_config(storage, base_model.folder.path)):
            source = replace(source, config=found[0])
        if not only_errors(all_findings(source.metadata, damage)):  # refuse what can be refused before reading it all
            layout, optimizers = _layout(source, to, stated), saved_optimizers(source, source.storage)
            _refuse_unfit_optimizers(source, optimizers, layout)
        checkpoint = verify_checkpoint(checkpoint, load_options)
        if only_errors(all_findings(checkpoint.metadata, damage)):
            raise DamagedCheckpointError(build_report(checkpoint, was_read=True, key=None))
        training_state = extract_training_state(source, damage.patch(source.storage), optimizers)
        target, before = _target(source, training_state, layout, ranks)
        if to is None and not layout.startswith("zero"):
            _keep_own_names(source, training_state, layout)
        if training_state.engine is None:
            param_groups.name_scheduler_and_scaler(training_state, layout)
        if not optimizers[0].has_groups:
            param_groups.check_inferred_groups(training_state)
        _adapt(source, training_state, target, stated)
        written = write_training_checkpoint(checkpoint, training_state, target, output, progress)
    origin = written.source, written.layout, written.step, written.world_size
    made = written.files, written.size_bytes, written.labels
    resume = call_for_output(training_state, layout, destination)
    return ReshardResult(
        destination,
        layout,
        target.ranks,
        *origin,
        *made,
        target.batch,
        before,
        training_state.loop,
        written.findings,
        resume,
    )


def _refuse_unfit_optimizers(checkpoint: LoadedCheckpoint, optimizers: list[OptimizerState], layout: str) -> None:
    for optimizer in optimizers:
        refuse_partition_state(optimizer, checkpoint.metadata)
        if layout.startswith("zero") and (kind := whole_tensor_optimizer(optimizer.groups)):
            raise ShardmendError(
                f"{checkpoint.paths.path} cannot be written as ZeRO: its optimizer, {kind}, needs whole tensors, and "
                "ZeRO would give it flat partitions.",
                "Add --to dcp or --to torch.",
            )
        if layout.startswith("zero") and optimizer_count(optimizer.groups) > 1:
            raise ShardmendError(
                f"{checkpoint.paths.path} cannot be written as ZeRO: it holds optimizers of different kinds, and an "
                "engine has one.",
                "Add --to dcp or --to torch.",
            )


def _read_config(storage: Storage, path: str) -> dict[str, object]:
    config = read_option_json(storage, path, "--config")
    if not section(config, "zero_optimization"):
        raise ShardmendError(f"{path} is no DeepSpeed config for ZeRO: it has no `zero_optimization`.")
    return config


def _layout(checkpoint: LoadedCheckpoint, to: str | None, stated: dict[str, object] | None) -> str:
    engine, path = checkpoint.metadata.training.engine, checkpoint.paths.path
    stage = section(stated, "zero_optimization").get("stage")
    if to is None and stated is None and engine and (engine.parallelism or not engine.stage):
        raise ShardmendError(
            f"{path} is {checkpoint.metadata.layout.label}, which is not written.", "Choose a layout with --to."
        )
    is_whole = not checkpoint.metadata.layout.is_sharded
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


def _target(
    checkpoint: LoadedCheckpoint, training_state: TrainingState, layout: str, ranks: int | None
) -> tuple[Target, Batch | None]:
    own, before = count_data_ranks(checkpoint), read_batch(checkpoint)
    if ranks is None and own is None and layout.startswith("zero"):
        raise ShardmendError(f"{training_state.path} does not say how many ranks it had.", "Add --ranks.")
    ranks = ranks or own or 1
    batch, replaced = before and before.on(ranks), Files()
    if before and batch and batch.samples != before.samples:
        fitting = [str(n) for n in range(min(2 * ranks, before.samples), 0, -1) if before.samples % n == 0][:4]
        message = (
            f"The global batch of {before.samples:,} does not divide among {format_count(ranks, 'rank')}. At "
            f"{batch.samples:,}, a step "
            "means other samples, so the place in the data and the schedule shift."
        )
        training_state.findings.append(
            catalogue.RESUME_SETTING(message, training_state.path, fix=f"It divides among {', '.join(fitting)} ranks.")
        )
    if before and batch and training_state.loop == "trainer" and batch.micro_batch != before.micro_batch:
        # The Trainer may take its batch size from here, whatever its arguments say.
        state = read_json(checkpoint.storage, join(checkpoint.paths.home, "trainer_state.json"))
        replaced["trainer_state.json"] = [json_bytes(state | {"train_batch_size": batch.micro_batch})]
    return Target(layout, ranks, batch, ranks == own, replaced), before


def _keep_own_names(checkpoint: LoadedCheckpoint, training_state: TrainingState, layout: str) -> None:
    """Without `--to`, the source's own loader is meant."""
    training_state.is_full_fsdp = FSDP_FULL in checkpoint.paths.weights[0].names
    if training_state.loop is None or checkpoint.metadata.layout.has_custom_file_names:
        message = (
            f"It is written as {'DCP' if layout == 'dcp' else 'torch files'}, under names that the source's own "
            "loader may not look for."
        )
        training_state.findings.append(catalogue.RESUME_SETTING(message, training_state.path))


def _adapt(
    checkpoint: LoadedCheckpoint, training_state: TrainingState, target: Target, stated: dict[str, object] | None
) -> None:
    """Make the snapshot that of the job that will resume."""
    saved_scheduler = training_state.extras.get("lr_scheduler")
    param_groups.follow_accelerate(training_state, count_data_ranks(checkpoint), target.ranks)
    if not target.layout.startswith("zero"):
        _adapt_to_torch(checkpoint, training_state, target.layout)
        return
    _set_config(training_state, target, stated)
    _adapt_to_zero(checkpoint, training_state, int(target.layout[-1]))
    if training_state.loop and training_state.extras.get("lr_scheduler") is not saved_scheduler:
        target.replaced.update(torch_file(scheduler_file(training_state), training_state.extras["lr_scheduler"]))


def _adapt_to_torch(checkpoint: LoadedCheckpoint, training_state: TrainingState, layout: str) -> None:
    if training_state.engine is None:
        training_state.optimizer_class = noted_optimizer_class(checkpoint)
        return
    param_groups.record_adam_mode(training_state)
    param_groups.warn_of_other_adam(training_state)
    if training_state.loop == "trainer":
        if kind := deepspeed_config.optimizer_type(training_state.engine.config):
            param_groups.split_group(training_state, kind, checkpoint.config)
        else:
            param_groups.restore_dropped_group(training_state, checkpoint.config)
    param_groups.leave_deepspeed_scheduler(training_state)
    if layout == "torch":
        param_groups.warn_of_frozen_members(training_state)


def _set_config(training_state: TrainingState, target: Target, stated: dict[str, object] | None) -> None:
    """Give the snapshot the DeepSpeed config of the job that will resume."""
    config = training_state.config = dict(training_state.config if stated is None else stated)
    training_state.is_config_named = stated is not None
    config["zero_optimization"] = section(config, "zero_optimization") | {"stage": int(target.layout[-1])}
    for key in ("bf16", "fp16"):
        if training_state.engine and section(config, key).get("enabled") == "auto":  # the Trainer fills it in as before
            config[key] = section(config, key) | {
                "enabled": section(training_state.engine.config, key).get("enabled", False)
            }
    if training_state.engine and training_state.engine.parallelism:
        config.pop("tensor_parallel", None)
        message = "The weights are whole again. Resume without `tensor_parallel` in the config."
        training_state.findings.append(catalogue.RESUME_SETTING(message, training_state.path))
    if target.batch:
        config["train_batch_size"] = target.batch.samples
        config["train_micro_batch_size_per_gpu"] = target.batch.micro_batch
        config["gradient_accumulation_steps"] = target.batch.accumulation


def _adapt_to_zero(checkpoint: LoadedCheckpoint, training_state: TrainingState, stage: int) -> None:
    engine = training_state.engine
    before = engine.config if engine else {}
    changes_optimizer = engine is None or before.get("optimizer") != training_state.config.get("optimizer")
    if changes_optimizer:
        _change_optimizer(checkpoint, training_state)
    param_groups.record_bias_correction(training_state)
    if engine is None or bool(before.get("scheduler")) != bool(training_state.config.get("scheduler")):
        param_groups.leave_deepspeed_scheduler(training_state)
        param_groups.enter_deepspeed_scheduler(training_state)
    if engine is None or bool(before.get("optimizer")) != bool(training_state.config.get("optimizer")):
        param_groups.tell_how_deepspeed_loads(training_state)
    training_state.kept_in_fp32 = kept_in_fp32(
        training_state, stage, checkpoint.config, read_training_arguments(checkpoint)
    )
    if saved_step(checkpoint, training_state.state) is None:
        message = "It does not record its step, and its optimizer counts none. DeepSpeed's global_steps starts from 0."
        training_state.findings.append(catalogue.RESUME_SETTING(message, training_state.path))
    taken = optimizer_steps(training_state.state)
    if training_state.extras.get("scaler") and taken is not None and taken < training_state.step:
        training_state.extras.setdefault("skipped_steps", training_state.step - taken)


def _change_optimizer(checkpoint: LoadedCheckpoint, training_state: TrainingState) -> None:
    """Fit the groups to a ZeRO job whose config does not build the optimizer as the run's did."""
    if training_state.engine:
        param_groups.record_adam_mode(training_state)
    if deepspeed_config.optimizer_type(training_state.config):
        param_groups.fit_config_optimizer(training_state, parameters_in_order(checkpoint.metadata, checkpoint.config))
        return
    kind = deepspeed_config.optimizer_type(training_state.engine.config) if training_state.engine else None
    if training_state.loop == "trainer" and kind:
        param_groups.split_group(training_state, kind, checkpoint.config)
    if training_state.optimizer_class or noted_optimizer_class(checkpoint):
        reason = "the run's optimizer had one group, and the two that the Trainer would build are not proved to fit it"
        raise training_state.refusal(
            "ZeRO for a config without an optimizer", reason, "Keep `optimizer` in the config."
        )
