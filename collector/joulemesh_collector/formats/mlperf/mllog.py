"""The `:::MLLOG` lines that MLPerf's logger writes, with any prefix and among any other text."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Final

import msgspec

from joulemesh_collector.formats.json_documents import as_float
from joulemesh_proto.errors import InputError

TOKEN: Final = ":::MLLOG"


class Event(msgspec.Struct, gc=False):
    # The upper limit keeps nanoseconds within 64 bits.
    time_ms: Annotated[float, msgspec.Meta(ge=0, le=9e12)]
    key: str
    value: Any = None
    metadata: msgspec.Raw = msgspec.Raw(b"null")
    """Left undecoded, since it is most of a line and is seldom needed."""

    @property
    def time_ns(self) -> int:
        # By way of microseconds, which a float holds exactly.
        return round(self.time_ms * 1000) * 1000

    def details(self) -> dict[str, Any]:
        """The metadata, which some writers leave as an empty string."""
        details = json.loads(bytes(self.metadata))
        return details if isinstance(details, dict) else {}


@dataclass(frozen=True)
class BrokenLine:
    number: int
    text: str
    reason: str

    def error(self, path: Path) -> InputError:
        return InputError(
            f"{path}, line {self.number}: the MLLOG event {self.reason}; "
            "copy the file again, or mend or remove the line"
        )


@dataclass(frozen=True)
class Log:
    events: list[Event]
    """In file order."""
    broken: list[BrokenLine]


_DECODER = msgspec.json.Decoder(Event, strict=False)
_LENIENT = json.JSONDecoder()
_BODY = re.compile(TOKEN + "(.*)")
_CUT_TOKEN = re.compile(r":::(?:M|ML|MLL|MLLO)?\Z")
_CUT = "is cut off or garbled"


def parse(text: str) -> Log:
    """Every event that can be read, and the lines of those that cannot."""
    events = _all_at_once(text)
    log = _line_by_line(text) if events is None else Log(events, [])
    if _CUT_TOKEN.search(text[-len(TOKEN) :]):
        log.broken.append(BrokenLine(text.count("\n") + 1, "", _CUT))
    return log


def mentions(head: str, *keys: str) -> bool:
    """Whether the text has an event with one of the keys, without parsing it."""
    return re.search(rf'{TOKEN}.*"key"\s*:\s*"(?:{"|".join(keys)})"', head) is not None


def positive(value: object) -> float | None:
    found = as_float(value)
    return found if 0 < found < 1e18 else None


def _all_at_once(text: str) -> list[Event] | None:
    """The events of an undamaged log, with no Python code run for each line."""
    bodies = _BODY.findall(text)
    try:
        events = _DECODER.decode_lines("\n".join(bodies))
    except (msgspec.DecodeError, RecursionError):
        return None
    return events if len(events) == len(bodies) else None


def _line_by_line(text: str) -> Log:
    log = Log([], [])
    for line_number, line in enumerate(text.split("\n"), 1):
        # Ranks that share an output may put several events on one line.
        for body in line.split(TOKEN)[1:]:
            try:
                log.events.append(_event(body))
            except msgspec.ValidationError as error:
                log.broken.append(BrokenLine(line_number, body, f"is not valid ({error})"))
            except (ValueError, RecursionError):
                log.broken.append(BrokenLine(line_number, body, _CUT))
    return log


def _event(body: str) -> Event:
    with contextlib.suppress(msgspec.DecodeError):
        return _DECODER.decode(body)
    # Python's own decoder takes a bare NaN, and other output after the closing brace.
    fields, _ = _LENIENT.raw_decode(body.lstrip())
    return _DECODER.decode(msgspec.json.encode(fields))
