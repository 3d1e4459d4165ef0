"""Scaling the learning rate of the rest of a run.

A resume restores the rate from three places: the optimizer's groups, torch's schedulers and, for DeepSpeed's own
schedulers, the config. Every known schedule is proportional to the rates that it holds, so scaling them all scales
each later step. A schedule that is not known to be is refused.
"""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchOpener
from shardmend.checkpoints.formats.schedule_state import schedulers_in
from shardmend.checkpoints.formats.state_extraction import extract_state
from shardmend.checkpoints.formats.torch_state import EXTRAS_FILE
from shardmend.checkpoints.formats.training_state import Files, TrainingState, for_pickling, torch_file
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.optimizer import read_scalars
from shardmend.checkpoints.resharding.adaptation import Target, with_advice
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import shorten
from shardmend.frameworks import deepspeed_config
from shardmend.tensors.optimizer import Scalar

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


class ScaledFiles(NamedTuple):
    """New contents for those of a checkpoint's files that hold a learning rate."""

    files: Files
    group_settings: list[dict[str, object]]
    findings: list[Finding]


def scale_own_files(source: LoadedCheckpoint, scale: float) -> ScaledFiles:
    """Scale the rates in an unsharded checkpoint's torch files. This works for any optimizer and any model."""
    scaler, training = _RateScaler(source, scale), source.metadata.training
    paths = [optimizer.file for optimizer in training.optimizers] + _scheduler_files(source)
    paths += [part.path for part in source.paths.state_parts if os.path.basename(part.path) == EXTRAS_FILE]
    files = scaler.scale_files(paths)
    if not scaler.group_settings:
        raise scaler.refusal("its optimizer's state does not include the rate")
    findings = scaler.check_schedulers(training.extras)
    for name in map(os.path.basename, paths):  # Accelerate numbers the files of further schedulers
        if name.startswith("scheduler_") and name not in files:
            raise scaler.refusal(f"the scheduler in {name} does not save its base rates")
    return ScaledFiles(files, scaler.group_settings, findings)


def scale_training_state(
    training: TrainingState, source: LoadedCheckpoint, target: Target, scale: float
) -> tuple[TrainingState, Files]:
    """Return an adapted state with its rates times `scale`, and new contents for the source's scheduler files."""
    scaler = _RateScaler(source, scale)
    groups = [group._replace(settings=scaler.scale_group(group.settings)) for group in training.groups]
    scaled = replace(training, groups=groups, extras=scaler.scale_within(training.extras))
    files, scheduler = scaler.scale_files(_scheduler_files(source)), training.extras.get("lr_scheduler")
    if isinstance(scheduler, dict) and "last_batch_iteration" in scheduler:
        is_built_from_config = target.zero_stage and deepspeed_config.has_own_scheduler(training.config)
        if is_built_from_config or not _holds_rates(scheduler):
            return _scale_config(scaled, target, scaler), files
    return replace(scaled, findings=training.findings + scaler.check_schedulers(training.extras)), files


def _scheduler_files(source: LoadedCheckpoint) -> list[str]:
    return [part.path for part in source.paths.state_parts if os.path.basename(part.path).startswith(_SCHEDULER_FILES)]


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
        self.scale = scale
        self.group_settings: list[dict[str, object]] = []
        """The new settings of each parameter group that has been scaled."""
        self._paths, self._storage = source.paths, source.damage.overlay(source.storage)
        self._has_scaled_scheduler = False
        self._copies: dict[int, tuple[object, object]] = {}  # keeping the original keeps its id unique

    def refusal(self, reason: str, fix: str = _SET_IN_SCRIPT) -> ShardmendError:
        return ShardmendError(f"The learning rate of {self._paths.path} cannot be scaled: {reason}.", fix)

    def check_schedulers(self, extras: Mapping[str, object]) -> list[Finding]:
        """Raise if the run has a scheduler that was not scaled, and warn if it seems to have none."""
        if not all(map(_holds_rates, schedulers_in(extras))):
            raise self.refusal("its scheduler does not save its base rates, and would overwrite the new rate")
        if self._has_scaled_scheduler:
            return []
        if any(settings.get("initial_lr") is not None for settings in self.group_settings):
            raise self.refusal("the run had a scheduler whose state was not saved, and that would overwrite the rate")
        message = "The checkpoint has no scheduler, so only the optimizer holds the new rate."
        fix = "If your loop sets the rate at each step, scale it there too."
        return [catalogue.RESUME_SETTING(message, self._paths.path, fix=fix)]

    def scale_files(self, paths: Iterable[str]) -> Files:
        """Return new contents for those of these torch files that hold a rate."""
        files = Files()
        for path in dict.fromkeys(paths):
            with checked.parsing(path):
                file = TorchOpener(self._storage).open(path)
                state = extract_state(file, file.value)
            if (scaled := self.scale_within(state)) is not state:
                files |= torch_file(os.path.relpath(path, self._paths.folder), scaled)
        return files

    def scale_within(self, node: Any, depth: int = 0) -> Any:
        """Scale every optimizer and scheduler in a nested state."""
        if not isinstance(node, (dict, list)) or depth > _MAX_DEPTH:
            return node
        if id(node) not in self._copies:
            self._copies[id(node)] = node, self._scale_container(node, depth)
        return self._copies[id(node)][1]

    def scale_group(self, settings: dict[str, object]) -> dict[str, object]:
        for key, name in _OWN_STEP_SIZES.items():
            if settings.get(key):
                raise self.refusal(f"its optimizer, {name}, keeps its own step sizes", "Resume with a new optimizer.")
        if settings.get("lr") is None:
            raise self.refusal("its optimizer's state does not include the rate")
        scaled = settings | {key: self._scale_rate(key, settings[key]) for key in settings.keys() & _GROUP_RATES}
        self.group_settings.append(scaled)
        return scaled

    def _scale_container(self, node: Any, depth: int) -> object:
        if _holds_rates(node):
            self._has_scaled_scheduler = True
            return {key: self._scale_scheduler_entry(key, value, depth) for key, value in node.items()}
        if isinstance(node, dict) and isinstance(groups := node.get("param_groups"), list):
            return node | {"param_groups": [for_pickling(self.scale_group(group)) for group in groups]}
        old = node if isinstance(node, dict) else dict(enumerate(node))
        new = {key: self.scale_within(item, depth + 1) for key, item in old.items()}
        if all(new[key] is old[key] for key in old):
            return node
        return new if isinstance(node, dict) else list(new.values())

    def _scale_scheduler_entry(self, key: Any, value: Any, depth: int) -> object:
        if key in _SCHEDULER_RATES:
            is_list = type(value) in (list, tuple)
            rates = [for_pickling({key: self._scale_rate(key, one)})[key] for one in (value if is_list else [value])]
            return rates if is_list else rates[0]
        if key in _SCHEDULER_SHAPE or _cannot_be_rate(value):
            return value
        if (nested := self.scale_within(value, depth + 1)) is not value:
            return nested
        reason = f"its scheduler is a custom one, and nothing shows whether its {shorten(str(key), 40)!r} is a rate"
        raise self.refusal(reason, "Resume from it as it is, and change the scheduler's rates after they are loaded.")

    def _scale_rate(self, key: str, saved: object) -> object:
        rate = read_scalars(self._storage, self._paths.path, {key: saved}, [key])[key]
        if isinstance(rate, Scalar):
            return replace(rate, value=rate.value * self.scale)
        if isinstance(rate, (int, float)):
            return rate * self.scale
        if rate is not None:
            raise self.refusal(f"its {key!r} is not a plain number")
        return None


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
        raise scaler.refusal(
            reason, f"Set {edits} in the DeepSpeed config, and give `reshard` that file with --config."
        )
    config = dict(training.config)
    for key, rate in rates.items():
        name, _, parameter = key.split(".")
        parameters = deepspeed_config.section(deepspeed_config.section(config, name), "params") | {parameter: rate}
        config[name] = deepspeed_config.section(config, name) | {"params": parameters}
    fix = "Run the whole Resume line, which sets the new rates in the config, and do so at every later restart too."
    return with_advice(replace(training, config=config, overrides_learning_rates=True), f"{reason}.", fix=fix)
