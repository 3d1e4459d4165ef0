"""The targets that DeepSpeed loads: ZeRO stages 1, 2 and 3.

DeepSpeed restores by position, so the state is adapted to the engine that the resumed job's config will build.
"""

from dataclasses import replace

from shardmend.checkpoints.formats import optimizer_kinds
from shardmend.checkpoints.formats.deepspeed.writer import write_zero
from shardmend.checkpoints.formats.schedule_state import schedulers_in
from shardmend.checkpoints.formats.torch_targets import extras_of
from shardmend.checkpoints.formats.training_state import Files, TrainingState
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.optimizer import parameters_in_order
from shardmend.checkpoints.loading.run_settings import read_training_arguments
from shardmend.checkpoints.resharding import adaptation, resume_call
from shardmend.checkpoints.resharding.adaptation import Target, with_advice, with_scheduler
from shardmend.checkpoints.resharding.extraction import optimizer_steps, saved_step
from shardmend.checkpoints.resharding.resume_call import ResumeCall
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_names
from shardmend.frameworks import deepspeed_config, trainer
from shardmend.frameworks.batch import Batch
from shardmend.frameworks.deepspeed_config import lookup, section
from shardmend.frameworks.releases import parse_version
from shardmend.frameworks.saved_state import LIGHTNING_KEY, find_scheduler_state
from shardmend.models import fp32_modules
from shardmend.tensors.dtypes import BFLOAT16, FLOAT32, DType
from shardmend.tensors.optimizer import OptimizerState, ParamGroup

_FIRST_TO_KEEP_FP32 = (0, 19, 8)
"""The first release of DeepSpeed that keeps some parameters in fp32 while the others train in 16 bits."""


class ZeroTarget(Target):
    """One stage of ZeRO, with no other kind of parallelism."""

    zero_stage: int

    def __init__(self, stage: int) -> None:
        self.name, self.label, self.zero_stage = f"zero{stage}", f"DeepSpeed ZeRO-{stage}", stage

    def refuse_unsupported(self, source: LoadedCheckpoint, optimizer: OptimizerState) -> None:
        engine = source.metadata.training.engine
        if engine and engine.parallelism in ("expert", "pipeline"):
            reason = f"DeepSpeed loads its {engine.parallelism} parallel model only from files of that kind"
        elif kind := optimizer_kinds.whole_tensor_optimizer(optimizer.groups):
            reason = f"its optimizer, {kind}, needs whole tensors, and ZeRO would give it flat partitions"
        elif optimizer_kinds.optimizer_count(optimizer.groups) > 1:
            reason = "it holds optimizers of different kinds, and a DeepSpeed engine has only one"
        else:
            return
        raise ShardmendError(f"{source.paths.path} cannot be written as ZeRO: {reason}.", "Add --to dcp or --to torch.")

    def adapt(self, training: TrainingState, source: LoadedCheckpoint, batch: Batch | None) -> TrainingState:
        engine = training.engine
        if engine is None and (count := len(schedulers_in(training.extras))) > 1:
            reason = f"it has {count} schedulers, and a DeepSpeed engine has only one"
            raise training.refusal("ZeRO", reason, adaptation.RESUME_HINT)
        training = _complete_config(training, self.zero_stage, batch)
        if not training.has_user_config:
            training = replace(training, overrides_learning_rates=resume_call.has_overridden_rates(source))
        config = training.config
        if engine is None or engine.config.get("optimizer") != config.get("optimizer"):
            training = _change_optimizer(training, source)
        training = adaptation.with_adam_defaults(training, _bias_correction_default)
        if engine is None or bool(engine.config.get("scheduler")) != bool(config.get("scheduler")):
            training = _change_scheduler(training)
        if engine is None or bool(engine.config.get("optimizer")) != bool(config.get("optimizer")):
            training = _explain_positions(training)
        training = replace(training, kept_in_fp32=_parameters_kept_in_fp32(training, self.zero_stage, source))
        if saved_step(source, training.state) is None:
            message = (
                "Neither the checkpoint nor its optimizer records a step, so DeepSpeed's global_steps starts at 0."
            )
            training = with_advice(training, message)
        steps_taken = optimizer_steps(training.state)
        if training.extras.get("scaler") and steps_taken is not None and steps_taken < training.step:
            skipped_steps = training.extras.get("skipped_steps", training.step - steps_taken)
            training = replace(training, extras=training.extras | {"skipped_steps": skipped_steps})
        return training

    def lay_out(self, training: TrainingState, ranks: int) -> Files:
        return write_zero(self.zero_stage, training, ranks)

    def resume_call(self, training: TrainingState, path: str) -> ResumeCall:
        engine, extras = training.engine, extras_of(training)
        if training.loop == "trainer":
            rates = deepspeed_config.scheduler_rates(training.config) if training.overrides_learning_rates else {}
            return ResumeCall("trainer", path, config_rates=tuple(rates.items()))
        if LIGHTNING_KEY in extras:
            return ResumeCall("lightning", path)
        argument = resume_call.module_load_argument(engine, self.zero_stage) if engine else None
        if argument is None and training.omits_frozen:
            argument = resume_call.ALLOW_MISSING_KEYS
        has_scheduler = "lr_scheduler" in extras or (engine is not None and not training.has_user_config)
        loader = training.loop or "deepspeed"
        return ResumeCall(loader, path, model_argument=argument, scheduler_count=int(has_scheduler))


def _complete_config(training: TrainingState, stage: int, batch: Batch | None) -> TrainingState:
    config, engine = dict(training.config), training.engine
    config["zero_optimization"] = section(config, "zero_optimization") | {"stage": stage}
    for key in ("bf16", "fp16"):
        if engine and lookup(config, f"{key}.enabled") == "auto":  # the Trainer will fill it in as before
            config[key] = section(config, key) | {"enabled": section(engine.config, key).get("enabled", False)}
    if engine and engine.parallelism:
        config.pop("tensor_parallel", None)
        training = with_advice(training, "The weights are whole again. Resume without `tensor_parallel` in the config.")
    if batch:
        config |= deepspeed_config.batch_settings(batch)
    return replace(training, config=config)


def _change_optimizer(training: TrainingState, source: LoadedCheckpoint) -> TrainingState:
    """Adapt the groups to a config that does not build the optimizer as the run's did."""
    training = adaptation.add_adam_mode(training)
    if new_type := deepspeed_config.optimizer_type(training.config):
        for group in training.groups:
            if reason := _difference_from_config(training, group):
                raise _config_optimizer_error(training, reason)
        if training.loop == "trainer" and new_type != "muon":
            return _join_groups(training, source)
        return training
    old_type = deepspeed_config.optimizer_type(training.engine.config) if training.engine else None
    if training.loop == "trainer" and old_type:
        training = adaptation.split_for_trainer(training, old_type, source.config)
    if training.optimizer_class or resume_call.recorded_optimizer_class(source):
        reason = "the run's optimizer had one parameter group, and the Trainer's two are not proved to match it"
        raise training.refusal("ZeRO for a config without an optimizer", reason, "Keep `optimizer` in the config.")
    return training


def _config_optimizer_error(training: TrainingState, reason: str) -> ShardmendError:
    fix = "Remove `optimizer` from the config, so that the script's own is used."
    return training.refusal("ZeRO for the optimizer in the config", reason, fix)


def _difference_from_config(training: TrainingState, group: ParamGroup) -> str | None:
    """Return how the config's optimizer would step differently from the run's, in a way that loading cannot set."""
    config, settings = training.config, group.settings
    if not settings or not group.members:
        return None
    if (deepspeed_config.optimizer_type(config) == "muon") != optimizer_kinds.is_deepspeed_muon(settings):
        return "either that optimizer or the run's is DeepSpeed's Muon, but not both"
    is_decoupled = deepspeed_config.adam_w_mode(config)
    if is_decoupled is None:
        return None
    keys = {key for name in group.members for key in training.state.get(str(name), {})}
    if "betas" not in settings or (keys and keys - {"step", "max_exp_avg_sq"} != {"exp_avg", "exp_avg_sq"}):
        return "that optimizer is an Adam, and the run's was not"
    if adaptation.has_weight_decay(group) and settings.get("decoupled_weight_decay", is_decoupled) != is_decoupled:
        new, old = ("AdamW", "Adam") if is_decoupled else ("Adam", "AdamW")
        return f"that optimizer decays weights like {new}, and the run's did so like {old} (see `adam_w_mode`)"
    features = [key for key in ("amsgrad", "maximize") if settings.get(key)]
    if features and lookup(config, "optimizer.params.torch_adam") is not True:
        return f"the run used {format_names(features)}, which DeepSpeed's own Adam ignores"
    return None


def _join_groups(training: TrainingState, source: LoadedCheckpoint) -> TrainingState:
    """Join the Trainer's groups into the one group of a config's optimizer."""
    groups = [group for group in training.groups if group.members]
    if not groups:
        return training
    first, *others = groups
    differing = {key for other in others for key, value in first.settings.items() if other.settings.get(key) != value}
    if differing:
        reason = f"that optimizer has one parameter group, and the run's differ in {format_names(sorted(differing))}"
        raise _config_optimizer_error(training, reason)
    members = first.members
    if others:
        trained = {name for group in groups for name in group.members}
        members = [name for name in parameters_in_order(source.metadata, source.config) or () if name in trained]
        if len(members) < len(trained):
            reason = "that optimizer has one parameter group, in the model's order, and no file gives that order"
            raise _config_optimizer_error(training, reason)
    return adaptation.with_groups(training, [first._replace(members=members)], training.groups.index(first))


def _bias_correction_default(group: ParamGroup) -> dict[str, object]:
    """Return the setting that DeepSpeed's own Adams read. torch's Adam always corrects, and so does not save it."""
    return {"bias_correction": group.settings.get("correct_bias", True)}


def _change_scheduler(training: TrainingState) -> TrainingState:
    """Put the scheduler's state where DeepSpeed looks for it, with the count that DeepSpeed's own schedulers read."""
    training = adaptation.convert_deepspeed_scheduler(training)
    scheduler = find_scheduler_state(training.extras)
    if section(training.config, "scheduler"):
        entries = scheduler if isinstance(scheduler, dict) else {}
        # The Trainer's scheduler, like DeepSpeed's, does not count a step that the loss scaler skipped.
        count = entries.get("last_epoch") if training.loop == "trainer" else None
        steps = count if type(count) is int else training.step
        scheduler = entries | {"last_batch_iteration": steps - 1}
    elif scheduler is None:
        message = "The checkpoint has no scheduler state. If the engine has a scheduler, it starts from the beginning."
        training = with_advice(training, message, "note")
    return with_scheduler(training, scheduler)


def _explain_positions(training: TrainingState) -> TrainingState:
    """Say what the script and the config have to be like, for a run that was not laid out for them before."""
    sizes = " and ".join(f"{len(group.members):,}" for group in training.groups if group.members)
    message = (
        f"DeepSpeed restores by position. Give the optimizer its old groups, of {sizes} parameters, in that order."
    )
    training = with_advice(training, message, "note" if training.loop == "trainer" else "warning")
    if training.has_user_config:
        return training
    message = "The output is for a DeepSpeed config that does not set sub_group_size, round_robin_gradients or "
    message += "parameter_alignment"
    if training.loop == "trainer":
        message += ", and has no optimizer or scheduler"
    return with_advice(training, f"{message}. For any other config, name it with --config.")


def _parameters_kept_in_fp32(training: TrainingState, stage: int, source: LoadedCheckpoint) -> frozenset[str] | None:
    """Return the parameters that the job will keep in fp32 beside 16-bit ones, or None if it does as the run did.

    ZeRO-3 stores those in sub-groups of their own. The config's `data_types.keep_in_fp32_modules` names them. By
    default the model's class does, as many mixtures of experts do for their routers.
    """
    engine, config = training.engine, training.config
    if engine and (engine.stage == 3) == (stage == 3) and _fp32_settings(engine.config) == _fp32_settings(config):
        return None
    is_old_release = engine is not None and parse_version(engine.version) < _FIRST_TO_KEEP_FP32
    if stage < 3 or is_old_release or deepspeed_config.is_offloaded(config, "param"):
        return frozenset()
    precision = _resumed_precision(training, source)
    if precision == FLOAT32:
        return frozenset()
    patterns, is_fp16 = _stated_fp32_patterns(config), precision != BFLOAT16
    if patterns is None:
        patterns = fp32_modules.family_patterns(source.config, is_fp16=is_fp16)
    is_model_unknown = patterns is None
    if patterns is None:
        patterns = fp32_modules.possible_patterns(training.weights, is_fp16=is_fp16)
    matched = {
        training.weights[name].tied_to or name for name in fp32_modules.matching_names(patterns, training.weights)
    }
    names = [str(name) for group in training.groups for name in group.members if name in matched]
    if names and is_model_unknown:
        raise training.refusal(
            "ZeRO-3",
            f"some models keep {format_names(names, 2)} in fp32, and no config says which model this is",
            "Name the model's config.json with --base, or give --config a DeepSpeed config that lists "
            "data_types.keep_in_fp32_modules, and resume with that.",
        )
    if names and precision is None:
        reason = f"{format_names(names, 2)} would be stored separately in a 16-bit job, and the precision is unknown"
        raise training.refusal("ZeRO-3", reason, "Name a DeepSpeed config that states the precision with --config.")
    return frozenset(names)


def _stated_fp32_patterns(config: deepspeed_config.Config) -> list[str] | None:
    patterns = lookup(config, "data_types.keep_in_fp32_modules")
    return list(map(str, patterns)) if isinstance(patterns, list) else None


def _fp32_settings(config: deepspeed_config.Config) -> tuple[object, ...]:
    is_offloaded = deepspeed_config.is_offloaded(config, "param")
    return deepspeed_config.precision(config), _stated_fp32_patterns(config), is_offloaded


def _resumed_precision(training: TrainingState, source: LoadedCheckpoint) -> DType | None:
    """Return the precision that the job will train in, or None if neither its config nor the Trainer's files say."""
    precision = deepspeed_config.precision(training.config)
    has_config = training.engine is not None or training.has_user_config
    if precision != FLOAT32 or (has_config and not deepspeed_config.is_precision_auto_or_computed(training.config)):
        return precision
    return trainer.training_precision(read_training_arguments(source))
