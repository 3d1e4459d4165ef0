"""The `deepspeed_config` section: a link to a JSON file, or a few settings from which Accelerate makes one."""

from collections.abc import Iterator

from shardmend.findings import configs as rules
from shardmend.findings.shared_causes import AUTO_UNRESOLVED
from shardmend.preflight.configs.accelerate import keys
from shardmend.preflight.configs.accelerate.launcher import precision_of, world_size_of
from shardmend.preflight.configs.accelerate.values import (
    bad,
    check_boolean,
    check_choice,
    check_count,
    ignored_key,
    whole,
)
from shardmend.preflight.configs.deepspeed.batch import Batch
from shardmend.preflight.configs.deepspeed.job import Route, Version, as_boolean
from shardmend.preflight.configs.deepspeed.keys import TOP
from shardmend.preflight.configs.deepspeed.precision import auto_cast
from shardmend.preflight.configs.deepspeed.resolved import offload_in_force
from shardmend.preflight.configs.deepspeed.structure import as_real
from shardmend.preflight.configs.deepspeed.zero import offload_against_stage
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import Node, nearest

_DEFAULT_STAGE = 2
_DEEPSPEED_ONLY = {*TOP, *(TOP["zero_optimization"].keys or ()), *(TOP["fp16"].keys or ())}
_OTHER_NAMES = {
    "stage": "zero_stage",
    "zero_optimization": "zero_stage",
    "offload_optimizer": "offload_optimizer_device",
    "offload_param": "offload_param_device",
    "stage3_gather_16bit_weights_on_model_save": "zero3_save_16bit_model",
}


def link_of(config: Node) -> Node | None:
    node = config["deepspeed_config.deepspeed_config_file"]
    return None if node.is_unset or node.value == "none" else node


def stage_of(section: Node) -> int | None:
    stage = _DEFAULT_STAGE if section["zero_stage"].is_unset else whole(section["zero_stage"])
    return stage if stage in range(4) else None


def _device(section: Node, what: str) -> str:
    return str(section[f"offload_{what}_device"].value or "none").lower()


def check_section(config: Node, stage: int | None) -> Iterator[Issue]:
    """What holds with and without a JSON file. `stage` is the one in force."""
    section, link = config["deepspeed_config"], link_of(config)
    # The launcher takes any of its own settings from this section too.
    for node in (node for node in section if node.key not in keys.DEEPSPEED + keys.TOP):
        meant = _OTHER_NAMES.get(node.key)
        is_stage = (meant or nearest(node.key, keys.DEEPSPEED)) == "zero_stage" and not (link or section["zero_stage"])
        fix = f"Did you mean {meant}?" if meant and not link else None
        if not fix and node.key in _DEEPSPEED_ONLY:
            fix = "Set it in the JSON file." if link else rules.ACCEL_NVME_PATH_DROPPED.fix
        yield ignored_key(node, keys.DEEPSPEED, " The run is at stage 2." * is_stage, fix)
    init = section["zero3_init_flag"]
    if not init.is_unset:
        yield from check_boolean(init)
    if as_boolean(init.value) and stage in (0, 1, 2):
        yield init.issue(
            rules.ZERO3_INIT_WITHOUT_STAGE3, f"zero3_init_flag is switched off, since the stage is {stage}."
        )


def check_conflicts(config: Node) -> Iterator[Issue]:
    node, precision = precision_of(config)
    clashing = [each for each in config["deepspeed_config"] if each.key in (*keys.IN_THE_JSON, "mixed_precision")]
    for each in [*clashing, node] if precision else clashing:
        message = f"Accelerate refuses {each.key} beside deepspeed_config_file, even where the two agree."
        yield each.issue(rules.ACCEL_DS_CONFLICT, message)


def check_settings(config: Node, route: Route, version: Version) -> Iterator[Issue]:
    """Of a section without a JSON file."""
    section = config["deepspeed_config"]
    stage = stage_of(section)
    yield from _values(section, route)
    for what in ("optimizer", "param"):
        device, path = section[f"offload_{what}_device"], section[f"offload_{what}_nvme_path"]
        yield from offload_against_stage(what, device, _device(section, what), stage)
        if path.value not in (None, "none") or (_device(section, what) == "nvme" and stage == 3):
            message = f"Accelerate does not pass {path.key} on. DeepSpeed gets the path `none`."
            yield (path or device).issue(rules.ACCEL_NVME_PATH_DROPPED, message)
    save = section["zero3_save_16bit_model"]
    if str(save.value).lower() != "true":
        if as_boolean(save.value):
            message = f"{save.key} is {save.shown}, and Accelerate takes all but true as false."
            yield save.issue(rules.STRING_BOOLEAN, message, becomes="true")
        elif stage == 3 and route == "trainer":
            message = "At stage 3 the weights are not gathered, so the Trainer's save_model writes no model file."
            yield (save or section["zero_stage"]).issue(rules.STAGE3_NO_GATHER, message, f"Set {save.key}: true.")
    node, precision = precision_of(config)
    if precision == "fp16":
        yield auto_cast(node, "For fp16, Accelerate switches DeepSpeed's auto_cast on.", route, version)


def _values(section: Node, route: Route) -> Iterator[Issue]:
    if stage_of(section) is None:
        yield bad(section["zero_stage"], "0, 1, 2 or 3")
    steps = section["gradient_accumulation_steps"]
    if steps.value != "auto":
        yield from check_count(steps)
    elif route != "trainer":
        yield steps.issue(AUTO_UNRESOLVED, f"{steps.key} is auto, which fails without the Trainer.", "Write the value.")
    clipping = section["gradient_clipping"]
    if not clipping.is_unset and clipping.value != "auto" and as_real(str(clipping.value)) is None:
        yield bad(clipping, "a number or auto", "For no clipping, write 0.")
    for what in ("optimizer", "param"):
        yield from check_choice(section[f"offload_{what}_device"], ("none", "cpu", "nvme"))


def resolved_settings(config: Node) -> dict[str, str]:
    section = config["deepspeed_config"]
    stage = stage_of(section)
    batch = Batch(None, None, whole(section["gradient_accumulation_steps"]), world_size_of(config))
    return {
        "batch": batch.factors,
        "stage": "not valid" if stage is None else str(stage),
        "offload": offload_in_force(stage, _device(section, "optimizer"), _device(section, "param")),
    }
