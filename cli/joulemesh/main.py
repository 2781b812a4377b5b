"""The `joulemesh` command: finds the subcommand, and turns errors into one line and a status."""

import difflib
import importlib
import os
import sys
from typing import TYPE_CHECKING

import click

from joulemesh_proto import __version__
from joulemesh_proto.errors import InputError, JoulemeshError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Each is a module of joulemesh.commands, imported only when it is called.
COMMANDS = {
    "demo": "Measure a simulated cluster, and compare with its true energy.",
    "run": "Measure a command.",
    "sweep": "Find the most efficient setting: measure a command at several.",
    "mark": "Mark a phase or work, from a script under `joulemesh run`.",
    "sensors": "Show what can be read on this machine, and why the rest cannot.",
    "preflight": "Check, before a run, that every device would be measured well.",
    "calibrate": "Compare a meter with a certified one.",
    "analyze": "Report on a benchmark's logs and power files, with no service.",
    "agent": "Read this node's sensors and stream them to a collector.",
    "collector": "Store what agents deliver, and answer for runs and reports.",
    "keys": "Make and rotate a cluster's certificates and tokens.",
    "runs": "Start, stop, add, list and delete runs.",
    "slurm": "Mark a Slurm job as a run, from its prolog and epilog.",
    "top": "Watch a cluster's power, open runs and agents.",
    "report": "Report on stored runs.",
    "usage": "Add up who used the energy, and what it cost.",
    "compare": "Put runs, or groups of repeats, side by side.",
    "import": "Store a benchmark's logs and power files as runs.",
    "export": "Write stored runs as MLPerf Training logs, CSV, Parquet or bundles.",
    "store": "Back up, restore, describe and prune a store.",
    "completion": "Print the script for completion in bash, zsh or fish.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            close = difflib.get_close_matches(cmd_name, COMMANDS, n=1)
            if close and not ctx.resilient_parsing:
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {close[0]!r}?")
            return None
        module = "import_" if cmd_name == "import" else cmd_name
        command: click.Command = importlib.import_module(f"joulemesh.commands.{module}").command
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """A group's own would import every command for its help."""
        from click.shell_completion import CompletionItem

        fitting = (name for name in COMMANDS if name.startswith(incomplete))
        names = [CompletionItem(name, help=COMMANDS[name]) for name in fitting]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="joulemesh")
def cli() -> None:
    """How much energy a whole cluster used for a run, and what that bought."""


def main() -> None:
    from joulemesh.terminal.output import ReaderLeftError, abandon, prepare_streams, say

    prepare_streams()
    # gRPC logs each failed handshake, and NumPy starts a thread for each core that would only spin.
    # Set past `os.environ`, these reach no measured command.
    os.putenv("GRPC_VERBOSITY", os.environ.get("GRPC_VERBOSITY", "ERROR"))
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    try:
        status = cli.main(prog_name="joulemesh", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.UsageError as error:
        hint = f" (see `{error.ctx.command_path} --help`)" if error.ctx else ""
        say(f"error: {error.format_message()}{hint}")
        status = 2
    except (ReaderLeftError, BrokenPipeError):
        abandon(sys.stdout)
        status = 141
    except JoulemeshError as error:
        say(f"error: {error}")
        status = 2 if isinstance(error, InputError) else 1
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except MemoryError:
        say("error: out of memory; cut the files down to the part around the run, or allow more")
        status = 1
    except OSError as error:
        # Whatever the system refuses that no part of ours put into better words.
        say(f"error: {error}")
        abandon(sys.stdout)
        status = 1
    sys.exit(status or 0)
