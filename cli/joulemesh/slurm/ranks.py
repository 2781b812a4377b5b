"""Makes the ranks of one Slurm step on one node measure once: the first to come does it for all."""

import math
import os
import signal
import time
from collections.abc import Callable

from joulemesh.marks import meeting
from joulemesh.measuring import signals
from joulemesh.slurm import allocation
from joulemesh.terminal.output import say

_POLL_S = 0.02
_START_S = 20.0


def are_many() -> bool:
    return allocation.in_step() and allocation.number("SLURM_STEP_NUM_TASKS") > 1


class Ranks:
    """A rank's script may measure several commands in turn. The ranks' nth ones belong together."""

    def __init__(self) -> None:
        step = "\0".join(os.environ.get(name, "") for name in allocation.STEP_VARIABLES)
        rank = allocation.number("SLURM_LOCALID")
        self._seat: meeting.Seat | None = None
        try:
            self.suffix = meeting.take_turn(step, rank)
            """Of the run's id: the same on every node."""
            seat = meeting.Seat(self.suffix)
            self.leads = seat.host_lock is not None
            self.late = self.leads and not meeting.is_first_host(self.suffix)
            """The node's other ranks had ended when this one came, so it measures the node anew."""
            self._seat = seat
        except OSError as error:
            say(f"warning: {error}; this node is measured by its first rank, and until that ends")
            self.suffix, self.leads, self.late = os.urandom(4).hex(), rank == 0, False
        self.journal = self._seat.journal if self._seat else None

    def await_start(self) -> None:
        """Or the beginning of this rank's work would go unmeasured."""
        if shared := self.journal:
            _wait(lambda: bool(shared.state()) or not meeting.has_host(shared), _START_S)

    def finish(self, *, wait: bool) -> None:
        """Wait until this node's other ranks have ended their commands, or a signal ends the step."""
        if seat := self._seat:
            seat.leave()
            if not _wait(lambda: meeting.adjourn(seat.journal), math.inf if wait else 0):
                say("warning: other ranks on this node still run, and the rest of that is left out")


def _wait(done: Callable[[], bool], limit_s: float) -> bool:
    deadline = time.monotonic() + limit_s
    while not done():
        if time.monotonic() >= deadline or signal.sigpending() & signals.ENDING:
            return False
        time.sleep(_POLL_S)
    return True
