"""`joulemesh mark`."""

import os
from collections.abc import Sequence
from contextlib import suppress

import click

from joulemesh.marks import journal
from joulemesh.marks.journal import Journal
from joulemesh.options import parsing
from joulemesh.options.declaring import Commands, argument, option
from joulemesh.terminal.output import say
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError, JoulemeshError


class _Marks(Commands):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _refused(error.format_message().removesuffix("."))
            raise
        except (ValueError, InputError) as error:
            raise _refused(str(error).removeprefix("--work: ")) from None


@click.group("mark", cls=_Marks)
def command() -> None:
    """Mark a phase or work, from a script under `joulemesh run`.

    Outside a run this warns and exits with 0, so that the script also works unmeasured.
    It exits with 1 if the run may lack the mark without its report saying so.
    """


@command.command()
def begin(phase: str = argument(str)) -> None:
    """Begin a phase. One called performance becomes the headline."""
    _edge(phase, begins=True)


@command.command()
def end(phase: str = argument(str)) -> None:
    """End a phase."""
    _edge(phase, begins=False)


@command.command()
def work(
    amounts: Sequence[str] = argument(str, nargs=-1, required=True, metavar="UNIT=N..."),
    phase: str | None = option(
        "TEXT", "The phase that did it; by default, those under way.", type=str
    ),
) -> None:
    """Add work, such as tokens=2.5e7."""
    done = journal.checked_work(parsing.work(amounts))
    _post("work", "" if phase is None else journal.checked_name(phase), done, _script())


def _edge(phase: str, *, begins: bool) -> None:
    _post("phase", journal.checked_name(phase), begins, False, _script())


def _script() -> str:
    return journal.process(os.getppid())


def _refused(reason: str) -> InputError:
    """A script may go on after a mistake, and its report must then say so."""
    with suppress(JoulemeshError):
        _post("lost", reason)
    return InputError(reason)


def _post(*entry: object) -> None:
    """A loss that the report cannot tell of is an error."""
    if enclosing := Journal.enclosing():
        try:
            enclosing.post(*entry)
        except OSError as error:
            say(f"warning: the mark is lost: {error}")
    elif state := journal.remote_state():
        _send(state, Clock().now_ns(), entry)
    elif journal.VARIABLE in os.environ:
        raise JoulemeshError(
            "the run has ended or cannot be reached from here, so its report lacks this mark"
        )
    else:
        say("warning: this is not under `joulemesh run`, so the mark is ignored")


def _send(state: journal.State, at_ns: int, entry: Sequence[object]) -> None:
    """Raises unless the collector has it, since a scheduler may end the process that tries on."""
    from joulemesh.marks.ledger import lone_marks
    from joulemesh.marks.sender import Sender
    from joulemesh.marks.to_collector import ToCollector

    sender = Sender(ToCollector.of(state))
    if not sender.send(lone_marks(at_ns, entry), read=True):
        later = ". It is tried in the background for an hour, so do not repeat it"
        raise JoulemeshError(
            f"{sender.trouble}. Until the mark arrives, the run's report lacks it and cannot tell"
            f"{later if sender.hand_over() else ''}"
        )
