"""Check the files of a training job without running them.

Scripts are read first, then launch scripts, Accelerate configs and DeepSpeed configs. Each kind can link to the later
kinds, and can show how the job uses them: with or without the Trainer, and on how many ranks.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_count, shorten
from shardmend.preflight.configs.accelerate import deepspeed_section, launcher
from shardmend.preflight.configs.accelerate.fsdp import FsdpSection, check_fsdp
from shardmend.preflight.configs.accelerate.values import parse_count
from shardmend.preflight.configs.deepspeed.checks import check_deepspeed, is_deepspeed_config
from shardmend.preflight.configs.deepspeed.job import Integration, Job
from shardmend.preflight.configs.deepspeed.resolved import describe_settings
from shardmend.preflight.configs.kinds import Kind, detect_kind, is_json, unknown_kind_error
from shardmend.preflight.configs.launch import checks as launch_checks
from shardmend.preflight.configs.launch.launches import Launch, find_launches
from shardmend.preflight.configs.launch.shell import UNKNOWN, parse_commands
from shardmend.preflight.configs.reading.json_tree import parse_json
from shardmend.preflight.configs.reading.source import (
    UNCHECKED,
    Issue,
    ParseError,
    SourceFile,
    UnrecognisedFileError,
    read_source,
)
from shardmend.preflight.configs.reading.tree import Node, check_duplicate_keys
from shardmend.preflight.configs.reading.yaml_tree import parse_yaml
from shardmend.preflight.configs.report import LintOptions, LintReport, ResolvedConfig
from shardmend.preflight.configs.scripts import checks as script_checks
from shardmend.preflight.configs.scripts.program import Program

_ANY_AUTO = re.compile(r"""["']auto["']""")
_TRAINER_ONLY_AUTO = re.compile(r'"(?:betas|eps)"\s*:\s*"auto"')
_TRAINER_ARGUMENTS = frozenset({"output_dir", "per_device_train_batch_size"})


class _Context(NamedTuple):
    """What the other files of the job show about how a config is used. None means unknown."""

    uses_trainer: bool | None = None
    uses_accelerate: bool = False
    world_size: int | None = None
    launch: Launch | None = None
    script_adds_keys: bool = False


def lint(paths: Sequence[str], options: LintOptions, unsaved: Iterable[SourceFile] = ()) -> LintReport:
    """Check the files of one job. A source in `unsaved` replaces the file at its path, which need not exist."""
    return _Linter(options, unsaved).run(paths)


class _Linter:
    def __init__(self, options: LintOptions, unsaved: Iterable[SourceFile]) -> None:
        self._options = options
        self._sources = {os.path.realpath(source.path): source for source in unsaved}
        self._issues: dict[str, list[Issue]] = {}
        self._resolved: list[ResolvedConfig] = []
        self._contexts: list[_Context] = []

    def run(self, paths: Sequence[str]) -> LintReport:
        skipped_errors = [UnrecognisedFileError] if self._options.skip_unknown else []
        files = []
        for path in paths:
            with contextlib.suppress(*skipped_errors):
                source = self._read(path)
                files.append((detect_kind(source, require_content=self._options.skip_unknown), source))
        checks: dict[Kind, Callable[[SourceFile, _Context], object]] = {
            "python": self._check_script,
            "shell": self._check_shell,
            "accelerate": self._check_accelerate,
            "deepspeed": self._check_deepspeed,
        }
        for kind, check in checks.items():
            pending = [source for file_kind, source in files if file_kind == kind and source.path not in self._issues]
            # With several configs of one kind, it is unknown which of them the other files describe.
            context = self._merge_contexts() if len(pending) == 1 and not self._options.skip_unknown else _Context()
            for source in pending:
                with contextlib.suppress(*skipped_errors):
                    check(source, context)
        issues = []
        for file_issues in self._issues.values():
            issues += sorted(file_issues, key=lambda issue: issue.finding.line or 0)
        distinct = {repr(config): config for config in self._resolved}.values()  # This drops duplicates.
        return LintReport(tuple(self._issues), self._options.release, tuple(dict.fromkeys(issues)), tuple(distinct))

    def _merge_contexts(self) -> _Context:
        """Return what the files so far show, leaving out anything on which they disagree."""
        trainer_uses = {context.uses_trainer for context in self._contexts} - {None}
        world_sizes = {context.world_size for context in self._contexts} - {None}
        return _Context(
            uses_trainer=trainer_uses.pop() if len(trainer_uses) == 1 else None,
            uses_accelerate=any(context.uses_accelerate for context in self._contexts),
            world_size=world_sizes.pop() if len(world_sizes) == 1 else None,
            script_adds_keys=any(context.script_adds_keys for context in self._contexts),
        )

    def _read(self, path: str) -> SourceFile:
        real_path = path if "\0" in path else os.path.realpath(path)
        if real_path not in self._sources:
            self._sources[real_path] = read_source(path)
        return self._sources[real_path]

    def _read_linked(self, source: SourceFile, path: str) -> SourceFile | None:
        """Look in the working folder, as the libraries do, and then beside `source`, where the job may be started."""
        for candidate in (path, os.path.join(os.path.dirname(source.path), path)):
            if os.path.isfile(candidate):
                short = os.path.normpath(candidate)
                try:
                    return self._read(short if os.path.realpath(short) == os.path.realpath(candidate) else candidate)
                except UnrecognisedFileError as error:  # The job needs this file, so it is never skipped.
                    raise ShardmendError(f"{error} {source.path} names it as a config.") from None
        return None

    def _add(self, source: SourceFile, issues: Iterable[Issue]) -> None:
        self._issues.setdefault(source.path, []).extend(issues)

    def _choose_integration(self, context: _Context, *, suggests_trainer: bool) -> tuple[Integration, bool]:
        """Return the integration, and whether it was guessed from `suggests_trainer` for lack of other evidence."""
        uses_trainer = context.uses_trainer if self._options.trainer is None else self._options.trainer == "hf"
        assumed = uses_trainer is None
        if uses_trainer or (assumed and suggests_trainer):
            return "trainer", assumed
        return "accelerate" if context.uses_accelerate else "raw", assumed

    def _add_job(self, config: Node, integration: Integration, context: _Context, *, assumed: bool) -> Job:
        config.is_open |= context.script_adds_keys
        job = Job(config, integration, self._options.release.version, self._options.world_size or context.world_size)
        settings = describe_settings(job)
        self._resolved.append(ResolvedConfig(config.source.path, settings, integration, assumed, job.stage))
        return job

    def _check_deepspeed(self, source: SourceFile, context: _Context, *, is_linked: bool = False) -> Job | None:
        pattern = _TRAINER_ONLY_AUTO if context.uses_accelerate else _ANY_AUTO
        integration, assumed = self._choose_integration(context, suggests_trainer=bool(pattern.search(source.text)))
        try:
            config, issues = parse_json(source, strict=integration != "raw")
        except ParseError as error:
            self._add(source, [error.issue])
            return None
        is_config = config.is_block if is_linked else is_deepspeed_config(config)
        if not is_config:
            raise unknown_kind_error(source)
        job = self._add_job(config, integration, context, assumed=assumed)
        self._add(source, [*issues, *check_deepspeed(job)])
        if context.launch and integration == "trainer":
            self._add(context.launch.source, launch_checks.check_trainer_flags(context.launch, job))
        return job

    def _check_script(self, source: SourceFile, _: _Context) -> None:
        program = Program(source)
        issues, detected = list(script_checks.check_program(program)), script_checks.detect_integration(program)
        context = _Context(
            uses_trainer=None if detected is None else detected == "trainer",
            uses_accelerate=detected == "accelerate",
            script_adds_keys=script_checks.uses_lightning_strategy(program),
        )
        self._contexts.append(context)
        for config in script_checks.find_configs(program):
            has_auto = any(node.value == "auto" for node in config.walk())
            integration, assumed = self._choose_integration(context, suggests_trainer=has_auto)
            issues += check_duplicate_keys(config)
            issues += check_deepspeed(self._add_job(config, integration, context, assumed=assumed))
        self._add(source, map(program.locate_in_cell, issues))

    def _check_accelerate(self, source: SourceFile, context: _Context) -> Node | None:
        try:
            config, issues = parse_json(source, strict=True) if is_json(source) else parse_yaml(source)
        except ParseError as error:
            self._add(source, [error.issue])
            return None
        if not launcher.is_accelerate_config(config):
            raise unknown_kind_error(source)
        if context.launch:
            config = launcher.apply_flags(config, context.launch.flags)
        self._add(source, [*issues, *launcher.check_launcher(config)])
        kind, ranks = launcher.distributed_type(config), self._options.world_size or launcher.world_size(config)
        settings = {
            "launch": f"{kind}, {format_count(ranks, 'rank')}" if ranks else kind,
            "precision": launcher.mixed_precision(config) or "no",
        }
        context = context._replace(uses_accelerate=kind == "DEEPSPEED", world_size=launcher.data_parallel_size(config))
        if kind == "DEEPSPEED":
            self._check_deepspeed_section(config, context, settings)
        elif kind == "FSDP":
            fsdp = FsdpSection(config["fsdp_config"])
            self._add(source, check_fsdp(fsdp))
            self._resolved.append(ResolvedConfig(source.path, settings | fsdp.describe_settings(), uses_fsdp=True))
        else:
            self._resolved.append(ResolvedConfig(source.path, settings))
        has_link = deepspeed_section.find_link(config) is not None
        if has_link and kind != "DEEPSPEED":  # The link is unused, but it shows that the JSON is meant for Accelerate.
            self._contexts.append(context._replace(uses_accelerate=True))
        elif kind != "FSDP" and not has_link:
            self._contexts.append(context)
        return config

    def _check_deepspeed_section(self, config: Node, context: _Context, settings: dict[str, str]) -> None:
        source, link = config.source, deepspeed_section.find_link(config)
        if link is None:
            has_auto = config["deepspeed_config.gradient_accumulation_steps"].value == "auto"
            integration, assumed = self._choose_integration(context, suggests_trainer=has_auto)
            stage = deepspeed_section.zero_stage(config["deepspeed_config"])
            self._add(source, deepspeed_section.check_settings(config, integration, self._options.release.version))
            settings |= deepspeed_section.describe_settings(config)
            self._resolved.append(ResolvedConfig(source.path, settings, integration, assumed, stage))
        else:
            self._resolved.append(ResolvedConfig(source.path, {"launch": settings["launch"]}))
            self._add(source, deepspeed_section.check_conflicts(config))
            linked = self._read_linked(source, str(link.value))
            if linked is None:
                self._add(source, [deepspeed_section.missing_file_issue(link)])
                self._contexts.append(context)
            job = self._check_deepspeed(linked, context, is_linked=True) if linked else None
            stage = job.stage if job else None
        self._add(source, deepspeed_section.check_section(config, stage))

    def _check_shell(self, source: SourceFile, context: _Context) -> None:
        commands = parse_commands(source)
        launches = list(find_launches(source, commands))
        self._add(source, launch_checks.check_shell_syntax(source, commands, launches))
        if not launches and not self._options.skip_unknown:
            message = "The script has no torchrun, deepspeed or accelerate launch command."
            self._add(source, [source.issue(UNCHECKED, None, message)])
        for launch in launches:
            flags = launch.script_flags
            has_trainer_flags = flags.keys() >= _TRAINER_ARGUMENTS and "deepspeed_config" not in flags
            uses_trainer = has_trainer_flags or context.uses_trainer
            self._check_launch(launch, _Context(uses_trainer, launch=launch, script_adds_keys=context.script_adds_keys))

    def _check_launch(self, launch: Launch, context: _Context) -> None:
        layout = launch_checks.process_layout(launch)
        linked = self._read_from_flag(launch, launch.flags.get("config_file"))
        if linked and (config := self._check_accelerate(linked, context)):
            processes, machines = parse_count(config["num_processes"]), launcher.machine_count(config)
            layout = launch_checks.process_layout(launch, processes, machines)
        self._add(launch.source, launch_checks.check_launch(launch, layout))
        flags = launch.script_flags
        # `--deepspeed FILE` is the Trainer's flag. Scripts that call DeepSpeed themselves have `--deepspeed_config`.
        uses_trainer = bool(flags.get("deepspeed")) or context.uses_trainer
        context = context._replace(uses_trainer=uses_trainer, world_size=layout.world_size)
        path = flags.get("deepspeed") or flags.get("deepspeed_config")
        if linked := self._read_from_flag(launch, path):
            self._check_deepspeed(linked, context, is_linked=True)
        elif path:
            self._contexts.append(context)

    def _read_from_flag(self, launch: Launch, path: str | None) -> SourceFile | None:
        linked = self._read_linked(launch.source, path) if path else None
        if path and not linked:
            reason = "its path is computed" if UNKNOWN in path else "it was not found"
            message = f"The config {shorten(path.replace(UNKNOWN, '...'))} was not checked, because {reason}."
            self._add(launch.source, [launch.issue(UNCHECKED, message, "Pass that config to `shardmend lint` too.")])
        return linked
