"""What the run itself recorded of its versions, hardware, launch and settings. This machine is never asked."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchOpener
from shardmend.checkpoints.loading.load import LoadOptions, load_checkpoint
from shardmend.checkpoints.loading.locate import open_storage
from shardmend.checkpoints.loading.run_settings import read_batch
from shardmend.checkpoints.resharding.resume_call import ResumeCall, call_for_checkpoint
from shardmend.doctor.texts import head_of
from shardmend.findings.errors import ShardmendError
from shardmend.frameworks.batch import Batch
from shardmend.logs.parse.events import Kind, ParsedRun
from shardmend.preflight.configs.launch.checks import process_layout
from shardmend.preflight.configs.launch.launches import find_launches
from shardmend.preflight.configs.launch.shell import UNKNOWN, parse_commands
from shardmend.preflight.configs.reading.source import read_source
from shardmend.preflight.environment.pasted import check_pasted_report
from shardmend.storage.base import Storage, join

_HEAD_BYTES = 256 << 10
_LAUNCH = re.compile(
    r"(?m)(?:\bcmd = |^\+{1,3} |^\$ |^)"
    r"((?:\S{0,200}python[\d.]{0,5} (?:-u )?-m (?:deepspeed|torch\.dist)|(?:srun [^\n]{0,300}?)?"
    r"(?:torchrun|accelerate launch|deepspeed) (?=-|\S{1,200}\.py))[^\r\n]{1,4000})"
)
_ARGV = re.compile(r"\[('[^\]\n]{1,4000}')\] exits with return code")
_FLAG = re.compile(r"--([\w-]{1,60})(?:[ =]+(?!--)(\S{1,400}))?")
_ECHOED = re.compile(
    r"(?i)\b((?:max_)?seq(?:uence)?_len(?:gth)?|block_size|cutoff_len|model_max_length|gradient_checkpointing|lora_r"
    r"|model_name_or_path|dist_world_size)['\"]?[ .:=]{1,60}['\"]?([\w./-]{1,200})"
)
_GPU = re.compile(r"\b(?:NVIDIA|Tesla|AMD Instinct) (?:GeForce |RTX |GTX |Quadro ){0,2}[A-Z]{0,3}\d{1,4}[\w-]{0,24}")
_TRACKED = ("gpu", "gpu_count", "cpu_count", "os")


class Fact(NamedTuple):
    value: str
    file: str


class Details(NamedTuple):
    """What one checkpoint's metadata says beyond its health."""

    home: str
    files: dict[str, int | None]
    """Each with the rank that wrote it."""
    written_by: str | None
    config_path: str | None
    deepspeed: dict[str, object] | None
    batch: Batch | None
    arguments: dict[str, str]
    """The Trainer's."""
    resume: ResumeCall | None


def details_of(path: str) -> Details | None:
    storage, typed = open_storage(path)
    with closing(storage), contextlib.suppress(ShardmendError):
        source = load_checkpoint(storage, typed, LoadOptions(optimizer=True, quick=True, include_optimizer_state=True))
        metadata, home = source.metadata, source.paths.home
        return Details(
            home,
            {file: metadata.files.ranks.get(file) for file in [*metadata.files.paths, *metadata.files.ranks]},
            metadata.written_by,
            source.config_path if source.config else None,
            metadata.training.engine.config if metadata.training.engine else None,
            read_batch(source),
            _training_arguments(storage, join(home, "training_args.bin")),
            call_for_checkpoint(source),
        )
    return None


def _training_arguments(storage: Storage, path: str) -> dict[str, str]:
    with contextlib.suppress(ShardmendError), checked.parsing(path):
        return _scalars(TorchOpener(storage).open(path).value.attributes)
    return {}


def _scalars(values: Mapping[Any, Any]) -> dict[str, str]:
    plain = (str, bool, float)
    return {
        name: str(value)[:400]
        for name, value in values.items()
        if isinstance(name, str) and (isinstance(value, plain) or (isinstance(value, int) and abs(value) < 1 << 63))
    }


@dataclass
class Recorded:
    """Sources are added from the most trusted down, and the first to give a fact keeps it."""

    versions: dict[str, Fact] = field(default_factory=dict)
    hardware: dict[str, Fact] = field(default_factory=dict)
    settings: dict[str, Fact] = field(default_factory=dict)
    launch: Fact | None = None
    hosts: set[str] = field(default_factory=set)

    def count(self, *names: str) -> int | None:
        values = (self.settings[name].value for name in names if name in self.settings)
        return next((int(value) for value in values if re.fullmatch(r"[1-9][0-9]{0,7}", value)), None)

    def setting(self, name: str) -> str:
        return self.settings[name].value if name in self.settings else ""

    def add_logs(self, run: ParsedRun) -> None:
        for known, facts in ((self.versions, run.versions), (self.settings, run.settings)):
            for name, fact in facts.items():
                known.setdefault(name, Fact(fact.value, fact.line.file))
        self.hosts.update(run.ranks_by_host)
        for file in run.files[:4]:
            head = head_of(file, _HEAD_BYTES)
            _add(self.settings, ((name.lower(), value) for name, value in reversed(_ECHOED.findall(head))), file)
            _add(self.hardware, (("gpu", name) for name in _GPU.findall(head)), file)
            for line in _LAUNCH.findall(head)[-1:]:
                self._add_launch(line, file)
        for event in run.of_kind(Kind.EXIT)[-8:]:
            if argv := _ARGV.search(event.text):
                self._add_launch(shlex.join(re.findall(r"'([^']*)'", argv[1])), event.line.file)

    def add_tracker(self, folder: str) -> None:
        self.add_listing(join(folder, "requirements.txt"))
        path = join(folder, "wandb-metadata.json")
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            told = json.loads(head_of(path, _HEAD_BYTES))
            plain = _scalars(told)
            _add(self.hardware, ((name, plain[name]) for name in _TRACKED if name in plain), path)
            _add(self.versions, ((name, plain[name]) for name in ("python", "cuda") if name in plain), path)
            self.hosts.update([plain["host"]] if "host" in plain else [])
            self._add_launch(shlex.join([told.get("program"), *told.get("args", [])]), path)

    def add_listing(self, path: str) -> None:
        with contextlib.suppress(ShardmendError):
            _add(
                self.versions,
                check_pasted_report(head_of(path, _HEAD_BYTES).encode(), path).software.packages.items(),
                path,
            )

    def add_script(self, path: str) -> None:
        with contextlib.suppress(ShardmendError):
            source = read_source(path)
            launches = list(find_launches(source, parse_commands(source)))
            if len(launches) == 1:
                ranks = process_layout(launches[0]).world_size
                _add(self.settings, [("launched_ranks", str(ranks))] if ranks else [], path)
                self._add_launch(" ".join(launches[0].command.words).replace(UNKNOWN, "$..."), path)

    def add_checkpoint(self, details: Details) -> None:
        named = re.findall(r"(\w+) (\d[\w.+]*)", details.written_by or "")
        _add(self.versions, ((name.lower(), version) for name, version in named), details.home)
        _add(self.settings, details.arguments.items(), join(details.home, "training_args.bin"))
        # Transformers stamps a config with its own version as it saves. Any other config may be a download.
        if details.arguments and details.config_path and os.path.dirname(details.config_path) == details.home:
            stamps = re.findall(r'"(transformers)_version": "([\w.+]{1,40})"', head_of(details.config_path))
            _add(self.versions, stamps, details.config_path)

    def _add_launch(self, line: str, file: str) -> None:
        self.launch = self.launch or Fact(line, file)
        _add(self.settings, ((name.replace("-", "_"), value or "True") for name, value in _FLAG.findall(line)), file)


def _add(known: dict[str, Fact], pairs: Iterable[tuple[str, str]], file: str) -> None:
    for name, value in pairs:
        known.setdefault(name, Fact(value, file))
