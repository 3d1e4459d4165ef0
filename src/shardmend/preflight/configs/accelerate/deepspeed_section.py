"""Check the `deepspeed_config` section, which links to a JSON file or has a few settings to generate one from."""

from collections.abc import Iterator

from shardmend.findings.catalogue import rule
from shardmend.findings.shared_causes import AUTO_UNRESOLVED
from shardmend.frameworks.batch import PartialBatch
from shardmend.frameworks.deepspeed_config import OFFLOAD_TARGETS, as_boolean, as_float
from shardmend.frameworks.releases import Version
from shardmend.preflight.configs.accelerate import keys, values
from shardmend.preflight.configs.accelerate.launcher import mixed_precision, precision_node, world_size
from shardmend.preflight.configs.deepspeed.checks import auto_cast_issue
from shardmend.preflight.configs.deepspeed.job import Integration
from shardmend.preflight.configs.deepspeed.keys import TOP_LEVEL
from shardmend.preflight.configs.deepspeed.resolved import describe_offload
from shardmend.preflight.configs.deepspeed.structure import STRING_BOOLEAN
from shardmend.preflight.configs.deepspeed.zero import NO_GATHER_MESSAGE, STAGE3_NO_GATHER, check_offload_stage
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import Node, closest_name

_DEFAULT_STAGE = 2
_JSON_KEYS = {*TOP_LEVEL, *(TOP_LEVEL["zero_optimization"].keys or ()), *(TOP_LEVEL["fp16"].keys or ())}
_YAML_NAMES = {
    "stage": "zero_stage",
    "zero_optimization": "zero_stage",
    "offload_optimizer": "offload_optimizer_device",
    "offload_param": "offload_param_device",
    "stage3_gather_16bit_weights_on_model_save": "zero3_save_16bit_model",
}


def find_link(config: Node) -> Node | None:
    """Return the key that names a DeepSpeed JSON file, or None if there is no such file."""
    node = config["deepspeed_config.deepspeed_config_file"]
    return None if node.is_unset or node.value == "none" else node


def zero_stage(section: Node) -> int | None:
    """Return the section's ZeRO stage, or None if it is invalid."""
    stage = _DEFAULT_STAGE if section["zero_stage"].is_unset else values.parse_count(section["zero_stage"])
    return stage if stage in range(4) else None


def _offload_device(section: Node, target: str) -> str:
    return str(section[f"offload_{target}_device"].value or "none").lower()


def describe_settings(config: Node) -> dict[str, str]:
    """Return a short description of each main setting of a section that links to no file."""
    section = config["deepspeed_config"]
    stage, accumulation = zero_stage(section), values.parse_count(section["gradient_accumulation_steps"])
    batch = PartialBatch(samples=None, micro_batch=None, accumulation=accumulation, ranks=world_size(config))
    return {
        "batch": batch.formula,
        "stage": "not valid" if stage is None else str(stage),
        "offload": describe_offload(stage, _offload_device(section, "optimizer"), _offload_device(section, "param")),
    }


ZERO3_INIT_WITHOUT_STAGE3 = rule(
    "zero3-init-without-stage3",
    "warning",
    "Accelerate ignores `zero3_init_flag` below stage 3, so every rank builds the whole model.",
    "Delete zero3_init_flag, or use stage 3.",
)


def check_section(config: Node, stage: int | None) -> Iterator[Issue]:
    """Yield the issues that apply with or without a JSON file. `stage` is the one that the run will use."""
    section, link = config["deepspeed_config"], find_link(config)
    for node in section:
        if node.key in keys.DEEPSPEED + keys.TOP_LEVEL:  # The launcher also takes its own settings from this section.
            continue
        intended, consequence, fix = _YAML_NAMES.get(node.key), "", None
        if (intended or closest_name(node.key, keys.DEEPSPEED)) == "zero_stage" and not (link or section["zero_stage"]):
            consequence = f" The run will use stage {_DEFAULT_STAGE}."
        if intended and not link:
            fix = f"Did you mean {intended}?"
        elif node.key in _JSON_KEYS:
            fix = "Set it in the JSON file." if link else ACCEL_NVME_PATH_DROPPED.fix
        yield values.ignored_key(node, keys.DEEPSPEED, consequence, fix)
    init_flag = section["zero3_init_flag"]
    if not init_flag.is_unset:
        yield from values.check_boolean(init_flag)
    if as_boolean(init_flag.value) and stage in (0, 1, 2):
        yield init_flag.issue(ZERO3_INIT_WITHOUT_STAGE3, f"Accelerate ignores zero3_init_flag at stage {stage}.")


ACCEL_DS_FILE_MISSING = rule(
    "accel-ds-file-missing",
    "error",
    "The `deepspeed_config_file` does not exist. Accelerate resolves a relative path from the working folder.",
    "Correct the path, or make it absolute.",
)
ACCEL_DS_CONFLICT = rule(
    "accel-ds-conflict",
    "error",
    "An Accelerate config has a `deepspeed_config_file`, and also sets the precision or a DeepSpeed option. "
    'Accelerate raises an error that says they "will be ignored", even if both files have the same values.',
    "Delete the setting from the Accelerate config, and put it in the DeepSpeed JSON file.",
)


def missing_file_issue(link: Node) -> Issue:
    """Return the issue for a link to a JSON file that was not found."""
    message = f"{link.display} is neither in the working folder nor beside this file. The launch fails."
    return link.issue(ACCEL_DS_FILE_MISSING, message)


def check_conflicts(config: Node) -> Iterator[Issue]:
    """Yield an issue for each setting that Accelerate refuses together with a JSON file."""
    conflicts = [node for node in config["deepspeed_config"] if node.key in (*keys.JSON_SETTINGS, "mixed_precision")]
    if mixed_precision(config):
        conflicts.append(precision_node(config))
    for node in conflicts:
        message = f"Accelerate refuses {node.key} together with deepspeed_config_file, even if the values agree."
        yield node.issue(ACCEL_DS_CONFLICT, message)


ACCEL_NVME_PATH_DROPPED = rule(
    "accel-nvme-path-dropped",
    "warning",
    "`accelerate launch` never passes an NVMe path on, so DeepSpeed swaps to a folder named `none`.",
    "Move all DeepSpeed settings and the precision to a JSON file, and name it in deepspeed_config_file.",
)


def check_settings(config: Node, integration: Integration, version: Version) -> Iterator[Issue]:
    """Yield the issues in a section that links to no JSON file."""
    section = config["deepspeed_config"]
    stage = zero_stage(section)
    yield from _check_values(section, integration)
    for target in OFFLOAD_TARGETS:
        node, path = section[f"offload_{target}_device"], section[f"offload_{target}_nvme_path"]
        device = _offload_device(section, target)
        yield from check_offload_stage(target, node, device, stage)
        if path.value not in (None, "none") or (device == "nvme" and stage == 3):
            message = f"Accelerate does not pass {path.key} on, so DeepSpeed gets the path `none`."
            yield (path or node).issue(ACCEL_NVME_PATH_DROPPED, message)
    save = section["zero3_save_16bit_model"]
    if str(save.value).lower() != "true":
        if as_boolean(save.value):
            message = f"{save.key} is {save.display}, but Accelerate treats anything other than true as false."
            yield save.issue(STRING_BOOLEAN, message, replacement="true")
        elif stage == 3 and integration == "trainer":
            yield (save or section["zero_stage"]).issue(STAGE3_NO_GATHER, NO_GATHER_MESSAGE, f"Set {save.key}: true.")
    if mixed_precision(config) == "fp16":
        cause = "For fp16, Accelerate switches DeepSpeed's auto_cast on."
        yield auto_cast_issue(precision_node(config), cause, integration, version)


def _check_values(section: Node, integration: Integration) -> Iterator[Issue]:
    if zero_stage(section) is None:
        yield values.bad_value(section["zero_stage"], "0, 1, 2 or 3")
    steps, clipping = section["gradient_accumulation_steps"], section["gradient_clipping"]
    if steps.value != "auto":
        yield from values.check_count(steps)
    elif integration != "trainer":
        yield steps.issue(AUTO_UNRESOLVED, f"{steps.key} is auto, which fails without the Trainer.", "Write a number.")
    if not clipping.is_unset and clipping.value != "auto" and as_float(str(clipping.value)) is None:
        yield values.bad_value(clipping, "a number or auto", "For no clipping, write 0.")
    for target in OFFLOAD_TARGETS:
        yield from values.check_choice(section[f"offload_{target}_device"], ("none", "cpu", "nvme"))
