"""The values of command-line options: times, durations, work and DEVICE=VALUE pairs."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from typing import TypeVar

from joulemesh_collector.model import zones
from joulemesh_proto import nodeset
from joulemesh_proto.errors import InputError

T = TypeVar("T")

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_AMOUNT = r"(\d+\.?\d*|\.\d+)\s*(ms|sec|min|s|m|h|d)\s*"
_EPOCH = datetime.fromtimestamp(0, UTC)
_LONGEST_S = 1e9
# Enough to bring a clock that shows 1970 up to 2100.
_LONGEST_OFFSET_S = 4.2e9


def duration_s(text: str, option: str, longest_s: float = _LONGEST_S) -> float:
    """`90s`, `1h30m`, `-5h`; a bare number is seconds."""
    signed = re.fullmatch(r"\s*([+-]?)\s*(.*?)\s*", text.lower(), re.DOTALL)
    sign, body = signed.groups() if signed else ("", "")
    body += "s" if re.fullmatch(r"\d+\.?\d*|\.\d+", body) else ""
    if re.fullmatch(f"(?:{_AMOUNT})+", body, re.ASCII):
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_AMOUNT, body))
        if seconds < longest_s:
            return -seconds if sign == "-" else seconds
    raise InputError(f"{option}: {text!r} is no duration; write 90s, 15m or 1h30m")


def length_s(text: str, option: str) -> float:
    """A duration that is not negative."""
    seconds = duration_s(text, option)
    if seconds < 0:
        raise InputError(f"{option}: {text!r} is negative; write 90s, 15m or 1h30m")
    return seconds


def positive_s(text: str, option: str) -> float:
    if (seconds := duration_s(text, option)) <= 0:
        raise InputError(f"{option}: {text!r} must be longer than nothing")
    return seconds


def zone(text: str) -> tzinfo:
    return zones.named(text, "--timezone")


def unix_ns(text: str, option: str, default_zone: tzinfo | None) -> int:
    """An ISO 8601 time. With no zone it is in `default_zone`, or else local."""
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise InputError(
            f"{option}: {text!r} is no ISO 8601 time; write 2026-01-05T10:00:00Z"
        ) from None
    if not 1971 <= moment.year <= 2100:
        raise InputError(f"{option}: {text!r} is not between 1971 and 2100")
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=default_zone)
        if moment.timestamp() != moment.replace(fold=1).timestamp():
            raise InputError(
                f"{option}: {text!r} falls in a change of daylight saving time; add its UTC offset"
            )
    return (moment.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


def has_zone(text: str) -> bool:
    """Of a time that `unix_ns` accepts."""
    return datetime.fromisoformat(text.strip().upper()).tzinfo is not None


def interval_ns(text: str, option: str, default_zone: tzinfo | None) -> tuple[int, int]:
    """Two ISO 8601 times, as START/END."""
    if text.count("/") != 1:
        raise InputError(
            f"{option}: {text!r} is not START/END; write 2026-01-05T10:00:00Z/2026-01-05T10:01:00Z"
        )
    start, end = (unix_ns(edge, option, default_zone) for edge in text.split("/"))
    if end <= start:
        raise InputError(f"{option}: {text!r} is empty; put its start before its end")
    return start, end


def work(pairs: Iterable[str]) -> dict[str, float]:
    amounts: dict[str, float] = {}
    for pair in pairs:
        unit, _, text = (part.strip() for part in pair.partition("="))
        try:
            amount = float(text)
        except ValueError:
            amount = math.nan
        if not (re.fullmatch(r"[A-Za-z]\w{0,63}", unit, re.ASCII) and 0 <= amount < math.inf):
            raise InputError(f"--work: {pair!r} is not UNIT=NUMBER; write tokens=2.5e7")
        if unit.lower() in amounts:
            raise InputError(f"--work: {unit} is given twice")
        amounts[unit.lower()] = amount
    return amounts


def per_device(pairs: Iterable[str], convert: Callable[[str], T]) -> Iterator[tuple[str, T]]:
    """`[SET=]VALUE` options by device. A value for every device is under the empty name."""
    for pair in pairs:
        devices, _, text = pair.rpartition("=")
        value = convert(text)
        for device in nodeset.expand(devices) if devices else [""]:
            yield device, value


def offsets_ns(pairs: Iterable[str]) -> dict[str, int]:
    """Offsets of one device add up, so that one that a finding suggests can be appended."""
    sums: dict[str, int] = {}
    for device, seconds in per_device(
        pairs, lambda text: duration_s(text, "--offset", _LONGEST_OFFSET_S)
    ):
        sums[device] = sums.get(device, 0) + round(seconds * 1e9)
        if abs(sums[device]) >= _LONGEST_OFFSET_S * 1e9:
            raise InputError("--offset: the offsets add up to more than 130 years")
    return sums
