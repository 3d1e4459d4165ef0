"""Excerpts of shell scripts and command lines: launches, scheduler directives and harmless variables."""

import os
import re
from collections.abc import Mapping, Sequence

from shardmend.doctor.report.harmless import is_harmless, is_ordinary_name, is_script_or_config, is_variable
from shardmend.doctor.report.omissions import OMITTED, Omissions
from shardmend.doctor.report.secrets import is_secret_name
from shardmend.findings.formatting import format_count
from shardmend.preflight.configs.launch.shell import split_statements
from shardmend.preflight.configs.reading.source import BOM, SourceFile

_LAUNCHER = re.compile(
    r"torchrun|accelerate|deepspeed|python[\d.]{0,5}|srun|mpirun|mpiexec|llamafactory-cli|axolotl|trl|tune|swift"
)
_COMMAND_WORDS = frozenset(
    {"launch", "run", "train", "sft", "dpo", "exec", "env", "nohup", "time", "bash", "sh", "uv", "docker", "ssh"}
    | {"singularity", "apptainer", "ninja", "nvcc", "which", "c++", "gcc", "git", "curl", "--", "$...", "...", "2>&1"}
    | {"auto_wrap", "offload"}  # the further words of --fsdp, in a command whose quotes are gone
)
_PREFIXES = frozenset({"export", "local", "declare", "readonly", "then", "else", "do", "if", "{", "eval"})
_ONLY_MENTIONS = frozenset({"echo", "printf", "pip", "conda", "which", "pkill", "grep", "module", "ml", "cd"})
_SCHEDULER_NAMES = {"t": "time", "W": "time", "G": "gpus", "n": "ntasks", "l": "resources", "gpu": "resources"}

_DIRECTIVE = re.compile(r"(#SBATCH|#PBS|#BSUB|#\$)[ \t]+(-[^#]*).*")
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\S)+""", re.DOTALL)
_ASSIGNMENT = re.compile(r"(\+{0,2}(?P<name>[\w.]+)\+?)=(?P<value>.*)", re.DOTALL)
_FLAG = re.compile(r"(--[a-z][\w.-]*|-[A-Za-z]|-gpu|-np)(?:=(.*))?", re.DOTALL)
_COUNT_FLAG = re.compile(r"-[NnGc]\d{1,4}")
_MOST_NESTED = 3


def script_excerpt(source: SourceFile, omissions: Omissions) -> str:
    """Return the parts of a script that may be shown, each with its line number, and a count of the rest."""
    text = re.sub(r"\r\n?", "\n", source.text.removeprefix(BOM))
    shown = []
    for number, line in enumerate(text.split("\n"), 1):
        if directive := _DIRECTIVE.fullmatch(line):
            options = _arguments(_WORD.findall(directive[2]), omissions, aliases=_SCHEDULER_NAMES)
            shown.append((number, f"{directive[1]} {options}"))
    left_out = 0
    for number, words in split_statements(SourceFile(source.path, text)):
        if statement := _statement(words, omissions):
            shown.append((number, statement))
        else:
            left_out += 1
    omissions.omitted_commands += left_out
    lines = [f"{number:>4}  {line}" for number, line in sorted(shown, key=lambda pair: pair[0])]
    return "\n".join([*lines, f"[Left out: {format_count(left_out, 'other command')}, and all comments.]"])


def command_excerpt(line: str, omissions: Omissions) -> str:
    """Return a command line with its programs, its flags and their harmless values."""
    return _arguments(_WORD.findall(line), omissions)


def statement_excerpt(line: str, omissions: Omissions) -> str:
    """Return what a script's excerpt would show of this one statement."""
    return _statement(_WORD.findall(line), omissions) or omissions.omit(line)


def _statement(words: list[str], omissions: Omissions) -> str | None:
    """Return a launch or an assignment of harmless values, and None for any other statement."""
    while words and words[0] in _PREFIXES:
        words = words[1:]
    if not words or words[0] in _ONLY_MENTIONS:
        return None
    assignments = [match for word in words if (match := _ASSIGNMENT.fullmatch(word))]
    if len(assignments) == len(words):
        is_shown = any(_is_shown(each["name"], _unquoted(each["value"])) for each in assignments)
    else:
        is_shown = _has_launcher(words) or words[0].startswith("--") or is_variable(_unquoted(words[0]))
    return _arguments(words, omissions) if is_shown else None


def _is_shown(name: str, value: str) -> bool:
    return is_ordinary_name(name) and (is_harmless(name, value) or _holds_arguments(name, value))


def _has_launcher(words: Sequence[str]) -> bool:
    parts = (part for word in words for part in _unquoted(word).split())
    return any(_LAUNCHER.fullmatch(os.path.basename(part)) for part in parts)


def _holds_arguments(name: str, value: str) -> bool:
    """Tell whether a value is itself part of a command, as those of `ARGS="--lr 1"` and `bash -c "..."` are."""
    words = value.split()
    if len(words) < 2 or is_secret_name(name, is_quoted=True):
        return False
    return _has_launcher(words) or any(word.startswith("--") for word in words)


def _unquoted(word: str) -> str:
    if len(word) > 1 and word[0] + word[-1] in ('""', "''", "()"):
        return word[1:-1]
    return word


def _arguments(
    words: Sequence[str], omissions: Omissions, *, aliases: Mapping[str, str] | None = None, depth: int = 0
) -> str:
    """Join the words that may be shown. A run of others becomes one mark."""
    shown: list[str] = []
    flag_name = ""
    for word in words:
        text = _unquoted(word)
        flag = _FLAG.fullmatch(text)
        assignment = _ASSIGNMENT.fullmatch(text)
        if flag and is_ordinary_name(name := flag[1].lstrip("-")):
            name = (aliases or {}).get(name, name)
            if flag[2] is None:
                shown.append(flag[1])
                flag_name = name
                continue
            shown.append(f"{flag[1]}={_value(name, flag[2], omissions, depth)}")
        elif flag_name and (is_harmless(flag_name, text) or is_secret_name(flag_name, is_quoted=True)):
            shown.append(_value(flag_name, word, omissions, depth))
        elif assignment and _may_be_assigned(assignment["name"], flag_name):
            shown.append(f"{assignment[1]}={_value(assignment['name'], assignment['value'], omissions, depth)}")
        elif _is_program_or_file(text) or (is_variable(text) and not flag_name):
            omissions.shown_values.add(text)
            shown.append(text)
        else:
            value = _value("", word, omissions, depth)
            if value != OMITTED or shown[-1:] != [OMITTED]:
                shown.append(value)
        flag_name = ""
    return " ".join(shown)


def _may_be_assigned(name: str, flag_name: str) -> bool:
    """After a flag only a variable is assigned, as in `-x NCCL_DEBUG=INFO`. Other text there is the flag's value."""
    return is_ordinary_name(name) and (not flag_name or name.isupper() or "." in name)


def _is_program_or_file(word: str) -> bool:
    if word in _COMMAND_WORDS or _COUNT_FLAG.fullmatch(word) or is_script_or_config(word):
        return True
    return bool(_LAUNCHER.fullmatch(os.path.basename(word))) and is_script_or_config(f"{word}.sh")


def _value(name: str, word: str, omissions: Omissions, depth: int) -> str:
    value = _unquoted(word)
    if depth < _MOST_NESTED and _holds_arguments(name, value):
        words = _WORD.findall(re.sub(r"\\\n|(?<!\S)#[^\n]*", " ", value))
        return f'"{_arguments(words, omissions, depth=depth + 1)}"'
    return OMITTED if omissions.setting(name, value) == OMITTED else word
