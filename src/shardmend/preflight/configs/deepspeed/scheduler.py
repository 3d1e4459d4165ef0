"""The scheduler block, and the learning rate that it really gives."""

from collections.abc import Iterator

from shardmend.findings import configs as rules
from shardmend.preflight.configs.deepspeed.job import Job
from shardmend.preflight.configs.deepspeed.optimizer import check_parameters, is_in_force
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import COMPUTED, Node, nearest

_WARMUP = "warmup_num_steps warmup_type last_batch_iteration"
OWN_PARAMETERS = {
    "WarmupLR": f"warmup_min_lr warmup_max_lr {_WARMUP}",
    "WarmupDecayLR": f"total_num_steps warmup_min_lr warmup_max_lr {_WARMUP}",
    "WarmupCosineLR": f"total_num_steps warmup_min_ratio cos_min_ratio {_WARMUP}",
    "OneCycle": "cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size cycle_second_step_size "
    "cycle_first_stair_count cycle_second_stair_count decay_step_size cycle_momentum cycle_min_mom cycle_max_mom "
    "decay_mom_rate last_batch_iteration",
    "LRRangeTest": "lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate lr_range_test_staircase "
    "last_batch_iteration",
}
TORCH_TYPES = frozenset(
    {"ChainedScheduler", "ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CyclicLR", "LambdaLR"}
    | {"ExponentialLR", "LinearLR", "MultiStepLR", "MultiplicativeLR", "OneCycleLR", "PolynomialLR", "StepLR"}
    | {"ReduceLROnPlateau", "SequentialLR"}
)
_REQUIRED = frozenset({"total_num_steps", "cycle_min_lr", "cycle_max_lr"})
_DEFAULT_PEAK, _DEFAULT_WARMUP_STEPS = 1e-3, 1000
_COSINE_ADDED, _WARMUP_FOLLOWS_OPTIMIZER, _WARMUP_STEPS_CHECKED = (0, 12, 3), (0, 17, 2), (0, 19, 3)


def check_scheduler(job: Job) -> Iterator[Issue]:
    block = job.config["scheduler"]
    kind, parameters = block["type"], block["params"]
    if not is_in_force(job, block) or kind.value is COMPUTED:
        return
    name = str(kind.value)
    own = [each for each in OWN_PARAMETERS if each != "WarmupCosineLR" or job.version >= _COSINE_ADDED]
    if kind.is_unset and job.route == "raw":
        yield block.issue(rules.SCHEDULER_IGNORED, 'The scheduler block has no "type", so the rate stays constant.')
    elif kind.is_unset:
        yield block.issue(rules.SCHEDULER_INVALID, 'The scheduler block has no "type", so the first step fails.')
    elif name not in own and name not in TORCH_TYPES:
        meant = nearest(name, own)
        fix = f'Did you mean "{meant}"?' if meant else f"Use one of {', '.join(own)}, or build the scheduler in code."
        yield kind.issue(rules.SCHEDULER_INVALID, f"This DeepSpeed does not know the scheduler {kind.shown}.", fix)
    elif name in TORCH_TYPES and (job.stage or job.is_enabled("fp16") or job.is_enabled("bf16")):
        message = f"torch's {name} raises TypeError on the optimizer that DeepSpeed wraps for ZeRO or for 16 bits."
        yield kind.issue(rules.SCHEDULER_INVALID, message, "Delete the block, and build the scheduler in code.")
    elif parameters.is_unset:
        yield block.issue(rules.SCHEDULER_INVALID, 'The scheduler block has no "params", which raises TypeError.')
    else:
        known = OWN_PARAMETERS[name].split() if name in own else None
        yield from check_parameters(job, parameters, known, rules.SCHEDULER_INVALID, name)
        for key in known or ():
            if key in _REQUIRED and parameters[key].is_unset:
                yield parameters.issue(
                    rules.SCHEDULER_INVALID, f"{name} raises TypeError without {key}.", f"Set {key}."
                )
        if name.startswith("Warmup"):
            yield from _warmup_steps(job, parameters)
        if name in ("WarmupLR", "WarmupDecayLR"):
            yield from _peak(job, name, parameters["warmup_max_lr"])


def _warmup_steps(job: Job, parameters: Node) -> Iterator[Issue]:
    node, total = parameters["warmup_num_steps"], parameters["total_num_steps"].number
    steps = _DEFAULT_WARMUP_STEPS if not node and node.is_unset else node.number
    is_valid = isinstance(steps, int) and steps > 0 if job.version >= _WARMUP_STEPS_CHECKED else steps is not None
    if not node.is_deferred and not is_valid:
        message = f"warmup_num_steps is {node.shown}, and DeepSpeed refuses all but a whole number above 0."
        yield node.issue(rules.SCHEDULER_INVALID, message, "Write it in plain digits. For no warm-up, write 1.")
    elif steps is not None and total is not None and steps > total:
        message = f"The warm-up takes {steps:,} steps of a run of {total:,}, so the rate never reaches its peak."
        yield node.issue(rules.WARMUP_EXCEEDS_TOTAL, message)


def _peak(job: Job, name: str, peak: Node) -> Iterator[Issue]:
    rate = job.config["optimizer.params.lr"]
    meant = '"auto"' if job.route != "raw" else rate.shown if rate.number else "your learning rate"
    fix = f"Set warmup_max_lr to {meant}."
    if peak.number is not None and rate.number is not None and peak.number != rate.number:
        message = f"The rate rises to warmup_max_lr, {peak.shown}. The optimizer's lr of {rate.shown} is never used."
        yield peak.issue(rules.SCHEDULER_OVERRIDES_LR, message, "Give the two the same value.")
    elif peak.is_unset and rate.number != _DEFAULT_PEAK:
        outcome = f"{name} without warmup_max_lr rises to 0.001, whatever the optimizer's lr."
        if name == "WarmupDecayLR" or job.version < _WARMUP_FOLLOWS_OPTIMIZER:
            yield peak.issue(rules.SCHEDULER_OVERRIDES_LR, outcome, fix)
        else:
            yield peak.issue(rules.SCHEDULER_OVERRIDES_LR, f"Before DeepSpeed 0.17.2, {outcome}", fix, severity="note")
