"""What MLPerf's power workflow recorded in `power/`: its clocks, its phases and its analyzer."""

import contextlib
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from joulemesh_collector.formats import stamps, text
from joulemesh_proto.errors import InputError

Side = Literal["client", "server"]
_SIDES: tuple[Side, ...] = ("client", "server")

_NTP = re.compile(r"NTP:offset = (-?\d+\.\d+) s")
_SELECTED = re.compile(r"Selected power (?:meter|analyzer) '([^'\n]+)'")


class _Message(msgspec.Struct):
    cmd: str = ""
    reply: str = ""


class _Record(msgspec.Struct):
    phases: dict[str, list[tuple[Annotated[float, msgspec.Meta(ge=0, le=9e9)], float]]] = {}
    """Unix and monotonic time before and after the start of measuring, and of its stop."""
    ptd_messages: list[_Message] = []


class Session:
    """A file that is absent or damaged tells nothing, and the figures that need it are None."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.records = folder, dict.fromkeys(_SIDES, _Record())
        for side in _SIDES:
            with contextlib.suppress(ValueError, msgspec.ValidationError, RecursionError):
                self.records[side] = msgspec.convert(
                    json.loads(_text(folder / f"{side}.json")), _Record
                )

    def to_unix_ns(self, side: Side, last_ns: int) -> int | None:
        """What to add to that side's local times, given the last of them in the testing run.

        The `timezone` that it records leaves out daylight saving, but its phases are Unix times.
        """
        phases = self.records[side].phases.get("testing", [])
        return stamps.zone_offset_ns(round(phases[2][0] * 1e9) - last_ns) if phases[2:] else None

    def analyzer(self) -> str | None:
        names = _SELECTED.findall(_text(self.folder / "ptd_logs.txt")) or [
            message.reply.split(",")[0]
            for message in self.records["server"].ptd_messages
            if message.cmd == "Identify"
        ]
        return ", ".join(dict.fromkeys(names)) or None

    def ntp_offset_ms(self) -> float | None:
        """The larger of each side's last, since the workflow sets a clock that it finds off."""
        logged = [_NTP.findall(_text(self.folder / f"{side}.log")) for side in _SIDES]
        return max((abs(float(each[-1])) * 1000 for each in logged if each), default=None)

    def phase_skew_ms(self) -> float | None:
        client, server = (self.records[side].phases for side in _SIDES)
        pairs = (
            pair
            for name in client
            for pair in zip(client[name], server.get(name, []), strict=False)
        )
        return max((abs(ours[0] - theirs[0]) * 1000 for ours, theirs in pairs), default=None)


def _text(path: Path) -> str:
    for candidate in (path, path.with_name(f"{path.name}.gz")):
        with contextlib.suppress(InputError):
            return text.read_text(candidate)
    return ""
