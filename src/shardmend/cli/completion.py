"""The `completion` command, which sets up click's shell completion."""

import click

from shardmend.cli.options import json_option


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@json_option
def command(shell: str, as_json: bool) -> int:
    """Print a shell script that completes commands, options, paths and finding ids.

    \b
    To enable it, add one line to your shell's start-up file:
      ~/.bashrc                   eval "$(shardmend completion bash)"
      ~/.zshrc, after compinit    eval "$(shardmend completion zsh)"
      ~/.config/fish/config.fish  shardmend completion fish | source

    \b
    Exit codes:
      0  the script was printed
      2  bad usage
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer is not None
    script = completer(click.get_current_context().find_root().command, {}, "shardmend", "_SHARDMEND_COMPLETE").source()
    if as_json:
        from shardmend.cli.render import print_json

        print_json({"script": script})
    else:
        click.echo(script)
    return 0
