"""Finds a run's logs, configs and checkpoints among its data and caches. Only the ends of a file are read."""

import contextlib
import os
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import webencodings

from shardmend.checkpoints.loading.locate import open_storage
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_command
from shardmend.findings.runs import UNCHECKED
from shardmend.frameworks import trainer
from shardmend.logs.parse import sources
from shardmend.preflight.configs.kinds import detect_kind
from shardmend.preflight.configs.reading.source import read_source
from shardmend.runs.listing import Loader
from shardmend.runs.search import RunCheckpoints, SeveralRunsError, search_run
from shardmend.storage.base import join

_FileKind = Literal["log", "config", "trainer state", "model config", "package list", "wandb folder"]

MAX_DEPTH = 6
MAX_FOLDERS = 20_000
MAX_ENTRIES = 50_000
"""The limit for one folder. 16,000 ranks with a log and a dump each make fewer; a folder of samples has more."""
MAX_SNIFFED = 2_000
"""How many files are opened to see what they are."""
_HEAD_BYTES = 64 << 10
_MAX_CONFIG_DEPTH = 2
_MAX_ENTRIES_PEEKED = 500

_CHECKPOINT_FILE = re.compile(r"(?s).*\.(pt|pth|pth\.tar|bin|ckpt|safetensors|distcp|metadata|index\.json)|latest")
_TOOL_FOLDER = re.compile(r"(?i)\.(?!logs?$).*|__pycache__|wandb|mlruns|venv|node_modules|site-packages")
_DATA_FOLDER = re.compile(r"(?i)(.*[-_])?(data|datasets?|cache)|images|samples")
_RUN_ENTRY = re.compile(r"(?i)(checkpoint|ckpt|global_step)[-_]?\d+|checkpoints|trainer_state\.json")
_CONFIG = re.compile(r"(?i).*\.(py|ipynb|sh|bash|sbatch|slurm|ya?ml|h?json|jsonc)")
_CODE = re.compile(r"(?i).*\.(py|ipynb|sh|bash|sbatch|slurm|ya?ml)")
_UNRELATED_FILE = re.compile(
    r"(zero_to_|modeling_|configuration_|tokeniz|setup\.|test_|vocab|__).*|.*\.(index|pt\.trace)\.json.*"
)
_LAUNCHES = re.compile(r"#SBATCH|torchrun|accelerate +launch|torch\.distributed|deepspeed")
_TRAINS = re.compile(r"\.backward\(|Trainer\(|\.train\(|deepspeed\.initialize|optimizer")
_LOG = re.compile(r"(?i)(.*\.(log|out|err|[oe]\d+)|(.*[._-])?std(out|err))([._-]?\d+|\.old|\.bak)?(\.(gz|bz2|xz))?")
_MAYBE_LOG = re.compile(
    r"(?i)[^.]*|.*\.(txt|\d+|logs|output|error|console|rank\d+)(\.gz)?|.*\.log[._-].*|.*(trace|dump).*"
    r"|(.*[._-])?(logs?|metrics)\.jsonl|error\.json"
)
_LOG_CONTENT = re.compile(
    r"(?m)Traceback \(most recent|^\W{0,2}(\w{0,5} ?\[?)?[\d/-]{4,10}[ T]\d\d:\d\d:\d\d|\[rank\d"
    r"|profiling_name|pg_config"
    r"|\bloss['\"]?[:= ]{1,4}['\"]?(\d+\.\d|nan)|^(\w+\.){0,9}\w+Error: |NCCL (INFO|WARN)|slurmstepd|py_callstack"
)
_PACKAGE_LIST = re.compile(r"(?i).*(freeze|pip[-_]list|ds_report|collect_env).*")
"""This excludes a project's own `requirements.txt`, which lists what was requested and not what is installed."""


@dataclass(frozen=True)
class Inventory:
    """Lists the files of one run, by kind."""

    paths: tuple[str, ...]
    """The command's arguments."""
    named: frozenset[str]
    """The files and exports that the user named. They count even where a file that was merely found would not."""
    logs: tuple[str, ...]
    configs: tuple[str, ...]
    """Configs, launch scripts and training scripts."""
    trainer_states: tuple[str, ...]
    model_configs: tuple[str, ...]
    package_lists: tuple[str, ...]
    """The output of `pip freeze` and similar commands."""
    wandb_folders: tuple[str, ...]
    """The `files` folder of each wandb directory's last run."""
    saves: RunCheckpoints
    findings: tuple[Finding, ...]

    def filter_named(self, paths: Sequence[str]) -> list[str]:
        """Return those of the paths that the user named."""
        return [path for path in paths if path in self.named]


def take_inventory(arguments: Sequence[str], load: Loader) -> Inventory:
    """Classify the named files, and search the named folders."""
    paths = tuple(dict.fromkeys(path if path == sources.STDIN else open_storage(path)[1] for path in arguments))
    scanner, saves, named = _Scanner(), RunCheckpoints(), set()
    for path in paths:
        is_checkpoint_file = _CHECKPOINT_FILE.fullmatch(os.path.basename(path))
        if os.path.isdir(path):
            scanner.scan_tree(path)
        elif path == sources.STDIN or (os.path.exists(path) and not is_checkpoint_file):
            named.add(path)
            scanner.files[_classify_named(path)].append(path)
            continue
        elif "://" in path:
            scanner.findings.append(UNCHECKED("Logs and configs in a bucket are not read. Download them first.", path))
        more = find_saves(path, scanner.crowded, load)
        if more.checkpoints and saves.checkpoints:  # a second model, to be compared with the run
            more = RunCheckpoints(exports=[] if path in saves.checkpoints else more.checkpoints[:1])
        if len(paths) > 1 and not more.checkpoints:
            named.update(more.exports)
        run, other = (more, saves) if more.checkpoints else (saves, more)
        exports = list(dict.fromkeys([*run.exports, *other.exports]))
        saves = replace(run, exports=exports, notes=[*run.notes, *other.notes])
    return Inventory(
        paths=paths,
        named=frozenset(named),
        logs=tuple(scanner.files["log"]),
        configs=tuple(scanner.files["config"]),
        trainer_states=tuple(scanner.files["trainer state"]),
        model_configs=tuple(scanner.files["model config"]),
        package_lists=tuple(scanner.files["package list"]),
        wandb_folders=tuple(scanner.files["wandb folder"]),
        saves=saves,
        findings=(*scanner.findings, *saves.notes),
    )


def find_saves(path: str, crowded: set[str], load: Loader) -> RunCheckpoints:
    """Return the checkpoints and exports at a path, outside the folders in `crowded` and those of data or tools."""
    try:
        return search_run(path, lambda folder: folder in crowded or _is_unrelated_folder(folder), load)
    except SeveralRunsError as error:
        error.fix = f"Choose one run, such as the one that saved last: {format_command('doctor', error.newest)}"
        raise


class _Scanner:
    """Searches folders breadth first, within the limits above."""

    def __init__(self) -> None:
        self.files: dict[_FileKind, list[str]] = defaultdict(list)
        self.findings: list[Finding] = []
        self.crowded: set[str] = set()
        self._sniffed = 0

    def scan_tree(self, top: str) -> None:
        """Classify the files in and below a folder."""
        queue, visited = deque([(top, 0)]), {os.path.realpath(top)}
        while queue:
            folder, depth = queue.popleft()
            for path in self._scan_folder(folder, depth):
                real_path = os.path.realpath(path)
                if real_path in visited:
                    continue
                if depth == MAX_DEPTH or len(visited) > MAX_FOLDERS:
                    self.findings.append(UNCHECKED("Some folders are too deep or too many to be searched.", top))
                    break
                visited.add(real_path)
                queue.append((path, depth + 1))

    def _scan_folder(self, folder: str, depth: int) -> list[str]:
        """Classify one folder's files, and return the subfolders that may hold more."""
        try:
            with os.scandir(folder) as scan:
                names = sorted((entry.name for entry in islice(scan, MAX_ENTRIES + 1)), key=sources.natural_sort_key)
        except OSError as error:
            self.findings.append(UNCHECKED(f"The folder cannot be listed: {error.strerror}.", folder))
            return []
        if len(names) > MAX_ENTRIES:
            self.crowded.add(folder)
            self.findings.append(UNCHECKED(f"The folder was skipped: it has more than {MAX_ENTRIES:,} files.", folder))
            return []
        if depth and not {"pyvenv.cfg", "conda-meta"}.isdisjoint(names):
            return []
        folders = [name for name in names if os.path.isdir(join(folder, name))]
        files = sources.keep_last_job(folder, sorted(set(names) - set(folders)), self.findings)
        for name in sorted(files, key=sources.natural_sort_key):
            if kind := self._classify(join(folder, name), name, depth):
                self.files[kind].append(join(folder, name))
        if "wandb" in folders:
            self._add_wandb_run(join(folder, "wandb"))
        folders = sources.keep_last_attempt(folder, folders, self.findings)
        return [join(folder, name) for name in folders if not _is_unrelated_folder(join(folder, name))]

    def _classify(self, path: str, name: str, depth: int) -> _FileKind | None:
        if name.startswith(".") or not os.path.isfile(path):
            return None
        if name == trainer.STATE_FILE:
            return "trainer state"
        if _PACKAGE_LIST.fullmatch(name) and not _CONFIG.fullmatch(name):
            return "package list"
        if _LOG.fullmatch(name):
            if os.access(path, os.R_OK):
                return "log" if file_size(path) else None
            self.findings.append(UNCHECKED("Permission to read this log is denied.", path, severity="warning"))
        elif _UNRELATED_FILE.fullmatch(name):
            return None
        elif _MAYBE_LOG.fullmatch(name) and not _CODE.fullmatch(name):
            return "log" if self._may_sniff(path) and _looks_like_log(path) else None
        elif depth <= _MAX_CONFIG_DEPTH and _CONFIG.fullmatch(name):
            if name == "config.json" and _is_model_config(path):
                return "model config"
            if os.access(path, os.R_OK):
                return "config" if self._may_sniff(path) and _is_training_config(path) else None
            self.findings.append(UNCHECKED("Permission to read this file is denied.", path))
        return None

    def _may_sniff(self, path: str) -> bool:
        self._sniffed += 1
        if self._sniffed == MAX_SNIFFED:
            self.findings.append(UNCHECKED("From this file on, logs were recognised only by their names.", path))
        return self._sniffed < MAX_SNIFFED

    def _add_wandb_run(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            if runs := [name for name in os.listdir(folder) if re.match(r"(offline-)?run-\d", name)]:
                newest = max(runs, key=lambda name: name.removeprefix("offline-"))
                self.files["wandb folder"].append(join(folder, f"{newest}/files"))


def find_log_beside(folder: str) -> str | None:
    """Return the newest log in the parent folder. SLURM and nohup write where the job was started, often there."""
    parent = os.path.normpath(os.path.join(folder, ".."))
    with contextlib.suppress(OSError), os.scandir(parent) as scan:
        if logs := [entry for entry in islice(scan, MAX_ENTRIES) if _LOG.fullmatch(entry.name) and entry.is_file()]:
            return os.path.normpath(max(logs, key=lambda log: log.stat().st_mtime).path)
    return None


def file_size(path: str) -> int:
    """Return a file's size in bytes, or 0 if the job has deleted it since it was found."""
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def read_head(path: str, min_bytes: int = _HEAD_BYTES) -> str:
    """Return the start of a regular file as text, decompressed, or nothing if it cannot be read."""
    if not os.path.isfile(path):
        return ""
    head = bytearray()
    for block in sources.read_chunks(sources.Source(path, False), []):
        head += block
        if len(head) >= min_bytes:
            break
    return str(webencodings.decode(bytes(head), "utf-8")[0])


def _is_unrelated_folder(folder: str) -> bool:
    """Return whether a folder holds data or a tool's files. A run may be named like data, as `sft_alpaca_data` is."""
    name = os.path.basename(folder)
    if not _DATA_FOLDER.fullmatch(name):
        return bool(_TOOL_FOLDER.fullmatch(name))
    with contextlib.suppress(OSError), os.scandir(folder) as scan:
        return not any(_RUN_ENTRY.fullmatch(entry.name) for entry in islice(scan, _MAX_ENTRIES_PEEKED))
    return True


def _classify_named(path: str) -> _FileKind:
    name = os.path.basename(path)
    if name == trainer.STATE_FILE:
        return "trainer state"
    if not os.path.isfile(path):  # stdin or a pipe, which can be read only once
        return "log"
    if name.lower().endswith(".json") and _is_model_config(path):
        return "model config"
    if _PACKAGE_LIST.fullmatch(name) or name.startswith("requirements"):
        return "package list"
    return "config" if _is_named_config(path) else "log"


def _looks_like_log(path: str) -> bool:
    """Test both ends of a file: start-up may print pages of anything, and the error is at the end."""
    if _LOG_CONTENT.search(read_head(path)):
        return True
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - _HEAD_BYTES))
        return bool(_LOG_CONTENT.search(file.read(_HEAD_BYTES).decode("latin-1")))
    return False


def _is_model_config(path: str) -> bool:
    return bool(re.search(r'"(model_type|architectures)"\s*:', read_head(path, 1 << 20)))


def _is_named_config(path: str) -> bool:
    """Logs echo launchers and configs, so a file without a config's suffix must also look nothing like a log."""
    name, head = os.path.basename(path), read_head(path)
    if _CONFIG.fullmatch(name):
        return not (name.endswith(".json") and re.search(r'"(log_history|profiling_name|py_callstack)"', head))
    if _LOG.fullmatch(name) or _LOG_CONTENT.search(head) or "Error" in head:
        return False
    try:
        return bool(detect_kind(read_source(path), require_content=True))
    except ShardmendError:
        return False


def _is_training_config(path: str) -> bool:
    """Return whether a file is a framework's config, or a script that trains or launches training."""
    try:
        source = read_source(path)
        kind = detect_kind(source, require_content=True)
    except ShardmendError:
        return False
    pattern = {"python": _TRAINS, "shell": _LAUNCHES}.get(kind)
    return pattern is None or bool(pattern.search(source.text))
