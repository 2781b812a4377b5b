"""One run of a program: its lines as they come, and an end that does not depend on the agent."""

import os
import select
import signal
import sys
import time
import tty
from collections.abc import Sequence
from contextlib import ExitStack, suppress

MAX_LINE_BYTES = 65_536
_GRACE_S = 1.0
_STDERR_BYTES = 4096
# Leads the program's process group. Its input ends when the agent does, even by SIGKILL. A parent
# death signal would reach neither the program's own children nor one that changes its user.
_WARDEN = f"""\
import os, signal, time
said = b""
while more := os.read(0, 64):
    said += more
for number in signal.SIGTERM, signal.SIGKILL:
    for group in [*map(int, said.split()), 0]:
        try:
            os.killpg(group, number)
        except OSError:
            pass
    time.sleep({_GRACE_S})
"""
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Program:
    """Starts at once, or raises `OSError`. Used from one thread."""

    def __init__(self, command: Sequence[str]) -> None:
        self.status: int | None = None
        """Once it has ended: its exit status, or minus the signal."""
        self._pid = self._warden = 0
        self._descriptors = ExitStack()
        self._poll = select.poll()
        self._partial = self._errors = b""
        try:
            self._start(command)
        except BaseException:
            self.stop()
            raise

    @property
    def last_error(self) -> str:
        """The last line on its standard error."""
        lines = self._errors.decode(errors="replace").strip().splitlines()
        return lines[-1].strip()[:300] if lines else ""

    def lines(self, wait_s: float) -> list[bytes] | None:
        """The whole lines that came within `wait_s`; None once it has ended and all is read.

        A line that is too long comes with more than `MAX_LINE_BYTES`, but not whole.
        """
        ended = self._ended()
        ready = self._poll.poll(0 if ended else wait_s * 1000)
        lines: list[bytes] = []
        for descriptor, _ in ready:
            data = self._read(descriptor)
            if descriptor == self._stderr:
                self._errors = (self._errors + data)[-_STDERR_BYTES:]
            else:
                *lines, rest = (self._partial + data).split(b"\n")
                self._partial = rest[: MAX_LINE_BYTES + 1]
        return None if ended and not ready else lines

    def stop(self) -> None:
        self._signal(signal.SIGTERM)
        self._await_end()
        self._signal(signal.SIGKILL)
        self._descriptors.close()
        self._await_end()
        if self._warden:
            with suppress(ChildProcessError):
                os.waitpid(self._warden, 0)
            self._warden = 0

    def _start(self, command: Sequence[str]) -> None:
        with ExitStack() as theirs:
            watched, lifeline = os.pipe()
            self._descriptors.callback(os.close, lifeline)
            theirs.callback(os.close, watched)
            _, stdout = self._keep(_terminal(), theirs)
            self._stderr, stderr = self._keep(os.pipe(), theirs)
            self._warden = os.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-S", "-c", _WARDEN],
                os.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, watched, 0), _null(1), _null(2)],
                setpgroup=0,
                setsigmask=_SIGNALS,
            )
            # Blocked and ignored signals are inherited, and `joulemesh run` blocks SIGTERM.
            self._pid = os.posix_spawnp(
                command[0],
                list(command),
                {**os.environ, "TERM": "dumb"},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, stdout, 1),
                    (os.POSIX_SPAWN_DUP2, stderr, 2),
                    _null(0),
                ],
                setpgroup=self._warden,
                setsigmask=(),
                setsigdef=_SIGNALS,
            )
            # It may leave for a group of its own, as `timeout` does.
            os.write(lifeline, b"%d" % self._pid)

    def _keep(self, ends: tuple[int, int], theirs: ExitStack) -> tuple[int, int]:
        self._descriptors.callback(os.close, ends[0])
        theirs.callback(os.close, ends[1])
        self._poll.register(ends[0], select.POLLIN)
        return ends

    def _read(self, descriptor: int) -> bytes:
        data = b""
        # A terminal's end is an error.
        with suppress(OSError):
            data = os.read(descriptor, MAX_LINE_BYTES)
        if not data:
            self._poll.unregister(descriptor)
        return data

    def _ended(self) -> bool:
        if self._pid and self.status is None:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:
                pid, status = self._pid, 0
            if pid:
                self.status = os.waitstatus_to_exitcode(status)
                # What it left behind must not go on printing.
                self._signal(signal.SIGKILL)
                self._pid = 0
        return not self._pid

    def _await_end(self) -> None:
        deadline = time.monotonic() + _GRACE_S
        while not self._ended() and time.monotonic() < deadline:
            time.sleep(_GRACE_S / 100)

    def _signal(self, number: int) -> None:
        for group in filter(None, (self._pid, self._warden)):
            with suppress(OSError):
                os.killpg(group, number)


def _null(descriptor: int) -> tuple[int, int, str, int, int]:
    return os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_RDWR, 0


def _terminal() -> tuple[int, int]:
    """To a pipe, most programs would write in blocks, long after they printed."""
    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    tty.setraw(theirs)
    return ours, theirs
