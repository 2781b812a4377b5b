"""Where results and messages go."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from joulemesh.terminal import output_file
from joulemesh_collector.render.units import printable
from joulemesh_proto import json_logs
from joulemesh_proto.errors import InputError, JoulemeshError

if TYPE_CHECKING:
    from joulemesh_collector.render.documents import Shown


def prepare_streams() -> None:
    """A closed stream takes nothing, and a character that a stream lacks is spelled out."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def abandon(stream: TextIO) -> None:
    """Give up on a stream that failed, or Python would try it again at exit and fail with 120."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def say(message: str) -> None:
    """One line on standard error, if that still takes any."""
    if json_logs.active():
        level = logging.ERROR if message.startswith("error: ") else logging.WARNING
        logging.getLogger("joulemesh").log(level, "%s", message.removeprefix("error: "))
        return
    try:
        print(f"joulemesh: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        abandon(sys.stderr)


@contextmanager
def _writing(stream: TextIO) -> Iterator[None]:
    try:
        yield
        stream.flush()
    except OSError as error:
        abandon(stream)
        if isinstance(error, BrokenPipeError):
            raise ReaderLeftError("the result's reader has left") from None
        raise JoulemeshError(f"cannot write the result: {error.strerror}") from None


class ReaderLeftError(JoulemeshError):
    """The other end of a pipe is closed, as `| head` does."""


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))


def start_logging(level: int = logging.INFO, log_format: str = "text") -> None:
    if log_format == "json":
        json_logs.start()
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(_OneLine("%(asctime)s joulemesh %(levelname)s %(message)s"))
        logging.basicConfig(level=logging.ERROR, handlers=[handler])
    for package in ("joulemesh", "joulemesh_agent", "joulemesh_collector"):
        logging.getLogger(package).setLevel(level)
    # Its warning about an exposed secret is in no report, so no command may silence it.
    logging.getLogger("joulemesh_proto").setLevel(logging.WARNING)


@dataclass(frozen=True)
class Output:
    """Each format's file, or "-" for standard output."""

    json: str | None = None
    strict: bool = False
    html: str | None = None
    markdown: str | None = None
    csv: str | None = None
    quiet: bool = False
    calibration: bool = False
    """Whether its JSON is one. No other output replaces such a file, which reports may cite."""

    def __post_init__(self) -> None:
        # Better to say so now than after a run of hours.
        taken: dict[str, str] = {}
        for name, target in self._targets().items():
            if target != "-":
                output_file.check(name, target)
            other = taken.setdefault(target if target == "-" else os.path.realpath(target), name)
            if other != name:
                raise InputError(f"--{other} and --{name} both name {target!r}; give each its own")
        if self._replaces() == "calibration" and not self.calibration:
            raise InputError(
                f"--json would replace the calibration {self.json!r}; name another file"
            )

    def check_input(self, path: Path) -> None:
        """Refuse to replace an earlier output that this command reads."""
        if self._replaces() and path.exists() and path.samefile(self.json or ""):
            raise InputError(
                f"--json would replace {self.json!r}, which is read; name another file"
            )

    def _replaces(self) -> str | None:
        return output_file.schema_of(self.json) if self.json and self.json != "-" else None

    @property
    def timeline(self) -> bool:
        """Whether a report needs its series over time."""
        return self.html is not None

    @property
    def takes_stdout(self) -> bool:
        return "-" in self._targets().values()

    def _targets(self) -> dict[str, str]:
        given = {"json": self.json, "html": self.html, "markdown": self.markdown, "csv": self.csv}
        return {name: target for name, target in given.items() if target is not None}

    def result(
        self,
        encoded: bytes,
        show: Callable[[TextIO], None],
        file: TextIO | None = None,
        written: Callable[[str], str] | None = None,
    ) -> None:
        """Write each format where it was asked for, and `show` it unless one took standard output."""
        import msgspec

        failures: list[JoulemeshError] = []
        try:
            for name, target in self._targets().items():
                if written and name != "json":
                    document = written(name).encode()
                else:
                    document = msgspec.json.format(encoded) + b"\n"
                try:
                    _write(name, target, document)
                except JoulemeshError as error:
                    failures.append(error)
        finally:
            if not self.quiet and (not self.takes_stdout or file is not None):
                with _writing(file or sys.stdout):
                    show(file or sys.stdout)
        if failures:
            raise failures[0]

    def show(self, result: "Shown", file: TextIO | None = None, **settings: Any) -> int:
        """For a result that has every format. Returns the exit status."""
        from msgspec.structs import replace

        from joulemesh_collector.model.report import Report
        from joulemesh_collector.render import documents

        def as_text(to: TextIO) -> None:
            documents.print_text(result, to, **settings)
            if (
                isinstance(result, Report)
                and result.is_sweep()
                and any(r.energy for r in result.runs)
            ):
                from joulemesh_collector.pipeline.offline.repeats import sweep_of

                print(file=to)
                documents.print_text(sweep_of(result), to)

        plain = result
        if isinstance(result, Report):
            # The JSON is the same whichever other formats are asked for.
            plain = replace(result, runs=[replace(run, timeline=None) for run in result.runs])
        self.result(plain.to_json(), as_text, file, partial(documents.document, result, **settings))
        return int(self.strict and result.has_errors())


def _write(option: str, target: str, document: bytes) -> None:
    if target == "-":
        with _writing(sys.stdout):
            sys.stdout.buffer.write(document)
    else:
        output_file.write(option, target, document)
