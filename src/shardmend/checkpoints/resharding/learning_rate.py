"""Scaling the learning rate of the rest of a run.

A resume restores the rate from three places: the optimizer's groups, torch's schedulers and, for DeepSpeed's own
schedulers, the config. Every known schedule is proportional to the rates that it holds, so scaling them all scales
each later step. A schedule that is not known to be is refused.
"""

import math
import os
from dataclasses import replace
from typing import Any

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchOpener
from shardmend.checkpoints.formats.schedule_state import schedulers_in
from shardmend.checkpoints.formats.state_extraction import extract_state
from shardmend.checkpoints.formats.training_state import Files, TrainingState, for_pickling, torch_file
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.optimizer import read_scalars
from shardmend.checkpoints.resharding.adaptation import Target, with_advice
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import shorten
from shardmend.frameworks import deepspeed_config
from shardmend.tensors.optimizer import ParamGroup, Scalar, as_number

_GROUP_RATES = frozenset({"lr", "initial_lr", "max_lr", "min_lr", "swa_lr"})
_SCHEDULER_RATES = frozenset(
    {"base_lrs", "_last_lr", "_init_lrs", "min_lrs", "max_lrs", "default_min_lr", "eta_min", "eps"}
)
"""What torch's and Transformers' schedulers save in units of the rate. `eps` is the smallest change that they make."""
_SCHEDULER_SHAPE = frozenset(
    {"gamma", "factor", "start_factor", "end_factor", "power", "step_ratio", "lr_lambdas", "_scale_fn_custom"}
    | {"last_epoch", "step_size", "total_size", "total_iters", "total_steps", "milestones", "_milestones"}
    | {"T_max", "T_cur", "_schedule_phases", "anneal_func", "base_momentums", "max_momentums"}
    | {"best", "mode_worse", "threshold", "_streaming_avg"}
)
"""Their other entries that may hold more than integers and text."""
_OWN_STEP_SIZES = {"relative_step": "Adafactor with relative_step", "etas": "Rprop", "lambd": "ASGD"}
"""The optimizers that do not step by their groups' `lr`, by the setting that shows it."""
_SCHEDULER_FILES = ("scheduler", "lr_scheduler", "custom_checkpoint", "meta")
"""How the names start of the files that a reshard copies, and that may hold a scheduler."""
_MAX_DEPTH = 8
_SET_IN_SCRIPT = "Change the learning rate in the training script, and resume from the checkpoint as it is."


def scale_learning_rate(
    training: TrainingState, source: LoadedCheckpoint, target: Target, scale: float
) -> tuple[TrainingState, Files]:
    """Return an adapted state with its rates times `scale`, and new contents for the source's scheduler files."""
    scaler = _RateScaler(source, scale)
    scaled = replace(
        training, groups=list(map(scaler.scale_group, training.groups)), extras=scaler.scale_within(training.extras)
    )
    files, schedulers = scaler.scale_files(), schedulers_in(training.extras)
    engine_scheduler = training.extras.get("lr_scheduler")
    if isinstance(engine_scheduler, dict) and "last_batch_iteration" in engine_scheduler:
        is_built_from_config = deepspeed_config.has_own_scheduler(training.config)
        if (target.zero_stage and is_built_from_config) or not _holds_rates(engine_scheduler):
            return _scale_config(scaled, target, scaler), files
    if not all(map(_holds_rates, schedulers)):
        raise scaler.refusal("its scheduler does not save its base rates, and would overwrite the new rate")
    if schedulers or files:
        return scaled, files
    if any("initial_lr" in group.settings for group in training.groups):
        raise scaler.refusal("the run had a scheduler whose state was not saved, and that would overwrite the new rate")
    message = "The checkpoint has no scheduler, so only the optimizer holds the new rate."
    return with_advice(scaled, message, fix="If your loop sets the rate at each step, scale it there too."), files


def _holds_rates(state: object) -> bool:
    """Return whether this is the state of a scheduler that restores its rates, or of a chain of schedulers."""
    return isinstance(state, dict) and any(key in state for key in ("base_lrs", "min_lrs", "_schedulers"))


def _cannot_be_rate(value: object) -> bool:
    """Return whether a value is unaffected by the scale: a count, a flag, text, zero, or a flat list of those."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(item is None or isinstance(item, (int, str)) or item == 0 for item in items)


class _RateScaler:
    """Makes scaled copies of saved values. A value that holds no rate is returned as the same object."""

    def __init__(self, source: LoadedCheckpoint, scale: float) -> None:
        self._source, self.scale = source, scale
        self._storage = source.damage.patch(source.storage)
        self._copies: dict[int, tuple[object, object]] = {}  # keeping the original keeps its id unique

    def refusal(self, reason: str, fix: str = _SET_IN_SCRIPT) -> ShardmendError:
        return ShardmendError(f"The learning rate of {self._source.paths.path} cannot be scaled: {reason}.", fix)

    def scale_group(self, group: ParamGroup) -> ParamGroup:
        for key, name in _OWN_STEP_SIZES.items():
            if group.settings.get(key):
                raise self.refusal(f"its optimizer, {name}, keeps its own step sizes", "Resume with a new optimizer.")
        if as_number(group.settings.get("lr")) is None:
            raise self.refusal("its optimizer's state does not include the rate")
        rates = {key: self.scale_rate(group.settings[key]) for key in group.settings.keys() & _GROUP_RATES}
        return group._replace(settings=group.settings | rates)

    def scale_rate(self, rate: object) -> object:
        if isinstance(rate, Scalar):
            return replace(rate, value=rate.value * self.scale)
        if isinstance(rate, (int, float)):
            return rate * self.scale
        if rate is not None:
            raise self.refusal("one of its rates is not a number")
        return None

    def scale_files(self) -> Files:
        """Return the files beside the weights that hold a scheduler. The Trainer and Accelerate load these last."""
        files = Files()
        for part in self._source.paths.support:
            if os.path.basename(part.path).startswith(_SCHEDULER_FILES):
                with checked.parsing(part.path):
                    file = TorchOpener(self._storage).open(part.path)
                    state = extract_state(file, file.value)
                if (scaled := self.scale_within(state)) is not state:
                    files |= torch_file(os.path.relpath(part.path, self._source.paths.home), scaled)
        return files

    def scale_within(self, node: Any, depth: int = 0) -> Any:
        """Scale every scheduler in a nested state."""
        if not isinstance(node, (dict, list)) or depth > _MAX_DEPTH:
            return node
        if id(node) not in self._copies:
            scaled = node
            if _holds_rates(node):
                scaled = {key: self._scale_entry(key, value, depth) for key, value in dict(node).items()}
            else:
                old = node if isinstance(node, dict) else dict(enumerate(node))
                new = {key: self.scale_within(item, depth + 1) for key, item in old.items()}
                if any(new[key] is not old[key] for key in old):
                    scaled = new if isinstance(node, dict) else list(new.values())
            self._copies[id(node)] = node, scaled
        return self._copies[id(node)][1]

    def _scale_entry(self, key: object, value: Any, depth: int) -> object:
        if key in _SCHEDULER_RATES:
            is_list = type(value) in (list, tuple)
            saved = {f"{key}[{index}]": rate for index, rate in enumerate(value if is_list else [value])}
            rates = read_scalars(self._storage, self._source.paths.path, saved, saved)
            scaled = list(for_pickling({name: self.scale_rate(rate) for name, rate in rates.items()}).values())
            return scaled if is_list else scaled[0]
        if key in _SCHEDULER_SHAPE or _cannot_be_rate(value):
            return value
        if (nested := self.scale_within(value, depth + 1)) is not value:
            return nested
        reason = f"its scheduler is a custom one, and nothing shows whether its {shorten(str(key), 40)!r} is a rate"
        fix = "Resume from the checkpoint as it is, and change the scheduler's rates after its state is loaded."
        raise self.refusal(reason, fix)


def _scale_config(training: TrainingState, target: Target, scaler: _RateScaler) -> TrainingState:
    """Scale one of DeepSpeed's own schedulers, which saves only its step and takes its rates from the config."""
    run_config = training.engine.config if training.engine else {}
    scheduler_type = deepspeed_config.lookup(run_config, "scheduler.type")
    rates = deepspeed_config.scheduler_rates(run_config)
    is_same = target.zero_stage and deepspeed_config.lookup(training.config, "scheduler.type") == scheduler_type
    if not is_same or not rates:
        raise scaler.refusal("DeepSpeed's scheduler saves only its step, so the resumed job sets the rate by itself")
    rates = {key: float(f"{rate * scaler.scale:.12g}") for key, rate in rates.items()}
    stated = deepspeed_config.scheduler_rates(training.config)
    if stated.keys() == rates.keys() and all(math.isclose(stated[key], rates[key]) for key in rates):
        return training
    reason = f"DeepSpeed's {scheduler_type} takes its rates from the config, and not from the checkpoint"
    if training.loop != "trainer":
        edits = " and ".join(f"{key} to {rate!r}" for key, rate in rates.items())
        raise scaler.refusal(reason, f"Set {edits} in the DeepSpeed config, and name that config with --config.")
    config = dict(training.config)
    for key, rate in rates.items():
        name, _, parameter = key.split(".")
        parameters = deepspeed_config.section(deepspeed_config.section(config, name), "params") | {parameter: rate}
        config[name] = deepspeed_config.section(config, name) | {"params": parameters}
    fix = "Run the whole Resume line, which sets the new rates in the config, and do so at every later restart too."
    return with_advice(replace(training, config=config, overrides_rates=True), f"{reason}.", fix=fix)
