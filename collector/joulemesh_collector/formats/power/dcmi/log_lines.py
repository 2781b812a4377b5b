"""Sorts the lines of a logged ipmitool or ipmi-dcmi loop into readings, times and the rest."""

import functools
import re
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

from joulemesh_collector.formats import text
from joulemesh_collector.formats.power.printed_times import is_time
from joulemesh_proto import nodeset
from joulemesh_proto.errors import InputError

CURRENT = re.compile(r"(?:Instantaneous power reading|Current Power)\s*:", re.IGNORECASE)
_WATTS = re.compile(r"\s*(\d{1,10}(?:\.\d+)?)\s*W", re.IGNORECASE)
_FIELD = re.compile(
    r"(?:Minimum|Maximum|Average) (?:during|power)|Sampling period|Statistics reporting"
    r"|(?:IPMI timestamp|Time Stamp)\s*:\s*+(?P<clock>(?:.*?\S)??)\s*+"
    r"(?=Sampling period|Statistics|$)"
    r"|(?:Power reading state is|Power Measurement)\s*:\s*(?P<state>\w*)",
    re.IGNORECASE,
)
_HOST = re.compile(r"[A-Za-z][\w.-]*|\d+(?:\.\d+){3}")
_NO_HOST = ("date", "time", "timestamp")
_RULE = re.compile(r"-{10,}")
_GROUP = re.compile(r"([\w.,\[\]-]+)(?: \(\d+\))?")
_TRIM = " \t\ufeff=#*-[]|,;:\"'"


class Packed:
    """A list of short texts, each of which takes 8 bytes beyond its own where a str takes 57."""

    def __init__(self) -> None:
        self._bytes, self._edges = bytearray(), array("q", [0])
        self.filled = 0
        """How many are not empty."""

    def __getitem__(self, index: int) -> str:
        return self._bytes[self._edges[index] : self._edges[index + 1]].decode()

    def append(self, text: str) -> None:
        self._bytes += text.encode()
        self._edges.append(len(self._bytes))
        self.filled += bool(text)

    def fill_last(self, text: str) -> None:
        """Sets the last one, if it is still empty."""
        if text and self._edges[-2] == len(self._bytes):
            self._edges.pop()
            self.append(text)


@dataclass
class Timed:
    """Lines, each with a time as written, in columns: a log may have millions."""

    lines: "array[int]" = field(default_factory=lambda: array("i"))
    times: Packed = field(default_factory=Packed)

    def add(self, number: int, time: str) -> None:
        self.lines.append(number)
        self.times.append(time)


@dataclass
class Readings(Timed):
    """Their times are those before them on their own lines, if any."""

    watts: "array[float]" = field(default_factory=lambda: array("d"))
    clocks: Packed = field(default_factory=Packed)
    """The BMC's times."""
    deactivated: bytearray = field(default_factory=bytearray)


@dataclass
class Lines:
    """By host, where "" stands for none."""

    readings: dict[str, Readings] = field(default_factory=lambda: defaultdict(Readings))
    times: dict[str, Timed] = field(default_factory=lambda: defaultdict(Timed))
    others: int = 0
    first_other: tuple[int, str] | None = None
    headings: Counter[str] = field(default_factory=Counter)
    """Those of the others that are one word, as `echo $host` writes them."""


def sort(content: str, path: Path) -> Lines:
    found, group = Lines(), [""]
    lines = chain([""], map(str.strip, text.lines(content)), [""])
    for number, ((above, line), (_, below)) in enumerate(pairwise(pairwise(lines)), 1):
        if not line.strip(_TRIM):
            continue
        # clush -b, dshbak and FreeIPMI put the hosts between two rules, above their output.
        ruled = _RULE.fullmatch(above) and _RULE.fullmatch(below)
        if ruled and (heading := _GROUP.fullmatch(line)) and not is_time(line):
            group = nodeset.expand(heading[1])
        elif start := CURRENT.search(line) or _FIELD.search(line):
            prefix = _prefix(line[: start.start()])
            if prefix is None and start.re is CURRENT:
                raise InputError(
                    f"{path}, line {number}: {line[: start.start()].strip()[:60]!r} before the"
                    " reading is no host's name, nor a date with its time; stamp it with `ts %.s`"
                )
            if prefix is not None:
                for host in [prefix[0]] if prefix[0] else group:
                    _take(found, host, number, prefix[1], line[start.start() :])
        elif (prefix := _prefix(line)) and prefix[1]:
            found.times[prefix[0]].add(number, prefix[1])
        elif not (prefix and line.endswith(":")):
            found.others += 1
            found.first_other = found.first_other or (number, line)
            found.headings.update(filter(_HOST.fullmatch, [line.strip(_TRIM)]))
    return found


def _take(found: Lines, host: str, number: int, time: str, rest: str) -> None:
    if current := CURRENT.match(rest):
        watts = _WATTS.match(rest, current.end())
        readings = found.readings[host]
        readings.add(number, time)
        readings.watts.append(float(watts[1]) if watts else 0.0)
        readings.clocks.append("")
        readings.deactivated.append(False)
    for each in _FIELD.finditer(rest) if host in found.readings else ():
        readings = found.readings[host]
        readings.clocks.fill_last(each["clock"] or "")
        readings.deactivated[-1] |= (each["state"] or "").lower() in ("deactivated", "not")


@functools.lru_cache(maxsize=1024)
def _prefix(before: str) -> tuple[str, str] | None:
    """The host and the time, in either order and each perhaps empty. None for any other text."""
    words = (before := before.strip(_TRIM)).split()
    # After an offset, any word would pass as the name of its zone.
    hosted = (
        len(words) > 1
        and words[-1].isalpha()
        and words[-1].islower()
        and words[-1] not in ("am", "pm")
    )
    if not before or (not hosted and is_time(before)):
        return "", before
    for host, time in ((words[-1], words[:-1]), (words[0], words[1:])):
        host, rest = host.strip(_TRIM), " ".join(time).strip(_TRIM)
        if _HOST.fullmatch(host) and (not rest or is_time(rest)):
            return "" if host.lower() in _NO_HOST else host, rest
    return None
