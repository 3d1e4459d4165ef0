"""Check a launch command against its SLURM allocation and its DeepSpeed config."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from shardmend.findings.catalogue import rule
from shardmend.findings.formatting import format_count, shorten
from shardmend.frameworks.deepspeed_config import as_boolean, as_float
from shardmend.preflight.configs.deepspeed.job import Job
from shardmend.preflight.configs.launch import launches
from shardmend.preflight.configs.launch.launches import Launch, flag_count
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
_REMOTE_COMMANDS = re.compile(r"\b(?:srun|ssh|pdsh|mpirun|mpiexec)\b")


class ProcessLayout(NamedTuple):
    """The number of nodes that a launcher expects, and of processes that it starts on each. None means unknown."""

    nodes: int | None
    per_node: int | None

    @property
    def world_size(self) -> int | None:
        """Return the total number of processes, or None if it is unknown."""
        return self.nodes * self.per_node if self.nodes and self.per_node else None


def process_layout(launch: Launch, processes: int | None = None, machines: int | None = None) -> ProcessLayout:
    """Return the layout of a launch. `processes` and `machines` are an Accelerate config's; flags override them."""

    def count_or_default(default: int | None, *names: str) -> int | None:
        may_be_given = any(name in launch.flags for name in (*names, UNKNOWN))
        return flag_count(launch.flags, *names) if may_be_given else default

    if launch.launcher == "torchrun":
        return ProcessLayout(count_or_default(1, "nnodes"), count_or_default(1, "nproc_per_node", "nproc"))
    if launch.launcher == "deepspeed":
        default_nodes = None if {"hostfile", "H", "include", "i"} & launch.flags.keys() else 1
        per_node = count_or_default(None, "num_gpus", "num_accelerators")
        return ProcessLayout(count_or_default(default_nodes, "num_nodes"), per_node)
    nodes, total = count_or_default(machines, "num_machines"), count_or_default(processes, "num_processes")
    return ProcessLayout(nodes, total // nodes if total and nodes and total >= nodes else None)


LINE_ENDS = rule(
    "launch-line-ends",
    "error",
    "A shell script has Windows line ends, a byte order mark or UTF-16 text. `sbatch` refuses such a script, and in "
    "a shell a backslash no longer continues a line.",
    "Save it as UTF-8 with Unix line ends, for instance with dos2unix.",
)
FLAG_IGNORED = rule(
    "launch-flag-ignored",
    "warning",
    "A flag or a variable of a launch line does not reach the program it is meant for.",
)


def _check_line_ends(source: SourceFile) -> Iterator[Issue]:
    if source.is_utf16:
        problem = "is UTF-16"
    elif source.text.startswith(BOM):
        problem = "has a byte order mark"
    elif re.match(r"[^\n]*\r", source.text):
        problem = "has Windows or old Mac line ends"
    else:
        return
    is_fatal = source.is_utf16 or re.search(r"#SBATCH|#!/|\\\r", source.text)
    message = f"The script {problem}, so neither sbatch nor a shell reads it correctly."
    yield source.issue(LINE_ENDS, 1, message, severity=None if is_fatal else "warning")


def check_shell_syntax(source: SourceFile, commands: list[Command], all_launches: list[Launch]) -> Iterator[Issue]:
    """Yield the issues with a script's encoding, line ends and line continuations."""
    yield from _check_line_ends(source)
    launch_ids = {id(launch.command) for launch in all_launches}
    for previous, command in pairwise(commands):
        if id(previous) in launch_ids and command.words and command.words[0].startswith("--"):
            message = f"{shorten(command.words[0], 60)} and what follows it are cut off from the launch above."
            fix = "End each line but the last with a backslash, with no space, comment or empty line after it."
            yield source.issue(FLAG_IGNORED, command.line, message, fix)


TASK_COUNT = rule(
    "launch-task-count",
    "error",
    "`srun` starts several launchers on a node, and each starts a process for every GPU.",
    "Set --ntasks-per-node=1: the launcher starts the other processes.",
)


def check_launch(launch: Launch, layout: ProcessLayout) -> Iterator[Issue]:
    """Yield the issues with the numbers of nodes, tasks and GPUs that a launch uses."""
    has_srun = "srun" in launch.prefix
    srun_flags = launches.parse_slurm_flags(launch.prefix[launch.prefix.index("srun") :]) if has_srun else {}
    directives = launches.parse_directives(launch.source)
    if "ntasks_per_node" in srun_flags or "nodes" in srun_flags:
        directives.pop("ntasks", None)
    allocation = launches.parse_allocation(directives | srun_flags)
    if has_srun and (allocation.tasks_per_node or 1) > 1 and layout.per_node != 1:
        message = f"srun starts {allocation.tasks_per_node} copies of {launch.launcher} on each node."
        yield launch.issue(TASK_COUNT, message)
    # An srun step on only some of the nodes is often one of several that a loop starts, so its count proves nothing.
    names_nodes = "w" in srun_flags or "nodelist" in srun_flags
    is_partial = names_nodes or flag_count(srun_flags, "nodes") == 1 or flag_count(srun_flags, "ntasks") == 1
    # The deepspeed launcher starts the other nodes itself.
    if allocation.nodes and layout.nodes and launch.launcher != "deepspeed" and not is_partial:
        yield from _check_nodes(launch, layout.nodes, allocation.nodes)
    yield from _check_gpus(launch, layout.per_node, allocation.gpus_per_node)
    after_script = launch.script_flags.keys() - launch.flags.keys()
    misplaced = [flag for flag in ("nnodes", "nproc_per_node") if flag in after_script]
    if launch.launcher == "torchrun" and misplaced and UNKNOWN not in launch.flags:
        message = f"--{misplaced[0]} comes after the script, so torchrun passes it to the script."
        yield launch.issue(FLAG_IGNORED, message, "Put the flag before the script's name.")


NODE_COUNT = rule(
    "launch-node-count",
    "error",
    "The launcher is started on a different number of nodes than it expects. It waits for missing nodes, or each "
    "node trains a model of its own.",
    "Start the launcher with srun, once on each node, and give it $SLURM_NNODES as the number of nodes.",
)
IDLE_GPUS = rule(
    "launch-idle-gpus",
    "note",
    "The job starts fewer processes than it has GPUs.",
    "Start one process for each GPU.",
)


def _check_nodes(launch: Launch, expected: int, allocated: int) -> Iterator[Issue]:
    waits = f"{launch.launcher} waits for {format_count(expected, 'node')}"
    if "srun" in launch.prefix:
        if expected == 1 and allocated > 1:
            message = f"{launch.launcher} expects one node but runs on {allocated}, so each node trains separately."
            yield launch.issue(NODE_COUNT, message, severity="warning")
        elif expected != allocated:
            yield launch.issue(NODE_COUNT, f"{waits}, but srun starts it on {allocated}.")
    elif not _REMOTE_COMMANDS.search(launch.source.text):
        # Accelerate may reach the other nodes itself, through DeepSpeed's launcher.
        if expected > 1 and launch.launcher == "torchrun":
            yield launch.issue(NODE_COUNT, f"{waits}, but without srun it runs only on the first node.")
        elif expected == 1 and allocated > 1:
            yield launch.issue(IDLE_GPUS, f"Only one of the job's {allocated} nodes is used.")


GPU_COUNT = rule(
    "launch-gpu-count",
    "error",
    "A node would start more processes than it has GPUs: `invalid device ordinal`, or `Duplicate GPU detected`.",
    "Start one process for each GPU.",
)


def _check_gpus(launch: Launch, processes: int | None, allocated: int | None) -> Iterator[Issue]:
    visible = launch.command.visible_devices
    gpu_ids = [] if UNKNOWN in visible else [each for each in visible.split(",") if each]
    if launch.launcher == "deepspeed" and gpu_ids and {"num_gpus", "num_nodes"} & launch.flags.keys():
        if gpu_ids != [str(index) for index in range(processes or len(gpu_ids))]:
            message = "With --num_gpus or --num_nodes, deepspeed ignores CUDA_VISIBLE_DEVICES and counts from GPU 0."
            yield launch.issue(FLAG_IGNORED, message, f"Use --include localhost:{','.join(gpu_ids)} instead.")
        gpu_ids = []
    gpus = min(filter(None, (len(gpu_ids), allocated)), default=None)
    if not gpus or not processes or gpus == processes:
        return
    origin = "the allocation" if gpus == allocated else "CUDA_VISIBLE_DEVICES"
    message = f"{launch.launcher} starts {processes} processes per node, but {origin} has {format_count(gpus, 'GPU')}."
    if processes > gpus:
        yield launch.issue(GPU_COUNT, message)
    elif gpus == allocated:
        fix = "num_processes is the total over all nodes." if launch.launcher == "accelerate" else None
        yield launch.issue(IDLE_GPUS, message, fix)


FLAG_CONFLICT = rule(
    "launch-flag-conflict",
    "error",
    "A flag contradicts the DeepSpeed config, and the Trainer refuses to start.",
    'Write "auto" for that setting in the config.',
)


def check_trainer_flags(launch: Launch, job: Job) -> Iterator[Issue]:
    """Yield an issue for each flag that differs from a literal value in the config, which the Trainer refuses."""
    flag_by_key: dict[str, tuple[str, object]] = {
        key: (flag, as_float(launch.script_flags.get(flag))) for flag, key in _TRAINER_FLAGS.items()
    }
    for flag in {"fp16", "bf16"} & launch.script_flags.keys():
        flag_by_key[f"{flag}.enabled"] = (flag, as_boolean(launch.script_flags[flag] or "true"))
    for key, (flag, value) in sorted(flag_by_key.items()):
        node = job.config[key]
        if value is not None and isinstance(node.value, int | float) and node.value != value:
            written = f"--{flag} {launch.script_flags[flag]}".strip()
            message = f"{written} contradicts {key}, which is {node.display} on line {node.line} of {node.source.path}."
            yield launch.issue(FLAG_CONFLICT, message)
