"""`lint`: tell what each file is, follow its links, and judge each config on the route that it takes."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shardmend.findings import configs as rules
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_count, shorten
from shardmend.preflight.configs.accelerate import deepspeed_section, launcher
from shardmend.preflight.configs.accelerate.fsdp import Fsdp, check_fsdp
from shardmend.preflight.configs.accelerate.values import whole
from shardmend.preflight.configs.deepspeed.checks import check_deepspeed, is_deepspeed_config
from shardmend.preflight.configs.deepspeed.job import Job, Route
from shardmend.preflight.configs.deepspeed.resolved import resolved
from shardmend.preflight.configs.kinds import Kind, detect_kind, is_json, unrecognised
from shardmend.preflight.configs.launch import checks as launch_checks
from shardmend.preflight.configs.launch.launches import Launch, find_launches
from shardmend.preflight.configs.launch.shell import UNKNOWN, parse_commands
from shardmend.preflight.configs.reading.json_tree import parse_json
from shardmend.preflight.configs.reading.source import Issue, ParseError, SourceFile, UnrecognisedFileError, read_source
from shardmend.preflight.configs.reading.tree import Node, repeated_keys
from shardmend.preflight.configs.reading.yaml_tree import parse_yaml
from shardmend.preflight.configs.report import LintOptions, LintReport, Resolved
from shardmend.preflight.configs.scripts import checks as script_checks
from shardmend.preflight.configs.scripts.program import Program

_AUTO = re.compile(r"""["']auto["']""")
_ONLY_THE_TRAINER_FILLS = re.compile(r'"(?:betas|eps)"\s*:\s*"auto"')
_TRAINER_ARGUMENTS = frozenset({"output_dir", "per_device_train_batch_size"})


class _Context(NamedTuple):
    """What the files that lead to a config say about it."""

    trainer: bool | None = None
    accelerate: bool = False
    world_size: int | None = None
    launch: Launch | None = None
    is_completed: bool = False
    """The script adds keys to the config."""


def lint(paths: Sequence[str], options: LintOptions, unsaved: Iterable[SourceFile] = ()) -> LintReport:
    """Judge the files of one job. A text in `unsaved` stands in for the file at its path, which need not exist."""
    return _Linter(options, unsaved).run(paths)


class _Linter:
    def __init__(self, options: LintOptions, unsaved: Iterable[SourceFile]) -> None:
        self._options = options
        self._sources = {os.path.realpath(source.path): source for source in unsaved}
        self._issues: dict[str, list[Issue]] = {}
        self._resolved: list[Resolved] = []
        self._clues: list[_Context] = []

    def run(self, paths: Sequence[str]) -> LintReport:
        files = []
        for path in paths:
            with self._skipping():
                source = self._read(path)
                files.append((detect_kind(source, require_content=self._options.skip_unknown), source))
        # Each kind of file may say something about the kinds after it.
        steps: dict[Kind, Callable[[SourceFile, _Context], object]] = {
            "python": self._python,
            "shell": self._shell,
            "accelerate": self._yaml,
            "deepspeed": self._json,
        }
        for kind, step in steps.items():
            waiting = [source for its_kind, source in files if its_kind == kind and source.path not in self._issues]
            # Of several configs, none can be taken for the one that the other files use.
            context = self._agreed() if len(waiting) == 1 else _Context()
            for source in waiting:
                with self._skipping():
                    step(source, context)
        issues = (issue for found in self._issues.values() for issue in sorted(found, key=_line))
        settings = {repr(each): each for each in self._resolved}.values()
        return LintReport(tuple(self._issues), self._options.release, tuple(dict.fromkeys(issues)), tuple(settings))

    def _skipping(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.suppress(UnrecognisedFileError) if self._options.skip_unknown else contextlib.nullcontext()

    def _agreed(self) -> _Context:
        """What the files so far say, as far as they do not contradict each other."""
        clues = [] if self._options.skip_unknown else self._clues
        trainers = {clue.trainer for clue in clues} - {None}
        sizes = {clue.world_size for clue in clues} - {None}
        return _Context(
            trainers.pop() if len(trainers) == 1 else None,
            any(clue.accelerate for clue in clues),
            sizes.pop() if len(sizes) == 1 else None,
            is_completed=any(clue.is_completed for clue in clues),
        )

    def _read(self, path: str) -> SourceFile:
        real = path if "\0" in path else os.path.realpath(path)
        if real not in self._sources:
            self._sources[real] = read_source(path)
        return self._sources[real]

    def _linked(self, source: SourceFile, path: str) -> SourceFile | None:
        """The libraries look in the working folder. The job may well be started in the linking file's."""
        for candidate in (path, os.path.join(os.path.dirname(source.path), path)):
            if os.path.isfile(candidate):
                short = os.path.normpath(candidate)
                try:
                    return self._read(short if os.path.realpath(short) == os.path.realpath(candidate) else candidate)
                except UnrecognisedFileError as error:  # a job needs this one, so it is never passed over
                    raise ShardmendError(f"{error} {source.path} names it as a config.") from None
        return None

    def _add(self, source: SourceFile, issues: Iterable[Issue]) -> None:
        self._issues.setdefault(source.path, []).extend(issues)

    def _route(self, context: _Context, guess: bool) -> tuple[Route, bool]:
        """`guess` is whether the config looks like one for the Trainer. Also returns whether the guess decided."""
        trainer = context.trainer if self._options.trainer is None else self._options.trainer == "hf"
        if guess if trainer is None else trainer:
            return "trainer", trainer is None
        return "accelerate" if context.accelerate else "raw", trainer is None

    def _job(self, config: Node, route: Route, context: _Context, *, assumed: bool) -> Job:
        config.is_open |= context.is_completed
        job = Job(config, route, self._options.release.version, self._options.world_size or context.world_size)
        self._resolved.append(Resolved(config.source.path, route, assumed, resolved(job)))
        return job

    def _json(self, source: SourceFile, context: _Context, *, is_linked: bool = False) -> Job | None:
        sign = _ONLY_THE_TRAINER_FILLS if context.accelerate else _AUTO
        route, assumed = self._route(context, bool(sign.search(source.text)))
        try:
            config, issues = parse_json(source, strict=route != "raw")
        except ParseError as error:
            self._add(source, [error.issue])
            return None
        if not (config.is_block if is_linked else is_deepspeed_config(config)):
            raise unrecognised(source)
        job = self._job(config, route, context, assumed=assumed)
        self._add(source, [*issues, *check_deepspeed(job)])
        if context.launch and route == "trainer":
            self._add(context.launch.source, launch_checks.check_trainer_flags(context.launch, job))
        return job

    def _python(self, source: SourceFile, _: _Context) -> None:
        program = Program(source)
        issues, used = list(script_checks.check_program(program)), script_checks.route_of(program)
        is_completed = script_checks.completes_config(program)
        context = _Context(None if used is None else used == "trainer", used == "accelerate", is_completed=is_completed)
        self._clues.append(context)
        for config in script_checks.configs_in(program):
            route, assumed = self._route(context, any(node.value == "auto" for node in config.walk()))
            issues += repeated_keys(config, rules.DUPLICATE_KEY, "Only this one counts.")
            issues += check_deepspeed(self._job(config, route, context, assumed=assumed))
        self._add(source, map(program.placed, issues))

    def _yaml(self, source: SourceFile, context: _Context) -> Node | None:
        try:
            config, issues = parse_json(source, strict=True) if is_json(source) else parse_yaml(source)
        except ParseError as error:
            self._add(source, [error.issue])
            return None
        if not launcher.is_accelerate_config(config):
            raise unrecognised(source)
        if context.launch:
            config = launcher.overridden(config, context.launch.flags)
        self._add(source, [*issues, *launcher.check_launcher(config)])
        kind, processes = launcher.type_of(config), self._options.world_size or launcher.world_size_of(config)
        settings = {
            "launch": f"{kind}, {format_count(processes, 'rank')}" if processes else kind,
            "precision": launcher.precision_of(config)[1] or "no",
        }
        context = context._replace(accelerate=kind == "DEEPSPEED", world_size=launcher.batch_ranks_of(config))
        if kind == "DEEPSPEED":
            self._deepspeed_section(config, context, settings)
        elif kind == "FSDP":
            fsdp = Fsdp(config["fsdp_config"])
            self._add(source, check_fsdp(fsdp))
            self._resolved.append(Resolved(source.path, None, False, settings | fsdp.resolved))
        else:
            self._resolved.append(Resolved(source.path, None, False, settings))
        is_linking = deepspeed_section.link_of(config) is not None
        if is_linking and kind != "DEEPSPEED":  # the link is not followed, but shows what the JSON was written for
            self._clues.append(context._replace(accelerate=True))
        elif kind != "FSDP" and not is_linking:
            self._clues.append(context)
        return config

    def _deepspeed_section(self, config: Node, context: _Context, settings: dict[str, str]) -> None:
        source, link = config.source, deepspeed_section.link_of(config)
        if link is None:
            route, assumed = self._route(
                context, config["deepspeed_config.gradient_accumulation_steps"].value == "auto"
            )
            stage = deepspeed_section.stage_of(config["deepspeed_config"])
            self._add(source, deepspeed_section.check_settings(config, route, self._options.release.version))
            settings |= deepspeed_section.resolved_settings(config)
            self._resolved.append(Resolved(source.path, route, assumed, settings))
        else:
            self._resolved.append(Resolved(source.path, None, False, {"launch": settings["launch"]}))
            self._add(source, deepspeed_section.check_conflicts(config))
            linked = self._linked(source, str(link.value))
            if linked is None:
                message = f"{link.shown} is in neither the working folder nor this file's. The launch fails."
                self._add(source, [link.issue(rules.ACCEL_DS_FILE_MISSING, message)])
                self._clues.append(context)
            job = self._json(linked, context, is_linked=True) if linked else None
            stage = job.stage if job else None
        self._add(source, deepspeed_section.check_section(config, stage))

    def _shell(self, source: SourceFile, context: _Context) -> None:
        commands = parse_commands(source)
        launches = list(find_launches(source, commands))
        self._add(source, launch_checks.check_text(source, commands, launches))
        if not launches and not self._options.skip_unknown:
            message = "It has no torchrun, deepspeed or accelerate launch line."
            self._add(source, [source.issue(rules.UNCHECKED, None, message)])
        for launch in launches:
            is_trainer = (
                launch.script_flags.keys() >= _TRAINER_ARGUMENTS and "deepspeed_config" not in launch.script_flags
            )
            self._launch(
                launch, _Context(is_trainer or context.trainer, launch=launch, is_completed=context.is_completed)
            )

    def _launch(self, launch: Launch, context: _Context) -> None:
        shape = launch_checks.process_layout(launch)
        linked = self._named(launch, launch.flags.get("config_file"))
        if linked and (config := self._yaml(linked, context)):
            shape = launch_checks.process_layout(
                launch, whole(config["num_processes"]), whole(config["num_machines"]) or 1
            )
        self._add(launch.source, launch_checks.check_launch(launch, shape))
        flags = launch.script_flags
        # `--deepspeed FILE` is the Trainer's flag. Scripts that call DeepSpeed themselves have `--deepspeed_config`.
        trainer = bool(flags.get("deepspeed")) or context.trainer
        context = context._replace(trainer=trainer, world_size=shape.world_size)
        path = flags.get("deepspeed") or flags.get("deepspeed_config")
        if linked := self._named(launch, path):
            self._json(linked, context, is_linked=True)
        elif path:
            self._clues.append(context)

    def _named(self, launch: Launch, path: str | None) -> SourceFile | None:
        """The config that a flag names, if it can be found."""
        linked = self._linked(launch.source, path) if path else None
        if path and not linked:
            reason = "its path is computed" if UNKNOWN in path else "it is not here"
            message = f"The config {shorten(path.replace(UNKNOWN, '...'))} was not checked: {reason}."
            self._add(launch.source, [launch.issue(rules.UNCHECKED, message, "Name it as another FILE.")])
        return linked


def _line(issue: Issue) -> int:
    return issue.finding.line or 0
