"""What a command asks of torchrun, deepspeed or accelerate, and what SLURM is asked to give it."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardmend.findings.finding import Rule, Severity
from shardmend.preflight.configs.launch.shell import UNKNOWN, Command
from shardmend.preflight.configs.reading.source import Issue, SourceFile

Flags = dict[str, str]
"""By name, with underscores and no dashes in front. A flag without a value has the empty text."""

_SWITCHES = frozenset(
    {"standalone", "use_env", "no_python", "module", "m", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi"}
    | {"multi_gpu", "use_deepspeed", "use_fsdp", "cpu", "debug", "same_network", "quiet", "bind_cores_to_rank"}
)
_SLURM_SHORT = {"N": "nodes", "n": "ntasks", "G": "gpus"}


class Launch(NamedTuple):
    source: SourceFile
    command: Command
    launcher: str
    before: list[str]
    """The words in front of the launcher, such as srun and its flags."""
    flags: Flags
    script_flags: Flags

    def issue(self, rule: Rule, message: str, fix: str | None = None, *, severity: Severity | None = None) -> Issue:
        return self.source.issue(rule, self.command.line, message, fix, severity=severity)


def count(flags: Flags, *names: str) -> int | None:
    value = next((flags[name] for name in names if name in flags), "")
    return int(value) or None if re.fullmatch(r"[0-9]{1,9}", value) else None


def _flags(words: Sequence[str], *, stop: bool = False) -> tuple[Flags, int]:
    """With `stop`, only up to the first word that is neither a flag nor its value. Also where that word is."""
    flags, index = {}, 0
    while index < len(words) and (words[index].startswith("-") or not stop):
        name, equals, value = words[index].partition("=")
        index += 1
        if name.startswith("-"):
            name = name.lstrip("-").replace("-", "_")
            has_value = index < len(words) and not words[index].startswith("-") and not words[index].endswith(".py")
            if not equals and has_value and name not in _SWITCHES:
                value, index = words[index], index + 1
            flags[name] = value
    return flags, index


def _launcher_at(words: list[str], index: int) -> tuple[str, int] | None:
    """The launcher that starts at this word, and where its flags begin."""
    word = os.path.basename(words[index])
    if word in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
        return "torchrun", index + 1
    if word == "accelerate" and words[index + 1 : index + 2] == ["launch"]:
        return "accelerate", index + 2
    return ("deepspeed", index + 1) if word == "deepspeed" and (index == 0 or words[0] == "srun") else None


def find_launches(source: SourceFile, commands: list[Command]) -> Iterator[Launch]:
    for command in commands:
        words = command.words
        found = next(((at, found) for at in range(len(words)) if (found := _launcher_at(words, at))), None)
        if found and words[0] not in ("echo", "printf", "pip", "which", "pkill", "grep"):
            at, (launcher, start) = found
            flags, script = _flags(words[start:], stop=True)
            if UNKNOWN in words[start + script : start + script + 1]:
                flags[UNKNOWN] = ""  # this may be more flags, and not the script
            yield Launch(source, command, launcher, words[:at], flags, _flags(words[start + script :])[0])


def slurm_flags(words: Sequence[str]) -> Flags:
    spaced = [part for word in words for part in re.sub(r"^(-[NnG])(\d)", r"\1 \2", word).split()]
    return {_SLURM_SHORT.get(name, name): value for name, value in _flags(spaced)[0].items()}


def directives_of(source: SourceFile) -> Flags:
    """SLURM reads them only up to the first command."""
    words = []
    for line in (match[0] for match in re.finditer(r"[^\r\n]+", source.text)):
        if line.startswith("#SBATCH"):
            words += line[1:].partition("#")[0].split()[1:]
        elif line.strip() and not line.lstrip("\ufeff \t").startswith("#"):
            break
    return slurm_flags(words)


class Allocation(NamedTuple):
    """None is a figure that the file does not give."""

    nodes: int | None
    tasks_per_node: int | None
    gpus_per_node: int | None


def allocation_of(flags: Flags) -> Allocation:
    nodes, tasks = count(flags, "nodes"), count(flags, "ntasks_per_node", "tasks_per_node")
    if nodes and (total := count(flags, "ntasks")):
        tasks = -(-total // nodes)
    gres = re.search(r"(?:^|,)gpu:(?:[\w.-]+:)?(\d+)(?:,|$)", flags.get("gres", ""))
    typed = {name: value.rpartition(":")[2] for name, value in flags.items()} | {"gres": gres[1] if gres else ""}
    gpus = count(typed, "gpus_per_node") or count(typed, "gres")
    if not gpus and nodes and (total := count(typed, "gpus")) and total % nodes == 0:
        gpus = total // nodes
    if not gpus and tasks and (each := count(typed, "gpus_per_task")):
        gpus = tasks * each
    return Allocation(nodes, tasks, gpus)
