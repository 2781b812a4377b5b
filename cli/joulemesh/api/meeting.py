"""Lets the ranks on a node share one journal and one helper, for as long as any is in its block.

Each holds a POSIX lock on a file of its own. That ends with its process, and no fork inherits it.
"""

import fcntl
import hashlib
import os
from contextlib import suppress
from pathlib import Path

from joulemesh.api.launchers import Rank
from joulemesh.marks import journal
from joulemesh.marks.journal import Journal
from joulemesh.measuring import scratch
from joulemesh.slurm import allocation

_MOST_HELPERS = 1000


def take_turn(rank: Rank, name: str) -> str:
    """What the ranks' nth blocks of one name have in common, on every node."""
    if not rank.launch:
        return os.urandom(8).hex()
    key = hashlib.sha256(os.fsencode(f"{rank.launch}\0{rank.world_size}\0{name}")).hexdigest()[:16]
    # A rank's script may start one program after another, so the count is kept in a file.
    folder = journal.root() / f"{key}-turns"
    folder.mkdir(exist_ok=True)
    with (folder / f"{allocation.number('SLURM_PROCID')}-{rank.number}").open("ab", 0) as file:
        file.write(b".")
        return f"{key}-{file.tell()}"


class Seat:
    """One process's place in a meeting."""

    def __init__(self, turn: str) -> None:
        self.helper_lock: int | None = None
        """The first to come must start the helper, which holds this while it lives."""
        self._name = f"seat-{os.urandom(8).hex()}"
        for number in range(_MOST_HELPERS):
            folder = journal.root() / f"{turn}-{allocation.number('SLURM_NODEID')}-{number}"
            self.journal = Journal(folder)
            if self._found(folder) or self._join(folder):
                return
        raise OSError(f"cannot meet the other ranks in {journal.root()}")

    def leave(self) -> None:
        with suppress(OSError):
            os.unlink(self.journal.folder / self._name)
        with suppress(OSError):
            os.close(self._lock)

    def _found(self, folder: Path) -> bool:
        """The folder is complete before it has its name, which only one rank's can get."""
        draft = Journal.create()
        lock = self._sit(draft.folder)
        helper_lock = os.open(draft.folder / "helper", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(helper_lock, fcntl.LOCK_EX)
            draft.folder.rename(folder)
        except OSError:
            os.close(lock)
            os.close(helper_lock)
            draft.remove()
            return False
        self._lock, self.helper_lock = lock, helper_lock
        return True

    def _join(self, folder: Path) -> bool:
        try:
            self._lock = self._sit(folder)
        except FileNotFoundError:
            return False
        if (folder / "closing").exists() or not has_helper(self.journal):
            self.leave()
            return False
        return True

    def _sit(self, folder: Path) -> int:
        lock = os.open(folder / self._name, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(lock, fcntl.LOCK_EX)
        return lock


def has_helper(of: Journal) -> bool:
    return scratch.is_held(of.folder / "helper")


def is_attended(of: Journal) -> bool:
    """Ask only from a process that has no seat there: looking at its own would release it."""
    with suppress(OSError):
        return any(_is_taken(of.folder / n) for n in os.listdir(of.folder) if n.startswith("seat-"))
    return False


def clear_if_deserted(shared: Journal) -> None:
    """A helper clears up after itself, unless it was killed or never started."""
    if not (has_helper(shared) or is_attended(shared)):
        shared.remove()


def adjourn(of: Journal) -> bool:
    """Whether all have left. A rank that comes now either is seen, or sees that it is too late."""
    if is_attended(of):
        return False
    with suppress(OSError):
        (of.folder / "closing").touch()
        if is_attended(of):
            (of.folder / "closing").unlink()
            return False
    return True


def _is_taken(seat: Path) -> bool:
    try:
        with seat.open() as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False
