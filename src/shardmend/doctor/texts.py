"""Find a run's logs, configs and scripts among its data, caches and trackers. Only the ends of a file are read."""

import contextlib
import os
import re
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

import webencodings

from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.runs import UNCHECKED
from shardmend.logs.parse import sources
from shardmend.preflight.configs.kinds import detect_kind
from shardmend.preflight.configs.reading.source import read_source
from shardmend.storage.base import join

MAX_DEPTH = 6
MAX_FOLDERS = 20_000
MAX_ENTRIES = 50_000
"""In one folder. A job of 16,000 ranks with a log and a dump for each has fewer; a folder of samples has more."""
MAX_SNIFFED = 2_000
_HEAD_BYTES = 64 << 10
_CONFIG_DEPTH = 2

_PEEKED = 500

_OF_A_TOOL = re.compile(r"(?i)\.(?!logs?$).*|__pycache__|wandb|mlruns|venv|node_modules|site-packages")
_OF_DATA = re.compile(r"(?i)(.*[-_])?(data|datasets?|cache)|images|samples")
_OF_A_RUN = re.compile(r"(?i)(checkpoint|ckpt|global_step)[-_]?\d+|checkpoints|trainer_state\.json")
_CONFIG = re.compile(r"(?i).*\.(py|ipynb|sh|bash|sbatch|slurm|ya?ml|h?json|jsonc)")
_IS_CODE = re.compile(r"(?i).*\.(py|ipynb|sh|bash|sbatch|slurm|ya?ml)")
_NOT_THE_JOBS = re.compile(
    r"(zero_to_|modeling_|configuration_|tokeniz|setup\.|test_|vocab|__).*|.*\.(index|pt\.trace)\.json.*"
)
_LAUNCHES = re.compile(r"#SBATCH|torchrun|accelerate +launch|torch\.distributed|deepspeed")
_TRAINS = re.compile(r"\.backward\(|Trainer\(|\.train\(|deepspeed\.initialize|optimizer")
_LOG = re.compile(r"(?i)(.*\.(log|out|err|[oe]\d+)|(.*[._-])?std(out|err))([._-]?\d+|\.old|\.bak)?(\.(gz|bz2|xz))?")
_MAYBE_LOG = re.compile(
    r"(?i)[^.]*|.*\.(txt|\d+|logs|output|error|console|rank\d+)(\.gz)?|.*\.log[._-].*|.*(trace|dump).*"
    r"|(.*[._-])?(logs?|metrics)\.jsonl|error\.json"
)
_SIGN_OF_A_LOG = re.compile(
    r"(?m)Traceback \(most recent|^\W{0,2}(\w{0,5} ?\[?)?[\d/-]{4,10}[ T]\d\d:\d\d:\d\d|\[rank\d"
    r"|profiling_name|pg_config"
    r"|\bloss['\"]?[:= ]{1,4}['\"]?(\d+\.\d|nan)|^(\w+\.){0,9}\w+Error: |NCCL (INFO|WARN)|slurmstepd|py_callstack"
)
_LISTING = re.compile(r"(?i).*(freeze|pip[-_]list|ds_report|collect_env).*")
"""Not a `requirements.txt` of the project's own, which says what was wished for."""


@dataclass
class RunFiles:
    logs: list[str] = field(default_factory=list)
    configs: list[str] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    """Each `trainer_state.json`."""
    models: list[str] = field(default_factory=list)
    """Each model's `config.json`."""
    listings: list[str] = field(default_factory=list)
    """The output of `pip freeze` and its like."""
    trackers: list[str] = field(default_factory=list)
    """The `files` folder of wandb's last run."""
    named: set[str] = field(default_factory=set)
    crowded: set[str] = field(default_factory=set)
    notes: list[Finding] = field(default_factory=list)
    sniffed: int = 0

    def add_named(self, path: str) -> None:
        name = os.path.basename(path)
        self.named.add(path)
        if name == "trainer_state.json":
            self.states.append(path)
        elif not os.path.isfile(path):  # stdin or a pipe, which can be read only once
            self.logs.append(path)
        elif name.lower().endswith(".json") and _is_model_config(path):
            self.models.append(path)
        elif _LISTING.fullmatch(name) or name.startswith("requirements"):
            self.listings.append(path)
        else:
            (self.configs if _is_named_config(path) else self.logs).append(path)

    def add_folder(self, top: str) -> None:
        waiting, seen = deque([(top, 0)]), {os.path.realpath(top)}
        while waiting:
            folder, depth = waiting.popleft()
            for path in self._take_in(folder, depth):
                if (real := os.path.realpath(path)) in seen:
                    continue
                if depth == MAX_DEPTH or len(seen) > MAX_FOLDERS:
                    self.notes.append(UNCHECKED("Folders that lie too deep, or are too many, to be searched.", top))
                    break
                seen.add(real)
                waiting.append((path, depth + 1))

    def _take_in(self, folder: str, depth: int) -> list[str]:
        """Sort one folder's files, and return the folders in it that may hold more."""
        try:
            with os.scandir(folder) as scan:
                entries = sorted(islice(scan, MAX_ENTRIES + 1), key=lambda entry: sources.natural_sort_key(entry.name))
        except OSError as error:
            self.notes.append(UNCHECKED(f"It cannot be listed: {error.strerror}.", folder))
            return []
        if len(entries) > MAX_ENTRIES:
            self.crowded.add(folder)
            self.notes.append(UNCHECKED(f"It holds more than {MAX_ENTRIES:,} files, and is taken for data.", folder))
            return []
        names = [entry.name for entry in entries]
        if depth and not {"pyvenv.cfg", "conda-meta"}.isdisjoint(names):
            return []
        folders = [name for name in names if os.path.isdir(join(folder, name))]
        files = sources.keep_last_job(folder, sorted(set(names) - set(folders)), self.notes)
        for name in sorted(files, key=sources.natural_sort_key):
            self._sort(join(folder, name), name, depth)
        if "wandb" in folders:
            self._add_tracker(join(folder, "wandb"))
        folders = sources.keep_last_attempt(folder, folders, self.notes)
        return [join(folder, name) for name in folders if not is_passed_over(join(folder, name))]

    def _sort(self, path: str, name: str, depth: int) -> None:
        if name.startswith(".") or not os.path.isfile(path):
            return
        if name == "trainer_state.json":
            self.states.append(path)
        elif _LISTING.fullmatch(name) and not _CONFIG.fullmatch(name):
            self.listings.append(path)
        elif _LOG.fullmatch(name):
            if not os.access(path, os.R_OK):
                self.notes.append(UNCHECKED("This log may not be read.", path, severity="warning"))
            elif os.path.getsize(path):
                self.logs.append(path)
        elif _MAYBE_LOG.fullmatch(name) and not _NOT_THE_JOBS.fullmatch(name) and not _IS_CODE.fullmatch(name):
            self.logs += [path] * (self._may_sniff(path) and _looks_like_a_log(path))
        elif depth <= _CONFIG_DEPTH and _CONFIG.fullmatch(name) and not _NOT_THE_JOBS.fullmatch(name):
            if name == "config.json" and _is_model_config(path):
                self.models.append(path)
            elif not os.access(path, os.R_OK):
                self.notes.append(UNCHECKED("This file may not be read.", path))
            elif self._may_sniff(path) and _is_the_jobs(path):
                self.configs.append(path)

    def _may_sniff(self, path: str) -> bool:
        self.sniffed += 1
        if self.sniffed == MAX_SNIFFED:
            self.notes.append(UNCHECKED("From this file on, logs were told by their names alone.", path))
        return self.sniffed < MAX_SNIFFED

    def _add_tracker(self, folder: str) -> None:
        try:
            runs = [name for name in os.listdir(folder) if re.match(r"(offline-)?run-\d", name)]
        except OSError:
            return
        newest = sorted(runs, key=lambda name: name.removeprefix("offline-"))[-1:]
        self.trackers += [join(folder, f"{name}/files") for name in newest]


def is_passed_over(folder: str) -> bool:
    """A run may be named for its data, as `sft_alpaca_data` is, so the first entries of such a folder are seen."""
    name = os.path.basename(folder)
    if not _OF_DATA.fullmatch(name):
        return bool(_OF_A_TOOL.fullmatch(name))
    with contextlib.suppress(OSError), os.scandir(folder) as scan:
        return not any(_OF_A_RUN.fullmatch(entry.name) for entry in islice(scan, _PEEKED))
    return True


def logs_beside(folder: str) -> list[str]:
    """SLURM and nohup write where the job was started, which is often one level above its output. The newest first."""
    above = os.path.normpath(os.path.join(folder, ".."))
    with contextlib.suppress(OSError), os.scandir(above) as scan:
        logs = [entry for entry in islice(scan, MAX_ENTRIES) if _LOG.fullmatch(entry.name) and entry.is_file()]
        return [os.path.normpath(log.path) for log in sorted(logs, key=lambda log: -log.stat().st_mtime)]
    return []


def _looks_like_a_log(path: str) -> bool:
    """Start-up may print pages of anything, and the error is at the end."""
    if _SIGN_OF_A_LOG.search(head_of(path)):
        return True
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - _HEAD_BYTES))
        return bool(_SIGN_OF_A_LOG.search(file.read(_HEAD_BYTES).decode("latin-1")))
    return False


def head_of(path: str, most_bytes: int = _HEAD_BYTES) -> str:
    """The start of a regular file as text, unpacked. Empty if it cannot be read."""
    head = bytearray()
    for chunk in sources.read_chunks(sources.Source(path, False), []) if os.path.isfile(path) else ():
        if len(head := head + chunk) >= most_bytes:
            break
    return str(webencodings.decode(bytes(head), "utf-8")[0])


def _is_model_config(path: str) -> bool:
    return bool(re.search(r'"(model_type|architectures)"\s*:', head_of(path, 1 << 20)))


def _is_named_config(path: str) -> bool:
    """A log names its launcher and echoes its config, so under another name a config is what shows no sign of a log."""
    name, head = os.path.basename(path), head_of(path)
    if _CONFIG.fullmatch(name):
        return not (name.endswith(".json") and re.search(r'"(log_history|profiling_name|py_callstack)"', head))
    if _LOG.fullmatch(name) or _SIGN_OF_A_LOG.search(head) or "Error" in head:
        return False
    try:
        return bool(detect_kind(read_source(path), require_content=True))
    except ShardmendError:
        return False


def _is_the_jobs(path: str) -> bool:
    try:
        source = read_source(path)
        kind = detect_kind(source, require_content=True)
    except ShardmendError:
        return False
    sign = {"python": _TRAINS, "shell": _LAUNCHES}.get(kind)
    return sign is None or bool(sign.search(source.text))
