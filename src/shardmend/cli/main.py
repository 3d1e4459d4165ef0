"""The `shardmend` command: its list of commands, and the one place where errors become messages and exit codes."""

import errno
import gc
import os
import signal
import sys
from importlib import import_module
from typing import Any, NoReturn

import click

from shardmend._version import __version__
from shardmend.cli import completion, streams, usage
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import no_working_directory, vanished, working_directory
from shardmend.storage.stopping import COMMITTING

COMMANDS = {
    "doctor": "What went wrong with this run, and what do I type next?",
    "inspect": "What is in this checkpoint? Reads metadata only.",
    "check": "Can I trust it? Reads every checksum and value.",
    "latest": "Which is the newest healthy checkpoint of a run?",
    "merge": "Give me a model that loads. Refuses damaged data.",
    "repair": "The same, from whatever survives.",
    "reshard": "Give me a checkpoint that resumes on other ranks, or in another framework.",
    "seal": "Make later damage provable, and lost files rebuildable.",
    "diff": "Do these hold the same model, whatever their layouts?",
    "logs": "Which error is the cause, on which rank?",
    "lint": "Will this config or script do what I mean?",
    "plan": "Will it fit?",
    "env": "Is this machine ready?",
    "report": "One redacted file for a bug report.",
    "explain": "What does this finding, error line or symptom mean?",
    "completion": "Print the script that completes commands, paths and ids in a shell.",
}
"""Each is a module of this package with a `command` in it, imported on use."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"shardmend.cli.{cmd_name}").command
        return completion.with_paths(command) if ctx.resilient_parsing else command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        return completion.named(COMMANDS, incomplete) + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100, "token_normalize_func": usage.canonical}


@click.group(cls=_Commands, context_settings=_SETTINGS, epilog="For a finding's [id], run `shardmend explain ID`.")
@click.version_option(__version__, "-V", "--version", prog_name="shardmend")
def cli() -> None:
    """Rescue DeepSpeed, FSDP and Transformers runs: their checkpoints, logs and configs, without torch.

    If a run has died, start with `shardmend doctor RUN`.

    A path may be a run's folder (its newest checkpoint is taken), a checkpoint, a folder inside one, or a file.
    It may be in a bucket (s3://, gs://, az://) or on the Hugging Face Hub (hf://).
    Only `lint --fix` changes its input, and nothing that a file names is run.
    """


_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stopped(BaseException):
    """Unwinds like Ctrl-C, which click would turn into an exit code that means "recoverable"."""


def _stop(number: int, _frame: object) -> None:
    _ignore_signals()  # let the clean-up finish
    if not COMMITTING.is_set():
        raise _Stopped(number)


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _describe(error: OSError) -> ShardmendError:
    """Return the refusal for a failed system call that no command put into words."""
    if isinstance(error, FileNotFoundError) and working_directory() is None:
        return no_working_directory()
    if isinstance(error, FileNotFoundError) and error.filename:
        return vanished(str(error.filename))
    if error.filename:
        return ShardmendError(f"Cannot use {error.filename}: {error.strerror}.")
    return ShardmendError(f"A system call failed: {error.strerror or error}.")


def _without_stdout(error: OSError, code: int) -> int:
    """Say that stdout could not be written, and return the exit code.

    A verdict other than 0 stands, and so does a written output. Otherwise the printed answer was the result.
    """
    if error.errno == errno.EPIPE:  # the reader has seen enough, as `head` has, and needs no message
        return code if code or COMMITTING.is_set() else 128 + signal.SIGPIPE
    reason = "it is closed" if error.errno == errno.EBADF else error.strerror
    if code == 0 and COMMITTING.is_set():
        click.echo(f"warning: The output is complete, but the summary cannot be written to stdout: {reason}.", err=True)
        return 0
    click.echo(f"error: Cannot write to stdout: {reason}.", err=True)
    return code or 2


def run(arguments: list[str]) -> int:
    """Run one command and return its exit code."""
    arguments = usage.arranged(arguments)
    try:
        return int(cli.main(arguments, "shardmend", standalone_mode=False) or 0)
    except Exception as error:
        from shardmend.cli.render import print_failure

        if isinstance(error, click.ClickException):
            if not arguments:  # the error is the help page
                error.show()
                return 2
            error = usage.refusal(error, arguments, COMMANDS)
        elif isinstance(error, OSError):
            error = _describe(error)
        return print_failure(error, as_json="--json" in arguments)


def main() -> NoReturn:
    stdout = streams.protect()
    # We do no linear algebra, and starting a thread for each core is most of NumPy's import on a large machine.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if any("://" in argument for argument in sys.argv):
        from shardmend.storage import heap

        heap.share()
    # Reading metadata makes many objects and no cycles worth finding.
    gc.set_threshold(200_000, 50, 100)
    try:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, _stop)
        code = run(sys.argv[1:])
        _ignore_signals()
    except _Stopped as stopped:
        click.echo("\nInterrupted. No unfinished output was kept.", err=True)
        code = 128 + stopped.args[0]
    sys.stdout.flush()
    if stdout.error:
        code = _without_stdout(stdout.error, code)
    gc.freeze()  # spares the interpreter a last, slow collection
    sys.exit(code)
