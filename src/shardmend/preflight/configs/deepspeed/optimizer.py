"""The optimizer block. Its parameters go to a constructor, and the other settings decide to which."""

from collections.abc import Collection, Iterator

from shardmend.findings import configs as rules
from shardmend.findings.finding import Rule
from shardmend.frameworks.releases import format_version
from shardmend.preflight.configs.deepspeed.job import Job, Version
from shardmend.preflight.configs.deepspeed.keys import ALWAYS, NEVER, OTHER_NAMES
from shardmend.preflight.configs.deepspeed.structure import raw_auto, unquoted
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import COMPUTED, Node, nearest

OWN_TYPES: dict[str, tuple[Version, Version]] = {
    **dict.fromkeys(("adam", "adamw", "adagrad", "lamb"), (ALWAYS, NEVER)),
    **dict.fromkeys(("onebitadam", "onebitlamb", "zerooneadam"), (ALWAYS, (0, 19, 7))),
    **dict.fromkeys(("muadam", "muadamw", "musgd"), ((0, 10, 2), NEVER)),
    "lion": ((0, 11, 0), NEVER),
    "muon": ((0, 17, 6), NEVER),
}
"""DeepSpeed's own, in any case of letters, with the releases that brought and removed them."""

_COMMON = "lr weight_decay maximize foreach"
TORCH_PARAMETERS = {
    "ASGD": f"{_COMMON} lambd alpha t0 differentiable capturable",
    "Adadelta": f"{_COMMON} rho eps differentiable capturable",
    "Adafactor": f"{_COMMON} beta2_decay eps d",
    "Adagrad": f"{_COMMON} lr_decay initial_accumulator_value eps differentiable fused",
    "Adam": f"{_COMMON} betas eps amsgrad differentiable capturable fused decoupled_weight_decay",
    "AdamW": f"{_COMMON} betas eps amsgrad differentiable capturable fused",
    "Adamax": f"{_COMMON} betas eps differentiable capturable",
    "LBFGS": "lr max_iter max_eval tolerance_grad tolerance_change history_size line_search_fn",
    "NAdam": f"{_COMMON} betas eps momentum_decay decoupled_weight_decay differentiable capturable",
    "RAdam": f"{_COMMON} betas eps decoupled_weight_decay differentiable capturable",
    "RMSprop": f"{_COMMON} alpha eps momentum centered differentiable capturable",
    "Rprop": "lr etas step_sizes maximize foreach differentiable capturable",
    "SGD": f"{_COMMON} momentum dampening nesterov differentiable fused",
    "SparseAdam": "lr betas eps maximize",
}
OWN_PARAMETERS = {
    "FusedAdam": "lr bias_correction betas eps adam_w_mode weight_decay amsgrad set_grad_none",
    "DeepSpeedCPUAdam": "lr bias_correction betas eps weight_decay amsgrad fp32_optimizer_states",
    "FusedLamb": "lr bias_correction betas eps eps_inside_sqrt weight_decay max_coeff min_coeff amsgrad",
    "FusedLion": "lr betas weight_decay set_grad_none",
    "DeepSpeedCPULion": "lr betas weight_decay fp32_optimizer_states",
    "DeepSpeedCPUAdagrad": "lr eps weight_decay amsgrad fp32_optimizer_states",
}
_CLASSES = {
    "adam": ("FusedAdam", "DeepSpeedCPUAdam"),
    "adamw": ("FusedAdam", "DeepSpeedCPUAdam"),
    "adagrad": ("Adagrad", "DeepSpeedCPUAdagrad"),
    "lamb": ("FusedLamb", "FusedLamb"),
    "lion": ("FusedLion", "DeepSpeedCPULion"),
}
"""On the GPU, and with offload."""
_TAKEN_BY_THE_ENGINE = ("torch_adam", "adam_w_mode", "fp32_optimizer_states")
_TESTED_WITH_ZERO = frozenset({"adam", "adamw", "adagrad", "lion", "muadam", "muadamw", "muon"})
_NUMBERS = frozenset(
    {"lr", "eps", "weight_decay", "momentum", "warmup_min_lr", "warmup_max_lr", "total_num_steps"}
    | {"warmup_min_ratio", "cos_min_ratio", "cycle_min_lr", "cycle_max_lr"}
)


def is_in_force(job: Job, block: Node) -> bool:
    """DeepSpeed passes over an empty block. Accelerate sees the key, and leaves the building to DeepSpeed."""
    return bool(block.entries) or (block.is_block and job.route != "raw")


def check_optimizer(job: Job) -> Iterator[Issue]:
    block = job.config["optimizer"]
    kind = block["type"]
    if not is_in_force(job, block) or kind.value is COMPUTED:
        return
    if kind.is_unset:
        yield block.issue(
            rules.OPTIMIZER_INVALID, 'The optimizer block has no "type", so DeepSpeed builds no optimizer.'
        )
        return
    name = str(kind.value)
    since, removed = OWN_TYPES.get(name.lower(), (NEVER, NEVER))
    if name not in TORCH_PARAMETERS and not since <= job.version < removed:
        yield _unknown_type(kind, since, removed)
        return
    yield from check_parameters(job, block["params"], _parameters(job, name), rules.OPTIMIZER_INVALID, name)
    allowed = job.config["zero_allow_untested_optimizer"].value
    if job.stage and name.lower() not in _TESTED_WITH_ZERO and not allowed:
        yield kind.issue(rules.OPTIMIZER_UNTESTED, f"ZeRO refuses {name} as an untested optimizer.")


def _unknown_type(kind: Node, since: Version, removed: Version) -> Issue:
    if since != NEVER:
        when = (
            f"came with DeepSpeed {format_version(since)}"
            if removed == NEVER
            else f"was removed in {format_version(removed)}"
        )
        return kind.issue(rules.OPTIMIZER_INVALID, f"The optimizer {kind.shown} {when}.")
    meant = nearest(str(kind.value), [*TORCH_PARAMETERS, "Lamb", "Lion"])
    fix = f'Did you mean "{meant}"? For any other, delete the block and build the optimizer in code.' if meant else None
    return kind.issue(
        rules.OPTIMIZER_INVALID, f"{kind.shown} is an optimizer of neither DeepSpeed nor torch.optim.", fix
    )


def _parameters(job: Job, name: str) -> list[str] | None:
    """None where the constructor belongs to another package."""
    is_adam = name.lower() in ("adam", "adamw")
    device, torch_adam = job.offload("optimizer")[1], job.config["optimizer.params.torch_adam"].value
    classes = _CLASSES.get(name.lower(), (name, name))
    if torch_adam is COMPUTED or not all(each in TORCH_PARAMETERS | OWN_PARAMETERS for each in classes):
        return None
    possible = ["Adam"] if is_adam and torch_adam else classes if device is None else [classes[device != "none"]]
    names = " ".join((TORCH_PARAMETERS | OWN_PARAMETERS)[each] for each in possible).split()
    return [*names, *_TAKEN_BY_THE_ENGINE] if is_adam else names


def check_parameters(job: Job, block: Node, known: Collection[str] | None, rule: Rule, owner: str) -> Iterator[Issue]:
    """The `params` of an optimizer or a scheduler."""
    for node in block:
        if node.key == "max_grad_norm":
            message = "DeepSpeed refuses max_grad_norm as a parameter."
            yield node.issue(rule, message, "Set gradient_clipping at the top level instead.")
        elif known is not None and node.key not in known:
            meant = OTHER_NAMES[node.key] if OTHER_NAMES.get(node.key) in known else nearest(node.key, known)
            fix = f"Did you mean {meant}?" if meant else f"Delete it. It takes {', '.join(dict.fromkeys(known))}."
            yield node.issue(rule, f"{node.name} is not a parameter of this {owner}, which raises TypeError.", fix)
        elif node.value == "auto":
            yield from [raw_auto(node)] if job.route == "raw" else []
        elif isinstance(node.value, list) and "auto" in node.value:
            yield node.issue(rule, f'{node.name} has "auto" inside a list, where nothing fills it in.')
        elif node.key in _NUMBERS and isinstance(node.value, str):
            message = f"{node.name} is the text {node.shown}, and training fails unless it is a number."
            yield node.issue(rules.BAD_VALUE, message, becomes=unquoted(node))
        elif node.key == "betas" and node.value is not COMPUTED and not _are_betas(node.value):
            message = f"{node.name} is {node.shown}, and training fails unless it is two numbers from 0 to below 1."
            yield node.issue(rules.BAD_VALUE, message, "Write a pair such as [0.9, 0.999].")
        elif node.key in _NUMBERS and (node.number or 0) < 0 and node.key != "total_num_steps":
            yield node.issue(rules.BAD_VALUE, f"{node.name} is {node.shown}, and cannot be negative.")


def _are_betas(value: object) -> bool:
    if not isinstance(value, list) or len(value) != 2:
        return False
    return all(each is COMPUTED or (isinstance(each, int | float) and 0 <= each < 1) for each in value)
