"""Makes the ranks of one Slurm step on one node measure once: the first to come does it for all."""

import fcntl
import hashlib
import itertools
import os
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from joulemesh.measuring import scratch, signals
from joulemesh.slurm import allocation
from joulemesh.terminal.output import say

_POLL_S = 0.02
_START_S = 20.0


def are_many() -> bool:
    return allocation.in_step() and allocation.number("SLURM_STEP_NUM_TASKS") > 1


class Ranks:
    """A rank's script may measure several commands in turn. The ranks' nth ones belong together."""

    def __init__(self) -> None:
        told = (os.environ.get(name, "") for name in allocation.STEP_VARIABLES)
        step = hashlib.sha256(os.fsencode("\0".join(told)))
        rank = allocation.number("SLURM_LOCALID")
        self._folder: Path | None = None
        self._starting: int | None = None
        try:
            self._folder = _folder(f"{step.hexdigest()[:16]}-{allocation.number('SLURM_NODEID')}")
            self._own, self._turn = _take_turn(self._folder, rank)
            self._starting = _create_locked(self._folder / f"{self._turn}.leader")
            self.leads = self._starting is not None
            self.suffix = f"{step.hexdigest()[:8]}-{self._turn}"
            """Of the run's id: the same on every node."""
        except OSError as error:
            say(f"warning: {error}; this node is measured by its first rank, and until that ends")
            self._folder, self.leads, self.suffix = None, rank == 0, os.urandom(4).hex()

    def announce_start(self) -> None:
        if self._starting is not None:
            os.close(self._starting)

    def await_start(self) -> None:
        """Or the beginning of this rank's work would go unmeasured."""
        if self._folder:
            leader, deadline = self._folder / f"{self._turn}.leader", time.monotonic() + _START_S
            _wait(lambda: not scratch.is_held(leader) or time.monotonic() > deadline)

    def finish(self, *, wait: bool) -> None:
        """Wait until this node's other ranks have ended their commands, or a signal ends the step."""
        if folder := self._folder:
            os.close(self._own)

            def ended() -> bool:
                return not any(map(scratch.is_held, folder.glob(f"{self._turn}.rank-*")))

            _wait(lambda: not wait or ended())
            if not ended():
                say("warning: other ranks on this node still run, and the rest of that is left out")


def _folder(name: str) -> Path:
    root = scratch.own_folder(tempfile.gettempdir(), "ranks")
    with suppress(FileExistsError):
        (root / name).mkdir()
        # No rank can tell that it is its step's last, so later steps clear up.
        scratch.clear_old(root)
    return root / name


def _take_turn(folder: Path, rank: int) -> tuple[int, int]:
    """A file that stays locked while this process lives, and how many it had before."""
    turns = ((_create_locked(folder / f"{turn}.rank-{rank}"), turn) for turn in itertools.count())
    return next((made, turn) for made, turn in turns if made is not None)


def _create_locked(path: Path) -> int | None:
    """None if it exists. It is locked before it has its name, so nobody finds it free too soon."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.link(draft, path)
    except FileExistsError:
        os.close(descriptor)
        return None
    finally:
        os.unlink(draft)
    return descriptor


def _wait(done: Callable[[], bool]) -> None:
    while not done() and not signal.sigpending() & signals.ENDING:
        time.sleep(_POLL_S)
