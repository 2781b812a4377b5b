"""Times as `date`, `ts` and BMCs print them: with a zone's name, with no year, or in 1970."""

import functools
import re
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path

from joulemesh_collector.formats import stamps
from joulemesh_collector.formats.dates import DAY_NS, ORDERS, ZONE_HOURS
from joulemesh_proto.errors import InputError

# The names that the tz database gives to one offset only, in hours. CST and IST have three each.
_ZONES = ZONE_HOURS | {
    "BST": 1,
    "MSK": 3,
    "SAST": 2,
    "PKT": 5,
    "WIB": 7,
    "HKT": 8,
    "NZST": 12,
    "NZDT": 13,
    "AWST": 8,
    "ACST": 9.5,
    "ACDT": 10.5,
    "AEST": 10,
    "AEDT": 11,
    "HST": -10,
    "EST": -5,
    "CDT": -5,
    "MST": -7,
    "PST": -8,
    "AKST": -9,
    "AKDT": -8,
    "AST": -4,
    "ADT": -3,
}
_ZONE_NAME = re.compile(r"(.*:\d\d(?:[.,]\d+)?(?:\s[AP]M)?) (?!UTC|GMT)([A-Z]{2,4}[TKB])( \d{4})?")
_YEARLESS = re.compile(r"([A-Z][a-z]{2} \d\d?) (\d\d:\d\d:\d\d(?:\.\d+)?)")
# A BMC whose clock was never set counts from its own start. Each tool has a way to show that.
_UNSET = re.compile(
    r"PostInit (?P<seconds>\d{1,9}) s"
    r"|S\+ ?(?:(?P<year>[78]\d)/(?P<day>\d{1,3}) )?(?P<time>\d\d:\d\d:\d\d).*"
    r"|(?P<date>(?:\w{3} )?\w{3} \d\d?|\d\d/\d\d(?=/))"
    r"(?:/(?:19)?70 (?:- )?| (?=.* 1970$))(?P<at>[\d:]{8}).*"
)


@functools.lru_cache(maxsize=1024)
def is_time(text: str) -> bool:
    cell = plain(text)[0]
    if yearless := _YEARLESS.fullmatch(cell):
        cell = f"{yearless[1]} 2000 {yearless[2]}"
    return any(stamps.parse(cell, order) for order in ORDERS)


def unset_ns(text: str) -> int | None:
    """The time since its start, of a BMC that shows 1970."""
    if not (match := _UNSET.fullmatch(" ".join(text.split()))):
        return None
    if match["seconds"]:
        return int(match["seconds"]) * 10**9
    # The year 2001 has the same days as 1970.
    found = stamps.parse(f"{match['date'] or 'Jan 1'} 2001 {match['at'] or match['time']}", "mdy")
    days = (int(match["year"] or 70) - 70) * 365 + int(match["day"] or 1) - 1
    return None if found is None else found[0] + (days - 11_323) * DAY_NS


def with_year(text: str, clock: str, path: Path) -> str:
    """Plain `ts` writes no year. The BMC's clock gives it, if it is right within two days."""
    if not (yearless := _YEARLESS.fullmatch(" ".join(text.split()))):
        return text
    for bmc in filter(None, (stamps.parse(plain(clock)[0], order) for order in ("mdy", "dmy"))):
        year = datetime.fromtimestamp(bmc[0] // 10**9, UTC).year
        for cell in (f"{yearless[1]} {year + step} {yearless[2]}" for step in (0, -1, 1)):
            if (found := stamps.parse(cell)) and abs(found[0] - bmc[0]) < 2 * DAY_NS:
                return cell
    raise InputError(
        f"{path} has the time {text!r} with no year, and the BMC's clock does not tell it; add the"
        " year, or stamp the log with `ts %.s`"
    )


def plain(text: str) -> tuple[str, str]:
    """As `stamps` reads it, and the name of its zone."""
    text, name = " ".join(text.split()), ""
    if named := _ZONE_NAME.fullmatch(text):
        text, name = named[1] + (named[3] or ""), named[2]
    # FreeIPMI has the month first in every locale.
    return re.sub(r"^(\d\d)/(\d\d)/(\d{4}) - ", r"\3-\1-\2 ", text), name


def offset_s(name: str, wall_ns: int, zone: tzinfo | None) -> int | None:
    """Where the user's zone, or else the local one, goes by that name then, it is the one meant."""
    wall = datetime.fromtimestamp(wall_ns // 10**9, UTC).replace(tzinfo=zone)
    for fold in (0, 1):
        moment = wall.replace(fold=fold) if zone else wall.replace(fold=fold).astimezone()
        if moment.tzname() == name:
            return (moment.utcoffset() or timedelta()) // timedelta(seconds=1)
    return round(_ZONES[name] * 3600) if name in _ZONES else None
