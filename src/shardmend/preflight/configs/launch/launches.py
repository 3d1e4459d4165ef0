"""Parse the torchrun, deepspeed and accelerate commands of a script, and the resources that it asks SLURM for."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardmend.findings.finding import Rule, Severity
from shardmend.preflight.configs.launch.shell import UNKNOWN, Command
from shardmend.preflight.configs.reading.source import Issue, SourceFile

Flags = dict[str, str]
"""Values by flag name, such as "nproc_per_node" for `--nproc-per-node`. A flag without a value maps to ""."""

_SWITCHES = frozenset(
    {"standalone", "use_env", "no_python", "module", "m", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi"}
    | {"multi_gpu", "use_deepspeed", "use_fsdp", "cpu", "debug", "same_network", "quiet", "bind_cores_to_rank"}
)
_SLURM_SHORT_FLAGS = {"N": "nodes", "n": "ntasks", "G": "gpus"}


class Launch(NamedTuple):
    """One command that starts training. `flags` are the launcher's, and `script_flags` follow the script's name."""

    source: SourceFile
    command: Command
    launcher: str
    prefix: list[str]
    """The words in front of the launcher, such as srun and its flags."""
    flags: Flags
    script_flags: Flags

    def issue(self, rule: Rule, message: str, fix: str | None = None, *, severity: Severity | None = None) -> Issue:
        """Return an issue at the line of this command."""
        return self.source.issue(rule, self.command.line, message, fix, severity=severity)


def flag_count(flags: Flags, *names: str) -> int | None:
    """Return the value of the first of these flags that is present, or None unless it is a positive integer."""
    value = next((flags[name] for name in names if name in flags), "")
    return int(value) or None if re.fullmatch(r"[0-9]{1,9}", value) else None


def _parse_flags(words: Sequence[str], *, stop_at_script: bool = False) -> tuple[Flags, int]:
    """Return the flags, and the index of the first word that was not parsed."""
    flags, index = {}, 0
    while index < len(words) and (words[index].startswith("-") or not stop_at_script):
        name, equals, value = words[index].partition("=")
        index += 1
        if name.startswith("-"):
            name = name.lstrip("-").replace("-", "_")
            has_value = index < len(words) and not words[index].startswith("-") and not words[index].endswith(".py")
            if not equals and has_value and name not in _SWITCHES:
                value, index = words[index], index + 1
            flags[name] = value
    return flags, index


def _find_launcher(words: list[str]) -> tuple[str, list[str], list[str]] | None:
    """Return the name of a command's launcher, the words before it and the words after it."""
    for index, word in enumerate(map(os.path.basename, words)):
        if word in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
            return "torchrun", words[:index], words[index + 1 :]
        if word == "accelerate" and words[index + 1 : index + 2] == ["launch"]:
            return "accelerate", words[:index], words[index + 2 :]
        if word == "deepspeed" and (index == 0 or words[0] == "srun"):
            return "deepspeed", words[:index], words[index + 1 :]
    return None


def find_launches(source: SourceFile, commands: list[Command]) -> Iterator[Launch]:
    """Yield the commands that run torchrun, deepspeed or `accelerate launch`."""
    for command in commands:
        match = _find_launcher(command.words)
        if match and command.words[0] not in ("echo", "printf", "pip", "which", "pkill", "grep"):
            launcher, prefix, arguments = match
            flags, script_index = _parse_flags(arguments, stop_at_script=True)
            if UNKNOWN in arguments[script_index : script_index + 1]:
                flags[UNKNOWN] = ""  # The word may expand to more flags instead of the script's name.
            yield Launch(source, command, launcher, prefix, flags, _parse_flags(arguments[script_index:])[0])


def parse_slurm_flags(words: Sequence[str]) -> Flags:
    """Return the flags of srun or sbatch under their long names."""
    separated_words = [part for word in words for part in re.sub(r"^(-[NnG])(\d)", r"\1 \2", word).split()]
    return {_SLURM_SHORT_FLAGS.get(name, name): value for name, value in _parse_flags(separated_words)[0].items()}


def parse_directives(source: SourceFile) -> Flags:
    """Return the flags in a script's #SBATCH lines, which SLURM reads only up to the first command."""
    words = []
    for line in (match[0] for match in re.finditer(r"[^\r\n]+", source.text)):
        if line.startswith("#SBATCH"):
            words += line[1:].partition("#")[0].split()[1:]
        elif line.strip() and not line.lstrip("\ufeff \t").startswith("#"):
            break
    return parse_slurm_flags(words)


class Allocation(NamedTuple):
    """The resources that SLURM is asked for. None stands for a number that the script does not give."""

    nodes: int | None
    tasks_per_node: int | None
    gpus_per_node: int | None


def parse_allocation(flags: Flags) -> Allocation:
    """Return the resources that SLURM's flags ask for."""
    nodes, tasks = flag_count(flags, "nodes"), flag_count(flags, "ntasks_per_node", "tasks_per_node")
    if nodes and (total := flag_count(flags, "ntasks")):
        tasks = -(-total // nodes)
    gres = re.search(r"(?:^|,)gpu:(?:[\w.-]+:)?(\d+)(?:,|$)", flags.get("gres", ""))
    # GPUs may be requested with a type, as in `a100:8`.
    counts = {name: value.rpartition(":")[2] for name, value in flags.items()} | {"gres": gres[1] if gres else ""}
    gpus = flag_count(counts, "gpus_per_node") or flag_count(counts, "gres")
    if not gpus and nodes and (total := flag_count(counts, "gpus")) and total % nodes == 0:
        gpus = total // nodes
    if not gpus and tasks and (gpus_per_task := flag_count(counts, "gpus_per_task")):
        gpus = tasks * gpus_per_task
    return Allocation(nodes, tasks, gpus)
