"""Keeps a program running, on a thread of its own, and passes on its lines as they come."""

import errno
import signal
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from joulemesh_agent.sources.backoff import Backoff
from joulemesh_agent.sources.command.program import Program
from joulemesh_agent.sources.local_log import log_only

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0
_STEP_S = 0.1
# Reading a flood would take a core from the run.
_MAX_LINES_PER_S = 10_000
_MAX_READS_PER_S = 5000
_ADVICE = {
    errno.ENOENT: "check command, which is a list of words and is not given to a shell",
    errno.EACCES: "let this user run it (chmod +x), or put its interpreter first",
    errno.ENOEXEC: "give it a #! line, or put its interpreter first",
}


class Listener(Protocol):
    def hear(self, at_ns: int, printed: list[bytes]) -> None: ...

    def complain(self, problem: str) -> None: ...

    def mourn(self, why: str) -> None:
        """The program is not running, for this reason. Empty: it runs again."""


class Supervisor:
    def __init__(self, command: Sequence[str], listener: Listener, silence_s: float) -> None:
        """A program that prints nothing for `silence_s` is restarted."""
        self._command = command
        self._listener = listener
        self._silence_s = silence_s
        self._program: Program | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=command[0], daemon=True)
        self._thread.start()

    @property
    def last_words(self) -> str:
        """The end of a message. The last line on the program's standard error goes to the log."""
        said = self._program.last_error if self._program else ""
        return said and f"; it left a message ({log_only(f'{self._command[0]} said', said)})"

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        pause = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        while not self._stopping.is_set():
            began = time.monotonic()
            self._listener.mourn(why := self._once())
            if time.monotonic() - began > _LONGEST_PAUSE_S:
                pause.reset()
            pause.start(why)
            while pause.waiting and not self._stopping.wait(_STEP_S):
                pass

    def _once(self) -> str:
        """Run the program to its end, and say what that was."""
        name = self._command[0]
        try:
            program = self._program = Program(self._command)
        except OSError as error:
            advice = _ADVICE.get(error.errno or 0)
            # What is no program may be a whole command line.
            seen = f"cannot run the command: {error.strerror} ({log_only('cannot run', name)})"
            return seen + (f"; {advice}" if advice else "")
        try:
            self._listener.mourn("")
            self._listen(program)
            status = program.status
        finally:
            program.stop()
        if status is None:
            return f"{name} printed nothing for {self._silence_s:g} s{self.last_words}"
        if status < 0:
            return f"{name} was ended by a signal ({signal.strsignal(-status)}){self.last_words}"
        advice = "" if status else ", but must keep running and printing"
        return f"{name} exited with status {status}{advice}{self.last_words}"

    def _listen(self, program: Program) -> None:
        heard = second = time.monotonic()
        count = reads = 0
        while not self._stopping.is_set() and (lines := program.lines(_STEP_S)) is not None:
            at_ns, now = time.monotonic_ns(), time.monotonic()
            if lines:
                heard = now
                self._listener.hear(at_ns, lines)
            elif now - heard > self._silence_s:
                return
            if now - second >= 1:
                second, count, reads = now, 0, 0
            count, reads = count + len(lines), reads + 1
            if count > _MAX_LINES_PER_S or reads > _MAX_READS_PER_S:
                self._listener.complain("it prints too fast, so its readings are held up")
                self._stopping.wait(second + 1 - now)
