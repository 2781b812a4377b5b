"""What the sources that read /sys and /proc share: their files, and when to look for them again."""

import errno
import math
import os
import time
from abc import abstractmethod
from collections.abc import Callable

from joulemesh_agent.sources.base import AbsentError, Sample, Source, SourceConfig, SourceError

RESCAN_S = 30.0
_PAGE = 4096
PROC_ADVICE = "let this user read it, or set proc_root"


class SysfsConfig(SourceConfig, kw_only=True, frozen=True):
    sys_root: str = "/sys"


class Attribute:
    """A file that is kept open: sysfs makes its text anew for each read from the start."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None

    def text(self) -> str:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_RDONLY)
            return os.pread(self._descriptor, _PAGE, 0).decode(errors="replace").strip()
        except OSError as error:
            self.close()
            raise unreadable(self.path, error) from None

    def number(self, unit: str = "") -> int:
        """The unsigned number that the file holds, or begins with if a `unit` follows it."""
        text = self.text()
        words = text.split()
        shaped = words[1:2] == [unit] if unit else len(words) == 1
        if shaped and (number := count(words[0])) is not None:
            return number
        raise SourceError(f"{self.path} holds {text[:40]!r}, which is no reading")

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class DeniedError(SourceError):
    """This user may not read a file."""


def unreadable(path: str, error: OSError) -> SourceError:
    message = f"cannot read {path}: {error.strerror}"
    if error.errno == errno.EACCES:
        return DeniedError(f"{message}; run the agent as root, or let this user read it (chmod)")
    return SourceError(message)


def entries(folder: str) -> list[str]:
    """The names in a folder; none if there is no such folder."""
    try:
        return sorted(os.listdir(folder), key=lambda name: (len(name), name))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable(folder, error) from None


def contents(path: str | os.PathLike[str], advice: str) -> str | None:
    """The whole text of a file; None if there is none. `advice` is for any other failure."""
    try:
        # Not `open`, whose extra system calls add up over many small files.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            blocks = iter(lambda: os.read(descriptor, 1 << 16), b"")
            return b"".join(blocks).decode(errors="replace")
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}; {advice}") from None


def count(text: str) -> int | None:
    """The unsigned 64-bit number in `text`, if that is what it holds."""
    text = text.strip()
    return int(text) if text.isascii() and text.isdecimal() and len(text) <= 20 else None


def peek(path: str | os.PathLike[str]) -> str:
    """The text of a file that describes a sensor; empty if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(_PAGE).decode(errors="replace").strip()
    except OSError:
        return ""


class SysfsSource(Source[SysfsConfig]):
    """Looks for its sensors at first, after a read that gave nothing, and now and then."""

    Config = SysfsConfig

    def __init__(self, config: SysfsConfig, node: str) -> None:
        super().__init__(config, node)
        self._attributes: list[Attribute] = []
        self._faults: list[str] = []
        self._scanned = -math.inf
        self._worked = False

    @abstractmethod
    def _scan(self) -> None:
        """Find the sensors, or raise `AbsentError`."""

    @abstractmethod
    def _sample(self) -> Sample:
        """Read the sensors, and add to `_faults` for each that fails."""

    def read(self, *, edge: bool) -> Sample:
        self._faults = []
        try:
            self._scan_if_due(edge)
            sample = self._sample()
            faults = "; ".join(dict.fromkeys(self._faults))
            if all(value is None for value in sample.values()):
                raise SourceError(faults or "none of its sensors gives a reading")
        except SourceError as error:
            self.close()
            # Having no sensor is no fault, but losing them all is.
            if self._worked and isinstance(error, AbsentError):
                raise SourceError(str(error)) from None
            raise
        self.problem, self._worked = faults, True
        return sample

    def close(self) -> None:
        self._scanned = -math.inf
        while self._attributes:
            self._attributes.pop().close()

    def _scan_if_due(self, edge: bool) -> None:
        age_s = time.monotonic() - self._scanned
        if age_s == math.inf or (age_s >= RESCAN_S and not edge):
            self.close()
            self._scan()
            self._scanned = time.monotonic()

    def _keep(self, path: str) -> Attribute:
        self._attributes.append(Attribute(path))
        return self._attributes[-1]

    def _attempt(self, read: Callable[[], float | None]) -> float | None:
        try:
            return read()
        except SourceError as error:
            self._faults.append(str(error))
            return None
