"""Lets the ranks on a node share one journal and one host, for as long as any is being measured.

The host measures for all: it is the first `joulemesh run` to come, or the first block's helper.
Each rank holds a POSIX lock on a file of its own, which ends with its process and passes to no fork.
"""

import fcntl
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from joulemesh.marks.journal import Journal
from joulemesh.slurm import allocation

_MOST_HOSTS = 1000


class Seat:
    """One process's place in a meeting. The nth meetings of a `launch`'s ranks belong together."""

    def __init__(self, root: Path, launch: str, rank: int) -> None:
        """With no `launch`, the process is alone."""
        key = hashlib.sha256(os.fsencode(launch)).hexdigest()[:16]
        self._turns = root / f"{key}-turns"
        self.turn = os.urandom(8).hex()
        """The same on every node."""
        if launch:
            number = self._count(f"{allocation.number('SLURM_PROCID')}-{rank}")
            self.turn = f"{key}-{number}"
        self.host_lock: int | None = None
        """The first to come gets this, for the host to hold while it lives."""
        self._name = f"seat-{os.urandom(8).hex()}"
        self._meeting = f"{self.turn}-{allocation.number('SLURM_NODEID')}"
        for number in range(_MOST_HOSTS):
            self.journal = Journal(root / f"{self._meeting}-{number}")
            if self._found(self.journal.folder) or self._join(self.journal.folder):
                return
        raise OSError(f"cannot meet the other ranks in {root}")

    def is_first_host(self) -> bool:
        """Ask once. A rank that comes after the others have left becomes this node's next."""
        return self._count(self._meeting) == 1

    def leave(self) -> None:
        with suppress(OSError):
            os.unlink(self.journal.folder / self._name)
        with suppress(OSError):
            os.close(self._lock)

    def _count(self, name: str) -> int:
        """A rank's script may start one program after another, so a count is kept in a file."""
        self._turns.mkdir(exist_ok=True)
        with (self._turns / name).open("ab", 0) as file:
            file.write(b".")
            return file.tell()

    def _found(self, folder: Path) -> bool:
        """The folder is complete before it has its name, which only one rank's can get."""
        draft = Journal.create(folder.parent)
        lock = self._sit(draft.folder)
        host_lock = os.open(draft.folder / "host", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(host_lock, fcntl.LOCK_EX)
            draft.folder.rename(folder)
        except OSError:
            os.close(lock)
            os.close(host_lock)
            draft.remove()
            return False
        self._lock, self.host_lock = lock, host_lock
        return True

    def _join(self, folder: Path) -> bool:
        try:
            self._lock = self._sit(folder)
        except FileNotFoundError:
            return False
        if (folder / "closing").exists() or not has_host(self.journal):
            self.leave()
            return False
        return True

    def _sit(self, folder: Path) -> int:
        lock = os.open(folder / self._name, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(lock, fcntl.LOCK_EX)
        return lock


def has_host(of: Journal) -> bool:
    return _is_locked(of.folder / "host", fcntl.flock)


def is_attended(of: Journal) -> bool:
    """Ask only from a process that has no seat there: looking at its own would release it."""
    with suppress(OSError):
        return any(_is_locked(seat, fcntl.lockf) for seat in of.folder.glob("seat-*"))
    return False


def clear_if_deserted(shared: Journal) -> None:
    """A host clears up after itself, unless it was killed or never started."""
    if not (has_host(shared) or is_attended(shared)):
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


def _is_locked(path: Path, lock: Callable[[TextIO, int], object]) -> bool:
    try:
        with path.open() as file:
            lock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False
