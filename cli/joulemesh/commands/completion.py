"""`joulemesh completion`."""

import click
from click.shell_completion import get_completion_class

from joulemesh.options.declaring import Command, argument


@click.command("completion", cls=Command)
def command(shell: str = argument(click.Choice(["bash", "zsh", "fish"]))) -> None:
    """Print the script that completes commands, options and runs' names in a shell.

    \b
    bash: joulemesh completion bash > ~/.joulemesh.bash, and source that in ~/.bashrc
    zsh:  the same in ~/.zshrc, after compinit
    fish: joulemesh completion fish > ~/.config/fish/completions/joulemesh.fish
    """
    completer = get_completion_class(shell)
    assert completer
    root = click.get_current_context().find_root().command
    click.echo(completer(root, {}, "joulemesh", "_JOULEMESH_COMPLETE").source())
