"""The top level of the config: its keys, the kind of launch, and the count of processes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardmend.findings import configs as rules
from shardmend.findings.formatting import format_count, format_names
from shardmend.findings.scripts import GPU_COUNT
from shardmend.preflight.configs.accelerate import keys
from shardmend.preflight.configs.accelerate.values import as_text, bad, check_choice, check_count, whole
from shardmend.preflight.configs.deepspeed.job import as_boolean
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import Node, nearest

_SECTION_TYPES = {"deepspeed_config": "DEEPSPEED", "fsdp_config": "FSDP"}


def is_accelerate_config(root: Node) -> bool:
    known = [entry.key in keys.TOP for entry in root]
    return bool(root["distributed_type"] or root["compute_environment"] or (known and 2 * sum(known) >= len(known)))


def type_of(config: Node) -> str:
    value = config["distributed_type"].value
    return "NO" if value is False else str(value)


def precision_of(config: Node) -> tuple[Node, str | None]:
    """The key that sets the precision, and its value. None if the config leaves that to a flag."""
    node = config["mixed_precision"]
    if not node and config["fp16"].value:
        return config["fp16"], "fp16"
    return node, None if node.is_unset else str(node.value or "no").lower()


def world_size_of(config: Node) -> int | None:
    processes, machines = whole(config["num_processes"]), whole(config["num_machines"]) or 1
    return 1 if type_of(config) == "NO" else (processes or 0) // machines * machines or None


def batch_ranks_of(config: Node) -> int | None:
    """The ranks that each take a batch of their own. None where some share one."""
    sharing = (config[f"parallelism_config.parallelism_config_{kind}_size"] for kind in ("sp", "cp", "tp"))
    return None if any((whole(size) or 1) > 1 for size in sharing) else world_size_of(config)


def overridden(config: Node, flags: Mapping[str, str]) -> Node:
    """Without the settings that flags of `accelerate launch` replace. The counts are the flags' own."""
    kept = [node for node in config.entries or () if node.key not in flags]
    for name in flags.keys() & {"num_processes", "num_machines"}:
        given = Node(config.source, (name,), config[name].line, flags[name])
        kept.append(replace(given, value=whole(given)))
    if "num_machines" in flags and not flags["num_machines"].isdigit():
        kept = [node for node in kept if node.key != "gpu_ids"]  # right or wrong by the number of machines
    return replace(config, entries=kept)


def check_launcher(config: Node) -> Iterator[Issue]:
    if config["compute_environment"].value == "AMAZON_SAGEMAKER":
        yield from _keys(config, keys.SAGEMAKER_TOP)
        yield config.issue(rules.UNCHECKED, "Of a SageMaker config, only the names of the keys are checked.")
        return
    yield from _keys(config, keys.TOP)
    yield from _values(config)
    yield from _gpu_ids(config)
    yield from _processes(config)
    for section, kind in _SECTION_TYPES.items():
        if config[section].entries and type_of(config) != kind and type_of(config) in keys.DISTRIBUTED_TYPES:
            message = f"{section} is ignored, since distributed_type is {type_of(config)}."
            fix = f"Set distributed_type: {kind}, or delete the section."
            yield config[section].issue(rules.ACCEL_SECTION_UNUSED, message, fix)


def _section_of(key: str) -> str | None:
    return next((name for name, known in keys.SECTIONS.items() if key in known or f"fsdp_{key}" in known), None)


def _keys(config: Node, known: tuple[str, ...]) -> Iterator[Issue]:
    unknown = [node for node in config if node.key not in known + keys.CONVERTED]
    for section in keys.SECTIONS:
        strays = [node.key for node in unknown if _section_of(node.key) == section]
        if strays and config[section] and config[section].is_unset:
            message = f"{section} is empty, and Accelerate refuses its keys at the top level: {format_names(strays)}."
            yield config[section].issue(rules.YAML_LOST_INDENT, message)
            unknown = [node for node in unknown if node.key not in strays]
    for node in unknown:
        home, meant = _section_of(node.key), nearest(node.key, known)
        fix = f"Move it under {home}." if home else f"Did you mean {meant}?" if meant else None
        yield node.issue(rules.ACCEL_UNKNOWN_KEY, f"Accelerate refuses the key {node.name} at the top level.", fix)
    if config["distributed_type"].is_unset:
        yield config.issue(rules.ACCEL_MISSING_KEY, "There is no distributed_type, and Accelerate needs one.")


def _values(config: Node) -> Iterator[Issue]:
    place = config["compute_environment"]
    if place and place.is_unset:  # all but LOCAL_MACHINE is read as SageMaker's
        yield bad(place, "LOCAL_MACHINE or AMAZON_SAGEMAKER", "Write LOCAL_MACHINE.")
    yield from check_choice(place, ("LOCAL_MACHINE", "AMAZON_SAGEMAKER"), any_case=False)
    if config["distributed_type"].value is not False:
        yield from check_choice(config["distributed_type"], keys.DISTRIBUTED_TYPES, any_case=False)
    yield from check_choice(config["mixed_precision"], keys.PRECISIONS)
    for name in ("dynamo_backend", "dynamo_config.dynamo_backend"):
        yield from check_choice(config[name], keys.DYNAMO_BACKENDS)
    yield from check_count(config["num_machines"], quoted=False)
    # On one machine the count goes to torchrun as text, and torchrun can count the GPUs itself.
    may_be_text = whole(config["num_machines"]) in (None, 1) and type_of(config) not in ("NO", "MULTI_CPU")
    is_unused = type_of(config) == "NO" and config["num_processes"].number is not None
    if not is_unused and config["num_processes"].value not in ((-1, "auto", "gpu") if may_be_text else (-1,)):
        yield from check_count(config["num_processes"], quoted=may_be_text)
    for node in (config["debug"], config["same_network"], config["enable_cpu_affinity"]):
        if isinstance(node.value, str) and as_boolean(node.value) is False:
            message = f"{node.name} is the text {node.shown}, which counts as true."
            yield node.issue(rules.STRING_BOOLEAN, message, becomes="false")
    for section in keys.SECTIONS:
        if config[section].value:
            yield bad(config[section], "a section of indented keys, each with a space after its colon")


def _gpu_ids(config: Node) -> Iterator[Issue]:
    node, machines = config["gpu_ids"], whole(config["num_machines"]) or 1
    if node.is_unset or node.value == "all":
        return
    if not isinstance(node.value, str):
        ids = node.value if isinstance(node.value, list) else [node.value]
        are_ids = ids and all(type(each) is int for each in ids)
        becomes = as_text(node, ",".join(map(str, ids))) if are_ids else None
        yield bad(node, "text, such as '0,1' or all", becomes=becomes)
        return
    gpus, processes = len(node.value.split(",")), (world_size_of(config) or 0) // machines
    if gpus == 1 and machines == 1 and type_of(config) in keys.MULTI_DEVICE:
        yield bad(node, f"two ids or more under {type_of(config)}", "Name more GPUs, or set distributed_type: 'NO'.")
    elif processes > gpus:
        message = f"{processes} processes a machine are to share the {format_count(gpus, 'GPU')} of gpu_ids."
        yield node.issue(GPU_COUNT, message, severity="warning")  # a flag may still change either


def _processes(config: Node) -> Iterator[Issue]:
    node = config["num_processes"]
    processes, machines = whole(node) or 0, whole(config["num_machines"]) or 1
    if type_of(config) == "NO":
        if processes > 1:
            message = f"num_processes is {processes}, and distributed_type NO starts one."
            yield node.issue(rules.ACCEL_SINGLE_PROCESS, message)
    elif processes % machines:
        message = f"{processes} processes on {machines} machines: Accelerate starts {processes // machines * machines}."
        yield node.issue(rules.ACCEL_PROCESS_SPLIT, message)
