"""Runs a vendor's tool for each read, one process at a time and within a time limit."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from subprocess import PIPE

from joulemesh_agent.sources.base import SourceError


class Tool:
    def __init__(self, timeout_s: float, *, sudo: bool) -> None:
        self._timeout_s = timeout_s
        self._sudo = sudo
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, name: str, command: Sequence[str], given: str) -> tuple[int, str, str]:
        """Its status, output and errors with that input. Raises `OSError` if it cannot start."""
        # A process that hangs in a driver outlives its signal, and more would only pile up.
        if self._process and self._process.poll() is None:
            self.stop()
            raise SourceError(f"{name} (process {self._process.pid}) is still stuck")
        process = self._process = subprocess.Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=os.environ | {"LC_ALL": "C"}
        )
        try:
            output, errors = process.communicate(given.encode(), self._timeout_s)
        except subprocess.TimeoutExpired:
            self.stop()
            for pipe in filter(None, (process.stdout, process.stderr)):
                pipe.close()
            raise SourceError(
                f"{name} did not finish in {self._timeout_s:g} s; if it is only slow, raise timeout_s"
            ) from None
        return process.returncode, output.decode("latin-1"), errors.decode("latin-1")

    def stop(self) -> None:
        if (process := self._process) and process.poll() is None:
            # sudo passes SIGTERM on, but SIGKILL would leave its command running.
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                (process.terminate if self._sudo else process.kill)()
                process.wait(0.2)
