"""Makes the ranks of one Slurm step on one node measure once: the first to come does it for all.

They meet in TMPDIR, since containers may give each a /dev/shm of its own, and systemd empties that
when the user logs out. A link there leads to the journal, which is in memory.
"""

import math
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from joulemesh import polling
from joulemesh.marks import journal, meeting
from joulemesh.marks.journal import Journal
from joulemesh.measuring import gpu_choice, signals
from joulemesh.measuring.child import Child
from joulemesh.slurm import allocation
from joulemesh.terminal.output import say

_START_S = 20.0
_LINK = "journal"


class Ranks:
    """A rank's script may measure several commands in turn. The ranks' nth ones belong together."""

    def __init__(self) -> None:
        step = allocation.identity(*allocation.STEP_VARIABLES)
        rank = allocation.number("SLURM_LOCALID")
        self._seat: meeting.Seat | None = None
        try:
            seat = meeting.Seat(journal.root(tempfile.gettempdir()), step, rank)
            self.suffix = seat.turn
            """Of the run's id."""
            self.leads = seat.host_lock is not None
            self.late = self.leads and not seat.is_first_host()
            """The node's other ranks had ended when this one came, so it measures the node anew."""
            self._seat = seat
        except OSError as error:
            say(f"warning: {error}; this node is measured by its first rank, and until that ends")
            self.suffix, self.leads, self.late = os.urandom(4).hex(), rank == 0, False

    def follow(self, child: Child) -> int:
        """Runs the command of a rank whose node another measures."""
        if not self._seat:
            return child.run()
        shared = self._seat.journal
        link = shared.folder / _LINK
        # Or the beginning of this rank's work would go unmeasured.
        _wait(lambda: link.is_symlink() or not meeting.has_host(shared), _START_S)
        marks = Journal(link.resolve())
        child.add_variables({journal.VARIABLE: str(marks.folder)})
        if chosen := gpu_choice.variables():
            try:
                marks.post("gpus", chosen)
            except OSError as error:
                say(f"warning: the run's own GPUs may lack this rank's: {error}")
        if status := child.run():
            shared.fail(status)
        return status

    def announce_start(self, marks: Journal | None) -> None:
        if self._seat:
            with suppress(OSError):
                os.symlink(marks.folder if marks else os.devnull, self._seat.journal.folder / _LINK)

    def finish(self, *, wait: bool) -> dict[str, Any]:
        """Waits until this node's other ranks have ended. Returns how one failed, if one did."""
        if not (seat := self._seat):
            return {}
        seat.leave()
        _wait(lambda: meeting.adjourn(seat.journal), math.inf if wait else 0)
        if meeting.is_attended(seat.journal):
            say("warning: other ranks on this node still run, and the rest of that is left out")
        failure = seat.journal.failure()
        seat.journal.remove()
        return failure


def _wait(done: Callable[[], bool], limit_s: float) -> None:
    """A signal that ends the step ends this too."""
    polling.until(lambda: done() or signal.sigpending() & signals.ENDING, limit_s)
