"""A coded remark on a result."""

from collections.abc import Collection, Sequence
from typing import Final, Literal, get_args

import msgspec

Severity = Literal["error", "warning", "info"]
"""The worst first."""

FAILED: Final = "run_failed"
ABANDONED: Final = "run_abandoned"


class Finding(msgspec.Struct, frozen=True):
    """The message says what was seen and what to do. docs/report.md lists the codes."""

    code: str
    severity: Severity
    message: str
    device: str | None = None

    def rank(self) -> int:
        return get_args(Severity).index(self.severity)


def sole(devices: Collection[str]) -> str | None:
    """The device of a finding on these: none, if they are several."""
    return min(devices) if len(devices) == 1 else None


def some(names: Sequence[str], most: int = 3, *, apart: str = ", ") -> str:
    """For a message: the first few, and how many more there are."""
    before = " " if apart == ", " else apart
    more = f"{before}and {len(names) - most:,} more" if names[most:] else ""
    return apart.join(names[:most]) + more
