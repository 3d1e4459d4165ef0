"""A launch against its allocation and its config."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from shardmend.findings import scripts as rules
from shardmend.findings.formatting import format_count, shorten
from shardmend.preflight.configs.deepspeed.job import Job, as_boolean
from shardmend.preflight.configs.deepspeed.structure import as_real
from shardmend.preflight.configs.launch.launches import Launch, allocation_of, count, directives_of, slurm_flags
from shardmend.preflight.configs.launch.shell import UNKNOWN, Command
from shardmend.preflight.configs.reading.source import BOM, Issue, SourceFile

_TRAINER_FLAGS = {
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "max_grad_norm": "gradient_clipping",
    "learning_rate": "optimizer.params.lr",
    "weight_decay": "optimizer.params.weight_decay",
    "adam_epsilon": "optimizer.params.eps",
}
_WAYS_TO_NODES = re.compile(r"\b(?:srun|ssh|pdsh|mpirun|mpiexec)\b")


class Shape(NamedTuple):
    """How many nodes the launcher expects, and how many processes it starts on each. None is not known."""

    nodes: int | None
    per_node: int | None

    @property
    def world_size(self) -> int | None:
        return self.nodes * self.per_node if self.nodes and self.per_node else None


def process_layout(launch: Launch, processes: int | None = None, machines: int | None = None) -> Shape:
    """`processes` and `machines` are those of an Accelerate config, which flags override."""

    def figure(default: int | None, *names: str) -> int | None:
        given = any(name in launch.flags for name in (*names, UNKNOWN))
        return count(launch.flags, *names) if given else default

    if launch.launcher == "torchrun":
        return Shape(figure(1, "nnodes"), figure(1, "nproc_per_node", "nproc"))
    if launch.launcher == "deepspeed":
        alone = None if {"hostfile", "H", "include", "i"} & launch.flags.keys() else 1
        return Shape(figure(alone, "num_nodes"), figure(None, "num_gpus", "num_accelerators"))
    nodes, total = figure(machines, "num_machines"), figure(processes, "num_processes")
    return Shape(nodes, total // nodes or None if total and nodes else None)


def _line_ends(source: SourceFile) -> Iterator[Issue]:
    marks = {"is UTF-16": source.is_utf16, "has a byte order mark": source.text.startswith(BOM)}
    marks["has Windows or old Mac line ends"] = bool(re.match(r"[^\n]*\r", source.text))
    if what := next((text for text, applies in marks.items() if applies), None):
        fails = source.is_utf16 or re.search(r"#SBATCH|#!/|\\\r", source.text)
        message = f"The script {what}, so neither sbatch nor a shell reads it as meant."
        yield source.issue(rules.LINE_ENDS, 1, message, severity=None if fails else "warning")


def check_text(source: SourceFile, commands: list[Command], launches: list[Launch]) -> Iterator[Issue]:
    yield from _line_ends(source)
    launching = {id(launch.command) for launch in launches}
    for before, command in pairwise(commands):
        if id(before) in launching and command.words and command.words[0].startswith("--"):
            message = f"{shorten(command.words[0], 60)} and what follows it are cut off from the launch above."
            fix = "End each line but the last with a backslash, with no space, comment or empty line after it."
            yield source.issue(rules.FLAG_IGNORED, command.line, message, fix)


def check_launch(launch: Launch, shape: Shape) -> Iterator[Issue]:
    has_srun = "srun" in launch.before
    step = slurm_flags(launch.before[launch.before.index("srun") :]) if has_srun else {}
    directives = directives_of(launch.source)
    if "ntasks_per_node" in step or "nodes" in step:
        directives.pop("ntasks", None)
    allocation = allocation_of(directives | step)
    if has_srun and (allocation.tasks_per_node or 1) > 1 and shape.per_node != 1:
        message = f"srun starts {allocation.tasks_per_node} copies of {launch.launcher} on each node."
        yield launch.issue(rules.TASK_COUNT, message)
    # A step on some of the nodes is often one of several, started in a loop. deepspeed reaches the nodes itself.
    is_partial = bool(step.keys() & {"w", "nodelist"}) or 1 in (count(step, "nodes"), count(step, "ntasks"))
    if allocation.nodes and shape.nodes and launch.launcher != "deepspeed" and not is_partial:
        yield from _nodes(launch, shape.nodes, allocation.nodes)
    yield from _gpus(launch, shape.per_node, allocation.gpus_per_node)
    late = {"nproc_per_node", "nnodes"} & launch.script_flags.keys() - launch.flags.keys()
    if launch.launcher == "torchrun" and late and UNKNOWN not in launch.flags:
        message = f"--{min(late)} stands after the script, so torchrun hands it on and does not read it."
        yield launch.issue(rules.FLAG_IGNORED, message, "Put it before the script.")


def _nodes(launch: Launch, expected: int, allocated: int) -> Iterator[Issue]:
    waits = f"{launch.launcher} waits for {format_count(expected, 'node')}"
    if "srun" in launch.before:
        if expected == 1 < allocated:
            message = f"{launch.launcher} is told of one node and started on {allocated}: each trains on its own."
            yield launch.issue(rules.NODE_COUNT, message, severity="warning")
        elif expected != allocated:
            yield launch.issue(rules.NODE_COUNT, f"{waits}, and srun starts it on {allocated}.")
    elif not _WAYS_TO_NODES.search(launch.source.text):
        # Accelerate may reach the other nodes itself, through DeepSpeed's launcher.
        if expected > 1 and launch.launcher == "torchrun":
            yield launch.issue(rules.NODE_COUNT, f"{waits}, and without srun it runs on the first alone.")
        elif expected == 1 < allocated:
            yield launch.issue(rules.IDLE_GPUS, f"Only one of the job's {allocated} nodes is used.")


def _gpus(launch: Launch, processes: int | None, allocated: int | None) -> Iterator[Issue]:
    visible = launch.command.visible_devices
    ids = [] if UNKNOWN in visible else [each for each in visible.split(",") if each]
    if launch.launcher == "deepspeed" and ids and {"num_gpus", "num_nodes"} & launch.flags.keys():
        if ids != [str(index) for index in range(processes or len(ids))]:
            message = "With --num_gpus or --num_nodes, deepspeed ignores CUDA_VISIBLE_DEVICES and counts from GPU 0."
            yield launch.issue(rules.FLAG_IGNORED, message, f"Use --include localhost:{','.join(ids)} alone.")
        ids = []
    gpus = min(filter(None, (len(ids), allocated)), default=None)
    if not gpus or not processes or gpus == processes:
        return
    origin = "the allocation" if gpus == allocated else "CUDA_VISIBLE_DEVICES"
    message = f"{launch.launcher} starts {processes} on each node, and {origin} has {format_count(gpus, 'GPU')}."
    if processes > gpus:
        yield launch.issue(rules.GPU_COUNT, message)
    elif gpus == allocated:
        fix = "num_processes is the total over all nodes." if launch.launcher == "accelerate" else None
        yield launch.issue(rules.IDLE_GPUS, message, fix)


def check_trainer_flags(launch: Launch, job: Job) -> Iterator[Issue]:
    """The Trainer demands that each literal value of the config equals its own argument."""
    given: dict[str, tuple[str, object]] = {
        key: (flag, as_real(launch.script_flags.get(flag))) for flag, key in _TRAINER_FLAGS.items()
    }
    for flag in {"fp16", "bf16"} & launch.script_flags.keys():
        given[f"{flag}.enabled"] = (flag, as_boolean(launch.script_flags[flag] or "true"))
    for key, (flag, value) in sorted(given.items()):
        node = job.config[key]
        if value is not None and isinstance(node.value, int | float) and node.value != value:
            written = f"--{flag} {launch.script_flags[flag]}".strip()
            message = f"{written} contradicts {key}, which is {node.shown} on line {node.line} of {node.source.path}."
            yield launch.issue(rules.FLAG_CONFLICT, message)
