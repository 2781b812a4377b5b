"""The folder in which a node's job leaves its marks, with the standard library alone.

A mark is one appended line. It needs no lock, thread or live reader, so it is safe after a fork,
in a signal handler, and while whoever passes it on is stuck.
"""

import json
import mmap
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, SupportsFloat

from joulemesh_proto import limits
from joulemesh_proto.clock import Clock

VARIABLE = "JOULEMESH_RUN"
"""The journal of the enclosing `joulemesh run`."""
REMOTE_VARIABLE = "JOULEMESH_RUN_REMOTE"
"""Its `State`, for the nodes that do not have that folder."""

State = dict[str, Any]
"""`id`, the options that name its `place`, and whether the job has `joined` it; or else `error`."""

_UNIT = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)
_MEMORY = "/dev/shm"
_KEPT_S = 30 * 86400
_PIECE_BYTES = 1 << 20
_CLOCK = Clock()


def root(parent: str = "") -> Path:
    """By default in memory where there is such a place, since TMPDIR may be across the network."""
    parent = parent or (_MEMORY if os.access(_MEMORY, os.W_OK) else tempfile.gettempdir())
    path = Path(parent, f"joulemesh-marks-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    if path.lstat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    return path


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= limits.NAME_LENGTH and name.isprintable()):
        raise ValueError(
            f"{name!r:.60} is no name of 1 to {limits.NAME_LENGTH} printable characters"
        )
    return name


def checked_work(amounts: Mapping[str, SupportsFloat]) -> dict[str, float]:
    work: dict[str, float] = {}
    for unit, given in amounts.items():
        if not (_UNIT.fullmatch(unit) and limits.in_range(amount := float(given))):
            raise ValueError(f"{unit:.64}={given!r:.40} is no unit with an amount of zero or more")
        work[unit.lower()] = work.get(unit.lower(), 0.0) + amount
    return work


@cache
def process(pid: int) -> str:
    """A name for that process, with its start, since process ids come round again."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return f"{pid} {int(file.read().rpartition(b')')[2].split()[19])}"
    except OSError:
        return str(pid)


def remote_state() -> State | None:
    with suppress(KeyError, ValueError, TypeError):
        state = json.loads(os.environ[REMOTE_VARIABLE])
        return {"id": str(state["id"]), "place": [*map(str, state["place"])], "joined": True}
    return None


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._marks = str(folder / "marks")

    @classmethod
    def create(cls, parent: Path) -> "Journal":
        # A job that is killed with all its helpers cannot clear up.
        for old in parent.iterdir():
            with suppress(OSError):
                if old.stat().st_mtime < time.time() - _KEPT_S:
                    shutil.rmtree(old)
        folder = parent / os.urandom(8).hex()
        folder.mkdir()
        for file in ("marks", "whole"):
            (folder / file).touch()
        return cls(folder)

    @classmethod
    def enclosing(cls) -> "Journal | None":
        named = os.environ.get(VARIABLE)
        return cls(Path(named)) if named and os.access(f"{named}/marks", os.W_OK) else None

    def post(self, *entry: object) -> None:
        """Raises OSError, after leaving word of the loss."""
        line = f"\n{json.dumps([_CLOCK.now_ns(), *entry])}\n".encode()
        try:
            # A descriptor that stayed open could be closed by the job, and become one of its files.
            descriptor = os.open(self._marks, os.O_WRONLY | os.O_APPEND)
            try:
                if os.write(descriptor, line) < len(line):
                    raise OSError(f"{self.folder} is full")
            finally:
                os.close(descriptor)
        except OSError:
            # This takes neither space nor a descriptor.
            with suppress(OSError):
                os.unlink(self.folder / "whole")
            raise

    def is_whole(self) -> bool:
        return (self.folder / "whole").exists()

    def fail(self, exit_status: int, exception: str = "") -> None:
        """Only the first failure counts: the others tend to follow from it."""
        told = json.dumps({"exit_status": exit_status, "exception": exception})
        with suppress(OSError):
            # A link is made with its content at one stroke, and never replaces another.
            os.symlink(told, self.folder / "failure")

    def failure(self) -> dict[str, Any]:
        """The fields of the run's closing mark. Empty if nothing failed."""
        with suppress(OSError, ValueError):
            return dict(json.loads(os.readlink(self.folder / "failure")))
        return {}

    def announce(self, state: State) -> None:
        self._put("state", state)

    def state(self) -> State | None:
        return self._get("state")

    def publish(self, figures: Mapping[str, Any]) -> None:
        self._put("so-far", figures)

    def so_far(self) -> dict[str, Any] | None:
        """What was last published. Asking leaves word that somebody wants it."""
        if not self.is_asked():
            with suppress(OSError):
                (self.folder / "asked").touch()
        return self._get("so-far")

    def is_asked(self) -> bool:
        return os.path.exists(self.folder / "asked")

    def remove(self) -> None:
        # At one stroke, or a rank that comes now could find half of it.
        with suppress(OSError):
            gone = self.folder.rename(self.folder.with_name(f"gone-{os.urandom(8).hex()}"))
            shutil.rmtree(gone, ignore_errors=True)

    def _put(self, name: str, fields: Mapping[str, Any]) -> None:
        (draft := self.folder / f"{name}-draft").write_text(json.dumps(fields))
        draft.rename(self.folder / name)

    def _get(self, name: str) -> dict[str, Any] | None:
        with suppress(OSError):
            return dict(json.loads((self.folder / name).read_text()))
        return None


class Reader:
    def __init__(self, journal: Journal) -> None:
        self._folder = journal.folder
        self._descriptor = os.open(journal.folder / "marks", os.O_RDWR)
        self._offset = self._freed = 0
        self._touch_s = 0.0
        self.rest = b""
        """What has been read of a line that has no end yet."""

    def lines(self) -> Iterator[bytes]:
        """Those that are there now, so that a job which marks without pause cannot hold it."""
        end = os.fstat(self._descriptor).st_size
        while self._offset < end and (
            data := os.pread(self._descriptor, _PIECE_BYTES, self._offset)
        ):
            self._offset += len(data)
            *whole, self.rest = (self.rest + data).split(b"\n")
            yield from filter(None, whole)
        self._free()
        # A journal that looks old is cleared away, however long its run.
        if time.monotonic() > self._touch_s:
            self._touch_s = time.monotonic() + 3600
            with suppress(OSError):
                os.utime(self._folder)

    def close(self) -> None:
        os.close(self._descriptor)

    def _free(self) -> None:
        """Give back the memory of what has been read, where the system can."""
        if length := (self._offset - self._freed) // _PIECE_BYTES * _PIECE_BYTES:
            with (
                suppress(OSError, AttributeError),
                mmap.mmap(self._descriptor, length, offset=self._freed) as read,
            ):
                read.madvise(mmap.MADV_REMOVE)
            self._freed += length
